//! The stack of T-Nets on one set of weights, as a graph for inference or for a training step.

use super::mode::Mode;
use super::vgg::VggNet;
use super::{Layout, TNet};
use crate::graph::{ConcatPrefix, Graph, Id, LossFunction, LossTerm, Sample, Shape};
use crate::range_check::check_range;
use crate::{Error, Result};

pub const MAX_STAGES: usize = 64;

/// The shape of a batch of RGB images, and the number of stages applied to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Batch {
    pub images: usize,
    pub height: usize,
    pub width: usize,
    pub sample: Sample,
    pub stages: usize,
}

impl Batch {
    pub fn shape(self) -> Shape {
        Shape::new(self.images, 3, self.height, self.width)
    }

    pub(crate) fn check(self) -> Result<()> {
        // Exceeds any real memory, and is small enough that no size or FLOP count overflows.
        const MAX_PIXEL_COUNT: usize = 1 << 30;
        let Self { images, height, width, stages, .. } = self;
        check_range("stages", stages, 1..=MAX_STAGES)?;
        if !(1..=MAX_PIXEL_COUNT).contains(&images.saturating_mul(height).saturating_mul(width)) {
            return Err(Error::Usage(format!("{images} x {width}x{height} pixels is outside the limits of 1 to 2^30")));
        }
        Ok(())
    }
}

/// The stage outputs that are copied to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outputs {
    None,
    Last,
    EveryStage,
}

/// The training loss, and the behaviour of dropout and batch norm in a training step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Objective {
    pub loss_function: LossFunction,
    /// The perceptual loss's weight. At 0, VGG is not needed.
    pub perceptual: f32,
    pub dropout: f32,
    /// Normalise with the running statistics, as inference does, and do not update them.
    pub freeze_batch_norm: bool,
}

impl Objective {
    pub const PAPER: Self =
        Self { loss_function: LossFunction::SmoothL1, perceptual: 0.04, dropout: 0.1, freeze_batch_norm: false };
}

impl TNet {
    /// The graph has one input, the hazy images.
    pub fn build_inference_graph(&self, batch: Batch, outputs: Outputs) -> Graph {
        let mut graph = Graph::new(self.trainable_count());
        let hazy = graph.add_input(batch.shape(), batch.sample);
        self.apply_stages(&mut graph, hazy, batch, outputs, |_| Mode::Infer, |_, _| {});
        graph
    }

    /// The forward pass in training mode, without a loss. It has one input, and outputs every stage's result.
    pub fn build_training_graph(&self, batch: Batch, dropout: f32) -> Graph {
        let mut graph = Graph::new(self.trainable_count());
        let hazy = graph.add_input(batch.shape(), batch.sample);
        let get_mode = |stage| Mode::Train { dropout, freeze_batch_norm: false, stage };
        self.apply_stages(&mut graph, hazy, batch, Outputs::EveryStage, get_mode, |_, _| {});
        graph
    }

    /// The forward pass of a training step, with two inputs: hazy and clear. Each stage has a pixel loss term
    /// and then any perceptual terms. VGG's values follow T-Net's in the parameter vector.
    pub fn build_loss_graph(&self, batch: Batch, objective: Objective, outputs: Outputs) -> Graph {
        let mut graph = Graph::new(self.trainable_count());
        let [hazy, clear] = [(); 2].map(|()| graph.add_input(batch.shape(), batch.sample));
        let target = graph.import_pixels(clear, 1.0, 0.0, ConcatPrefix::None);
        let perceptual = (objective.perceptual > 0.0).then(|| {
            let vgg = VggNet::declare(&mut Layout::starting_at(self.layout().end()));
            (vgg.extract_features(&mut graph, target), vgg)
        });
        let Objective { dropout, freeze_batch_norm, .. } = objective;
        let get_mode = |stage| Mode::Train { dropout, freeze_batch_norm, stage };
        self.apply_stages(&mut graph, hazy, batch, outputs, get_mode, |graph, prediction| {
            graph.add_loss(LossTerm { prediction, target, function: objective.loss_function, weight: 1.0 });
            if let Some((targets, vgg)) = &perceptual {
                let weight = objective.perceptual / targets.len() as f32;
                for (prediction, &target) in vgg.extract_features(graph, prediction).into_iter().zip(targets) {
                    graph.add_loss(LossTerm { prediction, target, function: LossFunction::Squared, weight });
                }
            }
        });
        graph
    }

    fn apply_stages(
        &self,
        graph: &mut Graph,
        hazy: Id,
        batch: Batch,
        outputs: Outputs,
        get_mode: impl Fn(usize) -> Mode,
        add_losses: impl Fn(&mut Graph, Id),
    ) {
        let mut prefix = ConcatPrefix::Duplicate;
        for stage in 0..batch.stages {
            prefix = graph.add_segment(|graph| {
                // Imported again for each stage, since packed pixels are much smaller than a channel block.
                let input = graph.import_pixels(hazy, 2.0, -1.0, prefix);
                let result = self.apply(graph, input, get_mode(stage));
                if outputs == Outputs::EveryStage || (outputs == Outputs::Last && stage + 1 == batch.stages) {
                    graph.add_output(result, batch.sample);
                }
                add_losses(graph, result);
                ConcatPrefix::Buffer(result)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Variant;

    #[test]
    fn three_stages_at_256x256_cost_87_gigaflops() {
        let batch = Batch { images: 1, height: 256, width: 256, sample: Sample::U8, stages: 3 };
        let flops = TNet::new(Variant::default()).build_inference_graph(batch, Outputs::Last).count_flops();
        assert_eq!((flops as f64 / 1e8).round(), 873.0);
    }
}
