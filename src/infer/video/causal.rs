//! Computes the correction of every frame of a stream from that frame and past keyframes, with no lookahead.
//!
//! Switching to each new keyframe at once would make static regions step. Instead, the frames from a keyframe onwards
//! move from the previous keyframe's predictor to its own, as a file's frames do before it. A cell that has changed
//! matches only the new keyframe, and so follows it without that lag.

use image::Rgb32FImage;

use super::alignment::Alignment;
use super::analysis::Analysis;
use super::motion::{FrameChange, NOISE_FLOOR, compute_difference_map};
use super::picture::FrameCorrection;
use super::predictor::{Keyframe, PredictorFitter, interpolate_predictor, is_occluded};
use super::selector::KeyframeSelector;
use crate::Result;

/// Fast motion adds keyframes at most this often, which bounds the network's CPU load.
const MIN_KEYFRAME_SECONDS: f64 = 0.06;
/// A frame is a keyframe if more than `MAX_DRIFTED_FRACTION` of its cells differ from the last by this squared distance.
const DRIFT_THRESHOLD: f32 = 4.0 * NOISE_FLOOR;
const MAX_DRIFTED_FRACTION: f32 = 0.25;
/// Below 1, so that a cell that matches only the earlier keyframe can still take its coefficients.
const MAX_INTERPOLATION_FRACTION: f32 = 0.98;

pub(super) struct CausalFilter<'a> {
    pub fitter: PredictorFitter<'a>,
    selector: KeyframeSelector,
    every_frame: bool,
    /// The scene's last two keyframes, or its only one.
    keyframes: Vec<Keyframe>,
    keyframe_seconds: f64,
    /// The number of frames from the last keyframe onwards, and between the last two.
    frame_count: usize,
    interval_frame_count: usize,
}

impl<'a> CausalFilter<'a> {
    pub fn new(fitter: PredictorFitter<'a>, every_frame: bool) -> Self {
        let (selector, keyframes) = (KeyframeSelector::default(), Vec::new());
        Self {
            fitter,
            selector,
            every_frame,
            keyframes,
            keyframe_seconds: 0.0,
            frame_count: 0,
            interval_frame_count: 0,
        }
    }

    pub fn fit_frame(&mut self, mut analysis: Analysis) -> Result<FrameCorrection> {
        if matches!(analysis.change, FrameChange::SceneCut) {
            self.keyframes.clear();
            self.fitter.smoother.reset();
        }
        let is_due = self.selector.add_frame(&analysis.change, analysis.seconds);
        let is_keyframe = match self.get_keyframe_pair() {
            _ if self.every_frame || analysis.is_full_resolution() => true,
            Some(_) if (analysis.seconds - self.keyframe_seconds).abs() < MIN_KEYFRAME_SECONDS => false,
            Some(keyframes) => {
                is_due
                    || has_drifted(&analysis.low_res, &keyframes[1].low_res)
                    || is_occluded(&analysis.low_res, keyframes.map(|keyframe| &keyframe.low_res))
            }
            None => true,
        };
        if is_keyframe {
            self.keyframes.drain(..self.keyframes.len().saturating_sub(1));
            self.keyframes.push(self.fitter.fit_keyframe(&mut analysis)?);
            self.selector.start_interval(analysis.seconds);
            (self.keyframe_seconds, self.interval_frame_count) =
                (analysis.seconds, std::mem::take(&mut self.frame_count));
        }
        self.frame_count += 1;
        let keyframes = self.get_keyframe_pair().expect("a scene starts with a keyframe");
        if is_keyframe && self.interval_frame_count <= 1 {
            return self.fitter.fit_correction(&analysis, keyframes[1].predictor.clone());
        }
        let fraction = (self.frame_count as f32 / self.interval_frame_count as f32).min(MAX_INTERPOLATION_FRACTION);
        self.fitter.fit_correction(&analysis, interpolate_predictor(keyframes, &analysis.low_res, fraction).0)
    }

    fn get_keyframe_pair(&self) -> Option<[&Keyframe; 2]> {
        Some([self.keyframes.first()?, self.keyframes.last()?])
    }
}

/// Whether much of `low_res` has changed gradually since `reference`, as in a fade or an exposure change. A predictor
/// multiplies such a change by its gain, so the error would grow until the next keyframe and then step back.
fn has_drifted(low_res: &Rgb32FImage, reference: &Rgb32FImage) -> bool {
    let differences = compute_difference_map(&Alignment::estimate(reference, low_res).warp_image(reference), low_res);
    let drifted_count = differences.iter().filter(|&&difference| difference > DRIFT_THRESHOLD).count();
    drifted_count as f32 > MAX_DRIFTED_FRACTION * differences.len() as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exposure_change_is_drift_and_pan_is_not() {
        let render = |left: f32, level: f32| {
            Rgb32FImage::from_fn(96, 54, |x, y| {
                [level + 0.2 * ((x as f32 + left) / 7.0).sin() + 0.2 * (y as f32 / 3.0).sin(); 3].into()
            })
        };
        for (left, level, expected) in [(0.0, 0.51, false), (5.4, 0.5, false), (0.0, 0.54, true), (3.0, 0.46, true)] {
            assert_eq!(has_drifted(&render(left, level), &render(0.0, 0.5)), expected, "left {left}, level {level}");
        }
    }
}
