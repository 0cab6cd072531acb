//! Weights files: our safetensors, and the authors' PyTorch checkpoints.

pub(super) mod archive;
mod keys;
mod metadata;
pub(super) mod write;

use std::path::Path;

use archive::Archive;
use metadata::WeightsMetadata;
pub use write::Precision;

use super::Weights;
use crate::model::{Layout, TNet};
use crate::{Error, FileContext, Result};

/// The error is a message to which the caller adds the file's path.
pub(super) type ParseResult<T> = Result<T, String>;

impl Weights {
    /// Reads a safetensors file or a PyTorch checkpoint. A missing or unexpected tensor is an error.
    pub fn load(path: &Path) -> Result<Self> {
        Archive::open(path).and_then(Self::from_archive).in_file(path)
    }

    /// Reads a safetensors file that is already in memory.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Archive::parse_safetensors(bytes).and_then(Self::from_archive).map_err(|cause| Error::file("weights", cause))
    }

    /// Writes a safetensors file. Non-finite weights are rejected.
    pub fn save(&self, path: &Path) -> Result<()> {
        crate::files::write_atomically(path, &self.to_bytes(Precision::Single)?)
    }

    /// Encodes a safetensors file deterministically.
    #[doc(hidden)]
    pub fn to_bytes(&self, precision: Precision) -> Result<Vec<u8>> {
        let tnet = self.build_architecture()?;
        let values = precision.round_values(tnet.layout(), &self.values);
        let metadata = WeightsMetadata::from_weights(self, &values);
        metadata.check()?;
        let create_error = |cause| Error::Failed(format!("the weights cannot be written: {cause}"));
        check_values(tnet.layout(), &self.values).map_err(create_error)?;
        check_values(tnet.layout(), &values).map_err(|cause| create_error(format!("in half precision, {cause}")))?;
        Ok(write::encode_safetensors(tnet.layout(), &values, precision, &metadata.to_header()))
    }

    fn from_archive(mut archive: Archive) -> ParseResult<Self> {
        let metadata = WeightsMetadata::from_header(&archive.metadata)?;
        let prefix = keys::strip_prefix(&mut archive.tensors)?;
        let metadata = match metadata {
            Some(metadata) => metadata,
            None => WeightsMetadata::from_variant(keys::infer_variant(&archive.tensors, &prefix)?),
        };
        metadata.check().map_err(|cause| cause.to_string())?;
        let tnet = TNet::new(metadata.variant);
        let values = archive.read_values(tnet.layout())?;
        if let Some(unexpected) = archive.tensors.keys().find(|name| tnet.layout().find(name).is_none()) {
            return Err(format!("tensor {unexpected} is not part of this T-Net variant"));
        }
        check_values(tnet.layout(), &values)?;
        // Other programs sort tensors by name. A file that one of them edited is exempt from the checksum.
        if archive.matches_layout_order(tnet.layout()) && !metadata.verify_checksum(&values) {
            return Err("the values do not match their checksum: the file is corrupt; get a new copy".into());
        }
        let WeightsMetadata { variant, stages, working_size, normalise_exposure, origin, .. } = metadata;
        Ok(Self { variant, stages, working_size, normalise_exposure, origin, values })
    }
}

fn check_values(layout: &Layout, values: &[f32]) -> ParseResult<()> {
    for entry in layout.entries() {
        let values = &values[entry.param.range()];
        // No early exit, so that it vectorises.
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            return Err(format!("tensor {} has a value that is not finite", entry.name));
        }
        if entry.name.ends_with(".running_var") && values.iter().any(|&variance| variance < 0.0) {
            return Err(format!("tensor {} has a negative variance", entry.name));
        }
    }
    Ok(())
}
