//! WebP codec. The output is lossy if the input was a lossy WebP, and otherwise lossless.

mod lossy;

use std::io::Cursor;

use image_webp::{ColorType, WebPDecoder, WebPEncoder};

use super::{
    C2PA_NAME, CodecError, Decoded, Format, MAX_METADATA_BYTES, Metadata, PixelAllocator, Pixels,
    create_animation_error, create_corrupt_error, trailer,
};
use crate::media::chunks::ChunkId;
use crate::media::chunks::Syntax::Riff;

/// The length of the RIFF header and its form type.
const FIRST_CHUNK_OFFSET: usize = 12;
const EXIF_AND_XMP_FLAGS: u8 = 0b1100;

pub fn decode(bytes: &mut [u8], allocator: PixelAllocator) -> Result<Decoded, CodecError> {
    // Some metadata strippers leave these flags set, which the decoder rejects. It finds the chunks without them.
    if let Some([b'V', b'P', b'8', b'X', .., flags]) = bytes.get_mut(12..=20) {
        *flags &= !EXIF_AND_XMP_FLAGS;
    }
    let mut decoder = WebPDecoder::new(Cursor::new(&*bytes)).map_err(create_corrupt_error)?;
    allocator.check_size(decoder.dimensions().0.into(), decoder.dimensions().1.into())?;
    // The lossy decoder does not detect truncation.
    let declared_length = bytes[4..].first_chunk().map_or_default(|length| u32::from_le_bytes(*length));
    if u64::from(declared_length) + 8 > bytes.len() as u64 {
        return Err(create_corrupt_error("the data is shorter than the RIFF header declares"));
    }
    if decoder.is_animated() {
        return Err(create_animation_error(Format::WebP));
    }
    decoder.set_memory_limit(MAX_METADATA_BYTES);
    let mut metadata = Metadata::default();
    let (riff, appended) = bytes.split_at(declared_length as usize + 8);
    trailer::reject_next_frame(appended, Format::WebP)?;
    trailer::report_unknown_data(appended, &mut metadata);
    metadata.warn_blocks_dropped(list_unknown_chunks(riff));
    metadata.lossy_webp_bytes = find_chunk(riff, b"VP8 ").map(<[u8]>::len);
    metadata.profile = decoder.icc_profile().map_err(create_corrupt_error)?;
    metadata.xmp = decoder.xmp_metadata().map_err(create_corrupt_error)?;
    if let Some(exif) = decoder.exif_metadata().map_err(create_corrupt_error)? {
        metadata.set_exif(&exif);
    }
    decoder.set_memory_limit(usize::MAX);
    let mut pixels =
        allocator.allocate(decoder.dimensions().into(), 3 + usize::from(decoder.has_alpha()), false, u64::MAX)?;
    decoder.read_image(pixels.samples.bytes_mut()).map_err(create_corrupt_error)?;
    Ok(Decoded { pixels, metadata })
}

fn find_chunk<'a>(riff: &'a [u8], id: &ChunkId) -> Option<&'a [u8]> {
    Riff.find_body(riff.get(FIRST_CHUNK_OFFSET..)?, &[id])
}

fn list_unknown_chunks(riff: &[u8]) -> impl Iterator<Item = String> {
    Riff.split_chunks(riff.get(FIRST_CHUNK_OFFSET..).unwrap_or_default()).filter_map(|chunk| match &chunk.id {
        b"VP8 " | b"VP8L" | b"VP8X" | b"ALPH" | b"ICCP" | b"EXIF" | b"XMP " => None,
        b"C2PA" => Some(C2PA_NAME.into()),
        id => Some(format!("the {} chunk", id.escape_ascii())),
    })
}

pub fn encode(pixels: &Pixels, metadata: &mut Metadata) -> Result<Vec<u8>, CodecError> {
    if let Some(target_bytes) = metadata.lossy_webp_bytes.filter(|_| !pixels.is_grey()) {
        match lossy::encode(pixels, metadata, target_bytes) {
            Ok(bytes) => return Ok(bytes),
            Err(cause) => metadata.warnings.push(format!("the output is lossless, so it is larger: {cause}")),
        }
    }
    let mut bytes = Vec::new();
    let mut encoder = WebPEncoder::new(&mut bytes);
    // The encoder omits empty chunks.
    encoder.set_icc_profile(metadata.profile.clone().unwrap_or_default());
    encoder.set_exif_metadata(metadata.exif.as_ref().map_or_default(|exif| exif.to_bytes()));
    encoder.set_xmp_metadata(metadata.xmp.clone().unwrap_or_default());
    let colour = [ColorType::L8, ColorType::La8, ColorType::Rgb8, ColorType::Rgba8][pixels.channels - 1];
    encoder.encode(pixels.samples.bytes(), pixels.width as u32, pixels.height as u32, colour)?;
    Ok(bytes)
}
