//! Data-parallel training. Every rank holds the whole model and optimiser, and applies the same update to it.
//!
//! Rank 0 runs the ordinary training loop, and alone accesses the run directory. Each decision that changes the number
//! or the shape of steps depends only on reduced values, so all ranks agree on it.

use std::path::Path;
use std::sync::atomic::Ordering;

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::step::RunClock;
use super::{RunContext, TrainingEvent, TrainingRun, create_trainer};
use crate::backend::ExternalBuffer;
use crate::backend::cpu::InstructionSet;
use crate::train::checkpoint::Checkpoint;
use crate::train::dataset::Dataset;
use crate::train::directory::STATE_FILE;
use crate::train::{ProcessGroup, Recipe};
use crate::{Error, Result};

/// One rank's state in a data-parallel run.
pub(super) struct Replica<'a> {
    group: &'a dyn ProcessGroup,
    gradients: ExternalBuffer,
    /// Whether any rank had a stop request at the latest reduction.
    pub should_stop: bool,
    /// The number of skipped files that every rank knows of.
    shared_skipped_file_count: usize,
}

/// The values that are summed with the gradients. A flag is 0 or 1, so its sum counts ranks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StepScalars {
    loss: f32,
    /// Non-zero only in rank 0, whose clock determines a time limit and its schedule.
    elapsed_seconds: f32,
    not_finite: f32,
    stop_request: f32,
    checkpoint_request: f32,
    has_new_skipped_files: f32,
}

/// The results of a step that are equal in all ranks.
pub(super) struct ReducedStep {
    pub loss: f32,
    pub elapsed_seconds: f64,
}

/// Runs a rank other than 0, until the run finishes, stops or diverges. Only rank 0 reports which of these occurred.
/// `context.directory` is not accessed.
pub fn run_secondary_rank(context: RunContext, group: &dyn ProcessGroup) -> Result<()> {
    let recipe = Recipe::parse(&String::from_utf8_lossy(&group.broadcast(&[])?))?;
    let Checkpoint { state, weights, optimiser } = Checkpoint::decode(&group.broadcast(&[])?, Path::new(STATE_FILE))?;
    let dataset = Dataset::scan(&state.sources, context.on_event)?;
    let mut trainer = create_trainer(context.device, Some(group.get_topology()), &recipe, &weights, &state.sources)?;
    trainer.restore_optimiser_state(optimiser)?;
    let mut run = TrainingRun::new(context, recipe, dataset, trainer, state, ()).join_group(group)?;
    let clock = run.start_clock();
    while !(run.is_finished() || run.has_diverged() || run.replica.as_ref().is_some_and(|replica| replica.should_stop))
    {
        run.run_step(clock, None)??;
    }
    Ok(())
}

impl<'a> TrainingRun<'a> {
    /// Sends the recipe and the current checkpoint to the other ranks of `group`, if there is one.
    pub(super) fn start_secondary_ranks(self, group: Option<&'a dyn ProcessGroup>) -> Result<Self> {
        let Some(group) = group else { return Ok(self) };
        group.broadcast(self.recipe.to_toml()?.as_bytes())?;
        group.broadcast(&self.create_checkpoint()?.encode(Path::new(STATE_FILE))?)?;
        let note = format!("data-parallel training, world size {}", group.get_topology().world_size);
        (self.context.on_event)(TrainingEvent::Note(note));
        self.join_group(group)
    }
}

impl<'a, Directory> TrainingRun<'a, Directory> {
    /// Checks that all ranks will compute the same updates, and allocates the buffer for the reduction.
    fn join_group(self, group: &'a dyn ProcessGroup) -> Result<Self> {
        // The rest of a description is a thread count or a memory size, on which the optimiser does not depend.
        let description = self.context.device.description();
        let device_model = description.split(',').next().unwrap_or_default();
        let hardware = format!("{device_model} (host: {:?})", InstructionSet::available()[0]);
        let ranks = gather_values(group, &(hardware, self.dataset.compute_fingerprint()))?;
        for (rank, (hardware, fingerprint)) in ranks.iter().enumerate() {
            if *hardware != ranks[0].0 {
                return Err(Error::Device(format!(
                    "rank {rank} uses {hardware} and rank 0 uses {}; their optimisers would round differently, so use one kind of machine",
                    ranks[0].0
                )));
            }
            if *fingerprint != ranks[0].1 {
                return Err(Error::Failed(format!(
                    "rank {rank} finds different images from rank 0; every machine needs the same data at the same paths"
                )));
            }
        }
        let gradients = group.allocate_buffer(self.context.device, self.trainer.get_gradient_count())?;
        let shared_skipped_file_count = self.state.skipped_files.len();
        Ok(Self { replica: Some(Replica { group, gradients, should_stop: false, shared_skipped_file_count }), ..self })
    }

    /// Sums the started step's gradients over all ranks, and starts its update. Returns `None` without a group.
    pub(super) fn reduce_gradients(&mut self, clock: RunClock) -> Result<Option<ReducedStep>> {
        let Some(mut replica) = self.replica.take() else { return Ok(None) };
        let Replica { group, gradients, .. } = replica;
        let (report, is_primary) = (self.trainer.export_gradients(gradients)?, group.get_topology().rank == 0);
        let RunContext { stop, checkpoint_request, .. } = self.context;
        let mut scalars = StepScalars {
            loss: report.loss,
            elapsed_seconds: if is_primary { clock.start_time.elapsed().as_secs_f32() } else { 0.0 },
            not_finite: report.skipped.into(),
            stop_request: stop.load(Ordering::Relaxed).into(),
            checkpoint_request: (!is_primary && checkpoint_request.swap(false, Ordering::Relaxed)).into(),
            has_new_skipped_files: (self.state.skipped_files.len() > replica.shared_skipped_file_count).into(),
        };
        group.all_reduce(bytemuck::cast_slice_mut(std::slice::from_mut(&mut scalars)))?;
        self.trainer.import_gradients(gradients, scalars.not_finite > 0.0)?;
        replica.should_stop = scalars.stop_request > 0.0;
        if is_primary && scalars.checkpoint_request > 0.0 {
            checkpoint_request.store(true, Ordering::Relaxed);
        }
        if scalars.has_new_skipped_files > 0.0 {
            let messages = gather_values(group, &self.state.skipped_files)?;
            messages.into_iter().flatten().for_each(|message| self.record_skipped_file(message));
            replica.shared_skipped_file_count = self.state.skipped_files.len();
        }
        self.replica = Some(replica);
        Ok(Some(ReducedStep { loss: scalars.loss, elapsed_seconds: scalars.elapsed_seconds.into() }))
    }
}

/// Returns the `value` of each rank.
fn gather_values<T: Serialize + DeserializeOwned>(group: &dyn ProcessGroup, value: &T) -> Result<Vec<T>> {
    let messages = group.all_gather(&serde_json::to_vec(value).expect("the values are plain data"))?;
    let values = messages.iter().map(|message| serde_json::from_slice(message)).collect::<Result<_, _>>();
    values.map_err(|cause| Error::Failed(format!("cannot parse another rank's message: {cause}")))
}
