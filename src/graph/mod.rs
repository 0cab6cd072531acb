//! The computation graph, its backward pass and its memory plan.
//!
//! A [`Graph`] is a list of [`Op`]s over indexed buffers. Each buffer is written once, by one operation, and all shapes
//! are static.

mod backward;
mod build;
mod cost;
mod eigenbasis;
mod memory_plan;
mod op;
mod types;

pub use backward::BackwardOptions;
pub use cost::Cost;
pub use eigenbasis::{Eigenbasis, Projection};
pub use memory_plan::MemoryPlan;
pub use op::{Access, Op};
pub use types::*;

use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub buffers: Vec<Buffer>,
    pub ops: Vec<Op>,
    /// The buffers that the host supplies, in order.
    pub inputs: Vec<Id>,
    /// The buffers that the host reads back, in order.
    pub outputs: Vec<Id>,
    /// Whether the inputs and outputs are copied from and to another framework's device memory, and never through the
    /// host.
    pub has_external_io: bool,
    /// Parameters below this offset are trainable; the rest are frozen or running statistics.
    pub trainable_count: usize,
    /// The eigenbases in which [`Op::Adam`] updates filters, sorted by weight offset.
    pub eigenbases: Vec<Eigenbasis>,
    /// Whether a back end may quantise the operands of convolutions to 16-bit integers. Only for inference.
    pub allows_quantisation: bool,
    /// Gradient checkpointing segments: ranges of `ops` whose activations the backward pass may recompute.
    segments: Vec<Range<usize>>,
}

impl Graph {
    pub fn new(trainable_count: usize) -> Self {
        Self { trainable_count, ..Self::default() }
    }

    pub fn buffer(&self, id: Id) -> Buffer {
        self.buffers[id.0]
    }

    /// The shape of an activation or pixel buffer.
    pub fn shape(&self, id: Id) -> Shape {
        match self.buffer(id) {
            Buffer::Activations(shape) | Buffer::Pixels(shape, _) => shape,
            Buffer::Floats(_) => panic!("{id:?} is a `Floats` buffer and has no shape"),
        }
    }

    pub fn is_trainable(&self, param: Param) -> bool {
        param.offset < self.trainable_count
    }

    /// The number of reads of each buffer. A back end may omit a buffer that is never read, and may eliminate one that
    /// is read once by fusion.
    pub fn count_reads(&self) -> Vec<usize> {
        let mut counts = vec![0; self.buffers.len()];
        for id in self.ops.iter().flat_map(|op| op.access().reads).chain(self.outputs.iter().copied()) {
            counts[id.0] += 1;
        }
        counts
    }

    /// The number of [`Op::Loss`] terms.
    pub fn count_loss_terms(&self) -> usize {
        self.ops.iter().filter(|op| matches!(op, Op::Loss { .. })).count()
    }
}
