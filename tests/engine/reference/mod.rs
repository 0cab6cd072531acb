//! The reference: an f64 graph interpreter that implements each operation directly from its formula.

mod attention;
mod conv;
mod tensor;

use std::collections::HashMap;

use attention::{Rows, attend, attend_backward};
pub use tensor::Tensor;
use tensor::{Coordinates, iter_coordinates};
use tnet_engine::backend::StepParameters;
use tnet_engine::graph::*;
use tnet_engine::random::Random;

/// The parameter vectors and results after a run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub values: Vec<f64>,
    pub gradients: Vec<f64>,
    pub first_moments: Vec<f64>,
    pub second_moments: Vec<f64>,
    /// In NCHW order. 8-bit samples are divided by 255, and the interpreter does not round them.
    pub outputs: Vec<Vec<f64>>,
    pub losses: Vec<f64>,
    pub gradient_norm: f64,
    pub not_finite: bool,
    /// A device's ReLU outputs. The interpreter copies their zero pattern, but not their values.
    pub relu_outputs: HashMap<Id, Vec<f64>>,
}

pub fn run(graph: &Graph, inputs: &[Tensor], step_parameters: &StepParameters, state: State) -> State {
    let state = State { losses: vec![0.0; graph.count_loss_terms()], gradient_norm: 0.0, not_finite: false, ..state };
    let buffers = graph.inputs.iter().copied().zip(inputs.iter().cloned()).collect();
    let mut interpreter = Interpreter { graph, step_parameters, state, buffers, statistics: HashMap::new() };
    graph.ops.iter().for_each(|&op| interpreter.execute(op));
    State {
        outputs: graph.outputs.iter().map(|id| interpreter.buffers[id].data.clone()).collect(),
        ..interpreter.state
    }
}

struct Interpreter<'a> {
    graph: &'a Graph,
    step_parameters: &'a StepParameters,
    state: State,
    buffers: HashMap<Id, Tensor>,
    /// Each channel's mean and variance.
    statistics: HashMap<Id, Vec<(f64, f64)>>,
}

impl Interpreter<'_> {
    fn execute(&mut self, op: Op) {
        let Self { graph, step_parameters, state, buffers, statistics: saved_statistics } = self;
        let (values, gradients) = (&state.values, &mut state.gradients);
        let get = |id: Id| &buffers[&id];
        let scaled = |input: Id, factor: Factor, shape: Shape| {
            Tensor::from_fn(shape, |coordinates| {
                get(input).get(coordinates) * factor.offset(coordinates[1]).map_or(1.0, |offset| values[offset])
            })
        };
        let results: Vec<(Epilogue, Tensor)> = match op {
            Op::ImportPixels { pixels, gain, offset, prefix, output } => {
                let rescaled = get(pixels).map(|value| f64::from(gain) * value + f64::from(offset));
                let concatenated = match prefix {
                    ConcatPrefix::None => rescaled,
                    ConcatPrefix::Duplicate => rescaled.concat(&rescaled),
                    ConcatPrefix::Buffer(prefix) => get(prefix).concat(&rescaled),
                };
                vec![(output.into(), concatenated)]
            }
            Op::ExportPixels { input, pixels } => {
                state.not_finite |= get(input).data.iter().any(|value| !value.is_finite());
                let clamps = matches!(graph.buffer(pixels), Buffer::Pixels(_, Sample::U8));
                vec![(pixels.into(), get(input).map(|value| if clamps { value.clamp(0.0, 1.0) } else { value }))]
            }
            Op::Conv { input, filter, relu, epilogue } => {
                let result = conv::conv(values, get(input), filter, graph.shape(epilogue.output));
                vec![(epilogue, if relu { result.relu() } else { result })]
            }
            Op::ConvWeightGradient { input, gradient, filter } => {
                return conv::conv_weight_gradient(gradients, get(input), get(gradient), filter);
            }
            Op::DenseBlock { input, block, hidden, output } => {
                let (activations, result) = conv::dense_block(values, get(input), block);
                vec![(hidden.into(), activations), (output.into(), result)]
            }
            Op::DenseBlockBackward { gradient, block, hidden, hidden_gradient, epilogue } => {
                let (activations, result) = conv::dense_block_backward(values, get(gradient), get(hidden), block);
                vec![(hidden_gradient.into(), activations), (epilogue, result)]
            }
            Op::DenseBlockWeightGradient { input, hidden, gradient, hidden_gradient, block } => {
                return conv::dense_block_weight_gradient(
                    gradients,
                    [input, hidden, gradient, hidden_gradient].map(get),
                    block,
                );
            }
            Op::WeightedSum { terms, output } => {
                let [first, second] = terms.map(|(input, factor)| scaled(input, factor, graph.shape(output)));
                vec![(output.into(), first.add(&second))]
            }
            Op::Scale { input, factor, epilogue } => {
                vec![(epilogue, scaled(input, factor, graph.shape(epilogue.output)))]
            }
            Op::FactorGradient { input, gradient, factor } => {
                let products = get(input).zip(get(gradient), |a, b| a * b);
                return (0..products.shape.channels)
                    .for_each(|c| gradients[factor.offset(c).unwrap()] += products.sum_channel(c));
            }
            Op::BatchNorm { input, norm, statistics, output } => {
                let running = |c| (values[norm.running_mean.offset + c], values[norm.running_variance.offset + c]);
                let channels = 0..get(input).shape.channels;
                let moments: Vec<_> = match statistics {
                    Some(_) => channels.map(|channel| compute_mean_and_variance(get(input), channel)).collect(),
                    None => channels.map(running).collect(),
                };
                let normalised = normalise(get(input), &moments);
                saved_statistics.extend(statistics.map(|id| (id, moments)));
                let affine = |p: Coordinates| {
                    values[norm.gain.offset + p[1]] * normalised.get(p) + values[norm.bias.offset + p[1]]
                };
                vec![(output.into(), Tensor::from_fn(normalised.shape, affine).relu())]
            }
            Op::BatchNormBackward { input, gradient, norm, statistics, output } => {
                let running = |c| (values[norm.running_mean.offset + c], values[norm.running_variance.offset + c]);
                let running_moments = Vec::from_iter((0..norm.gain.len).map(running));
                let moments = statistics.map_or(&running_moments, |id| &saved_statistics[&id]);
                let gradient = get(gradient);
                let normalised = normalise(get(input), moments);
                let products = normalised.zip(gradient, |a, b| a * b);
                let sums: Vec<_> =
                    (0..moments.len()).map(|c| (products.sum_channel(c), gradient.sum_channel(c))).collect();
                for (channel, (gain, bias)) in sums.iter().enumerate() {
                    gradients[norm.gain.offset + channel] += gain;
                    gradients[norm.bias.offset + channel] += bias;
                }
                let input_gradient = |coordinates @ [_, c, ..]: Coordinates| {
                    let mean_term =
                        (normalised.get(coordinates) * sums[c].0 + sums[c].1) / normalised.shape.pixel_count() as f64;
                    values[norm.gain.offset + c] * (gradient.get(coordinates) - statistics.map_or(0.0, |_| mean_term))
                        / compute_standard_deviation(moments[c].1)
                };
                vec![(output.into(), Tensor::from_fn(normalised.shape, input_gradient))]
            }
            Op::PositionAttention { qkv, output, .. } => {
                vec![(output.into(), attend(Rows::Positions, 1.0, list_ids(qkv).map(get)))]
            }
            Op::PositionAttentionBackward { qkv, gradient, outputs, .. } => {
                let gradient_terms = attend_backward(Rows::Positions, 1.0, list_ids(qkv).map(get), get(gradient));
                list_ids(outputs).map(Epilogue::from).into_iter().zip(gradient_terms).collect()
            }
            Op::ChannelAttention { input, sign, output, .. } => {
                vec![(output.into(), attend(Rows::Channels, sign.into(), [get(input); 3]))]
            }
            Op::ChannelAttentionBackward { input, sign, gradient, output, .. } => {
                let [query, key, value] = attend_backward(Rows::Channels, sign.into(), [get(input); 3], get(gradient));
                vec![(output.into(), query.add(&key).add(&value))]
            }
            Op::Dropout { input, rate, stream, output } => {
                let (shape, random) =
                    (get(input).shape, Random::from_key(step_parameters.random_key).split_stream(stream));
                let apply_dropout = |coordinates @ [image, channel, y, x]: Coordinates| {
                    let pixel = (image * shape.channel_block_count() + channel / CHANNEL_BLOCK_SIZE) * shape.area()
                        + y * shape.width
                        + x;
                    let dropped =
                        random.get_f32_at((pixel * CHANNEL_BLOCK_SIZE + channel % CHANNEL_BLOCK_SIZE) as u64) < rate;
                    if dropped { 0.0 } else { get(input).get(coordinates) / (1.0 - f64::from(rate)) }
                };
                vec![(output.into(), Tensor::from_fn(shape, apply_dropout))]
            }
            Op::MaxPool { input, output } => {
                vec![(
                    output.into(),
                    Tensor::from_fn(graph.shape(output), |p| get(input).get(find_window_argmax(get(input), p))),
                )]
            }
            Op::MaxPoolBackward { input, gradient, epilogue } => {
                let mut result = Tensor::zeros(get(input).shape);
                for window in iter_coordinates(get(gradient).shape) {
                    let [image, channel, y, x] = find_window_argmax(get(input), window);
                    result.channel_mut(image, channel)[y * get(input).shape.width + x] = get(gradient).get(window);
                }
                vec![(epilogue, result)]
            }
            Op::Loss { term, slot } => {
                let (loss, _) = evaluate_loss(term.function, get(term.prediction), get(term.target));
                return state.losses[slot] = f64::from(term.weight) * loss;
            }
            Op::LossGradient { term, epilogue } => {
                let factor = f64::from(step_parameters.loss_scale) * f64::from(term.weight);
                let (_, gradient) = evaluate_loss(term.function, get(term.prediction), get(term.target));
                vec![(epilogue, gradient.map(|value| factor * value))]
            }
            Op::Suspend => return,
            Op::ZeroGradients => return gradients.fill(0.0),
            Op::GradientNorm => {
                state.gradient_norm =
                    gradients.iter().map(|g| g * g).sum::<f64>().sqrt() / f64::from(step_parameters.loss_scale);
                return state.not_finite |= !(state.gradient_norm + state.losses.iter().sum::<f64>()).is_finite();
            }
            Op::Adam | Op::UpdateRunningStatistics { .. } if state.not_finite => return,
            Op::Adam => return apply_adam(graph, state, step_parameters),
            Op::UpdateEigenbases { update, moments } => {
                let snapshot = update_eigenbases(graph, state, &get(update).data);
                let shape = Shape { images: 1, channels: 1, height: 1, width: snapshot.len() };
                buffers.insert(moments, Tensor::from_pixels(shape, &snapshot));
                return;
            }
            Op::UpdateRunningStatistics { norm, statistics, count } => {
                let bessel_correction = count as f64 / (count - 1).max(1) as f64;
                for (channel, &(mean, variance)) in saved_statistics[&statistics].iter().enumerate() {
                    for (param, observed) in
                        [(norm.running_mean, mean), (norm.running_variance, variance * bessel_correction)]
                    {
                        let running = &mut state.values[param.offset + channel];
                        *running += f64::from(NORM_MOMENTUM) * (observed - *running);
                    }
                }
                return;
            }
        };
        for (epilogue, result) in results {
            let result = epilogue.accumulate.iter().fold(result, |result, addend| result.add(&buffers[addend]));
            let result = epilogue.relu_mask.iter().fold(result, |result, mask| result.apply_mask(&buffers[mask]));
            let result = state
                .relu_outputs
                .get(&epilogue.output)
                .iter()
                .fold(result, |result, observed| result.with_relu_pattern(observed));
            assert_eq!(result.shape, graph.shape(epilogue.output), "{op:?}");
            assert!(buffers.insert(epilogue.output, result).is_none(), "{op:?} writes a buffer again");
        }
    }
}

fn list_ids(qkv: Qkv) -> [Id; 3] {
    [qkv.query, qkv.key, qkv.value]
}

fn compute_mean_and_variance(input: &Tensor, channel: usize) -> (f64, f64) {
    let (input, count) = (input.slice_channels(channel..channel + 1), input.shape.pixel_count() as f64);
    let mean = input.sum_channel(0) / count;
    (mean, input.map(|value| (value - mean).powi(2)).sum_channel(0) / count)
}

fn compute_standard_deviation(variance: f64) -> f64 {
    (variance + f64::from(NORM_EPSILON)).sqrt()
}

fn normalise(input: &Tensor, moments: &[(f64, f64)]) -> Tensor {
    Tensor::from_fn(input.shape, |coordinates| {
        (input.get(coordinates) - moments[coordinates[1]].0) / compute_standard_deviation(moments[coordinates[1]].1)
    })
}

/// The first maximum of a pooling window.
fn find_window_argmax(input: &Tensor, [image, channel, y, x]: Coordinates) -> Coordinates {
    let corners = (0..4).map(|corner| [image, channel, 2 * y + corner / 2, 2 * x + corner % 2]);
    corners.reduce(|best, next| if input.get(next) > input.get(best) { next } else { best }).unwrap()
}

/// Returns the mean loss and its gradient.
fn evaluate_loss(function: LossFunction, prediction: &Tensor, target: &Tensor) -> (f64, Tensor) {
    let (mut gradient, mut total) = (prediction.zip(target, |a, b| a - b), 0.0);
    let (image_count, image_len) = (target.shape.images as f64, target.data.len() / target.shape.images);
    for image in gradient.data.chunks_mut(image_len) {
        let mean = image.iter().map(|&d| evaluate_element_loss(function, d).0).sum::<f64>() / image_len as f64;
        let (loss, slope) = match function {
            LossFunction::LogL1 => (0.02 * (1.0 + mean / 0.02).ln(), 0.02 / (0.02 + mean)),
            _ => (mean, 1.0),
        };
        total += loss / image_count;
        image.iter_mut().for_each(|d| *d = slope * evaluate_element_loss(function, *d).1 / target.data.len() as f64);
    }
    (total, gradient)
}

/// Returns the loss and its derivative at the difference `d`.
fn evaluate_element_loss(function: LossFunction, d: f64) -> (f64, f64) {
    match function {
        LossFunction::L1 | LossFunction::LogL1 => (d.abs(), if d == 0.0 { 0.0 } else { d.signum() }),
        LossFunction::SmoothL1 if d.abs() < 1.0 => (d * d / 2.0, d),
        LossFunction::SmoothL1 => (d.abs() - 0.5, d.signum()),
        LossFunction::Squared => (d * d, 2.0 * d),
    }
}

/// Multiplies each eigenbasis's range of `vector` by one matrix along each axis.
fn project(graph: &Graph, projection: Projection, values: &[f64], vector: &mut [f64]) {
    for (eigenbasis, axis) in graph.eigenbases.iter().flat_map(|eigenbasis| (0..3).map(move |axis| (eigenbasis, axis)))
    {
        let (size, stride) = (eigenbasis.shape[axis], eigenbasis.shape[axis + 1..].iter().product::<usize>());
        let (matrix, original) =
            (&values[eigenbasis.matrix(projection, axis).range()], vector[eigenbasis.weights().range()].to_vec());
        for (offset, projected) in vector[eigenbasis.weights().range()].iter_mut().enumerate() {
            let to = offset / stride % size;
            *projected =
                (0..size).map(|from| original[offset - to * stride + from * stride] * matrix[from * size + to]).sum();
        }
    }
}

/// Returns the projected filters' first moments after the transition.
fn update_eigenbases(graph: &Graph, state: &mut State, mut update: &[f64]) -> Vec<f64> {
    let mut transitions = state.values.clone();
    for eigenbasis in &graph.eigenbases {
        let (bases, forward) = (eigenbasis.get_bases(), eigenbasis.matrices(Projection::Forward));
        state.values[bases.range()].copy_from_slice(update.split_off(..bases.len).unwrap());
        transitions[forward.range()].copy_from_slice(update.split_off(..forward.len).unwrap());
    }
    project(graph, Projection::Forward, &transitions, &mut state.first_moments);
    graph.eigenbases.iter().flat_map(|eigenbasis| &state.first_moments[eigenbasis.weights().range()]).copied().collect()
}

fn apply_adam(graph: &Graph, state: &mut State, step_parameters: &StepParameters) {
    let step = step_parameters.adam;
    let [beta1, beta2, epsilon, step_size, correction, weight_decay_factor, max_gradient_norm] = [
        step.beta1,
        step.beta2,
        step.epsilon,
        step.step_size,
        step.second_moment_correction,
        step.weight_decay_factor,
        step.max_gradient_norm,
    ]
    .map(f64::from);
    let factor = (max_gradient_norm / (state.gradient_norm + 1e-6)).min(1.0) / f64::from(step_parameters.loss_scale);
    let mut vector: Vec<f64> = state.gradients.iter().map(|gradient| gradient * factor).collect();
    project(graph, Projection::Forward, &state.values, &mut vector);
    for (index, gradient) in vector.iter_mut().enumerate() {
        let first = beta1 * state.first_moments[index] + (1.0 - beta1) * *gradient;
        let second = beta2 * state.second_moments[index] + (1.0 - beta2) * *gradient * *gradient;
        (state.first_moments[index], state.second_moments[index]) = (first, second);
        *gradient = step_size * first / ((second * correction).sqrt() + epsilon);
    }
    project(graph, Projection::Inverse, &state.values, &mut vector);
    state.values.iter_mut().zip(vector).for_each(|(value, step)| *value = *value * weight_decay_factor - step);
}
