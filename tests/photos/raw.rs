//! DNG, against LibRaw's own program and the scene from which the file was made.

use std::io::Cursor;

use image::{ColorType, ImageFormat};
use tiff::encoder::{Rational, SRational, TiffEncoder, colortype};
use tiff::tags::Tag;
use tnet_engine::media::Photo;

use crate::reference_tools::*;
use crate::support::*;

const SIZE: [u32; 2] = [64, 48];
const BLACK_LEVEL: f32 = 256.0;
const WHITE_LEVEL: f32 = 16_383.0;
/// The camera's response to linear sRGB, after white balance.
const CAMERA_MATRIX: [[f32; 3]; 3] = [[0.7, 0.25, 0.05], [0.1, 0.8, 0.1], [0.0, 0.3, 0.7]];
const XYZ_TO_SRGB: [[f32; 3]; 3] = [[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]];
const AS_SHOT_NEUTRAL: [f32; 3] = [0.5, 1.0, 0.625];

/// Returns the gain that undoes the lens's shading, for a channel and a position in fractions of the size.
type ShadingGain = fn(usize, [f32; 2]) -> f32;

#[derive(Default)]
pub struct DngOptions {
    is_rotated: bool,
    baseline_exposure: i32,
    shading_gain: Option<ShadingGain>,
    /// The tag of an opcode list, and its opcodes.
    opcodes: Option<(u16, Vec<Vec<u8>>)>,
    /// The top, left, bottom and right.
    active_area: Option<[u32; 4]>,
    /// The origin and the size.
    default_crop: Option<[[u32; 2]; 2]>,
}

/// Linear sRGB: a colour gradient, and a grey band that is 4 times darker than the sensor's saturation.
fn compute_scene_colour(x: u32, y: u32) -> [f32; 3] {
    if y < 12 { [0.25; 3] } else { [0.03 + 0.002 * x as f32, 0.08, 0.15 - 0.002 * y as f32] }
}

fn linearise(sample: u16) -> f32 {
    ((f32::from(sample) / 65535.0 + 0.055) / 1.055).powf(2.4)
}

/// Encodes the scene as a phone would: one Bayer image, with the exposure tags in its IFD.
pub fn create_dng(options: &DngOptions) -> Vec<u8> {
    let mosaic = (0..SIZE[1]).flat_map(|y| (0..SIZE[0]).map(move |x| (x, y))).map(|(x, y)| {
        let channel = (x % 2 + y % 2) as usize;
        let response: f32 = CAMERA_MATRIX[channel].iter().zip(compute_scene_colour(x, y)).map(|(a, b)| a * b).sum();
        let position = [(x as f32 + 0.5) / SIZE[0] as f32, (y as f32 + 0.5) / SIZE[1] as f32];
        let response = response / options.shading_gain.map_or(1.0, |compute_gain| compute_gain(channel, position));
        (BLACK_LEVEL + response * AS_SHOT_NEUTRAL[channel] * (WHITE_LEVEL - BLACK_LEVEL)).round() as u16
    });
    let colour_matrix: [SRational; 9] = std::array::from_fn(|index| {
        let entry: f32 = (0..3).map(|inner| CAMERA_MATRIX[index / 3][inner] * XYZ_TO_SRGB[inner][index % 3]).sum();
        SRational { n: (entry * 10_000.0) as i32, d: 10_000 }
    });
    let mut file = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut file).unwrap();
    let mut image = encoder.new_image::<colortype::Gray16>(SIZE[0], SIZE[1]).unwrap();
    let tags = image.encoder();
    let get_tag = Tag::from_u16_exhaustive;
    let orientation = if options.is_rotated { 6 } else { 1 };
    let (black, white) = (BLACK_LEVEL as u16, WHITE_LEVEL as u16);
    // The photometric interpretation, the orientation, the ISO speed, the levels and the illuminant.
    for (tag, value) in [(262, 32803), (274, orientation), (34855, 200), (50714, black), (50717, white), (50778, 21)] {
        tags.write_tag(get_tag(tag), value).unwrap();
    }
    tags.write_tag(Tag::Make, "Lensworks").unwrap();
    tags.write_tag(Tag::Model, "One").unwrap();
    tags.write_tag(get_tag(33421), &[2u16, 2][..]).unwrap();
    tags.write_tag(get_tag(33422), &[0u8, 1, 1, 2][..]).unwrap();
    tags.write_tag(get_tag(50706), &[1u8, 4, 0, 0][..]).unwrap();
    tags.write_tag(get_tag(50721), &colour_matrix[..]).unwrap();
    tags.write_tag(get_tag(50728), &AS_SHOT_NEUTRAL.map(|value| Rational { n: (value * 8.0) as u32, d: 8 })[..])
        .unwrap();
    tags.write_tag(get_tag(50730), SRational { n: options.baseline_exposure, d: 1 }).unwrap();
    if let Some((tag, opcodes)) = &options.opcodes {
        let list = [&(opcodes.len() as u32).to_be_bytes()[..], &opcodes.concat()].concat();
        tags.write_tag(get_tag(*tag), &list[..]).unwrap();
    }
    if let Some(edges) = options.active_area {
        tags.write_tag(get_tag(50829), &edges[..]).unwrap();
    }
    if let Some([origin, size]) = options.default_crop {
        tags.write_tag(get_tag(50719), &origin.map(|value| Rational { n: 2 * value, d: 2 })[..]).unwrap();
        tags.write_tag(get_tag(50720), &size[..]).unwrap();
    }
    image.write_data(&Vec::from_iter(mosaic)).unwrap();
    file.into_inner()
}

#[test]
fn dng_matches_reference_decoder_up_to_exposure() {
    let directory = TestDirectory::new();
    for is_rotated in [false, true] {
        directory.write("in.dng", create_dng(&DngOptions { is_rotated, ..DngOptions::default() }));
        directory.run_tool("dcraw_emu -w -4 -T -Z expected.tif in.dng");
        let expected = decode(&directory.read("expected.tif")).into_rgb16();
        let actual = read_image(&directory.read("in.dng")).into_rgb16();
        assert_eq!(actual.dimensions(), expected.dimensions());
        let white = f32::from(*expected.iter().max().unwrap());
        for (&actual, &expected) in actual.iter().zip(expected.iter()).filter(|(actual, _)| **actual > 3000) {
            assert!((linearise(actual) * white - f32::from(expected)).abs() < 1.0, "{actual} for {expected}");
        }
    }
}

#[test]
fn dng_is_developed_with_white_balance_and_colour_matrix() {
    let image = read_image(&create_dng(&DngOptions::default())).into_rgb16();
    let gain = linearise(image[(32, 4)][1]) / 0.25;
    assert!((3.0..=4.01).contains(&gain), "the brightest area is near white: gain {gain}");
    for (x, y) in [(32, 4), (10, 20), (50, 40)] {
        for (actual, expected) in image[(x, y)].0.map(linearise).into_iter().zip(compute_scene_colour(x, y)) {
            assert!((actual / gain - expected).abs() < 1e-3, "{actual} at {x}, {y}");
        }
    }
}

fn encode_opcode(id: u32, parameters: &[u8]) -> Vec<u8> {
    [[id, 0x0103_0000, 0, parameters.len() as u32].map(u32::to_be_bytes).as_flattened(), parameters].concat()
}

/// Off-centre, and stronger for red than for blue.
fn compute_colour_shading_gain(channel: usize, [x, y]: [f32; 2]) -> f32 {
    1.0 + (4.0 - channel as f32) * ((x - 0.4).powi(2) + (y - 0.65).powi(2))
}

/// Encodes a GainMap of 17x13 points, with a plane for each of `channels`.
fn encode_gain_map([left, top]: [u32; 2], pitch: u32, channels: &[usize]) -> Vec<u8> {
    let plane_count = channels.len() as u32;
    let mut parameters =
        [top, left, SIZE[1], SIZE[0], 0, plane_count, pitch, pitch, 13, 17].map(u32::to_be_bytes).concat();
    parameters.extend([1.0 / 12.0, 1.0 / 16.0, 0.0, 0.0].map(f64::to_be_bytes).concat());
    parameters.extend(plane_count.to_be_bytes());
    for index in 0..13 * 17 {
        let position = [(index % 17) as f32 / 16.0, (index / 17) as f32 / 12.0];
        parameters
            .extend(channels.iter().flat_map(|&channel| compute_colour_shading_gain(channel, position).to_be_bytes()));
    }
    encode_opcode(9, &parameters)
}

#[test]
fn lens_shading_opcodes_restore_scene() {
    let bayer_maps = [[0, 0], [1, 0], [0, 1], [1, 1]].map(|[x, y]| encode_gain_map([x, y], 2, &[(x + y) as usize]));
    let warp = encode_opcode(1, &[0; 68]);
    let vignette = encode_opcode(3, &[0.8, 0.4, 0.0, 0.0, 0.0, 0.5, 0.5].map(f64::to_be_bytes).concat());
    let compute_vignette_gain: ShadingGain = |_, [x, y]| {
        let squared_radius = (1.6 * (x - 0.5)).powi(2) + (1.2 * (y - 0.5)).powi(2);
        1.0 + 0.8 * squared_radius + 0.4 * squared_radius.powi(2)
    };
    // The name, the list's tag, its opcodes, the shading, and the number of warnings.
    let cases: [(_, _, _, ShadingGain, _); 3] = [
        ("radial", 51022, vec![vignette], compute_vignette_gain, 0),
        ("phone", 51009, bayer_maps.to_vec(), compute_colour_shading_gain, 0),
        ("drone", 51022, vec![encode_gain_map([0, 0], 1, &[0, 1, 2]), warp], compute_colour_shading_gain, 1),
    ];
    for (name, tag, opcodes, shading_gain, warning_count) in cases {
        for is_rotated in [false, true] {
            let (shading_gain, opcodes) = (Some(shading_gain), Some((tag, opcodes.clone())));
            let file = create_dng(&DngOptions { is_rotated, shading_gain, opcodes, ..DngOptions::default() });
            assert_eq!(convert(&file, None).warnings.len(), warning_count, "{name}");
            let image = read_image(&file);
            let image = if is_rotated { image.rotate270() } else { image }.into_rgb16();
            let gain = linearise(image[(32, 4)][1]) / 0.25;
            for (x, y) in [(6, 6), (57, 6), (6, 41), (57, 41), (30, 28)] {
                for (actual, expected) in image[(x, y)].0.map(linearise).into_iter().zip(compute_scene_colour(x, y)) {
                    assert!(
                        (actual / gain - expected).abs() < 3e-3,
                        "{name}: {} for {expected} at {x}, {y}",
                        actual / gain
                    );
                }
            }
        }
    }
}

#[test]
fn incomplete_gain_map_is_ignored_with_warning() {
    let expected = read_image(&create_dng(&DngOptions::default()));
    let parameters = encode_gain_map([0, 0], 1, &[0, 1, 2]).split_off(16);
    for length in [0, 40, 76, parameters.len() - 4] {
        let opcodes = Some((51022, vec![encode_opcode(9, &parameters[..length])]));
        let file = create_dng(&DngOptions { opcodes, ..DngOptions::default() });
        assert_similar(&read_image(&file), &expected, 0.0, &format!("{length} bytes"));
        assert_eq!(convert(&file, None).warnings.len(), 1, "{length} bytes");
    }
}

#[test]
fn default_crop_is_applied_within_active_area() {
    // The active area, the crop's origin, and that origin in the uncropped result, which starts at even coordinates.
    let cases =
        [(None, [4, 2], [4, 2]), (Some([2, 4, 46, 61]), [3, 5], [3, 5]), (Some([1, 3, 46, 60]), [3, 5], [2, 4])];
    for (active_area, origin, [left, top]) in cases {
        for is_rotated in [false, true] {
            let [uncropped, actual] = [None, Some([origin, [40, 30]])].map(|default_crop| {
                // This exposure exceeds the automatic one, which depends on the crop.
                let options =
                    DngOptions { is_rotated, active_area, default_crop, baseline_exposure: 3, ..DngOptions::default() };
                let image = read_image(&create_dng(&options));
                if is_rotated { image.rotate270() } else { image }
            });
            let case = format!("{active_area:?}, rotated: {is_rotated}");
            assert_similar(&actual, &uncropped.crop_imm(left, top, 40, 30), 1.0, &case);
        }
    }
}

#[test]
fn default_crop_outside_image_is_ignored() {
    for default_crop in [[[30, 0], [40, 30]], [[0, 0], [0, 30]]].map(Some) {
        let image = read_image(&create_dng(&DngOptions { default_crop, ..DngOptions::default() }));
        assert_eq!([image.width(), image.height()], SIZE, "{default_crop:?}");
    }
}

#[test]
fn baseline_exposure_brightens_without_clipping() {
    let image = read_image(&create_dng(&DngOptions { baseline_exposure: 3, ..DngOptions::default() })).into_rgb16();
    assert!((linearise(image[(10, 20)][0]) - 8.0 * compute_scene_colour(10, 20)[0]).abs() < 0.01);
    assert!(image[(10, 30)][2] < image[(10, 20)][2], "values of 0.72 and 0.88 stay distinct");
}

#[test]
fn dark_dng_is_dehazed_alike_with_and_without_extension() {
    let file = create_dng(&DngOptions { shading_gain: Some(|_, _| 100.0), ..DngOptions::default() });
    let [named, unnamed] = ["photo.dng", "photo"].map(|name| {
        let mut photo = Photo::read(&file[..], name.as_ref(), |_| Ok(())).unwrap();
        create_default_dehazer().dehaze(&mut photo.pixels).unwrap();
        photo.pixels.into_image()
    });
    assert_similar(&unnamed, &named, 0.0, "no extension");
}

#[test]
fn dng_gives_sixteen_bit_tiff_with_descriptive_tags_only() {
    let directory = TestDirectory::new();
    let result = dehaze(&create_dng(&DngOptions { is_rotated: true, ..DngOptions::default() }), None);
    assert_eq!(result.warnings, [""; 0]);
    assert_eq!(image::guess_format(&result.bytes).unwrap(), ImageFormat::Tiff);
    assert_eq!(read_image(&result.bytes).color(), ColorType::Rgb16);
    directory.write("out.tif", result.bytes);
    let tags = "-Make -ExifIFD:ISO -Orientation -ImageWidth -ColorSpaceData -DNGVersion -CFAPattern2 -BlackLevel";
    assert_eq!(
        directory.run_tool(&format!("exiftool -n -T {tags} out.tif")).trim(),
        "Lensworks\t200\t1\t48\tRGB\t-\t-\t-"
    );
}

#[test]
fn truncated_dng_is_rejected() {
    let directory = TestDirectory::new();
    directory.write("in.dng", create_dng(&DngOptions::default()));
    // ExifTool moves the sensor data to the end of the file, where a camera writes it.
    directory.run_tool("exiftool -Artist=A -o reordered.dng in.dng");
    assert_truncation_rejected(&directory.read("reordered.dng"));
}
