//! Colour augmentation of a clear photo, before haze is added.

use fearless_simd::{Level, dispatch};
use serde::{Deserialize, Serialize};

use super::noise::SmoothField;
use super::planar::{PlanarImage, compute_min_channel, compute_quantile};
use super::range::{Range, check_ranges, sample_range};
use crate::interpolation::lerp;
use crate::random::Random;

/// Brightened values above this are compressed towards white instead of being clipped.
const SHOULDER: f32 = 0.85;

/// A recipe's `[haze.grade]` table. Zeros leave photos unchanged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ColourAugmentation {
    /// The level to which the darkest values are lowered. Scanning and thin haze raise them.
    #[serde(rename = "black")]
    black_level: Range,
    #[serde(rename = "most_darkening")]
    max_black_shift: f32,
    /// The level to which the 95th percentile of a photo with no map is raised.
    #[serde(default, rename = "white")]
    white_level: Range,
    /// The maximum gain that `white_level` applies, minus 1.
    #[serde(default, rename = "most_brightening")]
    max_extra_gain: f32,
    /// The amplitude of the jitter of gamma and saturation. That of the white balance is a fifth of it.
    #[serde(rename = "variety")]
    colour_jitter: f32,
    /// The amplitude of a smooth spatial variation of gamma, which counters overfitting.
    #[serde(default)]
    shading: f32,
    #[serde(rename = "grey")]
    greyscale_probability: f32,
}

impl ColourAugmentation {
    pub fn check(&self) -> crate::Result<()> {
        let entries = [
            ("black", self.black_level, [0.0, 0.5]),
            ("most_darkening", [self.max_black_shift; 2], [0.0, 0.5]),
            ("white", self.white_level, [0.0, 2.0]),
            ("most_brightening", [self.max_extra_gain; 2], [0.0, 2.0]),
            ("variety", [self.colour_jitter; 2], [0.0, 0.5]),
            ("shading", [self.shading; 2], [0.0, 1.0]),
            ("grey", [self.greyscale_probability; 2], [0.0, 1.0]),
        ];
        check_ranges("haze.grade", &entries)
    }

    pub fn apply(&self, image: &mut PlanarImage, has_map: bool, random: &mut Random) {
        self.jitter_colours(image, random);
        self.lower_black_level(image, sample_range(random, self.black_level));
        if self.max_extra_gain > 0.0 && !has_map {
            self.raise_white_level(image, sample_range(random, self.white_level));
        }
    }

    fn jitter_colours(&self, image: &mut PlanarImage, random: &mut Random) {
        let mut sample_jitter = |scale: f32| scale * self.colour_jitter * random.sample_uniform(-1.0, 1.0);
        let (curvature, saturation) = (sample_jitter(1.5), sample_jitter(1.0).exp());
        let balance = [(); 3].map(|()| sample_jitter(0.2).exp());
        let saturation = if random.sample_bernoulli(self.greyscale_probability) { 0.0 } else { saturation };
        let shading = self.shading * random.next_f32();
        let shading_field = SmoothField::sample_noise(image.size, 3 + random.sample_index(2), random);
        for y in 0..image.size[1] {
            let [red, green, blue] = image.get_row_mut(y);
            let pixels = red.iter_mut().zip(green).zip(blue).zip(shading_field.interpolate_row(y, 0));
            dispatch!(Level::new(), _ => for (((red, green), blue), noise) in pixels {
                let balanced = [*red * balance[0], *green * balance[1], *blue * balance[2]];
                let grey = (balanced[0] + balanced[1] + balanced[2]) * (1.0 / 3.0);
                // A parabola through 0 and 1 approximates a gamma curve. It is monotonic for these curvatures.
                let curvature = (curvature + shading * (2.0 * noise - 1.0)).clamp(-1.0, 1.0);
                let adjust_value = |value: f32| {
                    let value = lerp(grey, value, saturation).clamp(0.0, 1.0);
                    value + curvature * value * (1.0 - value)
                };
                (*red, *green, *blue) =
                    (adjust_value(balanced[0]), adjust_value(balanced[1]), adjust_value(balanced[2]));
            });
        }
    }

    fn lower_black_level(&self, image: &mut PlanarImage, target: f32) {
        let level =
            compute_quantile(image.subsample_pixels().map(|(_, pixel)| compute_min_channel(pixel)).collect(), 0.005);
        let shift = ((level - target) / (1.0 - target)).min(self.max_black_shift);
        if shift > 0.0 {
            let gain = (1.0 - shift).recip();
            image.map_values(|value| ((value - shift) * gain).max(0.0));
        }
    }

    fn raise_white_level(&self, image: &mut PlanarImage, target: f32) {
        let maxima = image.subsample_pixels().map(|(_, [red, green, blue])| red.max(green).max(blue));
        let gain = (target / compute_quantile(maxima.collect(), 0.95).max(1e-3)).clamp(1.0, 1.0 + self.max_extra_gain);
        // The curve has a slope of 1 at the shoulder, and maps `gain` to white.
        let compression = (1.0 - SHOULDER).recip() - (gain - SHOULDER).recip();
        image.map_values(|value| {
            let excess = (value * gain - SHOULDER).max(0.0);
            (value * gain).min(SHOULDER) + excess / (1.0 + compression * excess)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn raising_white_level_is_monotonic_and_does_not_clip() {
        let text = "black = [0, 0]\nmost_darkening = 0\nmost_brightening = 0.5\nvariety = 0\ngrey = 0";
        let augmentation: ColourAugmentation = toml::from_str(text).unwrap();
        for (max, target, gain) in [(0.5, 0.57, 1.2), (0.5, 1.0, 1.5), (1.0, 0.5, 1.0), (1.0, 1.14, 1.2)] {
            let channels = [(); 3].map(|()| (0..=200).map(|level| max * level as f32 / 200.0).collect());
            let mut image = PlanarImage { size: [201, 1], channels };
            augmentation.raise_white_level(&mut image, target);
            let ramp = &image.channels[0];
            assert!(ramp.is_sorted() && ramp[200] <= 1.0 + 1e-6, "{max} to {target}");
            assert!((ramp[100] - gain * max / 2.0).abs() < 1e-5, "{max} to {target}: {}", ramp[100]);
        }
    }
}
