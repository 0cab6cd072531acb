//! Convolutions and dense blocks, forward and backward.

use tnet_engine::graph::*;

use crate::case::Case;
use crate::devices::{DeviceKind, test_on_each_device};
use crate::graph_fixture::{
    GraphFixture, MULTIPLE_ROUNDING_TOLERANCE, SINGLE_ROUNDING_TOLERANCE, Size, assert_matches_reference, shape,
};

/// Sizes: one pixel, one row, one column, odd dimensions; full and partial tiles; wide and tall, spanning many regions.
const SMALL: [Size; 4] = [[1, 1, 1], [2, 1, 6], [1, 5, 1], [3, 7, 9]];
const MEDIUM: [Size; 2] = [[1, 16, 16], [2, 18, 35]];
const LARGE: [Size; 3] = [[1, 10, 331], [1, 301, 6], [1, 67, 70]];

/// Input and output channels, kernel, stride, and whether it is transposed.
type Geometry = (usize, usize, usize, usize, bool);

const GEOMETRIES: [Geometry; 21] = [
    (6, 16, 3, 1, false),
    (16, 3, 3, 1, false),
    (3, 64, 3, 1, false),
    (16, 32, 3, 1, false),
    (32, 16, 3, 1, false),
    (32, 8, 3, 1, false),
    (8, 8, 3, 1, false),
    (64, 64, 3, 1, false),
    (128, 256, 3, 1, false),
    (256, 64, 3, 1, false),
    (16, 16, 3, 2, false),
    (32, 32, 3, 2, false),
    (128, 128, 3, 2, false),
    (32, 32, 3, 2, true),
    (64, 64, 3, 2, true),
    (256, 256, 3, 2, true),
    (8, 1, 1, 1, false),
    (16, 2, 1, 1, false),
    (32, 16, 1, 1, false),
    (16, 32, 1, 1, false),
    (64, 256, 1, 1, false),
];

/// Returns fewer sizes as the number of `multiply_adds` per pixel increases.
fn select_sizes(multiply_adds: usize) -> Vec<Size> {
    match multiply_adds {
        ..25_000 => [&SMALL[..], &MEDIUM, &LARGE].concat(),
        25_000..60_000 => [&SMALL[..], &MEDIUM].concat(),
        _ => vec![SMALL[0], [2, 5, 9]],
    }
}

/// `build` receives the filter, its input and output shapes, and the case index.
fn build_conv_cases(build: impl Fn(&mut GraphFixture, Filter, [Shape; 2], usize)) -> Vec<Case> {
    let mut cases = Vec::new();
    for (inputs, outputs, kernel, stride, transposed) in GEOMETRIES {
        for high_res @ [images, height, width] in select_sizes(inputs * outputs * kernel * kernel / (stride * stride)) {
            let low_res = [images, height.div_ceil(stride), width.div_ceil(stride)];
            let (from, to) = if transposed { (low_res, high_res) } else { (high_res, low_res) };
            let (case_index, kind) = (cases.len(), if transposed { " transposed" } else { "" });
            let name = format!("#{case_index} {inputs}->{outputs} {kernel}x{kernel}/{stride}{kind} {high_res:?}");
            cases.push(GraphFixture::build_case(name, |fixture| {
                let filter = Filter { stride, transposed, ..fixture.add_filter(inputs, outputs, kernel) };
                let filter = Filter { bias: filter.bias.filter(|_| case_index % 5 != 0), ..filter };
                build(fixture, filter, [shape(inputs, from), shape(outputs, to)], case_index);
            }));
        }
    }
    cases
}

pub fn build_conv_forward_cases() -> Vec<Case> {
    build_conv_cases(|fixture, filter, [from, to], case_index| {
        let input = fixture.add_random(from);
        let output = fixture.graph.conv_with_output_size(input, filter, case_index % 2 == 0, [to.height, to.width]);
        fixture.export(output);
    })
}

fn conv_forward_matches_reference(kind: DeviceKind) {
    assert_matches_reference(kind, SINGLE_ROUNDING_TOLERANCE, build_conv_forward_cases());
}
test_on_each_device!(conv_forward_matches_reference);

fn conv_input_gradient_matches_reference(kind: DeviceKind) {
    let cases = build_conv_cases(|fixture, filter, [from, to], case_index| {
        let input = fixture.add_random(to);
        fixture.add_op_with_epilogue(from, case_index, |epilogue| Op::Conv {
            input,
            filter: filter.adjoint(),
            relu: false,
            epilogue,
        });
    });
    assert_matches_reference(kind, SINGLE_ROUNDING_TOLERANCE, cases);
}
test_on_each_device!(conv_input_gradient_matches_reference);

fn conv_weight_gradient_matches_reference(kind: DeviceKind) {
    let cases = build_conv_cases(|fixture, filter, [from, to], _| {
        // Small cases use the same weights twice, as weight sharing between stages does.
        let use_count = if from.pixel_count() < 100 { 2 } else { 1 };
        let ops: Vec<_> = (0..use_count)
            .map(|_| Op::ConvWeightGradient {
                input: fixture.add_random(from),
                gradient: fixture.add_random(to),
                filter,
            })
            .collect();
        fixture.add_gradient_ops(ops);
    });
    assert_matches_reference(kind, SINGLE_ROUNDING_TOLERANCE, cases);
}
test_on_each_device!(conv_weight_gradient_matches_reference);

fn build_dense_block_cases(build: impl Fn(&mut GraphFixture, DenseBlock, Shape, usize)) -> Vec<Case> {
    let rows = [16, 32, 64, 256]
        .into_iter()
        .flat_map(|channels| select_sizes(1500 * channels).into_iter().map(move |size| (channels, size)));
    let case = |(case_index, (channels, size))| {
        GraphFixture::build_case(format!("#{case_index} {channels} channels {size:?}"), |fixture| {
            let block = fixture.layout.declare_dense_block("block", channels);
            build(fixture, block, shape(channels, size), case_index);
        })
    };
    rows.enumerate().map(case).collect()
}

fn get_hidden_shape(shape: Shape) -> Shape {
    shape.with_channels(DENSE_LAYERS * CHANNEL_BLOCK_SIZE)
}

/// As in inference, the hidden activations are not read.
pub fn build_dense_block_forward_cases() -> Vec<Case> {
    build_dense_block_cases(|fixture, block, shape, _| {
        let input = fixture.add_random(shape);
        let output = fixture.graph.dense_block(input, block);
        fixture.export(output);
    })
}

fn dense_block_forward_matches_reference(kind: DeviceKind) {
    assert_matches_reference(kind, MULTIPLE_ROUNDING_TOLERANCE, build_dense_block_forward_cases());
}
test_on_each_device!(dense_block_forward_matches_reference);

fn dense_block_hidden_activations_match_reference(kind: DeviceKind) {
    let cases = build_dense_block_cases(|fixture, block, shape, _| {
        let (input, hidden, output) = (
            fixture.add_random(shape),
            fixture.add_uninitialised(get_hidden_shape(shape)),
            fixture.add_uninitialised(shape),
        );
        fixture.graph.ops.push(Op::DenseBlock { input, block, hidden, output });
        fixture.export(hidden);
        fixture.export(output);
    });
    assert_matches_reference(kind, MULTIPLE_ROUNDING_TOLERANCE, cases);
}
test_on_each_device!(dense_block_hidden_activations_match_reference);

fn dense_block_input_gradient_matches_reference(kind: DeviceKind) {
    let cases = build_dense_block_cases(|fixture, block, shape, case_index| {
        let (gradient, hidden) = (fixture.add_random(shape), fixture.add_random_relu(get_hidden_shape(shape)));
        let hidden_gradient = fixture.add_uninitialised(get_hidden_shape(shape));
        fixture.add_op_with_epilogue(shape, case_index, |epilogue| Op::DenseBlockBackward {
            gradient,
            block,
            hidden,
            hidden_gradient,
            epilogue,
        });
        fixture.export(hidden_gradient);
    });
    assert_matches_reference(kind, MULTIPLE_ROUNDING_TOLERANCE, cases);
}
test_on_each_device!(dense_block_input_gradient_matches_reference);

fn dense_block_weight_gradient_matches_reference(kind: DeviceKind) {
    let cases = build_dense_block_cases(|fixture, block, shape, _| {
        let [input, gradient] = [shape; 2].map(|shape| fixture.add_random(shape));
        let (hidden, hidden_gradient) =
            (fixture.add_random_relu(get_hidden_shape(shape)), fixture.add_random(get_hidden_shape(shape)));
        let use_count = if shape.pixel_count() < 100 { 2 } else { 1 };
        fixture.add_gradient_ops(vec![
            Op::DenseBlockWeightGradient { input, hidden, gradient, hidden_gradient, block };
            use_count
        ]);
    });
    assert_matches_reference(kind, SINGLE_ROUNDING_TOLERANCE, cases);
}
test_on_each_device!(dense_block_weight_gradient_matches_reference);

/// The decoder sequence that back ends fuse: lateral dense block, both convolutions and the weighted sum.
pub fn build_up_block_cases() -> Vec<Case> {
    let case = |(case_index, size @ [images, height, width]): (usize, Size)| {
        GraphFixture::build_case(format!("#{case_index} {size:?}"), |fixture| {
            let (lateral, low_res) = (
                fixture.add_random(shape(16, size)),
                fixture.add_random(shape(32, [images, height.div_ceil(2), width.div_ceil(2)])),
            );
            let up = Filter { stride: 2, transposed: true, ..fixture.add_filter(32, 32, 3) };
            let reduction = fixture.add_filter(32, 16, if case_index % 4 == 1 { 1 } else { 3 });
            let [alpha, beta] =
                ["alpha", "beta"].map(|name| Factor::PerChannel(fixture.layout.declare_constant(name, &[16], 0.0)));
            let lateral = fixture.graph.dense_block(lateral, fixture.layout.declare_dense_block("lateral", 16));
            let upsampled = fixture.graph.conv_with_output_size(low_res, up, true, [height, width]);
            let upsampled = fixture.graph.conv(upsampled, reduction, true);
            let sum = if case_index % 3 == 0 {
                fixture.graph.sum(lateral, upsampled)
            } else {
                fixture.graph.weighted_sum((lateral, alpha), (upsampled, beta))
            };
            fixture.export(sum);
        })
    };
    select_sizes(0).into_iter().enumerate().map(case).collect()
}

fn fused_up_block_matches_reference(kind: DeviceKind) {
    assert_matches_reference(kind, MULTIPLE_ROUNDING_TOLERANCE, build_up_block_cases());
}
test_on_each_device!(fused_up_block_matches_reference);
