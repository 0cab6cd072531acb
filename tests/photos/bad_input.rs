//! Inputs that cannot be dehazed are rejected with a message that names the cause.

use std::io::Cursor;

use image::ImageFormat;
use tiff::encoder::{TiffEncoder, colortype};
use tnet_engine::media::{Encoding, Format};
use tnet_engine::random::Random;

use crate::metadata::create_phone_jpeg;
use crate::support::*;

#[track_caller]
fn assert_rejected(file: &[u8], message: &str) {
    let error = read(file).err().expect(message).to_string();
    assert!(error.starts_with("photo: ") && error.contains(message), "{error}");
}

/// One valid file per format, each of which ends with pixel data or an end marker.
fn create_valid_files() -> Vec<Vec<u8>> {
    let mut progressive = Vec::new();
    let mut encoder = jpeg_encoder::Encoder::new(&mut progressive, 80);
    encoder.set_progressive(true);
    encoder.encode(&generate_scene(24, 17), 24, 17, jpeg_encoder::ColorType::Rgb).unwrap();
    let rewritten = [Format::Jpeg, Format::Png, Format::Tiff, Format::WebP, Format::Bmp].map(|format| {
        read(&create_phone_jpeg()).unwrap().encode(Encoding { format: Some(format), quality: 80 }).unwrap().bytes
    });
    [progressive].into_iter().chain(rewritten).collect()
}

#[test]
fn file_truncated_at_any_length_is_rejected() {
    for (index, file) in create_valid_files().iter().enumerate() {
        let expected = read(file).unwrap().pixels.into_rgb8();
        for length in 0..file.len() {
            if let Ok(photo) = read(&file[..length]) {
                // A missing end marker or checksum is acceptable if all pixels are intact.
                let only_trailer_missing = length + 8 >= file.len() && photo.pixels.into_rgb8() == expected;
                assert!(only_trailer_missing, "file {index}, truncated to {length} of {}", file.len());
            }
        }
    }
}

#[test]
fn corrupted_file_never_panics() {
    let mut random = Random::new(&[11]);
    for file in create_valid_files().into_iter().chain([create_phone_jpeg()]) {
        let mut rejected_count = 0;
        for _ in 0..1500 {
            let mut corrupted = file.clone();
            for _ in 0..=random.sample_index(3) {
                let offset_limit = if random.sample_bernoulli(0.5) { 64 } else { file.len() };
                corrupted[random.sample_index(offset_limit)] =
                    [0, 0xff, random.sample_index(256) as u8][random.sample_index(3)];
            }
            let limit_allocation = |bytes| if bytes < 1 << 20 { Ok(()) } else { Err(tnet_engine::Error::Interrupted) };
            let photo = tnet_engine::media::Photo::read(&corrupted[..], "photo".as_ref(), limit_allocation);
            rejected_count += usize::from(photo.and_then(|photo| photo.encode(Encoding::default())).is_err());
        }
        assert!(rejected_count > 0);
    }
}

#[test]
fn jpeg_with_stray_or_trailing_bytes_is_decoded() {
    let conforming = encode(generate_scene(24, 17), ImageFormat::Jpeg);
    let mut stray_bytes = insert_jpeg_segments(&conforming, &[(0xfe, b"note")]);
    stray_bytes.splice(10..10, [0; 9]);
    let padded = [&conforming[..], &[0; 100]].concat();
    for file in [stray_bytes, padded] {
        assert_eq!(read(&file).unwrap().pixels.into_rgb8(), decode(&conforming).into_rgb8());
    }
}

#[test]
fn oversized_dimensions_are_rejected_from_header() {
    let mut jpeg = encode(generate_scene(8, 8), ImageFormat::Jpeg);
    let size_offset = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap() + 5;
    jpeg[size_offset..][..4].fill(0xf0);
    assert_rejected(&jpeg, "61680x61680 pixels exceeds the limit of 500 megapixels");
    jpeg[size_offset..][..4].fill(0x40);
    assert_rejected(&jpeg, "too short for 16448x16448");

    let mut png = Vec::new();
    drop(png::Encoder::new(&mut png, 100_000, 100_000).write_header().unwrap());
    assert_rejected(&png, "exceeds the limit");
}

#[test]
fn animated_and_multi_page_files_are_rejected() {
    let mut animation = Vec::new();
    let mut encoder = png::Encoder::new(&mut animation, 1, 1);
    encoder.set_animated(2, 0).unwrap();
    let mut writer = encoder.write_header().unwrap();
    [[1], [2]].iter().for_each(|frame| writer.write_image_data(frame).unwrap());
    writer.finish().unwrap();
    assert_rejected(&animation, "animated PNG");

    let create_two_page_tiff = |second_subfile_type: u32| {
        let mut file = Cursor::new(Vec::new());
        let mut encoder = TiffEncoder::new(&mut file).unwrap();
        encoder.write_image::<colortype::Gray8>(3, 1, &[1, 2, 3]).unwrap();
        let mut second = encoder.new_image::<colortype::Gray8>(3, 1).unwrap();
        second.encoder().write_tag(tiff::tags::Tag::NewSubfileType, second_subfile_type).unwrap();
        second.write_data(&[4, 5, 6]).unwrap();
        file.into_inner()
    };
    assert_rejected(&create_two_page_tiff(0), "multi-page TIFF");
    assert_eq!(read(&create_two_page_tiff(1)).unwrap().pixels.width(), 3, "a thumbnail is not a page");
}

#[test]
fn unsupported_format_error_names_format() {
    let mut dng = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut dng).unwrap();
    let mut thumbnail = encoder.new_image::<colortype::RGB8>(1, 1).unwrap();
    thumbnail.encoder().write_tag(tiff::tags::Tag::Unknown(50706), &[1u8, 4, 0, 0][..]).unwrap();
    thumbnail.write_data(&[1, 2, 3]).unwrap();
    let cases: [(&[u8], &str); 7] = [
        (b"", "empty"),
        (b"BMW service notes, 2019", "not a JPEG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "corrupt or truncated"),
        (b"\0\0\0\x18ftypcrx \0\0\0\x01crx isom", "corrupt"),
        (b"II*\0\x10\0\0\0CR\x02\0", "corrupt"),
        (dng.get_ref(), "corrupt"),
        (b"GIF89a\x01\0\x01\0", "GIF"),
    ];
    cases.into_iter().for_each(|(file, message)| assert_rejected(file, message));
}

#[test]
fn unsupported_jpeg_variant_is_not_reported_as_corrupt() {
    let mut jpeg = encode(generate_scene(8, 8), ImageFormat::Jpeg);
    let frame_offset = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame_offset + 1] = 0xc9;
    assert_rejected(&jpeg, "not supported (arithmetic coding)");
    jpeg[frame_offset + 1] = 0xc0;
    jpeg[frame_offset + 11] = 0x31;
    assert_rejected(&jpeg, "not supported (3:1 horizontal chroma subsampling)");
}

#[test]
fn corrupt_or_missing_metadata_does_not_prevent_decoding() {
    let mut png = Vec::new();
    let mut encoder = png::Encoder::new(&mut png, 24, 17);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header().unwrap();
    writer.write_chunk(png::chunk::zTXt, b"Note\0\0not compressed").unwrap();
    writer.write_image_data(&generate_scene(24, 17)).unwrap();
    writer.finish().unwrap();
    let warnings = read(&png).unwrap().encode(Encoding::default()).unwrap().warnings;
    assert!(warnings.len() == 1 && warnings[0].contains("Note"), "{warnings:?}");

    let mut webp = Vec::new();
    let mut encoder = image_webp::WebPEncoder::new(&mut webp);
    encoder.set_xmp_metadata(b"<x/>".into());
    encoder.encode(&generate_scene(24, 17), 24, 17, image_webp::ColorType::Rgb8).unwrap();
    const EXIF_FLAG: u8 = 8;
    webp[20] |= EXIF_FLAG;
    for file in [png, webp] {
        assert_eq!(read(&file).unwrap().pixels.into_rgb8(), generate_scene(24, 17));
    }
}

#[test]
fn bmp_wider_than_decoder_limit_is_not_encoded() {
    let wide_photo = read(&encode(generate_scene(65_536, 1), ImageFormat::Png)).unwrap();
    let error = wide_photo.encode(Encoding { format: Some(Format::Bmp), ..Encoding::default() }).err().unwrap();
    assert!(error.to_string().contains("65535"), "{error}");
    assert_rejected(&encode(generate_scene(65_536, 1), ImageFormat::Bmp), "limit of 65535 pixels per side");
}

/// The file is sparse, so it takes no disk space. Its content is not an image, which would be the error if it were read.
#[cfg(unix)]
#[test]
fn file_over_size_limit_is_rejected_before_it_is_read() {
    let directory = TestDirectory::with_weights();
    let path = directory.path("large.tif");
    std::fs::File::create(&path).unwrap().set_len((1 << 32) + 1).unwrap();
    let error = tnet_engine::media::read_rgb8(&path).unwrap_err().to_string();
    assert!(error.contains("exceeds the limit of 4.0 GiB"), "{error}");
    let output = directory.create_infer_command("-").stdin(std::fs::File::open(&path).unwrap()).output().unwrap();
    assert!(contains(&output.stderr, "exceeds the limit of 4.0 GiB"));
}
