//! The library's dehazer on its own thread pool.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use rayon::ThreadPool;
use tnet_engine::backend::{Device, DeviceOptions};
use tnet_engine::infer::{self, Options};
use tnet_engine::media::Pixels;
use tnet_engine::model::Weights;
use tnet_engine::sync::lock;
use tnet_engine::worker_pool::WorkerPool;
use tnet_engine::{Error, Result};

use crate::arrays::{Sample, SharedArray, allocate_samples};
use crate::error::issue_warning;
use crate::process::create_thread_pool;

/// A larger image saturates the device, so only one is processed at a time.
pub const MAX_CONCURRENT_IMAGE_PIXELS: usize = 1 << 21;

pub struct Engine {
    pub dehazer: infer::Dehazer,
    /// Replaces rayon's global pool, which a forked child could not restart.
    pub pool: ThreadPool,
    /// Bounds memory use. The library's own limit does not block the threads of a rayon pool.
    large_image_mutex: Mutex<()>,
    pending_warnings: Arc<Mutex<Vec<String>>>,
}

impl Engine {
    pub fn open(device_options: &DeviceOptions, weights: &Weights, options: Options) -> Result<Self> {
        let (pool, pending_warnings) = (create_thread_pool(device_options.threads)?, Arc::new(Mutex::new(Vec::new())));
        let warnings = pending_warnings.clone();
        let observer = Box::new(move |device: &Device| lock(&warnings).extend(format_device_warning(device)));
        let dehazer =
            pool.install(|| infer::Dehazer::open_with_observer(device_options, weights, options, observer))?;
        Ok(Self { dehazer, pool, large_image_mutex: Mutex::default(), pending_warnings })
    }

    pub fn run_on_pool<T: Send>(&self, pixel_count: usize, work: impl FnOnce() -> T + Send) -> T {
        let _guard = (pixel_count > MAX_CONCURRENT_IMAGE_PIXELS).then(|| lock(&self.large_image_mutex));
        self.pool.install(work)
    }

    pub fn dehaze_pixels(&self, pixels: &mut Pixels) -> Result<()> {
        let run = self.dehazer.dehaze(pixels)?;
        lock(&self.pending_warnings).extend(format_fallback_warning(&run));
        Ok(())
    }

    pub fn dehaze_batch<S: Sample>(
        &self,
        batch: &SharedArray<S>,
        should_continue: impl Fn() -> bool + Sync,
    ) -> Result<Vec<S>> {
        batch.check_size()?;
        let [image_count, height, width, channel_count] = batch.get_shape();
        let dehaze_image = |index| {
            self.run_on_pool(height * width, || {
                let mut pixels = batch.read_pixels(index)?;
                self.dehaze_pixels(&mut pixels)?;
                S::extract_samples(pixels.into_image())
            })
        };
        if image_count == 1 {
            return dehaze_image(0);
        }
        let image_length = height * width * channel_count;
        let mut samples = allocate_samples(image_count * image_length)?;
        let jobs = Vec::from_iter(samples.chunks_mut(image_length).map(Mutex::new).enumerate());
        let run_job = |(index, output): &(usize, Mutex<&mut [S]>)| {
            dehaze_image(*index).map(|result| lock(output).copy_from_slice(&result))
        };
        self.dehazer.set_pending_image_count(image_count as u64);
        let workers = WorkerPool::new(self.pool.current_num_threads(), u64::MAX);
        // Returning from the consumer at the first error stops the workers.
        let completed_count = workers.run(&jobs, should_continue, run_job, |results| {
            results.into_iter().try_fold(0, |count, (_, result)| result.map(|()| count + 1))
        });
        self.dehazer.set_pending_image_count(0);
        drop(jobs);
        if completed_count? == image_count { Ok(samples) } else { Err(Error::Interrupted) }
    }

    pub fn issue_pending_warnings(&self, py: Python<'_>) -> PyResult<()> {
        let warnings = std::mem::take(&mut *lock(&self.pending_warnings));
        warnings.into_iter().try_for_each(|warning| issue_warning(py, warning))
    }
}

pub fn format_device_warning(device: &Device) -> Option<String> {
    let serial_mode_reason = device.get_serial_mode_reason();
    (device.passed_over().map(|reason| format!("skipping a GPU: {reason}")))
        .or(serial_mode_reason.map(|reason| format!("{} launches kernels serially: {reason}", device.name())))
}

pub fn format_fallback_warning(run: &infer::Run) -> Option<String> {
    run.redone_because.as_ref().map(|reason| format!("the image was processed on the CPU: {reason}"))
}
