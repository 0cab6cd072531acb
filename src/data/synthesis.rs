//! Writing hazy/clear pairs from whole photos, with training's haze synthesis.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use image::RgbImage;
use rayon::prelude::*;

use super::Example;
use super::dataset::{ImageKind, hash_name};
use super::haze::Haze;
use crate::random::Random;
use crate::worker_pool::WorkerPool;
use crate::{Error, FileContext, Result, files, media};

/// The photo and its map as bytes and as floats, the noise gains, both results and the JPEG buffers.
const BYTES_PER_PIXEL: u64 = 40;

pub struct Synthesis<'a> {
    pub input: &'a Path,
    /// Receives `hazy/` and `clear/`, which each mirror the input's directory tree.
    pub output: &'a Path,
    pub haze: &'a Haze,
    pub seed: u64,
    /// Pairs for each photo.
    pub variations: u64,
    pub overwrite: bool,
}

/// Counts of pairs.
#[derive(Clone, Copy, Debug, Default)]
pub struct PairCounts {
    pub written: u64,
    pub skipped: u64,
    /// The number of photos for which an error was reported.
    pub failed_photos: usize,
}

impl Synthesis<'_> {
    /// Drops an earlier output that lies inside the input, and rejects an output that would replace photos.
    pub fn exclude_output(&self, photos: &mut Vec<Example>) -> Result<()> {
        let Ok(output) = self.output.canonicalize() else { return Ok(()) };
        let input = self.input.canonicalize().in_file(self.input)?;
        let pair_directories = ["hazy", "clear"]
            .map(|directory| output.join(directory).canonicalize().unwrap_or_else(|_| output.join(directory)));
        if input == output || pair_directories.iter().any(|directory| input.starts_with(directory)) {
            return Err(Error::file(
                self.output,
                "the pairs would be written among the photos; choose another directory",
            ));
        }
        photos.retain(|photo| {
            let canonical = photo.path().canonicalize();
            !canonical.is_ok_and(|canonical| pair_directories.iter().any(|directory| canonical.starts_with(directory)))
        });
        Ok(())
    }

    /// Writes the pairs of every photo, on as many threads as fit in `memory_limit` bytes. `on_photo_done` is called
    /// once per photo, with its error if it failed.
    pub fn write_all_pairs(
        &self,
        photos: &[Example],
        memory_limit: u64,
        stop: &AtomicBool,
        on_photo_done: impl Fn(Option<Error>) + Sync,
    ) -> Result<PairCounts> {
        let jobs: Vec<_> = photos.iter().zip(self.assign_names(photos)).collect();
        let pool = WorkerPool::new(rayon::current_num_threads(), memory_limit);
        let run_job = |(photo, name): &(&Example, PathBuf)| {
            let _permit = pool.reserve_memory(estimate_memory(photo));
            self.write_pairs(photo, name, memory_limit)
        };
        let should_continue = || !stop.load(Ordering::Relaxed);
        let counts = pool.run(&jobs, should_continue, run_job, |results| {
            let report_result = |(index, result): (usize, Result<PairCounts>)| {
                let counts = *result.as_ref().unwrap_or(&PairCounts { failed_photos: 1, ..PairCounts::default() });
                on_photo_done(result.err().map(|error| error.with_default_path(photos[index].path())));
                counts
            };
            Ok(Vec::from_iter(results.into_iter().map(report_result)))
        })?;
        if stop.load(Ordering::Relaxed) {
            return Err(Error::Interrupted);
        }
        Ok(PairCounts {
            written: counts.iter().map(|counts| counts.written).sum(),
            skipped: counts.iter().map(|counts| counts.skipped).sum(),
            failed_photos: counts.iter().map(|counts| counts.failed_photos).sum(),
        })
    }

    /// Each photo's path under `hazy/` and `clear/`, with no extension. Photos that would share one are
    /// named after their whole path instead.
    fn assign_names(&self, photos: &[Example]) -> Vec<PathBuf> {
        let get_relative_path =
            |photo: &Example| photo.path().strip_prefix(self.input).unwrap_or(photo.path()).to_owned();
        let get_nested_name = |photo: &Example| -> PathBuf {
            let path = get_relative_path(photo);
            // Under `hazy/gt/`, a hazy image would be classified as clear.
            let is_not_image_kind =
                |name: &&OsStr| ImageKind::from_name(&name.to_string_lossy().to_lowercase()).is_none();
            let directories = path.parent().into_iter().flatten().filter(is_not_image_kind);
            directories.chain(path.file_stem()).collect()
        };
        let get_flattened_name = |photo| Vec::from_iter(&get_relative_path(photo)).join(OsStr::new("_")).into();
        let fold_case = |name: &Path| name.to_string_lossy().to_lowercase();
        let mut use_counts: HashMap<_, usize> = HashMap::new();
        photos.iter().for_each(|photo| *use_counts.entry(fold_case(&get_nested_name(photo))).or_default() += 1);
        let select_name = |photo| {
            Some(get_nested_name(photo))
                .filter(|name| use_counts[&fold_case(name)] == 1)
                .unwrap_or_else(|| get_flattened_name(photo))
        };
        photos.iter().map(select_name).collect()
    }

    /// The haze depends on the seed and `name` alone, so adding a photo changes no other pair.
    fn write_pairs(&self, photo: &Example, name: &Path, memory_limit: u64) -> Result<PairCounts> {
        let needed = estimate_memory(photo);
        if needed > memory_limit {
            let error = Error::OutOfMemory { needed, available: memory_limit, advice: "; downscale it".into() };
            return Err(Error::file(photo.path(), error));
        }
        let (mut counts, mut decoded) = (PairCounts::default(), None);
        for variation in 1..=self.variations {
            let mut file = OsString::from(name);
            file.push(if self.variations == 1 { ".png".into() } else { format!("_v{variation}.png") });
            let [hazy, clear] = ["hazy", "clear"].map(|directory| self.output.join(directory).join(&file));
            if !self.overwrite && hazy.exists() && clear.exists() {
                counts.skipped += 1;
                continue;
            }
            let mut random =
                Random::new(&[self.seed, hash_name(&name.to_string_lossy().replace('\\', "/")), variation]);
            let decoded = match &decoded {
                Some(decoded) => decoded,
                None => decoded.insert(photo.decode()?.resize_for_synthesis(u32::MAX)),
            };
            let pair = decoded.to_pair(self.haze, &mut random).into_owned();
            self.write_images([(&clear, pair.clear), (&hazy, pair.hazy)], photo.path())?;
            counts.written += 1;
        }
        Ok(counts)
    }

    /// Writes the images of a pair in parallel, or neither if one would replace a different file.
    fn write_images(&self, images: [(&Path, RgbImage); 2], source: &Path) -> Result<()> {
        let mut missing_images = Vec::new();
        for (path, image) in images {
            // An interrupted run may have left half of a pair.
            if self.overwrite || !path.exists() {
                missing_images.push((path, image));
            } else if !media::read_rgb8(path).is_ok_and(|existing| existing == image) {
                return Err(Error::AlreadyExists { path: path.to_owned() });
            }
        }
        missing_images.iter().try_for_each(|(path, _)| files::create_parent_directory_like(path, source))?;
        missing_images.into_par_iter().try_for_each(|(path, image)| media::write_derived_png(path, image, &[source]))
    }
}

fn estimate_memory(photo: &Example) -> u64 {
    photo.read_pixel_count().saturating_mul(BYTES_PER_PIXEL)
}
