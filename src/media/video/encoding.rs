//! Selection of the video encoder, its options and its input pixel format.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicBool;

use super::container::Container;
use super::filters::build_encoder_filter_options;
use super::frame::FrameFormat;
use super::probe::VideoInfo;
use super::process::{Process, create_command};
use super::timing::{Rate, select_tick_rate};
use crate::{Error, Result};

/// The warning for output that is padded because [`Encoding::keep_chroma`] is not set.
pub const PADDING_WARNING: &str = "an odd width or height is padded by one pixel, as most players require";
/// x265 rejects a smaller width or height.
const MIN_HEVC_DIMENSION: usize = 16;
/// x265 rejects more frame threads.
const MAX_X265_THREADS: usize = 16;

/// Video encoder settings.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Encoding {
    /// An ffmpeg encoder name. The default is H.264, HEVC above 8 bits, and VP9 in WebM.
    pub encoder: Option<String>,
    /// Quality on the encoder's scale: CRF, NVENC's CQ, or `-q:v`.
    pub quality: Option<f32>,
    /// The encoder's `-preset`, which trades speed for size.
    pub preset: Option<String>,
    /// Preserve 4:2:2 and 4:4:4 chroma, which few players support in H.264, HEVC, VP9 or AV1. When unset, H.264 and
    /// HEVC output is padded to an even width and height.
    pub keep_chroma: bool,
}

/// An encoder that the installed ffmpeg provides.
pub(super) struct Encoder {
    pub name: String,
    /// Whether it accepts more than 8 bits per sample.
    supports_high_bit_depth: bool,
    /// `rgb` or `bt470bg`, if the encoder supports only full-range RGB or JPEG's Y'CbCr.
    pub required_matrix: Option<&'static str>,
    /// Whether an odd width or height is padded by one pixel to allow 4:2:0.
    pub pads_to_even_size: bool,
    /// The inverse of the time base to encode with, if the encoder does not accept the input's.
    pub tick_rate: Option<Rate>,
}

impl Encoder {
    fn find(name: &str, source: &VideoInfo, stop_flag: &AtomicBool) -> Result<Option<Self>> {
        let (help, _) = Process::run(create_command("ffmpeg").arg("-h").arg(format!("encoder={name}")), stop_flag)?;
        // A codec name, such as `h264`, resolves to its first encoder.
        let name = help.lines().find_map(|line| line.strip_prefix("Encoder ")?.split(' ').next());
        let formats = help.lines().find_map(|line| line.trim().strip_prefix("Supported pixel formats:"));
        let supports_high_bit_depth =
            formats.is_none_or(|formats| ["10le", "12le", "16le", "48"].iter().any(|suffix| formats.contains(suffix)));
        let is_rgb = formats.is_some_and(|formats| formats.contains("rgb") && !formats.contains("yuv"));
        let rates = help.lines().find_map(|line| line.trim().strip_prefix("Supported framerates:"));
        let rates: Vec<_> = rates.unwrap_or_default().split(' ').filter_map(Rate::parse).collect();
        Ok(name.map(|name| {
            let required_matrix = if is_rgb { Some("rgb") } else { name.starts_with("mjpeg").then_some("bt470bg") };
            let tick_rate = select_tick_rate(name, &rates, &source.video);
            Self {
                name: name.to_owned(),
                supports_high_bit_depth,
                required_matrix,
                pads_to_even_size: false,
                tick_rate,
            }
        }))
    }

    pub fn select(
        input: &Path,
        encoding: &Encoding,
        source: &VideoInfo,
        container: Container,
        stop_flag: &AtomicBool,
    ) -> Result<Self> {
        let bit_depth = source.pixel_format.bit_depth();
        let prefers_hevc = bit_depth > 8
            && container.supports_hevc()
            && source.video.width.min(source.video.height) >= MIN_HEVC_DIMENSION;
        let names: &[&str] = match encoding.encoder.as_deref() {
            Some(name) => &[name],
            None if container.muxer == "webm" => &["libvpx-vp9"],
            None if container.muxer == "hevc" => &["libx265"],
            None if prefers_hevc => &["libx265", "libx264"],
            None => &["libx264"],
        };
        let found = names.iter().find_map(|name| Self::find(name, source, stop_flag).transpose()).transpose()?;
        match found {
            Some(encoder) if encoder.supports_high_bit_depth || bit_depth <= 8 => {
                Ok(Self { pads_to_even_size: encoder.requires_444(source) && !encoding.keep_chroma, ..encoder })
            }
            Some(Self { name, .. }) => {
                Err(Error::UnsupportedBitDepth { path: input.to_owned(), encoder: name, bit_depth })
            }
            None => Err(Error::UnknownEncoder { path: input.to_owned(), encoder: names[0].to_owned() }),
        }
    }

    /// Returns a warning for each change to the frames of `source`.
    pub fn list_warnings(&self, source: &VideoInfo) -> Vec<String> {
        let warnings =
            [(source.has_alpha(), "the alpha channel is dropped"), (self.pads_to_even_size, PADDING_WARNING)];
        warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.to_owned()).collect()
    }

    fn name_contains_any(&self, codecs: &[&str]) -> bool {
        codecs.iter().any(|codec| self.name.contains(codec))
    }

    fn is_hevc(&self) -> bool {
        self.name_contains_any(&["265", "hevc"])
    }

    fn is_h264_or_hevc(&self) -> bool {
        self.required_matrix.is_none() && (self.is_hevc() || self.name_contains_any(&["264"]))
    }

    /// H.264 and HEVC support an odd width or height only in 4:4:4.
    fn requires_444(&self, source: &VideoInfo) -> bool {
        self.is_h264_or_hevc() && (source.video.width % 2 == 1 || source.video.height % 2 == 1)
    }

    pub fn select_frame_format(&self, encoding: &Encoding, source: &VideoInfo) -> FrameFormat {
        let format = &source.pixel_format;
        let is_delivery_codec = self.is_h264_or_hevc() || self.name_contains_any(&["vpx", "vp9", "av1", "rav1e"]);
        let chroma_subsampling = match [format.log2_chroma_w, format.log2_chroma_h] {
            _ if self.requires_444(source) => [1, 1],
            _ if is_delivery_codec && !encoding.keep_chroma => [2, 2],
            [0, _] => [1, 1],
            [_, 0] => [2, 1],
            _ => [2, 2],
        };
        let bit_depth = match format.bit_depth() {
            ..=8 => 8,
            bit_depth if bit_depth <= 10 || is_delivery_codec => 10,
            11 | 12 => 12,
            _ => 16,
        };
        let (full_range, matrix) = (source.colour.full_range, source.colour.matrix);
        FrameFormat {
            chroma_subsampling,
            bit_depth,
            full_range,
            matrix,
            is_grey: format.is_grey(),
            hdr: source.colour.get_hdr_format(),
        }
    }

    /// Returns the options of the first video stream as name and value pairs, without the leading dash. A
    /// `thread_count` of 0 means one thread per core.
    pub fn build_options(
        &self,
        encoding: &Encoding,
        source: &VideoInfo,
        container: Container,
        frame_format: FrameFormat,
        thread_count: usize,
    ) -> Vec<(&'static str, String)> {
        let (quality_option, default_quality, fixed_options): (_, _, &[_]) = match self.name.as_str() {
            "libx264" | "libx264rgb" | "libx265" => ("crf", Some(18.0), &[]),
            "libvpx-vp9" | "libaom-av1" => ("crf", Some(20.0), &[("b", "0"), ("cpu-used", "4"), ("row-mt", "1")]),
            "libsvtav1" => ("crf", Some(22.0), &[]),
            // Without `b`, NVENC targets 2 Mbit/s regardless of the quality setting.
            name if name.ends_with("_nvenc") => ("cq", Some(19.0), &[("rc", "vbr"), ("b", "0")]),
            name if name.ends_with("_qsv") => ("global_quality", Some(19.0), &[]),
            "h264_videotoolbox" | "hevc_videotoolbox" => ("q", Some(70.0), &[]),
            "mpeg4" | "mpeg2video" | "mjpeg" => ("q", Some(2.0), &[]),
            _ => ("q", None, &[]),
        };
        let mut options = vec![("c", self.name.clone())];
        let mut parameters = source.hdr_metadata.build_encoder_parameters(&self.name).unwrap_or_default();
        if self.name == "libx265" {
            // `threads` sets only the number of concurrent frames. `pools` sets the number of worker threads.
            parameters.extend((thread_count > 0).then(|| format!("pools={thread_count}")));
            parameters.push("log-level=error".into());
            options.push(("x265-params", parameters.join(":")));
            options.push(("threads", thread_count.min(MAX_X265_THREADS).to_string()));
        } else {
            options.extend((!parameters.is_empty()).then(|| ("x264-params", parameters.join(":"))));
            options.push(("threads", thread_count.to_string()));
        }
        options.extend(fixed_options.iter().map(|&(name, value)| (name, value.to_owned())));
        options.extend(encoding.quality.or(default_quality).map(|quality| (quality_option, quality.to_string())));
        options.extend(encoding.preset.clone().map(|preset| ("preset", preset)));
        let conditional_options = [
            // Apple's players accept HEVC only under this tag.
            (self.is_hevc() && container.is_quicktime(), "tag", "hvc1"),
            // AVI cannot store presentation timestamps, so disable B-frames.
            (container.muxer == "avi", "bf", "0"),
            (source.field_mode.is_some() && self.name_contains_any(&["x264", "mpeg", "prores"]), "flags", "+ildct"),
        ];
        options.extend(
            conditional_options.into_iter().filter(|row| row.0).map(|(_, name, value)| (name, value.to_owned())),
        );
        options.extend(build_encoder_filter_options(source, self, frame_format));
        options
    }

    /// Returns options like [`Encoder::build_options`], with which the encoder outputs each frame at once, and a player
    /// can join a stream within 60 frames.
    pub fn build_low_latency_options(&self, encoding: &Encoding) -> Vec<(&'static str, String)> {
        let options: &[_] = match self.name.as_str() {
            "libx264" | "libx265" if encoding.preset.is_some() => &[("tune", "zerolatency")],
            "libx264" | "libx265" => &[("tune", "zerolatency"), ("preset", "veryfast")],
            "libvpx-vp9" => &[("deadline", "realtime"), ("lag-in-frames", "0")],
            _ => &[("bf", "0")],
        };
        options.iter().chain(&[("g", "60")]).map(|&(name, value)| (name, value.to_owned())).collect()
    }

    /// Applies `options` to the first video stream, and preserves its timestamps.
    pub fn add_to_command(&self, ffmpeg: &mut Command, source: &VideoInfo, options: Vec<(&str, String)>) {
        for (name, value) in options {
            ffmpeg.args([format!("-{name}:v:0"), value]);
        }
        let time_base = self.tick_rate.map_or(source.video.time_base.clone(), Rate::format_time_base);
        // Audio waits in this queue until the first frame is encoded.
        ffmpeg.args(source.build_timing_options(&time_base)).args(["-max_muxing_queue_size", "16384"]);
    }
}
