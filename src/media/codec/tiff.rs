//! TIFF codec.

mod chunks;
mod encode;
mod float;
mod mask;
mod repack;
mod ycbcr;

use std::borrow::Cow;
use std::io::Cursor;

use rayon::prelude::*;
use tiff::decoder::{Decoder, Limits};
use tiff::encoder::compression::{CompressionAlgorithm, Deflate, DeflateLevel};
use tiff::{ColorType, TiffError};

use super::{
    C2PA_NAME, CodecError, Decoded, Format, MAX_METADATA_BYTES, Metadata, PixelAllocator, Pixels, Samples,
    create_corrupt_error, profile, trailer,
};
use crate::media::metadata::ifd::Ifd;
use crate::media::metadata::tags::*;
use crate::media::sample::{IntegerSample, PIXELS_PER_TASK, allocate};
use chunks::{create_decoder, read_chunk};
pub use encode::encode;
use encode::{assemble_file, compress_strip};
pub use float::FloatSamples;

const WHITE_IS_ZERO: u64 = 0;
const BLACK_IS_ZERO: u64 = 1;
const RGB: u64 = 2;
const PALETTE: u64 = 3;
const CMYK: u64 = 5;
const YCBCR: u64 = 6;

const FLOAT_FORMAT: u64 = 3;

const FILE_TOO_LARGE: &str = "TIFF is limited to 4 GB; use PNG";

/// The NewSubfileType bits of an image that is not a page.
const REDUCED_OR_MASK: u64 = 0b101;
const GROUP_4_COMPRESSION: u64 = 4;
const DEFLATE_COMPRESSION: u16 = 8;
const JPEG_COMPRESSION: u64 = 7;
/// The decoder's limit for JPEG-compressed strips and tiles.
const MAX_JPEG_DIMENSION: u64 = 16_384;
const STRIP_BYTES: usize = 1 << 18;
/// Exceeds the compression ratio of Deflate and LZW, at one byte or more per pixel.
const MAX_PIXELS_PER_BYTE: u64 = 4096;

/// Whether `tag` describes the pixel storage layout, and therefore must not be copied to another file.
fn is_storage_tag(tag: u16) -> bool {
    matches!(tag, 254..=266 | 273 | 277..=281 | 284 | 288..=293 | 297 | 317 | 320..=347 | 512..=532)
}

fn create_unsupported_error(feature: impl std::fmt::Display) -> CodecError {
    format!("this TIFF variant is not supported ({feature}); save it as 8-bit or 16-bit RGB").into()
}

fn convert_tiff_error(error: TiffError) -> CodecError {
    match error {
        TiffError::UnsupportedError(feature) => create_unsupported_error(feature),
        _ => create_corrupt_error(error),
    }
}

fn create_truncation_error() -> CodecError {
    create_corrupt_error("a strip or tile extends past the end of the file")
}

/// Whether the TIFF file in `bytes` holds sensor data, as DNG and most camera RAW formats do.
pub fn is_camera_raw(bytes: &[u8]) -> bool {
    const RAW_PHOTOMETRICS: [u64; 2] = [32803, 34892];
    Ifd::parse_images(bytes).iter().any(|(_, image)| {
        image.values.contains_key(&DNG_VERSION)
            || image.get_integers(PHOTOMETRIC).any(|value| RAW_PHOTOMETRICS.contains(&value))
    })
}

fn get_size(tags: &Ifd) -> [u64; 2] {
    [WIDTH, HEIGHT].map(|tag| tags.get_integer(tag).unwrap_or(0))
}

/// The width and height of a full strip or tile.
fn get_chunk_size(tags: &Ifd) -> [u64; 2] {
    let [width, height] = get_size(tags);
    let strip_size = [width, height.min(tags.get_integer(ROWS_PER_STRIP).unwrap_or(height))];
    [0, 1].map(|axis| tags.get_integer(TILE_SIZE[axis]).unwrap_or(strip_size[axis]))
}

/// Moves the main image to the start of `images`. Fails if another is not a mask or a smaller copy of it.
fn select_main_image(images: &mut [(usize, Ifd)]) -> Result<(), CodecError> {
    let is_page = |image: &Ifd| image.get_integer(SUBFILE_TYPE).unwrap_or(0) & REDUCED_OR_MASK == 0;
    let pages = images.iter().enumerate().filter(|(_, (_, image))| is_page(image));
    let Some((main_index, _)) = pages.rev().max_by_key(|(_, (_, image))| get_size(image)) else { return Ok(()) };
    images.swap(0, main_index);
    // Many writers do not mark a thumbnail or overview, so it is recognised by its size and aspect ratio.
    let [width, height] = get_size(&images[0].1).map(|side| side as f64);
    let is_reduced_copy = |image: &Ifd| {
        let [reduced_width, reduced_height] = get_size(image).map(|side| side as f64);
        let scale = reduced_width / width;
        reduced_width <= (width / 2.0).ceil()
            && reduced_width < width
            && (reduced_height - scale * height).abs() <= 1.0 + height / width
    };
    if images[1..].iter().any(|(_, image)| is_page(image) && !is_reduced_copy(image)) {
        return Err("this is a multi-page TIFF; split it into pages with `magick IN.tif OUT-%d.tif`".into());
    }
    Ok(())
}

/// Rejects missing or truncated strips and tiles, which the decoder would silently fill in.
fn check_chunks(tags: &Ifd, file_bytes: usize) -> Result<(), CodecError> {
    let compression = tags.get_integer(COMPRESSION).unwrap_or(1);
    for chunk in tags.list_chunks() {
        if chunk.start == 0 {
            return Err(create_unsupported_error("sparse tiles"));
        }
        if matches!(compression, JPEG_COMPRESSION | GROUP_4_COMPRESSION) && chunk.end > file_bytes {
            return Err(create_truncation_error());
        }
    }
    if compression == JPEG_COMPRESSION && get_chunk_size(tags).iter().any(|&side| side > MAX_JPEG_DIMENSION) {
        return Err(create_unsupported_error(format_args!(
            "JPEG in strips or tiles of over {MAX_JPEG_DIMENSION} pixels per side"
        )));
    }
    Ok(())
}

/// Rejects a frame stream: another TIFF file of the same width, after the pixel data and IFD of the first.
fn reject_next_frame(bytes: &[u8], tags: &Ifd) -> Result<(), CodecError> {
    const MAX_GAP_BYTES: usize = 1 << 16;
    let Some(end) = tags.list_chunks().map(|chunk| chunk.end).max() else { return Ok(()) };
    let next = (end..bytes.len())
        .take(MAX_GAP_BYTES)
        .map(|start| &bytes[start..])
        .filter(|next| next.starts_with(&bytes[..4]));
    let is_frame =
        |next: Ifd| next.list_chunks().next().is_some() && next.get_integer(WIDTH) == tags.get_integer(WIDTH);
    if next.take(4).filter_map(Ifd::parse).any(is_frame) {
        Err(trailer::create_stream_error(Format::Tiff))
    } else {
        Ok(())
    }
}

pub fn decode(bytes: &mut [u8], allocator: PixelAllocator) -> Result<Decoded, CodecError> {
    let mut images = Ifd::parse_images(bytes);
    select_main_image(&mut images)?;
    let mut tags = read_main_tags(bytes, &images)?;
    check_chunks(&tags, bytes.len())?;
    reject_next_frame(bytes, &tags)?;
    let photometric = tags
        .get_integer(PHOTOMETRIC)
        .ok_or_else(|| create_corrupt_error("the PhotometricInterpretation tag is missing"))?;
    let bits = tags.get_integer(BITS_PER_SAMPLE).unwrap_or(1).min(u8::MAX.into()) as u8;
    let samples_per_pixel = tags.get_integer(SAMPLES_PER_PIXEL).unwrap_or(1).min(u16::MAX.into()) as usize;
    let [width, height] = get_size(&tags);
    allocator.check_size(width, height)?;
    let (source_indices, is_premultiplied) = map_channels(&tags, photometric, bits, samples_per_pixel)?;
    let is_float = tags.get_integer(SAMPLE_FORMAT) == Some(FLOAT_FORMAT);
    let max_pixel_count = match tags.get_integer(COMPRESSION) {
        Some(GROUP_4_COMPRESSION | repack::ZSTANDARD_COMPRESSION | repack::WEBP_COMPRESSION) => u64::MAX,
        _ => bytes.len() as u64 * MAX_PIXELS_PER_BYTE * u64::from((8 / bits).max(1)),
    };
    let (size, channels, mut allocator) = ([width as u32, height as u32], source_indices.len(), allocator);
    if is_float && width * height <= max_pixel_count {
        // Each channel has a 16-bit sample, and a float of twice that size.
        allocator.reserve(size, 3 * channels, true)?;
    }
    let mut pixels = allocator.allocate(size, channels, bits > 8, max_pixel_count)?;

    // Marking the image as greyscale makes the decoder return all samples unconverted. Otherwise it rejects palette
    // images, and corrupts compressed images that have an extra channel.
    Ifd::overwrite_integer(bytes, PHOTOMETRIC, BLACK_IS_ZERO as u8);
    let read_samples = |output: &mut [u8]| {
        let repacked = repack::repack_image(bytes, &tags, false)?;
        let (file, size) = (repacked.as_deref().unwrap_or(bytes), [width as usize, height as usize]);
        chunks::read_samples(file, size, &source_indices, file.len() as u64 * MAX_PIXELS_PER_BYTE * 8, output)
    };
    let mut floats = None;
    if let Some(block_size) = ycbcr::get_block_size(&tags) {
        ycbcr::read_subsampled(bytes, &tags, block_size, &mut pixels)?;
    } else if is_float {
        let mut stored = allocate(pixels.width * pixels.height * channels * usize::from(bits / 8))?;
        read_samples(&mut stored)?;
        floats = Some(FloatSamples::new(stored, bits, is_premultiplied, mask::parse_nodata(&tags), &mut pixels));
    } else {
        read_samples(pixels.samples.bytes_mut())?;
    }
    if !is_float {
        mask::apply_nodata(&mut tags, photometric, bits, &mut pixels);
        convert_integer_samples(&mut pixels, &tags, photometric, bits)?;
        if is_premultiplied {
            pixels.unpremultiply_alpha();
        }
    }
    let mut metadata = read_metadata(tags);
    if (0..samples_per_pixel).any(|sample| !source_indices.contains(&sample)) {
        metadata.warnings.push("extra channels were dropped".into());
    }
    let has_stored_mask = mask::read_sub_images(bytes, &images, &mut pixels, &mut metadata)?;
    floats.iter_mut().for_each(|floats| floats.has_stored_mask = has_stored_mask);
    metadata.float_samples = floats;
    if photometric == CMYK {
        profile::convert_cmyk(&mut pixels, &mut metadata)?;
    }
    Ok(Decoded { pixels, metadata })
}

/// Makes `images[0]` the first image of `bytes`, and returns its tags. A thumbnail that was first adds its metadata.
fn read_main_tags(bytes: &mut [u8], images: &[(usize, Ifd)]) -> Result<Ifd, CodecError> {
    let parse_first =
        |bytes: &[u8]| Ifd::parse(bytes).ok_or_else(|| create_corrupt_error("there is no image file directory"));
    let mut tags = parse_first(bytes)?;
    if let [(offset, _), _, ..] = images {
        Ifd::set_first_offset(bytes, *offset);
        let main_tags = parse_first(bytes)?;
        tags.values.retain(|&tag, _| !is_storage_tag(tag));
        tags.values.extend(main_tags.values);
        tags.children.extend(main_tags.children);
    }
    Ok(tags)
}

/// Converts stored values to grey or RGB levels that span the sample type. CMYK is only scaled.
fn convert_integer_samples(pixels: &mut Pixels, tags: &Ifd, photometric: u64, bits: u8) -> Result<(), CodecError> {
    let (channels, sample_bytes) = (pixels.channels, usize::from(bits.div_ceil(8)));
    let bytes = pixels.samples.bytes_mut();
    if bits < 8 && photometric != PALETTE {
        bytes.iter_mut().for_each(|sample| *sample *= u8::MAX / ((1 << bits) - 1));
    }
    match photometric {
        WHITE_IS_ZERO => {
            let greys = bytes.chunks_exact_mut(channels * sample_bytes).flat_map(|pixel| &mut pixel[..sample_bytes]);
            greys.for_each(|byte| *byte = !*byte);
        }
        PALETTE => {
            let palette: Vec<u8> = tags.get_integers(COLOUR_MAP).map(|entry| (entry >> 8) as u8).collect();
            if palette.len() != 3 << bits {
                return Err(create_corrupt_error("the palette is incomplete"));
            }
            for pixel in bytes.as_chunks_mut::<3>().0 {
                *pixel = [0, 1, 2].map(|channel| palette[(channel << bits) + usize::from(pixel[0])]);
            }
        }
        YCBCR => ycbcr::convert_to_rgb(bytes, tags),
        _ => {}
    }
    Ok(())
}

/// Returns the stored sample index of each output channel, and whether alpha is premultiplied.
fn map_channels(
    tags: &Ifd,
    photometric: u64,
    bits: u8,
    samples_per_pixel: usize,
) -> Result<(Vec<usize>, bool), CodecError> {
    const ASSOCIATED: u64 = 1;
    const UNASSOCIATED: u64 = 2;
    let sample_format = tags.get_integer(SAMPLE_FORMAT).unwrap_or(1);
    let is_supported_depth = match sample_format {
        1 => matches!(bits, 1 | 2 | 4 | 8 | 16),
        FLOAT_FORMAT => matches!(bits, 16 | 32 | 64),
        _ => return Err(create_unsupported_error("signed or complex samples")),
    };
    let mut source_indices = match photometric {
        _ if !is_supported_depth => return Err(create_unsupported_error(format_args!("{bits}-bit samples"))),
        _ if sample_format == FLOAT_FORMAT && !matches!(photometric, BLACK_IS_ZERO | RGB) => {
            return Err(create_unsupported_error("floating-point samples that are not grey or RGB"));
        }
        // By default, GDAL tags all but 8-bit RGB as greyscale with unspecified extra samples.
        BLACK_IS_ZERO if samples_per_pixel >= 3 && tags.get_integers(EXTRA_SAMPLES).take(2).all(|value| value == 0) => {
            vec![0, 1, 2]
        }
        WHITE_IS_ZERO | BLACK_IS_ZERO => vec![0],
        PALETTE if bits <= 8 => vec![0; 3],
        RGB => vec![0, 1, 2],
        YCBCR if bits == 8 => vec![0, 1, 2],
        CMYK => vec![0, 1, 2, 3],
        YCBCR => return Err(create_unsupported_error("YCbCr colours that are not 8-bit")),
        8..=10 => return Err(create_unsupported_error("Lab colours")),
        _ => return Err(create_unsupported_error(format_args!("photometric interpretation {photometric}"))),
    };
    let first_extra = source_indices[source_indices.len() - 1] + 1;
    if samples_per_pixel < first_extra {
        return Err(create_corrupt_error("there are too few channels"));
    }
    // Some encoders write alpha without an ExtraSamples tag.
    let extra_sample_types = tags
        .get_integers(EXTRA_SAMPLES)
        .skip(if photometric == BLACK_IS_ZERO { first_extra - 1 } else { 0 })
        .chain([UNASSOCIATED]);
    let alpha = (first_extra..samples_per_pixel)
        .zip(extra_sample_types)
        .find(|&(_, value)| matches!(value, ASSOCIATED | UNASSOCIATED));
    if alpha.is_some() && photometric > RGB {
        return Err(create_unsupported_error("alpha with CMYK, YCbCr or a palette"));
    }
    source_indices.extend(alpha.map(|(sample, _)| sample));
    Ok((source_indices, alpha.is_some_and(|(_, value)| value == ASSOCIATED)))
}

fn read_metadata(mut tags: Ifd) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.uncompressed = tags.get_integer(COMPRESSION).unwrap_or(1) == 1;
    metadata.profile = tags.take_bytes(PROFILE);
    metadata.xmp = tags.take_bytes(XMP);
    metadata.iptc = tags.take_bytes(IPTC);
    metadata.add_photoshop_resources(&tags.take_bytes(PHOTOSHOP).unwrap_or_default());
    metadata.warn_blocks_dropped(tags.take_bytes(C2PA).map(|_| C2PA_NAME.into()));
    metadata.warnings.extend(tags.list_losses());
    if tags.values.contains_key(&LAYERS) {
        metadata.warnings.push("Photoshop layers were dropped".into());
    }
    if let [&[x, x_denominator], &[y, y_denominator]] =
        RESOLUTION.map(|tag| tags.get_integers(tag).collect::<Vec<_>>()).each_ref().map(Vec::as_slice)
        && let unit @ (2 | 3) = tags.get_integer(RESOLUTION_UNIT).unwrap_or(2)
        && x_denominator.min(y_denominator) > 0
    {
        let units_per_inch = if unit == 2 { 1.0 } else { 2.54 };
        metadata.dots_per_inch =
            Some([x as f64 / x_denominator as f64, y as f64 / y_denominator as f64].map(|dots| dots * units_per_inch));
    }
    tags.values.retain(|&tag, _| !is_storage_tag(tag));
    metadata.exif = Some(tags).filter(|tags| !tags.values.is_empty() || !tags.children.is_empty());
    metadata
}
