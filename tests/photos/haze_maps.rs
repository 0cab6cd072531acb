//! Tests of `--haze-map`.

use std::fs;

use image::{DynamicImage, ImageFormat, RgbImage, imageops};
use tnet_engine::infer::{HazeMap, Options};
use tnet_engine::media::{read_rgb8, resize_area};
use tnet_engine::model::Weights;

use crate::support::*;

fn compute_mean_transmission(map: &HazeMap, [x, y, width, height]: [u32; 4]) -> f32 {
    let region = imageops::crop_imm(map, x, y, width, height).to_image();
    region.iter().map(|&sample| f32::from(sample) / 65535.0).sum::<f32>() / region.len() as f32
}

#[test]
fn built_in_model_estimates_added_haze_at_any_resolution_and_strength() {
    let sample = read_rgb8(concat!(env!("CARGO_MANIFEST_DIR"), "/samples/hazy.jpg").as_ref()).unwrap();
    let weights = Weights::built_in().unwrap();
    let estimate = |image: &RgbImage, options| {
        create_dehazer(&weights, options).dehaze_with_haze_map(&mut image.clone().into()).unwrap().1
    };
    for width in [144, 300] {
        let (height, hazy) = (width * 2 / 3, resize_area(&sample, width, width * 2 / 3));
        let mut hazier = hazy.clone();
        hazier.iter_mut().for_each(|sample| *sample = (0.6 * f32::from(*sample) + 0.4 * 215.0) as u8);
        let maps = [&hazy, &hazier].map(|image| estimate(image, Options::default()));
        let [before, after] = maps.each_ref().map(|map| compute_mean_transmission(map, [0, 0, width, height]));
        assert!((after / before - 0.6).abs() < 0.15, "width {width}: from {before} to {after}");
        assert!(maps[0] == estimate(&hazy, Options { strength: 0.0, keep_brightness: true, ..Options::default() }));
    }
}

#[test]
fn map_is_sixteen_bit_grey_and_aligned_with_oriented_result() {
    let directory = TestDirectory::with_weights();
    // The linear model removes a transmission of 0.5, with this airlight.
    let mut scene = RgbImage::from_fn(96, 64, |_, y| if y < 16 { [128, 133, 143] } else { [70, 75, 80] }.into());
    imageops::replace(&mut scene, &RgbImage::new(96, 8), 0, 56);
    let rotate_90 = b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    directory.write("a.jpg", insert_jpeg_segments(&encode(scene, ImageFormat::Jpeg), &[(0xe1, rotate_90)]));
    directory.run_infer("a.jpg -o plain.png").assert_exit_code(0);
    for name in ["map.png", "map.tif"] {
        directory.run_infer(&format!("a.jpg -o clear.png --overwrite --haze-map {name}")).assert_exit_code(0);
        assert_eq!(directory.read("clear.png"), directory.read("plain.png"));
        let DynamicImage::ImageLuma16(map) = decode(&directory.read(name)) else { panic!("{name} is not 16-bit grey") };
        assert_eq!(map.dimensions(), (64, 96));
        let [bar, ground, sky] = [0, 24, 56].map(|x| compute_mean_transmission(&map, [x, 0, 8, 96]));
        assert!(bar == 1.0 && (ground - 0.5).abs() < 0.03 && sky < 0.2, "{bar}, {ground}, {sky}");
    }
}

#[test]
fn degenerate_images_get_maps_of_their_size() {
    let white = RgbImage::from_pixel(50, 40, [255; 3].into());
    let images =
        [DynamicImage::new_rgba8(30, 30), DynamicImage::new_rgb16(1, 1), DynamicImage::new_luma8(900, 1), white.into()];
    for image in images {
        let expected = (image.width(), image.height());
        assert_eq!(create_default_dehazer().dehaze_with_haze_map(&mut image.into()).unwrap().1.dimensions(), expected);
    }
}

#[test]
fn directory_maps_are_skipped_replaced_or_reported_like_results() {
    let directory = TestDirectory::with_weights();
    ["in/a.png", "in/trip/a.png"].iter().for_each(|name| _ = directory.write_photo(name));
    directory.write("in/a.jpg", encode(generate_scene(40, 30), ImageFormat::Jpeg));
    let run = |options: &str| directory.run_infer(&format!("in -o out --haze-map in/maps {options}"));
    directory.run_infer("in -o out").assert_exit(0, "3 dehazed");
    run("").assert_exit(0, "3 dehazed");
    let expected = ["a.jpg.haze.png", "a.png.haze.png", "trip/a.png.haze.png"];
    assert_eq!(directory.list_files_except_weights("in/maps"), expected);
    run("").assert_exit(0, "0 dehazed, 3 skipped");
    fs::remove_file(directory.path("in/maps/a.png.haze.png")).unwrap();
    fs::remove_file(directory.path("out/a.jpg")).unwrap();
    run("").assert_exit(0, "2 dehazed, 1 skipped");
    directory.write("in/a.png", encode(generate_scene(32, 30), ImageFormat::Png));
    run("").assert_exit(0, "1 dehazed, 2 skipped");
    assert_eq!(decode(&directory.read("in/maps/a.png.haze.png")).width(), 32);
    directory.write("in/maps/a.jpg.haze.png", "edited");
    run("--strength 0.5").assert_exit(1, "2 dehazed, 1 failed").assert_contains("was modified");
    assert_eq!(directory.read("in/maps/a.jpg.haze.png"), b"edited");
}

#[test]
fn invalid_map_path_is_rejected_before_any_write() {
    let directory = TestDirectory::with_weights();
    ["a.png", "b.png"].iter().for_each(|name| _ = directory.write_photo(name));
    let cases = [
        ("a.png --haze-map map.jpg", 2, "16 bits"),
        ("a.png --haze-map -", 2, "16 bits"),
        ("a.png -o c.png --haze-map c.png", 2, "same path"),
        ("a.png --compare c.png --haze-map c.png", 2, "same path"),
        ("a.png b.png --haze-map map.png", 2, "need a directory"),
        ("a.png --haze-map a.png --overwrite", 1, "never overwritten"),
        ("a.png --haze-map b.png", 1, "already exists"),
    ];
    for (arguments, exit_code, message) in cases {
        directory.run_infer(arguments).assert_exit(exit_code, message);
        assert_eq!(directory.list_files_except_weights(""), ["a.png", "b.png"], "{arguments}");
    }
}
