//! HLG and PQ video: tags, static metadata, Dolby Vision, midtones and highlights.

use serde_json::Value;
use tnet_engine::infer::Options;
use tnet_engine::infer::video::ClipOptions;

use crate::common::CommandOutput;
use crate::metadata::append_boxes;
use crate::support::*;

const TRANSFERS: [&str; 2] = ["arib-std-b67", "smpte2084"];
const HDR10_PARAMETERS: &str = "-x265-params log-level=error:max-cll=1234,321:\
    master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)";
const WIDTH: usize = 64;

fn get_tag_options(transfer: &str) -> String {
    format!("-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc -color_range tv")
}

/// Returns ffmpeg options for three grey frames whose 10-bit luma is the `geq` expression `luma`.
fn get_grey_options(luma: &str, transfer: &str) -> String {
    let tags = format!("setparams=color_trc={transfer}:color_primaries=bt2020:colorspace=bt2020nc");
    let source = format!("color=s={WIDTH}x96:r=10:d=0.3,format=yuv420p10le,geq=lum='{luma}':cb=512:cr=512,{tags}");
    format!("-f lavfi -i {source} {}", get_tag_options(transfer))
}

fn decode_codes(directory: &TestDirectory, name: &str) -> Vec<f64> {
    let bytes = directory.decode_samples(name, "yuv420p10le");
    bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair).into()).collect()
}

/// Returns the static metadata's fields as numbers, from the bitstream or else from the container.
fn probe_static_metadata(directory: &TestDirectory, name: &str, is_in_bitstream: bool) -> Vec<f64> {
    let owner = match is_in_bitstream {
        true => directory.probe_json(name, "-show_frames -read_intervals %+#1")["frames"][0].take(),
        false => directory.probe_video_stream(name),
    };
    let parse_number = |value: &Value| match value.as_str().and_then(|text| text.split_once('/')) {
        Some((numerator, denominator)) => Some(numerator.parse::<f64>().ok()? / denominator.parse::<f64>().ok()?),
        None => value.as_f64(),
    };
    let side_data = owner["side_data_list"].as_array().into_iter().flatten();
    let fields = "red_x red_y green_x green_y blue_x blue_y white_point_x white_point_y max_luminance min_luminance \
        max_content max_average";
    fields.split(' ').filter_map(|field| side_data.clone().find_map(|data| parse_number(&data[field]))).collect()
}

#[test]
fn midtones_match_sdr_result_converted_by_zimg() {
    // Colours whose result is below the tone curve's knee.
    let scene = "color=s=96x48:r=10:d=0.3,format=gbrp,geq=r=140+50*sin(X/19):g=150+40*sin(Y/15):b=160+35*cos((X+Y)/23)";
    let (directory, model) = (TestDirectory::new(), create_linear_model(1.4, -0.3, 0.0));
    let dehazer = create_dehazer(&model, Options::default());
    let to_pq = "zscale=tin=bt709:pin=bt709:t=smpte2084:p=bt2020:m=bt2020nc:r=tv:npl=203,format=yuv420p10le";
    let apply_model = "lutrgb=r=1.4*val-76:g=1.4*val-76:b=1.4*val-76,format=gbrp,";
    for (name, filter) in [("in", ""), ("expected", apply_model)] {
        let tags = get_tag_options("smpte2084");
        directory.run_ffmpeg(&format!("-f lavfi -i {scene} -vf {filter}{to_pq} {tags} -c:v ffv1 {name}.mkv"));
    }
    directory.dehaze(&dehazer, "in.mkv", "out.mkv", &create_lossless_options()).unwrap();
    let [input, output, expected] = ["in.mkv", "out.mkv", "expected.mkv"].map(|name| decode_codes(&directory, name));
    let [before, after] =
        [input, output].map(|codes| compute_mean(codes.iter().zip(&expected).map(|(a, b)| (a - b).abs())));
    assert!(before > 5.0 && after < 1.0, "the mean error went from {before} to {after} codes");
}

#[test]
fn highlights_are_kept_and_gradient_stays_increasing() {
    let directory = TestDirectory::new();
    for transfer in TRANSFERS {
        // Two rows rise to the peak, above a hazy midtone.
        let luma = r"if(between(Y,20,21),436+8*X,500+X/4)";
        directory.run_ffmpeg(&format!("{} -c:v ffv1 in.mkv", get_grey_options(luma, transfer)));
        let input = decode_codes(&directory, "in.mkv");
        for strength in [0.0, 1.0] {
            let dehazer = create_dehazer(&create_default_model(), Options { strength, ..Options::default() });
            directory.dehaze(&dehazer, "in.mkv", "out.mkv", &create_lossless_options()).unwrap();
            let output = decode_codes(&directory, "out.mkv");
            assert_eq!(output == input, strength == 0.0, "{transfer}");
            let [before, after] = [&input, &output].map(|codes| &codes[20 * WIDTH..][..WIDTH]);
            assert!(after.is_sorted_by(|left, right| left < right), "{transfer}: {after:?}");
            assert_eq!(after[WIDTH - 4..], before[WIDTH - 4..], "{transfer}");
        }
    }
}

#[test]
fn sky_above_reference_white_is_dehazed() {
    let directory = TestDirectory::new();
    // From 200 to 600 cd/m². At a fixed exposure the tone curve would compress all of it.
    directory.run_ffmpeg(&format!("{} -c:v ffv1 in.mkv", get_grey_options("720+2.5*X", "arib-std-b67")));
    let dehazer = create_dehazer(&create_default_model(), Options::default());
    directory.dehaze(&dehazer, "in.mkv", "out.mkv", &create_lossless_options()).unwrap();
    let [before, after] =
        ["in.mkv", "out.mkv"].map(|name| decode_codes(&directory, name)).map(|codes| codes[WIDTH / 2] - codes[0]);
    assert!(after > 1.3 * before, "the contrast went from {before} to {after} codes");
}

#[test]
fn tags_depth_and_static_metadata_are_kept() {
    let (directory, dehazer) = (TestDirectory::new(), create_dehazer(&create_default_model(), Options::default()));
    directory.run_ffmpeg(&format!("{} -c:v libx265 {HDR10_PARAMETERS} in.mp4", get_grey_options("400+X", "smpte2084")));
    let expected = probe_static_metadata(&directory, "in.mp4", true);
    assert_eq!(expected.len(), 12);
    let probe_tags =
        |name| directory.probe_csv(name, "stream=pix_fmt,color_range,color_space,color_transfer,color_primaries");
    let cases = [
        // input, output, options, whether the bitstream stores the metadata
        ("in.mp4", "1.mp4", ClipOptions::default(), true),
        ("1.mp4", "2.webm", ClipOptions::default(), false),
        ("2.webm", "3.mp4", create_encoder_options("libvpx-vp9"), false),
        ("3.mp4", "4.ts", ClipOptions::default(), true),
    ];
    for (input, output, options, is_in_bitstream) in cases {
        assert_eq!(directory.dehaze(&dehazer, input, output, &options).unwrap().warnings, [""; 0], "{output}");
        assert!(probe_tags(output).starts_with(&probe_tags("in.mp4")), "{output}: {}", probe_tags(output));
        let actual = probe_static_metadata(&directory, output, is_in_bitstream);
        assert_eq!(actual.len(), expected.len(), "{output}");
        assert!(find_max_abs(actual.iter().zip(&expected).map(|(a, b)| a - b)) < 1e-5, "{output}: {actual:?}");
    }
    let warnings = directory.dehaze(&dehazer, "in.mp4", "out.avi", &create_lossless_options()).unwrap().warnings;
    assert!(warnings[0].contains("the mastering display, the content light level"), "{warnings:?}");
    create_default_model().save(&directory.path("model.safetensors")).unwrap();
    let command = directory.create_command("infer --device cpu --weights model.safetensors - -o stream.ts");
    CommandOutput::capture(command, &directory.read("4.ts")).assert_exit_code(0);
    assert_eq!(probe_tags("stream.ts"), probe_tags("4.ts"));
    assert_eq!(probe_static_metadata(&directory, "stream.ts", true), expected);
}

/// Writes `in.mov` as an iPhone does: rotated HEVC Main 10 in HLG, with `dvvC` and `amve` boxes.
fn create_dolby_vision_video(directory: &TestDirectory, profile: u8, compatibility_id: u8) -> Vec<u8> {
    let options = get_grey_options("400+4*X", "arib-std-b67");
    directory.run_ffmpeg(&format!("{options} -c:v libx265 -x265-params log-level=error -tag:v hvc1 in.mov"));
    let configuration = [&[1, 0, profile << 1, 4 << 3 | 0b101, compatibility_id << 4][..], &[0; 19]].concat();
    let viewing_environment = b"\0\0\0\x10amve\0\x2f\xe9\xa0\x3d\x13\x40\x42".to_vec();
    let boxes = [&b"\0\0\0\x20dvvC"[..], &configuration, &viewing_environment].concat();
    let mut bytes = append_boxes(directory.read("in.mov"), "moov trak mdia minf stbl stsd hvc1", &boxes);
    let matrix_offset = bytes.windows(4).rposition(|id| id == b"tkhd").unwrap() + 44;
    let quarter_turn = [0, 1 << 16, 0, -1 << 16, 0].map(i32::to_be_bytes);
    bytes[matrix_offset..][..20].copy_from_slice(quarter_turn.as_flattened());
    directory.write("in.mov", bytes);
    viewing_environment
}

#[test]
fn iphone_video_becomes_oriented_hlg_and_reports_dolby_vision() {
    let directory = TestDirectory::new();
    let viewing_environment = create_dolby_vision_video(&directory, 8, 4);
    let warnings = directory.dehaze_with_defaults("in.mov", "out.mov").unwrap().warnings;
    assert_eq!(warnings, ["metadata is dropped from the .mov output: Dolby Vision"]);
    let entries = "stream=profile,codec_tag_string,width,height,color_space,color_transfer,color_primaries";
    let properties = directory.probe_csv("out.mov", entries);
    assert_eq!(properties.trim_end_matches(','), "Main 10,hvc1,96,64,bt2020nc,arib-std-b67,bt2020");
    assert!(directory.read("out.mov").windows(viewing_environment.len()).any(|bytes| bytes == viewing_environment));
}

#[test]
fn dolby_vision_without_compatible_base_layer_is_rejected() {
    let directory = TestDirectory::new();
    create_dolby_vision_video(&directory, 5, 0);
    let message = directory.dehaze_with_defaults("in.mov", "out.mov").unwrap_err().to_string();
    assert!(message.contains("profile 5"), "{message}");
}
