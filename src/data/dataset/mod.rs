//! Discovering, splitting and decoding the examples of a data set.

mod classification;
mod example;
mod ground_truth;
mod holdout;
mod listing;
mod naming;
mod pairs;
mod photos;
mod scan_result;
mod scenes;
mod side_by_side;
mod split;
mod white_level;

pub(crate) use classification::get_scene_directory;
pub(super) use example::Decoded;
pub use example::{Example, ExampleError, MapFile, Pair};
pub use holdout::split_holdout;
pub(super) use listing::hash_name;
pub(crate) use listing::list_photos;
pub(super) use naming::ImageKind;
pub use pairs::find_pairs;
pub use photos::find_photos;
pub use scan_result::ScanResult;
pub use split::Split;
