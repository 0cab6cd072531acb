//! Integration tests of `train`, `eval`, `synth` and `ablate`, and of the data pipeline.

mod ablations;
mod accounting;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod comparisons;
mod crops;
#[cfg(target_os = "linux")]
mod devices;
#[cfg(target_os = "linux")]
#[path = "../driver/mod.rs"]
mod driver;
mod fine_tuning;
mod haze;
mod layouts;
mod recipes;
mod resuming;
mod runs;
mod scores;
mod support;
