//! A decoded photo with its format and metadata. Truncated input is an error, never a partial image.

mod external;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use bytesize::ByteSize;

pub use self::external::ExternalMetadata;
use super::codec::{self, Decoded, PixelAllocator};
use super::metadata::Metadata;
use super::{CodecError, FileType, Format, Pixels, profile};
use crate::{Error, FileContext, Result};

/// A larger image is rejected from its header, before allocation.
pub const MAX_PIXELS: u64 = 500_000_000;
/// The limit of the width and of the height.
pub const MAX_DIMENSION: u64 = 1_000_000;
/// Exceeds the uncompressed size of the largest accepted image.
const MAX_FILE_BYTES: u64 = 1 << 32;

#[doc(hidden)]
pub struct Photo {
    pub pixels: Pixels,
    format: Format,
    metadata: Metadata,
}

/// Output settings for a photo.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// The output format. `None` keeps the input's format, or gives JPEG for HEIC, AVIF and JPEG XL, and TIFF for RAW.
    /// For these inputs, PNG and TIFF have 16 bits.
    pub format: Option<Format>,
    /// JPEG quality, from 1 to 100. It does not affect the other formats.
    pub quality: u8,
}

impl Default for Encoding {
    fn default() -> Self {
        Self { format: None, quality: 95 }
    }
}

#[doc(hidden)]
pub struct Encoded {
    pub bytes: Vec<u8>,
    /// One message for each feature of the input that was dropped or converted.
    pub warnings: Vec<String>,
}

fn check_file_size(file_bytes: u64, name: &Path) -> Result<()> {
    if file_bytes > MAX_FILE_BYTES {
        return Err(Error::file(name, format!("the file exceeds the limit of {}", ByteSize(MAX_FILE_BYTES))));
    }
    Ok(())
}

impl Photo {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(Self::open_file(path)?, path, |_| Ok(()))
    }

    /// Opens `path` for [`Photo::read`]. Fails if the file exceeds the size limit.
    pub(crate) fn open_file(path: &Path) -> Result<File> {
        let file = File::open(path).in_file(path)?;
        check_file_size(file.metadata().in_file(path)?.len(), path)?;
        Ok(file)
    }

    /// On Unix, fails if standard input is a file that exceeds the size limit.
    pub(crate) fn check_stdin_size(name: &Path) -> Result<()> {
        #[cfg(unix)]
        if let Ok(descriptor) = std::os::fd::AsFd::as_fd(&std::io::stdin()).try_clone_to_owned() {
            check_file_size(File::from(descriptor).metadata().in_file(name)?.len(), name)?;
        }
        Ok(())
    }

    /// Reads all of `source`; errors use `name` as its path. Before decoding, `reserve_memory` receives the size of the
    /// pixel buffer in bytes, and may block or fail.
    pub fn read(source: impl Read, name: &Path, mut reserve_memory: impl FnMut(u64) -> Result<()>) -> Result<Self> {
        Self::read_for_output(source, name, None, |_| Ok(()), |_, pixel_bytes| reserve_memory(pixel_bytes))
    }

    /// Like [`Photo::read`]. First, `check_size` receives the header's width and height, and may fail.
    /// `reserve_memory` receives them too. HEIC, AVIF and JPEG XL get 16 bits if `output_format` is PNG or TIFF.
    pub(crate) fn read_for_output(
        mut source: impl Read,
        name: &Path,
        output_format: Option<Format>,
        check_size: impl Fn([u64; 2]) -> Result<()>,
        mut reserve_memory: impl FnMut([usize; 2], u64) -> Result<()>,
    ) -> Result<Self> {
        let mut bytes = Vec::new();
        source.by_ref().take(FileType::SIGNATURE_LENGTH).read_to_end(&mut bytes).in_file(name)?;
        let format = match FileType::detect(&bytes, name) {
            _ if bytes.is_empty() => Err("the file is empty"),
            FileType::Photo(format) => Ok(format),
            FileType::Unsupported(message) => Err(message),
            FileType::Video => Err("this is a video, but a photo is expected"),
            FileType::Other => Err("this is not a JPEG, PNG, TIFF, WebP, BMP, HEIC, AVIF, JPEG XL or camera RAW photo"),
        };
        let format = format.in_file(name)?;
        source.take(MAX_FILE_BYTES).read_to_end(&mut bytes).in_file(name)?;
        check_file_size(bytes.len() as u64, name)?;
        let widens_samples = !format.is_writable() && matches!(output_format, Some(Format::Png | Format::Tiff));
        let mut allocator = PixelAllocator::new(&check_size, &mut reserve_memory);
        allocator.widens_samples = widens_samples;
        let decoded = codec::decode(format, &mut bytes, allocator).map_err(|cause| {
            // An error from `reserve_memory` keeps its type.
            cause.downcast::<Error>().map_or_else(|cause| Error::file(name, cause), |error| error.with_path(name))
        })?;
        drop(bytes);
        let mut photo = Self::normalise_decoded(decoded, format.get_default_output()).in_file(name)?;
        // The decoders of these formats scale every depth to the sample type's range.
        photo.pixels.is_full_range |= !format.is_writable() || photo.metadata.is_developed_from_raw;
        if widens_samples {
            photo.pixels.convert_to_sixteen_bits().in_file(name)?;
        }
        Ok(photo)
    }

    fn normalise_decoded(Decoded { mut pixels, mut metadata }: Decoded, format: Format) -> Result<Self, CodecError> {
        profile::assign_colour_space(&mut pixels, &mut metadata)?;
        if !metadata.is_developed_from_raw {
            let orientation = metadata.orientation();
            metadata.float_samples.iter_mut().try_for_each(|floats| floats.apply_orientation(&pixels, orientation))?;
            pixels.apply_orientation(orientation)?;
        }
        metadata.update_for_pixels(&pixels);
        pixels.wraps = metadata.xmp.as_deref().is_some_and(super::metadata::panorama::is_full_circle);
        Ok(Self { pixels, format, metadata })
    }

    /// The default output format, which is that of the input if it can be written.
    pub fn format(&self) -> Format {
        self.format
    }

    pub fn encode(self, encoding: Encoding) -> Result<Encoded> {
        let Self { mut pixels, mut metadata, format } = self;
        let format = encoding.format.unwrap_or(format);
        let bytes = codec::encode(format, &mut pixels, &mut metadata, encoding.quality)
            .map_err(|cause| Error::Failed(cause.to_string()))?;
        Ok(Encoded { bytes, warnings: metadata.warnings })
    }
}

/// Runs the decoder only until it has read the stored width and height.
pub(super) fn read_stored_size(path: &Path) -> Option<[u32; 2]> {
    let stored_size = std::cell::Cell::new(None);
    let record_size = |size: [u64; 2]| {
        stored_size.set(Some(size.map(|side| side as u32)));
        Err(Error::Interrupted)
    };
    _ = Photo::read_for_output(Photo::open_file(path).ok()?, path, None, record_size, |_, _| Ok(()));
    stored_size.get()
}

/// Creates a photo in PNG format with no metadata.
impl From<Pixels> for Photo {
    fn from(pixels: Pixels) -> Self {
        Self { pixels, format: Format::Png, metadata: Metadata::default() }
    }
}
