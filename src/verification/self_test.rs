//! The workload that compares a device with the CPU: Stack T-Net on random weights and pixels.

use serde::Serialize;

use crate::Result;
use crate::backend::check::{GraphOutputs, GraphRun, compute_l2_norm, compute_relative_error};
use crate::backend::{Device, StepParameters};
use crate::graph::{BackwardOptions, Sample};
use crate::model::{Batch, Initialisation, Objective, Outputs, TNet, Variant, Vgg, Weights};
use crate::optim::Optimiser;
use crate::random::Random;
use crate::train::Trainer;

/// Odd dimensions leave partial tiles on every level, and the second stage reads the first stage's output.
const FORWARD_BATCH: Batch = Batch { images: 1, height: 37, width: 67, sample: Sample::F32, stages: 2 };
const BACKWARD_BATCH: Batch = Batch { images: 2, height: 34, width: 35, sample: Sample::F32, stages: 1 };
const OPTIMISER_BATCH: Batch = Batch { images: 2, height: 18, width: 21, sample: Sample::F32, stages: 1 };
/// Later steps read repacked weights and SOAP's updated eigenbases.
const OPTIMISER_STEP_COUNT: u64 = 3;
const LEARNING_RATE: f64 = 0.01;
/// The square root of 6, which turns the default initialisation into He initialisation.
const HE_GAIN: f32 = 2.449_489_8;

/// Which operations a self-test covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The forward pass.
    Inference,
    /// The forward pass, the backward pass and optimiser steps.
    Training,
}

/// Relative L2 errors, or their limits. Those outside the self-test's scope are 0.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Errors {
    pub output: f64,
    pub loss: f64,
    pub gradient: f64,
    /// The largest error in one tensor's gradient, which exposes a fault in a small part of the network.
    pub tensor: f64,
    /// The error in the optimiser's weight update.
    pub update: f64,
}

impl Errors {
    /// Gradients have higher limits than outputs because rounding flips a few ReLUs.
    fn get_limits(half_precision: bool) -> Self {
        if half_precision {
            Self { output: 2e-3, loss: 4e-3, gradient: 3e-2, tensor: 0.4, update: 0.1 }
        } else {
            Self { output: 2e-5, loss: 2e-5, gradient: 2e-3, tensor: 2e-2, update: 2e-3 }
        }
    }

    /// Each error with its display name.
    pub fn to_named_values(self) -> [(&'static str, f64); 5] {
        let Self { output, loss, gradient, tensor, update } = self;
        [("output", output), ("loss", loss), ("gradient", gradient), ("worst tensor", tensor), ("update", update)]
    }
}

/// How far a device's results are from the reference.
#[derive(Serialize)]
pub struct Comparison {
    pub errors: Errors,
    pub limits: Errors,
    /// The name of the tensor with the largest gradient error.
    pub worst_tensor: String,
}

impl Comparison {
    /// Describes the first error that is NaN or above its limit, if any is.
    pub fn find_mismatch(&self) -> Option<String> {
        let mut pairs = self.errors.to_named_values().into_iter().zip(self.limits.to_named_values());
        let ((name, error), (_, limit)) = pairs.find(|((_, error), (_, limit))| error.is_nan() || error > limit)?;
        Some(format!("its {name} differs from the CPU's by a relative error of {error:.1e} (limit {limit:.0e})"))
    }
}

struct Results {
    forward: GraphOutputs,
    /// The backward pass and the weight update, under [`Scope::Training`].
    training: Option<(GraphOutputs, Vec<f32>)>,
}

/// The weights and pixels that every device is given.
struct Workload {
    scope: Scope,
    tnet: TNet,
    parameters: Vec<f32>,
    pixels: Vec<f32>,
}

/// A workload and its reference results.
pub struct SelfTest {
    workload: Workload,
    expected: Results,
}

impl SelfTest {
    /// Computes the reference results on `reference_device`.
    pub fn new(scope: Scope, reference_device: &Device) -> Result<Self> {
        let workload = Workload::new(scope);
        Ok(Self { expected: workload.run(reference_device)?, workload })
    }

    pub fn get_scope(&self) -> Scope {
        self.workload.scope
    }

    /// Runs the workload on `device`, and compares its results with the reference.
    pub fn run(&self, device: &Device) -> Result<Comparison> {
        let (actual, expected) = (self.workload.run(device)?, &self.expected);
        let output = compute_relative_error(&actual.forward.outputs, &expected.forward.outputs, 0.0);
        let (mut errors, mut worst_tensor) = (Errors { output, ..Errors::default() }, String::new());
        if let (Some((actual, actual_update)), Some((expected, expected_update))) =
            (&actual.training, &expected.training)
        {
            errors.loss = compute_relative_error(&actual.losses, &expected.losses, 0.0);
            errors.gradient = compute_relative_error(&actual.gradients, &expected.gradients, 0.0);
            errors.update = compute_relative_error(actual_update, expected_update, 0.0);
            (errors.tensor, worst_tensor) = self.find_worst_tensor(&actual.gradients, &expected.gradients);
        }
        Ok(Comparison { errors, limits: Errors::get_limits(device.uses_half_precision()), worst_tensor })
    }

    /// The largest relative error in one tensor's gradient, and that tensor's name.
    fn find_worst_tensor(&self, actual: &[f32], expected: &[f32]) -> (f64, String) {
        let tnet = &self.workload.tnet;
        let tensors = tnet.layout().entries().iter().filter(|entry| entry.param.offset < tnet.trainable_count());
        // Some gradients, such as the key bias's, are zero except for rounding, so the 10th percentile is a floor.
        let mut norms: Vec<_> =
            tensors.clone().map(|entry| compute_l2_norm(expected[entry.param.range()].to_vec())).collect();
        norms.sort_by(f64::total_cmp);
        let norm_floor = norms[norms.len() / 10];
        let errors = tensors.map(|entry| {
            let range = entry.param.range();
            // After `abs`, `total_cmp` ranks NaN highest.
            (compute_relative_error(&actual[range.clone()], &expected[range], norm_floor).abs(), entry.name.clone())
        });
        errors.max_by(|first, second| first.0.total_cmp(&second.0)).expect("T-Net has parameters")
    }
}

impl Workload {
    fn new(scope: Scope) -> Self {
        let tnet = TNet::new(Variant::default());
        let mut parameters = create_parameters(&tnet);
        if scope == Scope::Training {
            parameters.extend(Vgg::build_layout().initialise_parameters(2).iter().map(|value| value * HE_GAIN));
        }
        let mut random = Random::new(&[3]);
        let sample_count = FORWARD_BATCH.shape().element_count().max(2 * BACKWARD_BATCH.shape().element_count());
        Self { scope, tnet, parameters, pixels: (0..sample_count).map(|_| random.next_f32()).collect() }
    }

    fn run(&self, device: &Device) -> Result<Results> {
        let forward = self.run_forward(device)?;
        let training = match self.scope {
            Scope::Inference => None,
            Scope::Training => Some((self.run_backward(device)?, self.run_optimiser(device)?)),
        };
        Ok(Results { forward, training })
    }

    /// The first `count` disjoint inputs of `batch`'s shape.
    fn get_inputs(&self, batch: Batch, count: usize) -> Vec<&[f32]> {
        self.pixels.chunks(batch.shape().element_count()).take(count).collect()
    }

    fn run_forward(&self, device: &Device) -> Result<GraphOutputs> {
        let graph = self.tnet.build_inference_graph(FORWARD_BATCH, Outputs::EveryStage);
        let inputs = self.get_inputs(FORWARD_BATCH, 1);
        GraphRun { graph, parameters: &self.parameters, inputs, step_parameters: StepParameters::default() }.run(device)
    }

    fn run_backward(&self, device: &Device) -> Result<GraphOutputs> {
        let options = BackwardOptions::default();
        let graph =
            self.tnet.build_loss_graph(BACKWARD_BATCH, Objective::PAPER, Outputs::None).build_backward(&options);
        let loss_scale = BACKWARD_BATCH.shape().element_count().next_power_of_two() as f32;
        let step_parameters = StepParameters { loss_scale, ..StepParameters::default() };
        GraphRun { graph, parameters: &self.parameters, inputs: self.get_inputs(BACKWARD_BATCH, 2), step_parameters }
            .run(device)
    }

    /// Trains a small variant with SOAP, and returns the change in its trainable weights.
    fn run_optimiser(&self, device: &Device) -> Result<Vec<f32>> {
        let variant = Variant { levels: 1, trunk_pairs: 1, ..Variant::default() };
        let tnet = TNet::new(variant);
        let initial =
            Weights { values: create_parameters(&tnet), ..Weights::initialise(variant, Initialisation::Identity, 1) };
        // With a large `epsilon` the update is nearly linear in the gradient, so it does not amplify rounding errors.
        let optimiser = Optimiser { epsilon: 1.0, soap_every: 1, ..Optimiser::default() };
        let objective = Objective { perceptual: 0.0, ..Objective::PAPER };
        let mut trainer = Trainer::new(device, &initial, None, objective, optimiser)?;
        trainer.compile_step(OPTIMISER_BATCH)?;
        let inputs = self.get_inputs(OPTIMISER_BATCH, 2);
        for step in 0..OPTIMISER_STEP_COUNT {
            trainer.upload_batch(inputs[0], inputs[1])?;
            trainer.start_step(1, step, LEARNING_RATE)?;
            if trainer.finish_step()?.skipped {
                // NaN exceeds every limit, and the other errors are still reported.
                return Ok(vec![f32::NAN; tnet.trainable_count()]);
            }
        }
        let pairs = trainer.read_weights()?.values.into_iter().zip(initial.values).take(tnet.trainable_count());
        Ok(pairs.map(|(updated, initial)| updated - initial).collect())
    }
}

/// The default initialisation disables attention and attenuates the deep levels, which would hide faults there.
fn create_parameters(tnet: &TNet) -> Vec<f32> {
    let mut parameters = tnet.layout().initialise_parameters(1);
    for entry in tnet.layout().entries() {
        let (name, values) = (entry.name.as_str(), &mut parameters[entry.param.range()]);
        if name.ends_with(".alpha") || name.ends_with(".beta") || name == "conv_out.bias" {
            values.fill(0.5);
        } else if name.contains("sample_module.") && name.ends_with(".weight") {
            values.iter_mut().for_each(|value| *value *= HE_GAIN);
        }
    }
    parameters
}
