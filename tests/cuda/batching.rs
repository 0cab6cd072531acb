//! Several images in one launch.

use std::process::Command;
use std::time::Duration;

use image::{Rgb, RgbImage};
use tnet_engine::backend::{Device, DeviceOptions};
use tnet_engine::graph::Shape;
use tnet_engine::infer::{Dehazer, Network, Options};
use tnet_engine::media::Pixels;
use tnet_engine::model::{Initialisation, Outputs, Variant, Weights};
use tnet_engine::random::Random;

use crate::devices;
use crate::dispatch::{create_small_weights, create_unverified_emulator};
use crate::driver::{get_output_text, run_on_gpu};
use crate::seeded;

#[test]
fn output_is_bit_identical_at_every_batch_size() {
    run_on_gpu(|| {
        let weights = seeded::generate_weights(Variant { levels: 1, trunk_pairs: 1, ..Variant::default() });
        let network = Network::new(&devices::open_default(), &weights, Some(1)).unwrap();
        let size @ [width, height] = [37, 26];
        let (image_length, mut random) = (Shape::new(1, 3, height, width).element_count(), Random::new(&[1]));
        let samples: Vec<f32> = (0..8 * image_length).map(|_| random.next_f32()).collect();
        let [expected, outputs @ ..] = [1, 2, 4, 8].map(|count| {
            let batch = network.describe_batch::<f32>(size, count);
            let output = network.run_batch(batch, Outputs::Last, &samples[(8 - count) * image_length..]).unwrap();
            output[0][(count - 1) * image_length..].to_vec()
        });
        assert!(outputs.iter().all(|output| *output == expected));
    });
}

/// A dehazer on the GPU under `auto`, which overflows fp16 for white and not for mid-grey.
fn create_overflowing_dehazer() -> Dehazer {
    let mut weights = Weights::initialise(create_small_weights().variant, Initialisation::Identity, 1);
    weights.stages = Some(1);
    let tnet = weights.build_architecture().unwrap();
    // The first layer's outputs overflow fp16 for white, and are small for mid-grey, which is 0 after scaling.
    weights.values[tnet.layout().find("conv_in.weight").unwrap().param.range()].fill(1500.0);
    let device = Device::open_unverified(&DeviceOptions::default()).unwrap();
    Dehazer::new(&device, &weights, Options::default()).unwrap()
}

/// The pool's one worker runs the second job whenever the first waits for the CPU back end.
#[test]
fn cpu_fallback_on_a_rayon_worker_does_not_deadlock() {
    run_on_gpu(|| {
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let (dehazer, white) = (create_overflowing_dehazer(), RgbImage::from_pixel(8, 8, Rgb([255; 3])));
            let dehaze = || dehazer.dehaze(&mut white.clone().into()).unwrap().device;
            let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
            sender.send(pool.join(dehaze, dehaze)).unwrap();
        });
        assert_eq!(receiver.recv_timeout(Duration::from_secs(120)).unwrap(), ("cpu".into(), "cpu".into()));
    });
}

#[test]
fn overflow_in_one_image_does_not_affect_concurrent_images() {
    run_on_gpu(|| {
        let dehazer = create_overflowing_dehazer();
        let dehaze = |level| dehazer.dehaze(&mut Pixels::from(RgbImage::from_pixel(8, 8, Rgb([level; 3])))).unwrap();
        let levels = [128, 128, 127, 255, 128, 127, 128, 128, 127];
        let runs = std::thread::scope(|scope| {
            levels.map(|level| scope.spawn(move || dehaze(level))).map(|thread| thread.join().unwrap())
        });
        for (level, run) in levels.into_iter().zip(runs) {
            assert_eq!(run.device, if level == 255 { "cpu" } else { "cuda:0" }, "level {level}");
        }
    });
}

#[test]
fn infer_batches_photos_and_video_frames() {
    const IMAGE_COUNT: usize = 16;
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("photos")).unwrap();
    create_small_weights().save(&directory.path().join("model.safetensors")).unwrap();
    for arguments in ["-pix_fmt yuv420p video.mp4", "photos/%d.png"] {
        let input = format!("-v error -f lavfi -i testsrc=size=16x16:rate=25 -frames:v {IMAGE_COUNT} {arguments}");
        assert!(Command::new("ffmpeg").current_dir(&directory).args(input.split(' ')).status().unwrap().success());
    }
    for (input, max_run_count) in [("video.mp4", 2), ("photos", IMAGE_COUNT - 1)] {
        let counts_path = directory.path().join(format!("{input}.csv"));
        let mut command =
            create_unverified_emulator().with_setting("COUNTS", counts_path.display()).create_engine_command();
        command.current_dir(&directory).args(["infer", input, "--device=cuda", "--threads=8"]);
        let output = command.arg("--weights=model.safetensors").output().unwrap();
        assert!(output.status.success(), "{}", get_output_text(&output));
        // One stage launches this kernel once.
        let run_count = std::fs::read_to_string(counts_path).unwrap().matches("\nposition_attention,").count();
        assert!((2..=max_run_count).contains(&run_count), "{input}: {run_count} runs");
    }
}
