//! PSNR and SSIM of C-contiguous RGB arrays, which are read in place.

use numpy::{PyReadonlyArray3, PyUntypedArrayMethods};
use pyo3::prelude::*;
use tnet_engine::metrics::{SsimVariant, compute_sample_psnr, compute_sample_ssim};
use tnet_engine::{Error, Result};

use crate::arrays::{Sample, create_float_range_error};
use crate::error::IntoPyResult;

/// A prediction and its ground truth, of equal shape.
#[derive(FromPyObject)]
pub enum ArrayPair<'py> {
    Bytes(PyReadonlyArray3<'py, u8>, PyReadonlyArray3<'py, u8>),
    Mixed(PyReadonlyArray3<'py, f32>, PyReadonlyArray3<'py, u8>),
    Floats(PyReadonlyArray3<'py, f32>, PyReadonlyArray3<'py, f32>),
}

/// Evaluates `$metric` without the GIL, with the other names bound to the samples of `$pair` and its `[width, height]`.
macro_rules! compute_metric {
    ($py:expr, $pair:expr, |$prediction:ident, $ground_truth:ident, $size:pat_param| $metric:expr) => {
        compute_metric!($py, $pair, [Bytes, Mixed, Floats], |$prediction, $ground_truth, $size| $metric)
    };
    ($py:expr, $pair:expr, [$($variant:ident),*], |$prediction:ident, $ground_truth:ident, $size:pat_param| $metric:expr) => {
        match $pair {
            $(ArrayPair::$variant(prediction, ground_truth) => {
                let $size = [ground_truth.shape()[1], ground_truth.shape()[0]];
                let ($prediction, $ground_truth) = (prediction.as_slice()?, ground_truth.as_slice()?);
                $py.detach(|| check_ground_truth($ground_truth).map(|()| $metric)).into_py_result()
            })*
        }
    };
}

/// A prediction is not checked, since it may be unclamped.
fn check_ground_truth<S: Sample>(samples: &[S]) -> Result<()> {
    let is_valid = samples.iter().fold(true, |is_valid, sample| is_valid & sample.is_valid());
    is_valid.ok_or_else(|| create_float_range_error("ground_truth"))
}

pub fn parse_ssim_variant(name: &str) -> Result<SsimVariant> {
    serde_json::from_value(name.into()).map_err(|cause| Error::Usage(format!("invalid SSIM variant: {cause}")))
}

#[pyfunction]
pub fn compute_psnr(py: Python<'_>, pair: ArrayPair<'_>) -> PyResult<f64> {
    compute_metric!(py, pair, |prediction, ground_truth, _| compute_sample_psnr(prediction, ground_truth))
}

#[pyfunction]
pub fn compute_ssim(py: Python<'_>, pair: ArrayPair<'_>, variant: &str) -> PyResult<f64> {
    let variant = parse_ssim_variant(variant).into_py_result()?;
    let result = compute_metric!(py, pair, |prediction, ground_truth, size| {
        compute_sample_ssim(prediction, ground_truth, size, variant)
            .ok_or_else(|| Error::Usage(format!("the {}x{} image is smaller than the SSIM window", size[0], size[1])))
    });
    result?.into_py_result()
}
