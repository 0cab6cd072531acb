//! Autotuning: times each kernel variant and both scheduling switches on the GPU, and caches the fastest.
//!
//! The tuned program must reproduce the default's results bit for bit. So tuning may happen before any run, or never,
//! without changing a result, and a resumed training run repeats an uninterrupted one.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::CudaProgram;
use crate::Result;
use crate::backend::cuda::Gpu;
use crate::backend::cuda::cache::Cache;
use crate::backend::cuda::driver::{GraphExec, Launch};
use crate::backend::cuda::lower::Step;
use crate::backend::cuda::tuning::AutotuneMode;
use crate::backend::{ParameterBuffer, StepParameters};

/// Tuning costs an estimated 40 runs, plus the capture of a few hundred graphs. To amortise that cost, it starts once a
/// program has reached both `MIN_RUN_COUNT` and `MIN_RUN_TIME`.
const MIN_RUN_COUNT: u64 = 400;
const MIN_RUN_TIME: Duration = Duration::from_secs(2);
/// The launches of one variant that are timed together.
const VARIANT_LAUNCH_COUNT: usize = 4;
const TIMED_RUN_COUNT: usize = 3;
/// A variant replaces the incumbent only below this fraction of its time, so that noise does not decide.
const MAX_TIME_RATIO: f64 = 0.97;

/// How a program's steps are launched. The default value selects every step's default launch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaunchOptions {
    /// The name of the selected variant, by `Variants::shape`.
    variants: BTreeMap<String, String>,
    pub single_stream: bool,
    pub disable_pdl: bool,
}

impl LaunchOptions {
    /// An unknown variant name, as in an edited cache entry, selects the default launch.
    pub fn select_launch<'a>(&self, step: &'a Step) -> &'a Launch {
        let name = self.variants.get(&step.variants.shape);
        let variant = step.variants.launches.iter().find(|variant| Some(&variant.0) == name);
        variant.map_or(&step.launch, |variant| &variant.1)
    }
}

/// The state of a program that has not been tuned yet.
pub struct PendingAutotune {
    cache: Cache,
    entry_name: String,
    is_immediate: bool,
    run_count: u64,
    run_time: Duration,
    run_start: Instant,
    /// Results that are NaN would match whatever the kernels do.
    did_last_run_overflow: bool,
}

impl PendingAutotune {
    /// Returns the cached options for `steps`, or else the defaults and, if there is anything to tune, the state.
    pub fn load(gpu: &Gpu, steps: &[Step]) -> (LaunchOptions, Option<Self>) {
        let tuning = &gpu.target.tuning;
        if tuning.autotune == AutotuneMode::Never || steps.iter().all(|step| step.variants.launches.is_empty()) {
            return (LaunchOptions::default(), None);
        }
        let mut hasher = DefaultHasher::new();
        (tuning.no_side_stream, tuning.no_pdl).hash(&mut hasher);
        steps.iter().for_each(|step| (step.launch.kernel, &step.variants.shape).hash(&mut hasher));
        let (cache, entry_name) = (Cache::new(&gpu.target.properties), format!("autotune-{:016x}", hasher.finish()));
        if let Some(options) = cache.load(&entry_name) {
            return (options, None);
        }
        let is_immediate = tuning.autotune == AutotuneMode::Immediate;
        let (run_time, run_start) = (Duration::ZERO, Instant::now());
        (
            LaunchOptions::default(),
            Some(Self {
                cache,
                entry_name,
                is_immediate,
                run_count: 0,
                run_time,
                run_start,
                did_last_run_overflow: false,
            }),
        )
    }

    pub fn record_run_start(&mut self) {
        self.run_start = Instant::now();
    }

    pub fn record_run_end(&mut self, did_overflow: bool) {
        self.did_last_run_overflow = did_overflow;
        self.run_count += 1;
        self.run_time += self.run_start.elapsed();
    }

    fn is_due(&self) -> bool {
        let is_profitable = self.run_count >= MIN_RUN_COUNT && self.run_time >= MIN_RUN_TIME;
        self.is_immediate || (is_profitable && !self.did_last_run_overflow)
    }
}

impl CudaProgram {
    /// Tunes on the latest inputs, if the program has run for long enough. No parameter changes.
    pub(super) fn autotune_if_due(&mut self, step_parameters: &StepParameters) -> Result<()> {
        let Some(pending) = self.pending_autotune.take_if(|pending| pending.is_due()) else { return Ok(()) };
        // If a variant causes a kernel fault, this entry keeps the next process from trying it again.
        pending.cache.store(&pending.entry_name, &LaunchOptions::default());
        let tuned = self.search_options(step_parameters).and_then(|best| Ok((self.capture_passes(&best)?, best)));
        match tuned {
            Ok((graph_execs, best)) => {
                pending.cache.store(&pending.entry_name, &best);
                (self.graph_execs, self.options) = (graph_execs, best);
                Ok(())
            }
            // The job does not need the extra graphs. `null` is a cache miss, so a later process tunes again.
            Err(error) if error.is_out_of_memory() => {
                pending.cache.store(&pending.entry_name, &());
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// Returns the fastest options whose results equal those of the default kernels run serially, which cannot race.
    fn search_options(&mut self, step_parameters: &StepParameters) -> Result<LaunchOptions> {
        let mut best = LaunchOptions { single_stream: true, disable_pdl: true, ..LaunchOptions::default() };
        let (mut best_seconds, expected) = self.measure_options(&best, step_parameters)?;
        let variants = self.select_variants()?;
        let changes: [&dyn Fn(&mut LaunchOptions); 4] = [
            &|options| options.variants.clone_from(&variants),
            &|options| (options.single_stream, options.disable_pdl) = (false, true),
            &|options| (options.single_stream, options.disable_pdl) = (true, false),
            &|options| (options.single_stream, options.disable_pdl) = (false, false),
        ];
        for apply_change in changes {
            let mut candidate = best.clone();
            apply_change(&mut candidate);
            let (seconds, actual) = self.measure_options(&candidate, step_parameters)?;
            if actual == expected && seconds < best_seconds {
                (best, best_seconds) = (candidate, seconds);
            }
        }
        Ok(best)
    }

    /// Returns the seconds of one run with `options`, and the bytes of its outputs, losses and gradients.
    fn measure_options(&mut self, options: &LaunchOptions, step_parameters: &StepParameters) -> Result<(f64, Vec<u8>)> {
        let graphs = self.capture_passes(options)?;
        // The optimiser and the running statistics skip a run that is marked as not finite.
        self.enqueue_prologue(step_parameters, true)?;
        let seconds = self.time_graphs(&graphs)?;
        // A candidate that omits a store must not find the value from an earlier run.
        self.fill_buffers_with_nan()?;
        self.launch_graphs(&graphs)?;
        self.enqueue_epilogue(true)?;
        self.wait_for_run()?;
        let mut results = self.run.host.to_vec();
        let gradients = self.parameters.get_buffer(ParameterBuffer::Gradients);
        let gradients = self.computes_gradients.then(|| (gradients.get_address(), gradients.get_byte_count()));
        for (address, bytes) in self.outputs.iter().map(|output| (output.address, output.bytes)).chain(gradients) {
            let offset = results.len();
            results.resize(offset + bytes, 0);
            // SAFETY: the buffer has `bytes` bytes, and `results` is next accessed after the synchronisation.
            unsafe { self.main.start_download(&mut results[offset..], address) }?;
            self.main.synchronize()?;
        }
        Ok((seconds, results))
    }

    /// Returns the fastest variant of each shape where that is faster than the default launch.
    fn select_variants(&self) -> Result<BTreeMap<String, String>> {
        let (mut selected, mut timed_shapes) = (BTreeMap::new(), BTreeSet::new());
        for Step { launch, variants, .. } in &self.steps {
            if variants.launches.is_empty() || !timed_shapes.insert(&variants.shape) {
                continue;
            }
            let mut best_seconds = self.time_launch(launch)?;
            for (name, variant) in &variants.launches {
                let seconds = self.time_launch(variant)?;
                if seconds < MAX_TIME_RATIO * best_seconds {
                    best_seconds = seconds;
                    selected.insert(variants.shape.clone(), name.clone());
                }
            }
        }
        Ok(selected)
    }

    /// Times a graph of repeated launches, since the host cannot issue short kernels as fast as they run.
    fn time_launch(&self, launch: &Launch) -> Result<f64> {
        let gpu = &self.parameters.gpu;
        let function = gpu.kernels.find(launch.kernel)?;
        let use_pdl = !gpu.target.tuning.no_pdl;
        let graph = self.main.capture_graph(|| {
            // SAFETY: a variant has the buffers of its step, which the program owns. It writes only intermediate
            // tensors, and no index depends on their values.
            let enqueue = |index| unsafe { self.main.launch(function, launch, use_pdl && index > 0) };
            (0..VARIANT_LAUNCH_COUNT).try_for_each(enqueue)
        })?;
        self.time_graphs(&[graph])
    }

    /// Enqueues `graphs`, which were captured from this program's steps, in order.
    fn launch_graphs(&self, graphs: &[GraphExec]) -> Result<()> {
        // SAFETY: the program owns every buffer that its steps use.
        graphs.iter().try_for_each(|graph| unsafe { self.main.launch_graph(graph) })
    }

    /// Returns the minimum seconds of a few calls of `launch_graphs`.
    fn time_graphs(&self, graphs: &[GraphExec]) -> Result<f64> {
        let mut events = vec![self.main.record_event()?];
        for _ in 0..TIMED_RUN_COUNT {
            self.launch_graphs(graphs)?;
            events.push(self.main.record_event()?);
        }
        self.main.synchronize()?;
        events.array_windows().try_fold(f64::INFINITY, |min, [start, end]| Ok(end.get_seconds_since(start)?.min(min)))
    }
}
