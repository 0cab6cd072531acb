//! Removes haze from photos and video with Stack T-Net, on the CPU or an NVIDIA GPU.
//!
//! ```no_run
//! let dehazer = tnet_engine::infer::Dehazer::built_in()?;
//! dehazer.dehaze_file("photo.jpg", "clear.jpg")?;
//! # Ok::<(), tnet_engine::Error>(())
//! ```
//!
//! The entry point is [`infer::Dehazer`]. The documented items are the public API. Training, evaluation and export are
//! used through the `tnet-engine` command, and their hidden modules may change in any release.

#![warn(missing_docs)]

pub mod backend;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod data;
mod directory_scan;
mod error;
#[doc(hidden)]
pub mod export;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod graph;
pub mod infer;
mod interpolation;
mod linalg;
pub mod media;
mod memory_semaphore;
#[doc(hidden)]
pub mod metrics;
pub mod model;
#[doc(hidden)]
pub mod optim;
mod panel_grid;
mod plural;
#[doc(hidden)]
pub mod random;
mod range_check;
#[cfg(feature = "serve")]
mod serve;
#[doc(hidden)]
pub mod sync;
#[doc(hidden)]
pub mod train;
mod training_error;
#[doc(hidden)]
pub mod verification;
mod weights;
#[doc(hidden)]
pub mod worker_pool;

#[doc(hidden)]
pub use error::FileContext;
pub use error::{Error, Result};
/// The `image` crate, in the version whose types [`infer::Dehazer::dehaze_rgb8`] accepts and returns.
pub use image;
#[doc(hidden)]
pub use training_error::TrainingError;
