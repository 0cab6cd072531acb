//! Evaluation of a model, or of precomputed predictions, on a directory of pairs.

use std::path::PathBuf;

use pyo3::prelude::*;
use tnet_engine::Error;
use tnet_engine::backend::DeviceOptions;
use tnet_engine::metrics::{EvaluationSet, ImageMetrics, PredictionIndex, PredictionSource, Score, evaluate_examples};

use crate::dehazer::Dehazer;
use crate::error::{IntoPyResult, issue_warning};
use crate::metrics::parse_ssim_variant;
use crate::process::{check_global_pool, create_thread_pool};
use crate::task::{Cancellation, run_interruptible};

/// The fields of `tnet_engine.Score`.
type ScoreFields = (f64, Option<f64>, Option<f64>);
/// An image's path, the score of its input, and that of each stage.
type ImageFields = (PathBuf, ScoreFields, Vec<ScoreFields>);

fn convert_metrics(ImageMetrics { path, input, stages }: ImageMetrics) -> ImageFields {
    let convert_score = |Score { psnr, ssim, ciede2000 }| (psnr, ssim, ciede2000);
    (path, convert_score(input), stages.into_iter().map(convert_score).collect())
}

/// Scores `dehazer`, or else the predictions in `results`. Returns the mean, each image, and the unscored count.
#[pyfunction]
pub fn evaluate_pairs(
    py: Python<'_>,
    pairs: PathBuf,
    dehazer: Option<&Dehazer>,
    results: Option<PathBuf>,
    ssim: &str,
    unclamped: bool,
) -> PyResult<(ImageFields, Vec<ImageFields>, usize)> {
    check_global_pool(py, "evaluate")?;
    let variant = parse_ssim_variant(ssim).into_py_result()?;
    let engine = dehazer.map(|dehazer| dehazer.get_engine(py)).transpose()?;
    let task_engine = engine.clone();
    let (set, report) = run_interruptible(py, Cancellation::Detach, move |task| {
        let set = EvaluationSet::scan(&pairs, results.as_deref())?;
        let (examples, model) = (&set.scan.examples, task_engine.as_ref().map(|engine| &engine.dehazer));
        let predictions;
        let source = match (model, &results) {
            (Some(model), None) if unclamped => PredictionSource::UnclampedModel(model),
            (Some(model), None) => PredictionSource::Model(model),
            (None, Some(directory)) if !unclamped => {
                predictions = PredictionIndex::scan(directory, examples)?;
                PredictionSource::Files(&predictions)
            }
            _ => return Err(Error::Usage("results cannot be combined with model or unclamped".into())),
        };
        let options = model.map_or_else(DeviceOptions::default, |model| model.device().options().clone());
        let memory_limit = options.get_available_host_memory();
        let evaluate = || evaluate_examples(examples, source, variant, memory_limit, || task.should_continue());
        model.inspect(|model| model.set_pending_image_count(examples.len() as u64));
        // The current pool's size is the number of concurrent images.
        let report = match options.threads {
            Some(_) => create_thread_pool(options.threads)?.install(evaluate),
            None => evaluate(),
        };
        model.inspect(|model| model.set_pending_image_count(0));
        Ok((set, report?))
    })?;
    engine.map_or(Ok(()), |engine| engine.issue_pending_warnings(py))?;
    let (mean, unscored_count) = (report.mean(), set.count_unscored(&report));
    set.scan.format_warnings().into_iter().try_for_each(|warning| issue_warning(py, warning))?;
    let mut failures = report.failures.into_iter();
    let mean = mean.ok_or_else(|| failures.next().unwrap_or_else(|| Error::Failed("no image could be scored".into())));
    let mean = mean.into_py_result()?;
    failures.try_for_each(|failure| issue_warning(py, format!("not scored: {failure}")))?;
    Ok((convert_metrics(mean), report.images.into_iter().map(convert_metrics).collect(), unscored_count))
}
