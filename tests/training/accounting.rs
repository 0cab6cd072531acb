//! Which images of a data set are paired, trained on, held out and scored.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use tnet_engine::data::{Example, Split, find_pairs, find_photos, split_holdout};
use tnet_engine::random::Random;

use crate::common::TestDirectory;
use crate::layouts::list_pair_names;
use crate::support::create_scene;

fn create_empty_files(names: impl IntoIterator<Item = impl AsRef<Path>>) -> TestDirectory {
    let directory = TestDirectory::new();
    names.into_iter().for_each(|name| directory.write(name, ""));
    directory
}

fn create_pair_example(name: &str) -> Example {
    let [hazy, clear] = ["hazy", "clear"].map(|kind| PathBuf::from(format!("set/{kind}/{name}.png")));
    Example::Pair { hazy, clear }
}

#[test]
fn mirrored_tree_with_random_missing_files_pairs_only_equal_paths() {
    let scenes = ["", "park/", "park/east/", "street/", "target/", "input/", "lens test/"];
    for seed in 0..40 {
        let mut random = Random::new(&[seed]);
        let (mut names, mut expected, mut unpaired_count) = (Vec::new(), Vec::new(), 0);
        for scene in scenes {
            // Any clear directory but `street` may be missing.
            let has_directory = [true, scene == "street/" || random.sample_bernoulli(0.8)];
            for number in 0..3 {
                let paths = ["hazy", "clear"].map(|kind| format!("{kind}/{scene}{number}.png"));
                let is_anchor = scene == "street/" && number == 0;
                let exists = has_directory.map(|exists| is_anchor || (exists && random.sample_bernoulli(0.7)));
                names.extend(paths.iter().zip(exists).filter(|(_, exists)| *exists).map(|(path, _)| path.clone()));
                match exists {
                    [true, true] => expected.push(paths.into()),
                    [true, false] => unpaired_count += 1,
                    _ => {}
                }
            }
        }
        let directory = create_empty_files(&names);
        expected.sort();
        assert_eq!(list_pair_names(&directory), expected, "{names:?}");
        let scan = find_pairs(directory.root()).unwrap();
        assert_eq!(scan.unpaired.len(), unpaired_count, "{names:?}");
        assert_eq!(2 * scan.examples.len() + scan.list_exclusions().count(), names.len());
    }
}

#[test]
fn hazy_image_without_ground_truth_is_not_paired_with_shorter_stem() {
    let directory = create_empty_files(["hazy/a.png", "hazy/a_1.png", "hazy/a_2.png", "clear/a.png", "clear/a_1.png"]);
    let scan = find_pairs(directory.root()).unwrap();
    assert_eq!((scan.examples.len(), &scan.unpaired[0].0), (2, &directory.path("hazy/a_2.png")));
}

#[test]
fn qualified_and_nested_directories_are_paired() {
    let layouts: [&[(&str, &str)]; 7] = [
        &[("synthetic/part1/25_0.8_0.04.jpg", "original/25.jpg"), ("synthetic/part2/39_1_0.2.jpg", "original/39.jpg")],
        &[("hazy/1.png", "clear/1.png"), ("hazy_dense/1.png", "clear/1.png")],
        &[("test_hazy/1.png", "test_gt/1.png"), ("train_hazy/1.png", "train_gt/1.png")],
        &[("hazy/1.png", "clear/1.png"), ("hazy/target/2.png", "clear/2.png")],
        &[("hazy/b1/park/1.png", "clear/park/1.png"), ("hazy/b1/street/1.png", "clear/street/1.png")],
        &[("hazy/1_1.png", "clear/part1/1.png"), ("hazy/2_1.png", "clear/part2/2.png")],
        &[("input/haze/hazy/1.png", "input/haze/gt/1.png")],
    ];
    for pairs in layouts {
        let directory = create_empty_files(pairs.iter().flat_map(|pair| [pair.0, pair.1]));
        let expected = Vec::from_iter(pairs.iter().map(|&(hazy, clear)| (hazy.to_owned(), clear.to_owned())));
        assert_eq!(list_pair_names(&directory), expected);
    }
}

#[test]
fn holdout_of_camera_names_is_one_pair_in_twenty() {
    let namings: [fn(usize) -> String; 7] = [
        |index| format!("PXL_2024051{}_{index:06}", index / 290),
        |index| format!("20240511_12{:02}{:02}", index / 60, index % 60),
        |index| format!("cam1_{index:04}"),
        |index| format!("day{}_{}", index / 100, index % 100),
        |index| format!("2024-05-11_12.{index:03}"),
        |index| format!("scene{}/{}", index / 2, index % 2),
        |index| format!("IMG_{index:04}"),
    ];
    for naming in namings {
        let mut training = Vec::from_iter((0..300).map(|index| create_pair_example(&naming(index))));
        let validation = split_holdout(&mut training);
        assert_eq!((training.len(), validation.len()), (285, 15), "{}", naming(0));
    }
}

#[test]
fn holdout_of_small_set_keeps_all_haze_parameters_of_a_scene_together() {
    let names =
        (0..3).flat_map(|scene| (0..35).map(move |haze| format!("{scene:04}_{}_0.{haze}", ["1", "0.85"][haze % 2])));
    let mut training = Vec::from_iter(names.map(|name| create_pair_example(&name)));
    let validation = split_holdout(&mut training);
    let scenes: HashSet<_> = validation.iter().map(|pair| pair.path().to_str().unwrap()[..13].to_owned()).collect();
    assert_eq!((training.len(), validation.len(), scenes.len()), (70, 35, 1));
}

#[test]
fn directory_is_a_split_only_with_data_set_terms_or_a_sibling_split() {
    let (train, validation, test) = (Some(Split::Train), Some(Split::Validation), Some(Split::Test));
    let sets: [&[(&str, Option<Split>)]; 4] = [
        &[("2024 Val Gardena", None), ("lens test", None), ("train-station", None), ("test_drive", None)],
        &[("ITS_train", train), ("SOTS", test), ("Validation Set", validation), ("test_indoor", test)],
        &[("city_train", train), ("city_val", validation), ("lens_test", None)],
        &[("train", train), ("test_real", test), ("Val Gardena", None)],
    ];
    for set in sets {
        let examples = Vec::from_iter(set.iter().map(|(name, _)| create_pair_example(&format!("{name}/1"))));
        assert_eq!(Split::classify_examples(Path::new("set"), &examples), Vec::from_iter(set.iter().map(|row| row.1)));
    }
}

#[test]
fn find_photos_excludes_dehazed_results_and_synthetic_haze() {
    let directory =
        create_empty_files(["original/1.jpg", "original/1.dehazed.jpg", "trip-dehazed/2.jpg", "synthetic/1_1.jpg"]);
    let scan = find_photos(directory.root()).unwrap();
    assert_eq!(scan.examples, [Example::Clear { photo: directory.path("original/1.jpg"), depth: None }]);
    assert_eq!(scan.list_exclusions().count(), 3);
}

#[test]
fn eval_with_omitted_hazy_image_fails_and_gives_its_reason() {
    let cases = [
        ("hazy/7.gif", "GIF89a", 1),
        ("hazy/7.ppm", "P6 1 1 255 abc", 1),
        ("hazy/7", "GIF89a", 1),
        ("foggy_night/0.png", "", 1),
        ("IN2/0.png", "", 1),
        ("more/degraded/9.png", "", 1),
        ("hazy/depth/0.png", "", 1),
        ("hazy/0_1.nef", "", 0),
        ("preview.png", "", 0),
        ("trans/0.png", "", 0),
    ];
    for (name, contents, unscored_count) in cases {
        let directory = TestDirectory::with_pairs();
        directory.write(format!("pairs/{name}"), contents);
        (0..6).for_each(|seed| directory.write_image(&format!("results/{seed}_1.png"), &create_scene(9, 24, 18)));
        let report = directory.run_expecting(unscored_count, "eval pairs --results results --json").parse_json();
        assert_eq!((&report["count"], &report["unscored"]), (&6.into(), &unscored_count.into()), "{name}");
        let [exclusion] = &report["excluded"].as_array().unwrap()[..] else { panic!("{report}") };
        assert!(exclusion["name"] == name && exclusion["reason"].is_string(), "{report}");
    }
}

#[test]
fn eval_does_not_score_prediction_of_another_scene() {
    let directory = TestDirectory::new();
    for (name, prediction) in [("park/1", "park/1"), ("park/2", "street/2"), ("street/1", "street/1")] {
        directory.write_pair(&format!("set/hazy/{name}.png"), &format!("set/gt/{name}.png"), 0);
        directory.write_image(&format!("results/{prediction}.png"), &create_scene(1, 24, 18));
    }
    let report = directory.run_expecting(1, "eval set --results results --json").parse_json();
    assert_eq!((&report["count"], &report["unscored"]), (&2.into(), &1.into()));
}
