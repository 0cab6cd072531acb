//! A training run, whose events go to a Python callable.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use pyo3::prelude::*;
use tnet_engine::backend::Device;
use tnet_engine::model::Weights;
use tnet_engine::train::{RunContext, RunRequest, RunSummary, Sources, TrainingEvent};
use tnet_engine::{Error, Result};

use crate::engine::format_device_warning;
use crate::error::issue_warning;
use crate::options::{check_count, parse_device_options};
use crate::process::{check_global_pool, create_thread_pool};
use crate::task::{Cancellation, TaskContext, run_interruptible};

/// The arguments of `tnet_engine.train`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct TrainingRequest {
    out: PathBuf,
    data: Vec<PathBuf>,
    clear: Vec<PathBuf>,
    val: Option<PathBuf>,
    vgg: Option<PathBuf>,
    resume: bool,
    init: Option<PathBuf>,
    working_size: Option<i64>,
    recipe: Option<PathBuf>,
    /// Changes to the recipe, as a JSON object.
    overrides: String,
    save_every: f64,
    device: String,
    threads: Option<i64>,
    memory: Option<i64>,
}

/// The fields of `tnet_engine.TrainingSummary`.
#[derive(IntoPyObject)]
pub struct TrainingSummary {
    steps: u64,
    seconds: f64,
    best_weights: PathBuf,
    best_step: u64,
    best_psnr: Option<f64>,
    skipped_file_count: usize,
}

/// Forwards events to the methods of a `tnet_engine._training.EventHandler`.
struct EventForwarder<'a> {
    task: &'a TaskContext,
    handler: Arc<Py<PyAny>>,
}

impl EventForwarder<'_> {
    fn call_handler(
        &self,
        method: &'static str,
        arguments: impl for<'py> pyo3::call::PyCallArgs<'py> + Send + 'static,
    ) {
        let handler = self.handler.clone();
        self.task.call_python(move |py| handler.call_method1(py, method, arguments).map(drop));
    }

    fn issue_warning(&self, message: String) {
        self.task.call_python(|py| issue_warning(py, message));
    }

    fn forward_event(&self, event: TrainingEvent) {
        match event {
            TrainingEvent::Step { row, progress } => {
                self.call_handler("handle_step", (row.step, row.loss, row.lr, row.step_ms, progress))
            }
            TrainingEvent::Validated { step, score, is_best } => {
                self.call_handler("handle_validation", (step, score.psnr, score.ssim, is_best))
            }
            TrainingEvent::Note(text) => self.call_handler("handle_note", (text,)),
            TrainingEvent::Warning(text) => self.issue_warning(text),
            TrainingEvent::NoValidationSet => self.issue_warning(
                "there is only one scene, so nothing is validated and the best weights are the last; pass val".into(),
            ),
            _ => {}
        }
    }
}

fn run_training(request: TrainingRequest, events: &EventForwarder) -> Result<RunSummary> {
    let TrainingRequest { out, data, clear, val, vgg, save_every, .. } = request;
    let mut device_options = parse_device_options(&request.device, request.threads, request.memory)?;
    let checkpoint_interval = Duration::try_from_secs_f64(save_every)
        .map_err(|_| Error::Usage(format!("save_every must be finite and at least 0, not {save_every}")))?;
    if request.working_size.is_some() && request.init.is_none() {
        return Err(Error::Usage("working_size requires init".into()));
    }
    let run_request = RunRequest {
        directory: &out,
        resume: request.resume,
        recipe: request.recipe.as_deref(),
        recipe_overrides: serde_json::from_str(&request.overrides)
            .map_err(|cause| Error::Usage(format!("invalid recipe value in {}: {cause}", request.overrides)))?,
        initial_weights: request.init.as_deref(),
        initial_working_size: check_count("working_size", request.working_size, Weights::MAX_WORKING_SIZE)?,
        sources: Sources { data, clear, val, test: None, vgg },
    };
    let plan = run_request.resolve_plan(|warning| events.issue_warning(warning))?;
    device_options.threads = plan.resolve_thread_count(&out, device_options.threads)?;
    create_thread_pool(device_options.threads)?.install(|| {
        let device = Device::open_for_training(&device_options)?;
        format_device_warning(&device).into_iter().for_each(|warning| events.issue_warning(warning));
        events.call_handler("handle_note", (format!("device: {} ({})", device.name(), device.description()),));
        plan.run_training(RunContext {
            device: &device,
            directory: &out,
            checkpoint_interval,
            stop: &events.task.stop,
            checkpoint_request: &AtomicBool::new(false),
            on_event: &|event| events.forward_event(event),
        })
    })
}

#[pyfunction]
pub fn train_model(py: Python<'_>, request: TrainingRequest, handler: Py<PyAny>) -> PyResult<TrainingSummary> {
    check_global_pool(py, "train")?;
    let handler = Arc::new(handler);

    let RunSummary { steps, seconds, best_weights, best_step, best_psnr, skipped_file_count } =
        run_interruptible(py, Cancellation::Join, |task| run_training(request, &EventForwarder { task, handler }))?;
    Ok(TrainingSummary { steps, seconds, best_weights, best_step, best_psnr, skipped_file_count })
}
