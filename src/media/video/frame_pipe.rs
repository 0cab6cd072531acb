//! The pipes that carry raw frames from an ffmpeg decoder to this process, and on to an ffmpeg encoder.

use std::io::{self, BufReader};
use std::process::{ChildStdin, ChildStdout, Command};
use std::sync::{Arc, Mutex, OnceLock};

use super::frame::{Frame, FrameFormat, check_frame_size};
use super::probe::VideoInfo;
use super::process::Process;
use super::{filters, nut};
use crate::sync::lock;

/// The encoder's input. It is closed, which ends the encoder's stream, once the reader and the writer are dropped.
struct EncoderInput {
    pipe: Mutex<ChildStdin>,
    header: OnceLock<nut::Header>,
}

/// Adds the output of a decoder whose first mapped stream is the video.
pub(super) fn add_decoder_output(ffmpeg: &mut Command, source: &VideoInfo, frame_format: FrameFormat) {
    ffmpeg.args(["-filter:v", &filters::build_decoder_filter(source, frame_format)]);
    ffmpeg.args(source.build_timing_options(&source.video.time_base));
    ffmpeg.args(["-map_chapters", "-1", "-c:v", "rawvideo", "-threads", "1", "-bsf:v", filters::UNIQUE_PTS_FILTER]);
    ffmpeg.args(["-f", "nut", "-write_index", "0", "pipe:1"]);
}

pub(super) fn connect_processes(
    decoder: &mut Process,
    encoder: &mut Process,
    frame_format: FrameFormat,
) -> (FrameReader, FrameWriter) {
    let (decoded, pipe) = (decoder.take_stdout(), encoder.take_stdin());
    #[cfg(target_os = "linux")]
    for descriptor in [std::os::fd::AsFd::as_fd(&decoded), std::os::fd::AsFd::as_fd(&pipe)] {
        enlarge_pipe(descriptor);
    }
    let encoder_input = Arc::new(EncoderInput { pipe: Mutex::new(pipe), header: OnceLock::new() });
    let nut = nut::Reader::new(BufReader::new(decoded));
    (FrameReader { nut, encoder_input: Arc::clone(&encoder_input), frame_format }, FrameWriter(encoder_input))
}

/// Raises a pipe's capacity from 64 KiB, so that a frame takes fewer context switches. A failure only costs speed.
#[cfg(target_os = "linux")]
pub(crate) fn enlarge_pipe(descriptor: std::os::fd::BorrowedFd) {
    /// Linux's default limit for an unprivileged process.
    const CAPACITY_BYTES: libc::c_int = 1 << 20;
    // SAFETY: `descriptor` is open, and `F_SETPIPE_SZ` takes an integer.
    unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&descriptor), libc::F_SETPIPE_SZ, CAPACITY_BYTES) };
}

pub(crate) struct FrameReader {
    nut: nut::Reader<BufReader<ChildStdout>>,
    encoder_input: Arc<EncoderInput>,
    frame_format: FrameFormat,
}

impl FrameReader {
    /// Returns `None` after the last frame. The header and any audio packets are forwarded to the encoder. A failure to
    /// do so is not reported here, because [`FrameWriter::write`] then fails too. `buffer` is an earlier frame to reuse.
    pub fn read(&mut self, buffer: Option<Frame>) -> io::Result<Option<Frame>> {
        let EncoderInput { pipe, header } = &*self.encoder_input;
        let header = match header.get() {
            Some(header) => header,
            None => {
                let Some(first_header) = self.nut.read_header()? else { return Ok(None) };
                first_header.write(&mut *lock(pipe)).ok();
                header.get_or_init(|| first_header)
            }
        };
        check_frame_size(header.size).map_err(io::Error::other)?;
        while let Some(frame_header) = self.nut.read_frame_header(header)? {
            let nut::FrameHeader { stream_index, pts, .. } = frame_header;
            if stream_index == nut::VIDEO_STREAM_INDEX {
                let mut frame = buffer.unwrap_or_else(|| Frame::zeroed(header.size, self.frame_format, 0, 0.0));
                (frame.pts, frame.seconds) = (pts, header.convert_to_seconds(pts));
                self.nut.read_samples(header, &frame_header, frame.bytes_mut())?;
                return Ok(Some(frame));
            }
            let mut packet = frame_header.allocate_packet()?;
            self.nut.read_samples(header, &frame_header, &mut packet)?;
            header.write_frame(&mut *lock(pipe), stream_index, pts, &packet).ok();
        }
        Ok(None)
    }
}

pub(crate) struct FrameWriter(Arc<EncoderInput>);

impl FrameWriter {
    pub fn write(&mut self, frame: &mut Frame) -> io::Result<()> {
        let header = self.0.header.get().expect("a frame is read before it is written");
        header.write_frame(&mut *lock(&self.0.pipe), nut::VIDEO_STREAM_INDEX, frame.pts, frame.bytes_mut())
    }
}
