//! Hints that name command-line flags, appended to the library's errors and warnings.

use crate::media::video::PADDING_WARNING;
use crate::{Error, TrainingError};

/// Returns the message of `error`, followed by its hint if it has one.
pub fn format_error(error: &Error) -> String {
    get_hint(error).map_or_else(|| error.to_string(), |hint| format!("{error}; {hint}"))
}

fn get_hint(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::InFile { error, .. } => return get_hint(error),
        Error::AlreadyExists { .. } => "add --overwrite to replace it",
        Error::OutputConflict { .. } => "choose another -o, or add --overwrite to replace it",
        Error::UnknownEncoder { .. } => "give --encoder one that `ffmpeg -encoders` lists",
        Error::UnsupportedBitDepth { .. } => "choose an --encoder that can, such as libx265",
        Error::UnsupportedStream { .. } => "try -o NAME.mkv",
        Error::PartlyDecodableVideo { .. } => "--salvage keeps the frames that can be decoded",
        Error::Training(error) => get_training_hint(error),
        Error::NotFinite => "try --device cpu",
        Error::Device(_) => "--device cpu runs without a GPU",
        Error::OutOfMemory { .. } => "if --memory is set, raise it",
        Error::ThreadSpawn(_) => "lower --threads",
        _ => return None,
    })
}

fn get_training_hint(error: &TrainingError) -> &'static str {
    match error {
        TrainingError::NoTrainingData => "pass --data with hazy/clear pairs, or --clear with clear photos",
        TrainingError::VariantMismatch => "omit the shape options when using --init",
        TrainingError::RecipeChanged => "keep its other options as they were, or start a new run in another --out",
        TrainingError::LengthExceeded { .. } => "--steps, --epochs and --minutes set the run's new total",
        TrainingError::RunExists { .. } => "continue it with --resume, or choose another --out",
        TrainingError::WouldOverwrite { .. } => "choose another --out",
        TrainingError::CorruptCheckpoint { .. } => {
            "start a new run from this one's last.safetensors, with train --init"
        }
        TrainingError::Diverged { .. } => "start a new run from them with train --init and a lower --lr",
        TrainingError::VggDownload { .. } => "download it manually and pass --vgg FILE, or train with --perceptual 0",
    }
}

/// Returns `warning`, followed by its hint if it has one.
pub fn format_warning(warning: &str) -> String {
    match warning {
        PADDING_WARNING => format!("{warning}; --keep-chroma keeps the exact size"),
        _ => warning.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    #[test]
    fn hint_names_flag_that_library_message_omits() {
        let path = || PathBuf::from("in.mp4");
        let cases = [
            (Error::AlreadyExists { path: path() }, "--overwrite"),
            (Error::UnknownEncoder { path: path(), encoder: "x264".into() }, "--encoder"),
            (Error::UnsupportedBitDepth { path: path(), encoder: "mpeg4".into(), bit_depth: 10 }, "--encoder"),
            (Error::UnsupportedStream { path: path(), stream: "stream 1".into(), extension: "avi" }, "-o NAME"),
            (Error::PartlyDecodableVideo { path: path(), cause: "truncated".into() }, "--salvage"),
            (Error::NotFinite, "--device cpu"),
            (Error::InFile { path: path(), error: Box::new(Error::NotFinite) }, "--device cpu"),
            (Error::Device("CUDA failed".into()), "--device cpu"),
            (Error::OutOfMemory { needed: 2, available: 1, advice: String::new() }, "--memory"),
            (Error::ThreadSpawn("resource unavailable".into()), "--threads"),
            (TrainingError::NoTrainingData.into(), "--data"),
            (TrainingError::VariantMismatch.into(), "--init"),
            (TrainingError::RecipeChanged.into(), "--out"),
            (TrainingError::LengthExceeded { steps: 4, epochs: 1.0, minutes: 1.0 }.into(), "--steps"),
            (TrainingError::RunExists { path: path() }.into(), "--resume"),
            (TrainingError::WouldOverwrite { path: path() }.into(), "--out"),
            (TrainingError::CorruptCheckpoint { path: path(), cause: "truncated".into() }.into(), "--init"),
            (TrainingError::Diverged { step: 4, last_weights: path() }.into(), "--lr"),
            (TrainingError::VggDownload { url: "url".into(), cause: "404".into() }.into(), "--vgg"),
        ];
        for (error, flag) in cases {
            assert!(format_error(&error).contains(flag) && !error.to_string().contains("--"), "{error}");
        }
        assert!(format_warning(PADDING_WARNING).contains("--keep-chroma"));
    }
}
