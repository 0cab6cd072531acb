//! `train` as one rank of a data-parallel run. The Python package calls it under `torchrun`.

use std::ffi::OsString;

use clap::Parser;

use super::options::{DeviceArgs, HostArgs};
use super::output::Logger;
use super::{Command, report_result, train};
use crate::backend::{DeviceChoice, cuda};
use crate::train::{ProcessGroup, Topology};
use crate::{Error, Result};

/// Like [`run_command`](super::run_command), but accepts only `train`.
pub fn run_distributed_command(arguments: impl IntoIterator<Item = OsString>, group: &dyn ProcessGroup) -> u8 {
    report_result(match Command::parse_from(arguments) {
        Command::Train(args) => train::run(*args, Some(group)),
        _ => Err(Error::Usage("only train can run on several ranks".into())),
    })
}

/// Gives each rank on a machine its own GPU, counting from the requested one, and an equal fraction of the cores.
pub(super) fn select_rank_device(args: DeviceArgs, group: &dyn ProcessGroup, logger: Logger) -> Result<DeviceArgs> {
    const NO_NCCL: &str = "this PyTorch cannot use NCCL on a GPU; install a CUDA build of PyTorch";
    let Topology { local_rank, local_world_size, .. } = group.get_topology();
    let device = match args.device {
        DeviceChoice::Cpu => DeviceChoice::Cpu,
        DeviceChoice::Auto if cuda::count_candidate_devices() == 0 => DeviceChoice::Cpu,
        DeviceChoice::Auto if group.supports_cuda() => DeviceChoice::Cuda(local_rank),
        DeviceChoice::Auto => {
            logger.warn(format_args!("skipping a GPU: {NO_NCCL}"));
            DeviceChoice::Cpu
        }
        DeviceChoice::Cuda(first) if group.supports_cuda() => DeviceChoice::Cuda(first.saturating_add(local_rank)),
        DeviceChoice::Cuda(_) => return Err(Error::Device(NO_NCCL.into())),
    };
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = args.host.threads.or(Some((core_count / local_world_size).max(1)));
    Ok(DeviceArgs { device, host: HostArgs { threads, ..args.host } })
}
