//! The fixture that the integration tests share: a temporary directory, and `tnet-engine` run inside it.
//!
//! A suite includes it with `#[path = "../common/mod.rs"] mod common;`, and adds its own helpers in a further
//! `impl TestDirectory` block.

#![allow(dead_code, reason = "each test suite uses a subset")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;
use tnet_engine::backend::Device;
use tnet_engine::infer::{Dehazer, Options};
use tnet_engine::model::Weights;

pub const EXECUTABLE: &str = env!("CARGO_BIN_EXE_tnet-engine");

/// Creates a dehazer on the CPU.
pub fn create_dehazer(weights: &Weights, options: Options) -> Dehazer {
    Dehazer::new(&Device::cpu().unwrap(), weights, options).unwrap()
}

/// Returns the peak resident memory of a running process, in bytes. It requires Linux.
pub fn read_peak_memory(process_id: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process_id}/status")).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

/// A temporary directory that is removed on drop. Every `name` is relative to it.
pub struct TestDirectory(TempDir);

impl TestDirectory {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root().join(name)
    }

    /// Creates the parent directories of `name`, and returns its path.
    pub fn create_parents(&self, name: impl AsRef<Path>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        fs::write(self.create_parents(name), bytes).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: impl AsRef<Path>) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Returns the sorted relative paths of all files under `subdirectory`, including hidden ones.
    pub fn list_files(&self, subdirectory: &str) -> Vec<String> {
        let root = self.path(subdirectory);
        let entries = walkdir::WalkDir::new(&root).sort_by_file_name().into_iter().map(Result::unwrap);
        let files = entries.filter(|entry| entry.file_type().is_file());
        files.map(|entry| entry.path().strip_prefix(&root).unwrap().to_string_lossy().replace('\\', "/")).collect()
    }

    /// Creates a `tnet-engine` command that runs in this directory. `arguments` is split at whitespace.
    pub fn create_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(EXECUTABLE);
        command.env(tnet_engine::backend::cuda::CACHE_DIRECTORY_VARIABLE, env!("CARGO_TARGET_TMPDIR"));
        command.current_dir(self.root()).args(arguments.split_whitespace());
        command
    }

    /// Runs `tnet-engine`, and asserts that it exits with `expected_code`.
    #[track_caller]
    pub fn run_expecting(&self, expected_code: i32, arguments: &str) -> CommandOutput {
        CommandOutput::from(self.create_command(arguments).output().unwrap()).assert_exit_code(expected_code)
    }

    /// Runs `tnet-engine`, and asserts that it succeeds.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> CommandOutput {
        self.run_expecting(0, arguments)
    }
}

pub struct CommandOutput {
    /// `None` if a signal ended the process.
    pub exit_code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl From<Output> for CommandOutput {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        Self { exit_code: status.code(), stdout, stderr: String::from_utf8(stderr).unwrap() }
    }
}

impl CommandOutput {
    /// Runs `command` to completion, with `stdin` as its standard input.
    pub fn capture(command: Command, stdin: &[u8]) -> Self {
        assert_cmd::Command::from_std(command).write_stdin(stdin).output().unwrap().into()
    }

    pub fn stdout_text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn parse_json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_exit_code(self, expected: i32) -> Self {
        assert_eq!(self.exit_code, Some(expected), "{}{}", String::from_utf8_lossy(&self.stdout), self.stderr);
        self
    }

    /// Asserts that standard error contains `expected`.
    #[track_caller]
    pub fn assert_contains(self, expected: &str) -> Self {
        assert!(self.stderr.contains(expected), "no {expected:?} in:\n{}", self.stderr);
        self
    }

    /// Asserts both the exit code and that standard error contains `expected_message`.
    #[track_caller]
    pub fn assert_exit(self, expected_code: i32, expected_message: &str) -> Self {
        self.assert_exit_code(expected_code).assert_contains(expected_message)
    }
}
