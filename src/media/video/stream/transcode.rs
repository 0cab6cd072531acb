//! Transcodes a stream through an ffmpeg decoder and encoder. The input can be read only once, so its audio travels
//! beside the frames in the pipes between the two processes.

use std::io::{self, Read};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, channel};

use super::RecordedPipe;
use crate::media::chunks::{find_bytes, parse_big_endian};
use crate::media::video::container::Container;
use crate::media::video::encoding::{Encoder, Encoding};
use crate::media::video::frame::FrameFormat;
use crate::media::video::frame_pipe::{FrameReader, FrameWriter, add_decoder_output, connect_processes};
use crate::media::video::probe::VideoInfo;
use crate::media::video::process::{Process, add_pipe_input, create_command};
use crate::media::video::stream_info::Stream;
use crate::media::video::stream_mapping::describe_stream;
use crate::{Error, FileContext, Result};

/// The duration that is probed. ffmpeg's default would delay a live transport stream by 5 s.
const SHORT_PROBE_SECONDS: u32 = 1;
/// For a capture that starts long before its first key frame or audio packet.
const LONG_PROBE_SECONDS: u32 = 15;
/// An EBML header, which states the document type, is shorter.
const EBML_HEADER_BYTES: u64 = 64;
const FLV_HEADER_BYTES: u64 = 9;
const FLV_AUDIO_FLAG: u8 = 0x04;

/// The running decoder and encoder, which are killed on drop.
pub(crate) struct StreamTranscode<'a> {
    name: &'a Path,
    stop_flag: &'a AtomicBool,
    decoder: Process,
    encoder: Process,
    encoder_name: String,
    /// Receives an error if the input cannot be read.
    input_errors: Receiver<io::Error>,
    pub is_equirectangular: bool,
    /// What the output lacks.
    pub warnings: Vec<String>,
}

/// Whether the top-level boxes of an MP4 or MOV have the media data before the index.
fn has_trailing_index(input: &mut RecordedPipe) -> io::Result<bool> {
    let (input, mut header) = (input.rewind(), [0; 8]);
    while input.read_exact(&mut header).is_ok() && matches!(&header[4..], b"ftyp" | b"free" | b"wide" | b"skip") {
        io::copy(&mut input.take(parse_big_endian(&header[..4]).saturating_sub(8)), &mut io::sink())?;
    }
    Ok(&header[4..] == b"mdat")
}

/// Whether a longer probe could find audio that `source` lacks. `prefix` is the start of the input.
fn may_have_later_audio(source: &VideoInfo, prefix: &[u8]) -> bool {
    let streams = &source.other_streams;
    // In FLV and program streams, ffprobe lists a stream only after its first packet.
    let may_have_unlisted_audio = source.get_demuxer_name() == "mpeg"
        || matches!(prefix, [b'F', b'L', b'V', _version, flags, ..] if flags & FLV_AUDIO_FLAG != 0);
    streams.iter().any(|stream| stream.codec_type == "audio" && stream.is_empty_or_unknown())
        || (may_have_unlisted_audio && !streams.iter().any(Stream::is_usable_audio))
}

/// Returns the properties of `input`, and the duration in seconds that was probed to find them.
fn probe_stream(input: &mut RecordedPipe, name: &Path, stop_flag: &AtomicBool) -> Result<(VideoInfo, u32)> {
    if has_trailing_index(input).in_file(name)? {
        let cause =
            "this MP4 or MOV has its index at the end, so it cannot be streamed; dehaze it from a file to a file";
        return Err(Error::file(name, cause));
    }
    let prefix = input.read_prefix(FLV_HEADER_BYTES).in_file(name)?;
    match probe_prefix(input, name, SHORT_PROBE_SECONDS, stop_flag) {
        Ok(source) if !may_have_later_audio(&source, &prefix) => Ok((source, SHORT_PROBE_SECONDS)),
        _ => Ok((probe_prefix(input, name, LONG_PROBE_SECONDS, stop_flag)?, LONG_PROBE_SECONDS)),
    }
}

fn probe_prefix(input: &mut RecordedPipe, name: &Path, seconds: u32, stop_flag: &AtomicBool) -> Result<VideoInfo> {
    let mut run_probe = |ffprobe: &mut Command| {
        let mut process = Process::spawn(add_pipe_input(ffprobe, seconds))?;
        let mut stdin = process.take_stdin();
        std::thread::scope(|scope| {
            // The copy ends when ffprobe has read enough and exits.
            let input = input.rewind();
            scope.spawn(move || io::copy(input, &mut stdin));
            process.read_text(stop_flag)
        })
    };
    Ok(VideoInfo::probe_with(name, &mut run_probe, |_| ())?.0)
}

impl<'a> StreamTranscode<'a> {
    /// Starts both processes, and returns them with the frame pipes and the encoded output. The extension of
    /// `output_path` selects the container, which is otherwise the input's. `name` is used in errors.
    pub fn start(
        mut input: RecordedPipe,
        name: &'a Path,
        output_path: Option<&Path>,
        encoding: &Encoding,
        threads: Option<usize>,
        stop_flag: &'a AtomicBool,
    ) -> Result<(Self, FrameReader, FrameWriter, ChildStdout)> {
        let (source, probe_seconds) = probe_stream(&mut input, name, stop_flag)?;
        let is_webm = find_bytes(&input.read_prefix(EBML_HEADER_BYTES).in_file(name)?, b"webm").is_some();
        let input_container = Container::from_demuxer(if is_webm { "webm" } else { source.get_demuxer_name() });
        let container = match output_path {
            Some(path) => Container::from_path(path)?,
            None => input_container.unwrap_or(Container::MATROSKA),
        };
        let encoder = Encoder::select(name, encoding, &source, container, stop_flag)?;
        let plan = StreamPlan {
            frame_format: encoder.select_frame_format(encoding, &source),
            keeps_container: input_container.is_some_and(|input| input.muxer == container.muxer),
            thread_count: threads.unwrap_or(0),
            probe_seconds,
            source,
            container,
            encoder,
        };
        let mut warnings = plan.encoder.list_warnings(&plan.source);
        let mut decoder = Process::spawn(&mut plan.build_decoder_command(&mut warnings))?;
        let mut encoder = Process::spawn(&mut plan.build_encoder_command(encoding, &mut warnings))?;
        let (mut stdin, (error_sender, input_errors)) = (decoder.take_stdin(), channel());
        // The thread is detached, because a read from a stalled input cannot be cancelled.
        std::thread::spawn(move || match io::copy(&mut input.into_reader(), &mut stdin) {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => _ = error_sender.send(cause),
            _ => {}
        });
        let (reader, writer) = connect_processes(&mut decoder, &mut encoder, plan.frame_format);
        let (encoded, is_equirectangular) = (encoder.take_stdout(), plan.source.video.is_equirectangular());
        let encoder_name = plan.encoder.name;
        let transcode =
            Self { name, stop_flag, decoder, encoder, encoder_name, input_errors, is_equirectangular, warnings };
        Ok((transcode, reader, writer, encoded))
    }

    /// Kills both processes, which unblocks every thread that is waiting on their pipes.
    pub fn kill(&mut self) {
        self.decoder.kill();
        self.encoder.kill();
    }

    /// Waits for the decoder, whose output has ended. Returns a warning if it skipped corrupt data.
    pub fn finish_decoding(&mut self, frame_count: u64) -> Result<Option<String>> {
        let output = self.decoder.wait(self.stop_flag)?;
        let errors = output.summarise_errors();
        match self.input_errors.try_recv() {
            Ok(cause) => Err(Error::file(self.name, cause)),
            Err(_) if !output.status.success() || frame_count == 0 => {
                Err(Error::file(self.name, format_args!("the stream cannot be decoded (ffmpeg: {errors})")))
            }
            Err(_) => Ok((!output.log.is_empty()).then(|| format!("the stream may be corrupt (ffmpeg: {errors})"))),
        }
    }

    /// Waits for the encoder, whose input or output has been closed.
    pub fn finish_encoding(&mut self) -> Result<()> {
        // The decoder's reader also holds the encoder's input open.
        self.decoder.kill();
        let output = self.encoder.wait(self.stop_flag)?;
        if output.status.success() {
            return Ok(());
        }
        let (encoder, errors) = (&self.encoder_name, output.summarise_errors());
        Err(Error::file(self.name, format_args!("encoding with {encoder} failed (ffmpeg: {errors})")))
    }
}

struct StreamPlan {
    source: VideoInfo,
    probe_seconds: u32,
    container: Container,
    /// Whether the output's container is the input's.
    keeps_container: bool,
    encoder: Encoder,
    frame_format: FrameFormat,
    /// 0 means one thread per core.
    thread_count: usize,
}

impl StreamPlan {
    fn build_decoder_command(&self, warnings: &mut Vec<String>) -> Command {
        let mut ffmpeg = create_command("ffmpeg");
        add_pipe_input(ffmpeg.args(["-threads", &self.thread_count.to_string()]), self.probe_seconds);
        ffmpeg.args(["-map", &format!("0:{}", self.source.video.index), "-c:a", "copy", "-flush_packets", "1"]);
        for stream in &self.source.other_streams {
            if stream.is_usable_audio() {
                ffmpeg.args(["-map", &format!("0:{}", stream.index)]);
            } else {
                warnings.push(format!("{} is dropped", describe_stream(stream)));
            }
        }
        add_decoder_output(&mut ffmpeg, &self.source, self.frame_format);
        ffmpeg
    }

    fn build_encoder_command(&self, encoding: &Encoding, warnings: &mut Vec<String>) -> Command {
        let Self { source, container, encoder, .. } = self;
        let mut ffmpeg = create_command("ffmpeg");
        ffmpeg.args(["-fpsprobesize", "0", "-f", "nut", "-i", "pipe:0", "-copyts", "-map", "0"]).stdin(Stdio::piped());
        for (audio_index, stream) in source.other_streams.iter().filter(|stream| stream.is_usable_audio()).enumerate() {
            let codec = container.get_fallback_codec("audio").filter(|_| !self.keeps_container);
            ffmpeg.args([&format!("-c:a:{audio_index}"), codec.unwrap_or("copy")]);
            warnings.extend(codec.map(|codec| format!("{} is converted with {codec}", describe_stream(stream))));
        }
        let mut options = encoder.build_low_latency_options(encoding);
        options.extend(encoder.build_options(encoding, source, *container, self.frame_format, self.thread_count));
        encoder.add_to_command(&mut ffmpeg, source, options);
        ffmpeg.args(container.build_stream_muxer_options()).arg("pipe:1");
        let mut dropped = source.list_bitstream_losses();
        if source.hdr_metadata.build_encoder_parameters(&encoder.name).is_none() {
            dropped.extend(source.hdr_metadata.describe_contents());
        }
        dropped.extend(source.video.is_spherical().then(|| "the spherical projection".to_owned()));
        if !dropped.is_empty() {
            warnings.push(format!("metadata is dropped from the stream: {}", dropped.join(", ")));
        }
        ffmpeg
    }
}
