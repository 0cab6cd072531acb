//! Image codecs, one module per format, with the shared size limits and conversion to each format's capabilities.

mod bmp;
mod heif;
mod jpeg;
mod jpeg_xl;
mod png;
mod raw;
mod system_library;
mod tiff;
mod trailer;
mod webp;

pub(super) use self::jpeg::is_stream as is_jpeg_stream;
use super::metadata::{C2PA_NAME, Metadata};
use super::pixels::Samples;
use super::sample::allocate;
use super::{CodecError, Format, InputFormat, MAX_DIMENSION, MAX_PIXELS, Pixels, profile};
pub(super) use tiff::FloatSamples;

/// An upper bound on the size of an ICC profile or XMP packet.
const MAX_METADATA_BYTES: usize = 64 << 20;
const INCHES_PER_METRE: f64 = 1.0 / 0.0254;

/// Decoder output, before the EXIF orientation and the colour space are applied.
pub(super) struct Decoded {
    pub pixels: Pixels,
    pub metadata: Metadata,
}

/// Receives an image's width and height, and the size of its pixel buffer in bytes.
type MemoryReserver<'a> = &'a mut dyn FnMut([usize; 2], u64) -> crate::Result<()>;

/// Allocates a decoder's pixel buffer, after two callbacks have accepted its size.
pub(super) struct PixelAllocator<'a> {
    /// Receives the width and height that the header declares.
    check_size: &'a dyn Fn([u64; 2]) -> crate::Result<()>,
    /// `None` after its only call.
    reserve_memory: Option<MemoryReserver<'a>>,
    /// Whether 8-bit samples are converted to 16 bits after decoding, which doubles the reservation.
    pub widens_samples: bool,
}

impl<'a> PixelAllocator<'a> {
    pub fn new(check_size: &'a dyn Fn([u64; 2]) -> crate::Result<()>, reserve_memory: MemoryReserver<'a>) -> Self {
        Self { check_size, reserve_memory: Some(reserve_memory), widens_samples: false }
    }

    /// Checks the `size` in a header and reserves its memory, for a decoder that runs before the pixels are allocated.
    fn reserve(&mut self, size: [u32; 2], channels: usize, is_sixteen_bit: bool) -> Result<(), CodecError> {
        let [width, height] = size.map(u64::from);
        self.check_size(width, height)?;
        if let Some(reserve_memory) = self.reserve_memory.take() {
            let bytes_per_pixel = channels << u8::from(is_sixteen_bit || self.widens_samples);
            reserve_memory([width as usize, height as usize], width * height * bytes_per_pixel as u64)?;
        }
        Ok(())
    }

    /// Rejects an empty image, or one that exceeds `MAX_DIMENSION` or `MAX_PIXELS`.
    fn check_size(&self, width: u64, height: u64) -> Result<(), CodecError> {
        (self.check_size)([width, height])?;
        if width.min(height) == 0 {
            return Err(create_corrupt_error("the width or height is 0"));
        }
        if width.max(height) > MAX_DIMENSION || width * height > MAX_PIXELS {
            let limit =
                format!("the limit of {} megapixels, and {MAX_DIMENSION} pixels per side", MAX_PIXELS / 1_000_000);
            return Err(format!("{width}x{height} pixels exceeds {limit}; downscale or split the image").into());
        }
        Ok(())
    }

    /// Returns zeroed pixels. `max_pixel_count` is the largest count that a file of this length can encode.
    fn allocate(
        mut self,
        size: [u32; 2],
        channels: usize,
        is_sixteen_bit: bool,
        max_pixel_count: u64,
    ) -> Result<Pixels, CodecError> {
        let [width, height] = size.map(u64::from);
        self.check_size(width, height)?;
        if width * height > max_pixel_count {
            return Err(create_corrupt_error(format_args!("the data is too short for {width}x{height} pixels")));
        }
        let sample_count = width * height * channels as u64;
        self.reserve(size, channels, is_sixteen_bit)?;
        let sample_count = sample_count.try_into()?;
        let samples =
            if is_sixteen_bit { Samples::U16(allocate(sample_count)?) } else { Samples::U8(allocate(sample_count)?) };
        Ok(Pixels::new(width as usize, height as usize, channels, samples))
    }
}

fn create_corrupt_error(cause: impl std::fmt::Display) -> CodecError {
    format!("the file is corrupt or truncated: {}", cause.to_string().trim()).into()
}

fn create_animation_error(format: impl std::fmt::Display) -> CodecError {
    format!("this is an animated {format}; split it into frames with `magick IN -coalesce OUT.png`").into()
}

/// May modify `bytes` to work around decoder limitations.
pub(super) fn decode(format: InputFormat, bytes: &mut [u8], allocator: PixelAllocator) -> Result<Decoded, CodecError> {
    match format {
        InputFormat::Writable(Format::Jpeg) => jpeg::decode(bytes, allocator),
        InputFormat::Writable(Format::Png) => png::decode(bytes, allocator),
        InputFormat::Writable(Format::Tiff) if !tiff::is_camera_raw(bytes) => tiff::decode(bytes, allocator),
        InputFormat::Writable(Format::Tiff) | InputFormat::Raw => raw::decode(bytes, allocator),
        InputFormat::Writable(Format::WebP) => webp::decode(bytes, allocator),
        InputFormat::Writable(Format::Bmp) => bmp::decode(bytes, allocator),
        InputFormat::Heif => heif::decode(bytes, allocator),
        InputFormat::JpegXl => jpeg_xl::decode(bytes, allocator),
    }
}

/// Adds a warning to `metadata` for each feature that `format` cannot store.
pub(super) fn encode(
    format: Format,
    pixels: &mut Pixels,
    metadata: &mut Metadata,
    quality: u8,
) -> Result<Vec<u8>, CodecError> {
    let (width, height) = (pixels.width as u64, pixels.height as u64);
    let max_dimension = match format {
        // libjpeg, and therefore most software, has a lower limit than the format's 65535.
        Format::Jpeg => 65_500,
        Format::WebP => 16_383,
        Format::Bmp => bmp::MAX_DIMENSION,
        _ => MAX_DIMENSION,
    };
    if width.min(height) == 0 || width.max(height) > max_dimension {
        return Err(format!(
            "{format} supports 1 to {max_dimension} pixels per side, not {width}x{height}; use PNG or TIFF"
        )
        .into());
    }
    adapt_to_format(format, pixels, metadata);
    match format {
        Format::Jpeg => jpeg::encode(pixels, metadata, quality),
        Format::Png => png::encode(pixels, metadata),
        Format::Tiff => tiff::encode(pixels, metadata),
        Format::WebP => webp::encode(pixels, metadata),
        Format::Bmp => bmp::encode(pixels, metadata),
    }
}

fn adapt_to_format(format: Format, pixels: &mut Pixels, metadata: &mut Metadata) {
    use Format::{Bmp, Jpeg, Png, Tiff, WebP};
    // WebP stores greyscale as RGB, for which a greyscale profile is invalid.
    if metadata.profile.is_some() && ((format == Bmp && !metadata.is_from_bmp) || (format == WebP && pixels.is_grey()))
    {
        profile::convert_to_srgb(pixels, metadata, &format!("{format} cannot store the colour profile"));
    }
    if format == Jpeg && pixels.has_alpha() {
        pixels.flatten_alpha();
        metadata.warnings.push("JPEG cannot store alpha, so the image was composited over white".into());
    }
    if !matches!(format, Png | Tiff) && pixels.is_sixteen_bit() {
        pixels.convert_to_eight_bits();
        metadata.warnings.push(format!("{format} cannot store 16 bits per sample, so the output has 8"));
    }
    let metadata_support: [(&str, bool, &[Format]); 10] = [
        ("EXIF", metadata.exif.is_some(), &[Jpeg, Png, Tiff, WebP]),
        ("XMP", metadata.xmp.is_some(), &[Jpeg, Png, Tiff, WebP]),
        ("extended XMP", !metadata.extended_xmp.is_empty(), &[Jpeg]),
        ("IPTC", metadata.iptc.is_some(), &[Jpeg, Png, Tiff]),
        ("Photoshop resources", !metadata.photoshop_resources.is_empty(), &[Jpeg, Png, Tiff]),
        ("floating-point samples", metadata.float_samples.is_some(), &[Tiff]),
        ("the validity mask", pixels.validity.mask.is_some(), &[Tiff]),
        ("the nodata value", pixels.validity.nodata.is_some(), &[Tiff]),
        ("comments", !metadata.comments.is_empty(), &[Jpeg, Png]),
        ("text chunks", !metadata.text_chunks.is_empty(), &[Png]),
    ];
    let dropped = metadata_support.iter().filter(|(_, present, formats)| *present && !formats.contains(&format));
    let dropped: Vec<_> = dropped.map(|(name, ..)| *name).collect();
    if !dropped.is_empty() {
        metadata.warnings.push(format!("{format} cannot store {}", dropped.join(", ")));
    }
    if format != Jpeg && !metadata.extended_xmp.is_empty() {
        metadata.extended_xmp.clear();
        metadata.update_for_pixels(pixels);
    }
}
