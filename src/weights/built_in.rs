//! The model embedded in the binary. `docs/model.md` is its model card.

use std::path::Path;
use std::sync::OnceLock;

use super::Weights;
use crate::Result;

/// The built-in model's fingerprint, once it has been loaded.
static FINGERPRINT: OnceLock<(u32, usize)> = OnceLock::new();

impl Weights {
    /// The model that comes with the library.
    pub fn built_in() -> Result<Self> {
        let weights = Self::from_bytes(include_bytes!("built_in.safetensors"))?;
        FINGERPRINT.get_or_init(|| weights.compute_fingerprint(weights.resolve_stages(None)));
        Ok(weights)
    }

    /// Whether [`Weights::built_in`] has returned these values, with `stages` as their stage count.
    pub(crate) fn is_built_in(&self, stages: usize) -> bool {
        FINGERPRINT.get().is_some_and(|&fingerprint| fingerprint == self.compute_fingerprint(stages))
    }

    fn compute_fingerprint(&self, stages: usize) -> (u32, usize) {
        (crc32c::crc32c(bytemuck::cast_slice(&self.values)), stages)
    }

    /// The built-in model if `name` is `built-in`, and otherwise the file at that path.
    #[doc(hidden)]
    pub fn resolve(name: &Path) -> Result<Self> {
        if name.as_os_str() == "built-in" { Self::built_in() } else { Self::load(name) }
    }
}
