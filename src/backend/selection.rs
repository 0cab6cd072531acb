//! Opens the device that a [`DeviceChoice`] names. A GPU is returned only after it passes the self-test.

use super::cuda::{self, Gpu, LaunchMode};
use super::{Device, DeviceChoice, DeviceOptions};
use crate::Result;
use crate::verification::{Scope, VERIFY_VARIABLE, open_verified_gpu};

impl Device {
    /// Opens the device that `options` choose.
    ///
    /// A GPU is compared with the CPU on its first use, and the result is cached. A GPU that fails is an error under
    /// [`DeviceChoice::Cuda`]. [`DeviceChoice::Auto`] then opens the CPU, and [`Device::passed_over`] gives the reason.
    pub fn open(options: &DeviceOptions) -> Result<Self> {
        select_device(options, Some(Scope::Inference))
    }

    /// A verified GPU, else the CPU.
    pub fn auto() -> Result<Self> {
        Self::open(&DeviceOptions::default())
    }

    /// Like [`Device::open`], but also verifies a GPU's backward pass and optimiser.
    #[doc(hidden)]
    pub fn open_for_training(options: &DeviceOptions) -> Result<Self> {
        select_device(options, Some(Scope::Training))
    }

    /// For tests and benchmarks: neither runs the self-test nor accesses its cache.
    #[doc(hidden)]
    pub fn open_unverified(options: &DeviceOptions) -> Result<Self> {
        select_device(options, None)
    }

    /// This device, reopened for training if it is a GPU that was verified only for inference.
    pub(crate) fn verify_for_training(&self) -> Result<Self> {
        if self.is_inference_only { Self::open_for_training(self.options()) } else { Ok(self.clone()) }
    }

    /// The GPU that [`DeviceChoice::Auto`] selects for inference, or `None` if the machine has no GPU.
    pub(crate) fn find_gpu(options: &DeviceOptions) -> Result<Option<Self>> {
        open_first_gpu(options, Some(Scope::Inference))
    }
}

/// A `scope` of `None` skips verification.
fn select_device(options: &DeviceOptions, scope: Option<Scope>) -> Result<Device> {
    match options.choice {
        DeviceChoice::Cpu => Device::open_cpu(options),
        DeviceChoice::Cuda(ordinal) => open_gpu(ordinal, options, scope),
        DeviceChoice::Auto => match open_first_gpu(options, scope) {
            Ok(Some(gpu)) => Ok(gpu),
            Ok(None) => Device::open_cpu(options),
            Err(error) => Ok(Device::open_cpu(options)?.with_fallback_reason(&error)),
        },
    }
}

/// Fails, with the last GPU's error, if there are GPUs and none is usable.
fn open_first_gpu(options: &DeviceOptions, scope: Option<Scope>) -> Result<Option<Device>> {
    let mut last_error = None;
    for ordinal in 0..cuda::count_candidate_devices() {
        match (open_gpu(ordinal, options, scope), &last_error) {
            (Ok(gpu), None) => return Ok(Some(gpu)),
            (Ok(gpu), Some(error)) => return Ok(Some(gpu.with_fallback_reason(error))),
            (Err(error), _) => last_error = Some(error),
        }
    }
    last_error.map_or(Ok(None), Err)
}

fn open_gpu(ordinal: usize, options: &DeviceOptions, scope: Option<Scope>) -> Result<Device> {
    let is_enabled = std::env::var_os(VERIFY_VARIABLE).is_none_or(|value| value != "0");
    let Some(scope) = scope.filter(|_| is_enabled) else {
        return Ok(Device::from_backend(Gpu::open(ordinal, LaunchMode::Concurrent, options.checked)?, options));
    };
    let (gpu, serial_mode_reason) = open_verified_gpu(ordinal, options, scope)?;
    let mut device = Device::from_backend(gpu, options);
    (device.is_inference_only, device.serial_mode_reason) = (scope == Scope::Inference, serial_mode_reason);
    Ok(device)
}
