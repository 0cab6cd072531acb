//! Graphs with two passes: a data-parallel step, and a backward pass for output gradients that the host supplies.

use tnet_engine::backend::{ParameterBuffer, StepParameters};
use tnet_engine::graph::Graph;
use tnet_engine::model::{Objective, Outputs, Variant};
use tnet_engine::optim::Optimiser;

use crate::case::{Case, Failures, to_f32};
use crate::devices::{DeviceKind, describe_device, test_on_each_device};
use crate::models::{PLAIN_LOSS, SMALL, batch, compare_states, create_training_case};
use crate::seeded;

const ONE_LEVEL: Variant = Variant { levels: 1, ..SMALL };

fn create_step_case(recompute: bool) -> Case {
    let (weights, objective) = (seeded::generate_weights(ONE_LEVEL), Objective { dropout: 0.25, ..PLAIN_LOSS });
    let case = create_training_case(&weights, None, batch([2, 5, 6], 2), objective, recompute);
    let create_step = |step| StepParameters { adam: Optimiser::default().compute_step(step, 1e-3), ..case.runs[0] };
    Case { runs: (0..2).map(create_step).collect(), ..case.clone() }
}

fn suspended_step_is_bit_identical(kind: DeviceKind) {
    for recompute in [false, true] {
        let (whole, mut suspended) = (create_step_case(recompute), create_step_case(recompute));
        suspended.graph.suspend_before_update();
        for device in kind.open_all() {
            let [expected, actual] = [&whole, &suspended].map(|case| case.run(&device));
            let subject = format!("{}, recompute: {recompute}", describe_device(&device));
            assert!(!actual.not_finite && actual.values != whole.initial_state.values, "{subject}");
            assert!(actual.values == expected.values && actual.losses == expected.losses, "{subject}");
        }
    }
}
test_on_each_device!(suspended_step_is_bit_identical);

fn step_resumed_as_not_finite_changes_no_parameter(kind: DeviceKind) {
    let mut case = create_step_case(false);
    case.graph.suspend_before_update();
    case.graph.outputs.clear();
    let session = case.open_session(&kind.open_default());
    let mut program = session.compile(&case.graph).unwrap();
    let inputs = Vec::from_iter(case.inputs.iter().map(|input| to_f32(&input.to_pixels())));
    let inputs = Vec::from_iter(inputs.iter().map(|input| bytemuck::cast_slice(input)));
    assert!(!program.run(&inputs, &case.runs[0], &mut []).unwrap().not_finite);
    program.resume(&case.runs[0], true).unwrap();
    assert!(program.finish(&mut []).unwrap().not_finite);
    assert!(session.read(ParameterBuffer::Values).unwrap() == to_f32(&case.initial_state.values));
}
test_on_each_device!(step_resumed_as_not_finite_changes_no_parameter);

fn vector_jacobian_product_matches_reference(kind: DeviceKind) {
    let (weights, batch) = (seeded::generate_weights(ONE_LEVEL), batch([2, 9, 12], 2));
    let tnet = weights.build_architecture().unwrap();
    let create_case = |name: &str, forward: &Graph, recompute| {
        let inputs = (0..3).map(|seed| seeded::generate_image(seed, batch.shape())).collect();
        let graph = forward.build_vector_jacobian_product(recompute, &[]);
        Case::new(format!("{name}, recompute: {recompute}"), graph, tnet.layout().clone(), &weights.values, inputs)
    };
    let (devices, mut failures) = (kind.open_all(), Failures::default());
    for (name, forward) in [
        ("training mode", tnet.build_training_graph(batch, 0.25)),
        ("inference mode", tnet.build_inference_graph(batch, Outputs::EveryStage)),
    ] {
        let expected = create_case(name, &forward, false).run_reference();
        for case in [false, true].map(|recompute| create_case(name, &forward, recompute)) {
            for device in &devices {
                let (device_name, actual) = (describe_device(device), case.run(device));
                compare_states(&mut failures, &device_name, device.uses_half_precision(), &case, &actual, &expected);
            }
        }
    }
    failures.assert_empty();
}
test_on_each_device!(vector_jacobian_product_matches_reference);
