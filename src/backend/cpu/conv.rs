//! Convolution: Winograd for 3x3 filters with stride 1, otherwise direct.

use std::ops::Range;

use fearless_simd::Level;
use rayon::prelude::*;

use super::epilogue::{PixelCoordinates, RowEpilogue};
use super::gather::GatherSource;
use super::packing::{PackedWeights, Phase, split_phases, uses_winograd};
use super::simd::winograd::{self, AVX2_POINT_STRIDE, Activation, POINTS, PatchRows, TILE, TileSpan};
use super::simd::{AccumulatorInit, ChannelVector, Gemm, Operand, QuantisedVector, is_avx2};
use super::view::{Extent, Grid, SharedView, View, ViewMut, partition_range, split_range, with_scratch};
use crate::graph::{Filter, Shape};

/// Winograd tiles per task: a multiple of the register tile size, small enough that the transformed tiles fit in L2.
const TILES_PER_TASK: usize = 24;
/// Winograd tiles per matrix product with AVX2: a multiple of the register tile size that fills the point stride.
pub const AVX2_TILES_PER_GEMM: usize = AVX2_POINT_STRIDE - 1;
/// Grid cells per task of a direct convolution.
pub const CELLS_PER_TASK: usize = 48;

pub struct Conv<'a> {
    pub level: Level,
    pub filter: Filter,
    pub packed: &'a PackedWeights,
    pub relu: bool,
    pub epilogue: &'a RowEpilogue<'a>,
}

impl Conv<'_> {
    /// Computes `rows` of the output. The range must be aligned to tile or cell boundaries.
    pub fn run(&self, input: View, output: &mut ViewMut, rows: Range<usize>) {
        match self.packed.is_quantised {
            true => self.run_with_operand::<QuantisedVector>(input, output.as_shared(), rows),
            false => self.run_with_operand::<ChannelVector>(input, output.as_shared(), rows),
        }
    }

    fn run_with_operand<O: Operand>(&self, input: View, output: SharedView, rows: Range<usize>) {
        if uses_winograd(self.filter) {
            let grid = Grid::new(output.shape(), rows, TILE);
            for_each_task(
                grid.cell_count(),
                if is_avx2(self.level) { AVX2_TILES_PER_GEMM } else { TILES_PER_TASK },
                output.shape().channel_block_count(),
                &|tiles, channel_blocks| self.run_winograd::<O>(input, output, &grid, tiles, channel_blocks),
            );
        } else {
            let phases = split_phases(self.filter);
            let grid = Grid::new(output.shape(), rows, self.cell_size());
            for_each_task(
                grid.cell_count(),
                CELLS_PER_TASK,
                output.shape().channel_block_count(),
                &|cells, channel_blocks| self.run_direct::<O>(input, output, &phases, &grid, cells, channel_blocks),
            );
        }
    }

    /// The rows of the intermediate buffer that [`Conv::run_fused`] stores at a time.
    pub fn compute_band_extent(intermediate: Shape) -> Extent {
        // Each band recomputes four rows and reloads all weights, so a small buffer is processed as one band.
        const MIN_BAND_VECTORS: usize = 1 << 17;
        let min_band_rows =
            MIN_BAND_VECTORS / (intermediate.images * intermediate.channel_block_count() * intermediate.width);
        let band = (intermediate.height / 8)
            .clamp(2 * TILE, 64)
            .max(min_band_rows)
            .min(intermediate.height)
            .next_multiple_of(TILE);
        Extent { shape: intermediate, first_row: 0, rows: band + 4 }
    }

    /// Runs `first` and then `self` in bands of rows, so that only one band of the intermediate buffer is stored.
    pub fn run_fused(&self, first: &Conv, input: View, mut intermediate: ViewMut, output: &mut ViewMut) {
        let (height, band) = (intermediate.shape().height, intermediate.extent.rows - 4);
        for top in (0..height).step_by(band) {
            intermediate.extent.first_row = top.saturating_sub(2);
            first.run(input, &mut intermediate, top.saturating_sub(2)..height.min(top + band + 2));
            self.run(
                View { data: intermediate.data, extent: intermediate.extent },
                output,
                top..height.min(top + band),
            );
        }
    }

    fn cell_size(&self) -> usize {
        if self.filter.transposed { self.filter.stride } else { 1 }
    }

    fn run_winograd<O: Operand>(
        &self,
        input: View,
        output: SharedView,
        grid: &Grid,
        tiles: Range<usize>,
        channel_blocks: Range<usize>,
    ) {
        const BLOCKS_PER_GEMM: usize = 8;
        let stride = compute_point_stride(self.level, tiles.len());
        let transformed_len = POINTS * stride;
        with_scratch(
            [
                O::count_vectors(input.shape().channel_block_count() * transformed_len),
                BLOCKS_PER_GEMM * transformed_len,
            ],
            |[transformed_inputs, products]| {
                let transformed_inputs: &mut [O] = bytemuck::cast_slice_mut(transformed_inputs);
                let scales: Vec<f32> = (transformed_inputs.chunks_mut(transformed_len).enumerate())
                    .map(|(channel_block, transformed)| {
                        transform_input(self.level, input, channel_block, grid, tiles.clone(), products, transformed)
                    })
                    .collect();
                let sources: Vec<&[O]> = transformed_inputs.chunks(transformed_len).collect();
                for channel_blocks in split_range(channel_blocks, BLOCKS_PER_GEMM) {
                    Gemm {
                        sources: &sources,
                        scales: &scales,
                        weights: self.packed.slice_from(channel_blocks.start),
                        weight_stride: self.packed.channel_block_stride,
                        channel_blocks: channel_blocks.len(),
                        points: POINTS,
                        rows: tiles.len(),
                        stride,
                        init: AccumulatorInit::Zero,
                    }
                    .run(self.level, products);
                    for (channel_block, product) in channel_blocks.zip(products.chunks(transformed_len)) {
                        let activation = Activation::new(self.packed.bias[channel_block], self.relu);
                        for segment in grid.iter_row_segments(tiles.clone()) {
                            let coordinates = PixelCoordinates {
                                image: segment.image,
                                channel_block,
                                y: segment.row * TILE,
                                x: segment.columns.start * TILE,
                            };
                            // SAFETY: tasks have disjoint tiles or disjoint channel blocks, and tiles do not overlap.
                            let mut rows = std::array::from_fn(|y| unsafe {
                                output.borrow_row(
                                    coordinates.image,
                                    channel_block,
                                    coordinates.y + y,
                                    coordinates.x..segment.columns.end * TILE,
                                )
                            });
                            let span = TileSpan { tiles: segment.columns.len(), stride };
                            winograd::transform_output::<O>(
                                self.level,
                                &product[segment.offset..],
                                span,
                                &activation,
                                &mut rows,
                            );
                            for (y, row) in (coordinates.y..).zip(rows) {
                                self.epilogue.apply(self.level, PixelCoordinates { y, ..coordinates }, row);
                            }
                        }
                    }
                }
            },
        );
    }

    fn run_direct<O: Operand>(
        &self,
        input: View,
        output: SharedView,
        phases: &[Phase],
        grid: &Grid,
        cells: Range<usize>,
        channel_blocks: Range<usize>,
    ) {
        let (count, size, input_blocks) = (cells.len(), self.cell_size(), input.shape().channel_block_count());
        // The last phase's shifts are a superset of every other phase's, and ascend along both axes.
        let shifts: Vec<_> = phases[phases.len() - 1].taps.iter().map(|tap| tap.shift).collect();
        let source_count = shifts.len() * input_blocks;
        with_scratch(
            [O::count_vectors(source_count * count), phases.len() * channel_blocks.len() * count],
            |[gathered, products]| {
                let gathered = &mut bytemuck::cast_slice_mut::<_, O>(gathered)[..source_count * count];
                let (step, mut block_scales) = (self.filter.stride / size, vec![1.0; input_blocks]);
                for (channel_block, scale) in block_scales.iter_mut().enumerate() {
                    let source =
                        GatherSource { level: self.level, input, channel_block, grid, cells: cells.clone(), step };
                    if O::IS_QUANTISED {
                        *scale = source.compute_scale(shifts[0], shifts[shifts.len() - 1]);
                    }
                    for (&shift, pixels) in shifts.iter().zip(gathered.chunks_mut(input_blocks * count)) {
                        source.gather(shift, *scale, &mut pixels[channel_block * count..]);
                    }
                }
                let mut weights = self.packed.slice_from(channel_blocks.start);
                let (mut sources, mut scales) = (Vec::with_capacity(source_count), Vec::with_capacity(source_count));
                for (phase, products) in phases.iter().zip(products.chunks_mut(channel_blocks.len() * count)) {
                    sources.clear();
                    scales.clear();
                    for tap in &phase.taps {
                        let shift = shifts
                            .iter()
                            .position(|&shift| shift == tap.shift)
                            .expect("the last phase has every shift");
                        sources.extend(gathered.chunks(count).skip(shift * input_blocks).take(input_blocks));
                        scales.extend(&block_scales);
                    }
                    let product = Gemm::new(
                        &sources,
                        weights,
                        count,
                        AccumulatorInit::Bias(&self.packed.bias[channel_blocks.start..]),
                    );
                    Gemm {
                        scales: &scales,
                        channel_blocks: channel_blocks.len(),
                        weight_stride: self.packed.channel_block_stride,
                        ..product
                    }
                    .run(self.level, products);
                    weights = &weights[sources.len() * O::WEIGHT_BLOCK_LEN..];
                }
                let floor = Activation::new(ChannelVector::ZERO, self.relu).floor;
                for (index, channel_block) in channel_blocks.clone().enumerate() {
                    for segment in grid.iter_row_segments(cells.clone()) {
                        for (phases, products) in
                            phases.chunks(size).zip(products.chunks(size * channel_blocks.len() * count))
                        {
                            let coordinates = PixelCoordinates {
                                image: segment.image,
                                channel_block,
                                y: segment.row * size + phases[0].offset[0],
                                x: segment.columns.start * size,
                            };
                            // SAFETY: tasks have disjoint cells or disjoint channel blocks, and cells do not overlap.
                            let row = unsafe {
                                output.borrow_row(
                                    coordinates.image,
                                    channel_block,
                                    coordinates.y,
                                    coordinates.x..segment.columns.end * size,
                                )
                            };
                            for (phase, products) in phases.iter().zip(products.chunks(channel_blocks.len() * count)) {
                                let product = &products[index * count + segment.offset..][..segment.columns.len()];
                                ChannelVector::scatter_strided(
                                    self.level,
                                    product,
                                    floor,
                                    row.get_mut(phase.offset[1]..).unwrap_or_default(),
                                    size,
                                );
                            }
                            self.epilogue.apply(self.level, coordinates, row);
                        }
                    }
                }
            },
        );
    }
}

/// The stride between Winograd points. It is odd, so that a tile's 36 points map to different cache sets.
pub fn compute_point_stride(level: Level, tiles: usize) -> usize {
    if is_avx2(level) && tiles <= AVX2_POINT_STRIDE { AVX2_POINT_STRIDE } else { tiles | 1 }
}

/// Partitions cells into tasks, and also the output channel blocks if there are too few cells to occupy all threads.
fn for_each_task(
    cells: usize,
    max_cells: usize,
    channel_blocks: usize,
    work: &(dyn Fn(Range<usize>, Range<usize>) + Sync),
) {
    let (batches, threads) = (cells.div_ceil(max_cells), rayon::current_num_threads());
    let groups = if batches >= 4 * threads || batches % threads == 0 { 1 } else { threads.min(channel_blocks) };
    // A small maximum split length lets idle threads steal work from a slow one.
    (0..batches * groups).into_par_iter().with_max_len(8).for_each(|task| {
        work(partition_range(cells, batches, task / groups), partition_range(channel_blocks, groups, task % groups));
    });
}

/// Transforms `tiles` of one channel block to the Winograd domain, as [`transform_segments`] does.
pub fn transform_input<O: Operand>(
    level: Level,
    input: View,
    channel_block: usize,
    grid: &Grid,
    tiles: Range<usize>,
    scratch: &mut [ChannelVector],
    transformed: &mut [O],
) -> f32 {
    let segments = grid.iter_row_segments(tiles).map(|segment| PatchRows {
        rows: input.rows(segment.image, channel_block, (segment.row * TILE).wrapping_sub(1)),
        first_column: segment.columns.start * TILE,
        tiles: segment.columns.len(),
    });
    transform_segments(level, &segments.collect::<Vec<_>>(), scratch, transformed)
}

/// Transforms the tiles of `segments` to consecutive tiles of `transformed`. If `O` is quantised, it returns their scale,
/// and `scratch` must be as long as `transformed`.
pub fn transform_segments<O: Operand>(
    level: Level,
    segments: &[PatchRows],
    scratch: &mut [ChannelVector],
    transformed: &mut [O],
) -> f32 {
    let stride = transformed.len() / POINTS;
    if O::IS_QUANTISED {
        return QuantisedVector::transform_input(
            level,
            segments,
            scratch,
            stride,
            bytemuck::cast_slice_mut(transformed),
        );
    }
    let mut transformed = bytemuck::cast_slice_mut(transformed);
    for &PatchRows { rows, first_column, tiles } in segments {
        winograd::transform_input(level, rows, first_column, TileSpan { tiles, stride }, transformed);
        transformed = &mut transformed[tiles..];
    }
    1.0
}
