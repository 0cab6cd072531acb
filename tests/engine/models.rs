//! Full models of every variant: the reference against PyTorch, and each device against the reference.

use std::sync::LazyLock;

use tnet_engine::backend::{Device, StepParameters};
use tnet_engine::graph::{BackwardOptions, Op, Sample};
use tnet_engine::model::*;
use tnet_engine::optim::Optimiser;
use tnet_engine::train::Trainer;

use crate::case::{Case, Failures, compute_l2_norm, find_max_abs, subtract};
use crate::devices::{DeviceKind, describe_device, select_tolerance, test_on_each_device};
use crate::reference::{State, Tensor};
use crate::{get_fixture_path, seeded};

pub const SMALL: Variant = variant(2, 1, Skip::Weighted, Bottleneck::Attention, Form::Released);
pub const PLAIN_LOSS: Objective = Objective { perceptual: 0.0, dropout: 0.0, ..Objective::PAPER };

const fn variant(levels: usize, trunk_pairs: usize, skip: Skip, bottleneck: Bottleneck, form: Form) -> Variant {
    Variant { levels, trunk_pairs, skip, bottleneck, form }
}

pub fn batch([images, height, width]: [usize; 3], stages: usize) -> Batch {
    Batch { images, height, width, sample: Sample::F32, stages }
}

fn generate_images(batch: Batch, count: u64) -> Vec<Tensor> {
    (0..count).map(|seed| seeded::generate_image(seed, batch.shape())).collect()
}

pub fn create_inference_case(weights: &Weights, batch: Batch, outputs: Outputs) -> Case {
    let tnet = weights.build_architecture().unwrap();
    let (name, graph) = (format!("inference, {:?}", weights.variant), tnet.build_inference_graph(batch, outputs));
    Case::new(name, graph, tnet.layout().clone(), &weights.values, generate_images(batch, 1))
}

/// A training step with learning rate 0, which updates only the running statistics. If the objective requires VGG and
/// `vgg` is `None`, seeded weights are used.
pub fn create_training_case(
    weights: &Weights,
    vgg: Option<&Vgg>,
    batch: Batch,
    objective: Objective,
    recompute: bool,
) -> Case {
    let tnet = weights.build_architecture().unwrap();
    let options = BackwardOptions { recompute, update: true, retained_gradients: Vec::new() };
    let graph = tnet.build_loss_graph(batch, objective, Outputs::EveryStage).build_backward(&options);
    let mut values = weights.values.clone();
    if objective.perceptual > 0.0 {
        values.extend(vgg.map_or_else(|| seeded::generate_values(&Vgg::build_layout()), |vgg| vgg.values.clone()));
    }
    let case = Case::new(
        format!("training, {:?}", weights.variant),
        graph,
        tnet.layout().clone(),
        &values,
        generate_images(batch, 2),
    );
    let loss_scale = batch.shape().element_count().next_power_of_two() as f32;
    Case {
        runs: vec![StepParameters { random_key: 9, loss_scale, adam: Optimiser::default().compute_step(0, 0.0) }],
        ..case
    }
}

/// Checks relative L2 errors. Rounding can flip a ReLU near zero, so gradients have larger tolerances than outputs.
pub fn compare_states(
    failures: &mut Failures,
    device_name: &str,
    uses_half_precision: bool,
    case: &Case,
    actual: &State,
    expected: &State,
) {
    assert!(!actual.not_finite, "{device_name}, {}: not finite", case.name);
    let mut check = |part: &str, actual: &[f64], expected: &[f64], floor: f64, tolerances: [f64; 2]| {
        let error =
            compute_l2_norm(&subtract(actual, expected)) / compute_l2_norm(expected).max(floor).max(f64::MIN_POSITIVE);
        failures.check(
            format_args!("{device_name}, {}, {part}", case.name),
            error,
            tolerances[usize::from(uses_half_precision)],
        );
    };
    assert_eq!(actual.outputs.len(), expected.outputs.len());
    for (stage, (actual, expected)) in actual.outputs.iter().zip(&expected.outputs).enumerate() {
        check(&format!("output {stage}"), actual, expected, 0.0, [2e-5, 2e-3]);
    }
    check("loss", &[actual.losses.iter().sum()], &[expected.losses.iter().sum()], 0.0, [2e-5, 4e-3]);
    check("all gradients", &actual.gradients, &expected.gradients, 0.0, [1e-3, 3e-2]);
    for Entry { name, param, .. } in case.layout.entries() {
        if case.graph.is_trainable(*param) {
            // The keys' bias cancels in the softmax: its true gradient is zero.
            let floor =
                if name.ends_with("pam.conv_c.bias") { 1e-4 * compute_l2_norm(&expected.gradients) } else { 0.0 };
            check(name, &actual.gradients[param.range()], &expected.gradients[param.range()], floor, [3e-2, 0.4]);
        } else {
            check(name, &actual.values[param.range()], &expected.values[param.range()], 0.0, [2e-5, 4e-3]);
        }
    }
}

#[track_caller]
fn assert_matches_expected<'a>(devices: &[Device], cases: impl IntoIterator<Item = &'a (Case, State)>) {
    let mut failures = Failures::default();
    for (case, expected) in cases {
        for device in devices {
            let actual = case.run(device);
            let mut expected = expected.clone();
            // Skip the second reference run if the gradients already match: fp32 rounding rarely flips a ReLU.
            let may_flip_relu = device.uses_half_precision()
                || compute_l2_norm(&subtract(&actual.gradients, &expected.gradients))
                    > 1e-4 * compute_l2_norm(&expected.gradients);
            if may_flip_relu && case.graph.ops.contains(&Op::ZeroGradients) {
                expected.gradients = compute_gradients_with_device_masks(case, device);
                let error = compute_l2_norm(&subtract(&actual.gradients, &expected.gradients))
                    / compute_l2_norm(&expected.gradients);
                let subject = format_args!("{}, {}, with the same ReLU masks", describe_device(device), case.name);
                failures.check(subject, error, select_tolerance(device, [1e-4, 5e-3]));
            }
            compare_states(
                &mut failures,
                &describe_device(device),
                device.uses_half_precision(),
                case,
                &actual,
                &expected,
            );
        }
    }
    failures.assert_empty();
}

/// Returns the reference gradient under the ReLU masks that `device` computed. The gradient is discontinuous where
/// rounding changes the sign of a ReLU's input, and with so few pixels one flip can dominate a tensor's gradient.
fn compute_gradients_with_device_masks(case: &Case, device: &Device) -> Vec<f64> {
    let relu_ids = case.graph.ops.iter().filter_map(|op| match *op {
        Op::Conv { relu: true, epilogue, .. } => Some(epilogue.output),
        Op::DenseBlock { hidden: output, .. } | Op::BatchNorm { output, .. } => Some(output),
        _ => None,
    });
    let mut instrumented = case.clone();
    relu_ids.clone().for_each(|id| instrumented.graph.add_output(id, Sample::F32));
    let relu_outputs = relu_ids.zip(instrumented.run(device).outputs.split_off(case.graph.outputs.len())).collect();
    Case { initial_state: State { relu_outputs, ..case.initial_state.clone() }, ..case.clone() }
        .run_reference()
        .gradients
}

fn pair_with_reference(case: Case) -> (Case, State) {
    let expected = case.run_reference();
    (case, expected)
}

/// One row of `tests/fixtures/known-answers.json`. Each number is the dot product of an array with seeded noise.
#[derive(serde::Deserialize)]
pub struct KnownAnswer {
    pub variant: Variant,
    size: [usize; 3],
    stages: usize,
    perceptual: f32,
    inference: f64,
    training: f64,
    loss: f64,
    /// Sorted by name: each parameter's gradient, or a running statistic after the step.
    tensors: Vec<f64>,
}

pub fn load_known_answers() -> Vec<KnownAnswer> {
    serde_json::from_slice(&std::fs::read(get_fixture_path("known-answers.json")).unwrap()).unwrap()
}

/// Inference and training for each known answer, with the reference's results.
static VARIANTS: LazyLock<Vec<[(Case, State); 2]>> = LazyLock::new(|| {
    let cases = |known: KnownAnswer| {
        let (weights, batch) = (seeded::generate_weights(known.variant), batch(known.size, known.stages));
        let objective = Objective { perceptual: known.perceptual, ..PLAIN_LOSS };
        [
            create_inference_case(&weights, batch, Outputs::Last),
            create_training_case(&weights, None, batch, objective, false),
        ]
        .map(pair_with_reference)
    };
    load_known_answers().into_iter().map(cases).collect()
});

#[test]
fn reference_matches_pytorch_for_every_variant() {
    let mut failures = Failures::default();
    for (known, [(_, inferred), (case, trained)]) in load_known_answers().iter().zip(&*VARIANTS) {
        let mut check = |part: &str, actual: &[f64], expected: f64| {
            let product: f64 = actual
                .iter()
                .zip(seeded::generate_noise(&[3], actual.len()))
                .map(|(actual, noise)| actual * noise)
                .sum();
            failures.check(
                format_args!("{}, {part}", case.name),
                (product - expected).abs() / (compute_l2_norm(actual) + 1e-9),
                1e-6,
            );
        };
        check("inference", &inferred.outputs[0], known.inference);
        check("training", trained.outputs.last().unwrap(), known.training);
        check("loss", &[trained.losses.iter().sum()], known.loss);
        let gradients: Vec<_> = trained.gradients.iter().map(|g| g / f64::from(case.runs[0].loss_scale)).collect();
        assert_eq!(known.tensors.len(), case.layout.entries().len(), "{}", case.name);
        for (entry, &expected) in seeded::sort_by_name(&case.layout).into_iter().zip(&known.tensors) {
            let vector = if case.graph.is_trainable(entry.param) { &gradients } else { &trained.values };
            check(&entry.name, &vector[entry.param.range()], expected);
        }
    }
    failures.assert_empty();
}

fn inference_matches_reference_for_every_variant(kind: DeviceKind) {
    assert_matches_expected(&kind.open_all(), VARIANTS.iter().map(|cases| &cases[0]));
}
test_on_each_device!(inference_matches_reference_for_every_variant);

fn training_matches_reference_for_every_variant(kind: DeviceKind) {
    assert_matches_expected(&kind.open_all(), VARIANTS.iter().map(|cases| &cases[1]));
}
test_on_each_device!(training_matches_reference_for_every_variant);

fn inference_matches_reference_at_any_size(kind: DeviceKind) {
    let weights = seeded::generate_weights(Variant { levels: 3, ..SMALL });
    let sizes = [[1, 1, 1], [1, 1, 2], [2, 3, 1], [1, 7, 305], [1, 210, 5]];
    let case =
        |size| Case { name: format!("{size:?}"), ..create_inference_case(&weights, batch(size, 1), Outputs::Last) };
    assert_matches_expected(&kind.open_all(), &sizes.map(case).map(pair_with_reference));
}
test_on_each_device!(inference_matches_reference_at_any_size);

/// Uses dropout and VGG, with the per-element loss weight of the paper's batch size.
fn gradients_match_reference_at_full_batch_loss_weight(kind: DeviceKind) {
    let (batch, full_element_count) = (batch([2, 12, 13], 2), 14 * 3 * 256 * 256usize);
    let mut case = create_training_case(&seeded::generate_weights(SMALL), None, batch, Objective::PAPER, false);
    for op in &mut case.graph.ops {
        if let Op::Loss { term, .. } | Op::LossGradient { term, .. } = op {
            term.weight *= batch.shape().element_count() as f32 / full_element_count as f32;
        }
    }
    case.runs[0].loss_scale = full_element_count.next_power_of_two() as f32;
    assert_matches_expected(&[kind.open_default()], [&pair_with_reference(case)]);
}
test_on_each_device!(gradients_match_reference_at_full_batch_loss_weight);

fn u8_inference_matches_reference(kind: DeviceKind) {
    let weights = Weights::load(&get_fixture_path("golden-small.pth")).unwrap();
    let case = create_inference_case(&weights, Batch { sample: Sample::U8, ..batch([1, 37, 43], 3) }, Outputs::Last);
    let (expected, mut failures) = (case.run_reference().outputs.remove(0), Failures::default());
    assert!(
        expected.iter().filter(|&&value| 0.0 < value && value < 1.0).count() > expected.len() / 2,
        "most output values are clamped"
    );
    for device in kind.open_all() {
        let error = 255.0 * find_max_abs(&subtract(&case.run(&device).outputs[0], &expected));
        failures.check(describe_device(&device), error, select_tolerance(&device, [0.6, 1.5]));
    }
    failures.assert_empty();
}
test_on_each_device!(u8_inference_matches_reference);

fn recomputation_is_bit_identical(kind: DeviceKind) {
    let objective = Objective { dropout: 0.1, ..PLAIN_LOSS };
    let [stored, recomputed] = [false, true].map(|recompute| {
        create_training_case(&seeded::generate_weights(SMALL), None, batch([2, 9, 10], 3), objective, recompute)
    });
    assert!(recomputed.graph.count_flops() > stored.graph.count_flops());
    let mut failures = Failures::default();
    for device in kind.open_all() {
        let [stored, recomputed] = [&stored, &recomputed].map(|case| case.run(&device));
        for (part, actual, expected) in [
            ("gradients", &recomputed.gradients, &stored.gradients),
            ("statistics", &recomputed.values, &stored.values),
        ] {
            failures.check(
                format_args!("{}, {part}", describe_device(&device)),
                compute_l2_norm(&subtract(actual, expected)) / compute_l2_norm(expected),
                0.0,
            );
        }
    }
    failures.assert_empty();
}
test_on_each_device!(recomputation_is_bit_identical);

fn recomputation_bounds_memory_of_eight_stages(kind: DeviceKind) {
    let (device, tnet) = (kind.open_default(), TNet::new(Variant::default()));
    for objective in [PLAIN_LOSS, Objective::PAPER] {
        let [one, eight] = [1, 8].map(|stages| {
            let graph = tnet.build_loss_graph(
                Batch { sample: Sample::U8, ..batch([14, 256, 256], stages) },
                objective,
                Outputs::None,
            );
            device.estimate_memory(&graph.build_backward(&BackwardOptions {
                recompute: true,
                update: true,
                retained_gradients: Vec::new(),
            }))
        });
        assert!(one > 0 && 2 * eight <= 3 * one, "{objective:?}: {one} and {eight} bytes");
    }
}
test_on_each_device!(recomputation_bounds_memory_of_eight_stages);

/// A small batch of 8-bit hazy and clear images.
fn generate_u8_pair() -> (Batch, Vec<Vec<u8>>) {
    let batch = Batch { sample: Sample::U8, ..batch([2, 18, 37], 1) };
    let pixels = |image: Tensor| image.to_pixels().iter().map(|value| (value * 255.0).round() as u8).collect();
    (batch, generate_images(batch, 2).into_iter().map(pixels).collect())
}

fn soap_reduces_loss_within_adam_step_norm(kind: DeviceKind) {
    const LEARNING_RATE: f64 = 1e-4;
    let (batch, pair) = generate_u8_pair();
    let optimiser = Optimiser { soap_every: 10, ..Optimiser::default() };
    let mut trainer =
        Trainer::new(&kind.open_default(), &seeded::generate_weights(SMALL), None, PLAIN_LOSS, optimiser).unwrap();
    trainer.compile_step(batch).unwrap();
    let trainable_count = trainer.read_optimiser_state().unwrap().first_moments.len();
    let losses = [0, 1, 2, 3].map(|step| {
        let before = trainer.read_weights().unwrap().values;
        trainer.upload_batch(&pair[0], &pair[1]).unwrap();
        trainer.start_step(0, step, LEARNING_RATE).unwrap();
        let loss = trainer.finish_step().unwrap().loss;
        let parameter_pairs = trainer.read_weights().unwrap().values.into_iter().zip(before).take(trainable_count);
        let squares: f64 =
            parameter_pairs.map(|(after, before)| (f64::from(after - before) / LEARNING_RATE).powi(2)).sum();
        // Adam changes no coordinate by much more than the learning rate, and the projections preserve the L2 norm.
        let root_mean_square = (squares / trainable_count as f64).sqrt();
        assert!(root_mean_square < 1.05, "step {step} is {root_mean_square} times the learning rate");
        loss
    });
    assert!(losses.is_sorted_by(|earlier, later| later < earlier), "{losses:?}");
}
test_on_each_device!(soap_reduces_loss_within_adam_step_norm);

/// Covers the warm-up, the start of a deferred eigenbasis update, the steps during it, and its installation.
fn soap_restored_after_every_step_matches_uninterrupted_run(kind: DeviceKind) {
    let (device, batch) = (kind.open_default(), Batch { sample: Sample::U8, ..batch([1, 6, 7], 1) });
    let pixels = [7, 11].map(|factor| Vec::from_iter((0..batch.shape().element_count()).map(|i| (i * factor) as u8)));
    let create_trainer = |weights: &Weights| {
        let optimiser = Optimiser { soap_every: 2, ..Optimiser::default() };
        let mut trainer = Trainer::new(&device, weights, None, PLAIN_LOSS, optimiser).unwrap();
        trainer.compile_step(batch).unwrap();
        trainer.upload_batch(&pixels[0], &pixels[1]).unwrap();
        trainer
    };
    let weights = seeded::generate_weights(Variant { levels: 1, trunk_pairs: 1, ..SMALL });
    let (mut uninterrupted, mut restored) = (create_trainer(&weights), create_trainer(&weights));
    let mut bases = Vec::new();
    for step in 0..14 {
        for trainer in [&mut uninterrupted, &mut restored] {
            trainer.start_step(0, step, 1e-3).unwrap();
            assert!(!trainer.finish_step().unwrap().skipped);
        }
        let state = restored.read_optimiser_state().unwrap();
        bases.push(state.soap_matrices[..state.soap_matrices.len() / 3 * 2].to_vec());
        restored = create_trainer(&restored.read_weights().unwrap());
        restored.restore_optimiser_state(state).unwrap();
    }
    assert!(restored.read_optimiser_state().unwrap() == uninterrupted.read_optimiser_state().unwrap());
    assert!(restored.read_weights().unwrap().values == uninterrupted.read_weights().unwrap().values);
    let changes = Vec::from_iter(bases[8..].array_windows().map(|[before, after]| before != after));
    assert_eq!(changes, [true, false, true, false, true], "the bases change at updates 10, 12 and 14");
}
test_on_each_device!(soap_restored_after_every_step_matches_uninterrupted_run);

fn training_with_same_seed_is_bit_identical(kind: DeviceKind) {
    let (batch, pair) = generate_u8_pair();
    let train = |seed| {
        let objective = Objective { dropout: 0.1, ..PLAIN_LOSS };
        let mut trainer =
            Trainer::new(&kind.open_default(), &seeded::generate_weights(SMALL), None, objective, Optimiser::default())
                .unwrap();
        trainer.compile_step(batch).unwrap();
        let results = [0, 1, 2].map(|step| {
            trainer.upload_batch(&pair[0], &pair[1]).unwrap();
            trainer.start_step(seed, step, 1e-4).unwrap();
            trainer.finish_step().unwrap()
        });
        assert!(results[2].loss < results[0].loss, "{results:?}");
        (results, trainer.read_weights().unwrap(), trainer.read_optimiser_state().unwrap())
    };
    let first = train(1);
    assert!(first == train(1));
    assert!(first != train(2), "the seed does not affect dropout");
}
test_on_each_device!(training_with_same_seed_is_bit_identical);
