//! The CUDA implementation of [`Session`].

use std::sync::Arc;

use super::Gpu;
use super::driver::Address;
use super::parameters::Parameters;
use super::program::CudaProgram;
use crate::Result;
use crate::backend::{ExternalBuffer, ParameterBuffer, Program, Session};
use crate::graph::Graph;
use crate::sync::lock;

pub struct CudaSession(Arc<Parameters>);

impl CudaSession {
    pub fn new(gpu: &Gpu, values: &[f32], trainable_count: usize) -> Result<Self> {
        let session = Self(Arc::new(Parameters::new(gpu, values.len(), trainable_count)?));
        session.write(ParameterBuffer::Values, values)?;
        Ok(session)
    }

    /// The address of element `offset` of `buffer`. Panics unless a range of the size of `external` starts there.
    fn get_range_address(&self, buffer: ParameterBuffer, offset: usize, external: ExternalBuffer) -> Address {
        assert!(offset + external.get_element_count() <= self.0.count_values(buffer));
        self.0.get_buffer(buffer).get_address() + (offset * size_of::<f32>()) as u64
    }
}

impl Session for CudaSession {
    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        Ok(Box::new(CudaProgram::new(&self.0, graph)?))
    }

    fn read(&self, buffer: ParameterBuffer) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.0.count_values(buffer)];
        lock(&self.0.stream).read(bytemuck::cast_slice_mut(&mut values), self.0.get_buffer(buffer))?;
        Ok(values)
    }

    fn write(&self, buffer: ParameterBuffer, values: &[f32]) -> Result<()> {
        let stream = lock(&self.0.stream);
        stream.write(self.0.get_buffer(buffer), bytemuck::cast_slice(values))?;
        if buffer == ParameterBuffer::Values {
            self.0.repack(&stream, values.len())?;
        }
        stream.synchronize()
    }

    fn import(&self, buffer: ParameterBuffer, offset: usize, source: ExternalBuffer) -> Result<()> {
        let stream = lock(&self.0.stream);
        // SAFETY: the range is within the vector, and no pass is running.
        unsafe { stream.import(self.get_range_address(buffer, offset, source), source) }?;
        if buffer == ParameterBuffer::Values {
            self.0.repack(&stream, offset + source.get_element_count())?;
        }
        stream.synchronize()
    }

    fn export(&self, buffer: ParameterBuffer, offset: usize, destination: ExternalBuffer) -> Result<()> {
        // SAFETY: the range is within the vector, and no pass is running.
        unsafe { lock(&self.0.stream).export(destination, self.get_range_address(buffer, offset, destination)) }
    }
}
