//! The engine's side of `tnet_engine.torch`. A variant is passed as JSON, and a tensor as a [`TensorHandle`].

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use tnet_engine::backend::{Device, ExternalBuffer};
use tnet_engine::graph::Sample;
use tnet_engine::model::{Batch, TNet, Variant, Weights};
use tnet_engine::train::{self, CallConfig, ExternalParameters, GradientScope};
use tnet_engine::{Error, Result};

use crate::error::IntoPyResult;
use crate::options::{WeightsSource, load_weights, parse_device_options};
use crate::process::ProcessLocal;

/// The address, element count and CUDA stream of a contiguous fp32 tensor.
#[derive(FromPyObject, Clone, Copy)]
pub struct TensorHandle(u64, usize, u64);

impl TensorHandle {
    pub fn to_buffer(self) -> ExternalBuffer {
        // SAFETY: the package's Python code creates handles only for contiguous fp32 tensors on the engine's device,
        // and keeps each tensor alive while the engine uses it.
        unsafe { ExternalBuffer::new(self.0, self.1, self.2) }
    }
}

fn to_buffers(handles: Vec<TensorHandle>) -> Vec<ExternalBuffer> {
    handles.into_iter().map(TensorHandle::to_buffer).collect()
}

fn to_parameters([trainable, running_statistics]: [TensorHandle; 2]) -> ExternalParameters {
    ExternalParameters { trainable: trainable.to_buffer(), running_statistics: running_statistics.to_buffer() }
}

fn parse_variant(json: &str) -> Result<Variant> {
    // A parsed value has no line and column for the message to cite.
    let variant = serde_json::from_str(json).and_then(serde_json::from_value::<Variant>);
    let variant = variant.map_err(|cause| Error::Usage(format!("invalid model variant: {cause}")))?;
    variant.check().map(|()| variant)
}

/// Returns each tensor's name, shape and whether it is trainable, in the order of the parameter vector.
#[pyfunction]
pub fn list_tensors(variant: &str) -> PyResult<Vec<(String, Vec<usize>, bool)>> {
    let tnet = TNet::new(parse_variant(variant).into_py_result()?);
    let entries = tnet.layout().entries().iter().cloned();
    Ok(entries.map(|entry| (entry.name, entry.shape, entry.param.offset < tnet.trainable_count())).collect())
}

/// Returns a new model's parameter vector.
#[pyfunction]
pub fn initialise_values<'py>(
    py: Python<'py>,
    variant: &str,
    initialisation: &str,
    seed: u64,
) -> PyResult<Bound<'py, PyArray1<f32>>> {
    let initialisation = serde_json::from_value(initialisation.into());
    let initialisation = initialisation.map_err(|cause| Error::Usage(format!("invalid initialisation: {cause}")));
    let weights = Weights::initialise(parse_variant(variant).into_py_result()?, initialisation.into_py_result()?, seed);
    Ok(PyArray1::from_vec(py, weights.values))
}

/// The variant, stage count, working size, exposure setting and parameter vector of a weights file.
type WeightsFields<'py> = (String, usize, Option<usize>, bool, Bound<'py, PyArray1<f32>>);

#[pyfunction]
pub fn read_weights(py: Python<'_>, source: Option<WeightsSource>) -> PyResult<WeightsFields<'_>> {
    let weights = load_weights(source, None, None).into_py_result()?;
    let variant = serde_json::json!(weights.variant).to_string();
    let stages = weights.resolve_stages(None);
    Ok((variant, stages, weights.working_size, weights.normalise_exposure, PyArray1::from_vec(py, weights.values)))
}

#[pyfunction]
pub fn write_weights(
    path: PathBuf,
    variant: &str,
    stages: usize,
    working_size: Option<usize>,
    normalise_exposure: bool,
    values: PyReadonlyArray1<f32>,
) -> PyResult<()> {
    let origin =
        BTreeMap::from([("trained_with".into(), concat!("tnet_engine.torch ", env!("CARGO_PKG_VERSION")).into())]);
    let (variant, values) = (parse_variant(variant).into_py_result()?, values.as_array().to_vec());
    Weights { variant, stages: Some(stages), working_size, normalise_exposure, origin, values }
        .save(&path)
        .into_py_result()
}

/// Holds a forward pass's activations until `run_backward` takes them.
#[pyclass(frozen, module = "tnet_engine._native")]
pub struct SavedActivations(ProcessLocal<Mutex<Option<train::SavedActivations>>>);

#[pyclass(frozen, module = "tnet_engine._native")]
pub struct DifferentiableNetwork {
    network: ProcessLocal<train::DifferentiableNetwork>,
    #[pyo3(get)]
    uses_half_precision: bool,
}

#[pymethods]
impl DifferentiableNetwork {
    #[new]
    fn new(py: Python<'_>, variant: &str, device: &str, threads: i64) -> PyResult<Self> {
        let open = || {
            let device = Device::open_for_training(&parse_device_options(device, Some(threads), None)?)?;
            let uses_half_precision = device.uses_half_precision();
            let network = ProcessLocal::new(train::DifferentiableNetwork::new(device, parse_variant(variant)?)?);
            Ok(Self { network, uses_half_precision })
        };
        py.detach(open).into_py_result()
    }

    /// `size` is the image count, height and width. There is one stage for each of `outputs`.
    #[expect(clippy::too_many_arguments)]
    fn run_forward(
        &self,
        py: Python<'_>,
        size: [usize; 3],
        dropout: Option<f32>,
        seed: u64,
        needs_parameter_gradients: bool,
        needs_input_gradient: bool,
        parameters: [TensorHandle; 2],
        hazy: TensorHandle,
        outputs: Vec<TensorHandle>,
        updated_statistics: Option<TensorHandle>,
    ) -> PyResult<(SavedActivations, bool)> {
        let [images, height, width] = size;
        let gradient_scope = match (needs_parameter_gradients, needs_input_gradient) {
            (_, true) => GradientScope::ParametersAndInput,
            (true, false) => GradientScope::Parameters,
            (false, false) => GradientScope::None,
        };
        let batch = Batch { images, height, width, sample: Sample::F32, stages: outputs.len() };
        let (config, statistics) =
            (CallConfig { batch, dropout, gradient_scope }, updated_statistics.map(TensorHandle::to_buffer));
        let (parameters, hazy, outputs) = (to_parameters(parameters), hazy.to_buffer(), to_buffers(outputs));
        let result = py.detach(|| self.network.run_forward(config, seed, parameters, hazy, &outputs, statistics));
        let (activations, is_finite) = result.into_py_result()?;
        Ok((SavedActivations(ProcessLocal::new(Mutex::new(Some(activations)))), is_finite))
    }

    fn run_backward(
        &self,
        py: Python<'_>,
        activations: &SavedActivations,
        parameters: [TensorHandle; 2],
        output_gradients: Vec<TensorHandle>,
        parameter_gradients: TensorHandle,
        stage_input_gradients: Vec<TensorHandle>,
    ) -> PyResult<bool> {
        let is_usable = !self.network.is_inherited();
        let activations = activations.0.lock().ok().and_then(|mut activations| activations.take_if(|_| is_usable));
        let message = "the backward pass must run once, in the process of its forward pass";
        let activations = activations.ok_or_else(|| Error::Usage(message.into())).into_py_result()?;
        let (parameters, parameter_gradients) = (to_parameters(parameters), parameter_gradients.to_buffer());
        let (output_gradients, input_gradients) = (to_buffers(output_gradients), to_buffers(stage_input_gradients));
        py.detach(|| {
            self.network.run_backward(activations, parameters, &output_gradients, parameter_gradients, &input_gradients)
        })
        .into_py_result()
    }
}
