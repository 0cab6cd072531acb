//! End-to-end video tests, which need `ffmpeg` and `ffprobe` on the `PATH`.

mod bars;
mod colour;
mod command;
#[path = "../common/mod.rs"]
mod common;
mod failures;
mod hdr;
mod integrity;
mod metadata;
mod pipes;
mod streams;
mod support;
mod temporal_stability;
mod upsampling;
