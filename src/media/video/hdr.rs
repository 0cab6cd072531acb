//! HDR video: lookup tables for PQ and HLG, wide-gamut primaries, and static metadata.

use std::sync::LazyLock;

use super::stream_info::SideData;
use crate::interpolation::lerp;
use crate::media::colour::{Matrix3x3, transform_colour};
use crate::media::hdr::{REFERENCE_WHITE, decode_hlg_scene_light, decode_pq};

/// The exponent of an SDR display, from ITU-R BT.1886.
const SDR_GAMMA: f64 = 2.4;
/// The number of intervals of a lookup table. Interpolation errors are then below a tenth of a 10-bit step.
const TABLE_INTERVALS: usize = 4096;
/// Linear-light conversions to BT.709.
const BT2020_TO_BT709: Matrix3x3 = [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]];
const BT709_TO_BT2020: Matrix3x3 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]];
const P3_TO_BT709: Matrix3x3 = [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0982]];
const BT709_TO_P3: Matrix3x3 = [[0.8225, 0.1775, 0.0], [0.0332, 0.9668, 0.0], [0.0171, 0.0724, 0.9105]];
/// The units of SMPTE ST 2086's chromaticities and luminances, per 1 and per cd/m².
const CHROMATICITY_SCALE: f64 = 50_000.0;
const LUMINANCE_SCALE: f64 = 10_000.0;

/// Returns the luminance of an HLG `signal` on a 1000 cd/m² display. The system gamma is applied per channel.
fn decode_hlg(signal: f64) -> f64 {
    1000.0 * decode_hlg_scene_light(signal).powf(1.2)
}

/// Converts between an HDR signal and an *extended level*: the SDR signal of the same luminance, on a scale on which
/// reference white is 1 and highlights exceed it.
pub(crate) struct TransferCurve {
    levels: Box<[f32; TABLE_INTERVALS + 1]>,
    /// Indexed by the square root of the level, because PQ is steep near black.
    signals: Box<[f32; TABLE_INTERVALS + 1]>,
    inverse_peak_level: f32,
}

impl TransferCurve {
    fn new(decode: fn(f64) -> f64) -> Self {
        let compute_level = |signal: f64| (decode(signal) / f64::from(REFERENCE_WHITE)).powf(SDR_GAMMA.recip());
        let (peak_level, to_fraction) = (compute_level(1.0), |index: usize| index as f64 / TABLE_INTERVALS as f64);
        let find_signal = |level: f64| {
            let bisect = |signal: f64, bit: i32| {
                Some(signal + 0.5_f64.powi(bit)).filter(|&next| compute_level(next) < level).unwrap_or(signal)
            };
            (1..=20).fold(0.0, bisect)
        };
        Self {
            levels: Box::new(std::array::from_fn(|index| compute_level(to_fraction(index)) as f32)),
            signals: Box::new(std::array::from_fn(|index| find_signal(peak_level * to_fraction(index).powi(2)) as f32)),
            inverse_peak_level: peak_level.recip() as f32,
        }
    }

    /// Clamps `signal` to [0, 1].
    #[inline]
    pub fn to_level(&self, signal: f32) -> f32 {
        interpolate_table(&self.levels, signal)
    }

    /// Clamps the result to [0, 1].
    #[inline]
    pub fn to_signal(&self, level: f32) -> f32 {
        interpolate_table(&self.signals, (level.max(0.0) * self.inverse_peak_level).sqrt())
    }
}

#[inline]
fn interpolate_table(table: &[f32; TABLE_INTERVALS + 1], fraction: f32) -> f32 {
    let position = fraction.clamp(0.0, 1.0) * TABLE_INTERVALS as f32;
    let index = (position as u32 as usize).min(TABLE_INTERVALS - 1);
    lerp(table[index], table[index + 1], position - index as f32)
}

/// The transfer function and primaries of HDR frames.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HdrFormat {
    is_pq: bool,
    /// The matrices to and from BT.709. `None` if the primaries are BT.709's.
    gamut: Option<[&'static Matrix3x3; 2]>,
}

impl HdrFormat {
    /// Takes ffmpeg's names. Returns `None` for SDR. Other `primaries` are read as BT.2020, which BT.2100 specifies.
    pub(crate) fn from_names(transfer: Option<&str>, primaries: Option<&str>) -> Option<Self> {
        let gamut = match primaries {
            Some("bt709") => None,
            Some("smpte431" | "smpte432") => Some([&P3_TO_BT709, &BT709_TO_P3]),
            _ => Some([&BT2020_TO_BT709, &BT709_TO_BT2020]),
        };
        match transfer? {
            "smpte2084" => Some(Self { is_pq: true, gamut }),
            "arib-std-b67" => Some(Self { is_pq: false, gamut }),
            _ => None,
        }
    }

    pub fn get_curve(self) -> &'static TransferCurve {
        static PQ: LazyLock<TransferCurve> = LazyLock::new(|| TransferCurve::new(decode_pq));
        static HLG: LazyLock<TransferCurve> = LazyLock::new(|| TransferCurve::new(decode_hlg));
        if self.is_pq { &PQ } else { &HLG }
    }

    /// Converts an SDR-encoded colour from this format's primaries to BT.709, and clips it to [0, 1].
    pub fn convert_to_bt709(self, colour: [f32; 3]) -> [f32; 3] {
        self.gamut.map_or(colour, |[matrix, _]| convert_primaries(matrix, colour).map(|value| value.clamp(0.0, 1.0)))
    }

    /// Converts an SDR-encoded colour from BT.709 to this format's primaries.
    pub fn convert_from_bt709(self, colour: [f32; 3]) -> [f32; 3] {
        self.gamut.map_or(colour, |[_, matrix]| convert_primaries(matrix, colour))
    }
}

fn convert_primaries(matrix: &Matrix3x3, colour: [f32; 3]) -> [f32; 3] {
    let apply_power = |value: f32, exponent: f64| value.abs().powf(exponent as f32).copysign(value);
    let linear = transform_colour(matrix, colour.map(|value| apply_power(value, SDR_GAMMA)));
    linear.map(|value| apply_power(value, SDR_GAMMA.recip()))
}

/// A mastering display's colour volume, as in SMPTE ST 2086.
#[derive(Clone, Copy, Debug)]
pub(super) struct MasteringDisplay {
    /// The x and y of red, green, blue and white.
    pub chromaticities: [[f64; 2]; 4],
    /// The maximum and the minimum, in cd/m².
    pub luminances: [f64; 2],
}

impl MasteringDisplay {
    fn from_side_data(data: &SideData) -> Option<Self> {
        let read_point = |name| Some([data.get_number(&format!("{name}_x"))?, data.get_number(&format!("{name}_y"))?]);
        Some(Self {
            chromaticities: [read_point("red")?, read_point("green")?, read_point("blue")?, read_point("white_point")?],
            luminances: [data.get_number("max_luminance")?, data.get_number("min_luminance")?],
        })
    }

    /// Returns the chromaticities of green, blue, red and white, and the luminances, as an SEI message codes them.
    pub fn to_codes(self) -> ([[u16; 2]; 4], [u32; 2]) {
        let encode_point = |index: usize| self.chromaticities[index].map(|x| (x * CHROMATICITY_SCALE).round() as u16);
        ([1, 2, 0, 3].map(encode_point), self.luminances.map(|value| (value * LUMINANCE_SCALE).round() as u32))
    }
}

/// The metadata of HDR10.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StaticMetadata {
    pub mastering_display: Option<MasteringDisplay>,
    /// MaxCLL and MaxFALL, in cd/m².
    pub content_light: Option<[u16; 2]>,
}

impl StaticMetadata {
    /// Sets each missing field from the first item of `side_data` that has it.
    pub fn fill_from_side_data<'a>(&mut self, side_data: impl IntoIterator<Item = &'a SideData>) {
        for data in side_data {
            let read_levels = || Some([data.get_number("max_content")? as u16, data.get_number("max_average")? as u16]);
            self.mastering_display = self.mastering_display.or_else(|| MasteringDisplay::from_side_data(data));
            self.content_light = self.content_light.or_else(read_levels);
        }
    }

    /// Returns `name=value` parameters that make `encoder` write the metadata as SEI messages, or `None` if it cannot.
    pub fn build_encoder_parameters(self, encoder: &str) -> Option<Vec<String>> {
        let [display_name, light_name] = match encoder {
            "libx265" => ["master-display", "max-cll"],
            "libx264" => ["mastering-display", "cll"],
            _ => return None,
        };
        let display = self.mastering_display.map(MasteringDisplay::to_codes).map(|(points, [max, min])| {
            let [green, blue, red, white] = points.map(|[x, y]| format!("({x},{y})"));
            format!("{display_name}=G{green}B{blue}R{red}WP{white}L({max},{min})")
        });
        let light = self.content_light.map(|[max, average]| format!("{light_name}={max},{average}"));
        Some(display.into_iter().chain(light).collect())
    }

    pub fn describe_contents(self) -> impl Iterator<Item = String> {
        let display = self.mastering_display.map(|_| "the mastering display".to_owned());
        display.into_iter().chain(self.content_light.map(|_| "the content light level".to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    fn get_format(transfer: &str, primaries: &str) -> HdrFormat {
        HdrFormat::from_names(Some(transfer), Some(primaries)).unwrap()
    }

    #[test]
    fn reference_white_has_level_one_and_every_signal_round_trips() {
        // The signals of reference white are from ITU-R BT.2408, table 1.
        for (transfer, white_signal) in [("smpte2084", 0.58), ("arib-std-b67", 0.75)] {
            let curve = get_format(transfer, "bt2020").get_curve();
            assert!((curve.to_signal(1.0) - white_signal).abs() < 0.001, "{transfer}");
            for code in 0..=876 {
                let error = 876.0 * curve.to_signal(curve.to_level(code as f32 / 876.0)) - code as f32;
                assert!(error.abs() < 0.1, "{transfer}, code {code}: {error}");
            }
        }
    }

    #[test]
    fn bt709_colours_round_trip_through_wide_gamuts() {
        let mut random = Random::new(&[5]);
        for primaries in ["bt2020", "smpte432", "bt709"].repeat(50) {
            let (format, colour) =
                (get_format("smpte2084", primaries), [(); 3].map(|()| random.sample_uniform(0.2, 1.0)));
            let restored = format.convert_to_bt709(format.convert_from_bt709(colour));
            assert!((0..3).all(|c| (restored[c] - colour[c]).abs() < 2e-3), "{primaries}: {colour:?}, {restored:?}");
        }
    }
}
