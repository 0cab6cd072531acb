//! Stack T-Net as a differentiable function of another framework's tensors. That framework owns the parameters, the
//! loss and the optimiser.

use std::sync::{Arc, Mutex, Weak};

use crate::backend::{Device, ExternalBuffer, ParameterBuffer, Program, Session, StepParameters};
use crate::graph::{Graph, Op};
use crate::model::{Batch, Outputs, TNet, Variant};
use crate::random::Random;
use crate::range_check::check_range;
use crate::sync::lock;
use crate::{Error, Result};

/// Idle programs are kept for this many of the most recently used configurations.
const MAX_CACHED_CONFIGS: usize = 4;

/// The gradients that the backward pass of a call computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GradientScope {
    /// There is no backward pass, so no activation is stored.
    None,
    Parameters,
    ParametersAndInput,
}

/// Determines the program of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallConfig {
    /// Its samples must be fp32.
    pub batch: Batch,
    /// The dropout probability in training mode, where batch norm uses the batch statistics. `None` is inference mode.
    pub dropout: Option<f32>,
    pub gradient_scope: GradientScope,
}

/// The parameter vector, in the order of [`TNet::layout`].
#[derive(Clone, Copy)]
pub struct ExternalParameters {
    pub trainable: ExternalBuffer,
    pub running_statistics: ExternalBuffer,
}

/// The least recently used program is first.
type IdlePrograms = Mutex<Vec<(CallConfig, Box<dyn Program>)>>;

/// The program that holds the activations of one forward pass. Dropping it makes the program available for reuse.
pub struct SavedActivations {
    config: CallConfig,
    step_parameters: StepParameters,
    program: Option<Box<dyn Program>>,
    idle_programs: Weak<IdlePrograms>,
}

impl SavedActivations {
    fn get_program(&mut self) -> &mut dyn Program {
        self.program.as_deref_mut().expect("only `drop` takes the program")
    }
}

impl Drop for SavedActivations {
    fn drop(&mut self) {
        if let Some(idle_programs) = self.idle_programs.upgrade() {
            lock(&idle_programs).extend(self.program.take().map(|program| (self.config, program)));
        }
    }
}

/// Any number of forward passes may precede their backward passes, each with its own parameters. Images and their
/// gradients are fp32, as `[image][y][x][channel]`.
pub struct DifferentiableNetwork {
    device: Device,
    tnet: TNet,
    idle_programs: Arc<IdlePrograms>,
    /// Locked during a pass, since it holds that pass's parameters and gradients.
    session: Mutex<Box<dyn Session>>,
}

impl DifferentiableNetwork {
    pub fn new(device: Device, variant: Variant) -> Result<Self> {
        variant.check()?;
        let tnet = TNet::new(variant);
        let session = device.open_session(&vec![0.0; tnet.layout().end()], tnet.trainable_count())?.into();
        Ok(Self { device, tnet, idle_programs: Arc::default(), session })
    }

    /// Writes each stage's result to `outputs`, and the running statistics after the pass to `updated_statistics`.
    /// `seed` determines the dropout masks. Also returns whether every value was finite.
    pub fn run_forward(
        &self,
        config: CallConfig,
        seed: u64,
        parameters: ExternalParameters,
        hazy: ExternalBuffer,
        outputs: &[ExternalBuffer],
        updated_statistics: Option<ExternalBuffer>,
    ) -> Result<(SavedActivations, bool)> {
        let session = lock(&self.session);
        self.import_parameters(&**session, parameters)?;
        let step_parameters = StepParameters { random_key: Random::new(&[seed]).key(), ..StepParameters::default() };
        let (program, idle_programs) = (self.acquire_program(&**session, config)?, Arc::downgrade(&self.idle_programs));
        let mut activations = SavedActivations { config, step_parameters, program: Some(program), idle_programs };
        let program = activations.get_program();
        program.import_input(0, hazy)?;
        program.start(&step_parameters)?;
        let is_finite = !program.finish(&mut [])?.not_finite;
        outputs.iter().enumerate().try_for_each(|(stage, &output)| program.export_output(stage, output))?;
        if let Some(statistics) = updated_statistics {
            session.export(ParameterBuffer::Values, self.tnet.trainable_count(), statistics)?;
        }
        Ok((activations, is_finite))
    }

    /// Takes the `parameters` of the forward pass, and each stage's output gradient. Returns whether every value was
    /// finite.
    ///
    /// With [`GradientScope::ParametersAndInput`], `stage_input_gradients` receive the gradient of each stage's six
    /// input channels: the previous stage's result, then `2 * hazy - 1`. The first stage has the latter twice.
    pub fn run_backward(
        &self,
        mut activations: SavedActivations,
        parameters: ExternalParameters,
        output_gradients: &[ExternalBuffer],
        parameter_gradients: ExternalBuffer,
        stage_input_gradients: &[ExternalBuffer],
    ) -> Result<bool> {
        let (config, step_parameters) = (activations.config, activations.step_parameters);
        assert!(config.gradient_scope != GradientScope::None && output_gradients.len() == config.batch.stages);
        let (session, program) = (lock(&self.session), activations.get_program());
        self.import_parameters(&**session, parameters)?;
        for (stage, &gradient) in output_gradients.iter().enumerate() {
            program.import_input(1 + stage, gradient)?;
        }
        program.resume(&step_parameters, false)?;
        let is_finite = !program.finish(&mut [])?.not_finite;
        session.export(ParameterBuffer::Gradients, 0, parameter_gradients)?;
        for (stage, &gradient) in stage_input_gradients.iter().enumerate() {
            program.export_output(config.batch.stages + stage, gradient)?;
        }
        Ok(is_finite)
    }

    fn import_parameters(&self, session: &dyn Session, parameters: ExternalParameters) -> Result<()> {
        let ExternalParameters { trainable, running_statistics } = parameters;
        let actual = [trainable, running_statistics].map(ExternalBuffer::get_element_count);
        let expected = [self.tnet.trainable_count(), self.tnet.layout().end() - self.tnet.trainable_count()];
        if actual != expected {
            return Err(Error::Usage(format!(
                "the parameters and the running statistics have {actual:?} elements, and the variant needs {expected:?}"
            )));
        }
        session.import(ParameterBuffer::Values, 0, trainable)?;
        session.import(ParameterBuffer::Values, expected[0], running_statistics)
    }

    /// Takes an idle program for `config`, or else compiles one.
    fn acquire_program(&self, session: &dyn Session, config: CallConfig) -> Result<Box<dyn Program>> {
        let mut idle_programs = lock(&self.idle_programs);
        if let Some(index) = idle_programs.iter().rposition(|idle| idle.0 == config) {
            return Ok(idle_programs.remove(index).1);
        }
        config.batch.check()?;
        check_range("dropout", config.dropout.unwrap_or(0.0), 0.0..=0.99)?;
        let mut cached_configs = vec![config];
        for (idle_config, _) in idle_programs.iter().rev() {
            if cached_configs.len() < MAX_CACHED_CONFIGS && !cached_configs.contains(idle_config) {
                cached_configs.push(*idle_config);
            }
        }
        idle_programs.retain(|idle| cached_configs.contains(&idle.0));
        let mut graph = self.build_graph(config, false);
        let bytes = self.device.estimate_memory(&graph);
        // The framework needs memory too.
        if 2 * bytes > self.device.available_memory()? {
            idle_programs.clear();
            if bytes > self.device.available_memory()? {
                graph = self.build_graph(config, true);
                let bytes = self.device.estimate_memory(&graph);
                self.device.check_memory(bytes, |_| "use a smaller batch or smaller images".into())?;
            }
        }
        session.compile(&graph)
    }

    fn build_graph(&self, CallConfig { batch, dropout, gradient_scope }: CallConfig, recompute: bool) -> Graph {
        let mut graph = match dropout {
            Some(dropout) => self.tnet.build_training_graph(batch, dropout),
            None => self.tnet.build_inference_graph(batch, Outputs::EveryStage),
        };
        graph.has_external_io = true;
        if gradient_scope == GradientScope::None {
            let updates = Vec::from_iter(graph.list_statistics_updates());
            graph.ops.extend(updates);
            return graph;
        }
        let stage_inputs = graph.ops.iter().filter_map(|op| match *op {
            Op::ImportPixels { output, .. } if gradient_scope == GradientScope::ParametersAndInput => Some(output),
            _ => None,
        });
        graph.build_vector_jacobian_product(recompute, &Vec::from_iter(stage_inputs))
    }
}
