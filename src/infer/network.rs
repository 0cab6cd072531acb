//! The inference runner: weights on a device, and a cache of programs compiled for each image size.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use super::quantisation::check_quantisation;
use crate::backend::{Device, ParameterBuffer, Program, Session, StepParameters};
use crate::graph::{Graph, HostSample};
use crate::model::{Batch, Outputs, TNet, Weights};
use crate::sync::lock;
use crate::{Error, Result};

/// The limits of the LRU cache of idle programs. Programs of the most recent size are exempt: there is one for each
/// concurrent run, and each is likely to be reused.
const MAX_CACHED_PROGRAMS: usize = 8;
/// A GPU has a program for each of several batch sizes.
const MAX_GPU_CACHED_PROGRAMS: usize = 32;
const MAX_CACHED_BYTES: u64 = 1 << 30;
/// On the CPU, idle programs take at most the available memory divided by this.
pub(super) const CPU_CACHE_DIVISOR: u64 = 8;

struct CachedProgram {
    key: (Batch, Outputs),
    bytes: u64,
    program: Box<dyn Program>,
}

/// Several threads may run images concurrently. Each run uses [`Network::compute_batch_memory`] bytes. On a GPU, one
/// run's transfers overlap another's kernels.
pub struct Network {
    device: Device,
    tnet: TNet,
    stages: usize,
    is_quantised: bool,
    cache: Mutex<VecDeque<CachedProgram>>,
    session: Box<dyn Session>,
}

impl Network {
    /// `stages` overrides the stage count K that is stored with `weights`.
    pub fn new(device: &Device, weights: &Weights, stages: Option<usize>) -> Result<Self> {
        let tnet = weights.build_architecture()?;
        let session = device.open_session(&weights.values, 0)?;
        let mut network = Self {
            device: device.clone(),
            tnet,
            stages: weights.resolve_stages(stages),
            is_quantised: false,
            cache: Mutex::default(),
            session,
        };
        network.describe_image::<u8>(1, 1).check()?;
        // The tests check the built-in model, which saves packing its weights twice at every start.
        network.is_quantised = device.prefers_quantisation()
            && (weights.is_built_in(network.stages)
                || check_quantisation(device, &*network.session, &network.tnet, &weights.values, network.stages)?);
        Ok(network)
    }

    /// Whether convolutions multiply 16-bit integers.
    pub fn is_quantised(&self) -> bool {
        self.is_quantised
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The device memory that a run of `batch` needs.
    pub fn compute_batch_memory(&self, batch: Batch) -> u64 {
        let key = (batch, Outputs::Last);
        let cached_bytes = self.lock_cache().iter().find(|compiled| compiled.key == key).map(|compiled| compiled.bytes);
        cached_bytes.unwrap_or_else(|| self.device.estimate_memory(&self.build_graph(key.0, key.1)))
    }

    /// Returns the error that a run would, if the size is too large for the device.
    pub fn check_image_size<S: HostSample>(&self, width: usize, height: usize) -> Result<()> {
        let key = (self.describe_image::<S>(width, height), Outputs::Last);
        if width.min(height) > 0 {
            key.0.check()?;
            let compiled = self.take_program(key)?;
            self.lock_cache().push_front(compiled);
        }
        Ok(())
    }

    /// Dehazes interleaved RGB pixels into `result`, without resizing.
    pub fn run<S: HostSample>(&self, width: usize, height: usize, hazy: &[S], result: &mut [S]) -> Result<()> {
        self.execute(
            self.describe_image::<S>(width, height),
            Outputs::Last,
            hazy,
            &mut [bytemuck::cast_slice_mut(result)],
        )
    }

    /// Like [`Network::run`], but returns every stage's result.
    pub fn run_stages<S: HostSample>(&self, width: usize, height: usize, hazy: &[S]) -> Result<Vec<Vec<S>>> {
        self.run_batch(self.describe_image::<S>(width, height), Outputs::EveryStage, hazy)
    }

    /// Dehazes the concatenated images in `hazy` in one launch. Returns their concatenated outputs for each stage
    /// that `outputs` selects.
    pub fn run_batch<S: HostSample>(&self, batch: Batch, outputs: Outputs, hazy: &[S]) -> Result<Vec<Vec<S>>> {
        let output_count = if outputs == Outputs::EveryStage { batch.stages } else { 1 };
        let mut results: Vec<Vec<S>> = (0..output_count).map(|_| bytemuck::zeroed_vec(hazy.len())).collect();
        let mut bytes: Vec<_> = results.iter_mut().map(|result| bytemuck::cast_slice_mut(result)).collect();
        self.execute(batch, outputs, hazy, &mut bytes)?;
        Ok(results)
    }

    /// The batch of `image_count` images of `[width, height]`, with sample type `S`.
    pub fn describe_batch<S: HostSample>(&self, [width, height]: [usize; 2], image_count: usize) -> Batch {
        Batch { images: image_count, height, width, sample: S::SAMPLE, stages: self.stages }
    }

    /// The floating-point operations for one image of `size`, or 0 if no run accepts that size.
    pub fn count_flops(&self, size: [usize; 2]) -> u64 {
        let batch = self.describe_batch::<u8>(size, 1);
        batch.check().map_or(0, |()| self.tnet.build_inference_graph(batch, Outputs::Last).count_flops())
    }

    /// A copy of the parameter vector.
    pub fn read_parameters(&self) -> Result<Vec<f32>> {
        self.session.read(ParameterBuffer::Values)
    }

    fn build_graph(&self, batch: Batch, outputs: Outputs) -> Graph {
        let mut graph = self.tnet.build_inference_graph(batch, outputs);
        graph.allows_quantisation = self.is_quantised;
        graph
    }

    fn describe_image<S: HostSample>(&self, width: usize, height: usize) -> Batch {
        self.describe_batch::<S>([width, height], 1)
    }

    fn execute<S: HostSample>(
        &self,
        batch: Batch,
        outputs: Outputs,
        hazy: &[S],
        results: &mut [&mut [u8]],
    ) -> Result<()> {
        batch.check()?;
        if hazy.len() != batch.shape().element_count() || results.iter().any(|result| result.len() != size_of_val(hazy))
        {
            let (width, height, sample_count) = (batch.width, batch.height, batch.shape().element_count());
            return Err(Error::Usage(format!("{width}x{height} RGB pixels need buffers of {sample_count} samples")));
        }
        let mut compiled = self.take_program((batch, outputs))?;
        let step_result = compiled.program.run(&[bytemuck::cast_slice(hazy)], &StepParameters::default(), results)?;
        let mut cache = self.lock_cache();
        cache.push_front(compiled);
        let max_programs = if self.device.is_gpu() { MAX_GPU_CACHED_PROGRAMS } else { MAX_CACHED_PROGRAMS };
        while (cache.len() > max_programs || Self::sum_bytes(&cache) > MAX_CACHED_BYTES)
            && let Some(oldest) = cache.iter().rposition(|compiled| compiled.key != (batch, outputs))
        {
            cache.remove(oldest);
        }
        if step_result.not_finite { Err(Error::NotFinite) } else { Ok(()) }
    }

    fn take_program(&self, key: (Batch, Outputs)) -> Result<CachedProgram> {
        let mut cache = self.lock_cache();
        if let Some(compiled) =
            cache.iter().position(|compiled| compiled.key == key).and_then(|index| cache.remove(index))
        {
            return Ok(compiled);
        }
        let graph = self.build_graph(key.0, key.1);
        let bytes = self.device.estimate_memory(&graph);
        let divisor = if self.device.is_gpu() { 1 } else { CPU_CACHE_DIVISOR };
        let cache_limit = MAX_CACHED_BYTES.min(self.device.available_memory()? / divisor);
        while Self::sum_bytes(&cache) + bytes > cache_limit && cache.pop_back().is_some() {}
        drop(cache);
        self.device.check_memory(bytes, |available| self.suggest_smaller_size(key, available))?;
        Ok(CachedProgram { key, bytes, program: self.session.compile(&graph)? })
    }

    fn suggest_smaller_size(&self, (batch, outputs): (Batch, Outputs), available: u64) -> String {
        let scale_batch = |percent: usize| {
            let [height, width] = [batch.height, batch.width].map(|length| (length * percent).div_ceil(100));
            Batch { height, width, ..batch }
        };
        let percents: Vec<usize> = (1..100).collect();
        let fits = |&percent: &usize| {
            self.device.estimate_memory(&self.build_graph(scale_batch(percent), outputs)) <= available
        };
        match percents.partition_point(fits) {
            0 => "free some memory".into(),
            percent => format!("an image of {}x{} would fit", scale_batch(percent).width, scale_batch(percent).height),
        }
    }

    fn lock_cache(&self) -> MutexGuard<'_, VecDeque<CachedProgram>> {
        lock(&self.cache)
    }

    fn sum_bytes(programs: &VecDeque<CachedProgram>) -> u64 {
        programs.iter().map(|compiled| compiled.bytes).sum()
    }
}
