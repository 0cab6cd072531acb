//! `train --init`, and the working size of weights that have lost their metadata.

use tnet_engine::model::{Initialisation, Variant, Weights};
use tnet_engine::train::Recipe;

use crate::common::TestDirectory;

const FINE_TUNE: &str = "train --data pairs --val pairs --batch 2 --device cpu --json";

/// Creates a directory with pairs, and with weights of K = 2 and working size 10 in `initial`.
fn create_directory() -> (TestDirectory, Weights) {
    let directory = TestDirectory::with_pairs();
    let variant = Variant { levels: 1, trunk_pairs: 1, ..Variant::default() };
    let weights = Weights::initialise(variant, Initialisation::Identity, 0);
    let weights = Weights { stages: Some(2), working_size: Some(10), ..weights };
    weights.save(&directory.path("initial")).unwrap();
    (directory, weights)
}

fn read_recipe(directory: &TestDirectory, run: &str) -> Recipe {
    Recipe::load(&directory.path(run).join("config.toml")).unwrap()
}

#[test]
fn fine_tuning_keeps_stages_and_working_size_unless_overridden() {
    let (directory, weights) = create_directory();
    Weights { stages: None, working_size: None, ..weights }.save(&directory.path("converted")).unwrap();
    directory.write("partial.toml", "base = 'gpu'\nschedule.lr = 1e-3");
    let cases = [
        ("initial", (2, Some(10), 5e-5)),
        ("initial --recipe gpu", (2, Some(10), 5e-5)),
        ("initial --recipe partial.toml", (2, Some(10), 1e-3)),
        ("initial --stages 1 --crop 8 --lr 0.01", (1, Some(8), 0.01)),
        ("initial --recipe paper --perceptual 0 --crop 8", (3, None, 1e-3)),
        ("converted --crop 8", (3, None, 5e-5)),
        ("converted --working-size 14", (3, Some(14), 5e-5)),
    ];
    for (index, (arguments, expected)) in cases.into_iter().enumerate() {
        // A job script repeats the same command to resume.
        for steps in [1, 2] {
            directory.run(&format!("{FINE_TUNE} --init {arguments} --steps {steps} --resume --out {index}"));
        }
        let last = Weights::load(&directory.path(format!("{index}/last.safetensors"))).unwrap();
        let recipe = read_recipe(&directory, &index.to_string());
        assert_eq!((last.stages.unwrap(), last.working_size, recipe.schedule.lr), expected, "{arguments}");
        assert!(recipe.phases.is_empty());
    }
}

#[test]
fn exposure_normalisation_is_kept_by_export_fine_tuning_and_resume() {
    let (directory, _) = create_directory();
    directory.run("export --weights initial --normalise-exposure true -o enabled.safetensors");
    for (initial, expected) in [("initial", false), ("enabled.safetensors", true)] {
        for steps in [1, 2] {
            directory.run(&format!("{FINE_TUNE} --init {initial} --steps {steps} --resume --out {expected}"));
        }
        directory.run(&format!("export --weights {expected}/last.safetensors --half -o {expected}.safetensors"));
        let info = directory.run(&format!("info {expected}.safetensors --json")).parse_json();
        assert_eq!(info["normalise_exposure"], expected);
    }
}

#[test]
fn frozen_batch_norm_keeps_running_statistics_and_trains_parameters() {
    let (directory, initial) = create_directory();
    let trainable_count = initial.build_architecture().unwrap().trainable_count();
    let (initial_parameters, initial_statistics) = initial.values.split_at(trainable_count);
    for is_frozen in [false, true] {
        directory.write("recipe.toml", format!("loss.freeze_batch_norm = {is_frozen}"));
        for steps in [1, 2] {
            let arguments = format!("--init initial --recipe recipe.toml --steps {steps} --resume --out {is_frozen}");
            directory.run(&format!("{FINE_TUNE} {arguments}"));
        }
        let last = Weights::load(&directory.path(format!("{is_frozen}/last.safetensors"))).unwrap();
        let (parameters, statistics) = last.values.split_at(trainable_count);
        assert!(last.values.iter().all(|value| value.is_finite()) && parameters != initial_parameters);
        assert_eq!(statistics == initial_statistics, is_frozen);
    }
}

#[test]
fn initial_weights_stay_best_until_training_improves_on_them() {
    let (directory, initial) = create_directory();
    let initial_psnr = directory.run("eval pairs --weights initial --device cpu --json").parse_json()["psnr"].as_f64();
    // Training on these pairs adds haze, which lowers the score.
    directory.write_pair("swapped/clear/0.png", "swapped/hazy/0.png", 0);
    let train = FINE_TUNE.replace("--data pairs", "--data swapped");
    for (run, arguments) in [("same-settings", ""), ("other-settings", "--stages 1 --crop 8")] {
        let output = directory.run(&format!("{train} --init initial {arguments} --lr 2e-3 --steps 10 --out {run}"));
        let summary = output.assert_contains("did not improve").parse_json();
        assert_eq!((summary["best_step"].as_u64(), summary["best_psnr"].as_f64()), (Some(0), initial_psnr));
        let best = Weights::load(&directory.path(run).join("best.safetensors")).unwrap();
        assert!(best.values == initial.values && (best.stages, best.working_size) == (Some(2), Some(10)));
    }
    let summary = directory.run(&format!("{FINE_TUNE} --init initial --steps 10 --out improved")).parse_json();
    assert!(summary["best_step"] == 10 && summary["best_psnr"].as_f64() > initial_psnr, "{summary}");
}

#[test]
fn fine_tuning_built_in_model_starts_from_its_score() {
    let directory = TestDirectory::with_pairs();
    let initial_psnr = directory.run("eval pairs --device cpu --json").parse_json()["psnr"].as_f64().unwrap();
    let output = directory.run(&format!("{FINE_TUNE} --init built-in --steps 1 --out run"));
    let summary = output.assert_contains("step 0: validation").assert_contains("crop 96, K = 1").parse_json();
    assert!(summary["best_psnr"].as_f64().unwrap() >= initial_psnr);
}

#[test]
fn working_size_option_restores_result_of_weights_without_metadata() {
    let (directory, weights) = create_directory();
    Weights { working_size: None, ..weights }.save(&directory.path("converted")).unwrap();
    let evaluate = |arguments: &str, expected_message: &str| {
        let output = directory.run(&format!("eval pairs --device cpu --json --weights {arguments}"));
        output.assert_contains(expected_message).parse_json()["psnr"].as_f64()
    };
    let expected = evaluate("initial", "K = 2, working size 10");
    assert_eq!(evaluate("converted --working-size 10", "working size 10"), expected);
    directory.run("export --weights converted --working-size 10 -o restored.safetensors");
    assert_eq!(evaluate("restored.safetensors", "working size 10"), expected);
    let full_resolution_psnr = evaluate("converted", "warning: the weights record no working size");
    assert_ne!(full_resolution_psnr, expected);
    assert_eq!(evaluate("initial --full-resolution", "warning: the model's working size is 10"), full_resolution_psnr);
    assert_eq!(directory.run("info converted --working-size 10 --json").parse_json()["working_size"], 10);
    for arguments in ["--working-size 0", "--working-size 32769", "--working-size 10 --full-resolution"] {
        directory.run_expecting(2, &format!("infer pairs/hazy {arguments}"));
    }
}
