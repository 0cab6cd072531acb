//! The XMP, user data, and spherical, stereo and HDR boxes of MP4 and MOV.
//!
//! The spherical boxes are specified in <https://github.com/google/spatial-media/tree/master/docs>.

use std::fs::File;
use std::io;
use std::path::Path;

use super::{ContainerMetadata, Projection, create_layout_error, open_for_update, write_at};
use crate::media::chunks::Syntax::Iso;
use crate::media::chunks::{ChunkId, ChunkReader, find_bytes, parse_big_endian};
use crate::media::video::hdr::{MasteringDisplay, StaticMetadata};
use crate::media::video::probe::VideoInfo;

const XMP_UUID: &[u8] = b"\xbe\x7a\xcf\xcb\x97\xa9\x42\xe8\x9c\x71\x99\x94\x91\xe3\xaf\xac";
const SPHERICAL_V1_UUID: &[u8] = b"\xff\xcc\x82\x63\xf8\x55\x4a\x93\x88\x14\x58\x7a\x02\x52\x1f\xdd";
/// The boxes of `Projection::kind` 1 to 3.
const PROJECTION_IDS: [&ChunkId; 3] = [b"equi", b"cbmp", b"mshp"];
/// The layouts of `st3d` modes 1 and 2.
const STEREO_MODES: [&str; 2] = ["top_bottom", "left_right"];
/// The tags that ffmpeg writes to MOV but not to MP4, each with its user data box.
const CAMERA_TAGS: [(&str, &ChunkId); 3] = [("make", b"\xa9mak"), ("maker", b"\xa9mak"), ("model", b"\xa9mod")];
/// User data that ffmpeg regenerates, or that describes the input's encoding.
const STALE_USER_DATA: [&ChunkId; 9] =
    [b"meta", b"chpl", b"hnti", b"hinf", b"free", b"skip", b"\xa9swr", b"\xa9too", b"\xa9enc"];
/// The packed ISO 639-2 code `und`, with which user data text is UTF-8.
const UNDETERMINED_LANGUAGE: [u8; 2] = [0x55, 0xC4];
const SAMPLE_TABLE_PATH: [&ChunkId; 3] = [b"mdia", b"minf", b"stbl"];
const SAMPLE_DESCRIPTION_PATH: [&ChunkId; 4] = [b"mdia", b"minf", b"stbl", b"stsd"];
/// The length of the fields that precede the entries of `stsd`, `stco` and `co64`.
const TABLE_HEADER_BYTES: usize = 8;
/// The length of the fields that precede the child boxes of a visual sample entry.
const VISUAL_ENTRY_BYTES: usize = 78;
/// The unit of the 16.16 fixed-point angles in `prhd`.
const FIXED_POINT_ONE: f64 = 65536.0;
const COPY_BUFFER_BYTES: u64 = 1 << 22;

/// Encoded boxes that are copied from one MP4 or MOV to another.
#[derive(Default)]
pub(super) struct Boxes {
    pub has_key_list: bool,
    pub spherical_v1: Option<Vec<u8>>,
    has_spherical_v2: bool,
    /// The children of `moov/udta`.
    user_data: Vec<u8>,
    /// The `uuid` children of `moov`, which hold camera makers' data.
    extensions: Vec<u8>,
    /// The `SA3D` box of the first audio track.
    spatial_audio: Option<Vec<u8>>,
    /// The `amve` box of the first video track, by which Apple's players adapt the brightness of HLG.
    viewing_environment: Option<Vec<u8>>,
}

impl Boxes {
    /// Text boxes, whose types start with 0xA9, and the location are not listed, because ffmpeg converts them to tags.
    pub fn describe_contents(&self) -> impl Iterator<Item = String> {
        let boxes = Iso.split_chunks(&self.user_data).chain(Iso.split_chunks(&self.extensions));
        (boxes.filter(|chunk| chunk.id[0] != 0xA9 && !matches!(&chunk.id, b"loci" | b"XMP_")))
            .map(|chunk| describe_box(&chunk.id))
            .chain(self.spatial_audio.as_ref().map(|_| "the spatial audio layout".to_owned()))
            .chain(self.viewing_environment.as_ref().map(|_| "the ambient viewing environment".to_owned()))
    }
}

fn describe_box(id: &ChunkId) -> String {
    format!("MP4 box \"{}\"", id.escape_ascii())
}

fn has_handler(track: &[u8], handler: &[u8]) -> bool {
    Iso.find_body(track, &[b"mdia", b"hdlr"]).and_then(|body| body.get(8..12)) == Some(handler)
}

fn find_track<'a>(movie: &'a [u8], handler: &[u8]) -> Option<&'a [u8]> {
    Iso.split_chunks(movie).map(|chunk| chunk.body).find(|track| has_handler(track, handler))
}

fn find_sample_entry(track: &[u8]) -> Option<&[u8]> {
    let entries = Iso.find_body(track, &SAMPLE_DESCRIPTION_PATH)?.get(TABLE_HEADER_BYTES..)?;
    Some(Iso.split_chunks(entries).next()?.body)
}

pub(super) fn read_metadata(file: &mut ChunkReader, metadata: &mut ContainerMetadata) -> io::Result<()> {
    for span in file.list_spans(Iso, 0)? {
        match &span.id {
            b"moov" => read_movie(&file.read_body(span)?, metadata),
            b"uuid" if file.read_bytes(span.body_start, 16)? == XMP_UUID => {
                metadata.xmp = file.read_body(span)?.strip_prefix(XMP_UUID).map(Vec::from);
            }
            // These may hold file offsets, or a signature of the original frames.
            b"uuid" | b"meta" | b"udta" if !metadata.unsupported.contains(&describe_box(&span.id)) => {
                metadata.unsupported.push(describe_box(&span.id));
            }
            _ => {}
        }
    }
    Ok(())
}

fn read_movie(movie: &[u8], metadata: &mut ContainerMetadata) {
    let boxes = &mut metadata.quicktime;
    let user_data = Iso.split_chunks(movie).filter(|chunk| chunk.id == *b"udta");
    for chunk in user_data.flat_map(|chunk| Iso.split_chunks(chunk.body)) {
        if !STALE_USER_DATA.contains(&&chunk.id) {
            boxes.user_data.extend(Iso.encode_chunk(&chunk.id, chunk.body));
        }
    }
    for chunk in Iso.split_chunks(movie).filter(|chunk| chunk.id == *b"uuid") {
        boxes.extensions.extend(Iso.encode_chunk(&chunk.id, chunk.body));
    }
    let lists = [Iso.find_body(movie, &[b"meta"]), Iso.find_body(movie, &[b"udta", b"meta"])];
    boxes.has_key_list = lists.into_iter().flatten().any(|list| find_bytes(list, b"\0\0\0\0mdta").is_some());
    // The position of an audio sample entry's children depends on its version and on the file's brand.
    boxes.spatial_audio = find_track(movie, b"soun").and_then(find_sample_entry).and_then(|entry| {
        let body = Iso.find_body(&entry[find_bytes(entry, b"SA3D")?.checked_sub(4)?..], &[b"SA3D"])?;
        Some(Iso.encode_chunk(b"SA3D", body))
    });
    if let Some(track) = find_track(movie, b"vide") {
        boxes.spherical_v1 = (Iso.split_chunks(track).find(|chunk| chunk.body.starts_with(SPHERICAL_V1_UUID)))
            .map(|chunk| Iso.encode_chunk(&chunk.id, chunk.body));
        boxes.viewing_environment = find_sample_entry(track).and_then(|entry| {
            Some(Iso.encode_chunk(b"amve", Iso.find_body(entry.get(VISUAL_ENTRY_BYTES..)?, &[b"amve"])?))
        });
        metadata.projection = parse_projection(track);
        boxes.has_spherical_v2 = metadata.projection.is_some();
    }
    metadata.xmp = metadata.xmp.take().or(Iso.find_body(&boxes.user_data, &[b"XMP_"]).map(Vec::from));
}

fn parse_projection(track: &[u8]) -> Option<Projection> {
    let projection = Iso.find_body(find_sample_entry(track)?.get(VISUAL_ENTRY_BYTES..)?, &[b"sv3d", b"proj"])?;
    let (angles, _) = Iso.find_body(projection, &[b"prhd"])?.get(4..16)?.as_chunks();
    let pose = [0, 1, 2].map(|index| f64::from(i32::from_be_bytes(angles[index])) / FIXED_POINT_ONE);
    (1..)
        .zip(PROJECTION_IDS)
        .find_map(|(kind, id)| Some(Projection { kind, parameters: Iso.find_body(projection, &[id])?.into(), pose }))
}

fn encode_projection(projection: &Projection) -> Vec<u8> {
    let angles = projection.pose.map(|angle| ((angle * FIXED_POINT_ONE).round() as i32).to_be_bytes());
    let mut body = Iso.encode_chunk(b"prhd", &[&[0; 4], angles.as_flattened()].concat());
    body.extend(Iso.encode_chunk(PROJECTION_IDS[usize::from(projection.kind) - 1], &projection.parameters));
    let header = Iso.encode_chunk(b"svhd", concat!("\0\0\0\0", env!("CARGO_PKG_NAME"), "\0").as_bytes());
    Iso.encode_chunk(b"sv3d", &[header, Iso.encode_chunk(b"proj", &body)].concat())
}

/// Returns the `mdcv` and `clli` boxes, whose bodies are those of the SEI messages.
fn encode_hdr_metadata(metadata: StaticMetadata) -> Vec<u8> {
    let display = metadata.mastering_display.map(MasteringDisplay::to_codes).map(|(points, luminances)| {
        let chromaticities = points.as_flattened().iter().flat_map(|code| code.to_be_bytes());
        let body: Vec<u8> = chromaticities.chain(luminances.into_iter().flat_map(u32::to_be_bytes)).collect();
        Iso.encode_chunk(b"mdcv", &body)
    });
    let light =
        metadata.content_light.map(|levels| Iso.encode_chunk(b"clli", levels.map(u16::to_be_bytes).as_flattened()));
    display.into_iter().chain(light).flatten().collect()
}

/// Returns the spherical and stereo boxes of the video's sample entry.
fn encode_video_layout(metadata: &ContainerMetadata) -> Vec<u8> {
    // V2 boxes would override the V1 box, which also states the cropping and the initial view.
    if metadata.quicktime.spherical_v1.is_some() && !metadata.quicktime.has_spherical_v2 {
        return Vec::new();
    }
    let stereo_mode = (1..).zip(STEREO_MODES).find(|(_, mode)| metadata.stereo_mode.as_deref() == Some(mode));
    let stereo = stereo_mode.map(|(code, _)| Iso.encode_chunk(b"st3d", &[0, 0, 0, 0, code]));
    stereo.into_iter().chain(metadata.projection.as_ref().map(encode_projection)).flatten().collect()
}

/// Returns the input's user data boxes, and its make and model, except for the types that `existing` has.
fn collect_user_data(existing: &[u8], metadata: &ContainerMetadata, source: &VideoInfo) -> Vec<u8> {
    let is_missing = |boxes: &[u8], id: &ChunkId| Iso.find_body(boxes, &[id]).is_none();
    let copied = Iso.split_chunks(&metadata.quicktime.user_data).filter(|chunk| is_missing(existing, &chunk.id));
    let mut added: Vec<u8> = copied.flat_map(|chunk| Iso.encode_chunk(&chunk.id, chunk.body)).collect();
    for (name, id) in CAMERA_TAGS {
        if let Some(text) = source.get_tag(name).filter(|_| is_missing(existing, id) && is_missing(&added, id))
            && let Ok(length) = u16::try_from(text.len())
        {
            added.extend(
                Iso.encode_chunk(id, &[&length.to_be_bytes(), &UNDETERMINED_LANGUAGE, text.as_bytes()].concat()),
            );
        }
    }
    added
}

fn append_to_sample_entry(track: &[u8], boxes: &[u8]) -> Vec<u8> {
    Iso.edit_body(track, &SAMPLE_DESCRIPTION_PATH, &|table| {
        let (header, entries) = table.split_at(TABLE_HEADER_BYTES.min(table.len()));
        let Some(entry) = Iso.split_chunks(entries).next() else { return table.to_vec() };
        [header, &Iso.edit_body(entries, &[&entry.id], &|entry| [entry, boxes].concat())].concat()
    })
}

fn insert_boxes(movie: &[u8], metadata: &ContainerMetadata, source: &VideoInfo) -> Vec<u8> {
    let (boxes, mut edited) = (&metadata.quicktime, Vec::new());
    let mut video_boxes = [encode_hdr_metadata(source.hdr_metadata), encode_video_layout(metadata)].concat();
    video_boxes.extend(boxes.viewing_environment.iter().flatten());
    let (mut video_layout, mut audio_layout) = (Some(video_boxes), boxes.spatial_audio.as_ref());
    for chunk in Iso.split_chunks(movie).filter(|chunk| chunk.id != *b"udta") {
        let mut body = chunk.body.to_vec();
        if let Some(layout) = video_layout.take_if(|_| has_handler(&body, b"vide")) {
            body = append_to_sample_entry(&body, &layout);
            body.extend(boxes.spherical_v1.iter().flatten());
        } else if let Some(layout) = audio_layout.take_if(|_| has_handler(&body, b"soun")) {
            body = append_to_sample_entry(&body, layout);
        }
        edited.extend(Iso.encode_chunk(&chunk.id, &body));
    }
    let existing = Iso.find_body(movie, &[b"udta"]).unwrap_or_default();
    // The additions come first, because ffmpeg misreads text boxes that follow a `meta` box.
    let user_data = [&collect_user_data(existing, metadata, source), existing].concat();
    if !user_data.is_empty() {
        edited.extend(Iso.encode_chunk(b"udta", &user_data));
    }
    edited.extend(&boxes.extensions);
    edited
}

/// Adds `shift` to the offsets in a sample table. A 32-bit `stco` that overflows becomes a 64-bit `co64`.
fn shift_table_offsets(table: &[u8], shift: u64) -> Vec<u8> {
    let shift_box = |id: ChunkId, body: &[u8]| {
        let width = match &id {
            b"stco" => 4,
            b"co64" => 8,
            _ => return Iso.encode_chunk(&id, body),
        };
        let (header, entries) = body.split_at(TABLE_HEADER_BYTES.min(body.len()));
        let offsets = entries.chunks_exact(width).map(|entry| parse_big_endian(entry) + shift);
        let is_wide = width == 8 || offsets.clone().any(|offset| offset > u32::MAX.into());
        let entries = offsets.flat_map(|offset| offset.to_be_bytes().into_iter().skip(if is_wide { 0 } else { 4 }));
        let body: Vec<u8> = header.iter().copied().chain(entries).collect();
        Iso.encode_chunk(if is_wide { b"co64" } else { b"stco" }, &body)
    };
    Iso.split_chunks(table).flat_map(|chunk| shift_box(chunk.id, chunk.body)).collect()
}

fn shift_movie_offsets(movie: &[u8], shift: u64) -> Vec<u8> {
    let shift_track = |track| Iso.edit_body(track, &SAMPLE_TABLE_PATH, &|table| shift_table_offsets(table, shift));
    Iso.split_chunks(movie).flat_map(|chunk| Iso.encode_chunk(&chunk.id, &shift_track(chunk.body))).collect()
}

/// Moves the bytes from offset `start` onwards by `shift` bytes towards the end of the file.
fn shift_file_tail(reader: &mut ChunkReader, file: &File, start: u64, shift: u64) -> io::Result<()> {
    let mut end = reader.length;
    while end > start {
        let offset = end.saturating_sub(COPY_BUFFER_BYTES).max(start);
        write_at(file, offset + shift, &reader.read_bytes(offset, end - offset)?)?;
        end = offset;
    }
    Ok(())
}

/// Extends the `moov` box of the file at `path`, where it precedes the media data, and appends the XMP.
pub(super) fn write_metadata(path: &Path, metadata: &ContainerMetadata, source: &VideoInfo) -> io::Result<()> {
    let (mut reader, file) = (ChunkReader::open(path)?, open_for_update(path)?);
    let span = reader.list_spans(Iso, 0)?.into_iter().find(|span| span.id == *b"moov");
    let span = span.ok_or_else(|| create_layout_error("MP4 header"))?;
    let original = reader.read_body(span)?;
    let (extended, mut shift) = (insert_boxes(&original, metadata, source), 0);
    let mut movie = extended.clone();
    // Widening an offset table increases the shift again.
    while movie.len() > original.len() + shift {
        shift = movie.len() - original.len();
        movie = shift_movie_offsets(&extended, shift as u64);
    }
    if shift > 0 {
        shift_file_tail(&mut reader, &file, span.body_start + original.len() as u64, shift as u64)?;
        write_at(&file, span.start, &Iso.encode_chunk(b"moov", &movie))?;
    }
    let user_data_xmp = Iso.find_body(&metadata.quicktime.user_data, &[b"XMP_"]);
    match metadata.xmp.as_deref().filter(|&xmp| Some(xmp) != user_data_xmp) {
        Some(xmp) => {
            write_at(&file, reader.length + shift as u64, &Iso.encode_chunk(b"uuid", &[XMP_UUID, xmp].concat()))
        }
        None => Ok(()),
    }
}
