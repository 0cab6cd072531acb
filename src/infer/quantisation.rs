//! The load-time check of whether a model tolerates quantised operands.

use crate::Result;
use crate::backend::{Device, Session, StepParameters};
use crate::graph::Sample;
use crate::model::{Batch, Outputs, TNet};
use crate::random::Random;

const PROBE_SIZE: usize = 48;
/// The largest error on the probe, in 8-bit levels. The margin below 1 level allows for the more numerous samples of a
/// real image.
const MAX_PROBE_ERROR: f32 = 0.25;

/// Runs a probe image through `stages` stages, quantised in `session` and in fp32, and returns whether every stage's
/// outputs agree. `session` must hold `values`.
pub(super) fn check_quantisation(
    device: &Device,
    session: &dyn Session,
    tnet: &TNet,
    values: &[f32],
    stages: usize,
) -> Result<bool> {
    let batch = Batch { images: 1, height: PROBE_SIZE, width: PROBE_SIZE, sample: Sample::F32, stages };
    let probe = generate_probe();
    let run_probe = |session: &dyn Session, allows_quantisation: bool| -> Result<Vec<f32>> {
        let mut graph = tnet.build_inference_graph(batch, Outputs::EveryStage);
        graph.allows_quantisation = allows_quantisation;
        let mut results = vec![0.0; stages * probe.len()];
        let mut outputs: Vec<_> = results.chunks_mut(probe.len()).map(bytemuck::cast_slice_mut).collect();
        let inputs = [bytemuck::cast_slice(&probe)];
        if session.compile(&graph)?.run(&inputs, &StepParameters::default(), &mut outputs)?.not_finite {
            results.fill(f32::NAN);
        }
        Ok(results)
    };
    // The fp32 run has its own session, so that its packed weights are freed.
    let expected = run_probe(&*device.open_session(values, 0)?, false)?;
    let actual = run_probe(session, true)?;
    Ok(actual.iter().zip(expected).all(|(actual, expected)| 255.0 * (actual - expected).abs() <= MAX_PROBE_ERROR))
}

/// RGB samples of noisy, coloured squares under haze that thickens from none at the bottom to opaque at the top.
fn generate_probe() -> Vec<f32> {
    const SQUARE_SIZE: usize = 7;
    const AIRLIGHT: f32 = 0.85;
    let (colours, noise) = (Random::new(&[0]), Random::new(&[1]));
    let generate_sample = |index: usize| {
        let (y, x, channel) = (index / (3 * PROBE_SIZE), index / 3 % PROBE_SIZE, index % 3);
        let square = y / SQUARE_SIZE * PROBE_SIZE + x / SQUARE_SIZE;
        let clear = 0.8 * colours.get_f32_at((3 * square + channel) as u64) + 0.2 * noise.get_f32_at(index as u64);
        AIRLIGHT + (clear - AIRLIGHT) * y as f32 / (PROBE_SIZE - 1) as f32
    };
    (0..3 * PROBE_SIZE * PROBE_SIZE).map(generate_sample).collect()
}
