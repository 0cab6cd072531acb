//! Conversion between an image's colour space and sRGB, in which the network operates.
//!
//! This is extended-range sRGB: out-of-gamut colours have values below 0 or above 1, and so survive the round trip. A
//! colour management library would clip them.

use std::sync::Arc;

use fearless_simd::{Level, dispatch};
use moxcms::{ColorProfile, DataColorSpace, Matrix3d, ToneReprCurve};

use super::srgb::{decode_srgb, encode_srgb};

const LUT_INTERVALS: usize = 4096;
/// Each step of a conversion runs on a block of this many samples, which stays in the L1 cache.
const BLOCK_SAMPLES: usize = 3 * 512;

/// A monotonically increasing function, sampled uniformly from 0 to `end`.
struct LookupTable {
    values: Box<[f32; LUT_INTERVALS + 1]>,
    intervals_per_unit: f32,
}

impl LookupTable {
    fn new(end: f32, function: impl Fn(f32) -> f32) -> Self {
        let intervals_per_unit = LUT_INTERVALS as f32 / end;
        Self {
            values: Box::new(std::array::from_fn(|step| function(step as f32 / intervals_per_unit))),
            intervals_per_unit,
        }
    }

    #[inline]
    fn interpolate(&self, argument: f32) -> f32 {
        let position = (argument * self.intervals_per_unit).min(LUT_INTERVALS as f32);
        let index = (position as u16 as usize).min(LUT_INTERVALS - 1);
        self.values[index] + (self.values[index + 1] - self.values[index]) * (position - index as f32)
    }

    fn invert(&self, value: f32) -> f32 {
        let index = self.values.partition_point(|&entry| entry < value).clamp(1, LUT_INTERVALS) - 1;
        let delta = (self.values[index + 1] - self.values[index]).max(f32::MIN_POSITIVE);
        (index as f32 + ((value - self.values[index]) / delta).clamp(0.0, 1.0)) / self.intervals_per_unit
    }
}

/// A transfer function and its inverse, extended to negative values by odd symmetry.
struct TransferCurve {
    linear: LookupTable,
    /// Indexed by the square root of the linear value, in which the inverse is nearly linear even near black.
    encoded: LookupTable,
}

impl TransferCurve {
    fn new(end: f32, linearise: impl Fn(f32) -> f32) -> Self {
        let linear = LookupTable::new(end, linearise);
        let encoded = LookupTable::new(linear.values[LUT_INTERVALS].sqrt(), |root| linear.invert(root * root));
        Self { linear, encoded }
    }

    /// `outputs_lightness` means that `curve` outputs CIE L* instead of linear light.
    fn from_icc_curve(curve: &Option<ToneReprCurve>, outputs_lightness: bool) -> Option<Self> {
        let evaluator = curve.as_ref()?.make_linear_evaluator().ok()?;
        // moxcms's fast power function is undefined at 0.
        let curve = Self::new(1.0, |encoded| match evaluator.evaluate_value(encoded.max(1e-6)) {
            linear if !outputs_lightness => linear,
            lightness if lightness > 0.08 => ((lightness + 0.16) / 1.16).powi(3),
            lightness => lightness / 9.033,
        });
        let linear = &curve.linear.values;
        (linear[0] >= 0.0 && linear[LUT_INTERVALS] > 0.5 && linear.iter().all(|linear| *linear < 2.0)).then_some(curve)
    }

    /// Compares with a tolerance, because sRGB profiles differ in their rounding.
    fn is_srgb(&self) -> bool {
        let mut levels = (0..=32).map(|step| step as f32 / 32.0);
        levels.all(|encoded| (encode_srgb(self.linearise(encoded)) - encoded).abs() < 0.5 / 255.0)
    }

    #[inline]
    fn linearise(&self, encoded: f32) -> f32 {
        self.linear.interpolate(encoded.abs()).copysign(encoded)
    }

    #[inline]
    fn encode_transfer(&self, linear: f32) -> f32 {
        self.encoded.interpolate(linear.abs().sqrt()).copysign(linear)
    }
}

/// A black point compensation table for 16-bit sRGB values, which maps `black` to 0 and preserves white.
pub(super) fn build_black_point_lut(black: [u16; 3]) -> Vec<f32> {
    let linearise_u16 = |encoded: u16| decode_srgb(f32::from(encoded) / 65535.0);
    let [red, green, blue] = black.map(linearise_u16);
    // Limit the black point to 18% grey.
    let black = (0.2126 * red + 0.7152 * green + 0.0722 * blue).min(0.18);
    (0..=u16::MAX).map(|encoded| encode_srgb((linearise_u16(encoded) - black) / (1.0 - black))).collect()
}

pub(super) type Matrix3x3 = [[f32; 3]; 3];

#[inline(always)]
pub(super) fn transform_colour(matrix: &Matrix3x3, [red, green, blue]: [f32; 3]) -> [f32; 3] {
    let multiply_row = |row: [f32; 3]| row[0] * red + row[1] * green + row[2] * blue;
    [multiply_row(matrix[0]), multiply_row(matrix[1]), multiply_row(matrix[2])]
}

/// The transfer curve of each channel. `None` means that of sRGB, as in Display P3.
type Curves = Option<[TransferCurve; 3]>;

/// Linearises the interleaved RGB `row` with `input_curves`, applies `matrix`, and encodes it with `output_curves`.
#[inline(always)]
fn convert_row(row: &mut [f32], input_curves: &Curves, matrix: Matrix3x3, output_curves: &Curves) {
    for block in row.chunks_mut(BLOCK_SAMPLES) {
        if let Some(curves) = input_curves {
            apply_curves(block, curves, TransferCurve::linearise);
        } else {
            for value in &mut *block {
                *value = decode_srgb(*value);
            }
        }
        for pixel in block.as_chunks_mut::<3>().0 {
            *pixel = transform_colour(&matrix, *pixel);
        }
        if let Some(curves) = output_curves {
            apply_curves(block, curves, TransferCurve::encode_transfer);
        } else {
            for value in block {
                *value = encode_srgb(*value);
            }
        }
    }
}

fn apply_curves(samples: &mut [f32], curves: &[TransferCurve; 3], apply: impl Fn(&TransferCurve, f32) -> f32) {
    for pixel in samples.as_chunks_mut::<3>().0 {
        pixel.iter_mut().zip(curves).for_each(|(value, curve)| *value = apply(curve, *value));
    }
}

/// A matrix/TRC colour space, which covers nearly all RGB and greyscale profiles.
pub(super) struct ColourSpace {
    curves: Curves,
    to_srgb: Matrix3x3,
    from_srgb: Matrix3x3,
}

impl ColourSpace {
    /// Returns `None` for sRGB, and for a profile that is not matrix/TRC.
    pub fn from_profile(profile: &ColorProfile) -> Option<Arc<Self>> {
        let (curves, matrix) = match profile.color_space {
            DataColorSpace::Gray => ([&profile.gray_trc; 3], Matrix3d::IDENTITY),
            DataColorSpace::Rgb => (
                [&profile.red_trc, &profile.green_trc, &profile.blue_trc],
                ColorProfile::new_srgb().colorant_matrix().inverse().mat_mul(profile.colorant_matrix()),
            ),
            _ => return None,
        };
        // Normalise the rows so that white maps exactly to white, despite rounding in the profile.
        let matrix = Matrix3d { v: matrix.v.map(|row| row.map(|entry| entry / row.iter().sum::<f64>())) };
        let outputs_lightness = (profile.color_space, profile.pcs) == (DataColorSpace::Gray, DataColorSpace::Lab);
        let [red, green, blue] = curves.map(|curve| TransferCurve::from_icc_curve(curve, outputs_lightness));
        let curves = Some([red?, green?, blue?]).filter(|curves| !curves.iter().all(TransferCurve::is_srgb));
        let space = Self { curves, to_srgb: matrix.to_f32().v, from_srgb: matrix.inverse().to_f32().v };
        let is_valid = space.to_srgb.iter().chain(&space.from_srgb).flatten().all(|entry| entry.abs() < 100.0);
        (is_valid && !space.is_srgb()).then(|| Arc::new(space))
    }

    /// Compares with a tolerance, because sRGB profiles differ in their rounding.
    fn is_srgb(&self) -> bool {
        let is_identity_row =
            |row: usize| (0..3).all(|column| (self.to_srgb[row][column] - f32::from(row == column)).abs() < 3e-3);
        self.has_srgb_curve() && (0..3).all(is_identity_row)
    }

    pub fn has_srgb_curve(&self) -> bool {
        self.curves.is_none()
    }

    pub fn convert_to_srgb(&self, row: &mut [f32]) {
        convert_colours(row, &self.curves, self.to_srgb, &None);
    }

    pub fn convert_from_srgb(&self, row: &mut [f32]) {
        convert_colours(row, &None, self.from_srgb, &self.curves);
    }
}

fn convert_colours(row: &mut [f32], input_curves: &Curves, matrix: Matrix3x3, output_curves: &Curves) {
    dispatch!(Level::new(), _ => convert_row(row, input_curves, matrix, output_curves));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn srgb_profile_needs_no_conversion() {
        assert!(ColourSpace::from_profile(&ColorProfile::new_srgb()).is_none());
    }

    #[test]
    fn gamma_parametric_and_lut_curves_linearise_correctly() {
        let table = (0..1024).map(|step| ((f64::from(step) / 1023.0).powf(1.8) * 65535.0).round() as u16).collect();
        for curve in [moxcms::curve_from_gamma(1.8), ToneReprCurve::Parametric(vec![1.8]), ToneReprCurve::Lut(table)] {
            let curve = TransferCurve::from_icc_curve(&Some(curve), false).unwrap();
            for encoded in [0.0f32, 0.1, 0.5, 1.0] {
                assert!((curve.linearise(encoded) - encoded.powf(1.8)).abs() < 1e-3, "{encoded}");
            }
        }
    }

    #[test]
    fn display_p3_red_converts_to_out_of_gamut_srgb() {
        let mut red = [1.0, 0.0, 0.0];
        ColourSpace::from_profile(&ColorProfile::new_display_p3()).unwrap().convert_to_srgb(&mut red);
        for (actual, expected) in red.into_iter().zip([1.093, -0.227, -0.150]) {
            assert!((actual - expected).abs() < 3e-3, "{red:?}");
        }
    }

    #[test]
    fn srgb_round_trip_preserves_sixteen_bit_precision() {
        let mut random = Random::new(&[1]);
        for profile in
            [ColorProfile::new_display_p3(), ColorProfile::new_adobe_rgb(), ColorProfile::new_pro_photo_rgb()]
        {
            let space = ColourSpace::from_profile(&profile).unwrap();
            let before: Vec<f32> = (0..3000).map(|_| random.sample_uniform(0.1, 1.0)).collect();
            let mut after = before.clone();
            space.convert_to_srgb(&mut after);
            space.convert_from_srgb(&mut after);
            assert!(before.iter().zip(after).all(|(before, after)| (before - after).abs() < 1.0 / 65535.0));
        }
    }
}
