//! GDAL's nodata value and TIFF's internal transparency mask.

use super::*;

const MASK_SUBFILE: u64 = 0b100;
const TRANSPARENCY_MASK: u16 = 4;

pub fn parse_nodata(tags: &Ifd) -> Option<f64> {
    str::from_utf8(&tags.values.get(&GDAL_NODATA)?.bytes).ok()?.trim_matches(['\0', ' ']).parse().ok()
}

/// Marks the nodata value in `pixels`, which hold the stored integers, if a sample of `bits` bits can have it.
pub fn apply_nodata(tags: &mut Ifd, photometric: u64, bits: u8, pixels: &mut Pixels) {
    let is_sample = |value: &f64| value.fract() == 0.0 && (0.0..f64::from(1u32 << bits)).contains(value);
    let Some(nodata) = parse_nodata(tags).filter(is_sample).map(|value| value as u16) else { return };
    // These samples are converted later, after which the value would select other pixels.
    if bits < 8 || matches!(photometric, WHITE_IS_ZERO | PALETTE | CMYK) {
        let colour_count = if photometric == CMYK { 4 } else { pixels.count_colour_channels() };
        pixels.set_validity_mask(convert_nodata_to_mask(pixels, colour_count, nodata));
        tags.values.remove(&GDAL_NODATA);
    } else {
        pixels.set_nodata(nodata);
    }
}

/// Returns a mask that is 0 where the first `colour_count` samples all equal `nodata`.
fn convert_nodata_to_mask(pixels: &Pixels, colour_count: usize, nodata: u16) -> Vec<u8> {
    fn compare<S: Copy + Into<u16>>(samples: &[S], channels: usize, colour_count: usize, nodata: u16) -> Vec<u8> {
        let is_valid = |pixel: &[S]| pixel[..colour_count].iter().any(|&sample| sample.into() != nodata);
        samples.chunks_exact(channels).map(|pixel| u8::MAX * u8::from(is_valid(pixel))).collect()
    }
    match &pixels.samples {
        Samples::U8(samples) => compare(samples, pixels.channels, colour_count, nodata),
        Samples::U16(samples) => compare(samples, pixels.channels, colour_count, nodata),
    }
}

/// Attaches the full-resolution mask among `images` to `pixels`, and reports the other sub-images. Modifies `bytes`.
/// Returns whether there is such a mask.
pub fn read_sub_images(
    bytes: &mut [u8],
    images: &[(usize, Ifd)],
    pixels: &mut Pixels,
    metadata: &mut Metadata,
) -> Result<bool, CodecError> {
    let size = [pixels.width, pixels.height].map(|side| Some(side as u64));
    let (masks, overviews): (Vec<_>, Vec<_>) = images
        .iter()
        .skip(1)
        .partition(|(_, image)| image.get_integer(SUBFILE_TYPE).unwrap_or(0) & REDUCED_OR_MASK == MASK_SUBFILE);
    if !overviews.is_empty() {
        metadata.warnings.push("the thumbnails or overviews were dropped; `gdaladdo` rebuilds overviews".into());
    }
    let mask = masks.iter().find(|(_, image)| [WIDTH, HEIGHT].map(|tag| image.get_integer(tag)) == size);
    if let Some((offset, tags)) = mask {
        Ifd::set_first_offset(bytes, *offset);
        Ifd::overwrite_integer(bytes, PHOTOMETRIC, BLACK_IS_ZERO as u8);
        let mut mask = decode_mask(bytes, tags, pixels.width, pixels.height)?;
        mask.iter_mut()
            .zip(pixels.validity.mask.iter().flatten())
            .for_each(|(value, nodata_value)| *value &= nodata_value);
        pixels.set_validity_mask(mask);
    }
    if masks.len() > usize::from(mask.is_some()) {
        metadata.warnings.push("a mask of another size, or a second mask, was dropped".into());
    }
    Ok(mask.is_some())
}

/// Decodes the first image of `bytes`, whose IFD is `tags`, to one byte per pixel.
fn decode_mask(bytes: &[u8], tags: &Ifd, width: usize, height: usize) -> Result<Vec<u8>, CodecError> {
    let repacked = repack::repack_image(bytes, tags, false)?;
    let mut decoder = create_decoder(repacked.as_deref().unwrap_or(bytes))?;
    let bits = match decoder.colortype().map_err(convert_tiff_error)? {
        ColorType::Gray(bits @ (1 | 8)) => usize::from(bits),
        _ => return Err(create_unsupported_error("a mask that is not one channel of 1 or 8 bits")),
    };
    let [chunk_width, chunk_height] = <[u32; 2]>::from(decoder.chunk_dimensions()).map(|side| side as usize);
    let chunk_columns = width.div_ceil(chunk_width);
    let mut mask = allocate::<u8>(width * height)?;
    let ranges = tags.list_chunks().take(chunk_columns * height.div_ceil(chunk_height));
    // GDAL omits a chunk that is entirely masked.
    for (index, _) in ranges.enumerate().filter(|(_, range)| range.start != 0) {
        let chunk = read_chunk(&mut decoder, index, mask.len() as u64)?;
        let (left, top) = (index % chunk_columns * chunk_width, index / chunk_columns * chunk_height);
        let column_count = chunk_width.min(width - left);
        for (row, stored) in
            mask.chunks_exact_mut(width).skip(top).zip(chunk.chunks_exact((column_count * bits).div_ceil(8)))
        {
            for (x, value) in row[left..][..column_count].iter_mut().enumerate() {
                *value = if bits == 8 { stored[x] } else { u8::MAX * (stored[x / 8] >> (7 - x % 8) & 1) };
            }
        }
    }
    Ok(mask)
}

/// Appends `mask` to `file` as its second image, with one bit per pixel. `image` is the first image's IFD.
pub fn append_mask(
    file: &mut Vec<u8>,
    image: &Ifd,
    mask: &[u8],
    width: usize,
    rows_per_strip: usize,
) -> Result<(), CodecError> {
    let pack_bits = |values: &[u8]| (0..).zip(values).map(|(x, &value)| u8::from(value != 0) << (7 - x)).sum::<u8>();
    let (mut offsets, mut lengths) = (Vec::new(), Vec::new());
    for strip in mask.chunks(width * rows_per_strip) {
        let packed: Vec<u8> = strip.chunks(width).flat_map(|row| row.chunks(8).map(pack_bits)).collect();
        let compressed = compress_strip(&packed)?;
        offsets.push(u32::try_from(file.len()).map_err(|_| FILE_TOO_LARGE)?);
        lengths.push(compressed.len() as u32);
        file.extend(compressed);
    }
    let mut tags = Ifd::default();
    tags.big_endian = image.big_endian;
    tags.set_longs(SUBFILE_TYPE, &[MASK_SUBFILE as u32]);
    tags.set_longs(WIDTH, &[width as u32]);
    tags.set_longs(HEIGHT, &[(mask.len() / width) as u32]);
    tags.set_shorts(BITS_PER_SAMPLE, &[1]);
    tags.set_shorts(COMPRESSION, &[DEFLATE_COMPRESSION]);
    tags.set_shorts(PHOTOMETRIC, &[TRANSPARENCY_MASK]);
    tags.set_shorts(SAMPLES_PER_PIXEL, &[1]);
    tags.set_longs(ROWS_PER_STRIP, &[rows_per_strip as u32]);
    tags.set_longs(STRIP_OFFSETS, &offsets);
    tags.set_longs(STRIP_BYTE_COUNTS, &lengths);
    tags.append_as_second_image(file);
    u32::try_from(file.len()).map_err(|_| FILE_TOO_LARGE)?;
    Ok(())
}
