//! Comparison of the tags and side data that ffprobe reports for the input and for the output.

use std::path::Path;
use std::sync::atomic::AtomicBool;

use crate::Result;
use crate::media::video::probe::{VideoInfo, probe_metadata};
use crate::media::video::stream_info::Stream;

type StreamPredicate = fn(&Stream) -> bool;

/// Tags that describe the input's encoding or file layout, not its content.
const TECHNICAL_TAGS: &str = "encoder software major_brand minor_version compatible_brands duration \
    operational_pattern_ul application_platform product_version product_version_num toolkit_version_num \
    wmfsdkversion wmfsdkneeded isvbr deviceconformancetemplate aspectratiox aspectratioy metadatacreator \
    haskeyframes hasvideo hasaudio hasmetadata hascuepoints canseektoend datasize videosize audiosize lasttimestamp \
    lastkeyframetimestamp lastkeyframelocation itunsmpb";
/// MXF's name for the device or program that wrote the file.
const MXF_WRITER_TAGS: [&str; 2] = ["company_name", "product_name"];

fn is_content_tag(name: &str, source: &VideoInfo) -> bool {
    let name = name.to_ascii_lowercase();
    let is_muxer_name = MXF_WRITER_TAGS.contains(&name.as_str()) && source.get_tag("company_name") == Some("FFmpeg");
    let is_identifier = source.get_demuxer_name() == "mxf" && (name.ends_with("uid") || name.ends_with("umid"));
    !is_muxer_name && !is_identifier && !TECHNICAL_TAGS.split(' ').any(|technical| technical == name)
}

/// Returns descriptions of the metadata of `source` that the video at `output` lacks.
pub fn find_losses(source: &VideoInfo, output: &Path, stop_flag: &AtomicBool) -> Result<Vec<String>> {
    let mut tags: Vec<_> =
        source.tags.iter().filter(|(name, value)| !value.trim().is_empty() && is_content_tag(name, source)).collect();
    let mut side_data: Vec<(&str, StreamPredicate)> = vec![
        ("the spherical projection", Stream::is_spherical),
        ("the stereo layout", |stream| stream.get_stereo_mode().is_some()),
    ];
    side_data.retain(|(_, is_present)| is_present(&source.video));
    if !tags.is_empty() || !side_data.is_empty() {
        let (format_tags, streams) = probe_metadata(output, stop_flag)?;
        side_data.retain(|(_, is_present)| !streams.iter().any(is_present));
        // A muxer may rename a tag, reformat its value, or move it to a stream.
        tags.retain(|&(name, value)| {
            !format_tags.iter().any(|tag| tag.0.eq_ignore_ascii_case(name) || tag.1 == value)
                && !streams.iter().any(|stream| stream.get_tag(name) == Some(value))
        });
    }
    let side_data = side_data.into_iter().map(|(description, _)| description.to_owned());
    Ok(side_data.chain(tags.into_iter().map(|(name, _)| format!("tag {name:?}"))).collect())
}
