//! The training loop of a single process or of rank 0: when to step, validate, save and stop.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::{TrainingEvent, TrainingRun};
use crate::train::checkpoint_writer::CheckpointWriter;
use crate::train::log::Log;
use crate::{Error, Result};

impl TrainingRun<'_> {
    pub(super) fn run_training_loop(&mut self, log: &mut Log, writer: &mut CheckpointWriter) -> Result<()> {
        match self.rescore_best_weights() {
            Ok(true) => writer.start_write(log, self.create_checkpoint()?)?,
            // After an interruption, the loop saves and returns.
            Ok(false) | Err(Error::Interrupted) => {}
            Err(error) => return Err(error),
        }
        let clock = self.start_clock();
        let mut last_save_time = clock.start_time;
        loop {
            // The event handler may set the stop flag, so this precedes its load.
            if !self.context.device.is_gpu() {
                self.report_step(log)?;
            }
            let is_stop_requested = self.context.stop.load(Ordering::Relaxed);
            let should_stop = match &self.replica {
                // The other ranks have started the next step, and learn of the request in its reduction.
                Some(replica) => replica.should_stop || (is_stop_requested && self.is_finished()),
                None => is_stop_requested,
            };
            let should_validate = !is_stop_requested && !should_stop && self.is_validation_due();
            if should_stop || should_validate {
                self.report_step(log)?;
            }
            if should_validate {
                match self.run_validation(log) {
                    Err(Error::Interrupted) => continue,
                    result => result?,
                }
            }
            if should_stop || should_validate {
                writer.start_write(log, self.create_checkpoint()?)?;
                last_save_time = Instant::now();
            }
            if should_stop {
                writer.finish_write()?;
                (self.context.on_event)(TrainingEvent::Interrupted { step: self.state.position.steps });
                return Err(Error::Interrupted);
            }
            if self.is_finished() {
                return Ok(());
            }
            if should_validate && self.replica.is_none() && self.context.stop.load(Ordering::Relaxed) {
                continue;
            }
            // The latest step may have made the weights diverge, and they must not replace the last finite ones. So a
            // periodic checkpoint is written only after the next step has had a finite loss.
            let is_requested = self.context.checkpoint_request.load(Ordering::Relaxed);
            let is_checkpoint_due = (is_requested || last_save_time.elapsed() >= self.context.checkpoint_interval)
                && self.state.consecutive_skipped_steps == 0;
            let unverified = is_checkpoint_due.then(|| self.create_checkpoint()).transpose()?;
            let next_batch = self.run_step(clock, Some(log))?;
            if let Some(verified) = unverified.filter(|_| self.state.consecutive_skipped_steps == 0) {
                let step = verified.state.position.steps;
                writer.start_write(log, verified)?;
                if is_requested {
                    self.context.checkpoint_request.store(false, Ordering::Relaxed);
                    writer.finish_write()?;
                    (self.context.on_event)(TrainingEvent::Note(format!("saved step {step} on request")));
                }
                last_save_time = Instant::now();
            }
            writer.poll_write()?;
            if self.has_diverged() {
                return Err(Error::NotFinite);
            }
            if next_batch.is_err() {
                self.report_step(log)?;
                return writer.start_write(log, self.create_checkpoint()?).and(next_batch);
            }
        }
    }
}
