//! `tnet-engine info`.

use std::path::PathBuf;

use crate::Result;
use crate::graph::Sample;
use crate::model::{Batch, Outputs};
use serde_json::json;

use super::options::ModelArgs;
use super::output::{self, Logger};

/// The widths and heights at which the FLOP count is reported.
const FLOP_COUNT_SIZES: [(usize, usize); 2] = [(256, 256), (1920, 1080)];

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tnet-engine info\n  tnet-engine info run/best.safetensors --json")]
pub struct Args {
    /// A .safetensors file or a PyTorch checkpoint [default: the built-in model]
    #[arg(conflicts_with = "weights")]
    file: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    _logger: Logger,
}

pub fn run(args: Args) -> Result<()> {
    let model = ModelArgs { weights: args.file.or(args.model.weights), ..args.model };
    let (weights, file) = (model.load_without_default_stages()?, model.weights);
    let (tnet, stages) = (weights.build_architecture()?, weights.resolve_stages(None));
    let flop_counts = FLOP_COUNT_SIZES.map(|(width, height)| {
        let batch = Batch { images: 1, height, width, sample: Sample::U8, stages };
        (format!("{width}x{height}"), tnet.build_inference_graph(batch, Outputs::Last).count_flops())
    });
    let variant = json!(weights.variant);
    if args.json {
        return output::print_line(json!({
            "file": file.map(|file| file.display().to_string()),
            "variant": variant,
            "stages": stages,
            "working_size": weights.working_size,
            "normalise_exposure": weights.normalise_exposure,
            "parameters": tnet.trainable_count(),
            "flops": serde_json::Value::from_iter(flop_counts),
            "origin": weights.origin,
        }));
    }
    let print_row = |name: &str, value: &dyn std::fmt::Display| output::print_line(format_args!("{name:<13} {value}"));
    print_row("model", &file.map_or("built in".into(), |file| file.display().to_string()))?;
    print_row("levels", &weights.variant.levels)?;
    print_row("trunk pairs", &weights.variant.trunk_pairs)?;
    for option in ["skip", "bottleneck", "form"] {
        print_row(option, &variant[option].as_str().unwrap_or_default())?;
    }
    let stages_note = if weights.stages.is_none() { " (default; not stored in the file)" } else { "" };
    print_row("stages", &format_args!("{stages}{stages_note}"))?;
    let working_size = weights.working_size.map(|size| format!("{size} pixels on the shorter side"));
    print_row("working size", &working_size.as_deref().unwrap_or("none: photos run at full resolution"))?;
    print_row("exposure", &if weights.normalise_exposure { "normalised if underexposed" } else { "unchanged" })?;
    print_row("parameters", &tnet.trainable_count())?;
    for (size, flops) in flop_counts {
        print_row("cost", &format_args!("{:.1} GFLOP at {size}", flops as f64 / 1e9))?;
    }
    weights.origin.iter().try_for_each(|(key, value)| print_row("origin", &format_args!("{key}: {value}")))
}
