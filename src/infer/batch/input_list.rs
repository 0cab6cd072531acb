//! Reads a manifest of input paths, and maps each to a path below the output directory.

use std::io::Read;
use std::path::{Component, Path, PathBuf};

use bytesize::ByteSize;

use super::request::is_pipe;
use crate::{Error, FileContext, Result};

/// Enough for two million paths of typical length.
const MAX_LIST_BYTES: u64 = 256 << 20;
/// The directory names that replace a leading `..` and the root in an output path.
const PARENT_NAME: &str = "_parent";
const ROOT_NAME: &str = "_root";

/// Returns the paths in the file at `path`, one per line. A list without any is an error.
pub(super) fn read_input_list(path: &Path) -> Result<Vec<PathBuf>> {
    let (name, source): (_, Box<dyn Read>) = match is_pipe(path) {
        true => (Path::new("standard input"), Box::new(std::io::stdin())),
        false => (path, Box::new(std::fs::File::open(path).in_file(path)?)),
    };
    let mut bytes = Vec::new();
    if source.take(MAX_LIST_BYTES + 1).read_to_end(&mut bytes).in_file(name)? as u64 > MAX_LIST_BYTES {
        return Err(Error::file(name, format!("the input list exceeds the limit of {}", ByteSize(MAX_LIST_BYTES))));
    }
    parse_input_list(bytes).in_file(name)
}

fn parse_input_list(bytes: Vec<u8>) -> Result<Vec<PathBuf>, &'static str> {
    const INVALID_UTF16: &str = "the input list is not valid UTF-16";
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => String::from_utf16le(rest).or(Err(INVALID_UTF16))?.into_bytes(),
        [0xfe, 0xff, rest @ ..] => String::from_utf16be(rest).or(Err(INVALID_UTF16))?.into_bytes(),
        _ => bytes,
    };
    if text.contains(&0) {
        return Err("the input list has a NUL byte; expected one path per line, in UTF-8 or in UTF-16 with a BOM");
    }
    // Concatenated lists have a BOM on more than the first line.
    let lines = text.split(|byte| b"\r\n".contains(byte));
    let lines = lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line));
    let paths: Vec<_> = lines.filter(|line| !line.trim_ascii().is_empty()).map(parse_line).collect();
    if paths.is_empty() { Err("the input list has no paths") } else { Ok(paths) }
}

/// Removes the spaces and the quotes around a path, as `echo` and Explorer write them, unless they belong to its name.
fn parse_line(line: &[u8]) -> PathBuf {
    let bare = match line.trim_ascii() {
        [b'"', quoted @ .., b'"'] => quoted,
        trimmed => trimmed,
    };
    let path = decode_path(if bare == line || decode_path(line).exists() { line } else { bare });
    if is_pipe(&path) { Path::new(".").join(path) } else { path }
}

fn decode_path(bytes: &[u8]) -> PathBuf {
    cfg_select! {
        unix => <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes).into(),
        _ => String::from_utf8_lossy(bytes).into_owned().into(),
    }
}

/// Returns a relative path without `..` that identifies `input`. It depends on no other entry of the list.
pub(super) fn compute_relative_path(input: &Path, current_directory: &Path) -> PathBuf {
    let (mut relative_path, mut depth) = (PathBuf::new(), 0);
    for component in input.strip_prefix(current_directory).unwrap_or(input).components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if depth > 0 => {
                relative_path.pop();
                depth -= 1;
            }
            Component::ParentDir => relative_path.push(PARENT_NAME),
            Component::RootDir => relative_path.push(ROOT_NAME),
            Component::Prefix(prefix) => {
                let name = prefix.as_os_str().to_string_lossy();
                relative_path.push(name.replace(|character: char| !character.is_alphanumeric(), "_"));
            }
            Component::Normal(name) => {
                relative_path.push(name);
                depth += 1;
            }
        }
    }
    relative_path
}

#[cfg(all(test, unix))]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::random::Random;

    #[test]
    fn relative_paths_of_distinct_files_are_distinct_and_stay_inside_output_directory() {
        let (mut random, mut files_by_path) = (Random::new(&[1]), HashMap::new());
        let current_directory = Path::new("/a/b");
        for _ in 0..3000 {
            let mut input = PathBuf::from(["", "/"][random.sample_index(2)]);
            input.extend((0..random.sample_index(6)).map(|_| ["a", "b", ".", ".."][random.sample_index(4)]));
            input.push("photo.jpg");
            let relative_path = compute_relative_path(&input, current_directory);
            assert!(relative_path.components().all(|part| matches!(part, Component::Normal(_))), "{input:?}");
            let mut file = current_directory.to_owned();
            input.iter().for_each(|name| if name == ".." { _ = file.pop() } else { file.push(name) });
            assert_eq!(*files_by_path.entry(relative_path).or_insert(file.clone()), file, "{input:?}");
        }
    }
}
