//! First-use verification and its cache, with faults injected into the emulated driver.

use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;
use tnet_engine::backend::cuda::{CACHE_DIRECTORY_VARIABLE, TUNING_VARIABLE};
use tnet_engine::backend::{Device, DeviceOptions};
use tnet_engine::verification::VERIFY_VARIABLE;

use crate::driver::{Emulator, get_output_text};

const SERIAL_MODE_WARNING: &str = "cuda:0 runs without programmatic dependent launch and the side stream";

/// An sm_90 GPU whose self-test results are cached in `cache_directory`.
fn create_emulator(cache_directory: &Path) -> Emulator {
    Emulator::new().with_setting("ARCH", 90).with_variable(CACHE_DIRECTORY_VARIABLE, cache_directory)
}

/// Dehazes one pixel with `--device cuda`, checks the exit status, and returns the output.
fn run_infer(emulator: &Emulator, expected_status: i32) -> String {
    let directory = TempDir::new().unwrap();
    image::RgbImage::new(1, 1).save(directory.path().join("pixel.png")).unwrap();
    let arguments = ["infer", "pixel.png", "--stages", "1", "--device", "cuda"];
    let output = emulator.create_engine_command().current_dir(&directory).args(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(expected_status), "{}", get_output_text(&output));
    assert_eq!(directory.path().join("pixel.dehazed.png").exists(), expected_status == 0);
    get_output_text(&output)
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

#[test]
fn passed_result_is_reused_only_for_the_same_gpu_driver_and_tuning() {
    let cache = TempDir::new().unwrap();
    assert!(!run_infer(&create_emulator(cache.path()), 0).contains("warning"));

    // With this fault, the message tells whether the self-test or the job launched the first kernel.
    let faulty = create_emulator(cache.path()).with_setting("FAULT", "timeout");
    assert!(!run_infer(&faulty, 1).contains("verification"));
    let variants = [
        faulty.clone().with_setting("ARCH", 86),
        faulty.clone().with_setting("DRIVER", 13_010),
        faulty.clone().with_variable(TUNING_VARIABLE, "wide"),
    ];
    variants.iter().for_each(|variant| assert_contains(&run_infer(variant, 1), "failed verification"));

    let entries = walkdir::WalkDir::new(&cache).into_iter().map(Result::unwrap);
    let files: Vec<_> = entries.filter(|entry| entry.file_type().is_file()).collect();
    assert_eq!(files.len(), 1, "a timeout must not be cached");
    std::fs::write(files[0].path(), "{\"status\": \"pas").unwrap();
    assert_contains(&run_infer(&faulty, 1), "failed verification");
    assert!(!run_infer(&faulty.with_variable(VERIFY_VARIABLE, "0"), 1).contains("verification"));
}

#[test]
fn mismatch_on_second_stream_selects_serial_mode_despite_unwritable_cache() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = run_infer(
        &create_emulator(file.path()).with_setting("FAULT", "skip").with_setting("FAULT_CONDITION", "side-stream"),
        0,
    );
    assert_contains(&output, SERIAL_MODE_WARNING);
    assert_contains(&output, "its output differs from the CPU's");
}

#[test]
fn pdl_fault_is_retried_in_a_new_context() {
    let cache = TempDir::new().unwrap();
    let emulator = create_emulator(cache.path()).with_setting("FAULT", "trap").with_setting("FAULT_CONDITION", "pdl");
    let output = run_infer(&emulator.with_setting("CONTEXT_RECOVERS", 1), 0);
    assert_contains(&output, SERIAL_MODE_WARNING);
    assert_contains(&output, "LAUNCH_FAILED");
}

#[test]
fn pdl_fault_that_outlives_the_context_is_retried_by_the_next_process() {
    let cache = TempDir::new().unwrap();
    let emulator = create_emulator(cache.path()).with_setting("FAULT", "trap").with_setting("FAULT_CONDITION", "pdl");
    assert_contains(&run_infer(&emulator, 1), "the next process will retry");
    assert_contains(&run_infer(&emulator, 0), SERIAL_MODE_WARNING);
}

#[test]
fn mismatch_in_both_modes_is_cached_until_doctor_passes() {
    let cache = TempDir::new().unwrap();
    let emulator = create_emulator(cache.path());
    assert_contains(
        &run_infer(&emulator.clone().with_setting("FAULT", "skip"), 1),
        "it also failed without programmatic",
    );
    // A cached failure needs no context.
    let output = run_infer(&emulator.clone().with_setting("OOM_CALL", "cuDevicePrimaryCtxRetain"), 1);
    assert_contains(&output, "(cached result)");

    let run_doctor = |emulator: &Emulator| {
        let output = emulator.create_engine_command().args(["doctor", "--json", "--device", "cuda"]).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["devices"][1].take()
    };
    assert_eq!(run_doctor(&emulator)["status"], "ok");
    assert!(!run_infer(&emulator, 0).contains("warning"));
    let report = run_doctor(&emulator.with_setting("FAULT", "skip"));
    assert!(report["status"] == "mismatch" && report["retry"]["status"] == "mismatch", "{report}");
}

#[test]
fn out_of_memory_in_self_test_is_not_cached() {
    let cache = TempDir::new().unwrap();
    assert_contains(
        &run_infer(&create_emulator(cache.path()).with_setting("OOM_CALL", "cuMemHostAlloc"), 1),
        "out of memory",
    );
    assert_eq!(std::fs::read_dir(&cache).unwrap().count(), 0);
}

#[test]
fn auto_falls_back_to_cpu_with_reason_when_verification_fails() {
    let cache = TempDir::new().unwrap();
    create_emulator(cache.path()).with_setting("FAULT", "skip").run(|| {
        let device = Device::auto().unwrap();
        assert!(!device.is_gpu());
        assert_contains(device.passed_over().unwrap(), "cuda:0 failed verification");
    });
}

#[test]
fn optimiser_fault_rejects_gpu_for_training_only() {
    let cache = TempDir::new().unwrap();
    let emulator =
        create_emulator(cache.path()).with_setting("FAULT", "skip").with_setting("FAULT_KERNEL", "project_axis");
    emulator.run(|| {
        let device = Device::open_for_training(&DeviceOptions::default()).unwrap();
        assert!(!device.is_gpu());
        assert_contains(device.passed_over().unwrap(), "its update differs from the CPU's");
        assert!(Device::auto().unwrap().is_gpu());
    });
    let directory = TempDir::new().unwrap();
    let arguments = ["train", "--clear", "samples", "--steps", "1", "--device", "cuda", "--out"];
    let output = emulator.create_engine_command().args(arguments).arg(directory.path().join("run")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_contains(&get_output_text(&output), "cuda:0 failed verification");
}
