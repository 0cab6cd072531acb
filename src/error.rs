//! The library's error type. Messages name the subject and the cause; the command line adds hints about its flags.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of a failed call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments are invalid, regardless of the contents of any file.
    #[error("{0}")]
    Usage(String),
    /// A file or directory cannot be read, written or parsed.
    #[error("{}: {cause}", path.display())]
    File {
        /// The path of the file or directory.
        path: PathBuf,
        /// A description of the failure.
        cause: String,
    },
    /// Another error occurred while a file was being processed.
    #[error("{}: {error}", path.display())]
    InFile {
        /// The input file.
        path: PathBuf,
        /// The underlying error.
        error: Box<Error>,
    },
    /// The output file exists, and overwriting was not requested.
    #[error("{}: the file already exists", path.display())]
    AlreadyExists {
        /// The output path.
        path: PathBuf,
    },
    /// The output file exists, and is not an unedited result of the input.
    #[error("{}: its output {} already exists, and {cause}", input.display(), output.display())]
    OutputConflict {
        /// The input path.
        input: PathBuf,
        /// The output path.
        output: PathBuf,
        /// Why the file is not the input's result.
        cause: &'static str,
    },
    /// The installed ffmpeg does not have the video encoder.
    #[error("{}: this ffmpeg has no encoder {encoder:?}", path.display())]
    UnknownEncoder {
        /// The input video.
        path: PathBuf,
        /// The encoder's name.
        encoder: String,
    },
    /// The video encoder would reduce the input's bit depth.
    #[error("{}: {encoder} cannot encode {bit_depth} bits per sample", path.display())]
    UnsupportedBitDepth {
        /// The input video.
        path: PathBuf,
        /// The encoder's name.
        encoder: String,
        /// The input's bits per sample.
        bit_depth: u32,
    },
    /// The output container cannot store one of the input's streams. Matroska may be able to.
    #[error("{}: {stream} cannot be stored in .{extension}", path.display())]
    UnsupportedStream {
        /// The input video.
        path: PathBuf,
        /// The stream's index, type and codec.
        stream: String,
        /// The output's extension.
        extension: &'static str,
    },
    /// The video is corrupt or truncated, but some of its frames can be decoded.
    #[error("{}: the video is corrupt ({cause})", path.display())]
    PartlyDecodableVideo {
        /// The input video.
        path: PathBuf,
        /// The decoder's error.
        cause: String,
    },
    /// A device is missing, unsupported or has failed.
    #[error("{0}")]
    Device(String),
    /// The job needs more memory than is available.
    #[error("this needs {} of memory and {} is available{advice}", ByteSize(*needed), ByteSize(*available))]
    OutOfMemory {
        /// In bytes.
        needed: u64,
        /// In bytes.
        available: u64,
        /// A message suffix that describes what would fit.
        advice: String,
    },
    /// The GPU's driver had no memory for a resource of unknown size, such as a module or a stream.
    #[error("{0}")]
    DriverOutOfMemory(String),
    /// The network overflowed or produced NaN.
    #[error("the network's output is not finite: the weights are corrupt, or overflow half precision")]
    NotFinite,
    /// The operating system could not create a thread.
    #[error("cannot start a thread: {0}")]
    ThreadSpawn(String),
    /// A job panicked.
    #[error("the program panicked; please report this bug")]
    Panicked,
    /// A training run cannot start or continue.
    #[doc(hidden)]
    #[error(transparent)]
    Training(#[from] crate::TrainingError),
    /// The stop flag was set.
    #[error("interrupted")]
    Interrupted,
    /// The reader of standard output closed the pipe, as `| head` does.
    #[error("the output pipe was closed")]
    ClosedPipe,
    /// Any other failure.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// Creates an [`Error::File`].
    pub fn file(path: impl AsRef<Path>, cause: impl Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), cause: cause.to_string() }
    }

    /// Whether the call may succeed with more free memory.
    pub fn is_out_of_memory(&self) -> bool {
        match self {
            Self::InFile { error, .. } => error.is_out_of_memory(),
            _ => matches!(self, Self::OutOfMemory { .. } | Self::DriverOutOfMemory(_)),
        }
    }

    /// Wraps the error in an [`Error::InFile`].
    pub(crate) fn with_path(self, path: &Path) -> Self {
        Self::InFile { path: path.to_owned(), error: Box::new(self) }
    }

    /// Prefixes the message with `path`, unless the error already has a path or does not concern a file.
    pub(crate) fn with_default_path(self, path: &Path) -> Self {
        match self {
            Self::Device(_)
            | Self::OutOfMemory { .. }
            | Self::DriverOutOfMemory(_)
            | Self::NotFinite
            | Self::ClosedPipe
            | Self::Panicked
            | Self::Failed(_) => self.with_path(path),
            _ => self,
        }
    }
}

/// Converts any error into an [`Error::File`] with the given path.
#[doc(hidden)]
pub trait FileContext<T> {
    fn in_file(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Display> FileContext<T> for Result<T, E> {
    fn in_file(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| Error::file(path, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adding_path_preserves_is_out_of_memory() {
        for (error, expected) in [(Error::DriverOutOfMemory("cuMemAlloc".into()), true), (Error::NotFinite, false)] {
            assert_eq!(error.with_path(Path::new("a.png")).is_out_of_memory(), expected);
        }
    }
}
