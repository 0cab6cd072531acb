//! The autotuner and its cache. No launch option may change a result.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;
use tnet_engine::backend::cuda::CACHE_DIRECTORY_VARIABLE;
use tnet_engine::backend::{Device, StepParameters, StepTime};
use tnet_engine::graph::*;
use tnet_engine::optim::Optimiser;

use crate::case::Case;
use crate::devices;
use crate::driver::{Emulator, run_on_gpu};
use crate::graph_fixture::{GraphFixture, shape};

/// A dense block and a convolution. Both have several variants on sm_90.
fn create_network_case(is_training: bool) -> Case {
    let case = GraphFixture::build_case("dense block and convolution".into(), |fixture| {
        let (input, target) = (fixture.add_random(shape(16, [1, 9, 17])), fixture.add_random(shape(32, [1, 9, 17])));
        let features = fixture.graph.dense_block(input, fixture.layout.declare_dense_block("block", 16));
        let filter = fixture.add_filter(16, 32, 3);
        let prediction = fixture.graph.conv(features, filter, false);
        fixture.export(prediction);
        if is_training {
            fixture.graph.add_loss(LossTerm { prediction, target, function: LossFunction::Squared, weight: 1.0 });
            fixture.graph =
                fixture.graph.build_backward(&BackwardOptions { update: true, ..BackwardOptions::default() });
        }
    });
    let create_step =
        |step| StepParameters { random_key: 0, loss_scale: 16.0, adam: Optimiser::default().compute_step(step, 0.001) };
    Case { runs: (0..if is_training { 3 } else { 1 }).map(create_step).collect(), ..case }
}

/// A convolution from 32 to 64 channels. Its input is 1x35x17.
fn create_conv_case(stride: usize, transposed: bool) -> Case {
    GraphFixture::build_case("convolution".into(), |fixture| {
        let input = fixture.add_random(shape(32, [1, 35, 17]));
        let filter = Filter { stride, transposed, ..fixture.add_filter(32, 64, 3) };
        let output = if transposed {
            fixture.graph.conv_with_output_size(input, filter, false, [70, 34])
        } else {
            fixture.graph.conv(input, filter, false)
        };
        fixture.export(output);
    })
}

/// Runs `case`, and returns the bits of its outputs, losses, gradients and parameters.
fn compute_result_bits(case: &Case, device: &Device) -> Vec<u64> {
    let state = case.run(device);
    assert!(!state.not_finite, "{}", case.name);
    let values = [state.outputs.concat(), state.losses, state.gradients, state.values].concat();
    values.into_iter().map(f64::to_bits).collect()
}

fn profile_case(case: &Case, device: &Device) -> Vec<StepTime> {
    let session = case.open_session(device);
    let mut program = session.compile(&case.graph).unwrap();
    case.run_once(&*session, &mut *program, &StepParameters::default());
    program.profile(&StepParameters::default()).unwrap()
}

fn create_emulator(cache: &TempDir) -> Emulator {
    Emulator::new()
        .with_setting("ARCH", 90)
        .with_setting("SMS", 2)
        .with_variable(CACHE_DIRECTORY_VARIABLE, cache.path())
}

fn list_cache_entries(directory: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(directory).into_iter().map(Result::unwrap);
    entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
}

/// The only cache entry of this process, which must run on an emulator from `create_emulator`.
fn find_cache_entry() -> PathBuf {
    let directory = PathBuf::from(std::env::var_os(CACHE_DIRECTORY_VARIABLE).unwrap());
    let [path] = list_cache_entries(&directory).try_into().unwrap();
    path
}

fn select_variants(variants: BTreeMap<String, &str>) {
    let options = json!({ "variants": variants, "single_stream": false, "disable_pdl": false });
    fs::write(find_cache_entry(), options.to_string()).unwrap();
}

#[test]
fn autotuned_inference_and_training_are_bit_identical_to_defaults() {
    run_on_gpu(|| {
        let cache = TempDir::new().unwrap();
        // SAFETY: on the emulator, each test body has its own process. On a real GPU, run these tests on one thread.
        unsafe { std::env::set_var(CACHE_DIRECTORY_VARIABLE, cache.path()) };
        for is_training in [false, true] {
            let case = create_network_case(is_training);
            let [expected, actual] =
                ["no-autotune", "autotune"].map(|tuning| compute_result_bits(&case, &devices::open(tuning, false)));
            assert!(actual == expected, "training: {is_training}");
        }
        assert_eq!(list_cache_entries(cache.path()).len(), 2, "both programs must have been tuned");
    });
}

#[test]
fn autotuned_suspended_step_is_bit_identical_to_defaults_on_the_emulator() {
    let cache = TempDir::new().unwrap();
    create_emulator(&cache).run(|| {
        let mut case = create_network_case(true);
        let expected = compute_result_bits(&case, &devices::open("no-autotune", false));
        case.graph.suspend_before_update();
        assert!(compute_result_bits(&case, &devices::open("autotune", false)) == expected);
        assert!(find_cache_entry().exists());
    });
}

#[test]
fn cached_result_skips_timing_runs_and_corrupt_entry_repeats_them() {
    let cache = TempDir::new().unwrap();
    let count_dense_launches = |should_corrupt_entry: bool| {
        let launches = create_emulator(&cache).collect_launch_counts(|| {
            if should_corrupt_entry {
                fs::write(find_cache_entry(), "{\"variants\": {").unwrap();
            }
            let case = create_network_case(false);
            let [expected, actual] =
                ["no-autotune", "autotune"].map(|tuning| compute_result_bits(&case, &devices::open(tuning, false)));
            assert!(actual == expected);
            assert!(serde_json::from_slice::<Value>(&fs::read(find_cache_entry()).unwrap()).is_ok());
        });
        launches.iter().filter(|launch| launch.kernel.starts_with("dense")).count()
    };
    let [cold_count, cached_count, corrupt_count] = [false, false, true].map(count_dense_launches);
    assert_eq!(cached_count, 2, "one launch per run");
    assert!(cold_count > cached_count);
    assert_eq!(corrupt_count, cold_count);
}

#[test]
fn short_job_is_not_tuned_by_default() {
    let cache = TempDir::new().unwrap();
    let launches =
        create_emulator(&cache).collect_launch_counts(|| _ = create_network_case(true).run(&devices::open_default()));
    assert_eq!(launches.iter().filter(|launch| launch.kernel == "adam").count(), 3);
    assert!(list_cache_entries(cache.path()).is_empty());
}

#[test]
fn every_conv_variant_is_bit_identical_to_default() {
    let cases: [(_, _, _, &[&str]); 3] = [
        // Stride, transposed, the start of the cache key, and the kernels.
        (1, false, "Stride1 1x35x17", &["conv_small", "conv_tall", "conv_medium", "conv_wide"]),
        (2, false, "Stride2 1x18x9", &["conv_down_small", "conv_down_medium"]),
        (2, true, "Transposed 1x70x34", &["conv_up_small", "conv_up_medium"]),
    ];
    for architecture in [86, 90] {
        for (stride, transposed, key_prefix, kernels) in cases {
            let cache = TempDir::new().unwrap();
            create_emulator(&cache).with_setting("ARCH", architecture).run(|| {
                let case = create_conv_case(stride, transposed);
                let expected = compute_result_bits(&case, &devices::open("no-autotune", true));
                let device = devices::open("autotune", true);
                let profile_conv =
                    || profile_case(&case, &device).into_iter().find(|step| step.kernel.starts_with("conv")).unwrap();
                let key = format!("{key_prefix}, 2/2 to 64, {} bytes", profile_conv().cost.bytes);
                for &kernel in kernels {
                    for variant in [kernel, &format!("{kernel}, persistent")] {
                        select_variants([(key.clone(), variant)].into());
                        assert_eq!(profile_conv().kernel, kernel, "sm_{architecture}: {variant} was not selected");
                        assert!(compute_result_bits(&case, &device) == expected, "sm_{architecture}: {variant}");
                    }
                }
            });
        }
    }
}

/// A skipped kernel takes no time, so only the comparison of results can reject it.
#[test]
fn faulty_variant_is_not_selected() {
    let cache = TempDir::new().unwrap();
    create_emulator(&cache).with_setting("FAULT", "skip").with_setting("FAULT_KERNEL", "conv_tall").run(|| {
        let case = create_conv_case(1, false);
        let [expected, actual] =
            ["no-autotune", "autotune"].map(|tuning| compute_result_bits(&case, &devices::open(tuning, false)));
        assert!(actual == expected);
        let entry = fs::read_to_string(find_cache_entry()).unwrap();
        assert!(!entry.contains("conv_tall"), "{entry}");
    });
}
