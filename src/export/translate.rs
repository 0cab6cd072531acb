//! Translation of inference operations to ONNX nodes.

use std::collections::HashMap;

use super::builder::{GraphBuilder, Value};
use super::proto::{Attribute, Tensor};
use crate::graph::{ConcatPrefix, DenseBlock, Factor, Filter, Graph, Id, NORM_EPSILON, Op, Param};
use crate::model::Layout;

/// Applies `graph` to `input`. It must have one input and one output, and a distinct height on each level.
pub fn translate_graph<'a>(input: Value<'a>, graph: &Graph, layout: &Layout, parameters: &[f32]) -> Value<'a> {
    let translator = Translator { builder: input.graph, layout, parameters };
    let mut values = HashMap::from([(graph.inputs[0], input)]);
    // One value per level, keyed by height. The decoder reads its crop sizes from these values at run time.
    let mut value_by_height = HashMap::new();
    graph.ops.iter().fold(input, |_, op| {
        let output = *op.access().writes.last().expect("every inference operation has a result");
        let height = graph.shape(output).height;
        let value = translator.add_operation(op, |id| values[&id], value_by_height.get(&height).copied());
        value_by_height.entry(height).or_insert(value);
        values.insert(output, value);
        value
    })
}

struct Translator<'a, 'w> {
    builder: &'a GraphBuilder,
    layout: &'w Layout,
    parameters: &'w [f32],
}

impl<'a> Translator<'a, '_> {
    /// `same_level` is an earlier value with the same height and width as the output of `op`.
    fn add_operation(&self, op: &Op, get_value: impl Fn(Id) -> Value<'a>, same_level: Option<Value<'a>>) -> Value<'a> {
        match *op {
            Op::ImportPixels { pixels, gain, offset, prefix, .. } => {
                let normalised = get_value(pixels) * gain + offset;
                match prefix {
                    ConcatPrefix::None => normalised,
                    ConcatPrefix::Duplicate => normalised.concat(&[normalised], 1),
                    ConcatPrefix::Buffer(prefix) => get_value(prefix).concat(&[normalised], 1),
                }
            }
            Op::ExportPixels { input, .. } => get_value(input),
            Op::Conv { input, filter, relu, .. } => {
                let result = self.add_conv(get_value(input), filter, relu);
                match same_level {
                    Some(reference) if filter.transposed => crop_like(result, reference),
                    _ => result,
                }
            }
            Op::DenseBlock { input, block, .. } => self.add_dense_block(get_value(input), block),
            Op::WeightedSum { terms, .. } => {
                let [first, second] = terms.map(|(input, factor)| self.add_scale(get_value(input), factor));
                first + second
            }
            Op::BatchNorm { input, norm, statistics: None, .. } => {
                let parameters = [norm.gain, norm.bias, norm.running_mean, norm.running_variance]
                    .map(|param| self.add_parameter(param));
                let epsilon = [Attribute::from_float("epsilon", NORM_EPSILON)];
                get_value(input).apply_with("BatchNormalization", &parameters, epsilon).apply("Relu", &[])
            }
            Op::PositionAttention { qkv, .. } => {
                let [query, key, value] = [qkv.query, qkv.key, qkv.value].map(|id| get_value(id).flatten_pixels());
                let attended = apply_attention(transpose(query).apply("MatMul", &[key]), transpose(value));
                transpose(attended).reshape_like(get_value(qkv.value))
            }
            Op::ChannelAttention { input, sign, .. } => {
                let matrix = get_value(input).flatten_pixels();
                apply_attention(matrix.apply("MatMul", &[transpose(matrix)]) * sign, matrix)
                    .reshape_like(get_value(input))
            }
            _ => panic!("{op:?} is not an inference operation"),
        }
    }

    /// A transposed convolution outputs even dimensions; [`crop_like`] may drop the last row and column.
    fn add_conv(&self, input: Value<'a>, filter: Filter, relu: bool) -> Value<'a> {
        let params: Vec<_> =
            [filter.weight].into_iter().chain(filter.bias).map(|param| self.add_parameter(param)).collect();
        let (kernel, stride) = (filter.kernel as i64, filter.stride as i64);
        let mut attributes = vec![
            Attribute::from_ints("kernel_shape", &[kernel; 2]),
            Attribute::from_ints("strides", &[stride; 2]),
            Attribute::from_ints("pads", &[kernel / 2; 4]),
        ];
        attributes.extend(filter.transposed.then(|| Attribute::from_ints("output_padding", &[stride - 1; 2])));
        let result = input.apply_with(if filter.transposed { "ConvTranspose" } else { "Conv" }, &params, attributes);
        if relu { result.apply("Relu", &[]) } else { result }
    }

    fn add_dense_block(&self, input: Value<'a>, block: DenseBlock) -> Value<'a> {
        let features = block
            .layers
            .iter()
            .fold(input, |features, &layer| features.concat(&[self.add_conv(features, layer, true)], 1));
        self.add_conv(features, block.fusion, false) + input
    }

    fn add_scale(&self, input: Value<'a>, factor: Factor) -> Value<'a> {
        let (Factor::Scalar(param) | Factor::PerChannel(param)) = factor else { return input };
        let name = format!("factor_{}", param.offset);
        input
            * self.builder.add_constant(Tensor::from_floats(
                &name,
                &[1, param.len, 1, 1],
                &self.parameters[param.range()],
            ))
    }

    /// Adds a parameter tensor as an initializer, named by its checkpoint key.
    fn add_parameter(&self, param: Param) -> Value<'a> {
        let entry = self.layout.entries().iter().find(|entry| entry.param == param).expect("a declared tensor");
        self.builder.add_constant(Tensor::from_floats(&entry.name, &entry.shape, &self.parameters[param.range()]))
    }
}

fn crop_like<'a>(input: Value<'a>, reference: Value<'a>) -> Value<'a> {
    input.apply(
        "Slice",
        &[input.graph.add_ints(&[0, 0]), reference.get_dimensions(&[2, 3]), input.graph.add_ints(&[2, 3])],
    )
}

fn apply_attention<'a>(scores: Value<'a>, values: Value<'a>) -> Value<'a> {
    scores.apply_with("Softmax", &[], [Attribute::from_int("axis", -1)]).apply("MatMul", &[values])
}

fn transpose(matrix: Value) -> Value {
    matrix.apply_with("Transpose", &[], [Attribute::from_ints("perm", &[0, 2, 1])])
}
