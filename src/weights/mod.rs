//! Model weights: the in-memory type, its file formats, the built-in model and the VGG16 download.

mod built_in;
mod file;
mod hub;
mod vgg;

use std::collections::BTreeMap;

pub use file::Precision;

use crate::model::{Initialisation, TNet, Variant};
use crate::{Error, Result};

/// A trained model's parameters and inference settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    /// The network's shape.
    pub variant: Variant,
    /// The stage count K used in training, if known.
    pub stages: Option<usize>,
    /// The shorter side, in pixels, to which the training images were resized, if they were. A larger photo is
    /// downsampled to this size for the network.
    pub working_size: Option<usize>,
    /// Whether an underexposed image is brightened before the network runs. A model that was trained on normal exposures
    /// treats the low contrast of a dark image as haze.
    pub normalise_exposure: bool,
    /// Provenance, as free-form keys and values.
    pub origin: BTreeMap<String, String>,
    /// In the order of [`TNet::layout`].
    #[doc(hidden)]
    pub values: Vec<f32>,
}

impl Weights {
    /// The paper's stage count, used when the weights specify none.
    pub const DEFAULT_STAGES: usize = 3;
    /// The largest working size that a weights file can record.
    pub const MAX_WORKING_SIZE: usize = 1 << 15;

    /// `variant` must have passed [`Variant::check`].
    #[doc(hidden)]
    pub fn initialise(variant: Variant, initialisation: Initialisation, seed: u64) -> Self {
        let values = TNet::new(variant).initialise_parameters(initialisation, seed);
        Self { variant, stages: None, working_size: None, normalise_exposure: false, origin: BTreeMap::new(), values }
    }

    /// Returns an error if the variant is invalid or does not match the number of values.
    #[doc(hidden)]
    pub fn build_architecture(&self) -> Result<TNet> {
        self.variant.check()?;
        let tnet = TNet::new(self.variant);
        let (actual, expected) = (self.values.len(), tnet.layout().end());
        if actual != expected {
            return Err(Error::Usage(format!("the weights have {actual} values, and their variant needs {expected}")));
        }
        Ok(tnet)
    }

    /// Returns `requested`, else the weights' stage count, else [`Weights::DEFAULT_STAGES`].
    #[doc(hidden)]
    pub fn resolve_stages(&self, requested: Option<usize>) -> usize {
        requested.or(self.stages).unwrap_or(Self::DEFAULT_STAGES)
    }
}
