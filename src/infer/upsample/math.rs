//! Arithmetic on samples and low-resolution maps.

use fearless_simd::{Level, dispatch};

/// The box filter is 5x5.
pub const BOX_RADIUS: usize = 2;

pub fn map_channels(compute_channel: impl FnMut(usize) -> f32) -> [f32; 3] {
    std::array::from_fn(compute_channel)
}

/// Replaces each value with the mean of its window. Windows are truncated at the borders.
pub fn apply_box_filter<const N: usize>(mut values: Vec<[f32; N]>, width: usize, height: usize) -> Vec<[f32; N]> {
    let mut filtered_rows = vec![0.0; N * width * height];
    dispatch!(Level::new(), _ => {
        for (row, filtered) in values.as_flattened().chunks(N * width).zip(filtered_rows.chunks_mut(N * width)) {
            average_windows(row, N, filtered);
        }
        average_windows(&filtered_rows, N * width, values.as_flattened_mut());
    });
    values
}

/// Applies the box filter along an axis on which each position holds `stride` consecutive values.
#[inline(always)]
fn average_windows(values: &[f32], stride: usize, means: &mut [f32]) {
    const WINDOW_LENGTH: usize = 2 * BOX_RADIUS + 1;
    let length = values.len() / stride;
    let interior = BOX_RADIUS.min(length)..length.saturating_sub(BOX_RADIUS).max(BOX_RADIUS.min(length));
    for position in (0..interior.start).chain(interior.end..length) {
        let window = position.saturating_sub(BOX_RADIUS)..(position + BOX_RADIUS + 1).min(length);
        let weight = 1.0 / window.len() as f32;
        for offset in 0..stride {
            let sum = window.clone().fold(0.0, |sum, neighbour| sum + values[neighbour * stride + offset]);
            means[position * stride + offset] = sum * weight;
        }
    }
    if interior.is_empty() {
        return;
    }
    // Slices of one length let the compiler remove the bounds checks.
    let (means, mut taps) = (&mut means[interior.start * stride..interior.end * stride], [values; WINDOW_LENGTH]);
    for (index, tap) in taps.iter_mut().enumerate() {
        *tap = &values[index * stride..][..means.len()];
    }
    for (index, mean) in means.iter_mut().enumerate() {
        *mean = taps.iter().fold(0.0, |sum, tap| sum + tap[index]) * (1.0 / WINDOW_LENGTH as f32);
    }
}

/// `f32::min` for a `limit` that is not NaN. It compiles to one instruction instead of three.
#[inline(always)]
pub fn clamp_above(value: f32, limit: f32) -> f32 {
    if value < limit { value } else { limit }
}

/// `f32::max` for a `limit` that is not NaN.
#[inline(always)]
pub fn clamp_below(value: f32, limit: f32) -> f32 {
    if value > limit { value } else { limit }
}

/// Returns `sample + change` clamped to `[min, max]`. The range is widened to include `sample`.
#[inline]
pub fn add_clamped(sample: f32, change: f32, [min, max]: [f32; 2]) -> f32 {
    clamp_above(clamp_below(sample + change, clamp_above(sample, min)), clamp_below(sample, max))
}
