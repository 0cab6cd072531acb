//! A session's parameter vectors and its cache of packed weights.
//!
//! Runs use `Arc` snapshots and hold no lock while they wait for the pool, because a waiting thread may steal a task
//! from another run.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use fearless_simd::Level;

use super::adam::OptimiserBuffers;
use super::packing::{PackedWeights, PackingSpec};
use crate::sync::lock;

#[derive(Default)]
pub struct Parameters {
    pub values: Mutex<Arc<Vec<f32>>>,
    pub optimiser_buffers: Mutex<OptimiserBuffers>,
    entries: Mutex<HashMap<PackingSpec, Arc<PackedWeightsEntry>>>,
}

/// A cache entry of packed weights, shared by all programs of a session.
pub struct PackedWeightsEntry {
    packing: PackingSpec,
    /// The packed weights, and whether they are up to date with the parameter values.
    packed: Mutex<(Arc<PackedWeights>, bool)>,
}

impl Parameters {
    pub fn new(values: &[f32], trainable_count: usize) -> Self {
        let zeros = || vec![0.0; trainable_count];
        let optimiser_buffers =
            OptimiserBuffers { gradients: zeros(), first_moments: zeros(), second_moments: zeros() };
        Self {
            values: Mutex::new(Arc::new(values.to_vec())),
            optimiser_buffers: Mutex::new(optimiser_buffers),
            entries: Mutex::default(),
        }
    }

    pub fn get_entry(&self, packing: &PackingSpec) -> Arc<PackedWeightsEntry> {
        let new = || Arc::new(PackedWeightsEntry { packing: packing.clone(), packed: Mutex::default() });
        lock(&self.entries).entry(packing.clone()).or_insert_with(new).clone()
    }

    /// Marks as stale the packed weights that depend on the `changed` parameters, which are whole modules.
    pub fn invalidate(&self, changed: Range<usize>) {
        for entry in
            lock(&self.entries).values().filter(|entry| changed.contains(&entry.packing.filters[0].weight.offset))
        {
            lock(&entry.packed).1 = false;
        }
    }
}

impl PackedWeightsEntry {
    pub fn is_up_to_date(&self) -> bool {
        lock(&self.packed).1
    }

    pub fn get_or_repack(&self, level: Level, values: &[f32]) -> Arc<PackedWeights> {
        let (packed, is_up_to_date) = &mut *lock(&self.packed);
        if !*is_up_to_date {
            self.packing.pack(level, values, Arc::make_mut(packed));
            *is_up_to_date = true;
        }
        packed.clone()
    }
}
