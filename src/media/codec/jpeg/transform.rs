//! Colour conversion, DCT and quantisation for JPEG without chroma subsampling, which is the default output.
//!
//! Each SIMD lane holds another 8x8 block, so neither the DCT nor the zigzag order needs a shuffle. The codec library
//! takes one block at a time, and twice as long. It still does the entropy coding.

use std::f32::consts::{FRAC_1_SQRT_2, PI, SQRT_2};

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x8, i32x8, u32x8};
use libjpeg_turbo_rs::common::tables::ZIGZAG_ORDER;
use libjpeg_turbo_rs::encode::tables::{
    STD_CHROMINANCE_QUANT_TABLE, STD_LUMINANCE_QUANT_TABLE, quality_scale_quant_table,
};
use libjpeg_turbo_rs::{ComponentCoefficients, JpegCoefficients};

use crate::media::LUMA_WEIGHTS;
use crate::media::sample::ROUNDING_BIAS;

/// The number of horizontally adjacent blocks that are transformed together.
const LANE_COUNT: usize = 8;
const GROUP_WIDTH: usize = 8 * LANE_COUNT;

/// One component of a group of blocks, in row-major order.
type Group<S> = [f32x8<S>; 64];
/// One row of a group's RGB samples, as six little-endian words for each lane.
type PackedRow = [[u32; LANE_COUNT]; 6];

/// Transforms the bands of an image, and reuses its buffers between them.
pub struct BandTransform {
    /// For luma and chroma.
    multipliers: [[f32; 64]; 2],
    coefficients: JpegCoefficients,
}

impl BandTransform {
    pub fn new(width: u16, quality: u8) -> Self {
        let tables = [&STD_LUMINANCE_QUANT_TABLE, &STD_CHROMINANCE_QUANT_TABLE]
            .map(|table| quality_scale_quant_table(table, quality));
        let create_component = |index: u8| ComponentCoefficients {
            blocks: Vec::new(),
            blocks_x: width.div_ceil(8).into(),
            blocks_y: 0,
            h_sampling: 1,
            v_sampling: 1,
            quant_table_index: index.min(1),
            component_id: index + 1,
        };
        let coefficients = JpegCoefficients {
            width,
            height: 0,
            data_precision: 8,
            components: (0..3).map(create_component).collect(),
            quant_tables: tables.into(),
            restart_interval: 0,
            density_unit: 0,
            x_density: 1,
            y_density: 1,
            saw_jfif_marker: true,
            adobe_transform: None,
        };
        Self { multipliers: tables.each_ref().map(compute_multipliers), coefficients }
    }

    /// `rgb` must hold from 1 to 65,535 whole rows.
    pub fn compute_coefficients(&mut self, rgb: &[u8]) -> &JpegCoefficients {
        let JpegCoefficients { width, height, components, .. } = &mut self.coefficients;
        let width = usize::from(*width);
        *height = (rgb.len() / (3 * width)) as u16;
        for component in &mut *components {
            component.blocks_y = height.div_ceil(8).into();
            component.blocks.resize(component.blocks_x * component.blocks_y, [0; 64]);
        }
        dispatch!(Level::new(), simd => transform_band(simd, rgb, width, &self.multipliers, components));
        &self.coefficients
    }
}

/// The factors that divide by the quantisation `table`, and remove the scale of [`apply_scaled_dct`] on both axes.
fn compute_multipliers(table: &[u16; 64]) -> [f32; 64] {
    let get_scale = |frequency: usize| if frequency == 0 { 1.0 } else { SQRT_2 * (frequency as f32 * PI / 16.0).cos() };
    std::array::from_fn(|index| (8.0 * get_scale(index / 8) * get_scale(index % 8) * f32::from(table[index])).recip())
}

#[inline(always)]
fn transform_band<S: Simd>(
    simd: S,
    rgb: &[u8],
    width: usize,
    multipliers: &[[f32; 64]; 2],
    components: &mut [ComponentCoefficients],
) {
    let mut packed_rows = [PackedRow::default(); 8];
    let mut groups = [[f32x8::splat(simd, 0.0); 64]; 3];
    for (block_row, rows) in rgb.as_chunks::<3>().0.chunks(8 * width).enumerate() {
        for left in (0..width).step_by(GROUP_WIDTH) {
            for (y, packed) in packed_rows.iter_mut().enumerate() {
                // The last row and column are repeated to fill a block.
                pack_row(&rows[(y * width).min(rows.len() - width)..][left..width], packed);
            }
            convert_to_ycbcr(simd, &packed_rows, &mut groups);
            for (group, component) in groups.iter_mut().zip(&mut *components) {
                for row in 0..8 {
                    apply_scaled_dct::<S, 1>(&mut group[8 * row..]);
                }
                for column in 0..8 {
                    apply_scaled_dct::<S, 8>(&mut group[column..]);
                }
                let blocks = &mut component.blocks[block_row * component.blocks_x..][left / 8..component.blocks_x];
                quantise_group(group, &multipliers[usize::from(component.quant_table_index)], blocks);
            }
        }
    }
}

#[inline(always)]
fn pack_row(pixels: &[[u8; 3]], packed: &mut PackedRow) {
    let pixels: &[_; GROUP_WIDTH] = match pixels.first_chunk() {
        Some(pixels) => pixels,
        None => &std::array::from_fn(|x| pixels[x.min(pixels.len() - 1)]),
    };
    let words = pixels.as_flattened().as_chunks::<4>().0;
    for (index, lanes) in packed.iter_mut().enumerate() {
        for (lane, word) in lanes.iter_mut().enumerate() {
            *word = u32::from_le_bytes(words[6 * lane + index]);
        }
    }
}

/// Applies JFIF's matrix, and centres each component on 0.
#[inline(always)]
fn convert_to_ycbcr<S: Simd>(simd: S, rows: &[PackedRow; 8], [luma, blue_chroma, red_chroma]: &mut [Group<S>; 3]) {
    let [red_weight, green_weight, blue_weight] = LUMA_WEIGHTS;
    // Three words hold four pixels.
    for (start, words) in (0..64).step_by(4).zip(rows.as_flattened().as_chunks::<3>().0) {
        for pixel in 0..4 {
            let mut rgb = [f32x8::splat(simd, 0.0); 3];
            for (index, sample) in (3 * pixel..).zip(&mut rgb) {
                let bytes = (u32x8::from_slice(simd, &words[index / 4]) >> (8 * (index % 4) as u32)) & 0xff;
                *sample = bytes.bitcast::<i32x8<S>>().to_float();
            }
            let level = rgb[0] * red_weight + rgb[1] * green_weight + rgb[2] * blue_weight;
            luma[start + pixel] = level - 128.0;
            blue_chroma[start + pixel] = (rgb[2] - level) * (0.5 / (1.0 - blue_weight));
            red_chroma[start + pixel] = (rgb[0] - level) * (0.5 / (1.0 - red_weight));
        }
    }
}

/// The 8-point DCT of Arai, Agui and Nakajima, in place on every `STRIDE`th value. Each output has its own scale.
#[inline(always)]
fn apply_scaled_dct<S: Simd, const STRIDE: usize>(values: &mut [f32x8<S>]) {
    /// The cosine and sine of π/8.
    const ROTATION: [f32; 2] = [0.923_879_5, 0.382_683_43];
    let (mut sums, mut differences) = ([values[0]; 4], [values[0]; 4]);
    for index in 0..4 {
        let (first, last) = (values[index * STRIDE], values[(7 - index) * STRIDE]);
        (sums[index], differences[index]) = (first + last, first - last);
    }
    let (outer_sum, inner_sum, outer_difference) = (sums[0] + sums[3], sums[1] + sums[2], sums[0] - sums[3]);
    let even_term = (outer_difference + sums[1] - sums[2]) * FRAC_1_SQRT_2;
    (values[0], values[4 * STRIDE]) = (outer_sum + inner_sum, outer_sum - inner_sum);
    (values[2 * STRIDE], values[6 * STRIDE]) = (outer_difference + even_term, outer_difference - even_term);

    let (outer, inner) = (differences[0] + differences[1], differences[2] + differences[3]);
    let odd_term = (differences[1] + differences[2]) * FRAC_1_SQRT_2;
    let (sum, difference) = (differences[0] + odd_term, differences[0] - odd_term);
    let rotated = [outer * ROTATION[0] + inner * ROTATION[1], inner * ROTATION[0] - outer * ROTATION[1]];
    (values[STRIDE], values[7 * STRIDE]) = (sum + rotated[0], sum - rotated[0]);
    (values[5 * STRIDE], values[3 * STRIDE]) = (difference + rotated[1], difference - rotated[1]);
}

/// Writes each lane's rounded coefficients to one of the first `blocks`, in zigzag order.
#[inline(always)]
fn quantise_group<S: Simd>(group: &Group<S>, multipliers: &[f32; 64], blocks: &mut [[i16; 64]]) {
    let mut pairs = [[0; LANE_COUNT]; 32];
    for (pair, &[first, second]) in pairs.iter_mut().zip(ZIGZAG_ORDER.as_chunks().0) {
        let low: u32x8<S> = (group[first] * multipliers[first] + ROUNDING_BIAS).bitcast();
        let high: u32x8<S> = (group[second] * multipliers[second] + ROUNDING_BIAS).bitcast();
        *pair = ((low & 0xffff) | (high << 16)).into();
    }
    for (lane, block) in (0..LANE_COUNT).zip(blocks) {
        for (coefficients, pair) in block.as_chunks_mut::<2>().0.iter_mut().zip(&pairs) {
            *coefficients = [pair[lane] as i16, (pair[lane] >> 16) as i16];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    /// JFIF's matrix from RGB to Y'CbCr, and the offset that centres each component.
    const MATRIX: [[f64; 4]; 3] =
        [[0.299, 0.587, 0.114, -128.0], [-0.168736, -0.331264, 0.5, 0.0], [0.5, -0.418688, -0.081312, 0.0]];

    /// The DCT as the JPEG standard defines it, at frequency `[u, v]`.
    fn compute_reference(get_sample: impl Fn(usize, usize) -> f64, [u, v]: [usize; 2]) -> f64 {
        let compute_basis = |frequency: usize, position: usize| match frequency {
            0 => 0.125f64.sqrt(),
            _ => 0.5 * (((2 * position + 1) * frequency) as f64 * std::f64::consts::PI / 16.0).cos(),
        };
        (0..64).map(|i| get_sample(i % 8, i / 8) * compute_basis(u, i % 8) * compute_basis(v, i / 8)).sum()
    }

    #[test]
    fn coefficients_are_nearest_to_reference() {
        let mut random = Random::new(&[4]);
        for (width, height, quality) in [(1usize, 1usize, 95), (8, 8, 100), (63, 9, 90), (64, 7, 100), (139, 17, 95)] {
            let rgb: Vec<u8> = (0..3 * width * height).map(|_| random.sample_index(256) as u8).collect();
            let mut transform = BandTransform::new(width as u16, quality);
            let coefficients = transform.compute_coefficients(&rgb);
            for (component, weights) in coefficients.components.iter().zip(MATRIX) {
                assert_eq!(component.blocks.len(), width.div_ceil(8) * height.div_ceil(8));
                let table = &coefficients.quant_tables[usize::from(component.quant_table_index)];
                for (block_index, block) in component.blocks.iter().enumerate() {
                    let [left, top] =
                        [block_index % component.blocks_x, block_index / component.blocks_x].map(|i| 8 * i);
                    let get_sample = |x: usize, y: usize| {
                        let pixel = &rgb[3 * ((top + y).min(height - 1) * width + (left + x).min(width - 1))..];
                        weights[3] + (0..3).map(|channel| weights[channel] * f64::from(pixel[channel])).sum::<f64>()
                    };
                    for (&actual, index) in block.iter().zip(ZIGZAG_ORDER) {
                        let expected = compute_reference(get_sample, [index % 8, index / 8]) / f64::from(table[index]);
                        assert!(
                            (f64::from(actual) - expected).abs() < 0.502,
                            "{width}x{height}: {actual}, not {expected}"
                        );
                    }
                }
            }
        }
    }
}
