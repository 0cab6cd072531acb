//! Rewrites storage that the `tiff` crate cannot decode as an equivalent file that it can.

use std::io::Read;

use weezl::{BitOrder, LzwStatus};

use super::*;

const LZW_COMPRESSION: u64 = 5;
pub const ZSTANDARD_COMPRESSION: u64 = 50_000;
pub const WEBP_COMPRESSION: u64 = 50_001;
/// Tiles may pad a small image by this many bytes, in addition to a multiple of its size.
const MAX_PADDING_BYTES: u64 = 1 << 28;

/// Returns `None` if the crate can decode the image that `tags` describes. `tags` may differ from the IFD in `bytes`.
pub fn repack_image(bytes: &[u8], tags: &Ifd, is_modified: bool) -> Result<Option<Vec<u8>>, CodecError> {
    let compression = tags.get_integer(COMPRESSION).unwrap_or(1);
    let is_tiled = tags.values.contains_key(&TILE_OFFSETS);
    // The crate reads a tile row by row, and its LZW decoder then fails on a tile whose last rows compress well.
    let needs_decompression =
        matches!(compression, ZSTANDARD_COMPRESSION | WEBP_COMPRESSION) || (compression == LZW_COMPRESSION && is_tiled);
    let is_reversed = tags.get_integer(FILL_ORDER) == Some(2) && compression != JPEG_COMPRESSION;
    if !(is_modified || needs_decompression || is_reversed) {
        return Ok(None);
    }
    let (chunk_size, chunk_channels, chunk_bytes) = measure_chunk(tags)?;
    let ranges = Vec::from_iter(tags.list_chunks());
    let repack_chunk = |range: &std::ops::Range<usize>| -> Result<Cow<[u8]>, CodecError> {
        let mut chunk = Cow::Borrowed(bytes.get(range.clone()).ok_or_else(create_truncation_error)?);
        if range.start == 0 {
            // A sparse chunk of a mask, which is never read.
            return Ok(allocate(if needs_decompression { chunk_bytes as usize } else { 0 })?.into());
        }
        if is_reversed {
            chunk = chunk.iter().map(|byte| byte.reverse_bits()).collect();
        }
        Ok(match compression {
            LZW_COMPRESSION if is_tiled => decompress_lzw(&chunk, chunk_bytes)?.into(),
            ZSTANDARD_COMPRESSION => decompress_zstandard(&chunk, chunk_bytes)?.into(),
            WEBP_COMPRESSION => decompress_webp(&chunk, chunk_size, chunk_channels)?.into(),
            _ => chunk,
        })
    };
    let get_length =
        |range: &std::ops::Range<usize>| if needs_decompression { chunk_bytes } else { range.len() as u64 };
    let image_bytes = [WIDTH, HEIGHT, SAMPLES_PER_PIXEL, BITS_PER_SAMPLE]
        .into_iter()
        .fold(1, |product: u64, tag| product.saturating_mul(tags.get_integer(tag).unwrap_or(1)))
        / 8;
    if ranges.iter().map(get_length).fold(0, u64::saturating_add) > 4 * image_bytes + MAX_PADDING_BYTES {
        return Err(create_corrupt_error("the strips or tiles are much larger than the image"));
    }
    let chunks = ranges.par_iter().map(repack_chunk).collect::<Result<Vec<_>, _>>()?;
    // The decoder reads a strip past its stated length, which would take the next strip's bytes for missing ones.
    let (height, chunk_height) = (get_size(tags)[1], chunk_size[1].max(1));
    let is_incomplete = |(index, chunk): (u64, &Cow<[u8]>)| {
        let rows_from_top = height - index % height.div_ceil(chunk_height) * chunk_height;
        let row_count = if is_tiled { chunk_height } else { chunk_height.min(rows_from_top) };
        (chunk.len() as u64) < chunk_bytes / chunk_height * row_count
    };
    if needs_decompression && (0..).zip(&chunks).any(is_incomplete) {
        return Err(create_corrupt_error("a strip or tile is incomplete"));
    }

    let mut storage = Ifd::default();
    storage.big_endian = tags.big_endian;
    storage.values = tags.values.clone();
    storage.values.retain(|&tag, _| is_storage_tag(tag) && tag != FILL_ORDER);
    storage.set_shorts(PHOTOMETRIC, &[BLACK_IS_ZERO as u16]);
    if needs_decompression {
        storage.set_shorts(COMPRESSION, &[1]);
    }
    let chunk_tags = if is_tiled { [TILE_OFFSETS, TILE_BYTE_COUNTS] } else { [STRIP_OFFSETS, STRIP_BYTE_COUNTS] };
    assemble_file(&mut storage, chunk_tags, chunks.len(), [Ok(chunks)]).map(Some)
}

/// Returns the width and height, the channel count and the uncompressed length of a full strip or tile.
fn measure_chunk(tags: &Ifd) -> Result<([u64; 2], u64, u64), CodecError> {
    let [width, height] = get_chunk_size(tags);
    let is_planar = tags.get_integer(PLANAR_CONFIGURATION) == Some(2);
    let channels = tags.get_integer(SAMPLES_PER_PIXEL).filter(|_| !is_planar).unwrap_or(1);
    let row_bits = width.saturating_mul(channels).saturating_mul(tags.get_integer(BITS_PER_SAMPLE).unwrap_or(1));
    let length = row_bits.div_ceil(8).checked_mul(height).ok_or_else(|| create_corrupt_error("a tile is too large"))?;
    Ok(([width, height], channels, length))
}

fn decompress_lzw(mut chunk: &[u8], max_bytes: u64) -> Result<Vec<u8>, CodecError> {
    let configuration = weezl::decode::Configuration::with_tiff_size_switch(BitOrder::Msb, 8);
    // Some encoders omit the end code, so nothing is decoded after the last sample.
    let mut decoder = configuration.with_yield_on_full_buffer(true).build();
    let (mut samples, mut length) = (allocate::<u8>(max_bytes.try_into()?)?, 0);
    while length < samples.len() {
        let progress = decoder.decode_bytes(chunk, &mut samples[length..]);
        (chunk, length) = (&chunk[progress.consumed_in..], length + progress.consumed_out);
        if !matches!(progress.status.map_err(create_corrupt_error)?, LzwStatus::Ok) {
            break;
        }
    }
    samples.truncate(length);
    Ok(samples)
}

fn decompress_zstandard(chunk: &[u8], max_bytes: u64) -> Result<Vec<u8>, CodecError> {
    let decoder = ruzstd::decoding::StreamingDecoder::new(chunk).map_err(create_corrupt_error)?;
    let mut samples = Vec::new();
    decoder.take(max_bytes).read_to_end(&mut samples).map_err(create_corrupt_error)?;
    Ok(samples)
}

fn decompress_webp(chunk: &[u8], [width, max_height]: [u64; 2], channels: u64) -> Result<Vec<u8>, CodecError> {
    let mut decoder = image_webp::WebPDecoder::new(Cursor::new(chunk)).map_err(create_corrupt_error)?;
    let (stored_width, stored_height) = decoder.dimensions();
    let stored_channels = 3 + u64::from(decoder.has_alpha());
    if u64::from(stored_width) != width
        || u64::from(stored_height) > max_height
        || !(stored_channels..=4).contains(&channels)
    {
        return Err(create_corrupt_error("a WebP strip or tile does not match the tags"));
    }
    let mut samples = allocate((width * u64::from(stored_height) * stored_channels) as usize)?;
    decoder.read_image(&mut samples).map_err(create_corrupt_error)?;
    if stored_channels < channels {
        // The encoder omits an opaque alpha channel.
        samples = samples.as_chunks().0.iter().flat_map(|&[red, green, blue]| [red, green, blue, u8::MAX]).collect();
    }
    Ok(samples)
}
