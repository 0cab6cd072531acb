//! The transforms of Winograd's F(4x4, 3x3), at the points 0, ±a, ±b and infinity.
//!
//! A 4x4 output tile is `Aᵀ [(G w Gᵀ) ⊙ (Bᵀ d B)] A` for its 6x6 input patch `d`: 36 multiplications instead of 144. In
//! the Winograd domain, a channel block has layout `[point][tile]`, with points `stride` apart.
#![allow(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps a tile in registers")]

use fearless_simd::{Level, dispatch, prelude::*};

use std::mem::MaybeUninit;

use super::{ChannelVector, Operand, count_lanes, dispatch_operand, prefetch};
use crate::graph::CHANNEL_BLOCK_SIZE;

/// The width and height of an output tile.
pub const TILE: usize = 4;
/// The width and height of an input patch.
pub const PATCH: usize = 6;
pub const POINTS: usize = PATCH * PATCH;
/// The point in the result of [`transform_gradient`] that equals the sum of a tile's pixels.
pub const SUM_POINT: usize = PATCH + 1;

/// The stride between points for which the AVX2 transforms are specialised.
pub const AVX2_POINT_STRIDE: usize = 49;

/// The prefetch distance along a row, in pixels.
pub(super) const PIXEL_PREFETCH_DISTANCE: usize = 4 * TILE;

/// The interpolation points `a` and `b`.
#[derive(Clone, Copy)]
pub struct InterpolationPoints(f64, f64);

impl InterpolationPoints {
    /// The points with the fewest multiplications. Gradients are transformed only at these.
    pub const INTEGER: Self = Self(1.0, 2.0);
    /// Points that amplify quantisation errors about a third as much.
    pub const RECIPROCAL: Self = Self(2.0 / 3.0, 1.5);

    /// For each point, the bound on its magnitude in `Bᵀ d B` relative to the largest magnitude in `d`.
    pub const fn compute_gains(self) -> [f32; POINTS] {
        let Self(a, b) = self;
        let (outer, at_a, at_b) = ((1.0 + a * a) * (1.0 + b * b), (1.0 + a) * (1.0 + b * b), (1.0 + b) * (1.0 + a * a));
        let row_norms = [outer, at_a, at_a, at_b, at_b, outer];
        let (mut gains, mut point) = ([0.0; POINTS], 0);
        while point < POINTS {
            gains[point] = (row_norms[point / PATCH] * row_norms[point % PATCH]) as f32;
            point += 1;
        }
        gains
    }
}

/// Applies a 1D transform to the columns and then to the rows. It processes one native vector of lanes at a time, to
/// avoid register spills on narrow instruction sets.
macro_rules! transform_2d {
    ($simd:ident, $transform:expr, $from:expr => $to:expr, |$y:ident, $x:ident| $read:expr, |$part:ident, $value:ident| $write:expr) => {
        for $part in 0..CHANNEL_BLOCK_SIZE / S::f32s::LEN {
            let zero = S::f32s::splat($simd, 0.0);
            let mut intermediate = [[zero; $from]; $to];
            for $x in 0..$from {
                let mut column = [zero; $from];
                for $y in 0..$from {
                    column[$y] = load_part($simd, $read, $part);
                }
                let column = $transform(column);
                for y in 0..$to {
                    intermediate[y][$x] = column[y];
                }
            }
            for $y in 0..$to {
                let row = $transform(intermediate[$y]);
                for $x in 0..$to {
                    let $value = row[$x];
                    $write;
                }
            }
        }
    };
}

#[inline(always)]
pub(super) fn load_part<S: Simd>(simd: S, pixel: &ChannelVector, part: usize) -> S::f32s {
    S::f32s::from_slice(simd, &pixel.0[part * S::f32s::LEN..][..S::f32s::LEN])
}

/// `factor * x + y`, for a `factor` that is constant after inlining.
#[inline(always)]
fn add_multiple<S: Simd>(factor: f64, x: S::f32s, y: S::f32s) -> S::f32s {
    match factor as f32 {
        1.0 => y + x,
        -1.0 => y - x,
        factor => x.mul_add(factor, y),
    }
}

#[inline(always)]
pub(super) fn apply_b_transposed<S: Simd, O: Operand>(d: [S::f32s; PATCH]) -> [S::f32s; PATCH] {
    let InterpolationPoints(a, b) = O::INTERPOLATION_POINTS;
    let (even_a, odd_a) = (add_multiple::<S>(-b * b, d[2], d[4]), add_multiple::<S>(-b * b, d[1], d[3]));
    let (even_b, odd_b) = (add_multiple::<S>(-a * a, d[2], d[4]), add_multiple::<S>(-a * a, d[1], d[3]));
    [
        add_multiple::<S>(a * a * b * b, add_multiple::<S>(-1.0 / (a * a), d[2], d[0]), even_b),
        add_multiple::<S>(a, odd_a, even_a),
        add_multiple::<S>(-a, odd_a, even_a),
        add_multiple::<S>(b, odd_b, even_b),
        add_multiple::<S>(-b, odd_b, even_b),
        add_multiple::<S>(-b * b, odd_b, add_multiple::<S>(-a * a, d[3], d[5])),
    ]
}

#[inline(always)]
fn apply_a_transposed<S: Simd, O: Operand>(m: [S::f32s; PATCH]) -> [S::f32s; TILE] {
    let InterpolationPoints(a, b) = O::INTERPOLATION_POINTS;
    // `apply_g` has multiplied the points ±a by `a`.
    let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
    [
        add_multiple::<S>(1.0 / a, even_a, m[0]) + even_b,
        add_multiple::<S>(b, odd_b, odd_a),
        add_multiple::<S>(b * b, even_b, even_a * a as f32),
        add_multiple::<S>(b * b * b, odd_b, add_multiple::<S>(a * a, odd_a, m[5])),
    ]
}

#[inline(always)]
fn apply_a<S: Simd>(y: [S::f32s; TILE]) -> [S::f32s; PATCH] {
    let (even_1, odd_1) = (y[0] + y[2], y[1] + y[3]);
    let (even_2, odd_2) = (y[2].mul_add(4.0, y[0]), y[3].mul_add(4.0, y[1]));
    [y[0], even_1 + odd_1, even_1 - odd_1, odd_2.mul_add(2.0, even_2), odd_2.mul_add(-2.0, even_2), y[3]]
}

#[inline(always)]
fn apply_g<S: Simd, O: Operand>(w: [S::f32s; 3]) -> [S::f32s; PATCH] {
    let InterpolationPoints(a, b) = O::INTERPOLATION_POINTS;
    let (even_a, even_b) = (add_multiple::<S>(a * a, w[2], w[0]), add_multiple::<S>(b * b, w[2], w[0]));
    let (factor_a, factor_b) = ((0.5 / (a * (a * a - b * b))) as f32, (0.5 / (b * b * (b * b - a * a))) as f32);
    [
        w[0] * (1.0 / (a * a * b * b)) as f32,
        add_multiple::<S>(a, w[1], even_a) * factor_a,
        add_multiple::<S>(-a, w[1], even_a) * factor_a,
        add_multiple::<S>(b, w[1], even_b) * factor_b,
        add_multiple::<S>(-b, w[1], even_b) * factor_b,
        w[2],
    ]
}

#[inline(always)]
fn apply_g_transposed<S: Simd>(u: [S::f32s; PATCH]) -> [S::f32s; 3] {
    let (even_1, odd_1) = ((u[1] + u[2]) * (-1.0 / 6.0), (u[1] - u[2]) * (-1.0 / 6.0));
    let (even_2, odd_2) = (u[3] + u[4], u[3] - u[4]);
    [
        u[0].mul_add(0.25, even_2.mul_add(1.0 / 24.0, even_1)),
        odd_2.mul_add(1.0 / 12.0, odd_1),
        even_2.mul_add(1.0 / 6.0, even_1) + u[5],
    ]
}

/// A span of horizontally adjacent tiles in the Winograd domain.
#[derive(Clone, Copy)]
pub struct TileSpan {
    pub tiles: usize,
    pub stride: usize,
}

/// Evaluates `$body`, with a second copy for AVX2 in which the stride of `$span` is the constant [`AVX2_POINT_STRIDE`].
/// The offsets of the 36 points are then immediates instead of spilled registers.
macro_rules! with_constant_stride {
    ($simd:ident, $span:ident => $body:block) => {
        if count_lanes($simd) == 8 && $span.stride == AVX2_POINT_STRIDE {
            let $span = TileSpan { stride: AVX2_POINT_STRIDE, ..$span };
            $body
        } else $body
    };
}

impl TileSpan {
    fn assert_within(self, transformed: &[ChannelVector]) {
        assert!(transformed.len() >= (POINTS - 1) * self.stride + self.tiles);
    }
}

/// The pixels of a span of horizontally adjacent tiles.
pub struct PatchRows<'a> {
    /// Starts one row above the tiles. An empty row reads as zero.
    pub rows: [&'a [ChannelVector]; PATCH],
    /// The index in `rows` of the first tile's first pixel.
    pub first_column: usize,
    pub tiles: usize,
}

/// The `SIZE` columns of `rows` starting at `left`, zero-padded where a column is out of bounds.
#[inline(always)]
fn load_patch<'a, const SIZE: usize>(
    rows: &[&'a [ChannelVector]; SIZE],
    min_row_len: usize,
    left: usize,
    padded: &'a mut MaybeUninit<[[ChannelVector; SIZE]; SIZE]>,
) -> [&'a [ChannelVector; SIZE]; SIZE] {
    if left < min_row_len && left + SIZE <= min_row_len {
        return std::array::from_fn(|y| rows[y][left..].first_chunk().expect("within the shortest row"));
    }
    let padded = padded.write([[ChannelVector::ZERO; SIZE]; SIZE]);
    for y in 0..SIZE {
        for x in 0..SIZE {
            if let Some(pixel) = rows[y].get(left.wrapping_add(x)) {
                padded[y][x] = *pixel;
            }
        }
    }
    padded.each_ref()
}

macro_rules! define_row_transform {
    ($(#[$doc:meta])* $name:ident, $transform:expr, $size:expr) => {
        $(#[$doc])*
        pub fn $name(
            level: Level,
            rows: [&[ChannelVector]; $size],
            first_column: usize,
            span: TileSpan,
            transformed: &mut [ChannelVector],
        ) {
            #[inline(always)]
            fn transform_tiles<S: Simd>(
                simd: S,
                rows: [&[ChannelVector]; $size],
                first_column: usize,
                span: TileSpan,
                transformed: &mut [ChannelVector],
            ) {
                span.assert_within(transformed);
                let min_row_len = rows.iter().map(|row| row.len()).min().unwrap_or(0);
                let mut padded = MaybeUninit::uninit();
                for tile in 0..span.tiles {
                    let left = (first_column + tile * TILE).wrapping_sub(($size - TILE) / 2);
                    for row in rows {
                        let ahead = left.wrapping_add(PIXEL_PREFETCH_DISTANCE);
                        (0..TILE).for_each(|x| prefetch(row.as_ptr().wrapping_add(ahead.wrapping_add(x))));
                    }
                    let patch = load_patch(&rows, min_row_len, left, &mut padded);
                    transform_2d!(simd, $transform, $size => PATCH, |y, x| &patch[y][x], |part, value| {
                        // SAFETY: `assert_within` covers the last point of the last tile.
                        unsafe { transformed.get_unchecked_mut((y * PATCH + x) * span.stride + tile) }.store_part::<S>(part, value)
                    });
                }
            }
            dispatch!(level, simd => with_constant_stride!(simd, span => {
                transform_tiles(simd, rows, first_column, span, transformed)
            }));
        }
    };
}

define_row_transform!(
    /// `Bᵀ d B` of each tile's patch. `rows` starts one row above the tiles; an empty row reads as zero.
    transform_input,
    apply_b_transposed::<S, ChannelVector>,
    PATCH
);
define_row_transform!(
    /// `A dy Aᵀ` of each tile of an output's gradient.
    transform_gradient,
    apply_a::<S>,
    TILE
);

/// The bias and activation applied to each sum: `max(floor, sum + bias)`.
#[derive(Clone, Copy)]
pub struct Activation {
    pub bias: ChannelVector,
    pub floor: f32,
}

impl Activation {
    pub const NONE: Self = Self::new(ChannelVector::ZERO, false);

    pub const fn new(bias: ChannelVector, relu: bool) -> Self {
        Self { bias, floor: if relu { 0.0 } else { f32::NEG_INFINITY } }
    }
}

#[inline(always)]
fn get_tile_row(row: &mut [ChannelVector], tile: usize) -> &mut [ChannelVector; TILE] {
    &mut row.as_chunks_mut().0[tile]
}

/// Writes the activation of `Aᵀ m A` for each tile to `rows`, skipping out-of-bounds pixels.
pub fn transform_output<O: Operand>(
    level: Level,
    transformed: &[ChannelVector],
    span: TileSpan,
    activation: &Activation,
    rows: &mut [&mut [ChannelVector]; TILE],
) {
    #[inline(always)]
    fn transform_tiles<S: Simd, O: Operand>(
        simd: S,
        transformed: &[ChannelVector],
        span: TileSpan,
        activation: &Activation,
        rows: &mut [&mut [ChannelVector]; TILE],
    ) {
        span.assert_within(transformed);
        let (bias, floor) = (activation.bias, S::f32s::splat(simd, activation.floor));
        let complete_tiles = rows.iter().map(|row| row.len()).min().unwrap_or(0) / TILE;
        let mut partial_tile = [[ChannelVector::ZERO; TILE]; TILE];
        for tile in 0..span.tiles {
            let [top, second, third, bottom] = rows;
            let pixels = match tile < complete_tiles {
                true => [
                    get_tile_row(top, tile),
                    get_tile_row(second, tile),
                    get_tile_row(third, tile),
                    get_tile_row(bottom, tile),
                ],
                false => partial_tile.each_mut(),
            };
            transform_2d!(
                simd, apply_a_transposed::<S, O>, PATCH => TILE,
                // SAFETY: `assert_within` covers the last point of the last tile.
                |y, x| unsafe { transformed.get_unchecked((y * PATCH + x) * span.stride + tile) },
                // With this operand order, `max` propagates NaN on x86 as it does on Arm.
                |part, sum| pixels[y][x].store_part::<S>(part, floor.max(sum + load_part(simd, &bias, part)))
            );
            if tile >= complete_tiles {
                for (row, sums) in rows.iter_mut().zip(&partial_tile) {
                    row.iter_mut().skip(tile * TILE).zip(sums).for_each(|(pixel, sum)| *pixel = *sum);
                }
            }
        }
    }
    dispatch_operand!(O, level, simd => with_constant_stride!(simd, span => {
        transform_tiles::<_, O>(simd, transformed, span, activation, rows)
    }));
}

/// `G w Gᵀ` of 16 filters, given as `[tap][lane]`, into `transformed[point * stride + lane]`.
pub fn transform_weights<O: Operand>(
    level: Level,
    taps: &[ChannelVector],
    stride: usize,
    transformed: &mut [ChannelVector],
) {
    #[inline(always)]
    fn transform_filters<S: Simd, O: Operand>(
        simd: S,
        taps: &[ChannelVector],
        stride: usize,
        transformed: &mut [ChannelVector],
    ) {
        for lane in 0..CHANNEL_BLOCK_SIZE {
            transform_2d!(
                simd, apply_g::<S, O>, 3 => PATCH,
                |y, x| &taps[(y * 3 + x) * CHANNEL_BLOCK_SIZE + lane],
                |part, value| transformed[(y * PATCH + x) * stride + lane].store_part::<S>(part, value)
            );
        }
    }
    dispatch_operand!(O, level, simd => transform_filters::<_, O>(simd, taps, stride, transformed));
}

/// `Gᵀ u G`: converts the Winograd-domain gradient of 16 filters, `[point][lane]`, to the gradient of their taps.
pub fn transform_weight_gradient(level: Level, transformed: &[ChannelVector], taps: &mut [ChannelVector]) {
    #[inline(always)]
    fn transform_filters<S: Simd>(simd: S, transformed: &[ChannelVector], taps: &mut [ChannelVector]) {
        for lane in 0..CHANNEL_BLOCK_SIZE {
            transform_2d!(
                simd, apply_g_transposed::<S>, PATCH => 3,
                |y, x| &transformed[(y * PATCH + x) * CHANNEL_BLOCK_SIZE + lane],
                |part, value| taps[(y * 3 + x) * CHANNEL_BLOCK_SIZE + lane].store_part::<S>(part, value)
            );
        }
    }
    dispatch!(level, simd => transform_filters(simd, transformed, taps));
}
