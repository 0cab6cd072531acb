//! Worker threads that prefetch batches for the training loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use super::Sampler;
use crate::{Error, Result};

/// A batch, as `[image][y][x][rgb]`.
#[derive(Default)]
pub struct Crops {
    pub hazy: Vec<u8>,
    pub clear: Vec<u8>,
}

/// A batch, and the errors of the unreadable files first encountered while making it.
type BatchResult = (Result<Crops>, Vec<Error>);

/// Gives the same batches in the same order, whatever the number of threads.
pub struct Loader {
    /// Of `n` workers, each makes every `n`th batch.
    workers: Vec<(Receiver<BatchResult>, JoinHandle<()>)>,
    next_worker: usize,
    is_stopping: Arc<AtomicBool>,
}

impl Loader {
    /// Batches of `batch` crops, starting at crop index `first`.
    pub fn start(sampler: Sampler, first: u64, batch: usize, thread_count: usize) -> Self {
        Self::start_strided(sampler, first, batch, batch, thread_count)
    }

    /// Like [`Loader::start`], but the first crop indices of consecutive batches differ by `stride`.
    pub fn start_strided(sampler: Sampler, first: u64, batch: usize, stride: usize, thread_count: usize) -> Self {
        let (sampler, is_stopping) = (Arc::new(sampler), Arc::new(AtomicBool::new(false)));
        let spawn = |worker: usize| {
            let (sampler, is_stopping) = (sampler.clone(), is_stopping.clone());
            let (sender, receiver) = sync_channel(0);
            let thread = std::thread::spawn(move || {
                for start in (first + (worker * stride) as u64..).step_by(thread_count * stride) {
                    let mut read_errors = Vec::new();
                    let crop_indices =
                        (start..start + batch as u64).take_while(|_| !is_stopping.load(Ordering::Relaxed));
                    let crops = build_batch(&sampler, crop_indices, batch, &mut read_errors);
                    if sender.send((crops, read_errors)).is_err() {
                        break;
                    }
                }
            });
            (receiver, thread)
        };
        Self { workers: (0..thread_count).map(spawn).collect(), next_worker: 0, is_stopping }
    }

    /// Waits for the next batch. Files that had to be skipped are added to `read_errors`.
    pub fn next_batch(&mut self, read_errors: &mut Vec<Error>) -> Result<Crops> {
        let result = self.workers[self.next_worker].0.recv();
        self.next_worker = (self.next_worker + 1) % self.workers.len();
        let (crops, errors) = result.map_err(|_| Error::Failed("a loader thread exited unexpectedly".into()))?;
        read_errors.extend(errors);
        crops
    }
}

fn build_batch(
    sampler: &Sampler,
    crop_indices: impl Iterator<Item = u64>,
    batch: usize,
    read_errors: &mut Vec<Error>,
) -> Result<Crops> {
    let mut crops = Crops::default();
    for crop_index in crop_indices {
        let pair = sampler.sample(crop_index, read_errors)?;
        if crops.hazy.is_empty() {
            crops.hazy.reserve_exact(batch * pair.hazy.len());
            crops.clear.reserve_exact(batch * pair.clear.len());
        }
        crops.hazy.extend_from_slice(&pair.hazy);
        crops.clear.extend_from_slice(&pair.clear);
    }
    Ok(crops)
}

impl Drop for Loader {
    /// Waits for the threads, so that the cache is freed before another is filled.
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        for (receiver, thread) in self.workers.drain(..) {
            drop(receiver);
            thread.join().ok();
        }
    }
}
