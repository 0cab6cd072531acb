//! The `Dehazer` class, for arrays, decoded photos and files.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tnet_engine::backend::DeviceOptions;
use tnet_engine::infer::{Event, Options, Plan, Request};
use tnet_engine::media::{Encoding, Photo};
use tnet_engine::model::{Precision, Weights};
use tnet_engine::sync::lock;
use tnet_engine::{Error, Result};

use crate::arrays::{AnyArray, Sample, SharedArray, create_array};
use crate::engine::{Engine, MAX_CONCURRENT_IMAGE_PIXELS, format_fallback_warning};
use crate::error::{IntoPyResult, issue_warning};
use crate::images::{PhotoSource, convert_to_array};
use crate::options::{WeightsSource, check_count, load_weights, parse_device_options};
use crate::process::{ProcessLocal, check_global_pool};
use crate::task::{Cancellation, run_interruptible};

/// A call with at most this many pixels ends too soon to need polling for signals, so it starts no thread.
const MAX_UNINTERRUPTIBLE_PIXELS: usize = 1 << 18;

#[pyclass(frozen, module = "tnet_engine._native")]
pub struct Dehazer {
    device_options: DeviceOptions,
    weights: Weights,
    options: Options,
    /// Locked only while the GIL is held, and therefore never during a fork.
    engine: Mutex<Arc<ProcessLocal<Engine>>>,
}

impl Dehazer {
    /// Returns the engine, which is reopened in a forked child.
    pub fn get_engine(&self, py: Python<'_>) -> PyResult<Arc<ProcessLocal<Engine>>> {
        if lock(&self.engine).is_inherited() {
            let engine = py.detach(|| Engine::open(&self.device_options, &self.weights, self.options));
            let engine = Arc::new(ProcessLocal::new(engine.into_py_result()?));
            *lock(&self.engine) = engine;
        }
        Ok(lock(&self.engine).clone())
    }

    /// Runs `work` without the GIL. Its second argument returns false after a cancellation.
    fn run_detached<T: Send + 'static>(
        &self,
        py: Python<'_>,
        pixel_count: Option<usize>,
        work: impl FnOnce(&Engine, &(dyn Fn() -> bool + Sync)) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let engine = self.get_engine(py)?;
        let output = if pixel_count.is_some_and(|count| count <= MAX_UNINTERRUPTIBLE_PIXELS) {
            py.detach(|| work(&engine, &|| true)).into_py_result()
        } else {
            let engine = engine.clone();
            run_interruptible(py, Cancellation::Detach, move |task| work(&engine, &|| task.should_continue()))
        }?;
        engine.issue_pending_warnings(py).map(|()| output)
    }

    fn dehaze_typed_array<'py, S: Sample>(
        &self,
        py: Python<'py>,
        batch: SharedArray<S>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // The fixed cost of an image exceeds that of this many pixels.
        const MIN_PIXEL_COST: usize = 1 << 10;
        let shape @ [image_count, height, width, _] = batch.get_shape();
        let pixel_count = image_count.saturating_mul((height * width).max(MIN_PIXEL_COST));
        let samples = self.run_detached(py, Some(pixel_count), move |engine, should_continue| {
            engine.dehaze_batch(&batch, should_continue)
        })?;
        create_array(py, shape, samples)
    }
}

#[pymethods]
impl Dehazer {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are keyword arguments in Python")]
    fn new(
        py: Python<'_>,
        weights: Option<WeightsSource>,
        strength: f32,
        keep_brightness: bool,
        full_resolution: bool,
        stages: Option<i64>,
        working_size: Option<i64>,
        normalise_exposure: Option<bool>,
        device: &str,
        threads: Option<i64>,
        memory: Option<i64>,
    ) -> PyResult<Self> {
        let options = Options { strength, full_resolution, keep_brightness };
        let device_options = parse_device_options(device, threads, memory).into_py_result()?;
        let dehazer = run_interruptible(py, Cancellation::Detach, move |_| {
            if full_resolution && working_size.is_some() {
                return Err(Error::Usage("full_resolution and working_size are mutually exclusive".into()));
            }
            let mut weights = load_weights(weights, stages, working_size)?;
            weights.normalise_exposure = normalise_exposure.unwrap_or(weights.normalise_exposure);
            let engine = Mutex::new(Arc::new(ProcessLocal::new(Engine::open(&device_options, &weights, options)?)));
            Ok(Self { device_options, weights, options, engine })
        })?;
        // Every training run records an origin, so such weights have passed through another program.
        if dehazer.weights.working_size.is_none() && dehazer.weights.origin.is_empty() && !full_resolution {
            let warning = "the weights record no working size, so they run at full resolution; pass working_size if \
                           they were trained at one (96 for the built-in model), or else full_resolution=True";
            issue_warning(py, warning.into())?;
        }
        dehazer.get_engine(py)?.issue_pending_warnings(py).map(|()| dehazer)
    }

    fn get_device_name(&self, py: Python<'_>) -> PyResult<String> {
        Ok(self.get_engine(py)?.dehazer.device().name())
    }

    /// Returns the weights as a safetensors file.
    fn encode_weights<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &py.detach(|| self.weights.to_bytes(Precision::Single)).into_py_result()?))
    }

    fn dehaze_array<'py>(&self, py: Python<'py>, batch: AnyArray) -> PyResult<Bound<'py, PyAny>> {
        match batch {
            AnyArray::U8(batch) => self.dehaze_typed_array(py, batch),
            AnyArray::U16(batch) => self.dehaze_typed_array(py, batch),
            AnyArray::F32(batch) => self.dehaze_typed_array(py, batch),
        }
    }

    /// Returns an HWC array, and the ICC profile that describes it.
    fn dehaze_photo<'py>(
        &self,
        py: Python<'py>,
        source: PhotoSource,
    ) -> PyResult<(Bound<'py, PyAny>, Option<Vec<u8>>)> {
        let pixel_count = py.detach(|| source.count_pixels());
        let photo = self.run_detached(py, pixel_count, move |engine, should_continue| {
            let dehaze_photo = |mut photo: Photo| engine.dehaze_pixels(&mut photo.pixels).map(|()| photo);
            if pixel_count.is_some_and(|count| count <= MAX_CONCURRENT_IMAGE_PIXELS) {
                return engine.pool.install(|| dehaze_photo(source.read_photo()?));
            }
            let photo = engine.pool.install(|| source.read_photo())?;
            should_continue().ok_or(Error::Interrupted)?;
            engine.run_on_pool(photo.pixels.width() * photo.pixels.height(), || dehaze_photo(photo))
        })?;
        let icc_profile = photo.get_icc_profile().map(<[u8]>::to_vec);
        Ok((convert_to_array(py, photo.pixels.into_image())?, icc_profile))
    }

    fn dehaze_file(
        &self,
        py: Python<'_>,
        input: PathBuf,
        output: PathBuf,
        overwrite: bool,
        quality: i64,
    ) -> PyResult<()> {
        check_global_pool(py, "dehaze_file")?;
        let engine = self.get_engine(py)?;
        let task_engine = engine.clone();
        let warnings = run_interruptible(py, Cancellation::Join, move |task| {
            if input.is_dir() {
                return Err(Error::file(input, "expected a photo or video, but this is a directory"));
            }
            let quality = check_count("quality", Some(quality), 100)?.unwrap_or_default() as u8;
            let encoding = Encoding { quality, ..Encoding::default() };
            let request =
                Request { inputs: vec![input], output: Some(output), encoding, overwrite, ..Request::default() };
            let mut outcome = Ok(Vec::new());
            task_engine.dehazer.dehaze_all(Plan::new(&request)?, &task.stop, |event| match event {
                Event::Done(done) => {
                    outcome = Ok(done.losses.into_iter().chain(format_fallback_warning(&done.run)).collect())
                }
                Event::Failed(error) => outcome = Err(error),
                _ => {}
            })?;
            outcome
        })?;
        engine.issue_pending_warnings(py)?;
        warnings.into_iter().try_for_each(|warning| issue_warning(py, warning))
    }
}
