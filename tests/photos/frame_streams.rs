//! Concatenated frames are rejected, and other appended data is reported.

use image::ImageFormat;
use tnet_engine::media::Format;

use crate::support::*;

fn encode_jpeg(width: u32, height: u32) -> Vec<u8> {
    encode(generate_scene(width, height), ImageFormat::Jpeg)
}

/// A JPEG whose Multi-Picture Format index lists one more image, of `image_type`.
fn create_mpf_jpeg(image_type: u8) -> Vec<u8> {
    let header = b"MPF\0MM\0*\0\0\0\x08\0\x01\xb0\x02\0\x07\0\0\0\x20\0\0\0\x1a\0\0\0\0";
    let index = [&header[..], &[0; 16], &[0, image_type], &[0; 14]].concat();
    insert_jpeg_segments(&encode_jpeg(40, 30), &[(0xe2, &index)])
}

#[track_caller]
fn assert_stream_rejected(file: &[u8]) {
    let error = read(file).err().expect("a stream must be rejected").to_string();
    assert!(error.contains("a stream of several"), "{error}");
}

#[test]
fn concatenated_frames_in_every_format_are_rejected() {
    for format in [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::Bmp, ImageFormat::WebP, ImageFormat::Tiff] {
        assert_stream_rejected(&encode(generate_scene(41, 30), format).repeat(2));
    }
}

#[test]
fn jpeg_frames_with_separators_or_previews_are_rejected() {
    for separator in [&[0; 5000][..], &[0xff; 3], b"\r\n--Boundary\r\nContent-Type: image/jpeg\r\n\r\n"] {
        assert_stream_rejected(&[encode_jpeg(40, 30), encode_jpeg(40, 30)].join(separator));
    }
    assert_stream_rejected(&[create_mpf_jpeg(1), encode_jpeg(10, 8)].concat().repeat(2));
}

#[test]
fn png_stream_on_standard_input_fails_without_output() {
    let stream = encode(generate_scene(40, 30), ImageFormat::Png).repeat(3);
    let output = TestDirectory::with_weights().run_infer_with_stdin("-", &stream);
    assert!(output.assert_exit(1, "a stream of several PNG frames").stdout.is_empty());
}

#[test]
fn jpeg_with_appended_image_on_standard_input_is_one_photo() {
    let directory = TestDirectory::with_weights();
    let samsung_trailer = [&b"\0\0\x01\x0a\x04\0\0\0Dual"[..], &encode_jpeg(40, 30), b"SEFT"].concat();
    let cases = [
        (encode_jpeg(40, 30), Vec::new()),
        (create_mpf_jpeg(2), encode_jpeg(40, 30)),
        (encode_jpeg(40, 30), encode_jpeg(10, 8)),
        (encode_jpeg(40, 30), samsung_trailer),
    ];
    for (index, (image, appended)) in cases.into_iter().enumerate() {
        let photo = [image, appended].concat();
        directory.write("in.jpg", &photo);
        let expected = directory.run_infer("in.jpg -o -").assert_exit_code(0).stdout;
        assert!(directory.run_infer_with_stdin("-", &photo).assert_exit_code(0).stdout == expected, "case {index}");
    }
}

#[test]
fn jpeg_with_appended_data_is_dehazed_and_loss_is_reported() {
    let cases = [
        (create_mpf_jpeg(1), encode_jpeg(40, 30), None),
        (create_mpf_jpeg(2), encode_jpeg(40, 30), Some("auxiliary images")),
        (encode_jpeg(40, 30), encode_jpeg(10, 8), Some("auxiliary images")),
        (encode_jpeg(40, 30), b"\0\0\0\x18ftypmp42".into(), Some("motion video")),
        (encode_jpeg(40, 30), b"\x01vendor data".into(), Some("after the end of the image")),
        (encode_jpeg(40, 30), vec![0; 99], None),
    ];
    for (index, (image, appended, expected)) in cases.into_iter().enumerate() {
        let warnings = dehaze(&[image, appended].concat(), Some(Format::Jpeg)).warnings;
        assert_eq!(warnings.len(), usize::from(expected.is_some()), "case {index}: {warnings:?}");
        assert!(warnings.iter().zip(expected).all(|(warning, text)| warning.contains(text)), "{warnings:?}");
    }
}
