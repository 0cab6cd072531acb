//! Reads the metadata of a RAW file, and checks that its data is complete. LibRaw does neither for every format.

use heic_rs::boxes::BoxIter;

use super::crop::DefaultCrop;
use super::shading::LensShading;
use crate::media::codec::{CodecError, create_corrupt_error, jpeg};
use crate::media::metadata::Metadata;
use crate::media::metadata::ifd::{EXIF, GPS, Ifd};
use crate::media::metadata::tags::*;

/// Description, make, model, orientation, resolution, software, date, artist, rating and copyright.
const DESCRIPTIVE_TAGS: [u16; 12] = [270, 271, 272, 274, 282, 283, 296, 305, 306, 315, 18246, 33432];
/// TIFF/EP allows these in the first IFD: exposure time, f-number, program, ISO, original date and focal length.
const EXPOSURE_TAGS: [u16; 6] = [33434, 33437, 34850, 34855, 36867, 37386];
const CFA_PATTERN: u16 = 0xa302;
const PANASONIC_PREVIEW: u16 = 46;
const BASELINE_EXPOSURE: u16 = 50730;
/// A larger maker note consists mostly of previews.
const MAX_MAKER_NOTE_BYTES: usize = 256 << 10;
const CANON_XMP_UUID_PREFIX: [u8; 4] = [0xbe, 0x7a, 0xcf, 0xcb];

pub struct Header {
    pub metadata: Metadata,
    /// The gain that a DNG specifies for a normal exposure.
    pub baseline_gain: f32,
    pub shading: LensShading,
    pub default_crop: Option<DefaultCrop>,
}

/// Modifies `bytes`, and restores them before it returns.
pub fn parse_header(bytes: &mut [u8]) -> Result<Header, CodecError> {
    let mut header = Header {
        metadata: Metadata::default(),
        baseline_gain: 1.0,
        shading: LensShading::default(),
        default_crop: None,
    };
    let root = if bytes.starts_with(b"FUJIFILM") {
        parse_raf(bytes, &mut header)?
    } else if bytes.get(4..8) == Some(b"ftyp") {
        parse_cr3(bytes, &mut header)?
    } else if let Some(signature @ [order @ (b'I' | b'M'), ..]) = bytes.first_chunk::<4>().copied() {
        // ORF and RW2 are TIFF files with another magic number.
        bytes[..4].copy_from_slice(if order == b'I' { b"II*\0" } else { b"MM\0*" });
        let is_tiff = matches!(&signature[2..], b"*\0" | b"\0*" | b"RO" | b"RS" | b"OR" | b"U\0");
        let root = if is_tiff { parse_tiff(bytes, signature[2] == b'U', &mut header) } else { Ok(None) };
        bytes[..4].copy_from_slice(&signature);
        root?
    } else {
        None
    };
    header.metadata.exif = root.map(|root| select_descriptive_tags(root, &mut header.metadata));
    Ok(header)
}

fn create_truncation_error() -> CodecError {
    create_corrupt_error("the RAW data extends past the end of the file")
}

fn parse_tiff(bytes: &[u8], is_panasonic: bool, header: &mut Header) -> Result<Option<Ifd>, CodecError> {
    let images = Ifd::parse_images(bytes);
    let is_dng = images.iter().any(|(_, image)| image.values.contains_key(&DNG_VERSION));
    for (_, image) in images {
        // In RW2, the strip offset is a placeholder, and LibRaw detects truncation.
        if !is_panasonic && image.list_chunks().any(|chunk| chunk.end > bytes.len()) {
            return Err(create_truncation_error());
        }
        // A preview may have opcodes and a crop of its own.
        if is_dng && image.get_integer(SUBFILE_TYPE).unwrap_or(0) == 0 {
            header.shading.add_opcodes(&image);
            header.default_crop = DefaultCrop::parse(&image);
        }
    }
    if header.shading.has_ignored_opcodes {
        let warning = "some of the DNG's corrections, such as those for distortion or bad pixels, were not applied";
        header.metadata.warnings.push(warning.into());
    }
    let Some(mut root) = Ifd::parse(bytes) else { return Ok(None) };
    if let [numerator, denominator @ (1..)] = Vec::from_iter(root.get_integers(BASELINE_EXPOSURE))[..] {
        header.baseline_gain = (numerator as i32 as f32 / denominator as f32).clamp(0.0, 8.0).exp2();
    }
    header.metadata.xmp = root.take_bytes(XMP);
    header.metadata.iptc = root.take_bytes(IPTC);
    let preview = root.take_bytes(PANASONIC_PREVIEW).filter(|_| is_panasonic);
    Ok(preview.and_then(|preview| jpeg::read_metadata(&preview).exif).or(Some(root)))
}

/// The header has the offset and length of a JPEG preview, which holds the metadata, and of two blocks of RAW data.
fn parse_raf(bytes: &[u8], header: &mut Header) -> Result<Option<Ifd>, CodecError> {
    let fields = bytes.get(84..108).ok_or_else(create_truncation_error)?.as_chunks::<4>().0;
    let blocks = fields.as_chunks::<2>().0.iter().map(|fields| {
        let [offset, length] = fields.map(|field| u32::from_be_bytes(field) as usize);
        bytes.get(offset..offset + length).ok_or_else(create_truncation_error)
    });
    let preview = jpeg::read_metadata(blocks.collect::<Result<Vec<_>, _>>()?[0]);
    header.metadata.xmp = preview.xmp;
    Ok(preview.exif)
}

/// Each IFD is a TIFF block in its own box.
fn parse_cr3(bytes: &[u8], header: &mut Header) -> Result<Option<Ifd>, CodecError> {
    let top_level = BoxIter::new(bytes).collect::<Result<Vec<_>, _>>().map_err(create_corrupt_error)?;
    let xmp = top_level.iter().find(|child| child.uuid.is_some_and(|uuid| uuid.starts_with(&CANON_XMP_UUID_PREFIX)));
    header.metadata.xmp = xmp.map(|xmp| xmp.payload.to_vec());
    let movie_boxes = top_level.iter().filter(|child| child.is(b"moov")).flat_map(|movie| movie.children().flatten());
    let blocks: Vec<_> =
        movie_boxes.filter(|child| child.is(b"uuid")).flat_map(|canon| canon.children().flatten()).collect();
    let [root, exif, gps] =
        [b"CMT1", b"CMT2", b"CMT4"].map(|name| Ifd::parse(blocks.iter().find(|block| block.is(name))?.payload));
    header.metadata.warn_blocks_dropped(["the maker note".into()]);
    Ok(root.map(|mut root| {
        let children = [(EXIF, exif), (GPS, gps)].into_iter().filter_map(|(tag, child)| Some((tag, child?)));
        let big_endian = root.big_endian;
        root.children.extend(children.filter(|(_, child)| child.big_endian == big_endian));
        root
    }))
}

/// Removes the tags that describe the sensor data, which would make a reader take the output for a RAW file.
fn select_descriptive_tags(mut root: Ifd, metadata: &mut Metadata) -> Ifd {
    let mut exif = root.children.remove(&EXIF).unwrap_or_default();
    exif.big_endian = root.big_endian;
    for (tag, value) in root.values.extract_if(.., |tag, _| !DESCRIPTIVE_TAGS.contains(tag)) {
        if EXPOSURE_TAGS.contains(&tag) {
            exif.values.entry(tag).or_insert(value);
        }
    }
    exif.values.remove(&CFA_PATTERN);
    if exif.remove_maker_note_over(MAX_MAKER_NOTE_BYTES) {
        metadata.warn_blocks_dropped(["the maker note".into()]);
    }
    if !exif.values.is_empty() {
        root.children.insert(EXIF, exif);
    }
    metadata.warnings.extend(root.list_losses());
    root
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAKE: u16 = 271;
    const ISO_SPEED: u16 = 34855;

    fn encode_ifd(entries: &[(u16, u32)]) -> Vec<u8> {
        let mut ifd = Ifd::default();
        entries.iter().for_each(|&(tag, value)| ifd.set_longs(tag, &[value]));
        ifd.to_bytes()
    }

    fn encode_box(name: &[u8], body: &[u8]) -> Vec<u8> {
        [&(4 + name.len() as u32 + body.len() as u32).to_be_bytes(), name, body].concat()
    }

    #[test]
    fn each_container_gives_exif_and_rejects_truncation() {
        let blocks =
            [encode_box(b"CMT1", &encode_ifd(&[(MAKE, 7)])), encode_box(b"CMT2", &encode_ifd(&[(ISO_SPEED, 200)]))];
        let movie = encode_box(b"moov", &encode_box(b"uuid0123456789abcdef", &blocks.concat()));
        let cr3 = [encode_box(b"ftyp", b"crx "), movie, encode_box(b"mdat", &[0; 9])].concat();

        let tiff = encode_ifd(&[(MAKE, 7), (ISO_SPEED, 200), (STRIP_OFFSETS, 62), (STRIP_BYTE_COUNTS, 9)]);
        let orf = [b"IIRO", &tiff[4..], &[0; 9]].concat();

        let preview = [b"\xff\xd8\xff\xe1\0", &[tiff.len() as u8 + 8][..], b"Exif\0\0", &tiff].concat();
        let ranges = [108, preview.len() as u32, 0, 0, 108 + preview.len() as u32, 9].map(u32::to_be_bytes);
        let raf = [b"FUJIFILM", &[0; 76][..], ranges.as_flattened(), &preview, &[0; 9]].concat();

        for (name, original) in [("CR3", cr3), ("ORF", orf), ("RAF", raf)] {
            let mut file = original.clone();
            let root = parse_header(&mut file).unwrap().metadata.exif.expect(name);
            assert_eq!(Vec::from_iter(root.values.keys()), [&MAKE], "{name}");
            assert_eq!(root.children[&EXIF].get_integer(ISO_SPEED), Some(200), "{name}");
            assert_eq!(file, original, "{name}");
            assert!(parse_header(&mut file[..original.len() - 1]).is_err(), "{name}");
        }
    }
}
