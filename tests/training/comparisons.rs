//! `eval` with several methods, and its sheet.

use image::RgbImage;
use serde_json::Value;

use crate::common::TestDirectory;
use crate::support::create_scene;

const COMPARE: &str = "eval pairs --results pairs/exact --results =flat";

/// Creates six pairs, a method inside the set that returns the ground truth, and one that returns a red image.
fn create_directory() -> TestDirectory {
    let directory = TestDirectory::with_pairs();
    for seed in 0..6 {
        directory.write_image(&format!("pairs/exact/{seed}_1.png"), &create_scene(seed, 24, 18));
        directory.write_image(&format!("=flat/{seed}_1.png"), &RgbImage::from_pixel(24, 18, [255, 0, 0].into()));
    }
    directory
}

#[test]
fn each_method_has_scores_of_its_own_evaluation() {
    let directory = create_directory();
    let report =
        directory.run(&format!("{COMPARE} --weights built-in --device cpu --json --csv table.csv")).parse_json();
    let methods = report["methods"].as_array().unwrap();
    assert_eq!(Vec::from_iter(methods.iter().map(|method| &method["name"])), ["built-in", "pairs/exact", "=flat"]);
    assert_eq!((&methods[1]["psnr"], methods[1]["ciede2000"].as_f64()), (&Value::Null, Some(0.0)));
    std::fs::rename(directory.path("pairs/exact"), directory.path("exact")).unwrap();
    for (method, arguments) in methods.iter().zip(["--device cpu", "--results exact", "--results =flat"]) {
        let expected = directory.run(&format!("eval pairs {arguments} --json")).parse_json();
        for key in ["psnr", "ssim", "ciede2000", "input", "stages", "images", "folders"] {
            assert_eq!(Some(&method[key]), expected.get(key), "{key} of {arguments}");
        }
    }
    let table = String::from_utf8(directory.read("table.csv")).unwrap();
    let rows = Vec::from_iter(table.lines());
    assert_eq!((rows[0], rows.len()), ("name,psnr,ssim,input_psnr,input_ssim,ciede2000,input_ciede2000,method", 19));
    assert!(rows[7].starts_with("0_1.png,inf,1,") && rows[18].ends_with(",./=flat"), "{table}");
    directory.run_expecting(2, "eval pairs --results exact --stages 2");
}

#[test]
fn image_that_one_method_lacks_is_in_no_mean() {
    let directory = create_directory();
    std::fs::remove_file(directory.path("=flat/0_1.png")).unwrap();
    let output =
        directory.run_expecting(1, COMPARE).assert_contains("=flat has no prediction").assert_contains("1 of 6");
    let rows = Vec::from_iter(output.stdout_text().lines().map(|row| Vec::from_iter(row.split_whitespace())));
    assert_eq!(rows[0][..6], ["PSNR", "SSIM", "CIEDE2000", "mean", "of", "5"]);
    assert_eq!((rows.len(), &rows[2][..]), (4, &["inf", "1.0000", "0.000", "pairs/exact"][..]));
}

#[test]
fn sheet_has_column_for_each_method_and_replaces_no_input() {
    let directory = create_directory();
    directory.run(&format!("{COMPARE} --sheet sheet.png --sheet-rows 3"));
    let sheet = image::open(directory.path("sheet.png")).unwrap().into_rgb8();
    let [column_pitch, row_pitch] = [248, 74];
    assert_eq!(sheet.dimensions(), (4 * column_pitch + 8, 3 * row_pitch));
    let crop_panel = |column, row| {
        image::imageops::crop_imm(&sheet, 8 + column * column_pitch, 48 + row * row_pitch, 24, 18).to_image()
    };
    for row in 0..3 {
        let seed = 2 * row;
        let expected = [
            format!("pairs/hazy/{seed}_1"),
            format!("pairs/exact/{seed}_1"),
            format!("=flat/{seed}_1"),
            format!("pairs/clear/{seed}"),
        ];
        for (column, name) in (0..).zip(expected) {
            assert!(
                crop_panel(column, row) == image::open(directory.path(format!("{name}.png"))).unwrap().into_rgb8(),
                "{name}"
            );
        }
    }
    directory.run_expecting(1, &format!("{COMPARE} --sheet sheet.png")).assert_contains("--overwrite");
    directory.run(&format!("{COMPARE} --sheet sheet.png --overwrite"));
    for input in ["pairs/clear/0.png", "./=flat/5_1.png"] {
        directory
            .run_expecting(1, &format!("{COMPARE} --sheet {input} --overwrite"))
            .assert_contains("never overwritten");
    }
    directory.run_expecting(2, &format!("{COMPARE} --sheet sheet.pdf"));
}
