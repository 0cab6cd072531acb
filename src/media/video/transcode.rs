//! The transcoding pipeline: an ffmpeg decoder and an ffmpeg encoder, with frames piped through this process.

use std::io;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};

use super::ClipFiles;
use super::container::Container;
use super::encoding::{Encoder, Encoding};
use super::frame::FrameFormat;
use super::frame_pipe::{FrameReader, FrameWriter, add_decoder_output, connect_processes};
use super::integrity::{END_TOLERANCE_SECONDS, find_damage};
use super::metadata::{ContainerMetadata, find_losses};
use super::probe::VideoInfo;
use super::process::{POLL_INTERVAL, Process, add_input, create_command, to_file_url};
use super::stream_mapping::{StreamMap, StreamMapper};
use super::timing::Rate;
use crate::{Error, FileContext, Result};

/// Messages that ffmpeg logs for lost input or an incomplete output, although it exits with success.
const TRUNCATED_INPUT_MESSAGES: [&str; 3] = ["ended prematurely", "partial file", "CRC mismatch!"];
const INCOMPLETE_OUTPUT_MESSAGES: [&str; 3] = ["Error writing trailer", "Error closing file", "No space left"];
/// The largest change to a timestamp that is not reported. Matroska itself rounds them to 1 ms.
const TIMESTAMP_TOLERANCE_SECONDS: f64 = 0.0011;

/// The transcoding settings for one video, determined before any frame is decoded.
pub(crate) struct Transcode<'a> {
    files: ClipFiles<'a>,
    encoding: &'a Encoding,
    ignore_decode_errors: bool,
    stop_flag: &'a AtomicBool,
    source: VideoInfo,
    metadata: ContainerMetadata,
    container: Container,
    encoder: Encoder,
    frame_format: FrameFormat,
    stream_map: StreamMap,
    warnings: Vec<String>,
}

impl<'a> Transcode<'a> {
    /// With `ignore_decode_errors`, a corrupt video yields its decodable frames and a warning.
    pub fn plan(
        files: ClipFiles<'a>,
        encoding: &'a Encoding,
        ignore_decode_errors: bool,
        stop_flag: &'a AtomicBool,
    ) -> Result<Self> {
        let (mut container, mut warnings) = (Container::from_path(files.output)?, Vec::new());
        let select_encoder = |source: &VideoInfo| Encoder::select(files.input, encoding, source, container, stop_flag);
        let (mut source, encoder) = VideoInfo::probe(files.input, stop_flag, select_encoder)?;
        let encoder = encoder?;
        let mut metadata = ContainerMetadata::read(files.input, &source).in_file(files.input)?;
        metadata.add_recording_date(files.input, &mut source, stop_flag)?;
        let has_custom_tags = source.has_vendor_tags() || metadata.has_custom_tags();
        let stream_map = StreamMapper { files, source: &source, has_custom_tags, stop_flag }
            .map_streams(&mut container, &mut warnings)?;
        warnings.extend(encoder.list_warnings(&source));
        let (frame_format, ignore_decode_errors) =
            (encoder.select_frame_format(encoding, &source), ignore_decode_errors || source.is_streaming_format());
        Ok(Self {
            files,
            encoding,
            ignore_decode_errors,
            stop_flag,
            source,
            metadata,
            container,
            encoder,
            frame_format,
            stream_map,
            warnings,
        })
    }

    pub fn frame_size(&self) -> [usize; 2] {
        [self.source.video.width, self.source.video.height]
    }

    /// In seconds, if the container states it.
    pub fn get_duration(&self) -> Option<f64> {
        self.source.duration
    }

    pub fn is_equirectangular(&self) -> bool {
        self.source.video.is_equirectangular()
    }

    pub fn frame_bytes(&self) -> u64 {
        self.frame_format.frame_bytes(self.frame_size()) as u64
    }

    pub fn start(self, threads: Option<usize>) -> Result<(TranscodeProcesses<'a>, FrameReader, FrameWriter)> {
        // For ffmpeg, 0 means one thread per core.
        let threads = threads.unwrap_or(0);
        let mut decoder = Process::spawn(&mut self.build_decoder_command(&threads.to_string()))?;
        let mut encoder = Process::spawn(&mut self.build_encoder_command(threads))?;
        let (reader, writer) = connect_processes(&mut decoder, &mut encoder, self.frame_format);
        Ok((
            TranscodeProcesses {
                plan: self,
                decoder,
                encoder,
                time_range: None,
                last_frame_interval: 0.0,
                frame_count: 0,
                timestamp_error: 0.0,
            },
            reader,
            writer,
        ))
    }

    /// The offset in seconds that is added to piped timestamps, because NUT cannot store negative ones.
    fn get_timestamp_offset(&self) -> f64 {
        if self.source.is_streaming_format() { 0.0 } else { (-self.source.start_time).ceil().max(0.0) }
    }

    /// For streaming formats, ffmpeg rebases timestamps to 0 and removes discontinuities. The correction depends on the
    /// mapped streams, so both processes must map the same ones.
    fn add_timestamp_options(&self, command: &mut Command, input: usize) {
        if !self.source.is_streaming_format() {
            command.arg("-copyts");
        } else if !self.stream_map.streams.is_empty() {
            for index in
                self.stream_map.streams.iter().map(|mapped_stream| mapped_stream.index).chain([self.source.video.index])
            {
                command.args(["-map", &format!("{input}:{index}")]);
            }
            command.args(["-c", "copy", "-f", "null", "-"]);
        }
    }

    fn build_decoder_command(&self, threads: &str) -> Command {
        let mut ffmpeg = create_command("ffmpeg");
        ffmpeg.args((!self.ignore_decode_errors).then_some("-xerror")).args(["-threads", threads]);
        self.add_timestamp_options(add_input(&mut ffmpeg, self.files.input), 0);
        ffmpeg.args(["-map", &format!("0:{}", self.source.video.index), "-map_metadata", "-1"]);
        ffmpeg.args(["-output_ts_offset", &self.get_timestamp_offset().to_string()]);
        add_decoder_output(&mut ffmpeg, &self.source, self.frame_format);
        ffmpeg
    }

    fn build_encoder_command(&self, thread_count: usize) -> Command {
        let mut ffmpeg = create_command("ffmpeg");
        // `-seek_timestamp` preserves this input's timestamps, even without `-copyts`.
        ffmpeg.args(["-seek_timestamp", "1", "-itsoffset", &(0.0 - self.get_timestamp_offset()).to_string()]);
        ffmpeg.args(["-f", "nut", "-i", "pipe:0"]).stdin(Stdio::piped()).stdout(Stdio::null());
        self.add_timestamp_options(add_input(&mut ffmpeg, self.files.input), 1);
        ffmpeg.args(["-map", "0:0", "-map_metadata", "1", "-map_chapters", "1"]);
        self.stream_map.add_to_command(&mut ffmpeg);
        let Self { encoding, source, container, encoder, frame_format, .. } = self;
        let options = encoder.build_options(encoding, source, *container, *frame_format, thread_count);
        encoder.add_to_command(&mut ffmpeg, source, options);
        ffmpeg.args(self.metadata.build_options(source, *container));
        ffmpeg
            .args(self.container.build_muxer_options(self.stream_map.writes_custom_tags))
            .arg("-y")
            .arg(to_file_url(self.files.partial));
        ffmpeg
    }
}

/// The running decoder and encoder, which are killed on drop.
pub(crate) struct TranscodeProcesses<'a> {
    plan: Transcode<'a>,
    decoder: Process,
    encoder: Process,
    /// The times of the first and the most recent frame written, in seconds.
    time_range: Option<[f64; 2]>,
    /// The interval between the last two frames, used to estimate the last frame's duration.
    last_frame_interval: f64,
    frame_count: u64,
    /// The largest distance of a frame from the encoder's ticks, counted from the first frame, in seconds.
    timestamp_error: f64,
}

impl TranscodeProcesses<'_> {
    /// Passes the completed fraction to `on_progress` for each of `frame_times`, until the channel closes. If the stop
    /// flag is set, kills both processes, which unblocks every thread that is waiting on a pipe.
    pub fn monitor_progress(
        &mut self,
        frame_times: Receiver<f64>,
        mut on_progress: impl FnMut(Option<f64>),
    ) -> Result<()> {
        while !self.plan.stop_flag.load(Ordering::Relaxed) {
            match frame_times.recv_timeout(POLL_INTERVAL) {
                Ok(seconds) => {
                    let [first_time, previous] = self.time_range.unwrap_or([seconds; 2]);
                    (self.time_range, self.last_frame_interval) = (Some([first_time, seconds]), seconds - previous);
                    self.frame_count += 1;
                    if let Some(tick_rate) = self.plan.encoder.tick_rate.map(Rate::to_hertz) {
                        let ticks = (seconds - first_time) * tick_rate;
                        self.timestamp_error = self.timestamp_error.max((ticks - ticks.round()).abs() / tick_rate);
                    }
                    on_progress(
                        self.plan.source.duration.map(|duration| ((seconds - first_time) / duration).clamp(0.0, 1.0)),
                    );
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
        self.decoder.kill();
        self.encoder.kill();
        Err(Error::Interrupted)
    }

    /// Waits for the encoder to finish, checks both processes for errors, and returns the warnings.
    pub fn finish(mut self, read_result: io::Result<()>, write_result: io::Result<()>) -> Result<Vec<String>> {
        // After an encoder failure the decoder fails with a broken pipe, so its status is ignored.
        let is_corrupt = write_result.is_ok() && self.check_decoder(read_result)?;
        let (output, files) = (self.encoder.wait(self.plan.stop_flag)?, self.plan.files);
        if write_result.is_err() || !output.status.success() || output.log_contains(&INCOMPLETE_OUTPUT_MESSAGES) {
            let cause =
                format!("encoding with {} failed (ffmpeg: {})", self.plan.encoder.name, output.summarise_errors());
            return Err(Error::file(files.output, files.replace_partial_path(cause)));
        }
        // Only the encoder process reads the audio, which may be truncated after the last frame.
        if !is_corrupt && output.log_contains(&TRUNCATED_INPUT_MESSAGES) {
            self.report_corruption(format!("ffmpeg: {}", output.summarise_errors()), true)?;
        }
        if self.timestamp_error > TIMESTAMP_TOLERANCE_SECONDS {
            let name = &self.plan.encoder.name;
            self.plan.warnings.push(format!("timestamps are rounded to a frame rate that {name} supports"));
        }
        self.copy_metadata()?;
        Ok(self.plan.warnings)
    }

    fn copy_metadata(&mut self) -> Result<()> {
        let Transcode { files, source, metadata, container, encoder, stop_flag, warnings, .. } = &mut self.plan;
        let mut dropped = metadata.write(files.partial, source, *container).in_file(files.output)?;
        let stores_hdr_metadata = container.is_quicktime() || container.is_matroska();
        if !stores_hdr_metadata && source.hdr_metadata.build_encoder_parameters(&encoder.name).is_none() {
            dropped.extend(source.hdr_metadata.describe_contents());
        }
        dropped.extend(find_losses(source, files.partial, stop_flag)?);
        if !dropped.is_empty() {
            warnings.push(format!(
                "metadata is dropped from the .{} output: {}",
                container.extension,
                dropped.join(", ")
            ));
        }
        Ok(())
    }

    /// Returns whether a corruption warning was added.
    fn check_decoder(&mut self, read_result: io::Result<()>) -> Result<bool> {
        let output = self.decoder.wait(self.plan.stop_flag)?;
        let decoder_errors = format!("ffmpeg: {}", output.summarise_errors());
        let last_time = match (read_result, self.time_range) {
            (Err(cause), _) if cause.kind() != io::ErrorKind::UnexpectedEof => {
                return Err(self.create_corrupt_error(&cause.to_string()));
            }
            (Ok(()), Some([_, last_time])) if output.status.success() => last_time,
            (Ok(()), None) if output.log.is_empty() => return Err(self.create_corrupt_error("there are no frames")),
            _ => return Err(self.create_corrupt_error(&decoder_errors)),
        };
        let missing_seconds = self.plan.source.get_declared_end_time().map_or(0.0, |declared| declared - last_time);
        let input = self.plan.files.input;
        if let Some(damage) = find_damage(input, &self.plan.source, self.frame_count).in_file(input)? {
            self.report_corruption(damage.to_string(), true)?;
        } else if missing_seconds > END_TOLERANCE_SECONDS + self.last_frame_interval {
            self.report_corruption(format!("the last {missing_seconds:.1} s are missing"), true)?;
        } else if output.log.is_empty() {
            return Ok(false);
        } else {
            self.report_corruption(decoder_errors, output.log_contains(&TRUNCATED_INPUT_MESSAGES))?;
        }
        Ok(true)
    }

    fn report_corruption(&mut self, cause: String, is_truncated: bool) -> Result<()> {
        if is_truncated && !self.plan.ignore_decode_errors {
            return Err(self.create_corrupt_error(&cause));
        }
        self.plan.warnings.push(format!("the video may be corrupt ({cause})"));
        Ok(())
    }

    fn create_corrupt_error(&self, cause: &str) -> Error {
        let path = self.plan.files.input.to_owned();
        if self.plan.ignore_decode_errors || self.time_range.is_none() {
            Error::file(path, format_args!("the video is corrupt ({cause})"))
        } else {
            Error::PartlyDecodableVideo { path, cause: cause.to_owned() }
        }
    }
}
