//! The configuration of a training run, apart from its data.

use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::Schedule;
use crate::data::haze::{self, Haze};
use crate::graph::LossFunction;
use crate::model::{Initialisation, MAX_STAGES, Objective, Variant, Vgg, Weights};
use crate::optim::Optimiser;
use crate::range_check::{check_positive, check_range};
use crate::{Error, FileContext, Result};

const FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_BATCH: usize = 4096;
const MAX_CROP: usize = 8192;
/// The default peak learning rate of a run that starts from trained weights.
const FINE_TUNING_LR: f64 = 5e-5;

const BUILT_IN: [(&str, &str); 3] = [
    ("fast", include_str!("../../recipes/fast.toml")),
    ("gpu", include_str!("../../recipes/gpu.toml")),
    ("paper", include_str!("../../recipes/paper.toml")),
];

const LENGTH_KEYS: [&str; 3] = ["steps", "epochs", "minutes"];
const PHASE_KEYS: [&str; 3] = ["batch", "crop", "stages"];

/// `docs/training.md` describes each key. A new key needs a default or a migration, so that saved runs resume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    #[serde(default = "get_current_format")]
    format: u32,
    /// The run ends at the first of `steps`, `epochs` and `minutes` that it reaches.
    pub steps: Option<u64>,
    pub epochs: Option<f64>,
    pub minutes: Option<f64>,
    pub seed: u64,
    #[serde(rename = "start")]
    pub initialisation: Initialisation,
    pub batch: usize,
    pub crop: usize,
    pub stages: usize,
    /// Scale each scene until its shorter side is from 1 to `zoom` times the crop.
    pub whole_scenes: bool,
    pub zoom: f64,
    pub phases: Vec<Phase>,
    #[serde(default)]
    pub model: Variant,
    pub loss: Loss,
    pub optimiser: Optimiser,
    pub schedule: Schedule,
    pub validation: Validation,
    pub haze: Haze,
}

fn get_current_format() -> u32 {
    FORMAT
}

/// A fraction of the run. Omitted keys take the recipe's values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Phase {
    #[serde(rename = "share")]
    pub fraction: f64,
    pub batch: Option<usize>,
    pub crop: Option<usize>,
    pub stages: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Loss {
    #[serde(rename = "penalty")]
    pub function: LossFunction,
    pub perceptual: f64,
    pub dropout: f64,
    #[serde(default)]
    pub freeze_batch_norm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Validation {
    /// Validations are evenly spaced, and the last is at the end of the run.
    #[serde(rename = "times")]
    pub count: u32,
    pub every_epoch: bool,
}

/// The batch size, crop size and stage count of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StepConfig {
    pub batch: usize,
    pub crop: usize,
    pub stages: usize,
}

/// The stage count and working size with which weights are run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct InferenceSettings {
    pub stages: usize,
    pub working_size: Option<usize>,
}

impl InferenceSettings {
    pub fn from_weights(weights: &Weights) -> Self {
        Self { stages: weights.resolve_stages(None), working_size: weights.working_size }
    }
}

impl Recipe {
    /// `fast`, `gpu`, `paper`, or the path of a TOML file.
    pub fn load(name: &Path) -> Result<Self> {
        Self::load_for_run(name, None)
    }

    /// `initial_settings` are those of the weights to fine-tune, if any. They change `fast` and `gpu`, also as the
    /// `base` of a file, whose own keys take precedence.
    pub(super) fn load_for_run(name: &Path, initial_settings: Option<InferenceSettings>) -> Result<Self> {
        let built_in = name.to_str().and_then(|name| Self::load_built_in(name, initial_settings));
        built_in.map_or_else(|| Self::read(name, initial_settings), Ok)
    }

    /// Keeps the weights' stage count and working size, and lowers the learning rate.
    fn adapt_for_fine_tuning(self, InferenceSettings { stages, working_size }: InferenceSettings) -> Self {
        Self {
            stages,
            crop: working_size.map_or(self.crop, |size| size.min(MAX_CROP)),
            whole_scenes: working_size.is_some(),
            phases: Vec::new(),
            schedule: Schedule { lr: FINE_TUNING_LR, ..self.schedule },
            ..self
        }
    }

    fn load_built_in(name: &str, initial_settings: Option<InferenceSettings>) -> Option<Self> {
        let (_, text) = BUILT_IN.iter().find(|(built_in_name, _)| *built_in_name == name)?;
        let recipe = Self::from_complete_table(parse_built_in_table(text)).expect("the built-in recipes are valid");
        Some(match initial_settings {
            // `paper` always has the published values.
            Some(settings) if name != "paper" => recipe.adapt_for_fine_tuning(settings),
            _ => recipe,
        })
    }

    /// Parses a complete recipe. Only a missing `haze` comes from `fast`, which changes between releases.
    fn from_complete_table(mut table: Table) -> Result<Self> {
        let haze = table.entry("haze").or_insert_with(|| parse_built_in_table(BUILT_IN[0].1)["haze"].clone());
        haze.as_table_mut().into_iter().for_each(haze::add_missing_keys);
        Self::apply_overrides(table, Table::new())
    }

    pub(super) fn read(path: &Path, initial_settings: Option<InferenceSettings>) -> Result<Self> {
        let mut text = String::new();
        let file =
            std::fs::File::open(path).map_err(|cause| format!("{cause}; a recipe is fast, gpu, paper or a TOML file"));
        file.in_file(path)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text).in_file(path)?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::file(path, "this is too large to be a recipe"));
        }
        Self::parse_for_run(&text, initial_settings)
            .map_err(|cause| Error::Usage(format!("{}: {cause}", path.display())))
    }

    /// The text may give only some keys. The rest come from its `base`, which is `fast` by default.
    /// One with a `format` and no `base`, as [`Recipe::to_toml`] writes, must be complete.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_for_run(text, None)
    }

    fn parse_for_run(text: &str, initial_settings: Option<InferenceSettings>) -> Result<Self> {
        let mut overrides: Table = text.parse().map_err(|cause: toml::de::Error| {
            let before = &text.as_bytes()[..cause.span().map_or(0, |span| span.start.min(text.len()))];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            Error::Usage(format!("line {line}: {}", cause.message()))
        })?;
        if overrides.is_empty() {
            return Err(Error::Usage("the recipe has no keys".into()));
        }
        if let Some(format) = overrides.get("format").filter(|format| format.as_integer() != Some(FORMAT.into())) {
            return Err(Error::Usage(format!("format is {format}, and this release reads format {FORMAT}")));
        }
        overrides.get_mut("haze").and_then(Value::as_table_mut).into_iter().for_each(haze::remove_obsolete_keys);
        if overrides.contains_key("format") && !overrides.contains_key("base") {
            let advice = "with a format and no base, a recipe must give every key";
            return Self::from_complete_table(overrides).map_err(|cause| Error::Usage(format!("{cause} ({advice})")));
        }
        let base = overrides.remove("base").unwrap_or_else(|| "fast".into());
        let base_recipe = base.as_str().and_then(|name| Self::load_built_in(name, initial_settings));
        base_recipe
            .ok_or_else(|| Error::Usage(format!("base must be \"fast\", \"gpu\" or \"paper\", not {base}")))?
            .with_overrides(overrides)
    }

    /// Returns this recipe with the keys of `overrides`. A new length replaces the old one whatever its unit, and a new
    /// `batch`, `crop` or `stages` applies to every phase, unless `phases` is overridden too.
    pub fn with_overrides(&self, overrides: Table) -> Result<Self> {
        Self::apply_overrides(Table::try_from(self).map_err(|cause| Error::Usage(cause.to_string()))?, overrides)
    }

    fn apply_overrides(mut table: Table, overrides: Table) -> Result<Self> {
        if LENGTH_KEYS.iter().any(|&key| overrides.contains_key(key)) {
            table.retain(|key, _| !LENGTH_KEYS.contains(&key));
        }
        let phases = table.get_mut("phases").and_then(Value::as_array_mut).into_iter().flatten();
        for phase in phases.filter_map(Value::as_table_mut) {
            phase.retain(|key, _| !(PHASE_KEYS.contains(&key) && overrides.contains_key(key)));
        }
        merge_tables(&mut table, overrides);
        let recipe: Self =
            table.try_into().map_err(|cause| Error::Usage(cause.to_string().trim().replace('\n', " ")))?;
        recipe.check()?;
        Ok(recipe)
    }

    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(|cause| Error::Usage(cause.to_string()))
    }

    /// Whether the two differ in more than their length.
    pub(super) fn differs_except_length(&self, other: &Self) -> bool {
        *other != Self { steps: other.steps, epochs: other.epochs, minutes: other.minutes, ..self.clone() }
    }

    /// The error names the first invalid value.
    pub fn check(&self) -> Result<()> {
        self.model.check()?;
        self.haze.check()?;
        let lengths = LENGTH_KEYS.into_iter().zip([self.steps.map(|steps| steps as f64), self.epochs, self.minutes]);
        if lengths.clone().all(|(_, length)| length.is_none()) {
            return Err(Error::Usage("the recipe needs steps, epochs or minutes".into()));
        }
        lengths
            .filter_map(|(key, length)| Some((key, length?)))
            .try_for_each(|(key, length)| check_positive(key, length))?;
        let min_crop = if self.loss.perceptual > 0.0 { Vgg::MIN_INPUT_SIZE } else { 1 };
        for step_config in self.list_step_configs().into_iter().chain([self.resolve_step_config(None)]) {
            check_range("batch", step_config.batch, 1..=MAX_BATCH)?;
            check_range("crop", step_config.crop, min_crop..=MAX_CROP)?;
            check_range("stages", step_config.stages, 1..=MAX_STAGES)?;
        }
        self.phases.iter().try_for_each(|phase| check_positive("phases.share", phase.fraction))?;
        let fraction_sum: f64 = self.phases.iter().map(|phase| phase.fraction).sum();
        if !self.phases.is_empty() && (fraction_sum - 1.0).abs() > 0.011 {
            return Err(Error::Usage(format!("the phases' shares must add up to 1, not {fraction_sum:.3}")));
        }
        check_range("zoom", self.zoom, 1.0..=16.0)?;
        check_range("loss.perceptual", self.loss.perceptual, 0.0..=1e3)?;
        check_range("loss.dropout", self.loss.dropout, 0.0..=0.99)?;
        check_range("optimiser.beta1", self.optimiser.beta1, 0.0..=0.999_999)?;
        check_range("optimiser.beta2", self.optimiser.beta2, 0.0..=0.999_999)?;
        check_range("optimiser.epsilon", self.optimiser.epsilon, 1e-30..=1.0)?;
        check_range("optimiser.weight_decay", self.optimiser.weight_decay, 0.0..=1.0)?;
        check_range("optimiser.clip", self.optimiser.clip, 0.0..=1e9)?;
        check_range("optimiser.soap_every", self.optimiser.soap_every, 0..=1000)?;
        check_range("validation.times", self.validation.count, 1..=1_000_000)?;
        self.schedule.check()
    }

    pub(super) fn to_objective(&self) -> Objective {
        let Loss { function, perceptual, dropout, freeze_batch_norm } = self.loss;
        Objective { loss_function: function, perceptual: perceptual as f32, dropout: dropout as f32, freeze_batch_norm }
    }

    /// The step configuration of each phase.
    pub(super) fn list_step_configs(&self) -> Vec<StepConfig> {
        (0..self.phases.len().max(1)).map(|phase| self.get_step_config(phase)).collect()
    }

    /// The index of the phase whose step ends at this fraction of the run.
    pub(super) fn find_phase_index(&self, progress: f64) -> usize {
        let mut end = 0.0;
        let phase = self.phases.iter().position(|phase| {
            end += phase.fraction;
            progress <= end + 1e-9
        });
        phase.unwrap_or(self.phases.len().saturating_sub(1))
    }

    pub(super) fn get_step_config(&self, phase: usize) -> StepConfig {
        self.resolve_step_config(self.phases.get(phase).or(self.phases.last()))
    }

    /// The stage count and working size of weights that were last trained with `step_config`.
    pub(super) fn get_inference_settings(&self, step_config: StepConfig) -> InferenceSettings {
        InferenceSettings { stages: step_config.stages, working_size: self.whole_scenes.then_some(step_config.crop) }
    }

    /// The stage count and working size of the weights at the end of the run.
    pub(super) fn get_final_inference_settings(&self) -> InferenceSettings {
        self.get_inference_settings(self.resolve_step_config(self.phases.last()))
    }

    fn resolve_step_config(&self, phase: Option<&Phase>) -> StepConfig {
        StepConfig {
            batch: phase.and_then(|phase| phase.batch).unwrap_or(self.batch),
            crop: phase.and_then(|phase| phase.crop).unwrap_or(self.crop),
            stages: phase.and_then(|phase| phase.stages).unwrap_or(self.stages),
        }
    }
}

pub(super) fn parse_built_in_table(text: &str) -> Table {
    text.parse().expect("the built-in recipes are TOML")
}

fn merge_tables(table: &mut Table, overrides: Table) {
    for (key, value) in overrides {
        match (table.get_mut(&key), value) {
            (Some(Value::Table(inner)), Value::Table(value)) => merge_tables(inner, value),
            (_, value) => drop(table.insert(key, value)),
        }
    }
}
