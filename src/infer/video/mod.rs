//! Video dehazing. Decoding, the network, the correction and encoding run concurrently.

mod alignment;
mod analysis;
mod causal;
mod colour_match;
mod interpolator;
mod motion;
mod picture;
mod planes;
mod predictor;
mod selector;
mod smoother;
mod stream;
mod tone_map;

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use self::analysis::{Analysis, FrameAnalyser};
use self::interpolator::KeyframeInterpolator;
use self::picture::{FrameCorrection, Picture};
use self::predictor::PredictorFitter;
use self::selector::{KeyframeSelector, MAX_FRAMES_PER_KEYFRAME, SECONDS_PER_KEYFRAME};
pub(super) use self::stream::StreamJob;
use super::batcher::MAX_BATCH_SIZE;
use super::dehazer::get_image_size;
use super::{Dehazer, Run};
use crate::media::video::{ClipFiles, Encoding, Frame, FrameReader, FrameWriter, Transcode};
use crate::model::Outputs;
use crate::{Error, Result};

/// The frame buffers beyond those that wait for a keyframe. They keep the decoder and the encoder busy meanwhile.
const SPARE_FRAME_COUNT: usize = 3;
/// Per working-size pixel: the keyframes, the averaged map, a fit's moments, and the planes' coefficients.
const BYTES_PER_CELL: u64 = 320;
/// Per working-size pixel of each buffered frame: its map.
const BYTES_PER_BUFFERED_CELL: u64 = 36;
/// On a GPU, up to this many further frames are buffered so that their keyframes run as one batch.
const MAX_LOOKAHEAD_FRAMES: u64 = 16;
/// The lookahead buffer's limit.
const MAX_LOOKAHEAD_BYTES: u64 = 256 << 20;
/// Used only to estimate the workload.
const TYPICAL_FRAME_RATE: f64 = 30.0;

/// The options for dehazing a video.
#[derive(Clone, Debug, PartialEq)]
pub struct ClipOptions {
    /// The encoder's settings.
    pub encoding: Encoding,
    /// The time constant of temporal smoothing in seconds, up to [`ClipOptions::MAX_SMOOTHING`]. 0 disables it.
    pub smoothing: f32,
    /// Run the network on every frame, instead of on keyframes.
    pub every_frame: bool,
    /// Ignore decode errors and keep the decodable frames, instead of rejecting a corrupt video.
    pub salvage: bool,
}

impl ClipOptions {
    /// In seconds.
    pub const DEFAULT_SMOOTHING: f32 = 0.5;
    /// In seconds.
    pub const MAX_SMOOTHING: f32 = 3600.0;

    fn check(&self) -> Result<()> {
        let (max, actual) = (Self::MAX_SMOOTHING, self.smoothing);
        if (0.0..=max).contains(&actual) {
            return Ok(());
        }
        Err(Error::Usage(format!("smoothing must be from 0 to {max} seconds, not {actual}")))
    }
}

impl Default for ClipOptions {
    fn default() -> Self {
        Self { encoding: Encoding::default(), smoothing: Self::DEFAULT_SMOOTHING, every_frame: false, salvage: false }
    }
}

/// The result of dehazing one video.
#[derive(Clone, Debug, Default)]
pub struct ClipReport {
    /// In pixels, after rotation.
    pub width: usize,
    /// In pixels, after rotation.
    pub height: usize,
    /// The number of frames written.
    pub frames: u64,
    /// Its time is summed over the frames, and excludes decoding and encoding.
    pub run: Run,
    /// The data that was dropped, and the decode errors that were ignored.
    pub warnings: Vec<String>,
}

impl Dehazer {
    /// Dehazes `files.input` into `files.partial`, with the `ffmpeg` and `ffprobe` on the `PATH`.
    ///
    /// `on_progress` receives the number of frames written and, if the video declares its duration, the fraction done.
    /// Setting `stop` returns [`Error::Interrupted`]. No child process outlives the call.
    pub fn dehaze_clip(
        &self,
        files: ClipFiles,
        options: &ClipOptions,
        stop: &AtomicBool,
        mut on_progress: impl FnMut(u64, Option<f64>),
    ) -> Result<ClipReport> {
        options.check()?;
        let transcode = Transcode::plan(files, &options.encoding, options.salvage, stop)?;
        let (device_options, size @ [width, height]) = (self.device().options(), transcode.frame_size());
        let network_size = self.compute_working_size(width, height).unwrap_or(size);
        let cell_count: usize = network_size.iter().product();
        let every_frame = options.every_frame || network_size == size;
        let buffer_count = SPARE_FRAME_COUNT + if every_frame { 1 } else { MAX_FRAMES_PER_KEYFRAME };
        let needed = self.check_frame_memory(size, transcode.frame_bytes(), buffer_count)?;
        let keyframe_rate = if every_frame { TYPICAL_FRAME_RATE } else { SECONDS_PER_KEYFRAME.recip() };
        self.set_pending_image_count((transcode.get_duration().unwrap_or(0.0) * keyframe_rate) as u64);
        self.prepare_engine(network_size);
        self.set_pending_image_count(0);
        // A buffered frame has an input and an output of three floats for each cell.
        let buffered_frame_bytes = transcode.frame_bytes() + (cell_count * size_of::<[f32; 6]>()) as u64;
        let lookahead_bytes = device_options.memory.map_or(u64::MAX, |limit| limit - needed).min(MAX_LOOKAHEAD_BYTES);
        let max_lookahead = if self.device().is_gpu() { MAX_LOOKAHEAD_FRAMES } else { 0 };
        let lookahead = (lookahead_bytes / buffered_frame_bytes).min(max_lookahead) as usize;
        let analyser = FrameAnalyser::new(self, transcode.is_equirectangular());
        let (mut running, reader, writer) = transcode.start(device_options.threads)?;
        // The frame buffers circulate through three channels, so their number bounds each. `None` is not yet allocated.
        let (to_reader, free_buffers) = channel();
        (0..buffer_count + lookahead).for_each(|_| _ = to_reader.send(None));
        let (to_network, analysed_frames) = channel();
        let (to_writer, fitted) = channel();
        let (to_monitor, timestamps) = channel();
        let (mut frames, mut stage_times) = (0, [Duration::ZERO; 2]);
        let (monitor_result, read_result, report, write_result) = std::thread::scope(|scope| {
            let [read_time, write_time] = &mut stage_times;
            let reader_thread =
                scope.spawn(move || read_frames(reader, analyser, every_frame, free_buffers, to_network, read_time));
            let network_thread = scope.spawn(move || self.fit_frames(options, lookahead, analysed_frames, to_writer));
            let writer_thread =
                scope.spawn(move || self.write_frames(fitted, writer, to_reader, to_monitor, write_time));
            let monitor_result = running.monitor_progress(timestamps, |fraction| {
                frames += 1;
                on_progress(frames, fraction);
            });
            (monitor_result, join_thread(reader_thread), join_thread(network_thread), join_thread(writer_thread))
        });
        monitor_result?;
        let mut report = report?;
        report.run.time += stage_times.iter().sum::<Duration>();
        Ok(ClipReport { frames, warnings: running.finish(read_result, write_result)?, ..report })
    }

    /// Returns the memory that `frame_count` buffered frames of `size` and their filtering take, if it is available.
    fn check_frame_memory(&self, size: [usize; 2], frame_bytes: u64, frame_count: usize) -> Result<u64> {
        let cell_count = self.compute_working_size(size[0], size[1]).unwrap_or(size).iter().product::<usize>() as u64;
        let needed =
            (frame_bytes + cell_count * BYTES_PER_BUFFERED_CELL) * frame_count as u64 + cell_count * BYTES_PER_CELL;
        match self.device().options().memory {
            Some(available) if available < needed => {
                Err(Error::OutOfMemory { needed, available, advice: " for frames".into() })
            }
            _ => Ok(needed),
        }
    }

    // Each of the three threads returns `Ok` when its channel disconnects. The thread that failed returns the error.

    fn fit_frames(
        &self,
        options: &ClipOptions,
        lookahead: usize,
        analysed_frames: Receiver<(Frame, Analysis)>,
        sender: Sender<(Frame, FrameCorrection)>,
    ) -> Result<ClipReport> {
        let mut interpolator = KeyframeInterpolator::new(PredictorFitter::new(self, options.smoothing));
        let (mut elapsed, mut size) = (Duration::ZERO, [0, 0]);
        // If the writer has failed, the reader runs out of buffers, which ends this loop.
        let mut emit = |frame, correction| _ = sender.send((frame, correction));
        loop {
            let mut window = receive_window(&analysed_frames, lookahead);
            let Some((frame, _)) = window.front() else { break };
            size = frame.size;
            measure_time(&mut elapsed, || {
                self.run_keyframes(&mut window, &mut interpolator.fitter.run)?;
                window.into_iter().try_for_each(|(frame, analysis)| interpolator.push(frame, analysis, &mut emit))
            })?;
        }
        measure_time(&mut elapsed, || interpolator.flush(&mut emit))?;
        let mut run = interpolator.fitter.run;
        run.time = elapsed;
        Ok(ClipReport { width: size[0], height: size[1], run, ..ClipReport::default() })
    }

    /// Computes the network's output for every keyframe in `window`.
    fn run_keyframes(&self, window: &mut VecDeque<(Frame, Analysis)>, run: &mut Run) -> Result<()> {
        let mut keyframes: Vec<_> =
            window.iter_mut().map(|(_, analysis)| analysis).filter(|analysis| analysis.is_keyframe).collect();
        for batch in keyframes.chunk_by_mut(|first, second| first.content == second.content) {
            let inputs: Vec<_> = batch.iter().map(|analysis| analysis.create_network_input()).collect();
            let images: Vec<&[f32]> = inputs.iter().map(|input| &input.as_raw()[..]).collect();
            let outputs = self.run_images(get_image_size(&inputs[0]), &images, Outputs::Last, run)?;
            batch.iter_mut().zip(outputs).for_each(|(analysis, mut stages)| analysis.network_output = stages.pop());
        }
        Ok(())
    }

    fn write_frames(
        &self,
        fitted: Receiver<(Frame, FrameCorrection)>,
        mut writer: FrameWriter,
        free_buffers: Sender<Option<Frame>>,
        timestamps: Sender<f64>,
        elapsed: &mut Duration,
    ) -> io::Result<()> {
        for (mut frame, correction) in fitted {
            measure_time(elapsed, || frame.apply_correction(&correction, self.strength));
            writer.write(&mut frame)?;
            if timestamps.send(frame.seconds).is_err() {
                break;
            }
            // The reader has exited after the last frame.
            free_buffers.send(Some(frame)).ok();
        }
        Ok(())
    }
}

fn read_frames(
    mut reader: FrameReader,
    mut analyser: FrameAnalyser,
    every_frame: bool,
    free_buffers: Receiver<Option<Frame>>,
    sender: Sender<(Frame, Analysis)>,
    elapsed: &mut Duration,
) -> io::Result<()> {
    let mut selector = KeyframeSelector::default();
    while let Ok(buffer) = free_buffers.recv()
        && let Some(frame) = reader.read(buffer)?
    {
        let mut analysis = measure_time(elapsed, || analyser.analyse_frame(&frame));
        analysis.is_keyframe =
            selector.add_frame(&analysis.change, frame.seconds) || every_frame || analysis.is_full_resolution();
        if analysis.is_keyframe {
            selector.start_interval(frame.seconds);
        }
        if sender.send((frame, analysis)).is_err() {
            break;
        }
    }
    Ok(())
}

/// Receives one frame and up to `lookahead` more, stopping at a full batch of keyframes. Empty after the last frame.
fn receive_window(frames: &Receiver<(Frame, Analysis)>, lookahead: usize) -> VecDeque<(Frame, Analysis)> {
    let (mut window, mut keyframe_count) = (VecDeque::new(), 0);
    while window.len() <= lookahead
        && keyframe_count < MAX_BATCH_SIZE
        && let Ok((frame, analysis)) = frames.recv()
    {
        keyframe_count += usize::from(analysis.is_keyframe);
        window.push_back((frame, analysis));
    }
    window
}

fn measure_time<T>(elapsed: &mut Duration, work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    *elapsed += start.elapsed();
    result
}

fn join_thread<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
