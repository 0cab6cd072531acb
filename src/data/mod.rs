//! Training data: data set discovery, haze synthesis, and the prefetching crop loader.

mod dataset;
pub mod haze;
mod loader;
mod pixels;
mod synthesis;

pub use dataset::{Example, ExampleError, MapFile, Pair, ScanResult, Split, find_pairs, find_photos, split_holdout};
pub(crate) use dataset::{get_scene_directory, list_photos};
pub use loader::{CropConfig, Crops, Loader, MemoryBudget, Sampler};
pub use synthesis::{PairCounts, Synthesis};
