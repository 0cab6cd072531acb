//! Dehazes video from a pipe as it arrives.
//!
//! One thread reads, the calling thread fits, and a third corrects and writes. They hand frames over without a queue,
//! so a frame is written before the third after it is read, and a slow consumer blocks the producer.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel, sync_channel};
use std::time::Duration;

use super::analysis::FrameAnalyser;
use super::causal::CausalFilter;
use super::picture::{FrameCorrection, Picture};
use super::predictor::PredictorFitter;
use super::{ClipOptions, ClipReport, join_thread, measure_time};
use crate::infer::Dehazer;
use crate::media::Encoding;
use crate::media::video::POLL_INTERVAL;
use crate::media::video::stream::{RecordedPipe, StreamFormat, StreamTranscode, mjpeg, y4m};
use crate::{Error, FileContext, Result};

/// One in each thread.
const BUFFERED_FRAME_COUNT: usize = 3;
const COPY_BUFFER_BYTES: usize = 1 << 16;

/// The settings for one stream.
pub(crate) struct StreamJob<'a> {
    pub dehazer: &'a Dehazer,
    /// The names of the input and the output in errors.
    pub input_name: &'a Path,
    pub output_name: &'a Path,
    /// The path whose extension selects the output's format. `None` keeps the input's.
    pub output_path: Option<&'a Path>,
    pub options: &'a ClipOptions,
    /// For Motion JPEG.
    pub jpeg_encoding: Encoding,
    pub stop: &'a AtomicBool,
    /// Receives each warning once, as it arises.
    pub on_warning: &'a dyn Fn(&str),
}

/// Why the frame pipeline ended.
enum PipelineEnd {
    EndOfInput,
    ReadFailed(io::Error),
    WriteFailed(io::Error),
    Cancelled,
}

impl StreamJob<'_> {
    /// `create_output` is called once the input's header has been accepted.
    pub fn run<W: Write + Send>(
        &self,
        input: RecordedPipe,
        format: StreamFormat,
        create_output: impl FnOnce() -> Result<W>,
    ) -> Result<ClipReport> {
        self.options.check()?;
        let (mut report, name) = (ClipReport::default(), self.input_name);
        let end = match (format, self.output_path.and_then(StreamFormat::from_path).unwrap_or(format)) {
            (StreamFormat::Y4m, StreamFormat::Y4m) => {
                let mut reader = y4m::Reader::new(input.into_reader()).in_file(name)?;
                let mut output = create_output()?;
                let write = move |frame, envelope| y4m::write_frame(&mut output, frame, envelope).map(|()| Vec::new());
                self.run_pipeline(move || reader.read(), write, false, &|| false, &mut report)?
            }
            (StreamFormat::Mjpeg, StreamFormat::Mjpeg) => {
                let (mut reader, mut writer) =
                    mjpeg::Reader::new(input.into_reader(), self.jpeg_encoding).in_file(name)?;
                let (read, mut output) = (move || Ok(reader.read()?.map(|frame| (frame, ()))), create_output()?);
                self.run_pipeline(
                    read,
                    move |frame, ()| writer.write(&mut output, frame),
                    false,
                    &|| false,
                    &mut report,
                )?
            }
            (StreamFormat::Y4m | StreamFormat::Container, StreamFormat::Container) => {
                self.run_ffmpeg(input, create_output, &mut report)?
            }
            _ => {
                let cause = "only a Y4M stream can be written as .y4m, and a Motion JPEG stream only as .mjpeg";
                return Err(Error::Usage(format!("{}: {cause}", self.output_name.display())));
            }
        };
        match end {
            PipelineEnd::EndOfInput if report.frames == 0 => Err(Error::file(name, "the stream has no frames")),
            PipelineEnd::EndOfInput => Ok(report),
            PipelineEnd::ReadFailed(cause) if cause.kind() == ErrorKind::InvalidData => {
                Err(Error::PartlyDecodableVideo { path: name.to_owned(), cause: cause.to_string() })
            }
            PipelineEnd::ReadFailed(cause) => Err(Error::file(name, cause)),
            PipelineEnd::WriteFailed(cause) if cause.kind() == ErrorKind::BrokenPipe => Err(Error::ClosedPipe),
            PipelineEnd::WriteFailed(cause) => Err(Error::file(self.output_name, cause)),
            PipelineEnd::Cancelled => Err(Error::Interrupted),
        }
    }

    fn run_ffmpeg<W: Write + Send>(
        &self,
        input: RecordedPipe,
        create_output: impl FnOnce() -> Result<W>,
        report: &mut ClipReport,
    ) -> Result<PipelineEnd> {
        let (encoding, threads) = (&self.options.encoding, self.dehazer.device().options().threads);
        let (mut transcode, mut reader, mut writer, encoded) =
            StreamTranscode::start(input, self.input_name, self.output_path, encoding, threads, self.stop)?;
        let output = create_output()?;
        transcode.warnings.drain(..).for_each(|warning| self.add_warning(warning, report));
        std::thread::scope(|scope| {
            let copier = scope.spawn(move || copy_unbuffered(encoded, output));
            let read = move || Ok(reader.read(None).map_err(io::Error::other)?.map(|frame| (frame, ())));
            let write = move |mut frame, ()| writer.write(&mut frame).map(|()| Vec::new());
            let run_processes = || {
                let end =
                    self.run_pipeline(read, write, transcode.is_equirectangular, &|| copier.is_finished(), report)?;
                let warning = match end {
                    PipelineEnd::EndOfInput => transcode.finish_decoding(report.frames)?,
                    _ => None,
                };
                warning.into_iter().for_each(|warning| self.add_warning(warning, report));
                transcode.finish_encoding().map(|()| end)
            };
            let result = run_processes();
            transcode.kill();
            // A failure of the output also makes the encoder fail, and is the cause.
            join_thread(copier).map_or_else(|cause| Ok(PipelineEnd::WriteFailed(cause)), |()| result)
        })
    }

    fn add_warning(&self, warning: String, report: &mut ClipReport) {
        if !report.warnings.contains(&warning) {
            (self.on_warning)(&warning);
            report.warnings.push(warning);
        }
    }

    /// `read` returns each frame with a value that is passed on to `write`, which returns warnings.
    fn run_pipeline<P: Picture + 'static, T: Send + 'static>(
        &self,
        read: impl FnMut() -> io::Result<Option<(P, T)>> + Send + 'static,
        mut write: impl FnMut(P, T) -> io::Result<Vec<String>> + Send,
        is_equirectangular: bool,
        is_output_closed: &dyn Fn() -> bool,
        report: &mut ClipReport,
    ) -> Result<PipelineEnd> {
        let (dehazer, options) = (self.dehazer, self.options);
        let ((to_filter, frames), (warning_sender, warnings)) = (sync_channel(0), channel());
        let mut read = skip_corrupt_frames(read, options.salvage.then(|| warning_sender.clone()));
        // The thread is detached, because a read from a stalled input cannot be cancelled.
        let reader = std::thread::spawn(move || {
            while let Some(frame) = read()?
                && to_filter.send(frame).is_ok()
            {}
            Ok(())
        });
        let mut analyser = FrameAnalyser::new(dehazer, is_equirectangular);
        let mut filter = CausalFilter::new(PredictorFitter::new(dehazer, options.smoothing), options.every_frame);
        let (mut fit_time, mut correction_time) = (Duration::ZERO, Duration::ZERO);
        let end = std::thread::scope(|scope| -> Result<_> {
            let (to_writer, fitted) = sync_channel::<(P, T, FrameCorrection)>(0);
            let correction_time = &mut correction_time;
            let writer = scope.spawn(move || -> io::Result<()> {
                for (mut frame, extra, correction) in fitted {
                    measure_time(correction_time, || frame.apply_correction(&correction, dehazer.strength));
                    write(frame, extra)?.into_iter().for_each(|warning| _ = warning_sender.send(warning));
                }
                Ok(())
            });
            let end = loop {
                warnings.try_iter().for_each(|warning| self.add_warning(warning, report));
                if self.stop.load(Ordering::Relaxed) || writer.is_finished() || is_output_closed() {
                    break PipelineEnd::Cancelled;
                }
                let (frame, extra): (P, T) = match frames.recv_timeout(POLL_INTERVAL) {
                    Ok(received) => received,
                    Err(RecvTimeoutError::Timeout) => continue,
                    Err(RecvTimeoutError::Disconnected) => {
                        let result = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                        break result.map_or_else(PipelineEnd::ReadFailed, |()| PipelineEnd::EndOfInput);
                    }
                };
                [report.width, report.height] = frame.get_size();
                dehazer.check_frame_memory(frame.get_size(), frame.count_bytes() as u64, BUFFERED_FRAME_COUNT)?;
                let correction = measure_time(&mut fit_time, || filter.fit_frame(analyser.analyse_frame(&frame)))?;
                if to_writer.send((frame, extra, correction)).is_err() {
                    break PipelineEnd::Cancelled;
                }
                report.frames += 1;
            };
            drop(to_writer);
            Ok(join_thread(writer).map_or_else(PipelineEnd::WriteFailed, |()| end))
        })?;
        warnings.try_iter().for_each(|warning| self.add_warning(warning, report));
        report.run = filter.fitter.run;
        report.run.time = fit_time + correction_time;
        Ok(end)
    }
}

/// If there is a `warning_sender`, makes `read` continue after an error of kind `InvalidData`.
fn skip_corrupt_frames<F>(
    mut read: impl FnMut() -> io::Result<F>,
    warning_sender: Option<Sender<String>>,
) -> impl FnMut() -> io::Result<F> {
    let mut has_warned = false;
    move || loop {
        match (read(), &warning_sender) {
            (Err(cause), Some(sender)) if cause.kind() == ErrorKind::InvalidData => {
                if !std::mem::replace(&mut has_warned, true) {
                    sender.send(format!("corrupt frames are skipped ({cause})")).ok();
                }
            }
            (result, _) => return result,
        }
    }
}

/// Like `io::copy`, and flushes each chunk.
fn copy_unbuffered(mut input: impl Read, mut output: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BUFFER_BYTES];
    loop {
        match input.read(&mut buffer)? {
            0 => return Ok(()),
            length => output.write_all(&buffer[..length]).and_then(|()| output.flush())?,
        }
    }
}
