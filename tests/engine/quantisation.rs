//! CPU inference with 16-bit integer operands, which needs AVX2.
#![cfg(target_arch = "x86_64")]

use image::imageops::{self, FilterType};
use tnet_engine::backend::cpu::InstructionSet;
use tnet_engine::backend::{Device, DeviceChoice, DeviceOptions};
use tnet_engine::graph::Filter;
use tnet_engine::infer::Network;
use tnet_engine::media::read_rgb8;
use tnet_engine::model::{Initialisation, Outputs, Weights};

use crate::case::{Case, find_max_abs, subtract, to_f32, to_f64};
use crate::convolution::{build_conv_forward_cases, build_dense_block_forward_cases, build_up_block_cases};
use crate::graph_fixture::{GraphFixture, assert_devices_match_reference, shape};
use crate::models::{SMALL, batch, create_inference_case};
use crate::reference::Tensor;

/// The maximum error relative to the largest value. Rounding to 16 bits is 1.5e-5, and Winograd amplifies it.
const TOLERANCE: f64 = 1e-3;
/// For periodic inputs, whose rounding errors add coherently while the outputs cancel. An overflow gives an error above 1.
const OVERFLOW_TOLERANCE: f64 = 1e-2;

fn open_avx2(options: DeviceOptions) -> Device {
    let options = DeviceOptions { choice: DeviceChoice::Cpu, instruction_set: Some(InstructionSet::Avx2), ..options };
    Device::open_unverified(&options).unwrap()
}

fn allow_quantisation(mut case: Case) -> Case {
    case.graph.allows_quantisation = true;
    case
}

#[track_caller]
fn assert_quantised_matches_reference(tolerance: f64, cases: impl IntoIterator<Item = Case>) {
    let devices =
        [1, 3].map(|threads| open_avx2(DeviceOptions { threads: Some(threads), checked: true, ..Default::default() }));
    assert_devices_match_reference(&devices, [tolerance; 2], cases.into_iter().map(allow_quantisation));
}

#[test]
fn quantised_conv_matches_reference() {
    assert_quantised_matches_reference(TOLERANCE, build_conv_forward_cases());
}

#[test]
fn quantised_dense_block_matches_reference() {
    assert_quantised_matches_reference(TOLERANCE, build_dense_block_forward_cases());
}

#[test]
fn quantised_up_block_matches_reference() {
    assert_quantised_matches_reference(TOLERANCE, build_up_block_cases());
}

/// A convolution from 32 to 16 channels without a bias, with every weight 1 and the given input.
fn build_uniform_filter_case(kernel: usize, stride: usize, get_input: impl Fn(usize, usize) -> f64) -> Case {
    let input_shape = shape(32, [1, 12, 12]);
    let mut case = GraphFixture::build_case(format!("{kernel}x{kernel}/{stride}"), |fixture| {
        let filter = Filter { stride, bias: None, ..fixture.add_filter(32, 16, kernel) };
        let input = fixture.add_random(input_shape);
        let output = fixture.graph.conv(input, filter, false);
        fixture.export(output);
    });
    case.initial_state.values.fill(1.0);
    case.inputs[0] = Tensor::from_fn(input_shape, |[_, _, y, x]| get_input(y, x));
    case
}

/// Equal weights and equal magnitudes maximise the integer sums. Each Winograd point reaches its bound for one of the
/// 16 sign patterns with period 4.
#[test]
fn quantised_sums_do_not_overflow_at_any_magnitude() {
    let mut cases = Vec::new();
    for (kernel, stride) in [(3, 1), (3, 2), (1, 1)] {
        for pattern in 0..16 {
            let get_sign = |position: usize| if pattern >> (position % 4) & 1 == 1 { -1.0 } else { 1.0 };
            let magnitude = [1.0, 2f64.powi(-20), 2f64.powi(60)][pattern % 3];
            cases.push(build_uniform_filter_case(kernel, stride, |y, x| magnitude * get_sign(y) * get_sign(x)));
        }
        cases.push(build_uniform_filter_case(kernel, stride, |_, _| 0.0));
    }
    assert_quantised_matches_reference(OVERFLOW_TOLERANCE, cases);
}

#[test]
fn quantisation_propagates_non_finite_inputs_and_weights() {
    let device = open_avx2(DeviceOptions::default());
    for (kernel, stride) in [(3, 1), (3, 2), (1, 1)] {
        for value in [f64::NAN, f64::INFINITY] {
            let bad_input =
                build_uniform_filter_case(kernel, stride, |y, x| if (y, x) == (4, 6) { value } else { 1.0 });
            let mut bad_weight = build_uniform_filter_case(kernel, stride, |_, _| 1.0);
            bad_weight.initial_state.values[bad_weight.layout.find("conv_1.weight").unwrap().param.offset] = value;
            for (name, case) in [("input", bad_input), ("weight", bad_weight)] {
                assert!(
                    allow_quantisation(case).run(&device).not_finite,
                    "{kernel}x{kernel}/{stride}: {name} of {value}"
                );
            }
        }
    }
}

/// The error in 8-bit levels of `network`, which holds `weights`, on a thumbnail of the sample.
fn measure_sample_error(network: &Network, weights: &Weights) -> f64 {
    let (width, height) = (67, 41);
    let sample =
        imageops::resize(&read_rgb8("samples/hazy.jpg".as_ref()).unwrap(), width, height, FilterType::Triangle);
    let batch = batch([1, height as usize, width as usize], weights.resolve_stages(None));
    let pixels: Vec<f64> = sample.iter().map(|&sample| f64::from(sample) / 255.0).collect();
    let inputs = vec![Tensor::from_pixels(batch.shape(), &pixels)];
    let expected = Case { inputs, ..create_inference_case(weights, batch, Outputs::Last) }.run_reference();
    let actual = network.run_batch(batch, Outputs::Last, &to_f32(&pixels)).unwrap();
    255.0 * find_max_abs(&subtract(&Tensor::from_pixels(batch.shape(), &to_f64(&actual[0])).data, &expected.outputs[0]))
}

#[test]
fn built_in_model_passes_check_and_is_within_half_a_level() {
    let (device, mut weights) = (open_avx2(DeviceOptions::default()), Weights::built_in().unwrap());
    // The unmodified model would skip the check.
    weights.values[0] = weights.values[0].next_up();
    let network = Network::new(&device, &weights, None).unwrap();
    assert_eq!(network.is_quantised(), device.prefers_quantisation());
    let error = measure_sample_error(&network, &weights);
    assert!(error < 0.5, "{error} levels");
}

#[test]
fn ill_conditioned_weights_run_in_fp32() {
    let device = open_avx2(DeviceOptions::default());
    let mut weights = Weights { stages: Some(1), ..Weights::initialise(SMALL, Initialisation::Identity, 0) };
    assert_eq!(Network::new(&device, &weights, None).unwrap().is_quantised(), device.prefers_quantisation());

    // Feature 15 becomes large, and never reaches the output. It determines the scale of the features that do.
    for entry in weights.build_architecture().unwrap().layout().entries() {
        let values = &mut weights.values[entry.param.range()];
        match entry.name.as_str() {
            "conv_in.bias" => values[15] = 1000.0,
            "conv_out.weight" => values.chunks_mut(16 * 9).for_each(|filters| filters[15 * 9..].fill(0.0)),
            name if name.contains("conv_1x1") || name.contains("sample_module") => values.fill(0.0),
            _ => {}
        }
    }
    let network = Network::new(&device, &weights, None).unwrap();
    assert!(!network.is_quantised());
    let error = measure_sample_error(&network, &weights);
    assert!(error < 0.01, "{error} levels");
}

#[test]
fn full_precision_disables_quantisation() {
    let (device, weights) =
        (open_avx2(DeviceOptions { full_precision: true, ..Default::default() }), Weights::built_in().unwrap());
    assert!(!Network::new(&device, &weights, None).unwrap().is_quantised());
}
