//! JPEG codec. Only known metadata segments are preserved; other segments and appended data are reported.

mod icc;
mod trailer;
mod transform;

use std::io::BufRead;

use libjpeg_turbo_rs::{PixelFormat, Subsampling};
use rayon::prelude::*;
use zune_core::bytestream::ZCursor;
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;

use self::transform::BandTransform;
use super::{C2PA_NAME, CodecError, Decoded, Metadata, PixelAllocator, Pixels, create_corrupt_error, profile};
use crate::media::metadata::ifd::Ifd;

const BASELINE_FRAME: u8 = 0xc0;
const FIRST_RESTART: u8 = 0xd0;
const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;
const RESTART_INTERVAL: u8 = 0xdd;
const APP0: u8 = 0xe0;
const APP1: u8 = 0xe1;
const APP2: u8 = 0xe2;
const APP11: u8 = 0xeb;
const APP13: u8 = 0xed;
const APP14: u8 = 0xee;
const APP15: u8 = 0xef;
const COMMENT: u8 = 0xfe;

const EXIF: &[u8] = b"Exif\0\0";
const XMP: &[u8] = b"http://ns.adobe.com/xap/1.0/\0";
const EXTENDED_XMP: &[u8] = b"http://ns.adobe.com/xmp/extension/\0";
const PHOTOSHOP: &[u8] = b"Photoshop 3.0\0";
const ICC: &[u8] = b"ICC_PROFILE\0";
const MPF: &[u8] = b"MPF\0";
const GAIN_MAP: &[u8] = b"urn:iso:std:iso:ts:21496";

const MPF_PREVIEW_TYPE: u8 = 1;
const MAX_SEGMENT_BYTES: usize = u16::MAX as usize - 2;

/// Each 8x8 block takes at least one bit.
const MAX_PIXELS_PER_BYTE: u64 = 64 * 8;
/// The approximate pixel count of a band. Bands are encoded in parallel, and their coefficients fit in the L2 cache.
const BAND_PIXELS: usize = 1 << 16;

struct Segment<'a> {
    marker: u8,
    body: &'a [u8],
    /// The file offset of `body`.
    body_offset: usize,
}

/// Yields the segments up to and including the first scan header.
fn parse_segments(bytes: &[u8]) -> impl Iterator<Item = Segment<'_>> {
    let (mut segments, mut in_header) = (parse_all_segments(bytes), true);
    std::iter::from_fn(move || {
        in_header.then(|| segments.next())?.inspect(|segment| in_header = segment.marker != START_OF_SCAN)
    })
}

/// Yields the segments up to and including the end-of-image marker, skipping scan data and stray bytes.
fn parse_all_segments(bytes: &[u8]) -> impl Iterator<Item = Segment<'_>> {
    let mut next = Some(2);
    std::iter::from_fn(move || {
        let mut rest = bytes.get(next?..)?;
        // `skip_until` uses `memchr`, which is faster on scan data than a loop over the bytes.
        while rest.skip_until(0xff).is_ok() && matches!(rest.first()?, 0 | 1 | 0xd0..=0xd8 | 0xff) {}
        let start = bytes.len() - rest.len() - 1;
        if bytes[start + 1] == END_OF_IMAGE {
            next = None;
            return Some(Segment { marker: END_OF_IMAGE, body: &[], body_offset: start + 2 });
        }
        let &[_, marker, high, low] = bytes[start..].first_chunk()?;
        let end = start + 2 + usize::from(u16::from_be_bytes([high, low]));
        next = Some(end);
        Some(Segment { marker, body: bytes.get(start + 4..end)?, body_offset: start + 4 })
    })
}

pub fn decode(bytes: &[u8], allocator: PixelAllocator) -> Result<Decoded, CodecError> {
    // Parse headers leniently, since cameras write non-conforming ones, but decode the scan data strictly.
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX).set_strict_mode(false);
    let mut decoder = zune_jpeg::JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers().map_err(|cause| classify_decode_error(bytes, cause))?;
    let colour_space = match decoder.input_colorspace() {
        Some(ColorSpace::Luma) => ColorSpace::Luma,
        Some(ColorSpace::CMYK | ColorSpace::YCCK) => ColorSpace::CMYK,
        _ => ColorSpace::RGB,
    };
    decoder.set_options(options.set_strict_mode(true).jpeg_set_out_colorspace(colour_space));
    let (width, height) = decoder.dimensions().unwrap_or_default();
    let max_pixel_count = bytes.len() as u64 * MAX_PIXELS_PER_BYTE;
    let mut pixels =
        allocator.allocate([width as u32, height as u32], colour_space.num_components(), false, max_pixel_count)?;
    decoder.decode_into(pixels.samples.bytes_mut()).map_err(|cause| classify_decode_error(bytes, cause))?;
    let mut metadata = read_metadata(bytes);
    trailer::check_trailer(bytes, &mut metadata)?;
    if colour_space == ColorSpace::CMYK {
        // JPEG stores CMYK inverted: 0 is full ink coverage.
        pixels.samples.bytes_mut().iter_mut().for_each(|sample| *sample = !*sample);
        profile::convert_cmyk(&mut pixels, &mut metadata)?;
    }
    Ok(Decoded { pixels, metadata })
}

/// Whether an image in `bytes` is followed by a further frame, and not only by previews or auxiliary images.
pub fn is_stream(bytes: &[u8]) -> bool {
    trailer::check_trailer(bytes, &mut Metadata::default()).is_err()
}

/// Distinguishes a valid file that uses an unsupported feature from a corrupt file.
fn classify_decode_error(bytes: &[u8], cause: impl std::fmt::Display) -> CodecError {
    let unsupported_feature = parse_segments(bytes).find_map(|Segment { marker, body, .. }| match (marker, body) {
        (0xc9..=0xcb, _) => Some("arithmetic coding"),
        (0xc3, _) => Some("lossless coding"),
        (0xc1 | 0xc2, [12, ..]) => Some("12-bit samples"),
        (0xc0..=0xc2, [_, _, _, _, _, _, components @ ..])
            if components.as_chunks().0.iter().any(|[_, sampling, _]| sampling >> 4 == 3) =>
        {
            Some("3:1 horizontal chroma subsampling")
        }
        _ => None,
    });
    match unsupported_feature {
        Some(feature) => {
            format!("this JPEG variant is not supported ({feature}); convert it with `magick IN OUT.png`").into()
        }
        None => create_corrupt_error(cause),
    }
}

pub fn read_metadata(bytes: &[u8]) -> Metadata {
    let (mut metadata, mut resources) = (Metadata::default(), Vec::new());
    let (mut exif_blocks, mut icc_chunks, mut dropped_names) = (Vec::<Vec<u8>>::new(), Vec::new(), Vec::new());
    for Segment { marker, body, .. } in parse_all_segments(bytes) {
        match marker {
            APP0 if body.starts_with(b"JFIF\0") => {
                if let Some(&[_, _, unit @ (1 | 2), x_high, x_low, y_high, y_low, ..]) = body.strip_prefix(b"JFIF\0") {
                    let units_per_inch = if unit == 1 { 1.0 } else { 2.54 };
                    let density = [[x_high, x_low], [y_high, y_low]].map(u16::from_be_bytes);
                    metadata.dots_per_inch = Some(density.map(|dots| f64::from(dots) * units_per_inch));
                }
            }
            APP1 if let Some(data) = body.strip_prefix(EXIF) => match exif_blocks.last_mut() {
                // A segment without a TIFF header continues the previous one.
                Some(block) if !data.starts_with(b"II*\0") && !data.starts_with(b"MM\0*") => block.extend(data),
                _ => exif_blocks.push(data.to_vec()),
            },
            APP1 if body.starts_with(XMP) && metadata.xmp.is_none() => metadata.xmp = Some(body[XMP.len()..].to_vec()),
            APP1 if body.starts_with(EXTENDED_XMP) => metadata.extended_xmp.push(body.to_vec()),
            APP2 if let Some(chunk) = body.strip_prefix(ICC) => icc_chunks.push(chunk),
            APP2 if let Some(index) = body.strip_prefix(MPF) => {
                if list_mpf_types(index).iter().any(|&image_type| image_type != MPF_PREVIEW_TYPE) {
                    metadata.warn_auxiliary_images_dropped();
                }
            }
            APP2 if body.starts_with(GAIN_MAP) => metadata.warn_auxiliary_images_dropped(),
            APP13 if body.starts_with(PHOTOSHOP) => resources.extend(&body[PHOTOSHOP.len()..]),
            COMMENT => metadata.comments.push(body.to_vec()),
            APP0..=APP15 => dropped_names.extend(describe_dropped_segment(marker, body)),
            _ => {}
        }
    }
    exif_blocks.iter().for_each(|block| metadata.set_exif(block));
    icc::assemble_profile(&icc_chunks, &mut metadata);
    metadata.add_photoshop_resources(&resources);
    metadata.warn_blocks_dropped(dropped_names);
    metadata
}

/// Returns `None` for padding, a thumbnail, or a segment that only describes the input's encoding.
fn describe_dropped_segment(marker: u8, body: &[u8]) -> Option<String> {
    let name = match marker {
        _ if body.iter().all(|&byte| byte == 0) => return None,
        APP0 if body.starts_with(b"JFXX") || body.starts_with(b"AVI1") => return None,
        APP14 if body.starts_with(b"Adobe") => return None,
        APP1 if body.starts_with(b"FLIR\0") => "thermal data (FLIR)".into(),
        APP1 if body.starts_with(XMP) => "a second XMP packet".into(),
        APP11 if body.starts_with(b"JP") => format!("{C2PA_NAME} or other JUMBF data"),
        _ => format!("vendor data in APP{}", marker - APP0),
    };
    Some(name)
}

/// Returns the type of each image after the primary one in a Multi-Picture Format index.
fn list_mpf_types(index: &[u8]) -> Vec<u8> {
    const MP_ENTRY_TAG: u16 = 0xb002;
    let Some(mut index) = Ifd::parse(index) else { return Vec::new() };
    let type_offset = if index.big_endian { 1 } else { 2 };
    let entries = index.take_bytes(MP_ENTRY_TAG).unwrap_or_default();
    entries.as_chunks::<16>().0.iter().skip(1).map(|entry| entry[type_offset]).collect()
}

/// Encodes each band as a separate JPEG, then joins their scans with restart markers.
pub fn encode(pixels: &Pixels, metadata: &mut Metadata, quality: u8) -> Result<Vec<u8>, CodecError> {
    let subsample_chroma = quality < 90 && !pixels.is_grey();
    let mcu_size = if subsample_chroma { 16 } else { 8 };
    let mcu_columns = pixels.width.div_ceil(mcu_size);
    let mcu_rows_per_band = (BAND_PIXELS / (mcu_columns * mcu_size * mcu_size)).max(1);
    let row_bytes = pixels.width * pixels.channels;
    let encode_band = |transform: &mut BandTransform, band: &[u8]| {
        let (pixel_format, subsampling) = match (pixels.is_grey(), subsample_chroma) {
            (true, _) => (PixelFormat::Grayscale, Subsampling::S444),
            (false, true) => (PixelFormat::Rgb, Subsampling::S420),
            (false, false) => return libjpeg_turbo_rs::write_coefficients(transform.compute_coefficients(band)),
        };
        libjpeg_turbo_rs::compress(band, pixels.width, band.len() / row_bytes, pixel_format, quality, subsampling)
    };
    let bands = pixels.samples.bytes().par_chunks(row_bytes * mcu_rows_per_band * mcu_size);
    let bands = bands.map_init(|| BandTransform::new(pixels.width as u16, quality), encode_band);
    let bands = bands.collect::<Result<Vec<_>, _>>()?;

    let mut file = Vec::with_capacity(bands.iter().map(Vec::len).sum::<usize>() + (1 << 17));
    file.extend(&bands[0][..2]);
    push_metadata(&mut file, metadata)?;
    for Segment { marker, body, .. } in parse_segments(&bands[0]) {
        if marker == START_OF_SCAN && bands.len() > 1 {
            push_segment(&mut file, RESTART_INTERVAL, &[&((mcu_columns * mcu_rows_per_band) as u16).to_be_bytes()])?;
        }
        match marker {
            BASELINE_FRAME => {
                push_segment(&mut file, marker, &[&body[..1], &(pixels.height as u16).to_be_bytes(), &body[3..]])?
            }
            APP0 => {}
            _ => push_segment(&mut file, marker, &[body])?,
        }
    }
    for (index, band) in bands.iter().enumerate() {
        let header = parse_segments(band).last().ok_or("the encoder wrote no scan")?;
        file.extend(&band[header.body_offset + header.body.len()..band.len() - 2]);
        file.extend([0xff, if index + 1 == bands.len() { END_OF_IMAGE } else { FIRST_RESTART + (index % 8) as u8 }]);
    }
    Ok(file)
}

/// Fails without writing if `parts` exceed the maximum segment length.
fn push_segment(file: &mut Vec<u8>, marker: u8, parts: &[&[u8]]) -> Result<(), CodecError> {
    let body = parts.concat();
    let [high, low] = u16::try_from(body.len() + 2)?.to_be_bytes();
    file.extend([0xff, marker, high, low].into_iter().chain(body));
    Ok(())
}

fn push_metadata(file: &mut Vec<u8>, metadata: &mut Metadata) -> Result<(), CodecError> {
    // Unit 0 means that the densities give only the pixel aspect ratio.
    let unit = u8::from(metadata.dots_per_inch.is_some());
    let densities = metadata.dots_per_inch.unwrap_or([1.0; 2]).map(|dots| (dots.round() as u16).to_be_bytes());
    push_segment(file, APP0, &[b"JFIF\0\x01\x02", &[unit], densities.as_flattened(), &[0, 0]])?;
    let (exif, resources) = (metadata.exif.as_ref().map(Ifd::to_bytes), metadata.encode_photoshop_resources());
    let mut push_or_warn = |name: &str, marker: u8, prefix: &[u8], body: &[u8]| {
        if push_segment(file, marker, &[prefix, body]).is_err() {
            metadata.warnings.push(format!("JPEG cannot store {name} larger than 64 KB"));
        }
    };
    exif.unwrap_or_default()
        .chunks(MAX_SEGMENT_BYTES - EXIF.len())
        .for_each(|part| push_or_warn("EXIF", APP1, EXIF, part));
    metadata.xmp.iter().for_each(|xmp| push_or_warn("XMP", APP1, XMP, xmp));
    metadata.extended_xmp.iter().for_each(|body| push_or_warn("extended XMP", APP1, &[], body));
    for part in resources.unwrap_or_default().chunks(MAX_SEGMENT_BYTES - PHOTOSHOP.len()) {
        push_or_warn("Photoshop resources", APP13, PHOTOSHOP, part);
    }
    metadata.comments.iter().for_each(|comment| push_or_warn("comment", COMMENT, &[], comment));
    let chunks = metadata.profile.as_deref().unwrap_or_default().chunks(MAX_SEGMENT_BYTES - ICC.len() - 2);
    let chunk_count = u8::try_from(chunks.len()).map_err(|_| "JPEG cannot store a colour profile of over 16 MB")?;
    chunks
        .zip(1..=chunk_count)
        .try_for_each(|(chunk, number)| push_segment(file, APP2, &[ICC, &[number, chunk_count], chunk]))
}
