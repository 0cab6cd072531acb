//! Per-kernel times of a pass, compared with the hardware's roofline.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::time::Instant;

use fearless_simd::{Level, dispatch, prelude::*};
use rayon::prelude::*;
use tnet_engine::Result;
use tnet_engine::backend::{Device, StepTime};
use tnet_engine::graph::Cost;

use crate::job::{Job, create_vgg};
use crate::kernels::CompiledGraph;

const RUN_COUNT: usize = 3;

#[derive(Clone, Copy)]
pub struct Peak {
    flops_per_second: f64,
    bytes_per_second: f64,
}

impl Peak {
    /// Measured on a CPU; read from the environment, or assumed, on a GPU.
    pub fn for_device(device: &Device) -> Self {
        let (peak, source) = if device.uses_half_precision() {
            let read_variable = |name, default| std::env::var(name).map_or(default, |text| text.parse().expect(name));
            let peak = Self {
                flops_per_second: read_variable("TNET_PEAK_TFLOPS", 600.0) * 1e12,
                bytes_per_second: read_variable("TNET_PEAK_GBS", 3000.0) * 1e9,
            };
            (peak, "assumed: an H100's, unless TNET_PEAK_TFLOPS and TNET_PEAK_GBS are set")
        } else {
            let peak = Self { flops_per_second: measure_fma_throughput(), bytes_per_second: measure_copy_bandwidth() };
            (peak, "measured: multiply-adds in registers, and a copy in main memory")
        };
        println!(
            "\n{}: peak {:.3} TFLOP/s and {:.0} GB/s ({source})",
            device.description(),
            peak.flops_per_second / 1e12,
            peak.bytes_per_second / 1e9
        );
        println!(
            "FLOPs are those of the direct formula, and bytes those of each buffer once. Winograd and caches can exceed the peak."
        );
        peak
    }
}

fn measure_min_seconds(mut work: impl FnMut()) -> f64 {
    let mut measure_seconds = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..5).map(&mut measure_seconds).fold(f64::INFINITY, f64::min)
}

fn measure_fma_throughput() -> f64 {
    /// Returns its FLOPs. Twelve chains hide the latency, and fit AVX2's sixteen registers.
    #[inline(always)]
    fn run_fma_chains<S: Simd>(simd: S) -> usize {
        const ROUNDS: usize = 10_000_000;
        let [gain, offset] = black_box([0.5, 1.0]).map(|value| S::f32s::splat(simd, value));
        let mut sums = black_box([offset; 12]);
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = sum.mul_add(gain, offset);
            }
        }
        2 * ROUNDS * size_of_val(&black_box(sums)) / size_of::<f32>()
    }
    let mut flops = 0;
    let seconds = measure_min_seconds(|| {
        flops = rayon::broadcast(|_| dispatch!(Level::new(), simd => run_fma_chains(simd))).iter().sum()
    });
    flops as f64 / seconds
}

fn measure_copy_bandwidth() -> f64 {
    let (from, mut to) = (vec![1u8; 256 << 20], vec![0u8; 256 << 20]);
    let chunk = from.len().div_ceil(rayon::current_num_threads());
    let copy_buffer = || {
        black_box(&mut to)
            .par_chunks_mut(chunk)
            .zip(from.par_chunks(chunk))
            .for_each(|(to, from)| to.copy_from_slice(from))
    };
    2.0 * from.len() as f64 / measure_min_seconds(copy_buffer)
}

pub fn print_kernel_table(device: &Device, job: &Job, peak: Peak) -> Result<()> {
    let mut compiled = CompiledGraph::new(
        device,
        &job.build_graph(device),
        &[job.create_weights().values, create_vgg().values].concat(),
    )?;
    let mut steps = compiled.profile()?;
    for _ in 1..RUN_COUNT {
        steps
            .iter_mut()
            .zip(compiled.profile()?)
            .for_each(|(best, repeat)| best.seconds = best.seconds.min(repeat.seconds));
    }
    let mut kernels: BTreeMap<&str, Vec<&StepTime>> = BTreeMap::new();
    steps.iter().for_each(|step| kernels.entry(&step.kernel).or_default().push(step));
    let sum_seconds = |steps: &[&StepTime]| steps.iter().map(|step| step.seconds).sum::<f64>();
    let mut rows: Vec<_> = kernels.into_iter().collect();
    rows.sort_by(|a, b| sum_seconds(&b.1).total_cmp(&sum_seconds(&a.1)));
    rows.push(("all", steps.iter().collect()));
    let total = sum_seconds(&rows[rows.len() - 1].1);

    println!("\n{} on {}, each step's best of {RUN_COUNT} runs", job.format_name(), device.name());
    println!("{:<34}calls         ms  % time   TFLOP/s     GB/s  of peak  x floor", "kernel");
    for (kernel, steps) in rows {
        let (seconds, Cost { flops, bytes }) = (sum_seconds(&steps), steps.iter().map(|step| step.cost).sum());
        let compute_roofline_seconds = |step: &&StepTime| {
            (step.cost.flops as f64 / peak.flops_per_second).max(step.cost.bytes as f64 / peak.bytes_per_second)
        };
        let roofline_seconds: f64 = steps.iter().map(compute_roofline_seconds).sum();
        println!(
            "{kernel:<34}{:>5}{:>11.3}{:>7.1}%{:>10.3}{:>9.1}{:>8.0}%{:>9}",
            steps.len(),
            seconds * 1e3,
            100.0 * seconds / total,
            flops as f64 / seconds / 1e12,
            bytes as f64 / seconds / 1e9,
            100.0 * flops as f64 / seconds / peak.flops_per_second,
            if roofline_seconds > 0.0 { format!("{:.2}", seconds / roofline_seconds) } else { "-".into() },
        );
    }
    Ok(())
}
