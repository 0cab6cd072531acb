//! The resume policy: whether a request starts or resumes a run, and with which recipe and weights.

use std::path::Path;

use super::recipe::InferenceSettings;
use super::run::TrainingRun;
use super::{ProcessGroup, Recipe, RunContext, RunDirectory, RunSummary, Sources, TrainingEvent};
use crate::model::Weights;
use crate::{Error, Result};

pub struct RunRequest<'a> {
    pub directory: &'a Path,
    /// Resume the run in `directory`. If there is none and `sources` has training data, start one.
    pub resume: bool,
    /// A built-in name or a path. The default is the resumed run's recipe, or `fast` for a new run.
    pub recipe: Option<&'a Path>,
    pub recipe_overrides: toml::Table,
    /// The weights to fine-tune: `built-in` or a path. Ignored when a run is resumed.
    pub initial_weights: Option<&'a Path>,
    /// Overrides the working size of `initial_weights`.
    pub initial_working_size: Option<usize>,
    pub sources: Sources,
}

/// A resolved request, which needs only a device.
pub struct RunPlan {
    pub(super) is_resumed: bool,
    /// Recorded in the provenance of a new run's weights.
    pub(super) recipe_name: String,
    pub(super) recipe: Recipe,
    pub(super) initial_weights: Option<Weights>,
    pub(super) sources: Sources,
}

impl RunRequest<'_> {
    pub fn resolve_plan(self, on_warning: impl FnOnce(String)) -> Result<RunPlan> {
        let Self { directory, sources, .. } = self;
        let is_resumed = self.resume && RunDirectory::contains_run(directory);
        if self.resume && !is_resumed {
            sources.has_training_data().ok_or_else(|| Error::file(directory, "there is no run here to resume"))?;
            on_warning(format!("{} has no run to resume, so a new one starts", directory.display()));
        }
        let saved_recipe = is_resumed.then(|| RunDirectory::read_recipe(directory)).transpose()?;
        let recipe_path = self.recipe.unwrap_or(Path::new("fast"));
        let mut initial_weights = self.initial_weights.filter(|_| !is_resumed).map(Weights::resolve).transpose()?;
        if let Some(weights) = &mut initial_weights {
            weights.working_size = self.initial_working_size.or(weights.working_size);
        }
        let mut recipe = match &saved_recipe {
            Some(saved_recipe) if self.recipe.is_none() => saved_recipe.clone(),
            Some(_) => Recipe::load_for_run(recipe_path, RunDirectory::read_state(directory)?.initial_settings)?,
            None => Recipe::load_for_run(recipe_path, initial_weights.as_ref().map(InferenceSettings::from_weights))?,
        };
        let initial_variant = initial_weights.as_ref().map(|weights| weights.variant);
        recipe.model = saved_recipe.map(|saved| saved.model).or(initial_variant).unwrap_or(recipe.model);
        Ok(RunPlan {
            is_resumed,
            recipe_name: recipe_path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            recipe: recipe.with_overrides(self.recipe_overrides)?,
            initial_weights,
            sources,
        })
    }
}

impl RunPlan {
    /// Returns `requested`, or else the thread limit of the resumed run in `directory`: CPU rounding depends on it.
    pub fn resolve_thread_count(&self, directory: &Path, requested: Option<usize>) -> Result<Option<usize>> {
        match requested {
            None if self.is_resumed => Ok(RunDirectory::read_state(directory)?.thread_count),
            _ => Ok(requested),
        }
    }

    /// Starts or resumes the run, and trains to the end of the recipe.
    pub fn run_training(self, context: RunContext) -> Result<RunSummary> {
        self.run_primary_rank(context, None)
    }

    /// Like [`RunPlan::run_training`]. With a `group`, this is rank 0, and each other rank calls
    /// [`run_secondary_rank`](super::run_secondary_rank).
    pub fn run_primary_rank(self, context: RunContext, group: Option<&dyn ProcessGroup>) -> Result<RunSummary> {
        let mut run = if self.is_resumed {
            TrainingRun::resume(context, group, self.recipe, self.sources)?
        } else {
            TrainingRun::create(context, group, &self.recipe_name, self.recipe, self.sources, self.initial_weights)?
        };
        let result = run.train_to_end();
        (context.on_event)(TrainingEvent::Ended { skipped_files: run.list_skipped_files() });
        result
    }
}
