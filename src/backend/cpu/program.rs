//! A compiled graph on the CPU. `start` executes it synchronously.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rayon::prelude::*;

use super::Cpu;
use super::adam::OptimiserBuffers;
use super::execute::{Executor, StepViews};
use super::lower::{Kernel, LoweredGraph};
use super::memory::Memory;
use super::parameters::{PackedWeightsEntry, Parameters};
use super::spin_wait::run_with_spinning_workers;
use crate::Result;
use crate::backend::{ExternalBuffer, Program, StepParameters, StepResult, StepTime};
use crate::graph::{Access, Graph, Op};
use crate::sync::lock;

pub struct CpuProgram {
    cpu: Cpu,
    parameters: Arc<Parameters>,
    graph: Graph,
    lowered: LoweredGraph,
    /// The packed weights of each step.
    entries: Vec<Vec<Arc<PackedWeightsEntry>>>,
    memory: Memory,
    result: StepResult,
}

impl CpuProgram {
    pub fn new(cpu: &Cpu, parameters: &Arc<Parameters>, graph: &Graph) -> Result<Self> {
        let lowered = cpu.lower_graph(graph);
        let entries = lowered
            .steps
            .iter()
            .map(|step| step.packings.iter().map(|packing| parameters.get_entry(packing)).collect())
            .collect();
        let memory = Memory::new(&lowered, cpu.checked)?;
        Ok(Self {
            cpu: cpu.clone(),
            parameters: parameters.clone(),
            graph: graph.clone(),
            lowered,
            entries,
            memory,
            result: StepResult::default(),
        })
    }

    /// The index of the second pass's first step, which is the step count if the graph has one pass.
    fn find_second_pass(&self) -> usize {
        let steps = &self.lowered.steps;
        steps.iter().position(|step| matches!(step.kernel, Kernel::Unfused(Op::Suspend))).unwrap_or(steps.len())
    }

    /// Runs the steps in `step_range`, and returns durations in seconds: weight packing first, then each step.
    fn execute(&mut self, step_range: Range<usize>, step_parameters: &StepParameters, not_finite: bool) -> Vec<f64> {
        let Self { cpu, parameters, graph, lowered, entries, memory, .. } = self;
        let (steps, entries) = (&lowered.steps[step_range.clone()], &entries[step_range]);
        let has_op =
            |predicate: fn(&Op) -> bool| steps.iter().flat_map(|step| &graph.ops[step.ops.clone()]).any(predicate);
        let updates_weights = has_op(|op| matches!(op, Op::Adam | Op::UpdateEigenbases { .. }));
        let updates_parameters = updates_weights || has_op(|op| matches!(op, Op::UpdateRunningStatistics { .. }));
        let uses_optimiser_buffers = updates_weights || has_op(|op| *op == Op::ZeroGradients);
        let mut executor = Executor {
            level: cpu.level,
            step_parameters,
            // Move the `Arc` instead of cloning it, so that Adam updates the values in place.
            values: if updates_parameters {
                std::mem::take(&mut *lock(&parameters.values))
            } else {
                lock(&parameters.values).clone()
            },
            optimiser_buffers: if uses_optimiser_buffers {
                std::mem::take(&mut *lock(&parameters.optimiser_buffers))
            } else {
                OptimiserBuffers::default()
            },
            result: StepResult { losses: vec![0.0; graph.count_loss_terms()], not_finite, ..StepResult::default() },
        };
        let run_steps = || {
            let mut interval_start = Instant::now();
            let mut measure_interval =
                || std::mem::replace(&mut interval_start, Instant::now()).elapsed().as_secs_f64();
            let mut stale: Vec<_> = entries.iter().flatten().filter(|entry| !entry.is_up_to_date()).collect();
            stale.sort_by_key(|entry| Arc::as_ptr(entry));
            stale.dedup_by_key(|entry| Arc::as_ptr(entry));
            stale
                .par_iter()
                .with_max_len(1)
                .for_each(|entry| drop(entry.get_or_repack(executor.level, &executor.values)));
            let mut seconds = vec![measure_interval()];
            for (step, entries) in steps.iter().zip(entries) {
                let packed: Vec<_> =
                    entries.iter().map(|entry| entry.get_or_repack(executor.level, &executor.values)).collect();
                executor.run_step(
                    &step.kernel,
                    &packed,
                    StepViews { graph, memory: memory.borrow_step_buffers(lowered, &step.access) },
                );
                seconds.push(measure_interval());
            }
            seconds
        };
        let seconds = cpu.pool.install(|| run_with_spinning_workers(run_steps));
        if updates_parameters {
            *lock(&parameters.values) = executor.values;
        }
        if updates_weights {
            parameters.invalidate(0..graph.trainable_count);
        }
        if uses_optimiser_buffers {
            *lock(&parameters.optimiser_buffers) = executor.optimiser_buffers;
        }
        self.result = executor.result;
        seconds
    }
}

impl Program for CpuProgram {
    fn upload(&mut self, inputs: &[&[u8]]) -> Result<()> {
        assert_eq!(inputs.len(), self.graph.inputs.len());
        let mut step_buffers = self
            .memory
            .borrow_step_buffers(&self.lowered, &Access { reads: Vec::new(), writes: self.graph.inputs.clone() });
        self.graph.inputs.iter().zip(inputs).for_each(|(&id, bytes)| step_buffers.write(id).copy_from_slice(bytes));
        Ok(())
    }

    fn start(&mut self, step_parameters: &StepParameters) -> Result<()> {
        self.execute(0..self.find_second_pass(), step_parameters, false);
        Ok(())
    }

    fn resume(&mut self, step_parameters: &StepParameters, not_finite: bool) -> Result<()> {
        self.execute(self.find_second_pass()..self.lowered.steps.len(), step_parameters, not_finite);
        Ok(())
    }

    fn import_input(&mut self, index: usize, source: ExternalBuffer) -> Result<()> {
        let id = self.graph.inputs[index];
        source.check_byte_count(self.lowered.sizes[id.0])?;
        let access = Access { reads: Vec::new(), writes: vec![id] };
        let input = self.memory.borrow_step_buffers(&self.lowered, &access).write(id);
        source.read_host_values(|source| input.copy_from_slice(source));
        Ok(())
    }

    fn export_output(&mut self, index: usize, destination: ExternalBuffer) -> Result<()> {
        let id = self.graph.outputs[index];
        destination.check_byte_count(self.lowered.sizes[id.0])?;
        let access = Access { reads: vec![id], writes: Vec::new() };
        let output = self.memory.borrow_step_buffers(&self.lowered, &access).read(id);
        destination.write_host_values(output);
        Ok(())
    }

    fn finish(&mut self, outputs: &mut [&mut [u8]]) -> Result<StepResult> {
        assert_eq!(outputs.len(), if self.graph.has_external_io { 0 } else { self.graph.outputs.len() });
        let step_buffers = self
            .memory
            .borrow_step_buffers(&self.lowered, &Access { reads: self.graph.outputs.clone(), writes: Vec::new() });
        self.graph.outputs.iter().zip(outputs).for_each(|(&id, bytes)| bytes.copy_from_slice(step_buffers.read(id)));
        Ok(self.result.clone())
    }

    fn profile(&mut self, step_parameters: &StepParameters) -> Result<Vec<StepTime>> {
        let seconds = self.execute(0..self.lowered.steps.len(), step_parameters, false);
        let costs = self.graph.compute_costs(size_of::<f32>());
        let steps =
            self.lowered.steps.iter().map(|step| (step.kernel.name(), costs[step.ops.clone()].iter().copied().sum()));
        let steps = [("weight packing".to_owned(), Default::default())].into_iter().chain(steps);
        Ok(steps.zip(seconds).map(|((kernel, cost), seconds)| StepTime { kernel, seconds, cost }).collect())
    }
}
