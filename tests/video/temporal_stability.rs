//! Tests for flicker, ghosting and state leakage across scene cuts, with a model that is very sensitive to tint.

use tnet_engine::infer::Options;
use tnet_engine::infer::video::ClipOptions;
use tnet_engine::model::Weights;

use crate::common::CommandOutput;
use crate::support::*;

const WIDTH: usize = 96;
const HEIGHT: usize = 48;
/// Half of an 8-bit full-range level, in limited-range luma levels.
const MAX_FLICKER: f64 = 0.5 * 219.0 / 255.0;
const NOISE: &str = "(random(0)-0.5)*12";

fn create_sensitive_model() -> Weights {
    create_linear_model(1.0, 0.0, 4.0)
}

fn create_unsmoothed_options() -> ClipOptions {
    ClipOptions { smoothing: 0.0, every_frame: true, ..create_lossless_options() }
}

/// The luma plane of each frame.
type LumaFrames = Vec<Vec<u8>>;

struct TestVideo(TestDirectory);

impl TestVideo {
    /// Generates 30 fps video. `luma` and `cb` are `geq` expressions of the coordinates `X`, `Y` and the frame index
    /// `N`.
    fn new(frames: usize, luma: &str, cb: &str) -> Self {
        let (directory, source) = (TestDirectory::new(), format!("color=s={WIDTH}x{HEIGHT}:r=30,format=yuv420p"));
        let planes = format!("geq=lum='{luma}+0.5':cb='{cb}+0.5':cr=128");
        // Use one thread, so that `random` is deterministic.
        directory.run_ffmpeg(&format!(
            "-filter_threads 1 -f lavfi -i {source} -vf {planes} -frames {frames} -c:v ffv1 in.mkv"
        ));
        Self(directory)
    }

    fn decode_luma(&self, name: &str) -> LumaFrames {
        let samples = self.0.decode_samples(name, "yuv420p");
        samples.chunks(WIDTH * HEIGHT * 3 / 2).map(|frame| frame[..WIDTH * HEIGHT].to_vec()).collect()
    }

    fn dehaze_luma(&self, weights: &Weights, options: &ClipOptions) -> LumaFrames {
        self.0.dehaze(&create_dehazer(weights, Options::default()), "in.mkv", "out.mkv", options).unwrap();
        self.decode_luma("out.mkv")
    }

    /// Returns the results of the sensitive model with default options: for a file, and for a stream.
    fn dehaze_file_and_stream(&self) -> [(&'static str, LumaFrames); 2] {
        create_sensitive_model().save(&self.0.path("model.safetensors")).unwrap();
        let command = self.0.create_command("infer --device cpu --weights model.safetensors - -o out.y4m");
        CommandOutput::capture(command, &self.0.run_ffmpeg("-i in.mkv -f yuv4mpegpipe -")).assert_exit_code(0);
        let file_result = self.dehaze_luma(&create_sensitive_model(), &create_lossless_options());
        [("file", file_result), ("stream", self.decode_luma("out.y4m"))]
    }
}

fn compute_frame_means(frames: &LumaFrames) -> Vec<f64> {
    frames.iter().map(|frame| compute_mean(frame.iter().map(|&code| f64::from(code)))).collect()
}

fn find_max_step(values: &[f64]) -> f64 {
    find_max_abs(values.windows(2).map(|pair| pair[1] - pair[0]))
}

#[test]
fn static_scene_with_sensor_noise_does_not_flicker() {
    let video = TestVideo::new(45, &format!("120+30*sin(X/9)*cos(Y/7)+{NOISE}"), &format!("128+{NOISE}"));
    let [_, (_, stream_result)] = video.dehaze_file_and_stream();
    let stream_flicker = find_max_step(&compute_frame_means(&stream_result));
    assert!(stream_flicker < MAX_FLICKER, "stream: {stream_flicker}");
    let without_working_size = Weights { working_size: None, ..create_sensitive_model() };
    let every_frame = ClipOptions { every_frame: true, ..create_lossless_options() };
    let cases = [
        ("default", create_sensitive_model(), create_lossless_options()),
        ("every frame", create_sensitive_model(), every_frame),
        ("no working size", without_working_size, create_lossless_options()),
    ];
    for (name, weights, options) in cases {
        let flicker = find_max_step(&compute_frame_means(&video.dehaze_luma(&weights, &options)));
        assert!(flicker < MAX_FLICKER, "{name}: {flicker}");
        let unsmoothed_flicker = find_max_step(&compute_frame_means(
            &video.dehaze_luma(&weights, &ClipOptions { smoothing: 0.0, ..options }),
        ));
        assert!(
            unsmoothed_flicker > MAX_FLICKER,
            "{name}: only {unsmoothed_flicker} without smoothing, so the test is not sensitive enough"
        );
    }
}

#[test]
fn pan_has_no_flicker_and_no_correction_lag() {
    // The frame spans whole periods, so the true mean is constant. Tint follows luma, so the correction varies
    // spatially.
    let luma = format!("120+30*sin((X+2*N)*PI/24)*cos(Y*PI/48)+{NOISE}");
    let video = TestVideo::new(45, &luma, &format!("128+3*sin((X+N)*PI/12)*cos(Y*PI/24)+{NOISE}"));
    let (hazy, unsmoothed) = (
        video.decode_luma("in.mkv").concat(),
        video.dehaze_luma(&create_sensitive_model(), &create_unsmoothed_options()),
    );
    let unsmoothed_flicker = find_max_step(&compute_frame_means(&unsmoothed));
    assert!(unsmoothed_flicker > 2.0 * MAX_FLICKER, "only {unsmoothed_flicker} without smoothing");
    for (name, smoothed) in video.dehaze_file_and_stream() {
        let flicker = find_max_step(&compute_frame_means(&smoothed));
        assert!(flicker < MAX_FLICKER, "{name}: {flicker}");
        // Measure the fraction of each frame's unsmoothed correction that remains after smoothing.
        let [smoothed, unsmoothed] = [&smoothed, &unsmoothed].map(|frames| -> Vec<_> {
            frames.concat().iter().zip(&hazy).map(|(&after, &before)| f64::from(after) - f64::from(before)).collect()
        });
        let retained_fraction = compute_mean(smoothed.iter().zip(&unsmoothed).map(|(a, b)| a * b))
            / compute_mean(unsmoothed.iter().map(|value| value * value));
        assert!((0.85..1.1).contains(&retained_fraction), "{name}: {retained_fraction}");
    }
}

#[test]
fn moving_object_leaves_no_ghosting() {
    // A dark 16x16 square, whose tint gives it a correction that the background does not get.
    for speed in [2, 6] {
        let inside = format!("between(X/SW-{speed}*N,0,15)*between(Y/SH,16,31)");
        let video = TestVideo::new(80 / speed, &format!("150-70*{inside}"), &format!("128+6*{inside}"));
        let (smoothed, unsmoothed) = (
            video.dehaze_luma(&create_sensitive_model(), &create_lossless_options()),
            video.dehaze_luma(&create_sensitive_model(), &create_unsmoothed_options()),
        );
        for (frame, (smoothed, unsmoothed)) in smoothed.iter().zip(&unsmoothed).enumerate().skip(1) {
            let (left, row) = (speed * frame, 24 * WIDTH);
            assert!(smoothed[row + left + 8] > 80 + 30, "speed {speed}, frame {frame}: the square is not corrected");
            // Exclude the pixel next to the square, which shares an affine map cell with it.
            let trailing_range = row..row + left - 1;
            let ghosting_error =
                find_max_abs(compute_abs_differences(&smoothed[trailing_range.clone()], &unsmoothed[trailing_range]));
            assert!(ghosting_error <= 2.0, "speed {speed}, frame {frame}: ghosting error {ghosting_error}");
        }
    }
}

#[test]
fn smoothing_does_not_cross_scene_cut() {
    // Two scenes of equal brightness, which the model corrects in opposite directions. No keyframe is due at the cut.
    let video = TestVideo::new(20, "150+20*if(lt(N,10),sin(X/9),cos(Y/7))", "128+if(lt(N,10),3,-3)");
    let unsmoothed = video.dehaze_luma(&create_sensitive_model(), &create_unsmoothed_options());
    assert!(find_max_step(&compute_frame_means(&unsmoothed)) > 30.0);
    for (name, smoothed) in video.dehaze_file_and_stream() {
        assert!(find_max_abs(compute_abs_differences(&smoothed.concat(), &unsmoothed.concat())) <= 1.0, "{name}");
    }
}
