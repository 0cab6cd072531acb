//! Weight packing for [`Gemm`](super::simd::Gemm).

use std::ops::Range;

use fearless_simd::Level;

use super::simd::winograd::{self, POINTS};
use super::simd::{ChannelVector, Operand, QuantisedVector};
use crate::graph::{CHANNEL_BLOCK_SIZE, DENSE_LAYERS, DenseBlock, Filter};

pub fn uses_winograd(filter: Filter) -> bool {
    filter.kernel == 3 && filter.stride == 1
}

/// A weight's index in the filter kernel, and the offset from a cell's origin to the input pixel that it multiplies.
#[derive(Clone, Copy)]
pub struct Tap {
    pub index: usize,
    pub shift: [isize; 2],
}

/// The taps that contribute to the output pixel at `offset` within each cell.
pub struct Phase {
    pub offset: [usize; 2],
    pub taps: Vec<Tap>,
}

/// The polyphase decomposition of `filter`: one phase, or four for a stride-2 transposed convolution, which avoids
/// multiplying by inserted zeros.
pub fn split_phases(filter: Filter) -> Vec<Phase> {
    let pad = filter.kernel as isize / 2;
    let axis_phases: Vec<Vec<(usize, isize)>> = match (filter.transposed, filter.stride) {
        (false, _) => vec![(0..filter.kernel).map(|tap| (tap, tap as isize - pad)).collect()],
        (true, 1) => vec![(0..filter.kernel).rev().map(|tap| (tap, pad - tap as isize)).collect()],
        (true, _) => vec![vec![(1, 0)], vec![(2, 0), (0, 1)]],
    };
    let mut phases = Vec::new();
    for (y, vertical_taps) in axis_phases.iter().enumerate() {
        for (x, horizontal_taps) in axis_phases.iter().enumerate() {
            let taps = vertical_taps.iter().flat_map(|&(ky, dy)| {
                horizontal_taps.iter().map(move |&(kx, dx)| Tap { index: ky * filter.kernel + kx, shift: [dy, dx] })
            });
            phases.push(Phase { offset: [y, x], taps: taps.collect() });
        }
    }
    phases
}

/// Describes packed weights, with layout `[output channel block][point or tap][input channel block]` of weight
/// blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PackingSpec {
    /// Filters of equal geometry, concatenated along the input channels.
    pub filters: Vec<Filter>,
    output_blocks: Range<usize>,
    /// The number of leading channels of a 1x1 filter to which the identity is added, fusing the residual connection.
    residual_channels: usize,
    /// Whether the weight blocks are those of [`QuantisedVector`].
    pub is_quantised: bool,
}

impl PackingSpec {
    pub fn from_filter(filter: Filter) -> Self {
        Self {
            filters: vec![filter],
            output_blocks: 0..filter.outputs.div_ceil(CHANNEL_BLOCK_SIZE),
            residual_channels: 0,
            is_quantised: false,
        }
    }

    /// A dense block's four 3x3 layers, then its 1x1 fusion layer with the residual connection.
    pub fn from_dense_block(block: DenseBlock) -> Vec<Self> {
        let fusion = Self { residual_channels: block.fusion.outputs, ..Self::from_filter(block.fusion) };
        block.layers.into_iter().map(Self::from_filter).chain([fusion]).collect()
    }

    /// The packings for a dense block's input gradient, in reverse layer order. Each maps the gradients of all later
    /// layers to that of the preceding hidden channel block, and the last maps them to the block's input gradient.
    pub fn from_dense_block_adjoint(block: DenseBlock) -> Vec<Self> {
        let input_blocks = block.fusion.outputs / CHANNEL_BLOCK_SIZE;
        let create_spec = |layer: usize| Self {
            filters: block.layers[layer..].iter().rev().map(|filter| filter.adjoint()).collect(),
            output_blocks: if layer == 0 { 0..input_blocks } else { input_blocks + layer - 1..input_blocks + layer },
            residual_channels: 0,
            is_quantised: false,
        };
        let fusion = Self { residual_channels: block.fusion.outputs, ..Self::from_filter(block.fusion.adjoint()) };
        (0..DENSE_LAYERS).rev().map(create_spec).chain([fusion]).collect()
    }

    fn input_block_count(&self) -> usize {
        self.filters.iter().map(|filter| filter.inputs.div_ceil(CHANNEL_BLOCK_SIZE)).sum()
    }

    fn weight_block_len(&self) -> usize {
        if self.is_quantised { QuantisedVector::WEIGHT_BLOCK_LEN } else { ChannelVector::WEIGHT_BLOCK_LEN }
    }

    fn channel_block_stride(&self) -> usize {
        let points = if uses_winograd(self.filters[0]) { POINTS } else { self.filters[0].tap_count() };
        points * self.input_block_count() * self.weight_block_len()
    }

    pub fn len(&self) -> usize {
        self.output_blocks.len() * self.channel_block_stride()
    }

    pub fn pack(&self, level: Level, values: &[f32], packed: &mut PackedWeights) {
        packed.channel_block_stride = self.channel_block_stride();
        packed.is_quantised = self.is_quantised;
        packed.weights.resize(self.len(), ChannelVector::ZERO);
        let first = self.filters[0];
        packed.bias = self
            .output_blocks
            .clone()
            .map(|channel_block| {
                ChannelVector::from_channels(channel_block, first.outputs, |channel| {
                    first.bias.map_or(0.0, |bias| values[bias.offset + channel])
                })
            })
            .collect();

        let order: Vec<usize> = split_phases(first).iter().flat_map(|phase| &phase.taps).map(|tap| tap.index).collect();
        let stride = self.input_block_count() * self.weight_block_len();
        let inputs = self.filters.iter().flat_map(|&filter| {
            (0..filter.inputs.div_ceil(CHANNEL_BLOCK_SIZE)).map(move |channel_block| (filter, channel_block))
        });
        for (output_block, weights) in
            self.output_blocks.clone().zip(packed.weights.chunks_mut(packed.channel_block_stride))
        {
            for (position, (filter, input_block)) in inputs.clone().enumerate() {
                let taps = self.gather_taps(values, filter, &order, output_block, input_block);
                let weights = &mut weights[position * self.weight_block_len()..];
                if self.is_quantised {
                    quantise_taps(level, filter, &taps[..order.len()], stride, weights);
                } else if uses_winograd(filter) {
                    winograd::transform_weights::<ChannelVector>(level, taps.as_flattened(), stride, weights);
                } else {
                    for (tap, lanes) in taps[..order.len()].iter().enumerate() {
                        weights[tap * stride..][..CHANNEL_BLOCK_SIZE].copy_from_slice(lanes);
                    }
                }
            }
        }
    }

    /// The weights from one input channel block to one output channel block, as `[tap][input lane]`.
    fn gather_taps(
        &self,
        values: &[f32],
        filter: Filter,
        order: &[usize],
        output_block: usize,
        input_block: usize,
    ) -> [[ChannelVector; CHANNEL_BLOCK_SIZE]; 9] {
        let mut taps = [[ChannelVector::ZERO; CHANNEL_BLOCK_SIZE]; 9];
        for output in output_block * CHANNEL_BLOCK_SIZE..filter.outputs.min((output_block + 1) * CHANNEL_BLOCK_SIZE) {
            for input in input_block * CHANNEL_BLOCK_SIZE..filter.inputs.min((input_block + 1) * CHANNEL_BLOCK_SIZE) {
                let weights = &values[filter.taps_offset(output, input)..][..order.len()];
                for (lanes, &index) in taps.iter_mut().zip(order) {
                    lanes[input % CHANNEL_BLOCK_SIZE].0[output % CHANNEL_BLOCK_SIZE] = weights[index];
                }
                if input == output && input < self.residual_channels {
                    taps[0][input % CHANNEL_BLOCK_SIZE].0[output % CHANNEL_BLOCK_SIZE] += 1.0;
                }
            }
        }
        taps
    }
}

/// Writes a quantised weight block for each Winograd point or tap of `filter`, `stride` apart in `weights`.
fn quantise_taps(
    level: Level,
    filter: Filter,
    taps: &[[ChannelVector; CHANNEL_BLOCK_SIZE]],
    stride: usize,
    weights: &mut [ChannelVector],
) {
    let mut points;
    let (blocks, gains) = if uses_winograd(filter) {
        points = [[ChannelVector::ZERO; CHANNEL_BLOCK_SIZE]; POINTS];
        winograd::transform_weights::<QuantisedVector>(
            level,
            taps.as_flattened(),
            CHANNEL_BLOCK_SIZE,
            points.as_flattened_mut(),
        );
        (&points[..], const { QuantisedVector::INTERPOLATION_POINTS.compute_gains() })
    } else {
        (taps, [1.0; POINTS])
    };
    for ((block, gain), weights) in blocks.iter().zip(gains).zip(weights.chunks_mut(stride)) {
        QuantisedVector::quantise_weights(level, block, gain, weights);
    }
}

#[derive(Clone, Default)]
pub struct PackedWeights {
    pub is_quantised: bool,
    pub weights: Vec<ChannelVector>,
    /// The stride between output channel blocks in `weights`.
    pub channel_block_stride: usize,
    /// One for each output channel block.
    pub bias: Vec<ChannelVector>,
}

impl PackedWeights {
    /// The weights starting at output channel block `channel_block`.
    pub fn slice_from(&self, channel_block: usize) -> &[ChannelVector] {
        &self.weights[channel_block * self.channel_block_stride..]
    }
}
