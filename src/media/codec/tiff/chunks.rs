//! Decodes strips and tiles to interleaved samples.

use super::*;

pub fn create_decoder(bytes: &[u8]) -> Result<Decoder<Cursor<&[u8]>>, CodecError> {
    let mut limits = Limits::default();
    limits.ifd_value_size = MAX_METADATA_BYTES;
    // One strip may be the whole file.
    limits.intermediate_buffer_size = limits.intermediate_buffer_size.max(bytes.len());
    Ok(Decoder::new(Cursor::new(bytes)).map_err(convert_tiff_error)?.with_limits(limits))
}

/// Decodes the strip or tile at `index`, without its padding.
pub fn read_chunk(decoder: &mut Decoder<Cursor<&[u8]>>, index: usize, max_bytes: u64) -> Result<Vec<u8>, CodecError> {
    let layout = decoder.image_chunk_buffer_layout(index.try_into()?).map_err(convert_tiff_error)?;
    if layout.len as u64 > max_bytes {
        return Err(create_corrupt_error("the data is too short for the tile size"));
    }
    let mut chunk = allocate::<u8>(layout.len)?;
    decoder.read_chunk_bytes(index.try_into()?, &mut chunk).map_err(convert_tiff_error)?;
    Ok(chunk)
}

/// Fills `output`, an image of `size`, with the samples at `source_indices` of each stored pixel. A sample of fewer than
/// 8 bits becomes a byte with the same value, and wider samples have native byte order.
pub fn read_samples(
    bytes: &[u8],
    size @ [width, height]: [usize; 2],
    source_indices: &[usize],
    max_chunk_bytes: u64,
    output: &mut [u8],
) -> Result<(), CodecError> {
    let mut decoder = create_decoder(bytes)?;
    let (bits, samples_per_pixel) = match decoder.colortype().map_err(convert_tiff_error)? {
        ColorType::Gray(bits) => (usize::from(bits), 1),
        ColorType::Multiband { bit_depth, num_samples } => (usize::from(bit_depth), usize::from(num_samples)),
        _ => return Err(create_corrupt_error("the photometric interpretation is inconsistent")),
    };
    let (sample_bytes, pixel_bytes) = (bits.div_ceil(8), bits.div_ceil(8) * source_indices.len());
    let stored_size = <[u32; 2]>::from(decoder.dimensions().map_err(convert_tiff_error)?).map(|side| side as usize);
    if stored_size != size
        || output.len() != width * height * pixel_bytes
        || source_indices.iter().any(|&index| index >= samples_per_pixel)
    {
        return Err(create_corrupt_error("the tags are inconsistent"));
    }
    let plane_count = decoder.image_buffer_layout().map_err(convert_tiff_error)?.planes;
    if bits >= 8 && plane_count == 1 && source_indices.iter().copied().eq(0..samples_per_pixel) {
        return decoder.read_image_bytes(output).map_err(convert_tiff_error);
    }
    // Chunks are read one at a time, because the whole-image path overruns the bottom edge of planar tiled images.
    let samples_per_plane = samples_per_pixel / plane_count;
    let stored_bytes = samples_per_plane * sample_bytes;
    let [chunk_width, chunk_height] = <[u32; 2]>::from(decoder.chunk_dimensions()).map(|dimension| dimension as usize);
    let chunk_columns = width.div_ceil(chunk_width);
    let chunk_count = chunk_columns * height.div_ceil(chunk_height);
    for index in 0..plane_count * chunk_count {
        let mut chunk = read_chunk(&mut decoder, index, max_chunk_bytes)?;
        let (left, top) =
            (index % chunk_count % chunk_columns * chunk_width, index % chunk_count / chunk_columns * chunk_height);
        let row_samples = chunk_width.min(width - left) * samples_per_plane;
        if bits < 8 {
            chunk = unpack_bits(&chunk, bits, row_samples);
        }
        let rows = output.chunks_exact_mut(width * pixel_bytes).skip(top);
        for (row, stored) in rows.zip(chunk.chunks(row_samples * sample_bytes)) {
            let is_in_plane = |(_, source): &(usize, &usize)| *source / samples_per_plane == index / chunk_count;
            for (channel, source) in source_indices.iter().enumerate().filter(is_in_plane) {
                for byte in 0..sample_bytes {
                    let destination =
                        row[left * pixel_bytes + channel * sample_bytes + byte..].iter_mut().step_by(pixel_bytes);
                    let source_bytes =
                        stored[source % samples_per_plane * sample_bytes + byte..].iter().step_by(stored_bytes);
                    destination.zip(source_bytes).for_each(|(output, input)| *output = *input);
                }
            }
        }
    }
    Ok(())
}

/// Expands rows of `row_samples` samples, each of 1, 2 or 4 `bits`, to one byte per sample.
fn unpack_bits(packed: &[u8], bits: usize, row_samples: usize) -> Vec<u8> {
    let rows = packed.chunks_exact((row_samples * bits).div_ceil(8));
    rows.flat_map(|row| (0..row_samples).map(move |x| row[x * bits / 8] << (x * bits % 8) >> (8 - bits))).collect()
}
