//! Memory-bound kernels: pixel import and export, dropout and pooling.

use rayon::prelude::*;

use super::epilogue::{PIXELS_PER_TASK, RowEpilogue, for_each_row};
use super::simd::ChannelVector;
use super::view::{View, ViewMut};
use crate::graph::CHANNEL_BLOCK_SIZE;
use crate::random::Random;
use fearless_simd::Level;

/// Applies `convert` to each sample and writes the results to the last channels of `output`. Any preceding channels are
/// copied from `prefix` or, if it is `None`, duplicate the converted samples.
pub fn import_pixels<S: Copy + Sync>(
    pixels: &[S],
    channels: usize,
    convert: impl Fn(S) -> f32 + Sync,
    prefix: Option<View>,
    output: ViewMut,
) {
    let shape = output.shape();
    let first_lane = shape.channels - channels;
    for_each_row(output, |coordinates, row| {
        let samples = &pixels[(coordinates.image * shape.height + coordinates.y) * shape.width * channels..];
        let prefix = prefix.map(|prefix| prefix.row(coordinates.image, 0, coordinates.y));
        for (x, (pixel, samples)) in row.iter_mut().zip(samples.chunks_exact(channels)).enumerate() {
            *pixel = prefix.map_or(ChannelVector::ZERO, |prefix| prefix[x]);
            for (lane, &sample) in
                (first_lane..CHANNEL_BLOCK_SIZE).zip(&samples[coordinates.channel_block * CHANNEL_BLOCK_SIZE..])
            {
                pixel.0[lane] = convert(sample);
                if prefix.is_none() {
                    pixel.0[lane - first_lane] = pixel.0[lane];
                }
            }
        }
    });
}

/// Returns whether every value was finite.
pub fn export_pixels<S: Send>(input: View, convert: impl Fn(f32) -> S + Sync, pixels: &mut [S]) -> bool {
    let shape = input.shape();
    let convert_row = |(row_index, samples): (usize, &mut [S])| {
        let mut finite = true;
        for channel_block in 0..shape.channel_block_count() {
            let row = input.row(row_index / shape.height, channel_block, row_index % shape.height);
            for (pixel, samples) in row.iter().zip(samples.chunks_exact_mut(shape.channels)) {
                for (sample, &value) in samples[channel_block * CHANNEL_BLOCK_SIZE..].iter_mut().zip(&pixel.0) {
                    finite &= value.is_finite();
                    *sample = convert(value);
                }
            }
        }
        finite
    };
    let rows = pixels.par_chunks_mut(shape.width * shape.channels).enumerate();
    rows.with_min_len(PIXELS_PER_TASK.div_ceil(shape.width))
        .map(convert_row)
        .reduce(|| true, |first, second| first && second)
}

pub fn dropout(input: View, rate: f32, random: &Random, output: ViewMut) {
    output.data.par_iter_mut().zip(input.data).enumerate().with_min_len(PIXELS_PER_TASK).for_each(
        |(index, (output, input))| {
            output.0 = std::array::from_fn(|lane| {
                if random.get_f32_at((index * CHANNEL_BLOCK_SIZE + lane) as u64) < rate {
                    0.0
                } else {
                    input.0[lane] / (1.0 - rate)
                }
            });
        },
    );
}

pub fn max_pool(level: Level, input: View, output: ViewMut) {
    for_each_row(output, |coordinates, row| {
        ChannelVector::max_pool(level, input.rows(coordinates.image, coordinates.channel_block, 2 * coordinates.y), row)
    });
}

pub fn max_pool_backward(level: Level, input: View, gradient: View, epilogue: &RowEpilogue, output: ViewMut) {
    for_each_row(output, |coordinates, row| {
        let rows = input.rows(coordinates.image, coordinates.channel_block, coordinates.y & !1);
        let gradients = gradient.row(coordinates.image, coordinates.channel_block, coordinates.y / 2);
        row[2 * gradients.len()..].fill(ChannelVector::ZERO);
        ChannelVector::max_pool_backward(level, rows, gradients, coordinates.y % 2 == 1, row);
        epilogue.apply(level, coordinates, row);
    });
}
