//! Lowering to `kernels/norm.cu`.

use super::args::{ELEMENTWISE_BLOCK_SIZE, ELEMENTWISE_SHARED_BYTES, Extent, kernel_params};
use super::{Address, Launch, Lowering};
use crate::backend::ParameterBuffer;
use crate::backend::cuda::driver::Kernel;
use crate::graph::{BatchNorm, CHANNEL_BLOCK_SIZE, Id};

kernel_params! {
    struct NormArgs {
        input: Address, gradient: Address, output: Address, gain: Address, bias: Address, mean: Address,
        variance: Address, partials: [Address; 2], gain_gradient: Address, bias_gradient: Address, run: Address,
        size: Extent, uses_batch_statistics: u64,
    }
    struct UpdateRunningArgs {
        statistics: Address, mean: Address, variance: Address, run: Address, channels: u32, bessel_correction: f32,
    }
}

/// Every warp reduces all partial sums, so their count is limited.
const MAX_SPLITS: usize = 64;

impl Lowering<'_> {
    /// A `gradient` selects the backward pass.
    pub(super) fn lower_batch_norm(
        &mut self,
        input: Id,
        gradient: Option<Id>,
        norm: BatchNorm,
        statistics: Option<Id>,
        output: Id,
    ) {
        let shape = self.shape(input);
        let grid = [self.compute_elementwise_grid(shape)[0].min(MAX_SPLITS), shape.channel_block_count(), 1];
        let launch = |name, args| {
            Launch::new(Kernel("norm", name), grid, ELEMENTWISE_BLOCK_SIZE, ELEMENTWISE_SHARED_BYTES, args)
        };
        let mut args = NormArgs {
            gain: self.get_value_address(norm.gain),
            bias: self.get_value_address(norm.bias),
            mean: self.get_value_address(norm.running_mean),
            variance: self.get_value_address(norm.running_variance),
            run: self.get_run_state_address(),
            size: shape.into(),
            uses_batch_statistics: statistics.is_some().into(),
            ..NormArgs::default()
        };
        if statistics.is_some() || gradient.is_some() {
            let partials = [(); 2].map(|()| self.allocate_scratch_floats(grid[0] * grid[1] * CHANNEL_BLOCK_SIZE));
            (args.input, args.gradient) = (self.read(input), self.read(gradient));
            if statistics.is_some() {
                args.mean = self.read(gradient.and(statistics));
            }
            args.partials = partials.map(|id| self.write(id));
            self.push(launch("norm_sums", args));
            args.partials = partials.map(|id| self.read(id));
        }
        if let Some(statistics) = statistics {
            args.mean = if gradient.is_some() { self.read(statistics) } else { self.write(statistics) };
            args.variance = args.mean + (shape.channels * size_of::<f32>()) as u64;
        }
        if gradient.is_some() {
            args.gain_gradient = self.get_parameter_address(ParameterBuffer::Gradients, norm.gain);
            args.bias_gradient = self.get_parameter_address(ParameterBuffer::Gradients, norm.bias);
        }
        (args.input, args.gradient, args.output) = (self.read(input), self.read(gradient), self.write(output));
        self.push(launch(if gradient.is_some() { "norm_backward" } else { "norm_forward" }, args));
    }

    pub(super) fn lower_running_statistics(&mut self, norm: BatchNorm, statistics: Id, count: usize) {
        let channels = norm.running_mean.len;
        let args = UpdateRunningArgs {
            statistics: self.read(statistics),
            mean: self.get_value_address(norm.running_mean),
            variance: self.get_value_address(norm.running_variance),
            run: self.get_run_state_address(),
            channels: channels as u32,
            bessel_correction: count as f32 / (count - 1).max(1) as f32,
        };
        let grid = [channels.div_ceil(ELEMENTWISE_BLOCK_SIZE), 1, 1];
        self.push(Launch::new(Kernel("norm", "update_running"), grid, ELEMENTWISE_BLOCK_SIZE, 0, args));
    }
}
