//! `tnet-engine export`.

use std::path::PathBuf;

use crate::Result;
use crate::export::ExportRequest;
use crate::model::Precision;
use bytesize::ByteSize;
use serde_json::json;

use super::options::ModelArgs;
use super::output::{self, Logger};

const EXAMPLES: &str = "\
Examples:
  tnet-engine export -o model.onnx --pipeline
  tnet-engine export --weights SOTS_haze_best_4_3 -o model.safetensors";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The file to write: .safetensors or .onnx
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Store a .safetensors file's filters in fp16, for half the size
    #[arg(long)]
    half: bool,
    /// Include the resize and the guided upsampling in an .onnx file, so that it computes what infer does
    #[arg(long)]
    pipeline: bool,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
    /// Print what was written as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    logger: Logger,
}

pub fn run(args: Args) -> Result<()> {
    let path = &args.output;
    let request = ExportRequest {
        output: path,
        input: args.model.weights.as_deref(),
        precision: if args.half { Precision::Half } else { Precision::Single },
        include_pipeline: args.pipeline,
        overwrite: args.overwrite,
    };
    request.check()?;
    let weights = args.model.load()?;
    let byte_count = request.write_weights(&weights)?;
    let resolution = weights.working_size.map_or("no working size".into(), |size| format!("working size {size}"));
    let stages = weights.resolve_stages(None);
    args.logger.info(format_args!("wrote {} ({}): K = {stages}, {resolution}", path.display(), ByteSize(byte_count)));
    if !args.pipeline
        && weights.working_size.is_some()
        && path.extension().is_some_and(|name| name.eq_ignore_ascii_case("onnx"))
    {
        args.logger.info("this is the network alone, for images at the working size; --pipeline accepts any photo");
    }
    if args.json {
        let (output, working_size) = (path.display().to_string(), weights.working_size);
        output::print_line(
            json!({ "output": output, "bytes": byte_count, "stages": stages, "working_size": working_size }),
        )?;
    }
    Ok(())
}
