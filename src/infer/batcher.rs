//! Dynamic batching: inputs that are queued while a batch runs form the next batch.
//!
//! There is no timer and no worker thread. A caller that finds no batch running executes one for all callers, so a
//! single caller is never delayed.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::sync::lock;
use crate::{Error, Result};

/// Batch sizes are the powers of two up to this, since each size needs its own compiled program.
pub(super) const MAX_BATCH_SIZE: usize = 8;

struct QueuedInput<Key, Input> {
    id: u64,
    key: Key,
    input: Input,
}

struct State<Key, Input, Output> {
    next_id: u64,
    is_running: bool,
    queue: VecDeque<QueuedInput<Key, Input>>,
    outputs: HashMap<u64, Result<Output>>,
}

/// Only inputs with equal keys share a batch.
pub(super) struct Batcher<Key, Input, Output> {
    state: Mutex<State<Key, Input, Output>>,
    batch_finished: Condvar,
}

impl<Key: Copy + PartialEq, Input, Output> Batcher<Key, Input, Output> {
    pub fn new() -> Self {
        let state = State { next_id: 0, is_running: false, queue: VecDeque::new(), outputs: HashMap::new() };
        Self { state: Mutex::new(state), batch_finished: Condvar::new() }
    }

    /// Queues `inputs`, and returns the output for each.
    ///
    /// `execute` is given up to `max_size` inputs with this `key`, from any caller, and returns one output for each.
    pub fn run(
        &self,
        key: Key,
        inputs: Vec<Input>,
        max_size: usize,
        execute: impl Fn(&[Input]) -> Vec<Result<Output>>,
    ) -> Vec<Result<Output>> {
        let mut state = self.lock_state();
        let ids = state.next_id..state.next_id + inputs.len() as u64;
        state.next_id = ids.end;
        state.queue.extend(ids.clone().zip(inputs).map(|(id, input)| QueuedInput { id, key, input }));
        while !ids.clone().all(|id| state.outputs.contains_key(&id)) {
            // The oldest input's key runs next, so that no key starves.
            if state.is_running || state.queue.front().is_none_or(|oldest| oldest.key != key) {
                state = self.batch_finished.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            let queued_count = state.queue.iter().filter(|queued| queued.key == key).count();
            let size = 1 << queued_count.min(max_size).clamp(1, MAX_BATCH_SIZE).ilog2();
            let (mut batch_ids, mut batch) = (Vec::new(), Vec::new());
            for queued in std::mem::take(&mut state.queue) {
                if queued.key == key && batch.len() < size {
                    batch_ids.push(queued.id);
                    batch.push(queued.input);
                } else {
                    state.queue.push_back(queued);
                }
            }
            state.is_running = true;
            drop(state);
            let outputs = catch_unwind(AssertUnwindSafe(|| execute(&batch)));
            state = self.lock_state();
            state.is_running = false;
            self.batch_finished.notify_all();
            match outputs {
                Ok(outputs) => state.outputs.extend(batch_ids.into_iter().zip(outputs)),
                Err(panic) => {
                    // Other callers must not wait for this batch, or behind this caller's remaining inputs.
                    let fail = |id| (id, Err(Error::Panicked));
                    state.outputs.extend(batch_ids.into_iter().map(fail));
                    state.outputs.retain(|id, _| !ids.contains(id));
                    state.queue.retain(|queued| !ids.contains(&queued.id));
                    drop(state);
                    resume_unwind(panic);
                }
            }
        }
        ids.filter_map(|id| state.outputs.remove(&id)).collect()
    }

    fn lock_state(&self) -> MutexGuard<'_, State<Key, Input, Output>> {
        lock(&self.state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn double_inputs(batch: &[u32]) -> Vec<Result<u32>> {
        batch.iter().map(|input| Ok(2 * input)).collect()
    }

    #[test]
    fn inputs_are_split_into_powers_of_two_up_to_the_limit() {
        for (max_size, expected_sizes) in [(100, vec![8, 2, 1]), (5, vec![4, 4, 2, 1]), (0, vec![1; 11])] {
            let sizes = Mutex::new(Vec::new());
            let outputs = Batcher::new().run((), (0..11).collect(), max_size, |batch| {
                sizes.lock().unwrap().push(batch.len());
                double_inputs(batch)
            });
            assert!(outputs.into_iter().map(Result::unwrap).eq((0..22).step_by(2)));
            assert_eq!(sizes.into_inner().unwrap(), expected_sizes);
        }
    }

    #[test]
    fn concurrent_callers_share_batches_only_within_a_key() {
        let (batcher, batches) = (&Batcher::new(), &Mutex::new(Vec::new()));
        batcher.lock_state().is_running = true;
        std::thread::scope(|scope| {
            for input in 0..8 {
                scope.spawn(move || {
                    let mut outputs = batcher.run(input % 2, vec![input], 8, |batch| {
                        batches.lock().unwrap().push(batch.iter().map(|input| input % 2).collect::<Vec<_>>());
                        double_inputs(batch)
                    });
                    assert_eq!(outputs.remove(0).unwrap(), 2 * input);
                });
            }
            while batcher.lock_state().queue.len() < 8 {
                std::thread::yield_now();
            }
            batcher.lock_state().is_running = false;
            batcher.batch_finished.notify_all();
        });
        batches.lock().unwrap().sort();
        assert_eq!(*batches.lock().unwrap(), [[0; 4], [1; 4]]);
    }

    #[test]
    fn panic_in_a_batch_does_not_block_later_callers() {
        let batcher = Batcher::new();
        assert!(catch_unwind(AssertUnwindSafe(|| batcher.run(0, vec![1, 2, 3], 8, |_| panic!("injected")))).is_err());
        assert_eq!(batcher.run(1, vec![4], 8, double_inputs).remove(0).unwrap(), 8);
    }
}
