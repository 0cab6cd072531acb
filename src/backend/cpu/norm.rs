//! Batch norm with its ReLU.

use super::epilogue::for_each_row;
use super::reduce::sum_per_channel;
use super::simd::ChannelVector;
use super::view::{View, ViewMut};
use crate::graph::{BatchNorm, CHANNEL_BLOCK_SIZE, NORM_EPSILON, NORM_MOMENTUM};

/// Zero-pads per-channel `values` to a multiple of the channel block size.
fn pad_channels(values: impl IntoIterator<Item = f32>) -> Vec<f32> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.resize(values.len().next_multiple_of(CHANNEL_BLOCK_SIZE), 0.0);
    values
}

/// Returns the padded means and reciprocal standard deviations.
fn compute_normalisation(means: &[f32], variances: &[f32]) -> (Vec<f32>, Vec<f32>) {
    (
        pad_channels(means.iter().copied()),
        pad_channels(variances.iter().map(|variance| (variance + NORM_EPSILON).sqrt().recip())),
    )
}

/// Sets each output element to `value(channel, left, right)`.
fn map_pair(left: View, right: View, output: ViewMut, value: impl Fn(usize, f32, f32) -> f32 + Sync) {
    for_each_row(output, |coordinates, row| {
        let [left, right] =
            [left, right].map(|view| view.row(coordinates.image, coordinates.channel_block, coordinates.y));
        for ((pixel, left), right) in row.iter_mut().zip(left).zip(right) {
            *pixel = ChannelVector(std::array::from_fn(|lane| {
                value(coordinates.channel_block * CHANNEL_BLOCK_SIZE + lane, left.0[lane], right.0[lane])
            }));
        }
    });
}

pub fn forward(input: View, norm: BatchNorm, values: &[f32], statistics: Option<&mut [f32]>, output: ViewMut) {
    let count = input.shape().pixel_count() as f64;
    let (means, scales) = match statistics {
        None => compute_normalisation(&values[norm.running_mean.range()], &values[norm.running_variance.range()]),
        Some(statistics) => {
            let means = pad_channels(
                sum_per_channel(input, input, |_, value, _| value).into_iter().map(|sum| (sum / count) as f32),
            );
            let squares = sum_per_channel(input, input, |channel, value, _| (value - means[channel]).powi(2));
            let (stored_means, variances) = statistics.split_at_mut(squares.len());
            stored_means.copy_from_slice(&means[..squares.len()]);
            variances.iter_mut().zip(squares).for_each(|(variance, sum)| *variance = (sum / count) as f32);
            compute_normalisation(stored_means, variances)
        }
    };
    let [gains, biases] = [norm.gain, norm.bias].map(|param| pad_channels(values[param.range()].iter().copied()));
    map_pair(input, input, output, |channel, value, _| {
        let result = (value - means[channel]) * scales[channel] * gains[channel] + biases[channel];
        // Not `max`, which would hide a NaN.
        if result < 0.0 { 0.0 } else { result }
    });
}

pub fn backward(
    input: View,
    gradient: View,
    norm: BatchNorm,
    statistics: Option<&[f32]>,
    values: &[f32],
    gradients: &mut [f32],
    output: ViewMut,
) {
    let running_statistics = (&values[norm.running_mean.range()], &values[norm.running_variance.range()]);
    let (means, variances) = statistics.map_or(running_statistics, |statistics| statistics.split_at(norm.gain.len));
    let (means, scales) = compute_normalisation(means, variances);
    let normalise = |channel: usize, value: f32| (value - means[channel]) * scales[channel];
    let bias_sums = sum_per_channel(input, gradient, |_, _, gradient| gradient);
    let gain_sums = sum_per_channel(input, gradient, |channel, value, gradient| gradient * normalise(channel, value));
    let [bias_means, gain_means] = [(norm.bias, bias_sums), (norm.gain, gain_sums)].map(|(param, sums)| {
        gradients[param.range()].iter_mut().zip(&sums).for_each(|(gradient, &sum)| *gradient += sum as f32);
        // Running statistics do not depend on the input.
        let compute_mean = |sum: &f64| statistics.map_or(0.0, |_| (sum / input.shape().pixel_count() as f64) as f32);
        pad_channels(sums.iter().map(compute_mean))
    });
    let gains = pad_channels(values[norm.gain.range()].iter().copied());
    map_pair(input, gradient, output, |channel, value, gradient| {
        gains[channel]
            * scales[channel]
            * (gradient - bias_means[channel] - normalise(channel, value) * gain_means[channel])
    });
}

pub fn update_running_statistics(norm: BatchNorm, statistics: &[f32], count: usize, values: &mut [f32]) {
    let (means, variances) = statistics.split_at(norm.gain.len);
    let bessel_correction = count as f32 / (count - 1).max(1) as f32;
    for (param, batch, factor) in
        [(norm.running_mean, means, 1.0), (norm.running_variance, variances, bessel_correction)]
    {
        for (running, batch) in values[param.range()].iter_mut().zip(batch) {
            *running += NORM_MOMENTUM * (batch * factor - *running);
        }
    }
}
