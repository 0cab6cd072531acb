//! Scoring the current weights as `eval` does.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use image::RgbImage;

use super::plots;
use crate::data::haze::Haze;
use crate::data::{Example, Pair};
use crate::infer::Dehazer;
use crate::metrics::{Score, SsimVariant};
use crate::random::Random;
use crate::{Error, Result};

const HAZE_STREAM: u64 = u64::from_be_bytes(*b"validate");
/// The shorter side at which haze is added to a held-out clear photo.
const MAX_SYNTHETIC_SIZE: u32 = 512;
const PREVIEW_COUNT: usize = 5;
/// The fingerprint covers a file's length and this prefix, so a file that is too large to decode is not read in full.
const FINGERPRINT_PREFIX_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy)]
pub(super) enum ValidationSet<'a> {
    Scored(&'a [Example]),
    /// With no validation set, downscaled training images are previewed.
    PreviewOnly(&'a [Example]),
}

#[derive(Default)]
pub(super) struct ValidationResult {
    /// `None` if no image could be scored.
    pub score: Option<Score>,
    /// Thumbnails of hazy, result and clear.
    pub samples: Vec<[RgbImage; 3]>,
    /// The files that `samples` show.
    pub sample_sources: Vec<std::path::PathBuf>,
    pub skipped: Vec<Error>,
}

/// Changes when the content of `examples` or their synthetic `haze` does, and not when the files are moved.
pub(super) fn compute_validation_fingerprint(examples: &[Example], haze: &Haze) -> u32 {
    let seed = crc32c::crc32c(&serde_json::to_vec(haze).expect("the haze settings are plain data"));
    let mut hasher = crc32c::Crc32cWriter::new_with_seed(io::sink(), seed);
    let mut hash_file = |file: File| {
        hasher.write_all(&file.metadata()?.len().to_le_bytes())?;
        io::copy(&mut file.take(FINGERPRINT_PREFIX_BYTES), &mut hasher)
    };
    for path in examples.iter().flat_map(Example::list_files) {
        // Validation reports an unreadable file.
        File::open(path).and_then(&mut hash_file).ok();
    }
    hasher.crc32c()
}

pub(super) fn validate_model(
    model: &Dehazer,
    validation_set: ValidationSet,
    haze: &Haze,
    stop: &AtomicBool,
) -> Result<ValidationResult> {
    let (examples, is_scored) = match validation_set {
        ValidationSet::Scored(examples) => (examples, true),
        ValidationSet::PreviewOnly(examples) => (&examples[..examples.len().min(PREVIEW_COUNT)], false),
    };
    let (mut validation_result, mut scores) = (ValidationResult::default(), Vec::new());
    for (index, example) in examples.iter().enumerate() {
        if stop.load(Ordering::Relaxed) {
            return Err(Error::Interrupted);
        }
        let mut random = Random::new(&[HAZE_STREAM, index as u64]);
        let Pair { hazy, clear } = match example.load_pair(haze, &mut random, MAX_SYNTHETIC_SIZE) {
            Ok(pair) if is_scored => pair,
            Ok(pair) => pair.limit_shorter_side(MAX_SYNTHETIC_SIZE),
            Err(error) => {
                validation_result.skipped.push(error.into());
                continue;
            }
        };
        let result = match model.dehaze_rgb8(&hazy) {
            // The message omits the free memory, which varies, so that the file is listed only once.
            Err(error) if error.is_out_of_memory() => {
                validation_result
                    .skipped
                    .push(Error::file(example.path(), "there is too little memory to validate on it"));
                continue;
            }
            result => result?,
        };
        // A haze-free sample has an infinite PSNR once a model reproduces it.
        if is_scored && (hazy != clear || examples.len() == 1 || !matches!(example, Example::Clear { .. })) {
            scores.push(Score::compute(&result, &clear, SsimVariant::Uniform));
        }
        if index.is_multiple_of(examples.len().div_ceil(PREVIEW_COUNT)) {
            validation_result.samples.push([&hazy, &result, &clear].map(plots::create_thumbnail));
            validation_result.sample_sources.extend([example.path(), example.clear_path()].map(Into::into));
        }
    }
    Ok(ValidationResult { score: Score::mean(scores.into_iter()), ..validation_result })
}
