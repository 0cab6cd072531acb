//! The video options of `infer`, and the display of a video's progress.

use crate::infer::video::ClipOptions;
use crate::media::video::Encoding;
use indicatif::ProgressBar;

use super::output::Logger;

const PERCENT_BAR_LENGTH: u64 = 100;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Video")]
pub struct VideoArgs {
    /// An ffmpeg encoder, such as h264_nvenc or prores_ks [default: libx264; libx265 for 10 bits; libvpx-vp9 in .webm]
    #[arg(long, value_name = "NAME")]
    encoder: Option<String>,
    /// The encoder's CRF, CQ or -q:v; for most encoders, lower is better [default: 18 for libx264 and libx265]
    #[arg(long, visible_alias = "crf", value_name = "Q", value_parser = |text: &str| parse_bounded_number(text, 255.0))]
    video_quality: Option<f32>,
    /// The encoder's speed preset, such as veryfast or p4
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
    /// Keep 4:2:2 and 4:4:4 chroma, and odd dimensions in H.264 or HEVC, which fewer players support
    #[arg(long)]
    keep_chroma: bool,
    /// The time constant of temporal smoothing; 0 disables it
    #[arg(long, value_name = "SECONDS", default_value_t = ClipOptions::DEFAULT_SMOOTHING)]
    #[arg(value_parser = |text: &str| parse_bounded_number(text, ClipOptions::MAX_SMOOTHING))]
    smoothing: f32,
    /// Run the network on every frame, instead of on keyframes, whose rate depends on the motion
    #[arg(long)]
    every_frame: bool,
    /// Ignore decode errors, and keep the decodable frames of a corrupt video
    #[arg(long)]
    salvage: bool,
}

impl VideoArgs {
    pub fn to_options(&self) -> ClipOptions {
        let Self { encoder, video_quality, preset, keep_chroma, smoothing, every_frame, salvage } = self.clone();
        let encoding = Encoding { encoder, quality: video_quality, preset, keep_chroma };
        ClipOptions { encoding, smoothing, every_frame, salvage }
    }
}

/// Shows a single video's progress as a percentage bar. With several inputs, it is the message of the file count's bar.
pub fn show_progress(bar: &mut ProgressBar, logger: Logger, is_single: bool, frame_count: u64, fraction: Option<f64>) {
    let percent = fraction.map(|fraction| (fraction * PERCENT_BAR_LENGTH as f64) as u64);
    if is_single && bar.length() != Some(PERCENT_BAR_LENGTH) {
        *bar = logger.create_progress_bar(PERCENT_BAR_LENGTH);
    }
    match percent {
        Some(percent) if !is_single => return bar.set_message(format!("frame {frame_count} ({percent}%)")),
        Some(percent) => bar.set_position(percent),
        None => {}
    }
    bar.set_message(format!("frame {frame_count}"));
}

fn parse_bounded_number(text: &str, max: f32) -> Result<f32, String> {
    let number = text.parse().ok().filter(|number| (0.0..=max).contains(number));
    number.ok_or_else(|| format!("expected a number from 0 to {max}"))
}
