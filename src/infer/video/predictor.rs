//! Predictors: least-squares maps that reproduce each cell's result exactly. Smoothing and interpolation operate on them.
//!
//! Each frame's map is then fitted to its predicted result, as a photo's is to the network's. That fit has a minimum
//! gain, so it spreads an object's correction to the surrounding cells. Those cells do not change when the object
//! moves, so blending such maps over time would leave the correction behind as ghosting.

use image::Rgb32FImage;

use super::alignment::Alignment;
use super::analysis::Analysis;
use super::colour_match::replace_unmatched_cells;
use super::motion::{NOISE_FLOOR, compute_difference_map, compute_squared_distance};
use super::picture::FrameCorrection;
use super::smoother::{
    TemporalSmoother, add_offset, compute_mean_colour, lerp_coefficients, stabilise_interpolated_mean, subtract_colours,
};
use crate::Result;
use crate::infer::dehazer::get_image_size;
use crate::infer::upsample::{AffineCoefficients, AffineMap, LumaHistogram, ToneCurve, regularise_flat_regions};
use crate::infer::{Dehazer, Run};
use crate::interpolation::lerp;
use crate::model::Outputs;

/// The weight of a cell's neighbourhood in its match cost, relative to its own colour.
const NEIGHBOURHOOD_WEIGHT: f32 = 0.1;
/// A cell is occluded in both keyframes if its squared colour distance from each exceeds this.
pub(super) const OCCLUSION_THRESHOLD: f32 = 0.1 * 0.1;
/// The network also runs on an intermediate frame if more than this fraction of its cells are occluded.
const MAX_OCCLUDED_FRACTION: f32 = 0.005;

pub(super) struct Keyframe {
    pub predictor: AffineMap,
    pub low_res: Rgb32FImage,
}

/// Runs the network, and smooths the predictors of a scene's keyframes.
pub(super) struct PredictorFitter<'a> {
    dehazer: &'a Dehazer,
    pub smoother: TemporalSmoother,
    pub run: Run,
}

impl<'a> PredictorFitter<'a> {
    /// `smoothing` is the time constant in seconds.
    pub fn new(dehazer: &'a Dehazer, smoothing: f32) -> Self {
        Self { dehazer, smoother: TemporalSmoother::new(smoothing), run: Run::default() }
    }

    /// Returns the frame's predictor and, at full resolution, the detail that it omits. The network runs unless
    /// `analysis` holds its output.
    pub fn run_network(&mut self, analysis: &mut Analysis) -> Result<(AffineMap, Vec<[f32; 3]>)> {
        let output = match analysis.network_output.take() {
            Some(output) => output,
            None => {
                let input = analysis.create_network_input();
                self.dehazer
                    .run_image::<f32>(get_image_size(&input), &input, Outputs::Last, &mut self.run)?
                    .swap_remove(0)
            }
        };
        let (low_res, conditioning) = (&analysis.low_res, analysis.conditioning);
        let input = conditioning.create_input(low_res);
        let output = analysis.restore_primaries(&input, output);
        let regularised = regularise_flat_regions(&input, &output);
        let mut predictor = conditioning.restore_map(low_res, AffineMap::fit_predictor(&input, &regularised))?;
        if analysis.is_full_resolution() {
            let detail = split_off_detail(&mut predictor, &conditioning.restore_output(low_res, output));
            return Ok((predictor, detail));
        }
        let detail = split_off_detail(&mut predictor, &conditioning.restore_output(low_res, regularised));
        add_detail(&mut predictor, detail);
        Ok((predictor, Vec::new()))
    }

    pub fn fit_keyframe(&mut self, analysis: &mut Analysis) -> Result<Keyframe> {
        let (mut predictor, detail) = self.run_network(analysis)?;
        self.smoother.smooth(&mut predictor, &analysis.low_res, analysis.seconds);
        add_detail(&mut predictor, detail);
        Ok(Keyframe { predictor, low_res: analysis.low_res.clone() })
    }

    /// Returns the correction that upsamples the frame's predicted result.
    pub fn fit_correction(&self, analysis: &Analysis, predictor: AffineMap) -> Result<FrameCorrection> {
        let Dehazer { keep_brightness, strength, .. } = *self.dehazer;
        let brightness_curve = (keep_brightness && strength > 0.0).then(|| fit_brightness_curve(&predictor, strength));
        let map = if analysis.is_full_resolution() {
            predictor
        } else {
            let result: Vec<_> = predictor.cells.iter().map(AffineCoefficients::compute_result).collect();
            analysis.conditioning.fit_map_to_result(&analysis.low_res, result.into_flattened())?
        };
        let Analysis { content, conditioning, tone_map, .. } = *analysis;
        Ok(FrameCorrection { map, content, wraps: conditioning.wraps, tone_map, brightness_curve })
    }
}

/// Returns the tone curve that gives the predicted result at `strength` the input's mean luma.
fn fit_brightness_curve(predictor: &AffineMap, strength: f32) -> ToneCurve {
    // The curve ends one step of 8-bit limited range below white, so that it rounds no highlight up to white.
    let mut histogram = LumaHistogram::new(218.0 / 219.0);
    for cell in &predictor.cells {
        let result = cell.compute_result();
        histogram
            .add_pixel(cell.hazy, std::array::from_fn(|c| lerp(cell.hazy[c], result[c], strength).clamp(0.0, 1.0)));
    }
    histogram.fit_curve()
}

/// Returns the residual of `result` under `map`: the network's fine detail, which at full resolution is not smoothed
/// over time. The residual's mean is moved into `map`, which is smoothed.
fn split_off_detail(map: &mut AffineMap, result: &[f32]) -> Vec<[f32; 3]> {
    let compute_residual =
        |(cell, &result): (&AffineCoefficients, &[f32; 3])| subtract_colours(result, cell.compute_result());
    let bias = compute_mean_colour(map.cells.iter().zip(result.as_chunks().0).map(compute_residual));
    map.cells.iter_mut().for_each(|cell| add_offset(cell, bias, 1.0));
    map.cells.iter().zip(result.as_chunks().0).map(compute_residual).collect()
}

fn add_detail(map: &mut AffineMap, detail: Vec<[f32; 3]>) {
    map.cells.iter_mut().zip(detail).for_each(|(cell, detail)| add_offset(cell, detail, 1.0));
}

/// Returns the predictor at `fraction` of the interval between two keyframes, and the result of [`find_occlusion`].
/// Each cell is weighted towards the keyframe that matches it better, so a disoccluded region takes nothing from the
/// keyframe in which it is hidden.
pub(super) fn interpolate_predictor(
    keyframes @ [earlier, later]: [&Keyframe; 2],
    low_res: &Rgb32FImage,
    fraction: f32,
) -> (AffineMap, Option<Vec<f32>>) {
    let [(from_cells, from_image), (to_cells, to_image)] = keyframes.map(|keyframe| {
        let alignment = Alignment::estimate(&keyframe.low_res, low_res);
        (alignment.warp_cells(&keyframe.predictor.cells), alignment.warp_image(&keyframe.low_res))
    });
    let cells = from_cells.iter().zip(to_cells.iter()).zip(low_res.as_chunks::<3>().0);
    let differences =
        compute_difference_map(&from_image, low_res).into_iter().zip(compute_difference_map(&to_image, low_res));
    let cells = cells.zip(differences).map(|(((from, to), &hazy), (from_difference, to_difference))| {
        let compute_match_cost = |cell: &AffineCoefficients, neighbourhood_difference: f32| {
            (compute_squared_distance(cell.hazy, hazy) + NEIGHBOURHOOD_WEIGHT * neighbourhood_difference + NOISE_FLOOR)
                .powi(2)
        };
        let from_weight = (1.0 - fraction) * compute_match_cost(to, to_difference);
        let to_weight = fraction * compute_match_cost(from, from_difference);
        AffineCoefficients { hazy, ..lerp_coefficients(from, to, to_weight / (from_weight + to_weight)) }
    });
    let mut map = AffineMap { width: later.predictor.width, height: later.predictor.height, cells: cells.collect() };
    replace_unmatched_cells(&mut map, [&from_cells[..], &to_cells[..]]);
    stabilise_interpolated_mean(&mut map, [&earlier.predictor, &later.predictor], fraction);
    (map, find_occlusion(low_res, [from_image, to_image]))
}

/// Whether many cells of `low_res` match neither of two `references`, even after motion compensation.
pub(super) fn is_occluded(low_res: &Rgb32FImage, references: [&Rgb32FImage; 2]) -> bool {
    let aligned = references.map(|reference| Alignment::estimate(reference, low_res).warp_image(reference));
    find_occlusion(low_res, aligned).is_some()
}

/// Returns each cell's squared colour distance from the closer of two aligned images, if many cells match neither.
fn find_occlusion(low_res: &Rgb32FImage, [earlier, later]: [Rgb32FImage; 2]) -> Option<Vec<f32>> {
    let [cells, earlier, later] = [low_res, &earlier, &later].map(|image| image.as_chunks().0);
    let errors: Vec<_> = (cells.iter().zip(earlier).zip(later))
        .map(|((&cell, &from), &to)| compute_squared_distance(cell, from).min(compute_squared_distance(cell, to)))
        .collect();
    let occluded_count = errors.iter().filter(|&&error| error > OCCLUSION_THRESHOLD).count();
    (occluded_count as f32 > MAX_OCCLUDED_FRACTION * errors.len() as f32).then_some(errors)
}
