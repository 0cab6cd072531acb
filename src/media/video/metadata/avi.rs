//! AVI's capture date, XMP and camera maker chunks.

use std::io;
use std::path::Path;

use super::{ContainerMetadata, create_layout_error, open_for_update, write_at};
use crate::media::chunks::Syntax::Riff;
use crate::media::chunks::{ChunkReader, Span};

/// The length of the RIFF header and its form type.
const FIRST_CHUNK_OFFSET: u64 = 12;
/// ffmpeg's default, which leaves space for tag editors.
const DEFAULT_PADDING_BYTES: usize = 1016;
/// The lists that ffmpeg writes itself.
const REGENERATED_LISTS: [&[u8]; 5] = [b"hdrl", b"strl", b"odml", b"INFO", b"movi"];
/// The signatures of the camera data that some makers store in a stream's `strd` chunk.
const STREAM_DATA_SIGNATURES: [&[u8]; 3] = [b"AVIF", b"CASI", b"Zora"];

/// Encoded chunks that are copied from one AVI to another.
#[derive(Default)]
pub(super) struct Chunks {
    /// The children of the `hdrl` list.
    header: Vec<u8>,
    top_level: Vec<u8>,
}

impl Chunks {
    /// The capture date is not listed, because ffmpeg converts it to a tag.
    pub fn describe_contents(&self) -> impl Iterator<Item = String> {
        let chunks = Riff.split_chunks(&self.header).chain(Riff.split_chunks(&self.top_level));
        chunks
            .filter(|chunk| chunk.id == *b"LIST")
            .map(|list| format!("AVI list \"{}\"", list.body[..4].escape_ascii()))
    }
}

fn is_vendor_list(body: &[u8]) -> bool {
    body.get(..4).is_some_and(|list_type| !REGENERATED_LISTS.contains(&list_type))
}

pub(super) fn read_metadata(file: &mut ChunkReader, metadata: &mut ContainerMetadata) -> io::Result<()> {
    for span in file.list_spans(Riff, FIRST_CHUNK_OFFSET)? {
        let list_type = file.read_bytes(span.body_start, 4)?;
        match &span.id {
            b"_PMX" => metadata.xmp = Some(file.read_body(span)?),
            b"LIST" if list_type == b"hdrl" => {
                read_header_list(file.read_body(span)?.get(4..).unwrap_or_default(), metadata)
            }
            b"IDIT" => metadata.avi.top_level.extend(Riff.encode_chunk(&span.id, &file.read_body(span)?)),
            b"LIST" if is_vendor_list(&list_type) && span.end >= Some(span.body_start + 4) => {
                metadata.avi.top_level.extend(Riff.encode_chunk(&span.id, &file.read_body(span)?));
            }
            _ => {}
        }
    }
    Ok(())
}

fn read_header_list(children: &[u8], metadata: &mut ContainerMetadata) {
    for chunk in Riff.split_chunks(children) {
        if matches!(&chunk.id, b"IDIT" | b"ISMP") || (chunk.id == *b"LIST" && is_vendor_list(chunk.body)) {
            metadata.avi.header.extend(Riff.encode_chunk(&chunk.id, chunk.body));
        } else if let Some(data) = chunk.body.strip_prefix(b"strl").and_then(|list| Riff.find_body(list, &[b"strd"]))
            && STREAM_DATA_SIGNATURES.iter().any(|signature| data.starts_with(signature))
        {
            metadata.unsupported.push("the camera's EXIF in AVI chunk \"strd\"".into());
        }
    }
}

fn encode_top_level_chunks(metadata: &ContainerMetadata) -> Vec<u8> {
    let xmp = metadata.xmp.as_ref().map(|xmp| Riff.encode_chunk(b"_PMX", xmp));
    [metadata.avi.top_level.clone(), xmp.unwrap_or_default()].concat()
}

/// Returns the size of the `JUNK` chunk that [`write_metadata`] needs.
pub(super) fn compute_padding(metadata: &ContainerMetadata) -> usize {
    DEFAULT_PADDING_BYTES + metadata.avi.header.len() + encode_top_level_chunks(metadata).len()
}

/// Rewrites the headers into the space of the `JUNK` chunk that follows them, so that no frame moves.
pub(super) fn write_metadata(path: &Path, metadata: &ContainerMetadata) -> io::Result<()> {
    let top_level = encode_top_level_chunks(metadata);
    if top_level.is_empty() && metadata.avi.header.is_empty() {
        return Ok(());
    }
    let mut file = ChunkReader::open(path)?;
    let spans = file.list_spans(Riff, FIRST_CHUNK_OFFSET)?;
    let Some(&Span { start, end: Some(end), .. }) = spans.iter().find(|span| span.id == *b"JUNK") else {
        return Err(create_layout_error("AVI header"));
    };
    let original = file.read_bytes(FIRST_CHUNK_OFFSET, start - FIRST_CHUNK_OFFSET)?;
    let mut headers = Riff.edit_body(&original, &[b"LIST"], &|list| [list, &metadata.avi.header].concat());
    headers.extend(top_level);
    let padding = ((end - FIRST_CHUNK_OFFSET) as usize).checked_sub(headers.len() + 8);
    headers.extend(Riff.encode_chunk(b"JUNK", &vec![0; padding.ok_or_else(|| create_layout_error("AVI header"))?]));
    write_at(&open_for_update(path)?, FIRST_CHUNK_OFFSET, &headers)
}
