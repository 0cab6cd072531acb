//! Adapts an image to the range and geometry that the network expects, and maps the network's result back.

use std::borrow::Cow;

use image::Rgb32FImage;

use super::upsample::{AffineCoefficients, AffineMap, regularise_flat_regions};
use crate::interpolation::lerp;
use crate::media::create_image_buffer;
use crate::{Error, Result};

/// The maximum area of the network's input, relative to the working size squared. Only a long panorama reaches it.
pub const MAX_WORKING_AREA_RATIO: f64 = 12.0;
/// An image's highlight level is this quantile of its pixels' brightest channels, so that small lights are ignored.
pub const HIGHLIGHT_QUANTILE: f32 = 0.99;
pub const HIGHLIGHT_SAMPLE_COUNT: usize = 8192;
/// An image with a lower highlight level is underexposed.
pub const MIN_HIGHLIGHT: f32 = 0.7;
/// The level to which highlights are raised. The target falls to `MIN_HIGHLIGHT` there, so the gain is continuous.
pub const TARGET_HIGHLIGHT: f32 = 0.85;
/// A higher gain would present noise to the network as texture.
pub const MAX_EXPOSURE_GAIN: f32 = 16.0;
/// A panorama is extended at each side by its width divided by this.
const PADDING_DIVISOR: usize = 8;

/// Returns the factor that gives an underexposed image a normal exposure, or 1. `normalise` scales white to 1.
pub(super) fn compute_exposure_gain<S: Copy>(rgb: &[S], normalise: impl Fn(S) -> f32) -> f32 {
    let pixels = rgb.as_chunks::<3>().0;
    // An odd stride does not sample the same columns in every row of an even width.
    let sampled = pixels.iter().step_by((pixels.len() / HIGHLIGHT_SAMPLE_COUNT) | 1);
    let mut levels: Vec<_> = sampled.map(|pixel| pixel.map(&normalise).into_iter().fold(0.0, f32::max)).collect();
    let Some(last) = levels.len().checked_sub(1) else { return 1.0 };
    let highlight = *levels.select_nth_unstable_by((HIGHLIGHT_QUANTILE * last as f32) as usize, f32::total_cmp).1;
    let target = TARGET_HIGHLIGHT.min(2.0 * MIN_HIGHLIGHT - highlight);
    (target / highlight).clamp(1.0, MAX_EXPOSURE_GAIN)
}

/// A reversible transform of the network's input.
#[derive(Clone, Copy)]
pub(super) struct Conditioning {
    /// The factor by which the input is multiplied.
    pub gain: f32,
    /// Whether the left and right edges are adjacent, as in a 360-degree panorama.
    pub wraps: bool,
}

impl Conditioning {
    fn compute_padding(self, width: usize) -> usize {
        if self.wraps { width / PADDING_DIVISOR } else { 0 }
    }

    fn is_identity(self) -> bool {
        self.gain == 1.0 && !self.wraps
    }

    /// Returns the network's input for `hazy`, whose values are in [0, 1].
    pub fn create_input(self, hazy: &Rgb32FImage) -> Cow<'_, Rgb32FImage> {
        if self.is_identity() {
            return Cow::Borrowed(hazy);
        }
        let width = hazy.width() as usize;
        let values = self.add_padding(hazy, width).map(|&value| self.expose_sample(value)).collect();
        Cow::Owned(create_image_buffer(width + 2 * self.compute_padding(width), hazy.height() as usize, values))
    }

    fn expose_sample(self, value: f32) -> f32 {
        (value * self.gain).min(1.0)
    }

    /// Extends each row of `width` RGB pixels with the columns from its opposite end.
    fn add_padding(self, samples: &[f32], width: usize) -> impl Iterator<Item = &f32> {
        let padding = self.compute_padding(width);
        samples
            .chunks(3 * width)
            .flat_map(move |row| [&row[3 * (width - padding)..], row, &row[..3 * padding]])
            .flatten()
    }

    /// Converts the network's `output` for [`Conditioning::create_input`] into the result for `hazy`.
    pub fn restore_output(self, hazy: &Rgb32FImage, output: Vec<f32>) -> Vec<f32> {
        if self.is_identity() {
            return output;
        }
        let mut result =
            self.remove_padding(output.as_chunks().0, hazy.width() as usize, lerp_colours).into_flattened();
        for (result, &hazy) in result.iter_mut().zip(hazy.iter()) {
            *result = hazy + (*result - self.expose_sample(hazy)) / self.gain;
        }
        result
    }

    /// Fits the map for `hazy` to the network's `output` for [`Conditioning::create_input`].
    pub fn fit_map(self, hazy: &Rgb32FImage, output: &[f32]) -> Result<AffineMap> {
        let input = self.create_input(hazy);
        self.restore_map(hazy, AffineMap::fit(&input, &regularise_flat_regions(&input, output)))
    }

    /// Like [`Conditioning::fit_map`], for an output that has been regularised and then restored to `result`.
    pub fn fit_map_to_result(self, hazy: &Rgb32FImage, mut result: Vec<f32>) -> Result<AffineMap> {
        if !self.is_identity() {
            for (result, &hazy) in result.iter_mut().zip(hazy.iter()) {
                *result = self.expose_sample(hazy) + (*result - hazy) * self.gain;
            }
            result = self.add_padding(&result, hazy.width() as usize).copied().collect();
        }
        self.restore_map(hazy, AffineMap::fit(&self.create_input(hazy), &result))
    }

    /// Converts a `map` for [`Conditioning::create_input`] into the map for `hazy`.
    pub fn restore_map(self, hazy: &Rgb32FImage, mut map: AffineMap) -> Result<AffineMap> {
        if !self.is_identity() {
            map.width = hazy.width() as usize;
            map.cells = self.remove_padding(&map.cells, map.width, |from, to, weight| AffineCoefficients {
                gain: lerp_colours(from.gain, to.gain, weight),
                offset: lerp_colours(from.offset, to.offset, weight),
                ..from
            });
            for (cell, &hazy) in map.cells.iter_mut().zip(hazy.as_chunks::<3>().0) {
                // A highlight that the gain clipped gets the change that the network gave to white.
                let clipped = hazy.map(|value| (value - self.gain.recip()).max(0.0));
                cell.offset = std::array::from_fn(|c| cell.offset[c] / self.gain - (cell.gain[c] - 1.0) * clipped[c]);
                cell.hazy = hazy;
            }
        }
        if map.is_finite() { Ok(map) } else { Err(Error::NotFinite) }
    }

    /// Reduces padded rows to `width`. A column near the seam has two results, which are cross-faded.
    fn remove_padding<T: Copy>(self, padded: &[T], width: usize, interpolate: impl Fn(T, T, f32) -> T) -> Vec<T> {
        let padding = self.compute_padding(width);
        let blend_column = |row: &[T], x: usize| {
            let (seam_distance, column) = (x.min(width - 1 - x), padding + x);
            if seam_distance >= padding {
                return row[column];
            }
            let duplicate = if x < padding { column + width } else { column - width };
            interpolate(row[column], row[duplicate], 0.5 - 0.5 * (seam_distance as f32 + 0.5) / padding as f32)
        };
        let blend_column = &blend_column;
        padded.chunks(width + 2 * padding).flat_map(|row| (0..width).map(move |x| blend_column(row, x))).collect()
    }
}

fn lerp_colours(from: [f32; 3], to: [f32; 3], weight: f32) -> [f32; 3] {
    std::array::from_fn(|channel| lerp(from[channel], to[channel], weight))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fit_to_restored_result_equals_fit_to_network_output() {
        let hazy =
            Rgb32FImage::from_fn(32, 8, |x, y| [0, 1, 2].map(|c| 0.04 * ((3 * x + 5 * y + c) % 8) as f32).into());
        for (gain, wraps) in [(1.0, false), (4.0, false), (1.0, true), (4.0, true)] {
            let conditioning = Conditioning { gain, wraps };
            let output: Vec<_> = conditioning.create_input(&hazy).iter().map(|value| value * value).collect();
            let expected = conditioning.fit_map(&hazy, &output).unwrap();
            let actual = conditioning.fit_map_to_result(&hazy, conditioning.restore_output(&hazy, output)).unwrap();
            let [actual, expected] = [&actual, &expected].map(|map| bytemuck::cast_slice::<_, f32>(&map.cells));
            assert_eq!(actual.len(), expected.len());
            let is_equal = actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-4);
            assert!(is_equal, "gain {gain}, wraps {wraps}");
        }
    }
}
