//! Computes the correction of every frame of a file: from the network for a keyframe, and by interpolation between
//! keyframes.

use super::analysis::Analysis;
use super::motion::FrameChange;
use super::picture::FrameCorrection;
use super::predictor::{Keyframe, OCCLUSION_THRESHOLD, PredictorFitter, interpolate_predictor, is_occluded};
use super::smoother::lerp_coefficients;
use crate::Result;
use crate::media::video::Frame;

/// An interval of at least this many frames is halved if its middle frame matches neither end.
const MIN_SPLIT_FRAME_COUNT: usize = 6;

pub(super) struct KeyframeInterpolator<'a> {
    pub fitter: PredictorFitter<'a>,
    previous_keyframe: Option<Keyframe>,
    /// The frames since the previous keyframe.
    pending_frames: Vec<(Frame, Analysis)>,
}

impl<'a> KeyframeInterpolator<'a> {
    pub fn new(fitter: PredictorFitter<'a>) -> Self {
        Self { fitter, previous_keyframe: None, pending_frames: Vec::new() }
    }

    /// Adds the next frame, and passes the frames whose corrections are now known to `emit`, in order.
    pub fn push(
        &mut self,
        frame: Frame,
        analysis: Analysis,
        emit: &mut impl FnMut(Frame, FrameCorrection),
    ) -> Result<()> {
        if matches!(analysis.change, FrameChange::SceneCut) {
            self.flush(emit)?;
            self.previous_keyframe = None;
            self.fitter.smoother.reset();
        }
        let is_keyframe = analysis.is_keyframe;
        self.pending_frames.push((frame, analysis));
        if is_keyframe { self.flush(emit) } else { Ok(()) }
    }

    /// Makes the latest frame a keyframe, and passes every pending frame to `emit`.
    pub fn flush(&mut self, emit: &mut impl FnMut(Frame, FrameCorrection)) -> Result<()> {
        let frame_count = self.pending_frames.len();
        if frame_count >= MIN_SPLIT_FRAME_COUNT
            && let Some(earlier) = &self.previous_keyframe
            && let [middle, latest] =
                [frame_count / 2, frame_count].map(|count| &self.pending_frames[count - 1].1.low_res)
            && is_occluded(middle, [&earlier.low_res, latest])
        {
            let second_half = self.pending_frames.split_off(frame_count / 2);
            self.flush(emit)?;
            self.pending_frames = second_half;
            return self.flush(emit);
        }
        let Some((latest_frame, mut latest)) = self.pending_frames.pop() else { return Ok(()) };
        let (keyframe, step_count) = (self.fitter.fit_keyframe(&mut latest)?, self.pending_frames.len() + 1);
        for (step, (frame, mut analysis)) in (1..).zip(self.pending_frames.drain(..)) {
            let keyframes = [self.previous_keyframe.as_ref().expect("a scene starts with a keyframe"), &keyframe];
            let (mut predictor, occlusion_errors) =
                interpolate_predictor(keyframes, &analysis.low_res, step as f32 / step_count as f32);
            if let Some(errors) = occlusion_errors {
                let (direct, _) = self.fitter.run_network(&mut analysis)?;
                for ((cell, direct), error) in predictor.cells.iter_mut().zip(&direct.cells).zip(errors) {
                    *cell = lerp_coefficients(cell, direct, (error / OCCLUSION_THRESHOLD).min(1.0));
                }
            }
            emit(frame, self.fitter.fit_correction(&analysis, predictor)?);
        }
        emit(latest_frame, self.fitter.fit_correction(&latest, keyframe.predictor.clone())?);
        self.previous_keyframe = Some(keyframe);
        Ok(())
    }
}
