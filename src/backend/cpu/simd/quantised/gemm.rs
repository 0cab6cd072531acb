//! The register tile of a quantised [`Gemm`].

use super::{QuantisedVector, WEIGHT_BLOCK_LEN};
use crate::backend::cpu::simd::{AccumulatorInit, ChannelVector, Gemm};

#[cfg(target_arch = "x86_64")]
const SOURCE_PREFETCH_BYTES: usize = 1536;

impl<O> Gemm<'_, O> {
    /// Computes `ROWS` rows of one point and output channel block. `first` is their index in each source.
    ///
    /// # Safety
    /// The CPU must have AVX2 and FMA, and `O` must be [`QuantisedVector`]. `output` and each source from `first` must
    /// have `ROWS` values, and `weights` one weight block for each source.
    #[inline(always)]
    pub unsafe fn compute_quantised_tile<const ROWS: usize>(
        &self,
        (first, output_block): (usize, usize),
        weights: *const ChannelVector,
        output: *mut ChannelVector,
    ) {
        let mut initial_value = match self.init {
            AccumulatorInit::Zero => Some(&ChannelVector::ZERO),
            AccumulatorInit::Bias(bias) => Some(&bias[output_block]),
            AccumulatorInit::Output => None,
        };
        for (index, (source, scale)) in self.sources.iter().zip(self.scales).enumerate() {
            // SAFETY: the caller guarantees the instruction set, the type and the extents.
            unsafe {
                let (source, weights) = (source.as_ptr().add(first).cast(), weights.add(index * WEIGHT_BLOCK_LEN));
                match initial_value.take() {
                    Some(addend) => multiply_block::<ROWS, 0>(source, scale, weights, addend, output),
                    None => multiply_block::<ROWS, 1>(source, scale, weights, output, output),
                }
            }
        }
    }
}

/// `output[row] = addend[row * ADDEND_STRIDE] + scale * Σ source[row][lane] * weights[lane]`, for up to 6 rows.
///
/// It needs all 16 registers. Written with intrinsics, LLVM reassociates the integer sums and spills them.
///
/// # Safety
/// The CPU must have AVX2 and FMA. `weights` must point to a weight block, and the other pointers to the rows above.
#[inline(always)]
unsafe fn multiply_block<const ROWS: usize, const ADDEND_STRIDE: usize>(
    source: *const QuantisedVector,
    scale: &f32,
    weights: *const ChannelVector,
    addend: *const ChannelVector,
    output: *mut ChannelVector,
) {
    #[cfg(not(target_arch = "x86_64"))]
    unreachable!("AVX2 kernel called with {:?}", (source, scale, weights, addend, output));
    // The sums of row `r` are in `ymm{r}` and `ymm1{r}`.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller guarantees every access but the prefetches, which never fault.
    unsafe {
        std::arch::asm!(
            r".irp pair, 0, 1, 2, 3, 4, 5, 6, 7
                vmovdqa ymm6, [{weights} + 64 * \pair]
                vmovdqa ymm7, [{weights} + 64 * \pair + 32]
                .if 2 * \pair < {rows}
                    prefetcht0 [{source} + {prefetch_distance} + 64 * \pair]
                .endif
                .irp row, 0, 1, 2, 3, 4, 5
                    .if \row < {rows}
                        vpbroadcastd ymm8, dword ptr [{source} + 32 * \row + 4 * \pair]
                        .if \pair == 0
                            vpmaddwd ymm\row, ymm8, ymm6
                            vpmaddwd ymm1\row, ymm8, ymm7
                        .else
                            vpmaddwd ymm9, ymm8, ymm6
                            vpmaddwd ymm8, ymm8, ymm7
                            vpaddd ymm\row, ymm\row, ymm9
                            vpaddd ymm1\row, ymm1\row, ymm8
                        .endif
                    .endif
                .endr
            .endr
            vbroadcastss ymm8, dword ptr [{scale}]
            vmulps ymm6, ymm8, [{weights} + 64 * 8]
            vmulps ymm7, ymm8, [{weights} + 64 * 8 + 32]
            .irp row, 0, 1, 2, 3, 4, 5
                .if \row < {rows}
                    vcvtdq2ps ymm\row, ymm\row
                    vcvtdq2ps ymm1\row, ymm1\row
                    vfmadd213ps ymm\row, ymm6, [{addend} + 64 * {addend_stride} * \row]
                    vfmadd213ps ymm1\row, ymm7, [{addend} + 64 * {addend_stride} * \row + 32]
                    vmovaps [{output} + 64 * \row], ymm\row
                    vmovaps [{output} + 64 * \row + 32], ymm1\row
                .endif
            .endr",
            source = in(reg) source,
            scale = in(reg) scale,
            weights = in(reg) weights,
            addend = in(reg) addend,
            output = in(reg) output,
            rows = const ROWS,
            addend_stride = const ADDEND_STRIDE,
            prefetch_distance = const SOURCE_PREFETCH_BYTES,
            out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _, out("ymm4") _, out("ymm5") _,
            out("ymm6") _, out("ymm7") _, out("ymm8") _, out("ymm9") _, out("ymm10") _, out("ymm11") _,
            out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
            options(nostack, preserves_flags),
        );
    }
}
