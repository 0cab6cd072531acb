//! Signal handlers that request a stop or a checkpoint.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use crate::{Error, Result};
use signal_hook::consts::signal;
use signal_hook::low_level;

/// `timeout` and job schedulers signal the process and then its group, which must count as one signal.
const DEBOUNCE_MILLISECONDS: u64 = 2000;

/// Returns a flag that SIGINT, SIGTERM or SIGHUP sets. A second signal exits the process immediately. SIGHUP stays
/// ignored if the parent process ignored it, as `nohup` does. Call this only once.
pub fn install_stop_handler() -> Result<&'static AtomicBool> {
    static STOP: AtomicBool = AtomicBool::new(false);
    static FIRST_SIGNAL_MILLISECONDS: AtomicU64 = AtomicU64::new(u64::MAX);
    let start_time = Instant::now();
    let on_signal = move || {
        STOP.store(true, Ordering::Relaxed);
        let now = start_time.elapsed().as_millis() as u64;
        if now.saturating_sub(FIRST_SIGNAL_MILLISECONDS.fetch_min(now, Ordering::Relaxed)) > DEBOUNCE_MILLISECONDS {
            low_level::exit(130);
        }
    };
    let signals = [signal::SIGINT, signal::SIGTERM].into_iter();
    #[cfg(unix)]
    let signals = signals.chain((!is_ignored(signal::SIGHUP)).then_some(signal::SIGHUP));
    for signal in signals {
        // SAFETY: the handler uses only atomics, `clock_gettime` and `_exit`, which are async-signal-safe.
        unsafe { low_level::register(signal, on_signal) }.map_err(|cause| create_error(signal, cause))?;
    }
    Ok(&STOP)
}

/// Returns a flag that SIGUSR1 or SIGUSR2 sets. Job schedulers send them shortly before a time limit.
pub fn install_checkpoint_handler() -> Result<&'static AtomicBool> {
    static CHECKPOINT_REQUEST: AtomicBool = AtomicBool::new(false);
    #[cfg(unix)]
    for signal in [signal::SIGUSR1, signal::SIGUSR2] {
        // SAFETY: an atomic store is async-signal-safe.
        unsafe { low_level::register(signal, || CHECKPOINT_REQUEST.store(true, Ordering::Relaxed)) }
            .map_err(|cause| create_error(signal, cause))?;
    }
    Ok(&CHECKPOINT_REQUEST)
}

#[cfg(unix)]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only writes the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn create_error(signal: c_int, cause: std::io::Error) -> Error {
    Error::Failed(format!("cannot install a handler for signal {signal}: {cause}"))
}
