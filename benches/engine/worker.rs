//! Subcommands for the Python benchmarks, which start this binary with a command name and a [`Job`] in JSON.

use std::io::{Read, stdin};
use std::time::Instant;

use serde::Deserialize;
use serde_json::json;
use tnet_engine::backend::cuda::{TUNING_CHOICES, TUNING_VARIABLE};
use tnet_engine::model::Objective;
use tnet_engine::optim::Optimiser;
use tnet_engine::train::Trainer;
use tnet_engine::{FileContext, Result, export, files};

use crate::job::Job;
use crate::profile::{self, Peak};

/// A line of the protocol that `benches/baselines/benchmark.py` describes.
#[derive(Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
enum Request {
    Load,
    Time { iteration_count: u64 },
}

/// Writes the model for the baselines.
pub fn export_model(job: &Job) -> Result<()> {
    let weights = job.create_weights();
    weights.save(&job.directory.join("model.safetensors"))?;
    files::write_atomically(&job.directory.join("model.onnx"), &export::encode_onnx(&weights, false)?)
}

pub fn print_tuning_choices() {
    println!("{}", json!({ "variable": TUNING_VARIABLE, "choices": TUNING_CHOICES.as_slice() }));
}

pub fn print_profile(job: &Job) -> Result<()> {
    let device = job.open_device()?;
    profile::print_kernel_table(&device, job, Peak::for_device(&device))
}

/// Answers each [`Request`] on standard input. `Load` writes the input and output pixels for the baselines.
pub fn serve_requests(job: &Job) -> Result<()> {
    let device = job.open_device()?;
    let mut pass = job.prepare(&device)?;
    println!("{}", json!({}));
    for line in stdin().lines() {
        let reply = match serde_json::from_str(&line.in_file("standard input")?).in_file("standard input")? {
            Request::Load => {
                pass.run(1)?;
                for (name, pixels) in [("hazy", &pass.hazy), ("clear", &pass.clear)] {
                    let path = job.directory.join(name);
                    std::fs::write(&path, pixels).in_file(path)?;
                }
                json!({ "version": device.description(), "memory_bytes": device.estimate_memory(&job.build_graph(&device)), "is_quantised": pass.is_quantised() })
            }
            Request::Time { iteration_count } => {
                let start = Instant::now();
                pass.run(iteration_count)?;
                json!({ "seconds": start.elapsed().as_secs_f64() / iteration_count as f64 })
            }
        };
        println!("{reply}");
    }
    Ok(())
}

/// Trains without dropout. Each record on standard input is an f64 learning rate, the hazy bytes and the clear bytes.
pub fn train_from_stdin(job: &Job) -> Result<()> {
    let objective = Objective { perceptual: 0.0, dropout: 0.0, ..Objective::PAPER };
    let mut trainer = Trainer::new(&job.open_device()?, &job.create_weights(), None, objective, Optimiser::default())?;
    trainer.compile_step(job.get_batch())?;
    let sample_count = job.get_batch().shape().element_count();
    let mut record = vec![0; size_of::<f64>() + 2 * sample_count];
    while stdin().read_exact(&mut record).is_ok() {
        let (learning_rate, pixels) = record.split_at(size_of::<f64>());
        trainer.upload_batch(&pixels[..sample_count], &pixels[sample_count..])?;
        trainer.start_step(0, 0, bytemuck::pod_read_unaligned(learning_rate))?;
        trainer.finish_step()?;
    }
    trainer.read_weights()?.save(&job.directory.join("trained.safetensors"))
}
