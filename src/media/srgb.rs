//! The sRGB transfer function, extended to encoded values from -2 to 2 by odd symmetry.
//!
//! Its power law is a polynomial in a root of the argument, which vectorises where a lookup table or `powf` does not.
//! The coefficients are least-squares fits at Chebyshev nodes.

const MAX_ENCODED: f32 = 2.0;
const MAX_LINEAR: f32 = 4.953_846;

/// `root.powf(0.8)`, in ascending powers of `root - 1`.
const DECODING_COEFFICIENTS: [f32; 9] =
    [0.9999998, 0.8000089, -0.07997342, 0.03159598, -0.018353244, 0.01578312, 0.0002425077, -0.008185146, -0.03354356];
/// `1.055 * root.powf(5.0 / 3.0) - 0.055`, in ascending powers of `root - 1`.
const ENCODING_COEFFICIENTS: [f32; 9] =
    [1.0000006, 1.758327, 0.5860554, -0.06491042, 0.022657216, -0.011773539, 2.4291827e-5, -0.00036318853, 0.013569806];

/// Uses Estrin's scheme, whose dependency chain is half as long as Horner's.
#[inline(always)]
fn evaluate_polynomial(terms: &[f32; 9], x: f32) -> f32 {
    let square = x * x;
    let fourth_power = square * square;
    let low = (terms[0] + terms[1] * x) + (terms[2] + terms[3] * x) * square;
    let high = (terms[4] + terms[5] * x) + (terms[6] + terms[7] * x) * square;
    low + (high + terms[8] * fourth_power) * fourth_power
}

#[inline(always)]
pub(super) fn decode_srgb(encoded: f32) -> f32 {
    let magnitude = if encoded.abs() < MAX_ENCODED { encoded.abs() } else { MAX_ENCODED };
    let base = (magnitude + 0.055) * (1.0 / 1.055);
    let power = base * base * evaluate_polynomial(&DECODING_COEFFICIENTS, base.sqrt() - 1.0);
    if magnitude <= 0.04045 { magnitude * (1.0 / 12.92) } else { power }.copysign(encoded)
}

#[inline(always)]
pub(super) fn encode_srgb(linear: f32) -> f32 {
    let magnitude = if linear.abs() < MAX_LINEAR { linear.abs() } else { MAX_LINEAR };
    let power = evaluate_polynomial(&ENCODING_COEFFICIENTS, magnitude.sqrt().sqrt() - 1.0);
    if magnitude <= 0.003_130_8 { magnitude * 12.92 } else { power }.copysign(linear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polynomials_match_definition() {
        for encoded in (-2000..=2000).map(|step| f64::from(step) / 1000.0) {
            let magnitude = encoded.abs();
            let linear = if magnitude <= 0.04045 { magnitude / 12.92 } else { ((magnitude + 0.055) / 1.055).powf(2.4) };
            let linear = linear.copysign(encoded);
            assert!((f64::from(decode_srgb(encoded as f32)) - linear).abs() <= 3e-6 * linear.abs(), "{encoded}");
            assert!((f64::from(encode_srgb(linear as f32)) - encoded).abs() < 2e-6, "{encoded}");
        }
    }
}
