//! One input file, and the output path and format that a request assigns to it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::paths::{has_trailing_separator, resolve_path};
use super::pipe::is_read_once;
use super::request::{PIPE, Request, is_pipe, reject_usage};
use crate::files::{OUTPUT_DIRECTORY_SUFFIX, OUTPUT_STEM_SUFFIX};
use crate::media::video::stream::StreamFormat;
use crate::media::video::{check_output_extension, get_output_extension};
use crate::media::{Encoding, FileType, Format, InputFormat};
use crate::{Error, FileContext, Result};

/// Appended to the whole name of an input, since a camera may save `1.jpg` beside `1.dng`.
const HAZE_MAP_SUFFIX: &str = ".haze.png";

#[derive(Clone, Debug)]
pub(super) struct Job {
    pub input: PathBuf,
    pub output: PathBuf,
    pub is_video: bool,
    pub encoding: Encoding,
    /// The input's path relative to its input directory, or its file name if the request names it directly.
    pub relative_path: PathBuf,
    /// The SHA-256 of the stale result that this job replaces.
    pub stale_sha256: Option<String>,
    /// A second output of the same input, which has its own provenance record.
    pub haze_map: Option<Box<Job>>,
    pub is_haze_map: bool,
}

impl Job {
    pub(super) fn new(input: &Path, output: PathBuf, is_video: bool, encoding: Encoding) -> Self {
        let relative_path = input.file_name().unwrap_or_default().into();
        let (input, stale_sha256) = (input.to_owned(), None);
        Self { input, output, is_video, encoding, relative_path, stale_sha256, haze_map: None, is_haze_map: false }
    }

    /// Yields this job, and then that of its haze map.
    pub(super) fn iterate_outputs(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.haze_map.as_deref())
    }

    /// Adds a haze map at `relative_path` below `directory`, if there is a directory and the input is a photo.
    pub(super) fn with_haze_map_in(self, directory: Option<&Path>) -> Self {
        let Some(directory) = directory.filter(|_| !self.is_video) else { return self };
        let mut path = directory.join(&self.relative_path);
        path.as_mut_os_string().push(HAZE_MAP_SUFFIX);
        self.with_haze_map(path, Format::Png)
    }

    fn with_haze_map(self, path: PathBuf, format: Format) -> Self {
        let encoding = Encoding { format: Some(format), ..Encoding::default() };
        let haze_map = Self { is_haze_map: true, ..Self::new(&self.input, path, false, encoding) };
        Self { haze_map: Some(Box::new(haze_map)), ..self }
    }

    /// Sets the extension of an output path that was derived from the input's.
    pub(super) fn with_output_extension(mut self) -> Self {
        let requested_format =
            self.encoding.format.or_else(|| Some(self.detect_read_only_format()?.get_default_output()));
        let requested_format = requested_format.filter(|&format| Format::from_path(&self.output) != Some(format));
        if self.is_video {
            self.output.set_extension(get_output_extension(&self.input));
        } else if let Some(format) = requested_format {
            self.output.set_extension(format.extension());
        }
        self
    }

    /// Returns the input's format, if the output cannot have it.
    pub(super) fn detect_read_only_format(&self) -> Option<InputFormat> {
        // A named pipe can be read only once.
        let format = if self.input.is_file() {
            let Ok(FileType::Photo(format)) = FileType::detect_file(&self.input) else { return None };
            format
        } else {
            InputFormat::from_path(&self.input)?
        };
        (!format.is_writable()).then_some(format)
    }
}

/// Returns the output of a request for one file, if that is a directory.
pub(super) fn get_single_output_directory(request: &Request) -> Option<&Path> {
    request.output.as_deref().filter(|path| is_directory_path(path))
}

fn is_directory_path(path: &Path) -> bool {
    !is_pipe(path) && (path.is_dir() || has_trailing_separator(path))
}

pub(super) fn create_single_job(request: &Request, input: &Path) -> Result<Job> {
    let directory = get_single_output_directory(request);
    let mut job = match directory {
        Some(_) if is_pipe(input) => {
            return reject_usage("a photo from standard input has no name, so the output must be a file");
        }
        None if is_pipe(input) => Job::new(input, PIPE.into(), false, request.encoding),
        _ => create_file_job(request, input, directory)?,
    };
    if let Some(output) = request.output.as_ref().filter(|_| directory.is_none()) {
        job.output = output.clone();
        job.is_video |= is_read_once(input) && StreamFormat::from_path(output).is_some();
        if !is_pipe(output) && !job.is_video {
            job.encoding.format = Some(get_output_format(output)?);
            if request.encoding.format.is_some_and(|format| Some(format) != job.encoding.format) {
                return reject_usage(format!(
                    "{}: the extension does not match the requested format",
                    output.display()
                ));
            }
        }
    }
    if job.is_video && (request.compare.is_some() || request.haze_map.is_some()) {
        return reject_usage(format!(
            "{} is a video, but comparison images and haze maps support only photos",
            input.display()
        ));
    }
    if job.is_video && !is_read_once(input) && !is_pipe(&job.output) {
        check_output_extension(&job.output)?;
    }
    let Some(path) = &request.haze_map else { return Ok(job) };
    match Format::from_path(path) {
        _ if is_directory_path(path) && !is_pipe(input) => Ok(job.with_haze_map_in(Some(path))),
        _ if resolve_path(path) == resolve_path(&job.output) && !is_pipe(path) => {
            reject_usage(format!("{}: the haze map and the result have the same path", path.display()))
        }
        Some(format @ (Format::Png | Format::Tiff)) => Ok(job.with_haze_map(path.clone(), format)),
        _ => reject_usage(format!("{}: a haze map has 16 bits, so its name must end in .png or .tif", path.display())),
    }
}

/// Creates the job for a file that the request names directly. Its output is in `directory`, or else next to `input`.
pub(super) fn create_file_job(request: &Request, input: &Path, directory: Option<&Path>) -> Result<Job> {
    // A named pipe can be read only once.
    let file_type = if input.metadata().in_file(input)?.is_file() {
        FileType::detect_file(input).in_file(input)?
    } else {
        FileType::Other
    };
    let output = match directory {
        Some(directory) => directory.join(input.file_name().unwrap_or_default()),
        None => {
            let input_format =
                if let FileType::Photo(format) = file_type { format.get_default_output() } else { Format::Png };
            let stem = input.file_stem().unwrap_or_default();
            let extension = input.extension().unwrap_or(input_format.extension().as_ref());
            input.with_file_name(OsString::from_iter([stem, OUTPUT_STEM_SUFFIX.as_ref(), ".".as_ref(), extension]))
        }
    };
    Ok(Job::new(input, output, file_type == FileType::Video, request.encoding).with_output_extension())
}

/// Returns the directory under which the tree of `directory` is reproduced. `output` is that of the request's results
/// or haze maps.
pub(super) fn get_output_directory(request: &Request, output: Option<&Path>, directory: &Path) -> Result<PathBuf> {
    // `.` and `..` have no file name until they are resolved.
    let named_path =
        if directory.file_name().is_some() { directory.components().collect() } else { resolve_path(directory) };
    let output_directory = match (output, named_path.file_name()) {
        (Some(output), _) if request.inputs.len() == 1 => output.to_owned(),
        (Some(output), name) => output.join(name.unwrap_or_default()),
        (None, Some(name)) => named_path.with_file_name(OsString::from_iter([name, OUTPUT_DIRECTORY_SUFFIX.as_ref()])),
        (None, None) => {
            return reject_usage(format!(
                "{} has no name to derive an output from; specify the output",
                directory.display()
            ));
        }
    };
    if resolve_path(&output_directory) == resolve_path(directory) {
        return reject_usage(format!(
            "the results of {} would replace its photos; choose another output",
            directory.display()
        ));
    }
    Ok(output_directory)
}

pub(super) fn get_output_format(path: &Path) -> Result<Format> {
    let advice = "a photo's name must end in .jpg, .png, .tif, .webp or .bmp, and a directory's in /";
    Format::from_path(path).ok_or_else(|| Error::Usage(format!("{}: {advice}", path.display())))
}
