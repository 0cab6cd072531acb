//! The emulator's performance counters for full-size workloads on an H100-like GPU, from a sample of each launch's
//! blocks. With `--nocapture`, these tests print each kernel's totals. `docs/cuda.md` lists the limits.

use std::collections::BTreeMap;

use tnet_engine::backend::StepParameters;
use tnet_engine::graph::*;
use tnet_engine::model::{Batch, Layout, Objective, Outputs, TNet, Variant};

use crate::devices::{self, get_result_path};
use crate::driver::{Emulator, LaunchCounts};

const MMA_FLOPS: f64 = 2.0 * 16.0 * 8.0 * 16.0;

/// Returns each launch's counters, with its useful FLOPs and minimum traffic.
fn collect_counters(emulator: Emulator, checked: bool, graph: &Graph) -> Vec<(LaunchCounts, Cost)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let emulator = emulator
        .with_setting("ARCH", 90)
        .with_setting("MEMORY_MB", 200_000)
        .with_setting("RESULT", file.path().display());
    let counts = emulator.collect_launch_counts(|| {
        let session = devices::open("", checked).open_session(&vec![0.0; 5_000_000], graph.trainable_count).unwrap();
        let mut program = session.compile(graph).unwrap();
        let inputs: Vec<_> = graph.inputs.iter().map(|&id| vec![0; graph.buffer(id).bytes(0)]).collect();
        program.upload(&inputs.iter().map(Vec::as_slice).collect::<Vec<_>>()).unwrap();
        let profile = program.profile(&StepParameters::default()).unwrap();
        let costs: Vec<_> = profile.iter().map(|step| [step.cost.flops, step.cost.bytes]).collect();
        std::fs::write(get_result_path(), bytemuck::cast_slice(&costs)).unwrap();
    });
    let costs: Vec<[u64; 2]> = bytemuck::pod_collect_to_vec(&std::fs::read(file.path()).unwrap());
    let counts: Vec<_> = counts.into_iter().filter(|launch| launch.kernel != "pack_weights").collect();
    assert_eq!(counts.len(), costs.len());
    counts.into_iter().zip(costs.into_iter().map(|[flops, bytes]| Cost { flops, bytes })).collect()
}

#[derive(Default)]
struct Totals {
    launches: usize,
    flops: f64,
    useful_flops: f64,
    bytes: f64,
    min_bytes: f64,
}

impl Totals {
    fn add(&mut self, counts: &LaunchCounts, cost: Cost) {
        self.launches += 1;
        self.flops += counts.mma_count as f64 * MMA_FLOPS;
        self.useful_flops += cost.flops as f64;
        self.bytes += (counts.sector_bytes_read + counts.sector_bytes_written) as f64;
        self.min_bytes += cost.bytes as f64;
    }
}

/// Whether the launch is memory-bound on an H100: its tensors exceed the L2 cache, and its arithmetic intensity is low.
/// The counters measure requests, so for other launches they overstate DRAM traffic.
fn is_memory_bound(cost: Cost) -> bool {
    cost.bytes > 50_000_000 && cost.flops < 200 * cost.bytes
}

/// Prints each kernel's totals, and asserts the FLOP, traffic and bank conflict targets.
fn assert_counter_targets(graph: &Graph) {
    let launches = collect_counters(Emulator::new().with_setting("SMS", 132).with_setting("SAMPLE", 4), false, graph);
    let (mut kernels, mut all) = (BTreeMap::<_, Totals>::new(), Totals::default());
    for (counts, cost) in &launches {
        kernels
            .entry(counts.kernel.clone() + if is_memory_bound(*cost) { " *" } else { "" })
            .or_default()
            .add(counts, *cost);
        all.add(counts, *cost);
    }
    println!("kernel (* bound by memory)   launches    GFLOP  mma/useful     min MB    bytes/min");
    for (kernel, sum) in kernels.iter().chain([(&"all".into(), &all)]) {
        let (work, traffic) = (sum.flops / sum.useful_flops.max(1.0), sum.bytes / sum.min_bytes);
        let (launches, gigaflops, megabytes) = (sum.launches, sum.useful_flops / 1e9, sum.min_bytes / 1e6);
        let work = if gigaflops > 0.0 { format!("{work:.2}") } else { "-".into() };
        println!("{kernel:28} {launches:8} {gigaflops:8.1} {work:>11} {megabytes:10.1} {traffic:12.2}");
    }
    for (counts, _) in &launches {
        assert_eq!(counts.bank_conflicts, 0, "{} at {}", counts.kernel, counts.worst_conflict_location);
    }
    assert_eq!(all.useful_flops, graph.count_flops() as f64);
    assert!(all.flops < 1.25 * all.useful_flops);
    let is_streaming = |kernel: &str| kernel.starts_with("dense") || kernel.ends_with('*');
    for (kernel, sum) in kernels.iter().filter(|(kernel, _)| is_streaming(kernel)) {
        assert!(sum.bytes < 1.3 * sum.min_bytes, "{kernel}");
    }
}

#[test]
fn inference_at_1080p_meets_counter_targets() {
    let batch = Batch { images: 1, height: 1080, width: 1920, sample: Sample::U8, stages: 1 };
    assert_counter_targets(&TNet::new(Variant::default()).build_inference_graph(batch, Outputs::Last));
}

#[test]
fn training_at_paper_batch_size_meets_counter_targets() {
    let batch = Batch { images: 14, height: 256, width: 256, sample: Sample::U8, stages: 1 };
    let graph = TNet::new(Variant::default()).build_loss_graph(batch, Objective::PAPER, Outputs::None);
    assert_counter_targets(&graph.build_backward(&BackwardOptions { update: true, ..BackwardOptions::default() }));
}

#[test]
fn next_stage_input_is_fused_in_training() {
    let batch = Batch { images: 1, height: 8, width: 8, sample: Sample::U8, stages: 3 };
    let graph = TNet::new(Variant { levels: 1, trunk_pairs: 1, ..Variant::default() }).build_loss_graph(
        batch,
        Objective { perceptual: 0.0, ..Objective::PAPER },
        Outputs::None,
    );
    let launches = collect_counters(
        Emulator::new().with_setting("SAMPLE", 1),
        false,
        &graph.build_backward(&BackwardOptions::default()),
    );
    // The target, and the first stage's input.
    assert_eq!(launches.iter().filter(|launch| launch.0.kernel == "pixels_in").count(), 2);
}

/// Each buffer has its own allocation here, so a kernel whose offsets wrap at 32 bits never exceeds 2^32 in one.
#[test]
fn offsets_above_32_bits_do_not_wrap() {
    const MAX_32_BIT_OFFSET: u64 = 1 << 32;
    let (mut layout, mut graph) = (Layout::default(), Graph::new(usize::MAX));
    let pixels = graph.add_input(Shape::new(3, 1, 8192, 8192), Sample::U8);
    let input = graph.import_pixels(pixels, 1.0, 0.0, ConcatPrefix::None);
    let target = graph.conv(input, layout.declare_conv("in", 1, 16, 3), true);
    let dense = graph.dense_block(target, layout.declare_dense_block("block", 16));
    let down = graph.conv(dense, Filter { stride: 2, ..layout.declare_conv("down", 16, 64, 3) }, true);
    let up = graph.conv_with_output_size(
        down,
        Filter { stride: 2, transposed: true, ..layout.declare_conv("up", 64, 16, 3) },
        true,
        [8192; 2],
    );
    let prediction =
        graph.weighted_sum((dense, Factor::Scalar(layout.declare_constant("alpha", &[1], 1.0))), (up, Factor::One));
    graph.add_loss(LossTerm { prediction, target, function: LossFunction::L1, weight: 1.0 });
    graph.trainable_count = layout.end();

    // Many multiprocessors make small blocks, so that a few are quick to run.
    let launches = collect_counters(
        Emulator::new().with_setting("SMS", 16_000).with_setting("SAMPLE", 4),
        true,
        &graph.build_backward(&BackwardOptions::default()),
    );
    let large: Vec<_> =
        launches.iter().filter(|launch| launch.1.bytes > MAX_32_BIT_OFFSET).map(|launch| &launch.0).collect();
    assert!(large.len() >= 14, "{}", large.len());
    for LaunchCounts { kernel, max_read_offset, max_write_offset, .. } in large {
        assert!(
            *max_read_offset > MAX_32_BIT_OFFSET || kernel == "pixels_in",
            "{kernel} read up to offset {max_read_offset}"
        );
        assert!(
            *max_write_offset > MAX_32_BIT_OFFSET || kernel.starts_with("weight_gradient"),
            "{kernel} wrote up to offset {max_write_offset}"
        );
    }
}
