//! ONNX export of all stages, translated from the inference graph that the back ends execute.

mod builder;
mod guided_filter;
mod output_file;
mod pipeline;
mod proto;
mod translate;

pub use output_file::ExportRequest;
use prost::Message;
use serde_json::json;

use self::builder::GraphBuilder;
use crate::Result;
use crate::graph::Sample;
use crate::model::{Batch, Outputs, Precision, Weights};

/// The first operator set whose `Softmax` normalises along a single axis.
const OPERATOR_SET: i64 = 13;
const IR_VERSION: i64 = 7;

/// Serialises a model with input `hazy` and output `clear`: NCHW fp32 in [0, 1], with dynamic batch, height and width.
/// With `include_pipeline` it computes what `infer` does, and otherwise only the network.
pub fn encode_onnx(weights: &Weights, include_pipeline: bool) -> Result<Vec<u8>> {
    // Apply the same validation as saving the weights does.
    weights.to_bytes(Precision::Single)?;
    let (tnet, stages) = (weights.build_architecture()?, weights.resolve_stages(None));
    // The size is not exported. It only has to give each level a distinct resolution.
    let size = 1 << weights.variant.levels;
    let batch = Batch { images: 1, height: size, width: size, sample: Sample::F32, stages };
    let network = tnet.build_inference_graph(batch, Outputs::Last);
    let graph = GraphBuilder::build_graph(|hazy| {
        let run_network = |input| translate::translate_graph(input, &network, tnet.layout(), &weights.values);
        if include_pipeline { pipeline::build_pipeline(hazy, weights, run_network) } else { run_network(hazy) }
    });
    let metadata = [
        ("variant", json!(weights.variant)),
        ("stages", json!(stages)),
        ("working_size", json!(weights.working_size)),
        ("normalise_exposure", json!(weights.normalise_exposure.then_some(true))),
        ("pipeline", json!(include_pipeline.then_some(true))),
        ("origin", json!(weights.origin)),
    ];
    let model = proto::Model {
        ir_version: IR_VERSION,
        producer_name: env!("CARGO_PKG_NAME").into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(graph),
        operator_sets: vec![proto::OperatorSet { version: OPERATOR_SET }],
        metadata: (metadata.into_iter().filter(|(_, value)| !value.is_null()))
            .map(|(key, value)| proto::Property { key: key.into(), value: value.to_string() })
            .collect(),
    };
    Ok(model.encode_to_vec())
}
