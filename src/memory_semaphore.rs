//! A counting semaphore that limits the total bytes that threads hold.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::sync::lock;

pub struct MemorySemaphore {
    limit: u64,
    acquired_bytes: Mutex<u64>,
    released: Condvar,
}

/// Releases its bytes when dropped.
pub struct Permit<'a> {
    semaphore: &'a MemorySemaphore,
    bytes: u64,
}

impl MemorySemaphore {
    pub fn new(limit: u64) -> Self {
        Self { limit, acquired_bytes: Mutex::new(0), released: Condvar::new() }
    }

    #[cfg(feature = "serve")]
    pub fn get_limit(&self) -> u64 {
        self.limit
    }

    /// Blocks until `bytes` fit in the limit. A request above the limit is granted when no other permit is held.
    pub fn acquire(&self, bytes: u64) -> Permit<'_> {
        // A rayon worker may have stolen this job while it holds a permit, so blocking could deadlock.
        let may_wait = rayon::current_thread_index().is_none();
        let acquired_bytes = lock(&self.acquired_bytes);
        let must_wait =
            |acquired_bytes: &mut u64| may_wait && *acquired_bytes > 0 && *acquired_bytes + bytes > self.limit;
        *self.released.wait_while(acquired_bytes, must_wait).unwrap_or_else(PoisonError::into_inner) += bytes;
        Permit { semaphore: self, bytes }
    }
}

impl Permit<'_> {
    /// Releases all but `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        let released_bytes = self.bytes.saturating_sub(bytes);
        self.bytes -= released_bytes;
        *lock(&self.semaphore.acquired_bytes) -= released_bytes;
        self.semaphore.released.notify_all();
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
