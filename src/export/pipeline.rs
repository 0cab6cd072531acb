//! What `infer` does around the network, as ONNX nodes: the resize, exposure normalisation and guided upsampling.
//!
//! Sizes are computed in the graph, and it has no control flow, which fewer runtimes support.

use super::builder::Value;
use super::guided_filter::{AffineMap, regularise_flat_regions};
use super::proto::{Attribute, Tensor};
use crate::infer::conditioning::{
    HIGHLIGHT_QUANTILE, HIGHLIGHT_SAMPLE_COUNT, MAX_EXPOSURE_GAIN, MAX_WORKING_AREA_RATIO, MIN_HIGHLIGHT,
    TARGET_HIGHLIGHT,
};
use crate::media::LUMA_WEIGHTS;
use crate::model::Weights;

/// An image is achromatic if its channels differ by no more than this, which allows for rounding in the resize.
const MAX_ACHROMATIC_DIFFERENCE: f32 = 1e-6;

/// Returns the result for `hazy`, clamped to [0, 1].
pub fn build_pipeline<'a>(
    hazy: Value<'a>,
    weights: &Weights,
    run_network: impl FnOnce(Value<'a>) -> Value<'a>,
) -> Value<'a> {
    let downsampled = weights.working_size.map(|size| downsample(hazy, size as f32));
    let low_res = downsampled.map_or(hazy, |(low_res, _)| low_res).clamp(0.0, 1.0);
    let gain = if weights.normalise_exposure { compute_exposure_gain(low_res) } else { hazy.graph.add_scalar(1.0) };
    let input = (low_res * gain).min(1.0);
    let output = run_network(input);
    let mut change = (output - input) / gain;
    if let Some((_, is_downsampled)) = downsampled {
        let AffineMap { slope, offset } = AffineMap::fit(input, regularise_flat_regions(input, output));
        // A highlight that the gain clipped gets the change that the network gave to white.
        let offset = offset / gain - slope * (low_res - 1.0 / gain).max(0.0);
        // An image that is not downsampled gets the network's own change, as a map with a slope of 0.
        let (slope, offset) = (slope * is_downsampled, change + (offset - change) * is_downsampled);
        change = AffineMap { slope, offset }.compute_change(low_res, hazy);
    }
    preserve_achromatic((hazy + change).clamp(0.0, 1.0), low_res)
}

/// Returns the image at the working size, and 1 if that is smaller than the image, or else 0.
fn downsample(hazy: Value, working_size: f32) -> (Value, Value) {
    let [height, width] = [2, 3].map(|axis| hazy.get_dimensions(&[axis]).cast_to_float());
    let (shorter_side, area_side) =
        (height.min(width), (height * width / MAX_WORKING_AREA_RATIO as f32).apply("Sqrt", &[]));
    let reference = shorter_side.max(area_side).max(working_size);
    // A quotient by `shorter_side` is a tie or at least twice this far from one, so it rounds as in exact arithmetic.
    let tie_margin = (1.0 - area_side.indicate_greater(shorter_side)) * 0.25 / reference;
    let [rows, columns] = [height, width].map(|length| {
        compute_area_weights(
            length,
            (length * working_size / reference + 0.5 + tie_margin).apply("Floor", &[]).max(1.0),
        )
    });
    let columns = columns.apply_with("Transpose", &[], [Attribute::from_ints("perm", &[1, 0])]);
    (rows.apply("MatMul", &[hazy]).apply("MatMul", &[columns]), reference.indicate_greater(working_size))
}

/// Returns the `[target_length, source_length]` matrix that averages the source pixels which each target pixel covers.
fn compute_area_weights<'a>(source_length: Value<'a>, target_length: Value<'a>) -> Value<'a> {
    let one = source_length.graph.add_scalar(1.0);
    let (sources, targets) = (create_range(source_length, one), create_range(target_length, one).reshape(&[-1, 1]));
    let [start, end] =
        [targets, targets + 1.0].map(|edge| (edge * source_length / target_length - sources).clamp(0.0, 1.0));
    let overlaps = end - start;
    overlaps / overlaps.apply("ReduceSum", &[one.graph.add_ints(&[1])])
}

/// Returns the multiples of `step` from 0 up to `end`. Both have one element.
fn create_range<'a>(end: Value<'a>, step: Value<'a>) -> Value<'a> {
    end.graph.add_scalar(0.0).apply("Range", &[end, step].map(|value| value.reshape(&[])))
}

/// Returns one gain for each image of the batch.
fn compute_exposure_gain(images: Value) -> Value {
    let levels = images.reduce("ReduceMax", &[1]).flatten_pixels();
    let pixel_count = levels.get_dimensions(&[2]);
    let stride = (pixel_count.cast_to_float() * (0.5 / HIGHLIGHT_SAMPLE_COUNT as f32)).apply("Floor", &[]) * 2.0 + 1.0;
    let [start, axis] = [0, 2].map(|value| images.graph.add_ints(&[value]));
    let sampled = levels.apply("Slice", &[start, pixel_count, axis, stride.cast_to_integer()]);
    let count = sampled.get_dimensions(&[2]).cast_to_float();
    let rank = (count - ((count - 1.0) * HIGHLIGHT_QUANTILE).apply("Floor", &[])).cast_to_integer();
    let highlight = sampled.apply("TopK", &[rank]).reduce("ReduceMin", &[2]).reshape(&[-1, 1, 1, 1]);
    ((2.0 * MIN_HIGHLIGHT - highlight).min(TARGET_HIGHLIGHT) / highlight.max(1e-6)).clamp(1.0, MAX_EXPOSURE_GAIN)
}

/// Replaces each image of `result` with its luma, if that image is achromatic in `hazy`.
fn preserve_achromatic<'a>(result: Value<'a>, hazy: Value<'a>) -> Value<'a> {
    let difference =
        (hazy - hazy.slice(1, 0, 1)).apply("Abs", &[]).reduce("ReduceMax", &[1, 2, 3]).reshape(&[-1, 1, 1]);
    let has_colour = difference.indicate_greater(MAX_ACHROMATIC_DIFFERENCE);
    let [identity, luma] =
        [("identity", [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]), ("luma", [LUMA_WEIGHTS; 3])]
            .map(|(name, rows)| result.graph.add_constant(Tensor::from_floats(name, &[3, 3], rows.as_flattened())));
    (has_colour * identity + (1.0 - has_colour) * luma).apply("MatMul", &[result.flatten_pixels()]).reshape_like(result)
}
