//! Reports the progress of `train` and `ablate` on standard error.

use std::cell::Cell;
use std::fmt::Display;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::output::{self, Logger};
use crate::plural::format_count;
use crate::train::{LogRow, TrainingEvent};
use crate::{Error, Result};

pub fn check_no_files_skipped(skipped_file_count: usize) -> Result<()> {
    match skipped_file_count {
        0 => Ok(()),
        _ => Err(Error::Failed(format!(
            "finished, but skipped the {} listed above",
            format_count(skipped_file_count, "unusable file")
        ))),
    }
}

/// Draws a progress bar on a terminal, and otherwise logs a line every [`ProgressReporter::LOG_INTERVAL`].
pub struct ProgressReporter {
    logger: Logger,
    /// What resumes the run, as in "continue with --resume".
    resume_hint: &'static str,
    bar: ProgressBar,
    /// The end time of this invocation's first step, and the progress at that time.
    first_step: Cell<Option<(Instant, f64)>>,
    last_log_time: Cell<Instant>,
    smoothed_loss: Cell<Option<f32>>,
}

impl ProgressReporter {
    const BAR_LENGTH: u64 = 10_000;
    const LOG_INTERVAL: Duration = Duration::from_secs(30);

    pub fn new(logger: Logger, resume_hint: &'static str) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {msg}").expect("a valid template");
        let bar = logger.create_progress_bar(Self::BAR_LENGTH).with_style(style);
        Self {
            logger,
            resume_hint,
            bar,
            first_step: Cell::new(None),
            last_log_time: Cell::new(Instant::now()),
            smoothed_loss: Cell::new(None),
        }
    }

    fn log_info(&self, text: impl Display) {
        self.bar.suspend(|| self.logger.info(text));
    }

    fn log_warning(&self, text: impl Display) {
        self.bar.suspend(|| self.logger.warn(text));
    }

    pub fn report_event(&self, event: TrainingEvent) {
        match event {
            TrainingEvent::Note(text) => self.log_info(text),
            TrainingEvent::Warning(text) => self.log_warning(text),
            TrainingEvent::Validated { step, score, is_best } => {
                let best = if is_best { ", the best so far" } else { "" };
                self.log_info(format_args!("step {step}: validation {score}{best}"));
            }
            TrainingEvent::NoValidationSet => self.log_warning(
                "there is only one scene, so nothing is validated and the best weights are the last; pass --val",
            ),
            TrainingEvent::Interrupted { step } => {
                self.log_info(format_args!("saved step {step}; continue with {}", self.resume_hint))
            }
            TrainingEvent::ResumableFailure => self.log_info(format_args!(
                "the latest checkpoint is intact; fix the error below, then rerun with {}",
                self.resume_hint
            )),
            TrainingEvent::Ended { skipped_files } => {
                self.bar.finish_and_clear();
                skipped_files.iter().for_each(|message| self.logger.warn(format_args!("skipped {message}")));
            }
            TrainingEvent::AblationRowStarted { name } => {
                self.log_info(format_args!("\nrow {name}"));
                self.first_step.set(None);
                self.smoothed_loss.set(None);
                self.last_log_time.set(Instant::now());
                self.bar.set_message("");
                self.bar.reset();
            }
            TrainingEvent::EvaluationFailed(error) => output::print_error(error),
            TrainingEvent::Step { row, progress } => self.report_step(row, progress),
        }
    }

    fn report_step(&self, row: LogRow, progress: f64) {
        let loss = self.smoothed_loss.get().map_or(row.loss, |previous| 0.95 * previous + 0.05 * row.loss);
        self.smoothed_loss.set(Some(loss).filter(|loss| loss.is_finite()));
        let (start_time, start_progress) = self.first_step.get().unwrap_or((Instant::now(), progress));
        self.first_step.set(Some((start_time, start_progress)));
        let remaining = start_time.elapsed().as_secs_f64() * (1.0 - progress) / (progress - start_progress);
        let remaining = Duration::try_from_secs_f64(remaining.min(1e10)).ok().filter(|_| progress > start_progress);
        let remaining = remaining.map_or_default(|remaining| format!(", about {} left", HumanDuration(remaining)));
        let text =
            format!("step {} ({:.0}%): loss {loss:.4}, {:.0} ms{remaining}", row.step, 100.0 * progress, row.step_ms);
        if self.bar.is_hidden() && self.last_log_time.get().elapsed() >= Self::LOG_INTERVAL {
            self.last_log_time.set(Instant::now());
            self.logger.info(&text);
        }
        self.bar.set_position((progress * Self::BAR_LENGTH as f64) as u64);
        self.bar.set_message(text);
    }
}
