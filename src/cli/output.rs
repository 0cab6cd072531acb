//! Prints results to standard output, and diagnostics to standard error. `println!` would panic on a closed pipe.

use std::borrow::Borrow;
use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use crate::data::ScanResult;
pub use crate::files::write_to_stdout as print_bytes;
use crate::{Error, Result};
use indicatif::{ProgressBar, ProgressStyle};

/// Prints one line to standard output.
pub fn print_line(text: impl Display) -> Result<()> {
    print_bytes(format!("{}\n", escape_control_characters(text)).as_bytes())
}

pub fn print_error(error: impl Borrow<Error>) {
    print_to_stderr(format_args!("error: {}", super::hints::format_error(error.borrow())));
}

/// Prevents a file name from injecting terminal escape sequences. It uses JSON's escape syntax, so a name in JSON
/// output still parses to the original.
fn escape_control_characters(text: impl Display) -> String {
    let escape = |character: char| match character.is_control() && character != '\n' {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.to_string(),
    };
    text.to_string().chars().map(escape).collect()
}

/// Replaces newlines, so that a file name cannot forge further table rows.
pub fn format_single_line_path(path: &Path) -> String {
    path.to_string_lossy().replace('\n', "\u{fffd}")
}

fn print_to_stderr(text: impl Display) {
    // A failure to write to standard error cannot be reported.
    writeln!(std::io::stderr(), "{}", escape_control_characters(text)).ok();
}

#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Output")]
pub struct Logger {
    /// Print only results, warnings and errors
    #[arg(long, short)]
    pub quiet: bool,
}

impl Logger {
    pub fn info(self, text: impl Display) {
        if !self.quiet {
            print_to_stderr(text);
        }
    }

    pub fn warn(self, text: impl Display) {
        print_to_stderr(format_args!("warning: {text}"));
    }

    pub fn log_scan_results(self, scan: &ScanResult) {
        scan.format_summary().iter().for_each(|line| self.info(line));
        scan.format_warnings().iter().for_each(|line| self.warn(line));
    }

    /// The bar is drawn only on a terminal.
    pub fn create_progress_bar(self, length: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {eta} left  {msg}").expect("a valid template");
        if self.quiet { ProgressBar::hidden() } else { ProgressBar::new(length).with_style(style) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn escaped_control_characters_round_trip_through_json() {
        let name = "a\u{1b}[2J\u{7f}\u{9b}é.jpg";
        assert_eq!(super::escape_control_characters(name), r"a\u001b[2J\u007f\u009bé.jpg");
        let line = super::escape_control_characters(serde_json::json!(name));
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), name);
    }
}
