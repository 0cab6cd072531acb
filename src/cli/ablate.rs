//! `tnet-engine ablate`.

use std::path::PathBuf;

use crate::Result;
use crate::data::{Split, find_pairs};
use crate::model::Variant;
use crate::plural::format_count;
use crate::train::{ABLATION_TABLES, Ablation, AblationResult, AblationTable, Recipe, Sources};
use serde_json::json;

use super::eval::ScoringArgs;
use super::options::DeviceArgs;
use super::output::{self, Logger, format_single_line_path};
use super::signals::{install_checkpoint_handler, install_stop_handler};
use super::training_options::TrainingArgs;
use super::training_progress::{ProgressReporter, check_no_files_skipped};
use super::value_tables::{BOTTLENECKS, SKIPS, get_name};

const EXAMPLES: &str = "\
Examples:
  tnet-engine ablate --data RESIDE-6K/train --test RESIDE-6K/test --out tables/
  tnet-engine ablate --clear photos/ --test pairs/ --recipe fast --steps 500 --tables 3 --out tables/

Repeat the command to resume after an interruption.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The output directory, which receives one run directory per row
    #[arg(long, short, value_name = "DIR")]
    out: PathBuf,
    /// The pairs that the tables are scored on [default: those of --val]
    #[arg(long, value_name = "DIR", required_unless_present = "val")]
    test: Option<PathBuf>,
    /// The numbers of the tables to reproduce
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,2,3")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=3))]
    tables: Vec<u8>,
    /// The recipe of every row: fast, gpu, paper or a TOML file
    #[arg(long, value_name = "NAME", default_value = "paper")]
    recipe: PathBuf,
    #[command(flatten)]
    scoring: ScoringArgs,
    #[command(flatten)]
    training: TrainingArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    logger: Logger,
    /// Print the tables as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let checkpoint_request = install_checkpoint_handler()?;
    let base_recipe = Recipe::load(&args.recipe)?.with_overrides(args.training.collect_overrides())?;
    let test_directory = args.test.clone().or(args.training.to_sources().val).expect("clap requires one");
    let mut test_set = find_pairs(&test_directory)?;
    let splits = if args.test.is_some() { [Split::Test, Split::Validation] } else { [Split::Validation, Split::Test] };
    test_set.examples = Split::select_first_available(splits, &test_directory, test_set.examples);
    args.logger.log_scan_results(&test_set);
    let (stop, device) = (install_stop_handler()?, args.device.open_for_training(args.logger)?);
    let tables: Vec<_> = args.tables.iter().map(|&number| &ABLATION_TABLES[usize::from(number) - 1]).collect();
    let ablation = Ablation {
        base_recipe: &base_recipe,
        base_recipe_name: &args.recipe.file_name().unwrap_or_default().to_string_lossy(),
        sources: &Sources { test: args.test.clone(), ..args.training.to_sources() },
        test_examples: &test_set.examples,
        ssim_variant: args.scoring.ssim,
        unclamped: args.scoring.unclamped,
    };
    let reporter = ProgressReporter::new(args.logger, "the same arguments");
    let on_event = |event| reporter.report_event(event);
    let context = args.training.create_context(&device, &args.out, stop, checkpoint_request, &on_event);
    let results = ablation.run_tables(&tables, context)?;
    let get_table_rows = |table: &AblationTable| Vec::from_iter(table.rows.iter().map(|row| &results[row.name]));
    if args.json {
        let tables = tables.iter().map(|table| json!({ "title": table.title, "rows": get_table_rows(table) }));
        let ScoringArgs { ssim, unclamped } = args.scoring;
        output::print_line(
            json!({ "tables": Vec::from_iter(tables), "ssim_convention": ssim, "unclamped": unclamped }),
        )?;
    } else {
        tables
            .iter()
            .try_for_each(|table| output::print_line(format_markdown_table(table.title, &get_table_rows(table))))?;
        let AblationResult { image_count, input_score, .. } = get_table_rows(tables[0])[0];
        let (test_directory, scoring) = (format_code_span(&format_single_line_path(&test_directory)), &args.scoring);
        output::print_line(format_args!(
            "Scored on {} in {test_directory} ({scoring}). The hazy input scores {input_score}.",
            format_count(*image_count, "pair")
        ))?;
    }
    check_no_files_skipped(
        test_set.unpaired.len() + results.values().map(|row| row.skipped_file_count).max().unwrap_or(0),
    )
}

/// Wraps `text` in a Markdown code span whose delimiter is longer than any run of backticks in it.
fn format_code_span(text: &str) -> String {
    let longest_run = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    let (fence, padding) = ("`".repeat(longest_run + 1), if longest_run > 0 { " " } else { "" });
    format!("{fence}{padding}{text}{padding}{fence}")
}

fn format_markdown_table(title: &str, rows: &[&AblationResult]) -> String {
    let lines = rows.iter().map(|AblationResult { variant, stages, steps, score, .. }| {
        let Variant { levels, trunk_pairs, skip, bottleneck, .. } = variant;
        let [skip, bottleneck] = [get_name(SKIPS, *skip), get_name(BOTTLENECKS, *bottleneck)];
        let (psnr, ssim) = (score.psnr, score.ssim.map_or("-".into(), |ssim| format!("{ssim:.4}")));
        format!("| {levels} | {trunk_pairs} | {skip:8} | {bottleneck:10} | {stages} | {steps:7} | {psnr:5.2} | {ssim:>6} |\n")
    });
    let header = "| m | n | skip     | bottleneck | K |   steps |  PSNR |   SSIM |";
    let separator = header.replace(|character| character != '|', "-");
    format!("{title}\n\n{header}\n{separator}\n{}", lines.collect::<String>())
}
