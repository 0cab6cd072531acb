//! Coarse grids interpolated to an image's size, and value noise made from them.

use crate::interpolation::{lerp, smoothstep};
use crate::random::Random;

/// A grid of at least 2x2 knots, with its corners at the image's corners and smoothstep interpolation.
pub struct SmoothField {
    /// One row per row of knots, interpolated to the image's width.
    rows: Vec<Vec<f32>>,
    height: usize,
}

impl SmoothField {
    /// Value noise in 0..=1, with `knot_count` knots along each axis.
    pub fn sample_noise(size: [usize; 2], knot_count: usize, random: &mut Random) -> Self {
        let knots: Vec<f32> = (0..knot_count * knot_count).map(|_| random.next_f32()).collect();
        Self::from_knots(&knots, knot_count, size)
    }

    /// A low-pass filtered copy of the row-major `values`. Each knot is the mean of the pixels nearest to it.
    pub fn from_image(values: &[f32], size @ [width, height]: [usize; 2], knot_count: usize) -> Self {
        let find_cell = |knot: usize, length: usize| {
            let locate_edge = |half_cells: usize| half_cells * length / (2 * (knot_count - 1));
            let start = locate_edge((2 * knot).saturating_sub(1)).min(length - 1);
            start..locate_edge(2 * knot + 1).clamp(start + 1, length)
        };
        let mut knots = Vec::with_capacity(knot_count * knot_count);
        for rows in (0..knot_count).map(|knot| find_cell(knot, height)) {
            let mut column_sums = vec![0.0; width];
            for row in values[rows.start * width..rows.end * width].chunks(width) {
                column_sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            }
            let cells = (0..knot_count).map(|knot| &column_sums[find_cell(knot, width)]);
            knots.extend(cells.map(|sums| sums.iter().sum::<f32>() / (sums.len() * rows.len()) as f32));
        }
        Self::from_knots(&knots, knot_count, size)
    }

    fn from_knots(knots: &[f32], knot_count: usize, [width, height]: [usize; 2]) -> Self {
        let columns: Vec<_> = (0..width).map(|x| locate_pixel(x, width, knot_count)).collect();
        let interpolate_row =
            |row: &[f32]| columns.iter().map(|&(knot, weight)| lerp(row[knot], row[knot + 1], weight)).collect();
        Self { rows: knots.chunks(knot_count).map(interpolate_row).collect(), height }
    }

    /// The values of row `y` from column `start`.
    pub fn interpolate_row(&self, y: usize, start: usize) -> impl Iterator<Item = f32> {
        let (knot, weight) = locate_pixel(y, self.height, self.rows.len());
        self.rows[knot][start..]
            .iter()
            .zip(&self.rows[knot + 1][start..])
            .map(move |(&above, &below)| lerp(above, below, weight))
    }

    /// Replaces each of the row-major `values` with `combine(value, field value)`.
    pub fn combine_into(&self, values: &mut [f32], combine: impl Fn(f32, f32) -> f32) {
        for (y, row) in values.chunks_mut(self.rows[0].len()).enumerate() {
            row.iter_mut().zip(self.interpolate_row(y, 0)).for_each(|(value, field)| *value = combine(*value, field));
        }
    }
}

/// The index of the knot before a pixel, and the weight of the next knot.
fn locate_pixel(pixel: usize, length: usize, knot_count: usize) -> (usize, f32) {
    let position = (pixel as f32 + 0.5) / length as f32 * (knot_count - 1) as f32;
    let knot = (position as usize).min(knot_count - 2);
    let offset = position - knot as f32;
    (knot, smoothstep(offset))
}
