//! Lowers graph operations to CPU steps: operator fusion and memory planning.

use std::ops::Range;

use super::conv::Conv;
use super::packing::{PackingSpec, uses_winograd};
use super::simd::ChannelVector;
use crate::graph::{Access, Epilogue, Factor, Filter, Graph, Id, MemoryPlan, Op};

/// A convolution with its ReLU.
#[derive(Clone, Copy)]
pub struct Layer {
    pub filter: Filter,
    pub relu: bool,
}

pub enum Kernel {
    Unfused(Op),
    Conv {
        input: Id,
        /// A fused transposed convolution that runs in bands before `layer`, and the intermediate buffer.
        first: Option<(Layer, Id)>,
        layer: Layer,
        /// A fused weighted sum: its other term, and the factor on this convolution's output.
        weighted_sum: Option<((Id, Factor), Factor)>,
        epilogue: Epilogue,
    },
}

pub struct Step {
    pub kernel: Kernel,
    /// The indices of the graph operations that this step implements.
    pub ops: Range<usize>,
    pub access: Access,
    pub packings: Vec<PackingSpec>,
}

pub struct LoweredGraph {
    pub steps: Vec<Step>,
    /// The size of each buffer in bytes, or 0 if it is never stored.
    pub sizes: Vec<usize>,
    pub plan: MemoryPlan,
}

impl LoweredGraph {
    /// `is_quantised` selects 16-bit operands for every convolution and dense block of the forward pass.
    pub fn new(graph: &Graph, is_quantised: bool) -> Self {
        let read_counts = graph.count_reads();
        let mut sizes: Vec<usize> = graph.buffers.iter().map(|buffer| buffer.bytes(size_of::<f32>())).collect();
        let mut steps = Vec::new();
        let mut next = 0;
        while next < graph.ops.len() {
            let (kernel, fused_count) = fuse_ops(&graph.ops[next..], &read_counts);
            let mut packings: Vec<_> = match kernel {
                Kernel::Conv { first, layer, .. } => first
                    .iter()
                    .map(|first| first.0)
                    .chain([layer])
                    .map(|layer| PackingSpec::from_filter(layer.filter))
                    .collect(),
                Kernel::Unfused(Op::DenseBlock { block, .. }) => PackingSpec::from_dense_block(block),
                Kernel::Unfused(Op::DenseBlockBackward { block, .. }) => PackingSpec::from_dense_block_adjoint(block),
                Kernel::Unfused(_) => Vec::new(),
            };
            packings.iter_mut().for_each(|packing| packing.is_quantised = is_quantised);
            if let Kernel::Unfused(Op::DenseBlock { hidden, .. }) = kernel
                && read_counts[hidden.0] == 0
            {
                sizes[hidden.0] = 0;
            }
            if let Kernel::Conv { first: Some((_, intermediate)), .. } = kernel {
                sizes[intermediate.0] =
                    Conv::compute_band_extent(graph.shape(intermediate)).len() * size_of::<ChannelVector>();
            }
            steps.push(Step { access: kernel.access(), kernel, ops: next..next + fused_count, packings });
            next += fused_count;
        }
        // Graph inputs and outputs persist between runs, so they are live from before the first step until after the
        // last.
        let host = || Access { reads: [&graph.inputs[..], &graph.outputs].concat(), writes: Vec::new() };
        let accesses: Vec<_> =
            [host()].into_iter().chain(steps.iter().map(|step| step.access.clone())).chain([host()]).collect();
        Self { plan: MemoryPlan::new(&sizes, &accesses), steps, sizes }
    }
}

/// Returns the kernel for `ops[0]`, and the number of operations fused into it.
fn fuse_ops(ops: &[Op], read_counts: &[usize]) -> (Kernel, usize) {
    let Op::Conv { input, filter, relu, mut epilogue } = ops[0] else { return (Kernel::Unfused(ops[0]), 1) };
    let is_fusable = |epilogue: Epilogue| epilogue == epilogue.output.into() && read_counts[epilogue.output.0] == 1;
    let (mut first, mut layer, mut weighted_sum, mut fused_count) = (None, Layer { filter, relu }, None, 1);
    if let Some(&Op::Conv { input: intermediate, filter: second, relu, epilogue: second_epilogue }) =
        ops.get(fused_count)
        && (intermediate == epilogue.output && is_fusable(epilogue))
        && (filter.transposed && filter.stride == 2 && (uses_winograd(second) || second.kernel == 1))
    {
        (first, layer, epilogue) = (Some((layer, intermediate)), Layer { filter: second, relu }, second_epilogue);
        fused_count += 1;
    }
    if let Some(&Op::WeightedSum { terms: [other, own], output }) = ops.get(fused_count)
        && (own.0 == epilogue.output && is_fusable(epilogue))
    {
        (weighted_sum, epilogue) = (Some((other, own.1)), output.into());
        fused_count += 1;
    }
    (Kernel::Conv { input, first, layer, weighted_sum, epilogue }, fused_count)
}

impl Kernel {
    fn access(&self) -> Access {
        match *self {
            Self::Unfused(op) => op.access(),
            Self::Conv { input, first, weighted_sum, epilogue, .. } => Access {
                reads: [
                    Some(input),
                    weighted_sum.map(|weighted_sum| weighted_sum.0.0),
                    epilogue.accumulate,
                    epilogue.relu_mask,
                ]
                .into_iter()
                .flatten()
                .collect(),
                writes: first.map(|first| first.1).into_iter().chain([epilogue.output]).collect(),
            },
        }
    }

    /// The kernel's label in profiles.
    pub fn name(&self) -> String {
        let describe_geometry = |filter: Filter| match (filter.kernel, filter.stride, filter.transposed) {
            (1, ..) => "1x1",
            (_, 1, _) => "3x3",
            (_, _, false) => "stride 2",
            (_, _, true) => "transposed",
        };
        let name = match *self {
            Self::Conv { first: Some(_), .. } => "up block",
            Self::Conv { layer: Layer { filter, .. }, .. } | Self::Unfused(Op::Conv { filter, .. }) => {
                return format!("conv {}", describe_geometry(filter));
            }
            Self::Unfused(Op::ConvWeightGradient { filter, .. }) => {
                return format!("weight gradient {}", describe_geometry(filter));
            }
            Self::Unfused(Op::DenseBlock { .. }) => "dense block",
            Self::Unfused(Op::DenseBlockBackward { .. }) => "dense block input gradient",
            Self::Unfused(Op::DenseBlockWeightGradient { .. }) => "dense block weight gradient",
            Self::Unfused(Op::ImportPixels { .. } | Op::ExportPixels { .. }) => "pixels",
            Self::Unfused(
                Op::WeightedSum { .. } | Op::Scale { .. } | Op::FactorGradient { .. } | Op::Dropout { .. },
            ) => "elementwise",
            Self::Unfused(Op::BatchNorm { .. } | Op::BatchNormBackward { .. } | Op::UpdateRunningStatistics { .. }) => {
                "batch norm"
            }
            Self::Unfused(Op::PositionAttention { .. } | Op::PositionAttentionBackward { .. }) => "position attention",
            Self::Unfused(Op::ChannelAttention { .. } | Op::ChannelAttentionBackward { .. }) => "channel attention",
            Self::Unfused(Op::MaxPool { .. } | Op::MaxPoolBackward { .. }) => "max pool",
            Self::Unfused(Op::Loss { .. } | Op::LossGradient { .. }) => "loss",
            Self::Unfused(Op::ZeroGradients | Op::GradientNorm | Op::Adam | Op::UpdateEigenbases { .. }) => "adam",
            Self::Unfused(Op::Suspend) => "suspend",
        };
        name.into()
    }
}
