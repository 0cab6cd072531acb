//! The training and validation examples of a run.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use rayon::prelude::*;

use super::{RunDirectory, TrainingEvent};
use crate::data::{Example, ScanResult, Split, find_pairs, find_photos, split_holdout};
use crate::plural::format_count;
use crate::{Error, FileContext, Result, TrainingError};

/// The number of pairs whose sizes are checked before the first step. The rest are checked when loaded.
const SIZE_CHECK_COUNT: usize = 1000;

/// The files that a run reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sources {
    /// Directories of hazy/clear pairs.
    pub data: Vec<PathBuf>,
    /// Directories of clear photos.
    pub clear: Vec<PathBuf>,
    /// A directory of validation pairs. Without one, some training scenes are held out.
    pub val: Option<PathBuf>,
    /// A directory of test pairs. If it is inside the training data, it is excluded from training.
    pub test: Option<PathBuf>,
    /// VGG16's weights. Without them, the cached copy is used.
    pub vgg: Option<PathBuf>,
}

impl Sources {
    pub fn has_training_data(&self) -> bool {
        !(self.data.is_empty() && self.clear.is_empty())
    }

    /// Fills each unspecified field from `defaults`.
    pub(super) fn with_defaults(self, defaults: Self) -> Self {
        let (data, clear) =
            if self.has_training_data() { (self.data, self.clear) } else { (defaults.data, defaults.clear) };
        Self {
            data,
            clear,
            val: self.val.or(defaults.val),
            test: self.test.or(defaults.test),
            vgg: self.vgg.or(defaults.vgg),
        }
    }

    /// Converts the paths to the form that a checkpoint stores.
    pub(super) fn into_absolute(mut self) -> Result<Self> {
        let optional_paths = [&mut self.val, &mut self.test, &mut self.vgg].into_iter().flatten();
        for path in self.data.iter_mut().chain(&mut self.clear).chain(optional_paths) {
            *path = std::path::absolute(&path).in_file(&path)?;
        }
        Ok(self)
    }
}

pub(super) struct Dataset {
    pub training: Arc<[Example]>,
    pub validation: Vec<Example>,
}

impl Dataset {
    pub fn scan(sources: &Sources, on_event: &dyn Fn(TrainingEvent)) -> Result<Self> {
        if !sources.has_training_data() {
            return Err(TrainingError::NoTrainingData.into());
        }
        let (mut training, mut validation) = (Vec::new(), Vec::new());
        let pairs = sources.data.iter().map(|root| (root, find_pairs(root)));
        for (root, scan) in pairs.chain(sources.clear.iter().map(|root| (root, find_photos(root)))) {
            let scan = scan?;
            let [test_paths, validation_paths] = [&sources.test, &sources.val].map(|directory| {
                directory.as_ref().map_or_default(|directory| scan.find_paths_to_directory(root, directory))
            });
            let mut examples = report_scan_results(scan, on_event);
            exclude_directories(&mut examples, &test_paths);
            let splits = Split::classify_examples(root, &examples);
            if splits.iter().any(|split| matches!(split, None | Some(Split::Train))) {
                let mut test_count = 0;
                for (example, split) in std::mem::take(&mut examples).into_iter().zip(splits) {
                    match split {
                        Some(Split::Validation) => validation.push(example),
                        Some(Split::Test) => test_count += 1,
                        Some(Split::Train) | None => examples.push(example),
                    }
                }
                if test_count > 0 {
                    on_event(TrainingEvent::Note(format!(
                        "{}: training excludes the {} in its test directories",
                        root.display(),
                        format_count(test_count, "image")
                    )));
                }
            }
            exclude_directories(&mut examples, &validation_paths);
            training.extend(examples);
        }
        if training.is_empty() {
            return Err(Error::Usage(
                "every image is in a validation or test split, so the training set is empty".into(),
            ));
        }
        let report_unused = |count: usize, reason: &str| {
            if count > 0 {
                on_event(TrainingEvent::Note(format!("ignoring {} {reason}", format_count(count, "image"))));
            }
        };
        if let Some(root) = &sources.val {
            let examples = report_scan_results(find_pairs(root)?, on_event);
            let mut unused: HashSet<_> = validation.iter().chain(&examples).map(get_absolute_path).collect();
            validation = Split::select_first_available([Split::Validation, Split::Test], root, examples);
            if unused.len() > validation.len() {
                for example in training.iter().chain(&validation) {
                    unused.remove(&get_absolute_path(example));
                }
                report_unused(unused.len(), "in neither the training data nor the selected validation split");
            }
        } else if validation.is_empty() {
            let total_count = training.len();
            validation = split_holdout(&mut training);
            report_unused(total_count - training.len() - validation.len(), "of the validation scenes");
        }
        for examples in [&training, &validation] {
            let sampled = examples.par_iter().step_by(examples.len().div_ceil(SIZE_CHECK_COUNT).max(1));
            // These are decoded one at a time, so the memory does not grow with the thread count.
            let mismatched: Vec<_> = sampled.filter(|example| example.has_mismatched_headers()).collect();
            mismatched.into_iter().try_for_each(Example::check_sizes)?;
        }
        on_event(TrainingEvent::Note(format!(
            "training on {}, validating on {}",
            format_count(training.len(), "image"),
            validation.len()
        )));
        if validation.is_empty() {
            on_event(TrainingEvent::NoValidationSet);
        }
        Ok(Self { training: training.into(), validation })
    }

    /// Changes when a file is added, removed or renamed, and not when the whole set is moved.
    pub fn compute_fingerprint(&self) -> u32 {
        let names = self.training.iter().chain(&self.validation).filter_map(|example| example.path().file_name());
        names.fold(0, |checksum, name| crc32c::crc32c_append(checksum, name.as_encoded_bytes()))
    }
}

fn exclude_directories(examples: &mut Vec<Example>, directories: &[PathBuf]) {
    examples.retain(|example| !directories.iter().any(|directory| example.path().starts_with(directory)));
}

fn get_absolute_path(example: &Example) -> PathBuf {
    std::path::absolute(example.path()).unwrap_or_else(|_| example.path().to_owned())
}

fn report_scan_results(mut scan: ScanResult, on_event: &dyn Fn(TrainingEvent)) -> Vec<Example> {
    // A run directory may be inside the data set.
    scan.exclude_files(RunDirectory::is_plot_file);
    scan.format_summary()
        .into_iter()
        .map(TrainingEvent::Note)
        .chain(scan.format_warnings().into_iter().map(TrainingEvent::Warning))
        .for_each(on_event);
    scan.examples
}
