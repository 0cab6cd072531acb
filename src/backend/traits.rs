//! The traits that a back end implements.
//!
//! A [`Backend`] opens a [`Session`], which owns one parameter vector. A session compiles graphs into [`Program`]s,
//! each of which allocates all its memory at compile time.

use super::{ExternalBuffer, StepParameters};
use crate::Result;
use crate::graph::{Cost, Graph};

pub trait Backend: Send + Sync {
    /// The device identifier: `cpu` or `cuda:0`.
    fn name(&self) -> String;
    /// A human-readable description of the hardware.
    fn description(&self) -> String;
    /// Whether activations are stored in fp16, which requires loss scaling and can overflow.
    fn uses_half_precision(&self) -> bool;
    /// Whether inference is faster with [`Graph::allows_quantisation`], and the device's options permit that.
    fn prefers_quantisation(&self) -> bool {
        false
    }
    /// The number of bytes currently available for allocation.
    fn free_memory(&self) -> Result<u64>;
    /// The number of bytes that compiling `graph` would allocate.
    fn estimate_memory(&self, graph: &Graph) -> u64;
    /// Copies `values` to the device, and allocates zeroed gradients and Adam moments for the first `trainable_count`.
    fn open_session(&self, values: &[f32], trainable_count: usize) -> Result<Box<dyn Session>>;
}

/// The fp32 vectors that a session holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParameterBuffer {
    Values,
    /// Scaled by the loss scale.
    Gradients,
    FirstMoments,
    SecondMoments,
}

/// Programs that only read the parameters may run concurrently, from different threads.
pub trait Session: Send + Sync {
    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>>;
    /// Call between runs.
    fn read(&self, buffer: ParameterBuffer) -> Result<Vec<f32>>;
    /// Replaces a whole vector. Call between runs.
    fn write(&self, buffer: ParameterBuffer, values: &[f32]) -> Result<()>;
    /// Replaces the elements of a vector from `offset` on with `source`, which must fit. Call between passes.
    fn import(&self, buffer: ParameterBuffer, offset: usize, source: ExternalBuffer) -> Result<()>;
    /// Fills `destination` with the elements of a vector from `offset` on, which must suffice. Call between passes.
    fn export(&self, buffer: ParameterBuffer, offset: usize, destination: ExternalBuffer) -> Result<()>;
}

/// A run is `upload`, `start`, `finish`. The next run's `upload` may be called between `start` and `finish`, so that a
/// GPU overlaps the copy with computation. Without a new upload, the previous inputs are reused.
///
/// If the graph has an [`Op::Suspend`](crate::graph::Op::Suspend), that is the first pass, and the second is `resume`,
/// `finish`. A graph with [`Graph::has_external_io`] uses `import_input` and `export_output` between passes, instead of
/// `upload` and the `outputs` of `finish`.
pub trait Program: Send {
    /// Copies one byte slice per graph input to the device.
    fn upload(&mut self, inputs: &[&[u8]]) -> Result<()>;
    fn start(&mut self, step_parameters: &StepParameters) -> Result<()>;
    /// Starts the second pass. With `not_finite`, the run is marked as not finite, and so updates no parameter.
    fn resume(&mut self, step_parameters: &StepParameters, not_finite: bool) -> Result<()>;
    /// Copies `source` to the graph input at `index`.
    fn import_input(&mut self, index: usize, source: ExternalBuffer) -> Result<()>;
    /// Copies the graph output at `index` to `destination`.
    fn export_output(&mut self, index: usize, destination: ExternalBuffer) -> Result<()>;
    /// Blocks until the started run has updated the session, so that another program may start. `finish` must still be
    /// called, possibly from another thread.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }
    /// Blocks until the run completes, and copies each graph output to `outputs`.
    fn finish(&mut self, outputs: &mut [&mut [u8]]) -> Result<StepResult>;
    /// Runs once on the most recent inputs, timing each step.
    fn profile(&mut self, step_parameters: &StepParameters) -> Result<Vec<StepTime>>;

    fn run(
        &mut self,
        inputs: &[&[u8]],
        step_parameters: &StepParameters,
        outputs: &mut [&mut [u8]],
    ) -> Result<StepResult> {
        self.upload(inputs)?;
        self.start(step_parameters)?;
        self.finish(outputs)
    }
}

/// The scalar results of a run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepResult {
    /// The value of each [`Op::Loss`](crate::graph::Op::Loss), indexed by slot, without loss scaling.
    pub losses: Vec<f32>,
    /// From [`Op::GradientNorm`](crate::graph::Op::GradientNorm), else 0.
    pub gradient_norm: f32,
    /// A value overflowed or was NaN. The outputs are invalid, and no parameter was updated.
    pub not_finite: bool,
}

/// The duration and cost of one kernel in a profile.
#[derive(Clone, Debug)]
pub struct StepTime {
    pub kernel: String,
    pub seconds: f64,
    pub cost: Cost,
}
