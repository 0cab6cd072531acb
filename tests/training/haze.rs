//! Haze synthesis, `synth`, and the migration of older `[haze]` tables.

use image::{GrayImage, Rgb, RgbImage};
use proptest::prelude::*;
use tnet_engine::data::haze::{DepthMap, Haze};
use tnet_engine::data::{CropConfig, Example, MapFile, Sampler, find_photos};
use tnet_engine::media::read_rgb8;
use tnet_engine::random::Random;
use tnet_engine::train::Recipe;

use crate::common::TestDirectory;
use crate::support::{TINY_MODEL_ARGS, create_scene};

const NO_COLOUR_AUGMENTATION: &str =
    "grade = { most_darkening = 0, most_brightening = 0, variety = 0, shading = 0, grey = 0 }";
const NO_CAMERA: &str = "noise_probability = 0, jpeg_probability = 0, max_noise_gain = 0";
const PLAIN_HAZE: &str = "beta = [1, 1], airlight = [0.8, 0.8]";

/// One profile for every photo, with no colour augmentation.
fn create_haze(profile: &str, camera: &str) -> Haze {
    let mixtures =
        ["with_disparity", "with_depth", "without_depth"].map(|key| format!("{key} = [{{ share = 1, {profile} }}]"));
    let text =
        format!("[haze]\nhaze_free = 0\n{NO_COLOUR_AUGMENTATION}\ncamera = {{ {camera} }}\n{}", mixtures.join("\n"));
    Recipe::parse(&text).unwrap().haze
}

fn create_flat_image(width: u32, height: u32, level: u8) -> RgbImage {
    RgbImage::from_pixel(width, height, Rgb([level; 3]))
}

/// `sky_height` rows of sky above ground of one stored `disparity`.
fn create_disparity_map(size: u32, sky_height: u32, disparity: u8) -> DepthMap {
    DepthMap::decode_disparity(&RgbImage::from_fn(size, size, |_, y| {
        Rgb([if y < sky_height { 3 } else { disparity }; 3])
    }))
}

fn synthesise_pair(haze: &Haze, photo: &RgbImage, map: &DepthMap) -> [RgbImage; 2] {
    haze.synthesise_pair(photo, Some(map), &mut Random::new(&[1]))
}

fn compute_rms_difference(first: &RgbImage, second: &RgbImage) -> f64 {
    let sum: f64 = first.iter().zip(second.iter()).map(|(&a, &b)| f64::from(a.abs_diff(b)).powi(2)).sum();
    (sum / first.len() as f64).sqrt()
}

#[test]
fn haze_follows_scattering_model_for_each_map_value() {
    let photo = create_scene(0, 150, 3);
    let create_map = |level| create_flat_image(150, 3, level);
    let cases = [
        ("depth", DepthMap::decode_depth(&create_map(102)), "", 0.4),
        ("nearest ground", DepthMap::decode_disparity(&create_map(255)), ", near = [0.2, 0.2]", 0.2),
        ("farthest ground", DepthMap::decode_disparity(&create_map(12)), ", sky_depth = [3, 3]", 1.0),
        ("sky", DepthMap::decode_disparity(&create_map(7)), ", sky_depth = [3, 3]", 3.0),
        ("clear sky", DepthMap::decode_disparity(&create_map(0)), ", clear_sky = 1", 0.0),
        // Midway in disparity between distances 1 and 3 is distance 1.5, a quarter of the way.
        ("depth ratio", DepthMap::decode_disparity(&create_map(136)), ", log_depth_ratio = [1.0986, 1.0986]", 0.2485),
    ];
    for (name, map, keys, depth) in cases {
        let [hazy, target] = synthesise_pair(&create_haze(&format!("{PLAIN_HAZE}{keys}"), NO_CAMERA), &photo, &map);
        let transmission = f64::exp(-depth);
        assert!(target == photo, "{name}");
        for (&actual, &clear) in hazy.iter().zip(photo.iter()) {
            let expected = f64::from(clear) * transmission + 204.0 * (1.0 - transmission);
            assert!((f64::from(actual) - expected).abs() < 0.55, "{name}: {actual}, expected {expected}");
        }
    }
}

#[test]
fn linear_light_blends_scattering_of_squared_and_encoded_values() {
    let (photo, map) = (create_scene(0, 150, 3), DepthMap::decode_depth(&create_flat_image(150, 3, 102)));
    for weight in [0.25, 1.0] {
        let haze = create_haze(&format!("{PLAIN_HAZE}, linear_light = [{weight}, {weight}]"), NO_CAMERA);
        let [hazy, target] = synthesise_pair(&haze, &photo, &map);
        assert!(target == photo, "weight {weight}");
        let transmission = f64::exp(-0.4);
        for (&actual, &clear) in hazy.iter().zip(photo.iter()) {
            let [encoded, squared] = [1, 2]
                .map(|power| f64::from(clear).powi(power) * transmission + 204_f64.powi(power) * (1.0 - transmission));
            let expected = (1.0 - weight) * encoded + weight * squared.sqrt();
            assert!((f64::from(actual) - expected).abs() < 0.55, "weight {weight}: {actual}, expected {expected}");
        }
    }
}

#[test]
fn scatter_green_sets_green_transmission_between_red_and_blue() {
    let (photo, map) = (create_flat_image(8, 8, 0), DepthMap::decode_depth(&create_flat_image(8, 8, 255)));
    for (weight, green_beta) in [(-1.0, 0.7), (0.0, 1.0), (0.5, 1.15), (1.0, 1.3)] {
        let profile = format!("{PLAIN_HAZE}, scatter = [0.3, 0.3], scatter_green = [{weight}, {weight}]");
        let [hazy, _] = synthesise_pair(&create_haze(&profile, NO_CAMERA), &photo, &map);
        let expected = [0.7, green_beta, 1.3].map(|beta: f64| (204.0 * (1.0 - (-beta).exp())).round() as u8);
        assert_eq!(hazy[(4, 4)].0, expected, "scatter_green = {weight}");
    }
}

#[test]
fn shadow_lift_changes_only_target_monotonically_and_in_proportion_to_haze() {
    let ramp = RgbImage::from_fn(256, 1, |x, _| Rgb([x as u8; 3]));
    for depth in [0, 102, 255] {
        let map = DepthMap::decode_depth(&create_flat_image(256, 1, depth));
        let [[expected_hazy, _], [hazy, target]] = [0, 4].map(|lift| {
            let profile = format!("beta = [3, 3], airlight = [0.8, 0.8], shadow_lift = {lift}");
            synthesise_pair(&create_haze(&profile, NO_CAMERA), &ramp, &map)
        });
        assert!(hazy == expected_hazy && target.is_sorted(), "depth {depth}");
        let lift = 4.0 * (1.0 - (-3.0 * f64::from(depth) / 255.0).exp());
        for (&actual, clear) in target.iter().zip(ramp.iter().copied().map(f64::from)) {
            let expected = clear * (1.0 + lift * (1.0 - clear / 255.0).powi(3));
            assert!((f64::from(actual) - expected).abs() < 0.55, "depth {depth}: {actual}, expected {expected}");
        }
    }
}

#[test]
fn background_fraction_gives_that_fraction_of_ground_the_farthest_depth() {
    // Column 0 is the farthest ground, below 10 rows of sky.
    let map = RgbImage::from_fn(100, 20, |x, y| Rgb([if y < 10 { 0 } else { 57 + 2 * x as u8 }; 3]));
    let (photo, map) = (create_flat_image(100, 20, 0), DepthMap::decode_disparity(&map));
    let compute_depth = |x: u32| f64::from(255 - (41 + 2 * x) * 255 / 239);
    for last_background_column in [20, 50, 80] {
        let fraction = (f64::from(last_background_column) + 0.5) / 100.0;
        let profile = format!("{PLAIN_HAZE}, sky_depth = [3, 3], background_fraction = [{fraction}, {fraction}]");
        let [hazy, _] = synthesise_pair(&create_haze(&profile, NO_CAMERA), &photo, &map);
        assert_eq!(hazy[(50, 0)][0], 194, "the sky, with fraction {fraction}");
        for x in 0..100 {
            let ratio = (compute_depth(x) / compute_depth(last_background_column)).min(1.0);
            let expected = 204.0 * (1.0 - (-ratio * ratio * (3.0 - 2.0 * ratio)).exp());
            let actual = hazy[(x, 15)][0];
            assert!((f64::from(actual) - expected).abs() < 0.55, "{fraction}, column {x}: {actual}, not {expected}");
        }
    }
}

#[test]
fn lossless_profile_gets_no_noise_or_compression() {
    let (photo, map) = (create_scene(0, 32, 32), create_disparity_map(32, 8, 100));
    let camera = "noise_probability = 1, noise_sigma = [3, 3], jpeg_probability = 1";
    let expected = synthesise_pair(&create_haze(PLAIN_HAZE, NO_CAMERA), &photo, &map);
    for (probability, is_lossless) in [(0, false), (1, true)] {
        let haze = create_haze(&format!("{PLAIN_HAZE}, lossless = {probability}"), camera);
        assert_eq!(synthesise_pair(&haze, &photo, &map) == expected, is_lossless, "lossless = {probability}");
    }
}

#[test]
fn resampled_skyline_has_no_haze_between_near_ground_and_clear_sky() {
    let directory = TestDirectory::new();
    directory.write_image("photo.bmp", &create_flat_image(61, 61, 40));
    let map = GrayImage::from_fn(61, 61, |x, y| [if (x / 7 + y / 5) % 2 == 0 { 0 } else { 255 }].into());
    map.save(directory.path("map.png")).unwrap();
    let example = Example::Clear {
        photo: directory.path("photo.bmp"),
        depth: Some(MapFile::Disparity(directory.path("map.png"))),
    };
    let haze = create_haze(&format!("{PLAIN_HAZE}, clear_sky = 1"), NO_CAMERA);
    let sampler = Sampler::new([example].into(), CropConfig { crop: 16, zoom: Some(2.0) }, haze, 0, u64::MAX);
    for index in 0..20 {
        assert!(sampler.sample(index, &mut Vec::new()).unwrap().hazy == create_flat_image(16, 16, 40), "crop {index}");
    }
}

#[test]
fn crop_and_map_stay_aligned_under_zoom_flip_and_aspect_jitter() {
    let directory = TestDirectory::new();
    // The photo is its own depth map, so each hazy value is a function of its target value.
    directory.write_image("photo.bmp", &RgbImage::from_fn(90, 60, |x, y| Rgb([(2 * x + y) as u8; 3])));
    let path = directory.path("photo.bmp");
    let example = Example::Clear { photo: path.clone(), depth: Some(MapFile::Depth(path)) };
    let crop_config = CropConfig { crop: 16, zoom: Some(2.0) };
    let sampler = Sampler::new([example].into(), crop_config, create_haze(PLAIN_HAZE, NO_CAMERA), 0, u64::MAX);
    for index in 0..20 {
        let pair = sampler.sample(index, &mut Vec::new()).unwrap();
        for (&actual, &clear) in pair.hazy.iter().zip(pair.clear.iter()) {
            let expected = 204.0 + (f64::from(clear) - 204.0) * (-f64::from(clear) / 255.0).exp();
            assert!((f64::from(actual) - expected).abs() < 1.5, "crop {index}: {actual}, expected {expected}");
        }
    }
}

#[test]
fn dim_tinted_smog_has_bright_neutral_target() {
    let profile = "beta = [1, 1], airlight = [0.9, 0.9], sky_depth = [10, 10], blue = [0.1, 0.1], dim = [0.4, 0.4], \
                   colour_cast = [0.3, 0.3], min_brightness = [0.3, 0.3], least_transmission = 0.2, residual_desaturation = 1";
    let photo = create_flat_image(16, 16, 60);
    let [hazy, target] = synthesise_pair(&create_haze(profile, NO_CAMERA), &photo, &create_disparity_map(16, 8, 255));
    let (Rgb(hazy_sky), Rgb(target_sky)) = (hazy[(0, 0)], target[(0, 0)]);
    assert!(hazy_sky[0] < 140 && hazy_sky[2] + 15 < hazy_sky[0], "{hazy_sky:?}");
    assert!(target_sky[0] > 210 && target_sky == [target_sky[0]; 3], "{target_sky:?}");
    assert!(target[(0, 15)].0.iter().all(|level| (76..=77).contains(level)), "{:?}", target[(0, 15)]);
}

#[test]
fn background_black_shift_darkens_only_far_ground() {
    let haze = create_haze(&format!("{PLAIN_HAZE}, max_background_black_shift = 0.2"), NO_CAMERA);
    let photo = create_flat_image(16, 16, 102);
    for (disparity, expected) in [(16, 64), (255, 102)] {
        let [_, target] = synthesise_pair(&haze, &photo, &create_disparity_map(16, 8, disparity));
        assert_eq!([target[(0, 0)][0], target[(0, 15)][0]], [102, expected], "disparity {disparity}");
    }
}

#[test]
fn camera_error_enters_target_amplified_by_inverse_transmission() {
    let (photo, map) = (create_scene(0, 48, 48), create_disparity_map(48, 0, 16));
    let photo = RgbImage::from_fn(48, 48, |x, y| Rgb(photo[(x, y)].0.map(|level| 90 + level / 4)));
    let [undegraded, _] = synthesise_pair(&create_haze(PLAIN_HAZE, NO_CAMERA), &photo, &map);
    let cases = [
        ("noise_probability = 1, noise_sigma = [3, 3], jpeg_probability = 0", 2.9..3.2),
        ("noise_probability = 0, jpeg_probability = 1, jpeg_quality = [50, 50], jpeg_size = [0, 0]", 1.0..8.0),
        ("noise_probability = 0, jpeg_probability = 1, jpeg_quality = [50, 50], jpeg_size = [200, 200]", 0.3..2.5),
    ];
    for (camera, expected_error) in cases {
        let [hazy, target] =
            synthesise_pair(&create_haze(PLAIN_HAZE, &format!("{camera}, max_noise_gain = 6")), &photo, &map);
        let error = compute_rms_difference(&hazy, &undegraded);
        assert!(expected_error.contains(&error), "{camera}: {error}");
        for (&hazy, &actual) in hazy.iter().zip(target.iter()) {
            let expected = 204.0 + (f64::from(hazy) - 204.0) * 1f64.exp();
            assert!((f64::from(actual) - expected).abs() < 0.55, "{camera}: {actual}, expected {expected}");
        }
        let [_, target] =
            synthesise_pair(&create_haze(PLAIN_HAZE, &format!("{camera}, max_noise_gain = 0")), &photo, &map);
        assert!(target == photo, "{camera}");
    }
}

#[test]
fn haze_free_sample_equals_its_target_despite_camera_error() {
    let haze = Recipe::parse("haze.haze_free = 1").unwrap().haze;
    for seed in 0..30 {
        let [hazy, target] = haze.synthesise_pair(&create_scene(seed, 20, 14), None, &mut Random::new(&[seed]));
        assert!(hazy == target, "seed {seed}");
    }
}

#[test]
fn synth_writes_training_haze_from_disparity_map() {
    let directory = TestDirectory::new();
    let (photo, map) = (create_scene(0, 24, 18), create_scene(1, 24, 18));
    directory.write_image("photos/clear/a.png", &photo);
    directory.write_image("photos/disparity/a.png", &map);
    directory.run("synth photos -o pairs --seed 5 --variations 4").assert_contains("1 clear photo with disparity");
    let haze = Recipe::parse("base = 'fast'").unwrap().haze;
    for variation in 1..=4 {
        let mut random = Random::new(&[5, Random::new(&[b'a'.into()]).key(), variation]);
        let expected = haze.synthesise_pair(&photo, Some(&DepthMap::decode_disparity(&map)), &mut random);
        let read_image = |kind| read_rgb8(&directory.path(format!("pairs/{kind}/a_v{variation}.png"))).unwrap();
        assert!(["hazy", "clear"].map(read_image) == expected, "variation {variation}");
    }
}

#[test]
fn photo_with_depth_and_disparity_maps_is_rejected() {
    let directory = TestDirectory::new();
    ["clear/a.jpg", "depth/a.png", "disparity/a.webp"].iter().for_each(|name| directory.write(name, ""));
    assert!(find_photos(&directory.path("")).unwrap_err().to_string().contains("ambiguous"));
}

#[test]
fn migration_removes_painted_sky_and_composite_layouts() {
    for layout in ["vista", "avenue", "woods"] {
        let profile = format!("haze.without_depth = [{{ share = 1, {PLAIN_HAZE}, relief = '{layout}' }}]");
        let migrated = Recipe::parse(&format!("haze.painted_sky = 0.5\n{profile}")).unwrap();
        assert_eq!(migrated, Recipe::parse(&profile.replace(layout, "landscape")).unwrap());
    }
}

#[test]
fn migration_gives_stored_recipe_its_own_profiles_and_no_camera() {
    for text in [include_str!("format-1.toml"), include_str!("format-1-soap/config.toml")] {
        let migrated: toml::Table = Recipe::parse(text).unwrap().to_toml().unwrap().parse().unwrap();
        let haze = &migrated["haze"];
        assert_eq!(haze["with_disparity"], haze["without_depth"]);
        for key in ["noise_probability", "jpeg_probability", "max_noise_gain"] {
            assert_eq!(haze["camera"][key].as_float(), Some(0.0), "{key}");
        }
    }
}

#[test]
fn run_on_clear_photos_resumes_from_config_with_obsolete_keys() {
    let directory = TestDirectory::with_pairs();
    directory
        .run(&format!("train --clear pairs/clear --recipe paper --perceptual 0 {TINY_MODEL_ARGS} --steps 2 --out run"));
    let (config, old_config) =
        (String::from_utf8(directory.read("run/config.toml")).unwrap(), include_str!("format-1-soap/config.toml"));
    let old_haze = old_config[old_config.find("[haze]").unwrap()..].replace("patches", "woods");
    directory.write("run/config.toml", [&config[..config.find("[haze]").unwrap()], &old_haze].concat());
    directory.run("train --resume --steps 4 --device cpu --out run").assert_contains("after step 2");
    assert_eq!(directory.read_log("run").len(), 4);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_size_and_map_gives_pair_of_that_size(
        [width, height] in prop::array::uniform2(prop_oneof![1..4u32, 1..140u32]),
        map_index in 0..3usize,
        seed in 0..1000u64,
    ) {
        let stored_map = create_scene(seed + 1, width, height);
        let maps = [DepthMap::decode_depth(&stored_map), DepthMap::decode_disparity(&stored_map)];
        let haze = Recipe::parse("base = 'fast'").unwrap().haze;
        let photo = create_scene(seed, width, height);
        let pair = haze.synthesise_pair(&photo, maps.get(map_index), &mut Random::new(&[seed]));
        prop_assert_eq!(pair.map(|image| image.dimensions()), [(width, height); 2]);
    }
}
