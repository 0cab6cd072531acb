//! PSNR floors for the built-in model. Each is some decibels below the measured value, to allow for retraining.

use image::RgbImage;
use image::codecs::jpeg::JpegEncoder;
use image::imageops::{self, FilterType};
use tnet_engine::infer::Options;
use tnet_engine::media::read_rgb8;
use tnet_engine::metrics::compute_psnr;
use tnet_engine::model::Weights;

use crate::support::create_dehazer;

/// Applies `transform(sample, y / height)` to every sample, normalised to the range 0 to 1.
fn map_samples(image: &RgbImage, transform: impl Fn(f32, f32) -> f32) -> RgbImage {
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let row_fraction = y as f32 / image.height() as f32;
        image[(x, y)].0.map(|sample| (255.0 * transform(f32::from(sample) / 255.0, row_fraction)).round() as u8).into()
    })
}

/// The sample's clear original is not in the repository. This approximates it, without the model, by inverting the
/// scattering model `hazy = t * clear + (1 - t) * airlight`. The transmission `t` rises from the top row to the bottom
/// one, so that the darkest pixels below the sky become nearly black.
fn estimate_clear_image(sample: &RgbImage, airlight: f32) -> RgbImage {
    map_samples(sample, |hazy, row_fraction| (hazy - airlight) / (0.5 + 0.2 * row_fraction) + airlight)
}

fn read_sample() -> RgbImage {
    read_rgb8(concat!(env!("CARGO_MANIFEST_DIR"), "/samples/hazy.jpg").as_ref()).unwrap()
}

fn dehaze(image: &RgbImage) -> RgbImage {
    create_dehazer(&Weights::built_in().unwrap(), Options::default()).dehaze_rgb8(image).unwrap()
}

#[test]
fn built_in_model_exceeds_psnr_floor_on_sample() {
    let sample = read_sample();
    let (sample_reference, clear) = (estimate_clear_image(&sample, 0.85), estimate_clear_image(&sample, 0.8));
    let uniform_haze = map_samples(&clear, |clear, _| 0.5 * clear + 0.5 * 0.85);
    let cases = [
        // name, input, reference, floor in dB
        ("sample", &sample, &sample_reference, 21.9), // Measured: 23.5 dB, from 15.4.
        ("uniform haze", &uniform_haze, &clear, 24.6), // Measured: 27.7 dB, from 13.3.
    ];
    for (name, hazy, reference, floor) in cases {
        let input_psnr = compute_psnr(hazy, reference);
        let output_psnr = compute_psnr(&dehaze(hazy), reference);
        assert!(input_psnr < floor - 3.0, "{name}: the input already scores {input_psnr:.2} dB");
        assert!(output_psnr > floor, "{name}: {output_psnr:.2} dB is below the floor of {floor} dB");
    }
}

#[test]
fn jpeg_compression_of_input_changes_result_little() {
    let clear = imageops::resize(&estimate_clear_image(&read_sample(), 0.8), 512, 288, FilterType::Triangle);
    let (hazy, mut file) = (map_samples(&clear, |clear, _| 0.5 * clear + 0.5 * 0.85), Vec::new());
    JpegEncoder::new_with_quality(&mut file, 75).encode_image(&hazy).unwrap();
    let compressed = image::load_from_memory(&file).unwrap().into_rgb8();
    // Downscaling removes the compression error itself, and leaves the change in the correction.
    let [lossless, lossy] = [hazy, compressed].map(|input| imageops::thumbnail(&dehaze(&input), 64, 36));
    let psnr = compute_psnr(&lossless, &lossy);
    assert!(psnr > 36.4, "{psnr:.2} dB");
}

#[test]
fn clear_sky_above_clear_ground_is_unchanged() {
    let mut image = RgbImage::from_fn(384, 256, |x, y| {
        let (u, v) = (x as f32 / 384.0, y as f32 / 256.0);
        let cloud = (9.0 * u + 3.0 * (7.0 * v).sin()).sin() * (17.0 * v + 2.0 * (11.0 * u).sin()).sin();
        let sky = [0.2 + 0.3 * v, 0.38 + 0.3 * v, 0.62 + 0.2 * v];
        sky.map(|value| (255.0 * (value + (0.7 - value) * 0.5 * cloud.max(0.0))).round() as u8).into()
    });
    let clear = estimate_clear_image(&read_sample(), 0.8);
    let ground = imageops::crop_imm(&clear, 0, clear.height() / 2, clear.width(), clear.height() / 2).to_image();
    imageops::replace(&mut image, &imageops::resize(&ground, 384, 96, FilterType::Triangle), 0, 160);
    let [actual, expected] =
        [&dehaze(&image), &image].map(|image| imageops::crop_imm(image, 0, 0, 384, 150).to_image());
    let psnr = compute_psnr(&actual, &expected);
    assert!(psnr > 50.0, "{psnr:.2} dB");
}
