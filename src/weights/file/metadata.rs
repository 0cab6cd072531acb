//! The metadata in a weights file's header.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::json;

use super::ParseResult;
use crate::model::{MAX_STAGES, Variant, Weights};
use crate::range_check::check_range;

const VERSION_KEY: &str = "tnet_engine_format";
const VERSION: u32 = 1;

pub struct WeightsMetadata {
    pub variant: Variant,
    pub stages: Option<usize>,
    pub working_size: Option<usize>,
    pub normalise_exposure: bool,
    pub origin: BTreeMap<String, String>,
    checksum: Option<u32>,
}

impl WeightsMetadata {
    /// `values` are those of `weights` as they will be read back.
    pub fn from_weights(weights: &Weights, values: &[f32]) -> Self {
        let Weights { variant, stages, working_size, normalise_exposure, .. } = *weights;
        let (origin, checksum) = (weights.origin.clone(), Some(compute_checksum(values)));
        Self { variant, stages, working_size, normalise_exposure, origin, checksum }
    }

    pub fn from_variant(variant: Variant) -> Self {
        Self {
            variant,
            stages: None,
            working_size: None,
            normalise_exposure: false,
            origin: BTreeMap::new(),
            checksum: None,
        }
    }

    /// Returns `None` if another program wrote the file.
    pub fn from_header(metadata: &BTreeMap<String, String>) -> ParseResult<Option<Self>> {
        match parse_field::<u32>(metadata, VERSION_KEY)? {
            None if metadata.contains_key("crc32c") && metadata.contains_key("variant") => {
                Err("the metadata is corrupt: it has no format version".into())
            }
            None => Ok(None),
            Some(VERSION) => Ok(Some(Self {
                variant: parse_field(metadata, "variant")?.ok_or("the metadata is corrupt: it has no variant")?,
                stages: parse_field(metadata, "stages")?,
                working_size: parse_field(metadata, "working_size")?,
                normalise_exposure: parse_field(metadata, "normalise_exposure")?.unwrap_or_default(),
                origin: parse_field(metadata, "origin")?.unwrap_or_default(),
                checksum: parse_field(metadata, "crc32c")?,
            })),
            Some(version) => Err(format!(
                "the file is in format {version}, and this release reads format {VERSION}; install a newer tnet-engine"
            )),
        }
    }

    /// Each value is JSON.
    pub fn to_header(&self) -> BTreeMap<String, String> {
        let fields = [
            (VERSION_KEY, json!(VERSION)),
            ("variant", json!(self.variant)),
            ("stages", json!(self.stages)),
            ("working_size", json!(self.working_size)),
            ("normalise_exposure", json!(self.normalise_exposure.then_some(true))),
            ("origin", json!(self.origin)),
            ("crc32c", json!(self.checksum)),
        ];
        fields
            .into_iter()
            .filter(|field| !field.1.is_null())
            .map(|(key, value)| (key.into(), value.to_string()))
            .collect()
    }

    pub fn check(&self) -> crate::Result<()> {
        self.variant.check()?;
        self.stages.map_or(Ok(()), |stages| check_range("stages", stages, 1..=MAX_STAGES))?;
        self.working_size.map_or(Ok(()), |size| check_range("working size", size, 1..=Weights::MAX_WORKING_SIZE))
    }

    pub fn verify_checksum(&self, values: &[f32]) -> bool {
        self.checksum.is_none_or(|expected| expected == compute_checksum(values))
    }
}

fn compute_checksum(values: &[f32]) -> u32 {
    crc32c::crc32c(bytemuck::cast_slice(values))
}

fn parse_field<T: DeserializeOwned>(metadata: &BTreeMap<String, String>, key: &str) -> ParseResult<Option<T>> {
    let parsed = metadata.get(key).map(|text| serde_json::from_str(text)).transpose();
    parsed.map_err(|cause| format!("the metadata's {key} is corrupt: {cause}"))
}
