//! The PQ and HLG transfer functions, and tone mapping of HDR photos to a standard dynamic range.

use moxcms::ColorProfile;
use rayon::prelude::*;

use super::colour::transform_colour;
use super::metadata::Metadata;
use super::pixels::{Pixels, Samples};
use super::sample::{IntegerSample, PIXELS_PER_TASK};
use super::srgb::encode_srgb;
use super::{CodecError, profile};

/// The H.273 code points of the transfer functions.
const PQ: u8 = 16;
const HLG: u8 = 18;
/// The luminance of diffuse white in ITU-R BT.2408, in cd/m².
pub(super) const REFERENCE_WHITE: f32 = 203.0;
/// The peak luminance of HLG's reference display, which is also mapped to white for PQ.
const PEAK_LUMINANCE: f32 = 1000.0;
/// Linear values below this are unchanged.
const KNEE: f32 = 0.5;

pub(super) fn is_hdr_transfer(transfer: u8) -> bool {
    matches!(transfer, PQ | HLG)
}

/// Maps linear values from `KNEE` to `peak` smoothly onto `KNEE` to 1. It is the identity if `peak` is at most 1.
pub(super) fn compress_highlights(value: f32, peak: f32) -> f32 {
    let [excess, peak_excess] = [value, peak.max(1.0)].map(|value| (value - KNEE) / (1.0 - KNEE));
    if excess <= 0.0 {
        return value;
    }
    KNEE + (1.0 - KNEE) * excess * (1.0 + excess / (peak_excess * peak_excess)) / (1.0 + excess)
}

/// Returns the luminance of a PQ `signal` in cd/m², as in ITU-R BT.2100.
pub(super) fn decode_pq(signal: f64) -> f64 {
    let [m1, m2, c1, c2, c3] = [2610.0 / 16384.0, 2523.0 / 32.0, 107.0 / 128.0, 2413.0 / 128.0, 2392.0 / 128.0];
    let power = signal.powf(1.0 / m2);
    10_000.0 * ((power - c1).max(0.0) / (c2 - c3 * power)).powf(1.0 / m1)
}

/// Returns the scene light of an HLG `signal`, from 0 to 1, as in ITU-R BT.2100.
pub(super) fn decode_hlg_scene_light(signal: f64) -> f64 {
    let [a, b, c] = [0.178_832_77, 0.284_668_92, 0.559_910_73];
    if signal <= 0.5 { signal * signal / 3.0 } else { (((signal - c) / a).exp() + b) / 12.0 }
}

/// Converts `pixels` to Display P3, or to sRGB grey. `primaries` and `transfer` are H.273 code points.
pub(super) fn convert_to_sdr(
    pixels: &mut Pixels,
    metadata: &mut Metadata,
    primaries: u8,
    transfer: u8,
) -> Result<(), CodecError> {
    let output_profile = ColorProfile::new_display_p3();
    let input_profile = match primaries {
        1 => ColorProfile::new_srgb(),
        12 => ColorProfile::new_display_p3(),
        _ => ColorProfile::new_bt2020(),
    };
    let matrix = output_profile.colorant_matrix().inverse().mat_mul(input_profile.colorant_matrix()).to_f32().v;
    let decode_signal = if transfer == PQ { decode_pq } else { decode_hlg_scene_light };
    let light_table: Vec<f32> = (0..=u16::MAX).map(|code| decode_signal(code.to_normalised().into()) as f32).collect();
    let convert_colour = |signal: [f32; 3]| {
        let light @ [red, green, blue] = signal.map(|value| light_table[usize::from(u16::from_normalised(value))]);
        // HLG's opto-optical transfer function has a system gamma of 1.2.
        let display_gain = if transfer == HLG {
            PEAK_LUMINANCE * (0.2627 * red + 0.678 * green + 0.0593 * blue).powf(0.2)
        } else {
            1.0
        };
        let colour = transform_colour(&matrix, light.map(|value| value * display_gain / REFERENCE_WHITE));
        // One gain for all channels preserves the hue.
        let brightest = colour.into_iter().fold(f32::MIN_POSITIVE, f32::max);
        let gain = compress_highlights(brightest, PEAK_LUMINANCE / REFERENCE_WHITE).min(1.0) / brightest;
        colour.map(|value| encode_srgb(gain * value))
    };
    match &mut pixels.samples {
        Samples::U8(samples) => convert_samples(samples, pixels.channels, convert_colour),
        Samples::U16(samples) => convert_samples(samples, pixels.channels, convert_colour),
    }
    metadata.profile = (!pixels.is_grey()).then(|| profile::encode_profile(&output_profile)).transpose()?;
    metadata.warnings.push("the HDR photo was tone-mapped to a standard dynamic range".into());
    Ok(())
}

fn convert_samples<S: IntegerSample>(
    samples: &mut [S],
    channels: usize,
    convert: impl Fn([f32; 3]) -> [f32; 3] + Sync,
) {
    let colour_count = if channels < 3 { 1 } else { 3 };
    samples.par_chunks_mut(PIXELS_PER_TASK * channels).for_each(|samples| {
        for pixel in samples.chunks_exact_mut(channels) {
            let colour = convert(std::array::from_fn(|channel| pixel[channel.min(colour_count - 1)].to_normalised()));
            pixel[..colour_count].copy_from_slice(&colour.map(S::from_normalised)[..colour_count]);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reference_white_has_same_level_in_pq_and_hlg() {
        // ITU-R BT.2408 gives 58% for PQ and 75% for HLG.
        for (transfer, signal) in [(PQ, 0.5807), (HLG, 0.75)] {
            let mut pixels = Pixels::new(1, 1, 3, Samples::U16(vec![u16::from_normalised(signal); 3]));
            convert_to_sdr(&mut pixels, &mut Metadata::default(), 9, transfer).unwrap();
            let expected = encode_srgb(compress_highlights(1.0, PEAK_LUMINANCE / REFERENCE_WHITE));
            assert!(pixels.to_srgb(|value| value).iter().all(|value| (value - expected).abs() < 2e-3), "{transfer}");
        }
    }

    #[test]
    fn highlight_compression_is_monotonic_and_maps_peak_to_white() {
        for peak in [1.0, 1.5, 16.0] {
            let values: Vec<_> = (0..=100).map(|step| compress_highlights(peak * step as f32 / 100.0, peak)).collect();
            assert!(values.is_sorted_by(|lower, higher| lower < higher) && (values[100] - 1.0).abs() < 1e-6);
        }
    }
}
