//! Conversion to 8 bits of images that may hold 8 to 14 bits of data in 16-bit samples.

use image::RgbImage;

use crate::media::{ContentMask, IntegerSample, Pixels, create_image_buffer};

/// The largest white level that `infer` detects in any of `images`, except in 8-bit sRGB ones, whose range is known.
/// Images of one scene must share it, or a dark one would be scaled more than the others.
pub(super) fn detect_white_level<'a>(images: impl IntoIterator<Item = &'a Pixels>) -> f32 {
    let levels =
        images.into_iter().filter(|pixels| !pixels.is_srgb8()).map(|pixels| ContentMask::detect(pixels).white_level);
    levels.reduce(f32::max).unwrap_or(1.0)
}

/// Converts to 8-bit sRGB in which `white_level` is 255. `pixels` that are in that format already are unchanged.
pub(super) fn convert_to_rgb8(pixels: Pixels, white_level: f32) -> RgbImage {
    if white_level == 1.0 || pixels.is_srgb8() {
        return pixels.into_rgb8();
    }
    create_image_buffer(
        pixels.width(),
        pixels.height(),
        pixels.to_srgb(|value| u8::from_normalised(value / white_level)),
    )
}
