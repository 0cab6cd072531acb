//! The training step on one device: its graph, its parameters and the optimiser.

use super::Topology;
use crate::backend::{Device, ExternalBuffer, ParameterBuffer, Program, Session, StepParameters};
use crate::graph::{BackwardOptions, Graph, HostSample};
use crate::model::{Batch, Objective, Outputs, TNet, Vgg, Weights};
use crate::optim::{Optimiser, OptimiserState, Soap};
use crate::random::Random;
use crate::{Error, Result};

/// Identifies dropout's random stream within a step.
const DROPOUT_STREAM: u64 = u64::from_be_bytes(*b"dropout!");

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepReport {
    /// Summed over the stages.
    pub loss: f32,
    /// The step was not finite, and changed no parameter.
    pub skipped: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct StepMemory {
    /// The device memory that the step uses.
    pub bytes: u64,
    /// Whether each stage is recomputed in the backward pass to save memory.
    pub recomputes: bool,
}

/// After [`Trainer::compile_step`], a step is `upload_batch`, `start_step` and `finish_step`. The next
/// `upload_batch` may precede `finish_step`, so that a GPU overlaps the copy with the computation.
///
/// A data-parallel step has `export_gradients`, a reduction and `import_gradients` before `finish_step`.
pub struct Trainer {
    device: Device,
    tnet: TNet,
    /// The weights' metadata. The session holds their values.
    metadata: Weights,
    objective: Objective,
    optimiser: Optimiser,
    soap: Option<Soap>,
    /// The counters. The session holds the moments.
    counters: OptimiserState,
    /// Set in data-parallel training.
    topology: Option<Topology>,
    compiled_step: Option<CompiledStep>,
    session: Box<dyn Session>,
}

struct CompiledStep {
    /// This rank's shard of the batch.
    batch: Batch,
    shard_weight: f32,
    global_element_count: usize,
    /// Those of the latest step, with the loss scale of the global batch.
    step_parameters: StepParameters,
    program: Box<dyn Program>,
}

impl Trainer {
    pub fn new(
        device: &Device,
        weights: &Weights,
        vgg: Option<&Vgg>,
        objective: Objective,
        optimiser: Optimiser,
    ) -> Result<Self> {
        let tnet = weights.build_architecture()?;
        let vgg_values = vgg.map_or(&[][..], |vgg| &vgg.values);
        if objective.perceptual > 0.0 && vgg_values.len() != Vgg::build_layout().end() {
            return Err(Error::Usage("the perceptual loss needs VGG's weights".into()));
        }
        let bases_offset = weights.values.len() + vgg_values.len();
        let eigenbases =
            if optimiser.soap_every > 0 { Soap::select_eigenbases(tnet.layout(), bases_offset) } else { vec![] };
        let bases = Soap::create_initial_bases(&eigenbases);
        let session = device.open_session(&[&weights.values, vgg_values, &bases].concat(), tnet.trainable_count())?;
        let soap =
            (!eigenbases.is_empty()).then(|| Soap::new(&*session, tnet.trainable_count(), eigenbases)).transpose()?;
        let metadata = Weights { values: Vec::new(), ..weights.clone() };
        let (device, counters) = (device.clone(), OptimiserState::default());
        Ok(Self {
            device,
            tnet,
            metadata,
            objective,
            optimiser,
            soap,
            counters,
            topology: None,
            compiled_step: None,
            session,
        })
    }

    /// With a `topology`, steps that are compiled later are data-parallel.
    pub(super) fn with_topology(self, topology: Option<Topology>) -> Self {
        Self { topology, ..self }
    }

    pub(super) fn get_topology(&self) -> Topology {
        self.topology.unwrap_or(Topology::SINGLE_PROCESS)
    }

    pub(super) fn get_gradient_count(&self) -> usize {
        self.tnet.trainable_count()
    }

    /// Compiles the step for global batches of this shape, replacing any previous program.
    pub fn compile_step(&mut self, batch: Batch) -> Result<StepMemory> {
        batch.check()?;
        if self.objective.perceptual > 0.0 && batch.height.min(batch.width) < Vgg::MIN_INPUT_SIZE {
            return Err(Error::Usage(format!("the perceptual loss needs a crop of at least {}", Vgg::MIN_INPUT_SIZE)));
        }
        self.compiled_step = None;
        let topology = self.get_topology();
        let (shard, global_element_count) = (topology.get_shard(batch.images), batch.shape().element_count());
        let batch = Batch { images: shard.images.len(), ..batch };
        let mut graph = self.build_step_graph(batch, false);
        let mut bytes = self.device.estimate_memory(&graph);
        let process_count = if self.device.is_gpu() { 1 } else { topology.local_world_size as u64 };
        let recomputes = bytes > self.device.available_memory()?.min(self.device.free_memory()? / process_count);
        if recomputes {
            graph = self.build_step_graph(batch, true);
            bytes = self.device.estimate_memory(&graph);
            self.device.check_memory(bytes, |available| self.suggest_smaller_batch(batch, available))?;
        }
        let (program, step_parameters) = (self.session.compile(&graph)?, StepParameters::default());
        self.compiled_step =
            Some(CompiledStep { batch, shard_weight: shard.weight, global_element_count, step_parameters, program });
        Ok(StepMemory { bytes, recomputes })
    }

    fn build_step_graph(&self, batch: Batch, recompute: bool) -> Graph {
        let options = BackwardOptions { recompute, update: true, retained_gradients: Vec::new() };
        let mut graph = self.tnet.build_loss_graph(batch, self.objective, Outputs::None).build_backward(&options);
        graph.eigenbases.extend(self.soap.iter().flat_map(Soap::get_eigenbases));
        if self.topology.is_some() {
            graph.suspend_before_update();
        }
        graph
    }

    fn suggest_smaller_batch(&self, batch: Batch, available: u64) -> String {
        let counts: Vec<usize> = (1..batch.images.min(1 << 16)).collect();
        let fits = |&images: &usize| {
            self.device.estimate_memory(&self.build_step_graph(Batch { images, ..batch }, true)) <= available
        };
        match counts.partition_point(fits) {
            0 => "use a smaller crop".into(),
            images => format!("a batch of {} would fit", images * self.get_topology().world_size),
        }
    }

    fn get_compiled_step(&mut self) -> Result<&mut CompiledStep> {
        self.compiled_step.as_mut().ok_or_else(|| Error::Usage("no training step has been compiled".into()))
    }

    /// Uploads this rank's shard of the next batch, as `[image][y][x][rgb]`.
    pub fn upload_batch<S: HostSample>(&mut self, hazy: &[S], clear: &[S]) -> Result<()> {
        let CompiledStep { batch, program, .. } = self.get_compiled_step()?;
        if S::SAMPLE != batch.sample || [hazy.len(), clear.len()] != [batch.shape().element_count(); 2] {
            return Err(Error::Usage(format!("the pixels do not match the compiled {batch:?}")));
        }
        program.upload(&[bytemuck::cast_slice(hazy), bytemuck::cast_slice(clear)])
    }

    /// `seed` and `step` determine the dropout masks.
    pub fn start_step(&mut self, seed: u64, step: u64, learning_rate: f64) -> Result<()> {
        let element_count = self.get_compiled_step()?.global_element_count;
        let dropout_stream = DROPOUT_STREAM + self.get_topology().rank as u64;
        let step_parameters = StepParameters {
            random_key: Random::new(&[seed, step, dropout_stream]).key(),
            loss_scale: if self.device.uses_half_precision() {
                self.counters.get_loss_scale(element_count)
            } else {
                1.0
            },
            adam: self.optimiser.compute_step(self.counters.updates, learning_rate),
        };
        let step = self.get_compiled_step()?;
        step.step_parameters = step_parameters;
        // The shards' gradients then sum to that of the global batch.
        step.program
            .start(&StepParameters { loss_scale: step_parameters.loss_scale * step.shard_weight, ..step_parameters })
    }

    /// Waits for this rank's gradients and copies them to `gradients`. The report has its term of the global loss.
    pub(super) fn export_gradients(&mut self, gradients: ExternalBuffer) -> Result<StepReport> {
        let CompiledStep { program, shard_weight, .. } = self.get_compiled_step()?;
        let result = program.finish(&mut [])?;
        let loss = *shard_weight * result.losses.iter().sum::<f32>();
        self.session.export(ParameterBuffer::Gradients, 0, gradients)?;
        Ok(StepReport { loss, skipped: result.not_finite })
    }

    /// Starts the update with the sum of all ranks' `gradients`. It is skipped if any rank's step was `not_finite`.
    pub(super) fn import_gradients(&mut self, gradients: ExternalBuffer, not_finite: bool) -> Result<()> {
        self.session.import(ParameterBuffer::Gradients, 0, gradients)?;
        let CompiledStep { program, step_parameters, .. } = self.get_compiled_step()?;
        program.resume(step_parameters, not_finite)
    }

    pub fn finish_step(&mut self) -> Result<StepReport> {
        let result = self.get_compiled_step()?.program.finish(&mut [])?;
        self.counters.updates += u64::from(!result.not_finite);
        if self.device.uses_half_precision() {
            self.counters.adapt_loss_scale(result.not_finite);
        }
        if let Some(soap) = self.soap.as_mut().filter(|_| !result.not_finite) {
            soap.update_if_due(&*self.session, &self.optimiser, self.counters.updates)?;
        }
        Ok(StepReport { loss: result.losses.iter().sum(), skipped: result.not_finite })
    }

    /// Prepares for a change from one stage to several. The first stage receives the hazy image twice, so adding its
    /// feedback channels' weights to their duplicates leaves its output unchanged. Every later stage then starts as a
    /// copy of the first, instead of receiving an input that it was not trained on. Call between steps.
    pub fn zero_feedback_weights(&mut self) -> Result<()> {
        let (mut values, filter) = (self.session.read(ParameterBuffer::Values)?, self.tnet.conv_in);
        let feedback_len = filter.inputs / 2 * filter.tap_count();
        for weights in values[filter.weight.range()].chunks_mut(2 * feedback_len) {
            let (feedback, duplicates) = weights.split_at_mut(feedback_len);
            duplicates.iter_mut().zip(feedback).for_each(|(duplicate, weight)| *duplicate += std::mem::take(weight));
        }
        self.session.write(ParameterBuffer::Values, &values)
    }

    /// The current weights, with the metadata of the initial ones. Call between steps.
    pub fn read_weights(&self) -> Result<Weights> {
        let mut values = self.session.read(ParameterBuffer::Values)?;
        values.truncate(self.tnet.layout().end());
        Ok(Weights { values, ..self.metadata.clone() })
    }

    /// Call between steps.
    pub fn read_optimiser_state(&self) -> Result<OptimiserState> {
        let first_moments = self.session.read(ParameterBuffer::FirstMoments)?;
        let second_moments = self.session.read(ParameterBuffer::SecondMoments)?;
        let mut state = OptimiserState { first_moments, second_moments, ..self.counters.clone() };
        if let Some(soap) = &self.soap {
            soap.save_state(&*self.session, &mut state)?;
        }
        Ok(state)
    }

    pub fn restore_optimiser_state(&mut self, state: OptimiserState) -> Result<()> {
        if [state.first_moments.len(), state.second_moments.len()] != [self.tnet.trainable_count(); 2] {
            return Err(Error::Failed("the optimiser's state belongs to another model variant".into()));
        }
        if state.soap_matrices.is_empty() != self.soap.is_none() {
            return Err(Error::Usage("a run cannot resume with optimiser.soap_every turned on or off".into()));
        }
        if let Some(soap) = &mut self.soap {
            soap.restore_state(&*self.session, &state)?;
        }
        self.session.write(ParameterBuffer::FirstMoments, &state.first_moments)?;
        self.session.write(ParameterBuffer::SecondMoments, &state.second_moments)?;
        let OptimiserState { updates, scale_exponent, steps_at_scale, .. } = state;
        self.counters = OptimiserState { updates, scale_exponent, steps_at_scale, ..OptimiserState::default() };
        Ok(())
    }
}
