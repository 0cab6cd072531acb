//! Admits photos, reads their uploads as memory allows, and passes them to the workers.
//!
//! An upload is not read until its memory is reserved, so a waiting request holds only its connection's buffer.

use std::time::Duration;

use bytesize::ByteSize;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Incoming};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::{Instant, timeout_at};

use super::Limits;
use super::parameters::Parameters;
use super::processor::Processor;
use super::reply::{HttpError, Reply};
use super::upload::Upload;
use crate::infer::{Dehazer, MemoryBudget};
use crate::plural::format_count;
use crate::worker_pool::catch_panic;

/// An upload fails after this long without data, since later uploads may be waiting for its memory.
const UPLOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// The reservation for a body without `Content-Length`.
const CHUNKED_BODY_BYTES: u64 = 16 << 20;
/// The unit of `upload_memory`, which keeps a reservation within `u32`.
const BYTES_PER_PERMIT: u64 = 1 << 10;
const NEVER_CLOSED: &str = "the semaphore is never closed";

pub(super) struct JobQueue {
    limits: Limits,
    processor: Processor,
    max_reservation_bytes: u64,
    slots: Semaphore,
    upload_memory: Semaphore,
    /// Lets one upload at a time exceed its reservation. Waiting for a larger one instead could deadlock.
    overflow_lock: Semaphore,
}

impl JobQueue {
    pub fn new(dehazer: &'static Dehazer, limits: Limits) -> Self {
        let memory = MemoryBudget::new(dehazer, dehazer.count_workers(), false);
        let max_reservation_bytes = memory.get_file_limit();
        let upload_memory = Semaphore::new(max_reservation_bytes.div_ceil(BYTES_PER_PERMIT) as usize);
        let processor = Processor::new(dehazer, memory, limits.max_pixels);
        let (slots, overflow_lock) = (Semaphore::new(limits.max_queue_length), Semaphore::new(1));
        Self { limits, processor, max_reservation_bytes, slots, upload_memory, overflow_lock }
    }

    pub fn get_length(&self) -> usize {
        self.limits.max_queue_length - self.slots.available_permits()
    }

    /// Dropping the future cancels the job at its next step. The job keeps its slot in the queue until then.
    pub async fn run_job(&'static self, parameters: Parameters, body: &mut Incoming) -> Result<Reply, HttpError> {
        let deadline = Instant::now() + self.limits.timeout;
        let create_timeout_error = |_elapsed| {
            let message = format!("the photo was not processed within {:?}, the --timeout", self.limits.timeout);
            HttpError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        };
        let declared_bytes = body.size_hint().exact();
        self.check_body_size(declared_bytes.unwrap_or(0))?;
        let slot = self.slots.try_acquire().map_err(|_| {
            let message =
                format!("the queue is full, with {}; retry later", format_count(self.limits.max_queue_length, "photo"));
            HttpError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })?;
        let reserved_bytes = declared_bytes.unwrap_or(CHUNKED_BODY_BYTES).min(self.max_reservation_bytes);
        let reservation = self.upload_memory.acquire_many(reserved_bytes.div_ceil(BYTES_PER_PERMIT) as u32);
        let mut permit = timeout_at(deadline, reservation).await.map_err(create_timeout_error)?.expect(NEVER_CLOSED);
        // Every job keeps a permit until it ends, so a file that needs all of them is read and processed alone.
        let is_exclusive = reserved_bytes == self.max_reservation_bytes;
        let job_permit = permit.split(if is_exclusive { permit.num_permits() } else { 1 });
        let upload = self.read_upload(body, permit, reserved_bytes, deadline).await?;

        let (sender, receiver) = oneshot::channel();
        tokio::task::spawn_blocking(move || {
            let process = || Ok(self.processor.process_upload(upload, &parameters, || sender.is_closed()));
            let result = catch_panic(process).unwrap_or_else(|error| Err(error.into()));
            drop((slot, job_permit));
            sender.send(result).ok();
        });
        timeout_at(deadline, receiver).await.map_err(create_timeout_error)?.expect("every job sends a result")
    }

    fn check_body_size(&self, body_bytes: u64) -> Result<(), HttpError> {
        if body_bytes > self.limits.max_body_bytes {
            let limit = ByteSize(self.limits.max_body_bytes).display().si();
            let message = format!("the file exceeds the server's limit of {limit}");
            return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(())
    }

    async fn read_upload(
        &'static self,
        body: &mut Incoming,
        permit: SemaphorePermit<'static>,
        reserved_bytes: u64,
        deadline: Instant,
    ) -> Result<Upload, HttpError> {
        let create_timeout_error = |_elapsed| HttpError::new(StatusCode::REQUEST_TIMEOUT, "the upload timed out");
        let mut upload = Upload::new(permit);
        while let Some(frame) = timeout_at(deadline.min(Instant::now() + UPLOAD_IDLE_TIMEOUT), body.frame())
            .await
            .map_err(create_timeout_error)?
        {
            let frame = frame.map_err(|cause| HttpError::new(StatusCode::BAD_REQUEST, cause))?;
            let Some(data) = frame.data_ref() else { continue };
            self.check_body_size(upload.get_length() + data.len() as u64)?;
            upload.append(data);
            if upload.get_length() > reserved_bytes && upload.overflow_permit.is_none() {
                let permit = timeout_at(deadline, self.overflow_lock.acquire()).await.map_err(create_timeout_error)?;
                upload.overflow_permit = Some(permit.expect(NEVER_CLOSED));
            }
        }
        Ok(upload)
    }
}
