//! Structural similarity (SSIM), in the three variants that dehazing papers use.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use image::{ImageBuffer, Rgb, RgbImage};
use serde::{Deserialize, Serialize};

use super::{C1, C2, MetricSample, box_ssim};

/// The samples per row of one vertical strip, chosen so that a window's filtered rows fit in the L1 cache.
const STRIP_WIDTH: usize = 96;
/// The strip width plus the margin of the widest window.
const PADDED_STRIP_WIDTH: usize = STRIP_WIDTH + 3 * 10;

/// Scores from different variants are not comparable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SsimVariant {
    /// A 7x7 box window with sample covariance: scikit-image's default, used by the T-Net paper.
    #[default]
    Uniform,
    /// An 11x11 Gaussian window with sigma 1.5.
    Gaussian,
    /// Gaussian, after downsampling by `round(min(width, height) / 256)`, as in DehazeFormer and gUNet.
    #[serde(rename = "shrunk")]
    Downsampled,
}

/// Returns the mean SSIM over all channels and all windows inside the image, or `None` if the image is smaller than the
/// window. The dimensions of `prediction` and `ground_truth` must be equal.
pub fn compute_ssim<V: MetricSample>(
    prediction: &ImageBuffer<Rgb<V>, Vec<V>>,
    ground_truth: &RgbImage,
    variant: SsimVariant,
) -> Option<f64>
where
    Rgb<V>: image::Pixel<Subpixel = V>,
{
    assert_eq!(prediction.dimensions(), ground_truth.dimensions());
    let size = [ground_truth.width() as usize, ground_truth.height() as usize];
    compute_sample_ssim::<V, u8>(prediction, ground_truth, size, variant)
}

/// Like [`compute_ssim`], for the interleaved RGB samples of two images of `size`, which is `[width, height]`.
pub fn compute_sample_ssim<V: MetricSample, T: MetricSample>(
    prediction: &[V],
    ground_truth: &[T],
    size: [usize; 2],
    variant: SsimVariant,
) -> Option<f64> {
    let factor = (size[0].min(size[1]) as f64 / 256.0).round_ties_even() as usize;
    match variant {
        SsimVariant::Uniform => match V::as_bytes(prediction).zip(T::as_bytes(ground_truth)) {
            Some((prediction, ground_truth)) if size[0].min(size[1]) >= box_ssim::WINDOW_SIZE => {
                Some(box_ssim::compute_mean_ssim(prediction, ground_truth, size))
            }
            _ => compute_windowed_ssim::<V, T, 7>(prediction, ground_truth, size, [1.0 / 7.0; 7], 49.0 / 48.0),
        },
        SsimVariant::Downsampled if factor > 1 => {
            let pooled_size = size.map(|dimension| dimension / factor);
            compute_windowed_ssim(
                &adaptive_average_pool::<V>(prediction, size, pooled_size),
                &adaptive_average_pool::<T>(ground_truth, size, pooled_size),
                pooled_size,
                create_gaussian_window(),
                1.0,
            )
        }
        SsimVariant::Gaussian | SsimVariant::Downsampled => {
            compute_windowed_ssim::<V, T, 11>(prediction, ground_truth, size, create_gaussian_window(), 1.0)
        }
    }
}

fn create_gaussian_window() -> [f64; 11] {
    let weights: [f64; 11] = std::array::from_fn(|tap| (-(tap as f64 - 5.0).powi(2) / (2.0 * 1.5 * 1.5)).exp());
    weights.map(|weight| weight / weights.iter().sum::<f64>())
}

/// PyTorch's adaptive average pooling, whose windows overlap when `pooled_size` does not divide `size`.
fn adaptive_average_pool<V: MetricSample>(image: &[V], size: [usize; 2], pooled_size: [usize; 2]) -> Vec<f32> {
    let get_source_range = |axis: usize, index: usize| -> Range<usize> {
        index * size[axis] / pooled_size[axis]..((index + 1) * size[axis]).div_ceil(pooled_size[axis])
    };
    let mut pooled = Vec::with_capacity(3 * pooled_size[0] * pooled_size[1]);
    for (rows, columns) in (0..pooled_size[1])
        .flat_map(|y| (0..pooled_size[0]).map(move |x| (get_source_range(1, y), get_source_range(0, x))))
    {
        let mut sums = [0.0; 3];
        for pixel in rows.clone().flat_map(|y| &image.as_chunks::<3>().0[y * size[0]..][columns.clone()]) {
            sums = [0, 1, 2].map(|channel| sums[channel] + pixel[channel].into());
        }
        pooled.extend(sums.map(|sum| (sum / ((rows.len() * columns.len()) as f64 * V::PEAK)) as f32));
    }
    pooled
}

fn compute_windowed_ssim<A: MetricSample, B: MetricSample, const TAPS: usize>(
    first: &[A],
    second: &[B],
    [width, height]: [usize; 2],
    window: [f64; TAPS],
    covariance_factor: f64,
) -> Option<f64> {
    if width.min(height) < TAPS {
        return None;
    }
    let output_width = 3 * (width + 1 - TAPS);
    let sum_strip = |start: usize| {
        let columns = start..start + STRIP_WIDTH.min(output_width - start) + 3 * (TAPS - 1);
        let rows = first.chunks(3 * width).zip(second.chunks(3 * width));
        let rows = rows.map(|(first, second)| (&first[columns.clone()], &second[columns.clone()]));
        dispatch!(Level::new(), _ => sum_strip_ssim(rows, window, covariance_factor))
    };
    Some(
        (0..output_width).step_by(STRIP_WIDTH).map(sum_strip).sum::<f64>()
            / (output_width * (height + 1 - TAPS)) as f64,
    )
}

/// Sums SSIM over one vertical strip. Four local means suffice, because only the sum of the variances is needed. The
/// loops have fixed lengths so that they vectorise; columns beyond a narrow strip are excluded at the end.
#[inline(always)]
fn sum_strip_ssim<'a, A: MetricSample + 'a, B: MetricSample + 'a, const TAPS: usize>(
    rows: impl Iterator<Item = (&'a [A], &'a [B])>,
    window: [f64; TAPS],
    covariance_factor: f64,
) -> f64 {
    let mut terms = [[0.0; PADDED_STRIP_WIDTH]; 4];
    let mut ring = [[[0.0; STRIP_WIDTH]; 4]; TAPS];
    let mut means = [[0.0; STRIP_WIDTH]; 4];
    let (mut sums, mut valid_width) = ([0.0; STRIP_WIDTH], 0);
    for (y, (first, second)) in rows.enumerate() {
        valid_width = first.len() - 3 * (TAPS - 1);
        for x in 0..first.len().min(second.len()).min(PADDED_STRIP_WIDTH) {
            let (a, b) = (first[x].into() * A::PEAK.recip(), second[x].into() * B::PEAK.recip());
            [terms[0][x], terms[1][x], terms[2][x], terms[3][x]] = [a, b, a * a + b * b, a * b];
        }
        for (filtered, term) in ring[y % TAPS].iter_mut().zip(&terms) {
            apply_symmetric_filter(filtered, window, std::array::from_fn(|tap| &term[3 * tap..][..STRIP_WIDTH]));
        }
        if y + 1 < TAPS {
            continue;
        }
        for (term, mean) in means.iter_mut().enumerate() {
            apply_symmetric_filter(mean, window, std::array::from_fn(|tap| &ring[(y + 1 + tap) % TAPS][term][..]));
        }
        for (x, sum) in sums.iter_mut().enumerate() {
            let (product, squares) = (means[0][x] * means[1][x], means[0][x].powi(2) + means[1][x].powi(2));
            let variances = covariance_factor * (means[2][x] - squares);
            let covariance = covariance_factor * (means[3][x] - product);
            *sum += (2.0 * product + C1) * (2.0 * covariance + C2) / ((squares + C1) * (variances + C2));
        }
    }
    sums[..valid_width].iter().sum()
}

/// `window` is symmetric, so mirrored taps share one multiplication.
#[inline(always)]
fn apply_symmetric_filter<const TAPS: usize>(
    output: &mut [f64; STRIP_WIDTH],
    window: [f64; TAPS],
    rows: [&[f64]; TAPS],
) {
    for (x, output) in output.iter_mut().enumerate() {
        *output = window[TAPS / 2] * rows[TAPS / 2][x];
        for tap in 0..TAPS / 2 {
            *output += window[tap] * (rows[tap][x] + rows[TAPS - 1 - tap][x]);
        }
    }
}
