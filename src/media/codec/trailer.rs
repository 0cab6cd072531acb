//! Data after the end of an image. Decoders ignore it, which would cut a frame stream to its first frame.

use std::path::Path;

use super::{CodecError, Format, Metadata};
use crate::media::chunks::find_bytes;
use crate::media::{FileType, InputFormat};

pub fn contains(bytes: &[u8], pattern: &[u8]) -> bool {
    find_bytes(bytes, pattern).is_some()
}

pub fn create_stream_error(format: Format) -> CodecError {
    // ffmpeg cannot split a TIFF stream either.
    if format == Format::Tiff {
        return "this is a stream of several TIFF frames; write each frame to its own file".into();
    }
    let (decoder, extension) = (format.to_string().to_lowercase(), format.extension());
    format!(
        "this is a stream of several {format} frames; convert it to a video with `ffmpeg -f {decoder}_pipe -i IN -c:v \
         ffv1 OUT.mkv`, or split it with `ffmpeg -f {decoder}_pipe -i IN -c copy OUT-%d.{extension}`"
    )
    .into()
}

fn detect_format(bytes: &[u8]) -> Option<Format> {
    match FileType::detect(bytes, Path::new("")) {
        FileType::Photo(InputFormat::Writable(format)) => Some(format),
        _ => None,
    }
}

/// Skips padding and text, such as a multipart boundary, up to the next image or other binary data.
pub fn skip_separator(mut bytes: &[u8]) -> &[u8] {
    while let [first @ (0 | 0xff | b'\t' | b'\n' | b'\r' | b' '..=b'~'), rest @ ..] = bytes
        && !(matches!(first, 0xff | b'B' | b'R') && detect_format(bytes).is_some())
    {
        bytes = rest;
    }
    bytes
}

/// Fails if another image starts at `trailer`.
pub fn reject_next_frame(trailer: &[u8], format: Format) -> Result<(), CodecError> {
    if detect_format(skip_separator(trailer)).is_some() { Err(create_stream_error(format)) } else { Ok(()) }
}

/// Adds a warning unless `trailer` is padding.
pub fn report_unknown_data(trailer: &[u8], metadata: &mut Metadata) {
    if trailer.iter().any(|byte| !matches!(byte, 0 | 0xff | b'\n' | b'\r' | b' ')) {
        metadata.warnings.push("the data after the end of the image was dropped".into());
    }
}
