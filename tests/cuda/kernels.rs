//! Each tile shape and operator fusion, at sizes that span several tiles and wrap every ring buffer.

use std::collections::HashSet;

use tnet_engine::graph::*;

use crate::case::{Case, Failures, find_max_abs, subtract};
use crate::devices::{self, DeviceKind};
use crate::driver::{Emulator, run_on_gpu};
use crate::graph_fixture::{
    GraphFixture, MULTIPLE_ROUNDING_TOLERANCE, SINGLE_ROUNDING_TOLERANCE, Size, assert_matches_reference, shape,
};
use crate::reference::Tensor;

const TILE_TUNINGS: DeviceKind = DeviceKind(&["small", "tall", "medium", "wide"]);
const FUSION_TUNINGS: DeviceKind = DeviceKind(&["small", "tall", "wide", "no-folding"]);
/// Odd dimensions that exceed the tallest and the widest tile.
const SIZE: Size = [2, 35, 19];

fn create_conv_case((inputs, outputs, kernel, stride, transposed): (usize, usize, usize, usize, bool)) -> Case {
    GraphFixture::build_case(
        format!("{inputs}->{outputs} {kernel}x{kernel}/{stride}, transposed: {transposed}"),
        |fixture| {
            let (high_res, low_res) = ([2, 35, 17 * stride], [2, 35usize.div_ceil(stride), 17]);
            let (from, to) = if transposed { (low_res, high_res) } else { (high_res, low_res) };
            let filter = Filter { stride, transposed, ..fixture.add_filter(inputs, outputs, kernel) };
            let input = fixture.add_random(shape(inputs, from));
            fixture.add_op_with_epilogue(shape(outputs, to), 3, |epilogue| Op::Conv {
                input,
                filter,
                relu: stride == 2,
                epilogue,
            });
        },
    )
}

#[test]
fn conv_matches_reference_with_every_tile() {
    // Five input channel blocks wrap the deepest pipeline, and five output channel blocks give partial groups.
    let geometries = [(80, 72, 3, 1, false), (80, 72, 1, 1, false), (48, 40, 3, 2, false), (80, 40, 3, 2, true)];
    run_on_gpu(|| assert_matches_reference(TILE_TUNINGS, SINGLE_ROUNDING_TOLERANCE, geometries.map(create_conv_case)));
}

/// With one multiprocessor, even these sizes give a block several tiles.
#[test]
fn persistent_conv_matches_reference_on_the_emulator() {
    let geometries = [(48, 72, 3, 1, false), (64, 40, 1, 1, false), (32, 40, 3, 2, false), (64, 40, 3, 2, true)];
    let emulator = Emulator::new().with_setting("ARCH", 90).with_setting("SMS", 1);
    let counts = emulator.collect_launch_counts(|| {
        assert_matches_reference(TILE_TUNINGS, SINGLE_ROUNDING_TOLERANCE, geometries.map(create_conv_case))
    });
    let persistent_launches =
        counts.iter().filter(|launch| launch.kernel.starts_with("conv") && launch.block_count <= 4);
    assert_eq!(persistent_launches.map(|launch| &launch.kernel).collect::<HashSet<_>>().len(), 8);
}

#[test]
fn wide_dense_block_matches_reference_with_every_tile() {
    run_on_gpu(|| {
        let case = GraphFixture::build_case("dense".into(), |fixture| {
            let (block, shape) = (fixture.layout.declare_dense_block("block", 64), shape(64, [1, 34, 17]));
            let [input, gradient] = [shape; 2].map(|shape| fixture.add_random(shape));
            let output = fixture.graph.dense_block(input, block);
            fixture.export(output);
            let (hidden, hidden_gradient) = (fixture.add_random_relu(shape), fixture.add_uninitialised(shape));
            fixture.add_op_with_epilogue(shape, 3, |epilogue| Op::DenseBlockBackward {
                gradient,
                block,
                hidden,
                hidden_gradient,
                epilogue,
            });
        });
        assert_matches_reference(TILE_TUNINGS, MULTIPLE_ROUNDING_TOLERANCE, [case]);
    });
}

/// A convolution of 16 input channels, followed by the operations that `build` adds.
fn create_conv_consumer_case(
    name: &str,
    outputs: usize,
    relu: bool,
    build: impl FnOnce(&mut GraphFixture, Id, Id),
) -> Case {
    GraphFixture::build_case(name.into(), |fixture| {
        let (input, other) = (fixture.add_random(shape(16, SIZE)), fixture.add_random(shape(outputs, SIZE)));
        let filter = fixture.add_filter(16, outputs, 3);
        let result = fixture.graph.conv(input, filter, relu);
        build(fixture, result, other);
    })
}

fn create_fusion_cases() -> Vec<Case> {
    let weighted_sum = create_conv_consumer_case("weighted sum", 72, true, |fixture, result, other| {
        let [alpha, beta] =
            ["alpha", "beta"].map(|name| Factor::PerChannel(fixture.layout.declare_constant(name, &[72], 0.0)));
        let sum = fixture.graph.weighted_sum((other, alpha), (result, beta));
        [sum, result].into_iter().for_each(|activations| fixture.export(activations));
    });
    let norm = create_conv_consumer_case("norm", 72, false, |fixture, result, _| {
        let norm = fixture.add_batch_norm(72);
        let output = fixture.graph.batch_norm(result, norm, false);
        fixture.export(output);
    });
    let pool = create_conv_consumer_case("pool", 72, false, |fixture, result, _| {
        let pooled = fixture.graph.max_pool(result);
        fixture.export(pooled);
    });
    let pixels = create_conv_consumer_case("pixels", 3, true, |fixture, result, _| {
        fixture.export(result);
        let next = fixture.graph.import_pixels(fixture.graph.inputs[1], 2.0, -1.0, ConcatPrefix::Buffer(result));
        fixture.export(next);
    });
    let losses = GraphFixture::build_case("losses and pooling".into(), |fixture| {
        let (prediction, target) = (fixture.add_random_relu(shape(24, SIZE)), fixture.add_random(shape(24, SIZE)));
        let (pooled, pooled_target) = (fixture.graph.max_pool(prediction), fixture.add_random(shape(24, [2, 17, 9])));
        fixture.graph.add_loss(LossTerm { prediction, target, function: LossFunction::SmoothL1, weight: 9000.0 });
        fixture.graph.add_loss(LossTerm {
            prediction: pooled,
            target: pooled_target,
            function: LossFunction::Squared,
            weight: 2000.0,
        });
        fixture.graph = fixture
            .graph
            .build_backward(&BackwardOptions { retained_gradients: vec![prediction], ..BackwardOptions::default() });
    });
    vec![weighted_sum, norm, pool, pixels, losses]
}

#[test]
fn fused_ops_match_reference() {
    run_on_gpu(|| assert_matches_reference(FUSION_TUNINGS, SINGLE_ROUNDING_TOLERANCE, create_fusion_cases()));
}

#[test]
fn fused_ops_launch_no_separate_kernels_on_the_emulator() {
    let counts = Emulator::new()
        .collect_launch_counts(|| create_fusion_cases().iter().for_each(|case| _ = case.run(&devices::open_default())));
    let launches = |name: &str| counts.iter().filter(|launch| launch.kernel == name).count();
    // The one unfused max pooling has no preceding convolution.
    assert_eq!(["weighted_sum", "norm_forward", "max_pool", "loss_and_unpool"].map(launches), [0, 0, 1, 2]);
}

/// The fused backward kernel reads the fused forward kernel's ReLU masks. The reference receives the GPU's hidden
/// activations, so that rounding cannot change a mask.
fn assert_fused_backward_matches_reference(sizes: &[Size]) {
    let (device, mut failures) = (devices::open("", true), Failures::default());
    for (index, &size) in sizes.iter().enumerate() {
        let (shape, hidden_shape) = (shape(16, size), shape(64, size));
        let case = |reference_hidden: Option<Tensor>| {
            GraphFixture::build_case(format!("{size:?}"), |fixture| {
                let block = fixture.layout.declare_dense_block("block", 16);
                let [input, gradient] = [shape; 2].map(|shape| fixture.add_random(shape));
                let (computed_hidden, output, hidden_gradient) = (
                    fixture.add_uninitialised(hidden_shape),
                    fixture.add_uninitialised(shape),
                    fixture.add_uninitialised(hidden_shape),
                );
                fixture.graph.ops.push(Op::DenseBlock { input, block, hidden: computed_hidden, output });
                let uses_reference_hidden = reference_hidden.is_some();
                let pixels = fixture.add_pixels(
                    reference_hidden.unwrap_or(crate::seeded::generate_image(0, hidden_shape)),
                    Sample::F32,
                );
                let hidden = if uses_reference_hidden {
                    fixture.graph.import_pixels(pixels, 1.0, 0.0, ConcatPrefix::None)
                } else {
                    computed_hidden
                };
                [computed_hidden, output].into_iter().for_each(|activations| fixture.export(activations));
                fixture.add_op_with_epilogue(shape, 3 - index % 4, |epilogue| Op::DenseBlockBackward {
                    gradient,
                    block,
                    hidden,
                    hidden_gradient,
                    epilogue,
                });
                fixture.export(hidden_gradient);
            })
        };
        let actual = case(None).run(&device);
        let expected = case(Some(Tensor { shape: hidden_shape, data: actual.outputs[0].clone() })).run_reference();
        assert!(!actual.not_finite);
        for (index, (actual, expected)) in actual.outputs.iter().zip(&expected.outputs).enumerate() {
            let error = find_max_abs(&subtract(actual, expected)) / find_max_abs(expected);
            failures.check(format_args!("{size:?}, output {index}"), error, MULTIPLE_ROUNDING_TOLERANCE[1]);
        }
    }
    failures.assert_empty();
}

#[test]
fn fused_dense_block_matches_reference_at_strip_boundaries() {
    // Strips that cross images; exactly full strips in each pass; and one extra column.
    run_on_gpu(|| {
        assert_fused_backward_matches_reference(&[
            [3, 29, 45],
            [1, 1, 1],
            [1, 3, 64],
            [1, 2, 65],
            [1, 2, 120],
            [1, 2, 122],
            [1, 2, 123],
            [40, 2, 1],
        ])
    });
}

#[test]
fn every_strip_partition_matches_reference_on_the_emulator() {
    for multiprocessors in [1, 2, 132] {
        Emulator::new()
            .with_setting("SMS", multiprocessors)
            .run(|| assert_fused_backward_matches_reference(&[[2, 25, 62]]));
    }
}
