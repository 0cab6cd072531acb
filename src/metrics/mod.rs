//! PSNR, SSIM and CIEDE2000, as scikit-image defines them for RGB with a data range of 1.

mod box_ssim;
mod ciede2000;
mod csv_report;
mod evaluation_set;
mod predictions;
mod report;
mod sheet;
mod ssim;

use std::fmt::{Display, Formatter};

use image::{ImageBuffer, Rgb, RgbImage};

use crate::media::PIXELS_PER_TASK;
use serde::Serialize;

pub use ciede2000::compute_ciede2000;
pub use csv_report::{check_csv_path, write_csv};
pub use evaluation_set::EvaluationSet;
pub use predictions::PredictionIndex;
pub use report::{EvaluationReport, ImageMetrics, PredictionSource, evaluate_examples, evaluate_methods};
pub use sheet::SheetRequest;
pub use ssim::{SsimVariant, compute_sample_ssim, compute_ssim};

/// SSIM's stabilising constants, for a data range of 1.
const C1: f64 = 0.01 * 0.01;
const C2: f64 = 0.03 * 0.03;

/// A sample type of the images that the metrics accept.
pub trait MetricSample: image::Primitive + Into<f64> + Sync {
    const PEAK: f64;

    /// Returns `Some` for 8-bit samples, which have a fast path.
    fn as_bytes(_: &[Self]) -> Option<&[u8]> {
        None
    }

    /// The sum of squared differences, with samples normalised to [0, 1].
    fn sum_squared_errors<T: MetricSample>(prediction: &[Self], ground_truth: &[T]) -> f64 {
        if let (Some(prediction), Some(ground_truth)) = (Self::as_bytes(prediction), T::as_bytes(ground_truth)) {
            return sum_squared_byte_errors(prediction, ground_truth);
        }
        let error =
            |(&prediction, &ground_truth): (&Self, &T)| prediction.into() / Self::PEAK - ground_truth.into() / T::PEAK;
        prediction.iter().zip(ground_truth).map(error).map(|error| error * error).sum()
    }
}

impl MetricSample for f32 {
    const PEAK: f64 = 1.0;
}

impl MetricSample for u8 {
    const PEAK: f64 = 255.0;

    fn as_bytes(values: &[u8]) -> Option<&[u8]> {
        Some(values)
    }
}

fn sum_squared_byte_errors(prediction: &[u8], ground_truth: &[u8]) -> f64 {
    const MAX_U32_CHUNK_LENGTH: usize = 1 << 16;
    let sum_chunk = |(prediction, ground_truth): (&[u8], &[u8])| {
        prediction
            .iter()
            .zip(ground_truth)
            .map(|(&prediction, &ground_truth)| u32::from(prediction.abs_diff(ground_truth)).pow(2))
            .sum::<u32>()
    };
    prediction
        .chunks(MAX_U32_CHUNK_LENGTH)
        .zip(ground_truth.chunks(MAX_U32_CHUNK_LENGTH))
        .map(sum_chunk)
        .map(f64::from)
        .sum::<f64>()
        / (255.0 * 255.0)
}

/// Returns the PSNR in dB, which is infinite for identical images. The dimensions must be equal.
pub fn compute_psnr<V: MetricSample>(prediction: &ImageBuffer<Rgb<V>, Vec<V>>, ground_truth: &RgbImage) -> f64
where
    Rgb<V>: image::Pixel<Subpixel = V>,
{
    assert_eq!(prediction.dimensions(), ground_truth.dimensions());
    compute_sample_psnr::<V, u8>(prediction, ground_truth)
}

/// Like [`compute_psnr`], for slices of equal length.
pub fn compute_sample_psnr<V: MetricSample, T: MetricSample>(prediction: &[V], ground_truth: &[T]) -> f64 {
    -10.0 * (V::sum_squared_errors(prediction, ground_truth) / ground_truth.len() as f64).log10()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Score {
    pub psnr: f64,
    /// `None` for an image smaller than the SSIM window.
    pub ssim: Option<f64>,
    /// `None` in a training run's validation, which does not need it.
    pub ciede2000: Option<f64>,
}

impl Score {
    /// The dimensions of `prediction` and `ground_truth` must be equal.
    pub fn compute<V: MetricSample>(
        prediction: &ImageBuffer<Rgb<V>, Vec<V>>,
        ground_truth: &RgbImage,
        variant: SsimVariant,
    ) -> Self
    where
        Rgb<V>: image::Pixel<Subpixel = V>,
    {
        let (psnr, ssim) = (compute_psnr(prediction, ground_truth), compute_ssim(prediction, ground_truth, variant));
        Self { psnr, ssim, ciede2000: None }
    }

    /// Like [`Score::compute`], and also computes the colour difference. It runs on the current rayon pool.
    pub fn compute_all<V: MetricSample>(
        prediction: &ImageBuffer<Rgb<V>, Vec<V>>,
        ground_truth: &RgbImage,
        variant: SsimVariant,
    ) -> Self
    where
        Rgb<V>: image::Pixel<Subpixel = V>,
    {
        let compute_score = || Self::compute(prediction, ground_truth, variant);
        let compute_difference = || compute_ciede2000(prediction, ground_truth);
        let (score, ciede2000) = match ground_truth.len() / 3 > PIXELS_PER_TASK {
            true => rayon::join(compute_score, compute_difference),
            false => (compute_score(), compute_difference()),
        };
        Self { ciede2000: Some(ciede2000), ..score }
    }

    /// PSNR is averaged in dB, and the others over the images that have them.
    pub fn mean(scores: impl Iterator<Item = Self> + Clone) -> Option<Self> {
        let psnr = compute_mean(scores.clone().map(|score| score.psnr))?;
        let ssim = compute_mean(scores.clone().filter_map(|score| score.ssim));
        Some(Self { psnr, ssim, ciede2000: compute_mean(scores.filter_map(|score| score.ciede2000)) })
    }
}

impl Display for Score {
    fn fmt(&self, formatter: &mut Formatter) -> std::fmt::Result {
        write!(formatter, "PSNR {:.2} dB", self.psnr)?;
        self.ssim.map_or(Ok(()), |ssim| write!(formatter, ", SSIM {ssim:.4}"))
    }
}

fn compute_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) = values.fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
    (count > 0.0).then(|| sum / count)
}
