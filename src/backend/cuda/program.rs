//! A compiled graph: its buffers, its CUDA graph, and the transfers around each run.

mod autotune;

use std::sync::Arc;

use bytemuck::Zeroable;
use rayon::prelude::*;

use self::autotune::{LaunchOptions, PendingAutotune};
use super::driver::{Address, DeviceMemory, Event, GraphExec, PinnedMemory, Stream};
use super::footprint::MemoryFootprint;
use super::lower::{Addresses, Lowered, RunState, Step, compute_input_offsets, split_passes};
use super::parameters::Parameters;
use super::{Gpu, schedule};
use crate::backend::{ExternalBuffer, ParameterBuffer, Program, StepParameters, StepResult, StepTime};
use crate::graph::{Graph, Id, Op};
use crate::sync::lock;
use crate::{Error, Result};

/// A device buffer with a pinned staging buffer of the same size, or an empty one if the host does not access it.
struct StagedBuffer {
    host: PinnedMemory,
    device: DeviceMemory,
}

impl StagedBuffer {
    fn new(gpu: &Gpu, bytes: usize, is_staged: bool) -> Result<Self> {
        Ok(Self { device: DeviceMemory::new(&gpu.context, bytes)?, host: allocate_staging(gpu, bytes, is_staged)? })
    }
}

fn allocate_staging(gpu: &Gpu, bytes: usize, is_staged: bool) -> Result<PinnedMemory> {
    PinnedMemory::new(&gpu.context, if is_staged { bytes } else { 0 })
}

/// A graph output in the arena, and its staging buffer as in [`StagedBuffer`].
struct Output {
    address: Address,
    bytes: usize,
    host: PinnedMemory,
}

pub struct CudaProgram {
    // The streams are declared first: dropping them waits for the work that uses the other fields.
    main: Stream,
    uploads: Stream,
    /// One for each pass.
    graph_execs: Vec<GraphExec>,
    steps: Vec<Step>,
    second_pass_start: Option<usize>,
    options: LaunchOptions,
    pending_autotune: Option<PendingAutotune>,
    buffers: Vec<DeviceMemory>,
    _tables: DeviceMemory,
    run: StagedBuffer,
    /// Double-buffered, so that an upload overlaps a run.
    inputs: [StagedBuffer; 2],
    /// Each input's offset and size.
    input_ranges: Vec<(usize, usize)>,
    outputs: Vec<Output>,
    is_staged: bool,
    latest_input_slot: Option<usize>,
    running_slot: Option<usize>,
    updates_weights: bool,
    computes_gradients: bool,
    parameters: Arc<Parameters>,
}

impl CudaProgram {
    pub fn new(parameters: &Arc<Parameters>, graph: &Graph) -> Result<Self> {
        let gpu = &parameters.gpu;
        let footprint = MemoryFootprint::new(gpu, graph);
        let sizing_pass = &footprint.sizing_pass;
        if sizing_pass.values_end > parameters.count_values(ParameterBuffer::Values)
            || sizing_pass.gradients_end > parameters.count_values(ParameterBuffer::Gradients)
        {
            return Err(Error::Usage("the graph references parameters beyond the session's vectors".into()));
        }
        let (buffers, buffer_addresses) = footprint.allocate(gpu)?;
        let tables = DeviceMemory::new(&gpu.context, sizing_pass.tables.len())?;
        let run = StagedBuffer::new(gpu, size_of::<RunState>() + graph.count_loss_terms() * size_of::<f32>(), true)?;
        let is_staged = !graph.has_external_io;
        let allocate_inputs = || StagedBuffer::new(gpu, footprint.input_bytes, is_staged);
        let inputs = [allocate_inputs()?, allocate_inputs()?];
        let size = |id: &Id| graph.buffer(*id).bytes(0);
        let output = |id: &Id| {
            Ok(Output {
                address: buffer_addresses[id.0],
                bytes: size(id),
                host: allocate_staging(gpu, size(id), is_staged)?,
            })
        };
        let outputs = graph.outputs.iter().map(output).collect::<Result<_>>()?;

        let (main, uploads) = (Stream::new(&gpu.context)?, Stream::new(&gpu.context)?);
        let mut packed = lock(&parameters.packed);
        packed.add(gpu, &main, parameters.get_buffer(ParameterBuffer::Values), &sizing_pass.matrices)?;
        let addresses = Addresses {
            buffers: &buffer_addresses,
            packed: &packed,
            parameters,
            tables: tables.get_address(),
            run: run.device.get_address(),
        };
        let Lowered { steps, second_pass_start, sizes, tables: table_bytes, .. } =
            Lowered::new(&gpu.target, graph, Some(addresses));
        assert!(
            sizes == sizing_pass.sizes && table_bytes.len() == sizing_pass.tables.len(),
            "the lowerings must agree"
        );
        main.write(&tables, &table_bytes)?;
        drop(packed);

        let (options, pending_autotune) = PendingAutotune::load(gpu, &steps);
        let computes_gradients = sizing_pass.gradients_end > 0;
        // Tuning repeats runs, which would accumulate into gradients that the graph does not zero.
        let pending_autotune =
            pending_autotune.filter(|_| !computes_gradients || graph.ops.contains(&Op::ZeroGradients));
        let graph_execs = capture_passes(gpu, split_passes(&steps, second_pass_start), &options, [&main, &uploads])?;
        Ok(Self {
            main,
            uploads,
            graph_execs,
            steps,
            second_pass_start,
            options,
            pending_autotune,
            computes_gradients,
            buffers,
            _tables: tables,
            run,
            inputs,
            input_ranges: compute_input_offsets(graph).into_iter().zip(graph.inputs.iter().map(size)).collect(),
            outputs,
            is_staged,
            latest_input_slot: graph.inputs.is_empty().then_some(0),
            running_slot: None,
            updates_weights: graph.ops.contains(&Op::Adam),
            parameters: parameters.clone(),
        })
    }

    fn capture_passes(&self, options: &LaunchOptions) -> Result<Vec<GraphExec>> {
        let passes = split_passes(&self.steps, self.second_pass_start);
        capture_passes(&self.parameters.gpu, passes, options, [&self.main, &self.uploads])
    }

    /// Enqueues the pass at `index` of `graph_execs`, with its transfers.
    fn enqueue_pass(&mut self, index: usize, step_parameters: &StepParameters, skip_update: bool) -> Result<()> {
        self.pending_autotune.iter_mut().for_each(PendingAutotune::record_run_start);
        self.enqueue_prologue(step_parameters, skip_update)?;
        if index == 0 && self.parameters.gpu.checked {
            self.fill_buffers_with_nan()?;
        }
        // SAFETY: the program owns all memory that the graph uses.
        unsafe { self.main.launch_graph(&self.graph_execs[index]) }?;
        self.enqueue_epilogue(index + 1 == self.graph_execs.len())
    }

    /// Enqueues the transfers that precede the kernels. With `skip_update`, the run changes no parameter.
    fn enqueue_prologue(&mut self, step_parameters: &StepParameters, skip_update: bool) -> Result<()> {
        let slot = self.latest_input_slot.ok_or_else(|| Error::Usage("a run needs an upload first".into()))?;
        if self.running_slot.replace(slot).is_some() {
            self.main.synchronize()?;
        }
        let (inputs, not_finite) = (self.inputs[slot].device.get_address(), skip_update.into());
        let run = RunState { step_parameters: *step_parameters, inputs, not_finite, ..RunState::zeroed() };
        self.run.host[..size_of::<RunState>()].copy_from_slice(bytemuck::bytes_of(&run));
        // SAFETY: both buffers have the same size, and the host's is next accessed after `main` is synchronised.
        unsafe { self.main.start_upload(self.run.device.get_address(), &self.run.host) }?;
        self.main.wait_for_event(&self.uploads.record_event()?)
    }

    fn fill_buffers_with_nan(&self) -> Result<()> {
        // SAFETY: the program owns the buffers. All ones is NaN in fp16 and in fp32.
        self.buffers.iter().try_for_each(|buffer| unsafe { self.main.fill(buffer, 0xff) })
    }

    /// Enqueues the weight repacking and the downloads that follow the kernels.
    fn enqueue_epilogue(&mut self, is_last_pass: bool) -> Result<()> {
        if self.updates_weights && is_last_pass {
            // Not in the CUDA graph, since programs compiled later may add weights to pack.
            self.parameters.repack(&self.main, self.parameters.count_values(ParameterBuffer::Gradients))?;
        }
        let run = (self.run.device.get_address(), &mut self.run.host);
        for (address, host) in self.outputs.iter_mut().map(|output| (output.address, &mut output.host)).chain([run]) {
            // SAFETY: none is larger than its buffer, and each is next accessed after `main` is synchronised.
            unsafe { self.main.start_download(host, address) }?;
        }
        Ok(())
    }

    fn wait_for_run(&mut self) -> Result<()> {
        self.running_slot.take().ok_or_else(|| Error::Usage("no run has been started".into()))?;
        self.main.synchronize()
    }
}

fn capture_passes(
    gpu: &Gpu,
    passes: Vec<&[Step]>,
    options: &LaunchOptions,
    streams: [&Stream; 2],
) -> Result<Vec<GraphExec>> {
    passes.into_iter().map(|steps| capture_steps(gpu, steps, options, streams)).collect()
}

/// The upload stream serves as the side stream during the capture.
fn capture_steps(gpu: &Gpu, steps: &[Step], options: &LaunchOptions, [main, side]: [&Stream; 2]) -> Result<GraphExec> {
    let launches = steps.iter().map(|step| options.select_launch(step));
    let launches: Vec<_> =
        launches.map(|launch| Ok((gpu.kernels.find(launch.kernel)?, launch))).collect::<Result<_>>()?;
    let use_pdl = !(gpu.target.tuning.no_pdl || options.disable_pdl);
    let side = (!options.single_stream).then_some(side);
    // SAFETY: the program allocated the sizes that the steps need, and owns that memory and the kernels.
    main.capture_graph(|| unsafe { schedule::enqueue_steps(steps, &launches, main, side, use_pdl) })
}

/// One core copies at a fraction of the speed of PCIe, so a large copy that the GPU waits for uses several.
fn copy_bytes(destination: &mut [u8], source: &[u8], is_gpu_idle: bool) {
    const CHUNK_BYTES: usize = 1 << 19;
    // A waiting rayon worker could steal a job that needs the memory permit that this run holds.
    if !is_gpu_idle || source.len() <= 2 * CHUNK_BYTES || rayon::current_thread_index().is_some() {
        return destination.copy_from_slice(source);
    }
    let chunks = destination.par_chunks_mut(CHUNK_BYTES).zip(source.par_chunks(CHUNK_BYTES));
    chunks.for_each(|(destination, source)| destination.copy_from_slice(source));
}

impl Program for CudaProgram {
    fn upload(&mut self, inputs: &[&[u8]]) -> Result<()> {
        if !inputs.iter().map(|input| input.len()).eq(self.input_ranges.iter().map(|range| range.1)) {
            return Err(Error::Usage("the inputs do not have the graph's sizes".into()));
        }
        let slot = self.running_slot.map_or(0, |running_slot| 1 - running_slot);
        self.uploads.synchronize()?;
        let StagedBuffer { host, device } = &mut self.inputs[slot];
        for (input, &(offset, _)) in inputs.iter().zip(&self.input_ranges) {
            // Chunked, so that each transfer overlaps the staging of the next chunk.
            const UPLOAD_CHUNK_BYTES: usize = 1 << 22;
            for (chunk, start) in input.chunks(UPLOAD_CHUNK_BYTES).zip((offset..).step_by(UPLOAD_CHUNK_BYTES)) {
                let staged = &mut host[start..start + chunk.len()];
                copy_bytes(staged, chunk, self.running_slot.is_none());
                // SAFETY: both buffers have the same size. No run reads this slot, and the next upload waits first.
                unsafe { self.uploads.start_upload(device.get_address() + start as u64, staged) }?;
            }
        }
        self.latest_input_slot = Some(slot);
        Ok(())
    }

    fn start(&mut self, step_parameters: &StepParameters) -> Result<()> {
        self.autotune_if_due(step_parameters)?;
        self.enqueue_pass(0, step_parameters, false)
    }

    fn resume(&mut self, step_parameters: &StepParameters, not_finite: bool) -> Result<()> {
        self.enqueue_pass(1, step_parameters, not_finite)
    }

    fn import_input(&mut self, index: usize, source: ExternalBuffer) -> Result<()> {
        let (offset, bytes) = self.input_ranges[index];
        source.check_byte_count(bytes)?;
        let slot = *self.latest_input_slot.get_or_insert(0);
        // SAFETY: the range is that of the input, and only kernels that are ordered with `main` read it.
        unsafe { self.main.import(self.inputs[slot].device.get_address() + offset as u64, source) }
    }

    fn export_output(&mut self, index: usize, destination: ExternalBuffer) -> Result<()> {
        let Output { address, bytes, .. } = self.outputs[index];
        destination.check_byte_count(bytes)?;
        // SAFETY: the range is that of the output, and only kernels that are ordered with `main` write it.
        unsafe { self.main.export(destination, address) }
    }

    fn synchronize(&mut self) -> Result<()> {
        self.main.synchronize()
    }

    fn finish(&mut self, outputs: &mut [&mut [u8]]) -> Result<StepResult> {
        self.wait_for_run()?;
        let staged_outputs = if self.is_staged { &self.outputs[..] } else { &[] };
        if !outputs.iter().map(|output| output.len()).eq(staged_outputs.iter().map(|output| output.bytes)) {
            return Err(Error::Usage("the outputs do not have the graph's sizes".into()));
        }
        for (output, Output { host, .. }) in outputs.iter_mut().zip(staged_outputs) {
            copy_bytes(output, host, true);
        }
        let (run, losses) = self.run.host.split_at(size_of::<RunState>());
        let RunState { not_finite, gradient_norm, .. } = bytemuck::pod_read_unaligned(run);
        self.pending_autotune.iter_mut().for_each(|pending| pending.record_run_end(not_finite != 0));
        Ok(StepResult { losses: bytemuck::pod_collect_to_vec(losses), gradient_norm, not_finite: not_finite != 0 })
    }

    fn profile(&mut self, step_parameters: &StepParameters) -> Result<Vec<StepTime>> {
        self.autotune_if_due(step_parameters)?;
        self.enqueue_prologue(step_parameters, false)?;
        if self.parameters.gpu.checked {
            self.fill_buffers_with_nan()?;
        }
        let mut events = vec![self.main.record_event()?];
        for launch in self.steps.iter().map(|step| self.options.select_launch(step)) {
            let function = self.parameters.gpu.kernels.find(launch.kernel)?;
            // SAFETY: as in `capture_steps`. Serial order satisfies every dependency between the streams.
            unsafe { self.main.launch(function, launch, false) }?;
            events.push(self.main.record_event()?);
        }
        self.enqueue_epilogue(true)?;
        self.wait_for_run()?;
        let time = |(step, [start, end]): (&Step, &[Event; 2])| {
            let kernel = self.options.select_launch(step).kernel.1.into();
            Ok(StepTime { kernel, seconds: end.get_seconds_since(start)?, cost: step.cost })
        };
        self.steps.iter().zip(events.array_windows()).map(time).collect()
    }
}
