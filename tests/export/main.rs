//! Tests of the `export` and `info` commands, and of the ONNX models on ONNX Runtime and OpenVINO.
//!
//! `tests/export/setup` installs the runtimes, or `TNET_PYTHON` names an interpreter that has them.

#[path = "../common/mod.rs"]
mod common;

use std::fs;
use std::path::{Path, PathBuf};

use assert_cmd::Command;
use image::{DynamicImage, RgbImage};
use tnet_engine::backend::{Device, DeviceChoice, DeviceOptions};
use tnet_engine::infer::{Dehazer, Network, Options};
use tnet_engine::media::{read_rgb8, resize_area};
use tnet_engine::model::{Bottleneck, Form, Initialisation, Skip, Variant, Weights};
use tnet_engine::random::Random;

use common::TestDirectory;

const CHECKPOINT: &str = "tests/fixtures/golden-small.pth";

fn create_tnet_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(common::EXECUTABLE);
    command.args(arguments);
    command
}

fn run_export(weights: impl AsRef<Path>, output: &Path, options: &[&str]) -> assert_cmd::assert::Assert {
    create_tnet_command(&["export", "--weights"]).arg(weights.as_ref()).arg("-o").arg(output).args(options).assert()
}

fn create_python_command() -> Command {
    let installed = std::path::absolute("target/onnx-runtimes/bin/python").ok().filter(|python| python.exists());
    let python = std::env::var_os("TNET_PYTHON").map(PathBuf::from).or(installed);
    Command::new(python.expect("the ONNX runtimes are missing: run tests/export/setup, or set TNET_PYTHON"))
}

/// The CPU without quantised operands, since the runtimes compute in fp32.
fn open_fp32_cpu() -> Device {
    Device::open(&DeviceOptions { choice: DeviceChoice::Cpu, full_precision: true, ..DeviceOptions::default() })
        .unwrap()
}

/// Weights with which the deep levels affect the output, and the output is rarely zero.
fn create_test_weights(variant: Variant) -> Weights {
    let (mut weights, mut random) = (Weights::initialise(variant, Initialisation::Identity, 1), Random::new(&[1]));
    for entry in weights.build_architecture().unwrap().layout().entries() {
        if ["alpha", "beta", "coefficient", "running_var"].iter().any(|suffix| entry.name.ends_with(suffix)) {
            weights.values[entry.param.range()].fill_with(|| random.sample_uniform(0.5, 1.5));
        } else if entry.name == "conv_out.weight" {
            weights.values[entry.param.range()]
                .iter_mut()
                .for_each(|value| *value += random.sample_uniform(-0.05, 0.05));
        }
    }
    Weights { stages: Some(2), ..weights }
}

#[test]
fn onnx_runtimes_match_engine_for_every_variant() {
    let mut python = create_python_command();
    let small = Variant { levels: 2, trunk_pairs: 1, ..Variant::default() };
    let variants = [
        Variant::default(),
        Variant { skip: Skip::None, levels: 1, ..small },
        Variant { skip: Skip::Conv, bottleneck: Bottleneck::Rdb, ..small },
        Variant { skip: Skip::Rdb, form: Form::Paper, ..small },
        Variant { form: Form::Paper, levels: 3, ..small },
    ];
    let models: Vec<_> =
        variants.map(create_test_weights).into_iter().chain([Weights::load(CHECKPOINT.as_ref()).unwrap()]).collect();
    let directory = TestDirectory::new();
    let get_path = |name: String| directory.path(name);
    for (index, weights) in models.iter().enumerate() {
        weights.save(&get_path("weights".into())).unwrap();
        run_export(get_path("weights".into()), &get_path(format!("{index}.onnx")), &[]).success();
    }
    let inputs = [(1, 1, 1), (1, 32, 48), (1, 33, 47), (2, 22, 37)].map(|(batch_size, height, width)| {
        let (name, random) = (format!("{batch_size}x{height}x{width}"), Random::new(&[2]));
        let pixels: Vec<f32> =
            (0..batch_size * height * width * 3).map(|index| random.get_f32_at(index as u64)).collect();
        directory.write(format!("{name}.input"), bytemuck::cast_slice::<f32, u8>(&pixels));
        (name, height, width, pixels)
    });
    python.arg("tests/export/runtimes.py").arg(directory.root()).assert().success();

    let device = open_fp32_cpu();
    for (index, weights) in models.iter().enumerate() {
        let network = Network::new(&device, weights, None).unwrap();
        for (name, height, width, pixels) in &inputs {
            let dehaze = |image| network.run_stages(*width, *height, image).unwrap().pop().unwrap();
            let expected: Vec<f32> = pixels.chunks(height * width * 3).flat_map(dehaze).collect();
            assert!(
                2 * expected.iter().filter(|&&value| value > 0.0).count() > expected.len(),
                "model {index} outputs mostly zeros"
            );
            for runtime in ["onnxruntime", "openvino"] {
                let actual: Vec<f32> =
                    bytemuck::pod_collect_to_vec(&fs::read(get_path(format!("{index}.{name}.{runtime}"))).unwrap());
                assert_eq!(actual.len(), expected.len());
                let error = actual
                    .iter()
                    .zip(&expected)
                    .map(|(actual, expected)| (actual - expected).abs())
                    .max_by(f32::total_cmp)
                    .unwrap();
                assert!(error < 1e-4, "{runtime}, {:?}, {name}: error {error:e}", weights.variant);
            }
        }
    }
}

/// Returns batches of equal-sized photos, which together take every path through the pipeline.
fn create_pipeline_batches() -> Vec<Vec<RgbImage>> {
    let sample = read_rgb8("samples/hazy.jpg".as_ref()).unwrap();
    let photo = resize_area(&sample, 411, 263);
    let dark = RgbImage::from_fn(411, 263, |x, y| photo[(x, y)].0.map(|sample| sample / 4).into());
    let grey = DynamicImage::from(DynamicImage::from(photo.clone()).into_luma8()).into_rgb8();
    // A rounding tie in the working size, a portrait, a panorama, and two that are not downsampled.
    let others = [(203, 192), (97, 150), (1501, 100), (61, 40), (1, 1)];
    let others = others.map(|(width, height)| vec![resize_area(&sample, width, height)]);
    [vec![photo, dark, grey, RgbImage::from_pixel(411, 263, [0; 3].into())]].into_iter().chain(others).collect()
}

#[test]
fn pipeline_on_each_runtime_matches_infer() {
    let (directory, batches) = (TestDirectory::new(), create_pipeline_batches());
    let small =
        create_test_weights(Variant { levels: 1, trunk_pairs: 1, bottleneck: Bottleneck::Rdb, ..Variant::default() });
    let models = [Weights::built_in().unwrap(), small];
    for (index, weights) in models.iter().enumerate() {
        weights.save(&directory.path("weights")).unwrap();
        run_export(directory.path("weights"), &directory.path(format!("{index}.onnx")), &["--pipeline"]).success();
    }
    let get_name = |batch: &[RgbImage]| format!("{}x{}x{}", batch.len(), batch[0].height(), batch[0].width());
    for batch in &batches {
        let samples = batch.iter().flat_map(|photo| photo.iter()).map(|&sample| f32::from(sample) / 255.0);
        directory.write(format!("{}.input", get_name(batch)), Vec::from_iter(samples.flat_map(f32::to_ne_bytes)));
    }
    create_python_command().arg("tests/export/runtimes.py").arg(directory.root()).assert().success();

    for (index, weights) in models.iter().enumerate() {
        let dehazer = Dehazer::new(&open_fp32_cpu(), weights, Options::default()).unwrap();
        for (batch, runtime) in batches.iter().flat_map(|batch| [(batch, "onnxruntime"), (batch, "openvino")]) {
            let name = format!("{index}.{}.{runtime}", get_name(batch));
            let actual: Vec<f32> = bytemuck::pod_collect_to_vec(&directory.read(&name));
            assert_eq!(actual.len(), batch.len() * batch[0].len(), "{name}");
            for (photo, actual) in batch.iter().zip(actual.chunks(batch[0].len())) {
                let expected = dehazer.dehaze_rgb8(photo).unwrap();
                let errors =
                    actual.iter().zip(expected.iter()).map(|(actual, &expected)| 255.0 * actual - f32::from(expected));
                let max_error = errors.map(f32::abs).max_by(f32::total_cmp).unwrap();
                // Rounding to 8 bits accounts for 0.5.
                assert!(max_error < 0.6, "{name}: {max_error} levels");
            }
        }
    }
}

#[test]
fn checkpoint_export_round_trips_and_info_reports_variant() {
    let directory = TestDirectory::new();
    let path = directory.path("model.SafeTensors");
    run_export(CHECKPOINT, &path, &["--stages", "2"]).success().stdout("");
    assert!(
        Weights::load(&path).unwrap() == Weights { stages: Some(2), ..Weights::load(CHECKPOINT.as_ref()).unwrap() }
    );

    let stdout = create_tnet_command(&["info", "--json"]).arg(&path).assert().success().get_output().stdout.clone();
    let info: serde_json::Value = serde_json::from_slice(&stdout).unwrap();
    assert_eq!([&info["variant"]["levels"], &info["variant"]["trunk_pairs"], &info["stages"]], [2; 3]);
    let stdout = create_tnet_command(&["info", CHECKPOINT]).assert().success().get_output().stdout.clone();
    assert!(String::from_utf8(stdout).unwrap().contains("3 (default; not stored in the file)"));
}

#[test]
fn export_without_weights_writes_built_in_model() {
    let directory = TestDirectory::new();
    let path = directory.path("model.safetensors");
    create_tnet_command(&["export", "-o"]).arg(&path).assert().success();
    let (written, built_in) = (Weights::load(&path).unwrap(), Weights::built_in().unwrap());
    assert!(written.values == built_in.values && written.working_size == built_in.working_size);
}

#[test]
fn export_requires_overwrite_flag_and_never_replaces_input() {
    let directory = TestDirectory::new();
    let path = directory.path("model.safetensors");
    fs::write(&path, "existing").unwrap();
    run_export(CHECKPOINT, &path, &[]).code(1);
    run_export("Cargo.toml", &path, &["--overwrite"]).code(1);
    run_export(CHECKPOINT, &path.with_extension("pt"), &[]).code(2);
    run_export(CHECKPOINT, &path.with_extension("onnx"), &["--half"]).code(2);
    run_export(CHECKPOINT, &path, &["--pipeline", "--overwrite"]).code(2);
    assert_eq!(fs::read(&path).unwrap(), b"existing");

    run_export(CHECKPOINT, &path, &["--overwrite"]).success();
    let fp32_bytes = fs::read(&path).unwrap();
    run_export(&path, &path, &["--overwrite", "--half"]).code(1);
    assert!(fs::read(&path).unwrap() == fp32_bytes);
    assert_eq!(directory.root().read_dir().unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn export_of_private_weights_is_private() {
    use std::os::unix::fs::PermissionsExt;

    let directory = TestDirectory::new();
    let input = directory.path("private.pth");
    fs::copy(CHECKPOINT, &input).unwrap();
    fs::set_permissions(&input, fs::Permissions::from_mode(0o600)).unwrap();
    for output in ["model.safetensors", "model.onnx"].map(|name| directory.path(name)) {
        run_export(&input, &output, &[]).success();
        assert_eq!(output.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{output:?}");
    }
}
