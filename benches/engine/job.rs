//! A complete inference pass or training step, from host pixels to host pixels.

use std::path::PathBuf;

use serde::Deserialize;
use tnet_engine::backend::cpu::InstructionSet;
use tnet_engine::backend::{Device, DeviceOptions};
use tnet_engine::graph::{BackwardOptions, Graph, Sample};
use tnet_engine::infer::Network;
use tnet_engine::model::*;
use tnet_engine::optim::Optimiser;
use tnet_engine::random::Random;
use tnet_engine::train::Trainer;
use tnet_engine::{Error, Result};

/// Small, so that timed steps barely change the weights.
const LEARNING_RATE: f64 = 1e-5;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    #[default]
    Infer,
    Step,
    /// A step with the perceptual loss.
    Paper,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Job {
    pub workload: Workload,
    pub batch_size: usize,
    pub width: usize,
    pub height: usize,
    pub stages: usize,
    pub weight_decay: f64,
    pub device: String,
    pub threads: Option<usize>,
    pub avx2: bool,
    pub full_precision: bool,
    /// Accept the CUDA driver emulator, whose timings are not measurements.
    pub dry_run: bool,
    /// Receives the files that the baselines read.
    pub directory: PathBuf,
}

/// Seeded, with the variance of trained filters, so that no download is needed.
pub fn create_vgg() -> Vgg {
    Vgg { values: Vgg::build_layout().initialise_parameters(0).iter().map(|value| value * 6f32.sqrt()).collect() }
}

pub fn generate_noise(seed: u64, count: usize) -> Vec<u8> {
    let random = Random::new(&[seed]);
    (0..count as u64).map(|index| random.get_bits_at(index) as u8).collect()
}

pub fn is_emulator(device: &Device) -> bool {
    device.description().contains("Emulated")
}

impl Job {
    pub fn new(workload: Workload, [batch_size, width, height]: [usize; 3]) -> Self {
        Self { workload, batch_size, width, height, stages: Weights::DEFAULT_STAGES, ..Self::default() }
    }

    /// Initial weights of the default variant. Their values do not affect the timings.
    pub fn create_weights(&self) -> Weights {
        Weights { stages: Some(self.stages), ..Weights::initialise(Variant::default(), Initialisation::Identity, 0) }
    }

    pub fn format_name(&self) -> String {
        let Self { batch_size, width, height, .. } = self;
        match self.workload {
            Workload::Infer => format!("infer {width}x{height}"),
            Workload::Step => format!("step {batch_size}x{width}x{height}"),
            Workload::Paper => format!("paper {batch_size}x{width}x{height}"),
        }
    }

    /// Opens the device as a long-running job would. Every worker command gets its device here.
    pub fn open_device(&self) -> Result<Device> {
        let device = Device::open_unverified(&DeviceOptions {
            choice: self.device.parse().map_err(Error::Usage)?,
            threads: self.threads,
            instruction_set: self.avx2.then_some(InstructionSet::Avx2),
            full_precision: self.full_precision,
            ..DeviceOptions::default()
        })?;
        if is_emulator(&device) && !self.dry_run {
            return Err(Error::Device("the CUDA driver emulator cannot be timed, except in a dry run".into()));
        }
        Ok(device)
    }

    pub fn get_batch(&self) -> Batch {
        let Self { batch_size, width, height, stages, .. } = *self;
        Batch { images: batch_size, height, width, sample: Sample::U8, stages }
    }

    fn get_objective(&self) -> Objective {
        if self.workload == Workload::Paper {
            Objective::PAPER
        } else {
            Objective { perceptual: 0.0, ..Objective::PAPER }
        }
    }

    pub fn build_graph(&self, device: &Device) -> Graph {
        let tnet = TNet::new(Variant::default());
        if self.workload == Workload::Infer {
            let mut graph = tnet.build_inference_graph(self.get_batch(), Outputs::Last);
            graph.allows_quantisation = device.prefers_quantisation();
            return graph;
        }
        let options = BackwardOptions { update: true, ..BackwardOptions::default() };
        tnet.build_loss_graph(self.get_batch(), self.get_objective(), Outputs::None).build_backward(&options)
    }

    pub fn prepare(&self, device: &Device) -> Result<Pass> {
        let (weights, hazy) = (self.create_weights(), generate_noise(0, self.get_batch().shape().element_count()));
        let runner = if self.workload == Workload::Infer {
            Runner::Network(Network::new(device, &weights, None)?.into())
        } else {
            let optimiser = Optimiser { weight_decay: self.weight_decay, ..Optimiser::default() };
            let mut trainer = Trainer::new(device, &weights, Some(&create_vgg()), self.get_objective(), optimiser)?;
            trainer.compile_step(self.get_batch())?;
            Runner::Trainer(trainer.into())
        };
        Ok(Pass { batch: self.get_batch(), clear: hazy.iter().map(|sample| sample / 2).collect(), hazy, runner })
    }
}

enum Runner {
    Network(Box<Network>),
    Trainer(Box<Trainer>),
}

pub struct Pass {
    batch: Batch,
    pub hazy: Vec<u8>,
    /// A step's target, or the result of inference.
    pub clear: Vec<u8>,
    runner: Runner,
}

impl Pass {
    pub fn is_quantised(&self) -> bool {
        matches!(&self.runner, Runner::Network(network) if network.is_quantised())
    }

    /// Runs `count` iterations and synchronises with the device.
    pub fn run(&mut self, count: u64) -> Result<()> {
        let Self { batch, hazy, clear, runner } = self;
        match runner {
            Runner::Network(network) => {
                (0..count).try_for_each(|_| network.run(batch.width, batch.height, hazy, clear))
            }
            Runner::Trainer(trainer) => {
                trainer.upload_batch(hazy, clear)?;
                (0..count).try_for_each(|step| {
                    trainer.start_step(0, step, LEARNING_RATE)?;
                    if step + 1 < count {
                        trainer.upload_batch(hazy, clear)?;
                    }
                    trainer.finish_step().map(drop)
                })
            }
        }
    }
}
