//! Bilinear upsampling of an affine map's coefficients, applied row by row.

use fearless_simd::{Level, dispatch};

use super::math::{clamp_above, clamp_below};
use crate::interpolation::lerp;

/// The number of columns that are interpolated at once.
const BLOCK_COLUMNS: usize = 8;

/// Returns the two cells whose centres enclose the centre of pixel `index`, and the weight of the second.
fn find_neighbours(index: usize, pixel_count: usize, cell_count: usize) -> ([usize; 2], f32) {
    let position = ((index as f64 + 0.5) * (cell_count as f64 / pixel_count as f64) - 0.5).max(0.0);
    let lower = position as usize;
    ([lower, (lower + 1).min(cell_count - 1)], (position - lower as f64) as f32)
}

/// Like [`find_neighbours`], along an axis whose ends are adjacent.
fn find_wrapped_neighbours(index: usize, pixel_count: usize, cell_count: usize) -> ([usize; 2], f32) {
    let (cells, weight) = find_neighbours(pixel_count + index, 3 * pixel_count, 3 * cell_count);
    (cells.map(|cell| cell % cell_count), weight)
}

/// Returns the value that the interpolated coefficients add to `sample`.
#[inline]
pub fn compute_change(sample: f32, gain: f32, offset: f32, hazy: f32, quantisation_step: f32) -> f32 {
    // Amplifying quantised samples causes banding. In smooth regions the low-resolution input `hazy` estimates the
    // unquantised value, so the gain is applied to that. A difference of two steps or more is image detail.
    let difference = hazy - sample;
    let max_error = clamp_below(2.0 * quantisation_step - difference.abs(), 0.0);
    let rounding_error =
        clamp_above(clamp_above(difference.abs(), 0.5 * quantisation_step), max_error).copysign(difference);
    (gain - 1.0) * (sample + rounding_error) + offset
}

/// One row of the map, upsampled horizontally to one value per image sample for each of `K` coefficients.
struct CachedRow<const K: usize> {
    row: Option<usize>,
    coefficients: [Vec<f32>; K],
}

/// Up to [`BLOCK_COLUMNS`] consecutive columns that lie between the same two cells.
struct ColumnBlock {
    first_column: usize,
    cells: [usize; 2],
    /// The weight of the second cell in each column.
    weights: [f32; BLOCK_COLUMNS],
}

/// Upsamples a map whose cells have `K` coefficients for each of `N` channels. It caches two map rows, so it is fastest
/// on consecutive image rows.
pub struct BilinearUpsampler<'a, const K: usize, const N: usize> {
    cells: &'a [[[f32; N]; K]],
    map_width: usize,
    column_blocks: Vec<ColumnBlock>,
    height: usize,
    cached_rows: [CachedRow<K>; 2],
    /// The second cached row minus the first.
    differences: [Vec<f32>; K],
}

impl<'a, const K: usize, const N: usize> BilinearUpsampler<'a, K, N> {
    /// Upsamples `cells`, in rows of `map_width`, to `[width, height]`. If `wraps` is set, it interpolates between the
    /// last and first columns of the map.
    pub fn new(cells: &'a [[[f32; N]; K]], map_width: usize, [width, height]: [usize; 2], wraps: bool) -> Self {
        let find_columns = if wraps { find_wrapped_neighbours } else { find_neighbours };
        let mut column_blocks = Vec::<ColumnBlock>::new();
        for x in 0..width {
            let (cells, weight) = find_columns(x, width, map_width);
            match column_blocks.last_mut() {
                Some(block) if block.cells == cells && x < block.first_column + BLOCK_COLUMNS => {
                    block.weights[x - block.first_column] = weight;
                }
                _ => column_blocks.push(ColumnBlock { first_column: x, cells, weights: [weight; BLOCK_COLUMNS] }),
            }
        }
        let row_length = N * (width + BLOCK_COLUMNS);
        let create_rows = || std::array::from_fn(|_| vec![0.0; row_length]);
        let cached_rows = std::array::from_fn(|_| CachedRow { row: None, coefficients: create_rows() });
        Self { cells, map_width, column_blocks, height, cached_rows, differences: create_rows() }
    }

    fn cache_rows(&mut self, rows: [usize; 2]) {
        if self.cached_rows[0].row != Some(rows[0]) {
            self.cached_rows.swap(0, 1);
        }
        for (cached, row) in self.cached_rows.iter_mut().zip(rows) {
            if cached.row.replace(row) != Some(row) {
                let cells = &self.cells[row * self.map_width..][..self.map_width];
                dispatch!(Level::new(), _ => interpolate_columns(cells, &self.column_blocks, &mut cached.coefficients));
            }
        }
        let [above, below] = self.cached_rows.each_ref().map(|cached| &cached.coefficients);
        dispatch!(Level::new(), _ => for ((differences, above), below) in self.differences.iter_mut().zip(above).zip(below) {
            for ((difference, above), below) in differences.iter_mut().zip(above).zip(below) {
                *difference = below - above;
            }
        });
    }

    /// Sets each sample of image row `y`, whose channels are interleaved, to `edit(sample, coefficients, others)`.
    /// `others` holds the samples of `other_rows` at the same index.
    pub fn edit_row<const M: usize>(
        &mut self,
        y: usize,
        row: &mut [f32],
        other_rows: [&[f32]; M],
        edit: impl Fn(f32, [f32; K], [f32; M]) -> f32,
    ) {
        let (rows, weight) = find_neighbours(y, self.height, self.cells.len() / self.map_width);
        if self.cached_rows.each_ref().map(|cached| cached.row) != rows.map(Some) {
            self.cache_rows(rows);
        }
        let coefficient_rows = [&self.cached_rows[0].coefficients, &self.differences];
        dispatch!(Level::new(), _ => edit_samples(row, coefficient_rows, weight, other_rows, edit));
    }
}

/// Each block is written whole. The next block, or the row's padding, takes the columns that it does not own.
#[inline(always)]
fn interpolate_columns<const K: usize, const N: usize>(
    cells: &[[[f32; N]; K]],
    blocks: &[ColumnBlock],
    coefficients: &mut [Vec<f32>; K],
) {
    for (k, values) in coefficients.iter_mut().enumerate() {
        let values = values.as_chunks_mut::<N>().0;
        for &ColumnBlock { first_column, cells: [left, right], weights } in blocks {
            let (left, right, mut block) = (cells[left][k], cells[right][k], [[0.0; N]; BLOCK_COLUMNS]);
            for column in 0..BLOCK_COLUMNS {
                for channel in 0..N {
                    block[column][channel] = lerp(left[channel], right[channel], weights[column]);
                }
            }
            values[first_column..][..BLOCK_COLUMNS].copy_from_slice(&block);
        }
    }
}

#[inline(always)]
fn edit_samples<const K: usize, const M: usize>(
    row: &mut [f32],
    [above, differences]: [&[Vec<f32>; K]; 2],
    weight: f32,
    other_rows: [&[f32]; M],
    edit: impl Fn(f32, [f32; K], [f32; M]) -> f32,
) {
    // Slices of one length let the compiler remove the bounds checks.
    let length = row.len();
    let (mut pairs, mut others) = ([[&[][..]; 2]; K], other_rows);
    for (k, pair) in pairs.iter_mut().enumerate() {
        *pair = [&above[k][..length], &differences[k][..length]];
    }
    others.iter_mut().for_each(|other| *other = &other[..length]);
    for index in 0..length {
        // `array::from_fn` is not inlined here, which prevents vectorisation.
        let (mut coefficients, mut other_samples) = ([0.0; K], [0.0; M]);
        for (coefficient, [above, differences]) in coefficients.iter_mut().zip(&pairs) {
            *coefficient = above[index] + differences[index] * weight;
        }
        for (sample, other) in other_samples.iter_mut().zip(&others) {
            *sample = other[index];
        }
        row[index] = edit(row[index], coefficients, other_samples);
    }
}
