//! The guided filter: a per-pixel affine map from the low-resolution input to the network's result.

use image::Rgb32FImage;

use super::bilinear::{BilinearUpsampler, compute_change};
use super::math::{apply_box_filter, map_channels};

/// The guided filter's epsilon. In a window with a lower variance, the gain tends to 1.
pub const GAIN_REGULARISATION: f32 = 1e-4;
/// A channel with a lower variance than this tends to the gain that all three channels share.
pub const CHANNEL_REGULARISATION: f32 = 2e-4;
/// The assumed upper bound of the airlight. It exceeds 1 so that the minimum gain stays small in a bright sky.
pub const MAX_AIRLIGHT: f32 = 1.1;

/// The coefficients at one low-resolution pixel: `result = gain * input + offset`.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct AffineCoefficients {
    pub gain: [f32; 3],
    pub offset: [f32; 3],
    /// The low-resolution input pixel.
    pub hazy: [f32; 3],
}

impl AffineCoefficients {
    /// Returns the result for `self.hazy`.
    pub fn compute_result(&self) -> [f32; 3] {
        map_channels(|c| self.gain[c] * self.hazy[c] + self.offset[c])
    }
}

#[derive(Clone, Debug)]
pub struct AffineMap {
    pub width: usize,
    pub height: usize,
    /// In row-major order.
    pub cells: Vec<AffineCoefficients>,
}

impl AffineMap {
    /// Fits the map that upsamples `result`, which is interleaved RGB of the same size as `hazy`. Each channel has its
    /// own gain, because a shared gain causes a coloured halo where the hue changes across an edge.
    pub fn fit(hazy: &Rgb32FImage, result: &[f32]) -> Self {
        Self::fit_with_min_gain(hazy, result, compute_min_gain)
    }

    /// Fits the least-squares map, which predicts the low-resolution result for a similar image.
    pub fn fit_predictor(hazy: &Rgb32FImage, result: &[f32]) -> Self {
        Self::fit_with_min_gain(hazy, result, |_| f32::NEG_INFINITY)
    }

    fn fit_with_min_gain(hazy: &Rgb32FImage, result: &[f32], compute_min_gain: impl Fn([f32; 2]) -> f32) -> Self {
        let (width, height) = (hazy.width() as usize, hazy.height() as usize);
        let hazy = hazy.as_raw().as_chunks::<3>().0;
        // Centring on 0.5 reduces cancellation when the variance is computed from these moments.
        let moments = hazy.iter().zip(result.as_chunks::<3>().0).map(|(x, y)| -> [f32; 12] {
            let [x, y] = [x, y].map(|pixel| pixel.map(|value| value - 0.5));
            bytemuck::cast([x, y, map_channels(|c| x[c] * x[c]), map_channels(|c| x[c] * y[c])])
        });
        let weighted_coefficients = apply_box_filter(moments.collect(), width, height).into_iter().map(|moments| {
            let [x, y, xx, xy]: [[f32; 3]; 4] = bytemuck::cast(moments);
            let (variances, covariances) =
                (map_channels(|c| (xx[c] - x[c] * x[c]).max(0.0)), map_channels(|c| xy[c] - x[c] * y[c]));
            let [variance, covariance] =
                [variances, covariances].map(|[r, g, b]| (r + g + b) / 3.0 + GAIN_REGULARISATION);
            let shared_gain = covariance / variance;
            let min_gain = compute_min_gain([x, y].map(|[r, g, b]| (r + g + b) / 3.0 + 0.5));
            let gain = map_channels(|c| {
                ((covariances[c] + shared_gain * CHANNEL_REGULARISATION) / (variances[c] + CHANNEL_REGULARISATION))
                    .max(min_gain)
            });
            let offset = map_channels(|c| y[c] + 0.5 - gain[c] * (x[c] + 0.5));
            // Weight by standard deviation: a flat window does not determine the gain, and causes fringes near edges.
            [1.0, gain[0], gain[1], gain[2], offset[0], offset[1], offset[2]].map(|value| value * variance.sqrt())
        });
        let cells = apply_box_filter(weighted_coefficients.collect(), width, height).into_iter().zip(hazy).map(
            |([weight, sums @ ..], &hazy)| {
                let [gain, offset] = bytemuck::cast(sums.map(|sum| sum / weight));
                AffineCoefficients { gain, offset, hazy }
            },
        );
        Self { width, height, cells: cells.collect() }
    }

    /// Returns a function that sets each sample of RGB row `y`, in an image of `size`, to `combine(sample, change)`.
    pub fn create_row_editor(
        &self,
        size: [usize; 2],
        wraps: bool,
        quantisation_step: f32,
        combine: impl Fn(f32, f32) -> f32 + Copy,
    ) -> impl FnMut(usize, &mut [f32]) {
        let mut upsampler = BilinearUpsampler::<3, 3>::new(bytemuck::cast_slice(&self.cells), self.width, size, wraps);
        move |y, row| {
            upsampler.edit_row(y, row, [], move |sample, [gain, offset, hazy], []| {
                combine(sample, compute_change(sample, gain, offset, hazy, quantisation_step))
            })
        }
    }

    pub fn is_finite(&self) -> bool {
        // The bound also keeps the upsampler's products and differences finite.
        self.cells.iter().all(|cell| cell.offset.iter().chain(&cell.gain).all(|value| value.abs() < 1e30))
    }
}

/// The lowest gain that the scattering model allows for a mean level that goes from `hazy` to `result`. Without this
/// bound, the fit can give a gain below 1 at thin foreground objects in front of fog, which blurs them.
fn compute_min_gain([hazy, result]: [f32; 2]) -> f32 {
    ((MAX_AIRLIGHT - result.min(1.0)) / (MAX_AIRLIGHT - hazy.min(1.0))).max(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn per_channel_gain_avoids_halo_at_hue_edge() {
        let create_image = |size: u32, foreground: [f32; 3]| {
            Rgb32FImage::from_fn(size, size, |x, _| if x < size / 2 { [0.7; 3] } else { foreground }.into())
        };
        let (blue, green) = ([0.45, 0.52, 0.58], [0.2, 0.3, 0.22]);
        let map = AffineMap::fit(&create_image(24, blue), &create_image(24, green));
        let mut row = create_image(240, blue).as_raw()[..720].to_vec();
        map.create_row_editor([240; 2], false, 1.0 / 255.0, |sample, change| sample + change)(120, &mut row);
        let expected = create_image(240, green);
        let errors = row.iter().zip(expected.iter()).map(|(actual, expected)| 255.0 * (actual - expected).abs());
        let max_error = errors.max_by(f32::total_cmp).unwrap();
        assert!(max_error < 5.0, "{max_error} levels");
    }

    #[test]
    fn fit_to_constant_result_keeps_gain_at_least_one() {
        let hazy = Rgb32FImage::from_fn(20, 20, |x, y| [0.55 + 0.1 * ((x + y) % 2) as f32; 3].into());
        for (level, expected_gain) in [(0.35, 1.5), (0.6, 1.0), (0.8, 1.0)] {
            for AffineCoefficients { gain, offset, .. } in AffineMap::fit(&hazy, &[level; 1200]).cells {
                assert!(gain.iter().all(|gain| (gain - expected_gain).abs() < 0.01), "{gain:?} for {level}");
                assert!((0.6 * gain[0] + offset[0] - level).abs() < 0.01, "{offset:?} for {level}");
            }
        }
    }
}
