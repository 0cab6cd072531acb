//! Video I/O through `ffmpeg` and `ffprobe` subprocesses. Frames are piped as Y'CbCr planes.

mod container;
mod encoding;
mod filters;
mod frame;
mod frame_pipe;
mod hdr;
mod integrity;
mod metadata;
mod nut;
mod paths;
mod probe;
mod process;
mod rows;
pub(crate) mod stream;
mod stream_info;
mod stream_mapping;
mod timing;
mod transcode;

pub(crate) use container::{check_output_extension, get_output_extension};
pub use encoding::Encoding;
#[doc(hidden)]
pub use encoding::PADDING_WARNING;
pub(crate) use frame::Frame;
#[cfg(target_os = "linux")]
pub(crate) use frame_pipe::enlarge_pipe;
pub(crate) use frame_pipe::{FrameReader, FrameWriter};
pub(crate) use hdr::HdrFormat;
pub use paths::ClipFiles;
pub(crate) use process::POLL_INTERVAL;
pub(crate) use rows::RowGroup;
pub(crate) use transcode::Transcode;
