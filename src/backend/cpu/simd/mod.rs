//! SIMD inner loops, generic over the instruction set, which is selected at run time.

mod gemm;
mod quantised;
mod rows;
pub mod winograd;

pub use gemm::{AccumulatorInit, Gemm, GemmTransposedA};
pub use quantised::QuantisedVector;
pub use rows::ElementwiseOp;

use bytemuck::{Pod, Zeroable};
use fearless_simd::{Level, f32x16, prelude::*};

use self::winograd::InterpolationPoints;
use crate::graph::CHANNEL_BLOCK_SIZE;

/// Adding 1.5 * 2^23 rounds to the nearest integer, which is then in the low mantissa bits.
const ROUNDING_BIAS: f32 = 12_582_912.0;

/// Like `dispatch!`, for a kernel on `$operand`. A quantised kernel is compiled only for 256-bit vectors, and panics on
/// any other `$level`.
macro_rules! dispatch_operand {
    ($operand:ty, $level:expr, $simd:ident => $body:expr) => {
        fearless_simd::dispatch!($level, $simd => {
            assert!(!<$operand>::IS_QUANTISED || $crate::backend::cpu::simd::count_lanes($simd) == 8);
            $body
        })
    };
}
use dispatch_operand;

#[inline(always)]
fn count_lanes<S: Simd>(_: S) -> usize {
    S::f32s::LEN
}

pub fn is_avx2(level: Level) -> bool {
    fearless_simd::dispatch!(level, simd => count_lanes(simd) == 8)
}

/// Whether this CPU multiplies 16-bit integers at twice the rate of fp32 with AVX2. Zen 2 and Broadwell do not. VAES
/// identifies the later generations: Zen 3, Alder Lake and their successors.
pub fn has_fast_integer_products() -> bool {
    cfg_select! {
        target_arch = "x86_64" => is_x86_feature_detected!("vaes"),
        _ => false,
    }
}

/// The 16 channels of one pixel in one channel block: one cache line, and one AVX-512 register.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct ChannelVector(pub [f32; CHANNEL_BLOCK_SIZE]);

impl ChannelVector {
    pub const ZERO: Self = Self([0.0; CHANNEL_BLOCK_SIZE]);
    pub const ONE: Self = Self([1.0; CHANNEL_BLOCK_SIZE]);

    /// Block `channel_block` of a vector of `channels` values, zero-padded.
    pub fn from_channels(channel_block: usize, channels: usize, value: impl Fn(usize) -> f32) -> Self {
        Self(
            std::array::from_fn(|lane| channel_block * CHANNEL_BLOCK_SIZE + lane)
                .map(|channel| if channel < channels { value(channel) } else { 0.0 }),
        )
    }

    #[inline(always)]
    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, term)| *sum += term);
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> f32x16<S> {
        f32x16::load_array_ref(simd, &self.0)
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, value: f32x16<S>) {
        value.store_array(&mut self.0);
    }

    /// Stores native vector `part` of the 16 channels.
    #[inline(always)]
    fn store_part<S: Simd>(&mut self, part: usize, value: S::f32s) {
        value.store_slice(&mut self.0[part * S::f32s::LEN..][..S::f32s::LEN]);
    }
}

/// The 16 channels of one row of a [`Gemm`]'s source: a [`ChannelVector`] or a [`QuantisedVector`].
pub trait Operand: Pod + Send + Sync {
    const IS_QUANTISED: bool;
    const INTERPOLATION_POINTS: InterpolationPoints;
    /// The length of a weight block: the packed weights from one input channel block to one output channel block.
    const WEIGHT_BLOCK_LEN: usize;

    /// The number of [`ChannelVector`]s that store `len` values.
    fn count_vectors(len: usize) -> usize {
        (len * size_of::<Self>()).div_ceil(size_of::<ChannelVector>())
    }
}

impl Operand for ChannelVector {
    const IS_QUANTISED: bool = false;
    const INTERPOLATION_POINTS: InterpolationPoints = InterpolationPoints::INTEGER;
    const WEIGHT_BLOCK_LEN: usize = CHANNEL_BLOCK_SIZE;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    Avx512,
    Avx2,
    /// NEON on Arm, SSE on x86.
    Baseline,
}

impl InstructionSet {
    /// The instruction sets that this CPU supports, widest first.
    pub fn available() -> Vec<Self> {
        [Self::Avx512, Self::Avx2, Self::Baseline].into_iter().filter(|set| set.level().is_some()).collect()
    }

    pub(crate) fn level(self) -> Option<Level> {
        match self {
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            Self::Avx512 => Level::new().as_avx512().map(Level::Avx512),
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            Self::Avx2 => Level::new().as_avx2().map(Level::Avx2),
            #[cfg(not(any(target_arch = "x86", target_arch = "x86_64")))]
            Self::Avx512 | Self::Avx2 => None,
            Self::Baseline => Some(Level::baseline()),
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Baseline if cfg!(target_arch = "aarch64") => "NEON",
            Self::Baseline => "baseline vectors",
        }
    }
}

/// Prefetches a cache line. A no-op on Arm, which has no stable prefetch intrinsic.
#[inline(always)]
fn prefetch<T>(_line: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast())
    };
}

/// Enables flush-to-zero and denormals-are-zero on this thread. Training produces denormals, each of which costs about
/// 100 cycles on x86. Arm has no such penalty.
pub fn flush_denormals() {
    #[cfg(target_arch = "x86_64")]
    {
        const DEFAULT_WITH_FLUSH_TO_ZERO: u32 = 0x1f80 | 1 << 15 | 1 << 6;
        // SAFETY: Rust formally assumes the default floating-point environment. The only effect of this change is that
        // magnitudes below 1e-38 become zero. The thread belongs to the back end's private pool, where no index or
        // pointer depends on a float. Exceptions remain masked and rounding remains to nearest.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &DEFAULT_WITH_FLUSH_TO_ZERO, options(nostack, readonly)) };
    }
}
