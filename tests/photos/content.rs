//! Tests that only scene content affects the result, and that its range and geometry are respected.

use image::imageops::{crop_imm, replace};
use image::{ImageBuffer, ImageFormat, Rgb, RgbImage, RgbaImage};
use tnet_engine::infer::{Dehazer, Options};
use tnet_engine::media::{Format, Pixels, read_rgb8, resize_area};
use tnet_engine::model::Weights;
use tnet_engine::random::Random;

use crate::support::*;

/// Dehazers whose result depends on neighbouring pixels, at the working size and at full resolution.
fn create_dehazers() -> [Dehazer; 2] {
    [false, true].map(|full_resolution| {
        create_dehazer(&create_linear_weights(0.5), Options { full_resolution, ..Options::default() })
    })
}

/// Surrounds `image` with `[left, top, right, bottom]` bars, whose levels are from `level` to `level + noise`.
fn add_bars(image: &RgbImage, [left, top, right, bottom]: [u32; 4], level: u8, noise: usize) -> RgbImage {
    let mut random = Random::new(&[1]);
    let mut framed = RgbImage::from_fn(left + image.width() + right, top + image.height() + bottom, |_, _| {
        Rgb([level + random.sample_index(noise + 1) as u8; 3])
    });
    replace(&mut framed, image, left.into(), top.into());
    framed
}

#[test]
fn bars_are_unchanged_and_content_equals_unframed_result() {
    let scene = generate_scene(96, 64);
    for dehazer in create_dehazers() {
        let expected = dehazer.dehaze_rgb8(&scene).unwrap();
        for (bars, level, noise) in [
            ([0, 13, 0, 14], 0, 0),
            ([70, 0, 70, 0], 14, 6),
            ([5, 5, 5, 30], 255, 0),
            ([2, 2, 2, 2], 248, 7),
            ([0, 0, 0, 9], 0, 2),
        ] {
            let actual = dehazer.dehaze_rgb8(&add_bars(&scene, bars, level, noise)).unwrap();
            assert!(actual == add_bars(&expected, bars, level, noise), "bars {bars:?} of level {level}");
        }
        let add_nested_bars = |image| add_bars(&add_bars(image, [0, 12, 0, 12], 0, 0), [6; 4], 255, 0);
        assert!(dehazer.dehaze_rgb8(&add_nested_bars(&scene)).unwrap() == add_nested_bars(&expected));
    }
}

#[test]
fn bars_with_jpeg_ringing_are_unchanged() {
    let jpeg = encode(add_bars(&generate_scene(96, 64), [0, 21, 0, 21], 16, 0), ImageFormat::Jpeg);
    let (input, output) = (read(&jpeg).unwrap().pixels.into_rgb8(), decode(&dehaze(&jpeg, Some(Format::Png)).bytes));
    let changed_rows = input.rows().zip(output.as_rgb8().unwrap().rows()).map(|(before, after)| !before.eq(after));
    assert!(changed_rows.eq((0..106).map(|y| (21..85).contains(&y))));
}

#[test]
fn sky_or_fog_at_edge_is_dehazed() {
    let scene = generate_scene(96, 64);
    type SkyLevel = fn(u32, u32) -> Option<u8>;
    let skies: [(&str, SkyLevel); 4] = [
        ("night sky above a level horizon", |_, y| (y < 20).then_some(10)),
        ("night sky above a skyline", |x, y| (y < 12 + x * 7 % 20).then_some(2)),
        ("overcast sky above a level horizon", |_, y| (y < 20).then_some(253)),
        ("fog", |_, y| Some(250 - 2 * y.min(63 - y).saturating_sub(8) as u8)),
    ];
    let mut weights = create_linear_weights(0.0);
    // Inverting the model makes it change levels near black and near white.
    let range = weights.build_architecture().unwrap().layout().find("conv_out.weight").unwrap().param.range();
    weights.values[range].iter_mut().for_each(|weight| *weight *= -0.25);
    let dehazer = create_dehazer(&weights, Options::default());
    for (name, get_level) in skies {
        let hazy = RgbImage::from_fn(96, 64, |x, y| get_level(x, y).map_or(scene[(x, y)], |level| Rgb([level; 3])));
        assert_ne!(dehazer.dehaze_rgb8(&hazy).unwrap()[(48, 0)], hazy[(48, 0)], "{name}");
    }
}

#[test]
fn transparent_pixels_are_unchanged_and_do_not_affect_visible_pixels() {
    let scene = generate_scene(96, 64);
    for (dehazer, radius) in create_dehazers().iter().flat_map(|dehazer| [(dehazer, 0), (dehazer, 40)]) {
        let is_visible = |x: u32, y: u32| x.abs_diff(48) + y.abs_diff(32) < radius;
        let [first, second] = [[0, 0, 0, 0], [200, 30, 90, 0]].map(|hidden| {
            let mut pixels = Pixels::from(image::DynamicImage::from(RgbaImage::from_fn(96, 64, |x, y| {
                let [red, green, blue] = scene[(x, y)].0;
                if is_visible(x, y) { [red, green, blue, 255] } else { hidden }.into()
            })));
            dehazer.dehaze(&mut pixels).unwrap();
            let result = pixels.into_image().into_rgba8();
            assert!(result.enumerate_pixels().all(|(x, y, pixel)| is_visible(x, y) || pixel.0 == hidden));
            result
        });
        assert!(first.enumerate_pixels().all(|(x, y, pixel)| !is_visible(x, y) || *pixel == second[(x, y)]));
        assert_ne!(first[(48, 32)].0[..3], scene[(48, 32)].0);
    }
}

#[test]
fn unscaled_samples_in_sixteen_bits_match_eight_bit_result() {
    let scene = generate_scene(96, 64);
    for (dehazer, depth) in create_dehazers().iter().flat_map(|dehazer| [10, 12, 14].map(|depth| (dehazer, depth))) {
        let scale = ((1 << depth) - 1) as f32 / 255.0;
        let samples = scene.iter().map(|&sample| (f32::from(sample) * scale).round() as u16).collect();
        let image = ImageBuffer::<Rgb<u16>, Vec<u16>>::from_raw(96, 64, samples).unwrap();
        let result = decode(&dehaze_with(dehazer, &encode(image, ImageFormat::Png), None).bytes).into_rgb16();
        let actual: Vec<_> = result.iter().map(|&sample| (f32::from(sample) / scale).round() as u8).collect();
        assert!(compute_max_difference(&actual, &dehazer.dehaze_rgb8(&scene).unwrap()) <= 1, "{depth} bits");
    }
}

/// A small copy of the sample photo, and the built-in model with a working size below it.
fn load_sample_and_model() -> (RgbImage, Dehazer) {
    let sample = read_rgb8(concat!(env!("CARGO_MANIFEST_DIR"), "/samples/hazy.jpg").as_ref()).unwrap();
    let weights = Weights { working_size: Some(48), ..Weights::built_in().unwrap() };
    (resize_area(&sample, 128, 64), create_dehazer(&weights, Options::default()))
}

#[test]
fn underexposed_photo_keeps_same_fraction_of_brightness() {
    let (sample, dehazer) = load_sample_and_model();
    let compute_kept_fraction = |exposure: f32| {
        let mut hazy = sample.clone();
        hazy.iter_mut().for_each(|sample| *sample = (f32::from(*sample) * exposure).round() as u8);
        let sum_samples = |image: &RgbImage| image.iter().map(|&sample| f64::from(sample)).sum::<f64>();
        sum_samples(&dehazer.dehaze_rgb8(&hazy).unwrap()) / sum_samples(&hazy)
    };
    let expected = compute_kept_fraction(1.0);
    for exposure in [0.15, 0.3, 0.6] {
        let actual = compute_kept_fraction(exposure);
        assert!((actual - expected).abs() < 0.08, "{actual} instead of {expected} at exposure {exposure}");
    }
}

#[test]
fn exposure_normalisation_follows_metadata_and_not_parameter_values() {
    let (mut dark, _) = load_sample_and_model();
    dark.iter_mut().for_each(|sample| *sample /= 4);
    let dehaze = |weights: &Weights| create_dehazer(weights, Options::default()).dehaze_rgb8(&dark).unwrap();
    let mut weights = Weights { working_size: Some(48), ..Weights::built_in().unwrap() };
    let expected = dehaze(&weights);
    weights.values[0] += 1e-6;
    assert!(compute_max_difference(&dehaze(&weights), &expected) <= 1);
    assert!(compute_max_difference(&dehaze(&Weights { normalise_exposure: false, ..weights }), &expected) > 4);
}

#[test]
fn full_panorama_has_no_seam() {
    let (sample, dehazer) = load_sample_and_model();
    // The first and last columns are equal, and the columns beside them differ.
    let mut panorama = sample.clone();
    for (x, y, pixel) in panorama.enumerate_pixels_mut().filter(|(x, ..)| *x >= 96) {
        let (weight, first) = (((x - 96) as f32 / 28.0).min(1.0), sample[(0, y)]);
        pixel.0 = std::array::from_fn(|c| (f32::from(pixel[c]) * (1.0 - weight) + f32::from(first[c]) * weight) as u8);
    }
    let measure_seam = |full_width: u32| {
        let xmp = format!(
            "<d xmlns:GPano='http://ns.google.com/photos/1.0/panorama/' \
             GPano:ProjectionType='equirectangular' GPano:CroppedAreaImageWidthPixels='128'>\
             <GPano:FullPanoWidthPixels>{full_width}</GPano:FullPanoWidthPixels></d>"
        );
        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, 128, 64);
        encoder.set_color(png::ColorType::Rgb);
        encoder.add_itxt_chunk("XML:com.adobe.xmp".into(), xmp).unwrap();
        encoder.write_header().unwrap().write_image_data(&panorama).unwrap();
        let result = decode(&dehaze_with(&dehazer, &file, None).bytes).into_rgb8();
        let [left, right] = [0, 127].map(|x| crop_imm(&result, x, 0, 1, 64).to_image());
        left.iter().zip(right.iter()).map(|(left, right)| f32::from(left.abs_diff(*right))).sum::<f32>() / 192.0
    };
    let (full, partial) = (measure_seam(128), measure_seam(256));
    assert!(full < 3.0 && full < 0.6 * partial, "steps of {full} and {partial} levels");
}
