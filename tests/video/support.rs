//! Models with a known effect, and helpers that generate, dehaze and inspect small videos.

use std::process::Command;
use std::sync::atomic::AtomicBool;

use serde_json::Value;
use tnet_engine::Result;
use tnet_engine::infer::video::{ClipOptions, ClipReport};
use tnet_engine::infer::{Dehazer, Options};
use tnet_engine::media::video::{ClipFiles, Encoding};
use tnet_engine::model::{Bottleneck, Initialisation, Variant, Weights};

pub use crate::common::{TestDirectory, create_dehazer};

/// T-Net weights that compute `gain * value + offset + tint_gain * (blue - red)` in every channel.
pub fn create_linear_model(gain: f32, offset: f32, tint_gain: f32) -> Weights {
    let variant = Variant { levels: 1, trunk_pairs: 1, bottleneck: Bottleneck::Rdb, ..Variant::default() };
    let mut weights =
        Weights { stages: Some(1), working_size: Some(24), ..Weights::initialise(variant, Initialisation::Uniform, 0) };
    let tnet = weights.build_architecture().unwrap();
    let range = |name: &str| tnet.layout().find(name).unwrap().param.range();
    let centre_tap = |name: &str, index: usize| range(name).start + 9 * index + 4;
    let values = &mut weights.values;
    values.fill(0.0);
    values[range("coefficient")].fill(1.0);
    // The network's input is `2 * value - 1`.
    values[range("conv_out.bias")].fill(gain / 2.0 + offset);
    for colour in 0..3 {
        values[centre_tap("conv_in.weight", 6 * colour + 3 + colour)] = 1.0;
        for (feature, weight) in [(colour, gain), (2, tint_gain), (0, -tint_gain)] {
            values[centre_tap("conv_out.weight", 16 * colour + feature)] += weight / 2.0;
        }
    }
    weights
}

/// A model that removes haze of a known, uniform density.
pub fn create_default_model() -> Weights {
    create_linear_model(1.4, -0.3, 0.0)
}

pub fn create_encoder_options(name: &str) -> ClipOptions {
    ClipOptions { encoding: Encoding { encoder: Some(name.into()), ..Encoding::default() }, ..ClipOptions::default() }
}

pub fn create_lossless_options() -> ClipOptions {
    create_encoder_options("ffv1")
}

impl TestDirectory {
    /// Runs `program` in this directory and returns its standard output. `arguments` is split at whitespace.
    fn run_tool(&self, program: &str, arguments: &str) -> Vec<u8> {
        let mut command = Command::new(program);
        command.current_dir(self.root()).args(["-v", "error"]).args(arguments.split_whitespace());
        let output = command.output().expect("the video tests need ffmpeg and ffprobe");
        assert!(output.status.success(), "{program} {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    pub fn run_ffmpeg(&self, arguments: &str) -> Vec<u8> {
        self.run_tool("ffmpeg", &format!("-nostdin -y {arguments}"))
    }

    /// Whether ffmpeg's help lists option `name`, which distinguishes its versions.
    pub fn ffmpeg_has_option(&self, name: &str) -> bool {
        String::from_utf8_lossy(&self.run_ffmpeg("-h long")).contains(name)
    }

    /// The option that prevents ffmpeg from duplicating or dropping frames.
    pub fn get_passthrough_option(&self) -> &'static str {
        static OPTION: std::sync::OnceLock<&str> = std::sync::OnceLock::new();
        OPTION.get_or_init(|| {
            if self.ffmpeg_has_option("-fps_mode") { "-fps_mode passthrough" } else { "-vsync passthrough" }
        })
    }

    pub fn probe_json(&self, name: &str, arguments: &str) -> Value {
        serde_json::from_slice(&self.run_tool("ffprobe", &format!("-of json {arguments} {name}"))).unwrap()
    }

    /// Returns the values of `entries` as CSV, with one line per stream.
    pub fn probe_csv(&self, name: &str, entries: &str) -> String {
        let rows = self.run_tool("ffprobe", &format!("-of csv=p=0 -show_entries {entries} {name}"));
        String::from_utf8(rows).unwrap().trim().replace('\r', "")
    }

    pub fn probe_video_stream(&self, name: &str) -> Value {
        self.probe_json(name, "-select_streams v:0 -show_streams")["streams"][0].take()
    }

    /// Returns the sorted packet timestamps of `stream`, in seconds.
    pub fn probe_timestamps(&self, name: &str, stream: &str) -> Vec<f64> {
        let report = self.probe_json(name, &format!("-select_streams {stream} -show_entries packet=pts_time,dts_time"));
        let parse_timestamp =
            |packet: &Value| packet["pts_time"].as_str().or(packet["dts_time"].as_str())?.parse().ok();
        let mut timestamps: Vec<f64> =
            report["packets"].as_array().unwrap().iter().filter_map(parse_timestamp).collect();
        timestamps.sort_by(f64::total_cmp);
        timestamps
    }

    /// Decodes every frame, with rotation applied, to the ffmpeg pixel `format`.
    pub fn decode_samples(&self, name: &str, format: &str) -> Vec<u8> {
        let accurate_scaling = "-sws_flags accurate_rnd+full_chroma_int";
        self.run_ffmpeg(&format!(
            "-i {name} -map 0:v:0 {} {accurate_scaling} -pix_fmt {format} -f rawvideo -",
            self.get_passthrough_option()
        ))
    }

    pub fn dehaze(&self, dehazer: &Dehazer, input: &str, output: &str, options: &ClipOptions) -> Result<ClipReport> {
        let (input, output) = (self.path(input), self.path(output));
        let files = ClipFiles { input: &input, output: &output, partial: &output };
        dehazer.dehaze_clip(files, options, &AtomicBool::new(false), |_, _| {})
    }

    /// Dehazes with [`create_default_model`] and default options.
    pub fn dehaze_with_defaults(&self, input: &str, output: &str) -> Result<ClipReport> {
        self.dehaze(
            &create_dehazer(&create_default_model(), Options::default()),
            input,
            output,
            &ClipOptions::default(),
        )
    }
}

/// The mean absolute error, in 8-bit levels, against the default model's formula applied to ffmpeg's RGB decoding.
pub fn compute_displayed_error(directory: &TestDirectory, input: &str, output: &str) -> f64 {
    let apply_model = |value: u8| (1.4 * f64::from(value) - 0.3 * 255.0).round() as u8;
    let expected: Vec<u8> = directory.decode_samples(input, "rgb24").into_iter().map(apply_model).collect();
    compute_mean(compute_abs_differences(&directory.decode_samples(output, "rgb24"), &expected))
}

/// Returns the maximum absolute value. Any NaN gives NaN.
pub fn find_max_abs(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(f64::abs).max_by(f64::total_cmp).expect("no values")
}

pub fn compute_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

pub fn compute_abs_differences<'a>(actual: &'a [u8], expected: &'a [u8]) -> impl ExactSizeIterator<Item = f64> + 'a {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(actual, expected)| f64::from(actual.abs_diff(*expected)))
}
