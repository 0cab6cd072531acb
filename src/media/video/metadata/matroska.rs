//! The spherical projection and the HDR metadata of a Matroska or WebM video track.

use std::io;
use std::path::Path;

use super::{Projection, create_layout_error, open_for_update, write_at};
use crate::media::chunks::Syntax::Ebml;
use crate::media::chunks::{ChunkId, ChunkReader, Span, ebml, parse_big_endian};
use crate::media::video::hdr::StaticMetadata;

const TRACK_ENTRY: ChunkId = [0, 0, 0, 0xAE];
const NAME: ChunkId = [0, 0, 0x53, 0x6E];
const VIDEO: ChunkId = [0, 0, 0, 0xE0];
const PROJECTION: ChunkId = [0, 0, 0x76, 0x70];
const PROJECTION_TYPE: ChunkId = [0, 0, 0x76, 0x71];
const PROJECTION_PRIVATE: ChunkId = [0, 0, 0x76, 0x72];
/// Yaw, pitch and roll.
const PROJECTION_POSE: [ChunkId; 3] = [[0, 0, 0x76, 0x73], [0, 0, 0x76, 0x74], [0, 0, 0x76, 0x75]];
const COLOUR: ChunkId = [0, 0, 0x55, 0xB0];
/// MaxCLL and MaxFALL.
const CONTENT_LIGHT: [ChunkId; 2] = [[0, 0, 0x55, 0xBC], [0, 0, 0x55, 0xBD]];
/// Its children have the next IDs: the x and y of red, green, blue and white, then the maximum and minimum luminance.
const MASTERING_METADATA: ChunkId = [0, 0, 0x55, 0xD0];
/// Space for the longer size fields of the rewritten elements, and for the header of a `Void` element.
const SLACK_BYTES: usize = 512;
/// The padding is passed as an argument, and Windows limits a command line to 32,767 characters.
const MAX_PADDING_BYTES: usize = 24_000;
/// The length of a `Void` element's encoded header.
const VOID_HEADER_BYTES: usize = 9;

fn find_tracks(file: &mut ChunkReader) -> io::Result<Option<Span>> {
    let mut offset = 0;
    while let Some(span) = file.read_span(Ebml, offset)? {
        offset = match (span.id, span.end) {
            (ebml::TRACKS, _) => return Ok(Some(span)),
            (ebml::SEGMENT, _) => span.body_start,
            (_, end) => end.unwrap_or(file.length),
        };
    }
    Ok(None)
}

pub(super) fn read_projection(file: &mut ChunkReader) -> io::Result<Option<Projection>> {
    let Some(span) = find_tracks(file)? else { return Ok(None) };
    Ok(parse_projection(&file.read_body(span)?))
}

fn parse_projection(tracks: &[u8]) -> Option<Projection> {
    let mut entries = Ebml.split_chunks(tracks).filter(|chunk| chunk.id == TRACK_ENTRY);
    let projection =
        Ebml.find_body(entries.find_map(|entry| Ebml.find_body(entry.body, &[&VIDEO]))?, &[&PROJECTION])?;
    let find_field = |id| Ebml.find_body(projection, &[&id]);
    let kind = Some(parse_big_endian(find_field(PROJECTION_TYPE)?)).filter(|kind| (1..=3).contains(kind))? as u8;
    let pose = PROJECTION_POSE.map(|id| match find_field(id).unwrap_or_default() {
        bytes if bytes.len() == 4 => f32::from_bits(parse_big_endian(bytes) as u32).into(),
        bytes => f64::from_bits(parse_big_endian(bytes)),
    });
    let parameters = find_field(PROJECTION_PRIVATE).filter(|bytes| !bytes.is_empty());
    Some(Projection { kind, parameters: parameters.unwrap_or(&Projection::FULL_SPHERE).into(), pose })
}

fn encode_projection(projection: &Projection) -> Vec<u8> {
    let mut body = Ebml.encode_chunk(&PROJECTION_TYPE, &[projection.kind]);
    body.extend(Ebml.encode_chunk(&PROJECTION_PRIVATE, &projection.parameters));
    for (id, angle) in PROJECTION_POSE.iter().zip(projection.pose) {
        body.extend(Ebml.encode_chunk(id, &angle.to_be_bytes()));
    }
    Ebml.encode_chunk(&PROJECTION, &body)
}

/// Returns the children of the `Colour` element that store `metadata`.
fn encode_hdr_metadata(metadata: StaticMetadata) -> Vec<u8> {
    let levels = CONTENT_LIGHT.iter().zip(metadata.content_light.into_iter().flatten());
    let mut elements: Vec<u8> = levels.flat_map(|(id, level)| Ebml.encode_chunk(id, &level.to_be_bytes())).collect();
    if let Some(display) = metadata.mastering_display {
        let ids = (u32::from_be_bytes(MASTERING_METADATA) + 1..).map(u32::to_be_bytes);
        let fields = ids.zip(display.chromaticities.as_flattened().iter().chain(&display.luminances));
        let body: Vec<u8> = fields.flat_map(|(id, value)| Ebml.encode_chunk(&id, &value.to_be_bytes())).collect();
        elements.extend(Ebml.encode_chunk(&MASTERING_METADATA, &body));
    }
    elements
}

fn remove_elements(bytes: &[u8], id: ChunkId) -> Vec<u8> {
    let retained = Ebml.split_chunks(bytes).filter(|chunk| chunk.id != id);
    retained.flat_map(|chunk| Ebml.encode_chunk(&chunk.id, chunk.body)).collect()
}

/// The elements that are added to the first track, in the space that a padded title reserves, so that no cluster moves.
pub(super) struct TrackElements<'a> {
    title: Option<&'a str>,
    /// Encoded children of `Video`, and of its `Colour`.
    video: Vec<u8>,
    colour: Vec<u8>,
}

impl<'a> TrackElements<'a> {
    /// Omits a `projection` that is too large.
    pub fn new(title: Option<&'a str>, projection: Option<&Projection>, hdr_metadata: StaticMetadata) -> Self {
        let video = projection.map(encode_projection).filter(|bytes| bytes.len() + SLACK_BYTES <= MAX_PADDING_BYTES);
        Self { title, video: video.unwrap_or_default(), colour: encode_hdr_metadata(hdr_metadata) }
    }

    /// Returns the padded title, or `None` if there is no element to add.
    pub fn pad_title(&self) -> Option<String> {
        let length = self.video.len() + self.colour.len();
        (length > 0).then(|| self.title.unwrap_or_default().to_owned() + &"-".repeat(length + SLACK_BYTES))
    }

    fn extend_video(&self, video: &[u8]) -> Vec<u8> {
        let colour = [Ebml.find_body(video, &[&COLOUR]).unwrap_or_default(), &self.colour].concat();
        let colour = if colour.is_empty() { colour } else { Ebml.encode_chunk(&COLOUR, &colour) };
        [&remove_elements(video, COLOUR)[..], &colour, &self.video].concat()
    }

    /// Replaces the padded title of the file at `path` with the original title and the elements.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        if self.pad_title().is_none() {
            return Ok(());
        }
        let mut file = ChunkReader::open(path)?;
        let span = find_tracks(&mut file)?.ok_or_else(|| create_layout_error("track list"))?;
        let original = file.read_body(span)?;
        let tracks = Ebml.edit_body(&remove_elements(&original, ebml::CRC), &[&TRACK_ENTRY], &|entry| {
            let mut entry = remove_elements(entry, NAME);
            entry.extend(self.title.into_iter().flat_map(|title| Ebml.encode_chunk(&NAME, title.as_bytes())));
            Ebml.edit_body(&entry, &[&VIDEO], &|video| self.extend_video(video))
        });
        let mut bytes = Ebml.encode_chunk(&ebml::TRACKS, &tracks);
        let available = (span.body_start - span.start) as usize + original.len();
        let padding = available.checked_sub(bytes.len() + VOID_HEADER_BYTES);
        let padding = padding.ok_or_else(|| create_layout_error("track list"))?;
        bytes.extend(Ebml.encode_chunk(&ebml::VOID, &vec![0; padding]));
        write_at(&open_for_update(path)?, span.start, &bytes)
    }
}
