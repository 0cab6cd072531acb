//! Guided upsampling as ONNX nodes. Each function mirrors one in `infer::upsample`, on NCHW tensors.

use super::builder::Value;
use super::proto::Attribute;
use crate::infer::upsample::{
    BOX_RADIUS, CHANNEL_REGULARISATION, GAIN_REGULARISATION, MAX_AIRLIGHT, SIGMA_RANGE, SIGMA_SPATIAL,
    SLOPE_REGULARISATION,
};

/// The recursive filter is unrolled as a parallel scan with this many steps. It spans 255 pixels, beyond which a
/// weight is at most `exp(-255 / SIGMA_SPATIAL)`, or 2e-4.
const SCAN_STEPS: usize = 8;
/// The input is assumed to have had 8 bits.
const QUANTISATION_STEP: f32 = 1.0 / 255.0;
const END: i64 = i32::MAX as i64;

/// The change to a sample is `slope * sample + offset`.
pub struct AffineMap<'a> {
    pub slope: Value<'a>,
    pub offset: Value<'a>,
}

pub fn regularise_flat_regions<'a>(hazy: Value<'a>, result: Value<'a>) -> Value<'a> {
    let (x, change) = (hazy - 0.5, result - hazy);
    let means = apply_domain_transform(x.concat(&[change, x * x, x * change], 1), hazy);
    let [mean_x, change, xx, x_change] = split_colour_triples(means);
    let slope = (x_change - mean_x * change) / ((xx - mean_x * mean_x).max(0.0) + SLOPE_REGULARISATION);
    hazy + change + slope * (x - mean_x)
}

fn apply_domain_transform<'a>(mut values: Value<'a>, hazy: Value<'a>) -> Value<'a> {
    let ones = hazy.slice(1, 0, 1) * 0.0 + 1.0;
    let axes = [3, 2].map(|axis| {
        let distance = (hazy - shift_forward(hazy, axis, 1)).apply("Abs", &[]).reduce("ReduceMax", &[1]) / SIGMA_RANGE;
        let edge_weights = (-SIGMA_SPATIAL.recip() - distance * distance).apply("Exp", &[]);
        // Entry k is the weight between each pixel and the one 2^k before it.
        let mut weights = vec![edge_weights * (1.0 - distance.indicate_greater(4.0))];
        for step in 0..SCAN_STEPS - 1 {
            weights.push(weights[step] * shift_forward(weights[step], axis, 1 << step));
        }
        (axis, weights)
    });
    for (axis, weights) in axes.iter().cycle().take(4) {
        let weighted = ones.concat(&[values], 1);
        let (mut prefix_sums, mut suffix_sums) = (weighted, weighted);
        for (step, &weight) in weights.iter().enumerate() {
            prefix_sums = prefix_sums + weight * shift_forward(prefix_sums, *axis, 1 << step);
            suffix_sums = suffix_sums + shift_backward(weight * suffix_sums, *axis, 1 << step);
        }
        let totals = prefix_sums + suffix_sums - weighted;
        values = totals.slice(1, 1, END) / totals.slice(1, 0, 1);
    }
    values
}

/// Moves each element `distance` towards the end of `axis`, and fills with zeros.
fn shift_forward(values: Value, axis: usize, distance: i64) -> Value {
    pad_with_zeros(values, axis, distance).slice(axis as i64, 0, -distance)
}

fn shift_backward(values: Value, axis: usize, distance: i64) -> Value {
    pad_with_zeros(values, 4 + axis, distance).slice(axis as i64, distance, END)
}

/// `side` counts the starts of the four axes, and then their ends.
fn pad_with_zeros(values: Value, side: usize, length: i64) -> Value {
    let mut pads = [0; 8];
    pads[side] = length;
    values.apply("Pad", &[values.graph.add_ints(&pads)])
}

fn split_colour_triples<const N: usize>(values: Value) -> [Value; N] {
    std::array::from_fn(|index| values.slice(1, 3 * index as i64, 3 * index as i64 + 3))
}

fn apply_box_filter(values: Value) -> Value {
    let radius = BOX_RADIUS as i64;
    let window =
        [Attribute::from_ints("kernel_shape", &[2 * radius + 1; 2]), Attribute::from_ints("pads", &[radius; 4])];
    values.apply_with("AveragePool", &[], window)
}

fn average_channels(values: Value) -> Value {
    values.reduce("ReduceMean", &[1])
}

impl<'a> AffineMap<'a> {
    pub fn fit(hazy: Value<'a>, result: Value<'a>) -> Self {
        let (x, y) = (hazy - 0.5, result - 0.5);
        let [x, y, xx, xy] = split_colour_triples(apply_box_filter(x.concat(&[y, x * x, x * y], 1)));
        let (variances, covariances) = ((xx - x * x).max(0.0), xy - x * y);
        let [variance, covariance] =
            [variances, covariances].map(|values| average_channels(values) + GAIN_REGULARISATION);
        let [before, after] = [x, y].map(|mean| MAX_AIRLIGHT - (average_channels(mean) + 0.5).min(1.0));
        let gain =
            (covariances + covariance / variance * CHANNEL_REGULARISATION) / (variances + CHANNEL_REGULARISATION);
        let gain = gain.max((after / before).max(1.0));
        let (offset, weight) = (y + 0.5 - gain * (x + 0.5), variance.apply("Sqrt", &[]));
        let means = apply_box_filter((gain - 1.0).concat(&[offset], 1) * weight) / apply_box_filter(weight);
        let [slope, offset] = split_colour_triples(means);
        Self { slope, offset }
    }

    /// Upsamples the map, which was fitted to `low_res`, and returns its change to `hazy`.
    pub fn compute_change(self, low_res: Value<'a>, hazy: Value<'a>) -> Value<'a> {
        let (omitted, shape) = (hazy.graph.add_omitted_input(), hazy.apply("Shape", &[]));
        let [slope, offset, smooth] = [self.slope, self.offset, low_res].map(|values| {
            values.apply_with("Resize", &[omitted, omitted, shape], [Attribute::from_text("mode", "linear")])
        });
        let difference = smooth - hazy;
        let limit = (2.0 * QUANTISATION_STEP - difference.apply("Abs", &[])).clamp(0.0, 0.5 * QUANTISATION_STEP);
        slope * (hazy + difference.min(limit).max(limit.apply("Neg", &[]))) + offset
    }
}
