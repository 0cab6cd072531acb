//! The atmospheric scattering model.

use fearless_simd::{Level, dispatch};

use super::depth::DepthField;
use super::noise::SmoothField;
use super::planar::PlanarImage;
use super::profile::HazeProfile;
use super::range::sample_range;
use super::tone::MIN_REGION_SAMPLE_COUNT;
use crate::interpolation::lerp;
use crate::random::Random;

/// A horizon whose green is darker than this is at dusk or mislabelled, and does not colour the airlight.
const MIN_HORIZON_LEVEL: f32 = 0.45;
/// Pixels per call of the inner loops, whose intermediate values are on the stack.
const CHUNK_SIZE: usize = 128;

/// One sample of a [`HazeProfile`]. Arrays are RGB.
pub struct Atmosphere {
    betas: [f32; 3],
    airlight: [f32; 3],
    /// The airlight of the haze that is left in the target.
    residual_airlight: [f32; 3],
    airlight_gradient: f32,
    /// Amplitudes of the spatial variation, and value noise.
    beta_variation: (f32, SmoothField),
    airlight_variation: (f32, SmoothField),
    /// The gains of the hazy image: its exposure and colour cast.
    exposure: [f32; 3],
    exposure_gradient: f32,
    radiance_gain: f32,
    linear_light_weight: f32,
    min_transmission: f32,
    shadow_lift: f32,
    height: usize,
}

impl Atmosphere {
    pub fn sample(profile: &HazeProfile, scene: &PlanarImage, depth: &DepthField, random: &mut Random) -> Self {
        let (beta, dispersion) = (sample_range(random, profile.beta), sample_range(random, profile.beta_dispersion));
        let airlight = sample_airlight(profile, scene, depth, random);
        let grey = airlight.iter().sum::<f32>() / 3.0;
        let (exposure, cast) =
            (1.0 - sample_range(random, profile.exposure_reduction), sample_range(random, profile.colour_cast));
        let channel_attenuations = [(-cast).max(0.0), cast.abs() * random.sample_uniform(0.25, 0.55), cast.max(0.0)];
        let [beta_variation, airlight_variation] = [2.0, 0.4].map(|scale| {
            (scale * profile.inhomogeneity * random.next_f32(), SmoothField::sample_noise(scene.size, 4, random))
        });
        let dispersion_weights = [-1.0, sample_range(random, profile.green_dispersion), 1.0];
        Self {
            betas: dispersion_weights.map(|weight| beta * (1.0 + weight * dispersion)),
            airlight,
            residual_airlight: airlight.map(|level| lerp(level, grey, profile.residual_desaturation)),
            airlight_gradient: sample_range(random, profile.airlight_gradient),
            beta_variation,
            airlight_variation,
            exposure: channel_attenuations.map(|attenuation| exposure * (1.0 - attenuation)),
            exposure_gradient: sample_range(random, profile.exposure_gradient),
            radiance_gain: 1.0 - sample_range(random, profile.radiance_reduction),
            linear_light_weight: sample_range(random, profile.linear_light_weight),
            min_transmission: profile.min_transmission,
            shadow_lift: profile.shadow_lift,
            height: scene.size[1],
        }
    }

    /// Renders row `y` of the scene, given in `target`, into `hazy`, and adds the residual haze to `target`.
    /// `gains` receives the derivative of the target with respect to the hazy image, for green, as if
    /// `linear_light_weight` and `shadow_lift` were 0.
    pub fn scatter_row(
        &self,
        depth: &DepthField,
        y: usize,
        target: [&mut [f32]; 3],
        hazy: [&mut [f32]; 3],
        gains: &mut [f32],
    ) {
        dispatch!(Level::new(), _ => self.scatter_chunks(depth, y, target, hazy, gains));
    }

    #[inline(always)]
    fn scatter_chunks(
        &self,
        depth: &DepthField,
        y: usize,
        target: [&mut [f32]; 3],
        hazy: [&mut [f32]; 3],
        gains: &mut [f32],
    ) {
        let width = gains.len();
        let row_fraction = y as f32 / self.height as f32;
        let row_exposure = 1.0 - self.exposure_gradient * row_fraction;
        let row_airlight = 1.0 - self.airlight_gradient * (1.5 * row_fraction).min(1.0);
        let sky_transmissions = self.betas.map(|beta| (-beta * depth.sky_depth).exp());
        let [mut distances, mut airlight_factors, mut transmissions, mut residuals, mut lifts] = [[0.0; CHUNK_SIZE]; 5];
        for start in (0..width).step_by(CHUNK_SIZE) {
            let count = CHUNK_SIZE.min(width - start);
            let [ground, sky] =
                [&depth.ground, &depth.sky_coverage].map(|buffer| &buffer[y * width + start..][..count]);
            let variations =
                [(&mut distances, &self.beta_variation), (&mut airlight_factors, &self.airlight_variation)];
            for (factors, (amplitude, field)) in variations {
                for (factor, noise) in factors.iter_mut().zip(field.interpolate_row(y, start)) {
                    *factor = 1.0 + amplitude * (noise - 0.5);
                }
            }
            distances.iter_mut().zip(ground).for_each(|(distance, depth)| *distance *= depth);

            // Green is first: the residual haze follows its transmission, so that it has no dispersion.
            for channel in [1, 0, 2] {
                let (beta, exposure) = (self.betas[channel], self.exposure[channel] * row_exposure);
                if channel == 1 || self.betas[0] != self.betas[2] {
                    // A skyline pixel mixes transmissions, not depths, as a downscaled photo does.
                    for ((transmission, distance), sky) in transmissions.iter_mut().zip(&distances).zip(sky) {
                        *transmission = lerp(compute_transmission(beta * distance), sky_transmissions[channel], *sky);
                    }
                }
                if channel == 1 {
                    self.compute_residuals(&transmissions[..count], &mut residuals[..count]);
                    lifts = transmissions.map(|transmission| self.shadow_lift * (1.0 - transmission));
                    let gains = gains[start..].iter_mut().zip(&residuals).zip(&transmissions);
                    for ((gain, residual), transmission) in gains {
                        *gain = residual / (transmission * exposure * self.radiance_gain).max(1e-6);
                    }
                }
                let (target, hazy) = (&mut target[channel][start..][..count], &mut hazy[channel][start..][..count]);
                let (airlight, residual_airlight) =
                    (self.airlight[channel] * row_airlight, self.residual_airlight[channel] * row_airlight);
                for x in 0..count {
                    let (radiance, factor) = (target[x], airlight_factors[x]);
                    let (airlight, attenuated) = ((airlight * factor).min(1.0), radiance * self.radiance_gain);
                    let mut scattered = lerp(airlight, attenuated, transmissions[x]);
                    if self.linear_light_weight > 0.0 {
                        // A gamma of 2 approximates sRGB's, and vectorises.
                        let squared = lerp(airlight * airlight, attenuated * attenuated, transmissions[x]);
                        scattered = lerp(scattered, squared.max(0.0).sqrt(), self.linear_light_weight);
                    }
                    hazy[x] = exposure * scattered;
                    let lifted = lift_shadows(radiance, lifts[x]);
                    target[x] = lerp((residual_airlight * factor).min(1.0), lifted, residuals[x]);
                }
            }
        }
    }

    /// The target's transmission: a smooth form of min(1, transmission / `min_transmission`).
    #[inline(always)]
    fn compute_residuals(&self, transmissions: &[f32], residuals: &mut [f32]) {
        let threshold = self.min_transmission.powi(4);
        if threshold == 0.0 {
            return residuals.fill(1.0);
        }
        for (residual, transmission) in residuals.iter_mut().zip(transmissions) {
            let power = transmission.powi(4);
            *residual = (power * (1.0 + threshold) / (power + threshold)).sqrt().sqrt();
        }
    }
}

/// A tone curve with a slope of 1 + `lift` at black. Its change peaks at a `value` of 0.25.
#[inline(always)]
fn lift_shadows(value: f32, lift: f32) -> f32 {
    value + lift * value * (1.0 - value).powi(3)
}

fn sample_airlight(profile: &HazeProfile, scene: &PlanarImage, depth: &DepthField, random: &mut Random) -> [f32; 3] {
    let (level, blue_bias) = (sample_range(random, profile.airlight), sample_range(random, profile.airlight_blue_bias));
    let airlight = [-0.5, random.sample_uniform(-0.15, 0.25), 0.5].map(|slope| {
        let jitter = profile.airlight_jitter * random.sample_uniform(-1.0, 1.0);
        level * (1.0 + blue_bias * slope - blue_bias.abs() / 2.0) * (1.0 + jitter)
    });
    let weight = sample_range(random, profile.horizon_weight);
    match (weight > 0.0).then(|| measure_horizon_colour(scene, depth)).flatten() {
        Some(horizon) => [0, 1, 2].map(|channel| lerp(airlight[channel], horizon[channel], weight)),
        None => airlight,
    }
}

/// The mean colour of the sky within an eighth of the image's height of the skyline.
fn measure_horizon_colour(scene: &PlanarImage, depth: &DepthField) -> Option<[f32; 3]> {
    let (sky, offset) = (&depth.sky_coverage, scene.size[1] / 8 * scene.size[0]);
    let is_horizon = |index: usize| sky[index] > 0.9 && sky.get(index + offset).is_some_and(|&below| below < 0.5);
    let pixels: Vec<_> = scene.subsample_pixels().filter(|&(index, _)| is_horizon(index)).collect();
    let mean =
        [0, 1, 2].map(|channel| pixels.iter().map(|(_, pixel)| pixel[channel]).sum::<f32>() / pixels.len() as f32);
    (pixels.len() >= MIN_REGION_SAMPLE_COUNT && mean[1] > MIN_HORIZON_LEVEL).then_some(mean)
}

/// exp(−x) for x ≥ 0, within 1e-4. Unlike a call to `exp`, it vectorises.
fn compute_transmission(optical_depth: f32) -> f32 {
    // The limit keeps the fourth power of the result from being subnormal, which is slow.
    let x = optical_depth.min(20.0) / 8.0;
    (1.0 + x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0))))).powi(-8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transmission_matches_exp() {
        for optical_depth in (0..4000).map(|step| step as f32 / 50.0) {
            assert!((compute_transmission(optical_depth) - (-optical_depth).exp()).abs() < 1e-4, "{optical_depth}");
        }
    }
}
