//! Spherical and stereo data, XMP and camera tags.

use serde_json::Value;

use crate::support::*;

const VIDEO_INPUT: &str = "-f lavfi -i testsrc2=s=64x32:d=0.2";
const XMP: &[u8] = b"<x:xmpmeta xmlns:x='adobe:ns:meta/'>Ridge</x:xmpmeta>";
const XMP_UUID: u128 = 0xBE7A_CFCB_97A9_42E8_9C71_9994_91E3_AFAC;
const SPHERICAL_V1_UUID: u128 = 0xFFCC_8263_F855_4A93_8814_587A_0252_1FDD;

fn find_bytes(bytes: &[u8], pattern: &[u8]) -> Option<usize> {
    bytes.windows(pattern.len()).rposition(|window| window == pattern)
}

fn encode_box(id: &[u8], body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 8).to_be_bytes(), id, body].concat()
}

fn encode_uuid_box(uuid: u128, body: &[u8]) -> Vec<u8> {
    encode_box(b"uuid", &[&uuid.to_be_bytes(), body].concat())
}

/// Writes `in.mp4`, with `boxes` appended to the last of the nested `parents`.
fn create_mp4_with_boxes(directory: &TestDirectory, parents: &str, boxes: &[u8]) {
    directory.run_ffmpeg(&format!("{VIDEO_INPUT} in.mp4"));
    directory.write("in.mp4", append_boxes(directory.read("in.mp4"), parents, boxes));
}

/// Returns the MP4 or MOV `bytes` with `boxes` appended to the last of the nested `parents`.
pub fn append_boxes(mut bytes: Vec<u8>, parents: &str, boxes: &[u8]) -> Vec<u8> {
    let mut end = bytes.len();
    // `moov` is the last box, so no sample moves.
    for parent in parents.split_whitespace() {
        let start = find_bytes(&bytes, parent.as_bytes()).unwrap() - 4;
        let size = u32::from_be_bytes(*bytes[start..].first_chunk().unwrap());
        bytes[start..start + 4].copy_from_slice(&(size + boxes.len() as u32).to_be_bytes());
        end = start + size as usize;
    }
    [&bytes[..end], boxes, &bytes[end..]].concat()
}

fn dehaze_without_warnings(directory: &TestDirectory, input: &str, output: &str) {
    let report = directory.dehaze_with_defaults(input, output).unwrap();
    assert_eq!((report.frames, report.warnings), (5, vec![]), "{input} to {output}");
}

fn probe_side_data(directory: &TestDirectory, name: &str, field: &str) -> Value {
    let stream = directory.probe_video_stream(name);
    stream["side_data_list"].as_array().unwrap().iter().find(|data| !data[field].is_null()).unwrap().clone()
}

#[test]
fn spherical_v2_and_stereo_data_survive_mp4_and_matroska() {
    let directory = TestDirectory::new();
    let pose = [0, 90 << 16, -10 << 16, 0].map(i32::to_be_bytes);
    let projection = [encode_box(b"prhd", pose.as_flattened()), encode_box(b"equi", &[0; 20])].concat();
    let spherical = [encode_box(b"svhd", &[0; 5]), encode_box(b"proj", &projection)].concat();
    let boxes = [encode_box(b"st3d", &[0, 0, 0, 0, 1]), encode_box(b"sv3d", &spherical)].concat();
    create_mp4_with_boxes(&directory, "moov trak mdia minf stbl stsd avc1", &boxes);
    let probe_layout = |name| ["yaw", "inverted"].map(|field| probe_side_data(&directory, name, field));
    let expected = probe_layout("in.mp4");
    assert!(expected[0]["yaw"] == 90 && expected[1]["type"] == "top and bottom", "{expected:?}");
    for [input, output] in ["in.mp4", "1.mp4", "2.mkv", "3.webm", "4.mov"].array_windows() {
        dehaze_without_warnings(&directory, input, output);
        assert_eq!(probe_layout(output), expected, "{output}");
        assert!(directory.probe_video_stream(output)["tags"]["title"].is_null(), "{output}");
    }
    let warnings = directory.dehaze_with_defaults("in.mp4", "out.avi").unwrap().warnings;
    assert_eq!(warnings, ["metadata is dropped from the .avi output: the spherical projection, the stereo layout"]);
}

#[test]
fn spherical_v1_box_is_copied_or_converted() {
    let directory = TestDirectory::new();
    let fields = [
        ("Spherical", "true"),
        ("Stitched", "true"),
        ("StitchingSoftware", "test"),
        ("ProjectionType", "equirectangular"),
    ];
    let xml = fields.map(|(name, value)| format!("<GSpherical:{name}>{value}</GSpherical:{name}>")).concat();
    let spherical = encode_uuid_box(SPHERICAL_V1_UUID, xml.as_bytes());
    create_mp4_with_boxes(&directory, "moov trak", &spherical);
    for output in ["out.mp4", "out.mkv"] {
        dehaze_without_warnings(&directory, "in.mp4", output);
        assert_eq!(probe_side_data(&directory, output, "yaw")["projection"], "equirectangular", "{output}");
    }
    assert!(find_bytes(&directory.read("out.mp4"), &spherical).is_some());
}

#[test]
fn h264_frame_packing_becomes_container_stereo_layout() {
    let directory = TestDirectory::new();
    directory.run_ffmpeg(&format!("{VIDEO_INPUT} -x264-params frame-packing=3 in.mp4"));
    dehaze_without_warnings(&directory, "in.mp4", "out.mp4");
    assert_eq!(probe_side_data(&directory, "out.mp4", "inverted")["type"], "side by side");
}

#[test]
fn xmp_is_copied_or_reported() {
    let directory = TestDirectory::new();
    let xmp_box = encode_uuid_box(XMP_UUID, XMP);
    create_mp4_with_boxes(&directory, "", &xmp_box);
    for [input, output] in ["in.mp4", "1.avi", "2.mp4"].array_windows() {
        dehaze_without_warnings(&directory, input, output);
    }
    assert!(directory.read("2.mp4").ends_with(&xmp_box));
    let warnings = directory.dehaze_with_defaults("in.mp4", "out.mkv").unwrap().warnings;
    assert_eq!(warnings, ["metadata is dropped from the .mkv output: XMP"]);
}

#[test]
fn user_data_is_copied_without_changing_frames() {
    let directory = TestDirectory::new();
    create_mp4_with_boxes(&directory, "", &[]);
    dehaze_without_warnings(&directory, "in.mp4", "control.mp4");
    let firmware = encode_box(b"FIRM", b"1.2.3");
    create_mp4_with_boxes(&directory, "moov udta", &firmware);
    dehaze_without_warnings(&directory, "in.mp4", "out.mp4");
    assert!(find_bytes(&directory.read("out.mp4"), &firmware).is_some());
    assert!(directory.decode_samples("out.mp4", "yuv420p") == directory.decode_samples("control.mp4", "yuv420p"));
}

#[test]
fn make_model_and_capture_date_are_copied_or_reported() {
    let directory = TestDirectory::new();
    let tags = [("make", "Acmé"), ("model", "X1"), ("creation_time", "2020-01-02T03:04:05.000000Z")];
    let options = tags.map(|(name, value)| format!("-metadata {name}={value}")).join(" ");
    for input in ["in.mov", "in.mkv"] {
        directory.run_ffmpeg(&format!("{VIDEO_INPUT} {options} {input}"));
        dehaze_without_warnings(&directory, input, "out.mp4");
        let report = directory.probe_json("out.mp4", "-show_format");
        tags.iter().for_each(|(name, value)| assert_eq!(report["format"]["tags"][name], *value, "{input}"));
    }
    let warnings = directory.dehaze_with_defaults("in.mov", "out.ts").unwrap().warnings;
    assert!(tags.iter().all(|(name, _)| warnings[0].contains(name)), "{warnings:?}");
}

#[test]
fn avi_capture_date_is_copied() {
    let directory = TestDirectory::new();
    directory.run_ffmpeg(&format!("{VIDEO_INPUT} in.avi"));
    // The date replaces the placeholder for OpenDML, a `JUNK` chunk in the header list.
    let (mut bytes, date) = (directory.read("in.avi"), b"IDIT\x1a\0\0\0Thu Jan 02 03:04:05 2020\n\0JUNK\xe2\0\0\0");
    let start = find_bytes(&bytes, b"JUNK\x04\x01\0\0odml").unwrap();
    bytes[start..][..date.len()].copy_from_slice(date);
    directory.write("in.avi", bytes);
    dehaze_without_warnings(&directory, "in.avi", "out.avi");
    assert_eq!(directory.probe_csv("out.avi", "format_tags=creation_time"), "2020-01-02 03:04:05");
    assert_eq!(directory.probe_timestamps("out.avi", "v").len(), 5);
}

#[test]
fn webm_alpha_is_dropped_with_warning() {
    let directory = TestDirectory::new();
    directory.run_ffmpeg(&format!("{VIDEO_INPUT} -pix_fmt yuva420p -deadline realtime in.webm"));
    assert_eq!(
        directory.dehaze_with_defaults("in.webm", "out.webm").unwrap().warnings,
        ["the alpha channel is dropped"]
    );
}

#[test]
fn dropped_closed_captions_are_reported() {
    /// ATSC A/53 user data that holds one CEA-608 byte pair.
    const CAPTIONS: &[u8] = b"GA94\x03\x41\xff\xfc\x94\x20\xff";
    let directory = TestDirectory::new();
    let sei_message = [b"\0\0\x01\x06\x04\x0e\xb5\x00\x31", CAPTIONS, b"\x80"].concat();
    let user_data = [b"\0\0\x01\xb2", CAPTIONS].concat();
    for (input, slice_start_code, captions) in
        [("in.h264", b"\0\0\x01\x65", sei_message), ("in.m2v", b"\0\0\x01\x01", user_data)]
    {
        directory.run_ffmpeg(&format!("{VIDEO_INPUT} -bf 0 -threads 1 {input}"));
        let bytes = directory.read(input);
        let offset = bytes.array_windows().position(|window| window == slice_start_code).unwrap();
        directory.write(input, [&bytes[..offset], &captions, &bytes[offset..]].concat());
        let warnings = directory.dehaze_with_defaults(input, &format!("{input}.mp4")).unwrap().warnings;
        assert_eq!(warnings, ["metadata is dropped from the .mp4 output: closed captions"], "{input}");
    }
}

#[test]
fn dv_recording_date_is_kept_or_reported() {
    let directory = TestDirectory::new();
    let source = "-f lavfi -i testsrc2=s=720x576:r=25:d=0.08 -pix_fmt yuv420p";
    directory.run_ffmpeg(&format!("{source} undated.dv"));
    directory.run_ffmpeg(&format!("{source} -metadata creation_time=2003-07-14T18:05:09Z in.dv"));
    directory.run_ffmpeg("-i in.dv -c copy -map_metadata -1 in.avi");
    for (input, output) in [("in.dv", "out.mp4"), ("in.avi", "out.avi")] {
        let warnings = directory.dehaze_with_defaults(input, output).unwrap().warnings.join("; ");
        assert!(!warnings.contains("date"), "{warnings}");
        assert_eq!(directory.probe_csv(output, "format_tags=date"), "2003-07-14T18:05:09", "{input}");
    }
    assert_eq!(directory.probe_csv("out.mp4", "format_tags=creation_time"), "2003-07-14T18:05:09.000000Z");
    let warnings = directory.dehaze_with_defaults("in.dv", "out.ts").unwrap().warnings;
    assert!(warnings[0].contains("tag \"date\""), "{warnings:?}");
    directory.dehaze_with_defaults("undated.dv", "undated.mp4").unwrap();
    assert_eq!(directory.probe_csv("undated.mp4", "format_tags=date,creation_time"), "");
}
