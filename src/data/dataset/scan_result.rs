//! The examples that a scan finds, and the images that it excludes.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use super::listing::{Unsupported, format_unsupported};
use super::{Example, MapFile};
use crate::plural::format_count;

/// The result of scanning a directory.
#[derive(Debug, Default)]
pub struct ScanResult {
    pub examples: Vec<Example>,
    /// Each hazy image that is in no example, and why.
    pub unpaired: Vec<(PathBuf, String)>,
    /// Other photos that no example uses, and why.
    pub unused: Vec<(PathBuf, &'static str)>,
    /// The depth and transmission maps of a paired set, which needs none.
    pub(super) maps: Vec<PathBuf>,
    pub(super) unsupported: Unsupported,
}

impl ScanResult {
    const MAX_LISTED_COUNT: usize = 20;

    /// Removes files that do not belong to the data set.
    pub fn exclude_files(&mut self, should_exclude: impl Fn(&Path) -> bool) {
        self.examples.retain(|example| !should_exclude(example.path()));
        self.unpaired.retain(|(path, _)| !should_exclude(path));
        self.unused.retain(|(path, _)| !should_exclude(path));
        for paths in self.unsupported.values_mut().chain([&mut self.maps]) {
            paths.retain(|path| !should_exclude(path));
        }
    }

    /// Each path strictly below the scan's `root` that is `directory`, or a symbolic link to it.
    pub fn find_paths_to_directory(&self, root: &Path, directory: &Path) -> Vec<PathBuf> {
        let Ok(target) = directory.canonicalize() else { return Vec::new() };
        let (mut visited, mut paths) = (HashSet::from([root]), Vec::new());
        for file in self.examples.iter().map(Example::path).chain(self.list_exclusions().map(|(path, _)| path)) {
            let unvisited = file.ancestors().skip(1).take_while(|&ancestor| visited.insert(ancestor));
            paths.extend(
                unvisited.filter(|path| path.canonicalize().is_ok_and(|path| path == target)).map(Path::to_owned),
            );
        }
        paths
    }

    /// Every image that is in no example, and why.
    pub fn list_exclusions(&self) -> impl Iterator<Item = (&Path, &str)> {
        let unpaired = self.unpaired.iter().map(|(path, reason)| (&**path, &**reason));
        let unused = self.unused.iter().map(|(path, reason)| (&**path, *reason));
        let maps = self.maps.iter().map(|path| (&**path, "it is a depth or transmission map"));
        let unsupported =
            self.unsupported.iter().flat_map(|(&reason, paths)| paths.iter().map(move |path| (&**path, reason)));
        unpaired.chain(unused).chain(maps).chain(unsupported)
    }

    /// One line per directory.
    pub fn format_summary(&self) -> Vec<String> {
        let mut counts: BTreeMap<_, usize> = BTreeMap::new();
        for example in &self.examples {
            let kind = match example {
                Example::Pair { .. } => ("pair", ""),
                Example::SideBySide(_) => ("side-by-side pair", ""),
                Example::Clear { depth: Some(MapFile::Depth(_)), .. } => ("clear photo", " with depth"),
                Example::Clear { depth: Some(MapFile::Disparity(_)), .. } => ("clear photo", " with disparity"),
                Example::Clear { depth: None, .. } => ("clear photo", ""),
            };
            *counts.entry((example.path().parent().unwrap_or(Path::new("")).as_os_str(), kind)).or_default() += 1;
        }
        for map in &self.maps {
            *counts.entry((map.parent().unwrap_or(Path::new("")).as_os_str(), ("map", ", not used"))).or_default() += 1;
        }
        truncate_lines(counts.iter().map(|((directory, (noun, qualifier)), &count)| {
            format!("{}: {}{qualifier}", directory.display(), format_count(count, noun))
        }))
    }

    /// Lines that name the excluded files.
    pub fn format_warnings(&self) -> Vec<String> {
        let unpaired = self.unpaired.iter().map(|(path, reason)| format_exclusion(path, reason));
        let unused = self.unused.iter().map(|(path, reason)| format_exclusion(path, reason));
        [truncate_lines(unpaired), truncate_lines(unused), format_unsupported(&self.unsupported).collect()].concat()
    }
}

pub(super) fn format_exclusion(path: &Path, reason: &str) -> String {
    format!("{}: excluded: {reason}", path.display())
}

fn truncate_lines(lines: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let remainder = lines.len().saturating_sub(ScanResult::MAX_LISTED_COUNT);
    lines
        .take(ScanResult::MAX_LISTED_COUNT)
        .chain((remainder > 0).then(|| format!("and {remainder} more like these")))
        .collect()
}
