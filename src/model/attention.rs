//! The dual attention in T-Net's bottleneck.

use super::Layout;
use super::mode::Mode;
use crate::graph::{BatchNorm, Factor, Filter, Graph, Id, Param, Qkv};

/// 3x3 convolution, batch norm and ReLU.
#[derive(Clone, Copy, Debug)]
struct ConvBnRelu(Filter, BatchNorm);

impl ConvBnRelu {
    fn apply(self, graph: &mut Graph, input: Id, mode: Mode) -> Id {
        let convolved = graph.conv(input, self.0, false);
        graph.batch_norm(convolved, self.1, matches!(mode, Mode::Train { freeze_batch_norm: false, .. }))
    }
}

/// The attention module of [`Form::Released`](super::Form::Released).
#[derive(Clone, Debug)]
pub(super) struct Attention {
    /// Before and after position attention, then before and after channel attention.
    blocks: [ConvBnRelu; 4],
    /// Query, key and value.
    projections: [Filter; 3],
    position_factor: Param,
    channel_factor: Param,
    output_conv: Filter,
}

impl Attention {
    /// Must be declared last, so that the running statistics follow every trainable parameter.
    pub fn declare(layout: &mut Layout, name: &str, channels: usize) -> Self {
        let inner_channels = channels / 4;
        let projections =
            [("b", inner_channels / 8), ("c", inner_channels / 8), ("d", inner_channels)].map(|(suffix, outputs)| {
                layout.declare_conv(&format!("{name}.pam.conv_{suffix}"), inner_channels, outputs, 1)
            });
        let position_factor = layout.declare_constant(&format!("{name}.pam.alpha"), &[1], 0.0);
        let channel_factor = layout.declare_constant(&format!("{name}.cam.beta"), &[1], 0.0);
        let output_conv = layout.declare_conv(&format!("{name}.out.1"), inner_channels, channels, 1);
        let trainable_parts = [("p1", channels), ("p2", inner_channels), ("c1", channels), ("c2", inner_channels)].map(
            |(suffix, inputs)| {
                let block_name = format!("{name}.conv_{suffix}");
                let filter = layout.declare_conv_without_bias(&format!("{block_name}.0"), inputs, inner_channels, 3);
                let gain = layout.declare_constant(&format!("{block_name}.1.weight"), &[inner_channels], 1.0);
                let bias = layout.declare_constant(&format!("{block_name}.1.bias"), &[inner_channels], 0.0);
                (block_name, filter, gain, bias)
            },
        );
        let blocks = trainable_parts.map(|(block_name, filter, gain, bias)| {
            let running_mean = layout.declare_constant(&format!("{block_name}.1.running_mean"), &[inner_channels], 0.0);
            let running_variance =
                layout.declare_constant(&format!("{block_name}.1.running_var"), &[inner_channels], 1.0);
            ConvBnRelu(filter, BatchNorm { gain, bias, running_mean, running_variance })
        });
        Self { blocks, projections, position_factor, channel_factor, output_conv }
    }

    /// The offset of the first running statistic.
    pub fn get_trainable_end(&self) -> usize {
        self.blocks[0].1.running_mean.offset
    }

    pub fn apply(&self, graph: &mut Graph, input: Id, mode: Mode) -> Id {
        let position = self.blocks[0].apply(graph, input, mode);
        let [query, key, value] = self.projections.map(|filter| graph.conv(position, filter, false));
        let attended = graph.position_attention(Qkv { query, key, value });
        let position = graph.weighted_sum((position, Factor::One), (attended, Factor::Scalar(self.position_factor)));
        let position = self.blocks[1].apply(graph, position, mode);

        let channel = self.blocks[2].apply(graph, input, mode);
        let attended = graph.channel_attention(channel, -1.0);
        let channel = graph.weighted_sum((channel, Factor::One), (attended, Factor::Scalar(self.channel_factor)));
        let channel = self.blocks[3].apply(graph, channel, mode);

        let mut merged = graph.sum(position, channel);
        if let Mode::Train { dropout, stage, .. } = mode
            && dropout > 0.0
        {
            merged = graph.dropout(merged, dropout, stage as u64);
        }
        graph.conv(merged, self.output_conv, false)
    }
}

/// The attention of [`Form::Paper`](super::Form::Paper).
pub(super) fn apply_parameter_free_attention(graph: &mut Graph, input: Id) -> Id {
    let position = graph.position_attention(Qkv { query: input, key: input, value: input });
    let position = graph.sum(input, position);
    let channel = graph.channel_attention(input, 1.0);
    let channel = graph.sum(input, channel);
    graph.sum(position, channel)
}
