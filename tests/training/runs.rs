//! The behaviour and output files of `train`.

use image::DynamicImage;
use tnet_engine::backend::Device;
use tnet_engine::graph::{BackwardOptions, Sample};
use tnet_engine::model::{Batch, Form, Initialisation, Objective, Outputs, TNet, Variant, Weights};

use crate::common::TestDirectory;
use crate::support::{TINY_MODEL_ARGS, add_haze, create_scene};

const PHASES: &str = "
crop = 12
batch = 2
stages = 2
whole_scenes = true
phases = [{ share = 0.5, crop = 8, stages = 1 }, { share = 0.5 }]
model = { levels = 1, trunk_pairs = 1 }
schedule = { lr = 2e-3, warmup = 0.1, cosine_to = 0.01 }
validation.times = 3
";

#[test]
fn training_improves_psnr_and_writes_all_outputs() {
    let directory = TestDirectory::with_pairs();
    directory.write("custom.toml", PHASES);
    let train = "train --data pairs --val pairs --device cpu";
    directory
        .run(&format!("{train} --recipe custom.toml --steps 60 --out run"))
        .assert_contains("step 31: batch 2, crop 12, K = 2");
    let log = directory.read_log("run");
    assert!(log.iter().map(|row| row.step).eq(1..=60));
    assert!(log[0].lr < 4e-4 && log[5].lr == 2e-3 && log[59].lr < 3e-5);
    assert!(log.iter().filter(|row| row.val_psnr.is_some()).map(|row| row.step).eq([20, 40, 60]));

    let scores = directory.run("eval pairs --weights run/best.safetensors --device cpu --json").parse_json();
    assert_eq!(scores["psnr"].as_f64(), log.iter().filter_map(|row| row.val_psnr).reduce(f64::max));
    assert!(scores["psnr"].as_f64().unwrap() > scores["input"]["psnr"].as_f64().unwrap() + 3.0, "{scores}");

    let last = Weights::load(&directory.path("run/last.safetensors")).unwrap();
    assert_eq!((last.stages, last.working_size, last.variant.levels), (Some(2), Some(12), 1));
    assert_eq!([&last.origin["recipe"], &last.origin["steps"]], ["custom.toml", "60"]);
    assert!(!format!("{:?}", last.origin).contains(directory.path("").file_name().unwrap().to_str().unwrap()));
    for plot in ["run/curves.png", "run/samples.png"] {
        assert!(image::open(directory.path(plot)).unwrap().to_rgb8().iter().any(|&value| value < 100));
    }

    directory.run(&format!("{train} --recipe run/config.toml --out repeated"));
    assert_eq!(Weights::load(&directory.path("repeated/last.safetensors")).unwrap().values, last.values);
    directory.run_expecting(1, &format!("{train} --recipe custom.toml --out run")).assert_contains("--resume");
    assert_eq!(directory.read_log("run").len(), 60);
}

#[test]
fn tensorboard_records_have_valid_checksums_and_every_loss() {
    let directory = TestDirectory::with_pairs();
    directory.run(&format!("train --data pairs {TINY_MODEL_ARGS} --steps 2 --out run"));
    directory.run("train --resume --steps 4 --device cpu --out run");
    let names = directory.path("run").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = names.filter(|path| path.to_string_lossy().contains("events.out.tfevents.")).collect();
    assert_eq!(files.len(), 1);
    let bytes = std::fs::read(&files[0]).unwrap();
    let mut rest = &bytes[..];
    let mut read_verified_field = |length: usize| {
        let (field, checksum) = rest.split_off(..length + 4).map(|framed| framed.split_at(length))?;
        assert_eq!(checksum, crc32c::crc32c(field).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes());
        Some(field)
    };
    let mut losses = Vec::new();
    while let Some(length) = read_verified_field(8) {
        let event = read_verified_field(u64::from_le_bytes(length.try_into().unwrap()) as usize).unwrap();
        let loss = event.windows(15).find_map(|bytes| bytes.strip_prefix(b"train/loss\x15"));
        losses.extend(loss.map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap())));
    }
    assert_eq!(losses, Vec::from_iter(directory.read_log("run").iter().map(|row| row.loss)));
}

#[test]
fn time_limited_run_completes_its_schedule() {
    let directory = TestDirectory::with_pairs();
    directory.write("custom.toml", PHASES);
    let output =
        directory.run("train --clear pairs/clear --recipe custom.toml --minutes 0.005 --device cpu --json --out run");
    assert!(output.parse_json()["seconds"].as_f64().unwrap() >= 0.3);
    let steps = directory.read_log("run").len();
    directory.run("train --resume --device cpu --out run");
    assert_eq!(directory.read_log("run").len(), steps);
}

#[test]
fn initial_weights_determine_model_variant() {
    let directory = TestDirectory::with_pairs();
    directory.run(&format!("train --data pairs {TINY_MODEL_ARGS} --form paper --steps 3 --out first"));
    let train = "train --data pairs --init first/last.safetensors --crop 12 --batch 2 --steps 1 --device cpu";
    directory.run(&format!("{train} --lr 1e-30 --out second"));
    let [first, second] =
        ["first", "second"].map(|run| Weights::load(&directory.path(run).join("last.safetensors")).unwrap());
    assert_eq!(first.variant, second.variant);
    assert!(first.values.iter().zip(&second.values).all(|(first, second)| (first - second).abs() < 1e-20));
    directory.run_expecting(2, &format!("{train} --levels 2 --out third")).assert_contains("--init");
}

#[test]
fn unusual_images_are_used_and_unreadable_ones_are_reported() {
    let directory = TestDirectory::with_pairs();
    type Conversion = fn(DynamicImage) -> DynamicImage;
    let conversions: [(&str, Conversion); 4] = [
        ("grey", |image| image.to_luma8().into()),
        ("alpha", |image| image.to_rgba8().into()),
        ("16-bit", |image| image.to_rgb16().into()),
        ("small", |image| image.crop_imm(0, 0, 5, 1)),
    ];
    for (name, convert) in conversions {
        for (kind, image) in [("hazy", add_haze(&create_scene(9, 24, 18))), ("clear", create_scene(9, 24, 18))] {
            convert(image.into()).save(directory.path(format!("pairs/{kind}/{name}.png"))).unwrap();
        }
    }
    let train = format!("train --data pairs --val pairs {TINY_MODEL_ARGS} --recipe paper --perceptual 0 --epochs 2");
    directory.run(&format!("{train} --out valid"));
    directory.write("pairs/hazy/3_1.png", &directory.read("pairs/hazy/3_1.png")[..200]);
    let output = directory
        .run_expecting(1, &format!("{train} --out corrupt"))
        .assert_contains("skipping")
        .assert_contains("skipped");
    assert_eq!(output.stderr.matches("3_1.png").count(), 2);
    assert_eq!(directory.read_log("corrupt").len(), 10);
}

#[test]
fn pair_with_mismatched_sizes_is_rejected() {
    let directory = TestDirectory::with_pairs();
    directory.write_image("pairs/hazy/3_1.png", &create_scene(0, 23, 18));
    directory
        .run_expecting(1, &format!("train --data pairs {TINY_MODEL_ARGS} --steps 1 --out run"))
        .assert_contains("3_1.png")
        .assert_contains("23x18");
}

#[test]
fn validation_and_test_directories_are_excluded_from_training() {
    let directory = TestDirectory::new();
    for (split, count) in [("train", 4), ("val", 2), ("test", 3), ("custom", 1)] {
        (0..count).for_each(|index| {
            directory.write_pair(
                &format!("set/{split}/hazy/{index}.png"),
                &format!("set/{split}/gt/{index}.png"),
                index,
            )
        });
    }
    let train = format!("train --data set {TINY_MODEL_ARGS} --steps 1");
    directory
        .run(&format!("{train} --out a"))
        .assert_contains("the 3 images in its test directories")
        .assert_contains("on 5 images, validating on 2");
    directory.run(&format!("{train} --val set/custom --out b")).assert_contains("on 4 images, validating on 1");
}

#[cfg(unix)]
#[test]
fn validation_set_linked_into_training_data_is_excluded_from_training() {
    let directory = TestDirectory::with_pairs();
    directory.write_pair("external/hazy/0.png", "external/clear/0.png", 6);
    std::os::unix::fs::symlink("../external", directory.path("pairs/linked")).unwrap();
    for (run, validation_set) in ["pairs/linked", "external"].into_iter().enumerate() {
        directory
            .run(&format!("train --data pairs --val {validation_set} {TINY_MODEL_ARGS} --steps 1 --out {run}"))
            .assert_contains("on 6 images, validating on 1");
    }
}

#[test]
fn divergence_stops_run_and_keeps_finite_weights() {
    let directory = TestDirectory::with_pairs();
    for (run, steps) in [("long", "1000"), ("short", "5"), ("frequent-saves", "1000 --save-every 0")] {
        let train = format!(
            "train --data pairs {TINY_MODEL_ARGS} --recipe paper --perceptual 0 --lr 1e30 --steps {steps} --out {run}"
        );
        directory.run_expecting(1, &train).assert_contains("diverged");
        assert!(directory.read_log(run).len() < 50);
        directory.run(&format!("eval pairs --weights {run}/last.safetensors --device cpu"));
    }
}

#[test]
fn recomputation_fits_eight_stages_in_150_percent_of_one_and_is_bit_identical() {
    let directory = TestDirectory::with_pairs();
    let batch = Batch { images: 2, height: 64, width: 64, sample: Sample::U8, stages: 1 };
    let tnet = TNet::new(Variant { levels: 1, trunk_pairs: 2, ..Variant::default() });
    let forward = tnet.build_loss_graph(batch, Objective { perceptual: 0.0, ..Objective::PAPER }, Outputs::None);
    let step =
        forward.build_backward(&BackwardOptions { recompute: false, update: true, retained_gradients: Vec::new() });
    let memory_limit = Device::cpu().unwrap().estimate_memory(&step) * 3 / 2;
    let train = "train --data pairs --recipe paper --perceptual 0 --levels 1 --trunk-pairs 2 --crop 64 --batch 2 --stages 8 --steps 1 --device cpu";
    assert!(!directory.run(&format!("{train} --out unlimited")).stderr.contains("recomputed"));
    directory.run(&format!("{train} --memory {memory_limit} --out limited")).assert_contains("recomputed");
    directory.assert_same_run("unlimited", "limited");
    directory.run_expecting(1, &format!("{train} --memory 100KB --out none")).assert_contains("memory");
}

#[test]
fn best_weights_have_final_phase_stages_and_working_size() {
    let directory = TestDirectory::with_pairs();
    // The learning rate grows in the second phase until the scores fall. An epoch is three steps.
    let schedule = "{ lr = 2e-3, warmup = 0, cosine_to = 1, milestones = [{ epoch = 13, factor = 100 }] }";
    directory.write("custom.toml", PHASES.replace("{ lr = 2e-3, warmup = 0.1, cosine_to = 0.01 }", schedule));
    let output =
        directory.run("train --data pairs --val pairs --recipe custom.toml --steps 41 --device cpu --json --out run");
    let log = directory.read_log("run");
    assert!(log[19].val_psnr.unwrap() > log[40].val_psnr.unwrap(), "the first phase must score higher: {log:?}");
    let best = Weights::load(&directory.path("run/best.safetensors")).unwrap();
    assert_eq!((best.stages, best.working_size), (Some(2), Some(12)));
    assert_eq!(
        output.parse_json()["best_psnr"].as_f64(),
        log[20..].iter().filter_map(|row| row.val_psnr).reduce(f64::max)
    );
}

#[test]
fn initial_weights_without_stage_count_keep_feedback_weights() {
    let directory = TestDirectory::with_pairs();
    let initial = Weights::initialise(
        Variant { levels: 1, trunk_pairs: 1, form: Form::Paper, ..Variant::default() },
        Initialisation::Uniform,
        0,
    );
    initial.save(&directory.path("initial-weights")).unwrap();
    directory
        .run(&format!("train --data pairs {TINY_MODEL_ARGS} --init initial-weights --lr 1e-30 --steps 1 --out run"));
    let last = Weights::load(&directory.path("run/last.safetensors")).unwrap();
    assert!(initial.values.iter().zip(&last.values).all(|(initial, last)| (initial - last).abs() < 1e-20));
}

#[test]
fn large_pair_is_previewed_downscaled_without_validation_set() {
    let directory = TestDirectory::new();
    for kind in ["hazy", "clear"] {
        directory.write_image(&format!("set/{kind}/0.bmp"), &create_scene(0, 1300, 1200));
    }
    // The whole pair would not fit, and would be listed as skipped.
    let shape = "--levels 4 --trunk-pairs 1 --stages 1 --crop 16 --batch 1 --threads 2 --device cpu";
    directory
        .run(&format!("train --data set --recipe paper --perceptual 0 --steps 1 {shape} --memory 200MB --out run"));
    assert!(image::open(directory.path("run/samples.png")).unwrap().height() > 50);
}

#[test]
fn soap_reaches_lower_loss_than_adam() {
    let directory = TestDirectory::with_pairs();
    let [adam, soap] = [0, 5].map(|interval| {
        directory.write("custom.toml", format!("optimiser.soap_every = {interval}\nsteps = 150\nstages = 1"));
        directory.run(&format!("train --data pairs --recipe custom.toml {TINY_MODEL_ARGS} --out run{interval}"));
        directory.read_log(&format!("run{interval}"))[120..].iter().map(|row| row.loss).sum::<f32>()
    });
    assert!(soap < 0.8 * adam, "{soap} against {adam}");
}
