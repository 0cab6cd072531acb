//! ICC profile handling. Matrix/TRC profiles are preserved; images with other profiles are converted to sRGB.

use moxcms::{
    CicpProfile, ColorProfile, DataColorSpace, Layout, MatrixCoefficients, TransferCharacteristics, TransformOptions,
};
use rayon::prelude::*;

use super::colour::{ColourSpace, build_black_point_lut};
use super::metadata::Metadata;
use super::pixels::Samples;
use super::sample::{IntegerSample, PIXELS_PER_TASK, allocate};
use super::{CodecError, Pixels};

pub(super) const HDR_UNSUPPORTED: &str = "this is an HDR photo (PQ or HLG), which is not supported; export it as SDR";

fn parse_profile(metadata: &Metadata) -> Option<ColorProfile> {
    ColorProfile::new_from_slice(metadata.profile.as_ref()?).ok()
}

/// Serialises `profile` with a fixed creation date, so that the same input always gives the same file.
pub(super) fn encode_profile(profile: &ColorProfile) -> Result<Vec<u8>, CodecError> {
    let mut bytes = profile.encode()?;
    bytes[24..36].copy_from_slice([2020u16, 1, 1, 0, 0, 0].map(u16::to_be_bytes).as_flattened());
    Ok(bytes)
}

/// Builds the profile for H.273 code points. Returns `None` if `transfer` has no ICC curve.
pub(super) fn build_cicp_profile(
    primaries: u8,
    transfer: u8,
    is_grey: bool,
) -> Result<Option<ColorProfile>, CodecError> {
    let profile = ColorProfile::new_from_cicp(CicpProfile {
        color_primaries: primaries.try_into()?,
        transfer_characteristics: transfer.try_into()?,
        matrix_coefficients: MatrixCoefficients::Identity,
        full_range: true,
    });
    let Some(curve) = profile.red_trc.clone() else { return Ok(None) };
    let mut grey_profile = ColorProfile::new_gray_with_gamma(1.0);
    grey_profile.gray_trc = Some(curve);
    Ok(Some(if is_grey { grey_profile } else { profile }))
}

/// Returns the encoded profile for a HEIF `nclx` property, or `None` for sRGB.
pub(super) fn build_nclx_profile(primaries: u8, transfer: u8, is_grey: bool) -> Result<Option<Vec<u8>>, CodecError> {
    const SRGB_TRANSFER: u8 = 13;
    const DISPLAY_P3_PRIMARIES: u8 = 12;
    // Phones label sRGB photos with the code points of BT.601 or BT.709 video, and viewers show them as sRGB.
    let primaries = if is_grey || matches!(primaries, 0..=3 | 5 | 6) { 1 } else { primaries };
    let transfer = if matches!(transfer, 0..=3 | 6 | 14 | 15) { SRGB_TRANSFER } else { transfer };
    let profile = match (primaries, transfer) {
        (1, SRGB_TRANSFER) => None,
        (DISPLAY_P3_PRIMARIES, SRGB_TRANSFER) => Some(ColorProfile::new_display_p3()),
        _ => build_cicp_profile(primaries, transfer, is_grey)?,
    };
    profile.as_ref().map(encode_profile).transpose()
}

/// Sets the colour space of `pixels`. An unparsable profile is preserved, and the pixels are treated as sRGB.
pub(super) fn assign_colour_space(pixels: &mut Pixels, metadata: &mut Metadata) -> Result<(), CodecError> {
    let Some(profile) = parse_profile(metadata) else {
        if metadata.profile.is_none() && !pixels.is_grey() && metadata.exif_indicates_adobe_rgb() {
            pixels.space = ColourSpace::from_profile(&ColorProfile::new_adobe_rgb());
            metadata.profile = Some(encode_profile(&ColorProfile::new_adobe_rgb())?);
        }
        return Ok(());
    };
    let transfer = profile.cicp.map(|cicp| cicp.transfer_characteristics);
    if matches!(transfer, Some(TransferCharacteristics::Smpte2084 | TransferCharacteristics::Hlg)) {
        return Err(HDR_UNSUPPORTED.into());
    }
    pixels.space = ColourSpace::from_profile(&profile);
    let expected_space = if pixels.is_grey() { DataColorSpace::Gray } else { DataColorSpace::Rgb };
    if profile.color_space != expected_space {
        convert_to_srgb(pixels, metadata, "the colour profile does not match the channel layout");
    } else if expected_space == DataColorSpace::Rgb && profile.red_trc.is_none() {
        let layout = if pixels.has_alpha() { Layout::Rgba } else { Layout::Rgb };
        pixels.samples = apply_lut_profile(&pixels.samples, &profile, layout, layout)?;
        convert_to_srgb(pixels, metadata, "the colour profile is a lookup table");
    }
    Ok(())
}

pub(super) fn convert_to_srgb(pixels: &mut Pixels, metadata: &mut Metadata, reason: &str) {
    pixels.convert_to_srgb();
    metadata.drop_profile();
    metadata.warnings.push(format!("{reason}, so the output is sRGB, with no profile"));
}

/// Converts four-channel CMYK `pixels` to sRGB.
pub(super) fn convert_cmyk(pixels: &mut Pixels, metadata: &mut Metadata) -> Result<(), CodecError> {
    fn convert_without_profile<S: IntegerSample>(cmyk: &[S]) -> Vec<S> {
        let complement = |sample: S| 1.0 - sample.to_normalised();
        let colours = cmyk.as_chunks::<4>().0.iter();
        colours
            .flat_map(|&[cmyk @ .., black]| {
                cmyk.map(|sample| S::from_normalised(complement(sample) * complement(black)))
            })
            .collect()
    }
    let profile = parse_profile(metadata).filter(|profile| profile.color_space == DataColorSpace::Cmyk);
    pixels.samples = match (profile, &pixels.samples) {
        // moxcms uses the RGBA layout for any four channels.
        (Some(profile), cmyk) => apply_lut_profile(cmyk, &profile, Layout::Rgba, Layout::Rgb)?,
        (None, Samples::U8(cmyk)) => Samples::U8(convert_without_profile(cmyk)),
        (None, Samples::U16(cmyk)) => Samples::U16(convert_without_profile(cmyk)),
    };
    pixels.channels = 3;
    metadata.drop_profile();
    metadata.warnings.push("the CMYK colours were converted to sRGB".into());
    Ok(())
}

/// Converts to sRGB with black point compensation, without which printed black would resemble haze.
fn apply_lut_profile(
    samples: &Samples,
    profile: &ColorProfile,
    input_layout: Layout,
    output_layout: Layout,
) -> Result<Samples, CodecError> {
    fn transform_samples<S: IntegerSample>(
        samples: &[S],
        profile: &ColorProfile,
        input_layout: Layout,
        output_layout: Layout,
    ) -> Result<Vec<S>, CodecError> {
        let transform = profile.create_transform_16bit(
            input_layout,
            &ColorProfile::new_srgb(),
            output_layout,
            TransformOptions::default(),
        );
        let transform = transform.map_err(|cause| format!("the colour profile cannot be used: {cause}"))?;
        let (input_channels, output_channels) = (input_layout.channels(), output_layout.channels());
        let (darkest, mut black) = (if profile.color_space == DataColorSpace::Cmyk { u16::MAX } else { 0 }, [0; 4]);
        transform.transform(&[darkest; 4][..input_channels], &mut black[..output_channels])?;
        let black_point_lut = build_black_point_lut([black[0], black[1], black[2]]);
        let mut converted = allocate::<S>(samples.len() / input_channels * output_channels)?;
        let chunks = samples
            .par_chunks(PIXELS_PER_TASK * input_channels)
            .zip(converted.par_chunks_mut(PIXELS_PER_TASK * output_channels));
        chunks.try_for_each(|(samples, converted)| -> Result<(), CodecError> {
            let samples_u16: Vec<u16> =
                samples.iter().map(|sample| u16::from_normalised(sample.to_normalised())).collect();
            let mut colours = vec![0; converted.len()];
            transform.transform(&samples_u16, &mut colours)?;
            let stored = samples.chunks_exact(input_channels).zip(colours.chunks_exact(output_channels));
            for (pixel, (stored, colour)) in converted.chunks_exact_mut(output_channels).zip(stored) {
                (0..3).for_each(|channel| {
                    pixel[channel] = S::from_normalised(black_point_lut[usize::from(colour[channel])])
                });
                pixel[3..].copy_from_slice(&stored[3..output_channels]);
            }
            Ok(())
        })?;
        Ok(converted)
    }
    Ok(match samples {
        Samples::U8(samples) => Samples::U8(transform_samples(samples, profile, input_layout, output_layout)?),
        Samples::U16(samples) => Samples::U16(transform_samples(samples, profile, input_layout, output_layout)?),
    })
}
