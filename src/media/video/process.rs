//! A cancellable `ffmpeg` or `ffprobe` subprocess that is killed on drop.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use super::container::DEMUXERS;
use crate::{Error, Result};

/// The interval at which the stop flag is checked.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The number of lines kept from the start of a log, and from its end.
const RETAINED_LOG_LINES: usize = 3;
const MAX_LOG_LINE_BYTES: u64 = 4096;

/// Creates a command for `program` that logs only errors.
pub(super) fn create_command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.args(["-hide_banner", "-loglevel", "repeat+error"]);
    if program == "ffmpeg" {
        command.arg("-nostdin");
    }
    command.env_remove("FFREPORT").env("AV_LOG_FORCE_NOCOLOR", "1").env("SVT_LOG", "1");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // A separate process group does not receive Ctrl-C, so an interruption is not reported as an ffmpeg failure.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command
}

/// The `file:` prefix prevents ffmpeg from parsing `path` as a protocol or an option.
pub(super) fn to_file_url(path: &Path) -> OsString {
    let mut url = OsString::from("file:");
    url.push(path);
    url
}

/// Adds `path` as an input, with whitelists that prevent it from opening other files or URLs.
pub(super) fn add_input<'a>(command: &'a mut Command, path: &Path) -> &'a mut Command {
    command.args(["-protocol_whitelist", "file", "-format_whitelist", DEMUXERS, "-i"]).arg(to_file_url(path))
}

/// Like [`add_input`], for standard input, of which at most `probe_seconds` are read to identify the streams.
pub(super) fn add_pipe_input(command: &mut Command, probe_seconds: u32) -> &mut Command {
    command.args(["-analyzeduration", &format!("{probe_seconds}M")]);
    command.args(["-protocol_whitelist", "pipe", "-format_whitelist", DEMUXERS, "-i", "pipe:0"]).stdin(Stdio::piped())
}

/// The exit status and error log of a subprocess.
pub(super) struct ProcessOutput {
    pub status: ExitStatus,
    /// The first and last lines of standard error.
    pub log: Vec<String>,
}

impl ProcessOutput {
    pub fn log_contains(&self, phrases: &[&str]) -> bool {
        self.log.iter().any(|line| phrases.iter().any(|phrase| line.contains(phrase)))
    }

    /// Returns the first two errors, which name the root cause, or the exit status if the log is empty.
    pub fn summarise_errors(&self) -> String {
        if self.log.is_empty() { self.status.to_string() } else { self.log[..self.log.len().min(2)].join("; ") }
    }
}

pub(super) struct Process {
    child: Child,
    /// Receives the log when the process closes its standard error.
    log: Receiver<Vec<String>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command.spawn().map_err(|cause| {
            let program = command.get_program().display();
            Error::Failed(match cause.kind() {
                ErrorKind::NotFound => format!(
                    "video needs ffmpeg and ffprobe, and {program} is not on the PATH: install them with `apt install \
                     ffmpeg`, `brew install ffmpeg` or `winget install ffmpeg`, or from https://ffmpeg.org/download.html"
                ),
                _ => format!("cannot start {program}: {cause}"),
            })
        })?;
        let (stderr, (sender, log)) = (child.stderr.take().expect("standard error is piped"), channel());
        std::thread::spawn(move || sender.send(read_log(stderr)));
        Ok(Self { child, log })
    }

    /// Runs `command` to completion, and returns its standard output with its exit status and log.
    pub fn run(command: &mut Command, stop_flag: &AtomicBool) -> Result<(String, ProcessOutput)> {
        Self::spawn(command)?.read_text(stop_flag)
    }

    /// Like [`Process::read_to_end`], for UTF-8 output.
    pub fn read_text(self, stop_flag: &AtomicBool) -> Result<(String, ProcessOutput)> {
        self.read_to_end(stop_flag).map(|(bytes, output)| (String::from_utf8_lossy(&bytes).into_owned(), output))
    }

    /// Waits for the process to exit, and returns its standard output with its exit status and log.
    pub fn read_to_end(mut self, stop_flag: &AtomicBool) -> Result<(Vec<u8>, ProcessOutput)> {
        let mut stdout = self.take_stdout();
        let reader = std::thread::spawn(move || {
            let mut bytes = Vec::new();
            stdout.read_to_end(&mut bytes).map(|_| bytes)
        });
        let output = self.wait(stop_flag)?;
        Ok((reader.join().expect("reading does not panic").map_err(create_io_error)?, output))
    }

    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("standard input is piped, and taken once")
    }

    pub fn take_stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().expect("standard output is piped, and taken once")
    }

    pub fn wait(&mut self, stop_flag: &AtomicBool) -> Result<ProcessOutput> {
        loop {
            let log = self.log.recv_timeout(POLL_INTERVAL);
            if stop_flag.load(Ordering::Relaxed) {
                return Err(Error::Interrupted);
            }
            if log != Err(RecvTimeoutError::Timeout) {
                return Ok(ProcessOutput {
                    status: self.child.wait().map_err(create_io_error)?,
                    log: log.unwrap_or_default(),
                });
            }
        }
    }

    pub fn kill(&mut self) {
        // These calls fail only if the process has already exited.
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn create_io_error(cause: std::io::Error) -> Error {
    Error::Failed(format!("I/O error in communication with ffmpeg: {cause}"))
}

/// Drains `stderr` in bounded memory, so that the process never blocks on a full pipe.
fn read_log(stderr: impl Read) -> Vec<String> {
    let (mut stderr, mut log, mut bytes) = (BufReader::new(stderr), Vec::new(), Vec::new());
    while stderr.by_ref().take(MAX_LOG_LINE_BYTES).read_until(b'\n', &mut bytes).is_ok_and(|length| length > 0) {
        let line = String::from_utf8_lossy(&bytes);
        let mut message = line.trim();
        // Strip context prefixes such as `[h264 @ 0x55d0c8] `.
        while let Some((_, rest)) = message.split_once("] ").filter(|_| message.starts_with('[')) {
            message = rest;
        }
        if !message.is_empty() {
            log.push(message.to_owned());
        }
        if log.len() > 2 * RETAINED_LOG_LINES {
            log.remove(RETAINED_LOG_LINES);
        }
        bytes.clear();
    }
    log
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_log_keeps_first_and_last_lines() {
        let text: String = (0..1000).map(|line| format!("[h264 @ 0x1] [error] {line}\n")).collect();
        assert_eq!(read_log(text.as_bytes()), ["0", "1", "2", "997", "998", "999"]);
    }
}
