//! The depth that one sample's haze is rendered with.

use super::DepthMap;
use super::noise::SmoothField;
use super::planar::{compute_quantile, dequantise, subsample_indices};
use super::profile::{DepthLayout, HazeProfile};
use super::range::sample_range;
use crate::interpolation::{lerp, smoothstep};
use crate::media::create_zeroed_samples;
use crate::random::Random;

/// Buffers are row-major.
pub struct DepthField {
    /// The depth of the ground, in 0..=1.
    pub ground: Vec<f32>,
    /// The fraction of each pixel that is sky.
    pub sky_coverage: Vec<f32>,
    pub sky_depth: f32,
}

impl DepthField {
    pub fn sample(profile: &HazeProfile, map: Option<&DepthMap>, size: [usize; 2], random: &mut Random) -> Self {
        let mut sky_coverage = create_zeroed_samples(size[0] * size[1]);
        let mut ground = match map {
            Some(DepthMap::Disparity(map)) => {
                let pixels = map.as_chunks::<2>().0;
                sky_coverage.iter_mut().zip(pixels).for_each(|(sky, &[_, alpha])| *sky = dequantise(255 - alpha));
                convert_disparity(pixels, sample_range(random, profile.log_depth_ratio).exp())
            }
            Some(DepthMap::Depth(map)) => map.iter().copied().map(dequantise).collect(),
            None => generate_depth(profile.depth_layout, size, random),
        };
        if let Some(range) = profile.background_fraction {
            flatten_background(&mut ground, &sky_coverage, size, sample_range(random, range));
        }
        let sky_depth = profile.sky_depth.map_or(1.0, |range| sample_range(random, range));
        // A disparity map spans its whole photo's range, which a crop keeps unless the depth is altered.
        let mut needs_normalising = !matches!(map, Some(DepthMap::Disparity(_)));
        if let Some(resolution) = profile.depth_resolution {
            for (depth, sky) in ground.iter_mut().zip(&mut sky_coverage) {
                *depth = lerp(*depth, sky_depth, std::mem::take(sky));
            }
            let knot_count = sample_range(random, resolution).round() as usize;
            SmoothField::from_image(&ground, size, knot_count).combine_into(&mut ground, |_, smoothed| smoothed);
            needs_normalising = true;
        }
        let noise_weight = sample_range(random, profile.depth_noise);
        if noise_weight > 0.0 {
            let noise = generate_depth(DepthLayout::Patches, size, random);
            ground.iter_mut().zip(noise).for_each(|(depth, noise)| *depth = lerp(*depth, noise, noise_weight));
            needs_normalising = true;
        }
        if let Some(range) = profile.min_depth {
            if needs_normalising {
                normalise_depth(&mut ground);
            }
            let min_depth = sample_range(random, range);
            ground.iter_mut().for_each(|depth| *depth = lerp(min_depth, 1.0, *depth));
        }
        let sky_depth = if random.sample_bernoulli(profile.clear_sky_probability) { 0.0 } else { sky_depth };
        Self { ground, sky_coverage, sky_depth }
    }
}

/// Depth in 0..=1 from premultiplied disparity, where the farthest distance is `depth_ratio` times the nearest.
fn convert_disparity(pixels: &[[u8; 2]], depth_ratio: f32) -> Vec<f32> {
    let convert_pixel = |&[disparity, alpha]: &[u8; 2]| {
        // Alpha cancels in the quotient. The offset puts a pixel with no ground at depth 1.
        let complement = f32::from(alpha.saturating_sub(disparity)) + 1e-6;
        complement / (complement + depth_ratio * f32::from(disparity))
    };
    pixels.iter().map(convert_pixel).collect()
}

/// Maps the farthest `fraction` of the ground to depth 1, and the nearer ground to 0..1 with a smoothstep.
fn flatten_background(ground: &mut [f32], sky_coverage: &[f32], size: [usize; 2], fraction: f32) {
    let ground_indices = subsample_indices(size).filter(|&index| sky_coverage[index] < 0.5);
    let depths: Vec<f32> = ground_indices.map(|index| ground[index]).collect();
    if depths.is_empty() {
        return;
    }
    let scale = compute_quantile(depths, 1.0 - fraction).max(1e-3).recip();
    for depth in ground {
        *depth = smoothstep((*depth * scale).min(1.0));
    }
}

/// Smooth procedural depth that spans 0..=1.
fn generate_depth(layout: DepthLayout, size @ [width, height]: [usize; 2], random: &mut Random) -> Vec<f32> {
    let mut depth = create_zeroed_samples(width * height);
    let (coarse_knot_count, fine_knot_count) = (3 + random.sample_index(2), 5 + random.sample_index(5));
    SmoothField::sample_noise(size, coarse_knot_count, random).combine_into(&mut depth, |_, coarse| coarse);
    let fine_weight = random.sample_uniform(0.25, 0.6);
    // Squared, since most of a scene is nearer than its middle distance.
    SmoothField::sample_noise(size, fine_knot_count, random)
        .combine_into(&mut depth, |coarse, fine| lerp(coarse, fine, fine_weight).powi(2));
    if layout == DepthLayout::Landscape {
        let (horizon_height, ramp_weight) = (random.sample_uniform(0.5, 1.0), random.sample_uniform(0.4, 0.9));
        for (y, row) in depth.chunks_mut(width).enumerate() {
            let ramp = ((1.0 - (y as f32 + 0.5) / height as f32) / horizon_height).min(1.0);
            row.iter_mut().for_each(|depth| *depth = lerp(*depth, ramp, ramp_weight));
        }
    }
    normalise_depth(&mut depth);
    depth
}

/// Maps the nearest point to 0 and the farthest to 1. A constant depth becomes 1.
fn normalise_depth(depth: &mut [f32]) {
    // Non-negative floats are ordered as their bits are, and integer reductions vectorise.
    let bits = depth.iter().map(|depth| depth.abs().to_bits() as i32);
    let (min_bits, max_bits) = bits.fold((i32::MAX, 0), |(min, max), bits| (min.min(bits), max.max(bits)));
    let [min, max] = [min_bits, max_bits].map(|bits| f32::from_bits(bits as u32));
    let scale = (max - min).max(1e-3).recip();
    depth.iter_mut().for_each(|depth| *depth = 1.0 - (max - *depth) * scale);
}
