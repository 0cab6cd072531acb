//! RGB images with one `f32` buffer per channel, a layout in which per-pixel loops vectorise.

use fearless_simd::{Level, dispatch};
use image::RgbImage;

use crate::media::create_zeroed_samples;

/// The approximate number of pixels from which an image's statistics are estimated.
const STATISTICS_SAMPLE_COUNT: usize = 1024;

pub struct PlanarImage {
    /// Width and height.
    pub size: [usize; 2],
    /// Values are in 0..=1.
    pub channels: [Vec<f32>; 3],
}

impl PlanarImage {
    pub fn from_rgb8(image: &RgbImage) -> Self {
        let pixels = image.as_chunks::<3>().0;
        let mut channels = [(); 3].map(|()| create_zeroed_samples(pixels.len()));
        let [red, green, blue] = channels.each_mut().map(Vec::as_mut_slice);
        dispatch!(Level::new(), _ => deinterleave_pixels(pixels, red, green, blue));
        Self { size: [image.width() as usize, image.height() as usize], channels }
    }

    pub fn get_row_mut(&mut self, y: usize) -> [&mut [f32]; 3] {
        let width = self.size[0];
        self.channels.each_mut().map(|channel| &mut channel[y * width..][..width])
    }

    pub fn map_values(&mut self, function: impl Fn(f32) -> f32) {
        for channel in &mut self.channels {
            dispatch!(Level::new(), _ => for value in channel {
                *value = function(*value);
            });
        }
    }

    /// Evenly spaced pixels with their indices, for estimating statistics.
    pub fn subsample_pixels(&self) -> impl Iterator<Item = (usize, [f32; 3])> {
        let [red, green, blue] = &self.channels;
        subsample_indices(self.size).map(|index| (index, [red[index], green[index], blue[index]]))
    }
}

/// Evenly spaced indices into a row-major plane, for estimating statistics.
pub fn subsample_indices([width, height]: [usize; 2]) -> impl Iterator<Item = usize> {
    // A stride with a factor in common with the width would visit only some of the columns.
    let is_coprime = |stride: &usize| (2..=*stride).all(|factor| stride % factor + width % factor > 0);
    let stride = ((width * height / STATISTICS_SAMPLE_COUNT).max(1)..).find(is_coprime).unwrap_or(1);
    (0..width * height).step_by(stride)
}

#[inline(always)]
fn deinterleave_pixels(pixels: &[[u8; 3]], red: &mut [f32], green: &mut [f32], blue: &mut [f32]) {
    for (((pixel, red), green), blue) in pixels.iter().zip(red).zip(green).zip(blue) {
        (*red, *green, *blue) = (dequantise(pixel[0]), dequantise(pixel[1]), dequantise(pixel[2]));
    }
}

/// The value below which `fraction` of the non-empty `values` lie.
pub fn compute_quantile(mut values: Vec<f32>, fraction: f32) -> f32 {
    let rank = ((values.len() as f32 * fraction) as usize).min(values.len() - 1);
    *values.select_nth_unstable_by(rank, f32::total_cmp).1
}

pub fn compute_min_channel([red, green, blue]: [f32; 3]) -> f32 {
    red.min(green).min(blue)
}

pub fn dequantise(value: u8) -> f32 {
    f32::from(value) * (1.0 / 255.0)
}

pub fn quantise(value: f32) -> u8 {
    // Adding 2^23 leaves the rounded value in the lowest bits. Unlike `as u8`, this vectorises.
    (value.clamp(0.0, 1.0) * 255.0 + 8_388_608.0).to_bits() as u8
}
