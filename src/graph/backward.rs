//! Reverse-mode automatic differentiation: extends a graph with its backward pass.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::*;

/// Options for [`Graph::build_backward`].
#[derive(Clone, Debug, Default)]
pub struct BackwardOptions {
    /// Gradient checkpointing: recompute the activations of every segment except the last, instead of storing them.
    pub recompute: bool,
    /// Append the Adam step and the update of the running statistics.
    pub update: bool,
    /// Buffers whose gradients, times the loss scale, are appended to the graph's outputs in fp32.
    pub retained_gradients: Vec<Id>,
}

impl Graph {
    pub fn build_backward(&self, options: &BackwardOptions) -> Graph {
        let mut graph = self.append_gradient_ops(options.recompute, &options.retained_gradients, HashMap::new());
        graph.ops.push(Op::GradientNorm);
        if options.update {
            graph.ops.push(Op::Adam);
            graph.ops.extend(self.list_statistics_updates());
        }
        graph
    }

    /// The backward pass for output gradients that the host supplies. The first pass is this graph and the update of
    /// its running statistics. The second reads one further fp32 input for each output: that output's gradient.
    /// `recompute` and `retained_gradients` are as in [`BackwardOptions`].
    pub fn build_vector_jacobian_product(&self, recompute: bool, retained_gradients: &[Id]) -> Graph {
        let mut forward = self.clone();
        let output_gradients =
            self.outputs.iter().map(|&output| (output, forward.add_input(self.shape(output), Sample::F32))).collect();
        let mut graph = forward.append_gradient_ops(recompute, retained_gradients, output_gradients);
        graph.ops.splice(self.ops.len()..self.ops.len(), self.list_statistics_updates().chain([Op::Suspend]));
        graph
    }

    /// Suspends a training step once its gradients are complete, so that the host can reduce them across processes.
    pub fn suspend_before_update(&mut self) {
        let index = self.ops.iter().position(|op| *op == Op::GradientNorm).expect("the graph has a backward pass");
        self.ops.insert(index, Op::Suspend);
    }

    /// One [`Op::UpdateRunningStatistics`] for each batch norm on batch statistics.
    pub fn list_statistics_updates(&self) -> impl Iterator<Item = Op> {
        self.ops.iter().filter_map(|op| match *op {
            Op::BatchNorm { input, norm, statistics: Some(statistics), .. } => {
                Some(Op::UpdateRunningStatistics { norm, statistics, count: self.shape(input).pixel_count() })
            }
            _ => None,
        })
    }

    fn append_gradient_ops(
        &self,
        recompute: bool,
        retained_gradients: &[Id],
        output_gradients: HashMap<Id, Id>,
    ) -> Graph {
        let mut builder = BackwardBuilder::new(self, retained_gradients, output_gradients);
        builder.graph.ops.push(Op::ZeroGradients);
        let recomputed = if recompute { self.segments.split_last().map_or(&[][..], |split| split.1) } else { &[] };
        for (index, op) in self.ops.iter().enumerate().rev() {
            if let Some(segment) = recomputed.iter().find(|segment| segment.end == index + 1) {
                builder.recompute_segment(self, segment.clone());
            }
            let first_appended = builder.graph.ops.len();
            builder.differentiate(*op);
            builder.redirect_to_recomputed(first_appended);
        }
        let BackwardBuilder { mut graph, gradients, .. } = builder;
        for id in retained_gradients {
            graph.add_output(
                *gradients.get(id).expect("the loss must depend on each buffer in `retained_gradients`"),
                Sample::F32,
            );
        }
        graph
    }
}

struct BackwardBuilder {
    graph: Graph,
    /// Buffers that depend on a trainable parameter or on a buffer in `retained_gradients`.
    requires_gradient: HashSet<Id>,
    /// Buffers that are the output of a ReLU.
    relu_outputs: HashSet<Id>,
    /// The gradient of each forward buffer, accumulated over the consumers differentiated so far.
    gradients: HashMap<Id, Id>,
    /// Maps each buffer of the current segment to its recomputed copy.
    recomputed: HashMap<Id, Id>,
    /// Maps a graph output to the graph input that holds its gradient.
    output_gradients: HashMap<Id, Id>,
}

impl BackwardBuilder {
    fn new(forward: &Graph, retained_gradients: &[Id], output_gradients: HashMap<Id, Id>) -> Self {
        let mut requires_gradient: HashSet<Id> = retained_gradients.iter().copied().collect();
        let mut relu_outputs = HashSet::new();
        for op in &forward.ops {
            let has_trainable_parameters = match *op {
                Op::Conv { filter, .. } => forward.is_trainable(filter.weight),
                Op::WeightedSum { terms, .. } => terms.iter().any(|term| term.1 != Factor::One),
                Op::DenseBlock { .. } | Op::BatchNorm { .. } => true,
                _ => false,
            };
            let access = op.access();
            if has_trainable_parameters || access.reads.iter().any(|id| requires_gradient.contains(id)) {
                requires_gradient.extend(access.writes);
            }
            if let Op::Conv { relu: true, epilogue: Epilogue { output, .. }, .. } | Op::BatchNorm { output, .. } = *op {
                relu_outputs.insert(output);
            }
        }
        Self {
            graph: forward.clone(),
            requires_gradient,
            relu_outputs,
            gradients: HashMap::new(),
            recomputed: HashMap::new(),
            output_gradients,
        }
    }

    fn recompute_segment(&mut self, forward: &Graph, segment: Range<usize>) {
        self.recomputed.clear();
        for mut op in forward.ops[segment].iter().copied() {
            if matches!(op, Op::Loss { .. } | Op::ExportPixels { .. }) {
                continue;
            }
            for id in op.operands_mut().1 {
                let copy = self.add_buffer_like(*id);
                self.recomputed.insert(std::mem::replace(id, copy), copy);
            }
            self.graph.ops.push(op);
            self.redirect_to_recomputed(self.graph.ops.len() - 1);
        }
    }

    fn redirect_to_recomputed(&mut self, first_op: usize) {
        for id in self.graph.ops[first_op..].iter_mut().flat_map(|op| op.operands_mut().0) {
            *id = *self.recomputed.get(id).unwrap_or(id);
        }
    }

    fn add_buffer_like(&mut self, id: Id) -> Id {
        self.graph.add_buffer(self.graph.buffer(id))
    }

    /// Returns an epilogue that accumulates one more term into the gradient of `id`.
    fn create_epilogue(&mut self, id: Id) -> Epilogue {
        let output = self.add_buffer_like(id);
        Epilogue {
            output,
            accumulate: self.gradients.insert(id, output),
            relu_mask: self.relu_outputs.contains(&id).then_some(id),
        }
    }

    /// Appends `op`, which accumulates a term into the gradient of `id`, if `id` requires a gradient.
    fn accumulate_gradient(&mut self, id: Id, op: impl FnOnce(Epilogue) -> Op) {
        if self.requires_gradient.contains(&id) {
            let epilogue = self.create_epilogue(id);
            self.graph.ops.push(op(epilogue));
        }
    }

    /// Accumulates `gradient * factor` into the gradient of `id`. Aliases `gradient` if no computation is required.
    fn propagate_gradient(&mut self, id: Id, gradient: Id, factor: Factor) {
        let can_alias = factor == Factor::One
            && !self.gradients.contains_key(&id)
            && !self.relu_outputs.contains(&id)
            && self.graph.buffer(id) == self.graph.buffer(gradient);
        if can_alias && self.requires_gradient.contains(&id) {
            self.gradients.insert(id, gradient);
        } else {
            self.accumulate_gradient(id, |epilogue| Op::Scale { input: gradient, factor, epilogue });
        }
    }

    /// For an `op` without an epilogue: it writes a temporary buffer, which is then accumulated into the gradient of
    /// `id`.
    fn accumulate_unfused_gradient(&mut self, id: Id, op: impl FnOnce(Id) -> Op) {
        let gradient_term = self.add_buffer_like(id);
        self.graph.ops.push(op(gradient_term));
        self.propagate_gradient(id, gradient_term, Factor::One);
    }

    fn differentiate(&mut self, op: Op) {
        if let Op::Loss { term, .. } = op {
            return self.accumulate_gradient(term.prediction, |epilogue| Op::LossGradient { term, epilogue });
        }
        if let Op::ExportPixels { input, pixels } = op
            && let Some(&output_gradient) = self.output_gradients.get(&pixels)
        {
            let gradient = self.graph.import_pixels(output_gradient, 1.0, 0.0, ConcatPrefix::None);
            return self.propagate_gradient(input, gradient, Factor::One);
        }
        let Some(&gradient) = op.access().writes.iter().find_map(|id| self.gradients.get(id)) else { return };
        match op {
            Op::ImportPixels { prefix: ConcatPrefix::Buffer(prefix), .. } => {
                self.propagate_gradient(prefix, gradient, Factor::One)
            }
            Op::ImportPixels { .. } => {}
            Op::Conv { input, filter, .. } => {
                if self.graph.is_trainable(filter.weight) {
                    self.graph.ops.push(Op::ConvWeightGradient { input, gradient, filter });
                }
                self.accumulate_gradient(input, |epilogue| Op::Conv {
                    input: gradient,
                    filter: filter.adjoint(),
                    relu: false,
                    epilogue,
                });
            }
            Op::DenseBlock { input, block, hidden, .. } => {
                let (hidden_gradient, epilogue) = (self.add_buffer_like(hidden), self.create_epilogue(input));
                self.graph.ops.push(Op::DenseBlockBackward { gradient, block, hidden, hidden_gradient, epilogue });
                self.graph.ops.push(Op::DenseBlockWeightGradient { input, hidden, gradient, hidden_gradient, block });
            }
            Op::WeightedSum { terms, .. } => {
                for (input, factor) in terms {
                    if factor != Factor::One {
                        self.graph.ops.push(Op::FactorGradient { input, gradient, factor });
                    }
                    self.propagate_gradient(input, gradient, factor);
                }
            }
            Op::BatchNorm { input, norm, statistics, .. } => {
                self.accumulate_unfused_gradient(input, |output| Op::BatchNormBackward {
                    input,
                    gradient,
                    norm,
                    statistics,
                    output,
                });
            }
            Op::PositionAttention { qkv, log_sum_exps, output: result } => {
                let inputs = [qkv.query, qkv.key, qkv.value];
                let gradient_terms @ [query, key, value] = inputs.map(|id| self.add_buffer_like(id));
                let outputs = Qkv { query, key, value };
                self.graph.ops.push(Op::PositionAttentionBackward { qkv, log_sum_exps, result, gradient, outputs });
                for (input, gradient_term) in inputs.into_iter().zip(gradient_terms) {
                    self.propagate_gradient(input, gradient_term, Factor::One);
                }
            }
            Op::ChannelAttention { input, sign, weights, .. } => {
                self.accumulate_unfused_gradient(input, |output| Op::ChannelAttentionBackward {
                    input,
                    sign,
                    weights,
                    gradient,
                    output,
                });
            }
            Op::Dropout { input, rate, stream, .. } => {
                self.accumulate_unfused_gradient(input, |output| Op::Dropout { input: gradient, rate, stream, output });
            }
            Op::MaxPool { input, .. } => {
                self.accumulate_gradient(input, |epilogue| Op::MaxPoolBackward { input, gradient, epilogue })
            }
            _ => panic!("{op:?} is not a forward operation"),
        }
    }
}
