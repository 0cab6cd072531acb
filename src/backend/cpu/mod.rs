//! The CPU back end: fp32 on a thread pool, with Winograd for every stride-1 3x3 convolution. With AVX2, inference can
//! multiply 16-bit integers instead.

mod adam;
mod attention;
mod conv;
mod dense;
mod epilogue;
mod execute;
mod gather;
mod loss;
mod lower;
mod memory;
mod norm;
mod packing;
mod parameters;
mod pointwise;
mod program;
mod reduce;
mod simd;
mod spin_wait;
mod view;
mod weight_gradient;

pub use simd::InstructionSet;

use std::collections::HashSet;
use std::sync::Arc;

use fearless_simd::Level;
use rayon::{ThreadPool, ThreadPoolBuilder};

use self::lower::LoweredGraph;
use self::parameters::Parameters;
use self::program::CpuProgram;
use super::{Backend, DeviceOptions, ExternalBuffer, ParameterBuffer, Program, Session};
use crate::graph::Graph;
use crate::plural::format_count;
use crate::sync::lock;
use crate::{Error, Result};

/// The estimated scratch memory per thread, for ring buffers and transformed tiles.
const SCRATCH_BYTES: usize = 4 << 20;
/// If it is set to `1`, it has the effect of [`DeviceOptions::full_precision`].
const FULL_PRECISION_VARIABLE: &str = "TNET_FULL_PRECISION";

#[derive(Clone)]
pub(super) struct Cpu {
    instruction_set: InstructionSet,
    level: Level,
    pool: Arc<ThreadPool>,
    checked: bool,
    prefers_quantisation: bool,
}

impl Cpu {
    pub fn new(options: &DeviceOptions) -> Result<Self> {
        let instruction_set = options.instruction_set.unwrap_or(InstructionSet::available()[0]);
        let level = instruction_set
            .level()
            .ok_or_else(|| Error::Device(format!("this CPU does not support {}", instruction_set.name())))?;
        let pool = ThreadPoolBuilder::new()
            .num_threads(options.threads.unwrap_or(0))
            .start_handler(|_| simd::flush_denormals())
            .build()
            .map_err(|cause| Error::ThreadSpawn(cause.to_string()))?;
        let full_precision =
            options.full_precision || std::env::var_os(FULL_PRECISION_VARIABLE).is_some_and(|value| value == "1");
        let prefers_quantisation =
            instruction_set == InstructionSet::Avx2 && simd::has_fast_integer_products() && !full_precision;
        Ok(Self { instruction_set, level, pool: Arc::new(pool), checked: options.checked, prefers_quantisation })
    }

    fn lower_graph(&self, graph: &Graph) -> LoweredGraph {
        LoweredGraph::new(graph, graph.allows_quantisation && self.instruction_set == InstructionSet::Avx2)
    }
}

impl Backend for Cpu {
    fn name(&self) -> String {
        "cpu".into()
    }

    fn description(&self) -> String {
        format!("{}, {}", self.instruction_set.name(), format_count(self.pool.current_num_threads(), "thread"))
    }

    fn uses_half_precision(&self) -> bool {
        false
    }

    fn prefers_quantisation(&self) -> bool {
        self.prefers_quantisation
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(free_memory())
    }

    fn estimate_memory(&self, graph: &Graph) -> u64 {
        let lowered = self.lower_graph(graph);
        let packings: HashSet<_> = lowered.steps.iter().flat_map(|step| &step.packings).collect();
        let packed: usize = packings.iter().map(|packing| packing.len() * size_of::<simd::ChannelVector>()).sum();
        (lowered.plan.bytes + packed + self.pool.current_num_threads() * SCRATCH_BYTES) as u64
    }

    fn open_session(&self, values: &[f32], trainable_count: usize) -> Result<Box<dyn Session>> {
        Ok(Box::new(CpuSession { cpu: self.clone(), parameters: Arc::new(Parameters::new(values, trainable_count)) }))
    }
}

pub(super) fn free_memory() -> u64 {
    let Ok(mut system) = sysinfo::System::new() else { return u64::MAX };
    system.refresh_memory();
    (system.available_memory() + system.free_swap()).min(super::cgroup::get_remaining_memory(&mut system))
}

struct CpuSession {
    cpu: Cpu,
    parameters: Arc<Parameters>,
}

impl CpuSession {
    fn with_buffer<T>(&self, buffer: ParameterBuffer, work: impl FnOnce(&mut [f32]) -> T) -> T {
        let optimiser_buffers = || lock(&self.parameters.optimiser_buffers);
        match buffer {
            ParameterBuffer::Values => work(Arc::make_mut(&mut lock(&self.parameters.values)).as_mut_slice()),
            ParameterBuffer::Gradients => work(&mut optimiser_buffers().gradients),
            ParameterBuffer::FirstMoments => work(&mut optimiser_buffers().first_moments),
            ParameterBuffer::SecondMoments => work(&mut optimiser_buffers().second_moments),
        }
    }
}

impl Session for CpuSession {
    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        Ok(Box::new(CpuProgram::new(&self.cpu, &self.parameters, graph)?))
    }

    fn read(&self, buffer: ParameterBuffer) -> Result<Vec<f32>> {
        Ok(self.with_buffer(buffer, |stored| stored.to_vec()))
    }

    fn write(&self, buffer: ParameterBuffer, values: &[f32]) -> Result<()> {
        self.with_buffer(buffer, |stored| stored.copy_from_slice(values));
        self.parameters.invalidate(0..if buffer == ParameterBuffer::Values { values.len() } else { 0 });
        Ok(())
    }

    fn import(&self, buffer: ParameterBuffer, offset: usize, source: ExternalBuffer) -> Result<()> {
        let range = offset..offset + source.get_element_count();
        source.read_host_values(|source| {
            self.with_buffer(buffer, |stored| {
                let (stored, is_values) = (&mut stored[range.clone()], buffer == ParameterBuffer::Values);
                // Comparing the values is much faster than repacking them.
                if is_values && bytemuck::cast_slice::<f32, u8>(stored) == bytemuck::cast_slice::<f32, u8>(source) {
                    return;
                }
                stored.copy_from_slice(source);
                if is_values {
                    self.parameters.invalidate(range);
                }
            })
        });
        Ok(())
    }

    fn export(&self, buffer: ParameterBuffer, offset: usize, destination: ExternalBuffer) -> Result<()> {
        let range = offset..offset + destination.get_element_count();
        self.with_buffer(buffer, |stored| destination.write_host_values(&stored[range]));
        Ok(())
    }
}
