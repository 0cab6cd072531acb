//! Tests of `infer` on photos, directories and pipes. Except in `built_in_model`, the network is a known linear
//! function, so outputs are predictable.

mod bad_input;
mod brightness;
mod built_in_model;
mod colour;
mod command;
#[path = "../common/mod.rs"]
mod common;
mod content;
mod directories;
mod formats;
mod frame_streams;
mod geotiff;
mod haze_maps;
mod heif;
mod input_lists;
mod jpeg_xl;
mod lossy_webp;
mod memory;
mod metadata;
mod metadata_losses;
mod permissions;
mod provenance;
mod raw;
mod reference_tools;
mod support;
mod tiff_layouts;
mod tiff_variants;
mod upsampling;
