//! Compares a GPU with the CPU before its first use, and caches the result.

mod diagnosis;
mod first_use;
mod self_test;
mod verifier;

pub use diagnosis::{DeviceReport, DeviceStatus, diagnose_devices};
pub(crate) use first_use::open_verified_gpu;
pub use self_test::{Comparison, Errors, Scope, SelfTest};
pub use verifier::Verifier;

/// The environment variable that skips verification when it is `0`.
pub const VERIFY_VARIABLE: &str = "TNET_CUDA_VERIFY";
