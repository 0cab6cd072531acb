//! Batch processing of files. Each worker decodes, dehazes and encodes whole photos, so those stages overlap.

mod comparison;
mod fingerprint;
mod input_list;
mod inputs;
mod job;
mod memory_budget;
mod output_names;
mod paths;
mod pipe;
mod plan;
mod provenance;
mod request;
mod runner;
mod settings;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

#[cfg(feature = "serve")]
pub(crate) use self::memory_budget::MemoryBudget;
pub use self::plan::Plan;
pub use self::request::{PIPE, Request, Shard};
use self::runner::BatchRunner;
pub(super) use self::settings::ModelSummary;
use super::{Dehazer, Run};
use crate::worker_pool::catch_panic;
use crate::{Error, Result};

/// A completed job.
#[derive(Clone, Debug)]
pub struct Done {
    /// The input path.
    pub input: PathBuf,
    /// The output path.
    pub output: PathBuf,
    /// In pixels, after orientation is applied.
    pub width: usize,
    /// In pixels, after orientation is applied.
    pub height: usize,
    /// The device and timing.
    pub run: Run,
    /// A warning for each part of the input, such as metadata, that the output lacks.
    pub losses: Vec<String>,
}

/// An event that [`Dehazer::dehaze_all`] reports while it runs.
#[derive(Debug)]
pub enum Event {
    /// An output has been written.
    Done(Done),
    /// One input has failed. The other jobs continue.
    Failed(Error),
    /// The progress of the current video.
    Progress {
        /// The number of frames written.
        frames: u64,
        /// The fraction done, from 0 to 1, if the video declares its duration.
        share: Option<f64>,
    },
    /// The stop flag is set. No write is in progress and none will start, so the process may exit immediately.
    Stopped,
}

/// An [`Event`], or the outcome of an input that has no new result.
#[doc(hidden)]
#[derive(Debug)]
pub enum InputEvent {
    /// The result, of `size` pixels, is up to date.
    Skipped {
        input: PathBuf,
        output: PathBuf,
        size: [usize; 2],
    },
    Failed {
        input: PathBuf,
        error: Error,
    },
    /// A warning about a stream that is still running. [`Done::losses`] repeats it.
    Warning {
        input: PathBuf,
        message: String,
    },
    /// Any event but [`Event::Failed`].
    Other(Event),
}

/// The counts for a whole plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Outputs that were written.
    pub done: usize,
    /// Inputs that failed.
    pub failed: usize,
    /// Inputs whose existing result was made from the same content with the same settings.
    pub skipped: usize,
    /// Files in input directories that were ignored because they are neither photos nor videos.
    pub passed_over: usize,
}

impl Dehazer {
    /// Dehazes one photo or video into a new file, whose extension selects the format. It records no provenance.
    pub fn dehaze_file(&self, input: impl AsRef<Path>, output: impl AsRef<Path>) -> Result<Done> {
        let (input, output) = (input.as_ref(), Some(output.as_ref().to_owned()));
        if input.is_dir() {
            return Err(Error::file(input, "expected a photo or video, but this is a directory"));
        }
        let plan = Plan::new(&Request { inputs: vec![input.to_owned()], output, ..Request::default() })?;
        let Some(job) = plan.jobs.first() else {
            return Err(Error::AlreadyExists { path: plan.unverified_jobs[0].output.clone() });
        };
        let run_job = || BatchRunner::new(self, &plan, &AtomicBool::new(false)).run_job(job, None);
        catch_panic(run_job).map_err(|error| error.with_default_path(input))
    }

    /// Runs every job, and calls `on_event` as each ends. A failed job does not stop the others; setting `stop` does.
    ///
    /// Each result's provenance is recorded in its directory. An up-to-date result is skipped, a stale one is replaced,
    /// and any other existing file fails with [`Error::OutputConflict`].
    pub fn dehaze_all(&self, plan: Plan, stop: &AtomicBool, mut on_event: impl FnMut(Event)) -> Result<Summary> {
        self.dehaze_all_with_input_events(plan, stop, |event| match event {
            InputEvent::Skipped { .. } | InputEvent::Warning { .. } => {}
            InputEvent::Failed { error, .. } => on_event(Event::Failed(error)),
            InputEvent::Other(event) => on_event(event),
        })
    }

    /// Like [`Dehazer::dehaze_all`], and reports the path of each skipped or failed input.
    #[doc(hidden)]
    pub fn dehaze_all_with_input_events(
        &self,
        mut plan: Plan,
        stop: &AtomicBool,
        mut on_event: impl FnMut(InputEvent),
    ) -> Result<Summary> {
        let mut summary = Summary { passed_over: plan.ignored_count, ..Summary::default() };
        let mut count_and_report = |event: InputEvent| {
            summary.done += usize::from(matches!(event, InputEvent::Other(Event::Done(_))));
            summary.failed += usize::from(matches!(event, InputEvent::Failed { .. }));
            summary.skipped += usize::from(matches!(event, InputEvent::Skipped { .. }));
            on_event(event);
        };
        plan.failures.drain(..).for_each(|(input, error)| count_and_report(InputEvent::Failed { input, error }));
        BatchRunner::new(self, &plan, stop).run_plan(&mut count_and_report)?;
        Ok(summary)
    }
}
