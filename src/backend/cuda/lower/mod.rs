//! Lowers a graph's operations to kernel launches, fusing adjacent ones where that saves a pass over memory.
//!
//! A graph is lowered twice. The sizing pass has no addresses, and only determines the memory requirements.

mod args;
mod attention;
mod conv;
mod dense;
mod loss;
mod norm;
mod optimiser;
mod order;
mod pointwise;
mod tiles;
mod weight_gradient;

pub use args::RunState;

use std::collections::HashSet;
use std::ops::Range;

use bytemuck::Pod;

use super::Target;
use super::driver::{Address, Launch};
use super::parameters::Parameters;
use super::weights::{PackedWeights, WeightMatrix};
use crate::backend::ParameterBuffer;
use crate::graph::{Access, Buffer, CHANNEL_BLOCK_SIZE, Cost, Graph, Id, MemoryPlan, Op, Param, Shape};

const ELEMENT_BYTES: usize = 2;
const PIXEL_BYTES: usize = CHANNEL_BLOCK_SIZE * ELEMENT_BYTES;
const WARP_SIZE: usize = 32;

/// The stream that a step runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamAssignment {
    Main,
    Side,
    /// On the main stream, after all earlier work on the side stream.
    Join,
}

/// Other launches that compute the same bits as a step's default launch, for the autotuner to choose from.
#[derive(Default)]
pub struct Variants {
    /// Equal for steps that take the same time.
    pub shape: String,
    /// Each with its name.
    pub launches: Vec<(String, Launch)>,
}

pub struct Step {
    pub launch: Launch,
    pub variants: Variants,
    pub assignment: StreamAssignment,
    pub access: Access,
    /// Its useful FLOPs and minimum memory traffic.
    pub cost: Cost,
}

#[derive(Clone, Copy)]
pub struct Addresses<'a> {
    pub buffers: &'a [Address],
    pub packed: &'a PackedWeights,
    pub parameters: &'a Parameters,
    pub tables: Address,
    pub run: Address,
}

#[derive(Default)]
pub struct Lowered {
    pub steps: Vec<Step>,
    /// The index of the first step after [`Op::Suspend`].
    pub second_pass_start: Option<usize>,
    /// The bytes of the graph's buffers, then of scratch buffers. Inputs are allocated separately, and have size 0.
    pub sizes: Vec<usize>,
    pub matrices: HashSet<WeightMatrix>,
    /// Constant data that kernels read.
    pub tables: Vec<u8>,
    /// The minimum lengths of the session's parameter and gradient vectors.
    pub values_end: usize,
    pub gradients_end: usize,
}

/// Each input's byte offset in the input buffer, followed by that buffer's size.
pub fn compute_input_offsets(graph: &Graph) -> Vec<usize> {
    let ends = graph.inputs.iter().scan(0, |end, &id| {
        *end += graph.buffer(id).bytes(ELEMENT_BYTES).next_multiple_of(MemoryPlan::ALIGNMENT);
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

/// The steps of each pass. `second_pass_start` is that of [`Lowered`].
pub fn split_passes(steps: &[Step], second_pass_start: Option<usize>) -> Vec<&[Step]> {
    second_pass_start.map_or(vec![steps], |start| vec![&steps[..start], &steps[start..]])
}

impl Lowered {
    pub fn new(target: &Target, graph: &Graph, addresses: Option<Addresses>) -> Self {
        let ops = order::hoist_feedback(&graph.ops);
        let (ops, assignments): (Vec<Op>, Vec<StreamAssignment>) = if target.tuning.no_side_stream {
            ops.into_iter().map(|op| (op, StreamAssignment::Main)).unzip()
        } else {
            order::hoist_laterals(&ops).into_iter().unzip()
        };
        let mut sizes: Vec<_> = graph.buffers.iter().map(|buffer| buffer.bytes(ELEMENT_BYTES)).collect();
        graph.inputs.iter().for_each(|id| sizes[id.0] = 0);
        let mut lowering = Lowering {
            target,
            graph,
            addresses,
            read_counts: graph.count_reads(),
            signs: Vec::new(),
            assignment: StreamAssignment::Main,
            access: Access::default(),
            counted_views: HashSet::new(),
            cost: Cost::default(),
            lowered: Self { sizes, ..Self::default() },
        };
        let losses = lowering.fuse_loss_ops(&ops);
        let mut index = 0;
        while index < ops.len() {
            lowering.assignment = assignments[index];
            let following = if target.tuning.no_fusion { &[] } else { &ops[index + 1..] };
            losses[index].iter().for_each(|fused_op| lowering.lower_loss(fused_op));
            index += 1 + lowering.lower_op(ops[index], following);
        }
        lowering.lowered
    }
}

/// A range of a buffer's channel blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct View {
    id: Id,
    channel_blocks: Range<usize>,
}

/// The lowering state. Requesting a buffer's address also records the access for the next launch.
struct Lowering<'a> {
    target: &'a Target,
    graph: &'a Graph,
    addresses: Option<Addresses<'a>>,
    read_counts: Vec<usize>,
    /// Each hidden buffer whose ReLU sign bits are stored, with the scratch buffer that holds them.
    signs: Vec<(Id, Id)>,
    assignment: StreamAssignment,
    access: Access,
    counted_views: HashSet<View>,
    cost: Cost,
    lowered: Lowered,
}

impl Lowering<'_> {
    /// Returns how many of the `following` operations were fused.
    fn lower_op(&mut self, op: Op, following: &[Op]) -> usize {
        match op {
            Op::Conv { input, filter, relu, epilogue } => {
                return self.lower_conv(input, filter, relu, epilogue, following);
            }
            Op::Scale { .. } | Op::FactorGradient { .. } => return self.lower_weighted_sum_backward(op, following),
            Op::ConvWeightGradient { input, gradient, filter } => {
                self.lower_conv_weight_gradient(input, gradient, filter)
            }
            Op::DenseBlock { input, block, hidden, output } => self.lower_dense(input, &block, hidden, output),
            Op::DenseBlockBackward { gradient, block, hidden, hidden_gradient, epilogue } => {
                self.lower_dense_backward(gradient, &block, hidden, hidden_gradient, epilogue);
            }
            Op::DenseBlockWeightGradient { input, hidden, gradient, hidden_gradient, block } => {
                self.lower_dense_weight_gradient([input, hidden], [hidden_gradient, gradient], &block);
            }
            Op::ImportPixels { pixels, gain, offset, prefix, output } => {
                self.lower_import_pixels(pixels, gain, offset, prefix, output)
            }
            Op::ExportPixels { input, pixels } => self.lower_export_pixels(input, pixels),
            Op::WeightedSum { terms, output } => self.lower_weighted_sum(terms, output),
            Op::Dropout { input, rate, stream, output } => self.lower_dropout(input, rate, stream, output),
            Op::MaxPool { input, output } => self.lower_max_pool(input, output),
            Op::BatchNorm { input, norm, statistics, output } => {
                self.lower_batch_norm(input, None, norm, statistics, output)
            }
            Op::BatchNormBackward { input, gradient, norm, statistics, output } => {
                self.lower_batch_norm(input, Some(gradient), norm, statistics, output);
            }
            Op::UpdateRunningStatistics { norm, statistics, count } => {
                self.lower_running_statistics(norm, statistics, count)
            }
            Op::PositionAttention { qkv, log_sum_exps, output } => {
                self.lower_position_attention(qkv, log_sum_exps, output)
            }
            Op::PositionAttentionBackward { qkv, log_sum_exps, gradient, outputs, .. } => {
                self.lower_position_attention_backward(qkv, log_sum_exps, gradient, outputs);
            }
            Op::ChannelAttention { input, sign, weights, output } => {
                self.lower_channel_attention(input, None, sign, weights, output);
            }
            Op::ChannelAttentionBackward { input, sign, weights, gradient, output } => {
                self.lower_channel_attention(input, Some(gradient), sign, weights, output);
            }
            Op::ZeroGradients => self.lower_zero_gradients(),
            Op::GradientNorm => self.lower_gradient_norm(),
            Op::Adam => self.lower_adam(),
            Op::UpdateEigenbases { update, moments } => self.lower_eigenbasis_update(update, moments),
            Op::Suspend => self.lowered.second_pass_start = Some(self.lowered.steps.len()),
            // Lowered by `fuse_loss_ops` and `lower_loss`.
            Op::Loss { .. } | Op::LossGradient { .. } | Op::MaxPoolBackward { .. } => {}
        }
        0
    }

    fn push(&mut self, launch: Launch) {
        self.push_with_variants(launch, Variants::default());
    }

    fn push_with_variants(&mut self, launch: Launch, variants: Variants) {
        let (access, cost) = (std::mem::take(&mut self.access), std::mem::take(&mut self.cost));
        self.counted_views.clear();
        self.lowered.steps.push(Step { launch, variants, assignment: self.assignment, access, cost });
    }

    fn shape(&self, id: Id) -> Shape {
        self.graph.shape(id)
    }

    fn get_multiprocessor_count(&self) -> usize {
        self.target.properties.multiprocessors
    }

    fn count_multiply_adds(&mut self, count: usize) {
        self.cost.flops += 2 * count as u64;
    }

    fn allocate_scratch(&mut self, bytes: usize) -> Id {
        self.lowered.sizes.push(bytes);
        Id(self.lowered.sizes.len() - 1)
    }

    fn allocate_scratch_floats(&mut self, count: usize) -> Id {
        self.allocate_scratch(count * size_of::<f32>())
    }

    /// A buffer that is not an activation tensor counts as one channel block.
    fn get_full_view(&self, id: Id) -> View {
        match self.graph.buffers.get(id.0) {
            Some(Buffer::Activations(shape)) => View { id, channel_blocks: 0..shape.channel_block_count() },
            _ => View { id, channel_blocks: 0..1 },
        }
    }

    fn record_traffic(&mut self, view: &View) -> Address {
        let (bytes, offset) = match self.graph.buffers.get(view.id.0) {
            Some(Buffer::Activations(shape)) => (
                shape.pixel_count() * view.channel_blocks.len() * PIXEL_BYTES,
                shape.area() * view.channel_blocks.start * PIXEL_BYTES,
            ),
            _ => (self.lowered.sizes[view.id.0], 0),
        };
        if self.counted_views.insert(view.clone()) {
            self.cost.bytes += bytes as u64;
        }
        self.addresses.map_or(0, |addresses| addresses.buffers[view.id.0] + offset as u64)
    }

    fn read_view(&mut self, view: &View) -> Address {
        self.access.reads.push(view.id);
        self.record_traffic(view)
    }

    fn write_view(&mut self, view: &View) -> Address {
        self.access.writes.push(view.id);
        self.record_traffic(view)
    }

    /// Null for `None`.
    fn read(&mut self, id: impl Into<Option<Id>>) -> Address {
        id.into().map_or(0, |id| self.read_view(&self.get_full_view(id)))
    }

    /// Null for `None`.
    fn write(&mut self, id: impl Into<Option<Id>>) -> Address {
        id.into().map_or(0, |id| self.write_view(&self.get_full_view(id)))
    }

    /// `id`, if anything reads it.
    fn filter_used(&self, id: Id) -> Option<Id> {
        (self.read_counts[id.0] > 0).then_some(id)
    }

    fn get_parameter_address(&mut self, buffer: ParameterBuffer, param: Param) -> Address {
        let end = if buffer == ParameterBuffer::Values {
            &mut self.lowered.values_end
        } else {
            &mut self.lowered.gradients_end
        };
        *end = param.range().end.max(*end);
        let offset = (param.offset * size_of::<f32>()) as u64;
        self.addresses.map_or(0, |addresses| addresses.parameters.get_buffer(buffer).get_address() + offset)
    }

    /// Null for `None`.
    fn get_value_address(&mut self, param: impl Into<Option<Param>>) -> Address {
        param.into().map_or(0, |param| self.get_parameter_address(ParameterBuffer::Values, param))
    }

    /// A matrix that is applied at `pixel_count` pixels.
    fn get_packed_weights_address(&mut self, matrix: WeightMatrix, pixel_count: usize) -> Address {
        matrix.parts.iter().for_each(|part| _ = self.get_value_address(part.filter.weight));
        self.cost.bytes += matrix.count_bytes() as u64;
        self.count_multiply_adds(matrix.count_multiply_adds() * pixel_count);
        let address = self.addresses.map_or(0, |addresses| addresses.packed.get_address(&matrix));
        self.lowered.matrices.insert(matrix);
        address
    }

    fn append_table(&mut self, rows: &[impl Pod]) -> Address {
        let offset = self.lowered.tables.len() as u64;
        self.lowered.tables.extend_from_slice(bytemuck::cast_slice(rows));
        self.addresses.map_or(0, |addresses| addresses.tables + offset)
    }

    fn get_run_state_address(&self) -> Address {
        self.addresses.map_or(0, |addresses| addresses.run)
    }
}
