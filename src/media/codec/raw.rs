//! Develops DNG and camera RAW files to 16-bit sRGB, with LibRaw.

mod container;
mod crop;
mod libraw;
mod shading;

use moxcms::ColorProfile;
use rayon::prelude::*;

use super::{CodecError, Decoded, PixelAllocator, Samples, profile};
use crate::media::hdr::compress_highlights;
use crate::media::metadata::OrientationTransform;
use crate::media::sample::{IntegerSample, PIXELS_PER_TASK};
use crate::media::srgb::encode_srgb;
use libraw::Processor;

/// The exposure is raised until this fraction of the samples is white.
const CLIPPED_FRACTION: f64 = 1e-4;
/// Limits that gain, so that a night scene stays dark.
const MAX_AUTOMATIC_GAIN: f32 = 8.0;

pub fn decode(bytes: &mut [u8], mut allocator: PixelAllocator) -> Result<Decoded, CodecError> {
    let mut header = container::parse_header(bytes)?;
    let processor = Processor::open(bytes)?;
    allocator.reserve(processor.get_size(), 3, true)?;
    let developed = processor.develop(header.shading.is_empty(), &mut header.metadata.warnings)?;
    let (size, channels, linear) = developed.get_samples()?;
    let mut pixels = allocator.allocate(size, channels, true, u64::MAX)?;
    let (size, transform) =
        ([pixels.width, pixels.height], OrientationTransform::from_orientation(header.metadata.orientation()));
    if let Samples::U16(samples) = &mut pixels.samples {
        samples.copy_from_slice(linear);
        if !header.shading.is_empty() && channels == 3 {
            header.shading.correct_image(samples, size, transform, &developed.colour_matrix);
        } else if !header.shading.is_empty() {
            header.metadata.warnings.push("the monochrome DNG's lens shading correction was not applied".into());
        }
    }
    if let Some(bounds) = header.default_crop.and_then(|crop| crop.compute_bounds(size, transform)) {
        pixels.crop(bounds);
    }
    if let Samples::U16(samples) = &mut pixels.samples {
        let table = build_tone_table(samples, header.baseline_gain);
        samples
            .par_chunks_mut(PIXELS_PER_TASK)
            .for_each(|samples| samples.iter_mut().for_each(|sample| *sample = table[usize::from(*sample)]));
    }
    let mut metadata = header.metadata;
    metadata.is_developed_from_raw = true;
    metadata.drop_profile();
    metadata.profile = (channels == 3).then(|| profile::encode_profile(&ColorProfile::new_srgb())).transpose()?;
    Ok(Decoded { pixels, metadata })
}

/// Maps each linear value to sRGB. Highlights that `baseline_gain` would clip are compressed instead.
fn build_tone_table(linear: &[u16], baseline_gain: f32) -> Vec<u16> {
    let mut histogram = vec![0usize; 1 << 16];
    linear.iter().for_each(|&value| histogram[usize::from(value)] += 1);
    let (max_clipped_count, mut brighter_count) = ((linear.len() as f64 * CLIPPED_FRACTION) as usize, 0);
    let white = histogram.iter().rposition(|count| {
        brighter_count += count;
        brighter_count > max_clipped_count
    });
    let white = (white.unwrap_or(0).max(1) as u16).to_normalised();
    let gain = white.recip().min(MAX_AUTOMATIC_GAIN).max(baseline_gain);
    let convert = |value: u16| encode_srgb(compress_highlights(gain * value.to_normalised(), gain * white));
    (0..=u16::MAX).map(|value| u16::from_normalised(convert(value))).collect()
}
