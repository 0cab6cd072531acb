//! Guided upsampling: applies the network's result at the working size to the full-resolution image.
//!
//! `export::guided_filter` mirrors it in ONNX.

mod affine_map;
mod bilinear;
mod brightness;
mod correction;
mod flat_regions;
mod math;

pub use affine_map::{AffineCoefficients, AffineMap, CHANNEL_REGULARISATION, GAIN_REGULARISATION, MAX_AIRLIGHT};
pub use bilinear::{BilinearUpsampler, compute_change};
pub use brightness::{LumaHistogram, ToneCurve};
pub use correction::Correction;
pub use flat_regions::{SIGMA_RANGE, SIGMA_SPATIAL, SLOPE_REGULARISATION, regularise_flat_regions};
pub use math::{BOX_RADIUS, add_clamped, apply_box_filter};
