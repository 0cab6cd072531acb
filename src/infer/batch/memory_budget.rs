//! Divides the memory limit among a batch's concurrent photos.

use crate::infer::Dehazer;
use crate::infer::network::CPU_CACHE_DIVISOR;
use crate::memory_semaphore::{MemorySemaphore, Permit};
use crate::{Error, Result};

/// Enough for a 24 MP photo.
const MAX_BYTES_PER_WORKER: u64 = 256 << 20;
/// The pixels, and either a progressive JPEG's coefficients, an oriented copy, or an encoder's strips and file.
const PIXEL_COPY_COUNT: u64 = 3;
/// For each pixel of the network's input: its float copies, and the moments from which the affine map is fitted.
const BYTES_PER_NETWORK_PIXEL: u64 = 160;
/// A haze map's samples and its file.
const HAZE_MAP_BYTES_PER_PIXEL: u64 = 4;
/// The executable, the stacks and the plan.
const PROCESS_BYTES: u64 = 16 << 20;
/// The weights as stored and as loaded.
const WEIGHT_COPY_COUNT: u64 = 2;
/// The files that are being read take at most the budget divided by this.
const FILE_BUDGET_DIVISOR: u64 = 8;

pub(crate) struct MemoryBudget<'a> {
    dehazer: &'a Dehazer,
    has_haze_maps: bool,
    /// What the process holds before its first photo.
    baseline_bytes: u64,
    /// The packed weights and scratch buffers, which all runs of the network on the CPU share.
    shared_network_bytes: u64,
    /// To prevent deadlock, acquire it before `photo_memory`.
    file_memory: MemorySemaphore,
    photo_memory: MemorySemaphore,
}

impl<'a> MemoryBudget<'a> {
    pub fn new(dehazer: &'a Dehazer, worker_count: usize, has_haze_maps: bool) -> Self {
        let device = dehazer.device();
        let host_bytes = if device.is_gpu() { None } else { device.available_memory().ok() };
        let limit = host_bytes.or(device.options().memory).unwrap_or(u64::MAX);
        let baseline_bytes = PROCESS_BYTES + WEIGHT_COPY_COUNT * dehazer.summary.weight_bytes;
        let shared_network_bytes = estimate_network_memory(dehazer, [1, 1]);
        let budget = (limit - limit / CPU_CACHE_DIVISOR).saturating_sub(baseline_bytes + shared_network_bytes);
        let file_budget = budget / FILE_BUDGET_DIVISOR;
        let max_bytes = worker_count as u64 * MAX_BYTES_PER_WORKER;
        let [file_memory, photo_memory] =
            [file_budget, budget - file_budget].map(|bytes| MemorySemaphore::new(bytes.min(max_bytes)));
        Self { dehazer, has_haze_maps, baseline_bytes, shared_network_bytes, file_memory, photo_memory }
    }

    /// The total size of the files that may be held before they are decoded.
    #[cfg(feature = "serve")]
    pub fn get_file_limit(&self) -> u64 {
        self.file_memory.get_limit()
    }

    /// Blocks until a file of `file_bytes` may be read. Hold the permit until the file is decoded.
    pub fn reserve_file(&self, file_bytes: u64) -> Permit<'_> {
        let permit = self.file_memory.acquire(file_bytes);
        // A file above the file budget is granted too, so it must also fit beside the photos in progress.
        drop(self.photo_memory.acquire(file_bytes));
        permit
    }

    /// Blocks until the photo can be decoded, dehazed and encoded.
    pub fn reserve_photo(&self, size: [usize; 2], file_bytes: u64, pixel_bytes: u64) -> Result<Permit<'_>> {
        self.check_limit(self.baseline_bytes + file_bytes + pixel_bytes)?;
        let bytes = self.estimate_photo_memory(self.dehazer, size, file_bytes, pixel_bytes, self.has_haze_maps);
        Ok(self.photo_memory.acquire(bytes))
    }

    /// Blocks until `bytes` are free. Unlike [`MemoryBudget::reserve_photo`], it fails if they would exceed the memory
    /// limit even with no other photo in progress.
    #[cfg(feature = "serve")]
    pub fn reserve_within_limit(&self, bytes: u64) -> Result<Permit<'_>> {
        self.check_limit(self.baseline_bytes + self.shared_network_bytes + bytes)?;
        Ok(self.photo_memory.acquire(bytes))
    }

    fn check_limit(&self, needed: u64) -> Result<()> {
        match self.dehazer.device().options().memory {
            Some(available) if needed > available => {
                Err(Error::OutOfMemory { needed, available, advice: String::new() })
            }
            _ => Ok(()),
        }
    }

    /// Returns the peak memory of one photo. `dehazer` may have other options than the budget's.
    pub fn estimate_photo_memory(
        &self,
        dehazer: &Dehazer,
        [width, height]: [usize; 2],
        file_bytes: u64,
        pixel_bytes: u64,
        has_haze_map: bool,
    ) -> u64 {
        let size = dehazer.compute_working_size(width, height).unwrap_or([width, height]);
        let network_bytes = estimate_network_memory(self.dehazer, size).saturating_sub(self.shared_network_bytes);
        let inference_bytes = network_bytes + BYTES_PER_NETWORK_PIXEL * size[0] as u64 * size[1] as u64;
        let haze_map_bytes = u64::from(has_haze_map) * HAZE_MAP_BYTES_PER_PIXEL * width as u64 * height as u64;
        file_bytes + PIXEL_COPY_COUNT * pixel_bytes + inference_bytes + haze_map_bytes
    }
}

/// Returns the host memory of one run of the network, which is 0 on a GPU and for a `size` that no run accepts.
fn estimate_network_memory(dehazer: &Dehazer, size: [usize; 2]) -> u64 {
    if dehazer.device().is_gpu() {
        return 0;
    }
    let estimate = dehazer.dispatcher.run_on_cpu(|engine| {
        let batch = engine.network.describe_batch::<f32>(size, 1);
        batch.check().map(|()| engine.network.compute_batch_memory(batch))
    });
    estimate.unwrap_or(0)
}
