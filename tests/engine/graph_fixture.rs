//! Builds small graphs around one operation, and compares each device's results with the reference.

use tnet_engine::backend::Device;
use tnet_engine::graph::*;
use tnet_engine::model::Layout;

use crate::case::{Case, Failures, find_max_abs, subtract};
use crate::devices::{DeviceKind, describe_device, select_tolerance};
use crate::reference::Tensor;
use crate::seeded;

/// fp32 and fp16 tolerances on the maximum error relative to the largest value. Inputs and filters are exact in fp16,
/// so the error comes from fp32 summation order, amplified by the Winograd transforms, or one rounding to fp16
/// (4.9e-4).
pub const SINGLE_ROUNDING_TOLERANCE: [f64; 2] = [3e-5, 1e-3];
/// For operations that round intermediate values to fp16 as well.
pub const MULTIPLE_ROUNDING_TOLERANCE: [f64; 2] = [3e-5, 4e-3];

/// Images, height and width.
pub type Size = [usize; 3];

pub fn shape(channels: usize, [images, height, width]: Size) -> Shape {
    Shape::new(images, channels, height, width)
}

/// A test graph builder. Gradients and masks are graph inputs, so no ReLU can differ between a device and the
/// reference.
#[derive(Default)]
pub struct GraphFixture {
    pub graph: Graph,
    pub layout: Layout,
    inputs: Vec<Tensor>,
}

impl GraphFixture {
    pub fn add_pixels(&mut self, values: Tensor, sample: Sample) -> Id {
        let pixels = self.graph.add_input(values.shape, sample);
        self.inputs.push(values);
        pixels
    }

    /// Adds activations whose values are `transform` applied to uniform noise in [-1, 1).
    pub fn add_random_with(&mut self, shape: Shape, transform: impl Fn(f64) -> f64) -> Id {
        let noise =
            Tensor { shape, data: seeded::generate_noise(&[2, self.inputs.len() as u64], shape.element_count()) };
        let pixels = self.add_pixels(noise.map(transform), Sample::F32);
        self.graph.import_pixels(pixels, 1.0, 0.0, ConcatPrefix::None)
    }

    pub fn add_random(&mut self, shape: Shape) -> Id {
        self.add_random_with(shape, |noise| noise)
    }

    /// Adds activations that resemble a ReLU output: half of the values are exactly zero.
    pub fn add_random_relu(&mut self, shape: Shape) -> Id {
        self.add_random_with(shape, |noise| noise.max(0.0))
    }

    pub fn add_uninitialised(&mut self, shape: Shape) -> Id {
        self.graph.buffers.push(Buffer::Activations(shape));
        Id(self.graph.buffers.len() - 1)
    }

    /// Appends `op` and exports its result. Bit 0 of `flags` enables accumulation, and bit 1 the ReLU mask.
    pub fn add_op_with_epilogue(&mut self, shape: Shape, flags: usize, op: impl FnOnce(Epilogue) -> Op) {
        let accumulate = (flags & 1 != 0).then(|| self.add_random(shape));
        let relu_mask = (flags & 2 != 0).then(|| self.add_random_relu(shape));
        let output = self.add_uninitialised(shape);
        self.graph.ops.push(op(Epilogue { output, accumulate, relu_mask }));
        self.export(output);
    }

    pub fn export(&mut self, activations: Id) {
        self.graph.add_output(activations, Sample::F32);
    }

    /// Appends operations that add to the gradient vector.
    pub fn add_gradient_ops(&mut self, ops: impl IntoIterator<Item = Op>) {
        self.graph.ops.extend([Op::ZeroGradients].into_iter().chain(ops).chain([Op::GradientNorm]));
    }

    pub fn add_filter(&mut self, inputs: usize, outputs: usize, kernel: usize) -> Filter {
        self.layout.declare_conv(&format!("conv_{}", self.layout.entries().len()), inputs, outputs, kernel)
    }

    /// Must be declared last: its running statistics mark the end of the trainable parameters.
    pub fn add_batch_norm(&mut self, channels: usize) -> BatchNorm {
        let [gain, bias, running_mean, running_variance] = ["weight", "bias", "running_mean", "running_var"]
            .map(|name| self.layout.declare_constant(name, &[channels], 0.0));
        BatchNorm { gain, bias, running_mean, running_variance }
    }

    /// All parameters are trainable during `build`. Three unused leading parameters give the others unaligned offsets.
    pub fn build_case(name: String, build: impl FnOnce(&mut Self)) -> Case {
        let mut fixture = Self { graph: Graph::new(usize::MAX), ..Self::default() };
        fixture.layout.declare_constant("unused", &[3], 0.0);
        build(&mut fixture);
        let Self { mut graph, layout, inputs } = fixture;
        graph.trainable_count = layout.find("running_mean").map_or(layout.end(), |entry| entry.param.offset);
        let values = seeded::generate_values(&layout);
        Case::new(name, graph, layout, &values, inputs)
    }
}

/// Compares every element of every result.
#[track_caller]
pub fn assert_matches_reference(kind: DeviceKind, tolerances: [f64; 2], cases: impl IntoIterator<Item = Case>) {
    assert_devices_match_reference(&kind.open_checked(), tolerances, cases);
}

#[track_caller]
pub fn assert_devices_match_reference(devices: &[Device], tolerances: [f64; 2], cases: impl IntoIterator<Item = Case>) {
    let mut failures = Failures::default();
    for case in cases {
        let expected = case.run_reference();
        for device in devices {
            let (actual, context) = (case.run(device), format!("{}, {}", describe_device(device), case.name));
            assert_eq!(actual.not_finite, expected.not_finite, "{context}: not_finite");
            let mut compare = |part: &str, actual: &[f64], expected: &[f64], rounding: f64| {
                let errors = subtract(actual, expected);
                let worst_index =
                    (0..errors.len()).max_by(|&a, &b| errors[a].abs().total_cmp(&errors[b].abs())).unwrap_or(0);
                // Use the absolute error if all expected values are zero.
                let scale = if find_max_abs(expected) < 1e-12 { 1.0 } else { find_max_abs(expected) };
                let error = (find_max_abs(&errors) - rounding) / scale;
                failures.check(
                    format_args!("{context}, {part} at {worst_index}"),
                    error,
                    select_tolerance(device, tolerances),
                );
            };
            for entry in case.layout.entries() {
                let (name, range) = (&entry.name, entry.param.range());
                compare(name, &actual.values[range.clone()], &expected.values[range.clone()], 0.0);
                let vectors = [
                    ("gradient", &actual.gradients, &expected.gradients),
                    ("first moment", &actual.first_moments, &expected.first_moments),
                    ("second moment", &actual.second_moments, &expected.second_moments),
                ];
                for (vector, actual, expected) in
                    vectors.iter().filter(|_| !expected.not_finite && case.graph.is_trainable(entry.param))
                {
                    compare(&format!("{vector} of {name}"), &actual[range.clone()], &expected[range.clone()], 0.0);
                }
            }
            if expected.not_finite {
                assert!(
                    actual.first_moments == expected.first_moments && actual.second_moments == expected.second_moments,
                    "{context}"
                );
                assert!(actual.values == expected.values, "{context}: a skipped step changed the weights");
                continue;
            }
            for (index, &id) in case.graph.outputs.iter().enumerate() {
                let rounding = if case.get_sample_type(id) == Sample::U8 { 0.5 / 255.0 } else { 0.0 };
                compare(&format!("output {index}"), &actual.outputs[index], &expected.outputs[index], rounding);
            }
            assert_eq!(actual.losses.len(), expected.losses.len(), "{context}");
            actual
                .losses
                .iter()
                .zip(&expected.losses)
                .for_each(|(&actual, &expected)| compare("loss", &[actual], &[expected], 0.0));
            compare("gradient norm", &[actual.gradient_norm], &[expected.gradient_norm], 0.0);
        }
    }
    failures.assert_empty();
}
