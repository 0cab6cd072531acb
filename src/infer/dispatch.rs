//! Selects the device for each run under `auto`: the CPU until a GPU would repay its start-up, and the CPU again for
//! an image that fails on the GPU.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock};

use super::engine::Engine;
use crate::Result;
use crate::backend::{Device, DeviceChoice, DeviceOptions};
use crate::model::Weights;
use crate::sync::lock;

/// The time to initialise the driver, create a context, load the kernels and upload the weights. An estimate.
const GPU_STARTUP_SECONDS: f64 = 0.5;
/// In direct-convolution FLOP per second. `docs/performance.md` has times equal to 210 to 450 billion on one core.
const CPU_FLOPS_PER_THREAD: f64 = 300e9;
/// Further threads are assumed to add no throughput.
const MAX_SCALING_THREADS: usize = 16;

/// Called with the device that runs the first image, and again if a GPU is then opened or rejected.
pub type DeviceObserver = Box<dyn Fn(&Device) + Send + Sync>;

enum GpuState {
    Open(Box<Engine>),
    /// Holds the CPU device, with the reason that the GPU was rejected.
    Rejected(Device),
    Absent,
}

/// A GPU that is opened only when the workload is large enough.
struct DeferredGpu {
    state: OnceLock<GpuState>,
    /// The FLOP that the CPU completes during a GPU's start-up.
    break_even_flops: u64,
    completed_flops: AtomicU64,
    /// The number of images that the current job has yet to run.
    pending_image_count: AtomicU64,
}

pub(super) struct Dispatcher {
    initial: Engine,
    deferred_gpu: Option<DeferredGpu>,
    /// Opened when an image first fails on an `initial` GPU.
    cpu_fallback: Mutex<Option<Arc<Engine>>>,
    /// Has no values if `initial` is the CPU, which can return them.
    weights: Weights,
    observer: DeviceObserver,
    first_notification: Once,
}

impl Dispatcher {
    /// Runs on `device`, or on the CPU if `auto` selected a GPU that has no memory for `weights`.
    pub fn new(device: &Device, weights: &Weights) -> Result<Self> {
        let initial = match Engine::new(device, weights) {
            Err(error) if error.is_out_of_memory() && device.has_cpu_fallback() => {
                Engine::new(&Device::open_cpu(device.options())?.with_fallback_reason(&error), weights)?
            }
            result => result?,
        };
        let values = if initial.network.device().is_gpu() { weights.values.clone() } else { Vec::new() };
        let weights = Weights { values, origin: weights.origin.clone(), ..*weights };
        let (observer, first_notification) = (Box::new(|_: &Device| {}), Once::new());
        Ok(Self { initial, deferred_gpu: None, cpu_fallback: Mutex::default(), weights, observer, first_notification })
    }

    /// Under `auto`, makes no call to the CUDA driver.
    pub fn open(options: &DeviceOptions, weights: &Weights, observer: DeviceObserver) -> Result<Self> {
        if options.choice != DeviceChoice::Auto {
            let dispatcher = Self { observer, ..Self::new(&Device::open(options)?, weights)? };
            dispatcher.notify_first_device();
            return Ok(dispatcher);
        }
        let thread_count = options.threads.unwrap_or_else(rayon::current_num_threads).min(MAX_SCALING_THREADS);
        let deferred_gpu = Some(DeferredGpu {
            state: OnceLock::new(),
            break_even_flops: (GPU_STARTUP_SECONDS * CPU_FLOPS_PER_THREAD * thread_count as f64) as u64,
            completed_flops: AtomicU64::new(0),
            pending_image_count: AtomicU64::new(0),
        });
        Ok(Self { deferred_gpu, observer, ..Self::new(&Device::open_cpu(options)?, weights)? })
    }

    pub fn set_pending_image_count(&self, count: u64) {
        if let Some(deferred) = &self.deferred_gpu {
            deferred.pending_image_count.store(count, Ordering::Relaxed);
        }
    }

    pub fn get_device(&self) -> &Device {
        match self.get_gpu_state() {
            Some(GpuState::Rejected(cpu)) => cpu,
            _ => self.get_engine().network.device(),
        }
    }

    /// Opens the deferred GPU if the pending images, or this one and all earlier ones, take the CPU longer than the
    /// GPU's start-up. Every pending image is assumed to have `size`.
    pub fn prepare_engine(&self, size: [usize; 2]) -> &Engine {
        if let Some(deferred) = self.deferred_gpu.as_ref().filter(|deferred| deferred.state.get().is_none()) {
            let image_flops = self.initial.network.count_flops(size);
            let pending_flops = image_flops.saturating_mul(deferred.pending_image_count.load(Ordering::Relaxed));
            let cumulative_flops = image_flops.saturating_add(deferred.completed_flops.load(Ordering::Relaxed));
            if pending_flops.max(cumulative_flops) > deferred.break_even_flops {
                deferred.state.get_or_init(|| run_on_new_thread(|| self.open_gpu()));
            }
        }
        self.notify_first_device();
        self.get_engine()
    }

    /// Counts `image_count` images of `size` as completed.
    pub fn record_completed(&self, size: [usize; 2], image_count: u64) {
        if let Some(deferred) = self.deferred_gpu.as_ref().filter(|deferred| deferred.state.get().is_none()) {
            deferred.completed_flops.fetch_add(self.initial.network.count_flops(size) * image_count, Ordering::Relaxed);
            let decrement = |count: u64| count.saturating_sub(image_count);
            deferred.pending_image_count.update(Ordering::Relaxed, Ordering::Relaxed, decrement);
        }
    }

    /// Calls `run` with the CPU's engine.
    pub fn run_on_cpu<T>(&self, run: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        let device = self.initial.network.device();
        if !device.is_gpu() {
            return run(&self.initial);
        }
        let mut fallback = lock(&self.cpu_fallback);
        let engine = match &*fallback {
            Some(engine) => engine.clone(),
            None => {
                let engine = run_on_new_thread(|| Engine::new(&Device::open_cpu(device.options())?, &self.weights))?;
                fallback.insert(Arc::new(engine)).clone()
            }
        };
        drop(fallback);
        run(&engine)
    }

    fn get_gpu_state(&self) -> Option<&GpuState> {
        self.deferred_gpu.as_ref()?.state.get()
    }

    fn get_engine(&self) -> &Engine {
        match self.get_gpu_state() {
            Some(GpuState::Open(engine)) => engine,
            _ => &self.initial,
        }
    }

    fn open_gpu(&self) -> GpuState {
        let cpu = self.initial.network.device();
        let create_engine = |gpu: Device| {
            Engine::new(&gpu, &Weights { values: self.initial.network.read_parameters()?, ..self.weights.clone() })
        };
        let state = match Device::find_gpu(cpu.options()).and_then(|gpu| gpu.map(create_engine).transpose()) {
            Ok(Some(engine)) => GpuState::Open(Box::new(engine)),
            Ok(None) => return GpuState::Absent,
            Err(error) => GpuState::Rejected(cpu.clone().with_fallback_reason(&error)),
        };
        // This notification replaces the first one, if that is still due.
        self.first_notification.call_once(|| {});
        (self.observer)(match &state {
            GpuState::Open(engine) => engine.network.device(),
            GpuState::Rejected(cpu) => cpu,
            GpuState::Absent => cpu,
        });
        state
    }

    fn notify_first_device(&self) {
        self.first_notification.call_once(|| (self.observer)(self.get_device()));
    }
}

/// For `work` that runs a graph on the CPU while the caller holds a lock. A rayon worker that waited for the graph itself
/// could steal a job that takes the same lock.
fn run_on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| resume_unwind(panic))
}
