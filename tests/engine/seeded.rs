//! Seeded weights and images. `benches/baselines/known_answers.py` generates identical ones.

use tnet_engine::graph::Shape;
use tnet_engine::model::{Entry, Layout, TNet, Variant, Weights};
use tnet_engine::random::Random;

use crate::reference::Tensor;

/// Multiples of 1/256 in [-1, 1), which half precision holds exactly.
pub fn generate_noise(path: &[u64], count: usize) -> Vec<f64> {
    let random = Random::new(path);
    (0..count as u64).map(|index| (random.get_bits_at(index) >> 55) as f64 / 256.0 - 1.0).collect()
}

/// 8-bit samples divided by 255.
pub fn generate_image(seed: u64, shape: Shape) -> Tensor {
    Tensor { shape, data: generate_noise(&[seed], shape.element_count()) }
        .map(|noise| ((noise + 1.0) * 128.0).floor() / 255.0)
}

pub fn sort_by_name(layout: &Layout) -> Vec<&Entry> {
    let mut entries: Vec<_> = layout.entries().iter().collect();
    entries.sort_by_key(|entry| &entry.name);
    entries
}

/// Parameter values for which every branch affects the output: no factor is 0 or 1. The filters are exact in fp16.
pub fn generate_values(layout: &Layout) -> Vec<f32> {
    let mut values = vec![0.0; layout.end()];
    for (index, Entry { name, shape, param, .. }) in sort_by_name(layout).into_iter().enumerate() {
        let (centre, amplitude) = match name.rsplit('.').next().unwrap() {
            "weight" if shape.len() == 4 => (0.0, 2f64.powi(1 - (param.len / shape[0]).ilog2().div_ceil(2) as i32)),
            "bias" if name == "conv_out.bias" => (0.5, 0.125),
            "bias" | "running_mean" => (0.0, 0.125),
            _ => (0.625, 0.25),
        };
        for (value, noise) in values[param.range()].iter_mut().zip(generate_noise(&[1, index as u64], param.len)) {
            *value = (centre + amplitude * noise) as f32;
        }
    }
    values
}

pub fn generate_weights(variant: Variant) -> Weights {
    let values = generate_values(TNet::new(variant).layout());
    Weights { variant, stages: None, working_size: None, normalise_exposure: false, origin: Default::default(), values }
}
