//! A global tone curve that restores the input's mean luma after dehazing.

use crate::media::LUMA_WEIGHTS;

const BIN_COUNT: usize = 256;
/// The curve's slope at black is from 2^-6 to 2^6.
const MAX_LOG2_GAIN: f32 = 6.0;
const BISECTION_STEPS: usize = 24;

/// `gain * x / (1 + (gain - 1) * x)`, for `x` relative to white. It is strictly increasing and fixes black and white, so
/// it clips nothing.
#[derive(Clone, Copy, Debug)]
pub struct ToneCurve {
    gain: f32,
    inverse_white_level: f32,
}

impl ToneCurve {
    /// A `value` below black or above white is unchanged.
    #[inline]
    pub fn apply(self, value: f32) -> f32 {
        let level = (value * self.inverse_white_level).clamp(0.0, 1.0);
        let boost = self.gain - 1.0;
        value + value * boost * (1.0 - level) / (1.0 + boost * level) * f32::from(value > 0.0)
    }

    /// The derivative at `value`, which is from black to white.
    pub fn compute_slope(self, value: f32) -> f32 {
        self.gain / (1.0 + (self.gain - 1.0) * (value * self.inverse_white_level).clamp(0.0, 1.0)).powi(2)
    }
}

/// The distribution of a result's samples, and the luma that they lack relative to the input.
pub struct LumaHistogram {
    white_level: f32,
    luma_deficit: f64,
    /// The total weight of each bin's samples, and their weighted sum.
    bins: [[f64; 2]; BIN_COUNT],
}

impl LumaHistogram {
    pub fn new(white_level: f32) -> Self {
        Self { white_level, luma_deficit: 0.0, bins: [[0.0; 2]; BIN_COUNT] }
    }

    /// Adds a sample that contributes `weight` times its value to luma.
    pub fn add_sample(&mut self, hazy: f32, result: f32, weight: f32) {
        self.luma_deficit += f64::from(weight * (hazy - result));
        let value = result.clamp(0.0, self.white_level);
        let bin = &mut self.bins[((value / self.white_level * BIN_COUNT as f32) as usize).min(BIN_COUNT - 1)];
        bin[0] += f64::from(weight);
        bin[1] += f64::from(weight * value);
    }

    pub fn add_pixel(&mut self, hazy: [f32; 3], result: [f32; 3]) {
        (0..3).for_each(|channel| self.add_sample(hazy[channel], result[channel], LUMA_WEIGHTS[channel]));
    }

    /// Returns the curve that gives the result the input's mean luma, or the nearest one within the gain's limits.
    pub fn fit_curve(&self) -> ToneCurve {
        let create_curve =
            |log2_gain: f32| ToneCurve { gain: log2_gain.exp2(), inverse_white_level: self.white_level.recip() };
        let (mut log2_gain, mut step) = (0.0, MAX_LOG2_GAIN);
        for _ in 0..BISECTION_STEPS {
            let curve = create_curve(log2_gain);
            let added_luma = self.bins.iter().filter(|[weight, _]| *weight > 0.0).map(|[weight, sum]| {
                let mean = (sum / weight) as f32;
                weight * f64::from(curve.apply(mean) - mean)
            });
            let remainder = self.luma_deficit - added_luma.sum::<f64>();
            if remainder == 0.0 {
                break;
            }
            step /= 2.0;
            log2_gain += step.copysign(remainder as f32);
        }
        create_curve(log2_gain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn fitted_curve_restores_mean_and_is_increasing_between_fixed_ends() {
        let mut random = Random::new(&[1]);
        for white_level in [1.0, 1.0 / 16.0].repeat(20) {
            let exponent = random.sample_uniform(0.4, 3.0);
            let hazy: Vec<_> = (0..500).map(|_| white_level * random.next_f32()).collect();
            let dehaze = |value: f32| white_level * (value / white_level).powf(exponent);
            let mut histogram = LumaHistogram::new(white_level);
            hazy.iter().for_each(|&value| histogram.add_sample(value, dehaze(value), 1.0));
            let curve = histogram.fit_curve();
            let error = hazy.iter().map(|&value| curve.apply(dehaze(value)) - value).sum::<f32>() / 500.0;
            assert!(error.abs() < 1e-3 * white_level, "mean error {error} at exponent {exponent}");
            let levels: Vec<_> = (0..=255).map(|code| curve.apply(white_level * code as f32 / 255.0)).collect();
            assert!(levels.is_sorted_by(|first, second| first < second), "{curve:?}");
            for fixed in [-0.2, 0.0, white_level, 1.2] {
                assert_eq!(curve.apply(fixed), fixed);
            }
        }
    }
}
