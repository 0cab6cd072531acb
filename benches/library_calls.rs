//! The Rust half of `benches/python_overhead.py`, which passes it a directory with `hazy/0.jpg` and `clear/0.jpg`.
//!
//! Each line on standard input is a call's name and an iteration count. The reply is the mean time in seconds.

use std::hint::black_box;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use tnet_engine::backend::Device;
use tnet_engine::infer::{Dehazer, Options, Plan, Request};
use tnet_engine::media::{Photo, read_rgb8};
use tnet_engine::metrics::{
    EvaluationSet, PredictionSource, SsimVariant, compute_psnr, compute_ssim, evaluate_examples,
};
use tnet_engine::model::Weights;
use tnet_engine::{Error, FileContext, Result};

fn main() -> Result<()> {
    let Some(directory) = std::env::args_os().nth(1).map(PathBuf::from).filter(|path| path.is_dir()) else {
        eprintln!("benches/python_overhead.py runs this benchmark");
        return Ok(());
    };
    let (hazy_path, output_path) = (directory.join("hazy/0.jpg"), directory.with_file_name("output.jpg"));
    let (hazy, clear) = (read_rgb8(&hazy_path)?, read_rgb8(&directory.join("clear/0.jpg"))?);
    let dehazer = Dehazer::new(&Device::cpu()?, &Weights::built_in()?, Options::default())?;
    let variant = SsimVariant::Uniform;
    let run_call = |name: &str| -> Result<()> {
        match name {
            "dehaze_array" | "dehaze_pillow" => _ = black_box(dehazer.dehaze_rgb8(&hazy)?),
            "dehaze_path" => _ = dehazer.dehaze(&mut Photo::open(&hazy_path)?.pixels)?,
            "dehaze_file" => {
                let (inputs, output) = (vec![hazy_path.clone()], Some(output_path.clone()));
                let plan = Plan::new(&Request { inputs, output, ..Request::default() })?;
                dehazer.dehaze_all(plan, &AtomicBool::new(false), drop)?;
                std::fs::remove_file(&output_path).in_file(&output_path)?;
            }
            "psnr" => _ = black_box(compute_psnr(black_box(&hazy), &clear)),
            "ssim" => _ = black_box(compute_ssim(black_box(&hazy), &clear, variant)),
            "evaluate" => {
                let examples = EvaluationSet::scan(&directory, None)?.scan.examples;
                let memory_limit = dehazer.device().options().get_available_host_memory();
                evaluate_examples(&examples, PredictionSource::Model(&dehazer), variant, memory_limit, || true)?;
            }
            _ => return Err(Error::Usage(format!("unknown call {name:?}"))),
        }
        Ok(())
    };
    for line in std::io::stdin().lines() {
        let line = line.in_file("standard input")?;
        let (name, iteration_count) = line.split_once(' ').unwrap_or((&line, "1"));
        let (iteration_count, start): (u32, _) = (iteration_count.parse().in_file("standard input")?, Instant::now());
        (0..iteration_count).try_for_each(|_| run_call(name))?;
        println!("{}", (start.elapsed() / iteration_count).as_secs_f64());
    }
    Ok(())
}
