//! Adapts the process group of `tnet_engine/distributed.py` to the trainer.

use std::ffi::OsString;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use tnet_engine::backend::{Device, ExternalBuffer};
use tnet_engine::train::{ProcessGroup, Topology};
use tnet_engine::{Error, Result};

use crate::autograd::TensorHandle;

struct PythonProcessGroup {
    group: Py<PyAny>,
    topology: Topology,
    supports_cuda: bool,
}

impl PythonProcessGroup {
    fn call_method<T>(&self, name: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<T>
    where
        T: for<'py> FromPyObjectOwned<'py>,
    {
        Python::attach(|py| {
            let result = self.group.bind(py).call_method1(name, arguments);
            let value = result.and_then(|value| value.extract().map_err(Into::into));
            value.map_err(|cause| Error::Failed(format!("rank {}: {name} failed: {cause}", self.topology.rank)))
        })
    }
}

impl ProcessGroup for PythonProcessGroup {
    fn get_topology(&self) -> Topology {
        self.topology
    }

    fn supports_cuda(&self) -> bool {
        self.supports_cuda
    }

    fn broadcast(&self, message: &[u8]) -> Result<Vec<u8>> {
        self.call_method("broadcast", (message,))
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.call_method("all_gather", (message,))
    }

    fn allocate_buffer(&self, device: &Device, element_count: usize) -> Result<ExternalBuffer> {
        self.call_method("allocate_buffer", (device.name(), element_count)).map(TensorHandle::to_buffer)
    }

    fn all_reduce(&self, scalars: &mut [f32]) -> Result<()> {
        scalars.copy_from_slice(&self.call_method::<Vec<f32>>("all_reduce", (scalars.to_vec(),))?);
        Ok(())
    }
}

/// Runs the `train` command line `arguments` as one rank of `group`, and returns the exit status.
#[pyfunction]
pub fn run_distributed_command(arguments: Vec<OsString>, group: Bound<'_, PyAny>) -> PyResult<u8> {
    let (rank, world_size, local_rank, local_world_size) = group.getattr("topology")?.extract()?;
    let (py, supports_cuda) = (group.py(), group.getattr("supports_cuda")?.extract()?);
    let topology = Topology { rank, world_size, local_rank, local_world_size };
    let group = PythonProcessGroup { group: group.unbind(), topology, supports_cuda };
    Ok(py.detach(|| tnet_engine::cli::run_distributed_command(arguments, &group)))
}
