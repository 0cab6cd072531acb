//! Converts the library's errors to the exceptions in `tnet_engine/errors.py`.

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tnet_engine::Error;

/// Converts a library result to a Python result. The orphan rule forbids `impl From<Error> for PyErr`.
pub trait IntoPyResult<T> {
    fn into_py_result(self) -> PyResult<T>;
}

impl<T> IntoPyResult<T> for tnet_engine::Result<T> {
    fn into_py_result(self) -> PyResult<T> {
        self.map_err(|error| match get_exception_name(&error) {
            Some(class_name) => create_exception(class_name, error.to_string()),
            None => PyKeyboardInterrupt::new_err(()),
        })
    }
}

/// Returns an instance of `tnet_engine.errors.{class_name}`.
pub fn create_exception(class_name: &str, message: String) -> PyErr {
    Python::attach(|py| {
        let exception = py.import("tnet_engine.errors").and_then(|errors| errors.call_method1(class_name, (message,)));
        exception.map_or_else(|error| error, PyErr::from_value)
    })
}

/// Returns `None` for an interruption.
fn get_exception_name(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::InFile { error, .. } => return get_exception_name(error),
        Error::Interrupted => return None,
        Error::Usage(_) => "UsageError",
        Error::Training(error) if error.is_usage_error() => "UsageError",
        Error::Training(_) => "TrainingError",
        Error::AlreadyExists { .. } | Error::OutputConflict { .. } => "OutputExistsError",
        Error::File { .. }
        | Error::UnsupportedBitDepth { .. }
        | Error::UnsupportedStream { .. }
        | Error::PartlyDecodableVideo { .. } => "FileError",
        Error::Device(_) => "DeviceError",
        Error::NotFinite => "NotFiniteError",
        error if error.is_out_of_memory() => "OutOfMemoryError",
        _ => "Error",
    })
}

/// Issues a `tnet_engine.EngineWarning`.
pub fn issue_warning(py: Python<'_>, message: String) -> PyResult<()> {
    py.import("tnet_engine.errors")?.call_method1("issue_warning", (message,)).map(drop)
}
