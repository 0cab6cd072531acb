//! Colour range, matrix, bit depth, size and rotation, and agreement of output frames with the model.

use tnet_engine::infer::Options;
use tnet_engine::infer::video::ClipOptions;
use tnet_engine::media::video::Encoding;
use tnet_engine::model::Weights;

use crate::support::*;

/// ffmpeg input options for three frames of smooth, hazy colours.
fn get_scene_options(size: &str) -> String {
    let channels = "r=150+60*sin(X/19+N/9):g=160+50*sin(Y/15):b=170+50*cos((X+Y)/23)";
    format!("-f lavfi -i color=s={size}:r=10:d=0.3,format=gbrp,geq={channels}")
}

#[test]
fn default_encoding_preserves_colour_tags_and_colours() {
    let get_tag_options = |matrix: &str, range: &str| {
        let filter = format!("scale=out_color_matrix={matrix}:out_range={range}");
        format!(
            "-vf {filter},setparams=color_primaries=bt709:color_trc=bt709 -color_range {range} -colorspace {matrix}"
        )
    };
    let cases = [
        // size, input encoding options, output codec, output pixel format
        ("64x48", format!("{} -pix_fmt yuv420p", get_tag_options("bt709", "tv")), "h264", "yuv420p"),
        ("64x48", format!("{} -pix_fmt yuvj420p", get_tag_options("bt709", "pc")), "h264", "yuvj420p"),
        ("64x48", format!("{} -pix_fmt yuv444p", get_tag_options("smpte170m", "tv")), "h264", "yuv420p"),
        ("64x48", format!("{} -pix_fmt yuv420p10le", get_tag_options("bt709", "tv")), "hevc", "yuv420p10le"),
        ("64x48", "-c:v mjpeg -q:v 1 -pix_fmt yuvj422p".into(), "h264", "yuvj420p"),
    ];
    let directory = TestDirectory::new();
    for (size, encoding_options, codec, pixel_format) in cases {
        directory.run_ffmpeg(&format!("{} {encoding_options} in.mkv", get_scene_options(size)));
        directory.dehaze_with_defaults("in.mkv", "out.mp4").unwrap();
        let (before, after) = (directory.probe_video_stream("in.mkv"), directory.probe_video_stream("out.mp4"));
        assert_eq!([&after["codec_name"], &after["pix_fmt"]], [codec, pixel_format], "{encoding_options}");
        for tag in ["width", "height", "color_space", "color_primaries", "color_transfer"] {
            assert_eq!(after[tag], before[tag], "{encoding_options}: {tag}");
        }
        let error = compute_displayed_error(&directory, "in.mkv", "out.mp4");
        assert!(error < 3.0, "{encoding_options}: off by {error}");
    }
}

#[test]
fn odd_size_is_padded_unless_keep_chroma_is_set() {
    let (directory, dehazer) = (TestDirectory::new(), create_dehazer(&create_default_model(), Options::default()));
    let probe_geometry = |name| directory.probe_csv(name, "stream=width,height,sample_aspect_ratio,pix_fmt");
    let keep_chroma_options =
        ClipOptions { encoding: Encoding { keep_chroma: true, ..Encoding::default() }, ..Default::default() };
    let cases = [
        ("65x47", "-pix_fmt yuv420p", "65,47,1:1,yuv444p", "66,48,1:1,yuv420p"),
        ("64x47", "-c:v mjpeg -q:v 1 -pix_fmt yuvj420p", "64,47,1:1,yuvj444p", "64,48,1:1,yuvj420p"),
    ];
    for (size, encoding_options, kept, even) in cases {
        directory.run_ffmpeg(&format!("{} -c:v ffv1 {encoding_options} in.mkv", get_scene_options(size)));
        assert_eq!(directory.dehaze(&dehazer, "in.mkv", "kept.mp4", &keep_chroma_options).unwrap().warnings, [""; 0]);
        assert!(
            directory.dehaze_with_defaults("in.mkv", "even.mp4").unwrap().warnings[0].contains("padded by one pixel")
        );
        assert_eq!([probe_geometry("kept.mp4"), probe_geometry("even.mp4")], [kept, even]);
        let crop = format!("format=rgb24,crop={}:0:0", size.replace('x', ":"));
        directory.run_ffmpeg(&format!(
            "-i even.mp4 -sws_flags accurate_rnd+full_chroma_int -vf {crop} -c:v png cropped.mov"
        ));
        for result in ["kept.mp4", "cropped.mov"] {
            let error = compute_displayed_error(&directory, "in.mkv", result);
            assert!(error < 3.0, "{size}, {result}: off by {error}");
        }
        let min_sample = directory.decode_samples("even.mp4", "gray").into_iter().min();
        assert!(min_sample > Some(40), "{size}: a dark edge of {min_sample:?}");
    }
}

#[test]
fn grey_input_and_fixed_matrix_encoders_preserve_colours() {
    let (directory, dehazer) = (
        TestDirectory::new(),
        create_dehazer(&create_default_model(), Options { strength: 0.0, ..Options::default() }),
    );
    let bt709_options = "scale=out_color_matrix=bt709,format=yuv420p -colorspace bt709";
    let cases = [
        ("0x2a2a2a", "format=gray", "ffv1", 0.5),
        ("0x3060c0", bt709_options, "libx264rgb", 2.5),
        ("0x3060c0", bt709_options, "mjpeg", 2.5),
    ];
    for (colour, encoding_options, encoder, tolerance) in cases {
        directory.run_ffmpeg(&format!(
            "-f lavfi -i color={colour}:s=48x32:d=0.08,format=gbrp -vf {encoding_options} -c:v ffv1 in.mkv"
        ));
        directory.dehaze(&dehazer, "in.mkv", "out.mkv", &create_encoder_options(encoder)).unwrap();
        let (before, after) =
            (directory.decode_samples("in.mkv", "rgb24"), directory.decode_samples("out.mkv", "rgb24"));
        assert!(
            find_max_abs(compute_abs_differences(&after, &before)) < tolerance,
            "{encoder}: {:?} became {:?}",
            &before[..3],
            &after[..3]
        );
    }
}

#[test]
fn aspect_ratio_change_is_letterboxed() {
    let (directory, dehazer) = (
        TestDirectory::new(),
        create_dehazer(&create_default_model(), Options { strength: 0.0, ..Options::default() }),
    );
    let encode_segment = |size| directory.run_ffmpeg(&format!("-f lavfi -i color=white:r=10:d=0.2:s={size} -f h264 -"));
    // The last segment has another resolution, but the same display aspect ratio as the first.
    directory.write("in.h264", ["64x32", "48x48", "48x48,setsar=2"].map(encode_segment).concat());
    directory.dehaze(&dehazer, "in.h264", "out.mkv", &create_lossless_options()).unwrap();
    let frames = directory.decode_samples("out.mkv", "gray");
    let count_white_columns = |frame: &[u8]| frame.iter().filter(|&&sample| sample > 128).count() / 32;
    // ffmpeg 9 gives every frame the first sample aspect ratio. This filter pads with black if it detects another.
    let probe = "scale=16/sar:16:eval=frame,pad=16:16:eval=frame,format=gray";
    let detects_aspect_change =
        directory.run_ffmpeg(&format!("-i in.h264 -vf {probe} -f rawvideo -")).iter().any(|&sample| sample < 128);
    let last_width = if detects_aspect_change { 64 } else { 32 };
    assert_eq!(
        frames.chunks(64 * 32).map(count_white_columns).collect::<Vec<_>>(),
        [64, 64, 32, 32, last_width, last_width]
    );
}

#[test]
fn network_input_uses_tagged_colour_matrix() {
    // This model's output depends on blue minus red, which each matrix derives from chroma differently.
    let (directory, dehazer) =
        (TestDirectory::new(), create_dehazer(&create_linear_model(1.0, 0.0, 0.8), Options::default()));
    for matrix in ["bt709", "smpte170m"] {
        let source = "-f lavfi -i color=0x3040c0:s=48x32:d=0.08,format=gbrp";
        directory.run_ffmpeg(&format!(
            "{source} -vf scale=out_color_matrix={matrix},format=yuv444p -colorspace {matrix} in.mkv"
        ));
        directory.dehaze(&dehazer, "in.mkv", "out.mkv", &create_lossless_options()).unwrap();
        let (before, after) =
            (directory.decode_samples("in.mkv", "rgb24"), directory.decode_samples("out.mkv", "rgb24"));
        let offset = 0.8 * f64::from(before[2] - before[0]);
        let error = find_max_abs((0..2).map(|channel| f64::from(after[channel] - before[channel]) - offset));
        assert!(error < 1.5, "{matrix}: {:?} became {:?}", &before[..3], &after[..3]);
    }
}

#[test]
fn output_matches_model_for_every_working_size_and_input_format() {
    let without_working_size = Weights { working_size: None, ..create_default_model() };
    let cases = [
        ("downsampled", "67x45", "yuv420p", create_default_model(), false),
        ("no working size", "67x45", "yuv420p", without_working_size, false),
        ("full resolution", "64x48", "yuv422p", create_default_model(), true),
        ("from RGB", "64x48", "bgr0", create_default_model(), false),
        ("from grey", "64x48", "gray", create_default_model(), false),
        ("tiny frames", "3x2", "yuv444p", create_default_model(), false),
    ];
    let directory = TestDirectory::new();
    for (name, size, format, weights, full_resolution) in cases {
        directory.run_ffmpeg(&format!("{} -pix_fmt {format} -c:v ffv1 in.mkv", get_scene_options(size)));
        let dehazer = create_dehazer(&weights, Options { full_resolution, ..Options::default() });
        directory.dehaze(&dehazer, "in.mkv", "out.mkv", &create_lossless_options()).unwrap();
        let error = compute_displayed_error(&directory, "in.mkv", "out.mkv");
        assert!(error < 1.5, "{name}: off by {error}");
    }
}

#[test]
fn zero_strength_is_lossless() {
    let (directory, dehazer) = (
        TestDirectory::new(),
        create_dehazer(&create_default_model(), Options { strength: 0.0, ..Options::default() }),
    );
    // The last case has small frames, which start with bytes that NUT elides.
    let cases = [
        ("yuv420p10le", "65x33", "lum=random(0)*1023:cb=random(0)*1023"),
        ("yuv444p12le", "40x30", "lum=random(0)*4095:cb=random(0)*4095"),
        ("yuv420p", "8x8", "lum=eq(X\\,2)+Y*N:cb=128"),
    ];
    for (format, size, planes) in cases {
        directory
            .run_ffmpeg(&format!("-f lavfi -i color=s={size}:d=0.2,format={format},geq={planes} -c:v ffv1 in.mkv"));
        directory.dehaze(&dehazer, "in.mkv", "out.mkv", &create_lossless_options()).unwrap();
        assert!(directory.decode_samples("out.mkv", format) == directory.decode_samples("in.mkv", format), "{format}");
    }
}

#[test]
fn rotation_tag_is_applied_to_pixels() {
    let directory = TestDirectory::new();
    directory.run_ffmpeg(&format!("{} -vf setsar=4/3 -pix_fmt yuv420p flat.mp4", get_scene_options("64x48")));
    directory.run_ffmpeg(match directory.ffmpeg_has_option("-display_rotation") {
        true => "-display_rotation 90 -i flat.mp4 -c copy in.mp4",
        false => "-i flat.mp4 -c copy -metadata:s:v rotate=90 in.mp4",
    });
    let report = directory.dehaze_with_defaults("in.mp4", "out.mp4").unwrap();
    assert_eq!([report.width, report.height], [48, 64]);
    assert_eq!(directory.probe_video_stream("out.mp4")["sample_aspect_ratio"], "3:4");
    assert!(compute_displayed_error(&directory, "in.mp4", "out.mp4") < 3.0);
}

#[test]
fn interlaced_video_keeps_field_order() {
    let directory = TestDirectory::new();
    directory
        .run_ffmpeg(&format!("{} -vf setfield=bff -flags +ildct -pix_fmt yuv420p in.mp4", get_scene_options("64x48")));
    directory.dehaze_with_defaults("in.mp4", "out.mp4").unwrap();
    let frame = &directory.probe_json("out.mp4", "-show_entries frame=interlaced_frame,top_field_first")["frames"][0];
    assert_eq!([&frame["interlaced_frame"], &frame["top_field_first"]], [1, 0]);
}

#[test]
fn bit_depth_reduction_is_rejected() {
    let (directory, dehazer) = (TestDirectory::new(), create_dehazer(&create_default_model(), Options::default()));
    directory.run_ffmpeg(&format!("{} -pix_fmt yuv420p10le in.mp4", get_scene_options("32x32")));
    let error = directory.dehaze(&dehazer, "in.mp4", "out.mp4", &create_encoder_options("mpeg4")).unwrap_err();
    assert!(error.to_string().contains("10 bits"), "{error}");
}

#[test]
fn keep_brightness_clips_no_fine_highlight() {
    let directory = TestDirectory::new();
    let planes = "lum=if(mod(X\\,8)\\,80\\,200):cb=128:cr=128";
    directory.run_ffmpeg(&format!("-f lavfi -i color=s=192x96:d=0.2,format=yuv420p,geq={planes} -c:v ffv1 in.mkv"));
    let dehazer = create_dehazer(&create_default_model(), Options { keep_brightness: true, ..Options::default() });
    directory.dehaze(&dehazer, "in.mkv", "out.mkv", &create_lossless_options()).unwrap();
    let max_luma = directory.decode_samples("out.mkv", "yuv420p").into_iter().max().unwrap();
    assert!((200..235).contains(&max_luma), "{max_luma}");
}

#[test]
fn keep_brightness_restores_mean_luma_and_keeps_added_contrast() {
    let directory = TestDirectory::new();
    directory.run_ffmpeg(&format!("{} -pix_fmt yuv420p -c:v ffv1 in.mkv", get_scene_options("64x48")));
    let measure_luma = |name| {
        let luma = directory.decode_samples(name, "gray").into_iter().map(f64::from);
        let mean = compute_mean(luma.clone());
        (mean, compute_mean(luma.map(|value| (value - mean).abs())))
    };
    let (hazy_mean, hazy_deviation) = measure_luma("in.mkv");
    for (strength, keep_brightness) in [(1.0, false), (1.0, true), (1.5, true)] {
        let dehazer =
            create_dehazer(&create_default_model(), Options { strength, keep_brightness, ..Options::default() });
        directory.dehaze(&dehazer, "in.mkv", "out.mkv", &create_lossless_options()).unwrap();
        let (mean, deviation) = measure_luma("out.mkv");
        assert_eq!((mean - hazy_mean).abs() < 0.5, keep_brightness, "strength {strength}: {hazy_mean} became {mean}");
        assert!(deviation > 1.2 * hazy_deviation, "strength {strength}: {hazy_deviation} became {deviation}");
    }
}
