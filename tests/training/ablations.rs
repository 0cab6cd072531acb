//! The paper's tables.

use std::collections::BTreeSet;
use std::path::Path;

use tnet_engine::model::Weights;
use tnet_engine::train::{ABLATION_TABLES, Recipe};

use crate::common::TestDirectory;

#[test]
fn rows_match_recipe_files_and_are_distinct() {
    let recipe_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("recipes/ablations");
    let paper = Recipe::load(Path::new("paper")).unwrap();
    let mut distinct = BTreeSet::new();
    for row in ABLATION_TABLES.iter().flat_map(|table| table.rows) {
        let recipe = row.build_recipe(&paper).unwrap();
        assert_eq!(recipe, Recipe::load(&recipe_directory.join(format!("{}.toml", row.name))).unwrap());
        distinct.insert(recipe.to_toml().unwrap());
    }
    assert_eq!([distinct.len(), recipe_directory.read_dir().unwrap().count()], [15; 2]);
}

#[test]
fn ablate_trains_scores_and_resumes_each_row() {
    let directory = TestDirectory::with_pairs();
    let ablate = "ablate --data pairs --test pairs --tables 3 --perceptual 0 --steps 1 --crop 16 --batch 2 --device cpu --out tables";
    let report = directory.run(&format!("{ablate} --json")).parse_json();
    let rows = report["tables"][0]["rows"].as_array().unwrap();
    assert!(rows.iter().map(|row| &row["stages"]).eq([1, 2, 3].iter()));
    assert_eq!(Weights::load(&directory.path("tables/k2/best.safetensors")).unwrap().stages, Some(2));
    let eval_report = directory.run("eval pairs --weights tables/k2/best.safetensors --device cpu --json").parse_json();
    assert_eq!(rows[1]["psnr"], eval_report["psnr"]);
    let resumed = directory.run(ablate).assert_contains("resuming after step 1");
    assert!(
        resumed.stdout_text().contains("Table III")
            && resumed.stdout_text().contains(&format!("{:.2}", eval_report["psnr"].as_f64().unwrap()))
    );
}

#[test]
fn ablate_excludes_test_set_from_training() {
    let directory = TestDirectory::new();
    for (split, count) in [("train", 3), ("test", 1), ("`custom`", 2)] {
        for index in 0..count {
            directory.write_pair(
                &format!("set/{split}/hazy/{index}.png"),
                &format!("set/{split}/gt/{index}.png"),
                index,
            );
        }
    }
    let ablate = "ablate --data set --val set --tables 3 --perceptual 0 --steps 1 --crop 16 --batch 2 --device cpu";
    let output =
        directory.run(&format!("{ablate} --test set/`custom` --out a")).assert_contains("training on 3 images");
    assert!(output.stdout_text().contains("Scored on 2 pairs in `` set/`custom` `` ("), "{}", output.stdout_text());
    assert!(directory.run(&format!("{ablate} --out b")).stdout_text().contains("Scored on 1 pair in `set` ("));
}
