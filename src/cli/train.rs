//! `tnet-engine train`.

use std::path::PathBuf;

use crate::Result;
use crate::model::{Bottleneck, Form, Skip};
use crate::train::{ProcessGroup, RunRequest, RunSummary, run_secondary_rank};
use serde_json::json;

use super::distributed::select_rank_device;
use super::options::{DeviceArgs, HostArgs, create_working_size_parser};
use super::output::{self, Logger};
use super::signals::{install_checkpoint_handler, install_stop_handler};
use super::training_options::{TrainingArgs, set_override};
use super::training_progress::{ProgressReporter, check_no_files_skipped};
use super::value_tables::{BOTTLENECKS, FORMS, SKIPS, create_parser};

const EXAMPLES: &str = "\
Examples:
  tnet-engine train --clear photos/ --minutes 20 --out run/
  tnet-engine train --data ITS/ --val SOTS/indoor --recipe paper --out run/
  tnet-engine train --init built-in --data pairs/ --out run/
  tnet-engine train --resume --out run/";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The run directory
    #[arg(long, short, value_name = "RUN")]
    out: PathBuf,
    /// Resume the run in --out; a new --steps, --epochs or --minutes is its new total
    #[arg(long)]
    resume: bool,
    /// Fine-tune these weights, or built-in: by default at their K and working size, with a low learning rate
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,
    /// The working size of the --init weights [default: the file's value]
    #[arg(long, value_name = "PIXELS", requires = "init", value_parser = create_working_size_parser())]
    working_size: Option<usize>,
    /// fast, gpu, paper or a TOML file [default: fast]
    #[arg(long, value_name = "NAME")]
    recipe: Option<PathBuf>,
    #[command(flatten)]
    training: TrainingArgs,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    logger: Logger,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Shape")]
struct ShapeArgs {
    /// How many times the network is applied
    #[arg(long, value_name = "K")]
    stages: Option<i64>,
    /// Pairs of down and up blocks [default: 4]
    #[arg(long, value_name = "M")]
    levels: Option<i64>,
    /// Pairs of dense blocks in the trunk [default: 3]
    #[arg(long, value_name = "N")]
    trunk_pairs: Option<i64>,
    /// The skip connection at each level [default: weighted]
    #[arg(long, value_parser = create_parser(SKIPS))]
    skip: Option<Skip>,
    /// The module at the lowest resolution [default: attention]
    #[arg(long, value_parser = create_parser(BOTTLENECKS))]
    bottleneck: Option<Bottleneck>,
    /// The specification of T-Net to follow [default: released]
    #[arg(long, value_parser = create_parser(FORMS))]
    form: Option<Form>,
}

impl Args {
    fn collect_overrides(&self) -> toml::Table {
        let mut overrides = self.training.collect_overrides();
        set_override(&mut overrides, "stages", self.shape.stages);
        set_override(&mut overrides, "model.levels", self.shape.levels);
        set_override(&mut overrides, "model.trunk_pairs", self.shape.trunk_pairs);
        set_override(&mut overrides, "model.skip", self.shape.skip);
        set_override(&mut overrides, "model.bottleneck", self.shape.bottleneck);
        set_override(&mut overrides, "model.form", self.shape.form);
        overrides
    }
}

/// With a `group`, this process is one rank of a data-parallel run.
pub fn run(mut args: Args, group: Option<&dyn ProcessGroup>) -> Result<()> {
    let checkpoint_request = install_checkpoint_handler()?;
    if let Some(group) = group {
        args.device = select_rank_device(args.device, group, args.logger)?;
        if group.get_topology().rank > 0 {
            let (stop, device) = (install_stop_handler()?, args.device.open_for_training(Logger { quiet: true })?);
            return run_secondary_rank(
                args.training.create_context(&device, &args.out, stop, checkpoint_request, &drop),
                group,
            );
        }
    }
    let request = RunRequest {
        directory: &args.out,
        resume: args.resume,
        recipe: args.recipe.as_deref(),
        recipe_overrides: args.collect_overrides(),
        initial_weights: args.init.as_deref(),
        initial_working_size: args.working_size,
        sources: args.training.to_sources(),
    };
    let plan = request.resolve_plan(|warning| args.logger.warn(warning))?;

    let stop = install_stop_handler()?;
    let threads = plan.resolve_thread_count(&args.out, args.device.host.threads)?;
    let device =
        DeviceArgs { host: HostArgs { threads, ..args.device.host }, ..args.device }.open_for_training(args.logger)?;
    let reporter = ProgressReporter::new(args.logger, "--resume");
    let on_event = |event| reporter.report_event(event);
    let RunSummary { steps, seconds, best_weights, best_step, best_psnr, skipped_file_count } = plan.run_primary_rank(
        args.training.create_context(&device, &args.out, stop, checkpoint_request, &on_event),
        group,
    )?;
    if best_step == 0 {
        args.logger.warn("training did not improve the validation score, so the best weights are the initial ones");
    }
    if args.json {
        let best = best_weights.to_string_lossy();
        output::print_line(json!({
            "steps": steps, "seconds": seconds, "best": best, "best_step": best_step, "best_psnr": best_psnr,
            "skipped_files": skipped_file_count,
        }))?;
    } else {
        let score = best_psnr.map_or_default(|psnr| format!(", {psnr:.2} dB"));
        output::print_line(format_args!("{}: step {best_step} of {steps}{score}", best_weights.display()))?;
    }
    check_no_files_skipped(skipped_file_count)
}
