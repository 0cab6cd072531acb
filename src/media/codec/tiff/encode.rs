//! TIFF encoding. Image and EXIF tags share one IFD, so this module writes the file itself to preserve unknown tags.

use super::*;

/// The number of strips that each thread compresses before they are appended to the file.
const STRIPS_PER_THREAD: usize = 8;

pub fn encode(pixels: &mut Pixels, metadata: &mut Metadata) -> Result<Vec<u8>, CodecError> {
    let mut tags = build_ifd(pixels, metadata);
    let (row_samples, channels) = (pixels.width * pixels.channels, pixels.channels);
    // The values mark a float image's missing pixels.
    let stores_mask = metadata.float_samples.as_ref().is_none_or(|floats| floats.has_stored_mask);
    let mut floats = metadata.float_samples.take().and_then(|floats| floats.add_changes(pixels));
    if let Some(floats) = &mut floats {
        tags.set_shorts(BITS_PER_SAMPLE, &vec![32; channels]);
        tags.set_shorts(SAMPLE_FORMAT, &vec![FLOAT_FORMAT as u16; channels]);
        tags.values.remove(&PREDICTOR);
        floats.iter_mut().for_each(|value| *value = f32::from_ne_bytes(tags.encode_long(value.to_bits())));
    }
    match &mut pixels.samples {
        _ if floats.is_some() => {}
        Samples::U8(_) if metadata.uncompressed => {}
        Samples::U8(samples) => apply_horizontal_predictor(samples, row_samples, channels, u8::wrapping_sub),
        Samples::U16(samples) => {
            if !metadata.uncompressed {
                apply_horizontal_predictor(samples, row_samples, channels, u16::wrapping_sub);
            }
            samples.iter_mut().for_each(|sample| *sample = u16::from_ne_bytes(tags.encode_short(*sample)));
        }
    }
    let bytes = floats.as_deref().map_or(pixels.samples.bytes(), bytemuck::cast_slice);
    let row_bytes = bytes.len() / pixels.height;
    let rows_per_strip = (STRIP_BYTES / row_bytes).clamp(1, pixels.height);
    let (strip_bytes, is_uncompressed) = (rows_per_strip * row_bytes, metadata.uncompressed);
    // Noisy 16-bit samples hardly compress, so holding every strip would take as much memory as the pixels.
    let batches = bytes.chunks(STRIPS_PER_THREAD * rayon::current_num_threads() * strip_bytes).map(|batch| {
        let strips = batch.par_chunks(strip_bytes).map(|strip| {
            if is_uncompressed { Ok(Cow::Borrowed(strip)) } else { compress_strip(strip).map(Cow::Owned) }
        });
        strips.collect::<std::io::Result<Vec<_>>>()
    });
    tags.set_longs(ROWS_PER_STRIP, &[rows_per_strip as u32]);
    let strip_count = pixels.height.div_ceil(rows_per_strip);
    let mut file = assemble_file(&mut tags, [STRIP_OFFSETS, STRIP_BYTE_COUNTS], strip_count, batches)?;
    if let Some(mask) = pixels.validity.mask.as_ref().filter(|_| stores_mask) {
        mask::append_mask(&mut file, &tags, mask, pixels.width, rows_per_strip)?;
    }
    Ok(file)
}

/// Returns the file that has `tags` and the `chunk_count` chunks of `batches`, and sets the tags for their offsets and
/// lengths.
pub(super) fn assemble_file<'a>(
    tags: &mut Ifd,
    [offsets_tag, lengths_tag]: [u16; 2],
    chunk_count: usize,
    batches: impl IntoIterator<Item = std::io::Result<Vec<Cow<'a, [u8]>>>>,
) -> Result<Vec<u8>, CodecError> {
    // Placeholders: the IFD's length does not depend on their values.
    let placeholders = vec![0; chunk_count];
    tags.set_longs(offsets_tag, &placeholders);
    tags.set_longs(lengths_tag, &placeholders);
    let (mut file, mut offsets, mut lengths) = (tags.to_bytes(), Vec::new(), Vec::new());
    for batch in batches {
        for chunk in batch? {
            u32::try_from(file.len() + chunk.len()).map_err(|_| FILE_TOO_LARGE)?;
            offsets.push(file.len() as u32);
            lengths.push(chunk.len() as u32);
            file.try_reserve(chunk.len())?;
            file.extend_from_slice(&chunk);
        }
    }
    tags.set_longs(offsets_tag, &offsets);
    tags.set_longs(lengths_tag, &lengths);
    let header = tags.to_bytes();
    file[..header.len()].copy_from_slice(&header);
    Ok(file)
}

pub(super) fn compress_strip(strip: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut compressed = Vec::new();
    Deflate::with_level(DeflateLevel::Fast).write_to(&mut compressed, strip).map(|_| compressed)
}

/// Replaces each sample with its difference from the same channel of the previous pixel.
fn apply_horizontal_predictor<S: IntegerSample>(
    samples: &mut [S],
    row_samples: usize,
    channels: usize,
    subtract: impl Fn(S, S) -> S + Sync,
) {
    samples.par_chunks_mut(row_samples).for_each(|row| {
        (channels..row.len()).rev().for_each(|index| row[index] = subtract(row[index], row[index - channels]));
    });
}

/// Builds all tags except the strip offsets, byte counts and row count.
fn build_ifd(pixels: &Pixels, metadata: &Metadata) -> Ifd {
    let mut tags = metadata.exif.clone().unwrap_or_default();
    tags.values.retain(|&tag, _| !is_storage_tag(tag) && tag != PROFILE);
    tags.set_longs(WIDTH, &[pixels.width as u32]);
    tags.set_longs(HEIGHT, &[pixels.height as u32]);
    tags.set_shorts(BITS_PER_SAMPLE, &vec![if pixels.is_sixteen_bit() { 16 } else { 8 }; pixels.channels]);
    tags.set_shorts(SAMPLES_PER_PIXEL, &[pixels.channels as u16]);
    tags.set_shorts(PHOTOMETRIC, &[if pixels.is_grey() { BLACK_IS_ZERO } else { RGB } as u16]);
    tags.set_shorts(COMPRESSION, &[if metadata.uncompressed { 1 } else { DEFLATE_COMPRESSION }]);
    if !metadata.uncompressed {
        tags.set_shorts(PREDICTOR, &[2]);
    }
    if pixels.has_alpha() {
        tags.set_shorts(EXTRA_SAMPLES, &[2]);
    }
    if !tags.values.contains_key(&RESOLUTION[0]) {
        for (tag, dots) in RESOLUTION.into_iter().zip(metadata.dots_per_inch.unwrap_or([72.0; 2])) {
            tags.set_rational(tag, (dots * 100.0).round() as u32, 100);
        }
        tags.set_shorts(RESOLUTION_UNIT, &[2]);
    }
    metadata.xmp.iter().for_each(|xmp| tags.set_bytes(XMP, xmp));
    metadata.iptc.iter().for_each(|iptc| tags.set_undefined(IPTC, iptc));
    if let Some(resources) = metadata.encode_photoshop_resources().filter(|_| !metadata.photoshop_resources.is_empty())
    {
        tags.set_bytes(PHOTOSHOP, &resources);
    }
    metadata.profile.iter().for_each(|profile| tags.set_undefined(PROFILE, profile));
    tags
}
