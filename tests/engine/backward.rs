//! Checks the backward pass against finite differences, both on the f64 reference.

use tnet_engine::graph::*;
use tnet_engine::model::{Bottleneck, Form, Objective, Skip, Variant};

use crate::case::{Case, Failures, compute_l2_norm};
use crate::graph_fixture::{GraphFixture, shape};
use crate::models::{PLAIN_LOSS, SMALL, batch, create_training_case};
use crate::seeded;

/// Small enough that no ReLU flips, and large enough that f64 rounding error is far below `TOLERANCE`.
const FINITE_DIFFERENCE_STEP: f64 = 1e-7;
const TOLERANCE: f64 = 1e-5;

/// Checks the derivative of the loss along a random direction in the values that `select` returns.
fn check_directional_derivative(
    failures: &mut Failures,
    part: &str,
    case: &Case,
    gradient: &[f64],
    select: impl Fn(&mut Case) -> &mut [f64],
) {
    let direction = seeded::generate_noise(&[4], gradient.len());
    let compute_loss_at = |step: f64| {
        let mut perturbed = case.clone();
        perturbed.graph.ops.truncate(case.graph.ops.iter().position(|op| *op == Op::ZeroGradients).unwrap());
        perturbed.graph.outputs.clear();
        select(&mut perturbed).iter_mut().zip(&direction).for_each(|(value, direction)| *value += step * direction);
        perturbed.run_reference().losses.iter().sum::<f64>() * f64::from(case.runs[0].loss_scale)
    };
    let numerical = (compute_loss_at(FINITE_DIFFERENCE_STEP) - compute_loss_at(-FINITE_DIFFERENCE_STEP))
        / (2.0 * FINITE_DIFFERENCE_STEP);
    let analytical: f64 = gradient.iter().zip(&direction).map(|(gradient, direction)| gradient * direction).sum();
    let floor = 1e-3 * f64::from(case.runs[0].loss_scale);
    failures.check(
        format_args!("{}, {part}", case.name),
        (numerical - analytical).abs() / compute_l2_norm(gradient).max(floor),
        TOLERANCE,
    );
}

#[test]
fn gradient_of_each_tensor_matches_finite_differences() {
    let objective = Objective { dropout: 0.25, ..PLAIN_LOSS };
    let case = create_training_case(
        &seeded::generate_weights(Variant { levels: 1, ..SMALL }),
        None,
        batch([1, 3, 4], 2),
        objective,
        false,
    );
    let (gradients, mut failures) = (case.run_reference().gradients, Failures::default());
    for entry in case.layout.entries().iter().filter(|entry| case.graph.is_trainable(entry.param)) {
        let range = entry.param.range();
        check_directional_derivative(&mut failures, &entry.name, &case, &gradients[range.clone()], |case| {
            &mut case.initial_state.values[range.clone()]
        });
    }
    failures.assert_empty();
}

#[test]
fn gradients_of_other_variants_and_losses_match_finite_differences() {
    let rows = [
        (Variant { form: Form::Paper, ..SMALL }, Objective { loss_function: LossFunction::L1, ..PLAIN_LOSS }, false),
        (Variant { skip: Skip::None, bottleneck: Bottleneck::Rdb, ..SMALL }, PLAIN_LOSS, true),
        (SMALL, Objective { freeze_batch_norm: true, ..PLAIN_LOSS }, true),
        (Variant { skip: Skip::Rdb, form: Form::Paper, ..SMALL }, PLAIN_LOSS, false),
        (Variant { skip: Skip::Conv, ..SMALL }, Objective { perceptual: 4.0, ..Objective::PAPER }, true),
    ];
    let mut failures = Failures::default();
    for (variant, objective, recompute) in rows {
        let case =
            create_training_case(&seeded::generate_weights(variant), None, batch([1, 5, 6], 3), objective, recompute);
        let gradients = case.run_reference().gradients;
        check_directional_derivative(&mut failures, "all", &case, &gradients, |case| {
            &mut case.initial_state.values[..gradients.len()]
        });
    }
    failures.assert_empty();
}

#[test]
fn retained_gradient_with_several_consumers_matches_finite_differences() {
    let case = GraphFixture::build_case("several consumers".into(), |fixture| {
        let (input, target, filter) = (
            fixture.add_random(shape(16, [2, 4, 5])),
            fixture.add_random(shape(16, [2, 2, 2])),
            fixture.add_filter(16, 16, 3),
        );
        let graph = &mut fixture.graph;
        let relu_output = graph.conv(input, filter, true);
        let by_position = graph.position_attention(Qkv { query: input, key: relu_output, value: input });
        let by_channel = graph.channel_attention(relu_output, -1.0);
        let sum = [by_position, by_channel, relu_output].into_iter().fold(input, |sum, term| graph.sum(sum, term));
        let prediction = graph.max_pool(sum);
        graph.add_loss(LossTerm { prediction, target, function: LossFunction::SmoothL1, weight: 1.0 });
        *graph =
            graph.build_backward(&BackwardOptions { retained_gradients: vec![input], ..BackwardOptions::default() });
    });
    let mut failures = Failures::default();
    check_directional_derivative(&mut failures, "input", &case, &case.run_reference().outputs[0], |case| {
        &mut case.inputs[0].data
    });
    failures.assert_empty();
}

#[test]
fn log_l1_gradient_matches_finite_differences() {
    let mut case = GraphFixture::build_case("log-l1".into(), |fixture| {
        let [prediction, target] = [(); 2].map(|()| fixture.add_random(shape(3, [3, 4, 5])));
        let graph = &mut fixture.graph;
        graph.add_loss(LossTerm { prediction, target, function: LossFunction::LogL1, weight: 1.0 });
        let options = BackwardOptions { retained_gradients: vec![prediction], ..BackwardOptions::default() };
        *graph = graph.build_backward(&options);
    });
    // The first image's error is near the loss's scale, and the others' are far above it.
    case.inputs.iter_mut().for_each(|input| input.data[..60].iter_mut().for_each(|value| *value *= 0.03));
    let mut failures = Failures::default();
    check_directional_derivative(&mut failures, "prediction", &case, &case.run_reference().outputs[0], |case| {
        &mut case.inputs[0].data
    });
    failures.assert_empty();
}
