//! Safety across `fork`, which copies a thread pool without its threads.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tnet_engine::Error;

use crate::error::create_exception;

/// The ID of the process in which rayon's global pool has its threads, or will start them.
static GLOBAL_POOL_OWNER: AtomicU32 = AtomicU32::new(0);

pub fn record_global_pool_owner() {
    GLOBAL_POOL_OWNER.store(std::process::id(), Ordering::Relaxed);
}

/// Returns `ForkError` if rayon's global pool was started before a fork. `operation` would then deadlock.
pub fn check_global_pool(_: Python<'_>, operation: &str) -> PyResult<()> {
    if GLOBAL_POOL_OWNER.load(Ordering::Relaxed) != std::process::id() {
        ThreadPoolBuilder::new().build_global().map_err(|_| {
            let message = format!(
                "{operation} cannot run in a process that was forked after the engine started its shared thread pool; \
                 use multiprocessing's \"spawn\" or \"forkserver\" start method"
            );
            create_exception("ForkError", message)
        })?;
        record_global_pool_owner();
    }
    Ok(())
}

/// Creates a pool to use instead of the global one. The default `thread_count` is one for each core.
pub fn create_thread_pool(thread_count: Option<usize>) -> tnet_engine::Result<ThreadPool> {
    let pool = ThreadPoolBuilder::new().num_threads(thread_count.unwrap_or(0)).build();
    pool.map_err(|cause| Error::ThreadSpawn(cause.to_string()))
}

/// A value that owns threads or a CUDA context. A forked child leaks it, since its destructor could deadlock there.
pub struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    process_id: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process_id: std::process::id() }
    }

    /// Whether another process created the value, which must then not be used.
    pub fn is_inherited(&self) -> bool {
        self.process_id != std::process::id()
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: `value` is not accessed again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
