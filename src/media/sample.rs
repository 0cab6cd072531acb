//! Integer sample types, and the buffers that hold them.

use bytesize::ByteSize;
use image::{ImageBuffer, Pixel};

/// The minimum number of pixels in a parallel task. Smaller tasks cost more to schedule than they save.
pub(crate) const PIXELS_PER_TASK: usize = 1 << 16;

/// Adding 1.5 * 2^23 leaves the nearest integer in the low bits, in two's complement. Unlike a cast, it vectorises.
pub(super) const ROUNDING_BIAS: f32 = 12_582_912.0;

/// An unsigned integer sample whose range represents [0, 1].
pub(crate) trait IntegerSample: bytemuck::Pod + Send + Sync + Into<f32> {
    const MAX_VALUE: f32;
    fn from_low_bits(bits: u32) -> Self;

    #[inline]
    fn to_normalised(self) -> f32 {
        self.into() * (1.0 / Self::MAX_VALUE)
    }

    /// Clamps and rounds `value`. NaN gives 0.
    #[inline]
    fn from_normalised(value: f32) -> Self {
        let biased = if value > -1.0 { value } else { -1.0 } * Self::MAX_VALUE + ROUNDING_BIAS;
        // Clamping the integer compiles to a saturating pack.
        let code = biased.to_bits().wrapping_sub(ROUNDING_BIAS.to_bits()) as i32;
        Self::from_low_bits(code.clamp(0, Self::MAX_VALUE as i32) as u32)
    }

    /// Like [`IntegerSample::from_normalised`], for a `code` that is clamped to [0, `max_code`].
    #[inline]
    fn from_code(code: f32, max_code: f32) -> Self {
        let code = if code > 0.0 { code } else { 0.0 };
        Self::from_low_bits((if code < max_code { code } else { max_code } + ROUNDING_BIAS).to_bits())
    }
}

impl IntegerSample for u8 {
    const MAX_VALUE: f32 = 255.0;

    #[inline]
    fn from_low_bits(bits: u32) -> Self {
        bits as u8
    }
}

impl IntegerSample for u16 {
    const MAX_VALUE: f32 = 65535.0;

    #[inline]
    fn from_low_bits(bits: u32) -> Self {
        bits as u16
    }
}

/// Returns `count` zeroed samples, or an error message if the allocation fails.
pub fn allocate<S: bytemuck::Pod>(count: usize) -> Result<Vec<S>, String> {
    let mut samples = bytemuck::allocation::try_zeroed_vec(count).map_err(|()| {
        format!("cannot allocate {} of memory for the pixels", ByteSize((count * size_of::<S>()) as u64))
    })?;
    advise_huge_pages(&mut samples);
    Ok(samples)
}

/// Like `to_vec`, with the huge pages of [`allocate`].
pub(crate) fn copy_samples<S: bytemuck::Pod>(samples: &[S]) -> Vec<S> {
    let mut copy = Vec::with_capacity(samples.len());
    advise_huge_pages(copy.spare_capacity_mut());
    copy.extend_from_slice(samples);
    copy
}

/// Like `vec![0; count]`, with the huge pages of [`allocate`].
pub(crate) fn create_zeroed_samples<S: bytemuck::Pod>(count: usize) -> Vec<S> {
    let mut samples = bytemuck::zeroed_vec(count);
    advise_huge_pages(&mut samples);
    samples
}

/// With 4 KiB pages, the page faults of a photo's buffer take as long as decoding a JPEG into it.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn advise_huge_pages<T>(buffer: &mut [T]) {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE_BYTES: usize = 2 << 20;
        let start = buffer.as_mut_ptr().cast::<u8>();
        let offset = start.align_offset(HUGE_PAGE_BYTES);
        let length = size_of_val(buffer).saturating_sub(offset) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        if length > 0 {
            // SAFETY: the range is aligned and lies in `buffer`, and this advice does not change its content.
            unsafe { libc::madvise(start.add(offset).cast(), length, libc::MADV_HUGEPAGE) };
        }
    }
}

/// Panics if `samples` has fewer than `width * height` pixels.
pub(crate) fn create_image_buffer<P: Pixel>(
    width: usize,
    height: usize,
    samples: Vec<P::Subpixel>,
) -> ImageBuffer<P, Vec<P::Subpixel>> {
    ImageBuffer::from_raw(width as u32, height as u32, samples).expect("a sample for each channel of each pixel")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalised_value_is_rounded_and_clamped() {
        let cases =
            [(0.5, 128, 32768), (0.002, 1, 131), (1.0, 255, 65535), (1e9, 255, 65535), (f32::INFINITY, 255, 65535)];
        let zero_cases = [0.0, -0.3, -1e9, f32::NEG_INFINITY, f32::NAN].map(|value| (value, 0, 0));
        for (value, byte, word) in cases.into_iter().chain(zero_cases) {
            assert_eq!((u8::from_normalised(value), u16::from_normalised(value)), (byte, word), "{value}");
        }
    }
}
