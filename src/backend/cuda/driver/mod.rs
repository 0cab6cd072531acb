//! Owned handles over cudarc's `result` layer. Its safe layer lacks programmatic dependent launch, and ties each buffer
//! to one stream.

mod kernels;
mod memory;
mod stream;

pub use kernels::{Function, Kernel, Kernels, Launch};
pub use memory::{Address, DeviceMemory, PinnedMemory};
pub use stream::{Event, GraphExec, Stream};

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::sync::lock;
use crate::{Error, Result};

pub mod built {
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

/// Turing, the first with `ldmatrix`.
const MIN_CAPABILITY: usize = 75;
/// As 1000 * major + 10 * minor. Earlier drivers may not support compressed fatbins, or capturing a programmatic
/// dependent launch.
const MIN_DRIVER_VERSION: i32 = 12_040;

/// Errors that corrupt the context. `cuda.h` says that only a new process is sure to recover from one.
const KERNEL_FAULTS: [CUresult; 8] = [
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ASSERT,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
];
/// Errors that come from the machine's state, and not from the kernels.
const TRANSIENT_ERRORS: [CUresult; 5] = [
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    CUresult::CUDA_ERROR_ECC_UNCORRECTABLE,
    CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE,
    CUresult::CUDA_ERROR_OPERATING_SYSTEM,
    CUresult::CUDA_ERROR_UNKNOWN,
];

static HAS_KERNEL_FAULTED: AtomicBool = AtomicBool::new(false);

/// Whether a kernel has faulted in any context of this process.
pub fn has_kernel_faulted() -> bool {
    HAS_KERNEL_FAULTED.load(Ordering::Relaxed)
}

#[derive(Clone, Debug)]
pub struct DeviceProperties {
    pub ordinal: usize,
    pub name: String,
    /// As in `sm_90`.
    pub capability: usize,
    pub memory: u64,
    pub multiprocessors: usize,
    /// The CUDA version that the driver supports, as 1000 * major + 10 * minor.
    pub driver_version: i32,
    /// Per multiprocessor.
    shared_bytes: usize,
    /// The opt-in maximum per block.
    block_shared_bytes: usize,
}

/// A GPU's primary context.
pub struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    properties: DeviceProperties,
    /// Whether the GPU shares physical memory with the host.
    is_integrated: bool,
    has_transient_error: AtomicBool,
}

// SAFETY: the driver lets any thread use a context, and `call` makes it current before each use.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Converts a driver error to an [`Error`] that names the failed operation.
trait CudaContextExt<T> {
    fn with_context(self, operation: &str) -> Result<T>;
}

impl<T> CudaContextExt<T> for Result<T, DriverError> {
    fn with_context(self, operation: &str) -> Result<T> {
        self.map_err(|error| {
            if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                let advice = "close other programs that use the GPU";
                return Error::DriverOutOfMemory(format!("CUDA ran out of memory while {operation}; {advice}"));
            }
            let cause = error.error_string().map_or(format!("{:?}", error.0), |text| text.to_string_lossy().into());
            Error::Device(format!("CUDA failed while {operation}: {cause}"))
        })
    }
}

/// Held during stream capture, and around calls that may synchronise the device, which would invalidate a capture.
fn lock_capture_mutex() -> MutexGuard<'static, ()> {
    static CAPTURE_MUTEX: Mutex<()> = Mutex::new(());
    lock(&CAPTURE_MUTEX)
}

fn is_driver_installed() -> bool {
    // SAFETY: loading NVIDIA's library has no preconditions.
    unsafe { sys::is_culib_present() }
}

/// Zero without a driver or a GPU.
pub fn get_device_count() -> Result<usize> {
    if !is_driver_installed() {
        return Ok(0);
    }
    match result::init() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        initialised => {
            Ok(initialised.and_then(|()| result::device::get_count()).with_context("initialising the driver")? as usize)
        }
    }
}

fn get_driver_version() -> Result<i32, DriverError> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

fn check_driver_version() -> Result<()> {
    let version = get_driver_version().with_context("querying the driver version")?;
    let needed = MIN_DRIVER_VERSION.max(built::TOOLKIT_VERSION / 1000 * 1000);
    if version >= needed {
        return Ok(());
    }
    let [actual, required] =
        [version, needed].map(|version| format!("CUDA {}.{}", version / 1000, version % 1000 / 10));
    Err(Error::Device(format!(
        "the NVIDIA driver is too old: it supports {actual}, and this build needs {required}; update the driver"
    )))
}

impl DeviceProperties {
    /// The resident blocks per multiprocessor that `shared_bytes` of shared memory per block allows.
    pub fn count_resident_blocks(&self, shared_bytes: usize) -> usize {
        // The driver's reservation per block.
        let reserved = self.shared_bytes - self.block_shared_bytes;
        self.shared_bytes / (shared_bytes + reserved)
    }

    fn query(ordinal: usize, device: sys::CUdevice) -> Result<Self, DriverError> {
        // SAFETY: the device came from the driver.
        let attribute = |which| unsafe { result::device::get_attribute(device, which) }.map(|value| value as usize);
        Ok(Self {
            ordinal,
            name: result::device::get_name(device)?,
            capability: attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            // SAFETY: as above.
            memory: unsafe { result::device::total_mem(device) }? as u64,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            driver_version: get_driver_version()?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            block_shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        })
    }
}

/// Finds GPU `ordinal` without creating a context, or returns why this build cannot use it.
pub fn find_supported_device(ordinal: usize) -> Result<(sys::CUdevice, DeviceProperties)> {
    let reject = |reason: String| Err(Error::Device(reason));
    if built::MODULES.is_empty() {
        return reject(
            "this build has no CUDA kernels: install CUDA 12.8 or later, and build again with NVCC set to \
                 nvcc's path"
                .into(),
        );
    }
    if !is_driver_installed() {
        return reject("no NVIDIA driver was found: install one".into());
    }
    match get_device_count()? {
        0 => {
            return reject("the NVIDIA driver sees no GPU: check CUDA_VISIBLE_DEVICES".into());
        }
        count if ordinal >= count => {
            return reject(format!("there is no cuda:{ordinal}: the last GPU is cuda:{}", count - 1));
        }
        _ => check_driver_version()?,
    }
    let device = result::device::get(ordinal as i32).with_context("getting the device handle")?;
    let properties = DeviceProperties::query(ordinal, device).with_context("querying device properties")?;
    if properties.capability < MIN_CAPABILITY {
        return reject(format!(
            "{} (sm_{}) is not supported: the kernels need sm_{MIN_CAPABILITY} (Turing) or later",
            properties.name, properties.capability
        ));
    }
    Ok((device, properties))
}

/// The host memory that can be allocated without swapping, including the reclaimable page cache.
fn get_available_host_memory() -> u64 {
    sysinfo::System::new().map_or(0, |mut system| {
        system.refresh_memory();
        system.available_memory().min(crate::backend::cgroup::get_remaining_memory(&mut system))
    })
}

impl Context {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let (device, properties) = find_supported_device(ordinal)?;
        // SAFETY: the device came from the driver.
        let integrated = unsafe { result::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED) };
        let is_integrated = integrated.with_context("querying device attributes")? != 0;
        // SAFETY: the device came from the driver.
        let handle = unsafe { result::primary_ctx::retain(device) }.with_context("retaining the primary context")?;
        Ok(Arc::new(Self { device, handle, properties, is_integrated, has_transient_error: AtomicBool::new(false) }))
    }

    pub fn get_properties(&self) -> &DeviceProperties {
        &self.properties
    }

    /// Makes this the calling thread's context, then calls the driver. Another context that was current is restored,
    /// because it determines the current device of a framework in the same process.
    fn call<T>(&self, work: impl FnOnce() -> Result<T, DriverError>) -> Result<T, DriverError> {
        let previous = result::ctx::get_current()?;
        if previous != Some(self.handle) {
            // SAFETY: the context is retained for as long as `self` lives.
            unsafe { result::ctx::set_current(self.handle) }?;
        }
        let outcome = work();
        if let Some(previous) = previous.filter(|&previous| previous != self.handle) {
            // SAFETY: the driver has just returned the handle. It fails only if that context has been destroyed.
            let _ = unsafe { result::ctx::set_current(previous) };
        }
        outcome.inspect_err(|DriverError(status)| {
            HAS_KERNEL_FAULTED.fetch_or(KERNEL_FAULTS.contains(status), Ordering::Relaxed);
            self.has_transient_error.fetch_or(TRANSIENT_ERRORS.contains(status), Ordering::Relaxed);
        })
    }

    pub fn has_transient_error(&self) -> bool {
        self.has_transient_error.load(Ordering::Relaxed)
    }

    pub fn query_free_memory(&self) -> Result<u64> {
        let free_bytes = self.call(result::mem_get_info).with_context("querying free memory")?.0 as u64;
        if !self.is_integrated {
            return Ok(free_bytes);
        }
        // `cuMemGetInfo` counts the page cache as used, although the kernel reclaims it for an allocation.
        Ok(free_bytes.max(get_available_host_memory().min(self.properties.memory)))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this releases the one retain, and every resource of the context held an `Arc` of it.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}
