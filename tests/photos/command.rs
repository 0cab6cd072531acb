//! Tests of `infer` on a single photo.

use image::ImageFormat;

use crate::support::*;

#[test]
fn default_output_is_next_to_input_in_detected_format() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("really.a.png.JPG");
    let output = directory.run_infer("really.a.png.JPG").assert_exit(0, "device: cpu");
    assert_eq!(output.stdout, b"really.a.png.dehazed.JPG\n");
    let result = directory.read("really.a.png.dehazed.JPG");
    assert_eq!(image::guess_format(&result).unwrap(), ImageFormat::Png);
    assert_eq!(decode(&result).into_rgb8(), create_default_dehazer().dehaze_rgb8(&generate_scene(40, 30)).unwrap());
}

#[test]
fn output_extension_selects_format() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("a.png");
    for arguments in ["a.png -o new/b.jpg", "a.png -o c.jpg --quality 30", "a.png -o directory/", "a.png --format tif"]
    {
        directory.run_infer(arguments).assert_exit(0, "");
    }
    assert_eq!(
        directory.list_files_except_weights(""),
        ["a.dehazed.tif", "a.png", "c.jpg", "directory/a.png", "new/b.jpg"]
    );
    assert_eq!(image::guess_format(&directory.read("new/b.jpg")).unwrap(), ImageFormat::Jpeg);
    assert!(directory.read("c.jpg").len() < directory.read("new/b.jpg").len());
}

#[test]
fn overwrite_requires_flag_and_never_replaces_input() {
    let directory = TestDirectory::with_weights();
    let photo = directory.write_photo("a.png");
    directory.write("a.dehazed.png", b"existing");
    directory.run_infer("a.png").assert_exit(1, "--overwrite");
    directory.run_infer("a.png -o b.png --compare a.dehazed.png").assert_exit(1, "--overwrite");
    assert_eq!(directory.read("a.dehazed.png"), b"existing");
    for output in ["-o a.png", "-o ./a.png", "-o .", "-o nowhere/../a.png", "--compare a.png"] {
        directory.run_infer(&format!("a.png --overwrite {output}")).assert_exit(1, "an input is never overwritten");
    }
    directory.run_infer("a.png --overwrite").assert_exit(0, "");
    assert_eq!(directory.read("a.png"), photo);
    assert_eq!(decode(&directory.read("a.dehazed.png")).width(), 40);
}

#[test]
fn invalid_usage_exits_with_2_and_writes_nothing() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("in/a.png");
    let cases = [
        ("in/a.png -o b.gif", "must end in"),
        ("in/a.png --strength -1", "strength"),
        ("in/a.png --strength NaN", "strength"),
        ("in/a.png --quality 0", "quality"),
        ("in/a.png -o - --json", "--json"),
        ("in -o -", "one photo"),
        ("in -o b.png", "need a directory"),
        ("in -o in", "would replace"),
        ("in --compare c.png", "one photo"),
        ("in --shard 4/3", "I/N"),
    ];
    for (arguments, message) in cases {
        directory.run_infer(arguments).assert_exit(2, message);
    }
    directory.run_infer("missing.png").assert_exit(1, "missing.png");
    directory.run_infer("in/a.png --memory 1KB").assert_exit(1, "--memory");
    assert_eq!(directory.list_files_except_weights(""), ["in/a.png"]);
}

#[test]
fn piped_output_matches_file_output() {
    let directory = TestDirectory::with_weights();
    let photo = directory.write_photo("a.png");
    directory.run_infer("a.png -o b.png").assert_exit(0, "");
    directory.run_infer_with_stdin("- -o c.png", &photo).assert_exit(0, "");
    assert_eq!(directory.read("c.png"), directory.read("b.png"));
    for arguments in ["-", "- -o -", "a.png -o -"] {
        assert_eq!(
            directory.run_infer_with_stdin(arguments, &photo).assert_exit(0, "").stdout,
            directory.read("b.png"),
            "{arguments}"
        );
    }
    assert!(
        directory
            .run_infer_with_stdin("-", &photo[..100])
            .assert_exit(1, "standard input: the file is corrupt")
            .stdout
            .is_empty()
    );
}

#[test]
fn closed_stdout_succeeds_and_does_not_stop_directory_run() {
    let directory = TestDirectory::with_weights();
    ["in/a.png", "in/b.png"].iter().for_each(|name| _ = directory.write_photo(name));
    for arguments in ["in/a.png -o - -q", "in --json -q"] {
        let (_, writer) = std::io::pipe().unwrap();
        assert!(directory.create_infer_command(arguments).stdout(writer).status().unwrap().success());
    }
    assert_eq!(directory.list_files_except_weights("in-dehazed"), ["a.png", "b.png"]);
}

#[test]
fn json_output_describes_result() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("a.png");
    let output = directory.run_infer("a.png --json --quiet").assert_exit(0, "");
    let mut record: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(record.as_object_mut().unwrap().remove("network_ms").unwrap().as_f64().unwrap() > 0.0);
    let expected =
        serde_json::json!({"input": "a.png", "output": "a.dehazed.png", "width": 40, "height": 30, "device": "cpu"});
    assert_eq!((record, &output.stderr[..]), (expected, ""));
}

#[test]
fn comparison_image_contains_input_and_every_stage() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("a.png");
    directory.run_infer("a.png --compare c.png --stages 3").assert_exit(0, "");
    let comparison = decode(&directory.read("c.png")).into_rgb8();
    let count_matching_rows = |panel: &[u8]| comparison.windows(120).filter(|row| *row == &panel[..120]).count();
    assert_eq!(count_matching_rows(&generate_scene(40, 30)), 1);
    let stage_results = [1, 2, 3].map(|stage| {
        directory.run_infer(&format!("a.png --stages {stage} -o {stage}.png")).assert_exit(0, "");
        decode(&directory.read(format!("{stage}.png"))).into_bytes()
    });
    for result in &stage_results {
        let equal_count = stage_results.iter().filter(|other| other[..120] == result[..120]).count();
        assert_eq!(count_matching_rows(result), equal_count);
    }
}

#[test]
fn library_output_matches_command_output() {
    let directory = TestDirectory::with_weights();
    directory.write_photo("a.png");
    directory.run_infer("a.png -o b.jpg").assert_exit(0, "");
    let report = create_default_dehazer().dehaze_file(directory.path("a.png"), directory.path("c.jpg")).unwrap();
    assert_eq!((report.width, report.height, directory.read("c.jpg")), (40, 30, directory.read("b.jpg")));
    assert!(create_default_dehazer().dehaze_file(directory.path("a.png"), directory.path("c.jpg")).is_err());
}

#[cfg(unix)]
#[test]
fn output_inherits_private_permissions_of_input() {
    use std::os::unix::fs::PermissionsExt;
    let directory = TestDirectory::with_weights();
    directory.write_photo("a.png");
    std::fs::set_permissions(directory.path("a.png"), PermissionsExt::from_mode(0o400)).unwrap();
    directory.run_infer("a.png").assert_exit(0, "");
    assert_eq!(directory.path("a.dehazed.png").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
