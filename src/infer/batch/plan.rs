//! Expands a request into jobs, and rejects outputs that would overwrite an input or each other.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::input_list::{compute_relative_path, read_input_list};
use super::inputs::list_inputs;
use super::job::{
    Job, create_file_job, create_single_job, get_output_directory, get_output_format, get_single_output_directory,
};
use super::output_names::disambiguate_outputs;
use super::paths::{check_output, resolve_path, to_absolute_path};
use super::request::{Request, is_pipe, reject_usage, validate_request};
use crate::infer::video::ClipOptions;
use crate::media::Encoding;
use crate::{Error, FileContext, Result};

/// A request that has been validated against the file system. Creating it writes nothing.
#[derive(Debug, Default)]
pub struct Plan {
    pub(super) jobs: Vec<Job>,
    /// Jobs with an output that exists. Whether each is done depends on the dehazer's settings.
    pub(super) unverified_jobs: Vec<Job>,
    /// Each rejected input and its error.
    pub(super) failures: Vec<(PathBuf, Error)>,
    /// Files in input directories that are neither photos nor videos.
    pub(super) ignored_count: usize,
    pub(super) overwrite: bool,
    /// Whether the request names its output.
    pub(super) has_output_path: bool,
    pub(super) comparison: Option<(PathBuf, Encoding)>,
    pub(super) video_options: ClipOptions,
    pub(super) has_haze_maps: bool,
    is_single: bool,
}

impl Plan {
    /// Lists the inputs, and assigns an output path to each.
    pub fn new(request: &Request) -> Result<Self> {
        let is_single = matches!(&request.inputs[..], [input] if is_pipe(input) || !input.is_dir());
        validate_request(request, is_single)?;
        let (video_options, has_haze_maps) = (request.clips.clone(), request.haze_map.is_some());
        let mut plan =
            Self { overwrite: request.overwrite, video_options, has_haze_maps, is_single, ..Self::default() };
        plan.has_output_path = request.output.is_some();
        let mut jobs = match &request.input_list {
            Some(list_path) => plan.find_listed_jobs(request, list_path)?,
            None if is_single => vec![create_single_job(request, &request.inputs[0])?],
            None => plan.find_jobs(request)?,
        };
        if !is_single || request.output.is_none() || get_single_output_directory(request).is_some() {
            disambiguate_outputs(&mut jobs);
        }
        let inputs = resolve_inputs(&jobs);
        if let Some(path) = &request.compare {
            plan.comparison = Some((path.clone(), get_comparison_encoding(request, path, &jobs[0], &inputs)?));
        }
        if !is_single {
            // On a second run, `*.jpg` also matches the outputs of the first.
            let outputs = jobs.iter().flat_map(Job::iterate_outputs);
            let outputs = outputs.filter(|job| job.is_haze_map || request.output.is_none());
            let outputs: HashSet<_> = outputs.map(|job| to_absolute_path(&job.output)).collect();
            jobs.retain(|job| !outputs.contains(&to_absolute_path(&job.input)));
        }
        let remaining_inputs = resolve_inputs(&jobs);
        let is_resumable = !request.overwrite
            && request.compare.is_none()
            && (!is_single || get_single_output_directory(request).is_some());
        let mut inputs_by_output: HashMap<PathBuf, PathBuf> = HashMap::new();
        // Returns whether the output exists, and may be an earlier result.
        let mut claim_output = |job: &Job, is_in_shard: bool| {
            let output = resolve_path(&job.output);
            let first_input = inputs_by_output.entry(output.clone()).or_insert_with(|| job.input.clone());
            if !is_in_shard || is_pipe(&job.output) {
                Ok(false)
            } else if *first_input != job.input {
                let (output, first) = (job.output.display(), first_input.display());
                let cause = format!("its output {output} is also the output of {first}; process it separately");
                Err(Error::file(&job.input, cause))
            } else if is_resumable && job.input.is_file() && job.output.is_file() && !remaining_inputs.contains(&output)
            {
                Ok(true)
            } else {
                check_output(&job.output, &inputs, request.overwrite).map(|()| false)
            }
        };
        for job in jobs {
            let is_in_shard = request.shard.is_none_or(|shard| shard.contains(&job.relative_path));
            let mut claims = job.iterate_outputs().map(|job| claim_output(job, is_in_shard));
            let needs_verification = claims.try_fold(false, |any_exists, exists| Ok(any_exists | exists?));
            drop(claims);
            match needs_verification {
                _ if !is_in_shard => {}
                Ok(true) => plan.unverified_jobs.push(job),
                Ok(false) => plan.jobs.push(job),
                Err(failure) if is_single => return Err(failure),
                Err(failure) => plan.failures.push((job.input, failure)),
            }
        }
        Ok(plan)
    }

    /// The number of files to process, including those whose existing result may prove up to date.
    pub fn files(&self) -> usize {
        self.jobs.len() + self.unverified_jobs.len()
    }

    /// Whether the request has exactly one input, which is not a directory.
    #[doc(hidden)]
    pub fn is_single(&self) -> bool {
        self.is_single
    }

    #[doc(hidden)]
    pub fn writes_to_pipe(&self) -> bool {
        self.jobs.iter().any(|job| is_pipe(&job.output))
    }

    fn find_jobs(&mut self, request: &Request) -> Result<Vec<Job>> {
        let (mut jobs, mut seen_inputs) = (Vec::new(), HashSet::new());
        let directories = request.inputs.iter().filter(|input| input.is_dir());
        let get_output_directories = |directory| {
            let haze_maps =
                request.haze_map.as_deref().map(|path| get_output_directory(request, Some(path), directory));
            Ok((
                directory,
                (get_output_directory(request, request.output.as_deref(), directory)?, haze_maps.transpose()?),
            ))
        };
        let output_directories: HashMap<&Path, _> =
            directories.map(PathBuf::as_path).map(get_output_directories).collect::<Result<_>>()?;
        let results = output_directories.values().map(|(results, _)| results);
        let excluded = results.chain(&request.output).chain(&request.haze_map).map(|path| resolve_path(path)).collect();
        for input in request.inputs.iter().filter(|input| seen_inputs.insert(to_absolute_path(input))) {
            let Some((output_directory, haze_map_directory)) = output_directories.get(input.as_path()) else {
                match create_file_job(request, input, request.output.as_deref()) {
                    Ok(job) => jobs.push(job.with_haze_map_in(request.haze_map.as_deref())),
                    Err(failure) => self.failures.push((input.clone(), failure)),
                }
                continue;
            };
            jobs.extend(self.list_directory(input, &excluded).into_iter().map(|(path, is_video)| {
                let relative_path = path.strip_prefix(input).expect("a scan returns paths under its root").to_owned();
                let job = Job::new(&path, output_directory.join(&relative_path), is_video, request.encoding);
                Job { relative_path, ..job }.with_output_extension().with_haze_map_in(haze_map_directory.as_deref())
            }));
        }
        Ok(jobs)
    }

    /// A directory in the list is expanded to its files. A file that is listed twice has one job.
    fn find_listed_jobs(&mut self, request: &Request, list_path: &Path) -> Result<Vec<Job>> {
        let current_directory = std::env::current_dir().in_file(".")?;
        let excluded = request.output.iter().chain(&request.haze_map).map(|path| resolve_path(path)).collect();
        let (mut jobs, mut seen_inputs) = (Vec::new(), HashSet::new());
        for entry in read_input_list(list_path)? {
            let inputs = match entry.is_dir() {
                true => self.list_directory(&entry, &excluded).into_iter().map(|(path, _)| path).collect(),
                false => vec![entry],
            };
            for input in inputs {
                let relative_path = compute_relative_path(&input, &current_directory);
                if !seen_inputs.insert((resolve_path(&input), relative_path.clone())) {
                    continue;
                }
                let directory = request.output.as_ref().map(|output| output.join(&relative_path));
                match create_file_job(request, &input, directory.as_deref().and_then(Path::parent)) {
                    Ok(job) => jobs.push(Job { relative_path, ..job }.with_haze_map_in(request.haze_map.as_deref())),
                    Err(_) if request.shard.is_some_and(|shard| !shard.contains(&relative_path)) => {}
                    Err(_) if input.is_relative() && matches!(input.try_exists(), Ok(false)) => {
                        let cause = "no such file; a relative path in an input list starts at the current directory";
                        self.failures.push((input.clone(), Error::file(input, cause)));
                    }
                    Err(failure) => self.failures.push((input, failure)),
                }
            }
        }
        Ok(jobs)
    }

    /// Returns each file under `directory` and whether it is a video, and records the failures.
    fn list_directory(&mut self, directory: &Path, excluded: &HashSet<PathBuf>) -> Vec<(PathBuf, bool)> {
        let listing = list_inputs(directory, excluded);
        if listing.files.is_empty() && listing.failures.is_empty() {
            self.failures.push((directory.into(), Error::file(directory, "there are no photos in this directory")));
        }
        self.failures.extend(listing.failures);
        self.ignored_count += listing.ignored_count;
        listing.files
    }
}

fn resolve_inputs(jobs: &[Job]) -> HashSet<PathBuf> {
    jobs.iter().filter(|job| !is_pipe(&job.input)).map(|job| resolve_path(&job.input)).collect()
}

fn get_comparison_encoding(request: &Request, path: &Path, job: &Job, inputs: &HashSet<PathBuf>) -> Result<Encoding> {
    let format = get_output_format(path)?;
    if resolve_path(path) == resolve_path(&job.output) {
        return reject_usage(format!("{}: the comparison image and the result have the same path", path.display()));
    }
    if job.haze_map.as_ref().is_some_and(|haze_map| resolve_path(&haze_map.output) == resolve_path(path)) {
        return reject_usage(format!("{}: the comparison image and the haze map have the same path", path.display()));
    }
    check_output(path, inputs, request.overwrite)?;
    Ok(Encoding { format: Some(format), ..request.encoding })
}
