//! Tests of `--input-list`.

use crate::support::*;

fn encode_utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn list_in_any_encoding_gives_same_relative_paths() {
    let directory = TestDirectory::with_weights();
    let expected = ["day 1/é.png", "day2/é.png"];
    expected.iter().for_each(|name| _ = directory.write_photo(name));
    let windows = "day 1/é.png\r\nday2/é.png\r\n";
    let lists = [
        ("plain", "day 1/é.png\nday2/é.png".into()),
        ("bom", format!("\u{feff}{windows}").into()),
        ("utf16le", encode_utf16(windows, u16::to_le_bytes)),
        ("utf16be", encode_utf16(windows, u16::to_be_bytes)),
        ("blank", "\n \r\n./day 1/é.png \r\r\"day2/é.png\"\n\n".into()),
        ("repeated", format!("{windows}\u{feff}day2\n{}", directory.path(expected[0]).display()).into()),
    ];
    for (name, list) in lists {
        directory.write("list.txt", &list);
        directory.run_infer(&format!("--input-list list.txt -o {name}")).assert_exit(0, "2 dehazed in");
        assert_eq!(directory.list_files_except_weights(name), expected, "{name}");
        directory.run_infer_with_stdin(&format!("--input-list - -o {name}"), &list).assert_exit(0, "2 skipped");
    }
    directory.run_infer("--input-list list.txt").assert_exit(0, "2 dehazed in");
    assert_eq!(directory.read("day2/é.dehazed.png"), directory.read("plain/day2/é.png"));
}

#[cfg(unix)]
#[test]
fn paths_outside_current_directory_have_distinct_outputs_inside_output_directory() {
    let (directory, other) = (TestDirectory::with_weights(), TestDirectory::new());
    let other_name = other.root().file_name().unwrap().display();
    directory.write_photo(format!("{other_name}/a.png"));
    other.write_photo("a.png");
    let absolute = other.path("a.png").display().to_string();
    directory.write("list.txt", format!("{other_name}/a.png\n../{other_name}/a.png\n{absolute}\n"));
    directory.run_infer("--input-list list.txt -o out --haze-map maps").assert_exit(0, "3 dehazed");
    let expected = [format!("{other_name}/a.png"), format!("_parent/{other_name}/a.png"), format!("_root{absolute}")];
    assert_eq!(directory.list_files_except_weights("out"), expected);
    assert_eq!(directory.list_files_except_weights("maps"), expected.map(|name| name + ".haze.png"));
    assert_eq!(other.list_files(""), ["a.png"]);
}

#[test]
fn invalid_list_or_entry_is_reported() {
    let directory = TestDirectory::with_weights();
    let photo = directory.write_photo("a.png");
    let cases: [(&[u8], _, _, _); 7] = [
        (b"missing.png\na.png", "-o out", 1, "1 dehazed, 1 failed"),
        (b"-", "-o out", 1, "current directory"),
        (b"a.png", "-o . --overwrite", 1, "never overwritten"),
        (b"a.png", "-o b.png", 2, "need a directory"),
        (b"\r\n", "-o out", 1, "no paths"),
        (b"\xff\xfea", "-o out", 1, "UTF-16"),
        (&photo, "-o out", 1, "one path per line"),
    ];
    for (list, options, exit_code, message) in cases {
        directory.run_infer_with_stdin(&format!("--input-list - {options}"), list).assert_exit(exit_code, message);
    }
    assert_eq!(directory.read("a.png"), photo);
}
