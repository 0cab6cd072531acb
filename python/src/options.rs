//! Validates the arguments that select a device and a model.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tnet_engine::backend::DeviceOptions;
use tnet_engine::model::{MAX_STAGES, Weights};
use tnet_engine::{Error, Result};

const MAX_THREADS: usize = 1024;

/// Returns [`Error::Usage`] unless `value` is absent or from 1 to `max`.
pub fn check_count(name: &str, value: Option<i64>, max: usize) -> Result<Option<usize>> {
    let check = |value: i64| {
        let count = usize::try_from(value).ok().filter(|count| (1..=max).contains(count));
        count.ok_or_else(|| Error::Usage(format!("{name} must be from 1 to {max}, not {value}")))
    };
    value.map(check).transpose()
}

pub fn parse_device_options(device: &str, threads: Option<i64>, memory: Option<i64>) -> Result<DeviceOptions> {
    Ok(DeviceOptions {
        choice: device.parse().map_err(|cause| Error::Usage(format!("invalid device {device:?}: {cause}")))?,
        threads: check_count("threads", threads, MAX_THREADS)?,
        memory: check_count("memory", memory, isize::MAX as usize)?.map(|bytes| bytes as u64),
        ..DeviceOptions::default()
    })
}

#[derive(FromPyObject)]
pub enum WeightsSource {
    #[pyo3(annotation = "bytes")]
    Safetensors(PyBackedBytes),
    #[pyo3(annotation = "path")]
    Path(PathBuf),
}

/// Loads `source`, or else the built-in model, and overrides its settings with `stages` and `working_size`.
pub fn load_weights(source: Option<WeightsSource>, stages: Option<i64>, working_size: Option<i64>) -> Result<Weights> {
    let stages = check_count("stages", stages, MAX_STAGES)?;
    let working_size = check_count("working_size", working_size, Weights::MAX_WORKING_SIZE)?;
    let weights = match source {
        Some(WeightsSource::Safetensors(bytes)) => Weights::from_bytes(&bytes),
        Some(WeightsSource::Path(path)) => Weights::resolve(&path),
        None => Weights::built_in(),
    }?;
    let working_size = working_size.or(weights.working_size);
    Ok(Weights { stages: Some(weights.resolve_stages(stages)), working_size, ..weights })
}
