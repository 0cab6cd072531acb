//! Identifies a file's content by its SHA-256, with a stamp of its metadata that lets a later run skip the hashing.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, FileContext, Result};

/// The coarsest resolution of a file system's timestamps, which is FAT's.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(2);
const READ_BUFFER_BYTES: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    pub sha256: String,
    /// While [`Stamp::read`] returns this value, the content is unchanged.
    pub stamp: Option<String>,
}

impl Fingerprint {
    /// Hashes the file at `path`, and records no stamp.
    pub fn compute(path: &Path, stop: &AtomicBool) -> Result<Self> {
        let (mut file, mut hasher) = (File::open(path).in_file(path)?, Sha256::new());
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        while !stop.load(Ordering::Relaxed) {
            match file.read(&mut buffer) {
                Ok(0) => return Ok(Self { sha256: format_hex(&hasher.finalize()), stamp: None }),
                Ok(length) => hasher.update(&buffer[..length]),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(Error::file(path, cause)),
            }
        }
        Err(Error::Interrupted)
    }

    /// Returns the current fingerprint of `path`. The file is read only if its stamp differs from this one's.
    pub fn refresh(&self, path: &Path, stop: &AtomicBool) -> Result<Self> {
        let stamp = Stamp::read(path)?;
        if self.stamp.as_ref() == Some(&stamp.digest) {
            return Ok(self.clone());
        }
        Ok(Self { stamp: stamp.into_stable_digest(), ..Self::compute(path, stop)? })
    }
}

/// The metadata that any write to a file changes.
#[derive(Clone)]
pub(super) struct Stamp {
    pub digest: String,
    /// Whether the last write is so recent that another could get the same timestamp.
    is_recent: bool,
}

impl Stamp {
    pub fn read(path: &Path) -> Result<Self> {
        let metadata = path.metadata().in_file(path)?;
        let modified = metadata.modified().in_file(path)?;
        let since_epoch = modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_else(|error| error.duration());
        let mut fields = vec![metadata.len(), since_epoch.as_nanos() as u64];
        #[cfg(unix)]
        {
            // Unlike the modification time, these cannot be restored after an edit.
            use std::os::unix::fs::MetadataExt;
            fields.extend([metadata.ino(), metadata.ctime() as u64, metadata.ctime_nsec() as u64]);
        }
        let is_recent = modified.elapsed().is_ok_and(|age| age < TIMESTAMP_RESOLUTION);
        Ok(Self { digest: hash_bytes(bytemuck::cast_slice(&fields)), is_recent })
    }

    /// Returns the digest, unless a further write could leave it unchanged.
    pub fn into_stable_digest(self) -> Option<String> {
        (!self.is_recent).then_some(self.digest)
    }
}

/// Returns the SHA-256 of `bytes` in hexadecimal.
pub(super) fn hash_bytes(bytes: &[u8]) -> String {
    format_hex(&Sha256::digest(bytes))
}

fn format_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
