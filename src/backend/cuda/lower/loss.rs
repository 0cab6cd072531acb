//! Lowering to `kernels/loss.cu`, which fuses a loss term, its gradient and a max-pooling gradient.

use super::args::{ELEMENTWISE_BLOCK_SIZE, ELEMENTWISE_SHARED_BYTES, EpilogueArgs, Extent, RunState, kernel_params};
use super::{Address, Launch, Lowering};
use crate::backend::cuda::driver::Kernel;
use crate::graph::{Epilogue, Id, LossFunction, LossTerm, Op, Shape};

kernel_params! {
    struct LossArgs {
        input: Address, target: Address, pooled_gradient: Address, epilogue: EpilogueArgs, image_errors: Address,
        partials: Address, run: Address, size: Extent, loss_function: u32, weight: f32,
    }
    struct ImageErrorsArgs { input: Address, target: Address, errors: Address, image_chunk_count: u32, scale: f32 }
    struct ReportSumArgs {
        partials: Address, total: Address, run: Address, count: u32, applies_sqrt: u32, weight: f32, padding: f32,
    }
}

#[derive(Clone, Copy)]
pub(super) struct FusedLossOp {
    input: Id,
    term: Option<LossTerm>,
    /// The term's index among the reported losses.
    slot: Option<usize>,
    pooled_gradient: Option<Id>,
    epilogue: Option<Epilogue>,
}

/// A scalar reduction that is returned to the host.
pub(super) enum Reduction {
    Loss { slot: usize, weight: f32 },
    GradientNorm,
}

impl FusedLossOp {
    fn new(op: Op) -> Option<Self> {
        let (input, term, slot, pooled_gradient, epilogue) = match op {
            Op::Loss { term, slot } => (term.prediction, Some(term), Some(slot), None, None),
            Op::LossGradient { term, epilogue } => (term.prediction, Some(term), None, None, Some(epilogue)),
            Op::MaxPoolBackward { input, gradient, epilogue } => (input, None, None, Some(gradient), Some(epilogue)),
            _ => return None,
        };
        Some(Self { input, term, slot, pooled_gradient, epilogue })
    }

    /// Fuses `earlier` into `self`, if delaying it does not change the result.
    fn fuse_with(self, earlier: Self, read_counts: &[usize]) -> Option<Self> {
        let epilogue = self.epilogue.filter(|_| earlier.input == self.input && earlier.pooled_gradient.is_none())?;
        let Some(first_epilogue) = earlier.epilogue else {
            return (earlier.term == self.term).then_some(Self { slot: earlier.slot, ..self });
        };
        let chained = epilogue.accumulate == Some(first_epilogue.output) && read_counts[first_epilogue.output.0] == 1;
        (chained && self.term.is_none() && first_epilogue.relu_mask == epilogue.relu_mask).then_some(Self {
            pooled_gradient: self.pooled_gradient,
            epilogue: Some(Epilogue { accumulate: first_epilogue.accumulate, ..epilogue }),
            ..earlier
        })
    }
}

impl Lowering<'_> {
    /// Returns the fused loss operation to launch at each index of `ops`.
    pub(super) fn fuse_loss_ops(&self, ops: &[Op]) -> Vec<Option<FusedLossOp>> {
        let mut fused_ops: Vec<Option<FusedLossOp>> = Vec::new();
        for &op in ops {
            let current = FusedLossOp::new(op);
            let fused = current.filter(|_| !self.target.tuning.no_fusion).and_then(|current| {
                fused_ops
                    .iter_mut()
                    .find_map(|earlier| current.fuse_with((*earlier)?, &self.read_counts).inspect(|_| *earlier = None))
            });
            fused_ops.push(fused.or(current));
        }
        fused_ops
    }

    pub(super) fn lower_loss(&mut self, fused_op: &FusedLossOp) {
        let shape = self.shape(fused_op.input);
        let log_term = fused_op.term.filter(|term| term.function == LossFunction::LogL1);
        let image_errors = log_term.map(|term| self.lower_image_errors(term));
        let grid = self.compute_elementwise_grid(Shape {
            height: shape.height.div_ceil(2),
            width: shape.width.div_ceil(2),
            ..shape
        });
        let blocks = grid[0] * grid[1];
        let partials = fused_op.slot.map(|_| self.allocate_scratch_floats(blocks));
        let weight = fused_op.term.map_or(0.0, |term| (f64::from(term.weight) / shape.element_count() as f64) as f32);
        let args = LossArgs {
            input: self.read(fused_op.input),
            target: self.read(fused_op.term.map(|term| term.target)),
            pooled_gradient: self.read(fused_op.pooled_gradient),
            epilogue: self.create_epilogue_args(fused_op.epilogue),
            image_errors: self.read(image_errors),
            partials: self.write(partials),
            run: self.get_run_state_address(),
            size: shape.into(),
            loss_function: match fused_op.term.map(|term| term.function) {
                Some(LossFunction::L1 | LossFunction::LogL1) => 0,
                Some(LossFunction::SmoothL1) => 1,
                Some(LossFunction::Squared) | None => 2,
            },
            weight,
        };
        self.push(Launch::new(
            Kernel("loss", "loss_and_unpool"),
            grid,
            ELEMENTWISE_BLOCK_SIZE,
            ELEMENTWISE_SHARED_BYTES,
            args,
        ));
        if let Some((slot, partials)) = fused_op.slot.zip(partials) {
            self.lower_reduction(partials, blocks, Reduction::Loss { slot, weight });
        }
    }

    /// Returns a buffer of each image's mean absolute difference, divided by [`LossFunction::LOG_L1_SCALE`].
    fn lower_image_errors(&mut self, term: LossTerm) -> Id {
        let shape = self.shape(term.prediction);
        let errors = self.allocate_scratch_floats(shape.images);
        let args = ImageErrorsArgs {
            input: self.read(term.prediction),
            target: self.read(term.target),
            errors: self.write(errors),
            image_chunk_count: (2 * shape.channel_block_count() * shape.area()) as u32,
            scale: ((shape.channels * shape.area()) as f32 * LossFunction::LOG_L1_SCALE).recip(),
        };
        let (kernel, grid) = (Kernel("loss", "image_errors"), [shape.images, 1, 1]);
        self.push(Launch::new(kernel, grid, ELEMENTWISE_BLOCK_SIZE, ELEMENTWISE_SHARED_BYTES, args));
        errors
    }

    pub(super) fn lower_reduction(&mut self, partials: Id, count: usize, total: Reduction) {
        let (offset, applies_sqrt, weight) = match total {
            Reduction::Loss { slot, weight } => (size_of::<RunState>() + slot * size_of::<f32>(), 0, weight),
            Reduction::GradientNorm => (std::mem::offset_of!(RunState, gradient_norm), 1, 1.0),
        };
        let (partials, run) = (self.read(partials), self.get_run_state_address());
        let args = ReportSumArgs {
            partials,
            total: run + offset as u64,
            run,
            count: count as u32,
            applies_sqrt,
            weight,
            padding: 0.0,
        };
        self.push(Launch::new(
            Kernel("loss", "report_sum"),
            [1; 3],
            ELEMENTWISE_BLOCK_SIZE,
            ELEMENTWISE_SHARED_BYTES,
            args,
        ));
    }
}
