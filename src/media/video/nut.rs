//! A reader and writer for raw video and any audio in NUT, a container that carries exact timestamps through a pipe.
//!
//! The format is specified in <https://ffmpeg.org/~michael/nut.txt>. The decoder's headers are forwarded unchanged to
//! the encoder.

use std::io::{self, BufRead, Read, Write};

pub(super) const VIDEO_STREAM_INDEX: usize = 0;
const FILE_ID: &[u8] = b"nut/multimedia container\0";
/// Every start code begins with this byte, and no frame does.
const START_CODE_PREFIX: u8 = b'N';
const MAIN_START_CODE: u64 = 0x4E4D_7A56_1F5F_04AD;
const STREAM_START_CODE: u64 = 0x4E53_1140_5BF2_F9DB;
const SYNC_POINT_START_CODE: u64 = 0x4E4B_E4AD_EECA_4569;
/// A longer packet has an additional header checksum.
const MAX_SHORT_PACKET_BYTES: u64 = 4096;
/// An upper bound: real headers take a few hundred bytes.
const MAX_HEADER_BYTES: usize = 1 << 20;
/// An upper bound: a packet of 64-channel PCM takes a few megabytes.
const MAX_AUDIO_PACKET_BYTES: u64 = 1 << 26;

const FLAG_KEY: u64 = 1;
const FLAG_CODED_PTS: u64 = 8;
const FLAG_STREAM_ID: u64 = 16;
const FLAG_SIZE_MSB: u64 = 32;
const FLAG_CHECKSUM: u64 = 64;
const FLAG_RESERVED: u64 = 128;
const FLAG_HEADER_INDEX: u64 = 1024;
const FLAG_MATCH_TIME: u64 = 2048;
const FLAG_CODED: u64 = 4096;
const FLAG_INVALID: u64 = 8192;

fn create_malformed_error(field: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("unexpected {field} in the NUT stream"))
}

trait NutReadExt: Read {
    fn read_fixed_bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Reads a variable-length integer: seven bits per byte, most significant first.
    fn read_varint(&mut self) -> io::Result<u64> {
        let mut value = 0;
        loop {
            let [byte] = self.read_fixed_bytes()?;
            value = value << 7 | u64::from(byte & 127);
            if byte < 128 {
                return Ok(value);
            }
        }
    }

    fn read_bytes(&mut self, length: u64) -> io::Result<Vec<u8>> {
        if length > MAX_HEADER_BYTES as u64 {
            return Err(create_malformed_error("packet length"));
        }
        let mut bytes = vec![0; length as usize];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    fn read_byte_string(&mut self) -> io::Result<Vec<u8>> {
        self.read_varint().and_then(|length| self.read_bytes(length))
    }

    /// Returns the start code and the packet body, without its checksum.
    fn read_packet(&mut self) -> io::Result<(u64, Vec<u8>)> {
        let (code, length) = (u64::from_be_bytes(self.read_fixed_bytes()?), self.read_varint()?);
        if length > MAX_SHORT_PACKET_BYTES {
            self.read_fixed_bytes::<4>()?;
        }
        let body = self.read_bytes(length.saturating_sub(4))?;
        self.read_fixed_bytes::<4>().map(|_| (code, body))
    }
}

impl<R: Read> NutReadExt for R {}

fn write_varint(bytes: &mut Vec<u8>, value: u64) {
    let groups = (u64::BITS - value.leading_zeros()).div_ceil(7);
    bytes.extend((1..groups).rev().map(|group| (value >> (7 * group)) as u8 | 128));
    bytes.push(value as u8 & 127);
}

/// CRC-32, most significant bit first, with initial value 0 and no final inversion.
fn compute_crc32(bytes: &[u8]) -> [u8; 4] {
    let shift = |sum: u32, _| (sum << 1) ^ ((sum >> 31) * 0x04C1_1DB7);
    bytes.iter().fold(0, |sum, &byte| (0..8).fold(sum ^ (u32::from(byte) << 24), shift)).to_be_bytes()
}

fn write_packet(bytes: &mut Vec<u8>, code: u64, body: &[u8]) {
    let (start, length) = (bytes.len(), body.len() as u64 + 4);
    bytes.extend(code.to_be_bytes());
    write_varint(bytes, length);
    if length > MAX_SHORT_PACKET_BYTES {
        bytes.extend(compute_crc32(&bytes[start..]));
    }
    bytes.extend(body.iter().chain(&compute_crc32(body)));
}

/// An entry of the frame code table, which the first byte of a frame indexes.
#[derive(Clone, Copy, Default)]
struct FrameCode {
    flags: u64,
    stream_index: u64,
    pts_delta: i64,
    size_multiplier: u64,
    size_lsb: u64,
    reserved: u64,
    header_index: u64,
}

#[derive(Clone, Copy)]
struct StreamHeader {
    time_base_index: usize,
    /// A coded timestamp below `2^msb_pts_shift` holds only the least significant bits.
    msb_pts_shift: u64,
}

#[derive(Default)]
pub(super) struct Header {
    /// The video's width and height.
    pub size: [usize; 2],
    /// Numerators and denominators.
    time_bases: Vec<[u32; 2]>,
    streams: Vec<StreamHeader>,
    codes: Vec<FrameCode>,
    /// The frame code with which every field can be coded explicitly.
    explicit_code: u8,
    /// Common data prefixes, which a small frame may omit.
    elision_headers: Vec<Vec<u8>>,
    bytes: Vec<u8>,
}

impl Header {
    fn read_main_header(&mut self, mut body: &[u8]) -> io::Result<()> {
        let [version, _stream_count, _max_distance, time_base_count] =
            [body.read_varint()?, body.read_varint()?, body.read_varint()?, body.read_varint()?];
        if version != 3 {
            return Err(create_malformed_error("version"));
        }
        for _ in 0..time_base_count {
            let time_base = [body.read_varint()?, body.read_varint()?];
            self.time_bases.push(time_base.map(|term| term.clamp(1, u32::MAX.into()) as u32));
        }
        // PTS delta, size multiplier, stream, size LSB, reserved, count, match time, header index. Some persist between
        // runs.
        let mut fields = [0, 1, 0, 0, 0, 0, 0, 0];
        while self.codes.len() < 256 {
            let (flags, field_count) = (body.read_varint()?, body.read_varint()?);
            fields[3..5].fill(0);
            for index in 0..field_count as usize {
                let value = body.read_varint()?;
                fields.get_mut(index).into_iter().for_each(|field| *field = value);
            }
            let [coded_delta, size_multiplier, stream_index, first_size_lsb, reserved, count, _, header_index] = fields;
            let pts_delta = (coded_delta.div_ceil(2) as i64) * if coded_delta % 2 == 1 { 1 } else { -1 };
            for offset in
                0..(if field_count > 5 { count } else { size_multiplier.saturating_sub(first_size_lsb) }).min(256)
            {
                if self.codes.len() == usize::from(START_CODE_PREFIX) {
                    self.codes.push(FrameCode { flags: FLAG_INVALID, ..FrameCode::default() });
                }
                let size_lsb = first_size_lsb.wrapping_add(offset);
                self.codes.push(FrameCode {
                    flags,
                    stream_index,
                    pts_delta,
                    size_multiplier,
                    size_lsb,
                    reserved,
                    header_index,
                });
            }
        }
        let is_explicit = |code: &FrameCode| {
            (code.flags, code.size_multiplier, code.size_lsb, code.reserved, code.header_index)
                == (FLAG_CODED, 1, 0, 0, 0)
        };
        self.explicit_code =
            self.codes[..256].iter().position(is_explicit).ok_or_else(|| create_malformed_error("frame codes"))? as u8;
        self.elision_headers.push(Vec::new());
        (0..body.read_varint()?)
            .try_for_each(|_| body.read_byte_string().map(|elision_header| self.elision_headers.push(elision_header)))
    }

    fn read_stream_header(&mut self, mut body: &[u8]) -> io::Result<()> {
        let (stream_index, _class, _codec) = (body.read_varint()?, body.read_varint()?, body.read_byte_string()?);
        let (time_base_index, msb_pts_shift) = (body.read_varint()? as usize, body.read_varint()?.min(62));
        if stream_index as usize != self.streams.len() || time_base_index >= self.time_bases.len() {
            return Err(create_malformed_error("stream header"));
        }
        self.streams.push(StreamHeader { time_base_index, msb_pts_shift });
        if stream_index as usize == VIDEO_STREAM_INDEX {
            let _distance_delay_flags_and_extra =
                (body.read_varint()?, body.read_varint()?, body.read_varint()?, body.read_byte_string()?);
            self.size = [body.read_varint()? as usize, body.read_varint()? as usize];
        }
        Ok(())
    }

    /// Returns the time of a sync point in each stream's time base.
    fn read_sync_point(&self, mut body: &[u8]) -> io::Result<Vec<u64>> {
        let (coded, count) = (body.read_varint()?, self.time_bases.len() as u64);
        let [numerator, denominator] = self.time_bases[(coded % count) as usize].map(u128::from);
        let convert_time = |stream: &StreamHeader| {
            let [stream_numerator, stream_denominator] = self.time_bases[stream.time_base_index].map(u128::from);
            (u128::from(coded / count) * numerator * stream_denominator / (denominator * stream_numerator)) as u64
        };
        Ok(self.streams.iter().map(convert_time).collect())
    }

    /// Converts a timestamp of the video stream.
    pub fn convert_to_seconds(&self, pts: u64) -> f64 {
        let [numerator, denominator] = self.time_bases[self.streams[VIDEO_STREAM_INDEX].time_base_index];
        pts as f64 * (f64::from(numerator) / f64::from(denominator))
    }

    pub fn write(&self, writer: &mut impl Write) -> io::Result<()> {
        writer.write_all(&self.bytes)
    }

    pub fn write_frame(
        &self,
        writer: &mut impl Write,
        stream_index: usize,
        pts: u64,
        samples: &[u8],
    ) -> io::Result<()> {
        let StreamHeader { time_base_index, msb_pts_shift } = self.streams[stream_index];
        let sync_time = pts * self.time_bases.len() as u64 + time_base_index as u64;
        let (mut sync_point, mut bytes) = (Vec::new(), Vec::new());
        // The second value is the back pointer to the last keyframe's sync point. It is 0, since every frame is a
        // keyframe.
        [sync_time, 0].into_iter().for_each(|value| write_varint(&mut sync_point, value));
        write_packet(&mut bytes, SYNC_POINT_START_CODE, &sync_point);
        let mut frame = vec![self.explicit_code];
        let fields = [
            FLAG_KEY | FLAG_STREAM_ID | FLAG_CODED_PTS | FLAG_SIZE_MSB | FLAG_CHECKSUM,
            stream_index as u64,
            pts + (1 << msb_pts_shift),
            samples.len() as u64,
        ];
        fields.into_iter().for_each(|value| write_varint(&mut frame, value));
        bytes.extend(frame.iter().chain(&compute_crc32(&frame)));
        writer.write_all(&bytes)?;
        writer.write_all(samples)
    }
}

/// The header of a frame whose samples have not been read yet.
pub(super) struct FrameHeader {
    pub stream_index: usize,
    pub pts: u64,
    bytes: u64,
    header_index: u64,
}

impl FrameHeader {
    /// Returns a buffer for the samples of an audio packet.
    pub fn allocate_packet(&self) -> io::Result<Vec<u8>> {
        let packet = (self.bytes <= MAX_AUDIO_PACKET_BYTES).then(|| vec![0; self.bytes as usize]);
        packet.ok_or_else(|| create_malformed_error("packet size"))
    }
}

pub(super) struct Reader<R> {
    source: R,
    /// For each stream.
    last_pts: Vec<u64>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, last_pts: Vec::new() }
    }

    /// Returns `None` if the stream ends before its first frame.
    pub fn read_header(&mut self) -> io::Result<Option<Header>> {
        if self.source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut header = Header { bytes: self.source.read_bytes(FILE_ID.len() as u64)?, ..Header::default() };
        while !self.source.fill_buf()?.is_empty() {
            let (code, body) = self.source.read_packet()?;
            match code {
                _ if !header.bytes.starts_with(FILE_ID) || header.bytes.len() > MAX_HEADER_BYTES => {
                    return Err(create_malformed_error("file header"));
                }
                MAIN_START_CODE if header.codes.is_empty() => header.read_main_header(&body)?,
                STREAM_START_CODE => header.read_stream_header(&body)?,
                SYNC_POINT_START_CODE if !header.streams.is_empty() => {
                    self.last_pts = header.read_sync_point(&body)?;
                    return Ok(Some(header));
                }
                _ => {}
            }
            write_packet(&mut header.bytes, code, &body);
        }
        Ok(None)
    }

    /// Returns `None` at the end of the stream.
    pub fn read_frame_header(&mut self, header: &Header) -> io::Result<Option<FrameHeader>> {
        let source = &mut self.source;
        loop {
            match source.fill_buf()?.first() {
                None => return Ok(None),
                Some(&START_CODE_PREFIX) => {}
                Some(_) => break,
            }
            if let (SYNC_POINT_START_CODE, body) = source.read_packet()? {
                self.last_pts = header.read_sync_point(&body)?;
            }
        }
        let code = header.codes[usize::from(source.read_fixed_bytes::<1>()?[0])];
        let flags = if code.flags & FLAG_CODED == 0 { code.flags } else { code.flags ^ source.read_varint()? };
        let mut read_optional_field = |flag: u64| (flags & flag != 0).then(|| source.read_varint()).transpose();
        let [stream_index, coded_pts, size, _, header_index, reserved] = [
            read_optional_field(FLAG_STREAM_ID)?,
            read_optional_field(FLAG_CODED_PTS)?,
            read_optional_field(FLAG_SIZE_MSB)?,
            read_optional_field(FLAG_MATCH_TIME)?,
            read_optional_field(FLAG_HEADER_INDEX)?,
            read_optional_field(FLAG_RESERVED)?,
        ];
        (0..reserved.unwrap_or(code.reserved)).try_for_each(|_| source.read_varint().map(drop))?;
        if flags & FLAG_CHECKSUM != 0 {
            source.read_fixed_bytes::<4>()?;
        }
        let stream_index = stream_index.unwrap_or(code.stream_index) as usize;
        let last_pts = self.last_pts.get_mut(stream_index).ok_or_else(|| create_malformed_error("stream index"))?;
        let mask = (1 << header.streams[stream_index].msb_pts_shift) - 1;
        let min_pts = last_pts.wrapping_sub(mask / 2);
        *last_pts = match coded_pts {
            None => last_pts.wrapping_add_signed(code.pts_delta),
            Some(pts_lsb) if pts_lsb <= mask => (pts_lsb.wrapping_sub(min_pts) & mask).wrapping_add(min_pts),
            Some(full_pts) => full_pts - mask - 1,
        };
        if flags & FLAG_INVALID != 0 || i64::try_from(*last_pts).is_err() {
            return Err(create_malformed_error("frame header"));
        }
        let bytes = size.unwrap_or(0).saturating_mul(code.size_multiplier).saturating_add(code.size_lsb);
        let header_index = if bytes > MAX_SHORT_PACKET_BYTES { 0 } else { header_index.unwrap_or(code.header_index) };
        Ok(Some(FrameHeader { stream_index, pts: *last_pts, bytes, header_index }))
    }

    pub fn read_samples(&mut self, header: &Header, frame_header: &FrameHeader, samples: &mut [u8]) -> io::Result<()> {
        match header.elision_headers.get(frame_header.header_index as usize) {
            Some(elision_header) if frame_header.bytes == samples.len() as u64 => {
                elision_header.as_slice().chain(&mut self.source).read_exact(samples)
            }
            _ => Err(create_malformed_error("frame size")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    /// Headers for 2x2 frames with a 1 ms time base, in which every frame code is explicit.
    fn create_headers() -> Vec<u8> {
        let main = [3, 1, 32767, 1, 1, 1000, FLAG_CODED, 6, 0, 1, 0, 0, 0, 255, 0];
        let stream = [0, 0, 0, 0, 7, 1000, 0, 0, 0, 2, 2];
        let mut bytes = FILE_ID.to_vec();
        for (code, numbers) in [(MAIN_START_CODE, &main[..]), (STREAM_START_CODE, &stream)] {
            let mut body = Vec::new();
            numbers.iter().for_each(|&number| write_varint(&mut body, number));
            write_packet(&mut bytes, code, &body);
        }
        bytes
    }

    fn encode_frames(frames: &[(u64, [u8; 6])]) -> Vec<u8> {
        let streams = vec![StreamHeader { time_base_index: 0, msb_pts_shift: 7 }];
        let (mut bytes, header) =
            (create_headers(), Header { time_bases: vec![[1, 1000]], streams, ..Header::default() });
        frames.iter().for_each(|(pts, samples)| header.write_frame(&mut bytes, 0, *pts, samples).unwrap());
        bytes
    }

    fn decode_frames(bytes: &[u8]) -> io::Result<Vec<(u64, [u8; 6])>> {
        let (mut reader, mut frames) = (Reader::new(bytes), Vec::new());
        let Some(header) = reader.read_header()? else { return Ok(frames) };
        while let Some(frame_header) = reader.read_frame_header(&header)? {
            let mut samples = [0; 6];
            reader.read_samples(&header, &frame_header, &mut samples)?;
            frames.push((frame_header.pts, samples));
        }
        Ok(frames)
    }

    #[test]
    fn frames_round_trip_with_timestamps() {
        let frames: Vec<_> = (0..62).map(|bits| ((1 << bits) - 1, [bits as u8 + 40; 6])).collect();
        assert_eq!(decode_frames(&encode_frames(&frames)).unwrap(), frames);
    }

    #[test]
    fn truncated_or_corrupted_stream_yields_no_extra_frames() {
        let (frames, mut random) = ([(0, [1; 6]), (40, [2; 6])], Random::new(&[4]));
        let stream = encode_frames(&frames);
        for length in 0..stream.len() {
            assert!(decode_frames(&stream[..length]).map_or(true, |read| read.len() < 2 && frames.starts_with(&read)));
        }
        for _ in 0..2000 {
            let mut corrupted = stream.clone();
            corrupted[random.sample_index(stream.len())] = random.sample_index(256) as u8;
            assert!(decode_frames(&corrupted).map_or(true, |read| read.len() <= 2));
        }
    }
}
