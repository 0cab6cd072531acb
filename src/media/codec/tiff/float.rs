//! Floating-point samples. A 16-bit copy is dehazed, and its change is added to the original values, so their
//! precision and their range are preserved.

use image::metadata::Orientation;

use super::*;
use crate::media::convert::orient_samples;

/// The white level is chosen so that at most this fraction of the samples exceeds it.
const MAX_HIGHLIGHT_FRACTION: f64 = 1e-3;
/// The white level is estimated from about this many pixels.
const SAMPLE_PIXEL_COUNT: usize = 1 << 18;

pub struct FloatSamples {
    values: Vec<f32>,
    /// The colour value that the 16-bit copy maps to its maximum.
    white_level: f32,
    /// Whether the file has its own mask, in addition to that which is derived from NaN and nodata.
    pub(super) has_stored_mask: bool,
}

impl FloatSamples {
    /// Fills the 16-bit `pixels` from `bytes`, which are native floats of `bits` bits.
    pub(super) fn new(
        bytes: Vec<u8>,
        bits: u8,
        is_premultiplied: bool,
        nodata: Option<f64>,
        pixels: &mut Pixels,
    ) -> Self {
        let mut values: Vec<f32> = match bits {
            16 => bytes.as_chunks().0.iter().map(|&value| half::f16::from_ne_bytes(value).to_f32()).collect(),
            32 => bytemuck::pod_collect_to_vec(&bytes),
            _ => bytes.as_chunks().0.iter().map(|&value| f64::from_ne_bytes(value) as f32).collect(),
        };
        drop(bytes);
        let (channels, colour_count) = (pixels.channels, pixels.count_colour_channels());
        if is_premultiplied {
            for (colour, alpha) in values.chunks_exact_mut(channels).map(|pixel| pixel.split_at_mut(colour_count)) {
                colour.iter_mut().filter(|_| alpha[0] > 0.0).for_each(|value| *value /= alpha[0]);
            }
        }
        let is_valid = |pixel: &[f32]| {
            let colour = &pixel[..colour_count];
            colour.iter().all(|value| value.is_finite())
                && nodata.is_none_or(|nodata| colour.iter().any(|&value| value != nodata as f32))
        };
        let step = (values.len() / channels / SAMPLE_PIXEL_COUNT) | 1;
        let sampled = values.chunks_exact(channels).step_by(step).filter(|pixel| is_valid(pixel));
        let white_level = select_white_level(sampled.flat_map(|pixel| &pixel[..colour_count]).copied().collect());
        if !values.chunks_exact(channels).all(is_valid) {
            let mask = values.chunks_exact(channels).map(|pixel| u8::MAX * u8::from(is_valid(pixel)));
            pixels.set_validity_mask(mask.collect());
        }
        pixels.is_full_range = true;
        let floats = Self { values, white_level, has_stored_mask: false };
        let levels = floats.get_channel_levels(pixels);
        let samples: &mut [u16] = bytemuck::cast_slice_mut(pixels.samples.bytes_mut());
        for ((sample, &value), &level) in samples.iter_mut().zip(&floats.values).zip(levels.iter().cycle()) {
            *sample = quantise_value(value, level);
        }
        floats
    }

    fn get_channel_levels(&self, pixels: &Pixels) -> Vec<f32> {
        let get_level = |channel| if channel < pixels.count_colour_channels() { self.white_level } else { 1.0 };
        (0..pixels.channels).map(get_level).collect()
    }

    /// Orients the values, which have the layout of `pixels`. Call it before `pixels` are oriented.
    pub fn apply_orientation(&mut self, pixels: &Pixels, orientation: Orientation) -> Result<(), String> {
        orient_samples(&mut self.values, [pixels.width, pixels.height], pixels.channels, orientation)
    }

    /// Returns the original values plus the change in `pixels`, or `None` if those no longer have the same layout.
    pub(super) fn add_changes(mut self, pixels: &Pixels) -> Option<Vec<f32>> {
        let Samples::U16(samples) = &pixels.samples else { return None };
        let levels = self.get_channel_levels(pixels);
        for ((value, &sample), &level) in self.values.iter_mut().zip(samples).zip(levels.iter().cycle()) {
            *value += (f32::from(sample) - f32::from(quantise_value(*value, level))) * (level / u16::MAX_VALUE);
        }
        (self.values.len() == samples.len()).then_some(self.values)
    }
}

fn quantise_value(value: f32, white_level: f32) -> u16 {
    if value.is_nan() { 0 } else { u16::from_normalised(value / white_level) }
}

/// Returns 1 or 255 for data in those conventional ranges, and otherwise a high percentile.
fn select_white_level(mut values: Vec<f32>) -> f32 {
    if values.is_empty() {
        return 1.0;
    }
    let rank = (values.len() as f64 * MAX_HIGHLIGHT_FRACTION) as usize;
    match *values.select_nth_unstable_by(rank, |first, second| second.total_cmp(first)).1 {
        ..=1.0 => 1.0,
        64.0..=255.0 => 255.0,
        percentile => percentile,
    }
}
