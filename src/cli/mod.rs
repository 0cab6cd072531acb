//! The command line. Each subcommand parses, calls the library and prints.

mod ablate;
mod allocator;
mod distributed;
mod doctor;
mod eval;
mod eval_report;
mod export;
mod hints;
mod infer;
mod info;
mod options;
mod output;
#[cfg(feature = "serve")]
mod serve;
mod signals;
mod synth;
mod train;
mod training_options;
mod training_progress;
mod value_tables;
mod video;

pub use distributed::run_distributed_command;

use std::ffi::OsString;

use crate::{Error, Result};
use clap::{CommandFactory, Parser};

const EXAMPLES: &str = "\
Examples:
  tnet-engine infer photo.jpg                       writes photo.dehazed.jpg
  tnet-engine infer holiday/                        writes holiday-dehazed/
  tnet-engine train --clear photos/ --out run/      trains on synthetic haze
  tnet-engine eval SOTS/outdoor --weights run/best.safetensors";

/// Removes haze from photos and video with Stack T-Net, and trains it
#[derive(Parser)]
#[command(name = "tnet-engine", version, after_help = EXAMPLES)]
enum Command {
    /// Dehaze photos, directories and videos
    Infer(Box<infer::Args>),
    /// Serve a preview page and an HTTP API, with the model kept loaded
    #[cfg(feature = "serve")]
    Serve(Box<serve::Args>),
    /// Train a model
    Train(Box<train::Args>),
    /// Evaluate a model, or precomputed predictions, by PSNR, SSIM and CIEDE2000
    Eval(Box<eval::Args>),
    /// Write hazy/clear pairs from clear photos
    Synth(Box<synth::Args>),
    /// Train and evaluate the paper's ablations
    Ablate(Box<ablate::Args>),
    /// Write a model as .safetensors or .onnx
    Export(Box<export::Args>),
    /// Show a model's architecture, cost and provenance
    Info(Box<info::Args>),
    /// List the devices, and check that they compute correctly
    Doctor(Box<doctor::Args>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or a subcommand's
    Man { subcommand: Option<String> },
}

/// Runs the command line `arguments`, whose first item is the program name, and returns the exit status.
///
/// Invalid arguments, `--help` and `--version` exit the process.
pub fn run_command(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let result = match Command::parse_from(arguments) {
        Command::Infer(args) => infer::run(*args),
        #[cfg(feature = "serve")]
        Command::Serve(args) => serve::run(*args),
        Command::Train(args) => train::run(*args, None),
        Command::Eval(args) => eval::run(*args),
        Command::Synth(args) => synth::run(*args),
        Command::Ablate(args) => ablate::run(*args),
        Command::Export(args) => export::run(*args),
        Command::Info(args) => info::run(*args),
        Command::Doctor(args) => doctor::run(*args),
        Command::Completions { shell } => print_completions(shell),
        Command::Man { subcommand } => print_man_page(subcommand),
    };
    report_result(result)
}

/// Prints any error, and returns the exit status.
fn report_result(result: Result<()>) -> u8 {
    let error = match result {
        Ok(()) | Err(Error::ClosedPipe) => return 0,
        Err(error) => error,
    };
    output::print_error(&error);
    match error {
        Error::Usage(_) => 2,
        Error::Training(error) if error.is_usage_error() => 2,
        Error::Interrupted => 130,
        _ => 1,
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "tnet-engine", &mut script);
    output::print_bytes(&script)
}

fn print_man_page(subcommand: Option<String>) -> Result<()> {
    let mut command = Command::command();
    command.build();
    if let Some(name) = subcommand {
        let matching = command.find_subcommand(&name).cloned();
        command = matching.ok_or_else(|| Error::Usage(format!("there is no subcommand {name:?}")))?;
    }
    let mut page = Vec::new();
    clap_mangen::Man::new(command).render(&mut page).map_err(|cause| Error::Failed(cause.to_string()))?;
    output::print_bytes(&page)
}
