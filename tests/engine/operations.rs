//! Forward and backward tests of all operations except convolutions and the optimiser.

use tnet_engine::backend::StepParameters;
use tnet_engine::graph::*;
use tnet_engine::optim::Optimiser;

use crate::case::Case;
use crate::devices::{DeviceKind, test_on_each_device};
use crate::graph_fixture::{
    GraphFixture, MULTIPLE_ROUNDING_TOLERANCE, SINGLE_ROUNDING_TOLERANCE, Size, assert_matches_reference, shape,
};
use crate::seeded;

const SIZES: [Size; 5] = [[1, 1, 1], [3, 2, 3], [2, 7, 9], [1, 5, 331], [2, 45, 38]];

/// `build` receives each shape and the case index.
fn build_cases(channels: &[usize], sizes: &[Size], build: impl Fn(&mut GraphFixture, Shape, usize)) -> Vec<Case> {
    let rows = channels.iter().flat_map(|&channels| sizes.iter().map(move |&size| (channels, size)));
    let case = |(case_index, (channels, size))| {
        GraphFixture::build_case(format!("#{case_index} {channels} channels {size:?}"), |fixture| {
            build(fixture, shape(channels, size), case_index)
        })
    };
    rows.enumerate().map(case).collect()
}

fn pixel_conversion_matches_reference(kind: DeviceKind) {
    let cases = [Sample::U8, Sample::F32].map(|sample| {
        build_cases(&[3], &SIZES, |fixture, shape, _| {
            let pixels = fixture.add_pixels(seeded::generate_image(1, shape), sample);
            for prefix in [ConcatPrefix::None, ConcatPrefix::Duplicate, ConcatPrefix::Buffer(fixture.add_random(shape))]
            {
                let activations = fixture.graph.import_pixels(pixels, 2.0, -1.0, prefix);
                fixture.export(activations);
            }
            let out_of_range = fixture.add_random_with(shape, |noise| noise + 0.5);
            fixture.graph.add_output(out_of_range, sample);
        })
    });
    assert_matches_reference(kind, SINGLE_ROUNDING_TOLERANCE, cases.concat());
}
test_on_each_device!(pixel_conversion_matches_reference);

/// A single non-finite input must be reported, even after ReLU and clamping.
fn non_finite_input_is_reported(kind: DeviceKind) {
    let cases =
        [f64::NAN, f64::INFINITY].into_iter().flat_map(|invalid| [(invalid, Sample::U8), (invalid, Sample::F32)]);
    let case = |(invalid, sample): (f64, Sample), through_relu: bool| {
        GraphFixture::build_case(format!("{invalid} to {sample:?}, through ReLU: {through_relu}"), |fixture| {
            let mut image = seeded::generate_image(1, shape(3, [2, 9, 35]));
            *image.data.last_mut().unwrap() = invalid;
            let pixels = fixture.add_pixels(image, Sample::F32);
            let mut activations = fixture.graph.import_pixels(pixels, 1.0, 0.0, ConcatPrefix::None);
            if through_relu {
                let filter = fixture.add_filter(3, 3, 3);
                activations = fixture.graph.conv(activations, filter, true);
            }
            fixture.graph.add_output(activations, sample);
        })
    };
    assert_matches_reference(
        kind,
        SINGLE_ROUNDING_TOLERANCE,
        cases.flat_map(|row| [case(row, false), case(row, true)]),
    );
}
test_on_each_device!(non_finite_input_is_reported);

fn add_factors(fixture: &mut GraphFixture, channels: usize) -> [Factor; 3] {
    let [scalar, per_channel] =
        [("alpha", 1), ("coefficient", channels)].map(|(name, len)| fixture.layout.declare_constant(name, &[len], 0.0));
    [Factor::One, Factor::Scalar(scalar), Factor::PerChannel(per_channel)]
}

fn weighted_sum_and_scale_match_reference(kind: DeviceKind) {
    let mut cases = build_cases(&[8, 16, 48], &SIZES, |fixture, shape, case_index| {
        let (factors, [input, other]) =
            (add_factors(fixture, shape.channels), [shape; 2].map(|shape| fixture.add_random(shape)));
        for (index, factor) in factors.into_iter().enumerate() {
            let sum = fixture.graph.weighted_sum((input, factor), (other, factors[case_index % 3]));
            fixture.export(sum);
            fixture.add_op_with_epilogue(shape, case_index + index, |epilogue| Op::Scale { input, factor, epilogue });
        }
        fixture.add_gradient_ops([1, 2, 2].map(|index| Op::FactorGradient {
            input,
            gradient: other,
            factor: factors[index],
        }));
    });
    // The feedback half of a stage's input gradient. The loss detects any padding channel that is not zeroed.
    cases.extend(build_cases(&[6], &SIZES, |fixture, shape, case_index| {
        let input = fixture.add_random(shape);
        fixture.add_op_with_epilogue(shape.with_channels(3), case_index, |epilogue| Op::Scale {
            input,
            factor: Factor::One,
            epilogue,
        });
        let Some(&Op::ExportPixels { input: narrowed, .. }) = fixture.graph.ops.last() else { unreachable!() };
        let target = fixture.add_random(shape.with_channels(3));
        fixture.graph.add_loss(LossTerm { prediction: narrowed, target, function: LossFunction::Squared, weight: 1.0 });
    }));
    assert_matches_reference(kind, SINGLE_ROUNDING_TOLERANCE, cases);
}
test_on_each_device!(weighted_sum_and_scale_match_reference);

fn batch_norm_matches_reference(kind: DeviceKind) {
    let cases = build_cases(&[8, 16, 64], &SIZES, |fixture, shape, case_index| {
        // A large mean exposes cancellation in a variance computed as E[x²] - E[x]².
        let mean = if case_index % 2 == 1 { 24.0 } else { 0.5 };
        let input = fixture.add_random_with(shape, |noise| mean + (noise * 64.0).round() / 64.0);
        let (gradient, norm, output) =
            (fixture.add_random(shape), fixture.add_batch_norm(shape.channels), fixture.add_uninitialised(shape));
        let results = [false, true].map(|batch_statistics| fixture.graph.batch_norm(input, norm, batch_statistics));
        let Some(&Op::BatchNorm { statistics: Some(statistics), .. }) = fixture.graph.ops.last() else {
            unreachable!()
        };
        let running_output = fixture.add_uninitialised(shape);
        fixture.add_gradient_ops([
            Op::BatchNormBackward { input, gradient, norm, statistics: Some(statistics), output },
            Op::BatchNormBackward { input, gradient, norm, statistics: None, output: running_output },
        ]);
        fixture.graph.ops.push(Op::Adam);
        fixture.graph.ops.extend([Op::UpdateRunningStatistics { norm, statistics, count: shape.pixel_count() }; 2]);
        results.into_iter().chain([output, running_output]).for_each(|activations| fixture.export(activations));
    });
    let runs = vec![StepParameters { adam: Optimiser::default().compute_step(0, 0.0), ..StepParameters::default() }];
    assert_matches_reference(
        kind,
        SINGLE_ROUNDING_TOLERANCE,
        cases.into_iter().map(|case| Case { runs: runs.clone(), ..case }),
    );
}
test_on_each_device!(batch_norm_matches_reference);

fn position_attention_matches_reference(kind: DeviceKind) {
    // Key and value channel counts. If they are equal, query, key and value alias one buffer.
    let channel_counts = [(1, 8), (2, 16), (8, 64), (32, 256), (32, 32), (256, 256)];
    let cases = channel_counts.map(|(keys, values)| {
        let sizes = [[1, 1, 1], [3, 2, 3], [2, 7, 11], [1, 16, 16], [1, 19, 31]];
        build_cases(&[values], &sizes[..if values > 64 { 3 } else { 5 }], |fixture, shape, case_index| {
            let qkv = if keys == values {
                let all = fixture.add_random_with(shape, |noise| noise / 4.0);
                Qkv { query: all, key: all, value: all }
            } else {
                // Scores near 100 overflow `exp` unless the row maximum is subtracted.
                let mean = if case_index == 2 { (100 / keys).isqrt() as f64 } else { 0.0 };
                let query =
                    fixture.add_random_with(shape.with_channels(keys), |noise| mean + (noise * 32.0).round() / 16.0);
                let key =
                    fixture.add_random_with(shape.with_channels(keys), |noise| mean + (noise * 32.0).round() / 32.0);
                Qkv { query, key, value: fixture.add_random(shape) }
            };
            let result = fixture.graph.position_attention(qkv);
            let Some(&Op::PositionAttention { log_sum_exps, .. }) = fixture.graph.ops.last() else { unreachable!() };
            fixture.export(result);
            // The common offset of these keys causes catastrophic cancellation in the query gradient.
            if case_index != 2 || keys == values {
                let gradient = fixture.add_random(shape);
                let gradient_terms @ [query, key, value] =
                    [keys, keys, values].map(|channels| fixture.add_uninitialised(shape.with_channels(channels)));
                let outputs = Qkv { query, key, value };
                fixture.graph.ops.push(Op::PositionAttentionBackward { qkv, log_sum_exps, result, gradient, outputs });
                gradient_terms.into_iter().for_each(|gradient_term| fixture.export(gradient_term));
            }
        })
    });
    assert_matches_reference(kind, MULTIPLE_ROUNDING_TOLERANCE, cases.concat());
}
test_on_each_device!(position_attention_matches_reference);

fn channel_attention_matches_reference(kind: DeviceKind) {
    let build = |fixture: &mut GraphFixture, shape: Shape, case_index: usize| {
        // Scaled so that the softmax is neither uniform nor one-hot.
        let (sign, divisor) =
            (if case_index % 3 == 2 { 1.0 } else { -1.0 }, (shape.area() / 16).isqrt().next_power_of_two());
        let input = fixture.add_random_with(shape, |noise| noise / divisor as f64);
        let result = fixture.graph.channel_attention(input, sign);
        let Some(&Op::ChannelAttention { weights, .. }) = fixture.graph.ops.last() else { unreachable!() };
        let (gradient, output) = (fixture.add_random(shape), fixture.add_uninitialised(shape));
        fixture.graph.ops.push(Op::ChannelAttentionBackward { input, sign, weights, gradient, output });
        fixture.export(result);
        fixture.export(output);
    };
    // These products exceed the range of fp16, and are exact in fp32.
    let large_value_cases = build_cases(&[16], &SIZES[3..], |fixture, shape, case_index| {
        let input = fixture.add_random_with(shape, |noise| (noise.abs() * 32.0).round());
        let result = fixture.graph.channel_attention(input, [-1.0, 1.0][case_index]);
        fixture.export(result);
    });
    let cases = [build_cases(&[8, 16, 64], &SIZES, build), build_cases(&[256], &SIZES[..3], build), large_value_cases];
    assert_matches_reference(kind, MULTIPLE_ROUNDING_TOLERANCE, cases.concat());
}
test_on_each_device!(channel_attention_matches_reference);

fn dropout_matches_reference(kind: DeviceKind) {
    let cases = build_cases(&[8, 64], &SIZES, |fixture, shape, case_index| {
        let input = fixture.add_random(shape);
        let output = fixture.graph.dropout(input, [0.1, 0.5][case_index % 2], case_index as u64);
        fixture.export(output);
    });
    let runs = [7, 0xfedc_ba98_7654_3210].map(|random_key| StepParameters { random_key, ..StepParameters::default() });
    assert_matches_reference(
        kind,
        SINGLE_ROUNDING_TOLERANCE,
        cases.into_iter().map(|case| Case { runs: runs.to_vec(), ..case }),
    );
}
test_on_each_device!(dropout_matches_reference);

fn max_pool_matches_reference(kind: DeviceKind) {
    let cases = build_cases(
        &[16, 64],
        &[[1, 2, 2], [3, 3, 3], [2, 7, 10], [1, 4, 331], [1, 45, 38]],
        |fixture, shape, case_index| {
            // Few distinct values, so that windows tie.
            let input = fixture.add_random_with(shape, |noise| (noise * 3.0).round());
            let output = fixture.graph.max_pool(input);
            let gradient = fixture.add_random(fixture.graph.shape(output));
            fixture.export(output);
            fixture.add_op_with_epilogue(shape, case_index, |epilogue| Op::MaxPoolBackward {
                input,
                gradient,
                epilogue,
            });
        },
    );
    assert_matches_reference(kind, SINGLE_ROUNDING_TOLERANCE, cases);
}
test_on_each_device!(max_pool_matches_reference);

fn loss_functions_match_reference(kind: DeviceKind) {
    let cases = build_cases(&[3, 64], &SIZES, |fixture, shape, case_index| {
        // Differences of exactly 0 and 1 are common.
        let [prediction, target] =
            [shape; 2].map(|shape| fixture.add_random_with(shape, |noise| (noise * 8.0).round() / 8.0));
        for (index, function) in [LossFunction::L1, LossFunction::SmoothL1, LossFunction::Squared, LossFunction::LogL1]
            .into_iter()
            .enumerate()
        {
            // The per-element weight of a full-size batch, whose gradient underflows fp16 without loss scaling.
            let term = LossTerm { prediction, target, function, weight: shape.element_count() as f32 / 3e7 };
            fixture.graph.add_loss(term);
            fixture.add_op_with_epilogue(shape, case_index + index, |epilogue| Op::LossGradient { term, epilogue });
        }
    });
    let runs = vec![StepParameters { loss_scale: (1 << 24) as f32, ..StepParameters::default() }];
    assert_matches_reference(
        kind,
        SINGLE_ROUNDING_TOLERANCE,
        cases.into_iter().map(|case| Case { runs: runs.clone(), ..case }),
    );
}
test_on_each_device!(loss_functions_match_reference);
