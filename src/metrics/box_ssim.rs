//! The fast path for the default metric, uniform SSIM of two 8-bit images. Integer sums are exact, so the window sums
//! are updated incrementally from row to row.

use fearless_simd::{Level, dispatch};

use super::{C1, C2};

pub const WINDOW_SIZE: usize = 7;
const WINDOW_AREA: i32 = (WINDOW_SIZE * WINDOW_SIZE) as i32;
/// The samples per row of one vertical strip. The window needs `MARGIN` more.
const STRIP_WIDTH: usize = 256;
const MARGIN: usize = 3 * (WINDOW_SIZE - 1);

/// `width` and `height` must be at least [`WINDOW_SIZE`].
pub fn compute_mean_ssim(first: &[u8], second: &[u8], [width, height]: [usize; 2]) -> f64 {
    let output_width = 3 * width - MARGIN;
    let sum_strip = |start: usize| {
        let get_rows = |y: usize| {
            [first, second]
                .map(|image| &image[3 * width * y + start..][..STRIP_WIDTH.min(output_width - start) + MARGIN])
        };
        dispatch!(Level::new(), _ => sum_strip_ssim(get_rows, height))
    };
    (0..output_width).step_by(STRIP_WIDTH).map(sum_strip).sum::<f64>()
        / (output_width * (height + 1 - WINDOW_SIZE)) as f64
}

#[inline(always)]
fn sum_strip_ssim<'a>(get_rows: impl Fn(usize) -> [&'a [u8]; 2], height: usize) -> f64 {
    // C1 and C2, scaled to the units of the integer sums.
    let c1 = (C1 * 255.0 * 255.0 * f64::from(WINDOW_AREA * WINDOW_AREA)) as f32;
    let c2 = (C2 * 255.0 * 255.0 * f64::from(WINDOW_AREA * (WINDOW_AREA - 1))) as f32;
    let mut column_sums = [[0; STRIP_WIDTH + MARGIN]; 4];
    let (mut similarities, mut sums) = ([0.0; STRIP_WIDTH], [0.0; STRIP_WIDTH]);
    // The last strip's rows are padded with zeros, which gives every loop a fixed length.
    let mut ring = [[[0; STRIP_WIDTH + MARGIN]; 2]; WINDOW_SIZE + 1];
    for y in 0..height {
        for (buffered, samples) in ring[y % (WINDOW_SIZE + 1)].iter_mut().zip(get_rows(y)) {
            buffered[..samples.len()].copy_from_slice(samples);
        }
        let (entering, leaving) = (&ring[y % (WINDOW_SIZE + 1)], &ring[(y + 1) % (WINDOW_SIZE + 1)]);
        for x in 0..STRIP_WIDTH + MARGIN {
            let (a, b) = (i32::from(entering[0][x]), i32::from(entering[1][x]));
            let (old_a, old_b) = (i32::from(leaving[0][x]), i32::from(leaving[1][x]));
            column_sums[0][x] += a - old_a;
            column_sums[1][x] += b - old_b;
            column_sums[2][x] += a * a + b * b - old_a * old_a - old_b * old_b;
            column_sums[3][x] += a * b - old_a * old_b;
        }
        if y + 1 < WINDOW_SIZE {
            continue;
        }
        for (x, similarity) in similarities.iter_mut().enumerate() {
            let mut window = [0; 4];
            for (total, column) in window.iter_mut().zip(&column_sums) {
                for tap in 0..WINDOW_SIZE {
                    *total += column[x + 3 * tap];
                }
            }
            // At most 2·(49·255)², which fits in `i32`.
            let (product, squares) = (window[0] * window[1], window[0] * window[0] + window[1] * window[1]);
            let (covariance, variances) = (WINDOW_AREA * window[3] - product, WINDOW_AREA * window[2] - squares);
            let numerator = ((2 * product) as f32 + c1) * ((2 * covariance) as f32 + c2);
            *similarity = numerator / ((squares as f32 + c1) * (variances as f32 + c2));
        }
        // An `f64` in the loop above would halve its vector width.
        for (sum, &similarity) in sums.iter_mut().zip(&similarities) {
            *sum += f64::from(similarity);
        }
    }
    sums[..get_rows(0)[0].len() - MARGIN].iter().sum()
}
