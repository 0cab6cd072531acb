//! Finding clear photos, and their depth or disparity maps.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::classification::{DEHAZED_REASON, ImageFile, classify_files, is_dehazed};
use super::listing::{get_lower_case_stem, list_parent_directories};
use super::naming::ImageKind;
use super::scan_result::format_exclusion;
use super::{Example, MapFile, ScanResult, list_photos};
use crate::{Error, Result};

/// Finds the photos under `root`. `clear/NAME` takes its depth from `depth/NAME` or `disparity/NAME` beside it.
pub fn find_photos(root: &Path) -> Result<ScanResult> {
    let is_under =
        |file: &Path, directory: &str| list_parent_directories(root, file).iter().any(|name| name == directory);
    let is_map = |file: &PathBuf| is_under(file, "depth") || is_under(file, "disparity");
    let key = |file: &Path| {
        let mut directories = list_parent_directories(root, file);
        directories.retain(|name| !["clear", "depth", "disparity"].contains(&name.as_str()));
        (directories, get_lower_case_stem(file))
    };
    let (photos, unsupported) = list_photos(root)?;
    let (results, photos): (Vec<_>, Vec<_>) = photos.into_iter().partition(|path| is_dehazed(root, path));
    let (maps, photos): (Vec<_>, Vec<_>) = photos.into_iter().partition(is_map);
    let mut depths: HashMap<_, (&PathBuf, bool)> = HashMap::new();
    for map in &maps {
        if let Some((other, _)) = depths.insert(key(map), (map, false)) {
            return Err(Error::file(map, format!("ambiguous: {} is the same photo's depth map", other.display())));
        }
    }
    let mut scan = ScanResult { unsupported, ..ScanResult::default() };
    // A paired data set may be given for its clear images. Its hazy images must not become targets.
    let (_, photos) = classify_files(root, photos);
    let has_clear_images = photos.iter().any(|file| file.kind == Some(ImageKind::Clear));
    for ImageFile { path: photo, kind, .. } in photos {
        if has_clear_images && matches!(kind, Some(ImageKind::Hazy | ImageKind::Map)) {
            scan.unpaired.push((photo, "its directory or its name indicates that it is not a clear photo".into()));
            continue;
        }
        let depth = depths.get_mut(&key(&photo)).map(|(map, used)| {
            *used = true;
            if is_under(map, "depth") { MapFile::Depth(map.clone()) } else { MapFile::Disparity(map.clone()) }
        });
        scan.examples.push(Example::Clear { photo, depth });
    }
    scan.unused = depths
        .into_values()
        .filter(|(_, used)| !used)
        .map(|(map, _)| (map.clone(), "no photo matches its name"))
        .collect();
    scan.unused.sort();
    scan.unused.extend(results.into_iter().map(|path| (path, DEHAZED_REASON)));
    if scan.examples.is_empty() {
        let cause =
            scan.unused.first().map_or_default(|(path, reason)| format!(": {}", format_exclusion(path, reason)));
        return Err(Error::file(root, format!("there are no photos in this directory{cause}")));
    }
    Ok(scan)
}
