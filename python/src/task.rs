//! Runs long work on another thread, while the calling thread handles Python's signals and callbacks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use pyo3::prelude::*;
use tnet_engine::{Error, Result};

use crate::error::IntoPyResult;

const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);

type Callback = Box<dyn FnOnce(Python<'_>) -> PyResult<()> + Send>;

/// What happens after a signal handler or a callback has raised an exception and the stop flag has been set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cancellation {
    /// Propagate the exception immediately. The task, which must have no side effects, stops in the background.
    Detach,
    /// Wait until the task has saved its state or removed its temporary files, or until a second exception.
    Join,
}

pub struct TaskContext {
    pub stop: Arc<AtomicBool>,
    callbacks: Sender<Callback>,
}

impl TaskContext {
    pub fn should_continue(&self) -> bool {
        !self.stop.load(Ordering::Relaxed)
    }

    /// Runs `callback` on the calling Python thread and waits for it. If it raises, the stop flag is set on return.
    pub fn call_python(&self, callback: impl FnOnce(Python<'_>) -> PyResult<()> + Send + 'static) {
        let (stop, (completion_sender, completion)) = (self.stop.clone(), mpsc::channel::<()>());
        let callback = move |py: Python<'_>| {
            let _completion_sender = completion_sender;
            callback(py).inspect_err(|_| stop.store(true, Ordering::Relaxed))
        };
        // `recv` returns when the callback is dropped, whether it has run or was discarded after a cancellation.
        self.callbacks.send(Box::new(callback)).ok();
        completion.recv().ok();
    }
}

/// Runs `task` on a new thread, and waits for it with the GIL released.
pub fn run_interruptible<T: Send + 'static>(
    py: Python<'_>,
    cancellation: Cancellation,
    task: impl FnOnce(&TaskContext) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (stop, (callbacks, mut receiver)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let context = TaskContext { stop: stop.clone(), callbacks };
    let thread = std::thread::Builder::new().spawn(move || task(&context));
    let thread = thread.map_err(|cause| Error::ThreadSpawn(cause.to_string())).into_py_result()?;
    let mut exception = None;
    loop {
        // A `Receiver` is not `Sync`, so the closure needs an exclusive reference.
        let receiver = &mut receiver;
        let result = match py.detach(move || receiver.recv_timeout(SIGNAL_POLL_INTERVAL)) {
            Ok(callback) if exception.is_none() => callback(py),
            Ok(_) | Err(RecvTimeoutError::Timeout) => Ok(()),
            Err(RecvTimeoutError::Disconnected) => break,
        };
        if let Err(error) = result.and_then(|()| py.check_signals()) {
            stop.store(true, Ordering::Relaxed);
            if cancellation == Cancellation::Detach || exception.is_some() {
                return Err(error);
            }
            exception = Some(error);
        }
    }
    match (thread.join().unwrap_or(Err(Error::Panicked)), exception) {
        (result, None) => result.into_py_result(),
        (Ok(_) | Err(Error::Interrupted), Some(exception)) => Err(exception),
        // The cancellation itself failed, as when a checkpoint cannot be written.
        (failure, Some(exception)) => {
            failure.into_py_result().inspect_err(|error| error.set_cause(py, Some(exception)))
        }
    }
}
