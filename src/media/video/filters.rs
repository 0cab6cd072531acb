//! The ffmpeg filter graphs that run after decoding and before encoding.

use super::encoding::Encoder;
use super::frame::FrameFormat;
use super::probe::VideoInfo;
use super::stream_info::Stream;

/// A bitstream filter that separates equal timestamps by one tick, because NUT requires unique timestamps.
/// It is `if(N * gte(PTS, PREV_INPTS), max(PTS, PREV_OUTPTS + 1), PTS)` without the commas, at which ffmpeg 4.4 would
/// split it even if they were escaped.
pub(super) const UNIQUE_PTS_FILTER: &str = "setts=ts=PTS+not(not(N))*not(abs(PTS-PREV_INPTS)-(PTS-PREV_INPTS))\
                                         *(abs(PREV_OUTPTS+1-PTS)+(PREV_OUTPTS+1-PTS))/2";

/// Pads a 4:4:4 frame to even dimensions by repeating its last column or row.
const PAD_TO_EVEN_FILTER: &str =
    r"pad=iw+1:ih+1,fillborders=right=1:bottom=1:mode=smear,crop=iw-mod(iw\,2):ih-mod(ih\,2):0:0";

pub(super) fn build_decoder_filter(source: &VideoInfo, frame_format: FrameFormat) -> String {
    let range = source.colour.range_name();
    let input_options = match &source.pixel_format {
        // Equal input and output ranges prevent range conversion.
        format if format.is_ycbcr() => format!("in_range={range}:"),
        // With a matrix, the scaler would convert greyscale through RGB and tint it.
        format if format.is_grey() => String::new(),
        _ => "out_color_matrix=bt709:".to_owned(),
    };
    let (size, pad_filter) = build_letterbox_filters(&source.video).unwrap_or_default();
    format!("scale={size}{input_options}out_range={range}:interl=-1,format={}{pad_filter}", frame_format.pixel_format())
}

/// Returns the `scale` size options and the `pad` filter that letterbox frames whose aspect ratio differs from
/// `video`'s.
fn build_letterbox_filters(video: &Stream) -> Option<(String, String)> {
    // `pad` would round an odd size down to a multiple of the chroma subsampling.
    let [width, height] = video.get_oriented_size().filter(|size| size.iter().all(|dimension| dimension % 2 == 0))?;
    let (is_original_size, aspect) = (format!("eq(iw,{width})*eq(ih,{height})"), video.get_oriented_pixel_aspect());
    let build_expression =
        |full: usize, fitted: String| format!("'if({is_original_size},{full},clip(2*round({fitted}/2),2,{full}))'");
    let width_expression = build_expression(width, format!("{height}*dar/{aspect}"));
    let height_expression = build_expression(height, format!("{width}*{aspect}/dar"));
    // Without `eval`, a change of only the sample aspect ratio is not detected.
    Some((
        format!("w={width_expression}:h={height_expression}:eval=frame:"),
        format!(",pad={width}:{height}:-1:-1:eval=frame"),
    ))
}

/// Restores the colour tags that the pipe does not carry, and converts frames to the encoder's format. Returns pairs
/// like [`Encoder::build_options`]: older ffmpeg versions read tags from options, newer ones from frames.
pub(super) fn build_encoder_filter_options(
    source: &VideoInfo,
    encoder: &Encoder,
    frame_format: FrameFormat,
) -> Vec<(&'static str, String)> {
    let (colour, range) = (&source.colour, source.colour.range_name());
    let mut matrix =
        (colour.writes_matrix_tag || encoder.required_matrix.is_some()).then_some(colour.matrix_name.as_str());
    let (mut filter, mut options) = (format!("setparams=range={range}"), Vec::new());
    filter.extend(source.field_mode.map(|mode| format!(":field_mode={mode}")));
    filter.extend(matrix.map(|name| format!(":colorspace={name}")));
    for (name, value) in [("color_primaries", &colour.primaries), ("color_trc", &colour.transfer)] {
        let Some(value) = value.as_deref() else { continue };
        filter += &format!(":{name}={value}");
        let value = match (name, value) {
            ("color_trc", "bt470m") => "gamma22",
            ("color_trc", "bt470bg") => "gamma28",
            _ => value,
        };
        options.push((name, value.to_owned()));
    }
    if let Some(tick_rate) = encoder.tick_rate {
        // Timestamps that round to the same tick are separated, because the encoder requires unique ones.
        filter += &format!(",settb={},setpts='if(N,max(PTS,PREV_OUTPTS+1),PTS)'", tick_rate.format_time_base());
    }
    if encoder.pads_to_even_size {
        let format = FrameFormat { chroma_subsampling: [2, 2], ..frame_format }.pixel_format();
        filter += &format!(",{PAD_TO_EVEN_FILTER},scale=in_range={range}:out_range={range}:interl=-1,format={format}");
    }
    if let Some(required_matrix) = encoder.required_matrix {
        filter += ",scale=out_color_matrix=bt601:out_range=pc:flags=accurate_rnd+full_chroma_int";
        matrix = Some(required_matrix);
    }
    options.push(("color_range", if encoder.required_matrix.is_some() { "pc" } else { range }.to_owned()));
    options.extend(matrix.map(|name| ("colorspace", name.to_owned())));
    let chroma_location =
        source.video.chroma_location.clone().filter(|chroma_location| chroma_location != "unspecified");
    options.extend(chroma_location.map(|chroma_location| ("chroma_sample_location", chroma_location)));
    options.push(("filter", filter));
    options
}
