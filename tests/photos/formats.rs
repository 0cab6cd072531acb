//! The output preserves the input's format, bit depth and channels.

use std::io::Cursor;

use image::{ColorType, DynamicImage, ImageBuffer, ImageFormat, Rgb, Rgba, RgbaImage};
use libjpeg_turbo_rs::{PixelFormat, Subsampling, compress};
use tnet_engine::media::{Encoding, Format, Photo, Pixels};
use tnet_engine::metrics::compute_psnr;

use crate::support::*;

fn generate_rgba_scene() -> RgbaImage {
    let scene = generate_scene(50, 37);
    RgbaImage::from_fn(50, 37, |x, y| Rgba([scene[(x, y)][0], scene[(x, y)][1], scene[(x, y)][2], (x * 5 + y) as u8]))
}

fn generate_all_layouts() -> [DynamicImage; 8] {
    let image = DynamicImage::from(generate_rgba_scene());
    [
        image.to_luma8().into(),
        image.to_luma_alpha8().into(),
        image.to_rgb8().into(),
        image.to_rgba8().into(),
        image.to_luma16().into(),
        image.to_luma_alpha16().into(),
        image.to_rgb16().into(),
        image.to_rgba16().into(),
    ]
}

fn encode_photo(image: DynamicImage, format: Format, quality: u8) -> Vec<u8> {
    Photo::from(Pixels::from(image)).encode(Encoding { format: Some(format), quality }).unwrap().bytes
}

#[test]
fn lossless_formats_round_trip_every_supported_layout() {
    for (format, layouts) in [(Format::Png, 8), (Format::Tiff, 8), (Format::WebP, 4), (Format::Bmp, 4)] {
        for image in generate_all_layouts().into_iter().take(layouts) {
            let photo = read(&encode_photo(image.clone(), format, 95)).unwrap();
            assert_eq!(photo.format(), format);
            let decoded = photo.pixels.into_image();
            assert!(decoded.to_rgba16() == image.to_rgba16(), "{format} {:?}", image.color());
            assert!(layouts < 8 || decoded.color() == image.color(), "{format} {:?}", image.color());
        }
    }
}

#[test]
fn dehazing_preserves_format_bit_depth_and_channels() {
    let dehazer = create_default_dehazer();
    let formats = [
        (ImageFormat::Png, &[0, 1, 2, 3, 4, 5, 6, 7][..]),
        (ImageFormat::Tiff, &[0, 2, 3, 4, 6, 7]),
        (ImageFormat::WebP, &[0, 1, 2, 3]),
        (ImageFormat::Bmp, &[0, 2, 3]),
        (ImageFormat::Jpeg, &[0, 2]),
    ];
    for (format, layouts) in formats {
        for image in layouts.iter().map(|&layout| generate_all_layouts()[layout].clone()) {
            let (case, file) = (format!("{format:?} {:?}", image.color()), encode(image.clone(), format));
            let result = dehaze_with(&dehazer, &file, None);
            assert_eq!(
                (image::guess_format(&result.bytes).unwrap(), &result.warnings[..]),
                (format, &[][..]),
                "{case}"
            );
            let (before, after) = (decode(&file), decode(&result.bytes));
            assert_eq!(after.color(), before.color(), "{case}");
            for (before, after) in before.to_rgba32f().pixels().zip(after.to_rgba32f().pixels()) {
                let expected = if before[3] == 0.0 { before[1] } else { apply_linear_model(before[1], 1) };
                assert!((after[1] - expected).abs() < 0.04 && after[3] == before[3], "{case}");
                assert!(image.color().has_color() || (after[0] == after[1] && after[1] == after[2]), "{case}");
            }
        }
    }
}

#[test]
fn sixteen_bit_input_keeps_precision() {
    for size in [20, 64] {
        let ramp = ImageBuffer::from_fn(size, size, |x, y| Rgb([30_000 + (y * size + x) as u16, 31_000, 32_000]));
        let result = decode(&dehaze(&encode(ramp, ImageFormat::Png), None).bytes).into_rgb16();
        let distinct_values: std::collections::HashSet<_> = result.pixels().map(|pixel| pixel[0]).collect();
        assert!(distinct_values.len() as u32 > size * size * 3 / 4, "{size}: {}", distinct_values.len());
    }
}

#[test]
fn palette_with_transparency_becomes_rgba() {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, 2, 1);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(vec![100, 120, 140, 150, 150, 150]);
    encoder.set_trns(vec![9]);
    encoder.write_header().unwrap().write_image_data(&[0, 1]).unwrap();
    let result = decode(&dehaze(&file, None).bytes);
    assert!(compute_max_difference(result.as_bytes(), &[72, 107, 137, 9, 172, 167, 157, 255]) <= 1);
}

#[test]
fn progressive_jpeg_decodes_like_baseline() {
    let [baseline, progressive] = [false, true].map(|progressive| {
        let mut file = Vec::new();
        let mut encoder = jpeg_encoder::Encoder::new(&mut file, 92);
        encoder.set_progressive(progressive);
        encoder.encode(&generate_scene(45, 33), 45, 33, jpeg_encoder::ColorType::Rgb).unwrap();
        read(&file).unwrap().pixels.into_rgb8()
    });
    assert!(compute_max_difference(&baseline, &progressive) <= 1);
}

#[test]
fn banded_subsampled_jpeg_matches_single_pass_encoding() {
    let image = generate_scene(1001, 703);
    let single_pass = compress(&image, 1001, 703, PixelFormat::Rgb, 70, Subsampling::S420).unwrap();
    let banded = encode_photo(image.into(), Format::Jpeg, 70);
    assert!(contains(&banded, [0xff, 0xd7]));
    assert!(read(&banded).unwrap().pixels.into_rgb8() == decode(&single_pass).into_rgb8());
}

#[test]
fn banded_jpeg_without_subsampling_matches_separately_encoded_block_rows() {
    let image = generate_scene(1001, 703);
    let banded = encode_photo(image.clone().into(), Format::Jpeg, 95);
    assert!(contains(&banded, [0xff, 0xd7]));
    let transcode_rows = |rows: &[u8]| {
        let rows = image::RgbImage::from_raw(1001, rows.len() as u32 / (3 * 1001), rows.to_vec()).unwrap();
        decode(&encode_photo(rows.into(), Format::Jpeg, 95)).into_bytes()
    };
    assert!(image.chunks(8 * 3 * 1001).flat_map(transcode_rows).eq(decode(&banded).into_bytes()));

    let reference = compress(&image, 1001, 703, PixelFormat::Rgb, 95, Subsampling::S444).unwrap();
    let [actual, expected] = [banded, reference].map(|file| compute_psnr(&decode(&file).into_rgb8(), &image));
    assert!(actual >= expected, "{actual} dB, and libjpeg-turbo gives {expected} dB");
}

#[test]
fn premultiplied_alpha_is_converted_to_straight() {
    let mut file = Cursor::new(Vec::new());
    let mut encoder = tiff::encoder::TiffEncoder::new(&mut file).unwrap();
    let mut image = encoder.new_image::<tiff::encoder::colortype::RGBA8>(1, 1).unwrap();
    image.encoder().write_tag(tiff::tags::Tag::ExtraSamples, 1u16).unwrap();
    image.write_data(&[10, 20, 30, 51]).unwrap();
    assert_eq!(read(file.get_ref()).unwrap().pixels.into_image().as_bytes(), [50, 100, 150, 51]);
}

#[test]
fn format_limitations_produce_warnings_or_errors() {
    let file = encode(DynamicImage::from(generate_rgba_scene()).into_rgba16(), ImageFormat::Png);
    let result = dehaze(&file, Some(Format::Jpeg));
    assert_eq!(decode(&result.bytes).color(), ColorType::Rgb8);
    assert!(decode(&result.bytes).into_rgb8()[(0, 0)][0] > 245, "transparent is white");
    assert!(matches!(&result.warnings[..], [alpha, depth] if alpha.contains("alpha") && depth.contains("16 bits")));

    let wide = Photo::from(Pixels::from(generate_scene(16_384, 1)));
    let error = wide.encode(Encoding { format: Some(Format::WebP), quality: 95 }).err().unwrap();
    assert!(error.to_string().contains("16383"));
}
