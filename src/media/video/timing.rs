//! Selection of a time base for encoders that do not accept the input's.

use super::stream_info::Stream;

/// In frames per second, for a stream that states no rate. ffmpeg assumes the same.
pub(super) const DEFAULT_FRAME_RATE: f64 = 25.0;
/// MPEG-4 Part 2 stores the number of ticks per second in 16 bits.
const MPEG4_MAX_TICK_RATE: u32 = 65535;
/// The relative difference within which two frame rates are equal. 30 and 30000/1001 differ by 1e-3.
const RATE_TOLERANCE: f64 = 2e-4;

/// A number of ticks or frames per second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rate {
    numerator: u32,
    denominator: u32,
}

impl Rate {
    /// Parses `numerator/denominator` or `numerator:denominator`. Returns `None` if either is 0.
    pub fn parse(text: &str) -> Option<Self> {
        let (numerator, denominator) = text.split_once(['/', ':'])?;
        Some(Self { numerator: numerator.parse().ok()?, denominator: denominator.parse().ok()? })
            .filter(|rate| rate.numerator > 0 && rate.denominator > 0)
    }

    pub fn to_hertz(self) -> f64 {
        f64::from(self.numerator) / f64::from(self.denominator)
    }

    pub fn format_time_base(self) -> String {
        format!("{}/{}", self.denominator, self.numerator)
    }
}

/// Returns the tick rate to encode `video` with, or `None` if the encoder accepts the time base of `video`.
///
/// `supported_rates` is empty unless the encoder has a fixed list of frame rates, as MPEG-1 and MPEG-2 do.
pub(super) fn select_tick_rate(encoder_name: &str, supported_rates: &[Rate], video: &Stream) -> Option<Rate> {
    let frame_rate = Rate::parse(&video.r_frame_rate);
    if encoder_name == "mpeg4" && Rate::parse(&video.time_base)?.denominator > MPEG4_MAX_TICK_RATE {
        // A multiple of the frame rate represents a constant rate exactly.
        let step = frame_rate.map(|rate| rate.numerator).filter(|&step| step <= MPEG4_MAX_TICK_RATE).unwrap_or(1);
        return Some(Rate { numerator: MPEG4_MAX_TICK_RATE / step * step, denominator: 1 });
    }
    let is_multiple = |rate: &Rate| {
        let ratio = frame_rate.map_or(f64::NAN, |frame_rate| rate.to_hertz() / frame_rate.to_hertz());
        (ratio - ratio.round()).abs() < RATE_TOLERANCE * ratio
    };
    let compare_rates = |left: &Rate, right: &Rate| left.to_hertz().total_cmp(&right.to_hertz());
    let rates = supported_rates.iter().copied();
    rates.clone().filter(is_multiple).min_by(compare_rates).or(rates.max_by(compare_rates))
}
