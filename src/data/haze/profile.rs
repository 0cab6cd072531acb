//! The components of a recipe's haze mixtures.

use serde::{Deserialize, Serialize};

use super::range::{Range, check_ranges};
use crate::random::Random;

/// The tone curve of `shadow_lift` is monotonic up to this value.
const MAX_SHADOW_LIFT: f32 = 4.0;

/// The layout of the procedural depth of a photo with no map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DepthLayout {
    /// Depth grows from the bottom of the image to the top.
    #[default]
    Landscape,
    /// Value noise.
    Patches,
}

/// An entry of `with_disparity`, `with_depth` or `without_depth`. The default adds no haze.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HazeProfile {
    /// The sampling weight within its mixture.
    #[serde(rename = "share")]
    pub weight: f32,
    pub beta: Range,
    pub airlight: Range,

    #[serde(default, rename = "relief")]
    pub depth_layout: DepthLayout,
    /// The depth of the nearest point, where the farthest is 1. Without it, depth is not rescaled.
    #[serde(default, rename = "near", skip_serializing_if = "Option::is_none")]
    pub min_depth: Option<Range>,
    /// The logarithm of the farthest distance over the nearest, which a disparity map does not record. At 0, depth is
    /// linear in disparity; larger values concentrate the haze in the background.
    #[serde(default)]
    pub log_depth_ratio: Range,
    /// The fraction of the ground that is moved to the farthest depth, like a vista behind a foreground.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub background_fraction: Option<Range>,
    /// The depth of the sky, where the farthest ground is 1. The default is 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sky_depth: Option<Range>,
    #[serde(default, rename = "clear_sky")]
    pub clear_sky_probability: f32,
    /// Depth is low-pass filtered to this many knots along each axis, as a coarse depth estimator's is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub depth_resolution: Option<Range>,
    /// The weight of value noise in the depth.
    #[serde(default)]
    pub depth_noise: Range,
    /// The amplitude of the spatial variation of β. That of the airlight is a fifth of it.
    #[serde(default, rename = "uneven")]
    pub inhomogeneity: f32,

    /// The airlight's blue minus its red, relative to its level.
    #[serde(default, rename = "blue")]
    pub airlight_blue_bias: Range,
    /// The amplitude of the independent variation of each channel of the airlight.
    #[serde(default, rename = "tint")]
    pub airlight_jitter: f32,
    /// The fraction by which the airlight is darker near the bottom of the image.
    #[serde(default, rename = "canopy")]
    pub airlight_gradient: Range,
    /// The weight in the airlight of the sky's colour at the horizon.
    #[serde(default)]
    pub horizon_weight: Range,
    /// The fraction by which β is larger for blue and smaller for red.
    #[serde(default, rename = "scatter")]
    pub beta_dispersion: Range,
    /// The change of green's β, as a fraction of blue's. At 1, thin haze is teal instead of blue.
    #[serde(default, rename = "scatter_green")]
    pub green_dispersion: Range,
    /// The weight of scattering in linear light, as real haze does, against scattering of the encoded values.
    #[serde(default, rename = "linear_light")]
    pub linear_light_weight: Range,

    /// The fraction by which the hazy image alone is darkened.
    #[serde(default, rename = "dim")]
    pub exposure_reduction: Range,
    /// The further fraction by which the hazy image is darkened at its bottom.
    #[serde(default, rename = "gloom")]
    pub exposure_gradient: Range,
    /// The fraction of blue that the hazy image alone loses, as in dust. Below 0 it loses red.
    #[serde(default)]
    pub colour_cast: Range,
    /// The fraction by which the scene is darkened under the haze, but not in the target.
    #[serde(default)]
    pub radiance_reduction: Range,
    /// The probability that the sample gets no sensor noise and no JPEG compression.
    #[serde(default, rename = "lossless")]
    pub lossless_probability: f32,

    /// The fraction by which the scene is darkened in both images.
    #[serde(default)]
    pub underexposure: Range,
    /// A scene whose ground has a lower mean is brightened towards this, in both images.
    #[serde(default)]
    pub min_brightness: Range,
    /// The maximum reduction of the background's black level, which removes a clear photo's own haze.
    #[serde(default)]
    pub max_background_black_shift: f32,
    /// The target keeps the haze beyond this transmission, which bounds the gain that the network learns.
    #[serde(default, rename = "least_transmission")]
    pub min_transmission: f32,
    /// The fraction of its colour that the haze left in the target loses.
    #[serde(default)]
    pub residual_desaturation: f32,
    /// The slope that the target's tone curve gains at black, where the transmission is 0.
    #[serde(default)]
    pub shadow_lift: f32,
}

impl HazeProfile {
    fn check(&self, table: &str) -> crate::Result<()> {
        const UNIT: Range = [0.0, 1.0];
        let entries = [
            ("share", [self.weight; 2], [0.0, 1000.0]),
            ("beta", self.beta, [0.0, 20.0]),
            ("airlight", self.airlight, UNIT),
            ("near", self.min_depth.unwrap_or(UNIT), UNIT),
            ("log_depth_ratio", self.log_depth_ratio, [-5.0, 5.0]),
            ("background_fraction", self.background_fraction.unwrap_or(UNIT), UNIT),
            ("sky_depth", self.sky_depth.unwrap_or(UNIT), [0.0, 10.0]),
            ("clear_sky", [self.clear_sky_probability; 2], UNIT),
            ("depth_resolution", self.depth_resolution.unwrap_or([2.0; 2]), [2.0, 256.0]),
            ("depth_noise", self.depth_noise, UNIT),
            ("uneven", [self.inhomogeneity; 2], UNIT),
            ("blue", self.airlight_blue_bias, [-1.0, 1.0]),
            ("tint", [self.airlight_jitter; 2], [0.0, 0.5]),
            ("canopy", self.airlight_gradient, UNIT),
            ("horizon_weight", self.horizon_weight, UNIT),
            ("scatter", self.beta_dispersion, [-0.9, 0.9]),
            ("scatter_green", self.green_dispersion, [-1.0, 1.0]),
            ("linear_light", self.linear_light_weight, UNIT),
            ("dim", self.exposure_reduction, UNIT),
            ("gloom", self.exposure_gradient, UNIT),
            ("colour_cast", self.colour_cast, [-0.9, 0.9]),
            ("radiance_reduction", self.radiance_reduction, UNIT),
            ("lossless", [self.lossless_probability; 2], UNIT),
            ("underexposure", self.underexposure, UNIT),
            ("min_brightness", self.min_brightness, [0.0, 0.9]),
            ("max_background_black_shift", [self.max_background_black_shift; 2], [0.0, 0.5]),
            ("least_transmission", [self.min_transmission; 2], UNIT),
            ("residual_desaturation", [self.residual_desaturation; 2], UNIT),
            ("shadow_lift", [self.shadow_lift; 2], [0.0, MAX_SHADOW_LIFT]),
        ];
        check_ranges(table, &entries)
    }
}

pub fn check_mixture(table: &str, mixture: &[HazeProfile]) -> crate::Result<()> {
    mixture.iter().try_for_each(|profile| profile.check(table))?;
    if mixture.iter().all(|profile| profile.weight == 0.0) {
        return Err(crate::Error::Usage(format!("{table} needs a profile whose share is above 0")));
    }
    Ok(())
}

pub fn sample_mixture<'a>(mixture: &'a [HazeProfile], random: &mut Random) -> &'a HazeProfile {
    let mut remainder = random.next_f32() * mixture.iter().map(|profile| profile.weight).sum::<f32>();
    let selected = mixture.iter().find(|profile| {
        remainder -= profile.weight;
        remainder < 0.0
    });
    selected.unwrap_or(&mixture[0])
}
