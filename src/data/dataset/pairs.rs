//! Pairing hazy images with clear ones, in the directory layouts of public data sets.

use std::collections::HashSet;
use std::path::Path;

use super::classification::{DEHAZED_REASON, DirectoryInfo, ImageFile, classify_files, is_dehazed};
use super::ground_truth::GroundTruthIndex;
use super::listing::{format_unsupported, get_lower_case_stem};
use super::naming::{ImageKind, mentions_haze};
use super::scan_result::format_exclusion;
use super::{Example, ScanResult, list_photos, side_by_side};
use crate::plural::format_count;
use crate::{Error, Result};

const UNRECOGNISED_REASON: &str =
    "its directory is not recognised; give it a name such as hazy/ or clear/, or move it out of the set";

/// Finds the pairs under `root`. It is an error if there are none.
pub fn find_pairs(root: &Path) -> Result<ScanResult> {
    let (photos, unsupported) = list_photos(root)?;
    let (results, mut paths): (Vec<_>, Vec<_>) = photos.into_iter().partition(|path| is_dehazed(root, path));
    let photo_count = paths.len();
    paths.extend(unsupported.values().flatten().cloned());
    let (directories, files) = classify_files(root, paths);
    let (photos, unsupported_files) = files.split_at(photo_count);
    let is_side_by_side = photos.iter().all(|file| matches!(file.kind, None | Some(ImageKind::Map)))
        && side_by_side::detect_layout(&Vec::from_iter(list_unclassified(photos)));
    let may_be_hazy = find_possibly_hazy_directories(&directories, photos);
    let mut scan = ScanResult::default();
    if is_side_by_side {
        scan.examples = list_unclassified(photos).map(|path| Example::SideBySide(path.to_owned())).collect();
        scan.maps = photos.iter().filter(|file| file.kind.is_some()).map(|file| file.path.clone()).collect();
    } else {
        scan = match_pairs(&directories, photos, &may_be_hazy);
    }
    scan.unsupported = unsupported;
    if scan.examples.is_empty() {
        let advice = "expected directories such as hazy/ and clear/, or names such as 01_hazy.png and 01_GT.png";
        let cause = scan.unpaired.first().map_or(advice.into(), |(path, reason)| format_exclusion(path, reason));
        let cause = format_unsupported(&scan.unsupported).fold(cause, |cause, line| format!("{cause}; {line}"));
        return Err(Error::file(
            root,
            format!("no hazy/clear pairs among its {}: {cause}", format_count(photo_count, "photo")),
        ));
    }
    let unsupported_inputs = unsupported_files.iter().filter(|file| match file.kind {
        Some(kind) => kind == ImageKind::Hazy,
        None => is_side_by_side || may_be_hazy[file.directory_index],
    });
    mark_unsupported_inputs(&mut scan, unsupported_inputs.collect());
    scan.unused.extend(results.into_iter().map(|path| (path, DEHAZED_REASON)));
    Ok(scan)
}

fn list_unclassified(files: &[ImageFile]) -> impl Iterator<Item = &Path> {
    files.iter().filter(|file| file.kind.is_none()).map(|file| &*file.path)
}

/// For each directory, whether it is inside one like `IN2` or `foggy_night`, which contains no hazy or clear image.
fn find_possibly_hazy_directories(directories: &[DirectoryInfo], files: &[ImageFile]) -> Vec<bool> {
    let list_ancestors = |index: usize| {
        let names = &directories[index].names;
        (1..=names.len()).map(move |length| &names[..length])
    };
    let classified = files.iter().filter(|file| matches!(file.kind, Some(ImageKind::Hazy | ImageKind::Clear)));
    let indices: HashSet<_> = classified.map(|file| file.directory_index).collect();
    let recognised: HashSet<_> = indices.into_iter().flat_map(list_ancestors).collect();
    let is_possibly_hazy = |path: &[String]| !recognised.contains(path);
    (0..directories.len()).map(|index| list_ancestors(index).any(is_possibly_hazy)).collect()
}

fn match_pairs(directories: &[DirectoryInfo], files: &[ImageFile], may_be_hazy: &[bool]) -> ScanResult {
    let ground_truths = GroundTruthIndex::new(directories, files);
    let mut is_used = vec![false; files.len()];
    let mut scan = ScanResult::default();
    for hazy in files.iter().filter(|file| file.kind == Some(ImageKind::Hazy)) {
        let candidates = ground_truths.find_candidates(hazy);
        candidates.iter().take(2).for_each(|&index| is_used[index] = true);
        match candidates[..] {
            [only] => scan.examples.push(Example::Pair { hazy: hazy.path.clone(), clear: files[only].path.clone() }),
            [] => scan.unpaired.push((hazy.path.clone(), "no clear image matches its directory and name".into())),
            [first, second, ..] => {
                let [first, second] = [first, second].map(|index| files[index].path.display());
                scan.unpaired.push((hazy.path.clone(), format!("it is ambiguous, as both {first} and {second} match")));
            }
        }
    }
    for (file, _) in files.iter().zip(is_used).filter(|(file, is_used)| !is_used && file.kind != Some(ImageKind::Hazy))
    {
        let (path, directory) = (file.path.clone(), &directories[file.directory_index]);
        match file.kind {
            Some(ImageKind::Map) if directory.is_in_hazy_directory => {
                scan.unpaired.push((path, "it is among the hazy images, but is named as a map".into()));
            }
            Some(ImageKind::Map) => scan.maps.push(path),
            None if may_be_hazy[file.directory_index] => scan.unpaired.push((path, UNRECOGNISED_REASON.into())),
            None if mentions_haze(&file.stem) => {
                scan.unpaired.push((path, "its name mentions haze, but matches no supported layout".into()));
            }
            _ => scan.unused.push((path, "no other image pairs with it")),
        }
    }
    scan
}

/// Moves `inputs` from `scan.unsupported` to `scan.unpaired`, except one that has a usable copy, like RAW beside JPEG.
fn mark_unsupported_inputs(scan: &mut ScanResult, inputs: Vec<&ImageFile>) {
    if inputs.is_empty() {
        return;
    }
    let paired: HashSet<_> =
        scan.examples.iter().map(|example| (example.path().parent(), get_lower_case_stem(example.path()))).collect();
    let missing = inputs.into_iter().filter(|file| !paired.contains(&(file.path.parent(), file.stem.clone())));
    let missing: HashSet<_> = missing.map(|file| &file.path).collect();
    for (&reason, paths) in &mut scan.unsupported {
        scan.unpaired.extend(paths.extract_if(.., |path| missing.contains(path)).map(|path| (path, reason.into())));
    }
}
