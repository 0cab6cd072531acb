//! An image's samples in their stored format, with row-wise access as sRGB floats.

use std::sync::Arc;

use fearless_simd::{Level, dispatch};
use image::{DynamicImage, Rgb32FImage, RgbImage};
use rayon::prelude::*;

use super::colour::ColourSpace;
use super::content::{ContentMask, Rectangle};
use super::resize;
use super::sample::{IntegerSample, PIXELS_PER_TASK, copy_samples, create_image_buffer, create_zeroed_samples};
use super::validity::DeclaredValidity;

/// The BT.601 weights of red, green and blue in luma.
pub(crate) const LUMA_WEIGHTS: [f32; 3] = [0.299, 0.587, 0.114];

pub(super) enum Samples {
    U8(Vec<u8>),
    U16(Vec<u16>),
}

impl Clone for Samples {
    fn clone(&self) -> Self {
        match self {
            Self::U8(samples) => Self::U8(copy_samples(samples)),
            Self::U16(samples) => Self::U16(copy_samples(samples)),
        }
    }
}

impl Samples {
    /// The samples in native byte order.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::U8(samples) => samples,
            Self::U16(samples) => bytemuck::cast_slice(samples),
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::U8(samples) => samples,
            Self::U16(samples) => bytemuck::cast_slice_mut(samples),
        }
    }
}

/// An 8-bit or 16-bit image: greyscale or RGB, with or without alpha, in any colour space.
#[derive(Clone)]
pub struct Pixels {
    pub(super) width: usize,
    pub(super) height: usize,
    /// 1 for grey, 2 for grey and alpha, 3 for RGB, 4 for RGBA.
    pub(super) channels: usize,
    pub(super) samples: Samples,
    /// `None` means sRGB.
    pub(super) space: Option<Arc<ColourSpace>>,
    pub(super) validity: DeclaredValidity,
    /// Whether the left and right edges are adjacent, as in a 360-degree panorama.
    pub(crate) wraps: bool,
    /// Whether white is known to be the maximum sample value. Otherwise it is inferred from the largest 16-bit sample.
    pub(super) is_full_range: bool,
    /// Whether 16-bit samples were converted from 8 bits, and so still have that quantisation step.
    pub(super) is_widened: bool,
}

impl Pixels {
    /// Creates sRGB pixels that are all valid.
    pub(super) fn new(width: usize, height: usize, channels: usize, samples: Samples) -> Self {
        let validity = DeclaredValidity::default();
        Self {
            width,
            height,
            channels,
            samples,
            space: None,
            validity,
            wraps: false,
            is_full_range: false,
            is_widened: false,
        }
    }

    /// Declares whether white is the maximum sample value, as it is after a conversion from floats.
    #[doc(hidden)]
    pub fn with_full_range(self, is_full_range: bool) -> Self {
        Self { is_full_range, ..self }
    }

    /// The width in pixels.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The height in pixels.
    pub fn height(&self) -> usize {
        self.height
    }

    pub(super) fn is_grey(&self) -> bool {
        self.channels < 3
    }

    pub(super) fn has_alpha(&self) -> bool {
        self.channels.is_multiple_of(2)
    }

    pub(super) fn is_sixteen_bit(&self) -> bool {
        matches!(self.samples, Samples::U16(_))
    }

    /// Whether every pixel is grey, even if stored as RGB.
    pub(super) fn is_achromatic(&self) -> bool {
        self.is_content_achromatic(&ContentMask::select_all(self))
    }

    pub(crate) fn is_content_achromatic(&self, mask: &ContentMask) -> bool {
        fn is_neutral<S: PartialEq>(pixel: &[S]) -> bool {
            pixel[0] == pixel[1] && pixel[1] == pixel[2]
        }
        self.is_grey()
            || match &self.samples {
                Samples::U8(samples) => mask.iterate_valid_pixels(samples, self.channels).all(is_neutral),
                Samples::U16(samples) => mask.iterate_valid_pixels(samples, self.channels).all(is_neutral),
            }
    }

    /// The number of channels other than alpha.
    pub(super) fn count_colour_channels(&self) -> usize {
        if self.is_grey() { 1 } else { 3 }
    }

    /// Whether the samples are 8-bit sRGB, so that conversion to that format is lossless.
    pub(crate) fn is_srgb8(&self) -> bool {
        self.space.is_none() && !self.is_sixteen_bit()
    }

    /// Borrows the samples, if they are 8-bit sRGB without alpha.
    pub(crate) fn as_rgb8(&self) -> Option<&[u8]> {
        match &self.samples {
            Samples::U8(samples) if self.channels == 3 && self.space.is_none() => Some(samples),
            _ => None,
        }
    }

    /// The difference between adjacent sample values of the source, in normalised units.
    pub(crate) fn quantisation_step(&self) -> f32 {
        if self.is_sixteen_bit() && !self.is_widened { 1u16.to_normalised() } else { 1u8.to_normalised() }
    }

    /// Fills `row` with row `y` as interleaved sRGB. Out-of-gamut colours fall outside [0, 1].
    pub(crate) fn read_row(&self, y: usize, row: &mut [f32]) {
        self.read_span([0, y], row);
    }

    /// Like [`Pixels::read_row`], for the pixels that start at `[x, y]` and fill `row`.
    pub(super) fn read_span(&self, start: [usize; 2], row: &mut [f32]) {
        self.read_stored_span(start, row);
        if let Some(space) = &self.space {
            space.convert_to_srgb(row);
        }
    }

    /// Like [`Pixels::read_span`], in the image's own colour space.
    fn read_stored_span(&self, [x, y]: [usize; 2], row: &mut [f32]) {
        let (start, length) = ((y * self.width + x) * self.channels, row.len() / 3 * self.channels);
        match &self.samples {
            Samples::U8(samples) => unpack_row(&samples[start..][..length], self.channels, row),
            Samples::U16(samples) => unpack_row(&samples[start..][..length], self.channels, row),
        }
    }

    /// Edits each row in place, in the format of [`Pixels::read_row`]. Alpha is unchanged, and an achromatic image
    /// stays achromatic. Each task calls `create_editor` once and passes it consecutive rows in order.
    pub(crate) fn edit_rows<E: FnMut(usize, &mut [f32])>(&mut self, create_editor: impl Fn() -> E + Sync) {
        self.edit_content_rows(&ContentMask::select_all(self), create_editor);
    }

    /// Like [`Pixels::edit_rows`], for the image that `mask.bounds` crops. Invalid pixels are unchanged.
    pub(crate) fn edit_content_rows<E: FnMut(usize, &mut [f32])>(
        &mut self,
        mask: &ContentMask,
        create_editor: impl Fn() -> E + Sync,
    ) {
        let is_achromatic = self.is_content_achromatic(mask);
        let create_editor = || {
            let mut edit = create_editor();
            move |y: usize, row: &mut [f32]| {
                edit(y, row);
                if is_achromatic {
                    for pixel in row.as_chunks_mut::<3>().0 {
                        *pixel = [(0..3).map(|channel| LUMA_WEIGHTS[channel] * pixel[channel]).sum(); 3];
                    }
                }
            }
        };
        let (width, channels, space) = (self.width, self.channels, self.space.as_deref());
        match &mut self.samples {
            Samples::U8(samples) => edit_rows(samples, width, channels, space, mask, create_editor),
            Samples::U16(samples) => edit_rows(samples, width, channels, space, mask, create_editor),
        }
    }

    /// Returns interleaved sRGB without alpha, with `convert` applied to each value.
    pub(crate) fn to_srgb<T: bytemuck::Pod + Send>(&self, convert: impl Fn(f32) -> T + Sync) -> Vec<T> {
        let length = 3 * self.width.max(1);
        let mut converted = create_zeroed_samples(3 * self.width * self.height);
        converted.par_chunks_mut(length).enumerate().with_min_len(get_rows_per_task(self.width)).for_each_init(
            || vec![0.0; length],
            |row, (y, converted)| {
                self.read_row(y, row);
                converted.iter_mut().zip(row).for_each(|(converted, value)| *converted = convert(*value));
            },
        );
        converted
    }

    /// Returns an sRGB copy, resized by area averaging.
    pub(crate) fn resize_area(&self, width: usize, height: usize) -> Rgb32FImage {
        self.resize_rectangle(Rectangle::from_size([self.width, self.height]), [width, height])
    }

    /// Like [`Pixels::resize_area`], for the pixels in `bounds`.
    pub(super) fn resize_rectangle(&self, bounds: Rectangle, size: [usize; 2]) -> Rgb32FImage {
        let [left, top] = bounds.start;
        if self.space.as_ref().is_some_and(|space| !space.has_srgb_curve()) {
            return resize::resize_rgb_rows(bounds.size(), size, |y, row| self.read_span([left, top + y], row));
        }
        let mut resized = match &self.samples {
            Samples::U8(samples) if self.channels == 3 => resize::resize_stored_rows(bounds.size(), size, |y| {
                &samples[3 * (top + y) * self.width..][bounds.get_sample_range(3)]
            }),
            _ => resize::resize_rgb_rows(bounds.size(), size, |y, row| self.read_stored_span([left, top + y], row)),
        };
        // With sRGB's curve, averaging and conversion nearly commute, so only the result is converted.
        self.space.iter().for_each(|space| space.convert_to_srgb(&mut resized));
        resized
    }

    /// Converts to 8-bit sRGB without alpha.
    pub fn into_rgb8(self) -> RgbImage {
        let (width, height) = (self.width, self.height);
        match self {
            Self { samples: Samples::U8(samples), channels: 3, space: None, .. } => {
                create_image_buffer(width, height, samples)
            }
            _ => create_image_buffer(width, height, self.to_srgb(u8::from_normalised)),
        }
    }

    /// Returns the samples unconverted, in their original colour space.
    pub fn into_image(self) -> DynamicImage {
        let (width, height) = (self.width, self.height);
        match (self.samples, self.channels) {
            (Samples::U8(samples), 1) => DynamicImage::ImageLuma8(create_image_buffer(width, height, samples)),
            (Samples::U8(samples), 2) => DynamicImage::ImageLumaA8(create_image_buffer(width, height, samples)),
            (Samples::U8(samples), 3) => DynamicImage::ImageRgb8(create_image_buffer(width, height, samples)),
            (Samples::U8(samples), _) => DynamicImage::ImageRgba8(create_image_buffer(width, height, samples)),
            (Samples::U16(samples), 1) => DynamicImage::ImageLuma16(create_image_buffer(width, height, samples)),
            (Samples::U16(samples), 2) => DynamicImage::ImageLumaA16(create_image_buffer(width, height, samples)),
            (Samples::U16(samples), 3) => DynamicImage::ImageRgb16(create_image_buffer(width, height, samples)),
            (Samples::U16(samples), _) => DynamicImage::ImageRgba16(create_image_buffer(width, height, samples)),
        }
    }
}

/// Assumes that the image is sRGB. Floating-point samples are converted to 16 bits.
impl From<DynamicImage> for Pixels {
    fn from(image: DynamicImage) -> Self {
        let (width, height) = (image.width() as usize, image.height() as usize);
        let channels = usize::from(image.color().channel_count());
        let is_float = usize::from(image.color().bytes_per_pixel()) == channels * size_of::<f32>();
        let samples = match channels {
            _ if usize::from(image.color().bytes_per_pixel()) == channels => Samples::U8(image.into_bytes()),
            1 => Samples::U16(image.into_luma16().into_raw()),
            2 => Samples::U16(image.into_luma_alpha16().into_raw()),
            3 => Samples::U16(image.into_rgb16().into_raw()),
            _ => Samples::U16(image.into_rgba16().into_raw()),
        };
        let mut pixels = Self::new(width, height, channels, samples).with_full_range(is_float);
        // An `ImageBuffer` may hold more samples than its dimensions require.
        match &mut pixels.samples {
            Samples::U8(samples) => samples.truncate(width * height * channels),
            Samples::U16(samples) => samples.truncate(width * height * channels),
        }
        pixels
    }
}

impl From<RgbImage> for Pixels {
    fn from(image: RgbImage) -> Self {
        DynamicImage::ImageRgb8(image).into()
    }
}

fn get_rows_per_task(width: usize) -> usize {
    PIXELS_PER_TASK.div_ceil(width.max(1))
}

fn unpack_row<S: IntegerSample>(samples: &[S], channels: usize, row: &mut [f32]) {
    if channels == 3 {
        return dispatch!(Level::new(), _ => for (value, sample) in row.iter_mut().zip(samples) {
            *value = sample.to_normalised();
        });
    }
    for (pixel, stored) in row.as_chunks_mut::<3>().0.iter_mut().zip(samples.chunks_exact(channels)) {
        *pixel = if channels == 4 { [stored[0], stored[1], stored[2]] } else { [stored[0]; 3] }.map(S::to_normalised);
    }
}

fn pack_row<S: IntegerSample>(row: &[f32], channels: usize, samples: &mut [S]) {
    if channels == 3 {
        return dispatch!(Level::new(), _ => for (sample, value) in samples.iter_mut().zip(row) {
            *sample = S::from_normalised(*value);
        });
    }
    for (pixel, stored) in row.as_chunks::<3>().0.iter().zip(samples.chunks_exact_mut(channels)) {
        if channels == 4 {
            stored[..3].copy_from_slice(&pixel.map(S::from_normalised));
        } else {
            stored[0] = S::from_normalised(pixel[0]);
        }
    }
}

fn edit_rows<S: IntegerSample, E: FnMut(usize, &mut [f32])>(
    samples: &mut [S],
    width: usize,
    channels: usize,
    space: Option<&ColourSpace>,
    mask: &ContentMask,
    create_editor: impl Fn() -> E + Sync,
) {
    let (bounds, row_length) = (mask.bounds, width * channels);
    let needs_restoring = !mask.is_rectangular() || mask.nodata.is_some();
    let rows = samples[bounds.start[1] * row_length..bounds.end[1] * row_length].par_chunks_mut(row_length);
    // Each task's editor fills its caches, so there are few tasks.
    let rows_per_task = get_rows_per_task(width).max(bounds.size()[1] / (4 * rayon::current_num_threads()));
    rows.enumerate().with_min_len(rows_per_task).for_each_init(
        || (create_editor(), vec![0.0; 3 * bounds.size()[0]]),
        |(edit, row), (y, stored)| {
            let stored = &mut stored[bounds.get_sample_range(channels)];
            let original = needs_restoring.then(|| stored.to_vec());
            unpack_row(stored, channels, row);
            space.inspect(|space| space.convert_to_srgb(row));
            edit(y, row);
            space.inspect(|space| space.convert_from_srgb(row));
            pack_row(row, channels, stored);
            if let Some(original) = original {
                mask.restore_row(bounds.start[1] + y, &original, stored, channels);
            }
        },
    );
}
