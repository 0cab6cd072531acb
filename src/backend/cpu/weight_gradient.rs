//! Weight and bias gradients: partial sums over a fixed partition of the pixels, reduced in a fixed order.
//!
//! For 3x3 filters with stride 1, each task accumulates in the Winograd domain and applies the inverse transform once.

use std::ops::Range;

use fearless_simd::Level;
use rayon::prelude::*;

use super::conv::{CELLS_PER_TASK, compute_point_stride, transform_input};
use super::gather::GatherSource;
use super::packing::{split_phases, uses_winograd};
use super::simd::winograd::{self, POINTS, SUM_POINT, TILE, TileSpan};
use super::simd::{ChannelVector, GemmTransposedA};
use super::view::{Grid, View, partition_range, split_range, with_scratch};
use crate::graph::{CHANNEL_BLOCK_SIZE, Filter};

/// Winograd tiles per matrix product.
const TILES_PER_GEMM: usize = 32;
/// Channel blocks along each axis of a task's block of weights, chosen so that its accumulators fit in cache.
const BLOCKS_PER_AXIS: usize = 4;

/// The gradients of filters with equal geometry that each read a prefix of the same input channels, as in a dense
/// block.
pub struct WeightGradient<'a> {
    level: Level,
    geometry: Filter,
    inputs: Vec<(View<'a>, usize)>,
    outputs: Vec<OutputBlock<'a>>,
}

struct OutputBlock<'a> {
    gradient: (View<'a>, usize),
    filter: Filter,
    /// The index among the filter's output channel blocks.
    index: usize,
}

/// The ranges of input and output channel blocks of one task.
struct WeightBlock {
    inputs: Range<usize>,
    outputs: Range<usize>,
}

/// A block's gradient, summed over a subset of the pixels.
struct PartialSum {
    /// `[output][input][tap][high-resolution lane]`, each a vector over the low-resolution lanes.
    taps: Vec<ChannelVector>,
    bias: [ChannelVector; BLOCKS_PER_AXIS],
}

impl<'a> WeightGradient<'a> {
    /// `inputs` are concatenated along the channels. `gradient` concatenates the output gradients of `filters`.
    pub fn new(level: Level, inputs: &[View<'a>], gradient: View<'a>, filters: &[Filter]) -> Self {
        let inputs = inputs
            .iter()
            .flat_map(|&view| (0..view.shape().channel_block_count()).map(move |channel_block| (view, channel_block)));
        let channel_blocks = filters
            .iter()
            .flat_map(|&filter| (0..filter.outputs.div_ceil(CHANNEL_BLOCK_SIZE)).map(move |index| (filter, index)));
        let outputs = channel_blocks.enumerate().map(|(channel_block, (filter, index))| OutputBlock {
            gradient: (gradient, channel_block),
            filter,
            index,
        });
        let input_block_count =
            filters.iter().map(|filter| filter.inputs.div_ceil(CHANNEL_BLOCK_SIZE)).max().unwrap_or(0);
        Self {
            level,
            geometry: filters[0],
            inputs: inputs.take(input_block_count).collect(),
            outputs: outputs.collect(),
        }
    }

    pub fn add_to(&self, gradients: &mut [f32]) {
        let winograd = uses_winograd(self.geometry);
        let low_res = if self.geometry.transposed { self.inputs[0].0 } else { self.outputs[0].gradient.0 }.shape();
        let grid = Grid::new(low_res, 0..low_res.height, if winograd { TILE } else { 1 });
        let max_input_blocks = if self.geometry.kernel == 1 { 4 * BLOCKS_PER_AXIS } else { BLOCKS_PER_AXIS };
        let blocks: Vec<_> = split_range(0..self.outputs.len(), BLOCKS_PER_AXIS)
            .flat_map(|outputs| {
                split_range(0..self.inputs.len(), max_input_blocks)
                    .map(move |inputs| WeightBlock { inputs, outputs: outputs.clone() })
            })
            .collect();
        let max_useful_parts =
            grid.cell_count().div_ceil(if winograd { 2 * TILES_PER_GEMM } else { 8 * CELLS_PER_TASK });
        let threads = rayon::current_num_threads();
        let part_count =
            (4 * threads).div_ceil(blocks.len()).min(max_useful_parts.next_multiple_of(threads)).min(grid.cell_count());
        let sum_block = |block: &WeightBlock| {
            let sum_part = |part| {
                let cells = partition_range(grid.cell_count(), part_count, part);
                match self.geometry {
                    _ if winograd => self.sum_winograd(block, &grid, cells),
                    Filter { kernel: 1, stride: 1, transposed: false, .. } => self.sum_pointwise(block, cells),
                    _ => self.sum_direct(block, &grid, cells),
                }
            };
            let partials: Vec<PartialSum> = (0..part_count).into_par_iter().with_max_len(1).map(sum_part).collect();
            partials.into_iter().reduce(PartialSum::merge).expect("`part_count` is at least 1")
        };
        let totals: Vec<PartialSum> = blocks.par_iter().with_max_len(1).map(sum_block).collect();
        self.scatter(&blocks, &totals, gradients);
    }

    /// Yields `(pair index, output, input)` for each pair of channel blocks in `block` that has weights.
    fn iter_pairs(&self, block: &WeightBlock) -> impl Iterator<Item = (usize, usize, usize)> {
        let inputs = block.inputs.clone();
        let all = block.outputs.clone().flat_map(move |output| inputs.clone().map(move |input| (output, input)));
        all.filter(|&(output, input)| input * CHANNEL_BLOCK_SIZE < self.outputs[output].filter.inputs)
            .enumerate()
            .map(|(pair, (output, input))| (pair, output, input))
    }

    fn create_partial_sum(&self, block: &WeightBlock) -> PartialSum {
        PartialSum {
            taps: vec![
                ChannelVector::ZERO;
                self.iter_pairs(block).count() * self.geometry.tap_count() * CHANNEL_BLOCK_SIZE
            ],
            bias: [ChannelVector::ZERO; BLOCKS_PER_AXIS],
        }
    }

    fn sum_winograd(&self, block: &WeightBlock, grid: &Grid, tiles: Range<usize>) -> PartialSum {
        let mut partial = self.create_partial_sum(block);
        let stride = compute_point_stride(self.level, TILES_PER_GEMM);
        let (transformed_len, pair_len) = (POINTS * stride, POINTS * CHANNEL_BLOCK_SIZE);
        with_scratch(
            [block.inputs.len() * transformed_len, transformed_len, self.iter_pairs(block).count() * pair_len],
            |[inputs, gradient, sums]| {
                sums.fill(ChannelVector::ZERO);
                for tiles in split_range(tiles, TILES_PER_GEMM) {
                    for (&(view, channel_block), transformed) in
                        self.inputs[block.inputs.clone()].iter().zip(inputs.chunks_mut(transformed_len))
                    {
                        transform_input(self.level, view, channel_block, grid, tiles.clone(), &mut [], transformed);
                    }
                    for (output, bias) in block.outputs.clone().zip(&mut partial.bias) {
                        let (view, channel_block) = self.outputs[output].gradient;
                        for segment in grid.iter_row_segments(tiles.clone()) {
                            let (rows, span) = (
                                view.rows(segment.image, channel_block, segment.row * TILE),
                                TileSpan { tiles: segment.columns.len(), stride },
                            );
                            winograd::transform_gradient(
                                self.level,
                                rows,
                                segment.columns.start * TILE,
                                span,
                                &mut gradient[segment.offset..],
                            );
                        }
                        add_pixels(bias, &gradient[SUM_POINT * stride..][..tiles.len()]);
                        for (pair, _, input) in self.iter_pairs(block).filter(|pair| pair.1 == output) {
                            let left = &inputs[(input - block.inputs.start) * transformed_len..];
                            GemmTransposedA { left, right: gradient, strides: [stride; 2], rows: tiles.len() }
                                .run(self.level, &mut sums[pair * pair_len..][..pair_len]);
                        }
                    }
                }
                for (sums, taps) in sums.chunks(pair_len).zip(partial.taps.chunks_mut(9 * CHANNEL_BLOCK_SIZE)) {
                    winograd::transform_weight_gradient(self.level, sums, taps);
                }
            },
        );
        partial
    }

    /// For a 1x1 filter, whose operands are contiguous in each image and need no copy.
    fn sum_pointwise(&self, block: &WeightBlock, pixels: Range<usize>) -> PartialSum {
        let mut partial = self.create_partial_sum(block);
        let shape = self.inputs[0].0.shape();
        let grid = Grid { images: shape.images, rows: 0..1, columns: shape.area() };
        for segment in grid.iter_row_segments(pixels) {
            for pixels in split_range(segment.columns, CELLS_PER_TASK) {
                let get_pixels = |(view, channel_block): (View<'a>, usize)| {
                    &view.channel_block(segment.image, channel_block)[pixels.clone()]
                };
                for (pair, output, input) in self.iter_pairs(block) {
                    GemmTransposedA::new(get_pixels(self.inputs[input]), get_pixels(self.outputs[output].gradient))
                        .run(self.level, &mut partial.taps[pair * CHANNEL_BLOCK_SIZE..][..CHANNEL_BLOCK_SIZE]);
                }
                for (output, bias) in self.outputs[block.outputs.clone()].iter().zip(&mut partial.bias) {
                    add_pixels(bias, get_pixels(output.gradient));
                }
            }
        }
        partial
    }

    fn sum_direct(&self, block: &WeightBlock, grid: &Grid, cells: Range<usize>) -> PartialSum {
        let mut partial = self.create_partial_sum(block);
        let Filter { transposed, stride, .. } = self.geometry;
        let taps = split_phases(Filter { transposed: false, ..self.geometry }).remove(0).taps;
        let gradients: Vec<_> = self.outputs[block.outputs.clone()].iter().map(|output| output.gradient).collect();
        let inputs = &self.inputs[block.inputs.clone()];
        let (high_res, low_res) = if transposed { (&gradients[..], inputs) } else { (inputs, &gradients[..]) };
        let pair_len = taps.len() * CHANNEL_BLOCK_SIZE;
        with_scratch(
            [high_res.len() * taps.len() * CELLS_PER_TASK, low_res.len() * CELLS_PER_TASK],
            |[high_res_pixels, low_res_pixels]| {
                for cells in split_range(cells, CELLS_PER_TASK) {
                    let create_source = |input, channel_block, step| GatherSource {
                        level: self.level,
                        input,
                        channel_block,
                        grid,
                        cells: cells.clone(),
                        step,
                    };
                    for (index, pixels) in high_res_pixels.chunks_mut(CELLS_PER_TASK).enumerate() {
                        let ((view, channel_block), tap) = (high_res[index / taps.len()], taps[index % taps.len()]);
                        create_source(view, channel_block, stride).gather(tap.shift, 1.0, pixels);
                        // Together, these taps cover each high-resolution pixel exactly once.
                        if transposed && tap.shift.iter().all(|shift| (0..stride as isize).contains(shift)) {
                            add_pixels(&mut partial.bias[index / taps.len()], &pixels[..cells.len()]);
                        }
                    }
                    for (index, (&(view, channel_block), pixels)) in
                        low_res.iter().zip(low_res_pixels.chunks_mut(CELLS_PER_TASK)).enumerate()
                    {
                        create_source(view, channel_block, 1).gather([0, 0], 1.0, pixels);
                        if !transposed {
                            add_pixels(&mut partial.bias[index], &pixels[..cells.len()]);
                        }
                    }
                    for (pair, output, input) in self.iter_pairs(block) {
                        let (output, input) = (output - block.outputs.start, input - block.inputs.start);
                        let (high_res, low_res) = if transposed { (output, input) } else { (input, output) };
                        let (left, right) = (
                            &high_res_pixels[high_res * taps.len() * CELLS_PER_TASK..],
                            &low_res_pixels[low_res * CELLS_PER_TASK..],
                        );
                        GemmTransposedA { left, right, strides: [CELLS_PER_TASK, 0], rows: cells.len() }
                            .run(self.level, &mut partial.taps[pair * pair_len..][..pair_len]);
                    }
                }
            },
        );
        partial
    }

    fn scatter(&self, blocks: &[WeightBlock], totals: &[PartialSum], gradients: &mut [f32]) {
        let channels = |channel_block: usize, count: usize| {
            channel_block * CHANNEL_BLOCK_SIZE..count.min((channel_block + 1) * CHANNEL_BLOCK_SIZE)
        };
        for (block, total) in blocks.iter().zip(totals) {
            for (pair, output, input_block) in self.iter_pairs(block) {
                let OutputBlock { filter, index, .. } = self.outputs[output];
                let sums = &total.taps[pair * filter.tap_count() * CHANNEL_BLOCK_SIZE..]
                    [..filter.tap_count() * CHANNEL_BLOCK_SIZE];
                for output in channels(index, filter.outputs) {
                    for input in channels(input_block, filter.inputs) {
                        let (high_res, low_res) = if filter.transposed { (output, input) } else { (input, output) };
                        for (gradient, sums) in gradients[filter.taps_offset(output, input)..]
                            .iter_mut()
                            .zip(sums.as_chunks::<CHANNEL_BLOCK_SIZE>().0)
                        {
                            *gradient += sums[high_res % CHANNEL_BLOCK_SIZE].0[low_res % CHANNEL_BLOCK_SIZE];
                        }
                    }
                }
                if let (0, Some(bias)) = (input_block, filter.bias) {
                    for channel in channels(index, filter.outputs) {
                        gradients[bias.offset + channel] +=
                            total.bias[output - block.outputs.start].0[channel % CHANNEL_BLOCK_SIZE];
                    }
                }
            }
        }
    }
}

impl PartialSum {
    fn merge(mut self, other: Self) -> Self {
        self.taps.iter_mut().zip(&other.taps).for_each(|(sum, term)| sum.add(term));
        self.bias.iter_mut().zip(&other.bias).for_each(|(sum, term)| sum.add(term));
        self
    }
}

fn add_pixels(total: &mut ChannelVector, pixels: &[ChannelVector]) {
    let mut sum = ChannelVector::ZERO;
    pixels.iter().for_each(|pixel| sum.add(pixel));
    total.add(&sum);
}
