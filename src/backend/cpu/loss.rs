//! Losses and their gradients.

use fearless_simd::Level;
use rayon::prelude::*;

use super::epilogue::{RowEpilogue, for_each_row};
use super::reduce::sum_per_channel;
use super::view::{View, ViewMut};
use crate::graph::{CHANNEL_BLOCK_SIZE, LossFunction};

/// The mean of `function` over all elements or images.
pub fn compute_loss(prediction: View, target: View, function: LossFunction) -> f64 {
    let sums = match function {
        LossFunction::L1 => sum_per_channel(prediction, target, |_, actual, expected| (actual - expected).abs()),
        LossFunction::Squared => {
            sum_per_channel(prediction, target, |_, actual, expected| (actual - expected) * (actual - expected))
        }
        LossFunction::SmoothL1 => sum_per_channel(prediction, target, |_, actual, expected| {
            let distance = (actual - expected).abs();
            if distance < 1.0 { 0.5 * distance * distance } else { distance - 0.5 }
        }),
        LossFunction::LogL1 => {
            let logarithms = compute_scaled_image_errors(prediction, target).into_iter().map(f64::ln_1p);
            return f64::from(LossFunction::LOG_L1_SCALE) * logarithms.sum::<f64>() / prediction.shape().images as f64;
        }
    };
    sums.iter().sum::<f64>() / prediction.shape().element_count() as f64
}

/// Each image's mean absolute difference, divided by [`LossFunction::LOG_L1_SCALE`].
fn compute_scaled_image_errors(prediction: View, target: View) -> Vec<f64> {
    let shape = prediction.shape();
    let divisor = (shape.channels * shape.area()) as f64 * f64::from(LossFunction::LOG_L1_SCALE);
    let compute_error = |image| {
        let sums = sum_per_channel(prediction.image(image), target.image(image), |_, a, b| (a - b).abs());
        sums.iter().sum::<f64>() / divisor
    };
    (0..shape.images).into_par_iter().map(compute_error).collect()
}

/// Writes `factor` times the gradient of the mean loss.
pub fn loss_gradient(
    level: Level,
    [prediction, target]: [View; 2],
    function: LossFunction,
    factor: f32,
    epilogue: &RowEpilogue,
    output: ViewMut,
) {
    let factor = factor / prediction.shape().element_count() as f32;
    let image_errors = (function == LossFunction::LogL1).then(|| compute_scaled_image_errors(prediction, target));
    for_each_row(output, |coordinates, row| {
        let factor = factor / image_errors.as_ref().map_or(1.0, |errors| 1.0 + errors[coordinates.image] as f32);
        let [prediction, target] =
            [prediction, target].map(|view| view.row(coordinates.image, coordinates.channel_block, coordinates.y));
        for ((pixel, actual), expected) in row.iter_mut().zip(prediction).zip(target) {
            let differences: [f32; CHANNEL_BLOCK_SIZE] = std::array::from_fn(|lane| actual.0[lane] - expected.0[lane]);
            pixel.0 = match function {
                LossFunction::L1 | LossFunction::LogL1 => {
                    differences.map(|difference| if difference == 0.0 { 0.0 } else { factor * difference.signum() })
                }
                LossFunction::SmoothL1 => differences.map(|difference| factor * difference.clamp(-1.0, 1.0)),
                LossFunction::Squared => differences.map(|difference| 2.0 * factor * difference),
            };
        }
        epilogue.apply(level, coordinates, row);
    });
}
