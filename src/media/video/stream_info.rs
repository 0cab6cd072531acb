//! A stream and its pixel format, as `ffprobe` describes them in JSON.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

pub(super) type Tags = BTreeMap<String, String>;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct PixelFormat {
    pub name: String,
    nb_components: usize,
    pub log2_chroma_w: usize,
    pub log2_chroma_h: usize,
    flags: BTreeMap<String, u8>,
    components: Vec<Component>,
}

#[derive(Clone, Deserialize)]
struct Component {
    bit_depth: u32,
}

impl PixelFormat {
    fn has_flag(&self, flag: &str) -> bool {
        self.flags.get(flag) == Some(&1)
    }

    pub fn bit_depth(&self) -> u32 {
        self.components.first().map_or(8, |component| component.bit_depth)
    }

    /// The size of one frame of `video`, if each component is stored as a plane.
    pub fn compute_planar_bytes(&self, video: &Stream) -> u64 {
        let chroma = video.width.div_ceil(1 << self.log2_chroma_w) * video.height.div_ceil(1 << self.log2_chroma_h);
        let planes = (0..self.nb_components)
            .map(|index| if matches!(index, 1 | 2) { chroma } else { video.width * video.height });
        planes.sum::<usize>() as u64 * u64::from(self.bit_depth().div_ceil(8))
    }

    pub fn has_alpha(&self) -> bool {
        self.has_flag("alpha") && !self.has_flag("palette")
    }

    pub fn is_grey(&self) -> bool {
        self.nb_components < 3 && !self.has_flag("palette")
    }

    pub fn is_ycbcr(&self) -> bool {
        self.nb_components >= 3 && !self.has_flag("rgb")
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Stream {
    pub index: usize,
    pub codec_type: String,
    pub codec_name: Option<String>,
    pub codec_tag_string: String,
    pub width: usize,
    pub height: usize,
    pub time_base: String,
    pub chroma_location: Option<String>,
    pub r_frame_rate: String,
    pub tags: Tags,
    pub pix_fmt: String,
    sample_aspect_ratio: String,
    channels: usize,
    pub field_order: String,
    nb_frames: Option<String>,
    pub color_range: Option<String>,
    pub color_space: Option<String>,
    pub color_transfer: Option<String>,
    pub color_primaries: Option<String>,
    disposition: BTreeMap<String, u8>,
    pub side_data_list: Vec<SideData>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct SideData {
    pub side_data_type: String,
    rotation: f64,
    projection: String,
    #[serde(rename = "type")]
    stereo_type: String,
    inverted: u8,
    #[serde(flatten)]
    other_fields: BTreeMap<String, Value>,
}

impl SideData {
    /// Returns field `name`, which is a number or a ratio.
    pub fn get_number(&self, name: &str) -> Option<f64> {
        let value = self.other_fields.get(name)?;
        value.as_f64().or_else(|| divide_ratio(value.as_str()?))
    }
}

/// Ignores the case of `name`, which Matroska muxers change.
pub(super) fn find_tag<'a>(tags: &'a Tags, name: &str) -> Option<&'a str> {
    tags.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
}

impl Stream {
    pub fn get_tag(&self, name: &str) -> Option<&str> {
        find_tag(&self.tags, name)
    }

    /// The frame count that the container declares.
    pub fn get_frame_count(&self) -> Option<u64> {
        self.nb_frames.as_deref()?.parse().ok()
    }

    pub fn is_spherical(&self) -> bool {
        self.side_data_list.iter().any(|data| !matches!(data.projection.as_str(), "" | "rectilinear"))
    }

    pub fn is_equirectangular(&self) -> bool {
        self.side_data_list.iter().any(|data| data.projection == "equirectangular")
    }

    /// Returns Matroska's name for the layout of a stereoscopic video.
    pub fn get_stereo_mode(&self) -> Option<&str> {
        self.get_tag("stereo_mode").filter(|&mode| mode != "mono").or_else(|| {
            self.side_data_list.iter().find_map(|data| match (data.stereo_type.as_str(), data.inverted) {
                ("side by side", 0) => Some("left_right"),
                ("side by side", _) => Some("right_left"),
                ("top and bottom", 0) => Some("top_bottom"),
                ("top and bottom", _) => Some("bottom_top"),
                _ => None,
            })
        })
    }

    pub fn is_rotated(&self) -> bool {
        self.side_data_list.iter().any(|data| data.rotation != 0.0)
    }

    pub fn is_cover_art(&self) -> bool {
        self.disposition.get("attached_pic") == Some(&1)
    }

    /// Whether the stream is declared but empty or of an unknown codec, as when a camera's microphone is off.
    pub fn is_empty_or_unknown(&self) -> bool {
        self.codec_name.is_none() || (self.codec_type == "audio" && self.channels == 0)
    }

    pub fn is_usable_audio(&self) -> bool {
        self.codec_type == "audio" && !self.is_empty_or_unknown()
    }

    fn is_rotated_90(&self) -> bool {
        self.side_data_list.iter().any(|data| data.rotation.round().abs() % 180.0 == 90.0)
    }

    /// Returns `None` if the container specifies cropping, which only some ffmpeg versions apply.
    pub fn get_oriented_size(&self) -> Option<[usize; 2]> {
        let is_cropped = self.side_data_list.iter().any(|data| data.side_data_type.contains("Cropping"));
        (!is_cropped).then(|| if self.is_rotated_90() { [self.height, self.width] } else { [self.width, self.height] })
    }

    /// The sample aspect ratio after rotation.
    pub fn get_oriented_pixel_aspect(&self) -> f64 {
        let stored = parse_ratio(&self.sample_aspect_ratio).unwrap_or(1.0);
        if self.is_rotated_90() { stored.recip() } else { stored }
    }

    /// Whether the base layer is in Dolby's IPTPQc2 colour space, which only its metadata converts, as in profile 5.
    pub fn requires_dolby_vision(&self) -> bool {
        self.side_data_list.iter().any(|data| data.get_number("dv_bl_signal_compatibility_id") == Some(0.0))
    }
}

/// Parses a ratio such as `4:3` or `1/25`.
fn divide_ratio(text: &str) -> Option<f64> {
    let (numerator, denominator) = text.split_once([':', '/'])?;
    Some(numerator.parse::<f64>().ok()? / denominator.parse::<f64>().ok()?).filter(|ratio| ratio.is_finite())
}

/// Like [`divide_ratio`], and returns `None` for 0, which ffprobe writes for an unknown value.
pub(super) fn parse_ratio(text: &str) -> Option<f64> {
    divide_ratio(text).filter(|ratio| ratio.is_normal())
}
