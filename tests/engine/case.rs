//! Test cases that run a graph on a device or on the reference interpreter, and helpers that compare the results.

use tnet_engine::backend::{Device, ParameterBuffer, Program, Session, StepParameters, StepResult};
use tnet_engine::graph::{Buffer, Graph, Id, Op, Sample};
use tnet_engine::model::Layout;

use crate::reference::{self, State, Tensor};

const PARAMETER_BUFFERS: [ParameterBuffer; 4] = [
    ParameterBuffer::Values,
    ParameterBuffer::Gradients,
    ParameterBuffer::FirstMoments,
    ParameterBuffer::SecondMoments,
];

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub graph: Graph,
    /// Maps parameter names to ranges.
    pub layout: Layout,
    pub inputs: Vec<Tensor>,
    pub initial_state: State,
    /// The parameters of each run. All runs use the same inputs.
    pub runs: Vec<StepParameters>,
}

impl Case {
    pub fn new(name: String, graph: Graph, layout: Layout, values: &[f32], inputs: Vec<Tensor>) -> Self {
        let zeros = || vec![0.0; graph.trainable_count];
        let initial_state = State {
            values: to_f64(values),
            gradients: zeros(),
            first_moments: zeros(),
            second_moments: zeros(),
            ..State::default()
        };
        Self { name, graph, layout, inputs, initial_state, runs: vec![StepParameters::default()] }
    }

    pub fn run_reference(&self) -> State {
        self.runs.iter().fold(self.initial_state.clone(), |state, step_parameters| {
            reference::run(&self.graph, &self.inputs, step_parameters, state)
        })
    }

    pub fn run(&self, device: &Device) -> State {
        let session = self.open_session(device);
        let mut program = session.compile(&self.graph).unwrap_or_else(|cause| panic!("{}: {cause}", self.name));
        self.runs
            .iter()
            .map(|step_parameters| self.run_once(&*session, &mut *program, step_parameters))
            .reduce(|_, last| last)
            .unwrap()
    }

    pub fn open_session(&self, device: &Device) -> Box<dyn Session> {
        let initial_state = &self.initial_state;
        let session = device.open_session(&to_f32(&initial_state.values), self.graph.trainable_count).unwrap();
        for (buffer, values) in [
            (ParameterBuffer::FirstMoments, &initial_state.first_moments),
            (ParameterBuffer::SecondMoments, &initial_state.second_moments),
        ] {
            if values.iter().any(|&value| value != 0.0) {
                session.write(buffer, &to_f32(values)).unwrap();
            }
        }
        session
    }

    pub fn run_once(
        &self,
        session: &dyn Session,
        program: &mut dyn Program,
        step_parameters: &StepParameters,
    ) -> State {
        let graph = &self.graph;
        let pack = |(&id, input): (&Id, &Tensor)| match self.get_sample_type(id) {
            Sample::U8 => input.to_pixels().iter().map(|value| (value * 255.0).round() as u8).collect(),
            Sample::F32 => bytemuck::pod_collect_to_vec::<f32, u8>(&to_f32(&input.to_pixels())),
        };
        let inputs: Vec<Vec<u8>> = graph.inputs.iter().zip(&self.inputs).map(pack).collect();
        // As floats, these bytes are NaN.
        let mut outputs: Vec<_> = graph.outputs.iter().map(|&id| vec![0xff; graph.buffer(id).bytes(0)]).collect();
        let input_slices: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
        let mut output_slices: Vec<_> = outputs.iter_mut().map(Vec::as_mut_slice).collect();
        let mut result = program.run(&input_slices, step_parameters, &mut output_slices);
        if graph.ops.contains(&Op::Suspend) {
            result = result.and_then(|first_pass| {
                program.resume(step_parameters, first_pass.not_finite)?;
                Ok(StepResult { losses: first_pass.losses, ..program.finish(&mut output_slices)? })
            });
        }
        let result = result.unwrap_or_else(|cause| panic!("{}: {cause}", self.name));
        let unpack = |(&id, bytes): (&Id, Vec<u8>)| {
            let pixels = match self.get_sample_type(id) {
                Sample::U8 => bytes.iter().map(|&byte| f64::from(byte) / 255.0).collect(),
                Sample::F32 => to_f64(&bytemuck::pod_collect_to_vec(&bytes)),
            };
            Tensor::from_pixels(graph.shape(id), &pixels).data
        };
        let [values, gradients, first_moments, second_moments] =
            PARAMETER_BUFFERS.map(|buffer| to_f64(&session.read(buffer).unwrap()));
        State {
            values,
            gradients,
            first_moments,
            second_moments,
            outputs: graph.outputs.iter().zip(outputs).map(unpack).collect(),
            losses: to_f64(&result.losses),
            gradient_norm: result.gradient_norm.into(),
            not_finite: result.not_finite,
            ..State::default()
        }
    }

    pub fn get_sample_type(&self, pixels: Id) -> Sample {
        let Buffer::Pixels(_, sample) = self.graph.buffer(pixels) else { panic!("{pixels:?} is not a pixel buffer") };
        sample
    }
}

pub fn to_f64(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

pub fn to_f32(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

/// The largest magnitude. `total_cmp` ranks NaN highest, where `f64::max` would drop it.
pub fn find_max_abs(values: &[f64]) -> f64 {
    values.iter().map(|value| value.abs()).max_by(f64::total_cmp).unwrap_or(0.0)
}

pub fn compute_l2_norm(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}

pub fn subtract(actual: &[f64], expected: &[f64]) -> Vec<f64> {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(actual, expected)| actual - expected).collect()
}

/// Collects every error that exceeds its tolerance, so that one test run reports all failures.
#[derive(Default)]
pub struct Failures {
    checks: usize,
    failures: Vec<String>,
}

impl Failures {
    /// NaN fails.
    pub fn check(&mut self, subject: impl std::fmt::Display, error: f64, tolerance: f64) {
        self.checks += 1;
        if error.is_nan() || error > tolerance {
            self.failures.push(format!("{subject}: error {error:.1e}, tolerance {tolerance:.1e}"));
        }
    }

    #[track_caller]
    pub fn assert_empty(self) {
        assert!(self.checks > 0, "nothing was checked");
        let messages: Vec<_> = self.failures.iter().step_by(self.failures.len() / 40 + 1).map(String::as_str).collect();
        assert!(
            messages.is_empty(),
            "{} of {} checks failed:\n{}",
            self.failures.len(),
            self.checks,
            messages.join("\n")
        );
    }
}
