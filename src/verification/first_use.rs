//! Verifies a GPU before its first use: in the concurrent launch mode, and then in the serial one if that fails.

use super::verifier::{ResultCache, TestResult};
use super::{Scope, SelfTest, Verifier};
use crate::backend::cuda::{Gpu, LaunchMode};
use crate::backend::{Device, DeviceOptions};
use crate::{Error, Result};

/// Also returns how the GPU failed in the concurrent launch mode, if it is opened in the serial mode for that reason.
pub(crate) fn open_verified_gpu(
    ordinal: usize,
    options: &DeviceOptions,
    scope: Scope,
) -> Result<(Gpu, Option<String>)> {
    let mut attempts = Attempts { ordinal, options, scope, self_test: None };
    let reason = match attempts.verify(LaunchMode::Concurrent)? {
        Attempt::Passed(gpu) => return Ok((gpu, None)),
        Attempt::Failed(reason) => reason,
    };
    let retry = match attempts.verify(LaunchMode::Serial) {
        Ok(Attempt::Passed(gpu)) => return Ok((gpu, Some(reason))),
        Ok(Attempt::Failed(retry_reason)) => format!("it also failed {}: {retry_reason}", LaunchMode::Serial),
        Err(error) => format!("the next process will retry {}, as this one cannot: {error}", LaunchMode::Serial),
    };
    Err(Error::Device(format!("cuda:{ordinal} failed verification: {reason}; {retry}")))
}

enum Attempt {
    Passed(Gpu),
    /// Holds the reason. The context has been released, so that a retry gets a new one.
    Failed(String),
}

/// The state that the attempts to verify one GPU share.
struct Attempts<'a> {
    ordinal: usize,
    options: &'a DeviceOptions,
    scope: Scope,
    /// Created by the first cache miss.
    self_test: Option<SelfTest>,
}

impl Attempts<'_> {
    /// Returns an error if the GPU cannot be opened or is out of memory, since neither is a failed self-test.
    fn verify(&mut self, mode: LaunchMode) -> Result<Attempt> {
        match ResultCache::open(self.ordinal, mode)?.load(self.scope) {
            Some(TestResult::Passed) => {
                return Gpu::open(self.ordinal, mode, self.options.checked).map(Attempt::Passed);
            }
            Some(TestResult::Failed { reason }) => return Ok(Attempt::Failed(format!("{reason} (cached result)"))),
            None => {}
        }
        let verifier = Verifier::open(self.ordinal, mode, self.options)?;
        let self_test = match &self.self_test {
            Some(self_test) => self_test,
            None => {
                let cpu = Device::open_cpu(&DeviceOptions { memory: None, ..self.options.clone() })?;
                self.self_test.insert(SelfTest::new(self.scope, &cpu)?)
            }
        };
        match verifier.run(self_test) {
            Err(error) if error.is_out_of_memory() => Err(error),
            result => Ok(match TestResult::from_result(&result) {
                TestResult::Passed => Attempt::Passed(verifier.into_gpu()),
                TestResult::Failed { reason } => Attempt::Failed(reason),
            }),
        }
    }
}
