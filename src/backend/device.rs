//! An open device and its memory limit.

use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use super::Backend;
use super::cpu::{self, Cpu, InstructionSet};
use crate::{Error, Result};

/// Which device to open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A usable GPU, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The NVIDIA GPU with this ordinal, with no CPU fallback.
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| "expected auto, cpu, cuda or cuda:N".into()),
        }
    }
}

/// How to open a [`Device`].
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    /// The device to open.
    pub choice: DeviceChoice,
    /// CPU threads. The default is one for each core.
    pub threads: Option<usize>,
    /// A limit in bytes, where less than the device's free memory should be used.
    pub memory: Option<u64>,
    /// Run CPU inference in fp32. By default, AVX2 CPUs multiply 16-bit integers, which changes an 8-bit sample by at
    /// most 1. `TNET_FULL_PRECISION=1` has the same effect.
    pub full_precision: bool,
    /// The default is the widest that the CPU has.
    #[doc(hidden)]
    pub instruction_set: Option<InstructionSet>,
    /// For tests and sanitizers: give each buffer its own allocation, initialised to NaN, so that out-of-bounds and
    /// uninitialised reads are detected.
    #[doc(hidden)]
    pub checked: bool,
}

impl DeviceOptions {
    /// The free host memory in bytes, capped at the `memory` limit.
    #[doc(hidden)]
    pub fn get_available_host_memory(&self) -> u64 {
        cpu::free_memory().min(self.memory.unwrap_or(u64::MAX))
    }
}

/// A back end, and the options that it was opened with. Clones share it.
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
    options: DeviceOptions,
    fallback_reason: Option<String>,
    /// Whether it is a GPU whose backward pass has yet to be verified.
    pub(super) is_inference_only: bool,
    pub(super) serial_mode_reason: Option<String>,
}

impl Device {
    pub(crate) fn from_backend(backend: impl Backend + 'static, options: &DeviceOptions) -> Self {
        let (backend, options) = (Arc::new(backend), options.clone());
        Self { backend, options, fallback_reason: None, is_inference_only: false, serial_mode_reason: None }
    }

    /// Opens the CPU, whatever `options.choice` is.
    pub(crate) fn open_cpu(options: &DeviceOptions) -> Result<Self> {
        Ok(Self::from_backend(Cpu::new(options)?, options))
    }

    /// Records the `error` for which `auto` rejected a GPU.
    pub(crate) fn with_fallback_reason(self, error: &Error) -> Self {
        Self { fallback_reason: Some(error.to_string()), ..self }
    }

    /// The CPU, on every core.
    pub fn cpu() -> Result<Self> {
        Self::open_cpu(&DeviceOptions { choice: DeviceChoice::Cpu, ..DeviceOptions::default() })
    }

    /// The options that it was opened with.
    pub fn options(&self) -> &DeviceOptions {
        &self.options
    }

    /// Whether the device is a GPU.
    pub fn is_gpu(&self) -> bool {
        self.name() != "cpu"
    }

    /// The reason why `auto` rejected a GPU that it detected.
    pub fn passed_over(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }

    /// How this GPU failed verification in the concurrent launch mode, if it runs in the serial mode for that reason.
    #[doc(hidden)]
    pub fn get_serial_mode_reason(&self) -> Option<&str> {
        self.serial_mode_reason.as_deref()
    }

    /// Whether `auto` selected this GPU, so that work that fails on it may be repeated on the CPU.
    pub(crate) fn has_cpu_fallback(&self) -> bool {
        self.options.choice == DeviceChoice::Auto && self.is_gpu()
    }

    /// The device's free memory in bytes, capped at [`DeviceOptions::memory`].
    pub fn available_memory(&self) -> Result<u64> {
        Ok(self.free_memory()?.min(self.options.memory.unwrap_or(u64::MAX)))
    }

    /// Returns [`Error::OutOfMemory`] if `needed` bytes are not available. `advice` receives the available bytes.
    pub(crate) fn check_memory(&self, needed: u64, advice: impl FnOnce(u64) -> String) -> Result<()> {
        let available = self.available_memory()?;
        if needed <= available {
            return Ok(());
        }
        Err(Error::OutOfMemory { needed, available, advice: format!(" on {}; {}", self.name(), advice(available)) })
    }
}

#[doc(hidden)]
impl Deref for Device {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.backend
    }
}
