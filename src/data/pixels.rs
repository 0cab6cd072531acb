//! Cropping, resampling and flipping 8-bit images.

use std::f32::consts::PI;

use fearless_simd::{Level, dispatch};
use image::{ImageBuffer, Pixel, RgbImage};

use crate::media::{AxisFilter, IntegerSample, SeparableFilter, add_weighted_row};

type Image8<P> = ImageBuffer<P, Vec<u8>>;

/// A region of an image in normalised coordinates, which apply to a depth map of another size too.
#[derive(Clone, Copy)]
pub struct Window {
    pub corner: [f64; 2],
    pub size: [f64; 2],
}

impl Window {
    pub const WHOLE: Self = Self { corner: [0.0; 2], size: [1.0; 2] };
}

pub fn crop(image: &RgbImage, [left, top]: [u32; 2], [width, height]: [u32; 2]) -> RgbImage {
    let rows = image.chunks(image.width() as usize * 3).skip(top as usize).take(height as usize);
    let rows: Vec<_> = rows.map(|row| &row[left as usize * 3..][..width as usize * 3]).collect();
    RgbImage::from_raw(width, height, rows.concat()).expect("the rows lie inside the image")
}

/// Resizes `window` of an image of up to three channels. Any alpha must be premultiplied.
pub fn resample<P: Pixel<Subpixel = u8>>(image: &Image8<P>, window: Window, size: [u32; 2]) -> Image8<P> {
    let image_size = [image.width(), image.height()];
    // Hamming is as sharp as the area mean that inference uses, and blocky when enlarging.
    let is_enlarged = window.size[0] * f64::from(image_size[0]) < f64::from(size[0]);
    let kernel = if is_enlarged { evaluate_triangle } else { evaluate_hamming };
    let [horizontal, vertical] = [0, 1].map(|axis| {
        let lengths = [image_size[axis], size[axis]].map(|length| length as usize);
        create_axis_filter(kernel, [window.corner[axis], window.size[axis]], lengths)
    });
    let apply = [apply_filter::<1>, apply_filter::<2>, apply_filter::<3>][usize::from(P::CHANNEL_COUNT) - 1];
    let mut result = Image8::new(size[0], size[1]);
    apply(&SeparableFilter { horizontal, vertical }, (image, image_size[0] as usize), (&mut result, size[0] as usize));
    result
}

fn evaluate_triangle(distance: f32) -> f32 {
    1.0 - distance
}

/// The sinc function under a Hamming window.
fn evaluate_hamming(distance: f32) -> f32 {
    let angle = PI * distance.max(1e-6);
    let (sine, cosine) = angle.sin_cos();
    (0.54 + 0.46 * cosine) * sine / angle
}

/// `start` and `extent` are normalised. `kernel` receives a distance from 0 to 1, in source or in target pixels,
/// whichever are larger.
fn create_axis_filter(
    kernel: fn(f32) -> f32,
    [start, extent]: [f64; 2],
    lengths @ [source_length, target_length]: [usize; 2],
) -> AxisFilter {
    let step = extent * source_length as f64 / target_length as f64;
    let radius = step.max(1.0);
    let get_centre = |index: usize| start * source_length as f64 - 0.5 + (index as f64 + 0.5) * step;
    let get_support = |index| {
        let [first, last] = [1.0 - radius, radius - 1e-9].map(|offset| (get_centre(index) + offset) as usize);
        first..(last + 1).min(source_length)
    };
    AxisFilter::new(lengths, get_support, |index, source_index| {
        kernel(((source_index as f64 - get_centre(index)) / radius).abs() as f32)
    })
}

fn apply_filter<const CHANNELS: usize>(
    filter: &SeparableFilter,
    (source, source_width): (&[u8], usize),
    (result, result_width): (&mut [u8], usize),
) {
    let left = filter.horizontal.get_source_range().start;
    let (mut sums, mut resized) = (Vec::new(), vec![0.0; CHANNELS * result_width]);
    for (y, output) in result.chunks_mut(CHANNELS * result_width).enumerate() {
        filter.compute_row::<CHANNELS>(y, &mut sums, &mut resized, |source_y, weight, sums| {
            add_weighted_row(&source[CHANNELS * (source_y * source_width + left)..], weight, sums);
        });
        dispatch!(Level::new(), _ => for (sample, &code) in output.iter_mut().zip(&resized) {
            *sample = u8::from_code(code, u8::MAX_VALUE);
        });
    }
}

/// Downscales an image whose shorter side is more than `max_size`.
pub fn limit_shorter_side<P: Pixel<Subpixel = u8>>(image: Image8<P>, max_size: u32) -> Image8<P> {
    let (width, height) = image.dimensions();
    let factor = f64::from(max_size) / f64::from(width.min(height));
    if factor >= 1.0 {
        return image;
    }
    resample(&image, Window::WHOLE, [width, height].map(|length| (f64::from(length) * factor).round() as u32))
}

pub fn flip_horizontally<P: Pixel<Subpixel = u8>, const CHANNELS: usize>(image: &mut Image8<P>) {
    let width = image.width() as usize;
    image.as_chunks_mut::<CHANNELS>().0.chunks_mut(width).for_each(<[_]>::reverse);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    /// One sample of [`resample`]'s result, as a sum over the whole image.
    fn compute_reference(image: &RgbImage, window: Window, size: [u32; 2], target: [u32; 2], channel: usize) -> f64 {
        let image_size = [image.width(), image.height()].map(f64::from);
        let steps = [0, 1].map(|axis| window.size[axis] * image_size[axis] / f64::from(size[axis]));
        let compute_weight = |axis: usize, source: u32| {
            let centre = window.corner[axis] * image_size[axis] + (f64::from(target[axis]) + 0.5) * steps[axis];
            let distance = (f64::from(source) + 0.5 - centre).abs() / steps[axis].max(1.0);
            match std::f64::consts::PI * distance {
                _ if distance >= 1.0 => 0.0,
                _ if steps[0] < 1.0 || distance == 0.0 => 1.0 - distance,
                angle => (0.54 + 0.46 * angle.cos()) * angle.sin() / angle,
            }
        };
        let (sum, total_weight) = image.enumerate_pixels().fold((0.0, 0.0), |(sum, total_weight), (x, y, pixel)| {
            let weight = compute_weight(0, x) * compute_weight(1, y);
            (sum + weight * f64::from(pixel[channel]), total_weight + weight)
        });
        sum / total_weight
    }

    #[test]
    fn resample_matches_reference_for_any_window() {
        let mut random = Random::new(&[3]);
        for case in 0..200 {
            let [image_size, size] = [(); 2].map(|()| [(); 2].map(|()| 1 + random.sample_index(14) as u32));
            let image = RgbImage::from_fn(image_size[0], image_size[1], |_, _| {
                [(); 3].map(|()| random.sample_index(256) as u8).into()
            });
            let corner = [(); 2].map(|()| f64::from(random.sample_uniform(0.0, 0.9)));
            let extent = corner.map(|start| (1.0 - start) * f64::from(random.sample_uniform(0.1, 1.5).min(1.0)));
            let window = if case % 4 == 0 { Window::WHOLE } else { Window { corner, size: extent } };
            for (x, y, pixel) in resample(&image, window, size).enumerate_pixels() {
                for (channel, actual) in pixel.0.into_iter().enumerate() {
                    let expected = compute_reference(&image, window, size, [x, y], channel);
                    assert!((f64::from(actual) - expected).abs() < 0.501, "case {case}: {actual}, not {expected}");
                }
            }
        }
    }
}
