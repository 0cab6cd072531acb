//! The parameters of a batch, and their validation.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use sha2::{Digest, Sha256};

use super::paths::has_trailing_separator;
use crate::infer::video::ClipOptions;
use crate::media::video::check_output_extension;
use crate::media::{Encoding, Format};
use crate::{Error, Result};

/// The path that means standard input or standard output.
pub const PIPE: &str = "-";

pub(super) fn is_pipe(path: &Path) -> bool {
    path.as_os_str() == PIPE
}

/// One of N disjoint subsets of the files. A file's shard depends only on its path relative to the input directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl Shard {
    /// Hashes the components of `relative_path` joined by `/`, so that every platform and version agrees.
    pub(super) fn contains(self, relative_path: &Path) -> bool {
        let components: Vec<_> = relative_path.iter().map(|component| component.as_encoded_bytes()).collect();
        let digest = Sha256::digest(components.join(&b'/'));
        let hash = u64::from_be_bytes(*digest.first_chunk().expect("a SHA-256 digest has 32 bytes"));
        hash % self.count as u64 == self.index as u64
    }
}

/// Parses `I/N`. Shard N is shard 0, so job arrays may count from either 0 or 1.
impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('/').map(|(index, count)| (index.parse::<usize>(), count.parse())) {
            Some((Ok(index), Ok(count))) if count > 0 && index <= count => Ok(Self { index: index % count, count }),
            _ => Err("expected I/N, with I from 0 to N-1 or from 1 to N".into()),
        }
    }
}

/// The inputs and outputs of a batch. The fields are the options of the `infer` command.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Photos, videos, directories, or [`PIPE`].
    pub inputs: Vec<PathBuf>,
    /// A text file, or [`PIPE`], that has one input per line and replaces `inputs`. Each result has its input's relative
    /// path below `output`.
    pub input_list: Option<PathBuf>,
    /// A file, a directory or [`PIPE`]. By default, each result is written next to its input.
    pub output: Option<PathBuf>,
    /// The format and quality of output photos.
    pub encoding: Encoding,
    /// The options for videos.
    pub clips: ClipOptions,
    /// Replace existing outputs, whatever their provenance.
    pub overwrite: bool,
    /// Process only this subset of the files.
    pub shard: Option<Shard>,
    /// The path of a comparison image that shows the input and each stage's result. It requires a single photo.
    pub compare: Option<PathBuf>,
    /// Where each photo's [`HazeMap`](crate::infer::HazeMap) is written: a directory, or a PNG or TIFF file for a single
    /// photo.
    pub haze_map: Option<PathBuf>,
}

pub(super) fn reject_usage<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Usage(message.into()))
}

pub(super) fn validate_request(request: &Request, is_single: bool) -> Result<()> {
    if !(1..=100).contains(&request.encoding.quality) {
        return reject_usage(format!("quality must be from 1 to 100, not {}", request.encoding.quality));
    }
    if request.input_list.is_some() && !request.inputs.is_empty() {
        return reject_usage("an input list cannot be combined with other inputs");
    }
    if is_single {
        return Ok(());
    }
    if request.inputs.iter().chain(&request.output).chain(&request.haze_map).any(|path| is_pipe(path)) {
        return reject_usage("a pipe (-) holds one photo or stream, not a directory or several files");
    }
    if request.compare.is_some() {
        return reject_usage("a comparison image needs one photo, not a directory or several files");
    }
    let has_media_extension = |path: &Path| Format::from_path(path).is_some() || check_output_extension(path).is_ok();
    let is_file = |path: &&PathBuf| {
        !path.is_dir() && (path.exists() || (has_media_extension(path) && !has_trailing_separator(path)))
    };
    match request.output.iter().chain(&request.haze_map).find(is_file) {
        Some(path) => {
            reject_usage(format!("{}: a directory or several inputs need a directory as output", path.display()))
        }
        None => Ok(()),
    }
}
