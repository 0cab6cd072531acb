//! Dehazes HDR frames with an SDR model. The correction is estimated on a tone-mapped copy, and the change that it
//! makes to that copy is added to the frame's own levels. Highlights are never compressed.

use image::Rgb32FImage;

use super::picture::FrameCorrection;
use crate::interpolation::lerp;
use crate::media::video::{Frame, HdrFormat, RowGroup};

/// This quantile of the pixels' brightest channels is exposed to at most `SCENE_LEVEL`. HDR cameras record a hazy sky
/// far above reference white, where the tone curve would leave the network no contrast to work on.
const SCENE_QUANTILE: f32 = 0.9;
const SCENE_LEVEL: f32 = 0.9;
/// The extended level of 1000 cd/m². Anything brighter is a highlight, however large it is.
const MAX_WHITE_LEVEL: f32 = 1.94;
/// The time constant of the exposure, in seconds.
const EXPOSURE_SECONDS: f64 = 1.0;
/// Above this exposed level, the tone curve approaches 1 asymptotically.
const KNEE: f32 = 0.85;
/// The change fades out between white and this exposed level, which is 2.6 times as luminous.
const UNCHANGED_LEVEL: f32 = 1.5;

#[derive(Clone, Copy)]
pub(super) struct ToneMap {
    pub format: HdrFormat,
    /// The extended level that is exposed to 1. It is at least reference white.
    white_level: f32,
    seconds: f64,
}

#[inline]
fn compress_highlight(level: f32) -> f32 {
    let excess = (level - KNEE).max(0.0);
    level - excess + excess * (1.0 - KNEE) / (excess + (1.0 - KNEE))
}

impl ToneMap {
    /// Selects the exposure for the HDR `signals` of the frame at time `seconds`. `previous` is that of the scene's
    /// previous frame.
    pub fn fit(format: HdrFormat, signals: &Rgb32FImage, seconds: f64, previous: Option<Self>) -> Self {
        let mut peaks: Vec<_> = signals.pixels().map(|pixel| pixel.0.into_iter().fold(0.0, f32::max)).collect();
        let index = (SCENE_QUANTILE * (peaks.len() - 1) as f32) as usize;
        let scene_level = format.get_curve().to_level(*peaks.select_nth_unstable_by(index, f32::total_cmp).1);
        let target = (scene_level / SCENE_LEVEL).clamp(1.0, MAX_WHITE_LEVEL);
        let white_level = previous.map_or(target, |previous| {
            lerp(target, previous.white_level, (-(seconds - previous.seconds).abs() / EXPOSURE_SECONDS).exp() as f32)
        });
        Self { format, white_level, seconds }
    }

    /// Converts HDR `signals` to SDR values in [0, 1], with unchanged primaries.
    pub fn apply(self, signals: &mut Rgb32FImage) {
        let curve = self.format.get_curve();
        signals.iter_mut().for_each(|value| *value = compress_highlight(curve.to_level(*value) / self.white_level));
    }

    pub fn correct_frame(self, frame: &mut Frame, correction: &FrameCorrection, strength: f32) {
        let FrameCorrection { map, content, wraps, .. } = correction;
        let (matrix, curve, exposure) = (frame.matrix(), self.format.get_curve(), self.white_level.recip());
        let chroma_content = frame.compute_planes(*content)[1].content;
        let combine = correction.create_combiner(strength);
        let get_sdr_change = move |value, change| combine(value, change) - value;
        frame.edit_rows(|| {
            // The steps of an HDR signal are uneven on the SDR scale, so there is no quantisation step to allow for.
            let mut replace_with_change = map.create_row_editor(content.size(), *wraps, 0.0, get_sdr_change);
            let [mut signals, mut levels, mut changes] = [(); 3].map(|()| vec![0.0; 3 * content.size()[0]]);
            let (mut chroma, mut chroma_changes, mut means) = (<[_; 2]>::default(), [vec![], vec![]], Vec::new());
            move |group: &mut RowGroup| {
                group.upsample_chroma(&mut chroma);
                for values in &mut chroma_changes {
                    values.clear();
                    values.resize(group.luma.len(), 0.0);
                }
                for (row, luma) in group.luma.chunks_mut(group.luma_width).enumerate() {
                    let (y, columns) = (group.luma_y + row, content.columns());
                    if !content.rows().contains(&y) {
                        continue;
                    }
                    let (luma, [cb, cr]) =
                        (&mut luma[columns.clone()], chroma.each_ref().map(|row| &row[columns.clone()]));
                    for (((pixel, &luma), &cb), &cr) in signals.as_chunks_mut().0.iter_mut().zip(&*luma).zip(cb).zip(cr)
                    {
                        *pixel = matrix.to_rgb([luma, cb, cr]).map(|signal| signal.clamp(0.0, 1.0));
                    }
                    levels
                        .iter_mut()
                        .zip(&signals)
                        .for_each(|(level, &signal)| *level = curve.to_level(signal) * exposure);
                    changes.iter_mut().zip(&levels).for_each(|(value, &level)| *value = compress_highlight(level));
                    replace_with_change(y - content.start[1], &mut changes);
                    for (change, level) in changes.iter_mut().zip(&levels) {
                        let weight = ((UNCHANGED_LEVEL - level) * (UNCHANGED_LEVEL - 1.0).recip()).clamp(0.0, 1.0);
                        *change = (level + weight * *change) * self.white_level;
                    }
                    changes
                        .iter_mut()
                        .zip(&signals)
                        .for_each(|(value, signal)| *value = curve.to_signal(*value) - signal);
                    let [cb, cr] =
                        chroma_changes.each_mut().map(|rows| &mut rows[row * group.luma_width..][columns.clone()]);
                    for (((&change, luma), cb), cr) in changes.as_chunks().0.iter().zip(luma).zip(cb).zip(cr) {
                        let change = matrix.to_ycbcr(change);
                        (*luma, *cb, *cr) = (*luma + change[0], change[1], change[2]);
                    }
                }
                if chroma_content.rows().contains(&group.chroma_y) {
                    for (index, changes) in chroma_changes.iter().enumerate() {
                        group.downsample_to_chroma(changes, &mut means);
                        chroma_content.columns().for_each(|x| group.chroma[index][x] += means[x]);
                    }
                }
            }
        });
    }
}
