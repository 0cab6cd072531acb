//! The recording date that a DV camcorder stores in each frame's video auxiliary data (IEC 61834).

use std::path::Path;
use std::sync::atomic::AtomicBool;

use crate::Result;
use crate::media::video::probe::VideoInfo;
use crate::media::video::process::{Process, add_input, create_command};

const BLOCK_BYTES: usize = 80;
const BLOCK_ID_BYTES: usize = 3;
/// The section type, in the top three bits of a block, of video auxiliary data.
const VAUX_SECTION: u8 = 2;
const DATE_PACK: u8 = 0x62;
const TIME_PACK: u8 = 0x63;
/// What ffmpeg writes when it is given no date.
const UNSET_DATE: &str = "1970-01-01";

/// Returns the date and time of the first frame, by the camcorder's clock, as `YYYY-MM-DDThh:mm:ss`.
pub(super) fn read_recording_date(path: &Path, source: &VideoInfo, stop_flag: &AtomicBool) -> Result<Option<String>> {
    if source.video.codec_name.as_deref() != Some("dvvideo") {
        return Ok(None);
    }
    let mut ffmpeg = create_command("ffmpeg");
    add_input(&mut ffmpeg, path).args(["-map", &format!("0:{}", source.video.index)]);
    ffmpeg.args(["-c", "copy", "-frames:v", "1", "-f", "rawvideo", "pipe:1"]);
    Ok(parse_recording_date(&Process::spawn(&mut ffmpeg)?.read_to_end(stop_flag)?.0))
}

/// Decodes the two BCD digits of `byte & mask`. An unset field is all ones, which is invalid or exceeds `max`.
fn decode_bcd(byte: u8, mask: u8, max: u8) -> Option<u8> {
    let (tens, units) = ((byte & mask) >> 4, byte & 15);
    Some(10 * tens + units).filter(|&value| units < 10 && value <= max)
}

fn parse_recording_date(frame: &[u8]) -> Option<String> {
    let blocks = frame.as_chunks::<BLOCK_BYTES>().0.iter().filter(|block| block[0] >> 5 == VAUX_SECTION);
    let mut packs = blocks.flat_map(|block| block[BLOCK_ID_BYTES..].as_chunks::<5>().0);
    let date = packs.clone().filter(|pack| pack[0] == DATE_PACK).find_map(|&[_, _, day, month, year]| {
        let (day, month, year) =
            (decode_bcd(day, 0x3f, 31)?, decode_bcd(month, 0x1f, 12)?, decode_bcd(year, 0xff, 99)?);
        let century = if year < 70 { 20 } else { 19 };
        (day > 0 && month > 0).then(|| format!("{century}{year:02}-{month:02}-{day:02}"))
    });
    let time = packs.find_map(|&[id, _, second, minute, hour]| {
        let [hour, minute, second] =
            [decode_bcd(hour, 0x3f, 23)?, decode_bcd(minute, 0x7f, 59)?, decode_bcd(second, 0x7f, 59)?];
        (id == TIME_PACK).then(|| format!("{hour:02}:{minute:02}:{second:02}"))
    });
    Some(format!("{}T{}", date.filter(|date| date != UNSET_DATE)?, time.as_deref().unwrap_or("00:00:00")))
}
