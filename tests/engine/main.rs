//! Compares the engine with an f64 reference interpreter, PyTorch's known answers and the authors' results.
//!
//! `cargo test --release --test engine ::cpu` runs the CPU tests, and `::cuda` those for a GPU or the driver emulator.

mod backward;
mod case;
mod convolution;
mod devices;
#[path = "../driver/mod.rs"]
mod driver;
mod files;
mod golden;
mod graph_fixture;
mod models;
mod operations;
mod optimiser;
mod quantisation;
mod reference;
mod seeded;
mod suspension;

use std::path::{Path, PathBuf};

/// Relative, so that a prebuilt test runs in any copy of the checkout.
fn get_fixture_path(name: &str) -> PathBuf {
    Path::new("tests/fixtures").join(name)
}
