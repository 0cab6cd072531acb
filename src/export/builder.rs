//! Builds an ONNX graph from expressions. Arithmetic on a [`Value`] appends a node.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{Add, Div, Mul, Sub};

use super::proto::{self, Attribute, Node, Tensor, ValueInfo};

const INPUT: &str = "hazy";
const OUTPUT: &str = "clear";

#[derive(Default)]
pub struct GraphBuilder {
    /// The name of each value.
    names: RefCell<Vec<String>>,
    nodes: RefCell<Vec<Node>>,
    /// Keyed by name, so that the stages share one copy of the weights.
    constants: RefCell<BTreeMap<String, Tensor>>,
}

/// A tensor in a graph.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub graph: &'a GraphBuilder,
    index: usize,
}

impl GraphBuilder {
    /// Returns the graph of a function on image batches, whose last node must compute its result.
    pub fn build_graph(compute_output: impl FnOnce(Value<'_>) -> Value<'_>) -> proto::Graph {
        let builder = Self::default();
        let output = compute_output(builder.add_name(INPUT.into())).get_name();
        let mut nodes = builder.nodes.into_inner();
        nodes.last_mut().filter(|node| node.name == output).expect("the graph ends with its output").outputs[0] =
            OUTPUT.into();
        proto::Graph {
            nodes,
            name: "Stack T-Net".into(),
            initializers: builder.constants.into_inner().into_values().collect(),
            inputs: vec![ValueInfo::for_image_batch(INPUT)],
            outputs: vec![ValueInfo::for_image_batch(OUTPUT)],
        }
    }

    fn add_name(&self, name: String) -> Value<'_> {
        let mut names = self.names.borrow_mut();
        names.push(name);
        Value { graph: self, index: names.len() - 1 }
    }

    pub fn add_constant(&self, tensor: Tensor) -> Value<'_> {
        let name = tensor.name.clone();
        self.constants.borrow_mut().entry(name.clone()).or_insert(tensor);
        self.add_name(name)
    }

    pub fn add_scalar(&self, value: f32) -> Value<'_> {
        self.add_constant(Tensor::from_floats(&format!("float_{value}"), &[], &[value]))
    }

    pub fn add_ints(&self, values: &[i64]) -> Value<'_> {
        let name = values.iter().fold("ints".to_owned(), |name, value| format!("{name}_{value}"));
        self.add_constant(Tensor::from_ints(&name, values))
    }

    /// The placeholder for an optional input that is omitted.
    pub fn add_omitted_input(&self) -> Value<'_> {
        self.add_name(String::new())
    }
}

impl<'a> Value<'a> {
    fn get_name(self) -> String {
        self.graph.names.borrow()[self.index].clone()
    }

    /// Appends a node whose inputs are `self` and then `others`, and returns its first output.
    pub fn apply(self, operator: &str, others: &[Self]) -> Self {
        self.apply_with(operator, others, [])
    }

    pub fn apply_with(self, operator: &str, others: &[Self], attributes: impl Into<Vec<Attribute>>) -> Self {
        let mut nodes = self.graph.nodes.borrow_mut();
        let name = format!("{operator}_{}", nodes.len());
        let inputs = [self].iter().chain(others).map(|value| value.get_name()).collect();
        let mut outputs = vec![name.clone()];
        // The second output of `TopK` is not optional.
        outputs.extend((operator == "TopK").then(|| format!("{name}_indices")));
        nodes.push(Node {
            inputs,
            outputs,
            name: name.clone(),
            operator: operator.into(),
            attributes: attributes.into(),
        });
        self.graph.add_name(name)
    }

    pub fn concat(self, others: &[Self], axis: i64) -> Self {
        self.apply_with("Concat", others, [Attribute::from_int("axis", axis)])
    }

    /// In `shape`, 0 copies a dimension, and -1 takes the remaining elements.
    pub fn reshape(self, shape: &[i64]) -> Self {
        self.apply("Reshape", &[self.graph.add_ints(shape)])
    }

    pub fn reshape_like(self, reference: Self) -> Self {
        self.apply("Reshape", &[reference.apply("Shape", &[])])
    }

    /// Reshapes NCHW to `[batch, channels, height * width]`.
    pub fn flatten_pixels(self) -> Self {
        self.reshape(&[0, 0, -1])
    }

    /// Returns the lengths of `axes`, as a vector of integers.
    pub fn get_dimensions(self, axes: &[i64]) -> Self {
        self.apply("Shape", &[]).apply("Gather", &[self.graph.add_ints(axes)])
    }

    /// A negative bound counts from the end of the axis.
    pub fn slice(self, axis: i64, start: i64, end: i64) -> Self {
        self.apply("Slice", &[start, end, axis].map(|value| self.graph.add_ints(&[value])))
    }

    /// Applies a reduction such as `ReduceMax`, which keeps each of `axes` with a length of 1.
    pub fn reduce(self, operator: &str, axes: &[i64]) -> Self {
        self.apply_with(operator, &[], [Attribute::from_ints("axes", axes)])
    }

    pub fn cast_to_float(self) -> Self {
        self.apply_with("Cast", &[], [Attribute::from_int("to", proto::FLOAT.into())])
    }

    pub fn cast_to_integer(self) -> Self {
        self.apply_with("Cast", &[], [Attribute::from_int("to", proto::INT64.into())])
    }

    pub fn min(self, other: impl Operand<'a>) -> Self {
        self.apply("Min", &[other.into_value(self.graph)])
    }

    pub fn max(self, other: impl Operand<'a>) -> Self {
        self.apply("Max", &[other.into_value(self.graph)])
    }

    pub fn clamp(self, min: f32, max: f32) -> Self {
        self.apply("Clip", &[min, max].map(|bound| self.graph.add_scalar(bound)))
    }

    /// Returns 1 where `self` exceeds `other`, and 0 elsewhere.
    pub fn indicate_greater(self, other: impl Operand<'a>) -> Self {
        self.apply("Greater", &[other.into_value(self.graph)]).cast_to_float()
    }
}

/// A value, or a number that becomes a scalar constant.
pub trait Operand<'a> {
    fn into_value(self, graph: &'a GraphBuilder) -> Value<'a>;
}

impl<'a> Operand<'a> for Value<'a> {
    fn into_value(self, _: &'a GraphBuilder) -> Self {
        self
    }
}

impl<'a> Operand<'a> for f32 {
    fn into_value(self, graph: &'a GraphBuilder) -> Value<'a> {
        graph.add_scalar(self)
    }
}

/// Each trait has the name of its ONNX operator.
macro_rules! implement_operators {
    ($($operator:ident::$method:ident),*) => {$(
        impl<'a, T: Operand<'a>> $operator<T> for Value<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.apply(stringify!($operator), &[other.into_value(self.graph)])
            }
        }

        impl<'a> $operator<Value<'a>> for f32 {
            type Output = Value<'a>;

            fn $method(self, other: Value<'a>) -> Value<'a> {
                other.graph.add_scalar(self).$method(other)
            }
        }
    )*};
}

implement_operators!(Add::add, Sub::sub, Mul::mul, Div::div);
