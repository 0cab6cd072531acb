//! Reduces each frame to what the network and the temporal filters need: its scene content at the working size.

use std::borrow::Cow;

use image::Rgb32FImage;

use super::motion::{FrameChange, SceneCutDetector};
use super::picture::Picture;
use super::tone_map::ToneMap;
use crate::infer::Dehazer;
use crate::infer::conditioning::Conditioning;
use crate::infer::dehazer::get_image_size;
use crate::media::{BarTracker, Rectangle};

pub(super) struct Analysis {
    pub seconds: f64,
    /// The region inside any bars.
    pub content: Rectangle,
    /// The content at the working size. HDR is tone-mapped, and keeps its primaries.
    pub low_res: Rgb32FImage,
    pub tone_map: Option<ToneMap>,
    pub conditioning: Conditioning,
    pub change: FrameChange,
    /// Whether the frame is known in advance to be a keyframe.
    pub is_keyframe: bool,
    /// The network's output for [`Analysis::create_network_input`], if it was computed in a batch.
    pub network_output: Option<Vec<f32>>,
}

impl Analysis {
    /// Whether the network runs on the frame without downsampling.
    pub fn is_full_resolution(&self) -> bool {
        get_image_size(&self.low_res) == self.content.size()
    }

    /// Returns the conditioned image. HDR gets BT.709 primaries: in its own, the network would take it for hazier.
    pub fn create_network_input(&self) -> Cow<'_, Rgb32FImage> {
        let mut input = self.conditioning.create_input(&self.low_res);
        if let Some(ToneMap { format, .. }) = self.tone_map {
            input.to_mut().pixels_mut().for_each(|pixel| pixel.0 = format.convert_to_bt709(pixel.0));
        }
        input
    }

    /// Converts the network's `output` into the result for `conditioned`, which has the frame's primaries.
    pub fn restore_primaries(&self, conditioned: &Rgb32FImage, mut output: Vec<f32>) -> Vec<f32> {
        if let Some(ToneMap { format, .. }) = self.tone_map {
            for (result, hazy) in output.as_chunks_mut().0.iter_mut().zip(conditioned.pixels()) {
                // A colour outside BT.709 gets the change of its clipped value.
                let [before, after] =
                    [format.convert_to_bt709(hazy.0), *result].map(|rgb| format.convert_from_bt709(rgb));
                *result = std::array::from_fn(|channel| hazy[channel] + after[channel] - before[channel]);
            }
        }
        output
    }
}

pub(super) struct FrameAnalyser<'a> {
    dehazer: &'a Dehazer,
    is_equirectangular: bool,
    bar_tracker: BarTracker,
    cut_detector: SceneCutDetector,
    /// These describe the previous frame.
    size: [usize; 2],
    content: Rectangle,
    tone_map: Option<ToneMap>,
}

impl<'a> FrameAnalyser<'a> {
    pub fn new(dehazer: &'a Dehazer, is_equirectangular: bool) -> Self {
        let (bar_tracker, cut_detector, size, content, tone_map) = Default::default();
        Self { dehazer, is_equirectangular, bar_tracker, cut_detector, size, content, tone_map }
    }

    pub fn analyse_frame(&mut self, frame: &impl Picture) -> Analysis {
        if std::mem::replace(&mut self.size, frame.get_size()) != self.size {
            self.bar_tracker = BarTracker::default();
        }
        let (content, seconds) = (frame.find_content(&mut self.bar_tracker), frame.get_seconds());
        if std::mem::replace(&mut self.content, content) != content {
            // Maps of different regions cannot be combined, so this frame starts a scene.
            self.cut_detector = SceneCutDetector::default();
        }
        let size @ [width, height] = content.size();
        let mut low_res =
            frame.resize_content(content, self.dehazer.compute_working_size(width, height).unwrap_or(size));
        let change = self.cut_detector.classify_frame(&low_res);
        let previous_tone_map = self.tone_map.filter(|_| change != FrameChange::SceneCut);
        self.tone_map = frame.get_hdr_format().map(|format| ToneMap::fit(format, &low_res, seconds, previous_tone_map));
        self.tone_map.inspect(|tone_map| tone_map.apply(&mut low_res));
        let conditioning = Conditioning {
            gain: self.dehazer.select_exposure_gain(&low_res, |value| value),
            wraps: self.is_equirectangular && width == self.size[0],
        };
        let tone_map = self.tone_map;
        Analysis { seconds, content, low_res, tone_map, conditioning, change, is_keyframe: false, network_output: None }
    }
}
