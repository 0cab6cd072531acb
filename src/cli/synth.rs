//! `tnet-engine synth`.

use std::path::PathBuf;

use crate::data::{PairCounts, Synthesis, find_photos};
use crate::plural::format_count;
use crate::train::Recipe;
use crate::{Error, Result};
use serde_json::json;

use super::options::HostArgs;
use super::output::{self, Logger};
use super::signals::install_stop_handler;

const EXAMPLES: &str = "\
Examples:
  tnet-engine synth photos/ -o pairs/
  tnet-engine synth photos/ -o pairs/ --variations 10 --recipe thick-haze.toml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A directory of clear photos, or one that holds clear/ beside disparity/ or depth/
    #[arg(value_name = "DIR")]
    input: PathBuf,
    /// The output directory, which receives hazy/ and clear/
    #[arg(long, short, alias = "out", value_name = "DIR")]
    output: PathBuf,
    /// Pairs for each photo
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    variations: u64,
    /// The recipe whose haze is used: fast, gpu, paper or a TOML file
    #[arg(long, value_name = "NAME", default_value = "fast")]
    recipe: PathBuf,
    /// The seed of the haze [default: the recipe's]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Replace pairs that exist, instead of skipping them
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    host: HostArgs,
    #[command(flatten)]
    logger: Logger,
    /// Print the counts as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    args.host.limit_buffer_retention();
    let Args { ref input, ref output, variations, overwrite, logger, .. } = args;
    let recipe = Recipe::load(&args.recipe)?;
    let seed = args.seed.unwrap_or(recipe.seed);
    let synthesis = Synthesis { input, output, haze: &recipe.haze, seed, variations, overwrite };
    let mut scan = find_photos(input)?;
    synthesis.exclude_output(&mut scan.examples)?;
    logger.log_scan_results(&scan);
    let photos = &scan.examples;

    args.host.limit_threads();
    let (stop, bar) = (install_stop_handler()?, logger.create_progress_bar(photos.len() as u64));
    let result = synthesis.write_all_pairs(photos, args.host.to_options().get_available_host_memory(), stop, |error| {
        bar.inc(1);
        if let Some(error) = error {
            bar.suspend(|| output::print_error(error));
        }
    });
    bar.finish_and_clear();
    let PairCounts { written, skipped, failed_photos: failed } = result?;
    if args.json {
        output::print_line(json!({ "written": written, "skipped": skipped, "failed": failed }))?;
    } else {
        let skipped_note =
            if skipped > 0 { format!("; {skipped} already existed (see --overwrite)") } else { String::new() };
        output::print_line(format_args!(
            "{}: wrote {}{skipped_note}",
            output.display(),
            format_count(written, "pair")
        ))?;
    }
    match failed {
        0 => Ok(()),
        _ => Err(Error::Failed(format!("{failed} of {} failed", format_count(photos.len(), "photo")))),
    }
}
