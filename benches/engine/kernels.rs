//! Each family of kernels, forward and backward, in a small graph of its own.

use tnet_engine::Result;
use tnet_engine::backend::{Device, Program, Session, StepParameters, StepTime};
use tnet_engine::graph::*;
use tnet_engine::model::Layout;
use tnet_engine::optim::Optimiser;

use crate::job::generate_noise;

type BuildOperation = fn(&mut Graph, &mut Layout, Id) -> Id;

/// Name, input channel count, downsampling level and graph builder.
pub const FAMILIES: [(&str, usize, usize, BuildOperation); 14] = [
    ("dense/16", 16, 0, |graph, layout, input| graph.dense_block(input, layout.declare_dense_block("", 16))),
    ("dense/64", 64, 2, |graph, layout, input| graph.dense_block(input, layout.declare_dense_block("", 64))),
    ("conv/3x3 32-16", 32, 0, |graph, layout, input| graph.conv(input, layout.declare_conv("", 32, 16, 3), true)),
    ("conv/3x3 64-64", 64, 0, |graph, layout, input| graph.conv(input, layout.declare_conv("", 64, 64, 3), true)),
    ("conv/3x3 256-256", 256, 2, |graph, layout, input| graph.conv(input, layout.declare_conv("", 256, 256, 3), true)),
    ("conv/1x1 32-16", 32, 0, |graph, layout, input| graph.conv(input, layout.declare_conv("", 32, 16, 1), true)),
    ("resample/strided", 16, 0, |graph, layout, input| {
        graph.conv(input, Filter { stride: 2, ..layout.declare_conv("", 16, 16, 3) }, true)
    }),
    ("resample/transposed", 32, 1, |graph, layout, input| {
        let Shape { height, width, .. } = graph.shape(input);
        let filter = Filter { stride: 2, transposed: true, ..layout.declare_conv("", 32, 32, 3) };
        graph.conv_with_output_size(input, filter, true, [2 * height, 2 * width])
    }),
    ("resample/pool", 64, 0, |graph, _, input| graph.max_pool(input)),
    ("attention/position", 64, 3, |graph, layout, value| {
        let [query, key] = [(); 2].map(|()| graph.conv(value, layout.declare_conv("", 64, 8, 1), false));
        graph.position_attention(Qkv { query, key, value })
    }),
    ("attention/channel", 64, 3, |graph, _, input| graph.channel_attention(input, -1.0)),
    ("pointwise/norm", 64, 3, |graph, layout, input| {
        let [gain, bias, running_mean, running_variance] = [(); 4].map(|()| layout.declare_constant("", &[64], 1.0));
        graph.batch_norm(input, BatchNorm { gain, bias, running_mean, running_variance }, true)
    }),
    ("pointwise/weighted_sum", 16, 0, |graph, layout, input| {
        let [first, second] = [(); 2].map(|()| (input, Factor::PerChannel(layout.declare_constant("", &[16], 0.5))));
        graph.weighted_sum(first, second)
    }),
    ("pointwise/dropout", 64, 3, |graph, _, input| graph.dropout(input, 0.1, 0)),
];

/// One family's graph and its parameters. A loss follows the operation, and the input gets a gradient.
pub fn build_graph(input: Shape, build: BuildOperation) -> (Graph, Vec<f32>) {
    let (mut graph, mut layout) = (Graph::new(usize::MAX), Layout::default());
    layout.declare_constant("placeholder", &[CHANNEL_BLOCK_SIZE], 0.0);
    let add_input = |graph: &mut Graph, shape| {
        let pixels = graph.add_input(shape, Sample::U8);
        graph.import_pixels(pixels, 2.0, -1.0, ConcatPrefix::None)
    };
    let input = add_input(&mut graph, input);
    let prediction = build(&mut graph, &mut layout, input);
    let shape = graph.shape(prediction);
    let target = add_input(&mut graph, shape);
    graph.add_loss(LossTerm { prediction, target, function: LossFunction::Squared, weight: 1.0 });
    graph.trainable_count = layout.end();
    (
        graph.build_backward(&BackwardOptions { retained_gradients: vec![input], ..BackwardOptions::default() }),
        layout.initialise_parameters(0),
    )
}

/// A compiled graph, warmed up, with random inputs.
pub struct CompiledGraph {
    program: Box<dyn Program>,
    _session: Box<dyn Session>,
}

impl CompiledGraph {
    pub fn new(device: &Device, graph: &Graph, values: &[f32]) -> Result<Self> {
        let session = device.open_session(values, graph.trainable_count)?;
        let mut program = session.compile(graph)?;
        let inputs: Vec<_> =
            graph.inputs.iter().map(|id| generate_noise(id.0 as u64, graph.shape(*id).element_count())).collect();
        program.upload(&inputs.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        let mut compiled = Self { program, _session: session };
        compiled.profile()?;
        Ok(compiled)
    }

    /// Each step's time, measured with the device's timer.
    pub fn profile(&mut self) -> Result<Vec<StepTime>> {
        self.program.profile(&StepParameters {
            random_key: 0,
            loss_scale: 65536.0,
            adam: Optimiser::default().compute_step(0, 0.0),
        })
    }
}
