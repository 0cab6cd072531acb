//! The validity mask of a photo, and access to the pixels that it selects.

use image::Rgb32FImage;
use rayon::prelude::*;

use super::Rectangle;
use super::bars::exclude_bars;
use super::fill::fill_by_reflection;
use crate::media::pixels::Samples;
use crate::media::resize::resize_rgb_rows;
use crate::media::{IntegerSample, Pixels};

/// The bit depths that cameras and scanners store in 16-bit samples without scaling.
const UNSCALED_BIT_DEPTHS: [u32; 4] = [8, 10, 12, 14];

/// The pixels of an image that are scene content.
pub(crate) struct ContentMask {
    /// Contains every valid pixel. It is empty if there are none.
    pub bounds: Rectangle,
    /// The normalised value of white: 1, unless the samples use fewer bits than their type has.
    pub white_level: f32,
    /// The stored value onto which no sample may be moved.
    pub nodata: Option<u16>,
    /// One flag for each pixel of the image. `None` if every pixel in `bounds` is valid.
    flags: Option<Vec<bool>>,
    image_width: usize,
}

impl ContentMask {
    /// Selects every pixel.
    pub fn select_all(pixels: &Pixels) -> Self {
        let bounds = Rectangle::from_size([pixels.width, pixels.height]);
        Self { bounds, white_level: 1.0, nodata: None, flags: None, image_width: pixels.width }
    }

    /// Excludes bars, transparent pixels, and the pixels that the file declares invalid.
    pub fn detect(pixels: &Pixels) -> Self {
        let mut mask = Self { nodata: pixels.validity.nodata, ..Self::select_all(pixels) };
        if mask.bounds.size().contains(&0) {
            return mask;
        }
        match &pixels.samples {
            Samples::U8(samples) => mask.exclude_invalid_pixels(pixels, samples),
            Samples::U16(samples) => mask.exclude_invalid_pixels(pixels, samples),
        }
        mask
    }

    fn exclude_invalid_pixels<S: IntegerSample>(&mut self, pixels: &Pixels, samples: &[S]) {
        self.flags = compute_flags(pixels, samples);
        self.shrink_bounds_to_flags();
        if pixels.is_sixteen_bit() && pixels.space.is_none() && !pixels.is_full_range {
            self.white_level = self.find_white_level(pixels, samples);
        }
        let read_pixel = |[x, y]: [usize; 2]| {
            let index = y * pixels.width + x;
            // Mid-grey is never part of a bar, and is independent of the pixel's hidden colour.
            if self.flags.as_ref().is_some_and(|flags| !flags[index]) {
                return [0.5; 3];
            }
            let colour = &samples[index * pixels.channels..][..pixels.count_colour_channels()];
            std::array::from_fn(|channel| colour[channel % colour.len()].to_normalised() / self.white_level)
        };
        self.bounds = exclude_bars(self.bounds, &read_pixel);
        self.shrink_bounds_to_flags();
    }

    /// Reduces `bounds` to the bounding box of the valid pixels in it, and drops the flags if they fill that box.
    fn shrink_bounds_to_flags(&mut self) {
        let (mut tight, mut valid_count) = (Rectangle { start: [usize::MAX; 2], end: [0; 2] }, 0);
        for y in self.bounds.rows() {
            let Some(flags) = self.get_row_flags(y) else { return };
            if let Some(first) = flags.iter().position(|&flag| flag)
                && let Some(last) = flags.iter().rposition(|&flag| flag)
            {
                let left = self.bounds.start[0];
                tight.start = [tight.start[0].min(left + first), tight.start[1].min(y)];
                tight.end = [tight.end[0].max(left + last + 1), y + 1];
                valid_count += flags.iter().filter(|&&flag| flag).count();
            }
        }
        self.bounds = if valid_count == 0 { Rectangle::default() } else { tight };
        if valid_count == self.bounds.size().iter().product::<usize>() {
            self.flags = None;
        }
    }

    fn find_white_level<S: IntegerSample>(&self, pixels: &Pixels, samples: &[S]) -> f32 {
        let mut max_codes = UNSCALED_BIT_DEPTHS.into_iter().map(|depth| ((1 << depth) - 1) as f32).peekable();
        for pixel in self.iterate_valid_pixels(samples, pixels.channels) {
            for &sample in &pixel[..pixels.count_colour_channels()] {
                while max_codes.next_if(|&max_code| sample.into() > max_code).is_some() {}
            }
            if max_codes.peek().is_none() {
                break;
            }
        }
        max_codes.next().map_or(1.0, |max_code| max_code / S::MAX_VALUE)
    }

    /// Yields the valid pixels of the image's interleaved `samples`.
    pub fn iterate_valid_pixels<'a, S>(&'a self, samples: &'a [S], channels: usize) -> impl Iterator<Item = &'a [S]> {
        self.bounds.rows().flat_map(move |y| {
            let row = &samples[y * self.image_width * channels..][self.bounds.get_sample_range(channels)];
            let flags = self.get_row_flags(y);
            let pixels = row.chunks_exact(channels).enumerate();
            pixels.filter(move |&(x, _)| flags.is_none_or(|flags| flags[x])).map(|(_, pixel)| pixel)
        })
    }

    /// Whether every pixel in `bounds` is valid.
    pub fn is_rectangular(&self) -> bool {
        self.flags.is_none()
    }

    /// The validity of each pixel of image row `y` that lies in `bounds`. `None` means that all are valid.
    pub fn get_row_flags(&self, y: usize) -> Option<&[bool]> {
        self.flags.as_ref().map(|flags| &flags[y * self.image_width..][self.bounds.columns()])
    }

    /// Returns the part of `pixels` in `bounds` as sRGB, resized to `size`. No invalid pixel contributes to it.
    pub fn resize_content(&self, pixels: &Pixels, size: [usize; 2]) -> Rgb32FImage {
        if self.is_rectangular() {
            return pixels.resize_rectangle(self.bounds, size);
        }
        let top = self.bounds.start[1];
        let mut resized = resize_rgb_rows(self.bounds.size(), size, |y, row| {
            pixels.read_span([self.bounds.start[0], top + y], row);
            self.clear_invalid_pixels(top + y, row);
        });
        let coverage = resize_rgb_rows(self.bounds.size(), size, |y, row| {
            row.fill(1.0);
            self.clear_invalid_pixels(top + y, row);
        });
        resized.iter_mut().zip(coverage.iter()).for_each(|(sum, weight)| *sum /= weight.max(f32::MIN_POSITIVE));
        let is_valid: Vec<_> = coverage.pixels().map(|weight| weight[0] > 0.0).collect();
        fill_by_reflection(resized.as_chunks_mut().0, &is_valid, size[0]);
        resized
    }

    fn clear_invalid_pixels(&self, y: usize, row: &mut [f32]) {
        let pixels = row.as_chunks_mut::<3>().0.iter_mut().zip(self.get_row_flags(y).unwrap_or_default());
        pixels.filter(|(_, is_valid)| !**is_valid).for_each(|(pixel, _)| *pixel = [0.0; 3]);
    }

    /// Restores the invalid pixels and nodata samples of an `edited` row, and moves other samples off the nodata value.
    /// Both slices hold the part of image row `y` that lies in `bounds`.
    pub fn restore_row<S: IntegerSample>(&self, y: usize, original: &[S], edited: &mut [S], channels: usize) {
        if let Some(nodata) = self.nodata {
            let nodata_value = f32::from(nodata);
            for (sample, &original) in edited.iter_mut().zip(original) {
                if original.into() == nodata_value {
                    *sample = original;
                } else if (*sample).into() == nodata_value {
                    let neighbour = if original.into() > nodata_value { nodata + 1 } else { nodata - 1 };
                    *sample = S::from_low_bits(neighbour.into());
                }
            }
        }
        self.restore_invalid_pixels(y, original, edited, channels);
    }

    /// The part of [`ContentMask::restore_row`] that applies to any sample type.
    pub fn restore_invalid_pixels<S: Copy>(&self, y: usize, original: &[S], edited: &mut [S], channels: usize) {
        let pixels = edited.chunks_exact_mut(channels).zip(original.chunks_exact(channels));
        for ((pixel, original), &is_valid) in pixels.zip(self.get_row_flags(y).unwrap_or_default()) {
            if !is_valid {
                pixel.copy_from_slice(original);
            }
        }
    }
}

/// Returns whether each pixel is visible and declared valid, or `None` if the image cannot mark a pixel as invalid.
fn compute_flags<S: IntegerSample>(pixels: &Pixels, samples: &[S]) -> Option<Vec<bool>> {
    let (declared, nodata) = (pixels.validity.mask.as_deref(), pixels.validity.nodata.map(f32::from));
    let is_valid = |(index, pixel): (usize, &[S])| {
        let (colour, alpha) = pixel.split_at(pixels.count_colour_channels());
        declared.is_none_or(|mask| mask[index] != 0)
            && alpha.iter().all(|&alpha| alpha.into() > 0.0)
            && nodata.is_none_or(|nodata| colour.iter().any(|&sample| sample.into() != nodata))
    };
    (pixels.has_alpha() || declared.is_some() || nodata.is_some())
        .then(|| samples.par_chunks_exact(pixels.channels).enumerate().map(is_valid).collect())
}

#[cfg(test)]
mod tests {
    use image::metadata::Orientation;

    use super::*;

    fn subtract_from_content(mut pixels: Pixels, change: f32) -> Vec<u8> {
        let edit = |_: usize, row: &mut [f32]| row.iter_mut().for_each(|value| *value -= change);
        pixels.edit_content_rows(&ContentMask::detect(&pixels), || edit);
        pixels.into_image().into_bytes()
    }

    #[test]
    fn edit_with_nodata_neither_adds_nor_removes_nodata_samples() {
        for (nodata, change, expected) in [(0, 1.0, [1, 0, 1, 1]), (255, -1.0, [254, 254, 255, 254])] {
            let mut pixels = Pixels::new(4, 1, 1, Samples::U8(vec![9, 0, 255, 200]));
            pixels.set_nodata(nodata);
            assert_eq!(subtract_from_content(pixels, change), expected);
        }
    }

    #[test]
    fn declared_mask_after_orientation_protects_same_pixels() {
        let mut pixels = Pixels::new(2, 2, 1, Samples::U8(vec![10, 20, 30, 40]));
        pixels.set_validity_mask(vec![0, 255, 255, 255]);
        pixels.apply_orientation(Orientation::Rotate90).unwrap();
        assert_eq!(subtract_from_content(pixels, 1.0), [0, 10, 0, 0]);
    }
}
