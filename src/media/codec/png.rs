//! PNG codec. Indexed colour is expanded to RGB, because the output has more colours than the palette.

use std::borrow::Cow;
use std::io::Cursor;

use moxcms::{Chromaticity, ColorPrimaries, ColorProfile, XyY, curve_from_gamma};
use png::text_metadata::{ITXtChunk, TEXtChunk};
use png::{BitDepth, ColorType, Info, PixelDimensions, ScaledFloat, Unit};

use super::{
    C2PA_NAME, CodecError, Decoded, Format, INCHES_PER_METRE, MAX_METADATA_BYTES, Metadata, PixelAllocator, Pixels,
    Samples, create_animation_error, create_corrupt_error, profile, trailer,
};
use crate::media::hdr;
use crate::media::sample::IntegerSample;

const XMP_KEYWORD: &str = "XML:com.adobe.xmp";
const RAW_PROFILE_PREFIX: &str = "Raw profile type ";
/// Deflate's maximum compression ratio is 1032:1, and a pixel takes at least one bit.
const MAX_PIXELS_PER_BYTE: u64 = 1032 * 8;

pub fn decode(bytes: &[u8], allocator: PixelAllocator) -> Result<Decoded, CodecError> {
    let mut decoder = png::Decoder::new_with_limits(Cursor::new(bytes), png::Limits { bytes: MAX_METADATA_BYTES });
    decoder.set_transformations(png::Transformations::EXPAND);
    let (width, height) = decoder.read_header_info().map_err(create_corrupt_error)?.size();
    allocator.check_size(width.into(), height.into())?;
    let mut reader = decoder.read_info().map_err(create_corrupt_error)?;
    let info = reader.info();
    if info.animation_control.is_some_and(|control| control.num_frames > 1 || info.frame_control.is_none()) {
        return Err(create_animation_error(Format::Png));
    }
    let (colour, depth) = reader.output_color_type();
    let max_pixel_count = bytes.len() as u64 * MAX_PIXELS_PER_BYTE;
    let mut pixels =
        allocator.allocate([width, height], colour.samples(), depth == BitDepth::Sixteen, max_pixel_count)?;
    reader.next_frame(pixels.samples.bytes_mut()).map_err(create_corrupt_error)?;
    // Metadata may follow the pixels.
    reader.finish().map_err(create_corrupt_error)?;
    swap_big_endian(&mut pixels);
    let mut metadata = read_metadata(reader.info(), pixels.is_grey())?;
    check_remaining_data(bytes, &mut metadata)?;
    if reader.info().coding_independent_code_points.is_some_and(|cicp| !cicp.is_video_full_range_image) {
        match &mut pixels.samples {
            Samples::U8(samples) => expand_narrow_range(samples, pixels.channels),
            Samples::U16(samples) => expand_narrow_range(samples, pixels.channels),
        }
    }
    Ok(Decoded { pixels, metadata })
}

/// Reports unknown chunks and appended data, and rejects a frame stream.
fn check_remaining_data(bytes: &[u8], metadata: &mut Metadata) -> Result<(), CodecError> {
    /// Chunks that are converted, or that only describe the input's encoding.
    const KNOWN_CHUNKS: &str = "IHDR PLTE IDAT IEND tRNS cHRM gAMA iCCP sBIT sRGB cICP tEXt zTXt iTXt bKGD hIST pHYs \
                                sPLT eXIf tIME acTL fcTL iDOT";
    let (mut rest, mut dropped_names) = (&bytes[8..], Vec::new());
    while let Some(([length, name], _)) = rest.as_chunks::<4>().0.split_first_chunk() {
        rest = rest.get((u32::from_be_bytes(*length) as usize).saturating_add(12)..).unwrap_or_default();
        match name {
            b"IEND" => break,
            b"caBX" => dropped_names.push(C2PA_NAME.into()),
            _ if KNOWN_CHUNKS.split(' ').any(|known| known.as_bytes() == name) => {}
            _ => dropped_names.push(format!("the {} chunk", name.escape_ascii())),
        }
    }
    metadata.warn_blocks_dropped(dropped_names);
    trailer::report_unknown_data(rest, metadata);
    trailer::reject_next_frame(rest, Format::Png)
}

/// Scales colours from 16 to 235, or 256 times that at 16 bits, to the full range. Alpha is always full-range.
fn expand_narrow_range<S: IntegerSample>(samples: &mut [S], channels: usize) {
    let (scale, colour_count) = ((S::MAX_VALUE + 1.0) / 256.0, if channels < 3 { 1 } else { 3 });
    for sample in samples.chunks_exact_mut(channels).flat_map(|pixel| &mut pixel[..colour_count]) {
        *sample = S::from_normalised(((*sample).into() / scale - 16.0) / 219.0);
    }
}

fn swap_big_endian(pixels: &mut Pixels) {
    if let Samples::U16(samples) = &mut pixels.samples {
        samples.iter_mut().for_each(|sample| *sample = sample.to_be());
    }
}

fn read_metadata(info: &Info, is_grey: bool) -> Result<Metadata, CodecError> {
    let mut metadata = Metadata::default();
    metadata.profile = match (build_cicp_profile(info, is_grey)?, &info.icc_profile) {
        (Some(profile), embedded) => {
            if embedded.is_some() {
                metadata.warnings.push("the ICC profile was replaced, because the cICP chunk overrides it".into());
            }
            profile.as_ref().map(profile::encode_profile).transpose()?
        }
        (None, Some(profile)) => Some(profile.to_vec()),
        (None, None) => build_gamma_profile(info, is_grey).as_ref().map(profile::encode_profile).transpose()?,
    };
    info.exif_metadata.iter().for_each(|exif| metadata.set_exif(exif));
    let density = info.pixel_dims.filter(|density| density.unit == Unit::Meter);
    metadata.dots_per_inch = density.map(|dots| [dots.xppu, dots.yppu].map(|dots| f64::from(dots) / INCHES_PER_METRE));
    for (keyword, text) in read_text_chunks(info, &mut metadata.warnings) {
        match keyword.strip_prefix(RAW_PROFILE_PREFIX) {
            None if keyword == XMP_KEYWORD => metadata.xmp = Some(text.into_bytes()),
            None => metadata.text_chunks.push((keyword, text)),
            Some("exif" | "APP1") => metadata.set_exif(&decode_raw_profile(&text)),
            Some("xmp") => metadata.xmp = Some(decode_raw_profile(&text)),
            Some("8bim" | "iptc") => metadata.add_iptc_or_photoshop_resources(decode_raw_profile(&text)),
            Some(_) => metadata.text_chunks.push((keyword, text)),
        }
    }
    Ok(metadata)
}

fn read_text_chunks(info: &Info, warnings: &mut Vec<String>) -> Vec<(String, String)> {
    let mut text_chunks: Vec<_> =
        info.uncompressed_latin1_text.iter().map(|chunk| (chunk.keyword.clone(), chunk.text.clone())).collect();
    let mut remaining_bytes = MAX_METADATA_BYTES;
    let mut add_chunk = |keyword: &str, decompress: &mut dyn FnMut(usize) -> Result<String, png::DecodingError>| {
        match decompress(remaining_bytes) {
            Ok(text) => {
                remaining_bytes = remaining_bytes.saturating_sub(text.len());
                text_chunks.push((keyword.to_owned(), text));
            }
            Err(_) => {
                // A failed chunk may have decompressed up to the limit. Halving it bounds the total time.
                remaining_bytes /= 2;
                warnings.push(format!("the text chunk {keyword:?} is corrupt or too long, and was dropped"));
            }
        }
    };
    for mut chunk in info.compressed_latin1_text.iter().cloned() {
        add_chunk(&chunk.keyword.clone(), &mut |limit| {
            chunk.decompress_text_with_limit(limit).and_then(|()| chunk.get_text())
        });
    }
    for mut chunk in info.utf8_text.iter().cloned() {
        add_chunk(&chunk.keyword.clone(), &mut |limit| {
            chunk.decompress_text_with_limit(limit).and_then(|()| chunk.get_text())
        });
    }
    text_chunks
}

/// Decodes the raw profile format of ImageMagick and exiv2: an empty line, a name, a length, then hexadecimal data.
fn decode_raw_profile(text: &str) -> Vec<u8> {
    let digits = text.lines().skip(3).flat_map(str::chars).map_while(|digit| digit.to_digit(16));
    digits.collect::<Vec<_>>().as_chunks().0.iter().map(|[high, low]| (high << 4 | low) as u8).collect()
}

fn encode_resources_chunk(resources: Vec<u8>) -> (String, String) {
    let digits: String = resources.iter().map(|byte| format!("{byte:02x}")).collect();
    (format!("{RAW_PROFILE_PREFIX}iptc"), format!("\niptc\n{:8}\n{digits}\n", resources.len()))
}

/// Returns `None` if there is no usable cICP chunk, and `Some(None)` if it specifies sRGB.
fn build_cicp_profile(info: &Info, is_grey: bool) -> Result<Option<Option<ColorProfile>>, CodecError> {
    const UNSPECIFIED: u8 = 2;
    let Some(cicp) = info.coding_independent_code_points else { return Ok(None) };
    match (cicp.color_primaries, cicp.transfer_function) {
        (_, transfer) if hdr::is_hdr_transfer(transfer) => Err(profile::HDR_UNSUPPORTED.into()),
        (UNSPECIFIED, _) | (_, UNSPECIFIED) if info.icc_profile.is_some() => Ok(None),
        (1 | UNSPECIFIED, 1 | UNSPECIFIED | 13) => Ok(Some(None)),
        (primaries, transfer) => Ok(profile::build_cicp_profile(primaries, transfer, is_grey)?.map(Some)),
    }
}

/// Builds the profile that the gAMA and cHRM chunks describe. Returns `None` for sRGB.
fn build_gamma_profile(info: &Info, is_grey: bool) -> Option<ColorProfile> {
    if info.srgb.is_some() {
        return None;
    }
    // Encoders write gamma 2.2 and the BT.709 primaries to mean sRGB.
    let gamma = info.gama_chunk.map(|inverse| 1.0 / inverse.into_value());
    let gamma = gamma.filter(|gamma| (0.1..10.0).contains(gamma) && (gamma - 2.2).abs() > 0.05);
    if is_grey {
        return gamma.map(ColorProfile::new_gray_with_gamma);
    }
    let to_chromaticity = |(x, y): (ScaledFloat, ScaledFloat)| Chromaticity::new(x.into_value(), y.into_value());
    let is_srgb = |red: Chromaticity, green: Chromaticity| (red.x - 0.64).abs() + (green.x - 0.3).abs() < 0.01;
    let primaries = info.chrm_chunk.filter(|chunk| {
        to_chromaticity(chunk.white).y > 0.0 && !is_srgb(to_chromaticity(chunk.red), to_chromaticity(chunk.green))
    });
    if gamma.is_none() && primaries.is_none() {
        return None;
    }
    let mut profile = ColorProfile::new_srgb();
    (profile.cicp, profile.description) = (None, None);
    if let Some(gamma) = gamma {
        [profile.red_trc, profile.green_trc, profile.blue_trc] = [(); 3].map(|()| Some(curve_from_gamma(gamma)));
    }
    if let Some(chunk) = primaries {
        let [white, red, green, blue] = [chunk.white, chunk.red, chunk.green, chunk.blue].map(to_chromaticity);
        profile.update_rgb_colorimetry(
            XyY { x: white.x.into(), y: white.y.into(), yb: 1.0 },
            ColorPrimaries { red, green, blue },
        );
    }
    Some(profile)
}

/// Leaves 16-bit `pixels` in big-endian byte order.
pub fn encode(pixels: &mut Pixels, metadata: &Metadata) -> Result<Vec<u8>, CodecError> {
    let mut info = Info::with_size(pixels.width as u32, pixels.height as u32);
    info.color_type =
        [ColorType::Grayscale, ColorType::GrayscaleAlpha, ColorType::Rgb, ColorType::Rgba][pixels.channels - 1];
    info.bit_depth = if pixels.is_sixteen_bit() { BitDepth::Sixteen } else { BitDepth::Eight };
    info.icc_profile = metadata.profile.as_deref().map(Cow::Borrowed);
    info.exif_metadata = metadata.exif.as_ref().map(|exif| exif.to_bytes().into());
    info.pixel_dims = metadata.dots_per_inch.map(|density| {
        let [xppu, yppu] = density.map(|dots| (dots * INCHES_PER_METRE).round() as u32);
        PixelDimensions { xppu, yppu, unit: Unit::Meter }
    });
    info.utf8_text.extend(metadata.xmp.iter().map(|xmp| ITXtChunk::new(XMP_KEYWORD, String::from_utf8_lossy(xmp))));
    // A JPEG comment often ends in NUL, which PNG's text may not contain.
    let comments =
        metadata.comments.iter().map(|comment| ("Comment".into(), String::from_utf8_lossy(comment).replace('\0', "")));
    for (keyword, text) in metadata
        .text_chunks
        .iter()
        .cloned()
        .chain(comments)
        .chain(metadata.encode_photoshop_resources().map(encode_resources_chunk))
    {
        if text.is_ascii() {
            info.uncompressed_latin1_text.push(TEXtChunk::new(keyword, text));
        } else {
            info.utf8_text.push(ITXtChunk::new(keyword, text));
        }
    }
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::with_info(&mut bytes, info)?;
    // Higher levels gain little on photographic noise.
    encoder.set_compression(png::Compression::Fast);
    let mut writer = encoder.write_header()?;
    swap_big_endian(pixels);
    writer.write_image_data(pixels.samples.bytes())?;
    writer.finish()?;
    Ok(bytes)
}
