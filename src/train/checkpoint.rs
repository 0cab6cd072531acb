//! The state needed to resume a run, in one file so that it is saved atomically.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use super::Sources;
use super::recipe::{InferenceSettings, StepConfig};
use super::schedule::RunPosition;
use crate::metrics::Score;
use crate::model::{Variant, Weights};
use crate::optim::OptimiserState;
use crate::{Error, FileContext, Result, TrainingError, files};

/// Format 2 adds `eigenbasis_update`. A checkpoint without one is written as format 1.
const FORMATS: [&str; 2] = ["1", "2"];
const TENSOR_NAMES: [&str; 5] = ["values", "first_moments", "second_moments", "frames", "eigenbasis_update"];
/// Far more than the largest variant needs.
const MAX_BYTES: u64 = 1 << 30;

/// A new field needs a default, so that existing checkpoints still load.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RunState {
    pub position: RunPosition,
    /// The configuration of the latest step.
    #[serde(rename = "pace")]
    pub step_config: StepConfig,
    /// The index of the latest step's phase.
    #[serde(default)]
    pub phase: usize,
    /// The number of consecutive non-finite steps.
    #[serde(rename = "skipped_in_a_row")]
    pub consecutive_skipped_steps: u64,
    /// The position of the latest validation.
    #[serde(rename = "validated")]
    pub last_validation: RunPosition,
    pub best: Option<BestValidation>,
    /// Identifies the validation set on which `best` was scored.
    #[serde(default)]
    pub validation_fingerprint: Option<u32>,
    /// The settings of the weights that the run fine-tunes, if any.
    #[serde(default)]
    pub initial_settings: Option<InferenceSettings>,
    /// [`Weights::normalise_exposure`], which a fine-tuned model inherits.
    #[serde(default)]
    pub normalise_exposure: bool,
    #[serde(with = "super::stored_sources")]
    pub sources: Sources,
    pub data_fingerprint: u32,
    /// One message per skipped file.
    #[serde(rename = "broken")]
    pub skipped_files: BTreeSet<String>,
    pub devices: BTreeSet<String>,
    /// The thread limit of the latest invocation, unless that was data-parallel.
    #[serde(rename = "threads")]
    pub thread_count: Option<usize>,
    /// The provenance entries that are fixed when the run is created.
    #[serde(rename = "origin")]
    pub provenance: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct BestValidation {
    pub step: u64,
    pub psnr: f64,
    /// `None` for the initial weights, which no phase makes obsolete.
    #[serde(rename = "pace")]
    pub step_config: Option<StepConfig>,
}

impl BestValidation {
    pub fn new(step: u64, score: Score, step_config: Option<StepConfig>) -> Self {
        // JSON has no infinity.
        Self { step, psnr: score.psnr.min(f64::MAX), step_config }
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    variant: Variant,
    updates: u64,
    scale_exponent: i32,
    steps_at_scale: u32,
    state: RunState,
}

pub(super) struct Checkpoint {
    pub state: RunState,
    pub weights: Weights,
    pub optimiser: OptimiserState,
}

impl Checkpoint {
    pub fn save(&self, path: &Path) -> Result<()> {
        files::write_atomically(path, &self.encode(path)?)
    }

    /// Returns the contents of the file. `path` is used only in errors.
    pub fn encode(&self, path: &Path) -> Result<Vec<u8>> {
        let optimiser @ &OptimiserState { updates, scale_exponent, steps_at_scale, .. } = &self.optimiser;
        let vectors = [
            &self.weights.values,
            &optimiser.first_moments,
            &optimiser.second_moments,
            &optimiser.soap_matrices,
            &optimiser.eigenbasis_update,
        ];
        if !vectors.iter().all(|vector| vector.iter().all(|value| value.is_finite())) {
            return Err(Error::NotFinite);
        }
        let (variant, state) = (self.weights.variant, self.state.clone());
        let header = Header { variant, updates, scale_exponent, steps_at_scale, state };
        let header = serde_json::to_string(&header).in_file(path)?;
        let bytes = vectors.map(|vector| bytemuck::cast_slice::<f32, u8>(vector));
        let format = FORMATS[usize::from(!optimiser.eigenbasis_update.is_empty())];
        let entries = [("format", format.into()), ("checksum", compute_checksum(&header, &bytes)), ("run", header)];
        let entries = HashMap::from(entries.map(|(key, value)| (key.to_owned(), value)));
        let views = bytes.iter().map(|bytes| TensorView::new(Dtype::F32, vec![bytes.len() / 4], bytes));
        let views = views.collect::<Result<Vec<_>, _>>().in_file(path)?;
        safetensors::serialize(TENSOR_NAMES.into_iter().zip(views), Some(entries)).in_file(path)
    }

    pub fn load(path: &Path) -> Result<Self> {
        if path.metadata().in_file(path)?.len() > MAX_BYTES {
            return Err(
                TrainingError::CorruptCheckpoint { path: path.to_owned(), cause: "it is too large".into() }.into()
            );
        }
        Self::decode(&std::fs::read(path).in_file(path)?, path)
    }

    /// Parses the contents of a `file`. `path` is used only in errors.
    pub fn decode(file: &[u8], path: &Path) -> Result<Self> {
        let create_corruption_error = |cause: &dyn std::fmt::Display| {
            Error::from(TrainingError::CorruptCheckpoint { path: path.to_owned(), cause: cause.to_string() })
        };
        let (_, metadata) = SafeTensors::read_metadata(file).map_err(|cause| create_corruption_error(&cause))?;
        let get_entry = |key| {
            metadata
                .metadata()
                .as_ref()
                .and_then(|entries| entries.get(key))
                .ok_or_else(|| create_corruption_error(&key))
        };
        let format = get_entry("format")?;
        if !FORMATS.contains(&format.as_str()) {
            return Err(Error::file(path, format!("its format is {format:?}, which needs a newer tnet-engine")));
        }
        let tensors = SafeTensors::deserialize(file).map_err(|cause| create_corruption_error(&cause))?;
        // A plain AdamW run may omit SOAP's tensors. The checksum distinguishes that from a missing tensor.
        let bytes = TENSOR_NAMES.map(|name| tensors.tensor(name).map_or(&[][..], |view| view.data()));
        if compute_checksum(get_entry("run")?, &bytes) != *get_entry("checksum")? {
            return Err(create_corruption_error(&"its checksum does not match"));
        }
        let Header { variant, updates, scale_exponent, steps_at_scale, state } =
            serde_json::from_str(get_entry("run")?).map_err(|cause| create_corruption_error(&cause))?;
        let [values, first_moments, second_moments, soap_matrices, eigenbasis_update] =
            bytes.map(bytemuck::pod_collect_to_vec);
        let (normalise_exposure, origin) = (state.normalise_exposure, BTreeMap::new());
        let weights = Weights { variant, stages: None, working_size: None, normalise_exposure, origin, values };
        let optimiser = OptimiserState {
            first_moments,
            second_moments,
            soap_matrices,
            eigenbasis_update,
            updates,
            scale_exponent,
            steps_at_scale,
        };
        Ok(Self { state, weights, optimiser })
    }
}

fn compute_checksum(header: &str, tensors: &[&[u8]]) -> String {
    let sum = tensors.iter().fold(crc32c::crc32c(header.as_bytes()), |sum, bytes| crc32c::crc32c_append(sum, bytes));
    format!("{sum:08x}")
}
