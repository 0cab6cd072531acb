//! `tnet-engine eval`.

use std::fmt::{Display, Formatter};
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;

use super::eval_report::{MethodSummary, format_json_report, format_text_report};
use super::options::{DeviceArgs, ModelArgs};
use super::output::{self, Logger};
use super::value_tables::{SSIM_VARIANTS, create_parser, get_name};
use crate::infer::{Dehazer, Options};
use crate::metrics::{
    EvaluationSet, PredictionIndex, PredictionSource, SheetRequest, SsimVariant, check_csv_path, evaluate_methods,
    write_csv,
};
use crate::plural::format_count;
use crate::{Error, Result};

/// This many rows of the tallest panels fit in a JPEG.
const MAX_SHEET_ROWS: u64 = 100;

const EXAMPLES: &str = "\
Examples:
  tnet-engine eval SOTS/outdoor --weights run/best.safetensors
  tnet-engine eval SOTS/outdoor --results other-method/ --ssim shrunk --csv scores.csv
  tnet-engine eval SOTS/outdoor --weights built-in --results dcp/ --results aod/ --sheet sheet.jpg";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A directory of hazy/clear pairs
    #[arg(value_name = "DIR")]
    pairs: PathBuf,
    /// Evaluate the precomputed predictions in this directory, which are matched to hazy images by file stem. Repeat
    /// it, or add --weights, to compare methods
    #[arg(long, value_name = "DIR", conflicts_with = "unclamped")]
    results: Vec<PathBuf>,
    #[command(flatten)]
    scoring: ScoringArgs,
    /// Ignore the model's working size
    #[arg(long, conflicts_with = "working_size")]
    full_resolution: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    logger: Logger,
    /// Print the scores as one JSON object
    #[arg(long)]
    json: bool,
    /// Also write a row for each image to this file
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Also draw the input, each method's result and the ground truth side by side, in this image
    #[arg(long, value_name = "FILE")]
    sheet: Option<PathBuf>,
    /// The number of evenly spaced pairs in the sheet
    #[arg(long, value_name = "N", default_value_t = 12, requires = "sheet")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_SHEET_ROWS))]
    sheet_rows: usize,
    /// Replace the sheet if it exists
    #[arg(long, requires = "sheet")]
    overwrite: bool,
}

/// The options that `ablate` shares with `eval`.
#[derive(clap::Args, Clone, Copy)]
pub struct ScoringArgs {
    /// The SSIM variant
    #[arg(long, value_name = "NAME", default_value = "uniform", value_parser = create_parser(SSIM_VARIANTS))]
    pub ssim: SsimVariant,
    /// Score the network's floats, as the paper does, instead of the 8-bit image that infer would write
    #[arg(long)]
    pub unclamped: bool,
}

impl ScoringArgs {
    pub fn get_prediction_source(self, model: &Dehazer) -> PredictionSource<'_> {
        if self.unclamped { PredictionSource::UnclampedModel(model) } else { PredictionSource::Model(model) }
    }
}

impl Display for ScoringArgs {
    fn fmt(&self, formatter: &mut Formatter) -> std::fmt::Result {
        let pixels = if self.unclamped { "unclamped floats" } else { "8-bit" };
        write!(formatter, "{pixels}, {} SSIM", get_name(SSIM_VARIANTS, self.ssim))
    }
}

impl Args {
    /// Returns the model, unless only precomputed predictions are evaluated.
    fn open_model(&self) -> Result<Option<Dehazer>> {
        let ModelArgs { weights, stages, working_size, normalise_exposure } = &self.model;
        if self.results.is_empty() || weights.is_some() {
            let options = Options { full_resolution: self.full_resolution, ..Options::default() };
            return self.device.open_dehazer(&self.model.load()?, options, self.logger).map(Some);
        }
        if stages.or(*working_size).is_some() || normalise_exposure.is_some() || self.full_resolution {
            return Err(Error::Usage("with --results, a model's options need --weights".into()));
        }
        self.device.host.limit_threads();
        Ok(None)
    }
}

pub fn run(args: Args) -> Result<()> {
    args.device.host.limit_buffer_retention();
    if let Some(path) = &args.csv {
        check_csv_path(path)?;
    }
    let set = EvaluationSet::scan(&args.pairs, args.results.iter().map(PathBuf::as_path))?;
    let examples = &set.scan.examples;
    args.logger.log_scan_results(&set.scan);
    let (model, mut methods) = (args.open_model()?, Vec::new());
    if let Some(model) = &model {
        model.set_pending_image_count(examples.len() as u64);
        let name = args.model.weights.as_ref().map_or("built-in".into(), |path| path.display().to_string());
        methods.push((name, args.scoring.get_prediction_source(model)));
    }
    let indices: Vec<_> =
        args.results.iter().map(|path| PredictionIndex::scan(path, examples)).collect::<Result<_>>()?;
    let names = args.results.iter().map(|path| path.display().to_string());
    methods.extend(names.zip(indices.iter().map(PredictionSource::Files)));
    let (overwrite, max_row_count) = (args.overwrite, args.sheet_rows);
    let sheet =
        args.sheet.as_deref().map(|path| SheetRequest { path, overwrite, max_row_count, examples, methods: &methods });
    sheet.as_ref().map_or(Ok(()), SheetRequest::check)?;

    let bar = args.logger.create_progress_bar(examples.len() as u64);
    let sources = Vec::from_iter(methods.iter().map(|&(_, source)| source));
    let memory_limit = args.device.to_options().get_available_host_memory();
    let mut reports = evaluate_methods(examples, &sources, args.scoring.ssim, memory_limit, || {
        bar.inc(1);
        true
    })?;
    bar.finish_and_clear();
    for report in &mut reports {
        report.failures.iter().for_each(output::print_error);
        set.shorten_paths(report);
    }
    let named_reports = Vec::from_iter(methods.iter().map(|(name, _)| name.as_str()).zip(&reports));
    let summaries: Option<Vec<_>> =
        named_reports.iter().map(|(name, report)| MethodSummary::new(name, report)).collect();
    let summaries = summaries.ok_or_else(|| Error::Failed("no image could be scored".into()))?;
    let unscored_count = set.count_unscored(&reports[0]);
    args.csv.as_ref().map_or(Ok(()), |path| write_csv(path, &named_reports))?;
    // The scores are printed even if the sheet fails, and the sheet is written even if standard output is closed.
    let sheet_result = sheet.map_or(Ok(()), |sheet| sheet.write_sheet(&reports));
    if args.json {
        output::print_line(format_json_report(&summaries, &set, unscored_count, args.scoring))?;
    } else {
        output::print_line(format_text_report(&summaries, args.scoring))?;
    }
    sheet_result?;
    match unscored_count {
        0 => Ok(()),
        _ => Err(Error::Failed(format!(
            "{unscored_count} of {} could not be scored",
            format_count(unscored_count + reports[0].images.len(), "image")
        ))),
    }
}
