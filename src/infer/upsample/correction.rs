//! The network's result for one image, and its application to the original pixels.

use image::Rgb32FImage;

use super::{AffineMap, LumaHistogram, ToneCurve, add_clamped};
use crate::media::{ContentMask, IntegerSample, Pixels, create_image_buffer};

/// The tone curve is fitted to at most this many rows and columns.
const BRIGHTNESS_SAMPLES_PER_AXIS: usize = 256;

pub enum Correction {
    /// A map that was fitted at the working size.
    Affine {
        map: AffineMap,
        wraps: bool,
    },
    /// No change, for an image without scene content.
    Identity,
    /// The full-resolution result, as interleaved sRGB.
    Bytes(Vec<u8>),
    Floats(Vec<f32>),
}

type RowEditor<'a> = Box<dyn FnMut(usize, &mut [f32]) + 'a>;

impl Correction {
    /// Corrects the pixels that `mask` selects, which must be the mask that the correction was computed for.
    pub fn apply(&self, pixels: &mut Pixels, mask: &ContentMask, strength: f32, keep_brightness: bool) {
        let (quantisation_step, range) = (pixels.quantisation_step(), [0.0, mask.white_level]);
        // Clamping to the sRGB range makes a wide-gamut image match its sRGB equivalent.
        let combine = move |sample: f32, change: f32| add_clamped(sample, strength * change, range);
        let size = mask.bounds.size();
        if keep_brightness {
            let curve = fit_tone_curve(pixels, mask, self.create_row_editor(size, quantisation_step, combine));
            let combine = move |sample: f32, change: f32| curve.apply(combine(sample, change));
            pixels.edit_content_rows(mask, || self.create_row_editor(size, quantisation_step, combine));
        } else {
            pixels.edit_content_rows(mask, || self.create_row_editor(size, quantisation_step, combine));
        }
    }

    /// Returns the result in sRGB, neither clamped nor rounded.
    pub fn apply_unclamped(&self, pixels: &Pixels, mask: &ContentMask, strength: f32) -> Rgb32FImage {
        let (width, height, bounds) = (pixels.width(), pixels.height(), mask.bounds);
        let mut values = pixels.to_srgb(|value| value);
        let mut edit_row = self.create_row_editor(bounds.size(), pixels.quantisation_step(), move |sample, change| {
            sample + strength * change
        });
        for y in bounds.rows() {
            let row = &mut values[3 * width * y..][bounds.get_sample_range(3)];
            let original = row.to_vec();
            edit_row(y - bounds.start[1], row);
            mask.restore_invalid_pixels(y, &original, row, 3);
        }
        create_image_buffer(width, height, values)
    }

    /// Returns a function that sets each sample of a row to `combine(sample, change)`.
    fn create_row_editor<'a>(
        &'a self,
        size: [usize; 2],
        quantisation_step: f32,
        combine: impl Fn(f32, f32) -> f32 + Copy + 'a,
    ) -> RowEditor<'a> {
        match self {
            Self::Identity => Box::new(|_, _| {}),
            Self::Affine { map, wraps } => Box::new(map.create_row_editor(size, *wraps, quantisation_step, combine)),
            Self::Bytes(result) => create_full_resolution_editor(result, u8::to_normalised, combine),
            Self::Floats(result) => create_full_resolution_editor(result, |value| value, combine),
        }
    }
}

/// Fits the curve that gives the result of `edit_row` the mean luma of the valid `pixels`.
fn fit_tone_curve(pixels: &Pixels, mask: &ContentMask, mut edit_row: RowEditor) -> ToneCurve {
    // The curve ends one step below white, so that it rounds no highlight up to white.
    let (bounds, mut histogram) = (mask.bounds, LumaHistogram::new(mask.white_level - pixels.quantisation_step()));
    // An odd stride does not alias with a pattern of even period, such as JPEG's blocks.
    let [columns, rows] = bounds.size().map(|length| {
        let stride = length.div_ceil(BRIGHTNESS_SAMPLES_PER_AXIS) | 1;
        (stride / 2..length).step_by(stride)
    });
    let (mut row, mut result) = (vec![0.0; 3 * pixels.width()], vec![0.0; 3 * bounds.size()[0]]);
    for y in rows {
        pixels.read_row(bounds.start[1] + y, &mut row);
        let (hazy, flags) = (&row[bounds.get_sample_range(3)], mask.get_row_flags(bounds.start[1] + y));
        result.copy_from_slice(hazy);
        edit_row(y, &mut result);
        for x in columns.clone().filter(|&x| flags.is_none_or(|flags| flags[x])) {
            histogram.add_pixel(hazy.as_chunks().0[x], result.as_chunks().0[x]);
        }
    }
    histogram.fit_curve()
}

fn create_full_resolution_editor<'a, S: Copy>(
    result: &'a [S],
    normalise: impl Fn(S) -> f32 + 'a,
    combine: impl Fn(f32, f32) -> f32 + 'a,
) -> RowEditor<'a> {
    Box::new(move |y, row| {
        let result = &result[y * row.len()..];
        for (sample, &result) in row.iter_mut().zip(result) {
            // The network's input was clamped.
            *sample = combine(*sample, normalise(result) - sample.clamp(0.0, 1.0));
        }
    })
}
