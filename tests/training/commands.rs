//! `eval` and `synth`.

use image::{ImageBuffer, Rgb, RgbImage};
use tnet_engine::metrics::{Score, SsimVariant};
use tnet_engine::model::{Initialisation, Variant, Weights};

use crate::common::TestDirectory;
use crate::support::{add_haze, create_scene};

#[test]
fn eval_reports_per_image_and_mean_scores_of_result_files() {
    let directory = TestDirectory::with_pairs();
    directory.write_pair("pairs/hazy/=sum.png", "pairs/clear/=sum.png", 6);
    let stems = ["0_1", "1_1", "2_1", "3_1", "4_1", "5_1", "=sum"];
    stems.iter().for_each(|stem| directory.write_image(&format!("predictions/{stem}.BMP"), &create_scene(50, 24, 18)));
    let report = directory.run("eval pairs --results predictions --ssim gaussian --json --csv table.csv").parse_json();
    let ground_truths = (0..7).map(|seed| create_scene(seed, 24, 18));
    let scores: Vec<_> = ground_truths
        .clone()
        .map(|ground_truth| Score::compute(&create_scene(50, 24, 18), &ground_truth, SsimVariant::Gaussian))
        .collect();
    let inputs = ground_truths
        .map(|ground_truth| Score::compute(&add_haze(&ground_truth), &ground_truth, SsimVariant::Gaussian));
    assert_eq!((&report["count"], &report["ssim_convention"]), (&7.into(), &"gaussian".into()));
    assert_eq!(report["psnr"], scores.iter().map(|score| score.psnr).sum::<f64>() / 7.0);
    assert_eq!(report["input"]["ssim"].as_f64(), Score::mean(inputs).unwrap().ssim);
    assert_eq!(
        (&report["images"][2]["name"], report["images"][2]["ssim"].as_f64()),
        (&"2_1.png".into(), scores[2].ssim)
    );
    let table = String::from_utf8(directory.read("table.csv")).unwrap();
    assert!(
        table.starts_with("name,psnr,ssim,") && table.contains(&format!("\n./=sum.png,{},", scores[6].psnr)),
        "{table}"
    );
    directory
        .run_expecting(1, "eval pairs --results predictions --csv pairs/clear/0.png")
        .assert_contains("will not be replaced");

    std::fs::remove_file(directory.path("predictions/0_1.BMP")).unwrap();
    directory.write_image("predictions/1_1.BMP", &create_scene(0, 9, 9));
    directory.write_image("predictions/2_1.png", &create_scene(0, 24, 18));
    let output = directory
        .run_expecting(1, "eval pairs --results predictions --json")
        .assert_contains("0_1.png")
        .assert_contains("9x9")
        .assert_contains("ambiguous");
    assert_eq!((&output.parse_json()["count"], &output.parse_json()["unscored"]), (&4.into(), &3.into()));
}

#[test]
fn eval_matches_results_with_same_stem_by_split() {
    let directory = TestDirectory::new();
    for (split, seed) in [("test", 0), ("train", 1)] {
        directory.write_pair(&format!("set/{split}/hazy/1.png"), &format!("set/{split}/gt/1.png"), seed);
        directory.write_image(&format!("nested/{split}/1.png"), &add_haze(&create_scene(seed, 24, 18)));
    }
    let report = directory.run("eval set --results nested --json").parse_json();
    assert_eq!((&report["psnr"], report["folders"].as_array().unwrap().len()), (&report["input"]["psnr"], 2));
    directory.run_expecting(1, "eval set --results nested/test").assert_contains("ambiguous");
}

#[test]
fn eval_of_model_equals_eval_of_infer_output() {
    let directory = TestDirectory::with_pairs();
    let variant = Variant { levels: 1, trunk_pairs: 1, ..Variant::default() };
    for (name, working_size) in [("full-resolution", None), ("downscaled", Some(10))] {
        Weights { working_size, ..Weights::initialise(variant, Initialisation::Uniform, 0) }
            .save(&directory.path(name))
            .unwrap();
        let model = format!("--weights {name} --stages 2 --device cpu");
        directory.run(&format!("infer pairs/hazy {model} -o {name}-results"));
        let written = directory.run(&format!("eval pairs --results {name}-results --json")).parse_json();
        let [bytes, floats] =
            ["", "--unclamped"].map(|flag| directory.run(&format!("eval pairs {model} {flag} --json")).parse_json());
        assert_eq!((&bytes["psnr"], &bytes["ssim"]), (&written["psnr"], &written["ssim"]));
        assert_eq!(bytes["stages"][1]["psnr"], bytes["psnr"]);
        assert_ne!(bytes["stages"][0]["psnr"], bytes["psnr"]);
        assert_ne!(floats["psnr"], bytes["psnr"]);
    }
}

#[test]
fn unscaled_data_in_16_bit_files_is_read_like_its_8_bit_equivalent() {
    let directory = TestDirectory::new();
    // The ground truth and the prediction would fit in a smaller range than the hazy image needs.
    let create_dark_scene =
        |seed| RgbImage::from_vec(24, 18, create_scene(seed, 24, 18).iter().map(|value| value / 5).collect()).unwrap();
    let images = [
        ("set/hazy", add_haze(&create_dark_scene(0))),
        ("set/clear", create_dark_scene(0)),
        ("results", create_dark_scene(1)),
    ];
    let mut outputs = Vec::new();
    for max_code in [255u32, 1023, 4095, 16383, 65535] {
        for (name, image) in &images {
            let samples = image.iter().map(|&value| ((u32::from(value) * max_code + 127) / 255) as u16).collect();
            let widened = ImageBuffer::<Rgb<u16>, Vec<u16>>::from_vec(24, 18, samples).unwrap();
            widened.save(directory.create_parents(format!("{name}/0.png"))).unwrap();
        }
        directory.run("synth set/hazy -o synthetic --overwrite");
        outputs
            .push((directory.run("eval set --results results --json").stdout, directory.read("synthetic/hazy/0.png")));
    }
    images.iter().for_each(|(name, image)| directory.write_image(&format!("{name}/0.png"), image));
    directory.run("synth set/hazy -o synthetic --overwrite");
    let expected = (directory.run("eval set --results results --json").stdout, directory.read("synthetic/hazy/0.png"));
    assert_eq!(outputs.iter().position(|output| *output != expected), None);
}

#[test]
fn synth_writes_pairs_without_overwriting_files() {
    let directory = TestDirectory::new();
    for name in ["set/clear/a.png", "set/clear/a.bmp", "set/clear/b/c.1.png", "set/depth/b/c.1.png"] {
        directory.write_image(name, &create_scene(0, 24, 18));
    }
    assert_eq!(directory.run("synth set -o set/synthetic --json").parse_json()["written"], 3);
    assert_eq!(directory.run("eval set/synthetic --results set/synthetic/hazy --json").parse_json()["count"], 3);
    let first_output = directory.read("set/synthetic/hazy/b/c.1.png");
    let second_report = directory.run("synth set -o set/synthetic --seed 1 --json").parse_json();
    assert_eq!((&second_report["written"], &second_report["skipped"]), (&0.into(), &3.into()));
    std::fs::remove_file(directory.path("set/synthetic/hazy/b/c.1.png")).unwrap();
    directory.write("set/clear/corrupt.png", "");
    directory.run_expecting(1, "synth set -o set/synthetic").assert_contains("corrupt.png");
    assert!(directory.read("set/synthetic/hazy/b/c.1.png") == first_output);
    for input in ["set", "set/clear"] {
        directory.run_expecting(1, &format!("synth {input} -o set --overwrite")).assert_contains("among the photos");
    }
}

#[test]
fn eval_accepts_results_inside_data_set_and_overwrites_only_its_own_csv() {
    let directory = TestDirectory::new();
    directory.write_pair("set/hazy/01_hazy.png", "set/GT/01_GT.png", 0);
    directory.write_image("set/predictions/01_hazy.png", &create_scene(1, 24, 18));
    let eval = "eval set --results ./set/predictions --quiet --csv";
    for _ in 0..2 {
        assert_eq!(directory.run(&format!("{eval} scores.csv")).stderr, "");
    }
    directory.write("log.csv", "step,loss\n");
    for other in ["log.csv", "set"] {
        directory.run_expecting(1, &format!("{eval} {other}")).assert_contains("will not be replaced");
    }
}

#[cfg(unix)]
#[test]
fn eval_accepts_results_linked_into_data_set() {
    let directory = TestDirectory::new();
    directory.write_pair("set/hazy/0.png", "set/clear/0.png", 0);
    directory.write_image("external/0.png", &create_scene(1, 24, 18));
    std::os::unix::fs::symlink("../external", directory.path("set/linked")).unwrap();
    assert_eq!(directory.run("eval set --results set/linked --quiet").stderr, "");
}

#[cfg(unix)]
#[test]
fn file_name_with_newline_occupies_one_report_row() {
    let directory = TestDirectory::new();
    directory.write_pair("set/hazy/a\n99.0.png", "set/gt/a\n99.0.png", 0);
    assert!(directory.run("eval set --results set/hazy").stdout_text().contains("a\u{fffd}99.0.png"));
}

#[test]
fn synth_output_pairs_despite_ground_truth_names_in_input() {
    let directory = TestDirectory::new();
    for name in ["set/GT/a.png", "set/indoor/target/b.png", "set/c_GT.png"] {
        directory.write_image(name, &create_scene(0, 24, 18));
    }
    directory.run("synth set -o synthetic");
    assert_eq!(directory.run("eval synthetic --results synthetic/hazy --json").parse_json()["count"], 3);
}

#[test]
fn scenes_with_same_file_name_are_matched_by_directory() {
    let directory = TestDirectory::new();
    for seed in 0..5 {
        directory.write_pair(&format!("set/hazy/s{seed}/0.png"), &format!("set/gt/s{seed}/0.png"), seed);
        directory.write_image(&format!("predictions/s{seed}/0.png"), &create_scene(seed, 24, 18));
        directory.write_image(&format!("set/hazy/s{seed}/@eaDir/0.png"), &create_scene(9, 8, 8));
    }
    let report = directory.run("eval set --results predictions --json").parse_json();
    assert!(report["images"].as_array().unwrap().iter().all(|image| image["psnr"].is_null()), "{report}");
    assert_eq!(report["count"], 5);
}

#[test]
fn eval_and_synth_reject_photo_above_memory_limit() {
    let directory = TestDirectory::with_pairs();
    for kind in ["hazy", "clear"] {
        directory.write_image(&format!("pairs/{kind}/big.png"), &create_scene(0, 400, 300));
    }
    let output = directory
        .run_expecting(1, "eval pairs --results pairs/hazy --memory 1MB --json")
        .assert_contains("big.png: this needs");
    assert_eq!(output.parse_json()["count"], 6);
    let output = directory
        .run_expecting(1, "synth pairs/clear -o synthetic --memory 1MB --json")
        .assert_contains("big.png: this needs");
    assert_eq!(output.parse_json()["written"], 6);
}
