//! Dispatches each step to its kernel.

use std::sync::Arc;

use fearless_simd::Level;

use super::adam::OptimiserBuffers;
use super::attention::{ChannelAttention, PositionAttention};
use super::conv::Conv;
use super::dense::FusedDenseBlock;
use super::epilogue::RowEpilogue;
use super::lower::{Kernel, Layer};
use super::memory::StepBuffers;
use super::packing::PackedWeights;
use super::reduce::sum_per_channel;
use super::simd::ChannelVector;
use super::view::{Extent, View, ViewMut};
use super::weight_gradient::WeightGradient;
use super::{loss, norm, pointwise};
use crate::backend::{StepParameters, StepResult};
use crate::graph::{Buffer, ConcatPrefix, Epilogue, Factor, Graph, Id, Op, Qkv, Sample};
use crate::random::Random;

/// The state of one run of a program.
pub struct Executor<'a> {
    pub level: Level,
    pub step_parameters: &'a StepParameters,
    pub values: Arc<Vec<f32>>,
    pub optimiser_buffers: OptimiserBuffers,
    pub result: StepResult,
}

/// A step's buffers with their shapes.
pub struct StepViews<'a> {
    pub graph: &'a Graph,
    pub memory: StepBuffers<'a>,
}

impl<'a> StepViews<'a> {
    fn view(&self, id: Id) -> View<'a> {
        View { data: self.memory.read(id), extent: Extent::full(self.graph.shape(id)) }
    }

    fn view_mut(&mut self, id: Id) -> ViewMut<'a> {
        ViewMut { data: self.memory.write(id), extent: Extent::full(self.graph.shape(id)) }
    }

    fn bind_position_attention(&self, level: Level, qkv: Qkv) -> PositionAttention<'a> {
        PositionAttention { level, query: self.view(qkv.query), key: self.view(qkv.key), value: self.view(qkv.value) }
    }

    fn bind_epilogue(&self, epilogue: Epilogue) -> RowEpilogue<'a> {
        RowEpilogue {
            gains: None,
            addend: epilogue.accumulate.map(|id| (self.view(id), None)),
            mask: epilogue.relu_mask.map(|id| self.view(id)),
        }
    }
}

impl Executor<'_> {
    pub fn run_step(&mut self, kernel: &Kernel, packed: &[Arc<PackedWeights>], mut buffers: StepViews) {
        match *kernel {
            Kernel::Unfused(op) => self.run_unfused(op, packed, buffers),
            Kernel::Conv { input, first, layer, weighted_sum, epilogue } => {
                let row_epilogue = weighted_sum.map_or(buffers.bind_epilogue(epilogue), |(other, own_factor)| {
                    self.build_weighted_sum(&buffers, own_factor, other)
                });
                let conv = |Layer { filter, relu }, packed, epilogue| Conv {
                    level: self.level,
                    filter,
                    packed,
                    relu,
                    epilogue,
                };
                let (input, mut output, no_epilogue) =
                    (buffers.view(input), buffers.view_mut(epilogue.output), RowEpilogue::default());
                let (last, rows) = (conv(layer, &packed[packed.len() - 1], &row_epilogue), 0..output.shape().height);
                match first {
                    None => last.run(input, &mut output, rows),
                    Some((first, intermediate)) => {
                        let intermediate = ViewMut {
                            data: buffers.memory.write(intermediate),
                            extent: Conv::compute_band_extent(buffers.graph.shape(intermediate)),
                        };
                        last.run_fused(&conv(first, &packed[0], &no_epilogue), input, intermediate, &mut output);
                    }
                }
            }
        }
    }

    /// Expands `factor` to one vector per channel block of the buffer `id`, zero-padded after its last channel.
    fn expand_factor(&self, buffers: &StepViews, factor: Factor, id: Id) -> Option<Vec<ChannelVector>> {
        let shape = buffers.graph.shape(id);
        let gain = |channel| factor.offset(channel).map_or(1.0, |offset| self.values[offset]);
        Some(
            (0..shape.channel_block_count())
                .map(|channel_block| ChannelVector::from_channels(channel_block, shape.channels, gain))
                .collect(),
        )
    }

    fn build_weighted_sum<'a>(
        &self,
        buffers: &StepViews<'a>,
        own_factor: Factor,
        (other, factor): (Id, Factor),
    ) -> RowEpilogue<'a> {
        RowEpilogue {
            gains: self.expand_factor(buffers, own_factor, other),
            addend: Some((buffers.view(other), self.expand_factor(buffers, factor, other))),
            mask: None,
        }
    }

    fn run_unfused(&mut self, op: Op, packed: &[Arc<PackedWeights>], mut buffers: StepViews) {
        let (level, gradients) = (self.level, &mut self.optimiser_buffers.gradients);
        match op {
            Op::ImportPixels { pixels, gain, offset, prefix, output } => {
                let prefix = if let ConcatPrefix::Buffer(prefix) = prefix { Some(buffers.view(prefix)) } else { None };
                let (channels, output) = (buffers.graph.shape(pixels).channels, buffers.view_mut(output));
                if let Buffer::Pixels(_, Sample::U8) = buffers.graph.buffer(pixels) {
                    let table: [f32; 256] = std::array::from_fn(|byte| byte as f32 / 255.0 * gain + offset);
                    pointwise::import_pixels(
                        buffers.memory.read(pixels),
                        channels,
                        |byte: u8| table[usize::from(byte)],
                        prefix,
                        output,
                    );
                } else {
                    pointwise::import_pixels(
                        buffers.memory.read(pixels),
                        channels,
                        |value: f32| value * gain + offset,
                        prefix,
                        output,
                    );
                }
            }
            Op::ExportPixels { input, pixels } => {
                self.result.not_finite |= !match buffers.graph.buffer(pixels) {
                    Buffer::Pixels(_, Sample::U8) => pointwise::export_pixels(
                        buffers.view(input),
                        |value| (value * 255.0 + 0.5) as u8,
                        buffers.memory.write(pixels),
                    ),
                    _ => pointwise::export_pixels(buffers.view(input), |value| value, buffers.memory.write(pixels)),
                };
            }
            Op::Conv { .. } => unreachable!("a convolution is lowered to a kernel of its own"),
            Op::ConvWeightGradient { input, gradient, filter } => {
                WeightGradient::new(level, &[buffers.view(input)], buffers.view(gradient), &[filter]).add_to(gradients);
            }
            Op::DenseBlock { input, hidden, output, .. } => {
                let extent = Extent::full(buffers.graph.shape(hidden));
                let hidden = buffers.memory.write_if_stored(hidden).map(|data| ViewMut { data, extent });
                FusedDenseBlock {
                    level,
                    packed,
                    input: buffers.view(input),
                    masks: None,
                    epilogue: &RowEpilogue::default(),
                }
                .run(hidden, buffers.view_mut(output));
            }
            Op::DenseBlockBackward { gradient, hidden, hidden_gradient, epilogue, .. } => {
                FusedDenseBlock {
                    level,
                    packed,
                    input: buffers.view(gradient),
                    masks: Some(buffers.view(hidden)),
                    epilogue: &buffers.bind_epilogue(epilogue),
                }
                .run(Some(buffers.view_mut(hidden_gradient)), buffers.view_mut(epilogue.output));
            }
            Op::DenseBlockWeightGradient { input, hidden, gradient, hidden_gradient, block } => {
                let inputs = [buffers.view(input), buffers.view(hidden)];
                WeightGradient::new(level, &inputs, buffers.view(hidden_gradient), &block.layers).add_to(gradients);
                WeightGradient::new(level, &inputs, buffers.view(gradient), &[block.fusion]).add_to(gradients);
            }
            Op::WeightedSum { terms: [first, (second, factor)], output } => {
                self.build_weighted_sum(&buffers, factor, first).map(
                    level,
                    buffers.view(second),
                    buffers.view_mut(output),
                );
            }
            Op::Scale { input, factor, epilogue } => {
                RowEpilogue {
                    gains: self.expand_factor(&buffers, factor, epilogue.output),
                    ..buffers.bind_epilogue(epilogue)
                }
                .map(level, buffers.view(input), buffers.view_mut(epilogue.output));
            }
            Op::FactorGradient { input, gradient, factor } => {
                for (channel, sum) in
                    sum_per_channel(buffers.view(input), buffers.view(gradient), |_, value, gradient| value * gradient)
                        .into_iter()
                        .enumerate()
                {
                    gradients[factor.offset(channel).expect("the factor is trainable")] += sum as f32;
                }
            }
            Op::BatchNorm { input, norm, statistics, output } => {
                norm::forward(
                    buffers.view(input),
                    norm,
                    &self.values,
                    statistics.map(|id| buffers.memory.write(id)),
                    buffers.view_mut(output),
                );
            }
            Op::BatchNormBackward { input, gradient, norm, statistics, output } => {
                norm::backward(
                    buffers.view(input),
                    buffers.view(gradient),
                    norm,
                    statistics.map(|id| buffers.memory.read(id)),
                    &self.values,
                    gradients,
                    buffers.view_mut(output),
                );
            }
            Op::PositionAttention { qkv, log_sum_exps, output } => {
                buffers
                    .bind_position_attention(level, qkv)
                    .forward(buffers.memory.write(log_sum_exps), buffers.view_mut(output));
            }
            Op::PositionAttentionBackward { qkv, log_sum_exps, result, gradient, outputs } => {
                let outputs = [outputs.query, outputs.key, outputs.value].map(|id| buffers.view_mut(id));
                buffers.bind_position_attention(level, qkv).backward(
                    buffers.memory.read(log_sum_exps),
                    buffers.view(result),
                    buffers.view(gradient),
                    outputs,
                );
            }
            Op::ChannelAttention { input, sign, weights, output } => {
                ChannelAttention { level, input: buffers.view(input), sign }
                    .forward(buffers.memory.write(weights), buffers.view_mut(output));
            }
            Op::ChannelAttentionBackward { input, sign, weights, gradient, output } => {
                ChannelAttention { level, input: buffers.view(input), sign }.backward(
                    buffers.memory.read(weights),
                    buffers.view(gradient),
                    buffers.view_mut(output),
                );
            }
            Op::Dropout { input, rate, stream, output } => {
                let random = Random::from_key(self.step_parameters.random_key).split_stream(stream);
                pointwise::dropout(buffers.view(input), rate, &random, buffers.view_mut(output));
            }
            Op::MaxPool { input, output } => pointwise::max_pool(level, buffers.view(input), buffers.view_mut(output)),
            Op::MaxPoolBackward { input, gradient, epilogue } => {
                pointwise::max_pool_backward(
                    level,
                    buffers.view(input),
                    buffers.view(gradient),
                    &buffers.bind_epilogue(epilogue),
                    buffers.view_mut(epilogue.output),
                );
            }
            Op::Loss { term, slot } => {
                let loss = term.weight
                    * loss::compute_loss(buffers.view(term.prediction), buffers.view(term.target), term.function)
                        as f32;
                self.result.losses[slot] = loss;
                self.result.not_finite |= !loss.is_finite();
            }
            Op::LossGradient { term, epilogue } => {
                let (views, factor) = (
                    [buffers.view(term.prediction), buffers.view(term.target)],
                    term.weight * self.step_parameters.loss_scale,
                );
                loss::loss_gradient(
                    level,
                    views,
                    term.function,
                    factor,
                    &buffers.bind_epilogue(epilogue),
                    buffers.view_mut(epilogue.output),
                );
            }
            Op::Suspend => {}
            Op::ZeroGradients => self.optimiser_buffers.zero_gradients(),
            Op::GradientNorm => {
                self.result.gradient_norm = (self.optimiser_buffers.compute_gradient_norm()
                    / f64::from(self.step_parameters.loss_scale)) as f32;
                self.result.not_finite |= !self.result.gradient_norm.is_finite();
            }
            Op::Adam | Op::UpdateRunningStatistics { .. } if self.result.not_finite => {}
            Op::Adam => self.optimiser_buffers.apply_adam(
                level,
                buffers.graph,
                self.step_parameters.adam,
                self.step_parameters.compute_gradient_scale(self.result.gradient_norm),
                Arc::make_mut(&mut self.values).as_mut_slice(),
            ),
            Op::UpdateEigenbases { update, moments } => self.optimiser_buffers.update_eigenbases(
                level,
                &buffers.graph.eigenbases,
                buffers.memory.read(update),
                Arc::make_mut(&mut self.values).as_mut_slice(),
                buffers.memory.write(moments),
            ),
            Op::UpdateRunningStatistics { norm, statistics, count } => {
                norm::update_running_statistics(
                    norm,
                    buffers.memory.read(statistics),
                    count,
                    Arc::make_mut(&mut self.values).as_mut_slice(),
                );
            }
        }
    }
}
