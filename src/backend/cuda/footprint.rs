//! The device memory plan of a graph, and its allocation.

use super::driver::{Address, DeviceMemory};
use super::lower::{Lowered, compute_input_offsets, split_passes};
use super::weights::WeightMatrix;
use super::{Gpu, schedule};
use crate::Result;
use crate::graph::{Graph, Id, MemoryPlan};

/// A graph's device memory requirements, from the sizing pass.
pub struct MemoryFootprint {
    pub sizing_pass: Lowered,
    plan: MemoryPlan,
    pub input_bytes: usize,
    checked: bool,
}

impl MemoryFootprint {
    pub fn new(gpu: &Gpu, graph: &Graph) -> Self {
        let sizing_pass = Lowered::new(&gpu.target, graph, None);
        let passes = split_passes(&sizing_pass.steps, sizing_pass.second_pass_start);
        let mut accesses: Vec<_> = passes.into_iter().flat_map(schedule::compute_live_accesses).collect();
        accesses.last_mut().expect("the run's end is listed").reads.extend(&graph.outputs);
        let plan = MemoryPlan::new(&sizing_pass.sizes, &accesses);
        Self { sizing_pass, plan, input_bytes: compute_input_offsets(graph)[graph.inputs.len()], checked: gpu.checked }
    }

    /// The size of each buffer, or `None` if the plan does not allocate it.
    fn get_allocated_sizes(&self) -> impl Iterator<Item = Option<usize>> {
        self.sizing_pass.sizes.iter().enumerate().map(|(index, &bytes)| self.plan.offset(Id(index)).map(|_| bytes))
    }

    pub fn count_bytes(&self) -> usize {
        let buffers = if self.checked { self.get_allocated_sizes().flatten().sum() } else { self.plan.bytes };
        let weights: usize = self.sizing_pass.matrices.iter().map(WeightMatrix::count_bytes).sum();
        buffers + weights + 2 * self.input_bytes + self.sizing_pass.tables.len()
    }

    /// The allocations, and each buffer's address.
    pub fn allocate(&self, gpu: &Gpu) -> Result<(Vec<DeviceMemory>, Vec<Address>)> {
        if self.checked {
            let allocations = self
                .get_allocated_sizes()
                .map(|bytes| bytes.map(|bytes| DeviceMemory::new(&gpu.context, bytes)).transpose());
            let allocations: Vec<_> = allocations.collect::<Result<_>>()?;
            let addresses =
                allocations.iter().map(|memory| memory.as_ref().map_or(0, DeviceMemory::get_address)).collect();
            return Ok((allocations.into_iter().flatten().collect(), addresses));
        }
        let arena = DeviceMemory::new(&gpu.context, self.plan.bytes)?;
        let address = |index| self.plan.offset(Id(index)).map_or(0, |offset| arena.get_address() + offset as u64);
        let addresses = (0..self.sizing_pass.sizes.len()).map(address).collect();
        Ok((vec![arena], addresses))
    }
}
