//! Evaluation of a dataset of hazy and ground-truth pairs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use image::RgbImage;

use super::{PredictionIndex, Score, SsimVariant};
use crate::data::{Example, Pair};
use crate::infer::Dehazer;
use crate::media::Pixels;
use crate::worker_pool::WorkerPool;
use crate::{Error, Result};

/// The source of the predictions to evaluate.
#[derive(Clone, Copy)]
pub enum PredictionSource<'a> {
    /// The 8-bit images that `infer` would write.
    Model(&'a Dehazer),
    /// The network's floats, neither clamped nor rounded, as the paper's authors score them.
    UnclampedModel(&'a Dehazer),
    Files(&'a PredictionIndex),
}

impl PredictionSource<'_> {
    /// The memory needed for the pair and one stage's prediction.
    fn bytes_per_pixel(self) -> u64 {
        if matches!(self, Self::UnclampedModel(_)) { 18 } else { 9 }
    }
}

/// The metrics of one image.
#[derive(Clone, Debug)]
pub struct ImageMetrics {
    pub path: PathBuf,
    /// The score of the hazy input against the ground truth.
    pub input: Score,
    /// The score of each stage. Precomputed predictions have one stage.
    pub stages: Vec<Score>,
}

impl ImageMetrics {
    pub fn final_score(&self) -> Score {
        *self.stages.last().expect("there is at least one stage")
    }

    /// Returns the mean of `images`, labelled with `path`.
    pub fn mean(path: PathBuf, images: &[&Self]) -> Option<Self> {
        let compute_stage_mean = |stage: usize| Score::mean(images.iter().map(move |image| image.stages[stage]));
        let stages = (0..images.first()?.stages.len()).map(compute_stage_mean).collect::<Option<_>>()?;
        Some(Self { path, input: Score::mean(images.iter().map(|image| image.input))?, stages })
    }
}

#[derive(Debug, Default)]
pub struct EvaluationReport {
    /// In the order of the examples.
    pub images: Vec<ImageMetrics>,
    /// The index of each image's example.
    pub example_indices: Vec<usize>,
    pub failures: Vec<Error>,
}

impl EvaluationReport {
    pub fn mean(&self) -> Option<ImageMetrics> {
        ImageMetrics::mean(PathBuf::new(), &self.images.iter().collect::<Vec<_>>())
    }

    /// Returns the mean and the image count of each directory, or nothing if all images are in one directory.
    pub fn compute_directory_means(&self) -> Vec<(ImageMetrics, usize)> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.images.iter().for_each(|image| groups.entry(image.path.parent()).or_default().push(image));
        if groups.len() < 2 {
            return Vec::new();
        }
        groups
            .into_iter()
            .filter_map(|(directory, images)| Some((ImageMetrics::mean(directory?.into(), &images)?, images.len())))
            .collect()
    }
}

/// Evaluates as many images in parallel as fit in `memory_limit` bytes. `should_continue` is called before each image,
/// and cancels the evaluation by returning false.
pub fn evaluate_examples(
    examples: &[Example],
    source: PredictionSource,
    variant: SsimVariant,
    memory_limit: u64,
    should_continue: impl Fn() -> bool + Sync,
) -> Result<EvaluationReport> {
    Ok(evaluate_methods(examples, &[source], variant, memory_limit, should_continue)?.swap_remove(0))
}

/// Like [`evaluate_examples`], with a report for each of `sources`, which must not be empty. An example that fails for
/// any source is in no report, so that their means are comparable. The first report has the failures that they share.
pub fn evaluate_methods(
    examples: &[Example],
    sources: &[PredictionSource],
    variant: SsimVariant,
    memory_limit: u64,
    should_continue: impl Fn() -> bool + Sync,
) -> Result<Vec<EvaluationReport>> {
    let runs_model = !sources.iter().all(|source| matches!(source, PredictionSource::Files(_)));
    let thread_count = rayon::current_num_threads().min(if runs_model { 8 } else { usize::MAX });
    let bytes_per_pixel = sources.iter().map(|source| source.bytes_per_pixel()).max().unwrap_or(0);
    let pool = WorkerPool::new(thread_count, memory_limit / 2);
    let evaluate_example = |example: &Example| {
        let needed = example.read_pixel_count().saturating_mul(bytes_per_pixel);
        if needed > memory_limit {
            return Err(Error::OutOfMemory { needed, available: memory_limit, advice: " for the pair".into() });
        }
        let _permit = pool.reserve_memory(needed);
        let Pair { hazy, clear } = example.read_pair()?;
        let (input, hazy) = (Score::compute_all(&hazy, &clear, variant), Pixels::from(hazy));
        let evaluate_source = |&source| {
            let stages = score_stages(source, example, &hazy, &clear, variant)?;
            Ok(ImageMetrics { path: example.path().to_owned(), input, stages })
        };
        Ok(Vec::from_iter(sources.iter().map(evaluate_source)))
    };
    let mut reports = Vec::from_iter(sources.iter().map(|_| EvaluationReport::default()));
    for (index, results) in pool.map(examples, should_continue, evaluate_example)?.into_iter().enumerate() {
        let results = results.unwrap_or_else(|error| vec![Err(error)]);
        let is_complete = results.iter().all(Result::is_ok);
        for (report, result) in reports.iter_mut().zip(results) {
            match result {
                Ok(_) if !is_complete => {}
                Ok(image) => {
                    report.images.push(image);
                    report.example_indices.push(index);
                }
                Err(error @ (Error::File { .. } | Error::InFile { .. })) => report.failures.push(error),
                Err(error) => report.failures.push(error.with_path(examples[index].path())),
            }
        }
    }
    Ok(reports)
}

fn score_stages(
    source: PredictionSource,
    example: &Example,
    hazy: &Pixels,
    clear: &RgbImage,
    variant: SsimVariant,
) -> Result<Vec<Score>> {
    match source {
        PredictionSource::Model(model) => {
            model.map_stages(hazy, |stage| Score::compute_all(&stage.into_rgb8(), clear, variant))
        }
        PredictionSource::UnclampedModel(model) => {
            model.map_unclamped_stages(hazy, |stage| Score::compute_all(&stage, clear, variant))
        }
        PredictionSource::Files(predictions) => {
            let path = predictions.find_prediction(example.path())?;
            let prediction = example.read_prediction(path)?;
            if prediction.dimensions() != clear.dimensions() {
                let [actual, expected] =
                    [&prediction, clear].map(|image| format!("{}x{}", image.width(), image.height()));
                return Err(Error::file(path, format!("the prediction is {actual}, but the hazy image is {expected}")));
            }
            Ok(vec![Score::compute_all(&prediction, clear, variant)])
        }
    }
}
