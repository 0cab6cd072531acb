//! `tnet_engine._native`: converts between Python's types and the library's.

mod arrays;
mod autograd;
mod dehazer;
mod distributed;
mod engine;
mod error;
mod evaluation;
mod images;
mod metrics;
mod options;
mod process;
mod task;
mod train;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::autograd::{
        DifferentiableNetwork, SavedActivations, initialise_values, list_tensors, read_weights, write_weights,
    };
    #[pymodule_export]
    use crate::dehazer::Dehazer;
    #[pymodule_export]
    use crate::distributed::run_distributed_command;
    #[pymodule_export]
    use crate::evaluation::evaluate_pairs;
    #[pymodule_export]
    use crate::images::read_rgb8;
    #[pymodule_export]
    use crate::metrics::{compute_psnr, compute_ssim};
    #[pymodule_export]
    use crate::train::train_model;

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn initialise_module() {
        crate::process::record_global_pool_owner();
    }

    /// Runs the command line `arguments`, whose first item is the program name, and returns the exit status.
    #[pyfunction]
    fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| tnet_engine::cli::run_command(arguments))
    }
}
