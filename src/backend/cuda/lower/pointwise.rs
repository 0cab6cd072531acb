//! Lowering to `kernels/pointwise.cu`.

use bytemuck::Pod;

use super::args::{
    ELEMENTWISE_BLOCK_SIZE, ELEMENTWISE_SHARED_BYTES, EpilogueArgs, Extent, FactorArgs, PixelsIn, PixelsOut,
    kernel_params,
};
use super::{Address, Launch, Lowering};
use crate::backend::ParameterBuffer;
use crate::backend::cuda::driver::Kernel;
use crate::graph::{CHANNEL_BLOCK_SIZE, ConcatPrefix, Epilogue, Factor, Id, Op, Shape};

kernel_params! {
    struct PixelsInArgs { pixels: PixelsIn, prefix: Address, run: Address, size: Extent }
    struct PixelsOutArgs { pixels: PixelsOut, input: Address, size: Extent }
    struct WeightedSumArgs {
        inputs: [Address; 2], factors: [FactorArgs; 2], output: Address, run: Address, size: Extent,
    }
    struct TermGradientArgs { factor: FactorArgs, epilogue: EpilogueArgs, input: Address, partials: Address }
    struct WeightedSumBackwardArgs {
        gradient: Address, term_gradients: [TermGradientArgs; 2], run: Address, size: Extent, gradient_size: Extent,
    }
    struct AddFactorGradientArgs {
        partials: Address, gradient: Address, splits: u32, channels: u32, stride: u32, padding: u32,
    }
    struct DropoutArgs {
        input: Address, output: Address, run: Address, stream: u64, size: Extent, rate: f32, gain: f32,
    }
    struct MaxPoolArgs { input: Address, output: Address, input_size: Extent, size: Extent }
}

/// The backward pass of one term of a weighted sum: an [`Op::FactorGradient`], an [`Op::Scale`], or both.
#[derive(Clone, Copy)]
struct TermGradient {
    gradient: Id,
    factor: Factor,
    input: Option<Id>,
    epilogue: Option<Epilogue>,
    shape: Shape,
}

impl Lowering<'_> {
    fn push_elementwise(&mut self, name: &'static str, grid: [usize; 3], args: impl Pod) {
        self.push(Launch::new(Kernel("pointwise", name), grid, ELEMENTWISE_BLOCK_SIZE, ELEMENTWISE_SHARED_BYTES, args));
    }

    pub(super) fn lower_import_pixels(&mut self, pixels: Id, gain: f32, offset: f32, prefix: ConcatPrefix, output: Id) {
        let shape = self.shape(output);
        let args = PixelsInArgs {
            pixels: self.create_pixels_in_args(pixels, gain, offset, prefix, output),
            prefix: if let ConcatPrefix::Buffer(prefix) = prefix { self.read(prefix) } else { 0 },
            run: self.get_run_state_address(),
            size: shape.into(),
        };
        self.push_elementwise("pixels_in", self.compute_elementwise_grid(shape), args);
    }

    pub(super) fn lower_export_pixels(&mut self, input: Id, pixels: Id) {
        let shape = self.shape(input);
        let args =
            PixelsOutArgs { pixels: self.create_pixels_out_args(pixels), input: self.read(input), size: shape.into() };
        self.push_elementwise("pixels_out", self.compute_elementwise_grid(shape), args);
    }

    pub(super) fn lower_weighted_sum(&mut self, terms: [(Id, Factor); 2], output: Id) {
        let shape = self.shape(output);
        let args = WeightedSumArgs {
            inputs: terms.map(|term| self.read(term.0)),
            factors: terms.map(|term| self.create_factor_args(term.1, shape.channels)),
            output: self.write(output),
            run: self.get_run_state_address(),
            size: shape.into(),
        };
        self.push_elementwise("weighted_sum", self.compute_elementwise_grid(shape), args);
    }

    pub(super) fn lower_dropout(&mut self, input: Id, rate: f32, stream: u64, output: Id) {
        let (shape, gain) = (self.shape(output), (1.0 - rate).recip());
        let (input, output) = (self.read(input), self.write(output));
        let args =
            DropoutArgs { input, output, run: self.get_run_state_address(), stream, size: shape.into(), rate, gain };
        self.push_elementwise("dropout", self.compute_elementwise_grid(shape), args);
    }

    pub(super) fn lower_max_pool(&mut self, input: Id, output: Id) {
        let (input_size, shape) = (self.shape(input).into(), self.shape(output));
        let args = MaxPoolArgs { input: self.read(input), output: self.write(output), input_size, size: shape.into() };
        self.push_elementwise("max_pool", self.compute_elementwise_grid(shape), args);
    }

    fn match_term_gradient(&self, op: Op) -> Option<TermGradient> {
        let (gradient, factor, input, epilogue, shape_source) = match op {
            Op::FactorGradient { input, gradient, factor } => (gradient, factor, Some(input), None, input),
            Op::Scale { input, factor, epilogue } => (input, factor, None, Some(epilogue), epilogue.output),
            _ => return None,
        };
        Some(TermGradient { gradient, factor, input, epilogue, shape: self.shape(shape_source) })
    }

    /// Reads a gradient once for up to two terms. Returns how many of the `following` operations were fused.
    pub(super) fn lower_weighted_sum_backward(&mut self, op: Op, following: &[Op]) -> usize {
        let first @ TermGradient { gradient, shape, .. } =
            self.match_term_gradient(op).expect("the caller matched the operation");
        let (mut term_gradients, mut fused_count) = (vec![first], 0);
        let same_gradient = |next: &TermGradient| next.gradient == gradient && next.shape == shape;
        for next in following.iter().map_while(|&op| self.match_term_gradient(op).filter(same_gradient)) {
            match term_gradients.as_mut_slice() {
                [.., last] if last.factor == next.factor && last.epilogue.is_none() && next.input.is_none() => {
                    last.epilogue = next.epilogue
                }
                [_] => term_gradients.push(next),
                _ => break,
            }
            fused_count += 1;
        }

        let grid = self.compute_elementwise_grid(shape);
        let mut args = WeightedSumBackwardArgs {
            gradient: self.read(gradient),
            run: self.get_run_state_address(),
            size: shape.into(),
            gradient_size: self.shape(gradient).into(),
            ..WeightedSumBackwardArgs::default()
        };
        let mut sums = Vec::new();
        for (term_gradient, args) in term_gradients.iter().zip(&mut args.term_gradients) {
            let partials =
                term_gradient.input.map(|_| self.allocate_scratch_floats(grid[0] * grid[1] * CHANNEL_BLOCK_SIZE));
            *args = TermGradientArgs {
                factor: self.create_factor_args(term_gradient.factor, shape.channels),
                epilogue: self.create_epilogue_args(term_gradient.epilogue),
                input: self.read(term_gradient.input),
                partials: self.write(partials),
            };
            sums.extend(partials.map(|partials| (term_gradient.factor, partials)));
        }
        self.push_elementwise("weighted_sum_backward", grid, args);
        sums.into_iter()
            .for_each(|(factor, partials)| self.add_factor_gradient(factor, partials, grid[0], shape.channels));
        fused_count
    }

    fn add_factor_gradient(&mut self, factor: Factor, partials: Id, splits: usize, channels: usize) {
        let (param, stride, blocks) = match factor {
            Factor::One => return,
            Factor::Scalar(param) => (param, 0, 1),
            Factor::PerChannel(param) => (param, 1, channels),
        };
        let (partials, gradient) = (self.read(partials), self.get_parameter_address(ParameterBuffer::Gradients, param));
        let args = AddFactorGradientArgs {
            partials,
            gradient,
            splits: splits as u32,
            channels: channels as u32,
            stride,
            padding: 0,
        };
        self.push_elementwise("add_factor_gradient", [blocks, 1, 1], args);
    }
}
