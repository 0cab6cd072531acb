//! JPEG XL, against libjxl's own programs.

use image::{DynamicImage, ImageEncoder, ImageFormat};
use moxcms::ColorProfile;
use tnet_engine::media::Format;

use crate::metadata::{PHONE_XMP, create_exif};
use crate::reference_tools::*;
use crate::support::*;

#[test]
fn jpeg_xl_matches_reference_decoder() {
    let directory = TestDirectory::new();
    let cases = [
        (3, false, "-d 0"),
        (3, false, "-d 1"),
        (4, false, "-d 1"),
        (1, false, "-d 1"),
        (2, false, "-d 0"),
        (1, true, "-d 0"),
        (3, true, "-d 1"),
    ];
    for (channels, is_sixteen_bit, options) in cases {
        let source = generate_scene_with_layout([75, 41], channels, is_sixteen_bit);
        directory.write_png("in.png", source.clone());
        directory.run_tool(&format!("cjxl -e 3 {options} in.png in.jxl"));
        directory.run_tool("djxl in.jxl expected.png");
        let (actual, case) = (read_image(&directory.read("in.jxl")), format!("{channels} channels {options}"));
        assert_eq!(actual.color(), source.color(), "{case}");
        // The reference rounds differently, and newer versions dither.
        let tolerance = if options == "-d 0" {
            0.0
        } else if is_sixteen_bit {
            0.01
        } else {
            1.0
        };
        assert_similar(&actual, &decode(&directory.read("expected.png")), tolerance, &case);
    }
}

#[test]
fn recompressed_jpeg_is_rotated_once_and_keeps_metadata() {
    let directory = TestDirectory::new();
    let segments = [(0xe1, &create_exif(6)[..]), (0xe1, &PHONE_XMP.replacen('\n', "\0", 1).into_bytes())];
    let jpeg = insert_jpeg_segments(&encode(generate_scene(300, 270), ImageFormat::Jpeg), &segments);
    directory.write("in.jpg", &jpeg);
    directory.run_tool("cjxl -e 3 --lossless_jpeg=1 in.jpg in.jxl");
    let file = directory.read("in.jxl");
    let png = convert(&file, Some(Format::Png)).bytes;
    // The two decoders' inverse DCTs differ in their rounding.
    assert_similar(&read_image(&png), &read_image(&jpeg), 4.0, "orientation 6");
    assert!(contains(&png, "Lensworks") && contains(&png, r#"t:Orientation="1" xmp:Rating="4""#));
    assert_eq!(image::guess_format(&dehaze(&file, None).bytes).unwrap(), ImageFormat::Jpeg);
    assert_truncation_rejected(&file);
}

#[test]
fn wide_gamut_colours_survive_lossy_and_lossless_coding() {
    let directory = TestDirectory::new();
    let source = image::RgbImage::from_pixel(32, 32, [40, 220, 30].into());
    // libjxl stores the first as code points, and the second, which has a table for each curve, as an ICC profile.
    let mut tabulated = ColorProfile::new_adobe_rgb();
    let curve = (0..256).map(|step| ((f64::from(step) / 255.0).powf(1.7 + f64::from(step) / 500.0) * 65535.0) as u16);
    let curve = Some(moxcms::ToneReprCurve::Lut(curve.collect()));
    (tabulated.red_trc, tabulated.green_trc, tabulated.blue_trc) = (curve.clone(), curve.clone(), curve);
    for (profile, options) in
        [ColorProfile::new_display_p3(), tabulated].iter().flat_map(|profile| [(profile, "-d 0"), (profile, "-d 0.1")])
    {
        let mut png = Vec::new();
        let mut encoder = image::codecs::png::PngEncoder::new(&mut png);
        encoder.set_icc_profile(profile.encode().unwrap()).unwrap();
        source.write_with_encoder(encoder).unwrap();
        directory.write("in.png", &png);
        directory.run_tool(&format!("cjxl -e 3 {options} in.png in.jxl"));
        let file = directory.read("in.jxl");
        assert_similar(&read_image(&file), &source.clone().into(), 2.0, options);
        let [actual, expected] = [file, png].map(|file| DynamicImage::from(read(&file).unwrap().pixels.into_rgb8()));
        assert_similar(&actual, &expected, 2.0, options);
    }
}
