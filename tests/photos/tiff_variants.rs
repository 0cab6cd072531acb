//! TIFF compressions, sample formats and sub-images, against libtiff's own programs.

use std::io::Cursor;

use image::{DynamicImage, ImageFormat};
use tiff::decoder::{Decoder, DecodingResult};
use tiff::encoder::{TiffEncoder, colortype};
use tiff::tags::Tag;

use crate::reference_tools::*;
use crate::support::*;

const SIZE: [u32; 2] = [44, 36];

/// Asserts that `name` decodes as libtiff decodes it, and is rejected if part of its pixel data is missing.
#[track_caller]
fn assert_matches_libtiff(directory: &TestDirectory, name: &str, tolerance: f32, case: &str) {
    directory.run_tool(&format!("tiff2rgba -c none -n {name} expected.tif"));
    assert_similar(&read_image(&directory.read(name)), &decode(&directory.read("expected.tif")), tolerance, case);
    // ExifTool moves the pixel data to the end of the file.
    directory.run_tool(&format!("exiftool -overwrite_original -Artist=A {name}"));
    let file = directory.read(name);
    assert!(read(&file).is_ok() && read(&file[..file.len() - 40]).is_err(), "{case}");
}

#[test]
fn zstandard_and_reversed_bits_are_lossless() {
    let directory = TestDirectory::new();
    let cases = [
        (3, false, "-c zstd -r 5"),
        (3, true, "-c zstd:2 -t -w 16 -l 32 -B"),
        (4, false, "-c zstd -p separate -r 8 -8"),
        (3, false, "-c lzw -f lsb2msb"),
    ];
    for (channels, is_sixteen_bit, options) in cases {
        let source = generate_scene_with_layout(SIZE, channels, is_sixteen_bit);
        directory.write("source.tif", encode(source.clone(), ImageFormat::Tiff));
        directory.run_tool(&format!("tiffcp {options} source.tif in.tif"));
        assert_eq!(read_image(&convert(&directory.read("in.tif"), None).bytes), source, "{options}");
    }
}

#[test]
fn lzw_tiles_with_uniform_last_rows_are_lossless() {
    let directory = TestDirectory::new();
    let mut source = generate_scene(100, 70);
    source.enumerate_pixels_mut().filter(|(_, y, _)| y % 16 > 9).for_each(|(.., pixel)| pixel.0 = [200; 3]);
    directory.write("source.tif", encode(source.clone(), ImageFormat::Tiff));
    for options in ["-c lzw", "-c lzw:2", "-c lzw -p separate", "-c lzw -f lsb2msb"] {
        directory.run_tool(&format!("tiffcp {options} -t -w 16 -l 16 source.tif in.tif"));
        assert_eq!(read_image(&directory.read("in.tif")).into_rgb8(), source, "{options}");
    }
}

#[test]
fn zstandard_strip_with_missing_rows_is_rejected() {
    let directory = TestDirectory::new();
    directory.write("source.tif", encode(generate_scene(SIZE[0], SIZE[1]), ImageFormat::Tiff));
    directory.run_tool("tiffcp -c zstd -r 20 source.tif in.tif");
    // The last strip has 16 rows, and now needs 17.
    directory.run_tool("tiffset -s 257 37 in.tif");
    let error = read(&directory.read("in.tif")).err().unwrap().to_string();
    assert!(error.contains("a strip or tile is incomplete"), "{error}");
}

#[test]
fn webp_compression_matches_libtiff() {
    let directory = TestDirectory::new();
    directory.write("source.tif", encode(generate_scene(SIZE[0], SIZE[1]), ImageFormat::Tiff));
    for options in ["-c webp -r 16", "-c webp -t -w 32 -l 16"] {
        directory.run_tool(&format!("tiffcp {options} source.tif in.tif"));
        assert_matches_libtiff(&directory, "in.tif", 1.0, options);
    }
}

#[test]
fn bilevel_image_matches_libtiff() {
    let directory = TestDirectory::new();
    let mut scene = DynamicImage::from(generate_scene(SIZE[0], SIZE[1])).into_luma8();
    scene.iter_mut().for_each(|sample| *sample = sample.saturating_sub(60).saturating_mul(2));
    directory.write("grey.tif", encode(scene, ImageFormat::Tiff));
    directory.run_tool("tiffdither grey.tif bilevel.tif");
    for (photometric, options) in
        [(1, "-c none -r 7"), (0, "-c g4"), (1, "-c g4 -r 8 -f lsb2msb"), (0, "-c zip -t -w 16 -l 16")]
    {
        directory.run_tool(&format!("tiffcp {options} bilevel.tif in.tif"));
        directory.run_tool(&format!("tiffset -s 262 {photometric} in.tif"));
        assert_matches_libtiff(&directory, "in.tif", 0.0, options);
    }
}

#[test]
fn ycbcr_matches_libtiff() {
    let directory = TestDirectory::new();
    directory.write_png("in.png", generate_scene_with_layout(SIZE, 3, false));
    for options in
        ["-pix_fmt yuv444p", "-pix_fmt yuv422p -compression_algo lzw", "-pix_fmt yuv420p -compression_algo deflate"]
    {
        directory.run_tool(&format!("ffmpeg -nostdin -v error -y -i in.png {options} in.tif"));
        // libtiff truncates luma and chroma after their range expansion, so its blue errs by up to 1 + 1.772 levels.
        assert_matches_libtiff(&directory, "in.tif", 3.0, options);
    }
}

fn encode_float_tiff(values: &[f32]) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    TiffEncoder::new(&mut file).unwrap().write_image::<colortype::RGB32Float>(SIZE[0], SIZE[1], values).unwrap();
    file.into_inner()
}

fn decode_float_tiff(file: &[u8]) -> Vec<f32> {
    let mut decoder = Decoder::new(Cursor::new(file)).unwrap();
    let DecodingResult::F32(values) = decoder.read_image().unwrap() else { panic!("the samples are not floats") };
    assert!(!decoder.more_images());
    values
}

#[test]
fn float_tiff_stays_float_and_is_dehazed_like_integer_copy() {
    let directory = TestDirectory::new();
    let scene = generate_scene(SIZE[0], SIZE[1]);
    let expected = create_default_dehazer().dehaze_rgb8(&scene).unwrap();
    for (white_level, options) in [(1.0, "-c none"), (255.0, "-c zip:3"), (1.0, "-c zstd:3 -t -w 16 -l 16")] {
        let values = Vec::from_iter(scene.iter().map(|&sample| f32::from(sample) / 255.0 * white_level));
        directory.write("source.tif", encode_float_tiff(&values));
        directory.run_tool(&format!("tiffcp {options} source.tif in.tif"));
        assert_eq!(decode_float_tiff(&convert(&directory.read("in.tif"), None).bytes), values, "{options}");
        let result = dehaze(&directory.read("in.tif"), None);
        assert_eq!(result.warnings, [""; 0]);
        // The 8-bit result has rounding, and the treatment of banding.
        for (actual, &expected) in decode_float_tiff(&result.bytes).iter().zip(expected.iter()) {
            assert!((actual / white_level * 255.0 - f32::from(expected)).abs() < 1.1, "{actual} for {expected}");
        }
    }
}

#[test]
fn float_tiff_keeps_nan_and_values_out_of_range() {
    let mut values = Vec::from_iter(generate_scene(SIZE[0], SIZE[1]).iter().map(|&sample| f32::from(sample) / 255.0));
    values[900..909].copy_from_slice(&[f32::NAN, f32::NAN, f32::NAN, 40.0, 40.0, 40.0, -3.0, -3.0, -3.0]);
    let result = decode_float_tiff(&dehaze(&encode_float_tiff(&values), None).bytes);
    assert!(result[900].is_nan() && result[903] > 39.0 && result[906] < -2.0, "{:?}", &result[900..909]);
    assert_eq!(result.iter().filter(|value| !value.is_finite()).count(), 3);
    assert_ne!(result[..300], values[..300]);
}

#[test]
fn unmarked_thumbnails_and_overviews_are_not_pages() {
    let create_file = |sizes: &[[u32; 2]]| {
        let mut file = Cursor::new(Vec::new());
        let mut encoder = TiffEncoder::new(&mut file).unwrap();
        for (index, &[width, height]) in sizes.iter().enumerate() {
            let mut image = encoder.new_image::<colortype::RGB8>(width, height).unwrap();
            if index == 0 {
                image.encoder().write_tag(Tag::Make, "Lensworks").unwrap();
            }
            image.write_data(&generate_scene(width, height)).unwrap();
        }
        file.into_inner()
    };
    for sizes in [&[[45, 35], [23, 18], [12, 9]][..], &[[9, 7], [45, 35]]] {
        let result = convert(&create_file(sizes), None);
        assert_eq!(decode(&result.bytes).into_rgb8(), generate_scene(45, 35));
        assert!(contains(&result.bytes, "Lensworks"));
        assert!(matches!(&result.warnings[..], [warning] if warning.contains("thumbnails")));
    }
    for sizes in [[[45, 35], [40, 31]], [[45, 35], [12, 20]]] {
        assert!(read(&create_file(&sizes)).err().unwrap().to_string().contains("multi-page"));
    }
}
