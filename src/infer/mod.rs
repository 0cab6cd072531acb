//! Inference on photos and videos.
//!
//! ```no_run
//! let dehazer = tnet_engine::infer::Dehazer::built_in()?;
//! dehazer.dehaze_file("photo.jpg", "clear.jpg")?;
//! # Ok::<(), tnet_engine::Error>(())
//! ```
//!
//! [`Dehazer::dehaze`] processes pixels in memory. To process files as the `infer` command does, build a [`Plan`] from
//! a [`Request`], and pass it to [`Dehazer::dehaze_all`].

mod batch;
mod batcher;
pub(crate) mod conditioning;
mod dehazer;
mod dispatch;
mod engine;
mod haze_map;
mod network;
mod quantisation;
pub(crate) mod upsample;
pub mod video;

#[doc(hidden)]
pub use batch::InputEvent;
#[cfg(feature = "serve")]
pub(crate) use batch::MemoryBudget;
pub use batch::{Done, Event, PIPE, Plan, Request, Shard, Summary};
pub use dehazer::{Dehazer, Options, Run};
pub use haze_map::HazeMap;
#[doc(hidden)]
pub use network::Network;
