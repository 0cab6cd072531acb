//! The quantising Winograd input transform, in two passes.
#![allow(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps a patch in registers")]

use fearless_simd::{Level, f32x8, i32x8, prelude::*};

use super::{MaxMagnitude, QuantisedVector, pack_pairs, round_to_low_bits};
use crate::backend::cpu::simd::winograd::{
    PATCH, PIXEL_PREFETCH_DISTANCE, POINTS, PatchRows, TILE, apply_b_transposed, load_part,
};
use crate::backend::cpu::simd::{ChannelVector, Operand, dispatch_operand, prefetch};
use crate::graph::CHANNEL_BLOCK_SIZE;

impl QuantisedVector {
    /// Writes `Bᵀ d B` of the consecutive tiles of `segments` to `transformed[point * stride + tile]`, and returns the
    /// scale of their pixels. Each point is in units of that scale times the point's gain.
    ///
    /// `scratch` needs [`POINTS`] vectors per tile.
    pub fn transform_input(
        level: Level,
        segments: &[PatchRows],
        scratch: &mut [ChannelVector],
        stride: usize,
        transformed: &mut [Self],
    ) -> f32 {
        let count_columns = |patches: &PatchRows| patches.tiles * TILE + PATCH - TILE;
        let columns = scratch.as_chunks_mut::<PATCH>().0;
        dispatch_operand!(Self, level, simd => {
            // The scale must be known before the second pass. Adjacent patches share two columns of the first.
            let (mut max, mut first_column) = (MaxMagnitude::new(simd), 0);
            for patches in segments {
                transform_columns(simd, patches, &mut max, &mut columns[first_column..][..count_columns(patches)]);
                first_column += count_columns(patches);
            }
            let scale = max.compute_scale();
            // This type aligns the stack frame, so that no register spill crosses a cache line.
            let mut multipliers = [ChannelVector::ZERO; POINTS.div_ceil(CHANNEL_BLOCK_SIZE)];
            let multipliers: &mut [f32] = bytemuck::cast_slice_mut(&mut multipliers);
            for (multiplier, gain) in multipliers.iter_mut().zip(const { Self::INTERPOLATION_POINTS.compute_gains() }) {
                *multiplier = (gain * scale).recip();
            }
            let (mut first_column, mut first_tile) = (0, 0);
            for patches in segments {
                let columns = &columns[first_column..][..count_columns(patches)];
                transform_rows(simd, columns, multipliers, stride, &mut transformed[first_tile..]);
                (first_column, first_tile) = (first_column + columns.len(), first_tile + patches.tiles);
            }
            scale
        })
    }
}

/// Applies `Bᵀ` to each pixel column of `patches`, and includes the pixels in `max`.
#[inline(always)]
fn transform_columns<S: Simd>(
    simd: S,
    patches: &PatchRows,
    max: &mut MaxMagnitude<S>,
    columns: &mut [[ChannelVector; PATCH]],
) {
    let min_row_len = patches.rows.iter().map(|row| row.len()).min().unwrap_or(0);
    for (index, column) in columns.iter_mut().enumerate() {
        let x = (patches.first_column + index).wrapping_sub(1);
        let mut pixels = [&ChannelVector::ZERO; PATCH];
        for y in 0..PATCH {
            if x < min_row_len {
                // SAFETY: `x` is within the shortest row.
                pixels[y] = unsafe { patches.rows[y].get_unchecked(x) };
            } else if let Some(pixel) = patches.rows[y].get(x) {
                pixels[y] = pixel;
            }
        }
        for half in 0..2 {
            let mut values = [S::f32s::splat(simd, 0.0); PATCH];
            for y in 0..PATCH {
                values[y] = load_part(simd, pixels[y], half);
                max.include(values[y]);
            }
            let transformed = apply_b_transposed::<S, QuantisedVector>(values);
            for y in 0..PATCH {
                column[y].store_part::<S>(half, transformed[y]);
            }
        }
        for y in 0..PATCH {
            prefetch(std::ptr::from_ref(pixels[y]).wrapping_add(PIXEL_PREFETCH_DISTANCE));
        }
    }
}

/// Applies `Bᵀ` to each row of each tile's `columns`, and quantises it into `transformed[point * stride + tile]`.
#[inline(always)]
fn transform_rows<S: Simd>(
    simd: S,
    columns: &[[ChannelVector; PATCH]],
    multipliers: &[f32],
    stride: usize,
    transformed: &mut [QuantisedVector],
) {
    assert!(transformed.len() >= (POINTS - 1) * stride + columns.len() / TILE);
    for y in 0..PATCH {
        // Points 0 and 5 of a row have the same gain, as do 1 and 2, and 3 and 4.
        let multipliers = [0, 1, 1, 3, 3, 0].map(|x| multipliers[y * PATCH + x]);
        for (tile, patch) in columns.array_windows::<PATCH>().step_by(TILE).enumerate() {
            let mut rounded = [[i32x8::splat(simd, 0); PATCH]; 2];
            for half in 0..2 {
                let mut row = [S::f32s::splat(simd, 0.0); PATCH];
                for x in 0..PATCH {
                    row[x] = load_part(simd, &patch[x][y], half);
                }
                let row = apply_b_transposed::<S, QuantisedVector>(row);
                for x in 0..PATCH {
                    let value = f32x8::from_slice(simd, row[x].as_slice());
                    rounded[half][x] = round_to_low_bits(value, f32x8::splat(simd, multipliers[x]));
                }
            }
            for x in 0..PATCH {
                // SAFETY: the assertion covers the last point of the last tile.
                let point = unsafe { transformed.get_unchecked_mut((y * PATCH + x) * stride + tile) };
                pack_pairs(rounded[0][x], rounded[1][x]).store_array(&mut point.0);
            }
        }
    }
}
