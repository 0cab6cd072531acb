//! Criterion groups for each kernel family and for whole passes, then a profile of a pass, on each device present.
//!
//! `cargo bench --bench engine -- cpu/dense` runs some groups, and `-- profile` the profiles alone.

mod job;
mod kernels;
mod profile;
mod worker;

use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode};
use job::{Job, Workload};
use kernels::{CompiledGraph, FAMILIES};
use tnet_engine::backend::Device;
use tnet_engine::backend::cuda::TUNING_VARIABLE;
use tnet_engine::graph::{Cost, Shape};
use tnet_engine::{Error, Result};

fn main() -> Result<()> {
    // Enable autotuning, so that the GPU's timings match those of a long-running job.
    if std::env::var_os(TUNING_VARIABLE).is_none() {
        // SAFETY: no other thread has been started.
        unsafe { std::env::set_var(TUNING_VARIABLE, "autotune") };
    }
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if arguments == ["list-tuning-choices"] {
        worker::print_tuning_choices();
        return Ok(());
    }
    if let [command, job] = &arguments[..]
        && job.starts_with('{')
    {
        let job = serde_json::from_str(job).map_err(|cause| Error::Usage(cause.to_string()))?;
        return match command.as_str() {
            "export" => worker::export_model(&job),
            "serve" => worker::serve_requests(&job),
            "train" => worker::train_from_stdin(&job),
            "profile" => worker::print_profile(&job),
            _ => Err(Error::Usage(format!("unknown command {command:?}"))),
        };
    }
    let filter = arguments.iter().find(|argument| !argument.starts_with('-'));
    let gpu = Some(Device::open_unverified(&Default::default())?)
        .filter(|device| device.uses_half_precision() && !job::is_emulator(device));
    let timing = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300));
    let mut criterion = timing.measurement_time(Duration::from_secs(1)).configure_from_args();
    for device in gpu.into_iter().chain([Device::cpu()?]) {
        let name = if device.uses_half_precision() { "cuda" } else { "cpu" };
        if filter.is_none_or(|filter| !filter.ends_with("profile")) {
            benchmark_families(&mut criterion, &device, name)?;
            benchmark_passes(&mut criterion, &device, name);
        }
        // `cargo test --benches` does not pass `--bench`, and must not run the profiles.
        let timed = arguments.iter().any(|argument| argument == "--bench");
        if timed && filter.is_none_or(|filter| format!("{name}/profile").contains(filter)) {
            let peak = profile::Peak::for_device(&device);
            list_jobs(&device)[1..].iter().try_for_each(|job| profile::print_kernel_table(&device, job, peak))?;
        }
    }
    criterion.final_summary();
    Ok(())
}

fn list_jobs(device: &Device) -> [Job; 4] {
    let (photo, batch) =
        if device.uses_half_precision() { ([1, 1920, 1080], [14, 256, 256]) } else { ([1, 620, 460], [4, 128, 128]) };
    [(Workload::Infer, [1, 256, 256]), (Workload::Infer, photo), (Workload::Step, batch), (Workload::Paper, batch)]
        .map(|(workload, size)| Job::new(workload, size))
}

/// `run(count)` returns the seconds for `count` iterations. Prints FLOP/s and bytes/s; Criterion reports only one.
fn measure_throughput(group: &mut BenchmarkGroup<WallTime>, name: String, cost: Cost, mut run: impl FnMut(u64) -> f64) {
    let mut samples = Vec::new();
    group.sampling_mode(SamplingMode::Flat).bench_function(name, |bencher| {
        bencher.iter_custom(|count| {
            let seconds = run(count);
            samples.push(seconds / count as f64);
            Duration::from_secs_f64(seconds)
        });
    });
    samples.sort_by(f64::total_cmp);
    if let Some(median) = samples.get(samples.len() / 2) {
        let [flops, bytes] = [cost.flops, cost.bytes].map(|amount| amount as f64 / median / 1e9);
        println!("{:24}rates:  {flops:.1} GFLOP/s, {bytes:.1} GB/s\n", "");
    }
}

fn benchmark_families(criterion: &mut Criterion, device: &Device, device_name: &str) -> Result<()> {
    let batch_size = if device.uses_half_precision() { 14 } else { 1 };
    for (family, channels, level, build) in FAMILIES {
        let (graph, values) = kernels::build_graph(Shape::new(batch_size, channels, 256 >> level, 256 >> level), build);
        let mut compiled = CompiledGraph::new(device, &graph, &values)?;
        let mut group = criterion.benchmark_group(format!("{device_name}/{family}"));
        // The loss and the conversion of pixels are the same in every family, so one family shows them.
        let is_shared = |kernel: &str| ["pixels", "loss"].iter().any(|word| kernel.to_lowercase().contains(word));
        for (index, step) in compiled.profile()?.into_iter().enumerate() {
            if step.cost.bytes > 0 && (family == "pointwise/weighted_sum" || !is_shared(&step.kernel)) {
                measure_throughput(&mut group, format!("{index} {}", step.kernel), step.cost, |count| {
                    (0..count).map(|_| compiled.profile().unwrap()[index].seconds).sum()
                });
            }
        }
    }
    Ok(())
}

fn benchmark_passes(criterion: &mut Criterion, device: &Device, device_name: &str) {
    let mut group = criterion.benchmark_group(format!("{device_name}/pass"));
    for job in list_jobs(device) {
        let cost =
            job.build_graph(device).compute_costs(if device.uses_half_precision() { 2 } else { 4 }).into_iter().sum();
        let mut pass = None;
        measure_throughput(&mut group, job.format_name(), cost, |count| {
            let pass = pass.get_or_insert_with(|| job.prepare(device).unwrap());
            let start = Instant::now();
            pass.run(count).unwrap();
            start.elapsed().as_secs_f64()
        });
    }
}
