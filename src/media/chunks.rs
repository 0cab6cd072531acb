//! Length-prefixed chunks, in memory and in files: ISO BMFF boxes, RIFF chunks and EBML elements.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

/// A four-character code, or an EBML ID with leading zeros.
pub(super) type ChunkId = [u8; 4];

/// The longest chunk header: an ISO BMFF box with a 64-bit size.
const MAX_HEADER_BYTES: u64 = 16;
/// The largest chunk that is read into memory. The `moov` box of a day of video takes about 100 MB.
const MAX_CHUNK_BYTES: u64 = 1 << 28;

/// Matroska element IDs, from RFC 9559.
pub(super) mod ebml {
    use super::ChunkId;

    pub const SEGMENT: ChunkId = 0x1853_8067_u32.to_be_bytes();
    pub const TRACKS: ChunkId = 0x1654_AE6B_u32.to_be_bytes();
    pub const CLUSTER: ChunkId = 0x1F43_B675_u32.to_be_bytes();
    pub const VOID: ChunkId = 0xEC_u32.to_be_bytes();
    pub const CRC: ChunkId = 0xBF_u32.to_be_bytes();
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Iso,
    Riff,
    Ebml,
}

/// The byte offsets of a chunk.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub id: ChunkId,
    pub start: u64,
    pub body_start: u64,
    /// Excludes RIFF's padding byte. `None` if the header states no size.
    pub end: Option<u64>,
}

pub(super) struct Chunk<'a> {
    pub id: ChunkId,
    pub body: &'a [u8],
}

pub(super) fn parse_big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

pub(super) fn parse_little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
}

pub(super) fn find_bytes(bytes: &[u8], pattern: &[u8]) -> Option<usize> {
    bytes.windows(pattern.len()).position(|window| window == pattern)
}

/// Returns the EBML variable-length integer at the start of `bytes`, with its length marker.
fn take_ebml_integer(bytes: &[u8], max_length: usize) -> Option<&[u8]> {
    bytes.get(..bytes.first()?.leading_zeros() as usize + 1).filter(|integer| integer.len() <= max_length)
}

impl Syntax {
    /// Parses the header at the start of `bytes`, which lie at offset `start`.
    fn parse_header(self, bytes: &[u8], start: u64) -> Option<Span> {
        let (id, header_length, body_length) = match self {
            Self::Iso => {
                let id = bytes.get(4..8)?.try_into().ok()?;
                match parse_big_endian(&bytes[..4]) {
                    0 => (id, 8, None),
                    1 => (id, 16, Some(parse_big_endian(bytes.get(8..16)?).checked_sub(16)?)),
                    size => (id, 8, Some(size.checked_sub(8)?)),
                }
            }
            Self::Riff => {
                let size = parse_little_endian(bytes.get(4..8)?);
                (*bytes.first_chunk()?, 8, Some(size).filter(|&size| size != u64::from(u32::MAX)))
            }
            Self::Ebml => {
                let id = take_ebml_integer(bytes, 4)?;
                let size = take_ebml_integer(&bytes[id.len()..], 8)?;
                let mask = (1 << (7 * size.len())) - 1;
                let body_length = Some(parse_big_endian(size) & mask).filter(|&length| length != mask);
                ((parse_big_endian(id) as u32).to_be_bytes(), (id.len() + size.len()) as u64, body_length)
            }
        };
        let body_start = start + header_length;
        Some(Span { id, start, body_start, end: body_length.map(|length| body_start.saturating_add(length)) })
    }

    /// Returns the offset of the chunk that follows one ending at `end`.
    pub fn align_offset(self, end: u64) -> u64 {
        if self == Self::Riff { end + end % 2 } else { end }
    }

    /// Returns the chunks in `bytes`, up to the first malformed one.
    pub fn split_chunks(self, bytes: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
        let mut offset = 0;
        std::iter::from_fn(move || {
            let span = self.parse_header(bytes.get(offset as usize..)?, offset)?;
            let body = bytes.get(span.body_start as usize..usize::try_from(span.end?).ok()?)?;
            offset = self.align_offset(span.end?);
            Some(Chunk { id: span.id, body })
        })
    }

    /// Returns the body of the first chunk at `path`, a list of nested IDs.
    pub fn find_body<'a>(self, bytes: &'a [u8], path: &[&ChunkId]) -> Option<&'a [u8]> {
        path.iter().try_fold(bytes, |bytes, &id| Some(self.split_chunks(bytes).find(|chunk| chunk.id == *id)?.body))
    }

    pub fn encode_chunk(self, id: &ChunkId, body: &[u8]) -> Vec<u8> {
        let length = body.len() as u32;
        match self {
            Self::Iso => [&(length + 8).to_be_bytes(), id, body].concat(),
            Self::Riff => [id, &length.to_le_bytes(), body, &[0][..body.len() % 2]].concat(),
            Self::Ebml => {
                let id = &id[id.iter().take_while(|&&byte| byte == 0).count()..];
                [id, &(1 << 56 | u64::from(length)).to_be_bytes(), body].concat()
            }
        }
    }

    /// Returns `bytes` with the body of the first chunk at `path` replaced by the result of `edit`.
    pub fn edit_body(self, bytes: &[u8], path: &[&ChunkId], edit: &dyn Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
        let Some((&id, inner_path)) = path.split_first() else { return edit(bytes) };
        let mut offset = 0;
        while let Some(span) = bytes.get(offset..).and_then(|rest| self.parse_header(rest, offset as u64))
            && let Some(end) = span.end.filter(|&end| end <= bytes.len() as u64)
        {
            let next_offset = (self.align_offset(end) as usize).min(bytes.len());
            if span.id == *id {
                let body = self.edit_body(&bytes[span.body_start as usize..end as usize], inner_path, edit);
                return [&bytes[..offset], &self.encode_chunk(id, &body), &bytes[next_offset..]].concat();
            }
            offset = next_offset;
        }
        bytes.to_vec()
    }
}

/// Buffered random access to a container file.
pub(super) struct ChunkReader {
    reader: BufReader<File>,
    position: u64,
    pub length: u64,
}

impl ChunkReader {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { length: file.metadata()?.len(), reader: BufReader::new(file), position: 0 })
    }

    /// Reads `count` bytes at `offset`, or fewer at the end of the file.
    pub fn read_bytes(&mut self, offset: u64, count: u64) -> io::Result<Vec<u8>> {
        let offset = offset.min(self.length);
        let mut bytes = vec![0; count.min(self.length - offset) as usize];
        self.reader.seek_relative(offset as i64 - self.position as i64)?;
        self.reader.read_exact(&mut bytes)?;
        self.position = offset + bytes.len() as u64;
        Ok(bytes)
    }

    /// Returns `None` if the header at `offset` is malformed or incomplete.
    pub fn read_span(&mut self, syntax: Syntax, offset: u64) -> io::Result<Option<Span>> {
        Ok(syntax.parse_header(&self.read_bytes(offset, MAX_HEADER_BYTES)?, offset))
    }

    /// Lists the sibling chunks from `offset`, up to the first that is malformed or exceeds the file.
    pub fn list_spans(&mut self, syntax: Syntax, mut offset: u64) -> io::Result<Vec<Span>> {
        let mut spans = Vec::new();
        while let Some(span) = self.read_span(syntax, offset)?
            && let Some(end) = span.end.filter(|&end| end <= self.length && span.id != [0; 4])
        {
            spans.push(span);
            offset = syntax.align_offset(end);
        }
        Ok(spans)
    }

    pub fn read_body(&mut self, span: Span) -> io::Result<Vec<u8>> {
        match span.end.unwrap_or(self.length).saturating_sub(span.body_start) {
            length @ ..=MAX_CHUNK_BYTES => self.read_bytes(span.body_start, length),
            length => {
                Err(io::Error::other(format!("a header of {length} bytes exceeds the limit of {MAX_CHUNK_BYTES}")))
            }
        }
    }
}
