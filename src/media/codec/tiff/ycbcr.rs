//! Y'CbCr samples, with or without chroma subsampling.

use super::*;

const COEFFICIENTS: u16 = 529;
const SUBSAMPLING: u16 = 530;
const REFERENCE_LEVELS: u16 = 532;

/// Returns the width and height of the block of luma samples that share a chroma pair, unless that is one sample.
pub fn get_block_size(tags: &Ifd) -> Option<[usize; 2]> {
    // The JPEG decoder upsamples chroma itself.
    if tags.get_integer(PHOTOMETRIC) != Some(YCBCR) || tags.get_integer(COMPRESSION) == Some(JPEG_COMPRESSION) {
        return None;
    }
    let mut factors = tags.get_integers(SUBSAMPLING);
    Some([(); 2].map(|()| factors.next().unwrap_or(2) as usize)).filter(|&size| size != [1, 1])
}

/// Decodes blocks, each of which is its luma samples followed by Cb and Cr, to three samples per pixel.
pub fn read_subsampled(
    bytes: &[u8],
    tags: &Ifd,
    block_size @ [block_width, block_height]: [usize; 2],
    pixels: &mut Pixels,
) -> Result<(), CodecError> {
    let is_default = |tag| tags.get_integer(tag).unwrap_or(1) == 1;
    if !block_size.iter().all(|length| matches!(length, 1 | 2 | 4))
        || !(is_default(PLANAR_CONFIGURATION) && is_default(PREDICTOR))
    {
        return Err(create_unsupported_error("subsampled YCbCr with planes, a predictor or an invalid factor"));
    }
    // Each row of blocks is decoded as one row of a greyscale image.
    let block_length = block_width * block_height + 2;
    let mut grey_tags = tags.clone();
    grey_tags.set_shorts(SAMPLES_PER_PIXEL, &[1]);
    grey_tags.set_shorts(BITS_PER_SAMPLE, &[8]);
    grey_tags.values.retain(|tag, _| ![SAMPLE_FORMAT, EXTRA_SAMPLES, MIN_SAMPLE, MAX_SAMPLE].contains(tag));
    let (horizontal, vertical) = ((block_width, block_length), (block_height, 1));
    let length_tags = [WIDTH, TILE_SIZE[0], HEIGHT, TILE_SIZE[1], ROWS_PER_STRIP];
    for (tag, (divisor, factor)) in length_tags.into_iter().zip([horizontal, horizontal, vertical, vertical, vertical])
    {
        if let Some(length) = tags.get_integer(tag) {
            grey_tags.set_longs(tag, &[(length as usize).div_ceil(divisor).saturating_mul(factor).try_into()?]);
        }
    }
    let row_length = pixels.width.div_ceil(block_width) * block_length;
    let mut blocks = allocate::<u8>(row_length * pixels.height.div_ceil(block_height))?;
    let file = repack::repack_image(bytes, &grey_tags, true)?.unwrap_or_default();
    create_decoder(&file)?.read_image_bytes(&mut blocks).map_err(convert_tiff_error)?;
    let width = pixels.width;
    pixels.samples.bytes_mut().par_chunks_mut(3 * width).enumerate().for_each(|(y, row)| {
        for (x, pixel) in row.as_chunks_mut().0.iter_mut().enumerate() {
            let block = &blocks[y / block_height * row_length + x / block_width * block_length..][..block_length];
            let luma = block[y % block_height * block_width + x % block_width];
            *pixel = [luma, block[block_length - 2], block[block_length - 1]];
        }
    });
    Ok(())
}

/// Converts 8-bit `samples` with the coefficients and reference levels in `tags`.
pub fn convert_to_rgb(samples: &mut [u8], tags: &Ifd) {
    let [red_weight, green_weight, blue_weight] = get_rationals(tags, COEFFICIENTS).unwrap_or([0.299, 0.587, 0.114]);
    let [black, white, blue_zero, blue_peak, red_zero, red_peak] = get_rationals(tags, REFERENCE_LEVELS)
        // Some writers store the RGB default, in which chroma has no offset.
        .filter(|levels| levels[2] > 0.0)
        .unwrap_or([0.0, 255.0, 128.0, 255.0, 128.0, 255.0]);
    let blue_scale = 127.0 / 255.0 * 2.0 * (1.0 - blue_weight) / (blue_peak - blue_zero);
    let red_scale = 127.0 / 255.0 * 2.0 * (1.0 - red_weight) / (red_peak - red_zero);
    samples.as_chunks_mut::<3>().0.par_iter_mut().with_min_len(PIXELS_PER_TASK).for_each(|pixel| {
        let [luma, blue_chroma, red_chroma] = pixel.map(f32::from);
        let luma = (luma - black) / (white - black);
        let (red, blue) = (luma + (red_chroma - red_zero) * red_scale, luma + (blue_chroma - blue_zero) * blue_scale);
        *pixel = [red, (luma - red_weight * red - blue_weight * blue) / green_weight, blue].map(u8::from_normalised);
    });
}

fn get_rationals<const N: usize>(tags: &Ifd, tag: u16) -> Option<[f32; N]> {
    let integers = Vec::from_iter(tags.get_integers(tag));
    let values = integers.as_chunks().0.iter().map(|&[numerator, denominator]| numerator as f32 / denominator as f32);
    Vec::from_iter(values.filter(|value| value.is_finite())).try_into().ok()
}
