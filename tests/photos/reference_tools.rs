//! Runs the reference encoders and decoders, which `scripts/test` installs.

use std::process::Command;

use image::{DynamicImage, ImageFormat};
use tnet_engine::media::{Encoded, Encoding, Format};

use crate::common::CommandOutput;
use crate::support::*;

impl TestDirectory {
    /// Runs `command_line`, split at whitespace, in this directory. Returns its standard output.
    #[track_caller]
    pub fn run_tool(&self, command_line: &str) -> String {
        let mut words = command_line.split_whitespace();
        let output = Command::new(words.next().unwrap()).args(words).current_dir(self.root()).output();
        let output = output.unwrap_or_else(|cause| panic!("{command_line}: {cause}; scripts/test installs it"));
        CommandOutput::from(output).assert_exit_code(0).stdout_text().to_owned()
    }

    pub fn write_png(&self, name: &str, image: impl Into<DynamicImage>) {
        self.write(name, encode(image, ImageFormat::Png));
    }
}

/// [`generate_scene`] as grey, grey with alpha, RGB or RGBA, with 8 or 16 bits.
pub fn generate_scene_with_layout(size: [u32; 2], channels: usize, is_sixteen_bit: bool) -> DynamicImage {
    let mut scene = DynamicImage::from(generate_scene(size[0], size[1])).into_rgba16();
    for (x, y, pixel) in scene.enumerate_pixels_mut() {
        pixel.0 = [pixel[0] + 90 * x as u16, pixel[1], pixel[2] - 70 * y as u16, u16::MAX - 300 * (x + y) as u16];
    }
    let scene = DynamicImage::from(scene);
    match (channels, is_sixteen_bit) {
        (1, false) => scene.into_luma8().into(),
        (2, false) => scene.into_luma_alpha8().into(),
        (3, false) => scene.into_rgb8().into(),
        (_, false) => scene.into_rgba8().into(),
        (1, true) => scene.into_luma16().into(),
        (2, true) => scene.into_luma_alpha16().into(),
        (3, true) => scene.into_rgb16().into(),
        (_, true) => scene,
    }
}

/// Decodes `file` with the engine, to its stored colour space.
pub fn read_image(file: &[u8]) -> DynamicImage {
    read(file).unwrap().pixels.into_image()
}

/// Re-encodes `file` without dehazing it.
pub fn convert(file: &[u8], format: Option<Format>) -> Encoded {
    read(file).unwrap().encode(Encoding { format, ..Encoding::default() }).unwrap()
}

/// Asserts that the images have the same size, and differ by at most `tolerance` 8-bit levels.
#[track_caller]
pub fn assert_similar(actual: &DynamicImage, expected: &DynamicImage, tolerance: f32, case: &str) {
    assert_eq!([actual.width(), actual.height()], [expected.width(), expected.height()], "{case}");
    let difference = compute_max_difference(&actual.to_rgba16(), &expected.to_rgba16()) as f32 / 257.0;
    assert!(difference <= tolerance, "{case}: {difference} levels");
}

/// Asserts that `file` is rejected when cut to each of about 50 lengths, and when only its last byte is missing.
#[track_caller]
pub fn assert_truncation_rejected(file: &[u8]) {
    read(file).unwrap();
    for length in (0..file.len()).step_by(file.len() / 50).chain([file.len() - 1]) {
        assert!(read(&file[..length]).is_err(), "truncated to {length} of {} bytes", file.len());
    }
}
