//! Conversions of pixel storage: orientation, cropping, colour space, alpha and bit depth.

use image::metadata::Orientation;
use rayon::prelude::*;

use super::Rectangle;
use super::pixels::{Pixels, Samples};
use super::sample::{IntegerSample, allocate};

impl Pixels {
    /// Rotates and flips the pixels as the EXIF `orientation` specifies.
    pub(super) fn apply_orientation(&mut self, orientation: Orientation) -> Result<(), String> {
        let size = [self.width, self.height];
        match &mut self.samples {
            Samples::U8(samples) => orient_samples(samples, size, self.channels, orientation)?,
            Samples::U16(samples) => orient_samples(samples, size, self.channels, orientation)?,
        }
        if let Some(mask) = &mut self.validity.mask {
            orient_samples(mask, size, 1, orientation)?;
        }
        if orientation.to_exif() > 4 {
            std::mem::swap(&mut self.width, &mut self.height);
        }
        Ok(())
    }

    /// Keeps the pixels in `bounds`. There must be no validity mask.
    pub(super) fn crop(&mut self, bounds: Rectangle) {
        fn crop_samples<S: Copy>(samples: &mut Vec<S>, width: usize, channels: usize, bounds: Rectangle) {
            let row_length = bounds.size()[0] * channels;
            for (index, y) in bounds.rows().enumerate() {
                let start = (y * width + bounds.start[0]) * channels;
                samples.copy_within(start..start + row_length, index * row_length);
            }
            samples.truncate(bounds.size()[1] * row_length);
        }
        match &mut self.samples {
            _ if bounds.size() == [self.width, self.height] => {}
            Samples::U8(samples) => crop_samples(samples, self.width, self.channels, bounds),
            Samples::U16(samples) => crop_samples(samples, self.width, self.channels, bounds),
        }
        [self.width, self.height] = bounds.size();
    }

    /// Converts RGB or RGBA pixels whose colour channels are equal to greyscale.
    pub(super) fn discard_green_and_blue(&mut self) {
        let mut channel_indices = (0..self.channels).cycle();
        let mut is_kept = || !matches!(channel_indices.next(), Some(1 | 2));
        match &mut self.samples {
            Samples::U8(samples) => samples.retain(|_| is_kept()),
            Samples::U16(samples) => samples.retain(|_| is_kept()),
        }
        self.channels -= 2;
    }

    /// Converts premultiplied alpha to straight alpha. The alpha channel must be present.
    pub(super) fn unpremultiply_alpha(&mut self) {
        fn divide_by_alpha<S: IntegerSample>(samples: &mut [S], channels: usize) {
            for (colours, alpha) in samples.chunks_exact_mut(channels).map(|pixel| pixel.split_at_mut(channels - 1)) {
                let alpha = alpha[0].to_normalised().max(f32::MIN_POSITIVE);
                colours.iter_mut().for_each(|colour| *colour = S::from_normalised(colour.to_normalised() / alpha));
            }
        }
        match &mut self.samples {
            Samples::U8(samples) => divide_by_alpha(samples, self.channels),
            Samples::U16(samples) => divide_by_alpha(samples, self.channels),
        }
    }

    pub(super) fn convert_to_srgb(&mut self) {
        if let Some(space) = self.space.take() {
            self.edit_rows(|| |_, row: &mut [f32]| space.convert_to_srgb(row));
        }
    }

    /// Composites over white and removes the alpha channel, which must be present.
    pub(super) fn flatten_alpha(&mut self) {
        fn composite_over_white<S: IntegerSample>(samples: &[S], channels: usize) -> Vec<S> {
            let pixels = samples
                .chunks_exact(channels)
                .map(|pixel| (&pixel[..channels - 1], pixel[channels - 1].to_normalised()));
            let over_white = |colour: S, alpha: f32| S::from_normalised(colour.to_normalised() * alpha + (1.0 - alpha));
            pixels.flat_map(|(colours, alpha)| colours.iter().map(move |&colour| over_white(colour, alpha))).collect()
        }
        match &mut self.samples {
            Samples::U8(samples) => *samples = composite_over_white(samples, self.channels),
            Samples::U16(samples) => *samples = composite_over_white(samples, self.channels),
        }
        self.channels -= 1;
    }

    pub(super) fn convert_to_sixteen_bits(&mut self) -> Result<(), String> {
        if let Samples::U8(samples) = &self.samples {
            let mut widened = allocate::<u16>(samples.len())?;
            widened.iter_mut().zip(samples).for_each(|(output, &sample)| *output = u16::from(sample) * 257);
            (self.samples, self.is_widened) = (Samples::U16(widened), true);
        }
        Ok(())
    }

    pub(super) fn convert_to_eight_bits(&mut self) {
        if let Samples::U16(samples) = &self.samples {
            self.samples =
                Samples::U8(samples.iter().map(|sample| u8::from_normalised(sample.to_normalised())).collect());
        }
    }
}

/// Rotates and flips the interleaved samples of an image of `size`, as the EXIF `orientation` specifies.
pub(super) fn orient_samples<S: bytemuck::Pod + Send + Sync>(
    stored: &mut Vec<S>,
    size: [usize; 2],
    channels: usize,
    orientation: Orientation,
) -> Result<(), String> {
    let [width, height] = size.map(|side| side as isize);
    let (last_column, last_row) = (width - 1, (height - 1) * width);
    // The source index of the top-left output pixel, and the source strides for output x and y.
    let addressing = match orientation {
        Orientation::NoTransforms => return Ok(()),
        Orientation::FlipHorizontal => [last_column, -1, width],
        Orientation::Rotate180 => [last_row + last_column, -1, -width],
        Orientation::FlipVertical => [last_row, 1, -width],
        Orientation::Rotate90FlipH => [0, width, 1],
        Orientation::Rotate90 => [last_row, -width, 1],
        Orientation::Rotate270FlipH => [last_row + last_column, -width, -1],
        Orientation::Rotate270 => [last_column, width, -1],
    };
    let width = size[usize::from(orientation.to_exif() > 4)];
    let mut oriented = allocate(stored.len())?;
    match channels {
        1 => gather_pixels::<[S; 1]>(stored.as_chunks().0, oriented.as_chunks_mut().0, width, addressing),
        2 => gather_pixels::<[S; 2]>(stored.as_chunks().0, oriented.as_chunks_mut().0, width, addressing),
        3 => gather_pixels::<[S; 3]>(stored.as_chunks().0, oriented.as_chunks_mut().0, width, addressing),
        _ => gather_pixels::<[S; 4]>(stored.as_chunks().0, oriented.as_chunks_mut().0, width, addressing),
    }
    *stored = oriented;
    Ok(())
}

/// Iterates in tiles, so that a 90-degree rotation uses whole cache lines.
fn gather_pixels<P: Copy + Send + Sync>(stored: &[P], oriented: &mut [P], width: usize, addressing: [isize; 3]) {
    const TILE_SIZE: usize = 64;
    let [origin, x_stride, y_stride] = addressing;
    oriented.par_chunks_mut(TILE_SIZE * width).enumerate().for_each(|(band, rows)| {
        for left in (0..width).step_by(TILE_SIZE) {
            for (y, row) in (band * TILE_SIZE..).zip(rows.chunks_mut(width)) {
                for (x, pixel) in (left..left + TILE_SIZE).zip(&mut row[left..]) {
                    *pixel = stored[(origin + x as isize * x_stride + y as isize * y_stride) as usize];
                }
            }
        }
    });
}
