//! The digest of every setting that affects a result's content. The device and the thread count are not settings.

use super::fingerprint::hash_bytes;
use super::job::Job;
use crate::infer::Options;
use crate::infer::video::ClipOptions;
use crate::media::{FileType, Format};
use crate::model::Weights;

/// Each block of this many weights has its own CRC-32C, which adds less to the start-up time than SHA-256 would.
const WEIGHTS_PER_CHECKSUM: usize = 1 << 14;

/// What a batch needs to know about a dehazer's weights and options.
pub(in crate::infer) struct ModelSummary {
    digest: String,
    pub(super) weight_bytes: u64,
}

impl ModelSummary {
    pub fn new(weights: &Weights, options: Options) -> Self {
        let blocks = weights.values.chunks(WEIGHTS_PER_CHECKSUM);
        let checksums: Vec<_> = blocks.map(|block| crc32c::crc32c(bytemuck::cast_slice(block))).collect();
        let Weights { variant, working_size, normalise_exposure, .. } = weights;
        let settings = (variant, weights.resolve_stages(None), working_size, normalise_exposure, options, checksums);
        let digest = hash_bytes(format!("{settings:?}").as_bytes());
        Self { digest, weight_bytes: size_of_val(&weights.values[..]) as u64 }
    }

    /// Returns the summary of the same weights with overridden settings.
    pub fn with_options(&self, options: Options, working_size: Option<usize>) -> Self {
        Self { digest: hash_bytes(format!("{:?}", (&self.digest, options, working_size)).as_bytes()), ..*self }
    }

    /// Hashes the model together with those encoding options that apply to `job`.
    pub(super) fn hash_settings(&self, job: &Job, video_options: &ClipOptions) -> String {
        let encoding = if job.is_video {
            format!("{video_options:?}")
        } else if job.is_haze_map {
            "haze map".into()
        } else {
            let format = job.encoding.format.or_else(|| match FileType::detect_file(&job.input) {
                Ok(FileType::Photo(format)) => Some(format.get_default_output()),
                _ => None,
            });
            format!("{format:?} {:?}", (format == Some(Format::Jpeg)).then_some(job.encoding.quality))
        };
        hash_bytes(format!("{} {encoding}", self.digest).as_bytes())
    }
}
