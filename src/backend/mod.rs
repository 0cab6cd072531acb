//! The CPU and GPUs, as a [`Device`] to run a model on.

mod cgroup;
#[doc(hidden)]
pub mod check;
#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub mod cuda;
mod device;
#[doc(hidden)]
mod external;
mod selection;
#[doc(hidden)]
mod step_parameters;
#[doc(hidden)]
mod traits;

pub use device::{Device, DeviceChoice, DeviceOptions};
#[doc(hidden)]
pub use {
    external::ExternalBuffer,
    step_parameters::{AdamStep, StepParameters},
    traits::{Backend, ParameterBuffer, Program, Session, StepResult, StepTime},
};
