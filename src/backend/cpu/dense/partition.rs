//! Partitions an image into overlapping regions, one for each task.

use std::ops::Range;

use crate::backend::cpu::simd::winograd::TILE;
use crate::backend::cpu::view::partition_range;
use crate::graph::Shape;

/// The maximum region width in tiles. Narrower regions would fit in L2, but their halo overhead outweighs the gain.
const MAX_REGION_COLUMNS: usize = 96;
/// The maximum region height in tiles, which bounds the load imbalance caused by a slow core.
const MAX_REGION_ROWS: usize = 128;

/// Returns the numbers of column and row partitions that minimise the estimated run time, including halo overhead.
pub fn choose_partition(shape: Shape, threads: usize) -> (usize, usize) {
    let [tile_rows, tile_columns] = [shape.height, shape.width].map(|size| size.div_ceil(TILE));
    let candidates =
        |tiles: usize, max_tiles: usize| tiles.div_ceil(max_tiles)..=tiles.min(tiles.div_ceil(max_tiles) + threads - 1);
    let with_halo = |tiles: usize, parts: usize| tiles.div_ceil(parts) + (parts - 1).min(2);
    candidates(tile_columns, MAX_REGION_COLUMNS)
        .flat_map(|column_parts| candidates(tile_rows, MAX_REGION_ROWS).map(move |row_parts| (column_parts, row_parts)))
        .min_by_key(|&(column_parts, row_parts)| {
            (shape.images * column_parts * row_parts).div_ceil(threads)
                * with_halo(tile_columns, column_parts)
                * with_halo(tile_rows, row_parts)
        })
        .expect("an image has at least one tile")
}

/// A region's pixels along one axis.
pub struct AxisRange {
    /// The pixels that the region writes.
    pub owned: Range<usize>,
    /// `owned` plus a halo of one tile. Hidden activations read as zero outside it, and that error propagates one pixel
    /// per layer, so it never reaches `owned`.
    pub computed: Range<usize>,
}

impl AxisRange {
    pub fn new(size: usize, parts: usize, index: usize) -> Self {
        let tiles = partition_range(size.div_ceil(TILE), parts, index);
        let pixels = |halo: usize| tiles.start.saturating_sub(halo) * TILE..size.min((tiles.end + halo) * TILE);
        Self { owned: pixels(0), computed: pixels(1) }
    }

    pub fn tile_count(&self) -> usize {
        self.computed.len().div_ceil(TILE)
    }

    /// `owned`, relative to the start of `computed`.
    pub fn owned_relative(&self) -> Range<usize> {
        self.owned.start - self.computed.start..self.owned.end - self.computed.start
    }
}
