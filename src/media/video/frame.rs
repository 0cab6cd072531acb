//! A video frame as three Y'CbCr planes.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use image::Rgb32FImage;

use super::hdr::HdrFormat;
use super::rows::{RowGroup, edit_row_groups};
use crate::media::resize::SeparableFilter;
use crate::media::sample::{IntegerSample, create_image_buffer};
use crate::media::{BarTracker, Rectangle};

/// 16384x8192, which is four times an 8K frame.
const MAX_PIXELS: usize = 1 << 27;

pub(super) fn check_frame_size([width, height]: [usize; 2]) -> Result<(), String> {
    if (1..=MAX_PIXELS).contains(&width.saturating_mul(height)) {
        return Ok(());
    }
    Err(format!("frames of {width}x{height} are outside the limits of 1 to {MAX_PIXELS} pixels"))
}

/// The luma coefficients Kr and Kb.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ColourMatrix {
    red: f32,
    blue: f32,
}

impl ColourMatrix {
    /// Looks up ffmpeg's matrix `name`. The coefficients are from ITU-T H.273.
    pub(super) fn from_name(name: &str) -> Option<Self> {
        let (red, blue) = match name {
            "bt709" => (0.2126, 0.0722),
            "bt470bg" | "smpte170m" => (0.299, 0.114),
            "bt2020nc" => (0.2627, 0.0593),
            "smpte240m" => (0.212, 0.087),
            "fcc" => (0.30, 0.11),
            _ => return None,
        };
        Some(Self { red, blue })
    }

    /// Returns the name of the matrix that players assume for untagged video.
    pub(super) fn get_default_name([width, height]: [usize; 2]) -> &'static str {
        if width >= 1280 || height > 576 { "bt709" } else { "smpte170m" }
    }

    #[inline]
    pub fn to_ycbcr(self, [red, green, blue]: [f32; 3]) -> [f32; 3] {
        let luma = green + self.red * (red - green) + self.blue * (blue - green);
        [luma, (blue - luma) * (0.5 / (1.0 - self.blue)), (red - luma) * (0.5 / (1.0 - self.red))]
    }

    #[inline]
    pub fn to_rgb(self, [luma, cb, cr]: [f32; 3]) -> [f32; 3] {
        let (red_difference, blue_difference) = (2.0 * (1.0 - self.red) * cr, 2.0 * (1.0 - self.blue) * cb);
        let green_difference =
            -(self.red * red_difference + self.blue * blue_difference) * (1.0 - self.red - self.blue).recip();
        [luma + red_difference, luma + green_difference, luma + blue_difference]
    }
}

/// The sample format of a frame.
#[derive(Clone, Copy, Debug)]
pub(super) struct FrameFormat {
    /// The horizontal and vertical subsampling factors.
    pub chroma_subsampling: [usize; 2],
    pub bit_depth: u32,
    pub full_range: bool,
    pub matrix: ColourMatrix,
    /// Whether the chroma planes are neutral. If so, they are not edited.
    pub is_grey: bool,
    pub hdr: Option<HdrFormat>,
}

impl FrameFormat {
    /// ffmpeg's name for this format, in native byte order.
    pub fn pixel_format(self) -> String {
        let chroma = match self.chroma_subsampling {
            [1, _] => "444",
            [_, 1] => "422",
            _ => "420",
        };
        if self.bit_depth == 8 { format!("yuv{chroma}p") } else { format!("yuv{chroma}p{}", self.bit_depth) }
    }

    fn compute_planes(self, size: [usize; 2], content: Rectangle) -> [Plane; 3] {
        let (max_code, scale) = (((1 << self.bit_depth) - 1) as f32, (1 << (self.bit_depth - 8)) as f32);
        let mut next_sample = 0;
        [0, 1, 2].map(|index| {
            let (zero_code, code_range) = match (index, self.full_range) {
                (0, true) => (0.0, max_code),
                (0, false) => (16.0 * scale, 219.0 * scale),
                (_, true) => (128.0 * scale, max_code),
                (_, false) => (128.0 * scale, 224.0 * scale),
            };
            let subsampling = if index == 0 { [1, 1] } else { self.chroma_subsampling };
            // A chroma sample that a bar shares with the content belongs to the bar.
            let start = [0, 1].map(|axis| content.start[axis].div_ceil(subsampling[axis]));
            let end = [0, 1].map(|axis| match content.end[axis] {
                end if end == size[axis] => end.div_ceil(subsampling[axis]),
                end => end / subsampling[axis],
            });
            let [width, height] = [0, 1].map(|axis| size[axis].div_ceil(subsampling[axis]));
            let first_sample = next_sample;
            next_sample += width * height;
            Plane {
                index,
                first_sample,
                content: Rectangle { start, end },
                subsampling,
                width,
                height,
                zero_code,
                code_range,
                max_code,
            }
        })
    }

    pub fn frame_bytes(self, size: [usize; 2]) -> usize {
        self.compute_planes(size, Rectangle::from_size(size))[2].sample_range().end
            * self.bit_depth.div_ceil(8) as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plane {
    /// 0 for Y', 1 for Cb, 2 for Cr.
    index: usize,
    /// The samples that are scene content.
    pub content: Rectangle,
    /// The index of this plane's first sample in the frame.
    first_sample: usize,
    pub(super) width: usize,
    height: usize,
    pub(super) subsampling: [usize; 2],
    /// A sample's normalised value is `(code - zero_code) / code_range`.
    pub(super) zero_code: f32,
    pub(super) code_range: f32,
    pub(super) max_code: f32,
}

impl Plane {
    /// The difference between adjacent sample values, in normalised units.
    pub fn quantisation_step(&self) -> f32 {
        1.0 / self.code_range
    }

    /// The minimum and maximum normalised values of a displayable colour.
    pub fn valid_range(&self) -> [f32; 2] {
        if self.index == 0 { [0.0, 1.0] } else { [-0.5, 0.5] }
    }

    pub(super) fn sample_range(&self) -> Range<usize> {
        self.first_sample..self.first_sample + self.width * self.height
    }

    /// Returns the normalised content, resized by area averaging.
    fn resize_area<S: IntegerSample>(&self, samples: &[S], [width, height]: [usize; 2]) -> Vec<f32> {
        let filter = SeparableFilter::from_areas(self.content.size(), [width, height]);
        let (mut resized, mut sums) = (vec![0.0; width * height], Vec::new());
        let level = Level::new();
        for y in 0..height {
            filter.compute_row::<1>(y, &mut sums, &mut resized[y * width..][..width], |source_y, weight, sums| {
                let row = &samples[(self.content.start[1] + source_y) * self.width..][self.content.columns()];
                dispatch!(level, _ => accumulate_row(row, weight, sums));
            });
        }
        let quantisation_step = self.quantisation_step();
        resized.iter_mut().for_each(|code| *code = (*code - self.zero_code) * quantisation_step);
        resized
    }
}

#[inline(always)]
fn accumulate_row<S: IntegerSample>(row: &[S], weight: f32, sums: &mut [f32]) {
    for (sum, &sample) in sums.iter_mut().zip(row) {
        *sum += weight * sample.into();
    }
}

pub(crate) struct Frame {
    /// Width and height, after rotation.
    pub size: [usize; 2],
    pub seconds: f64,
    /// The presentation timestamp in the stream's time base. `seconds` is derived from it.
    pub(super) pts: u64,
    frame_format: FrameFormat,
    /// Stored as `u16` to align high-bit-depth samples. 8-bit samples are packed two per word.
    words: Vec<u16>,
}

impl Frame {
    pub(super) fn zeroed(size: [usize; 2], frame_format: FrameFormat, pts: u64, seconds: f64) -> Self {
        Self { size, seconds, pts, frame_format, words: vec![0; frame_format.frame_bytes(size).div_ceil(2)] }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.frame_format.frame_bytes(self.size)]
    }

    /// The bytes of the planes that are edited: only luma if the frame is grey.
    pub(super) fn edited_bytes_mut(&mut self) -> &mut [u8] {
        let luma_bytes = self.size[0] * self.size[1] * self.frame_format.bit_depth.div_ceil(8) as usize;
        if self.frame_format.is_grey { &mut self.bytes_mut()[..luma_bytes] } else { self.bytes_mut() }
    }

    /// Sets both chroma planes to neutral, and the luma plane to mid-grey.
    pub(super) fn fill_neutral_chroma(&mut self) {
        let bit_depth = self.frame_format.bit_depth;
        self.words.fill(if bit_depth == 8 { 0x8080 } else { 1 << (bit_depth - 1) });
    }

    pub fn count_bytes(&self) -> usize {
        self.frame_format.frame_bytes(self.size)
    }

    pub fn hdr_format(&self) -> Option<HdrFormat> {
        self.frame_format.hdr
    }

    /// Returns the layouts of Y', Cb and Cr, for a frame whose scene content is the luma samples in `content`.
    pub fn compute_planes(&self, content: Rectangle) -> [Plane; 3] {
        self.frame_format.compute_planes(self.size, content)
    }

    pub fn matrix(&self) -> ColourMatrix {
        self.frame_format.matrix
    }

    /// Returns the region inside the bars that `tracker` finds.
    pub fn find_content(&self, tracker: &mut BarTracker) -> Rectangle {
        let planes = self.compute_planes(Rectangle::from_size(self.size));
        let read_pixel = |[x, y]: [usize; 2]| {
            self.matrix().to_rgb(planes.each_ref().map(|plane| {
                let index = plane.first_sample + y / plane.subsampling[1] * plane.width + x / plane.subsampling[0];
                let code = match self.frame_format.bit_depth {
                    8 => f32::from(bytemuck::cast_slice::<u16, u8>(&self.words)[index]),
                    _ => f32::from(self.words[index]),
                };
                (code - plane.zero_code) * plane.quantisation_step()
            }))
        };
        tracker.find_content(self.size, &read_pixel)
    }

    /// Returns an R'G'B' copy of `content`, resized by area averaging and clamped to [0, 1].
    pub fn resize_area(&self, content: Rectangle, size: [usize; 2]) -> Rgb32FImage {
        let [luma, cb, cr] = self.compute_planes(content).map(|plane| {
            let range = plane.sample_range();
            match self.frame_format.bit_depth {
                8 => plane.resize_area::<u8>(&bytemuck::cast_slice(&self.words)[range], size),
                _ => plane.resize_area(&self.words[range], size),
            }
        });
        let pixels = luma.iter().zip(cb).zip(cr).map(|((&luma, cb), cr)| self.matrix().to_rgb([luma, cb, cr]));
        let pixels: Vec<_> = pixels.map(|pixel| pixel.map(|value| value.clamp(0.0, 1.0))).collect();
        create_image_buffer(size[0], size[1], pixels.into_flattened())
    }

    /// Edits the frame in place. Each task calls `create_editor` once, and passes it consecutive row groups in order.
    pub fn edit_rows<E: FnMut(&mut RowGroup)>(&mut self, create_editor: impl Fn() -> E + Sync) {
        let planes = self.compute_planes(Rectangle::from_size(self.size));
        let plane_count = if self.frame_format.is_grey { 1 } else { 3 };
        match self.frame_format.bit_depth {
            8 => {
                edit_row_groups::<u8, E>(planes, plane_count, bytemuck::cast_slice_mut(&mut self.words), create_editor)
            }
            _ => edit_row_groups(planes, plane_count, &mut self.words, create_editor),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn bt709_red_colour_bar_converts_to_75_percent_red() {
        let matrix = ColourMatrix::from_name("bt709").unwrap();
        let frame_format = FrameFormat {
            chroma_subsampling: [1, 1],
            bit_depth: 10,
            full_range: false,
            matrix,
            is_grey: false,
            hdr: None,
        };
        let frame = Frame { words: vec![204, 435, 848], ..Frame::zeroed([1, 1], frame_format, 0, 0.0) };
        let rgb = frame.resize_area(Rectangle::from_size([1, 1]), [1, 1]).into_raw();
        assert!(rgb.iter().zip([0.75, 0.0, 0.0]).all(|(actual, expected)| (actual - expected).abs() < 2e-3), "{rgb:?}");
    }

    #[test]
    fn planes_are_resampled_to_co_sited_values_at_odd_size() {
        let matrix = ColourMatrix::from_name("bt709").unwrap();
        let frame_format = FrameFormat {
            chroma_subsampling: [2, 2],
            bit_depth: 10,
            full_range: true,
            matrix,
            is_grey: false,
            hdr: None,
        };
        let words = [&[0, 4, 8, 12, 16, 20, 24, 28, 32][..], &[512; 4], &[513, 514, 515, 516]].concat();
        let mut frame = Frame { words, ..Frame::zeroed([3, 3], frame_format, 0, 0.0) };
        // Y' receives Cr, Cb receives Y', and Cr receives Cb.
        let rotate_planes = |group: &mut RowGroup| {
            let (mut upsampled, mut mean_luma) = (Default::default(), Vec::new());
            group.upsample_chroma(&mut upsampled);
            group.downsample_to_chroma(&group.luma, &mut mean_luma);
            group.luma.chunks_mut(3).for_each(|row| row.copy_from_slice(&upsampled[1][..3]));
            group.chroma = [mean_luma, group.chroma[0].clone()];
        };
        frame.edit_rows(|| rotate_planes);
        assert_eq!(frame.words, [&[1, 1, 2, 1, 1, 2, 3, 3, 4][..], &[520, 526, 538, 544], &[512; 4]].concat());
    }

    #[test]
    fn identity_edit_preserves_every_sample() {
        let mut random = Random::new(&[3]);
        for case in 0..48 {
            let frame_format = FrameFormat {
                chroma_subsampling: [[1, 1], [2, 1], [2, 2]][case % 3],
                bit_depth: [8, 10, 12, 16][case % 4],
                full_range: case >= 24,
                matrix: ColourMatrix::from_name("bt709").unwrap(),
                is_grey: false,
                hdr: None,
            };
            let mut frame =
                Frame::zeroed([1 + random.sample_index(20), 1 + random.sample_index(20)], frame_format, 0, 0.0);
            let code_count = if frame_format.bit_depth == 8 { 1 << 16 } else { 1 << frame_format.bit_depth };
            frame.words.fill_with(|| random.sample_index(code_count) as u16);
            let before = frame.words.clone();
            frame.edit_rows(|| |_: &mut RowGroup| {});
            assert_eq!(frame.words, before, "{frame_format:?}");
        }
    }
}
