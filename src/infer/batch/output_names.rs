//! Gives distinct results to photos that differ only in their extension, such as `IMG_1.JPG` and `IMG_1.HEIC`.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::job::Job;
use super::paths::to_absolute_path;
use crate::files::OUTPUT_STEM_SUFFIX;
use crate::media::{Format, InputFormat};

/// The name and format of each photo in a directory, keyed by its stem. Keys are lowercase, as a file system may ignore case.
type PhotosByStem = HashMap<OsString, Vec<(OsString, InputFormat)>>;

/// Keeps the extension of a HEIC, AVIF, JPEG XL or RAW input in its output's name, if a photo beside it would have the
/// same output. The input's directory is searched, not `jobs`, so that the name does not depend on the other inputs.
pub(super) fn disambiguate_outputs(jobs: &mut [Job]) {
    let mut directories: HashMap<PathBuf, PhotosByStem> = HashMap::new();
    for job in jobs.iter_mut().filter(|job| !job.is_video && job.input.extension() != job.output.extension()) {
        let input = to_absolute_path(&job.input);
        let (Some(directory), Some(name), Some(stem)) = (input.parent(), input.file_name(), input.file_stem()) else {
            continue;
        };
        let (Some(_), Some(format)) = (job.detect_read_only_format(), Format::from_path(&job.output)) else { continue };
        let photos = directories.entry(directory.to_owned()).or_insert_with(|| list_photos_by_stem(directory));
        let has_same_output = |(other_name, other_format): &(OsString, InputFormat)| {
            other_name != name && job.encoding.format.unwrap_or(other_format.get_default_output()) == format
        };
        if photos.get(&stem.to_ascii_lowercase()).is_some_and(|photos| photos.iter().any(has_same_output)) {
            let suffix = if job.output.file_stem() == Some(stem) { "" } else { OUTPUT_STEM_SUFFIX };
            let parts: [&OsStr; 4] = [name, suffix.as_ref(), ".".as_ref(), format.extension().as_ref()];
            job.output.set_file_name(OsString::from_iter(parts));
        }
    }
}

fn list_photos_by_stem(directory: &Path) -> PhotosByStem {
    let mut photos = PhotosByStem::new();
    for name in directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name()) {
        if let (Some(stem), Some(format)) = (Path::new(&name).file_stem(), InputFormat::from_path(name.as_ref())) {
            photos.entry(stem.to_ascii_lowercase()).or_default().push((name.clone(), format));
        }
    }
    photos
}
