//! Separable resizing. Rows are streamed, so a large image is never converted to floats at once.

use std::ops::Range;

use fearless_simd::{Level, Simd, SimdBase, dispatch, f32x4};
use image::{Rgb32FImage, RgbImage};
use rayon::prelude::*;

use super::sample::{IntegerSample, PIXELS_PER_TASK, create_image_buffer};

/// The horizontal pass loads each pixel as one vector of this many values, and discards the excess.
const PIXEL_LANES: usize = 4;

/// Resizes `image` so that each output pixel is the mean of the source area that it covers.
pub fn resize_area(image: &RgbImage, width: u32, height: u32) -> RgbImage {
    let (source_size, target_size) =
        ([image.width() as usize, image.height() as usize], [width as usize, height as usize]);
    let row_length = 3 * source_size[0];
    let resized = resize_stored_rows(source_size, target_size, |y| &image.as_raw()[y * row_length..][..row_length]);
    create_image_buffer(
        target_size[0],
        target_size[1],
        resized.iter().map(|&value| u8::from_normalised(value)).collect(),
    )
}

/// A filter along one axis. Each output is a weighted sum of `tap_count` consecutive source values.
pub(crate) struct AxisFilter {
    tap_count: usize,
    /// The first source index of each output. They do not decrease.
    first_indices: Vec<usize>,
    /// `tap_count` weights for each output, which sum to 1.
    weights: Vec<f32>,
}

impl AxisFilter {
    /// Output `index` reads the non-empty `get_support(index)` of the source, in proportion to
    /// `compute_weight(index, source_index)`.
    pub fn new(
        [source_length, target_length]: [usize; 2],
        get_support: impl Fn(usize) -> Range<usize>,
        compute_weight: impl Fn(usize, usize) -> f32,
    ) -> Self {
        let tap_count = (0..target_length).map(|index| get_support(index).len()).max().unwrap_or(0);
        let (mut first_indices, mut weights) = (vec![0; target_length], vec![0.0; target_length * tap_count]);
        for (index, weights) in weights.chunks_mut(tap_count.max(1)).enumerate() {
            let support = get_support(index);
            let first_index = support.start.min(source_length - tap_count);
            support.for_each(|source_index| weights[source_index - first_index] = compute_weight(index, source_index));
            let sum: f32 = weights.iter().sum();
            weights.iter_mut().for_each(|weight| *weight /= sum);
            first_indices[index] = first_index;
        }
        Self { tap_count, first_indices, weights }
    }

    /// Each output is the mean of the source interval that it covers.
    fn from_areas(lengths @ [source_length, target_length]: [usize; 2]) -> Self {
        let get_support =
            |index: usize| index * source_length / target_length..((index + 1) * source_length).div_ceil(target_length);
        Self::new(lengths, get_support, |index, source_index| {
            let end = ((index + 1) * source_length).min((source_index + 1) * target_length);
            (end - (index * source_length).max(source_index * target_length)) as f32
        })
    }

    /// The source indices that any output reads.
    pub fn get_source_range(&self) -> Range<usize> {
        let [first, last] = [self.first_indices.first(), self.first_indices.last()].map(|index| *index.unwrap_or(&0));
        first..last + self.tap_count
    }

    /// The first source index of output `index`, and its weights.
    #[inline]
    fn get_taps(&self, index: usize) -> (usize, &[f32]) {
        (self.first_indices[index], &self.weights[index * self.tap_count..][..self.tap_count])
    }

    /// `source` holds the pixels in [`AxisFilter::get_source_range`], then [`PIXEL_LANES`] values of padding.
    fn filter_pixels<const CHANNELS: usize>(&self, source: &[f32], output: &mut [[f32; CHANNELS]]) {
        // Each constant unrolls the inner loop. Together they cover scales down to a third.
        dispatch!(Level::new(), simd => match self.tap_count {
            2 => self.sum_taps(simd, 2, source, output),
            3 => self.sum_taps(simd, 3, source, output),
            4 => self.sum_taps(simd, 4, source, output),
            5 => self.sum_taps(simd, 5, source, output),
            6 => self.sum_taps(simd, 6, source, output),
            tap_count => self.sum_taps(simd, tap_count, source, output),
        });
    }

    #[inline(always)]
    fn sum_taps<S: Simd, const CHANNELS: usize>(
        &self,
        simd: S,
        tap_count: usize,
        source: &[f32],
        output: &mut [[f32; CHANNELS]],
    ) {
        let start = self.get_source_range().start;
        let taps = self.first_indices.iter().zip(self.weights.chunks_exact(tap_count.max(1)));
        for (pixel, (first_index, weights)) in output.iter_mut().zip(taps) {
            let values = &source[CHANNELS * (first_index - start)..][..CHANNELS * tap_count + PIXEL_LANES];
            let mut sum = f32x4::splat(simd, 0.0);
            for tap in 0..tap_count {
                sum += f32x4::from_slice(simd, &values[CHANNELS * tap..][..PIXEL_LANES]) * weights[tap];
            }
            pixel.copy_from_slice(&sum.as_slice()[..CHANNELS]);
        }
    }
}

/// Resizes photos, training crops and video planes: first vertically, then horizontally.
pub(crate) struct SeparableFilter {
    pub horizontal: AxisFilter,
    pub vertical: AxisFilter,
}

impl SeparableFilter {
    /// The area-averaging filter. Sizes are `[width, height]`.
    pub(super) fn from_areas(source_size: [usize; 2], target_size: [usize; 2]) -> Self {
        let [horizontal, vertical] = [0, 1].map(|axis| AxisFilter::from_areas([source_size[axis], target_size[axis]]));
        Self { horizontal, vertical }
    }

    /// Computes output row `y`. `accumulate_row(source_y, weight, sums)` must add the weighted source row to `sums`,
    /// for the columns in `horizontal.get_source_range()`. `scratch` is resized as needed.
    pub fn compute_row<const CHANNELS: usize>(
        &self,
        y: usize,
        scratch: &mut Vec<f32>,
        output: &mut [f32],
        mut accumulate_row: impl FnMut(usize, f32, &mut [f32]),
    ) {
        let sum_count = CHANNELS * self.horizontal.get_source_range().len();
        scratch.clear();
        scratch.resize(sum_count + PIXEL_LANES, 0.0);
        let (first_row, weights) = self.vertical.get_taps(y);
        for (source_y, &weight) in (first_row..).zip(weights).filter(|&(_, &weight)| weight != 0.0) {
            accumulate_row(source_y, weight, &mut scratch[..sum_count]);
        }
        self.horizontal.filter_pixels::<CHANNELS>(scratch, output.as_chunks_mut().0);
    }
}

/// Resizes an image in parallel. `read_row(y, row)` must fill `row` with source row `y` as interleaved RGB.
pub(super) fn resize_rgb_rows(
    source_size: [usize; 2],
    target_size: [usize; 2],
    read_row: impl Fn(usize, &mut [f32]) + Sync,
) -> Rgb32FImage {
    resize_by_accumulation(source_size, target_size, &|y, weight, sums, row| {
        read_row(y, row);
        add_weighted_row(row, weight, sums);
    })
}

/// Like [`resize_rgb_rows`], for 8-bit rows that `get_row` borrows.
pub(super) fn resize_stored_rows<'a>(
    source_size: [usize; 2],
    target_size: [usize; 2],
    get_row: impl Fn(usize) -> &'a [u8] + Sync,
) -> Rgb32FImage {
    resize_by_accumulation(source_size, target_size, &|y, weight, sums, _| {
        add_weighted_row(get_row(y), weight / u8::MAX_VALUE, sums)
    })
}

pub(crate) fn add_weighted_row<T: Copy + Into<f32>>(row: &[T], weight: f32, sums: &mut [f32]) {
    dispatch!(Level::new(), _ => for (sum, &value) in sums.iter_mut().zip(row) {
        *sum += weight * value.into();
    });
}

/// Receives a source row's index and weight, the sums to which it must add the weighted row, and a scratch row.
type RowAccumulator<'a> = &'a (dyn Fn(usize, f32, &mut [f32], &mut [f32]) + Sync);

fn resize_by_accumulation(source_size: [usize; 2], target_size: [usize; 2], accumulate: RowAccumulator) -> Rgb32FImage {
    let ([source_width, source_height], [width, height]) = (source_size, target_size);
    let mut resized = vec![0.0; 3 * width * height];
    if resized.is_empty() {
        return create_image_buffer(width, height, resized);
    }
    let filter = SeparableFilter::from_areas(source_size, target_size);
    let rows_per_task = (PIXELS_PER_TASK * height).div_ceil((source_width * source_height).max(1));
    resized.par_chunks_mut(3 * width).enumerate().with_min_len(rows_per_task).for_each_init(
        || (vec![0.0; 3 * source_width], Vec::new()),
        |(row, sums), (y, output)| {
            filter.compute_row::<3>(y, sums, output, |source_y, weight, sums| accumulate(source_y, weight, sums, row));
        },
    );
    create_image_buffer(width, height, resized)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn fractional_scale_weights_source_pixels_by_overlap() {
        let image = RgbImage::from_fn(3, 1, |x, _| [[0, 90, 240][x as usize]; 3].into());
        assert_eq!(resize_area(&image, 2, 1).into_raw(), [30, 30, 30, 190, 190, 190]);
    }

    #[test]
    fn resize_to_any_size_preserves_mean() {
        let mut random = Random::new(&[2]);
        let compute_mean = |values: &[f32]| values.iter().sum::<f32>() / values.len() as f32;
        for _ in 0..50 {
            let [source_size, target_size] =
                [(); 2].map(|()| [1 + random.sample_index(30), 1 + random.sample_index(30)]);
            let values: Vec<f32> = (0..3 * source_size[0] * source_size[1]).map(|_| random.next_f32()).collect();
            let resized = resize_rgb_rows(source_size, target_size, |y, row| {
                row.copy_from_slice(&values[y * 3 * source_size[0]..][..3 * source_size[0]])
            });
            assert!(
                (compute_mean(&values) - compute_mean(&resized)).abs() < 1e-4,
                "{source_size:?} to {target_size:?}"
            );
        }
    }
}
