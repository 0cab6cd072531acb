//! Haze synthesis: hazy = clear·t + A·(1 − t), where t = exp(−β·depth) and A is the airlight.
//!
//! The stages are colour augmentation (`grade`), depth (`depth`), scene preparation (`tone`), scattering
//! (`scattering`), and sensor noise and JPEG compression (`camera`).

mod camera;
mod depth;
mod depth_map;
mod grade;
mod migration;
mod noise;
mod planar;
mod profile;
mod range;
mod scattering;
mod tone;

use image::RgbImage;
use serde::{Deserialize, Serialize};

use self::camera::Camera;
use self::depth::DepthField;
pub use self::depth_map::DepthMap;
use self::grade::ColourAugmentation;
pub use self::migration::{add_missing_keys, remove_obsolete_keys};
use self::planar::PlanarImage;
use self::profile::HazeProfile;
use self::range::check_ranges;
use self::scattering::Atmosphere;
use crate::random::Random;

/// A recipe's `[haze]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Haze {
    #[serde(rename = "haze_free")]
    no_haze_probability: f32,
    /// The maximum absolute logarithm of the aspect ratio of a whole-scene crop's source window.
    #[serde(default)]
    pub(super) aspect_jitter: f32,
    #[serde(rename = "grade")]
    colour_augmentation: ColourAugmentation,
    #[serde(default)]
    camera: Camera,
    with_disparity: Vec<HazeProfile>,
    with_depth: Vec<HazeProfile>,
    without_depth: Vec<HazeProfile>,
}

impl Haze {
    /// The error names the first invalid key.
    pub fn check(&self) -> crate::Result<()> {
        let values = [("haze_free", self.no_haze_probability), ("aspect_jitter", self.aspect_jitter)];
        check_ranges("haze", &values.map(|(key, value)| (key, [value; 2], [0.0, 1.0])))?;
        self.colour_augmentation.check()?;
        self.camera.check()?;
        profile::check_mixture("haze.with_depth", &self.with_depth)?;
        profile::check_mixture("haze.without_depth", &self.without_depth)?;
        profile::check_mixture("haze.with_disparity", &self.with_disparity)
    }

    /// Returns the hazy image and its target. `map` must have the size of `photo`.
    pub fn synthesise_pair(&self, photo: &RgbImage, map: Option<&DepthMap>, random: &mut Random) -> [RgbImage; 2] {
        let mut scene = PlanarImage::from_rgb8(photo);
        self.colour_augmentation.apply(&mut scene, map.is_some(), random);
        let mixture = match map {
            Some(DepthMap::Disparity(_)) => &self.with_disparity,
            Some(DepthMap::Depth(_)) => &self.with_depth,
            None => &self.without_depth,
        };
        let profile = if random.sample_bernoulli(self.no_haze_probability) {
            &HazeProfile::default()
        } else {
            profile::sample_mixture(mixture, random)
        };
        let depth = DepthField::sample(profile, map, scene.size, random);
        tone::prepare_scene(&mut scene, &depth, profile, random);
        let atmosphere = Atmosphere::sample(profile, &scene, &depth, random);
        let is_lossless = random.sample_bernoulli(profile.lossless_probability);
        let camera = if is_lossless { &Camera::default() } else { &self.camera };
        camera.capture_pair(scene, random, move |y, target, hazy, gains| {
            atmosphere.scatter_row(&depth, y, target, hazy, gains);
        })
    }
}
