//! Detection of truncated and damaged containers, in which ffmpeg skips frames and still exits with success.
//!
//! Each check follows the container's chain of headers. Bytes after the declared end are ignored.

use std::io;
use std::path::Path;

use super::probe::VideoInfo;
use crate::media::chunks::{ChunkReader, Syntax, ebml, find_bytes, parse_big_endian, parse_little_endian};

/// The margin by which a declared duration may exceed the last timestamp, besides the last frame's own duration.
pub(super) const END_TOLERANCE_SECONDS: f64 = 0.5;
/// The other children of a Matroska segment and cluster, and the EBML header.
const MATROSKA_LEAF_IDS: [u32; 18] = [
    0x1A45_DFA3,
    0x114D_9B74,
    0x1549_A966,
    0x1654_AE6B,
    0x1C53_BB6B,
    0x1941_A469,
    0x1043_A770,
    0x1254_C367,
    0x1B53_8667,
    0xE7,
    0x5854,
    0xA7,
    0xAB,
    0xA3,
    0xA0,
    0xAF,
    0xEC,
    0xBF,
];
/// The start of every SMPTE universal label.
const MXF_KEY_PREFIX: &[u8] = b"\x06\x0e\x2b\x34";
/// The start of a partition pack's key. The next byte is 2 for the header, 3 for a body and 4 for the footer.
const MXF_PARTITION_KEY: &[u8] = b"\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02\x01\x01";
const MXF_MAX_RUN_IN_BYTES: u64 = 1 << 16;
const ASF_FILE_PROPERTIES_GUID: &[u8] = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11\x8e\xe4\x00\xc0\x0c\x20\x53\x65";
const ASF_DATA_HEADER_BYTES: u64 = 50;
/// The error correction flags with which a data packet starts.
const ASF_PACKET_PREFIX: &[u8] = b"\x82";
/// The frame sizes of 525-line and 625-line DV. Those of DVCPRO are multiples.
const DV_FRAME_BYTES: [u64; 2] = [120_000, 144_000];
/// The number of bytes searched for a field of a file's header.
const HEADER_SEARCH_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, thiserror::Error, Debug)]
pub(super) enum Damage {
    #[error("the file is truncated")]
    Truncated,
    #[error("the container has an invalid header at byte {0}")]
    InvalidHeader(u64),
}

type CheckResult = io::Result<Option<Damage>>;

/// Checks the container at `path`, from which `frame_count` frames were decoded.
pub(super) fn find_damage(path: &Path, source: &VideoInfo, frame_count: u64) -> CheckResult {
    let file = &mut ChunkReader::open(path)?;
    match source.get_demuxer_name() {
        "matroska" => check_matroska(file),
        "flv" => check_flv(file),
        "mxf" => check_mxf(file),
        "asf" => check_asf(file),
        "mov" => check_movie_fragments(file),
        "ogg" => check_ogg(file),
        // Some cameras write irregular chunks, which are harmless if no frame is missing.
        "avi" if source.video.get_frame_count().is_none_or(|declared| frame_count < declared) => check_avi(file),
        "dv" => Ok(DV_FRAME_BYTES.iter().all(|size| file.length % size != 0).then_some(Damage::Truncated)),
        "yuv4mpegpipe" => check_y4m(file, source.pixel_format.compute_planar_bytes(&source.video)),
        _ => Ok(None),
    }
}

fn check_matroska(file: &mut ChunkReader) -> CheckResult {
    // A live recording states no size for its segment, and often none for its clusters.
    let (mut offset, mut segment_end, mut cluster_end) = (0, None, None);
    while offset < segment_end.unwrap_or(file.length) {
        let Some(span) = file.read_span(Syntax::Ebml, offset)? else { return Ok(Some(Damage::InvalidHeader(offset))) };
        let parent_end = cluster_end.filter(|&end| offset < end).or(segment_end);
        match (span.id, span.end) {
            (_, Some(end)) if parent_end.is_some_and(|parent_end| end > parent_end) => {
                return Ok(Some(Damage::InvalidHeader(offset)));
            }
            (_, Some(end)) if end > file.length => return Ok(Some(Damage::Truncated)),
            (ebml::SEGMENT, end) => (offset, segment_end) = (span.body_start, end),
            (ebml::CLUSTER, end) => (offset, cluster_end) = (span.body_start, end),
            (id, Some(end)) if MATROSKA_LEAF_IDS.contains(&u32::from_be_bytes(id)) => offset = end,
            _ => return Ok(Some(Damage::InvalidHeader(offset))),
        }
    }
    Ok(None)
}

/// Returns the positive number that `name` has in an FLV `onMetaData` tag.
fn find_amf_number(script: &[u8], name: &str) -> Option<f64> {
    let key = [&[0, name.len() as u8], name.as_bytes(), &[0]].concat();
    let value = script[find_bytes(script, &key)? + key.len()..].first_chunk()?;
    Some(f64::from_be_bytes(*value)).filter(|&number| number > 0.0)
}

fn check_flv(file: &mut ChunkReader) -> CheckResult {
    let (mut offset, mut script, mut damage) = (0, None, None);
    // In seconds: the latest timestamp, the last video timestamp, and the longest interval between frames.
    let (mut end_time, mut video_time, mut max_interval) = (0.0_f64, None, 0.0_f64);
    while offset < file.length && damage.is_none() {
        let header = file.read_bytes(offset, 11)?;
        if header.len() < 11 {
            damage = Some(Damage::Truncated);
        } else if header.starts_with(b"FLV") {
            offset += parse_big_endian(&header[5..9]).max(9) + 4;
        } else if !matches!(header[0] & 31, 8 | 9 | 15 | 18) {
            damage = Some(Damage::InvalidHeader(offset));
        } else {
            let size = parse_big_endian(&header[1..4]);
            if offset + 11 + size > file.length {
                return Ok(Some(Damage::Truncated));
            }
            let time = (parse_big_endian(&header[4..7]) | u64::from(header[7]) << 24) as f64 / 1000.0;
            end_time = end_time.max(time);
            match header[0] & 31 {
                9 => max_interval = max_interval.max(time - video_time.replace(time).unwrap_or(time)),
                18 if script.is_none() => script = Some(file.read_bytes(offset + 11, size)?),
                _ => {}
            }
            offset += 11 + size + 4;
        }
    }
    let [duration, size] = ["duration", "filesize"].map(|name| find_amf_number(script.as_deref()?, name));
    let missing_seconds = duration.map_or(0.0, |duration| duration - end_time - max_interval);
    // Tools that edit the metadata leave stale sizes, so a size alone does not prove truncation.
    Ok(match size {
        Some(size) if offset as f64 >= size => damage.filter(|_| offset as f64 > size),
        Some(_) if missing_seconds > max_interval / 2.0 => damage.or(Some(Damage::Truncated)),
        _ if missing_seconds > END_TOLERANCE_SECONDS + max_interval => damage.or(Some(Damage::Truncated)),
        _ => damage,
    })
}

/// A complete MXF file ends with a footer partition.
fn check_mxf(file: &mut ChunkReader) -> CheckResult {
    let Some(run_in) = find_bytes(&file.read_bytes(0, MXF_MAX_RUN_IN_BYTES)?, MXF_PARTITION_KEY) else {
        return Ok(None);
    };
    let mut offset = run_in as u64;
    loop {
        // A 16-byte key, and a BER length of up to 9 bytes.
        let header = file.read_bytes(offset, 25)?;
        match header.strip_prefix(MXF_PARTITION_KEY) {
            Some([4, ..]) => return Ok(None),
            _ if header.len() < 25 => return Ok(Some(Damage::Truncated)),
            _ if !header.starts_with(MXF_KEY_PREFIX) || header[16] > 0x88 => {
                return Ok(Some(Damage::InvalidHeader(offset)));
            }
            _ => {}
        }
        let (length_bytes, length) = match header[16].checked_sub(0x80) {
            Some(count) => (count, parse_big_endian(&header[17..][..count.into()])),
            None => (0, header[16].into()),
        };
        offset = (offset + 17 + u64::from(length_bytes)).saturating_add(length);
    }
}

fn check_asf(file: &mut ChunkReader) -> CheckResult {
    let data_start = parse_little_endian(&file.read_bytes(16, 8)?).min(file.length);
    let header = file.read_bytes(0, data_start.min(HEADER_SEARCH_BYTES))?;
    let Some(properties) = find_bytes(&header, ASF_FILE_PROPERTIES_GUID).and_then(|start| header[start..].get(..100))
    else {
        return Ok(None);
    };
    let [packet_count, flags, min_packet_size, packet_size] =
        [56..64, 88..92, 92..96, 96..100].map(|range| parse_little_endian(&properties[range]));
    if packet_size == 0 || packet_size != min_packet_size {
        return Ok(None);
    }
    // A broadcast states no packet count.
    let (is_broadcast, first_packet) = (flags & 1 == 1 || packet_count == 0, data_start + ASF_DATA_HEADER_BYTES);
    let has_prefixes = file.read_bytes(first_packet, 1)? == ASF_PACKET_PREFIX;
    for index in 0..if is_broadcast { u64::MAX } else { packet_count } {
        let offset = first_packet + index * packet_size;
        let has_prefix = file.read_bytes(offset, 1)? == ASF_PACKET_PREFIX;
        if is_broadcast && !has_prefix {
            break;
        } else if offset + packet_size > file.length {
            return Ok(Some(Damage::Truncated));
        } else if has_prefixes && !has_prefix {
            return Ok(Some(Damage::InvalidHeader(offset)));
        }
    }
    Ok(None)
}

/// ffmpeg reports missing samples of an MP4 or MOV itself, but not a fragment whose header is missing.
fn check_movie_fragments(file: &mut ChunkReader) -> CheckResult {
    let spans = file.list_spans(Syntax::Iso, 0)?;
    let contains_box = |id| spans.iter().any(|span| span.id == id);
    let end = spans.last().and_then(|span| span.end).unwrap_or(0);
    // `mfra` is the index that follows the last fragment.
    if !contains_box(*b"moof") || contains_box(*b"mfra") || end == file.length {
        return Ok(None);
    }
    Ok(match file.read_span(Syntax::Iso, end)? {
        Some(span) if span.id == *b"mdat" && span.end.is_none() => None,
        Some(span) if !matches!(&span.id, b"moof" | b"mdat") => Some(Damage::InvalidHeader(end)),
        _ => Some(Damage::Truncated),
    })
}

fn check_ogg(file: &mut ChunkReader) -> CheckResult {
    let (mut offset, mut is_end_of_stream) = (0, false);
    while offset < file.length {
        let header = file.read_bytes(offset, 27)?;
        if header.len() < 27 || !header.starts_with(b"OggS") {
            return Ok((!is_end_of_stream).then_some(Damage::InvalidHeader(offset)));
        }
        let segment_sizes = file.read_bytes(offset + 27, header[26].into())?;
        offset += 27 + u64::from(header[26]) + segment_sizes.into_iter().map(u64::from).sum::<u64>();
        is_end_of_stream = header[5] & 4 != 0;
    }
    Ok((offset > file.length).then_some(Damage::Truncated))
}

fn check_avi(file: &mut ChunkReader) -> CheckResult {
    // The declared end of the current `movi` list, which holds the frames.
    let (mut offset, mut movie_end) = (0, 0);
    while let Some(span) = file.read_span(Syntax::Riff, offset)? {
        let is_valid = span.id.iter().all(|byte| (b' '..=b'~').contains(byte));
        match (&span.id, span.end) {
            (b"RIFF" | b"LIST", end) => {
                if file.read_bytes(span.body_start, 4)? == b"movi" {
                    movie_end = end.unwrap_or(0);
                }
                offset = span.body_start + 4;
            }
            (_, Some(end)) if is_valid && (offset >= movie_end || end <= movie_end) => {
                offset = Syntax::Riff.align_offset(end);
            }
            _ if offset < movie_end => return Ok(Some(Damage::InvalidHeader(offset))),
            _ => break,
        }
    }
    Ok((movie_end > file.length).then_some(Damage::Truncated))
}

fn check_y4m(file: &mut ChunkReader, frame_bytes: u64) -> CheckResult {
    let mut offset = 0;
    while offset < file.length {
        let Some(line_length) = find_bytes(&file.read_bytes(offset, 256)?, b"\n") else {
            return Ok(Some(Damage::InvalidHeader(offset)));
        };
        // The first line is the file's header, and each other line precedes a frame.
        offset += line_length as u64 + 1 + if offset == 0 { 0 } else { frame_bytes };
    }
    Ok((offset > file.length).then_some(Damage::Truncated))
}
