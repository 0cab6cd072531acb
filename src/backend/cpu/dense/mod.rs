//! The residual dense block and its input gradient, each as a fused pipeline of four Winograd layers.
//!
//! A task processes one region of the image in bands of tiles, top to bottom. Each channel block is transformed once
//! and reused by all later layers. Layer `l` lags the first by `l` bands, so only a few bands of each channel block are
//! live, in ring buffers that fit in cache.

mod partition;
mod region;
mod ring_buffer;

use std::sync::Arc;

use fearless_simd::Level;
use rayon::prelude::*;

use self::partition::{AxisRange, choose_partition};
use self::region::Region;
use super::conv::{AVX2_TILES_PER_GEMM, compute_point_stride};
use super::epilogue::RowEpilogue;
use super::packing::PackedWeights;
use super::simd::winograd::TILE;
use super::simd::{ChannelVector, QuantisedVector, is_avx2};
use super::view::{View, ViewMut};

/// Tiles per band of a narrow region. The weights are loaded once per band.
const TILES_PER_BAND: usize = 72;

pub struct FusedDenseBlock<'a> {
    pub level: Level,
    /// The weights of the four 3x3 layers, then of the 1x1 fusion layer.
    pub packed: &'a [Arc<PackedWeights>],
    /// The block's input, or the gradient of its output.
    pub input: View<'a>,
    /// For the input gradient: the four hidden activations of the forward pass, used as ReLU masks.
    pub masks: Option<View<'a>>,
    pub epilogue: &'a RowEpilogue<'a>,
}

impl FusedDenseBlock<'_> {
    /// `hidden` receives the four hidden activations, or their gradients.
    pub fn run(&self, mut hidden: Option<ViewMut>, mut output: ViewMut) {
        let (hidden, output) = (hidden.as_mut().map(ViewMut::as_shared), output.as_shared());
        let shape = self.input.shape();
        let (column_parts, row_parts) = choose_partition(shape, rayon::current_num_threads());
        (0..shape.images * row_parts * column_parts).into_par_iter().with_max_len(1).for_each(|task| {
            let rows = AxisRange::new(shape.height, row_parts, task / column_parts % row_parts);
            let columns = AxisRange::new(shape.width, column_parts, task % column_parts);
            let max_band_tiles = if is_avx2(self.level) { 2 * AVX2_TILES_PER_GEMM } else { TILES_PER_BAND };
            let band_rows = TILE * (max_band_tiles / columns.tile_count()).clamp(1, rows.tile_count());
            let chunk_tiles =
                if is_avx2(self.level) { AVX2_TILES_PER_GEMM } else { band_rows / TILE * columns.tile_count() };
            let stride = compute_point_stride(self.level, chunk_tiles);
            let image = task / (row_parts * column_parts);
            let region = Region { block: self, image, rows, columns, band_rows, chunk_tiles, stride, hidden, output };
            if self.packed[0].is_quantised { region.run::<QuantisedVector>() } else { region.run::<ChannelVector>() }
        });
    }
}
