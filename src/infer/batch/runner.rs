//! Runs a plan's jobs on worker threads, and writes their results.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use image::DynamicImage;
use tempfile::NamedTempFile;

use super::fingerprint::Stamp;
use super::job::Job;
use super::memory_budget::MemoryBudget;
use super::pipe::{get_input_name, is_read_once};
use super::provenance::{JobState, Record, check_job_state, check_output_replaceable};
use super::request::is_pipe;
use super::{Done, Event, InputEvent, Plan};
use crate::infer::video::ClipReport;
use crate::infer::{Dehazer, HazeMap};
use crate::media::video::ClipFiles;
use crate::media::video::stream::RecordedPipe;
use crate::media::{Photo, Pixels};
use crate::sync::lock;
use crate::worker_pool::WorkerPool;
use crate::{Error, FileContext, Result, files};

const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(50);
const UNRECORDED_WARNING: &str =
    "the provenance record cannot be written, so a rerun will report the result as a conflict";
const NO_HAZE_MAP_WARNING: &str = "a video has no haze map";

pub(super) struct BatchRunner<'a> {
    pub dehazer: &'a Dehazer,
    pub plan: &'a Plan,
    pub stop: &'a AtomicBool,
    worker_count: usize,
    memory: MemoryBudget<'a>,
    /// Read-locked while a temporary file exists, and write-locked to stop.
    write_lock: RwLock<()>,
    /// The current video's latest progress event, until it is reported.
    progress: Mutex<Option<Event>>,
    /// A stream's input and warnings, until they are reported.
    pub stream_warnings: Mutex<Vec<(PathBuf, String)>>,
}

impl<'a> BatchRunner<'a> {
    pub fn new(dehazer: &'a Dehazer, plan: &'a Plan, stop: &'a AtomicBool) -> Self {
        let worker_count = dehazer.count_workers();
        let memory = MemoryBudget::new(dehazer, worker_count, plan.has_haze_maps);
        let (write_lock, progress, stream_warnings) = Default::default();
        Self { dehazer, plan, stop, worker_count, memory, write_lock, progress, stream_warnings }
    }

    pub fn run_plan(&self, on_event: &mut impl FnMut(InputEvent)) -> Result<()> {
        let stale_jobs = self.find_stale_jobs(on_event)?;
        let (videos, photos): (Vec<_>, Vec<_>) = self.plan.jobs.iter().chain(&stale_jobs).partition(|job| job.is_video);
        let run_job = |job: &Job| {
            // A pipe has no content that a later run could compare.
            let is_recorded = !is_pipe(&job.input) && job.input.is_file();
            self.run_job(job, is_recorded.then(|| Stamp::read(&job.input)).transpose()?)
        };
        let create_event = |_: &Job, done| Some(InputEvent::Other(Event::Done(done)));
        self.dehazer.set_pending_image_count(photos.len() as u64);
        let result = self.run_jobs(self.worker_count, &photos, run_job, create_event, on_event);
        self.dehazer.set_pending_image_count(0);
        result?;
        // ffmpeg is multithreaded, so videos run one at a time.
        self.run_jobs(1, &videos, run_job, create_event, on_event)
    }

    /// Reports each existing output that is up to date or a conflict, and returns the jobs of the others.
    fn find_stale_jobs(&self, on_event: &mut impl FnMut(InputEvent)) -> Result<Vec<Job>> {
        let mut stale_jobs = Vec::new();
        let check_job =
            |job: &Job| check_job_state(job, |job| self.hash_settings(job), self.stop, || self.lock_for_write());
        let create_event = |job: &Job, state| match state {
            JobState::UpToDate { size } => {
                Some(InputEvent::Skipped { input: job.input.clone(), output: job.output.clone(), size })
            }
            JobState::Stale(job) => {
                stale_jobs.push(job);
                None
            }
        };
        let jobs = Vec::from_iter(&self.plan.unverified_jobs);
        self.run_jobs(self.worker_count, &jobs, check_job, create_event, on_event)?;
        stale_jobs.sort_by(|first, second| first.input.cmp(&second.input));
        Ok(stale_jobs)
    }

    /// Calls `run_job` on the workers, and reports each failure and each event from `create_event` on this thread.
    fn run_jobs<T: Send>(
        &self,
        worker_count: usize,
        jobs: &[&Job],
        run_job: impl Fn(&Job) -> Result<T> + Sync,
        mut create_event: impl FnMut(&Job, T) -> Option<InputEvent>,
        on_event: &mut impl FnMut(InputEvent),
    ) -> Result<()> {
        let should_continue = || self.check_stop().is_ok();
        WorkerPool::new(worker_count, u64::MAX).run(
            jobs,
            should_continue,
            |job| run_job(job),
            |results| loop {
                let result = results.recv_timeout(STOP_CHECK_INTERVAL);
                for (input, message) in std::mem::take(&mut *lock(&self.stream_warnings)) {
                    on_event(InputEvent::Warning { input, message });
                }
                let event = match result {
                    Ok((index, Ok(value))) => create_event(jobs[index], value),
                    Ok((_, Err(Error::ClosedPipe))) => return Err(Error::ClosedPipe),
                    Ok((_, Err(Error::Interrupted))) => None,
                    Ok((index, Err(error))) => {
                        let input = jobs[index].input.clone();
                        Some(InputEvent::Failed { error: error.with_default_path(&input), input })
                    }
                    Err(_) if !should_continue() => {
                        let _write_guard = self.write_lock.write();
                        let completed = results.try_iter();
                        completed
                            .filter_map(|(index, result)| create_event(jobs[index], result.ok()?))
                            .for_each(&mut *on_event);
                        on_event(InputEvent::Other(Event::Stopped));
                        return Err(Error::Interrupted);
                    }
                    Err(RecvTimeoutError::Timeout) => self.swap_progress(None).map(InputEvent::Other),
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                };
                event.into_iter().for_each(&mut *on_event);
            },
        )
    }

    fn check_stop(&self) -> Result<()> {
        if self.stop.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub fn lock_for_write(&self) -> Result<RwLockReadGuard<'_, ()>> {
        let guard = self.write_lock.read().unwrap_or_else(PoisonError::into_inner);
        self.check_stop().map(|()| guard)
    }

    fn hash_settings(&self, job: &Job) -> String {
        self.dehazer.summary.hash_settings(job, &self.plan.video_options)
    }

    /// Records the result's provenance if `input_stamp` is given.
    pub fn run_job(&self, job: &Job, input_stamp: Option<Stamp>) -> Result<Done> {
        match job.is_video {
            _ if self.plan.is_single() && is_read_once(&job.input) => self.process_pipe(job),
            true if is_pipe(&job.output) => self.process_pipe(job),
            true => self.process_video(job, input_stamp),
            false => self.process_photo(job, input_stamp, None),
        }
    }

    fn swap_progress(&self, event: Option<Event>) -> Option<Event> {
        std::mem::replace(&mut lock(&self.progress), event)
    }

    fn process_video(&self, job @ Job { input, output, .. }: &Job, input_stamp: Option<Stamp>) -> Result<Done> {
        let on_progress = |frames, fraction| _ = self.swap_progress(Some(Event::Progress { frames, share: fraction }));
        let _guard = self.lock_for_write()?;
        let file = create_output_temp_file(input, output)?;
        let files = ClipFiles { input, output, partial: file.path() };
        let ClipReport { width, height, run, mut warnings, .. } =
            self.dehazer.dehaze_clip(files, &self.plan.video_options, self.stop, on_progress)?;
        warnings.extend(self.plan.has_haze_maps.then(|| NO_HAZE_MAP_WARNING.into()));
        let done = Done { input: input.clone(), output: output.clone(), width, height, run, losses: warnings };
        self.commit_result(job, file, input_stamp, done)
    }

    /// `pipe` is the job's input, if that can be read only once.
    pub fn process_photo(&self, job: &Job, input_stamp: Option<Stamp>, pipe: Option<RecordedPipe>) -> Result<Done> {
        let mut photo_permit = None;
        let mut reserve_memory = |size, file_bytes, pixel_bytes| {
            photo_permit = Some(self.memory.reserve_photo(size, file_bytes, pixel_bytes)?);
            self.check_stop()
        };
        let name = get_input_name(job);
        let photo = if let Some(pipe) = pipe {
            is_pipe(&job.input).then(|| Photo::check_stdin_size(name)).transpose()?;
            Photo::read_for_output(
                pipe.into_reader(),
                name,
                job.encoding.format,
                |_| Ok(()),
                |size, bytes| reserve_memory(size, 0, bytes),
            )
        } else {
            let file = Photo::open_file(name)?;
            let metadata = file.metadata().in_file(name)?;
            let _file_permit = self.memory.reserve_file(metadata.len());
            let reserve_pixels = |size, bytes| reserve_memory(size, metadata.len(), bytes);
            Photo::read_for_output(file, name, job.encoding.format, |_| Ok(()), reserve_pixels)
        };
        self.check_stop()?;
        let mut photo = photo?;
        let comparison = self.plan.comparison.as_ref().map(|(path, encoding)| -> Result<_> {
            let image =
                Pixels::from(self.dehazer.render_comparison(&photo.pixels).map_err(|error| error.with_path(name))?);
            Ok((path, Photo::from(image).encode(*encoding).in_file(path)?))
        });
        let comparison = comparison.transpose()?;
        let result = match &job.haze_map {
            Some(job) => self.dehazer.dehaze_with_haze_map(&mut photo.pixels).map(|(run, map)| (run, Some((job, map)))),
            None => self.dehazer.dehaze(&mut photo.pixels).map(|run| (run, None)),
        };
        let (run, haze_map) = result.map_err(|error| error.with_path(name))?;
        let (width, height) = (photo.pixels.width(), photo.pixels.height());
        let encoded = photo.encode(job.encoding).in_file(&job.output)?;
        let mut done =
            Done { input: job.input.clone(), output: job.output.clone(), width, height, run, losses: encoded.warnings };
        if let Some((job, map)) = haze_map {
            done = self.write_haze_map(job, map, input_stamp.clone(), done)?;
        }
        if is_pipe(&job.output) {
            files::write_to_stdout(&encoded.bytes)?;
        } else {
            let _guard = self.lock_for_write()?;
            let file = write_output_temp_file(&job.input, &job.output, &encoded.bytes)?;
            done = self.commit_result(job, file, input_stamp, done)?;
        }
        if let Some((path, image)) = comparison {
            let _guard = self.lock_for_write()?;
            files::persist_temp_file(
                write_output_temp_file(&job.input, path, &image.bytes)?,
                path,
                self.plan.overwrite,
            )?;
        }
        Ok(done)
    }

    fn write_haze_map(&self, job: &Job, map: HazeMap, input_stamp: Option<Stamp>, done: Done) -> Result<Done> {
        let encoded = Photo::from(Pixels::from(DynamicImage::from(map))).encode(job.encoding).in_file(&job.output)?;
        let _guard = self.lock_for_write()?;
        self.commit_result(job, write_output_temp_file(&job.input, &job.output, &encoded.bytes)?, input_stamp, done)
    }

    /// Saves the provenance record if `input_stamp` is given, and then renames `file` to the job's output.
    fn commit_result(
        &self,
        job: &Job,
        file: NamedTempFile,
        input_stamp: Option<Stamp>,
        mut done: Done,
    ) -> Result<Done> {
        let size = [done.width, done.height];
        let record = input_stamp
            .map(|stamp| Record::create(job, stamp, self.hash_settings(job), file.path(), size, self.stop))
            .transpose()?;
        if !self.plan.overwrite {
            check_output_replaceable(job, self.stop)?;
        }
        let is_saved = record.as_ref().map(|record| record.save(job).is_ok());
        files::persist_temp_file(file, &job.output, self.plan.overwrite || job.stale_sha256.is_some())?;
        match record {
            Some(record) if is_saved == Some(true) => record.save_output_stamp(job),
            Some(_) => done.losses.push(UNRECORDED_WARNING.into()),
            None => {}
        }
        Ok(done)
    }
}

/// Creates the temporary file for `output`, and any missing directory, with no more permissions than `input` has.
pub(super) fn create_output_temp_file(input: &Path, output: &Path) -> Result<NamedTempFile> {
    files::create_parent_directory_like(output, input)?;
    let file = files::create_sibling_temp_file(output)?;
    // Standard input has meaningful permissions only if it is redirected from a file.
    let source = if is_pipe(input) { Some(Path::new("/dev/stdin")).filter(|path| path.is_file()) } else { Some(input) };
    files::restrict_permissions(file.as_file(), source.as_slice());
    Ok(file)
}

fn write_output_temp_file(input: &Path, output: &Path, bytes: &[u8]) -> Result<NamedTempFile> {
    let mut file = create_output_temp_file(input, output)?;
    file.write_all(bytes).in_file(output)?;
    Ok(file)
}
