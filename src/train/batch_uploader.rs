//! Uploading batches of the current size from the loader to the trainer.

use std::sync::Arc;

use super::recipe::StepConfig;
use super::{Recipe, Topology, Trainer};
use crate::backend::Device;
use crate::data::{CropConfig, Example, Loader, MemoryBudget, Sampler};
use crate::graph::Sample;
use crate::model::Batch;
use crate::{Error, Result};

/// Each thread holds a batch and one or two decoded images. This many are enough to saturate any GPU.
const MAX_THREADS: usize = 16;

impl StepConfig {
    pub fn to_batch(self) -> Batch {
        Batch { images: self.batch, height: self.crop, width: self.crop, sample: Sample::U8, stages: self.stages }
    }
}

pub(super) struct BatchUploader {
    pub step_config: StepConfig,
    loader: Loader,
}

impl BatchUploader {
    /// Starts loading this rank's shards of the batches from crop index `first_crop_index` on. `step_bytes` is the
    /// device memory that a step uses.
    pub fn start(
        device: &Device,
        topology: Topology,
        step_bytes: u64,
        recipe: &Recipe,
        examples: &Arc<[Example]>,
        step_config: StepConfig,
        first_crop_index: u64,
    ) -> Self {
        let crop_config =
            CropConfig { crop: step_config.crop as u32, zoom: recipe.whole_scenes.then_some(recipe.zoom as f32) };
        // Half of the host memory that the step does not use. The rest is for validation and checkpoints.
        let host_memory = device.options().get_available_host_memory() / topology.local_world_size as u64;
        let memory_limit = host_memory.saturating_sub(if device.is_gpu() { 0 } else { step_bytes }) / 2;
        let images = topology.get_shard(step_config.batch).images;
        let thread_count = device.options().threads.unwrap_or_else(rayon::current_num_threads);
        // A CPU trains far more slowly than it loads.
        let thread_count = if device.is_gpu() { thread_count } else { thread_count / 4 };
        let budget = MemoryBudget::compute(
            examples,
            images.len(),
            crop_config.crop,
            thread_count.min(MAX_THREADS),
            memory_limit,
        );
        let sampler = Sampler::new(examples.clone(), crop_config, recipe.haze.clone(), recipe.seed, budget.cache_bytes)
            .with_decode_limit(budget.decode_bytes);
        let first_index = first_crop_index + images.start as u64;
        let loader = Loader::start_strided(sampler, first_index, images.len(), step_config.batch, budget.thread_count);
        Self { step_config, loader }
    }

    pub fn upload_next(&mut self, trainer: &mut Trainer, read_errors: &mut Vec<Error>) -> Result<()> {
        let crops = self.loader.next_batch(read_errors)?;
        trainer.upload_batch(&crops.hazy, &crops.clear)
    }
}
