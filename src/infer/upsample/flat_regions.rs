//! An edge-aware filter that removes the network's blotches from textureless regions.
//!
//! A textureless region is ambiguous (sky or distant terrain), and the network may correct its parts differently.
//! Within each region without edges, the change is replaced by its least-squares linear fit to the input levels.

use image::Rgb32FImage;

use super::math::map_channels;

/// Adjacent pixels that differ by much more than this belong to different regions.
pub const SIGMA_RANGE: f32 = 0.008;
/// The decay length of one filter pass, in low-resolution pixels.
pub const SIGMA_SPATIAL: f32 = 30.0;
/// In a region with a lower variance than this, the change tends to a constant.
pub const SLOPE_REGULARISATION: f32 = 2e-5;

type Pixel = [f32; 3];
/// The input, the change, the input squared and the input times the change, each with three channels.
type Moments = [f32; 12];

/// Returns the regularised `result`. Textured regions, and results that are affine in `hazy`, are unchanged.
pub fn regularise_flat_regions(hazy: &Rgb32FImage, result: &[f32]) -> Vec<f32> {
    regularise_pixels(hazy.as_chunks().0, result.as_chunks().0, hazy.width() as usize).into_flattened()
}

fn regularise_pixels(hazy: &[Pixel], result: &[Pixel], width: usize) -> Vec<Pixel> {
    let moments = hazy.iter().zip(result).map(|(hazy, result)| -> Moments {
        // Centring on 0.5 reduces cancellation when the variance is computed from these moments.
        let (x, change) = (hazy.map(|level| level - 0.5), map_channels(|c| result[c] - hazy[c]));
        bytemuck::cast([x, change, x.map(|x| x * x), map_channels(|c| x[c] * change[c])])
    });
    let means = apply_domain_transform(moments.collect(), hazy, width);
    let regularised = means.into_iter().zip(hazy).map(|(means, hazy)| {
        let [x, change, xx, x_change]: [Pixel; 4] = bytemuck::cast(means);
        map_channels(|c| {
            let slope = (x_change[c] - x[c] * change[c]) / ((xx[c] - x[c] * x[c]).max(0.0) + SLOPE_REGULARISATION);
            hazy[c] + change[c] + slope * (hazy[c] - 0.5 - x[c])
        })
    });
    regularised.collect()
}

/// A recursive filter guided by `hazy`. It runs on rows and then columns, twice, to propagate around corners.
fn apply_domain_transform(mut values: Vec<Moments>, hazy: &[Pixel], width: usize) -> Vec<Moments> {
    let height = hazy.len() / width;
    let axes = [(1, width, width), (width, height, 1)].map(|(stride, length, line_stride)| {
        let compute_weight_to_next =
            |index: usize| hazy.get(index + stride).map_or(0.0, |next| compute_edge_weight(hazy[index], *next));
        (stride, length, line_stride, (0..hazy.len()).map(compute_weight_to_next).collect::<Vec<_>>())
    });
    let mut prefix_sums = Vec::new();
    for (stride, length, line_stride, edge_weights) in axes.iter().cycle().take(4) {
        for line in 0..hazy.len() / length {
            let indices = (0..*length).map(|position| line * line_stride + position * stride);
            let mut sum = WeightedSum::default();
            prefix_sums.clear();
            for index in indices.clone() {
                prefix_sums.push(sum);
                sum = sum.add_weighted(values[index], 1.0).scale(edge_weights[index]);
            }
            let mut sum = WeightedSum::default();
            for (index, prefix_sum) in indices.zip(&prefix_sums).rev() {
                sum = sum.scale(edge_weights[index]).add_weighted(values[index], 1.0);
                let total = sum.add_weighted(prefix_sum.moments, prefix_sum.weight);
                values[index] = total.scale(total.weight.recip()).moments;
            }
        }
    }
    values
}

/// The recursive filter's feedback coefficient between two adjacent pixels.
fn compute_edge_weight(first: Pixel, second: Pixel) -> f32 {
    let range_distance = (0..3).map(|c| (first[c] - second[c]).abs()).fold(0.0, f32::max) / SIGMA_RANGE;
    if range_distance > 4.0 { 0.0 } else { (-SIGMA_SPATIAL.recip() - range_distance * range_distance).exp() }
}

#[derive(Clone, Copy, Default)]
struct WeightedSum {
    moments: Moments,
    weight: f32,
}

impl WeightedSum {
    fn add_weighted(self, moments: Moments, weight: f32) -> Self {
        Self {
            moments: std::array::from_fn(|component| self.moments[component] + moments[component]),
            weight: self.weight + weight,
        }
    }

    fn scale(self, factor: f32) -> Self {
        Self { moments: self.moments.map(|moment| moment * factor), weight: self.weight * factor }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    fn create_image([width, height]: [usize; 2], mut level: impl FnMut(usize, usize) -> f32) -> Vec<Pixel> {
        (0..width * height).map(|index| [level(index % width, index / width); 3]).collect()
    }

    fn is_within_tolerance(first: &[Pixel], second: &[Pixel], tolerance: f32) -> bool {
        let mut samples = first.as_flattened().iter().zip(second.as_flattened());
        first.len() == second.len() && samples.all(|(first, second)| 255.0 * (first - second).abs() < tolerance)
    }

    #[test]
    fn patch_in_flat_region_is_averaged_without_crossing_edge() {
        let hazy = create_image([60, 40], |_, y| if y < 15 { 0.9 } else { 0.6 });
        let patchy_level = |x, y| if (20..40).contains(&x) && y > 27 { 0.6 } else { 0.3 };
        let regularised =
            regularise_pixels(&hazy, &create_image([60, 40], |x, y| if y < 15 { 0.9 } else { patchy_level(x, y) }), 60);
        assert!(is_within_tolerance(&regularised[..900], &hazy[..900], 0.01));
        // The patch covers 16% of the lower region.
        assert!(is_within_tolerance(&regularised[900..], &create_image([60, 25], |_, _| 0.3 + 0.16 * 0.3), 4.0));
    }

    #[test]
    fn affine_result_on_gradient_is_unchanged() {
        let mut random = Random::new(&[1]);
        for size in [[1, 1], [1, 40], [40, 1], [37, 23]].repeat(10) {
            let [x_gradient, y_gradient] = [(); 2].map(|()| 0.006 * random.sample_uniform(-1.0, 1.0).powi(3));
            let hazy = create_image(size, |x, y| 0.5 + x_gradient * x as f32 + y_gradient * y as f32);
            let result: Vec<_> = hazy.iter().map(|&[r, g, b]| [2.0 * r - 0.6, 1.5 * g - 0.3, b]).collect();
            assert!(
                is_within_tolerance(&regularise_pixels(&hazy, &result, size[0]), &result, 1.5),
                "{size:?}, gradient {x_gradient}, {y_gradient}"
            );
        }
    }

    #[test]
    fn result_in_textured_region_is_unchanged() {
        let mut random = Random::new(&[2]);
        let hazy = create_image([21, 17], |x, y| if (x + y) % 2 == 0 { 0.5 } else { 0.55 });
        let result = create_image([21, 17], |_, _| random.next_f32());
        assert!(is_within_tolerance(&regularise_pixels(&hazy, &result, 21), &result, 0.01));
    }
}
