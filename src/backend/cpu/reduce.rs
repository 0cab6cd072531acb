//! Deterministic reductions over all pixels: the result is independent of thread scheduling.

use rayon::prelude::*;

use super::epilogue::PIXELS_PER_TASK;
use super::simd::ChannelVector;
use super::view::{View, split_range};
use crate::graph::CHANNEL_BLOCK_SIZE;

/// For each channel, the sum of `term(channel, left, right)` over all positions.
pub fn sum_per_channel(left: View, right: View, term: impl Fn(usize, f32, f32) -> f32 + Sync) -> Vec<f64> {
    const F32_SUM_LEN: usize = 64;
    reduce_tasks(left, right, &|channel_block, left, right| {
        let mut totals = [0.0; CHANNEL_BLOCK_SIZE];
        for (left, right) in left.chunks(F32_SUM_LEN).zip(right.chunks(F32_SUM_LEN)) {
            let mut sums = ChannelVector::ZERO;
            for (left, right) in left.iter().zip(right) {
                sums.add(&ChannelVector(std::array::from_fn(|lane| {
                    term(channel_block * CHANNEL_BLOCK_SIZE + lane, left.0[lane], right.0[lane])
                })));
            }
            totals.iter_mut().zip(sums.0).for_each(|(total, sum)| *total += f64::from(sum));
        }
        totals
    })
}

/// Sums the pixels of one task: `(channel_block, left, right)`.
type SumPixels<'a> = dyn Fn(usize, &[ChannelVector], &[ChannelVector]) -> [f64; CHANNEL_BLOCK_SIZE] + Sync + 'a;

/// It is not generic, so that Rayon's iterators are compiled once.
fn reduce_tasks(left: View, right: View, sum_pixels: &SumPixels) -> Vec<f64> {
    let shape = left.shape();
    let channel_blocks = (0..shape.images)
        .flat_map(|image| (0..shape.channel_block_count()).map(move |channel_block| (image, channel_block)));
    let tasks: Vec<_> = channel_blocks
        .flat_map(|channel_block| {
            split_range(0..shape.area(), PIXELS_PER_TASK).map(move |pixels| (channel_block, pixels))
        })
        .collect();
    let sum_task = |((image, channel_block), pixels): &((usize, usize), std::ops::Range<usize>)| {
        let [left, right] = [left, right].map(|view| &view.channel_block(*image, *channel_block)[pixels.clone()]);
        sum_pixels(*channel_block, left, right)
    };
    let partials: Vec<[f64; CHANNEL_BLOCK_SIZE]> =
        tasks.par_iter().with_min_len(PIXELS_PER_TASK / shape.area().min(PIXELS_PER_TASK)).map(sum_task).collect();
    let mut totals = vec![0.0; shape.channel_block_count() * CHANNEL_BLOCK_SIZE];
    for (((_, channel_block), _), partial) in tasks.iter().zip(partials) {
        totals[channel_block * CHANNEL_BLOCK_SIZE..].iter_mut().zip(partial).for_each(|(total, sum)| *total += sum);
    }
    totals.truncate(shape.channels);
    totals
}
