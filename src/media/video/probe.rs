//! Video properties from `ffprobe`, and rejection of unsupported inputs.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicBool;

use serde::Deserialize;

use super::frame::{ColourMatrix, check_frame_size};
use super::hdr::{HdrFormat, StaticMetadata};
use super::process::{Process, ProcessOutput, add_input, create_command};
use super::stream_info::{PixelFormat, SideData, Stream, Tags, find_tag, parse_ratio};
use crate::{Error, FileContext, Result};

/// The libavformat version of ffmpeg 5.1, in which `-fps_mode` replaced `-vsync`.
const FPS_MODE_MIN_VERSION: [u32; 2] = [59, 27];

/// Parts of the names of side data that raw frames do not carry to the encoder, each with its description.
const BITSTREAM_METADATA: [(&str, &str); 5] = [
    ("Closed Captions", "closed captions"),
    ("DOVI", "Dolby Vision"),
    ("Dolby Vision", "Dolby Vision"),
    ("HDR10+", "HDR10+"),
    ("Vivid", "HDR Vivid"),
];

/// Adds the input to an ffprobe command, runs it, and returns its standard output, exit status and log.
type ProbeRunner<'a> = &'a mut dyn FnMut(&mut Command) -> Result<(String, ProcessOutput)>;

#[derive(Deserialize)]
struct ProbeReport {
    library_versions: Vec<LibraryVersion>,
    pixel_formats: Vec<PixelFormat>,
    streams: Vec<Stream>,
    format: ProbeFormat,
}

#[derive(Deserialize)]
struct MetadataReport {
    streams: Vec<Stream>,
    format: ProbeFormat,
}

#[derive(Deserialize)]
struct FrameReport {
    frames: Vec<FrameProperties>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FrameProperties {
    interlaced_frame: u8,
    top_field_first: u8,
    tags: Tags,
    side_data_list: Vec<SideData>,
}

#[derive(Deserialize)]
struct LibraryVersion {
    name: String,
    major: u32,
    minor: u32,
}

#[derive(Deserialize)]
struct ProbeFormat {
    format_name: String,
    start_time: Option<String>,
    duration: Option<String>,
    #[serde(default)]
    tags: Tags,
}

/// Returns the container's tags and the streams of the video at `path`.
pub(super) fn probe_metadata(path: &Path, stop_flag: &AtomicBool) -> Result<(Tags, Vec<Stream>)> {
    let mut ffprobe = create_command("ffprobe");
    ffprobe.args(["-of", "json", "-show_streams", "-show_format"]);
    let (json, _) = Process::run(add_input(&mut ffprobe, path), stop_flag)?;
    let report: MetadataReport = serde_json::from_str(&json).in_file(path)?;
    Ok((report.format.tags, report.streams))
}

fn probe_first_frames(video: &Stream, is_hdr: bool, run_probe: ProbeRunner) -> Result<Vec<FrameProperties>> {
    let read_interval = match video.field_order.as_str() {
        // In SDR, only these bitstreams carry closed captions, or a stereo layout that the container does not state.
        "progressive" if !is_hdr && !matches!(video.codec_name.as_deref(), Some("h264" | "hevc" | "mpeg2video")) => {
            return Ok(Vec::new());
        }
        // A transport stream may begin with undecodable packets.
        "tt" | "tb" | "bb" | "bt" => "%+#30",
        _ => "%+#2",
    };
    let mut ffprobe = create_command("ffprobe");
    ffprobe.args(["-select_streams", &video.index.to_string(), "-read_intervals", read_interval, "-of", "json"]);
    let (json, _) = run_probe(ffprobe.arg("-show_frames"))?;
    // If no frame can be decoded, the decoder process reports the cause.
    Ok(serde_json::from_str(&json).map_or(Vec::new(), |report: FrameReport| report.frames))
}

/// The colour properties of decoded frames, with ffmpeg's names. RGB and greyscale become limited-range BT.709.
pub(super) struct ColourProperties {
    pub full_range: bool,
    pub matrix: ColourMatrix,
    pub matrix_name: String,
    /// Whether the output is tagged with the matrix.
    pub writes_matrix_tag: bool,
    pub transfer: Option<String>,
    pub primaries: Option<String>,
}

impl ColourProperties {
    fn from_stream(video: &Stream, format: &PixelFormat) -> Result<Self, String> {
        let get_specified = |tag: &Option<String>| tag.clone().filter(|name| name != "unknown" && name != "reserved");
        let is_converted = !format.is_ycbcr();
        let is_hdr = HdrFormat::from_names(video.color_transfer.as_deref(), None).is_some();
        // Rotation could change the matrix that players assume for untagged video, so it forces a tag.
        let default_matrix =
            if is_hdr { "bt2020nc" } else { ColourMatrix::get_default_name([video.width, video.height]) };
        let matrix_name = match get_specified(&video.color_space).filter(|name| name != "gbr") {
            _ if is_converted => Some("bt709".to_owned()),
            name => name.or(video.is_rotated().then(|| default_matrix.to_owned())),
        };
        let name = matrix_name.as_deref().unwrap_or(default_matrix);
        Ok(Self {
            full_range: !is_converted
                && (video.color_range.as_deref() == Some("pc") || format.name.starts_with("yuvj")),
            matrix: ColourMatrix::from_name(name)
                .ok_or_else(|| format!("the colour matrix, {name}, is not supported"))?,
            matrix_name: name.to_owned(),
            writes_matrix_tag: matrix_name.is_some(),
            transfer: get_specified(&video.color_transfer),
            primaries: get_specified(&video.color_primaries),
        })
    }

    pub fn get_hdr_format(&self) -> Option<HdrFormat> {
        HdrFormat::from_names(self.transfer.as_deref(), self.primaries.as_deref())
    }

    pub fn range_name(&self) -> &'static str {
        if self.full_range { "pc" } else { "tv" }
    }
}

pub(super) struct VideoInfo {
    /// The stream that is dehazed.
    pub video: Stream,
    pub other_streams: Vec<Stream>,
    pub pixel_format: PixelFormat,
    pub colour: ColourProperties,
    pub demuxer: String,
    /// `tff` or `bff` for interlaced video.
    pub field_mode: Option<&'static str>,
    /// In seconds.
    pub start_time: f64,
    pub duration: Option<f64>,
    /// The container's tags.
    pub tags: Tags,
    pub hdr_metadata: StaticMetadata,
    /// The side data of the first frames.
    frame_side_data: Vec<SideData>,
    has_fps_mode: bool,
}

impl VideoInfo {
    /// `inspect` is called as by [`VideoInfo::probe_with`].
    pub fn probe<T: Send>(
        path: &Path,
        stop_flag: &AtomicBool,
        inspect: impl FnOnce(&Self) -> T + Send,
    ) -> Result<(Self, T)> {
        // The input is opened several times, which a named pipe does not support.
        if !std::fs::metadata(path).in_file(path)?.is_file() {
            return Err(Error::file(path, "a video input must be a regular file"));
        }
        Self::probe_with(path, &mut |ffprobe| Process::run(add_input(ffprobe, path), stop_flag), inspect)
    }

    /// Probes the input that `run_probe` supplies. `path` is used only in errors. While the first frames are probed,
    /// `inspect` runs on the properties of the streams, since each ffmpeg process takes about 0.1 s to start.
    pub fn probe_with<T: Send>(
        path: &Path,
        run_probe: ProbeRunner,
        inspect: impl FnOnce(&Self) -> T + Send,
    ) -> Result<(Self, T)> {
        let mut ffprobe = create_command("ffprobe");
        ffprobe.args(["-of", "json", "-show_library_versions", "-show_pixel_formats", "-show_streams", "-show_format"]);
        let (json, output) = run_probe(&mut ffprobe)?;
        if output.log_contains(&["not on whitelist"]) {
            return Err(Error::file(path, "this is a playlist, or an unsupported video format"));
        }
        if !output.status.success() {
            return Err(Error::file(
                path,
                format_args!("not a readable video (ffprobe: {})", output.summarise_errors()),
            ));
        }
        let mut source = Self::from_report(serde_json::from_str(&json).in_file(path)?).in_file(path)?;
        let (frames, inspection) = std::thread::scope(|scope| {
            let inspection = scope.spawn(|| inspect(&source));
            (probe_first_frames(&source.video, source.colour.get_hdr_format().is_some(), run_probe), inspection.join())
        });
        let (frames, inspection) = (frames?, inspection.unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        // The frames state the field order, because the stream's is often missing or reversed.
        source.field_mode = (frames.iter())
            .find(|frame| frame.interlaced_frame == 1 && source.video.field_order != "progressive")
            .map(|frame| if frame.top_field_first == 1 { "tff" } else { "bff" });
        source.frame_side_data = frames.iter().flat_map(|frame| frame.side_data_list.clone()).collect();
        source.hdr_metadata.fill_from_side_data(source.frame_side_data.iter().chain(&source.video.side_data_list));
        if source.video.get_stereo_mode().is_none() {
            let frame_tags = frames.into_iter().flat_map(|frame| frame.tags);
            source.video.tags.extend(frame_tags.filter(|(name, _)| name == "stereo_mode"));
        }
        Ok((source, inspection))
    }

    fn from_report(report: ProbeReport) -> Result<Self, String> {
        let ProbeReport { library_versions, pixel_formats, streams: mut other_streams, format } = report;
        let video_index =
            other_streams.iter().position(|stream| stream.codec_type == "video" && !stream.is_cover_art());
        let video = other_streams.remove(video_index.ok_or("the file has no video stream")?);
        if video.requires_dolby_vision() {
            return Err(
                "Dolby Vision without an HDR10, HLG or SDR base layer, as in profile 5, is not supported".into()
            );
        }
        let pixel_format = (pixel_formats.into_iter().find(|format| format.name == video.pix_fmt))
            .ok_or("the video cannot be decoded: the file is corrupt, or this ffmpeg lacks its codec")?;
        check_frame_size([video.width, video.height])?;
        let parse_seconds = |text: Option<String>| text?.parse().ok().filter(|seconds: &f64| seconds.is_finite());
        Ok(Self {
            colour: ColourProperties::from_stream(&video, &pixel_format)?,
            video,
            other_streams,
            pixel_format,
            demuxer: format.format_name,
            field_mode: None,
            hdr_metadata: StaticMetadata::default(),
            frame_side_data: Vec::new(),
            tags: format.tags,
            start_time: parse_seconds(format.start_time).unwrap_or(0.0),
            duration: parse_seconds(format.duration).filter(|seconds| *seconds > 0.0),
            has_fps_mode: (library_versions.iter())
                .any(|library| library.name == "libavformat" && [library.major, library.minor] >= FPS_MODE_MIN_VERSION),
        })
    }

    /// The first of the demuxer's names, such as `matroska` for `matroska,webm`.
    pub fn get_demuxer_name(&self) -> &str {
        self.demuxer.split(',').next().unwrap_or_default()
    }

    pub fn get_tag(&self, name: &str) -> Option<&str> {
        find_tag(&self.tags, name)
    }

    /// Returns descriptions of the metadata in the video bitstream that re-encoding drops.
    pub fn list_bitstream_losses(&self) -> Vec<String> {
        let side_data = self.frame_side_data.iter().chain(&self.video.side_data_list);
        let is_present = |(name, _): &(&str, _)| side_data.clone().any(|data| data.side_data_type.contains(name));
        let mut losses: Vec<_> =
            BITSTREAM_METADATA.into_iter().filter(is_present).map(|(_, description)| description.to_owned()).collect();
        losses.dedup();
        losses
    }

    /// Whether there are tags such as `com.apple.quicktime.make`, in which phones record the location and device.
    pub fn has_vendor_tags(&self) -> bool {
        self.tags.keys().any(|name| name.starts_with("com."))
    }

    /// VP8 and VP9 store alpha in a second bitstream, which the pixel format does not show.
    pub fn has_alpha(&self) -> bool {
        self.pixel_format.has_alpha() || self.video.get_tag("alpha_mode").is_some_and(|mode| mode != "0")
    }

    /// Whether the format may start and end mid-frame and have timestamp discontinuities.
    pub fn is_streaming_format(&self) -> bool {
        matches!(self.demuxer.as_str(), "mpegts" | "mpeg" | "dhav" | "h264" | "hevc")
    }

    /// The last frame's time in seconds, according to an AVI header. ffmpeg reports no error if an AVI ends earlier.
    pub fn get_declared_end_time(&self) -> Option<f64> {
        let frame_count = self.video.get_frame_count().filter(|_| self.demuxer == "avi")? as f64;
        Some((frame_count - 1.0) * parse_ratio(&self.video.time_base)?)
    }

    /// Output options that preserve every frame and its timestamp, in units of `time_base`.
    pub fn build_timing_options<'a>(&self, time_base: &'a str) -> [&'a str; 4] {
        let mode = if self.has_fps_mode { "-fps_mode:v:0" } else { "-vsync" };
        [mode, "passthrough", "-enc_time_base:v:0", time_base]
    }
}
