//! SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of each filter's gradient covariance.
//!
//! The device projects the gradients. This module schedules the eigenbasis updates. Every `soap_every` updates, one
//! small program installs the bases computed during the last interval and snapshots the first moments, from which a
//! background thread computes the next bases. The schedule is fixed, so thread timing never changes a result.

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::eigenbasis::{EigenbasisEstimate, create_identity_matrices};
use super::{Optimiser, OptimiserState};
use crate::backend::{ParameterBuffer, Program, Session, StepParameters};
use crate::graph::{Eigenbasis, Graph};
use crate::model::Layout;
use crate::sync::lock;
use crate::{Error, Result};

/// The eigenbases change quickly at first, so each of this many updates recomputes them synchronously.
const WARMUP_UPDATES: u64 = 10;
/// Leaves the other cores to the data loader.
const MAX_THREADS: usize = 4;

pub struct Soap {
    eigenbases: Vec<Eigenbasis>,
    /// Set when resuming a checkpoint of format 1, whose run never deferred an update.
    is_synchronous: bool,
    updater: Arc<Mutex<Updater>>,
    background_update: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl Soap {
    /// Returns an eigenbasis for each filter that is small enough. Their matrices start at parameter offset `start`.
    pub fn select_eigenbases(layout: &Layout, start: usize) -> Vec<Eigenbasis> {
        let (mut eigenbases, mut matrix_offset) = (Vec::new(), start);
        for entry in layout.entries().iter().filter(|entry| entry.name.ends_with(".weight")) {
            if let [outputs, inputs, height, width] = entry.shape[..]
                && outputs.max(inputs) <= Eigenbasis::MAX_AXIS_LEN
            {
                let eigenbasis = Eigenbasis {
                    weight_offset: entry.param.offset,
                    shape: [outputs, inputs, height * width],
                    matrix_offset,
                };
                matrix_offset = eigenbasis.get_bases().range().end;
                eigenbases.push(eigenbasis);
            }
        }
        eigenbases
    }

    /// Returns the identity matrices that are appended to the initial parameter vector.
    pub fn create_initial_bases(eigenbases: &[Eigenbasis]) -> Vec<f32> {
        eigenbases.iter().flat_map(|eigenbasis| create_identity_matrices(eigenbasis.shape).repeat(2)).collect()
    }

    /// `eigenbases` is not empty, and `session` holds its initial bases.
    pub fn new(session: &dyn Session, trainable_count: usize, eigenbases: Vec<Eigenbasis>) -> Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(rayon::current_num_threads().min(MAX_THREADS)).build();
        let mut updater = Updater {
            program: session.compile(&Graph::build_eigenbasis_update(trainable_count, &eigenbases))?,
            bases: eigenbases.iter().map(|eigenbasis| EigenbasisEstimate::new(eigenbasis.shape)).collect(),
            moment_counts: eigenbases.iter().map(|eigenbasis| eigenbasis.weights().len).collect(),
            moments: vec![0.0; eigenbases.iter().map(|eigenbasis| eigenbasis.weights().len).sum()],
            pool: pool.map_err(|cause| Error::ThreadSpawn(cause.to_string()))?,
        };
        updater.upload_update()?;
        Ok(Self {
            eigenbases,
            is_synchronous: false,
            updater: Arc::new(updater.into()),
            background_update: None.into(),
        })
    }

    pub fn get_eigenbases(&self) -> &[Eigenbasis] {
        &self.eigenbases
    }

    /// Call between steps, each time that the count of `updates` has increased.
    pub fn update_if_due(&mut self, session: &dyn Session, optimiser: &Optimiser, updates: u64) -> Result<()> {
        let is_warmup = updates <= WARMUP_UPDATES;
        if !is_warmup && !updates.is_multiple_of(optimiser.soap_every.into()) {
            return Ok(());
        }
        let mut updater = self.wait_for_updater()?;
        if is_warmup || self.is_synchronous {
            // No update is pending, so this first run only takes the snapshot.
            updater.install_update()?;
            updater.compute_update()?;
        }
        updater.install_update()?;
        if is_warmup {
            let mut second_moments = session.read(ParameterBuffer::SecondMoments)?;
            optimiser.clamp_second_moments(updates, &session.read(ParameterBuffer::FirstMoments)?, &mut second_moments);
            session.write(ParameterBuffer::SecondMoments, &second_moments)?;
        }
        if updates < WARMUP_UPDATES || self.is_synchronous {
            updater.read_snapshot()?;
            return updater.upload_update();
        }
        drop(updater);
        let updater = self.updater.clone();
        let thread = std::thread::Builder::new().spawn(move || lock(&updater).compute_update());
        let thread = thread.map_err(|cause| Error::ThreadSpawn(cause.to_string()))?;
        *lock(&self.background_update) = Some(thread);
        Ok(())
    }

    /// Fills SOAP's fields of `state`. Call between steps.
    pub fn save_state(&self, session: &dyn Session, state: &mut OptimiserState) -> Result<()> {
        let updater = self.wait_for_updater()?;
        state.soap_matrices = session.read(ParameterBuffer::Values)?.split_off(self.eigenbases[0].matrix_offset);
        state.soap_matrices.extend(updater.bases.iter().flat_map(|basis| &basis.covariances));
        state.eigenbasis_update = if self.is_synchronous { Vec::new() } else { updater.serialise_update() };
        Ok(())
    }

    pub fn restore_state(&mut self, session: &dyn Session, state: &OptimiserState) -> Result<()> {
        let mut updater = self.wait_for_updater()?;
        let matrix_len: usize = updater.bases.iter().map(|basis| basis.covariances.len()).sum();
        if state.soap_matrices.len() != 3 * matrix_len || ![0, 3 * matrix_len].contains(&state.eigenbasis_update.len())
        {
            return Err(Error::Failed("SOAP's saved state does not match the model's shape".into()));
        }
        let (installed, mut covariances) = state.soap_matrices.split_at(2 * matrix_len);
        let mut values = session.read(ParameterBuffer::Values)?;
        values[self.eigenbases[0].matrix_offset..].copy_from_slice(installed);
        session.write(ParameterBuffer::Values, &values)?;

        let is_synchronous = state.eigenbasis_update.is_empty();
        let mut matrices = if is_synchronous { installed } else { &state.eigenbasis_update };
        let read_into = |destination: &mut [f32], source: &mut &[f32]| {
            destination.copy_from_slice(source.split_off(..destination.len()).expect("the lengths were checked"));
        };
        for basis in &mut updater.bases {
            read_into(&mut basis.covariances, &mut covariances);
            read_into(&mut basis.forward, &mut matrices);
            read_into(&mut basis.inverse, &mut matrices);
            if is_synchronous {
                basis.reset_transition();
            } else {
                read_into(&mut basis.transition, &mut matrices);
            }
        }
        updater.upload_update()?;
        drop(updater);
        self.is_synchronous = is_synchronous;
        Ok(())
    }

    /// Joins the background update, if one is running, and returns its error.
    fn wait_for_updater(&self) -> Result<MutexGuard<'_, Updater>> {
        if let Some(thread) = lock(&self.background_update).take() {
            thread.join().map_err(|_| Error::Panicked)??;
        }
        Ok(lock(&self.updater))
    }
}

impl Drop for Soap {
    /// The background thread must not call the device while the process exits.
    fn drop(&mut self) {
        drop(self.wait_for_updater());
    }
}

/// The state that the training thread and the background thread use alternately.
struct Updater {
    program: Box<dyn Program>,
    /// The bases that the next run of `program` installs.
    bases: Vec<EigenbasisEstimate>,
    /// Each filter's length in `moments`.
    moment_counts: Vec<usize>,
    /// The latest snapshot of the first moments.
    moments: Vec<f32>,
    pool: ThreadPool,
}

impl Updater {
    fn serialise_update(&self) -> Vec<f32> {
        let matrices = self.bases.iter().flat_map(|basis| [&basis.forward[..], &basis.inverse, &basis.transition]);
        Vec::from_iter(matrices).concat()
    }

    fn upload_update(&mut self) -> Result<()> {
        self.program.upload(&[bytemuck::cast_slice(&self.serialise_update())])
    }

    /// Installs the uploaded update and takes a snapshot. Only this method accesses the session's vectors.
    fn install_update(&mut self) -> Result<()> {
        self.program.start(&StepParameters::default())?;
        self.program.synchronize()
    }

    /// Completes `install_update` on the host.
    fn read_snapshot(&mut self) -> Result<()> {
        self.bases.iter_mut().for_each(EigenbasisEstimate::reset_transition);
        self.program.finish(&mut [bytemuck::cast_slice_mut(&mut self.moments)]).map(drop)
    }

    /// Computes and uploads the next update from the snapshot of `install_update`.
    fn compute_update(&mut self) -> Result<()> {
        self.read_snapshot()?;
        let mut moments = &self.moments[..];
        let tensors = self.moment_counts.iter().map(|&count| moments.split_off(..count).expect("the counts add up"));
        let mut tasks: Vec<_> = self.bases.iter_mut().zip(tensors).collect();
        // The largest filters start first, to balance the threads.
        tasks.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.len()));
        self.pool.install(|| tasks.into_iter().par_bridge().for_each(|(basis, tensor)| basis.update(tensor)));
        self.upload_update()
    }
}
