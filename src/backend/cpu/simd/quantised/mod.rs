//! Kernels on 16-bit integer operands, which AVX2 multiplies faster than fp32.
//!
//! Activations have one scale for each channel block of a few tiles or pixels, computed from their largest magnitude.
//! The products of one channel block are summed exactly in 32 bits, then scaled and accumulated in fp32.

mod gemm;
mod winograd;

use bytemuck::{Pod, Zeroable};
use fearless_simd::{Level, f32x8, f32x16, i32x8, prelude::*};

use super::winograd::{InterpolationPoints, load_part};
use super::{ChannelVector, Operand, dispatch_operand};
use crate::graph::CHANNEL_BLOCK_SIZE;

const PAIR_COUNT: usize = CHANNEL_BLOCK_SIZE / 2;
const WEIGHT_BLOCK_LEN: usize = PAIR_COUNT + 1;
/// The largest quantised magnitude. It is below `i16::MAX`, to allow for the rounding errors of the scale.
const MAX_QUANTISED: f32 = 32_760.0;
/// The lower bound on a magnitude from which a scale is derived, so that the scale's reciprocal is finite.
const MIN_MAGNITUDE: f32 = 1e-20;

/// 16 channels as 16-bit integers. Element `k` has channel `k` in its low half and channel `k + 8` in its high half.
///
/// A weight block is 8 vectors of such pairs of input channels, with one lane per output channel, then one vector of
/// scales. Its kernels are compiled only for AVX2.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(32))]
pub struct QuantisedVector([i32; PAIR_COUNT]);

/// Returns `value * multiplier`, rounded to nearest, in the low 16 bits of each lane.
#[inline(always)]
fn round_to_low_bits<S: Simd>(value: f32x8<S>, multiplier: f32x8<S>) -> i32x8<S> {
    value.mul_add(multiplier, super::ROUNDING_BIAS).bitcast()
}

#[inline(always)]
fn pack_pairs<S: Simd>(low: i32x8<S>, high: i32x8<S>) -> i32x8<S> {
    (low & 0xffff) | (high << 16)
}

impl Operand for QuantisedVector {
    const IS_QUANTISED: bool = true;
    const INTERPOLATION_POINTS: InterpolationPoints = InterpolationPoints::RECIPROCAL;
    const WEIGHT_BLOCK_LEN: usize = WEIGHT_BLOCK_LEN;
}

/// The largest magnitude so far, as bits: those order as integers do, with NaN highest.
#[derive(Clone, Copy)]
struct MaxMagnitude<S: Simd>(i32x8<S>);

impl<S: Simd> MaxMagnitude<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self(f32x8::splat(simd, MIN_MAGNITUDE).bitcast())
    }

    #[inline(always)]
    fn include(&mut self, values: S::f32s) {
        self.0 = self.0.max(f32x8::from_slice(self.0.simd, values.abs().as_slice()).bitcast::<i32x8<S>>());
    }

    /// The scale that maps the magnitude to the largest integer. If it is not finite, neither is any product.
    #[inline(always)]
    fn compute_scale(self) -> f32 {
        f32::from_bits(self.0.reduce_max().cast_unsigned()) * MAX_QUANTISED.recip()
    }
}

impl QuantisedVector {
    /// The scale for quantising the pixels of `rows`.
    pub fn compute_scale(level: Level, rows: &[&[ChannelVector]]) -> f32 {
        dispatch_operand!(Self, level, simd => {
            let mut maxima = [MaxMagnitude::new(simd); 2];
            for row in rows {
                for pixel in *row {
                    for (half, max) in maxima.iter_mut().enumerate() {
                        max.include(load_part(simd, pixel, half));
                    }
                }
            }
            MaxMagnitude(maxima[0].0.max(maxima[1].0)).compute_scale()
        })
    }

    /// Quantises every `step`th pixel of `row` into `output`. No magnitude may exceed those from which `scale` was
    /// computed.
    pub fn quantise_strided(level: Level, row: &[ChannelVector], step: usize, scale: f32, output: &mut [Self]) {
        dispatch_operand!(Self, level, simd => {
            let multiplier = f32x8::splat(simd, scale.recip());
            for (x, output) in output.iter_mut().enumerate() {
                let (low, high) = row[x * step].load(simd).split();
                pack_pairs(round_to_low_bits(low, multiplier), round_to_low_bits(high, multiplier)).store_array(&mut output.0);
            }
        });
    }

    /// Quantises `weights`, given as `[input lane]`, into a weight block whose scales are multiplied by `gain`.
    ///
    /// Each output channel's magnitudes sum to less than 2^16, so no sum of products overflows 32 bits.
    pub fn quantise_weights(level: Level, weights: &[ChannelVector], gain: f32, output: &mut [ChannelVector]) {
        dispatch_operand!(Self, level, simd => {
            let (mut sum, mut max) = (f32x16::splat(simd, MIN_MAGNITUDE), f32x16::splat(simd, 0.0));
            for lane in weights {
                (sum, max) = (sum + lane.load(simd).abs(), max.max(lane.load(simd).abs()));
            }
            // With this operand order, `max` propagates NaN.
            let scales = max.max(sum * 0.5) / MAX_QUANTISED;
            let multipliers = (f32x16::splat(simd, 1.0) / scales).split();
            for pair in 0..PAIR_COUNT {
                let (low, high) = (weights[pair].load(simd).split(), weights[pair + PAIR_COUNT].load(simd).split());
                let first = pack_pairs(round_to_low_bits(low.0, multipliers.0), round_to_low_bits(high.0, multipliers.0));
                let second = pack_pairs(round_to_low_bits(low.1, multipliers.1), round_to_low_bits(high.1, multipliers.1));
                output[pair].store(first.combine(second).bitcast());
            }
            output[PAIR_COUNT].store(scales * gain);
        });
    }
}
