//! Linear and smoothstep interpolation.

#[inline]
pub fn lerp(from: f32, to: f32, weight: f32) -> f32 {
    from + (to - from) * weight
}

/// The cubic Hermite curve from 0 to 1, for `fraction` in 0..=1.
#[inline(always)]
pub fn smoothstep(fraction: f32) -> f32 {
    fraction * fraction * (3.0 - 2.0 * fraction)
}
