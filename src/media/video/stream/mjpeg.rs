//! A reader and writer for Motion JPEG: concatenated JPEG frames, or the multipart form that network cameras send.

use std::io::{self, BufRead, ErrorKind, Read, Take, Write};
use std::path::Path;

use super::read_line;
use crate::media::video::timing::DEFAULT_FRAME_RATE;
use crate::media::{BarTracker, Encoding, Photo, Rectangle, codec};

const START_OF_IMAGE: [u8; 2] = [0xff, 0xd8];
const END_OF_IMAGE: u8 = 0xd9;
/// Includes the bytes that precede the frame.
const MAX_FRAME_BYTES: u64 = 256 << 20;
const MAX_BOUNDARY_BYTES: u64 = 256;

pub(crate) struct JpegFrame {
    pub photo: Photo,
    pub seconds: f64,
}

impl JpegFrame {
    /// Returns the region inside the bars that `tracker` finds.
    pub fn find_content(&self, tracker: &mut BarTracker) -> Rectangle {
        let pixels = &self.photo.pixels;
        let read_pixel = |position| {
            let mut rgb = [0.0; 3];
            pixels.read_span(position, &mut rgb);
            rgb
        };
        tracker.find_content([pixels.width(), pixels.height()], &read_pixel)
    }
}

fn create_frame_error(cause: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.into())
}

/// Appends the bytes up to and including the next marker, and returns its code. Returns `None` at the end of the input.
fn read_marker(source: &mut impl BufRead, bytes: &mut Vec<u8>) -> io::Result<Option<u8>> {
    while source.read_until(0xff, bytes)? > 0
        && let Some(&code) = source.fill_buf()?.first()
    {
        if code != 0xff {
            bytes.push(code);
            source.consume(1);
        }
        // Stuffed bytes, fill bytes and restart markers are part of a scan.
        if !matches!(code, 0 | 1 | 0xd0..=0xd7 | 0xff) {
            return Ok(Some(code));
        }
    }
    Ok(None)
}

/// Splits a stream at its end-of-image markers, so that a frame is complete before any of the next one arrives.
struct Splitter<R> {
    source: Take<R>,
    /// Whether the next frame's start-of-image marker has been read.
    is_in_frame: bool,
}

impl<R: BufRead> Splitter<R> {
    fn new(source: R) -> Self {
        Self { source: source.take(0), is_in_frame: false }
    }

    /// Returns the bytes before the next frame, and the frame. After an error of kind `InvalidData`, reading can resume.
    fn read_frame(&mut self) -> io::Result<Option<[Vec<u8>; 2]>> {
        self.source.set_limit(MAX_FRAME_BYTES);
        let result = self.read_segments();
        if self.source.limit() == 0 {
            return Err(io::Error::other(format!("a JPEG frame exceeds the limit of {MAX_FRAME_BYTES} bytes")));
        }
        result
    }

    fn read_segments(&mut self) -> io::Result<Option<[Vec<u8>; 2]>> {
        let (source, mut separator, mut frame) = (&mut self.source, Vec::new(), START_OF_IMAGE.to_vec());
        if !std::mem::take(&mut self.is_in_frame) {
            while !separator.ends_with(&START_OF_IMAGE) {
                if read_marker(source, &mut separator)?.is_none() {
                    return Ok(None);
                }
            }
            separator.truncate(separator.len() - START_OF_IMAGE.len());
        }
        while let Some(code) = read_marker(source, &mut frame)? {
            if code == END_OF_IMAGE {
                return Ok(Some([separator, frame]));
            }
            self.is_in_frame = code == START_OF_IMAGE[1];
            if self.is_in_frame || source.take(2).read_to_end(&mut frame)? < 2 {
                break;
            }
            // A segment may contain markers, as an EXIF thumbnail does.
            let length = u16::from_be_bytes(*frame.last_chunk().expect("the length was appended"));
            source.take(length.saturating_sub(2).into()).read_to_end(&mut frame)?;
        }
        Err(create_frame_error("a JPEG frame is truncated"))
    }
}

fn is_multipart(bytes: &[u8]) -> bool {
    bytes.trim_ascii_start().starts_with(b"--")
}

/// Whether `source`, which starts with `signature`, is Motion JPEG and not one photo with appended data.
pub(super) fn is_stream(signature: &[u8], source: impl BufRead) -> io::Result<bool> {
    if !signature.starts_with(&START_OF_IMAGE) && !is_multipart(signature) {
        return Ok(false);
    }
    let mut splitter = Splitter::new(source);
    let mut read_frame = || match splitter.read_frame() {
        Err(cause) if cause.kind() == ErrorKind::InvalidData => Ok(None),
        result => result,
    };
    let Some([_, first]) = read_frame()? else { return Ok(false) };
    if is_multipart(signature) {
        return Ok(true);
    }
    let Some([separator, second]) = read_frame()? else { return Ok(false) };
    let is_padding = separator.iter().all(|byte| matches!(byte, 0 | 0xff) || byte.is_ascii_whitespace());
    Ok((is_padding || is_multipart(&separator)) && codec::is_jpeg_stream(&[first, second].concat()))
}

pub(crate) struct Reader<R> {
    splitter: Splitter<R>,
    frame_count: u64,
}

impl<R: BufRead> Reader<R> {
    /// Returns the reader, and a writer of the same form of Motion JPEG.
    pub fn new(mut source: R, encoding: Encoding) -> io::Result<(Self, Writer)> {
        let mut boundary = Vec::new();
        while boundary.is_empty() && source.fill_buf()?.first().is_some_and(|&byte| byte != START_OF_IMAGE[0]) {
            boundary = read_line(&mut source, MAX_BOUNDARY_BYTES)?.trim_ascii().to_vec();
        }
        let writer = Writer { boundary, encoding: Encoding { format: None, ..encoding }, is_started: false };
        Ok((Self { splitter: Splitter::new(source), frame_count: 0 }, writer))
    }

    /// Returns `None` after the last frame. After an error of kind `InvalidData`, reading resumes at the next frame.
    pub fn read(&mut self) -> io::Result<Option<JpegFrame>> {
        let Some([_, bytes]) = self.splitter.read_frame()? else { return Ok(None) };
        let seconds = self.frame_count as f64 / DEFAULT_FRAME_RATE;
        self.frame_count += 1;
        let photo = Photo::read(&bytes[..], Path::new("a JPEG frame"), |_| Ok(()));
        Ok(Some(JpegFrame { photo: photo.map_err(|error| create_frame_error(error.to_string()))?, seconds }))
    }
}

pub(crate) struct Writer {
    /// The multipart boundary line. Empty for concatenated frames.
    boundary: Vec<u8>,
    encoding: Encoding,
    is_started: bool,
}

impl Writer {
    /// Returns a warning for each part of the frame's metadata that was dropped.
    pub fn write(&mut self, output: &mut impl Write, frame: JpegFrame) -> io::Result<Vec<String>> {
        let encoded = frame.photo.encode(self.encoding).map_err(io::Error::other)?;
        if self.boundary.is_empty() {
            output.write_all(&encoded.bytes)?;
        } else {
            // A boundary follows each frame at once, because a browser displays a part only when it ends.
            let boundary = [&self.boundary[..], b"\r\n"].concat();
            let opening = if std::mem::replace(&mut self.is_started, true) { &[][..] } else { &boundary };
            let headers = format!("Content-Type: image/jpeg\r\nContent-Length: {}\r\n\r\n", encoded.bytes.len());
            output.write_all(&[opening, headers.as_bytes(), &encoded.bytes, b"\r\n", &boundary].concat())?;
        }
        output.flush().map(|()| encoded.warnings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn frames_are_split_at_any_buffer_size_despite_embedded_markers() {
        let mut random = Random::new(&[7]);
        // An APP1 segment that contains a thumbnail, and a scan with stuffing, a restart marker and a fill byte.
        let frame = b"\xff\xd8\xff\xe1\0\x06\xff\xd8\xff\xd9\xff\xda\0\x02a\xff\0b\xff\xd3c\xff\xff\xd9";
        for _ in 0..100 {
            let separator = [&b""[..], b"\0\0\0", b"\xff\xff", b"\r\n--x\r\n\r\n"][random.sample_index(4)];
            let stream = [&frame[..]; 3].join(separator);
            let mut splitter = Splitter::new(io::BufReader::with_capacity(1 + random.sample_index(9), &stream[..]));
            let frames: Vec<_> =
                std::iter::from_fn(|| splitter.read_frame().unwrap()).map(|[_, frame]| frame).collect();
            assert_eq!(frames, [frame; 3], "separator {separator:?}");
        }
    }
}
