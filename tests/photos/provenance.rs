//! Tests of how `infer` treats an existing output.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use image::ImageFormat;
use serde_json::{Value, json};
use tnet_engine::model::Weights;

use crate::support::*;

fn write_other_photo(directory: &TestDirectory, name: &str) {
    directory.write(name, encode(generate_scene(32, 30), ImageFormat::Png));
}

fn rename(directory: &TestDirectory, source: &str, target: &str) {
    fs::rename(directory.path(source), directory.create_parents(target)).unwrap();
}

#[test]
fn result_of_another_input_is_kept_and_reported() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("card1/a.png");
    write_other_photo(&directory, "card2/a.png");
    directory.run_infer("card1 -o out/").assert_exit(0, "1 dehazed");
    let result = directory.read("out/a.png");
    for arguments in ["card2 -o out/", "card2/a.png -o out/", "card2 -o out/ --strength 2"] {
        directory.run_infer(arguments).assert_exit(1, "the result of another input");
    }
    assert_eq!(directory.read("out/a.png"), result);
    directory.run_infer("card1 -o out/").assert_exit(0, "0 dehazed, 1 skipped");
}

#[test]
fn unrecorded_or_edited_output_is_kept_and_reported() {
    let directory = TestDirectory::with_weights();
    ["in/a.png", "in/b.png"].iter().for_each(|name| _ = directory.write_photo(name));
    directory.write("out/a.png", b"existing");
    directory.run_infer("in -o out").assert_exit(1, "1 dehazed, 1 failed").assert_exit(1, "--overwrite");
    let mut edited = directory.read("out/b.png");
    edited[100] ^= 1;
    directory.write("out/b.png", &edited);
    for arguments in ["in -o out", "in -o out --strength 2"] {
        directory.run_infer(arguments).assert_exit(1, "0 dehazed, 2 failed").assert_exit(1, "was modified");
    }
    assert_eq!((directory.read("out/a.png"), directory.read("out/b.png")), (b"existing".to_vec(), edited));
    directory.run_infer("in -o out --overwrite").assert_exit(0, "2 dehazed");
    directory.run_infer("in -o out").assert_exit(0, "2 skipped");
}

#[test]
fn changed_setting_replaces_result_once() {
    let directory = TestDirectory::with_weights();
    directory.write("in/a.jpg", encode(generate_scene(40, 30), ImageFormat::Jpeg));
    let assert_replaced_once = |options: &str| {
        directory.run_infer(&format!("in -o out {options}")).assert_exit(0, "1 dehazed");
        directory.run_infer(&format!("in -o out {options} --threads 1")).assert_exit(0, "0 dehazed, 1 skipped");
        directory.run_infer(&format!("in -o expected --overwrite {options}")).assert_exit(0, "1 dehazed");
        assert_eq!(directory.read("out/a.jpg"), directory.read("expected/a.jpg"), "{options}");
    };
    for options in [
        "--strength 0.5",
        "--stages 1",
        "--quality 50",
        "--full-resolution",
        "--keep-brightness",
        "--normalise-exposure true",
    ] {
        assert_replaced_once("");
        assert_replaced_once(options);
    }
    assert_replaced_once("");
    for weights in [create_linear_weights(0.5), Weights { working_size: Some(16), ..create_linear_weights(0.5) }] {
        weights.save(&directory.path(".weights")).unwrap();
        assert_replaced_once("");
    }
}

#[cfg(unix)]
#[test]
fn changed_input_with_same_size_and_modification_time_replaces_result() {
    let directory = TestDirectory::with_weights();
    let mut photo = encode(generate_scene(40, 30), ImageFormat::Bmp);
    let results = [0, 255].map(|level| {
        photo[1000] = level;
        directory.write("in/a.bmp", &photo);
        let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30);
        File::open(directory.path("in/a.bmp")).unwrap().set_modified(modified).unwrap();
        directory.run_infer("in").assert_exit(0, "1 dehazed");
        directory.read("in-dehazed/a.bmp")
    });
    assert_ne!(results[0], results[1]);
}

#[test]
fn repeated_glob_with_changed_setting_replaces_result() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("a.png");
    directory.run_infer("a.png").assert_exit(0, "");
    directory.run_infer("a.dehazed.png a.png --strength 0").assert_exit(0, "1 dehazed");
    assert_eq!(decode(&directory.read("a.dehazed.png")).into_rgb8(), generate_scene(40, 30));
}

#[test]
fn copied_directories_resume_and_then_track_new_source_path() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("old/in/sub/a.png");
    directory.run_infer("old/in -o old/out").assert_exit(0, "1 dehazed");
    for name in directory.list_files("old") {
        directory.write(format!("new/{name}"), directory.read(format!("old/{name}")));
    }
    directory.write_photo("new/in/b.png");
    directory.run_infer("new/in -o new/out").assert_exit(0, "1 dehazed, 1 skipped");
    write_other_photo(&directory, "new/in/sub/a.png");
    directory.run_infer("new/in -o new/out").assert_exit(0, "1 dehazed, 1 skipped");
    assert_eq!(decode(&directory.read("new/out/sub/a.png")).width(), 32);
}

#[test]
fn output_directory_moved_beside_another_input_is_a_conflict() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("first/in/a.png");
    write_other_photo(&directory, "second/in/a.png");
    directory.run_infer("first/in -o first/out").assert_exit(0, "1 dehazed");
    rename(&directory, "first/out", "second/out");
    directory.run_infer("second/in -o second/out").assert_exit(1, "another input");
    rename(&directory, "first/in", "renamed");
    directory.run_infer("renamed -o second/out --strength 2").assert_exit(0, "1 dehazed");
}

#[test]
fn concurrent_shards_record_every_result() {
    let directory = TestDirectory::with_weights();
    (0..24).for_each(|index| _ = directory.write_photo(format!("in/{}/{index}.png", index % 2)));
    let children =
        [0, 1, 2].map(|shard| directory.create_infer_command(&format!("in -q --shard {shard}/3")).spawn().unwrap());
    assert!(children.map(|mut child| child.wait().unwrap().success()) == [true; 3]);
    directory.run_infer("in").assert_exit(0, "0 dehazed, 24 skipped");
}

#[test]
fn corrupt_record_is_a_conflict_and_unwritable_record_is_a_warning() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("in/a.png");
    directory.run_infer("in -o out").assert_exit(0, "1 dehazed");
    directory.write(format!("out/{}", directory.list_files("out")[0]), b"{");
    directory.run_infer("in -o out").assert_exit(1, "no provenance record");
    directory.write("blocked/.tnet-provenance", b"");
    directory.run_infer("in -o blocked").assert_exit(0, "record cannot be written");
}

#[test]
fn json_has_a_line_with_every_key_for_each_outcome() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("in/skipped.png");
    directory.run_infer("in -o out").assert_exit(0, "");
    ["in/conflict.png", "in/new.png", "out/conflict.png"].iter().for_each(|name| _ = directory.write_photo(name));
    directory.write("in/corrupt.png", b"corrupt");
    let output = directory.run_infer("in -o out --json").assert_exit(1, "1 dehazed, 1 skipped");
    let mut records: Vec<Value> = output.stdout_text().lines().map(|line| line.parse().unwrap()).collect();
    records.sort_by_key(|record| record["input"].to_string());
    records.push(directory.run_infer("missing.png --json").assert_exit(1, "missing.png").parse_json());
    let summarise = |record: &Value| {
        assert!(record["height"].is_u64() && record["device"].is_string() && record["network_ms"].is_f64());
        json!([record["input"], record["output"], record["width"], record["status"], record["error"].is_string()])
    };
    let expected = [
        json!(["in/conflict.png", null, 0, "failed", true]),
        json!(["in/corrupt.png", null, 0, "failed", true]),
        json!(["in/new.png", "out/new.png", 40, null, false]),
        json!(["in/skipped.png", "out/skipped.png", 40, "skipped", false]),
        json!(["missing.png", null, 0, "failed", true]),
    ];
    assert_eq!(Vec::from_iter(records.iter().map(summarise)), expected);
}
