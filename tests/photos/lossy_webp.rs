//! A lossy WebP gives a lossy WebP of about the same size.

use crate::metadata::create_exif;
use crate::reference_tools::*;
use crate::support::*;

#[test]
fn lossy_webp_keeps_its_size() {
    let directory = TestDirectory::new();
    let sample = image::open(concat!(env!("CARGO_MANIFEST_DIR"), "/samples/hazy.jpg")).unwrap();
    for (width, quality) in [(200, 90), (700, 50), (700, 80)] {
        directory.write_png("in.png", sample.thumbnail(width, width));
        directory.run_tool(&format!("cwebp -q {quality} in.png -o in.webp"));
        let (input, result) = (directory.read("in.webp"), dehaze(&directory.read("in.webp"), None));
        let size_ratio = result.bytes.len() as f64 / input.len() as f64;
        assert!(result.bytes[12..16] == *b"VP8 " && (0.8..1.2).contains(&size_ratio), "{quality}: {size_ratio}");
    }
}

#[test]
fn lossy_webp_keeps_alpha_and_metadata() {
    let directory = TestDirectory::new();
    directory.write_png("in.png", generate_scene_with_layout([75, 41], 4, false));
    directory.write("in.exif", &create_exif(1)[6..]);
    directory.run_tool("cwebp -q 90 in.png -o plain.webp");
    directory.run_tool("webpmux -set exif in.exif plain.webp -o in.webp");
    let result = convert(&directory.read("in.webp"), None);
    assert!(result.warnings.is_empty() && contains(&result.bytes, "VP8 "));
    directory.write("out.webp", result.bytes);
    directory.run_tool("webpinfo -diag out.webp");
    directory.run_tool("webpmux -get exif out.webp -o out.exif");
    assert!(contains(&directory.read("out.exif"), "Lensworks"));
    directory.run_tool("dwebp out.webp -o out.png");
    let [actual, expected] = ["out.png", "in.png"].map(|name| decode(&directory.read(name)).into_rgba8());
    assert!(actual.pixels().zip(expected.pixels()).all(|(actual, expected)| actual[3] == expected[3]));
    assert!(compute_max_difference(&actual, &expected) < 16);
}
