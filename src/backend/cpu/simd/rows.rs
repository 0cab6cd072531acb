//! Elementwise kernels and reductions over one row of a channel block.

use fearless_simd::{Level, dispatch, f32x16, i32x16, prelude::*};

use super::{ChannelVector, ROUNDING_BIAS};

/// `row = if mask > 0 { gain * source + addend.1 * addend.0 } else { 0 }`.
#[derive(Clone, Copy)]
pub struct ElementwiseOp<'a> {
    /// `None` operates in place on `row`.
    pub source: Option<&'a [ChannelVector]>,
    pub gain: ChannelVector,
    pub addend: Option<(&'a [ChannelVector], ChannelVector)>,
    pub mask: Option<&'a [ChannelVector]>,
}

impl ElementwiseOp<'_> {
    pub const IDENTITY: Self = Self { source: None, gain: ChannelVector::ONE, addend: None, mask: None };

    pub fn run(&self, level: Level, row: &mut [ChannelVector]) {
        dispatch!(level, simd => self.run_simd(simd, row));
    }

    #[inline(always)]
    fn run_simd<S: Simd>(&self, simd: S, row: &mut [ChannelVector]) {
        let (gain, zero) = (self.gain.load(simd), f32x16::splat(simd, 0.0));
        for (x, pixel) in row.iter_mut().enumerate() {
            let mut value = gain * self.source.map_or(&*pixel, |source| &source[x]).load(simd);
            if let Some((addend, gain)) = &self.addend {
                value = addend[x].load(simd).mul_add(gain.load(simd), value);
            }
            if let Some(mask) = self.mask {
                value = mask[x].load(simd).simd_gt(zero).select(value, zero);
            }
            pixel.store(value);
        }
    }
}

/// The four pixels of a pooling window, in row order.
#[inline(always)]
fn load_window<S: Simd>(simd: S, [top, bottom]: [&[ChannelVector]; 2], x: usize) -> [f32x16<S>; 4] {
    [top[2 * x].load(simd), top[2 * x + 1].load(simd), bottom[2 * x].load(simd), bottom[2 * x + 1].load(simd)]
}

#[inline(always)]
fn max_of_window<S: Simd>([first, second, third, fourth]: [f32x16<S>; 4]) -> f32x16<S> {
    first.max(second).max(third.max(fourth))
}

impl ChannelVector {
    /// Copies `row` to every `step`th pixel of `output`, clamped to at least `floor`. Propagates NaN.
    pub fn scatter_strided(level: Level, row: &[Self], floor: f32, output: &mut [Self], step: usize) {
        dispatch!(level, simd => for (pixel, output) in row.iter().zip(output.chunks_mut(step)) {
            output[0].store(f32x16::splat(simd, floor).max(pixel.load(simd)));
        });
    }

    /// Fills `output` from every `step`th pixel of `row`.
    pub fn gather_strided(level: Level, row: &[Self], step: usize, output: &mut [Self]) {
        dispatch!(level, simd => for (x, output) in output.iter_mut().enumerate() {
            output.store(row[x * step].load(simd));
        });
    }

    /// Writes the maximum of each 2x2 window of two rows.
    pub fn max_pool(level: Level, rows: [&[Self]; 2], output: &mut [Self]) {
        dispatch!(level, simd => for (x, pixel) in output.iter_mut().enumerate() {
            pixel.store(max_of_window(load_window(simd, rows, x)));
        });
    }

    /// Routes each gradient to the first maximum of its window. Writes the window's lower row if `lower`, else its
    /// upper row.
    pub fn max_pool_backward(level: Level, rows: [&[Self]; 2], gradients: &[Self], lower: bool, output: &mut [Self]) {
        let pairs = output.as_chunks_mut::<2>().0;
        dispatch!(level, simd => for (x, (pair, gradient)) in pairs.iter_mut().zip(gradients).enumerate() {
            let (window, zero) = (load_window(simd, rows, x), f32x16::splat(simd, 0.0));
            let (max, mut remaining_gradient) = (max_of_window(window), gradient.load(simd));
            for (corner, value) in window.into_iter().enumerate() {
                let is_max = value.simd_eq(max);
                if (corner >= 2) == lower {
                    pair[corner % 2].store(is_max.select(remaining_gradient, zero));
                }
                remaining_gradient = is_max.select(zero, remaining_gradient);
            }
        });
    }

    /// The maximum over all lanes of every `step`th pixel.
    pub fn find_max(level: Level, row: &[Self], step: usize) -> f32 {
        dispatch!(level, simd => {
            let mut max = f32x16::splat(simd, f32::NEG_INFINITY);
            for pixel in row.iter().step_by(step) {
                max = max.max(pixel.load(simd));
            }
            max.reduce_max()
        })
    }

    /// Replaces every `step`th pixel's values `v` by `exp(v - shift)`, and returns their sum.
    pub fn exponentiate(level: Level, row: &mut [Self], step: usize, shift: f32) -> f32 {
        dispatch!(level, simd => {
            let mut sum = f32x16::splat(simd, 0.0);
            for pixel in row.iter_mut().step_by(step) {
                let value = exp(simd, pixel.load(simd) - shift);
                pixel.store(value);
                sum += value;
            }
            sum.reduce_sum()
        })
    }
}

/// Accurate to a few ULP for `x` up to 88. Returns 0 for `x` below -87.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDING_BIAS);
    let power = rounded - ROUNDING_BIAS;
    let remainder = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, x));
    let mut series = f32x16::splat(simd, 1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(remainder, coefficient);
    }
    let exponent: i32x16<S> = rounded.bitcast();
    let scale: f32x16<S> = ((exponent + 127) << 23).bitcast();
    x.simd_lt(-87.0).select(f32x16::splat(simd, 0.0), series * scale)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::InstructionSet;

    #[test]
    fn exp_is_accurate_over_softmax_range() {
        for level in InstructionSet::available().into_iter().filter_map(InstructionSet::level) {
            for step in 0..1000 {
                let powers = ChannelVector(std::array::from_fn(|lane| (step * 16 + lane) as f32 * -0.005));
                let mut row = [powers];
                ChannelVector::exponentiate(level, &mut row, 1, 0.0);
                for (power, actual) in powers.0.into_iter().zip(row[0].0) {
                    assert!((f64::from(actual) / f64::from(power).exp() - 1.0).abs() < 5e-7, "exp({power}) = {actual}");
                }
            }
            assert_eq!(ChannelVector::exponentiate(level, &mut [ChannelVector([f32::NEG_INFINITY; 16])], 1, 0.0), 0.0);
            assert!(ChannelVector::exponentiate(level, &mut [ChannelVector([f32::NAN; 16])], 1, 0.0).is_nan());
        }
    }
}
