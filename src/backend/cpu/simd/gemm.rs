//! The two batched matrix multiplication kernels used by all convolutions and attention operations.

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::{ChannelVector, Operand, prefetch};
use crate::graph::CHANNEL_BLOCK_SIZE;

/// The weight prefetch distance in cache lines. On a small image each weight is reused only a few times.
const WEIGHT_PREFETCH_DISTANCE: usize = 64;

/// The prefetch distance in rows for [`GemmTransposedA`], on instruction sets narrower than AVX-512.
const LEFT_PREFETCH_DISTANCE: usize = 48;

/// The initial value of a [`Gemm`]'s accumulators.
#[derive(Clone, Copy)]
pub enum AccumulatorInit<'a> {
    Zero,
    /// One for each output channel block.
    Bias(&'a [ChannelVector]),
    /// The existing contents of the output.
    Output,
}

/// For each point, output channel block and row: `output += Σ source[block][row][lane] * weights[block][lane]`.
pub struct Gemm<'a, O = ChannelVector> {
    /// One for each input channel block: `[point][row]`, with points `stride` apart.
    pub sources: &'a [&'a [O]],
    /// One for each source, if `O` is quantised.
    pub scales: &'a [f32],
    /// `[output block][point][input block]` of weight blocks, with output channel blocks `weight_stride` apart.
    pub weights: &'a [ChannelVector],
    pub weight_stride: usize,
    /// Output channel blocks. The output is `[output block][point][row]`, with points `stride` apart.
    pub channel_blocks: usize,
    pub points: usize,
    pub rows: usize,
    pub stride: usize,
    pub init: AccumulatorInit<'a>,
}

impl<'a, O: Operand> Gemm<'a, O> {
    /// A product with one output channel block and one point.
    pub fn new(sources: &'a [&'a [O]], weights: &'a [ChannelVector], rows: usize, init: AccumulatorInit<'a>) -> Self {
        Self { sources, scales: &[], weights, weight_stride: 0, channel_blocks: 1, points: 1, rows, stride: rows, init }
    }

    pub fn run(&self, level: Level, output: &mut [ChannelVector]) {
        if self.rows == 0 {
            return;
        }
        let extent = |points: usize| (points - 1) * self.stride + self.rows;
        assert!(self.sources.iter().all(|source| source.len() >= extent(self.points)));
        assert!(
            self.weights.len()
                >= (self.channel_blocks - 1) * self.weight_stride
                    + self.points * self.sources.len() * O::WEIGHT_BLOCK_LEN
        );
        assert!(output.len() >= extent(self.channel_blocks * self.points));
        assert!(!O::IS_QUANTISED || self.scales.len() == self.sources.len());
        // SAFETY: the assertions bound the last element that any tile accesses.
        dispatch!(level, simd => unsafe { self.compute_tiles(simd, output.as_mut_ptr()) });
    }

    /// # Safety
    /// The sources, the weights and `output` must have the extents that [`Gemm::run`] asserts.
    #[inline(always)]
    unsafe fn compute_tiles<S: Simd>(&self, simd: S, output: *mut ChannelVector) {
        if const { O::IS_QUANTISED && S::f32s::LEN != 8 } {
            unreachable!("quantised products need AVX2");
        }
        // A tile's accumulators must fit in the vector registers: 32 of 16 lanes (AVX-512), 16 of 8 (AVX2) or 32 of 4
        // (NEON).
        let is_avx512 = S::f32s::LEN == CHANNEL_BLOCK_SIZE;
        let tiles = self.rows.div_ceil(if is_avx512 { 14 } else { 6 });
        let (min_rows, remainder) = (self.rows / tiles, self.rows % tiles);
        for point in 0..self.points {
            let mut block = 0;
            while block < self.channel_blocks {
                // Processing two output channel blocks together halves the number of broadcasts.
                let paired = is_avx512 && block + 1 < self.channel_blocks;
                let mut row = 0;
                for (rows, tile_count) in [(min_rows + 1, remainder), (min_rows, tiles - remainder)] {
                    if tile_count == 0 {
                        continue;
                    }
                    macro_rules! dispatch_tile {
                        ($blocks:literal; $($rows:literal)*) => {
                            match rows {
                                $($rows => for _ in 0..tile_count {
                                    // SAFETY: the tile lies within the rows, channel blocks and points that the
                                    // caller checked.
                                    unsafe { self.compute_tile::<S, $rows, $blocks>(simd, point, block, row, output) };
                                    row += $rows;
                                })*
                                _ => unreachable!(),
                            }
                        };
                    }
                    // The `const` condition prevents the instantiation of tiles that `S` never uses.
                    if const { S::f32s::LEN != CHANNEL_BLOCK_SIZE } {
                        dispatch_tile!(1; 1 2 3 4 5 6);
                    } else if paired {
                        dispatch_tile!(2; 1 2 3 4 5 6 7 8 9 10 11 12 13 14);
                    } else {
                        dispatch_tile!(1; 1 2 3 4 5 6 7 8 9 10 11 12 13 14);
                    }
                }
                block += 1 + usize::from(paired);
            }
        }
    }

    /// # Safety
    /// As for [`Gemm::compute_tiles`], and the tile must lie within the product's points, channel blocks and rows.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the sums in registers")]
    unsafe fn compute_tile<S: Simd, const ROWS: usize, const BLOCKS: usize>(
        &self,
        simd: S,
        point: usize,
        first_block: usize,
        first_row: usize,
        output: *mut ChannelVector,
    ) {
        let is_avx512 = S::f32s::LEN == CHANNEL_BLOCK_SIZE;
        let first = point * self.stride + first_row;
        let output_stride = self.points * self.stride;
        // SAFETY: every offset is within the extents that `run` asserted. `O` is `QuantisedVector`, for which
        // `compute_tiles` checked the instruction set, or else `ChannelVector`.
        unsafe {
            let output = output.add(first_block * output_stride + first);
            let mut weights = self
                .weights
                .as_ptr()
                .add(first_block * self.weight_stride + point * self.sources.len() * O::WEIGHT_BLOCK_LEN);
            if const { O::IS_QUANTISED } {
                return self.compute_quantised_tile::<ROWS>((first, first_block), weights, output);
            }
            let mut sums = [[f32x16::splat(simd, 0.0); ROWS]; BLOCKS];
            match self.init {
                AccumulatorInit::Zero => {}
                AccumulatorInit::Bias(bias) => {
                    for block in 0..BLOCKS {
                        sums[block] = [bias[first_block + block].load(simd); ROWS];
                    }
                }
                AccumulatorInit::Output => {
                    for block in 0..BLOCKS {
                        for row in 0..ROWS {
                            sums[block][row] = (*output.add(block * output_stride + row)).load(simd);
                        }
                    }
                }
            }
            for source in self.sources {
                let source = source.as_ptr().add(first).cast::<ChannelVector>();
                for lane in 0..CHANNEL_BLOCK_SIZE {
                    let mut factors = [f32x16::splat(simd, 0.0); BLOCKS];
                    if is_avx512 {
                        prefetch(source.wrapping_add(ROWS + lane));
                    }
                    for block in 0..BLOCKS {
                        if is_avx512 {
                            prefetch(
                                weights.wrapping_add(block * self.weight_stride + lane + WEIGHT_PREFETCH_DISTANCE),
                            );
                        }
                        factors[block] = (*weights.add(block * self.weight_stride + lane)).load(simd);
                    }
                    for row in 0..ROWS {
                        let value = f32x16::splat(simd, (*source.add(row)).0[lane]);
                        for block in 0..BLOCKS {
                            sums[block][row] = factors[block].mul_add(value, sums[block][row]);
                        }
                    }
                }
                weights = weights.add(CHANNEL_BLOCK_SIZE);
            }
            for block in 0..BLOCKS {
                for row in 0..ROWS {
                    (*output.add(block * output_stride + row)).store(sums[block][row]);
                }
            }
        }
    }
}

/// For each point and lane: `sums[point][lane] += Σ_row left[point][row][lane] * right[point][row]`.
pub struct GemmTransposedA<'a> {
    pub left: &'a [ChannelVector],
    pub right: &'a [ChannelVector],
    /// The stride between points in `left` and in `right`.
    pub strides: [usize; 2],
    pub rows: usize,
}

impl<'a> GemmTransposedA<'a> {
    /// A product with one point.
    pub fn new(left: &'a [ChannelVector], right: &'a [ChannelVector]) -> Self {
        Self { left, right, strides: [0; 2], rows: left.len() }
    }

    /// `sums` has 16 entries for each point.
    pub fn run(&self, level: Level, sums: &mut [ChannelVector]) {
        dispatch!(level, simd => self.compute_points(simd, sums));
    }

    #[inline(always)]
    fn compute_points<S: Simd>(&self, simd: S, sums: &mut [ChannelVector]) {
        for (point, sums) in sums.as_chunks_mut::<CHANNEL_BLOCK_SIZE>().0.iter_mut().enumerate() {
            let left = &self.left[point * self.strides[0]..][..self.rows];
            let right = &self.right[point * self.strides[1]..][..self.rows];
            if S::f32s::LEN == CHANNEL_BLOCK_SIZE {
                compute_transposed_tile::<S, 0, CHANNEL_BLOCK_SIZE>(simd, left, right, sums);
            } else {
                compute_transposed_tile::<S, 0, 6>(simd, left, right, sums);
                compute_transposed_tile::<S, 6, 5>(simd, left, right, sums);
                compute_transposed_tile::<S, 11, 5>(simd, left, right, sums);
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the sums in registers")]
fn compute_transposed_tile<S: Simd, const FIRST: usize, const COUNT: usize>(
    simd: S,
    left: &[ChannelVector],
    right: &[ChannelVector],
    totals: &mut [ChannelVector; CHANNEL_BLOCK_SIZE],
) {
    // Accumulating from zero keeps the load of `totals` off the critical path, and reduces rounding error.
    let mut sums = [f32x16::splat(simd, 0.0); COUNT];
    for (left, right) in left.iter().zip(right) {
        if FIRST == 0 && COUNT < CHANNEL_BLOCK_SIZE {
            prefetch(std::ptr::from_ref(left).wrapping_add(LEFT_PREFETCH_DISTANCE));
        }
        let right = right.load(simd);
        for lane in 0..COUNT {
            sums[lane] = right.mul_add(left.0[FIRST + lane], sums[lane]);
        }
    }
    for lane in 0..COUNT {
        let total = &mut totals[FIRST + lane];
        total.store(total.load(simd) + sums[lane]);
    }
}
