//! JPEG XL decoding, with libjxl.

mod libjxl;

use std::sync::{Arc, Mutex};

use image::metadata::Orientation;
use moxcms::ColorProfile;

use super::{
    C2PA_NAME, CodecError, Decoded, MAX_METADATA_BYTES, Metadata, PixelAllocator, Samples, create_animation_error,
};
use crate::media::colour::ColourSpace;
use crate::media::hdr;
use crate::media::sample::IntegerSample;
use crate::sync::lock;
use libjxl::{BasicInfo, Decoder};

/// How the decoder's output relates to the colours of the result.
enum ColourConversion {
    None,
    /// The decoder outputs extended-range sRGB, which is converted to the original profile.
    FromSrgb(Arc<ColourSpace>),
    /// The fields are H.273 code points.
    ToSdr {
        primaries: u8,
        transfer: u8,
    },
}

pub fn decode(bytes: &[u8], allocator: PixelAllocator) -> Result<Decoded, CodecError> {
    let mut metadata = Metadata::default();
    let mut decoder = Decoder::new(bytes)?;
    let info = decoder.read_header()?;
    if info.has_animation != 0 {
        return Err(create_animation_error("JPEG XL"));
    }
    let has_alpha = info.alpha_bits > 0;
    let channels = if info.colour_channel_count == 1 { 1 } else { 3 } + usize::from(has_alpha);
    let mut pixels = allocator.allocate(info.size, channels, info.bits_per_sample > 8, u64::MAX)?;
    let conversion = select_colour_conversion(&mut decoder, &info, &mut metadata)?;
    let space = if let ColourConversion::FromSrgb(space) = &conversion { Some(&**space) } else { None };
    let row_length = pixels.width * channels;
    match &mut pixels.samples {
        Samples::U8(samples) => read_samples(decoder, samples, row_length, channels, space)?,
        Samples::U16(samples) => read_samples(decoder, samples, row_length, channels, space)?,
    }
    if info.extra_channel_count > u32::from(has_alpha) {
        metadata.warnings.push("extra channels were dropped".into());
    }
    read_boxes(bytes, &mut metadata)?;
    // The codestream's orientation overrides that of EXIF.
    let orientation = info.orientation.try_into().ok().and_then(Orientation::from_exif);
    metadata.container_orientation = Some(orientation.unwrap_or(Orientation::NoTransforms));
    if let ColourConversion::ToSdr { primaries, transfer } = conversion {
        hdr::convert_to_sdr(&mut pixels, &mut metadata, primaries, transfer)?;
    }
    Ok(Decoded { pixels, metadata })
}

/// Configures the decoder's output colour space, and sets the profile of `metadata`.
fn select_colour_conversion(
    decoder: &mut Decoder,
    info: &BasicInfo,
    metadata: &mut Metadata,
) -> Result<ColourConversion, CodecError> {
    let encoding = decoder.get_colour_encoding();
    match &encoding {
        Some(encoding) if encoding.is_srgb() => return Ok(ColourConversion::None),
        Some(encoding)
            if let Some((primaries, transfer)) = encoding.get_code_points()
                && hdr::is_hdr_transfer(transfer) =>
        {
            return Ok(ColourConversion::ToSdr { primaries, transfer });
        }
        _ => {}
    }
    let profile = decoder.get_original_profile()?;
    if profile.get(16..20) == Some(b"CMYK") {
        return Err("CMYK JPEG XL is not supported; convert it to RGB".into());
    }
    if encoding.is_some() || info.uses_original_profile != 0 {
        metadata.profile = Some(profile);
        return Ok(ColourConversion::None);
    }
    // A lossy image is stored as XYB, which libjxl cannot convert to an ICC profile.
    decoder.request_srgb(info.colour_channel_count == 1)?;
    match ColorProfile::new_from_slice(&profile) {
        Ok(parsed) if info.colour_channel_count == 3 && parsed.red_trc.is_some() => {
            metadata.profile = Some(profile);
            Ok(ColourSpace::from_profile(&parsed).map_or(ColourConversion::None, ColourConversion::FromSrgb))
        }
        _ => {
            metadata.warnings.push("the colours were converted to sRGB, so the output has no profile".into());
            Ok(ColourConversion::None)
        }
    }
}

fn read_samples<S: IntegerSample>(
    decoder: Decoder,
    samples: &mut [S],
    row_length: usize,
    channels: usize,
    space: Option<&ColourSpace>,
) -> Result<(), CodecError> {
    let rows: Vec<_> = samples.chunks_mut(row_length).map(Mutex::new).collect();
    decoder.read_pixels(channels, &|[x, y], values| {
        let Some(mut row) = rows.get(y).map(lock) else { return };
        let span = row.get_mut(x * channels..).unwrap_or_default();
        span.iter_mut().zip(values).for_each(|(sample, &value)| *sample = S::from_normalised(value));
        if let Some(space) = space {
            let mut colours: Vec<f32> = values.chunks_exact(channels).flat_map(|pixel| &pixel[..3]).copied().collect();
            space.convert_from_srgb(&mut colours);
            for (pixel, colour) in span.chunks_exact_mut(channels).zip(colours.as_chunks::<3>().0) {
                pixel[..3].copy_from_slice(&colour.map(S::from_normalised));
            }
        }
    })
}

fn read_boxes(bytes: &[u8], metadata: &mut Metadata) -> Result<(), CodecError> {
    let mut dropped_names = Vec::new();
    let is_metadata = |name: &[u8; 4]| matches!(name, b"Exif" | b"xml ");
    for (name, content) in Decoder::read_boxes(bytes, is_metadata, MAX_METADATA_BYTES)? {
        match &name {
            b"Exif" => metadata.set_boxed_exif(&content),
            b"xml " if metadata.xmp.is_none() => metadata.xmp = Some(content),
            b"jhgm" => metadata.warn_auxiliary_images_dropped(),
            b"jumb" => dropped_names.push(format!("{C2PA_NAME} or other JUMBF data")),
            b"JXL " | b"ftyp" | b"jbrd" | b"free" | [b'j', b'x', b'l', _] => {}
            _ => dropped_names.push(format!("the {} box", name.trim_ascii().escape_ascii())),
        }
    }
    metadata.warn_blocks_dropped(dropped_names);
    Ok(())
}
