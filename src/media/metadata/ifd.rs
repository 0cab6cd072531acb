//! Image file directories (IFDs), the tag structure of TIFF and EXIF.
//!
//! Values are kept as raw bytes in the file's byte order, which preserves unknown tags. Serialisation writes only tag
//! values, so thumbnails that tags reference by offset are dropped.

mod maker_note;

use std::collections::BTreeMap;
use std::ops::Range;

use super::tags::{STRIP_BYTE_COUNTS, STRIP_OFFSETS, TILE_BYTE_COUNTS, TILE_OFFSETS};
use crate::media::chunks::{parse_big_endian, parse_little_endian};

pub const EXIF: u16 = 0x8769;
pub const INTEROPERABILITY: u16 = 0xa005;
pub const MAKER_NOTE: u16 = 0x927c;
pub const GPS: u16 = 0x8825;
const SUB_IFDS: u16 = 330;

const BYTE: u16 = 1;
const SHORT: u16 = 3;
const LONG: u16 = 4;
const RATIONAL: u16 = 5;
const UNDEFINED: u16 = 7;
const SIGNED_RATIONAL: u16 = 10;
const IFD_POINTER: u16 = 13;
/// The size in bytes of each field type. Types 16 and above are BigTIFF's.
const TYPE_BYTES: [usize; 19] = [0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8, 8, 8];

/// A maker note at or beyond this offset is relocated like any other value.
const MAX_PINNED_OFFSET: usize = 1 << 16;
const MAX_IMAGES: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct TagValue {
    field_type: u16,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ifd {
    pub big_endian: bool,
    pub values: BTreeMap<u16, TagValue>,
    /// The EXIF, GPS and interoperability IFDs, keyed by their pointer tags.
    pub children: BTreeMap<u16, Ifd>,
    /// Many maker notes contain absolute offsets, and become invalid if relocated.
    maker_note_offset: Option<usize>,
    /// The data that the maker note references outside its stated length, keyed by offset.
    pub maker_note_data: BTreeMap<usize, Vec<u8>>,
    /// Whether serialisation invalidates offsets in the maker note.
    breaks_maker_note: bool,
    has_corrupt_entries: bool,
}

fn decode_integer(bytes: &[u8], big_endian: bool) -> u64 {
    if big_endian { parse_big_endian(bytes) } else { parse_little_endian(bytes) }
}

struct Parser<'a> {
    bytes: &'a [u8],
    big_endian: bool,
    /// The size of an offset in bytes: 8 in BigTIFF, otherwise 4.
    offset_size: usize,
    /// Bounds the total bytes copied, because any number of tags can reference the same range.
    remaining_bytes: usize,
}

impl<'a> Parser<'a> {
    /// Returns the parser and the offset of the first IFD.
    fn new(bytes: &'a [u8]) -> Option<(Self, usize)> {
        let (big_endian, offset_size) = match bytes.get(..4)? {
            b"II*\0" => (false, 4),
            b"MM\0*" => (true, 4),
            b"II+\0" => (false, 8),
            b"MM\0+" => (true, 8),
            _ => return None,
        };
        let parser = Self { bytes, big_endian, offset_size, remaining_bytes: 2 * bytes.len() };
        let first_offset = parser.read_integer(offset_size, offset_size)?;
        Some((parser, first_offset))
    }

    fn read_integer(&self, offset: usize, length: usize) -> Option<usize> {
        decode_integer(self.bytes.get(offset..)?.get(..length)?, self.big_endian).try_into().ok()
    }

    /// Returns the tag, its value and the value's offset.
    fn read_entry(&mut self, offset: usize) -> Option<(u16, TagValue, usize)> {
        let (tag, field_type) = (self.read_integer(offset, 2)? as u16, self.read_integer(offset + 2, 2)?);
        let length = TYPE_BYTES
            .get(field_type)
            .filter(|&&bytes| bytes > 0)?
            .checked_mul(self.read_integer(offset + 4, self.offset_size)?)?;
        let field = offset + 4 + self.offset_size;
        let start = if length <= self.offset_size { field } else { self.read_integer(field, self.offset_size)? };
        let bytes = self.bytes.get(start..)?.get(..length)?;
        self.remaining_bytes = self.remaining_bytes.checked_sub(length)?;
        Some((tag, TagValue { field_type: field_type as u16, bytes: bytes.to_vec() }, start))
    }

    /// Returns the offset of each entry of the IFD at `offset`, and the offset after the last entry.
    fn locate_entries(&self, offset: usize) -> Option<(impl Iterator<Item = usize> + use<>, usize)> {
        let (count_bytes, entry_bytes) = if self.offset_size == 8 { (8, 20) } else { (2, 12) };
        let count = self.read_integer(offset, count_bytes).filter(|&count| offset > 0 && count <= u16::MAX.into())?;
        let end = offset + count_bytes + count * entry_bytes;
        Some(((offset + count_bytes..end).step_by(entry_bytes), end))
    }

    /// Returns the IFD and the offset of the next one, or 0. Corrupt entries are skipped.
    fn read_ifd(&mut self, offset: usize, child_tags: &[u16]) -> Option<(Ifd, usize)> {
        let (entries, end) = self.locate_entries(offset)?;
        let mut ifd = Ifd { big_endian: self.big_endian, ..Ifd::default() };
        for entry in entries {
            let Some((tag, value, start)) = self.read_entry(entry) else {
                // Field type 0 is padding.
                ifd.has_corrupt_entries |= self.read_integer(entry + 2, 2) != Some(0);
                continue;
            };
            if tag == MAKER_NOTE {
                if ifd.values.contains_key(&tag) {
                    continue;
                }
                ifd.pin_maker_note(self.bytes, start..start + value.bytes.len());
            }
            ifd.values.insert(tag, value);
        }
        for tag in [EXIF, GPS, INTEROPERABILITY] {
            let offset = ifd.get_integer(tag).filter(|_| child_tags.contains(&tag));
            ifd.values.remove(&tag);
            let grandchild_tags: &[u16] = if tag == EXIF { &[INTEROPERABILITY] } else { &[] };
            if let Some((child, _)) = offset.and_then(|offset| self.read_ifd(offset.try_into().ok()?, grandchild_tags))
            {
                ifd.children.insert(tag, child);
            }
        }
        Some((ifd, self.read_integer(end, self.offset_size).unwrap_or(0)))
    }
}

impl Ifd {
    /// Parses the first IFD of a TIFF file or an EXIF block.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (mut parser, first_offset) = Parser::new(bytes)?;
        Some(parser.read_ifd(first_offset, &[EXIF, GPS])?.0)
    }

    /// Records the offsets at which the maker note at `note` in `block`, and the data it references, are written.
    fn pin_maker_note(&mut self, block: &[u8], note: Range<usize>) {
        self.maker_note_offset = Some(note.start).filter(|start| (8..MAX_PINNED_OFFSET).contains(start));
        let references = maker_note::find_references(block, note);
        self.breaks_maker_note = self.maker_note_offset.is_none() && references.has_absolute_offsets;
        for range in references.external_ranges {
            if self.maker_note_offset.is_some() && range.start < 2 * MAX_PINNED_OFFSET {
                self.maker_note_data.insert(range.start, block[range].to_vec());
            } else {
                self.breaks_maker_note = true;
            }
        }
    }

    /// Returns a warning for each kind of data that was in the parsed block, but is not serialised.
    pub fn list_losses(&self) -> impl Iterator<Item = String> {
        let any = |test: fn(&Self) -> bool| test(self) || self.children.values().any(test);
        let losses = [
            (any(|ifd| ifd.has_corrupt_entries), "corrupt EXIF tags were dropped"),
            (any(|ifd| ifd.breaks_maker_note), "the maker note was relocated, so some of its values may be unreadable"),
        ];
        losses.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.to_owned())
    }

    /// Returns the offset and IFD of all pages and sub-images, stopping at the first unreadable one.
    pub fn parse_images(bytes: &[u8]) -> Vec<(usize, Self)> {
        let Some((mut parser, first_offset)) = Parser::new(bytes) else { return Vec::new() };
        let (mut offsets, mut images) = (vec![first_offset], Vec::new());
        while let Some((image, next_offset)) =
            offsets.get(images.len()).and_then(|&offset| parser.read_ifd(offset, &[]))
        {
            for offset in
                image.get_integers(SUB_IFDS).map(|offset| offset as usize).chain([next_offset]).take(MAX_IMAGES)
            {
                if offset != 0 && offsets.len() < MAX_IMAGES && !offsets.contains(&offset) {
                    offsets.push(offset);
                }
            }
            images.push((offsets[images.len()], image));
        }
        images
    }

    /// Makes the IFD at `offset` the first one of the TIFF file in `bytes`.
    pub fn set_first_offset(bytes: &mut [u8], offset: usize) {
        let Some((Parser { big_endian, offset_size, .. }, _)) = Parser::new(bytes) else { return };
        let field = &mut bytes[offset_size..][..offset_size];
        field.copy_from_slice(&(offset as u64).to_le_bytes()[..offset_size]);
        if big_endian {
            field.reverse();
        }
    }

    /// Overwrites a single-integer tag of the first IFD in place. Returns `None` if `tag` is absent.
    pub fn overwrite_integer(bytes: &mut [u8], tag: u16, number: u8) -> Option<()> {
        let (mut parser, first_offset) = Parser::new(bytes)?;
        let entry =
            parser.locate_entries(first_offset)?.0.find(|&entry| parser.read_integer(entry, 2) == Some(tag.into()))?;
        let ((_, value, start), big_endian) = (parser.read_entry(entry)?, parser.big_endian);
        let field = &mut bytes[start..][..value.bytes.len()];
        field.fill(0);
        *if big_endian { field.last_mut() } else { field.first_mut() }? = number;
        Some(())
    }

    /// The integer values of `tag`. A rational yields its numerator and denominator.
    pub fn get_integers(&self, tag: u16) -> impl Iterator<Item = u64> {
        let get_integer_size = |value: &TagValue| {
            if matches!(value.field_type, RATIONAL | SIGNED_RATIONAL) {
                4
            } else {
                TYPE_BYTES[usize::from(value.field_type)]
            }
        };
        let chunks =
            self.values.get(&tag).into_iter().flat_map(move |value| value.bytes.chunks(get_integer_size(value)));
        chunks.map(|chunk| decode_integer(chunk, self.big_endian))
    }

    pub fn get_integer(&self, tag: u16) -> Option<u64> {
        self.get_integers(tag).next()
    }

    /// Yields the range of each strip or tile in the file.
    pub fn list_chunks(&self) -> impl Iterator<Item = Range<usize>> {
        [[STRIP_OFFSETS, STRIP_BYTE_COUNTS], [TILE_OFFSETS, TILE_BYTE_COUNTS]]
            .into_iter()
            .flat_map(|[offsets, lengths]| self.get_integers(offsets).zip(self.get_integers(lengths)))
            .map(|(offset, length)| offset as usize..offset.saturating_add(length) as usize)
    }

    /// Removes the maker note if it and its data exceed `max_bytes`, and returns whether it did.
    pub fn remove_maker_note_over(&mut self, max_bytes: usize) -> bool {
        let note = self.values.get(&MAKER_NOTE).map(|note| &note.bytes);
        let is_too_large =
            note.into_iter().chain(self.maker_note_data.values()).map(Vec::len).sum::<usize>() > max_bytes;
        if is_too_large {
            self.values.remove(&MAKER_NOTE);
            self.maker_note_data.clear();
            self.breaks_maker_note = false;
        }
        is_too_large
    }

    pub fn take_bytes(&mut self, tag: u16) -> Option<Vec<u8>> {
        self.values.remove(&tag).map(|value| value.bytes)
    }

    pub fn set_bytes(&mut self, tag: u16, bytes: &[u8]) {
        self.values.insert(tag, TagValue { field_type: BYTE, bytes: bytes.to_vec() });
    }

    pub fn set_undefined(&mut self, tag: u16, bytes: &[u8]) {
        self.values.insert(tag, TagValue { field_type: UNDEFINED, bytes: bytes.to_vec() });
    }

    pub fn set_shorts(&mut self, tag: u16, numbers: &[u16]) {
        let bytes = numbers.iter().flat_map(|&number| self.encode_short(number)).collect();
        self.values.insert(tag, TagValue { field_type: SHORT, bytes });
    }

    pub fn set_longs(&mut self, tag: u16, numbers: &[u32]) {
        let bytes = numbers.iter().flat_map(|&number| self.encode_long(number)).collect();
        self.values.insert(tag, TagValue { field_type: LONG, bytes });
    }

    pub fn set_rational(&mut self, tag: u16, numerator: u32, denominator: u32) {
        self.values.insert(
            tag,
            TagValue {
                field_type: RATIONAL,
                bytes: [self.encode_long(numerator), self.encode_long(denominator)].concat(),
            },
        );
    }

    pub fn encode_short(&self, number: u16) -> [u8; 2] {
        if self.big_endian { number.to_be_bytes() } else { number.to_le_bytes() }
    }

    pub fn encode_long(&self, number: u32) -> [u8; 4] {
        if self.big_endian { number.to_be_bytes() } else { number.to_le_bytes() }
    }

    /// Serialises an EXIF block, or a TIFF file without its pixel data.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut writer = Writer { bytes: vec![0; 8], next_offset: 8, pinned: Vec::new() };
        if let Some(exif) = self.children.get(&EXIF)
            && let (Some(offset), Some(maker_note)) = (exif.maker_note_offset, exif.values.get(&MAKER_NOTE))
        {
            writer.pinned.push(offset..offset + maker_note.bytes.len());
            for (&offset, data) in &exif.maker_note_data {
                writer.pinned.push(offset..offset + data.len());
                writer.write_at(offset, data);
            }
            writer.pinned.sort_by_key(|range| range.start);
        }
        let first_offset = self.write(&mut writer, None);
        writer.write_at(0, if self.big_endian { b"MM\0*" } else { b"II*\0" });
        writer.write_at(4, &self.encode_long(first_offset as u32));
        writer.bytes
    }

    /// Appends this IFD to `file`, which starts with the result of [`Ifd::to_bytes`], and links the first IFD to it.
    pub fn append_as_second_image(&self, file: &mut Vec<u8>) {
        let link = Parser::new(file).and_then(|(parser, first_offset)| parser.locate_entries(first_offset));
        let (_, link_offset) = link.expect("the file starts with a serialised IFD");
        let next_offset = file.len().next_multiple_of(2);
        let mut writer = Writer { bytes: std::mem::take(file), next_offset, pinned: Vec::new() };
        let offset = self.write(&mut writer, None);
        writer.write_at(link_offset, &self.encode_long(offset as u32));
        *file = writer.bytes;
    }

    fn write(&self, writer: &mut Writer, parent_tag: Option<u16>) -> usize {
        // Skip IFD pointers, which would dangle, and the higher field types, which exist only in BigTIFF.
        let mut entries: BTreeMap<u16, Option<&TagValue>> = self
            .values
            .iter()
            .filter(|(_, value)| value.field_type < IFD_POINTER)
            .map(|(&tag, value)| (tag, Some(value)))
            .collect();
        entries.extend(self.children.keys().map(|&tag| (tag, None)));
        let offset = writer.reserve(2 + 12 * entries.len() + 4);
        let mut table = self.encode_short(entries.len() as u16).to_vec();
        for (tag, value) in entries {
            let (field_type, count) = value.map_or((LONG, 1), |value| {
                (value.field_type, value.bytes.len() / TYPE_BYTES[usize::from(value.field_type)])
            });
            let field = match value {
                None => self.encode_long(self.children[&tag].write(writer, Some(tag)) as u32),
                Some(TagValue { bytes, .. }) if bytes.len() <= 4 => {
                    std::array::from_fn(|index| *bytes.get(index).unwrap_or(&0))
                }
                Some(TagValue { bytes, .. }) => {
                    let pinned = self.maker_note_offset.filter(|_| (parent_tag, tag) == (Some(EXIF), MAKER_NOTE));
                    let start = pinned.unwrap_or_else(|| writer.reserve(bytes.len()));
                    writer.write_at(start, bytes);
                    self.encode_long(start as u32)
                }
            };
            table.extend(
                [&self.encode_short(tag)[..], &self.encode_short(field_type), &self.encode_long(count as u32), &field]
                    .concat(),
            );
        }
        table.extend([0; 4]);
        writer.write_at(offset, &table);
        offset
    }
}

struct Writer {
    bytes: Vec<u8>,
    next_offset: usize,
    /// The ranges of the maker note and its data, sorted by start.
    pinned: Vec<Range<usize>>,
}

impl Writer {
    /// Returns the next free even offset at which `length` bytes do not overlap the maker note.
    fn reserve(&mut self, length: usize) -> usize {
        let start = self.pinned.iter().fold(self.next_offset, |start, pinned| {
            if start < pinned.end && start + length > pinned.start { pinned.end.next_multiple_of(2) } else { start }
        });
        self.next_offset = (start + length).next_multiple_of(2);
        start
    }

    fn write_at(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes.resize(self.bytes.len().max(offset + bytes.len()), 0);
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    fn create_random_ifd(random: &mut Random, big_endian: bool) -> Ifd {
        let mut ifd = Ifd { big_endian, ..Ifd::default() };
        for _ in 0..random.sample_index(8) {
            let numbers: Vec<u16> = (0..random.sample_index(9)).map(|_| random.sample_index(1 << 16) as u16).collect();
            ifd.set_shorts(random.sample_index(300) as u16, &numbers);
        }
        ifd
    }

    #[test]
    fn serialised_ifd_round_trips_with_maker_note_offset_preserved() {
        let mut random = Random::new(&[3]);
        for _ in 0..200 {
            let big_endian = random.sample_bernoulli(0.5);
            let [mut root, mut exif, gps] = [(); 3].map(|()| create_random_ifd(&mut random, big_endian));
            exif.set_undefined(MAKER_NOTE, &vec![7; 5 + random.sample_index(40)]);
            exif.maker_note_offset = Some(8 + random.sample_index(300));
            root.children = BTreeMap::from([(EXIF, exif), (GPS, gps)]);
            assert_eq!(Ifd::parse(&root.to_bytes()), Some(root));
        }
    }
}
