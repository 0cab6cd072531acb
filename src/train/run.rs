//! Starting, resuming and finishing a training run.

mod data_parallel;
mod periodic_validation;
mod step;
mod training_loop;

pub use data_parallel::run_secondary_rank;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use self::data_parallel::Replica;
use super::batch_uploader::BatchUploader;
use super::checkpoint::{Checkpoint, RunState};
use super::checkpoint_writer::{CheckpointWriter, save_weights};
use super::dataset::Dataset;
use super::directory::{BEST_WEIGHTS_FILE, CONFIG_FILE, CURVES_FILE, LAST_WEIGHTS_FILE, STATE_FILE};
use super::log::Log;
use super::recipe::{InferenceSettings, StepConfig};
use super::schedule::RunPosition;
use super::validation::compute_validation_fingerprint;
use super::{LogRow, ProcessGroup, Recipe, RunDirectory, Sources, Topology, Trainer, TrainingEvent, plots};
use crate::backend::Device;
use crate::model::{Vgg, Weights};
use crate::{Error, Result, TrainingError, files, media};

/// The environment of a run, which is independent of its recipe.
#[derive(Clone, Copy)]
pub struct RunContext<'a> {
    pub device: &'a Device,
    pub directory: &'a Path,
    /// A run also saves after each validation.
    pub checkpoint_interval: Duration,
    /// When it is set, the run writes a checkpoint and returns [`Error::Interrupted`].
    pub stop: &'a AtomicBool,
    /// When it is set, the run writes a checkpoint, clears it and continues.
    pub checkpoint_request: &'a AtomicBool,
    pub on_event: &'a dyn Fn(TrainingEvent),
}

#[derive(Clone, Debug)]
pub struct RunSummary {
    pub steps: u64,
    pub seconds: f64,
    pub best_weights: PathBuf,
    pub best_step: u64,
    pub best_psnr: Option<f64>,
    pub skipped_file_count: usize,
}

/// `Directory` is `()` in the secondary ranks of a data-parallel run, which write no file.
pub(super) struct TrainingRun<'a, Directory = RunDirectory> {
    context: RunContext<'a>,
    recipe: Recipe,
    dataset: Dataset,
    trainer: Trainer,
    state: RunState,
    uploader: Option<BatchUploader>,
    unreported_row: Option<LogRow>,
    replica: Option<Replica<'a>>,
    directory: Directory,
}

impl<'a> TrainingRun<'a> {
    /// Creates a run. `recipe_name` is recorded in the weights' provenance. `initial_weights` replaces the random
    /// initialisation. With a `group`, this process is rank 0 of a data-parallel run.
    pub fn create(
        context: RunContext<'a>,
        group: Option<&'a dyn ProcessGroup>,
        recipe_name: &str,
        recipe: Recipe,
        sources: Sources,
        initial_weights: Option<Weights>,
    ) -> Result<Self> {
        recipe.check()?;
        let started_from = match &initial_weights {
            Some(initial_weights) if initial_weights.variant != recipe.model => {
                return Err(TrainingError::VariantMismatch.into());
            }
            Some(initial_weights) => initial_weights
                .origin
                .get("steps")
                .map_or("given weights".into(), |steps| format!("weights of {steps} steps")),
            None => "fresh weights".into(),
        };
        let initial_settings = initial_weights.as_ref().map(InferenceSettings::from_weights);
        let weights =
            initial_weights.unwrap_or_else(|| Weights::initialise(recipe.model, recipe.initialisation, recipe.seed));
        RunDirectory::check_no_run_exists(context.directory)?;
        let dataset = Dataset::scan(&sources, context.on_event)?;
        let directory = RunDirectory::create(context.directory, &recipe)?;
        let trainer =
            create_trainer(context.device, group.map(ProcessGroup::get_topology), &recipe, &weights, &sources)?;
        // Weights with no stage count must not be treated as single-stage, whose feedback weights are zeroed.
        let max_stages = recipe.list_step_configs().iter().fold(1, |max, step_config| max.max(step_config.stages));
        let state = RunState {
            position: RunPosition::default(),
            step_config: StepConfig { stages: weights.stages.unwrap_or(max_stages), ..recipe.get_step_config(0) },
            phase: 0,
            consecutive_skipped_steps: 0,
            last_validation: RunPosition::default(),
            best: None,
            validation_fingerprint: Some(compute_validation_fingerprint(&dataset.validation, &recipe.haze)),
            initial_settings,
            normalise_exposure: weights.normalise_exposure,
            sources: sources.into_absolute()?,
            data_fingerprint: dataset.compute_fingerprint(),
            skipped_files: BTreeSet::new(),
            devices: BTreeSet::new(),
            thread_count: context.device.options().threads.filter(|_| group.is_none()),
            provenance: BTreeMap::from([("recipe".into(), recipe_name.into()), ("started_from".into(), started_from)]),
        };
        if let Some(InferenceSettings { stages, working_size }) = initial_settings {
            let resolution = working_size.map_or("no working size".into(), |size| format!("working size {size}"));
            (context.on_event)(TrainingEvent::Note(format!(
                "fine-tuning weights with K = {stages} and {resolution}, at a peak learning rate of {:e}",
                recipe.schedule.lr
            )));
        }
        directory.write_recipe(&recipe)?;
        let run = Self::new(context, recipe, dataset, trainer, state, directory);
        run.create_checkpoint()?.save(&run.directory.get_file_path(STATE_FILE))?;
        run.start_secondary_ranks(group)
    }

    /// Loads the run in the directory. `recipe` may differ from the saved one only in its length, and `sources`
    /// names any files that have moved. `group` is as in [`TrainingRun::create`].
    pub fn resume(
        context: RunContext<'a>,
        group: Option<&'a dyn ProcessGroup>,
        mut recipe: Recipe,
        sources: Sources,
    ) -> Result<Self> {
        recipe.check()?;
        let directory = RunDirectory::open(context.directory)?;
        let Checkpoint { mut state, weights, optimiser } = Checkpoint::load(&directory.get_file_path(STATE_FILE))?;
        let (saved_recipe, sources) =
            (RunDirectory::read_recipe(context.directory)?, sources.with_defaults(state.sources.clone()));
        if sources.clear.is_empty() {
            // Pairs need no haze synthesis, and `paper` inherits that of `fast`, which changes between releases.
            recipe.haze = saved_recipe.haze.clone();
        }
        if saved_recipe.differs_except_length(&recipe) {
            return Err(TrainingError::RecipeChanged.into());
        }
        if weights.variant != recipe.model {
            return Err(Error::file(
                directory.get_file_path(CONFIG_FILE),
                "its [model] differs from the variant of the run's weights",
            ));
        }
        let dataset = Dataset::scan(&sources, context.on_event)?;
        if saved_recipe != recipe && state.position.compute_unclamped_progress(&recipe, dataset.training.len()) > 1.0 {
            let RunPosition { steps, crops, seconds } = state.position;
            let (epochs, minutes) = (crops as f64 / dataset.training.len() as f64, seconds / 60.0);
            return Err(TrainingError::LengthExceeded { steps, epochs, minutes }.into());
        }
        if std::mem::replace(&mut state.data_fingerprint, dataset.compute_fingerprint()) != state.data_fingerprint {
            let warning =
                "the images have changed since the run was saved, so results will differ from an uninterrupted run";
            (context.on_event)(TrainingEvent::Warning(warning.into()));
        }
        let mut trainer =
            create_trainer(context.device, group.map(ProcessGroup::get_topology), &recipe, &weights, &sources)?;
        trainer.restore_optimiser_state(optimiser)?;
        let sources = sources.into_absolute()?;
        let have_sources_moved = sources != state.sources;
        (state.sources, state.thread_count) = (sources, context.device.options().threads.filter(|_| group.is_none()));
        // Remove the temporary files of an interrupted save.
        directory.remove_files(|name| name.starts_with(files::TEMP_FILE_PREFIX))?;
        if saved_recipe != recipe {
            directory.write_recipe(&recipe)?;
        }
        (context.on_event)(TrainingEvent::Note(format!("resuming after step {}", state.position.steps)));
        let run = Self::new(context, recipe, dataset, trainer, state, directory);
        if have_sources_moved {
            // The new paths must be saved even if this invocation runs no step.
            run.create_checkpoint()?.save(&run.directory.get_file_path(STATE_FILE))?;
        }
        run.start_secondary_ranks(group)
    }

    /// Trains to the end of the recipe.
    pub fn train_to_end(&mut self) -> Result<RunSummary> {
        let mut log = Log::open(&self.directory, self.state.position.steps)?;
        // The checkpoint is written first, so after a kill the weights files may be stale.
        save_weights(self.context.directory, &self.state, &self.read_weights()?)?;
        let mut writer = CheckpointWriter::new(self.context.directory);
        let result = self.run_training_loop(&mut log, &mut writer);
        let report_result = self.report_step(&mut log);
        let result = writer.finish_write().and(result).and(report_result);
        self.uploader = None;
        let plot_result =
            media::write_png(&self.directory.get_file_path(CURVES_FILE), plots::render_curves(log.rows())?);
        if matches!(
            result,
            Err(Error::File { .. } | Error::Device(_) | Error::OutOfMemory { .. } | Error::DriverOutOfMemory(_))
        ) {
            (self.context.on_event)(TrainingEvent::ResumableFailure);
        }
        match result {
            Err(Error::NotFinite) => Err(TrainingError::Diverged {
                step: self.state.position.steps,
                last_weights: self.directory.get_file_path(LAST_WEIGHTS_FILE),
            }
            .into()),
            result => result.and(plot_result).map(|()| RunSummary {
                steps: self.state.position.steps,
                seconds: self.state.position.seconds,
                best_weights: self.directory.get_file_path(BEST_WEIGHTS_FILE),
                best_step: self.state.best.map_or(self.state.position.steps, |best| best.step),
                best_psnr: self.state.best.map(|best| best.psnr),
                skipped_file_count: self.state.skipped_files.len(),
            }),
        }
    }
}

impl<'a, Directory> TrainingRun<'a, Directory> {
    fn new(
        context: RunContext<'a>,
        recipe: Recipe,
        dataset: Dataset,
        trainer: Trainer,
        state: RunState,
        directory: Directory,
    ) -> Self {
        Self {
            context,
            recipe,
            dataset,
            trainer,
            state,
            uploader: None,
            unreported_row: None,
            replica: None,
            directory,
        }
    }

    /// One message per file skipped in any invocation.
    pub fn list_skipped_files(&self) -> Vec<String> {
        self.state.skipped_files.iter().cloned().collect()
    }

    fn record_skipped_files(&mut self, read_errors: Vec<Error>) {
        for mut error in read_errors {
            // Each invocation may use a different relative path.
            if let Error::File { path, .. } = &mut error {
                *path = std::path::absolute(&path).unwrap_or_else(|_| path.clone());
            }
            self.record_skipped_file(error.to_string());
        }
    }

    fn record_skipped_file(&mut self, message: String) {
        if self.state.skipped_files.insert(message.clone()) {
            (self.context.on_event)(TrainingEvent::Warning(format!("skipping {message}")));
        }
    }

    fn compute_progress(&self, position: RunPosition) -> f64 {
        position.compute_progress(&self.recipe, self.dataset.training.len())
    }

    /// The current weights, with their inference settings and provenance.
    fn read_weights(&self) -> Result<Weights> {
        let RunState { position, step_config, devices, provenance, initial_settings, .. } = &self.state;
        let mut origin = provenance.clone();
        let entries = [
            ("steps", position.steps.to_string()),
            ("crops_seen", position.crops.to_string()),
            ("training_images", self.dataset.training.len().to_string()),
            ("seed", self.recipe.seed.to_string()),
            ("device", Vec::from_iter(devices.iter().map(String::as_str)).join("; ")),
            ("trained_with", concat!("tnet-engine ", env!("CARGO_PKG_VERSION")).into()),
        ];
        origin.extend(entries.map(|(key, value)| (key.to_owned(), value)));
        // Only a time-limited run records its duration, so that any other writes reproducible files.
        origin.extend(self.recipe.minutes.map(|_| ("minutes".into(), format!("{:.1}", position.seconds / 60.0))));
        let InferenceSettings { stages, working_size } = initial_settings
            .filter(|_| position.steps == 0)
            .unwrap_or(self.recipe.get_inference_settings(*step_config));
        Ok(Weights { stages: Some(stages), working_size, origin, ..self.trainer.read_weights()? })
    }

    fn create_checkpoint(&self) -> Result<Checkpoint> {
        Ok(Checkpoint {
            state: self.state.clone(),
            weights: self.read_weights()?,
            optimiser: self.trainer.read_optimiser_state()?,
        })
    }
}

/// Compiles the step of every phase, so that a late phase cannot run out of memory hours into the run.
fn create_trainer(
    device: &Device,
    topology: Option<Topology>,
    recipe: &Recipe,
    weights: &Weights,
    sources: &Sources,
) -> Result<Trainer> {
    let vgg = (recipe.loss.perceptual > 0.0).then(|| Vgg::load(sources.vgg.as_deref())).transpose()?;
    let mut trainer =
        Trainer::new(&device.verify_for_training()?, weights, vgg.as_ref(), recipe.to_objective(), recipe.optimiser)?
            .with_topology(topology);
    let mut step_configs = recipe.list_step_configs();
    step_configs.dedup();
    step_configs.into_iter().try_for_each(|step_config| trainer.compile_step(step_config.to_batch()).map(drop))?;
    Ok(trainer)
}
