//! HEIC and AVIF, against libheif's and libavif's own programs.

use image::{DynamicImage, ImageFormat};
use moxcms::ColorProfile;
use tnet_engine::media::Format;

use crate::common::CommandOutput;
use crate::metadata::{PHONE_XMP, create_exif};
use crate::reference_tools::*;
use crate::support::*;

const TILE_SIZE: u32 = 64;
const GRID_SIZE: [u32; 2] = [120, 100];

fn encode_box(name: &[u8; 4], parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&(body.len() as u32 + 8).to_be_bytes()[..], name, &body].concat()
}

fn encode_size_property(size: [u32; 2]) -> Vec<u8> {
    encode_box(b"ispe", &[&[0; 4], size.map(u32::to_be_bytes).as_flattened()])
}

/// Builds an iPhone's layout, which `heif-enc` cannot: a grid with a profile, EXIF, XMP, a thumbnail and a gain map.
pub fn create_phone_heic(directory: &TestDirectory, declared_size: [u32; 2], anticlockwise_turns: u8) -> Vec<u8> {
    let scene = DynamicImage::from(generate_scene(2 * TILE_SIZE, 2 * TILE_SIZE));
    let (mut tiles, mut codec_configuration) = (Vec::new(), Vec::new());
    for index in 0..4 {
        directory
            .write_png(".tile.png", scene.crop_imm(index % 2 * TILE_SIZE, index / 2 * TILE_SIZE, TILE_SIZE, TILE_SIZE));
        directory.run_tool("heif-enc -q 70 -p preset=ultrafast .tile.png -o .tile.heic");
        let file = directory.read(".tile.heic");
        let container = heic_rs::meta::parse(&file).unwrap();
        let id = container.items.iter().find(|item| item.is_hevc()).unwrap().id;
        tiles.push(container.item_data(&file, id).unwrap().into_owned());
        let mut properties = container.props.associations(id).iter().filter_map(|&key| container.props.resolve(key));
        codec_configuration = properties.find(|property| property.is(b"hvcC")).unwrap().payload.to_vec();
    }
    let properties = [
        encode_box(b"hvcC", &[&codec_configuration]),
        encode_size_property([TILE_SIZE; 2]),
        encode_size_property(declared_size),
        encode_box(b"colr", &[b"prof", &ColorProfile::new_display_p3().encode().unwrap()]),
        encode_box(b"irot", &[&[anticlockwise_turns]]),
        encode_box(b"auxC", &[&[0; 4], b"urn:com:apple:photo:2020:aux:hdrgainmap\0"]),
    ];
    let grid = [0, 0, 1, 1, 0, GRID_SIZE[0] as u8, 0, GRID_SIZE[1] as u8];
    let exif = [&[0, 0, 0, 6], &create_exif([1, 8, 3, 6][usize::from(anticlockwise_turns)])[..]].concat();
    // Each item's type and name, its data, and its 1-based property indices. The item IDs start at 1.
    let items: [(&[u8], &[u8], &[u8]); 9] = [
        (b"grid\0", &grid, &[3, 4, 0x85]),
        (b"Exif\0", &exif, &[]),
        (b"mime\0application/rdf+xml\0", PHONE_XMP.split_once('\n').unwrap().1.as_bytes(), &[]),
        (b"hvc1\0", &tiles[0], &[0x81, 2]),
        (b"hvc1\0", &tiles[0], &[0x81, 2, 0x86]),
        (b"hvc1\0", &tiles[0], &[0x81, 2]),
        (b"hvc1\0", &tiles[1], &[0x81, 2]),
        (b"hvc1\0", &tiles[2], &[0x81, 2]),
        (b"hvc1\0", &tiles[3], &[0x81, 2]),
    ];
    let references = [
        encode_box(b"dimg", &[&[0, 1, 0, 4, 0, 6, 0, 7, 0, 8, 0, 9]]),
        encode_box(b"cdsc", &[&[0, 2, 0, 1, 0, 1]]),
        encode_box(b"cdsc", &[&[0, 3, 0, 1, 0, 1]]),
        encode_box(b"thmb", &[&[0, 4, 0, 1, 0, 1]]),
        encode_box(b"auxl", &[&[0, 5, 0, 1, 0, 1]]),
    ];
    let encode_header = |mut offset: u32| {
        let (mut entries, mut locations, mut associations) = (Vec::new(), Vec::new(), Vec::new());
        for (id, (description, data, indices)) in (1..).zip(items) {
            entries.extend(encode_box(b"infe", &[&[2, 0, 0, u8::from(id > 4), 0, id, 0, 0], description]));
            locations
                .extend([&[0, id, 0, 0, 0, 1][..], &offset.to_be_bytes(), &(data.len() as u32).to_be_bytes()].concat());
            associations.extend([&[0, id, indices.len() as u8], indices].concat());
            offset += data.len() as u32;
        }
        let property_boxes = [
            encode_box(b"ipco", &[&properties.concat()]),
            encode_box(b"ipma", &[&[0, 0, 0, 0, 0, 0, 0, 9], &associations]),
        ];
        let children = [
            encode_box(b"hdlr", &[&[0; 8], b"pict", &[0; 13]]),
            encode_box(b"pitm", &[&[0, 0, 0, 0, 0, 1]]),
            encode_box(b"iinf", &[&[0, 0, 0, 0, 0, 9], &entries]),
            encode_box(b"iref", &[&[0; 4], &references.concat()]),
            encode_box(b"iprp", &[&property_boxes.concat()]),
            encode_box(b"iloc", &[&[0, 0, 0, 0, 0x44, 0, 0, 9], &locations]),
        ];
        [encode_box(b"ftyp", &[b"heic\0\0\0\0mif1heic"]), encode_box(b"meta", &[&[0; 4], &children.concat()])].concat()
    };
    [encode_header(encode_header(0).len() as u32 + 8), encode_box(b"mdat", &items.map(|item| item.1))].concat()
}

#[test]
fn heic_matches_reference_decoder() {
    let directory = TestDirectory::new();
    // The size, the channel count, whether there are over 8 bits, and the encoder's options.
    let cases = [
        ([96, 64], 3, false, ""),
        ([75, 67], 3, false, "--thumb 16"),
        ([96, 64], 3, false, "-p chroma=444 --full_range_flag 0 --matrix_coefficients 1"),
        ([96, 64], 4, false, ""),
        ([96, 64], 1, false, ""),
        ([96, 64], 3, true, "-b 10 -p chroma=422"),
        ([96, 64], 4, true, "-b 12"),
    ];
    for (size, channels, is_sixteen_bit, options) in cases {
        let source = generate_scene_with_layout(size, channels, is_sixteen_bit);
        directory.write_png("in.png", source.clone());
        directory.run_tool(&format!("heif-enc -q 70 -p preset=ultrafast {options} in.png -o in.heic"));
        directory.run_tool("heif-convert in.heic expected.png");
        let (actual, case) = (read_image(&directory.read("in.heic")), format!("{channels} channels {options}"));
        assert_eq!(actual.color(), source.color(), "{case}");
        // The reference converts 8-bit 4:2:0 in fixed point, and widens 10 bits by a shift, which errs by under one code.
        let tolerance = if is_sixteen_bit { 0.25 } else { 1.0 };
        assert_similar(&actual, &decode(&directory.read("expected.png")), tolerance, &case);
        assert_eq!(convert(&directory.read("in.heic"), Some(Format::Png)).warnings, [""; 0], "{case}");
    }
}

#[test]
fn phone_heic_is_rotated_once_and_keeps_metadata() {
    let directory = TestDirectory::new();
    for turns in [0, 1, 3] {
        let file = create_phone_heic(&directory, GRID_SIZE, turns);
        directory.write("in.heic", &file);
        directory.run_tool("heif-convert in.heic expected.png");
        assert_similar(&read_image(&file), &decode(&directory.read("expected.png")), 1.0, &format!("{turns} turns"));

        let result = dehaze(&file, None);
        assert_eq!(image::guess_format(&result.bytes).unwrap(), ImageFormat::Jpeg);
        assert!(matches!(&result.warnings[..], [warning] if warning.contains("gain map")), "{:?}", result.warnings);
        assert!(!contains(&result.bytes, "hazy") && !contains(&result.bytes, "hdrgm"));
        directory.write("out.jpg", result.bytes);
        let tags = directory
            .run_tool("exiftool -n -T -Make -EXIF:Orientation -Rating -ProfileDescription -ImageWidth out.jpg");
        assert_eq!(tags.trim(), format!("Lensworks\t1\t4\tDisplay P3\t{}", GRID_SIZE[usize::from(turns % 2)]));
    }
}

#[test]
fn avif_matches_reference_decoder() {
    let directory = TestDirectory::new();
    let cases = [
        ([75, 67], 3, false, "-y 420"),
        ([96, 64], 3, false, "-y 422 -r limited --cicp 1/13/1"),
        ([96, 64], 4, false, "--premultiply"),
        ([96, 64], 1, false, "-y 400"),
        ([128, 64], 3, false, "-y 420 --grid 2x1"),
        ([96, 64], 3, true, "-d 10 -y 420"),
        ([96, 64], 4, true, "-d 12"),
    ];
    for (size, channels, is_sixteen_bit, options) in cases {
        let source = generate_scene_with_layout(size, channels, is_sixteen_bit);
        directory.write_png("in.png", source.clone());
        directory.run_tool(&format!("avifenc -s 10 {options} in.png in.avif"));
        directory.run_tool("avifdec in.avif expected.png");
        let actual = read_image(&directory.read("in.avif"));
        assert_eq!(actual.color(), source.color(), "{options}");
        assert_similar(&actual, &decode(&directory.read("expected.png")), 0.0, options);
    }
}

#[test]
fn avif_transforms_override_exif_orientation() {
    let directory = TestDirectory::new();
    let source = DynamicImage::from(generate_scene(48, 32));
    directory.write_png("in.png", source.clone());
    directory.write("in.exif", &create_exif(3)[6..]);
    let cases = [
        ("--irot 1", source.rotate270()),
        ("--irot 0 --imir 0", source.flipv()),
        ("--crop 4,2,20,10 --irot 3 --imir 1", source.crop_imm(4, 2, 20, 10).rotate90().fliph()),
    ];
    for (options, expected) in cases {
        directory.run_tool(&format!("avifenc -s 10 --lossless --exif in.exif {options} in.png in.avif"));
        let png = convert(&directory.read("in.avif"), Some(Format::Png)).bytes;
        assert_similar(&read_image(&png), &expected, 0.0, options);
        assert!(contains(&png, "Lensworks"));
    }
}

#[test]
fn nclx_display_p3_becomes_profile_and_hdr_is_tone_mapped() {
    let directory = TestDirectory::new();
    directory.write_png("in.png", image::RgbImage::from_pixel(16, 16, [191, 100, 100].into()));
    let read_srgb_colour = |code_points: &str| {
        directory.run_tool(&format!("avifenc -s 10 --lossless --cicp {code_points}/0 in.png in.avif"));
        let result = convert(&directory.read("in.avif"), Some(Format::Png));
        (read(&result.bytes).unwrap().pixels.into_rgb8()[(0, 0)].0, result.warnings)
    };
    assert_eq!(read_srgb_colour("1/13"), ([191, 100, 100], vec![]));
    // The P3-to-sRGB matrix gives 205.1, 93.7 and 96.1.
    let (colour, warnings) = read_srgb_colour("12/13");
    assert!(compute_max_difference(&colour, &[205, 94, 96]) <= 1 && warnings.is_empty(), "{colour:?}");
    for code_points in ["9/16", "9/18"] {
        assert!(matches!(&read_srgb_colour(code_points).1[..], [warning] if warning.contains("tone-mapped")));
    }
}

#[test]
fn truncated_oversized_or_animated_heif_is_rejected() {
    let directory = TestDirectory::new();
    assert_truncation_rejected(&create_phone_heic(&directory, GRID_SIZE, 0));
    let error = read(&create_phone_heic(&directory, [30_000; 2], 0)).err().unwrap().to_string();
    assert!(error.contains("30000x30000 pixels exceeds the limit"), "{error}");

    directory.write_png("in.png", generate_scene(64, 64));
    directory.run_tool("avifenc -s 10 in.png in.avif");
    assert_truncation_rejected(&directory.read("in.avif"));
    directory.run_tool("avifenc -s 10 in.png in.png -o animation.avif");
    assert!(read(&directory.read("animation.avif")).err().unwrap().to_string().contains("animated"));
}

#[test]
fn photos_with_same_stem_get_distinct_results() {
    let directory = TestDirectory::with_weights();
    let (heic, dng) = (create_phone_heic(&directory, GRID_SIZE, 0), crate::raw::create_dng(&Default::default()));
    directory.write("in/IMG_1.JPG", encode(generate_scene(40, 30), ImageFormat::Jpeg));
    directory.write("in/IMG_1.DNG", dng);
    ["in/IMG_1.HEIC", "in/IMG_2.HEIC", "in/misnamed.png"].iter().for_each(|name| directory.write(name, &heic));
    let cases = [
        ("in", ["IMG_1.HEIC.jpg", "IMG_1.JPG", "IMG_1.tif", "IMG_2.jpg", "misnamed.jpg"]),
        ("in --format png", ["IMG_1.DNG.png", "IMG_1.HEIC.png", "IMG_1.png", "IMG_2.png", "misnamed.png"]),
    ];
    for (index, (arguments, expected)) in cases.into_iter().enumerate() {
        // The second run finds every result up to date.
        (0..2).for_each(|_| _ = directory.run_infer(&format!("{arguments} -o out{index}")).assert_exit_code(0));
        assert_eq!(directory.list_files_except_weights(&format!("out{index}")), expected);
    }
    directory.run_infer("in/IMG_1.HEIC").assert_exit_code(0);
    assert!(directory.path("in/IMG_1.HEIC.dehazed.jpg").exists());
}

#[test]
fn eight_bit_input_is_dehazed_at_sixteen_bits_for_png_and_tiff() {
    let directory = TestDirectory::with_weights();
    // The samples of the dark scene fit in 14 bits, which must not be taken for its white level.
    for (name, divisor) in [("normal", 1), ("dark", 5)] {
        let mut scene = generate_scene(64, 64);
        scene.iter_mut().for_each(|sample| *sample /= divisor);
        directory.write_png("in.png", scene);
        directory.run_tool("heif-enc -q 70 -p preset=ultrafast in.png -o in.heic");
        directory.run_tool("avifenc -s 10 in.png in.avif");
        directory.run_tool("cjxl -e 1 -d 0 in.png in.jxl");
        for (input, output) in [("in.heic", "out.png"), ("in.avif", "out.tif"), ("in.jxl", "out.png")] {
            directory.run_infer(&format!("{input} -o {output} --overwrite")).assert_exit_code(0);
            directory.run_infer(&format!("{input} -o out.bmp --overwrite")).assert_exit_code(0);
            let (actual, case) = (read_image(&directory.read(output)), format!("{name} {input}"));
            assert!(actual.as_rgb16().expect(&case).iter().any(|sample| sample % 257 != 0), "{case}");
            assert_similar(&actual, &read_image(&directory.read("out.bmp")), 1.0, &case);
        }
    }
}

#[test]
fn eval_and_synth_read_heic_and_raw() {
    let directory = TestDirectory::new();
    let (heic, dng) = (create_phone_heic(&directory, GRID_SIZE, 1), crate::raw::create_dng(&Default::default()));
    for (name, file) in [("1.heic", heic), ("2.dng", dng)] {
        ["pairs/hazy", "pairs/clear", "results"]
            .iter()
            .for_each(|parent| directory.write(format!("{parent}/{name}"), &file));
    }
    assert_eq!(directory.run("eval pairs --results results --json").parse_json()["count"], 2);
    directory.run("synth pairs/clear -o synthetic");
    assert!(directory.list_files("synthetic/clear").len() == 2);
}

#[test]
fn corrupt_codec_library_is_named_in_error() {
    let directory = TestDirectory::new();
    directory.write("a.heic", create_phone_heic(&directory, GRID_SIZE, 0));
    for name in ["libheif.so.1", "libheif.so"] {
        directory.write(format!("lib/{name}"), "not a shared library");
    }
    let mut command = directory.create_command("infer a.heic");
    command.env("LD_LIBRARY_PATH", directory.path("lib"));
    let expected = format!("could not be loaded ({}", directory.path("lib/libheif.so").display());
    CommandOutput::capture(command, b"").assert_exit(1, &expected);
}
