//! The pipeline of a dense block's layers over one region.

use std::ops::Range;

use super::FusedDenseBlock;
use super::partition::AxisRange;
use super::ring_buffer::RingBuffer;
use crate::backend::cpu::conv::transform_segments;
use crate::backend::cpu::epilogue::PixelCoordinates;
use crate::backend::cpu::simd::winograd::{self, Activation, POINTS, PatchRows, TILE, TileSpan};
use crate::backend::cpu::simd::{AccumulatorInit, ChannelVector, ElementwiseOp, Gemm, Operand, QuantisedVector};
use crate::backend::cpu::view::{Grid, RowSegment, SharedView, with_scratch};
use crate::graph::DENSE_LAYERS;

const LAST_LAYER: usize = DENSE_LAYERS - 1;

pub struct Region<'a> {
    pub block: &'a FusedDenseBlock<'a>,
    pub image: usize,
    pub rows: AxisRange,
    pub columns: AxisRange,
    pub band_rows: usize,
    /// A band is processed in chunks of this many tiles, in row-major order.
    pub chunk_tiles: usize,
    /// The stride between a chunk's Winograd points.
    pub stride: usize,
    pub hidden: Option<SharedView<'a>>,
    pub output: SharedView<'a>,
}

/// A region's scratch memory. Row and band indices are relative to the region.
struct RegionScratch<'a, O> {
    /// For each layer, Winograd-domain chunks of the input channel blocks that no earlier layer reads. If `O` is
    /// quantised, each block's points are followed by its pixels, as `[y][tile][x]`, for the 1x1 layer.
    transformed_inputs: [RingBuffer<'a, O>; DENSE_LAYERS],
    /// The scale of each channel block in `transformed_inputs`, if `O` is quantised.
    scales: [RingBuffer<'a, f32>; DENSE_LAYERS],
    /// Rows of the four hidden channel blocks, in the order of computation.
    hidden_rows: [RingBuffer<'a, ChannelVector>; DENSE_LAYERS],
    products: &'a mut [ChannelVector],
}

/// The tiles of one matrix product.
struct Chunk<'a> {
    /// The tiles of the band.
    grid: &'a Grid,
    tiles: Range<usize>,
    /// The index in the ring buffers of transformed inputs.
    slot: usize,
}

impl Region<'_> {
    fn is_backward(&self) -> bool {
        self.block.masks.is_some()
    }

    fn count_chunks_per_band(&self) -> usize {
        (self.band_rows / TILE * self.columns.tile_count()).div_ceil(self.chunk_tiles)
    }

    /// The length of one channel block of a chunk in `transformed_inputs`.
    fn get_block_len<O: Operand>(&self) -> usize {
        (POINTS + if O::IS_QUANTISED { TILE * TILE } else { 0 }) * self.stride
    }

    fn get_band_rows(&self, band: usize) -> Range<usize> {
        band * self.band_rows..self.rows.computed.len().min((band + 1) * self.band_rows)
    }

    pub fn run<O: Operand>(&self) {
        assert!(!(O::IS_QUANTISED && self.is_backward()), "gradients cannot be quantised");
        let (transformed_len, width) = (self.get_block_len::<O>(), self.columns.computed.len());
        let bands = self.rows.computed.len().div_ceil(self.band_rows);
        let block_count = self.block.input.shape().channel_block_count();
        let (input_blocks, output_blocks) = if self.is_backward() { (1, block_count) } else { (block_count, 1) };
        let count_new_blocks = |layer: usize| if layer == 0 { input_blocks } else { 1 };
        let count_stored_blocks = |layer: usize| match layer {
            LAST_LAYER => 1,
            _ => bands.min(DENSE_LAYERS - layer) * self.count_chunks_per_band() * count_new_blocks(layer),
        };
        let [s0, s1, s2, s3] =
            std::array::from_fn(|layer| O::count_vectors(count_stored_blocks(layer) * transformed_len));
        let mut scales: [_; DENSE_LAYERS] = std::array::from_fn(|layer| vec![1.0; count_stored_blocks(layer)]);
        // The input transform reads two bands and the row above them. In fp32, the forward pass's 1x1 layer also reads
        // every hidden channel block after the last 3x3 layer.
        let ring_rows = |channel_block: usize| match self.is_backward()
            || (O::IS_QUANTISED && channel_block < LAST_LAYER)
        {
            true => 2 * self.band_rows + TILE,
            false => {
                (DENSE_LAYERS - channel_block) * self.band_rows + if channel_block == LAST_LAYER - 1 { TILE } else { 0 }
            }
        };
        let [p0, p1, p2, p3] = std::array::from_fn(|channel_block| ring_rows(channel_block) * width);
        with_scratch([s0, s1, s2, s3, p0, p1, p2, p3, output_blocks * POINTS * self.stride], |parts| {
            let (mut parts, mut scales) = (parts.into_iter(), scales.iter_mut());
            let mut next = || parts.next().expect("nine scratch slices");
            let mut scratch = RegionScratch::<O> {
                transformed_inputs: std::array::from_fn(|layer| {
                    RingBuffer::new(bytemuck::cast_slice_mut(next()), count_new_blocks(layer) * transformed_len)
                }),
                scales: std::array::from_fn(|layer| {
                    RingBuffer::new(scales.next().expect("one for each layer"), count_new_blocks(layer))
                }),
                hidden_rows: std::array::from_fn(|_| RingBuffer::new(next(), width)),
                products: next(),
            };
            for step in 0..bands + DENSE_LAYERS {
                if self.is_backward() && step < bands {
                    self.finish_hidden_gradient(&mut scratch.hidden_rows[0], 0, step);
                }
                for layer in 0..DENSE_LAYERS {
                    if let Some(band) = step.checked_sub(layer + 1).filter(|&band| band < bands) {
                        self.run_layer(&mut scratch, layer, band);
                    }
                }
            }
        });
    }

    /// The tile columns that `layer` computes. The last layer's halo is never read.
    fn get_tile_columns(&self, layer: usize) -> Range<usize> {
        let owned = self.columns.owned_relative();
        if layer == LAST_LAYER { owned.start / TILE..owned.end.div_ceil(TILE) } else { 0..self.columns.tile_count() }
    }

    /// The row segments of `chunk`, clipped to the columns that `layer` computes.
    fn iter_layer_segments(&self, layer: usize, chunk: &Chunk) -> impl Iterator<Item = RowSegment> {
        let bounds = self.get_tile_columns(layer);
        chunk.grid.iter_row_segments(chunk.tiles.clone()).filter_map(move |segment| {
            let columns = segment.columns.start.max(bounds.start)..segment.columns.end.min(bounds.end);
            let offset = segment.offset + columns.start - segment.columns.start;
            (!columns.is_empty()).then_some(RowSegment { columns, offset, ..segment })
        })
    }

    /// The pixels of tile `columns`, which must be owned, relative to the first owned pixel.
    fn get_owned_pixels(&self, columns: &Range<usize>) -> Range<usize> {
        let owned = self.columns.owned_relative();
        columns.start * TILE - owned.start..owned.end.min(columns.end * TILE) - owned.start
    }

    fn run_layer<O: Operand>(&self, scratch: &mut RegionScratch<O>, layer: usize, band: usize) {
        let (mut rows, columns) = (self.get_band_rows(band), self.get_tile_columns(layer));
        let grid =
            Grid { images: 1, rows: rows.start / TILE..rows.end.div_ceil(TILE), columns: self.columns.tile_count() };
        if layer == LAST_LAYER {
            rows = rows.start.max(self.rows.owned_relative().start)..rows.end.min(self.rows.owned_relative().end);
        }
        if rows.is_empty() {
            return;
        }
        let get_row_start = |y: usize| (y / TILE - grid.rows.start) * grid.columns;
        let tiles = get_row_start(rows.start) + columns.start..get_row_start(rows.end - 1) + columns.end;
        for index in tiles.start / self.chunk_tiles..tiles.end.div_ceil(self.chunk_tiles) {
            let chunk = Chunk {
                grid: &grid,
                tiles: tiles.start.max(index * self.chunk_tiles)..tiles.end.min((index + 1) * self.chunk_tiles),
                slot: band * self.count_chunks_per_band() + index,
            };
            self.transform_new_inputs(scratch, layer, &chunk);
            self.multiply_chunk(scratch, layer, &chunk);
            self.transform_products(scratch, layer, &chunk);
            if !self.is_backward() && layer == LAST_LAYER {
                self.run_fusion_layer(scratch, &chunk);
            }
        }
        match (self.is_backward(), layer == LAST_LAYER) {
            (false, _) => rows.for_each(|y| self.store_hidden_row(layer, y, scratch.hidden_rows[layer].slot(y))),
            (true, false) => self.finish_hidden_gradient(&mut scratch.hidden_rows[layer + 1], layer + 1, band),
            (true, true) => {}
        }
    }

    /// Transforms the input channel blocks of `layer` that no earlier layer has transformed.
    fn transform_new_inputs<O: Operand>(&self, scratch: &mut RegionScratch<O>, layer: usize, chunk: &Chunk) {
        let ring = (layer + usize::from(self.is_backward()))
            .checked_sub(1)
            .map(|channel_block| &scratch.hidden_rows[channel_block]);
        let first_column = if ring.is_none() { self.columns.computed.start } else { 0 };
        let blocks = scratch.transformed_inputs[layer].slots_mut(chunk.slot, 1).chunks_mut(self.get_block_len::<O>());
        for (channel_block, (transformed, scale)) in
            blocks.zip(scratch.scales[layer].slots_mut(chunk.slot, 1)).enumerate()
        {
            let get_rows = |top: usize| match ring {
                None => self.block.input.rows(self.image, channel_block, top.wrapping_add(self.rows.computed.start)),
                Some(ring) => std::array::from_fn(|y| match top.wrapping_add(y) {
                    y if y < self.rows.computed.len() => ring.slot(y),
                    _ => &[],
                }),
            };
            let segments: Vec<_> = (chunk.grid.iter_row_segments(chunk.tiles.clone()))
                .map(|segment| PatchRows {
                    rows: get_rows((segment.row * TILE).wrapping_sub(1)),
                    first_column: first_column + segment.columns.start * TILE,
                    tiles: segment.columns.len(),
                })
                .collect();
            let (points, pixels) = transformed.split_at_mut(POINTS * self.stride);
            *scale = transform_segments(self.block.level, &segments, scratch.products, points);
            if O::IS_QUANTISED {
                let mut offset = 0;
                for patches in &segments {
                    for (row, pixels) in patches.rows[1..].iter().zip(pixels.chunks_mut(TILE * self.stride)) {
                        let row = row.get(patches.first_column..).unwrap_or_default();
                        let pixels =
                            bytemuck::cast_slice_mut(&mut pixels[offset..][..row.len().min(patches.tiles * TILE)]);
                        QuantisedVector::quantise_strided(self.block.level, row, 1, *scale, pixels);
                    }
                    offset += patches.tiles * TILE;
                }
            }
        }
    }

    /// The transformed channel blocks that `layer` reads, each with the index of the chunk's first tile, and their scales.
    fn collect_sources<'a, O: Operand>(
        &self,
        (rings, scale_rings): (&'a [RingBuffer<O>], &[RingBuffer<f32>]),
        layer: usize,
        chunk: &Chunk,
    ) -> (Vec<(&'a [O], usize)>, Vec<f32>) {
        let capacity = self.block.input.shape().channel_block_count() + DENSE_LAYERS;
        let (mut blocks, mut scales) = (Vec::with_capacity(capacity), Vec::with_capacity(capacity));
        for source_layer in 0..=layer {
            // Earlier layers have transformed whole chunks, but the last layer's may start after the halo.
            let first_tile = if source_layer == LAST_LAYER { 0 } else { chunk.tiles.start % self.chunk_tiles };
            let slot = rings[source_layer].slot(chunk.slot);
            blocks.extend(slot.chunks(self.get_block_len::<O>()).map(|block| (block, first_tile)));
            scales.extend(scale_rings[source_layer].slot(chunk.slot));
        }
        (blocks, scales)
    }

    fn multiply_chunk<O: Operand>(&self, scratch: &mut RegionScratch<O>, layer: usize, chunk: &Chunk) {
        let packed = &self.block.packed[layer];
        let (blocks, scales) = self.collect_sources((&scratch.transformed_inputs, &scratch.scales), layer, chunk);
        let sources: Vec<_> = blocks.into_iter().map(|(block, first_tile)| &block[first_tile..]).collect();
        Gemm {
            sources: &sources,
            scales: &scales,
            weights: &packed.weights,
            weight_stride: packed.channel_block_stride,
            channel_blocks: packed.bias.len(),
            points: POINTS,
            rows: chunk.tiles.len(),
            stride: self.stride,
            init: AccumulatorInit::Zero,
        }
        .run(self.block.level, scratch.products);
    }

    /// Transforms the products of `chunk` to pixels of a hidden channel block, or of the input gradient.
    fn transform_products<O: Operand>(&self, scratch: &mut RegionScratch<O>, layer: usize, chunk: &Chunk) {
        for RowSegment { row, columns, offset, .. } in self.iter_layer_segments(layer, chunk) {
            let products = &scratch.products[offset..];
            let (span, top) = (TileSpan { tiles: columns.len(), stride: self.stride }, row * TILE);
            if self.is_backward() && layer == LAST_LAYER {
                self.finish_input_gradient::<O>(products, span, top, self.get_owned_pixels(&columns));
                continue;
            }
            let activation = Activation::new(self.block.packed[layer].bias[0], !self.is_backward());
            let ring = &mut scratch.hidden_rows[layer + usize::from(self.is_backward())];
            let mut lines = ring.slots_mut(top, TILE).chunks_mut(self.columns.computed.len());
            let mut lines = std::array::from_fn(|_| &mut lines.next().expect("four rows")[columns.start * TILE..]);
            winograd::transform_output::<O>(self.block.level, products, span, &activation, &mut lines);
        }
    }

    /// Row `y` of each input channel block, starting at image column `column`.
    fn iter_input_rows(&self, y: usize, column: usize) -> impl Iterator<Item = &[ChannelVector]> {
        let input = &self.block.input;
        (0..input.shape().channel_block_count())
            .map(move |channel_block| &input.row(self.image, channel_block, self.rows.computed.start + y)[column..])
    }

    /// The part of row `y` that this region writes. It is empty if `y` is in the halo.
    ///
    /// # Safety
    /// No slice previously returned for the same row and channel block may be live.
    unsafe fn borrow_owned_row<'a>(
        &self,
        view: SharedView<'a>,
        channel_block: usize,
        y: usize,
    ) -> &'a mut [ChannelVector] {
        if !self.rows.owned_relative().contains(&y) {
            return &mut [];
        }
        // SAFETY: regions own disjoint pixels, and the caller holds this row only once.
        unsafe { view.borrow_row(self.image, channel_block, self.rows.computed.start + y, self.columns.owned.clone()) }
    }

    fn store_hidden_row(&self, layer: usize, y: usize, row: &[ChannelVector]) {
        if let Some(hidden) = self.hidden {
            // SAFETY: this is the only borrow of a row of `hidden`, and it ends with the statement.
            ChannelVector::gather_strided(self.block.level, &row[self.columns.owned_relative()], 1, unsafe {
                self.borrow_owned_row(hidden, layer, y)
            });
        }
    }

    /// Applies the forward pass's 1x1 fusion layer and residual connection.
    fn run_fusion_layer<O: Operand>(&self, scratch: &mut RegionScratch<O>, chunk: &Chunk) {
        let (level, fusion, owned) =
            (self.block.level, &self.block.packed[DENSE_LAYERS], self.columns.owned_relative());
        let (blocks, mut scales) =
            self.collect_sources((&scratch.transformed_inputs, &scratch.scales), LAST_LAYER, chunk);
        scales.push(1.0);
        for segment in self.iter_layer_segments(LAST_LAYER, chunk) {
            let (columns, top) = (self.get_owned_pixels(&segment.columns), segment.row * TILE);
            for y in top..self.rows.owned_relative().end.min(top + TILE) {
                let get_hidden_row = |layer: usize| &scratch.hidden_rows[layer].slot(y)[owned.clone()][columns.clone()];
                let mut sources: Vec<&[O]> = Vec::with_capacity(scales.len());
                if O::IS_QUANTISED {
                    let start = (POINTS + (y - top) * TILE) * self.stride + segment.offset * TILE;
                    sources.extend(blocks.iter().map(|&(block, first_tile)| &block[start + first_tile * TILE..]));
                    // No 3x3 layer has quantised the last hidden channel block.
                    let (row, quantised) = (get_hidden_row(LAST_LAYER), bytemuck::cast_slice_mut(scratch.products));
                    scales[sources.len()] = QuantisedVector::compute_scale(level, &[row]);
                    QuantisedVector::quantise_strided(
                        level,
                        row,
                        1,
                        scales[sources.len()],
                        &mut quantised[..row.len()],
                    );
                    sources.push(bytemuck::cast_slice(quantised));
                } else {
                    let inputs = self.iter_input_rows(y, self.columns.owned.start + columns.start);
                    sources.extend(inputs.chain((0..DENSE_LAYERS).map(get_hidden_row)).map(bytemuck::cast_slice));
                }
                for channel_block in 0..fusion.bias.len() {
                    // SAFETY: the borrow of the row ends with this iteration.
                    let row = unsafe { self.borrow_owned_row(self.output, channel_block, y) };
                    let bias = AccumulatorInit::Bias(&fusion.bias[channel_block..]);
                    Gemm {
                        scales: &scales,
                        ..Gemm::new(&sources, fusion.slice_from(channel_block), columns.len(), bias)
                    }
                    .run(level, &mut row[columns.clone()]);
                }
            }
        }
    }

    /// Adds the 1x1 layer's gradient term to one band of hidden gradient `ring_index`, and applies the ReLU mask.
    fn finish_hidden_gradient(&self, ring: &mut RingBuffer<ChannelVector>, ring_index: usize, band: usize) {
        let (level, layer, left) = (self.block.level, LAST_LAYER - ring_index, self.columns.computed.start);
        let weights =
            self.block.packed[DENSE_LAYERS].slice_from(self.block.input.shape().channel_block_count() + layer);
        let mut sources = Vec::new();
        for y in self.get_band_rows(band) {
            sources.clear();
            sources.extend(self.iter_input_rows(y, left));
            let row = ring.slots_mut(y, 1);
            Gemm::new(
                &sources,
                weights,
                row.len(),
                if ring_index == 0 { AccumulatorInit::Zero } else { AccumulatorInit::Output },
            )
            .run(level, row);
            let mask =
                self.block.masks.map(|masks| &masks.row(self.image, layer, self.rows.computed.start + y)[left..]);
            ElementwiseOp { mask, ..ElementwiseOp::IDENTITY }.run(level, row);
            self.store_hidden_row(layer, y, row);
        }
    }

    /// Writes a span of tiles of the input gradient: the sum of the 3x3, 1x1 and residual terms. Its pixel `columns` are
    /// relative to the first owned pixel.
    fn finish_input_gradient<O: Operand>(
        &self,
        products: &[ChannelVector],
        span: TileSpan,
        top: usize,
        columns: Range<usize>,
    ) {
        let (level, left) = (self.block.level, self.columns.owned.start + columns.start);
        let mut sources = Vec::new();
        for channel_block in 0..self.output.shape().channel_block_count() {
            let mut rows = std::array::from_fn(|y| {
                // SAFETY: the four rows are disjoint, and their borrows end with this iteration.
                let row = unsafe { self.borrow_owned_row(self.output, channel_block, top + y) };
                row.get_mut(columns.clone()).unwrap_or_default()
            });
            winograd::transform_output::<O>(
                level,
                &products[channel_block * POINTS * span.stride..],
                span,
                &Activation::NONE,
                &mut rows,
            );
            for (y, row) in (top..self.rows.owned_relative().end).zip(rows) {
                sources.clear();
                sources.extend(self.iter_input_rows(y, left));
                Gemm::new(
                    &sources,
                    self.block.packed[DENSE_LAYERS].slice_from(channel_block),
                    row.len(),
                    AccumulatorInit::Output,
                )
                .run(level, row);
                self.block.epilogue.apply(
                    level,
                    PixelCoordinates { image: self.image, channel_block, y: self.rows.computed.start + y, x: left },
                    row,
                );
            }
        }
    }
}
