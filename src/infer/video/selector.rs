//! Selects the keyframes, on which the network runs. It does not use the network's output, so it can run ahead of it.

use super::motion::FrameChange;

/// A frame is a keyframe once this time, this number of frames or this much motion has accumulated since the last.
pub(super) const SECONDS_PER_KEYFRAME: f64 = 0.39;
pub(super) const MAX_FRAMES_PER_KEYFRAME: usize = 12;
const MOTION_PER_KEYFRAME: f32 = 0.12;

/// The state since the last keyframe.
#[derive(Default)]
pub(super) struct KeyframeSelector {
    keyframe_seconds: Option<f64>,
    frame_count: usize,
    motion: f32,
}

impl KeyframeSelector {
    /// Adds the next frame, at time `seconds`, and returns whether a keyframe is due.
    pub fn add_frame(&mut self, change: &FrameChange, seconds: f64) -> bool {
        match change {
            FrameChange::Motion(motion) => self.motion += motion,
            FrameChange::SceneCut => self.keyframe_seconds = None,
        }
        self.frame_count += 1;
        self.keyframe_seconds.is_none_or(|previous| seconds - previous >= SECONDS_PER_KEYFRAME)
            || self.frame_count >= MAX_FRAMES_PER_KEYFRAME
            || self.motion >= MOTION_PER_KEYFRAME
    }

    /// Records that the latest frame, at time `seconds`, is a keyframe.
    pub fn start_interval(&mut self, seconds: f64) {
        *self = Self { keyframe_seconds: Some(seconds), ..Self::default() };
    }
}
