//! A reader and writer for YUV4MPEG2. Headers are forwarded unchanged, so every tag is preserved.

use std::io::{self, BufRead, ErrorKind, Read, Write};

use super::read_line;
use crate::media::video::frame::{ColourMatrix, Frame, FrameFormat, check_frame_size};
use crate::media::video::timing::{DEFAULT_FRAME_RATE, Rate};

pub(super) const SIGNATURE: &[u8] = b"YUV4MPEG2 ";
const FRAME_MARKER: &[u8] = b"FRAME";
const MAX_HEADER_BYTES: u64 = 4096;

/// The bytes before and after a frame's Y'CbCr planes.
pub(crate) struct Envelope {
    /// The frame header, after the stream header if this is the first frame.
    header: Vec<u8>,
    alpha: Vec<u8>,
}

pub(crate) struct Reader<R> {
    source: R,
    /// Empty once it has been attached to a frame.
    stream_header: Vec<u8>,
    size: [usize; 2],
    frame_rate: f64,
    frame_format: FrameFormat,
    has_alpha: bool,
    frame_count: u64,
    /// Whether the last frame header was invalid, so that the next one can start anywhere.
    needs_resync: bool,
}

/// Returns the chroma subsampling and the bit depth of a `C` tag.
fn parse_colour_space(name: &str) -> Option<([usize; 2], u32)> {
    let layouts = [("420", [2, 2]), ("422", [2, 1]), ("444", [1, 1]), ("411", [4, 1]), ("mono", [2, 2])];
    let (suffix, subsampling) =
        layouts.into_iter().find_map(|(prefix, subsampling)| Some((name.strip_prefix(prefix)?, subsampling)))?;
    let bit_depth = match suffix {
        "" | "jpeg" | "mpeg2" | "paldv" => 8,
        "alpha" if subsampling == [1, 1] => 8,
        _ => suffix.trim_start_matches('p').parse().ok().filter(|depth| (8..=16).contains(depth))?,
    };
    Some((subsampling, bit_depth))
}

impl<R: BufRead> Reader<R> {
    /// Reads the stream header.
    pub fn new(mut source: R) -> io::Result<Self> {
        let stream_header = read_line(&mut source, MAX_HEADER_BYTES)?;
        if !stream_header.ends_with(b"\n") {
            return Err(io::Error::other(format!("the Y4M header is truncated, or exceeds {MAX_HEADER_BYTES} bytes")));
        }
        let text = String::from_utf8_lossy(&stream_header);
        let find_tag = |name: &str| text.split_ascii_whitespace().skip(1).find_map(|tag| tag.strip_prefix(name));
        let [Some(width), Some(height)] = ["W", "H"].map(|name| find_tag(name)?.parse().ok()) else {
            return Err(io::Error::other("the Y4M header has no valid width (W) and height (H)"));
        };
        let size = [width, height];
        check_frame_size(size).map_err(io::Error::other)?;
        let colour_space = find_tag("C").unwrap_or("420");
        let (chroma_subsampling, bit_depth) = parse_colour_space(colour_space)
            .ok_or_else(|| io::Error::other(format!("the Y4M colour space {colour_space:?} is not supported")))?;
        let is_grey = colour_space.starts_with("mono");
        let frame_format = FrameFormat {
            chroma_subsampling,
            bit_depth,
            full_range: find_tag("XCOLORRANGE=").map_or(is_grey, |range| range == "FULL"),
            matrix: ColourMatrix::from_name(ColourMatrix::get_default_name(size)).expect("a supported matrix"),
            is_grey,
            hdr: None,
        };
        let frame_rate = find_tag("F").and_then(Rate::parse).map_or(DEFAULT_FRAME_RATE, Rate::to_hertz);
        let has_alpha = colour_space.ends_with("alpha");
        Ok(Self {
            source,
            stream_header,
            size,
            frame_rate,
            frame_format,
            has_alpha,
            frame_count: 0,
            needs_resync: false,
        })
    }

    /// Discards the input up to the next frame header, and returns that. It is empty at the end of the input.
    fn find_frame_header(&mut self) -> io::Result<Vec<u8>> {
        let mut matched_length = 0;
        for byte in self.source.by_ref().bytes() {
            matched_length = match (byte?, FRAME_MARKER.get(matched_length)) {
                (b'\n', None) => return Ok([FRAME_MARKER, b"\n"].concat()),
                (b' ', None) => break,
                (byte, Some(&expected)) if byte == expected => matched_length + 1,
                (byte, _) => usize::from(byte == FRAME_MARKER[0]),
            };
        }
        let tags = read_line(&mut self.source, MAX_HEADER_BYTES)?;
        Ok(if tags.is_empty() { tags } else { [FRAME_MARKER, b" ", &tags].concat() })
    }

    /// Returns `None` after the last frame, and an error of kind `InvalidData` for a truncated or malformed frame.
    /// Reading then resumes at the next frame header.
    pub fn read(&mut self) -> io::Result<Option<(Frame, Envelope)>> {
        let frame_index = self.frame_count;
        let create_error = |cause| io::Error::new(ErrorKind::InvalidData, format!("frame {frame_index} {cause}"));
        let frame_header = match std::mem::take(&mut self.needs_resync) {
            true => self.find_frame_header()?,
            false => read_line(&mut self.source, MAX_HEADER_BYTES)?,
        };
        if frame_header.is_empty() {
            return Ok(None);
        }
        if !frame_header.starts_with(FRAME_MARKER) || !frame_header.ends_with(b"\n") {
            self.needs_resync = true;
            return Err(create_error("has no valid FRAME header"));
        }
        let mut frame = Frame::zeroed(self.size, self.frame_format, 0, frame_index as f64 / self.frame_rate);
        let mut alpha = vec![0; if self.has_alpha { self.size[0] * self.size[1] } else { 0 }];
        if self.frame_format.is_grey {
            frame.fill_neutral_chroma();
        }
        match self.source.read_exact(frame.edited_bytes_mut()).and_then(|()| self.source.read_exact(&mut alpha)) {
            Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => return Err(create_error("is truncated")),
            result => result?,
        }
        self.frame_count += 1;
        let header = [std::mem::take(&mut self.stream_header), frame_header].concat();
        Ok(Some((frame, Envelope { header, alpha })))
    }
}

pub(crate) fn write_frame(output: &mut impl Write, mut frame: Frame, envelope: Envelope) -> io::Result<()> {
    [&envelope.header, &*frame.edited_bytes_mut(), &envelope.alpha]
        .into_iter()
        .try_for_each(|bytes| output.write_all(bytes))?;
    output.flush()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    fn copy_frames(stream: &[u8]) -> io::Result<Vec<u8>> {
        let (mut reader, mut copy) = (Reader::new(stream)?, Vec::new());
        while let Some((frame, envelope)) = reader.read()? {
            write_frame(&mut copy, frame, envelope)?;
        }
        Ok(copy)
    }

    #[test]
    fn reading_resumes_after_corrupt_frame_header() {
        for frame_header in ["FRAME\n", "FRAME Itpp\n"] {
            let frames = format!("{frame_header}111111FRAXE\n2FRAMF{frame_header}333333{frame_header}444444");
            let stream = format!("YUV4MPEG2 W3 H2 Cmono\n{frames}");
            let mut reader = Reader::new(stream.as_bytes()).unwrap();
            let results: Vec<_> = std::iter::from_fn(|| reader.read().transpose())
                .map(|result| result.ok().map(|(mut frame, _)| frame.edited_bytes_mut()[0]))
                .collect();
            assert_eq!(results, [Some(b'1'), None, Some(b'3'), Some(b'4')], "{frame_header:?}");
        }
    }

    #[test]
    fn every_layout_round_trips_and_truncation_never_yields_partial_frame() {
        let mut random = Random::new(&[6]);
        // The colour space, and the bytes of a 5x3 frame.
        let cases =
            [("420jpeg", 27), ("411", 27), ("422p10", 66), ("444alpha", 60), ("mono", 15), ("mono16", 30), ("444", 45)];
        for (colour_space, frame_bytes) in cases {
            let mut stream = format!("YUV4MPEG2 W5 H3 F30000:1001 Im A1:1 C{colour_space} XNOTE=é\n").into_bytes();
            let mut boundaries = vec![0];
            for frame_header in ["FRAME\n", "FRAME Itpp\n"] {
                stream.extend(frame_header.bytes().chain((0..frame_bytes).map(|_| random.sample_index(256) as u8)));
                boundaries.push(stream.len());
            }
            assert_eq!(copy_frames(&stream).unwrap(), stream, "{colour_space}");
            for length in 0..stream.len() {
                let is_valid =
                    |copy: Vec<u8>| copy.is_empty() || (copy.len() == length && boundaries.contains(&length));
                assert!(copy_frames(&stream[..length]).map_or(true, is_valid), "{colour_space}, {length} bytes");
            }
        }
    }
}
