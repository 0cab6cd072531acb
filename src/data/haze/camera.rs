//! Sensor noise, quantisation and JPEG compression of the hazy image.

use image::RgbImage;
use libjpeg_turbo_rs::{PixelFormat, Subsampling};
use serde::{Deserialize, Serialize};
use zune_core::bytestream::ZCursor;
use zune_core::options::DecoderOptions;
use zune_jpeg::JpegDecoder;

use super::planar::{PlanarImage, dequantise, quantise};
use super::range::{Range, check_ranges, sample_range};
use crate::interpolation::lerp;
use crate::random::Random;

/// A recipe's `[haze.camera]` table. The default degrades nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Camera {
    noise_probability: f32,
    /// The noise's standard deviation, in 8-bit levels.
    noise_sigma: Range,
    jpeg_probability: f32,
    jpeg_quality: Range,
    /// The probability that a JPEG is 4:2:0 and not 4:4:4.
    chroma_subsampling_probability: f32,
    /// The longer side to which a smaller image is enlarged for compression. Inference shrinks a photo, and with it
    /// the JPEG's blocks, so a crop that is compressed at its own size has artefacts that inference never sees.
    jpeg_size: Range,
    /// The fraction of the compression error that is kept.
    jpeg_strength: Range,
    /// The target gets the hazy image's error times the gain of dehazing, up to this gain, so that the network
    /// learns no denoising. At 0 the target is noise-free.
    max_noise_gain: f32,
}

impl Default for Camera {
    fn default() -> Self {
        Self {
            noise_probability: 0.0,
            noise_sigma: [0.0; 2],
            jpeg_probability: 0.0,
            jpeg_quality: [75.0; 2],
            chroma_subsampling_probability: 0.0,
            jpeg_size: [0.0; 2],
            jpeg_strength: [1.0; 2],
            max_noise_gain: 0.0,
        }
    }
}

impl Camera {
    pub fn check(&self) -> crate::Result<()> {
        let entries = [
            ("noise_probability", [self.noise_probability; 2], [0.0, 1.0]),
            ("noise_sigma", self.noise_sigma, [0.0, 64.0]),
            ("jpeg_probability", [self.jpeg_probability; 2], [0.0, 1.0]),
            ("jpeg_quality", self.jpeg_quality, [1.0, 100.0]),
            ("chroma_subsampling_probability", [self.chroma_subsampling_probability; 2], [0.0, 1.0]),
            ("jpeg_size", self.jpeg_size, [0.0, 4096.0]),
            ("jpeg_strength", self.jpeg_strength, [0.0, 1.0]),
            ("max_noise_gain", [self.max_noise_gain; 2], [0.0, 100.0]),
        ];
        check_ranges("haze.camera", &entries)
    }

    /// Returns the degraded hazy image and its target. `render_row` is `Atmosphere::scatter_row`, given its depth.
    pub fn capture_pair(
        &self,
        mut scene: PlanarImage,
        random: &mut Random,
        render_row: impl Fn(usize, [&mut [f32]; 3], [&mut [f32]; 3], &mut [f32]),
    ) -> [RgbImage; 2] {
        let [width, height] = scene.size;
        let sigma =
            if random.sample_bernoulli(self.noise_probability) { sample_range(random, self.noise_sigma) } else { 0.0 };
        let mut hazy = RgbImage::new(width as u32, height as u32);
        let mut gains = vec![0.0; width * height];
        let mut hazy_row = PlanarImage { size: [width, 1], channels: [(); 3].map(|()| vec![0.0; width]) };
        let mut byte_rows = [(); 3].map(|()| vec![0; width]);
        for (y, (output, gains)) in hazy.chunks_mut(3 * width).zip(gains.chunks_mut(width)).enumerate() {
            render_row(y, scene.get_row_mut(y), hazy_row.get_row_mut(0), gains);
            gains.iter_mut().for_each(|gain| *gain = gain.min(self.max_noise_gain));
            let channels = scene.get_row_mut(y).into_iter().zip(&mut hazy_row.channels).zip(&mut byte_rows);
            for (channel, ((target, hazy), bytes)) in channels.enumerate() {
                // The target's error term is gain·(degraded − hazy). Subtracting here avoids keeping `hazy`.
                target.iter_mut().zip(&*hazy).zip(&*gains).for_each(|((target, hazy), gain)| *target -= gain * hazy);
                if sigma > 0.0 {
                    add_noise(hazy, sigma, &random.split_stream((3 * y + channel) as u64), bytes);
                }
                bytes.iter_mut().zip(hazy).for_each(|(byte, value)| *byte = quantise(*value));
            }
            interleave_row(&byte_rows, output);
        }
        // Frees the depth buffers before JPEG compression allocates.
        drop(render_row);
        if random.sample_bernoulli(self.jpeg_probability) {
            self.add_compression_error(&mut hazy, random);
        }

        let mut target = RgbImage::new(width as u32, height as u32);
        let rows = target.chunks_mut(3 * width).zip(hazy.chunks(3 * width)).zip(gains.chunks(width));
        for (y, ((output, degraded), gains)) in rows.enumerate() {
            deinterleave_row(degraded, &mut byte_rows);
            for (bytes, values) in byte_rows.iter_mut().zip(scene.get_row_mut(y)) {
                for ((byte, value), gain) in bytes.iter_mut().zip(values).zip(gains) {
                    *byte = quantise(*value + gain * dequantise(*byte));
                }
            }
            interleave_row(&byte_rows, output);
        }
        [hazy, target]
    }

    /// Leaves an image unchanged if it exceeds JPEG's limit of 65,535 pixels a side.
    fn add_compression_error(&self, image: &mut RgbImage, random: &mut Random) {
        let longer_side = image.width().max(image.height());
        if longer_side > u32::from(u16::MAX) {
            return;
        }
        let quality = (sample_range(random, self.jpeg_quality).round() as u8).clamp(1, 100);
        let is_subsampled = random.sample_bernoulli(self.chroma_subsampling_probability);
        let subsampling = if is_subsampled { Subsampling::S420 } else { Subsampling::S444 };
        let strength = sample_range(random, self.jpeg_strength);
        let scale = sample_range(random, self.jpeg_size) / longer_side as f32;
        let decoded = if scale > 1.0 {
            round_trip_enlarged(image, scale, |enlarged| round_trip_jpeg(enlarged, quality, subsampling))
        } else {
            round_trip_jpeg(image, quality, subsampling)
        };
        for (value, decoded) in image.iter_mut().zip(decoded) {
            *value = quantise(lerp(dequantise(*value), dequantise(decoded), strength));
        }
    }
}

/// Returns the samples of `image` after compression and decompression.
fn round_trip_jpeg(image: &RgbImage, quality: u8, subsampling: Subsampling) -> Vec<u8> {
    let (width, height) = (image.width() as usize, image.height() as usize);
    let file = libjpeg_turbo_rs::compress(image, width, height, PixelFormat::Rgb, quality, subsampling)
        .expect("the buffer matches its non-zero size");
    let options = DecoderOptions::default().set_max_width(width).set_max_height(height);
    JpegDecoder::new_with_options(ZCursor::new(file.as_slice()), options)
        .decode()
        .expect("the encoder writes a valid JPEG")
}

/// Replicates each pixel about `scale` times per axis, applies `degrade`, and returns the mean of each pixel's copies.
fn round_trip_enlarged(image: &RgbImage, scale: f32, degrade: impl FnOnce(&RgbImage) -> Vec<u8>) -> Vec<u8> {
    let [source_columns, source_rows] = [image.width(), image.height()].map(|length| {
        let enlarged_length = (length as f32 * scale).round() as usize;
        (0..enlarged_length).map(|index| index * length as usize / enlarged_length).collect::<Vec<_>>()
    });
    let (pixels, width) = (image.as_chunks::<3>().0, image.width() as usize);
    let mut enlarged = RgbImage::new(source_columns.len() as u32, source_rows.len() as u32);
    for (row, y) in enlarged.as_chunks_mut::<3>().0.chunks_mut(source_columns.len()).zip(&source_rows) {
        row.iter_mut().zip(&source_columns).for_each(|(pixel, x)| *pixel = pixels[y * width + x]);
    }
    // The fourth element counts the copies.
    let mut sums = vec![[0u32; 4]; pixels.len()];
    for (row, y) in degrade(&enlarged).as_chunks::<3>().0.chunks(source_columns.len()).zip(&source_rows) {
        for (&[red, green, blue], x) in row.iter().zip(&source_columns) {
            sums[y * width + x].iter_mut().zip([red, green, blue, 1]).for_each(|(sum, value)| *sum += u32::from(value));
        }
    }
    sums.iter()
        .flat_map(|sum| [0, 1, 2].map(|channel| (sum[channel] as f32 / sum[3] as f32).round_ties_even() as u8))
        .collect()
}

/// Adds zero-mean noise with a triangular distribution. `sigma` is in 8-bit levels; `scratch` has `values`' length.
fn add_noise(values: &mut [f32], sigma: f32, stream: &Random, scratch: &mut [u8]) {
    /// The standard deviation of the difference of two uniform 4-bit integers.
    const NIBBLE_DIFFERENCE_SIGMA: f32 = 6.519;
    for (index, bytes) in scratch.chunks_mut(8).enumerate() {
        bytes.iter_mut().zip(stream.get_bits_at(index as u64).to_le_bytes()).for_each(|(byte, bits)| *byte = bits);
    }
    let scale = sigma / (255.0 * NIBBLE_DIFFERENCE_SIGMA);
    for (value, byte) in values.iter_mut().zip(&*scratch) {
        *value += scale * (f32::from(byte >> 4) - f32::from(byte & 15));
    }
}

fn interleave_row([red, green, blue]: &[Vec<u8>; 3], output: &mut [u8]) {
    for (((pixel, red), green), blue) in output.as_chunks_mut::<3>().0.iter_mut().zip(red).zip(green).zip(blue) {
        *pixel = [*red, *green, *blue];
    }
}

fn deinterleave_row(input: &[u8], [red, green, blue]: &mut [Vec<u8>; 3]) {
    for (((pixel, red), green), blue) in input.as_chunks::<3>().0.iter().zip(red).zip(green).zip(blue) {
        [*red, *green, *blue] = *pixel;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn enlarged_round_trip_without_degradation_is_identity() {
        let mut random = Random::new(&[7]);
        for _ in 0..100 {
            let [width, height] = [(); 2].map(|()| 1 + random.sample_index(20) as u32);
            let image =
                RgbImage::from_fn(width, height, |_, _| [(); 3].map(|()| random.sample_index(256) as u8).into());
            let scale = random.sample_uniform(1.0, 6.0);
            let actual = round_trip_enlarged(&image, scale, |enlarged| {
                assert_eq!(enlarged.width(), (width as f32 * scale).round() as u32);
                enlarged.to_vec()
            });
            assert_eq!(&actual, image.as_raw(), "{width}x{height} at scale {scale}");
        }
    }
}
