//! The command-line program on a GPU, with a real photo.

use std::path::{Path, PathBuf};
use std::process::Command;

use image::RgbImage;
use image::imageops::{FilterType, crop_imm, resize};
use tnet_engine::model::{Initialisation, Variant, Weights};

use crate::driver::{create_gpu_command, get_output_text};

pub const PHOTO: &str = "samples/hazy.jpg";

fn load_resized_photo(width: u32, height: u32) -> RgbImage {
    resize(&image::open(PHOTO).unwrap().into_rgb8(), width, height, FilterType::Triangle)
}

/// Asserts that `command` succeeds, and returns its output.
fn run_successfully(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", get_output_text(&output));
    get_output_text(&output)
}

/// Returns the command that dehazes a small photo in `directory` on `device`, and its output path.
fn create_infer_command(directory: &Path, device: &str) -> (Command, PathBuf) {
    let (input, output) = (directory.join("photo.png"), directory.join(format!("{device}.png")));
    load_resized_photo(75, 50).save(&input).unwrap();
    let mut command = create_gpu_command();
    command.args(["infer", "--device", device]).arg(input).arg("-o").arg(&output);
    (command, output)
}

fn compute_max_difference(first: &Path, second: &Path) -> u8 {
    let [first, second] = [first, second].map(|path| image::open(path).unwrap().into_rgb8());
    assert_eq!(first.dimensions(), second.dimensions());
    first.iter().zip(second.iter()).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}

#[test]
fn infer_is_within_two_levels_of_the_cpu() {
    let directory = tempfile::tempdir().unwrap();
    let [gpu_output, cpu_output] = ["cuda", "cpu"].map(|device| {
        let (mut command, output) = create_infer_command(directory.path(), device);
        assert!(run_successfully(command.arg("--json")).contains(&format!("\"device\":\"{device}")));
        output
    });
    assert!(compute_max_difference(&gpu_output, &cpu_output) <= 2);
    assert!(compute_max_difference(&gpu_output, &directory.path().join("photo.png")) > 10, "nothing was dehazed");
}

#[test]
fn overflowing_weights_fall_back_to_cpu_under_auto_and_fail_under_cuda() {
    let directory = tempfile::tempdir().unwrap();
    let mut weights =
        Weights::initialise(Variant { levels: 1, trunk_pairs: 1, ..Variant::default() }, Initialisation::Identity, 1);
    let tnet = weights.build_architecture().unwrap();
    // The activations far exceed fp16's range, and the last layer scales them back.
    for (name, factor) in [("conv_in.weight", 1e6), ("conv_in.bias", 1e6), ("conv_out.weight", 1e-6)] {
        weights.values[tnet.layout().find(name).unwrap().param.range()].iter_mut().for_each(|value| *value *= factor);
    }
    let file = directory.path().join("large.safetensors");
    weights.save(&file).unwrap();
    let [mut cpu, mut cuda] = ["cpu", "cuda"].map(|device| create_infer_command(directory.path(), device));
    for (command, _) in [&mut cpu, &mut cuda] {
        command.args(["--threads", "1", "--stages", "1", "--weights"]).arg(&file);
    }
    run_successfully(&mut cpu.0);

    // Truncated files make the directory large enough for `auto` to select the GPU, and take no time.
    let (inputs, photo) = (directory.path().join("inputs"), std::fs::read(directory.path().join("photo.png")).unwrap());
    std::fs::create_dir(&inputs).unwrap();
    std::fs::write(inputs.join("photo.png"), &photo).unwrap();
    (0..2000).for_each(|index| std::fs::write(inputs.join(format!("{index}.png")), &photo[..64]).unwrap());
    let mut auto = create_gpu_command();
    auto.args(["infer", "--threads", "1", "--stages", "1", "--weights"]).arg(&file).arg(&inputs);
    let notice = get_output_text(&auto.output().unwrap());
    assert!(notice.contains("was not finite, so it was done on the CPU"), "{notice}");
    assert_eq!(compute_max_difference(&directory.path().join("inputs-dehazed/photo.png"), &cpu.1), 0);

    let cuda_output = cuda.0.output().unwrap();
    assert!(!cuda_output.status.success() && get_output_text(&cuda_output).contains("not finite") && !cuda.1.exists());
}

#[test]
fn train_lowers_the_loss() {
    const STEPS: usize = 24;
    let directory = tempfile::tempdir().unwrap();
    let (data, run, photo) = (directory.path().join("data"), directory.path().join("run"), load_resized_photo(96, 64));
    for (image_kind, haze_level) in [("clear", 0), ("hazy", 100)] {
        std::fs::create_dir_all(data.join(image_kind)).unwrap();
        for index in 0..4 {
            let mut crop = crop_imm(&photo, index * 24, 30, 24, 24).to_image();
            crop.iter_mut().for_each(|sample| *sample += ((255 - u16::from(*sample)) * haze_level / 255) as u8);
            crop.save(data.join(image_kind).join(format!("{index}.png"))).unwrap();
        }
    }
    let options = format!("--device cuda --recipe paper --perceptual 0 --steps {STEPS} --batch 2 --crop 16 --stages 1");
    let mut command = create_gpu_command();
    command.arg("train").args(options.split(' ')).args(["--levels", "1", "--trunk-pairs", "1"]);
    run_successfully(command.arg("--data").arg(&data).arg("--out").arg(&run));
    let mut log = csv::Reader::from_path(run.join("log.csv")).unwrap();
    let losses: Vec<f64> = log.records().map(|row| row.unwrap()[1].parse().unwrap()).collect();
    assert_eq!(losses.len(), STEPS);
    let [first, last] = [&losses[..4], &losses[STEPS - 4..]].map(|losses| losses.iter().sum::<f64>());
    assert!(last < first / 2.0, "{losses:?}");
}
