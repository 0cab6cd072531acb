//! Gathers the input pixels of one filter tap into a contiguous operand, for direct convolution.

use std::ops::Range;

use fearless_simd::Level;

use super::simd::{ChannelVector, Operand, QuantisedVector};
use super::view::{Grid, RowSegment, View};

/// One channel block of `input`, of which each of `cells` reads the pixel at `cell * step + shift`.
pub struct GatherSource<'a> {
    pub level: Level,
    pub input: View<'a>,
    pub channel_block: usize,
    pub grid: &'a Grid,
    pub cells: Range<usize>,
    pub step: usize,
}

impl GatherSource<'_> {
    fn get_row(&self, segment: &RowSegment, dy: isize) -> &[ChannelVector] {
        self.input.row(segment.image, self.channel_block, (segment.row * self.step).wrapping_add_signed(dy))
    }

    /// The quantisation scale for every shift from `[top, left]` to `[bottom, right]`, inclusive.
    pub fn compute_scale(&self, [top, left]: [isize; 2], [bottom, right]: [isize; 2]) -> f32 {
        let mut rows = Vec::new();
        for segment in self.grid.iter_row_segments(self.cells.clone()) {
            let start = (segment.columns.start * self.step).saturating_add_signed(left);
            let end = ((segment.columns.end - 1) * self.step + 1).saturating_add_signed(right);
            let all_rows = (top..=bottom).map(|dy| self.get_row(&segment, dy));
            rows.extend(all_rows.filter_map(|row| row.get(start..end.min(row.len()))));
        }
        QuantisedVector::compute_scale(self.level, &rows)
    }

    /// Copies each cell's pixel to `pixels`, with zero padding outside the image. `scale` applies if `O` is quantised.
    pub fn gather<O: Operand>(&self, [dy, dx]: [isize; 2], scale: f32, pixels: &mut [O]) {
        let Self { level, step, .. } = *self;
        for segment in self.grid.iter_row_segments(self.cells.clone()) {
            let pixels = &mut pixels[segment.offset..][..segment.columns.len()];
            let left_padding = usize::from(segment.columns.start == 0 && dx < 0);
            let start = ((segment.columns.start + left_padding) * step).wrapping_add_signed(dx);
            let row = self.get_row(&segment, dy).get(start..).unwrap_or_default();
            let end = pixels.len().min(left_padding + row.len().div_ceil(step));
            pixels[..left_padding].fill(O::zeroed());
            pixels[end..].fill(O::zeroed());
            let pixels = &mut pixels[left_padding..end];
            if O::IS_QUANTISED {
                QuantisedVector::quantise_strided(level, row, step, scale, bytemuck::cast_slice_mut(pixels));
            } else {
                ChannelVector::gather_strided(level, row, step, bytemuck::cast_slice_mut(pixels));
            }
        }
    }
}
