//! The comparison image: the input and each stage's result, side by side.

use image::RgbImage;

use crate::Result;
use crate::infer::Dehazer;
use crate::media::Pixels;
use crate::panel_grid::{Panel, render_panel_grid};

const MAX_PANEL_SIZE: usize = 960;
const MAX_COLUMNS: usize = 4;
/// Wide enough for the longest label.
const MIN_PANEL_WIDTH: u32 = 140;

impl Dehazer {
    /// Renders labelled sRGB panels of `hazy` and of every stage's result.
    pub(crate) fn render_comparison(&self, hazy: &Pixels) -> Result<RgbImage> {
        let stages = self.map_stages(hazy, |result| Panel::new(&result, MAX_PANEL_SIZE))?;
        let (mut panels, stage_count) =
            (vec![Panel::new(hazy, MAX_PANEL_SIZE).with_label_line("before")], stages.len());
        panels.extend((1..).zip(stages).map(|(stage, panel)| {
            panel.with_label_line(if stage == stage_count {
                format!("after (stage {stage})")
            } else {
                format!("stage {stage}")
            })
        }));
        Ok(render_panel_grid(&panels, panels.len().min(MAX_COLUMNS), MIN_PANEL_WIDTH))
    }
}
