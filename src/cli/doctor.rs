//! `tnet-engine doctor`: lists the devices, and compares each with the CPU's widest instruction set.

use crate::backend::cuda::LaunchMode;
use crate::verification::{Comparison, DeviceReport, DeviceStatus, Errors, diagnose_devices};
use crate::{Error, Result};
use bytesize::ByteSize;

use super::options::DeviceArgs;
use super::output::{self, Logger};

#[derive(clap::Args)]
#[command(after_help = "With --device auto it checks every device. It exits with 1 if one gives wrong results, \
    or if the one that --device names cannot be used.")]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    logger: Logger,
}

pub fn run(args: Args) -> Result<()> {
    let options = args.device.to_options();
    args.logger.info("running Stack T-Net forward and backward on each device");
    let reports = diagnose_devices(&options)?;
    let problem = reports.iter().find_map(|report| report.describe_problem(options.choice));
    if args.json {
        let version = env!("CARGO_PKG_VERSION");
        output::print_line(serde_json::json!({ "version": version, "ok": problem.is_none(), "devices": reports }))?;
    } else {
        reports.iter().map(format_report).try_for_each(output::print_line)?;
    }
    problem.map_or(Ok(()), |problem| Err(Error::Failed(problem)))
}

fn format_report(report: &DeviceReport) -> String {
    let description = report.description.as_ref().map_or_default(|description| format!(" ({description})"));
    let free_memory = report.free_memory.map_or_default(|bytes| format!(", {} free", ByteSize(bytes)));
    let retry = report
        .retry
        .as_ref()
        .map_or_default(|status| format!("\n  retried {}:\n  {}", LaunchMode::Serial, format_status(status)));
    format!("{}{description}{free_memory}\n  {}{retry}", report.device, format_status(&report.status))
}

fn format_status(status: &DeviceStatus) -> String {
    match status {
        DeviceStatus::Reference => "the reference".into(),
        DeviceStatus::Ok(Comparison { errors, .. }) => format!("ok, with relative errors: {}", format_errors(errors)),
        DeviceStatus::Mismatch(Comparison { errors, limits, worst_tensor }) => {
            let [errors, limits] = [errors, limits].map(format_errors);
            format!("MISMATCH, with relative errors: {errors} ({worst_tensor})\n  the limits are: {limits}")
        }
        DeviceStatus::Failed { reason } => format!("FAILED: {reason}"),
        DeviceStatus::Unavailable { reason } => format!("unavailable: {reason}"),
    }
}

fn format_errors(errors: &Errors) -> String {
    errors.to_named_values().map(|(name, error)| format!("{name} {error:.1e}")).join(", ")
}
