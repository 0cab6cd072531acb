//! Runs one graph on several devices and compares the results.

use super::{Device, ParameterBuffer, StepParameters};
use crate::graph::Graph;
use crate::{Error, Result};

/// A graph with fp32 pixel inputs and outputs, and the data required to run it.
pub struct GraphRun<'a> {
    pub graph: Graph,
    pub parameters: &'a [f32],
    pub inputs: Vec<&'a [f32]>,
    pub step_parameters: StepParameters,
}

/// The results of a [`GraphRun`] on one device.
pub struct GraphOutputs {
    /// All graph outputs, concatenated.
    pub outputs: Vec<f32>,
    pub losses: Vec<f32>,
    /// Divided by the loss scale.
    pub gradients: Vec<f32>,
}

impl GraphRun<'_> {
    pub fn run(&self, device: &Device) -> Result<GraphOutputs> {
        let graph = &self.graph;
        device.check_memory(device.estimate_memory(graph), |_| "free some memory or raise the memory limit".into())?;
        let session = device.open_session(self.parameters, graph.trainable_count)?;
        let inputs: Vec<&[u8]> = self.inputs.iter().map(|input| bytemuck::cast_slice(input)).collect();
        let mut outputs: Vec<_> =
            graph.outputs.iter().map(|&id| vec![f32::NAN; graph.shape(id).element_count()]).collect();
        let mut output_bytes: Vec<_> = outputs.iter_mut().map(|output| bytemuck::cast_slice_mut(output)).collect();
        let result = session.compile(graph)?.run(&inputs, &self.step_parameters, &mut output_bytes)?;
        if result.not_finite {
            return Err(Error::Device("the graph's results are not finite".into()));
        }
        let gradients =
            session.read(ParameterBuffer::Gradients)?.iter().map(|sum| sum / self.step_parameters.loss_scale).collect();
        Ok(GraphOutputs { outputs: outputs.concat(), losses: result.losses, gradients })
    }
}

/// The L2 norm, accumulated in f64.
pub fn compute_l2_norm(values: impl IntoIterator<Item = f32>) -> f64 {
    values.into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// `‖actual - expected‖ / max(‖expected‖, floor)`. Returns NaN if any value is NaN or the lengths differ.
pub fn compute_relative_error(actual: &[f32], expected: &[f32], floor: f64) -> f64 {
    if actual.len() != expected.len() {
        return f64::NAN;
    }
    compute_l2_norm(actual.iter().zip(expected).map(|(actual, expected)| actual - expected))
        / compute_l2_norm(expected.iter().copied()).max(floor)
}

#[cfg(test)]
mod tests {
    use super::compute_relative_error;

    #[test]
    fn relative_error_divides_by_expected_norm_or_floor() {
        assert_eq!(compute_relative_error(&[3.0, 5.0], &[3.0, 4.0], 0.0), 0.2);
        assert_eq!(compute_relative_error(&[1.0], &[0.0], 4.0), 0.25);
    }

    #[test]
    fn relative_error_is_nan_for_nan_input_or_length_mismatch() {
        assert!(compute_relative_error(&[f32::NAN], &[1.0], 1.0).is_nan());
        assert!(compute_relative_error(&[1.0], &[f32::NAN], 1.0).is_nan());
        assert!(compute_relative_error(&[1.0], &[1.0, 2.0], 1.0).is_nan());
    }
}
