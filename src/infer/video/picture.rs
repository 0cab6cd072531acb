//! The operations that dehazing needs from a decoded frame, for Y'CbCr planes and for JPEG frames.

use image::Rgb32FImage;

use super::planes;
use super::tone_map::ToneMap;
use crate::infer::upsample::{AffineMap, ToneCurve, add_clamped};
use crate::media::video::stream::mjpeg::JpegFrame;
use crate::media::video::{Frame, HdrFormat};
use crate::media::{BarTracker, ContentMask, Pixels, Rectangle};

/// What is applied to one frame.
pub(super) struct FrameCorrection {
    pub map: AffineMap,
    /// The region that `map` covers.
    pub content: Rectangle,
    /// Whether the left and right edges of `content` are adjacent, as in 360-degree video.
    pub wraps: bool,
    /// For HDR, the conversion to the values that `map` applies to.
    pub tone_map: Option<ToneMap>,
    /// Applied after `map`, at full resolution, where it can clip no detail.
    pub brightness_curve: Option<ToneCurve>,
}

impl FrameCorrection {
    /// Returns a function that gives the result for an R'G'B' sample and its change under `map`.
    pub fn create_combiner(&self, strength: f32) -> impl Fn(f32, f32) -> f32 + Copy + use<> {
        let curve = self.brightness_curve;
        move |sample, change| {
            let result = add_clamped(sample, strength * change, [0.0, 1.0]);
            curve.map_or(result, |curve| curve.apply(result))
        }
    }
}

pub(super) trait Picture: Send {
    /// Width and height, after rotation.
    fn get_size(&self) -> [usize; 2];
    /// The presentation time.
    fn get_seconds(&self) -> f64;
    fn get_hdr_format(&self) -> Option<HdrFormat>;
    fn count_bytes(&self) -> usize;
    /// Returns the region inside the bars that `tracker` finds.
    fn find_content(&self, tracker: &mut BarTracker) -> Rectangle;
    /// Returns an R'G'B' copy of `content`, resized by area averaging and clamped to [0, 1].
    fn resize_content(&self, content: Rectangle, size: [usize; 2]) -> Rgb32FImage;
    fn apply_correction(&mut self, correction: &FrameCorrection, strength: f32);
}

impl Picture for Frame {
    fn get_size(&self) -> [usize; 2] {
        self.size
    }

    fn get_seconds(&self) -> f64 {
        self.seconds
    }

    fn get_hdr_format(&self) -> Option<HdrFormat> {
        self.hdr_format()
    }

    fn count_bytes(&self) -> usize {
        self.count_bytes()
    }

    fn find_content(&self, tracker: &mut BarTracker) -> Rectangle {
        self.find_content(tracker)
    }

    fn resize_content(&self, content: Rectangle, size: [usize; 2]) -> Rgb32FImage {
        self.resize_area(content, size)
    }

    fn apply_correction(&mut self, correction: &FrameCorrection, strength: f32) {
        match correction.tone_map {
            Some(tone_map) => tone_map.correct_frame(self, correction, strength),
            None => planes::correct_frame(self, correction, strength),
        }
    }
}

fn create_mask(pixels: &Pixels, content: Rectangle) -> ContentMask {
    let mut mask = ContentMask::select_all(pixels);
    mask.bounds = content;
    mask
}

impl Picture for JpegFrame {
    fn get_size(&self) -> [usize; 2] {
        [self.photo.pixels.width(), self.photo.pixels.height()]
    }

    fn get_seconds(&self) -> f64 {
        self.seconds
    }

    fn get_hdr_format(&self) -> Option<HdrFormat> {
        None
    }

    fn count_bytes(&self) -> usize {
        3 * self.photo.pixels.width() * self.photo.pixels.height()
    }

    fn find_content(&self, tracker: &mut BarTracker) -> Rectangle {
        self.find_content(tracker)
    }

    fn resize_content(&self, content: Rectangle, size: [usize; 2]) -> Rgb32FImage {
        let mut resized = create_mask(&self.photo.pixels, content).resize_content(&self.photo.pixels, size);
        resized.iter_mut().for_each(|value| *value = value.clamp(0.0, 1.0));
        resized
    }

    fn apply_correction(&mut self, correction: &FrameCorrection, strength: f32) {
        let FrameCorrection { map, content, wraps, .. } = correction;
        let pixels = &mut self.photo.pixels;
        let (mask, quantisation_step) = (create_mask(pixels, *content), pixels.quantisation_step());
        let combine = correction.create_combiner(strength);
        pixels.edit_content_rows(&mask, || map.create_row_editor(content.size(), *wraps, quantisation_step, combine));
    }
}
