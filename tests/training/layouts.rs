//! Pair discovery in the layouts of public data sets, and the validation split.

use std::collections::HashSet;
use std::path::Path;

use image::{RgbImage, imageops};
use tnet_engine::data::{Example, MapFile, find_pairs, find_photos, split_holdout};

use crate::common::TestDirectory;
use crate::support::{add_haze, create_scene};

pub fn list_pair_names(directory: &TestDirectory) -> Vec<(String, String)> {
    let root = directory.path("");
    let name = |path: &Path| path.strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/");
    find_pairs(&root).unwrap().examples.iter().map(|pair| (name(pair.path()), name(pair.clear_path()))).collect()
}

#[test]
fn find_pairs_matches_every_public_layout() {
    let layouts: [(&str, &[(&str, &str)]); 11] = [
        (
            "ITS",
            &[
                ("hazy/10_1_0.8.png", "clear/10.png"),
                ("hazy/1_10_0.90179.png", "clear/1.png"),
                ("hazy/1_1_0.7.png", "clear/1.png"),
            ],
        ),
        ("OTS", &[("haze/part1/0005_0.8_0.04.jpg", "clear/0005.jpg"), ("haze/part2/0006_1_0.2.jpg", "clear/0006.jpg")]),
        (
            "SOTS",
            &[
                ("indoor/hazy/1400_1.png", "indoor/gt/1400.png"),
                ("outdoor/hazy/1400_0.8_0.2.jpg", "outdoor/gt/1400.png"),
            ],
        ),
        ("RESIDE-6K", &[("test/hazy/1.jpg", "test/GT/1.jpg"), ("train/haze/1.jpg", "train/gt/1.jpg")]),
        ("gUNet", &[("IN/1_1_0.9.png", "GT/1_1_0.9.png"), ("IN/1_2_0.8.png", "GT/1_2_0.8.png")]),
        (
            "Haze4K",
            &[("test/hazy/1_0.5_1.2.png", "test/clear/1.png"), ("train/hazy/1_0.89_1.56.png", "train/clear/1.png")],
        ),
        ("splits inside", &[("hazy/test/1_1.png", "clear/test/1.png"), ("hazy/train/1_1.png", "clear/train/1.png")]),
        ("O-HAZE", &[("# O-HAZY NTIRE 2018/hazy/01_outdoor_hazy.JPG", "# O-HAZY NTIRE 2018/GT/01_outdoor_GT.jpg")]),
        ("NH-HAZE", &[("NH-HAZE/01_hazy.png", "NH-HAZE/01_GT.png"), ("NH-HAZE/02_hazy.png", "NH-HAZE/02_GT.png")]),
        ("other cases", &[("HAZY/Scene_A_1.JPEG", "Clear/scene_a.BMP")]),
        ("unpacked twice", &[("hazy/hazy/1_1.png", "clear/clear/1.png")]),
    ];
    for (layout, pairs) in layouts {
        let directory = TestDirectory::new();
        let unrelated_files =
            ["train_list.txt", "Thumbs.db", "haze/._1_1.png", "__MACOSX/hazy/1_1.png", "trans/1_1.png"];
        pairs.iter().flat_map(|pair| [pair.0, pair.1]).chain(unrelated_files).for_each(|name| {
            directory.write(name, "");
        });
        let expected: Vec<_> = pairs.iter().map(|&(hazy, clear)| (hazy.to_owned(), clear.to_owned())).collect();
        assert_eq!(list_pair_names(&directory), expected, "{layout}");
        assert_eq!(find_pairs(&directory.path("")).unwrap().format_warnings(), [""; 0], "{layout}");
    }
}

#[test]
fn unpaired_files_are_named_in_warnings() {
    let directory = TestDirectory::new();
    let names =
        ["hazy/1_1.png", "clear/1.png", "hazy/2_1.png", "clear/2.png", "clear/2.jpg", "hazy/3_1.png", "clear/4.png"];
    let across_splits = ["hazy/train/5_1.png", "clear/test/5.png"];
    names.into_iter().chain(across_splits).for_each(|name| directory.write(name, ""));
    assert_eq!(list_pair_names(&directory).len(), 1);
    let warnings = find_pairs(&directory.path("")).unwrap().format_warnings().join("\n");
    for expected in ["2_1.png", "ambiguous", "2.jpg", "2.png", "3_1.png", "4.png", "5_1.png", "5.png"] {
        assert!(warnings.contains(expected), "no {expected} in {warnings}");
    }
}

#[test]
fn sots_border_is_cropped_and_other_size_mismatches_are_rejected() {
    let directory = TestDirectory::new();
    let clear = create_scene(0, 44, 38);
    let centre = imageops::crop_imm(&clear, 10, 10, 24, 18).to_image();
    directory.write_image("gt/1.png", &clear);
    directory.write_image("hazy/1_1.png", &add_haze(&centre));
    directory.write_image("hazy/1_2.png", &create_scene(0, 24, 38));
    let pairs = find_pairs(&directory.path("")).unwrap().examples;
    assert!(pairs[0].check_sizes().is_ok() && pairs[0].read_pair().unwrap().clear == centre);
    let error = pairs[1].check_sizes().unwrap_err().to_string();
    assert!(error.contains("1_2.png") && error.contains("24x38") && error.contains("44x38"), "{error}");
}

#[test]
fn side_by_side_files_are_distinguished_from_ordinary_photos() {
    let directory = TestDirectory::new();
    for seed in 0..3 {
        let mut joined = RgbImage::new(80, 30);
        imageops::replace(&mut joined, &add_haze(&create_scene(seed, 40, 30)), 0, 0);
        imageops::replace(&mut joined, &create_scene(seed, 40, 30), 40, 0);
        directory.write_image(&format!("joined/{seed}.png"), &joined);
        directory.write_image(&format!("photos/{seed}.png"), &create_scene(seed, 80, 30));
    }
    let pair = find_pairs(&directory.path("joined")).unwrap().examples[2].read_pair().unwrap();
    assert!(pair.clear == create_scene(2, 40, 30) && pair.hazy == add_haze(&pair.clear));
    assert!(find_pairs(&directory.path("photos")).unwrap_err().to_string().contains("no hazy/clear pairs"));
}

#[test]
fn find_photos_matches_depth_maps_by_stem() {
    let directory = TestDirectory::new();
    ["a/clear/1.jpg", "a/depth/1.png", "a/depth/2.png", "a/hazy/1_1.png", "b/1.jpg"]
        .iter()
        .for_each(|name| directory.write(name, ""));
    let scan = find_photos(&directory.path("")).unwrap();
    let clear = |photo, depth: Option<_>| Example::Clear {
        photo: directory.path(photo),
        depth: depth.map(|name| MapFile::Depth(directory.path(name))),
    };
    assert_eq!(scan.examples, [clear("a/clear/1.jpg", Some("a/depth/1.png")), clear("b/1.jpg", None)]);
    assert_eq!(scan.format_warnings().len(), 2);
}

#[test]
fn holdout_and_training_scenes_are_disjoint() {
    type Naming = fn(usize, usize) -> [String; 2];
    // Only the last naming scheme relies on identical clear files to identify a scene.
    let namings: [(Naming, bool); 4] = [
        (|scene, haze| [format!("{scene}_{haze}_0.9"), format!("{scene}")], false),
        (|scene, haze| [(); 2].map(|()| format!("img_{scene}_{haze}")), false),
        (|scene, haze| [(); 2].map(|()| format!("{}_v{haze}", "x".repeat(scene + 1))), false),
        (|scene, haze| [(); 2].map(|()| format!("{}", 3 * scene + haze)), true),
    ];
    for (naming, copied) in namings {
        let directory = TestDirectory::new();
        for (scene, haze) in (0..30).flat_map(|scene| (0..3).map(move |haze| (scene, haze))) {
            let [hazy, clear] = naming(scene, haze);
            directory.write(format!("hazy/{hazy}.png"), scene.to_string());
            directory.write(format!("clear/{clear}.png"), format!("{scene} {}", if copied { 0 } else { haze }));
        }
        let mut training = find_pairs(&directory.path("")).unwrap().examples;
        let validation = split_holdout(&mut training);
        let scenes =
            |pairs: &[Example]| HashSet::<_>::from_iter(pairs.iter().map(|pair| std::fs::read(pair.path()).unwrap()));
        assert!(!validation.is_empty() && training.len() >= 75 && training.len() + validation.len() == 90);
        assert!(scenes(&training).is_disjoint(&scenes(&validation)), "{:?}", naming(0, 0));
    }
}

#[test]
fn identical_stems_are_paired_regardless_of_suffix() {
    let directory = TestDirectory::new();
    let names = ["01_GT", "sky-clear", "sunset", "sunset_haze", "walk-in"];
    let expected = names.map(|name| (format!("hazy/{name}.png"), format!("clear/{name}.png")));
    expected.iter().flat_map(|pair| [&pair.0, &pair.1]).for_each(|name| directory.write(name, ""));
    assert_eq!(list_pair_names(&directory), expected);
}

#[test]
fn find_pairs_excludes_dehazed_results() {
    let directory = TestDirectory::new();
    let names = ["clear/1.png", "hazy/1_1.png", "hazy/1_1.dehazed.png", "hazy/part-dehazed/1_1.png"];
    names.iter().for_each(|name| directory.write(name, ""));
    assert_eq!(list_pair_names(&directory), [("hazy/1_1.png".to_owned(), "clear/1.png".to_owned())]);
    assert_eq!(find_pairs(&directory.path("")).unwrap().format_warnings().len(), 2);
}

#[test]
fn unsupported_images_produce_one_warning_per_format() {
    let directory = TestDirectory::new();
    ["clear/2.psd", "notes.txt"].iter().for_each(|name| directory.write(name, ""));
    for find in [find_pairs, find_photos] {
        assert!(find(&directory.path("")).unwrap_err().to_string().contains("which is not supported"));
    }
    ["hazy/1.jpg", "clear/1.jpg", "clear/1.NEF", "clear/1.heic"].iter().for_each(|name| directory.write(name, ""));
    for (find, root) in [find_pairs, find_photos].into_iter().zip(["", "clear"]) {
        let mut scan = find(&directory.path(root)).unwrap();
        let [raw, psd] = scan.format_warnings().try_into().unwrap();
        assert_eq!(scan.examples.len(), 1);
        assert!(psd.contains("2.psd: excluded: this is an image format which is not supported"), "{psd}");
        assert!(raw.contains("1.NEF and 1 more: excluded: the same photo is there in another format"), "{raw}");
        scan.exclude_files(|path| path.ends_with("2.psd"));
        assert_eq!(scan.format_warnings(), [raw]);
    }
}

#[test]
fn find_photos_excludes_hazy_images_in_every_layout() {
    for [hazy, clear] in [["input/1.png", "target/1.png"], ["01_hazy.png", "01_GT.png"], ["IN/1.png", "GT/1.png"]] {
        let directory = TestDirectory::new();
        [hazy, clear].iter().for_each(|name| directory.write(name, ""));
        let scan = find_photos(&directory.path("")).unwrap();
        assert_eq!(scan.examples, [Example::Clear { photo: directory.path(clear), depth: None }]);
    }
}
