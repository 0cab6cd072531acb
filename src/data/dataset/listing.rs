//! Listing the photos under a directory.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use super::naming::contains_word;
use crate::directory_scan::{LinkPolicy, scan_directory};
use crate::media::{FileType, InputFormat};
use crate::random::Random;
use crate::{Error, FileContext, Result, media};

/// Images that are excluded for their format, keyed by the reason.
pub(super) type Unsupported = BTreeMap<&'static str, Vec<PathBuf>>;

/// Image formats that [`FileType`] does not identify.
const OTHER_IMAGE_EXTENSIONS: &str =
    "apng dds dib exr gif hdr j2k jp2 jpf jxr mpo pam pbm pcx pfm pgm pnm ppm psd qoi ras sgi tga";

/// Every photo under `root`, in order of name. Hidden files and system directories are skipped.
/// It is an error if all of its images are in unsupported formats.
pub(crate) fn list_photos(root: &Path) -> Result<(Vec<PathBuf>, Unsupported)> {
    if !root.metadata().in_file(root)?.is_dir() {
        return Err(Error::file(root, "this is not a directory"));
    }
    let (mut photos, mut unsupported) = (Vec::new(), Unsupported::new());
    for entry in scan_directory(root, LinkPolicy::FollowAll) {
        let path = match entry {
            Ok(entry) if entry.file_type().is_file() => entry.into_path(),
            Ok(_) => continue,
            // The target of a symbolic link cycle is already being listed.
            Err(cause) if cause.loop_ancestor().is_some() => continue,
            Err(cause) => match cause.path() {
                // A dangling link is reported like any other file that cannot be read.
                Some(path) if path.is_symlink() && !path.exists() => path.to_owned(),
                _ => return Err(Error::file(root, cause)),
            },
        };
        if media::has_photo_extension(&path) {
            photos.push(path);
        } else if let Some(reason) = find_unsupported_reason(&path) {
            unsupported.entry(reason).or_default().push(path);
        }
    }
    if let (true, Some(line)) = (photos.is_empty(), format_unsupported(&unsupported).next()) {
        return Err(Error::file(root, format!("none of its images can be read: {line}")));
    }
    photos.sort_unstable_by(|first, second| first.as_os_str().cmp(second.as_os_str()));
    exclude_duplicate_formats(&mut photos, &mut unsupported);
    Ok((photos, unsupported))
}

/// A camera may save each shot in two formats. This keeps the one that is cheaper to decode.
fn exclude_duplicate_formats(photos: &mut Vec<PathBuf>, excluded: &mut Unsupported) {
    let rank_format = |path: &Path| match InputFormat::from_path(path) {
        Some(InputFormat::Raw) => 2,
        format => u8::from(!format.is_some_and(InputFormat::is_writable)),
    };
    if photos.iter().all(|path| rank_format(path) == 0) {
        return;
    }
    let mut best_ranks = HashMap::new();
    for path in &*photos {
        let best_rank = best_ranks.entry(path.with_extension("")).or_insert(u8::MAX);
        *best_rank = rank_format(path).min(*best_rank);
    }
    for path in photos.extract_if(.., |path| rank_format(path) > best_ranks[&path.with_extension("")]) {
        excluded.entry("the same photo is there in another format").or_default().push(path);
    }
}

/// Returns `Some` if `path`, which has no photo extension, is an image.
fn find_unsupported_reason(path: &Path) -> Option<&'static str> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match FileType::detect_file(path) {
        Ok(FileType::Unsupported(reason)) => Some(reason),
        Ok(FileType::Photo(_)) => Some("its extension is not that of its image format; rename it"),
        _ => contains_word(OTHER_IMAGE_EXTENSIONS, &extension)
            .then_some("this is an image format which is not supported; convert it to PNG"),
    }
}

/// One line per format, since a camera may save a RAW file beside each JPEG.
pub(super) fn format_unsupported(unsupported: &Unsupported) -> impl Iterator<Item = String> {
    unsupported.iter().filter_map(|(reason, paths)| {
        let remainder = if paths.len() > 1 { format!(" and {} more", paths.len() - 1) } else { String::new() };
        Some(format!("{}{remainder}: excluded: {reason}", paths.iter().min()?.display()))
    })
}

/// The lower-case names of the directories between `root` and `file`.
pub(super) fn list_parent_directories(root: &Path, file: &Path) -> Vec<String> {
    let directory = file.strip_prefix(root).unwrap_or(file).parent().unwrap_or(Path::new(""));
    directory.iter().map(|name| name.to_string_lossy().to_lowercase()).collect()
}

pub(super) fn get_lower_case_stem(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// A hash that is the same in every release.
pub(in crate::data) fn hash_name(name: &str) -> u64 {
    name.bytes().fold(Random::from_key(0), |hash, byte| hash.split_stream(byte.into())).key()
}
