//! Estimates the transmission `t` of the scattering model `hazy = t * clear + (1 - t) * airlight`. The network predicts
//! only `clear`, so the model is solved for `t` at low resolution, and a guided filter upsamples the solution.

use image::{ImageBuffer, Luma, Rgb32FImage};
use rayon::prelude::*;

use super::upsample::{AffineMap, Correction, apply_box_filter};
use crate::media::{ContentMask, IntegerSample, Pixels, create_image_buffer};

/// The fraction of each pixel's light that comes from the scene: 65535 where there is no haze, and 0 where it is opaque.
pub type HazeMap = ImageBuffer<Luma<u16>, Vec<u16>>;

/// A full-resolution result is downsampled to this many pixels.
const MAX_CELL_COUNT: f64 = 128.0 * 128.0;
/// The airlight is the mean colour of the pixels whose dark channel is above this quantile.
const AIRLIGHT_QUANTILE: f32 = 0.99;
const MIN_AIRLIGHT: f32 = 1e-3;
/// A colour whose mean squared relative distance from the airlight is below this does not determine the transmission.
const MIN_CONTRAST: f32 = 0.04;
/// Such a pixel, usually sky, is taken to be `PRIOR_DEPTH_RATIO` times as distant as the pixels at this quantile.
const PRIOR_QUANTILE: f32 = 0.05;
const PRIOR_DEPTH_RATIO: i32 = 3;
const ROWS_PER_TASK: usize = 64;

/// Returns the map of `pixels`, to which `correction` has not been applied. Pixels outside `mask` have no haze.
pub(super) fn render_haze_map(pixels: &Pixels, mask: &ContentMask, correction: &Correction) -> HazeMap {
    let (width, height, bounds) = (pixels.width(), pixels.height(), mask.bounds);
    let mut samples = vec![u16::MAX; width * height];
    let Some((mut guide, clear)) = downsample_pair(pixels, mask, correction) else {
        return create_image_buffer(width, height, samples);
    };
    let airlight = estimate_airlight(&guide);
    let transmission = estimate_transmission(guide.as_chunks().0, clear.as_chunks().0, airlight);
    // The guided filter's regularisation assumes a normal exposure.
    let scale = airlight.into_iter().fold(0.0, f32::max).recip();
    guide.iter_mut().for_each(|value| *value *= scale);
    // With the transmission as the change, a flat window has a slope of 0, and so copies no texture.
    let target: Vec<_> = guide.iter().enumerate().map(|(index, value)| value + transmission[index / 3]).collect();
    let map = AffineMap::fit_predictor(&guide, &target);
    let (wraps, step) = (matches!(correction, Correction::Affine { wraps: true, .. }), pixels.quantisation_step());
    let rows = samples[width * bounds.start[1]..width * bounds.end[1]].par_chunks_mut(width);
    rows.enumerate().with_min_len(ROWS_PER_TASK).for_each_init(
        || (map.create_row_editor(bounds.size(), wraps, scale * step, |_, change| change), vec![0.0; 3 * width]),
        |(edit_row, row), (y, samples)| {
            pixels.read_row(bounds.start[1] + y, row);
            let (row, samples) = (&mut row[bounds.get_sample_range(3)], &mut samples[bounds.columns()]);
            row.iter_mut().for_each(|value| *value *= scale);
            edit_row(y, row);
            for (sample, [red, green, blue]) in samples.iter_mut().zip(row.as_chunks().0) {
                *sample = u16::from_normalised((red + green + blue) * (1.0 / 3.0));
            }
            let flags = samples.iter_mut().zip(mask.get_row_flags(bounds.start[1] + y).unwrap_or_default());
            flags.filter(|(_, is_valid)| !**is_valid).for_each(|(sample, _)| *sample = u16::MAX);
        },
    );
    create_image_buffer(width, height, samples)
}

/// Returns the scene content and its result at low resolution, or `None` if there is no content.
fn downsample_pair(pixels: &Pixels, mask: &ContentMask, correction: &Correction) -> Option<(Rgb32FImage, Vec<f32>)> {
    match correction {
        Correction::Identity => None,
        Correction::Affine { map, .. } => Some((
            create_image_buffer(map.width, map.height, map.cells.iter().flat_map(|cell| cell.hazy).collect()),
            map.cells.iter().flat_map(|cell| cell.compute_result()).collect(),
        )),
        Correction::Bytes(_) | Correction::Floats(_) => {
            let size @ [width, height] = mask.bounds.size();
            let scale = (MAX_CELL_COUNT / (width * height) as f64).sqrt().min(1.0);
            let size = size.map(|length| (length as f64 * scale).ceil() as usize);
            let mut clear = pixels.clone();
            correction.apply(&mut clear, mask, 1.0, false);
            Some((mask.resize_content(pixels, size), mask.resize_content(&clear, size).into_raw()))
        }
    }
}

/// The dark channel prior: haze is opaque where even the darkest channel is bright throughout a window.
fn estimate_airlight(hazy: &Rgb32FImage) -> [f32; 3] {
    let dark_channel = hazy.pixels().map(|pixel| [pixel.0.into_iter().fold(f32::INFINITY, f32::min)]).collect();
    let dark_channel = apply_box_filter(dark_channel, hazy.width() as usize, hazy.height() as usize).into_flattened();
    let threshold = compute_quantile(dark_channel.clone(), AIRLIGHT_QUANTILE).unwrap_or(0.0);
    let opaque: Vec<_> = hazy.pixels().zip(dark_channel).filter(|(_, level)| *level >= threshold).collect();
    std::array::from_fn(|channel| {
        (opaque.iter().map(|(pixel, _)| pixel[channel]).sum::<f32>() / opaque.len() as f32).max(MIN_AIRLIGHT)
    })
}

/// Solves `airlight - hazy = t * (airlight - clear)` for each pixel, by least squares over its channels.
fn estimate_transmission(hazy: &[[f32; 3]], clear: &[[f32; 3]], airlight: [f32; 3]) -> Vec<f32> {
    let compute_moments = |(hazy, clear): (&[f32; 3], &[f32; 3])| {
        (0..3).fold([0.0; 2], |[product, contrast], channel| {
            let [hazy, clear] = [hazy, clear].map(|pixel| 1.0 - pixel[channel].max(0.0) / airlight[channel]);
            [product + hazy * clear / 3.0, contrast + clear * clear / 3.0]
        })
    };
    let moments: Vec<_> = hazy.iter().zip(clear).map(compute_moments).collect();
    let determined = moments.iter().filter(|[_, contrast]| *contrast > MIN_CONTRAST);
    let distant = compute_quantile(determined.map(|[product, contrast]| product / contrast).collect(), PRIOR_QUANTILE);
    let prior = distant.unwrap_or(0.0).clamp(0.0, 1.0).powi(PRIOR_DEPTH_RATIO);
    let solve = |[product, contrast]: [f32; 2]| {
        let prior_weight = MIN_CONTRAST * (-contrast / MIN_CONTRAST).exp();
        ((product + prior_weight * prior) / (contrast + prior_weight)).clamp(0.0, 1.0)
    };
    moments.into_iter().map(solve).collect()
}

fn compute_quantile(mut values: Vec<f32>, quantile: f32) -> Option<f32> {
    let index = (quantile * values.len().checked_sub(1)? as f32) as usize;
    Some(*values.select_nth_unstable_by(index, f32::total_cmp).1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::interpolation::lerp;
    use crate::random::Random;

    #[test]
    fn exact_result_gives_true_transmission_at_any_exposure() {
        let mut random = Random::new(&[1]);
        for _ in 0..20 {
            let exposure = random.sample_uniform(0.05, 1.0);
            let airlight = [(); 3].map(|()| exposure * random.sample_uniform(0.8, 1.0));
            let clear =
                Rgb32FImage::from_fn(30, 30, |_, _| [(); 3].map(|()| 0.4 * exposure * random.next_f32()).into());
            // The top rows are opaque.
            let get_transmission = |y: u32| y.saturating_sub(5) as f32 / 24.0;
            let hazy = Rgb32FImage::from_fn(30, 30, |x, y| {
                [0, 1, 2].map(|c| lerp(airlight[c], clear[(x, y)][c], get_transmission(y))).into()
            });
            let actual = estimate_transmission(hazy.as_chunks().0, clear.as_chunks().0, estimate_airlight(&hazy));
            for (index, actual) in (0..).zip(actual) {
                assert!((actual - get_transmission(index / 30)).abs() < 1e-3, "{actual} at index {index}");
            }
        }
    }
}
