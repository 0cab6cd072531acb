//! Image and video I/O.
//!
//! An image is decoded to [`Pixels`] with its EXIF orientation applied. Metadata that remains valid after dehazing is
//! preserved.

mod chunks;
mod codec;
mod colour;
mod content;
mod convert;
mod file_type;
mod hdr;
mod metadata;
mod photo;
mod pixels;
#[cfg(feature = "serve")]
mod preview;
mod profile;
mod resize;
mod sample;
mod srgb;
mod validity;
pub mod video;

use std::path::Path;

use image::{ImageReader, RgbImage};

pub(crate) use content::{BarTracker, ContentMask, Rectangle};
pub use file_type::Format;
pub(crate) use file_type::{FileType, InputFormat, has_photo_extension};
pub use photo::Encoding;
#[doc(hidden)]
pub use photo::{Encoded, ExternalMetadata, MAX_DIMENSION, MAX_PIXELS, Photo};
pub(crate) use pixels::LUMA_WEIGHTS;
pub use pixels::Pixels;
#[doc(hidden)]
pub use resize::resize_area;
pub(crate) use resize::{AxisFilter, SeparableFilter, add_weighted_row};
#[doc(hidden)]
pub use sample::allocate;
pub(crate) use sample::{IntegerSample, PIXELS_PER_TASK, copy_samples, create_image_buffer, create_zeroed_samples};

use crate::{FileContext, Result};

/// A decoding or encoding error. The caller adds the file's path.
type CodecError = Box<dyn std::error::Error + Send + Sync>;

/// Decodes any supported image to 8-bit sRGB, with its EXIF orientation applied.
pub fn read_rgb8(path: &Path) -> Result<RgbImage> {
    Ok(Photo::open(path)?.pixels.into_rgb8())
}

/// Reads the width and height from the header, before EXIF orientation. Returns `None` if the header is unreadable.
#[doc(hidden)]
pub fn read_header_dimensions(path: &Path) -> Option<(u32, u32)> {
    if let FileType::Photo(format) = FileType::detect_file(path).ok()?
        && !format.is_writable()
    {
        return photo::read_stored_size(path).map(Into::into);
    }
    ImageReader::open(path).ok()?.with_guessed_format().ok()?.into_dimensions().ok()
}

/// Atomically replaces `path` with a PNG encoding of `image`.
pub(crate) fn write_png(path: &Path, image: RgbImage) -> Result<()> {
    write_derived_png(path, image, &[])
}

/// Like [`write_png`], and makes the file no more accessible than any of `sources`.
pub(crate) fn write_derived_png(path: &Path, image: RgbImage, sources: &[&Path]) -> Result<()> {
    let encoded = Photo::from(Pixels::from(image)).encode(Encoding::default()).in_file(path)?;
    crate::files::write_derived_file(path, &encoded.bytes, sources)
}
