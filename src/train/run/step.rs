//! One step of a run, on any rank: its phase, its batch and its log row.

use std::time::Instant;

use super::{TrainingEvent, TrainingRun};
use crate::Result;
use crate::train::batch_uploader::BatchUploader;
use crate::train::log::Log;
use crate::train::recipe::StepConfig;
use crate::train::{LogRow, StepMemory};

/// More than the halvings that a half-precision loss scale can need.
const MAX_CONSECUTIVE_SKIPPED_STEPS: u64 = 40;

/// Measures a run's duration over all its invocations.
#[derive(Clone, Copy)]
pub(super) struct RunClock {
    pub start_time: Instant,
    earlier_seconds: f64,
}

impl<Directory> TrainingRun<'_, Directory> {
    pub(super) fn start_clock(&self) -> RunClock {
        RunClock { start_time: Instant::now(), earlier_seconds: self.state.position.seconds }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.compute_progress(self.state.position) >= 1.0
    }

    pub(super) fn has_diverged(&self) -> bool {
        self.state.consecutive_skipped_steps >= MAX_CONSECUTIVE_SKIPPED_STEPS
    }

    /// Logs and reports the latest step, unless that is done. With a GPU this normally overlaps the following step.
    pub(super) fn report_step(&mut self, log: &mut Log) -> Result<()> {
        let Some(row) = self.unreported_row.take() else { return Ok(()) };
        log.append(row)?;
        (self.context.on_event)(TrainingEvent::Step { row, progress: self.compute_progress(self.state.position) });
        Ok(())
    }

    /// Runs one step. The inner result is that of loading the next batch.
    pub(super) fn run_step(&mut self, clock: RunClock, log: Option<&mut Log>) -> Result<Result<()>> {
        let (start_time, before) = (Instant::now(), self.state.position);
        let span = [before, before.after_step(self.recipe.batch)].map(|position| self.compute_progress(position));
        // A longer total must not return the run to an earlier phase, which would undo the later phases' training.
        let phase = self.recipe.find_phase_index(span[1]).max(self.state.phase);
        let step_config = self.recipe.get_step_config(phase);
        if self.uploader.as_ref().is_none_or(|uploader| uploader.step_config != step_config) {
            self.switch_step_config(step_config)?;
        }
        let lr = self.recipe.schedule.compute_learning_rate(span, before.get_epoch(self.dataset.training.len()));
        self.trainer.start_step(self.recipe.seed, before.steps, lr)?;
        log.map_or(Ok(()), |log| self.report_step(log))?;
        let next_batch = self.upload_next();
        let reduced = self.reduce_gradients(clock)?;
        let report = self.trainer.finish_step()?;
        let (loss, elapsed_seconds) = match reduced {
            Some(reduced) => (reduced.loss, reduced.elapsed_seconds),
            None => (report.loss, clock.start_time.elapsed().as_secs_f64()),
        };
        self.state.position = before.after_step(step_config.batch);
        self.state.position.seconds = clock.earlier_seconds + elapsed_seconds;
        (self.state.step_config, self.state.phase) = (step_config, phase);
        self.state.consecutive_skipped_steps =
            if report.skipped { self.state.consecutive_skipped_steps + 1 } else { 0 };
        let step = self.state.position.steps;
        if self.state.consecutive_skipped_steps == 1 {
            (self.context.on_event)(TrainingEvent::Note(format!("step {step} was not finite, and was skipped")));
        }
        let step_ms = start_time.elapsed().as_nanos() as f64 / 1e6;
        self.unreported_row = Some(LogRow { step, loss, lr, step_ms, val_psnr: None, val_ssim: None });
        Ok(next_batch)
    }

    fn switch_step_config(&mut self, step_config: StepConfig) -> Result<()> {
        let (device, before) = (self.context.device, self.state.position);
        self.uploader = None;
        let StepMemory { bytes, recomputes } = self.trainer.compile_step(step_config.to_batch())?;
        let StepConfig { batch, crop, stages } = step_config;
        if self.state.step_config.stages == 1 && stages > 1 {
            self.trainer.zero_feedback_weights()?;
        }
        let recompute_note =
            if recomputes { "; to fit in memory, each stage is recomputed in the backward pass" } else { "" };
        (self.context.on_event)(TrainingEvent::Note(format!(
            "step {}: batch {batch}, crop {crop}, K = {stages}{recompute_note}",
            before.steps + 1
        )));
        self.state.devices.insert(device.description());
        let (topology, examples) = (self.trainer.get_topology(), &self.dataset.training);
        self.uploader =
            Some(BatchUploader::start(device, topology, bytes, &self.recipe, examples, step_config, before.crops));
        self.upload_next()
    }

    fn upload_next(&mut self) -> Result<()> {
        let mut read_errors = Vec::new();
        let uploaded =
            self.uploader.as_mut().map_or(Ok(()), |uploader| uploader.upload_next(&mut self.trainer, &mut read_errors));
        self.record_skipped_files(read_errors);
        uploaded
    }
}
