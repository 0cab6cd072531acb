//! The CIEDE2000 colour difference, with all parametric factors equal to 1.
//!
//! Hues are unit vectors instead of angles. The formula then needs no trigonometric call, and so it vectorises.

use std::sync::LazyLock;

use fearless_simd::{Level, dispatch};
use image::{ImageBuffer, Rgb, RgbImage};
use rayon::prelude::*;

use super::MetricSample;
use crate::media::PIXELS_PER_TASK;

const BLOCK_PIXELS: usize = 128;
/// scikit-image's matrix from linear sRGB to XYZ, and its D65 white point.
const RGB_TO_XYZ: [[f32; 3]; 3] =
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]];
const WHITE_POINT: [f32; 3] = [0.95047, 1.0, 1.08883];
/// Added to a divisor that is 0 for a neutral colour.
const EPSILON: f32 = 1e-18;

type Plane = [f32; BLOCK_PIXELS];
type Planes = [Plane; 3];
/// A complex number, whose argument is a hue.
type Hue = [f32; 2];

/// Returns the mean difference over all pixels of two sRGB images, whose dimensions must be equal.
pub fn compute_ciede2000<V: MetricSample>(prediction: &ImageBuffer<Rgb<V>, Vec<V>>, ground_truth: &RgbImage) -> f64
where
    Rgb<V>: image::Pixel<Subpixel = V>,
{
    assert_eq!(prediction.dimensions(), ground_truth.dimensions());
    let tasks = prediction.par_chunks(3 * PIXELS_PER_TASK).zip(ground_truth.par_chunks(3 * PIXELS_PER_TASK));
    // The sums are added in order, so the result does not depend on the thread count.
    let sums: Vec<_> = tasks.map(|(prediction, ground_truth)| sum_differences(prediction, ground_truth)).collect();
    sums.iter().sum::<f64>() / (ground_truth.len() / 3) as f64
}

fn sum_differences<V: MetricSample>(prediction: &[V], ground_truth: &[u8]) -> f64 {
    let (mut first, mut second, mut sums) = ([[0.0; BLOCK_PIXELS]; 3], [[0.0; BLOCK_PIXELS]; 3], [0.0; BLOCK_PIXELS]);
    for (prediction, ground_truth) in prediction.chunks(3 * BLOCK_PIXELS).zip(ground_truth.chunks(3 * BLOCK_PIXELS)) {
        linearise_block(prediction, &mut first);
        linearise_block(ground_truth, &mut second);
        accumulate_differences(&mut first, &mut second, &mut sums);
    }
    sums.iter().sum()
}

/// A partial block is padded with black, whose difference from itself is 0.
fn linearise_block<V: MetricSample>(samples: &[V], planes: &mut Planes) {
    fn linearise(encoded: f32) -> f32 {
        if encoded > 0.04045 { ((encoded + 0.055) / 1.055).powf(2.4) } else { encoded / 12.92 }
    }
    fn fill_planes<S: Copy>(samples: &[S], planes: &mut Planes, convert: impl Fn(S) -> f32) {
        for (index, pixel) in (0..BLOCK_PIXELS).zip(samples.as_chunks::<3>().0) {
            (0..3).for_each(|channel| planes[channel][index] = convert(pixel[channel]));
        }
        planes.iter_mut().for_each(|plane| plane[samples.len() / 3..].fill(0.0));
    }
    static TABLE: LazyLock<[f32; 256]> = LazyLock::new(|| std::array::from_fn(|code| linearise(code as f32 / 255.0)));
    let table = &*TABLE;
    match V::as_bytes(samples) {
        Some(bytes) => fill_planes(bytes, planes, |code| table[usize::from(code)]),
        None => fill_planes(samples, planes, |sample| linearise((sample.into() / V::PEAK) as f32)),
    }
}

/// Overwrites the linear RGB in `first` and `second`.
fn accumulate_differences(first: &mut Planes, second: &mut Planes, sums: &mut [f64; BLOCK_PIXELS]) {
    dispatch!(Level::new(), _ => {
        convert_to_lab(first);
        convert_to_lab(second);
        for (sum, difference) in sums.iter_mut().zip(&compute_differences(first, second)) {
            *sum += f64::from(*difference);
        }
    });
}

#[inline(always)]
fn convert_to_lab(planes: &mut Planes) {
    for i in 0..BLOCK_PIXELS {
        let rgb = [planes[0][i], planes[1][i], planes[2][i]];
        for axis in 0..3 {
            let weights = RGB_TO_XYZ[axis].map(|weight| weight / WHITE_POINT[axis]);
            planes[axis][i] = weights[0] * rgb[0] + weights[1] * rgb[1] + weights[2] * rgb[2];
        }
    }
    for plane in &mut *planes {
        compress_tristimulus(plane);
    }
    let [x, y, z] = planes;
    for i in 0..BLOCK_PIXELS {
        [x[i], y[i], z[i]] = [116.0 * y[i] - 16.0, 500.0 * (x[i] - y[i]), 200.0 * (y[i] - z[i])];
    }
}

/// Applies CIELAB's cube root to X, Y or Z relative to white.
#[inline(always)]
fn compress_tristimulus(values: &mut Plane) {
    let mut inverse_roots = [0.0; BLOCK_PIXELS];
    for (inverse_root, value) in inverse_roots.iter_mut().zip(&*values) {
        // Dividing the exponent by -3 gives an estimate within 4%, and the series of `(1 - error)^(-1/3)` refines it.
        let value = value.max(1e-3);
        let estimate = f32::from_bits(0x54a2_fa8c - (value.to_bits() >> 16) * (0x10000 / 3));
        let error = 1.0 - (value * estimate) * (estimate * estimate);
        *inverse_root = estimate * ((1.0 + error * (1.0 / 3.0)) + error * error * (2.0 / 9.0 + error * (14.0 / 81.0)));
    }
    for (value, inverse_root) in values.iter_mut().zip(&inverse_roots) {
        // One step of Newton's method.
        let root = *value * (inverse_root * inverse_root);
        let root = root + root * (2.0 / 3.0) * (1.0 - root * inverse_root);
        *value = if *value > 0.008856 { root } else { 7.787 * *value + 16.0 / 116.0 };
    }
}

/// The differences between two blocks of CIELAB colours, whose a* is overwritten. The formula is one long dependency
/// chain of divisions and square roots, so it is split into short loops, whose iterations the CPU can overlap.
#[inline(always)]
fn compute_differences([l1, a1, b1]: &mut Planes, [l2, a2, b2]: &mut Planes) -> Plane {
    for i in 0..BLOCK_PIXELS {
        let mean_chroma = 0.5 * (compute_norm([a1[i], b1[i]]) + compute_norm([a2[i], b2[i]]));
        let a_scale = 1.5 - 0.5 * compute_chroma_weight(mean_chroma);
        (a1[i], a2[i]) = (a1[i] * a_scale, a2[i] * a_scale);
    }
    let [mut chroma, mut mean_chroma, mut hue, mut x, mut y, mut differences] = [[0.0; BLOCK_PIXELS]; 6];
    for i in 0..BLOCK_PIXELS {
        let (c1, c2) = (compute_norm([a1[i], b1[i]]), compute_norm([a2[i], b2[i]]));
        (chroma[i], mean_chroma[i]) = (c2 - c1, 0.5 * (c1 + c2));
        (hue[i], [x[i], y[i]]) = compare_hues([a1[i], b1[i], c1], [a2[i], b2[i], c2]);
    }
    for i in 0..BLOCK_PIXELS {
        let inverse_norm = (compute_norm([x[i], y[i]]) + EPSILON).recip();
        (x[i], y[i]) = (x[i] * inverse_norm, y[i] * inverse_norm);
        chroma[i] /= 1.0 + 0.045 * mean_chroma[i];
    }
    for i in 0..BLOCK_PIXELS {
        hue[i] /= 1.0 + 0.015 * mean_chroma[i] * compute_hue_weight([x[i], y[i]]);
    }
    let mut rotation_sines = [0.0; BLOCK_PIXELS];
    for i in 0..BLOCK_PIXELS {
        rotation_sines[i] = compute_rotation_sine([x[i], y[i]]);
    }
    for i in 0..BLOCK_PIXELS {
        let offset = (0.5 * (l1[i] + l2[i]) - 50.0) * (0.5 * (l1[i] + l2[i]) - 50.0);
        let root = (20.0 + offset).sqrt();
        let lightness = (l2[i] - l1[i]) * root / (root + 0.015 * offset);
        let rotation = -2.0 * compute_chroma_weight(mean_chroma[i]) * rotation_sines[i];
        differences[i] = (lightness * lightness + chroma[i] * (chroma[i] + rotation * hue[i]) + hue[i] * hue[i]).sqrt();
    }
    differences
}

/// Returns the formula's ΔH', and a multiple of the mean hue. `c1` and `c2` are the chromas.
#[inline(always)]
fn compare_hues([a1, b1, c1]: [f32; 3], [a2, b2, c2]: [f32; 3]) -> (f32, Hue) {
    let (dot, cross) = (a1 * a2 + b1 * b2, a1 * b2 - a2 * b1);
    // Between exactly opposite hues, the formula takes the arc that does not cross 0°.
    let opposite_sign = if b1 != 0.0 { b1 } else { a1 };
    let sign = 1f32.copysign(if cross != 0.0 { cross } else { opposite_sign });
    // Each branch avoids the cancellation that the other has at 0° or 180° between the hues.
    let chord = (2.0 * (c1 * c2 + dot.abs())).sqrt();
    match dot >= 0.0 {
        true => (2.0 * cross / (chord + EPSILON), [a1 * c2 + a2 * c1, b1 * c2 + b2 * c1]),
        false => (sign * chord, [sign * (b2 * c1 - b1 * c2), sign * (a1 * c2 - a2 * c1)]),
    }
}

#[inline(always)]
fn compute_norm([x, y]: [f32; 2]) -> f32 {
    (x * x + y * y).sqrt()
}

/// `sqrt(C^7 / (C^7 + 25^7))`.
#[inline(always)]
fn compute_chroma_weight(chroma: f32) -> f32 {
    let cube = chroma * chroma * chroma;
    (cube * cube * chroma / (cube * cube * chroma + 6_103_515_625.0)).sqrt()
}

#[inline(always)]
fn add_hues([x1, y1]: Hue, [x2, y2]: Hue) -> Hue {
    [x1 * x2 - y1 * y2, x1 * y2 + x2 * y1]
}

/// The cosine of `hue + degrees`. `degrees` is a constant, so its sine and cosine are computed at compile time.
#[inline(always)]
fn compute_shifted_cosine([x, y]: Hue, degrees: f32) -> f32 {
    x * degrees.to_radians().cos() - y * degrees.to_radians().sin()
}

/// The formula's T.
#[inline(always)]
fn compute_hue_weight(hue: Hue) -> f32 {
    let double = add_hues(hue, hue);
    1.0 - 0.17 * compute_shifted_cosine(hue, -30.0)
        + 0.24 * double[0]
        + 0.32 * compute_shifted_cosine(add_hues(double, hue), 6.0)
        - 0.20 * compute_shifted_cosine(add_hues(double, double), -63.0)
}

/// `sin(60° * exp(-((hue - 275°) / 25°)^2))`, from the Taylor series of `acos(1 - x)^2`, `exp` and `sin`.
#[inline(always)]
fn compute_rotation_sine(hue: Hue) -> f32 {
    let x = 1.0 - compute_shifted_cosine(hue, -275.0);
    let squared_angle = x * (2.0 + x * (1.0 / 3.0 + x * (4.0 / 45.0 + x * (1.0 / 35.0 + x * (16.0 / 1575.0)))));
    let x = squared_angle * (16.0 * 25f32.to_radians() * 25f32.to_radians()).recip();
    let mut gaussian = (1.0 + x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0))))).recip();
    for _ in 0..4 {
        gaussian *= gaussian;
    }
    let angle = std::f32::consts::FRAC_PI_3 * gaussian;
    let x = angle * angle;
    angle * (1.0 - x * (1.0 / 6.0 - x * (1.0 / 120.0 - x * (1.0 / 5040.0 - x * (1.0 / 362_880.0)))))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two CIELAB colours and their difference, from the test data of Sharma, Wu and Dalal (2005).
    const PUBLISHED_PAIRS: [([f32; 3], [f32; 3], f32); 34] = [
        ([50.0, 2.6772, -79.7751], [50.0, 0.0, -82.7485], 2.0425),
        ([50.0, 3.1571, -77.2803], [50.0, 0.0, -82.7485], 2.8615),
        ([50.0, 2.8361, -74.02], [50.0, 0.0, -82.7485], 3.4412),
        ([50.0, -1.3802, -84.2814], [50.0, 0.0, -82.7485], 1.0),
        ([50.0, -1.1848, -84.8006], [50.0, 0.0, -82.7485], 1.0),
        ([50.0, -0.9009, -85.5211], [50.0, 0.0, -82.7485], 1.0),
        ([50.0, 0.0, 0.0], [50.0, -1.0, 2.0], 2.3669),
        ([50.0, -1.0, 2.0], [50.0, 0.0, 0.0], 2.3669),
        ([50.0, 2.49, -0.001], [50.0, -2.49, 0.0009], 7.1792),
        ([50.0, 2.49, -0.001], [50.0, -2.49, 0.001], 7.1792),
        ([50.0, 2.49, -0.001], [50.0, -2.49, 0.0011], 7.2195),
        ([50.0, 2.49, -0.001], [50.0, -2.49, 0.0012], 7.2195),
        ([50.0, -0.001, 2.49], [50.0, 0.0009, -2.49], 4.8045),
        ([50.0, -0.001, 2.49], [50.0, 0.001, -2.49], 4.8045),
        ([50.0, -0.001, 2.49], [50.0, 0.0011, -2.49], 4.7461),
        ([50.0, 2.5, 0.0], [50.0, 0.0, -2.5], 4.3065),
        ([50.0, 2.5, 0.0], [73.0, 25.0, -18.0], 27.1492),
        ([50.0, 2.5, 0.0], [61.0, -5.0, 29.0], 22.8977),
        ([50.0, 2.5, 0.0], [56.0, -27.0, -3.0], 31.903),
        ([50.0, 2.5, 0.0], [58.0, 24.0, 15.0], 19.4535),
        ([50.0, 2.5, 0.0], [50.0, 3.1736, 0.5854], 1.0),
        ([50.0, 2.5, 0.0], [50.0, 3.2972, 0.0], 1.0),
        ([50.0, 2.5, 0.0], [50.0, 1.8634, 0.5757], 1.0),
        ([50.0, 2.5, 0.0], [50.0, 3.2592, 0.335], 1.0),
        ([60.2574, -34.0099, 36.2677], [60.4626, -34.1751, 39.4387], 1.2644),
        ([63.0109, -31.0961, -5.8663], [62.8187, -29.7946, -4.0864], 1.263),
        ([61.2901, 3.7196, -5.3901], [61.4292, 2.248, -4.962], 1.8731),
        ([35.0831, -44.1164, 3.7933], [35.0232, -40.0716, 1.5901], 1.8645),
        ([22.7233, 20.0904, -46.694], [23.0331, 14.973, -42.5619], 2.0373),
        ([36.4612, 47.858, 18.3852], [36.2715, 50.5065, 21.2231], 1.4146),
        ([90.8027, -2.0831, 1.441], [91.1528, -1.6435, 0.0447], 1.4441),
        ([90.9257, -0.5406, -0.9208], [88.6381, -0.8985, -0.7239], 1.5381),
        ([6.7747, -0.2908, -2.4247], [5.8714, -0.0985, -2.2286], 0.6377),
        ([2.0776, 0.0795, -1.135], [0.9033, -0.0636, -0.5514], 0.9082),
    ];

    #[test]
    fn cube_root_has_single_precision() {
        for start in 0..100 {
            let values: Plane = std::array::from_fn(|index| 0.00886 * 1.0005f32.powi(start * 128 + index as i32));
            let mut roots = values;
            compress_tristimulus(&mut roots);
            assert!(
                roots.iter().zip(values).all(|(root, value)| (root / value.cbrt() - 1.0).abs() < 3e-7),
                "{values:?}"
            );
        }
    }

    #[test]
    fn difference_matches_published_values_in_either_order() {
        let compute_difference = |first: [f32; 3], second: [f32; 3]| {
            let [mut first, mut second] = [first, second].map(|colour| colour.map(|value| [value; BLOCK_PIXELS]));
            compute_differences(&mut first, &mut second)[0]
        };
        for (first, second, expected) in PUBLISHED_PAIRS {
            for actual in [compute_difference(first, second), compute_difference(second, first)] {
                assert!((actual - expected).abs() < 1e-4, "{first:?}, {second:?}: {actual}, not {expected}");
            }
            assert_eq!(compute_difference(first, first), 0.0);
        }
    }
}
