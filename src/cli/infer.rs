//! `tnet-engine infer`.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::infer::{Done, Event, InputEvent, Options, PIPE, Plan, Request, Run, Shard, Summary};
use crate::media::{Encoding, Format};
use crate::{Error, Result};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::options::{DeviceArgs, ModelArgs};
use super::output::{self, Logger};
use super::signals::install_stop_handler;
use super::video::{VideoArgs, show_progress};

const EXAMPLES: &str = "\
Examples:
  tnet-engine infer photo.jpg                       writes photo.dehazed.jpg
  tnet-engine infer photo.jpg -o clear.png --strength 0.7
  tnet-engine infer holiday/                        writes holiday-dehazed/; rerun to resume
  tnet-engine infer holiday/ --shard 2/8            takes one of 8 disjoint subsets
  tnet-engine infer video.mp4                       writes video.dehazed.mp4, using ffmpeg
  tnet-engine infer - < photo.jpg > clear.jpg
  ffmpeg -i video.mp4 -f yuv4mpegpipe - | tnet-engine infer - | ffplay -";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Photos, directories and videos, or - for a photo or a video stream on standard input
    #[arg(required_unless_present = "input_list", value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Read the inputs from a file, or - for standard input, one per line. They keep their relative paths below -o
    #[arg(long, value_name = "FILE", conflicts_with = "inputs")]
    input_list: Option<PathBuf>,
    /// A file, whose extension selects the format; a directory; or - [default: NAME.dehazed.EXT or NAME-dehazed/]
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
    /// Replace existing outputs, whatever produced them. An input is never replaced
    #[arg(long)]
    overwrite: bool,
    /// 0 leaves the input unchanged, 1 is the network's result, and up to 4 amplifies the change
    #[arg(long, value_name = "S", default_value_t = Options::default().strength, allow_negative_numbers = true)]
    strength: f32,
    /// Restore the input's mean luminance, with a tone curve that clips nothing
    #[arg(long)]
    keep_brightness: bool,
    /// Run the network at full resolution, instead of at the model's working size
    #[arg(long, conflicts_with = "working_size")]
    full_resolution: bool,
    /// Write photos as jpg, png, tif, webp or bmp [default: each input's format]
    #[arg(long)]
    format: Option<Format>,
    /// JPEG quality, from 1 to 100
    #[arg(long, value_name = "Q", default_value_t = Encoding::default().quality)]
    quality: u8,
    /// Also write a comparison image of the input and each stage's result
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// Also write the estimated transmission as 16-bit grey: a .png or .tif file, or a directory for several photos
    #[arg(long, value_name = "PATH")]
    haze_map: Option<PathBuf>,
    /// Process one of N subsets of the files, for job arrays. I counts from 0 or from 1
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    #[command(flatten)]
    video: VideoArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    logger: Logger,
    /// Print a line of JSON for each result, and for each skipped or failed input
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let start = Instant::now();
    let options = Options {
        strength: args.strength,
        full_resolution: args.full_resolution,
        keep_brightness: args.keep_brightness,
    };
    options.check()?;
    let request = Request {
        inputs: args.inputs,
        input_list: args.input_list,
        output: args.output,
        encoding: Encoding { format: args.format, quality: args.quality },
        clips: args.video.to_options(),
        overwrite: args.overwrite,
        shard: args.shard,
        compare: args.compare,
        haze_map: args.haze_map,
    };
    let plan = Plan::new(&request).inspect_err(|error| {
        if let ([input], true) = (&request.inputs[..], args.json && !matches!(error, Error::Usage(_))) {
            // The command returns `error`, so a failure to print is not reported.
            print_record(&create_failure_record(input, error)).ok();
        }
    })?;
    if plan.writes_to_pipe() && args.json {
        return Err(Error::Usage("--json and the result cannot share standard output; give -o FILE".into()));
    }
    if plan.writes_to_pipe() && std::io::stdout().is_terminal() {
        return Err(Error::Usage("standard output is a terminal; redirect it, or give -o FILE".into()));
    }
    args.device.host.limit_buffer_retention();
    let weights = args.model.load()?;
    let dehazer = args.device.open_dehazer(&weights, options, args.logger)?;
    drop(weights);

    let is_single = plan.is_single();
    let mut reporter = Reporter {
        logger: args.logger,
        json: args.json,
        prints_output_paths: is_single && !plan.writes_to_pipe() && !args.logger.quiet,
        is_single,
        bar: if is_single { ProgressBar::hidden() } else { args.logger.create_progress_bar(plan.files() as u64) },
        reported_warnings: HashSet::new(),
        failure: None,
    };
    let summary =
        dehazer.dehaze_all_with_input_events(plan, install_stop_handler()?, |event| reporter.handle_event(event));
    reporter.bar.finish_and_clear();
    let summary = summary?;
    if !is_single {
        args.logger.info(format_args!("{} in {:.1} s", format_summary(summary), start.elapsed().as_secs_f64()));
    }
    match (reporter.failure, summary.failed) {
        (Some(failure), _) => Err(failure),
        (None, 0) => Ok(()),
        (None, 1) => Err(Error::Failed("1 input failed".into())),
        (None, failed) => Err(Error::Failed(format!("{failed} inputs failed"))),
    }
}

fn format_summary(Summary { done, failed, skipped, passed_over: ignored }: Summary) -> String {
    let other_counts =
        [(skipped, "skipped (up to date)"), (failed, "failed"), (ignored, "ignored (not photos or videos)")];
    let other_counts =
        other_counts.iter().filter(|(count, _)| *count > 0).map(|(count, label)| format!(", {count} {label}"));
    format!("{done} dehazed{}", other_counts.collect::<String>())
}

fn create_record(input: &Path, output: Option<&Path>, [width, height]: [usize; 2], run: &Run) -> Value {
    json!({
        "input": input.to_string_lossy(),
        "output": output.map(Path::to_string_lossy),
        "width": width,
        "height": height,
        "device": run.device,
        "network_ms": run.time.as_micros() as f64 / 1000.0,
    })
}

fn create_failure_record(input: &Path, error: &Error) -> Value {
    let mut record = create_record(input, None, [0, 0], &Run::default());
    record["status"] = "failed".into();
    record["error"] = super::hints::format_error(error).into();
    record
}

fn print_record(record: &Value) -> Result<()> {
    output::print_bytes(format!("{record}\n").as_bytes())
}

struct Reporter {
    logger: Logger,
    json: bool,
    prints_output_paths: bool,
    is_single: bool,
    bar: ProgressBar,
    /// Deduplicates warnings, since photos from one camera tend to cause the same ones.
    reported_warnings: HashSet<String>,
    /// The error that the command returns.
    failure: Option<Error>,
}

impl Reporter {
    fn handle_event(&mut self, event: InputEvent) {
        let bar = self.bar.clone();
        match event {
            InputEvent::Other(Event::Done(done)) => self.report_done(done),
            InputEvent::Skipped { input, output, size } => {
                if self.is_single {
                    self.logger.info(format_args!("{}: skipped (up to date)", input.display()));
                }
                let mut record = create_record(&input, Some(&output), size, &Run::default());
                record["status"] = "skipped".into();
                self.print_result(&record, Some(&output));
            }
            InputEvent::Failed { input, error } => {
                self.print_result(&create_failure_record(&input, &error), None);
                self.report_error(error);
            }
            InputEvent::Warning { input, message } => return self.report_warning(&input, message),
            InputEvent::Other(Event::Failed(error)) => self.report_error(error),
            InputEvent::Other(Event::Progress { frames, share: fraction }) => {
                return show_progress(&mut self.bar, self.logger, self.is_single, frames, fraction);
            }
            InputEvent::Other(Event::Stopped) => {
                bar.finish_and_clear();
                output::print_error(Error::Interrupted);
                // Returning would wait for the running jobs, which can take minutes at full resolution.
                std::process::exit(130);
            }
        }
        bar.set_message("");
        bar.inc(1);
    }

    fn report_error(&mut self, error: Error) {
        if self.is_single {
            self.failure = Some(error);
        } else {
            self.bar.suspend(|| output::print_error(error));
        }
    }

    fn report_done(&mut self, Done { input, output, width, height, run, losses: warnings }: Done) {
        if let Some(cause) = &run.redone_because {
            self.bar
                .suspend(|| self.logger.warn(format_args!("{}: {cause}, so it was done on the CPU", input.display())));
        }
        warnings.into_iter().for_each(|warning| self.report_warning(&input, warning));
        // Standard output may hold the result, even if the plan named a file: a named pipe can contain a stream.
        if output != Path::new(PIPE) {
            self.print_result(&create_record(&input, Some(&output), [width, height], &run), Some(&output));
        }
    }

    fn report_warning(&mut self, input: &Path, warning: String) {
        if self.reported_warnings.insert(warning.clone()) {
            let warning = super::hints::format_warning(&warning);
            let scope = if self.is_single { "" } else { " (reported once for all files)" };
            self.bar.suspend(|| self.logger.warn(format_args!("{}: {warning}{scope}", input.display())));
        }
    }

    fn print_result(&mut self, record: &Value, output: Option<&Path>) {
        let print_result = if self.json {
            self.bar.suspend(|| print_record(record))
        } else if let Some(output) = output.filter(|_| self.prints_output_paths) {
            output::print_line(output.display())
        } else {
            Ok(())
        };
        // A closed standard output is not an error, since the results are the output files.
        if let Err(failure) = print_result
            && !matches!(failure, Error::ClosedPipe)
        {
            self.failure = Some(failure);
        }
    }
}
