//! Video container formats, selected by file extension.

use std::ffi::OsStr;
use std::path::Path;

use crate::media::file_type::get_lowercase_extension;
use crate::{Error, Result};

/// Supported output extensions, each with its ffmpeg muxer.
const OUTPUT_CONTAINERS: [(&str, &str); 11] = [
    ("mp4", "mp4"),
    ("m4v", "mp4"),
    ("mov", "mov"),
    ("3gp", "3gp"),
    ("mkv", "matroska"),
    ("webm", "webm"),
    ("avi", "avi"),
    ("flv", "flv"),
    ("ts", "mpegts"),
    ("mts", "mpegts"),
    ("m2ts", "mpegts"),
];

/// Further formats in which a stream is written if it arrives in them. Each is ffmpeg's name for the muxer.
const STREAM_MUXERS: [&str; 3] = ["nut", "h264", "hevc"];

/// The allowed demuxers. Playlists and image sequences are excluded, because they open other files.
pub(super) const DEMUXERS: &str =
    "mov,matroska,avi,flv,mpegts,mpeg,mpegvideo,asf,mxf,ogg,dhav,h264,hevc,m4v,dv,yuv4mpegpipe,nut";

/// Returns the extension of `input`, or `mp4` if that container cannot be written.
pub(crate) fn get_output_extension(input: &Path) -> &OsStr {
    input.extension().filter(|_| Container::from_path(input).is_ok()).unwrap_or(OsStr::new("mp4"))
}

/// Rejects `output` unless its extension names a supported output container.
pub(crate) fn check_output_extension(output: &Path) -> Result<()> {
    Container::from_path(output).map(drop)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Container {
    pub extension: &'static str,
    pub muxer: &'static str,
}

impl Container {
    pub const MATROSKA: Self = Self { extension: "mkv", muxer: "matroska" };

    /// Returns the container in which a stream from ffmpeg's demuxer `name` can be written again.
    pub fn from_demuxer(name: &str) -> Option<Self> {
        let name = if name == "mov" { "mp4" } else { name };
        let mut containers = OUTPUT_CONTAINERS.into_iter().chain(STREAM_MUXERS.map(|muxer| (muxer, muxer)));
        containers.find(|(_, muxer)| *muxer == name).map(|(extension, muxer)| Self { extension, muxer })
    }

    pub fn from_path(path: &Path) -> Result<Self> {
        let found = OUTPUT_CONTAINERS.into_iter().find(|(known, _)| *known == get_lowercase_extension(path));
        found.map(|(extension, muxer)| Self { extension, muxer }).ok_or_else(|| {
            let known = OUTPUT_CONTAINERS.map(|(extension, _)| extension).join(", ");
            Error::Usage(format!("{}: a video's file name must end in one of {known}", path.display()))
        })
    }

    pub fn is_quicktime(self) -> bool {
        matches!(self.muxer, "mp4" | "mov" | "3gp")
    }

    pub fn is_matroska(self) -> bool {
        matches!(self.muxer, "matroska" | "webm")
    }

    pub fn supports_hevc(self) -> bool {
        matches!(self.muxer, "mp4" | "mov" | "matroska" | "mpegts" | "nut" | "hevc")
    }

    /// The encoder for a stream of `stream_type` that cannot be copied into this container.
    pub fn get_fallback_codec(self, stream_type: &str) -> Option<&'static str> {
        match (stream_type, self.muxer) {
            ("audio", "webm") => Some("libopus"),
            ("audio", _) => Some("aac"),
            ("subtitle", "webm") => Some("webvtt"),
            ("subtitle", "matroska") => Some("srt"),
            ("subtitle", _) if self.is_quicktime() => Some("mov_text"),
            _ => None,
        }
    }

    /// Returns the options of a muxer that never seeks, and that holds at most 0.1 s of packets.
    pub fn build_stream_muxer_options(self) -> Vec<&'static str> {
        let extra: &[&str] = match self.extension {
            "mts" | "m2ts" => &["-mpegts_m2ts_mode", "1"],
            "mkv" | "webm" => &["-cluster_time_limit", "100"],
            "nut" => &["-write_index", "0"],
            _ if self.is_quicktime() => &["-movflags", "+delay_moov+default_base_moof", "-frag_duration", "100000"],
            _ => &[],
        };
        [&["-f", self.muxer, "-flush_packets", "1"], extra].concat()
    }

    /// Specifies the muxer explicitly, because the temporary file has no extension.
    ///
    /// With `writes_custom_tags`, MP4 and MOV use a metadata list that accepts any key but cannot store cover art.
    pub fn build_muxer_options(self, writes_custom_tags: bool) -> Vec<&'static str> {
        let extra: &[&str] = match self.extension {
            "mts" | "m2ts" => &["-mpegts_m2ts_mode", "1"],
            // Otherwise audio with a negative start time would delay every frame.
            "mkv" | "webm" => &["-avoid_negative_ts", "disabled"],
            // Clear the input's brands, which would otherwise be written as tags.
            "mp4" | "m4v" | "mov" if writes_custom_tags => &[
                "-movflags",
                "+faststart+use_metadata_tags",
                "-metadata",
                "major_brand=",
                "-metadata",
                "minor_version=",
                "-metadata",
                "compatible_brands=",
            ],
            _ if self.is_quicktime() => &["-movflags", "+faststart"],
            _ => &[],
        };
        [&["-f", self.muxer], extra].concat()
    }
}
