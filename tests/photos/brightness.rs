//! Tests of `--keep-brightness`.

use image::{DynamicImage, GenericImageView, RgbImage, Rgba};
use tnet_engine::infer::Options;
use tnet_engine::media::Pixels;

use crate::support::*;

/// The mean BT.601 luma of the visible pixels, in 8-bit levels.
fn compute_mean_luma(image: &DynamicImage) -> f64 {
    let pixels = image.to_rgba32f();
    let visible = pixels.pixels().filter(|pixel| pixel[3] > 0.0);
    let luma: Vec<_> = visible.map(|pixel| 0.299 * pixel[0] + 0.587 * pixel[1] + 0.114 * pixel[2]).collect();
    255.0 * luma.iter().map(|&luma| f64::from(luma)).sum::<f64>() / luma.len() as f64
}

fn dehaze_image(image: &DynamicImage, options: Options) -> DynamicImage {
    let mut pixels = Pixels::from(image.clone());
    create_dehazer(&create_linear_weights(0.0), options).dehaze(&mut pixels).unwrap();
    pixels.into_image()
}

/// A scene that the linear model darkens, with a highlight that it nearly saturates.
fn generate_dark_scene(width: u32, height: u32) -> RgbImage {
    let mut scene = generate_scene(width, height);
    scene.iter_mut().for_each(|sample| *sample -= 12);
    (0..width / 4).for_each(|x| scene[(x, height / 2)] = [186; 3].into());
    scene
}

#[test]
fn result_has_mean_luma_of_input_and_no_more_clipped_samples() {
    let scene = DynamicImage::from(generate_dark_scene(90, 60));
    let mut transparent = scene.to_rgba8();
    (0..900).for_each(|index| transparent[(30 + index % 30, index / 30)] = Rgba([255, 255, 255, 0]));
    let highlights = RgbImage::from_fn(90, 60, |x, y| {
        [0, 0, 1].map(|tint| (tint + if y < 6 { 170 + x / 3 } else { 72 + x % 8 }) as u8).into()
    });
    let cases = [
        ("8-bit RGB", scene.clone(), Options::default()),
        ("below the working size", generate_dark_scene(20, 16).into(), Options::default()),
        ("subsampled statistics", generate_dark_scene(900, 300).into(), Options::default()),
        ("steep curve", highlights.into(), Options::default()),
        ("16-bit", scene.to_rgb16().into(), Options::default()),
        ("grey", scene.to_luma8().into(), Options::default()),
        ("transparent", transparent.into(), Options::default()),
        ("half strength", scene.clone(), Options { strength: 0.5, ..Options::default() }),
        ("full resolution", scene, Options { full_resolution: true, ..Options::default() }),
    ];
    for (name, hazy, options) in cases {
        let [plain, kept] =
            [false, true].map(|keep_brightness| dehaze_image(&hazy, Options { keep_brightness, ..options }));
        let [expected, darkened, actual] = [&hazy, &plain, &kept].map(compute_mean_luma);
        assert!(darkened < expected - 8.0 && (actual - expected).abs() < 0.5, "{name}: {actual}, not {expected}");
        let count_clipped = |image: &DynamicImage| {
            let samples = image.pixels().flat_map(|(_, _, Rgba([red, green, blue, _]))| [red, green, blue]);
            samples.filter(|sample| [0, 255].contains(sample)).count()
        };
        assert!(count_clipped(&kept) <= count_clipped(&plain), "{name}");
    }
}

#[test]
fn image_without_content_or_with_zero_strength_is_unchanged() {
    let options = Options { keep_brightness: true, ..Options::default() };
    let transparent = DynamicImage::new_rgba8(30, 30);
    assert!(dehaze_image(&transparent, options) == transparent);
    let scene = generate_scene(40, 30).into();
    assert!(dehaze_image(&scene, Options { strength: 0.0, ..options }) == scene);
}
