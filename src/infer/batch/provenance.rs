//! Records which input and settings produced each result, and decides from that whether an existing file is done.
//!
//! Each result has its own record file, so concurrent processes share no state. A record holds only digests and the
//! image's size, and has the result's permissions.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};

use super::fingerprint::{Fingerprint, Stamp, hash_bytes};
use super::job::Job;
use super::paths::resolve_path;
use crate::{Error, FileContext, Result, files};

/// The subdirectory of a result's directory that holds its record.
const RECORD_DIRECTORY: &str = ".tnet-provenance";
const MAX_RECORD_BYTES: u64 = 1 << 12;

/// The state of a job whose existing outputs this program wrote for the same source.
pub(super) enum JobState {
    UpToDate {
        size: [usize; 2],
    },
    /// An output is missing, or the input or the settings have changed. This job may replace the existing outputs.
    Stale(Job),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    /// From [`hash_source_path`].
    source_path: Vec<String>,
    input: Fingerprint,
    settings: String,
    output: Fingerprint,
    /// The SHA-256 of the stale result, which is still in place if the process was killed before its rename.
    replaced_output: Option<String>,
    size: [usize; 2],
}

impl Record {
    /// Describes the result in `temp_path`. `input_stamp` must have been read before the input was.
    pub fn create(
        job: &Job,
        input_stamp: Stamp,
        settings: String,
        temp_path: &Path,
        size: [usize; 2],
        stop: &AtomicBool,
    ) -> Result<Self> {
        let mut input = Fingerprint::compute(&job.input, stop)?;
        if Stamp::read(&job.input)?.digest == input_stamp.digest {
            input.stamp = input_stamp.into_stable_digest();
        } else {
            // The input changed during the job, so the result is stale for any content.
            input.sha256.clear();
        }
        let (source_path, output) = (hash_source_path(&job.input), Fingerprint::compute(temp_path, stop)?);
        Ok(Self { source_path, input, settings, output, replaced_output: job.stale_sha256.clone(), size })
    }

    /// Returns `None` if the record is missing or unreadable.
    fn load(output: &Path) -> Option<Self> {
        let path = Some(get_record_path(output)).filter(|path| path.is_file())?;
        let mut bytes = Vec::new();
        std::fs::File::open(path).ok()?.take(MAX_RECORD_BYTES).read_to_end(&mut bytes).ok()?;
        serde_json::from_slice(&bytes).ok()
    }

    /// Saves the record durably. Call this before the result is renamed, so that no result exists without a record.
    pub fn save(&self, job: &Job) -> Result<()> {
        let path = get_record_path(&job.output);
        files::create_shared_subdirectory(path.parent().expect("a record is in a subdirectory")).in_file(&path)?;
        files::write_derived_file(&path, &serde_json::to_vec(self).in_file(&path)?, &[&job.input])
    }

    /// Adds the stamp of the result, after its rename.
    pub fn save_output_stamp(mut self, job: &Job) {
        self.output.stamp = Stamp::read(&job.output).ok().map(|stamp| stamp.digest);
        self.replaced_output = None;
        self.update(job);
    }

    /// Replaces a saved record, without a sync. A failure is ignored, since the saved record remains valid.
    fn update(&self, job: &Job) {
        let path = get_record_path(&job.output);
        if let (Ok(mut file), Ok(bytes)) = (files::create_sibling_temp_file(&path), serde_json::to_vec(self)) {
            files::restrict_permissions(file.as_file(), &[&job.output, &job.input]);
            if file.write_all(&bytes).is_ok() {
                file.persist(path).ok();
            }
        }
    }
}

/// Classifies the outputs of `job`. Any file but an unedited result of the same source is an [`Error::OutputConflict`].
///
/// The record of an up-to-date result gets the current source path and stamps, under the guard from `lock_for_write`.
pub(super) fn check_job_state<Guard>(
    job: &Job,
    hash_settings: impl Fn(&Job) -> String,
    stop: &AtomicBool,
    lock_for_write: impl Fn() -> Result<Guard>,
) -> Result<JobState> {
    let check = |job: &mut Job| match job.output.symlink_metadata() {
        Ok(_) => check_existing_output(job, &hash_settings(job), stop, &lock_for_write),
        Err(_) => Ok(None),
    };
    let mut job = job.clone();
    let size = check(&mut job)?;
    let haze_map_size = job.haze_map.as_deref_mut().map_or(Ok(size), check)?;
    Ok(haze_map_size.and(size).map_or(JobState::Stale(job), |size| JobState::UpToDate { size }))
}

/// Allows `job` to replace its output, and returns the image's size if the output is up to date.
fn check_existing_output<Guard>(
    job: &mut Job,
    settings: &str,
    stop: &AtomicBool,
    lock_for_write: impl FnOnce() -> Result<Guard>,
) -> Result<Option<[usize; 2]>> {
    let Some(record) = Record::load(&job.output) else {
        return Err(create_conflict_error(job, "has no provenance record"));
    };
    let output = record.output.refresh(&job.output, stop)?;
    let is_recorded_output = output.sha256 == record.output.sha256;
    if !is_recorded_output && record.replaced_output.as_ref() != Some(&output.sha256) {
        return Err(create_conflict_error(job, MODIFIED_CAUSE));
    }
    job.stale_sha256 = Some(output.sha256.clone());
    let (input, source_path) = (record.input.refresh(&job.input, stop)?, hash_source_path(&job.input));
    let is_same_input = input.sha256 == record.input.sha256;
    if is_same_input && is_recorded_output && record.settings == settings {
        let refreshed = Record { source_path, input, output, replaced_output: None, ..record.clone() };
        if refreshed != record {
            let _guard = lock_for_write()?;
            refreshed.update(job);
        }
        Ok(Some(record.size))
    } else if is_same_input || source_path.iter().any(|digest| record.source_path.contains(digest)) {
        Ok(None)
    } else {
        Err(create_conflict_error(job, "is the result of another input"))
    }
}

/// Returns an error unless the output of `job` is absent, or is still the stale result that the job replaces.
pub(super) fn check_output_replaceable(job: &Job, stop: &AtomicBool) -> Result<()> {
    match &job.stale_sha256 {
        _ if job.output.symlink_metadata().is_err() => Ok(()),
        None => Err(Error::AlreadyExists { path: job.output.clone() }),
        Some(sha256) if *sha256 == Fingerprint::compute(&job.output, stop)?.sha256 => Ok(()),
        Some(_) => Err(create_conflict_error(job, MODIFIED_CAUSE)),
    }
}

const MODIFIED_CAUSE: &str = "was modified after it was written";

fn create_conflict_error(job: &Job, cause: &'static str) -> Error {
    Error::OutputConflict { input: job.input.clone(), output: job.output.clone(), cause }
}

fn get_record_path(output: &Path) -> PathBuf {
    let name = hash_bytes(output.file_name().unwrap_or_default().as_encoded_bytes());
    output.with_file_name(RECORD_DIRECTORY).join(&name[..32])
}

/// Returns digests of which any one identifies the path `input`: that of its absolute form and, on Unix, that of its
/// name and its directory's inode, which is unchanged when the directory is renamed.
fn hash_source_path(input: &Path) -> Vec<String> {
    let (directory, name) = (resolve_path(files::get_parent_directory(input)), input.file_name().unwrap_or_default());
    let mut digests = vec![hash_bytes(directory.join(name).as_os_str().as_encoded_bytes())];
    // The creation time distinguishes directories that reuse an inode number.
    #[cfg(unix)]
    if let Ok(metadata) = directory.metadata()
        && let Ok(Ok(created)) = metadata.created().map(|time| time.duration_since(std::time::UNIX_EPOCH))
    {
        use std::os::unix::fs::MetadataExt;
        let inode = [metadata.dev(), metadata.ino(), created.as_nanos() as u64];
        digests.push(hash_bytes(&[bytemuck::bytes_of(&inode), name.as_encoded_bytes()].concat()));
    }
    digests
}
