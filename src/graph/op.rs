//! The graph operations. These definitions specify the behaviour of every back end.

use super::{BatchNorm, ConcatPrefix, DenseBlock, Epilogue, Factor, Filter, Id, LossTerm, Qkv};

/// Buffers are [`Activations`](super::Buffer::Activations) unless stated otherwise. Parameter gradients are always
/// *accumulated* into the gradient vector. An incoming `gradient` already has its buffer's ReLU mask applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// `output = concat(prefix, gain * pixels + offset)`.
    ImportPixels {
        pixels: Id,
        gain: f32,
        offset: f32,
        prefix: ConcatPrefix,
        output: Id,
    },
    /// Converts activations to host pixels. A non-finite value marks the run as not finite.
    ExportPixels {
        input: Id,
        pixels: Id,
    },

    /// Convolution, bias, optional ReLU, then the epilogue. The output buffer's shape determines the size of a stride-2
    /// transposed convolution. An input gradient is this operation with [`Filter::adjoint`].
    Conv {
        input: Id,
        filter: Filter,
        relu: bool,
        epilogue: Epilogue,
    },
    /// The weight and bias gradients of a [`Op::Conv`].
    ConvWeightGradient {
        input: Id,
        gradient: Id,
        filter: Filter,
    },

    /// A residual dense block. `hidden` holds the outputs of its four 3x3 layers, which only training reads.
    DenseBlock {
        input: Id,
        block: DenseBlock,
        hidden: Id,
        output: Id,
    },
    /// A dense block's input gradient, and the masked gradients of its four hidden activations.
    DenseBlockBackward {
        gradient: Id,
        block: DenseBlock,
        hidden: Id,
        hidden_gradient: Id,
        epilogue: Epilogue,
    },
    /// All weight and bias gradients of a dense block.
    DenseBlockWeightGradient {
        input: Id,
        hidden: Id,
        gradient: Id,
        hidden_gradient: Id,
        block: DenseBlock,
    },

    /// The sum of two buffers, each multiplied by its factor.
    WeightedSum {
        terms: [(Id, Factor); 2],
        output: Id,
    },
    /// `input * factor`, then the epilogue. An output with fewer channels than `input` receives the leading ones.
    Scale {
        input: Id,
        factor: Factor,
        epilogue: Epilogue,
    },
    /// A trainable factor's gradient: the sum of `input * gradient`.
    FactorGradient {
        input: Id,
        gradient: Id,
        factor: Factor,
    },

    /// Batch norm and ReLU. If `statistics` is `None`, it uses the running statistics. Otherwise it uses the batch
    /// statistics and stores them as floats: all channel means, then all biased variances.
    BatchNorm {
        input: Id,
        norm: BatchNorm,
        statistics: Option<Id>,
        output: Id,
    },
    /// The input, gain and bias gradients of a [`Op::BatchNorm`] with the same `statistics`.
    BatchNormBackward {
        input: Id,
        gradient: Id,
        norm: BatchNorm,
        statistics: Option<Id>,
        output: Id,
    },

    /// `output[i] = Σ_j softmax_j(query[i] · key[j]) value[j]` within each image. `log_sum_exps` is floats,
    /// `[image][i]`: the natural logarithm of each softmax's denominator.
    PositionAttention {
        qkv: Qkv,
        log_sum_exps: Id,
        output: Id,
    },
    /// `result` is the forward output; `outputs` are three distinct buffers.
    PositionAttentionBackward {
        qkv: Qkv,
        log_sum_exps: Id,
        result: Id,
        gradient: Id,
        outputs: Qkv,
    },
    /// With an image as a channels-by-positions matrix `c`: `output = softmax_rows(sign * c cᵀ) c`.
    /// `weights` is floats, `[image][row][column]`: that softmax.
    ChannelAttention {
        input: Id,
        sign: f32,
        weights: Id,
        output: Id,
    },
    ChannelAttentionBackward {
        input: Id,
        sign: f32,
        weights: Id,
        gradient: Id,
        output: Id,
    },

    /// Zeroes the element at index `i` of the channel-blocked layout if `get_f32_at(i) < rate` in
    /// `split_stream(stream)` of the run's random stream, and divides the others by `1 - rate`. Its backward pass is
    /// the same operation.
    Dropout {
        input: Id,
        rate: f32,
        stream: u64,
        output: Id,
    },

    /// 2x2 maximum, stride 2. An odd last row or column is dropped.
    MaxPool {
        input: Id,
        output: Id,
    },
    /// Routes each window's gradient to its first maximum in row-major order, then applies the epilogue.
    MaxPoolBackward {
        input: Id,
        gradient: Id,
        epilogue: Epilogue,
    },

    /// Computes a loss term and reports it at index `slot`.
    Loss {
        term: LossTerm,
        slot: usize,
    },
    /// The term's gradient times the run's loss scale, then the epilogue.
    LossGradient {
        term: LossTerm,
        epilogue: Epilogue,
    },

    /// Zeroes the gradient vector. It precedes every other operation that accesses that vector.
    ZeroGradients,
    /// Reports the L2 norm of the gradient vector divided by the loss scale. If the norm or any loss term is not
    /// finite, the run is marked not finite.
    GradientNorm,
    /// Applies the run's Adam step to the trainable parameters, unless the run is marked not finite. For a filter with
    /// an eigenbasis, the gradient is projected into the eigenbasis, where the moments are stored, and the update is
    /// projected back.
    Adam,
    /// Replaces SOAP's eigenbases. For each eigenbasis, the graph input `update` holds three matrices for the new
    /// forward projection, three for the new inverse, and three for the transition from the old basis to the new. The
    /// first six replace the stored matrices. The filter's first moments are projected by the transition, in place, and
    /// copied to `moments`, where the filters are contiguous.
    UpdateEigenbases {
        update: Id,
        moments: Id,
    },
    /// Updates the running statistics from those of a batch of `count` pixels, with Bessel's correction if `count > 1`,
    /// unless the run is marked not finite. It follows any [`Op::Adam`].
    UpdateRunningStatistics {
        norm: BatchNorm,
        statistics: Id,
        count: usize,
    },

    /// Ends the first of a run's two passes. Buffers keep their values until the host resumes the run, and it may
    /// access the inputs, the outputs and the session's vectors until then. A graph has at most one.
    Suspend,
}

/// The buffers that one step reads and writes.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub reads: Vec<Id>,
    pub writes: Vec<Id>,
}

impl Epilogue {
    fn operands_mut<'a>(&'a mut self, mut reads: Vec<&'a mut Id>) -> (Vec<&'a mut Id>, Vec<&'a mut Id>) {
        reads.extend(self.accumulate.iter_mut().chain(&mut self.relu_mask));
        (reads, vec![&mut self.output])
    }
}

impl Op {
    pub fn access(&self) -> Access {
        let mut op = *self;
        let (reads, writes) = op.operands_mut();
        let copied = |ids: Vec<&mut Id>| ids.into_iter().map(|id| *id).collect();
        Access { reads: copied(reads), writes: copied(writes) }
    }

    /// The buffers read, and those written.
    pub(super) fn operands_mut(&mut self) -> (Vec<&mut Id>, Vec<&mut Id>) {
        match self {
            Self::ImportPixels { pixels, prefix: ConcatPrefix::Buffer(prefix), output, .. } => {
                (vec![pixels, prefix], vec![output])
            }
            Self::ImportPixels { pixels: input, output, .. }
            | Self::ExportPixels { input, pixels: output }
            | Self::Dropout { input, output, .. }
            | Self::MaxPool { input, output } => (vec![input], vec![output]),
            Self::Conv { input, epilogue, .. } | Self::Scale { input, epilogue, .. } => {
                epilogue.operands_mut(vec![input])
            }
            Self::ConvWeightGradient { input, gradient, .. } | Self::FactorGradient { input, gradient, .. } => {
                (vec![input, gradient], vec![])
            }
            Self::DenseBlock { input, hidden, output, .. } => (vec![input], vec![hidden, output]),
            Self::DenseBlockBackward { gradient, hidden, hidden_gradient, epilogue, .. } => {
                let (reads, mut writes) = epilogue.operands_mut(vec![gradient, hidden]);
                writes.push(hidden_gradient);
                (reads, writes)
            }
            Self::DenseBlockWeightGradient { input, hidden, gradient, hidden_gradient, .. } => {
                (vec![input, hidden, gradient, hidden_gradient], vec![])
            }
            Self::WeightedSum { terms: [first, second], output } => (vec![&mut first.0, &mut second.0], vec![output]),
            Self::BatchNorm { input, statistics, output, .. } => {
                (vec![input], statistics.iter_mut().chain([output]).collect())
            }
            Self::BatchNormBackward { input, gradient, statistics, output, .. } => {
                ([input, gradient].into_iter().chain(statistics).collect(), vec![output])
            }
            Self::ChannelAttentionBackward { input, gradient, weights, output, .. } => {
                (vec![input, gradient, weights], vec![output])
            }
            Self::PositionAttention { qkv: Qkv { query, key, value }, log_sum_exps, output } => {
                (vec![query, key, value], vec![log_sum_exps, output])
            }
            Self::PositionAttentionBackward {
                qkv: Qkv { query, key, value },
                log_sum_exps,
                result,
                gradient,
                outputs,
            } => (
                vec![query, key, value, log_sum_exps, result, gradient],
                vec![&mut outputs.query, &mut outputs.key, &mut outputs.value],
            ),
            Self::ChannelAttention { input, weights, output, .. } => (vec![input], vec![weights, output]),
            Self::MaxPoolBackward { input, gradient, epilogue } => epilogue.operands_mut(vec![input, gradient]),
            Self::Loss { term, .. } => (vec![&mut term.prediction, &mut term.target], vec![]),
            Self::LossGradient { term, epilogue } => {
                epilogue.operands_mut(vec![&mut term.prediction, &mut term.target])
            }
            Self::UpdateRunningStatistics { statistics, .. } => (vec![statistics], vec![]),
            Self::UpdateEigenbases { update, moments } => (vec![update], vec![moments]),
            Self::ZeroGradients | Self::GradientNorm | Self::Adam | Self::Suspend => (vec![], vec![]),
        }
    }
}
