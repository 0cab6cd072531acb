//! The pairs to evaluate under a directory, and the accounting of its other images.

use std::path::{Path, PathBuf};

use super::EvaluationReport;
use crate::Result;
use crate::data::{ScanResult, find_pairs};

pub struct EvaluationSet {
    root: PathBuf,
    pub scan: ScanResult,
}

impl EvaluationSet {
    /// Finds the pairs under `root`. Each of `prediction_directories` inside it is excluded, unless it holds hazy inputs.
    pub fn scan<'a>(root: &Path, prediction_directories: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let mut scan = find_pairs(root)?;
        let nested_paths = prediction_directories.into_iter().flat_map(|path| scan.find_paths_to_directory(root, path));
        for nested in Vec::from_iter(nested_paths) {
            if !scan.examples.iter().any(|example| example.path().starts_with(&nested)) {
                scan.exclude_files(|photo| photo.starts_with(&nested));
            }
        }
        Ok(Self { root: root.to_owned(), scan })
    }

    /// The number of hazy images that have no score in `report`.
    pub fn count_unscored(&self, report: &EvaluationReport) -> usize {
        self.scan.examples.len() - report.images.len() + self.scan.unpaired.len()
    }

    /// Every image that is in no pair, relative to the root, and why.
    pub fn list_exclusions(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.scan.list_exclusions().map(|(path, reason)| (self.strip_root(path), reason))
    }

    /// Makes the paths in `report` relative to the root, or to their directory if they share one.
    pub fn shorten_paths(&self, report: &mut EvaluationReport) {
        let is_one_directory =
            report.images.array_windows().all(|[first, second]| first.path.parent() == second.path.parent());
        for image in &mut report.images {
            image.path = if is_one_directory {
                image.path.file_name().unwrap_or_default().into()
            } else {
                self.strip_root(&image.path).to_owned()
            };
        }
    }

    fn strip_root<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }
}
