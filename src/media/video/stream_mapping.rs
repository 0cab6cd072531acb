//! Mapping of the input's other streams to the output: audio, subtitles, cover art and fonts.

use std::process::Command;
use std::sync::atomic::AtomicBool;

use tempfile::{NamedTempFile, TempPath};

use super::ClipFiles;
use super::container::Container;
use super::probe::VideoInfo;
use super::process::{Process, add_input, create_command, to_file_url};
use super::stream_info::Stream;
use crate::{Error, FileContext, Result};

const COPY: &str = "copy";
/// Timecode and chapter tracks, which the muxer regenerates.
const REGENERATED_CODEC_TAGS: [&str; 2] = ["tmcd", "text"];
/// The codec, default file name and media type of each cover art format.
const COVER_ART_FORMATS: [(&str, &str, &str); 2] =
    [("mjpeg", "cover.jpg", "image/jpeg"), ("png", "cover.png", "image/png")];

#[derive(Clone, Copy)]
pub(super) struct MappedStream {
    pub index: usize,
    codec: &'static str,
}

/// Cover art for Matroska, which must be attached from a file: a copied stream would become a second video track.
struct Attachment {
    file: TempPath,
    name: String,
    media_type: &'static str,
}

/// All output streams other than the dehazed video.
#[derive(Default)]
pub(super) struct StreamMap {
    pub streams: Vec<MappedStream>,
    attachments: Vec<Attachment>,
    /// Whether metadata with arbitrary keys is written.
    pub writes_custom_tags: bool,
}

impl StreamMap {
    /// Maps the streams from ffmpeg input 1 to an output whose only stream so far is the video.
    pub fn add_to_command(&self, command: &mut Command) {
        add_maps(command, &self.streams, 1, 1);
        for (output_index, Attachment { file, name, media_type }) in (1 + self.streams.len()..).zip(&self.attachments) {
            let tag = format!("-metadata:s:{output_index}");
            command.arg("-attach").arg(to_file_url(file));
            command.args([&tag, &format!("filename={name}"), &tag, &format!("mimetype={media_type}")]);
        }
    }
}

/// Maps `streams` from ffmpeg input number `input` to consecutive output streams, starting at `first_output_index`.
fn add_maps(command: &mut Command, streams: &[MappedStream], input: usize, first_output_index: usize) {
    for (output_index, MappedStream { index, codec }) in (first_output_index..).zip(streams) {
        command.args(["-map", &format!("{input}:{index}"), &format!("-c:{output_index}"), codec]);
    }
}

/// Decides whether to copy, transcode or drop each stream. Muxer support varies by ffmpeg version, so it is probed.
pub(super) struct StreamMapper<'a> {
    pub files: ClipFiles<'a>,
    pub source: &'a VideoInfo,
    /// Whether the input has metadata with arbitrary keys.
    pub has_custom_tags: bool,
    pub stop_flag: &'a AtomicBool,
}

impl StreamMapper<'_> {
    pub fn map_streams(&self, container: &mut Container, warnings: &mut Vec<String>) -> Result<StreamMap> {
        let (mut streams, mut covers) = (Vec::new(), Vec::new());
        for stream in &self.source.other_streams {
            match stream.codec_type.as_str() {
                "video" if stream.is_cover_art() => covers.push(stream),
                "audio" | "subtitle" | "video" if !stream.is_empty_or_unknown() => streams.push(stream),
                "attachment" if container.muxer == "matroska" => streams.push(stream),
                "data" if REGENERATED_CODEC_TAGS.contains(&stream.codec_tag_string.as_str()) => {}
                _ => warnings.push(format!("{} is dropped", describe_stream(stream))),
            }
        }
        let copies: Vec<_> = streams.iter().map(|stream| MappedStream { index: stream.index, codec: COPY }).collect();
        // Cameras write PCM audio in MP4, which ffmpeg before 6.1 supports only with the MOV muxer.
        let mov_container = (container.muxer == "mp4" && self.source.demuxer.starts_with("mov"))
            .then_some(Container { muxer: "mov", ..*container })
            .filter(|_| self.files.input.extension() == self.files.output.extension());
        let mapped_streams = if copies.is_empty() || self.can_mux(&copies, *container)? {
            copies
        } else if let Some(mov_container) = mov_container
            && self.can_mux(&copies, mov_container)?
        {
            *container = mov_container;
            copies
        } else {
            streams.iter().map(|stream| self.select_codec(stream, *container, warnings)).collect::<Result<_>>()?
        };
        for stream in streams.iter().filter(|stream| stream.codec_type == "video") {
            warnings.push(format!("{} is not dehazed: only the first video stream is", describe_stream(stream)));
        }
        let mut stream_map =
            StreamMap { streams: mapped_streams, writes_custom_tags: self.has_custom_tags, ..StreamMap::default() };
        for cover in covers {
            let cover_format =
                COVER_ART_FORMATS.into_iter().find(|(codec, ..)| cover.codec_name.as_deref() == Some(codec));
            match (container.muxer, cover_format) {
                ("mp4", Some(_)) if !stream_map.writes_custom_tags => {
                    stream_map.streams.push(MappedStream { index: cover.index, codec: COPY })
                }
                ("matroska", Some((_, name, media_type))) => {
                    let name = cover.tags.get("filename").map_or(name, String::as_str).to_owned();
                    stream_map.attachments.push(Attachment { file: self.extract_cover_art(cover)?, name, media_type });
                }
                _ => warnings.push(format!("the cover art, {}, is dropped", describe_stream(cover))),
            }
        }
        Ok(stream_map)
    }

    fn extract_cover_art(&self, cover: &Stream) -> Result<TempPath> {
        let (file, mut ffmpeg) =
            (NamedTempFile::new().in_file(std::env::temp_dir())?.into_temp_path(), create_command("ffmpeg"));
        add_maps(add_input(&mut ffmpeg, self.files.input), &[MappedStream { index: cover.index, codec: COPY }], 0, 0);
        ffmpeg.args(["-frames:v", "1", "-f", "rawvideo", "-y"]).arg(to_file_url(&file));
        let (_, output) = Process::run(&mut ffmpeg, self.stop_flag)?;
        if !output.status.success() {
            let cause = format!("the cover art cannot be copied (ffmpeg: {})", output.summarise_errors());
            return Err(Error::file(self.files.input, cause));
        }
        Ok(file)
    }

    fn select_codec(&self, stream: &Stream, container: Container, warnings: &mut Vec<String>) -> Result<MappedStream> {
        let (name, extension) = (describe_stream(stream), container.extension);
        for codec in [Some(COPY), container.get_fallback_codec(&stream.codec_type)].into_iter().flatten() {
            let mapped_stream = MappedStream { index: stream.index, codec };
            // An attachment has no packets to test with.
            if stream.codec_type == "attachment" || self.can_mux(&[mapped_stream], container)? {
                if codec != COPY {
                    warnings.push(format!("{name} is converted with {codec}, since .{extension} cannot store it"));
                }
                return Ok(mapped_stream);
            }
        }
        let path = self.files.input.to_owned();
        Err(match container.muxer {
            "matroska" => Error::file(path, format_args!("{name} cannot be stored in .{extension}; remove it first")),
            _ => Error::UnsupportedStream { path, stream: name, extension },
        })
    }

    /// Tests `streams` by muxing their first 0.1 s into the temporary output, which the encoder has not opened yet.
    fn can_mux(&self, streams: &[MappedStream], container: Container) -> Result<bool> {
        let mut ffmpeg = create_command("ffmpeg");
        add_maps(add_input(&mut ffmpeg, self.files.input), streams, 0, 0);
        ffmpeg
            .args(["-t", "0.1"])
            .args(container.build_muxer_options(false))
            .arg("-y")
            .arg(to_file_url(self.files.partial));
        let (_, output) = Process::run(&mut ffmpeg, self.stop_flag)?;
        if output.log_contains(&["No space left"]) {
            return Err(Error::file(self.files.output, self.files.replace_partial_path(output.summarise_errors())));
        }
        Ok(output.status.success())
    }
}

pub(super) fn describe_stream(stream: &Stream) -> String {
    let codec = stream.codec_name.as_deref().unwrap_or(&stream.codec_tag_string);
    format!("stream {} ({}, {codec})", stream.index, stream.codec_type)
}
