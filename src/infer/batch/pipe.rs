//! Jobs that read or write a pipe. The content of a pipe, a photo or a stream, is known only once it has been read.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::Path;

use super::Done;
use super::job::Job;
use super::request::{PIPE, is_pipe, reject_usage};
use super::runner::{BatchRunner, create_output_temp_file};
use crate::infer::video::{ClipReport, StreamJob};
use crate::media::video::stream::{RecordedPipe, StreamFormat};
use crate::sync::lock;
use crate::{FileContext, Result, files};

/// Whether `input` is standard input, a named pipe or a device.
pub(super) fn is_read_once(input: &Path) -> bool {
    is_pipe(input) || !input.is_file()
}

pub(super) fn get_input_name(job: &Job) -> &Path {
    if is_pipe(&job.input) { Path::new("standard input") } else { &job.input }
}

impl BatchRunner<'_> {
    pub(super) fn process_pipe(&self, job: &Job) -> Result<Done> {
        let name = get_input_name(job);
        let mut input = match is_pipe(&job.input) {
            true => RecordedPipe::new(std::io::stdin()),
            false => RecordedPipe::new(File::open(name).in_file(name)?),
        };
        match input.detect_stream_format().in_file(name)? {
            Some(format) => self.process_stream(job, input, format),
            None if job.is_video && job.input.is_file() => self.process_stream(job, input, StreamFormat::Container),
            None if job.is_video => reject_usage(format!(
                "{} is not a video, so it cannot be written to {}",
                name.display(),
                job.output.display()
            )),
            None => self.process_photo(job, None, Some(input)),
        }
    }

    fn process_stream(&self, job: &Job, input: RecordedPipe, format: StreamFormat) -> Result<Done> {
        let input_name = get_input_name(job);
        // A stream may never end, so it goes to a file only on request.
        let output_path = Some(&*job.output).filter(|path| self.plan.has_output_path && !is_pipe(path));
        let has_photo_option =
            self.plan.comparison.is_some() || self.plan.has_haze_maps || job.encoding.format.is_some();
        if has_photo_option || (output_path.is_some() && !job.is_video) {
            let advice = "it needs standard output or a video file name, and takes no option for photos";
            return reject_usage(format!("{} is a video stream: {advice}", input_name.display()));
        }
        if output_path.is_none() && std::io::stdout().is_terminal() {
            return reject_usage("standard output is a terminal, so a video stream cannot be written to it");
        }
        #[cfg(target_os = "linux")]
        if format == StreamFormat::Y4m {
            use std::os::fd::AsFd;
            [std::io::stdin().as_fd(), std::io::stdout().as_fd()]
                .into_iter()
                .for_each(crate::media::video::enlarge_pipe);
        }
        let create_output = || -> Result<Box<dyn Write + Send>> {
            let Some(path) = output_path else { return Ok(Box::new(std::io::stdout())) };
            // The file gets its name at once: the input cannot be read again, so what is written survives a failure.
            let _guard = self.lock_for_write()?;
            let file = create_output_temp_file(&job.input, path)?;
            Ok(Box::new(files::persist_temp_file(file, path, self.plan.overwrite)?))
        };
        let stream = StreamJob {
            dehazer: self.dehazer,
            input_name,
            output_name: output_path.unwrap_or(Path::new("standard output")),
            output_path,
            options: &self.plan.video_options,
            jpeg_encoding: job.encoding,
            stop: self.stop,
            on_warning: &|warning| lock(&self.stream_warnings).push((job.input.clone(), warning.to_owned())),
        };
        let ClipReport { width, height, run, warnings, .. } = stream.run(input, format, create_output)?;
        let output = output_path.unwrap_or(Path::new(PIPE)).to_owned();
        Ok(Done { input: job.input.clone(), output, width, height, run, losses: warnings })
    }
}
