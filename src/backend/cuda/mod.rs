//! The CUDA back end: fp16 activations, fp32 accumulation and the kernels of `kernels/`. See `docs/cuda.md`.

mod cache;
mod driver;
mod footprint;
mod kernel_params;
#[cfg(all(test, target_os = "linux"))]
mod layout_check;
mod lower;
mod parameters;
mod program;
mod schedule;
mod session;
mod tuning;
mod weights;

pub use cache::{CACHE_DIRECTORY_VARIABLE, Cache};
pub(crate) use driver::has_kernel_faulted;
pub use tuning::{TUNING_CHOICES, TUNING_VARIABLE};

use std::sync::Arc;

use bytesize::ByteSize;

use self::driver::{Context, DeviceProperties, Kernels};
use self::footprint::MemoryFootprint;
use self::session::CudaSession;
use self::tuning::{AutotuneMode, Tuning};
use super::{Backend, Session};
use crate::Result;
use crate::graph::Graph;

/// How many ordinals `auto` should try: 0 with no driver or no GPU, and at least 1 where a driver is
/// present but unusable, so that `open` can report the reason.
pub fn count_candidate_devices() -> usize {
    driver::get_device_count().unwrap_or(1)
}

/// The cache for GPU `ordinal`. Creates no context.
pub(crate) fn open_cache(ordinal: usize) -> Result<Cache> {
    Ok(Cache::new(&driver::find_supported_device(ordinal)?.1))
}

/// Whether kernels may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaunchMode {
    /// Programmatic dependent launch and the side stream are allowed.
    Concurrent,
    /// Both are disabled, whatever the tuning is.
    Serial,
}

impl std::fmt::Display for LaunchMode {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let preposition = if *self == Self::Serial { "without" } else { "with" };
        write!(formatter, "{preposition} programmatic dependent launch and the side stream")
    }
}

/// What the choice of kernels depends on.
#[derive(Clone)]
struct Target {
    properties: DeviceProperties,
    tuning: Tuning,
}

#[derive(Clone)]
pub(crate) struct Gpu {
    context: Arc<Context>,
    kernels: Arc<Kernels>,
    target: Target,
    checked: bool,
}

impl Gpu {
    /// Opens GPU `ordinal` without verifying it, or returns why it cannot be used.
    pub(crate) fn open(ordinal: usize, mode: LaunchMode, checked: bool) -> Result<Self> {
        let mut tuning = Tuning::from_environment()?;
        if mode == LaunchMode::Serial {
            (tuning.no_side_stream, tuning.no_pdl) = (true, true);
        }
        let context = Context::open(ordinal)?;
        let target = Target { properties: context.get_properties().clone(), tuning };
        let kernels = Arc::new(Kernels::new(&context));
        // Fails while another device can still be selected, if this build has no code for the GPU.
        kernels.find(weights::PACK_KERNEL)?;
        Ok(Self { context, kernels, target, checked })
    }

    /// The same GPU, with kernels selected as for two multiprocessors. A small image then uses the large tiles and
    /// the persistent blocks of a real workload, and its deep levels use the small tiles.
    pub(crate) fn scale_down_for_self_test(&self) -> Self {
        let mut gpu = self.clone();
        gpu.target.properties.multiprocessors = 2;
        gpu.target.tuning.autotune = AutotuneMode::Never;
        gpu
    }

    /// Whether a driver call has failed for a reason outside this program, such as a watchdog timeout.
    pub(crate) fn has_transient_error(&self) -> bool {
        self.context.has_transient_error()
    }
}

impl Backend for Gpu {
    fn name(&self) -> String {
        format!("cuda:{}", self.target.properties.ordinal)
    }

    fn description(&self) -> String {
        let DeviceProperties { name, capability, memory, .. } = &self.target.properties;
        format!("{name}, sm_{capability}, {}", ByteSize(*memory))
    }

    fn uses_half_precision(&self) -> bool {
        true
    }

    fn free_memory(&self) -> Result<u64> {
        self.context.query_free_memory()
    }

    fn estimate_memory(&self, graph: &Graph) -> u64 {
        MemoryFootprint::new(self, graph).count_bytes() as u64
    }

    fn open_session(&self, values: &[f32], trainable_count: usize) -> Result<Box<dyn Session>> {
        Ok(Box::new(CudaSession::new(self, values, trainable_count)?))
    }
}
