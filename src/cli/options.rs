//! Options that several subcommands share.

use std::path::PathBuf;

use crate::Result;
use crate::backend::cuda::LaunchMode;
use crate::backend::{Device, DeviceChoice, DeviceOptions};
use crate::infer::{Dehazer, Options};
use crate::model::{MAX_STAGES, Weights};
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;

use super::output::Logger;

const MAX_THREADS: u64 = 1024;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    #[command(flatten)]
    pub host: HostArgs,
}

#[derive(clap::Args, Clone, Copy)]
pub struct HostArgs {
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_THREADS))]
    pub threads: Option<usize>,
    /// A memory limit, such as 2GB [default: the free memory]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<ByteSize>,
}

impl HostArgs {
    /// Under `--memory`, makes the allocator return freed image buffers to the operating system.
    pub fn limit_buffer_retention(self) {
        if self.memory.is_some() {
            super::allocator::disable_buffer_retention();
        }
    }

    pub fn to_options(self) -> DeviceOptions {
        let memory = self.memory.map(|size| size.as_u64());
        DeviceOptions { threads: self.threads, memory, ..DeviceOptions::default() }
    }

    /// Applies `--threads` to rayon's global pool, which runs the work outside the network.
    pub fn limit_threads(self) {
        // This fails only if the pool is already initialised.
        rayon::ThreadPoolBuilder::new().num_threads(self.threads.unwrap_or(0)).build_global().ok();
    }
}

impl DeviceArgs {
    pub fn to_options(&self) -> DeviceOptions {
        DeviceOptions { choice: self.device, ..self.host.to_options() }
    }

    /// Opens the device, verified for training, and reports it.
    pub fn open_for_training(&self, logger: Logger) -> Result<Device> {
        self.host.limit_threads();
        Device::open_for_training(&self.to_options()).inspect(|device| report_device(device, logger))
    }

    /// Opens a dehazer that reports each device that it selects.
    pub fn open_dehazer(&self, weights: &Weights, options: Options, logger: Logger) -> Result<Dehazer> {
        self.host.limit_threads();
        let observer = Box::new(move |device: &Device| report_device(device, logger));
        Dehazer::open_with_observer(&self.to_options(), weights, options, observer)
            .inspect(|_| report_model(weights, options, logger))
    }
}

fn report_device(device: &Device, logger: Logger) {
    if let Some(reason) = device.passed_over() {
        logger.warn(format_args!("skipping a GPU: {reason}"));
    }
    if let Some(reason) = device.get_serial_mode_reason() {
        let (name, mode) = (device.name(), LaunchMode::Serial);
        logger.warn(format_args!("{name} runs {mode}, since it failed verification with them: {reason}"));
    }
    logger.info(format_args!("device: {} ({})", device.name(), device.description()));
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A .safetensors file or a PyTorch checkpoint [default: the built-in model]
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// The number of stages, each of which applies the network once [default: the file's value, else 3]
    #[arg(long, value_name = "K", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_STAGES as u64))]
    pub stages: Option<usize>,
    /// The shorter side at which the network runs [default: the file's value, else full resolution]
    #[arg(long, value_name = "PIXELS", value_parser = create_working_size_parser())]
    pub working_size: Option<usize>,
    /// Brighten the network's copy of an underexposed image [default: the file's value, else false]
    #[arg(long, value_name = "BOOL")]
    pub normalise_exposure: Option<bool>,
}

impl ModelArgs {
    /// Loads the weights, and overrides their settings with those on the command line.
    pub fn load(&self) -> Result<Weights> {
        self.load_without_default_stages()
            .map(|weights| Weights { stages: Some(weights.resolve_stages(None)), ..weights })
    }

    /// Like [`ModelArgs::load`], but `stages` is `None` if neither the file nor the command line gives it.
    pub fn load_without_default_stages(&self) -> Result<Weights> {
        let weights = self.weights.as_deref().map_or_else(Weights::built_in, Weights::resolve)?;
        let working_size = self.working_size.or(weights.working_size);
        let normalise_exposure = self.normalise_exposure.unwrap_or(weights.normalise_exposure);
        Ok(Weights { stages: self.stages.or(weights.stages), working_size, normalise_exposure, ..weights })
    }
}

pub fn create_working_size_parser() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=Weights::MAX_WORKING_SIZE as u64)
}

/// Reports the stage count and resolution in use, and warns if the resolution may not be that of training.
fn report_model(weights: &Weights, options: Options, logger: Logger) {
    let resolution = match weights.working_size {
        Some(size) if !options.full_resolution => format!("working size {size}"),
        _ => "full resolution".into(),
    };
    logger.info(format_args!("model: K = {}, {resolution}", weights.resolve_stages(None)));
    match weights.working_size {
        Some(size) if options.full_resolution => logger.warn(format_args!(
            "the model's working size is {size}, and it is less accurate on larger images with --full-resolution"
        )),
        // Every training run records an origin, so these weights have passed through another program.
        None if weights.origin.is_empty() && !options.full_resolution => logger.warn(
            "the weights record no working size, so they run at full resolution; pass --working-size if they were \
             trained at one (96 for the built-in model), or else --full-resolution",
        ),
        _ => {}
    }
}
