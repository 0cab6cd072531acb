//! Video on a pipe, which can be read only once: format detection, and a reader and writer for each format.

pub(crate) mod mjpeg;
mod transcode;
pub(crate) mod y4m;

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

pub(crate) use self::transcode::StreamTranscode;
use super::container::Container;
use crate::media::FileType;
use crate::media::file_type::get_lowercase_extension;

/// The maximum number of bytes read from a pipe to identify its content.
const MAX_PROBE_BYTES: u64 = 64 << 20;
const TRANSPORT_PACKET_BYTES: usize = 188;
/// The signatures of video that a file's extension would otherwise identify: NUT, Ogg, ASF, MXF, DV, and the start codes
/// of raw H.264 and HEVC.
const VIDEO_SIGNATURES: [&[u8]; 7] =
    [b"nut/multimedia", b"OggS", b"\x30\x26\xb2\x75", b"\x06\x0e\x2b\x34", b"\x1f\x07\0", b"\0\0\0\x01", b"\0\0\x01"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamFormat {
    Y4m,
    /// Concatenated JPEG frames, with or without multipart headers.
    Mjpeg,
    /// Any format that ffmpeg demuxes.
    Container,
}

impl StreamFormat {
    /// Returns the format that the extension of `path` names.
    pub fn from_path(path: &Path) -> Option<Self> {
        match get_lowercase_extension(path).as_str() {
            "y4m" => Some(Self::Y4m),
            "mjpeg" | "mjpg" => Some(Self::Mjpeg),
            _ => Container::from_path(path).ok().map(|_| Self::Container),
        }
    }
}

/// A pipe that can be read again from its start, because it keeps what has been read so far.
pub(crate) struct RecordedPipe {
    source: Box<dyn Read + Send>,
    recorded: Vec<u8>,
    position: usize,
}

impl Read for RecordedPipe {
    /// Reports the end of the input after [`MAX_PROBE_BYTES`].
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = match &self.recorded[self.position..] {
            [] if self.position as u64 >= MAX_PROBE_BYTES => 0,
            [] => self.source.read(buffer).inspect(|&length| self.recorded.extend(&buffer[..length]))?,
            mut unread => unread.read(buffer)?,
        };
        self.position += length;
        Ok(length)
    }
}

impl RecordedPipe {
    pub fn new(source: impl Read + Send + 'static) -> Self {
        Self { source: Box::new(source), recorded: Vec::new(), position: 0 }
    }

    fn rewind(&mut self) -> &mut Self {
        self.position = 0;
        self
    }

    /// Returns the first `length` bytes, or all of a shorter input.
    fn read_prefix(&mut self, length: u64) -> io::Result<Vec<u8>> {
        let mut prefix = Vec::new();
        self.rewind().take(length).read_to_end(&mut prefix).map(|_| prefix)
    }

    /// Returns a reader of the whole input, which records no more.
    pub fn into_reader(self) -> impl BufRead + Send + 'static {
        BufReader::new(Cursor::new(self.recorded).chain(self.source))
    }

    /// Returns `None` if the input is not video. For a JPEG, it waits for a second frame or for the end of the input.
    pub fn detect_stream_format(&mut self) -> io::Result<Option<StreamFormat>> {
        let signature = self.read_prefix(FileType::SIGNATURE_LENGTH)?;
        let is_video = match FileType::detect(&signature, Path::new("")) {
            _ if signature.starts_with(y4m::SIGNATURE) => return Ok(Some(StreamFormat::Y4m)),
            _ if mjpeg::is_stream(&signature, BufReader::new(self.rewind()))? => return Ok(Some(StreamFormat::Mjpeg)),
            FileType::Video => true,
            FileType::Other => {
                VIDEO_SIGNATURES.iter().any(|video| signature.starts_with(video)) || self.has_transport_packets()?
            }
            _ => false,
        };
        Ok(is_video.then_some(StreamFormat::Container))
    }

    /// Whether the sync bytes of MPEG-TS or M2TS recur. A live capture can start within a packet.
    fn has_transport_packets(&mut self) -> io::Result<bool> {
        let prefix = self.read_prefix(5 * TRANSPORT_PACKET_BYTES as u64 + 20)?;
        let has_period = |period: usize| {
            (0..period).any(|start| (0..5).all(|packet| prefix.get(start + packet * period) == Some(&b'G')))
        };
        Ok(has_period(TRANSPORT_PACKET_BYTES) || has_period(TRANSPORT_PACKET_BYTES + 4))
    }
}

/// Reads a line of at most `max_length` bytes, with its line feed. It lacks that if it is too long or the input ends.
fn read_line(source: &mut impl BufRead, max_length: u64) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    source.take(max_length).read_until(b'\n', &mut line).map(|_| line)
}
