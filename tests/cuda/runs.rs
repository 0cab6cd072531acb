//! Program execution: uploads that overlap a run, programs that share a session, and overflow detection.

use tnet_engine::Error;
use tnet_engine::backend::cuda::TUNING_VARIABLE;
use tnet_engine::backend::{ParameterBuffer, StepParameters};
use tnet_engine::graph::*;
use tnet_engine::infer::Network;
use tnet_engine::model::Variant;
use tnet_engine::optim::Optimiser;

use crate::case::{Case, to_f32};
use crate::devices;
use crate::driver::{Emulator, create_gpu_command, run_on_gpu};
use crate::graph_fixture::{GraphFixture, shape};
use crate::seeded;

/// Runs an identity graph on an input that is large enough for a chunked upload.
fn assert_uploads_overlap_runs() {
    let (mut graph, shape) = (Graph::new(0), Shape::new(1, 16, 260, 260));
    let pixels = graph.add_input(shape, Sample::U8);
    let activations = graph.import_pixels(pixels, 1.0, 0.0, ConcatPrefix::None);
    graph.add_output(activations, Sample::U8);
    let mut program = devices::open_default().open_session(&[], 0).unwrap().compile(&graph).unwrap();
    let image = |seed: usize| (0..shape.element_count()).map(|index| (index % 251 + seed) as u8).collect::<Vec<_>>();
    let mut output = image(0);
    assert!(program.start(&StepParameters::default()).is_err(), "nothing has been uploaded");
    program.upload(&[&image(1)]).unwrap();
    // Each run's expected image, and the uploads issued during it.
    for (expected, uploads) in [(1, &[2][..]), (2, &[3, 4]), (4, &[]), (4, &[5]), (5, &[])] {
        program.start(&StepParameters::default()).unwrap();
        uploads.iter().for_each(|&seed| program.upload(&[&image(seed)]).unwrap());
        program.finish(&mut [&mut output]).unwrap();
        assert!(output == image(expected), "expected image {expected}");
    }
    // Dropping a running program must synchronise before it frees memory.
    program.start(&StepParameters::default()).unwrap();
}

#[test]
fn upload_during_run_does_not_change_its_output() {
    run_on_gpu(assert_uploads_overlap_runs);
}

#[test]
fn eager_upload_does_not_change_output_on_the_emulator() {
    Emulator::new().with_setting("EAGER", 1).run(assert_uploads_overlap_runs);
}

#[test]
fn concurrent_runs_on_one_session_match_serial_runs() {
    run_on_gpu(|| {
        let weights = seeded::generate_weights(Variant { levels: 1, trunk_pairs: 1, ..Variant::default() });
        let network = || Network::new(&devices::open_default(), &weights, Some(1)).unwrap();
        let dehaze = |network: &Network, width: usize| {
            let hazy: Vec<u8> = (0..width * 5 * 3).map(|index| (index * 7) as u8).collect();
            network.run_stages(width, 5, &hazy).unwrap()
        };
        let (serial_network, shared, widths) = (network(), &network(), [4, 9, 9, 17]);
        let concurrent_outputs = std::thread::scope(|scope| {
            widths.map(|width| scope.spawn(move || dehaze(shared, width))).map(|thread| thread.join().unwrap())
        });
        assert_eq!(concurrent_outputs, widths.map(|width| dehaze(&serial_network, width)));
    });
}

#[test]
fn training_step_repacks_weights_of_later_programs() {
    run_on_gpu(|| {
        let case = |is_training: bool| {
            GraphFixture::build_case("one filter".into(), |fixture| {
                let (input, filter) = (fixture.add_random(shape(16, [1, 4, 4])), fixture.add_filter(16, 16, 3));
                if is_training {
                    fixture.add_gradient_ops([Op::ConvWeightGradient { input, gradient: input, filter }]);
                    fixture.graph.ops.push(Op::Adam);
                } else {
                    let output = fixture.graph.conv(input, filter, false);
                    fixture.export(output);
                }
            })
        };
        let (training, mut inference, device) = (case(true), case(false), devices::open_default());
        let step_parameters =
            StepParameters { adam: Optimiser::default().compute_step(0, 0.1), ..StepParameters::default() };
        let session = training.open_session(&device);
        let [mut step, mut later] = [&training, &inference].map(|case| session.compile(&case.graph).unwrap());
        let before = inference.run_once(&*session, &mut *later, &step_parameters).outputs;
        inference.initial_state.values = training.run_once(&*session, &mut *step, &step_parameters).values;
        let after = inference.run_once(&*session, &mut *later, &step_parameters).outputs;
        assert!(after != before && after == inference.run(&device).outputs);
    });
}

/// Sets every value of the named tensors.
fn fill_parameters(mut case: Case, changes: &[(&str, f64)]) -> Case {
    for &(name, value) in changes {
        case.initial_state.values[case.layout.find(name).unwrap().param.range()].fill(value);
    }
    case
}

#[test]
fn overflow_is_reported_despite_mask_or_relu() {
    run_on_gpu(|| {
        let conv = |relu| {
            GraphFixture::build_case(format!("a convolution, ReLU: {relu}"), |fixture| {
                let (input, filter) =
                    (fixture.add_random_with(shape(16, [1, 5, 5]), |_| 1.0), fixture.add_filter(16, 16, 3));
                let (mask, output) = (
                    fixture.add_random_with(shape(16, [1, 5, 5]), |_| 0.0),
                    fixture.add_uninitialised(shape(16, [1, 5, 5])),
                );
                fixture.graph.ops.push(Op::Conv {
                    input,
                    filter,
                    relu,
                    epilogue: Epilogue { output, accumulate: None, relu_mask: Some(mask) },
                });
                fixture.export(output);
            })
        };
        let dense = GraphFixture::build_case("a dense block".into(), |fixture| {
            let input = fixture.add_random_with(shape(16, [1, 5, 70]), |_| 1.0);
            let output = fixture.graph.dense_block(input, fixture.layout.declare_dense_block("block", 16));
            fixture.export(output);
        });
        let layer = "block.residual_dense_layers.0.conv.weight";
        let rows = [
            (fill_parameters(conv(false), &[("conv_1.weight", -1000.0)]), true),
            (fill_parameters(conv(true), &[("conv_1.weight", -1e6)]), true),
            // The sum is in fp32, so this ReLU's zero is exact.
            (fill_parameters(conv(true), &[("conv_1.weight", -1000.0)]), false),
            (fill_parameters(dense.clone(), &[(layer, 1000.0), ("block.conv_1x1.weight", 0.0)]), true),
            (fill_parameters(dense, &[(layer, -1000.0)]), false),
        ];
        for (case, overflows) in rows {
            assert_eq!(case.run(&devices::open_default()).not_finite, overflows, "{}", case.name);
        }
    });
}

#[test]
fn overflowing_loss_scale_skips_update() {
    run_on_gpu(|| {
        let case = GraphFixture::build_case("a step".into(), |fixture| {
            let [input, target] = [(); 2].map(|()| fixture.add_random(shape(16, [2, 5, 6])));
            let prediction = fixture.graph.dense_block(input, fixture.layout.declare_dense_block("block", 16));
            fixture.graph.add_loss(LossTerm { prediction, target, function: LossFunction::Squared, weight: 1.0 });
            fixture.graph =
                fixture.graph.build_backward(&BackwardOptions { update: true, ..BackwardOptions::default() });
        });
        let session = case.open_session(&devices::open_default());
        let mut program = session.compile(&case.graph).unwrap();
        for (loss_scale, skipped) in [(1e9, true), (1024.0, false)] {
            let step_parameters =
                StepParameters { random_key: 0, loss_scale, adam: Optimiser::default().compute_step(0, 0.01) };
            assert_eq!(case.run_once(&*session, &mut *program, &step_parameters).not_finite, skipped);
            assert_eq!(session.read(ParameterBuffer::Values).unwrap() == to_f32(&case.initial_state.values), skipped);
        }
    });
}

#[test]
fn out_of_range_parameters_are_rejected() {
    run_on_gpu(|| {
        let case = GraphFixture::build_case("a convolution".into(), |fixture| {
            let (input, filter) = (fixture.add_random(shape(16, [1; 3])), fixture.add_filter(16, 16, 3));
            fixture.graph.conv(input, filter, false);
        });
        let session = devices::open_default().open_session(&[0.0; 100], 0).unwrap();
        assert!(matches!(session.compile(&case.graph), Err(Error::Usage(_))));
    });
}

#[test]
fn unknown_tuning_is_named_in_error() {
    let mut command = create_gpu_command();
    command.env(TUNING_VARIABLE, "huge").args(["infer", "--device", "cuda", crate::commands::PHOTO, "-o"]);
    let directory = tempfile::tempdir().unwrap();
    let output = command.arg(directory.path().join("result.png")).output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("\"huge\""));
}

#[test]
fn invalid_launch_during_capture_returns_error() {
    Emulator::new().run_expecting_error("outside 1 to 65535", || {
        // Exceeds the maximum gridDim.y.
        const EIGENBASIS_COUNT: usize = 70_000;
        let mut graph = Graph::new(EIGENBASIS_COUNT);
        graph.eigenbases.extend((0..EIGENBASIS_COUNT).map(|weight_offset| Eigenbasis {
            weight_offset,
            shape: [1; 3],
            matrix_offset: EIGENBASIS_COUNT,
        }));
        graph.ops.extend([Op::ZeroGradients, Op::GradientNorm, Op::Adam]);
        let session =
            crate::devices::open_default().open_session(&vec![1.0; EIGENBASIS_COUNT + 6], EIGENBASIS_COUNT).unwrap();
        assert!(session.compile(&graph).err().unwrap().to_string().contains("adam"));
    });
}
