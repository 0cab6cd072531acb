//! EXIF, XMP and IPTC are preserved, except for previews of the input and references to them.

use image::metadata::Orientation;
use image::{ImageDecoder, ImageFormat};
use tnet_engine::infer::Options;
use tnet_engine::media::Format;

use crate::support::*;

const MAKER_NOTE_OFFSET: usize = 120;
/// Photoshop resources with a thumbnail and a caption.
const RESOURCES: &[u8] =
    b"Photoshop 3.0\08BIM\x04\x0c\0\0\0\0\0\x04hazy8BIM\x04\x04\0\0\0\0\0\x0c\x1c\x02\x78\0\x07caption";

/// Big-endian EXIF with a Make tag, a maker note that contains a preview, and a thumbnail.
pub fn create_exif(orientation: u8) -> Vec<u8> {
    let encode_ifd = |entries: &[(u16, u16, u32, u32)], next_offset: u32| {
        let encode_entry = |&(tag, field_type, count, value): &(u16, u16, u32, u32)| {
            [&tag.to_be_bytes()[..], &field_type.to_be_bytes(), &count.to_be_bytes(), &value.to_be_bytes()].concat()
        };
        [
            vec![0, entries.len() as u8],
            entries.iter().flat_map(encode_entry).collect(),
            next_offset.to_be_bytes().into(),
        ]
        .concat()
    };
    let maker_note = b"lens data \xff\xd8\xff\xdbhazy preview\xff\xd9 more lens data";
    let thumbnail = b"\xff\xd8\xff\xdbhazy thumbnail\xff\xd9";
    let thumbnail_offset = (MAKER_NOTE_OFFSET + maker_note.len()) as u32;
    let parts: [&[u8]; 7] = [
        b"Exif\0\0MM\0*\0\0\0\x08",
        &encode_ifd(&[(271, 2, 10, 110), (274, 3, 1, u32::from(orientation) << 16), (0x8769, 4, 1, 50)], 80),
        &encode_ifd(&[(0x927c, 7, maker_note.len() as u32, MAKER_NOTE_OFFSET as u32), (0xa002, 4, 1, 9)], 0),
        &encode_ifd(&[(513, 4, 1, thumbnail_offset), (514, 4, 1, thumbnail.len() as u32)], 0),
        b"Lensworks\0",
        maker_note,
        thumbnail,
    ];
    parts.concat()
}

pub const PHONE_XMP: &str = r#"http://ns.adobe.com/xap/1.0/
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:t="http://ns.adobe.com/tiff/1.0/"
 xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" xmlns:GCamera="http://ns.google.com/photos/1.0/camera/"
 xmlns:Container="http://ns.google.com/photos/1.0/container/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 hdrgm:Version="1.0" GCamera:MotionPhoto="1" t:Orientation="6" xmp:Rating="4">
<dc:title>Fjörd &amp; fog</dc:title><xmp:Thumbnails><rdf:Alt><rdf:li>hazy base64</rdf:li></rdf:Alt></xmp:Thumbnails>
<Container:Directory><rdf:Seq><rdf:li><Container:Item Semantic="GainMap"/></rdf:li></rdf:Seq></Container:Directory>
</rdf:Description></rdf:RDF></x:xmpmeta>"#;

/// A JPEG with every type of metadata, a gain map and a motion video.
pub fn create_phone_jpeg() -> Vec<u8> {
    let segments: [(u8, &[u8]); 6] = [
        (0xe1, &create_exif(6)),
        (0xe1, &PHONE_XMP.replacen('\n', "\0", 1).into_bytes()),
        (0xe2, b"MPF\0MM\0*\0\0\0\x08\0\0\0\0\0\0"),
        (0xe2, b"urn:iso:std:iso:ts:21496:-1\0\0\0\0\0"),
        (0xed, RESOURCES),
        (0xfe, b"a comment"),
    ];
    let photo = insert_jpeg_segments(&encode(generate_scene(40, 30), ImageFormat::Jpeg), &segments);
    [photo, encode(generate_scene(10, 8), ImageFormat::Jpeg), b"\0\0\0\x18ftypmp42 hazy video".into()].concat()
}

#[test]
fn every_exif_orientation_is_applied_before_inference() {
    let dehazer = create_dehazer(&create_linear_weights(1.0), Options::default());
    let stored = encode(generate_scene(70, 33), ImageFormat::Jpeg);
    for code in 1..=8 {
        let mut oriented = decode(&stored);
        oriented.apply_orientation(Orientation::from_exif(code).unwrap());
        let result =
            dehaze_with(&dehazer, &insert_jpeg_segments(&stored, &[(0xe1, &create_exif(code))]), Some(Format::Png))
                .bytes;
        assert!(
            decode(&result).into_rgb8() == dehazer.dehaze_rgb8(&oriented.into_rgb8()).unwrap(),
            "orientation {code}"
        );
        let mut decoder = image::codecs::png::PngDecoder::new(std::io::Cursor::new(&result)).unwrap();
        assert_eq!(
            Orientation::from_exif_chunk(&decoder.exif_metadata().unwrap().unwrap()),
            Some(Orientation::NoTransforms)
        );
    }
}

#[test]
fn phone_jpeg_keeps_metadata_and_drops_auxiliary_images() {
    let result = dehaze(&create_phone_jpeg(), None);
    for removed in ["hazy", "hdrgm", "GCamera", "Container", "GainMap", "MPF", "21496", "ftyp"] {
        assert!(!contains(&result.bytes, removed), "{removed}");
    }
    for kept in ["Lensworks", "more lens data", "caption", "a comment", r#"t:Orientation="1" xmp:Rating="4""#] {
        assert!(contains(&result.bytes, kept), "{kept}");
    }
    assert!(matches!(&result.warnings[..], [warning] if warning.contains("auxiliary images")));
    let mut decoder = image::codecs::jpeg::JpegDecoder::new(std::io::Cursor::new(&result.bytes)).unwrap();
    let exif = decoder.exif_metadata().unwrap().unwrap();
    assert!(exif[MAKER_NOTE_OFFSET..].starts_with(b"lens data"), "a maker note must not move");
    assert!(contains(&exif, b"\xa0\x02\0\x04\0\0\0\x01\0\0\0\x1e"), "the width is the oriented one");
}

#[test]
fn metadata_round_trips_through_every_supporting_format() {
    for format in [Format::Png, Format::Tiff, Format::WebP] {
        let round_tripped = dehaze(&dehaze(&create_phone_jpeg(), Some(format)).bytes, Some(Format::Jpeg)).bytes;
        for kept in ["Lensworks", "more lens data", "<dc:title>Fjörd &amp; fog</dc:title>"] {
            assert!(contains(&round_tripped, kept), "{format}: {kept}");
        }
        assert_eq!(contains(&round_tripped, "caption"), format != Format::WebP);
        assert_eq!(
            (decode(&round_tripped).width(), decode(&round_tripped).height()),
            (30, 40),
            "{format} is rotated only once"
        );
    }
    let warnings = dehaze(&create_phone_jpeg(), Some(Format::Bmp)).warnings;
    assert_eq!(warnings[1], "BMP cannot store EXIF, XMP, IPTC, comments");
}

#[test]
fn jpeg_comment_becomes_png_text_without_nul() {
    let jpeg = insert_jpeg_segments(&encode(generate_scene(8, 8), ImageFormat::Jpeg), &[(0xfe, b"note\0")]);
    assert!(contains(&dehaze(&jpeg, Some(Format::Png)).bytes, b"\0\0\0\x0ctEXtComment\0note"));
}

#[test]
fn tiff_orientation_is_applied_and_unknown_tags_are_preserved() {
    let mut file = std::io::Cursor::new(Vec::new());
    let mut encoder = tiff::encoder::TiffEncoder::new(&mut file).unwrap();
    let mut image = encoder.new_image::<tiff::encoder::colortype::RGB8>(9, 5).unwrap();
    let pixel_scale = tiff::tags::Tag::ModelPixelScaleTag;
    image.encoder().write_tag(tiff::tags::Tag::Orientation, 8u16).unwrap();
    image.encoder().write_tag(pixel_scale, &[0.5f64, 0.25, 0.0][..]).unwrap();
    image.write_data(&generate_scene(9, 5)).unwrap();
    let mut result = tiff::decoder::Decoder::new(std::io::Cursor::new(dehaze(file.get_ref(), None).bytes)).unwrap();
    assert_eq!(result.dimensions().unwrap(), (5, 9));
    assert_eq!(result.get_tag_f64_vec(pixel_scale).unwrap(), [0.5, 0.25, 0.0]);
}

#[test]
fn png_photoshop_resources_keep_caption_and_drop_thumbnail() {
    let to_hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let resources = &RESOURCES[14..];
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, 1, 1);
    let text = format!("\nIPTC profile\n{:8}\n{}\n", resources.len(), to_hex(resources));
    encoder.add_text_chunk("Raw profile type iptc".into(), text).unwrap();
    encoder.write_header().unwrap().write_image_data(&[99]).unwrap();
    let result = dehaze(&file, None);
    assert!(contains(&result.bytes, to_hex(b"caption")) && !contains(&result.bytes, to_hex(b"hazy")));
    assert!(result.warnings.is_empty() && contains(&dehaze(&file, Some(Format::Jpeg)).bytes, "caption"));
}

#[test]
fn face_regions_and_subject_area_follow_orientation() {
    // An area of 6x2 around (2, 7), in a photo of 20x10.
    let xmp = "http://ns.adobe.com/xap/1.0/\0<r xmlns:a='http://ns.adobe.com/xmp/sType/Area#'>\
               <f a:x='0.125000' a:w='0.3'><a:y>0.750000</a:y><a:h>0.2</a:h></f></r>";
    let stored = image::RgbImage::from_fn(20, 10, |x, y| [255 * u8::from((x, y) == (2, 7)); 3].into());
    for code in 1..=8 {
        let exif = [
            &b"Exif\0\0MM\0*\0\0\0\x08\0\x02\x01\x12\0\x03\0\0\0\x01\0"[..],
            &[code],
            b"\0\0\x87\x69\0\x04\0\0\0\x01\0\0\0\x26\0\0\0\0",
            b"\0\x01\x92\x14\0\x03\0\0\0\x04\0\0\0\x38\0\0\0\0\0\x02\0\x07\0\x06\0\x02",
        ];
        let jpeg = encode(stored.clone(), ImageFormat::Jpeg);
        let result =
            dehaze(&insert_jpeg_segments(&jpeg, &[(0xe1, &exif.concat()), (0xe1, xmp.as_bytes())]), None).bytes;
        let mut oriented = image::DynamicImage::from(stored.clone());
        oriented.apply_orientation(Orientation::from_exif(code).unwrap());
        let oriented = oriented.into_rgb8();
        let (x, y, _) = oriented.enumerate_pixels().find(|(.., pixel)| pixel[0] > 0).unwrap();
        let [normalised_x, normalised_y] =
            [(x, oriented.width()), (y, oriented.height())].map(|(index, size)| (index as f32 + 0.5) / size as f32);
        let (face, [width, height]) = match code {
            ..=4 => {
                (format!("<f a:x='{normalised_x:.6}' a:w='0.3'><a:y>{normalised_y:.6}</a:y><a:h>0.2</a:h>"), [6, 2])
            }
            _ => (format!("<f a:y='{normalised_y:.6}' a:h='0.3'><a:x>{normalised_x:.6}</a:x><a:w>0.2</a:w>"), [2, 6]),
        };
        assert!(contains(&result, face) && contains(&result, [0, x as u8, 0, y as u8, 0, width, 0, height]), "{code}");
    }
}
