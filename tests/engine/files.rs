//! Weights files: valid files load, and invalid files are rejected.

use std::collections::{BTreeMap, HashMap};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tnet_engine::Result;
use tnet_engine::model::{Initialisation, Precision, Variant, Weights};
use tnet_engine::random::Random;

use crate::models::{SMALL, load_known_answers};
use crate::{get_fixture_path, seeded};

/// The contents of `weights-format-1.safetensors`.
fn create_weights_with_metadata() -> Weights {
    let origin = BTreeMap::from([("note".into(), "seeded \"test\" weights, ünïcode".into())]);
    Weights {
        stages: Some(2),
        working_size: Some(96),
        origin,
        ..seeded::generate_weights(Variant { levels: 1, ..SMALL })
    }
}

fn load_via_file(bytes: &[u8]) -> Result<Weights> {
    let file = tempfile::Builder::new().prefix("the-weights").tempfile().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Weights::load(file.path()).inspect_err(|error| assert!(error.to_string().contains("the-weights"), "{error}"))
}

/// The editable contents of a safetensors file.
struct EditableFile {
    tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    metadata: HashMap<String, String>,
}

impl EditableFile {
    fn tensor_mut(&mut self, name: &str) -> &mut (Vec<usize>, Vec<f32>) {
        self.tensors.get_mut(name).unwrap()
    }

    fn add_prefix(&mut self, prefix: &str) {
        self.metadata.clear();
        self.tensors = std::mem::take(&mut self.tensors)
            .into_iter()
            .map(|(name, tensor)| (format!("{prefix}{name}"), tensor))
            .collect();
    }

    fn set_metadata(&mut self, key: &str, value: &str) {
        self.metadata.insert(key.into(), value.into());
    }
}

/// Round-trips `weights` through the safetensors library, applying `change`, and loads the result.
fn load_edited(weights: &Weights, change: impl FnOnce(&mut EditableFile)) -> Result<Weights> {
    let bytes = weights.to_bytes(Precision::Single).unwrap();
    let owned =
        |(name, view): (String, TensorView)| (name, (view.shape().to_vec(), bytemuck::pod_collect_to_vec(view.data())));
    let mut file = EditableFile {
        tensors: SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(owned).collect(),
        metadata: SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap(),
    };
    change(&mut file);
    let views = file.tensors.iter().map(|(name, (shape, values))| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    load_via_file(&safetensors::serialize(views, Some(file.metadata).filter(|metadata| !metadata.is_empty())).unwrap())
}

#[test]
fn format_1_file_loads() {
    assert!(
        Weights::load(&get_fixture_path("weights-format-1.safetensors")).unwrap() == create_weights_with_metadata()
    );
}

#[test]
fn zip_and_legacy_pytorch_files_load() {
    let zip = Weights::load(&get_fixture_path("zip-checkpoint")).unwrap();
    assert!(zip == seeded::generate_weights(create_weights_with_metadata().variant));
    let legacy = Weights::load(&get_fixture_path("golden-small.pth")).unwrap();
    assert_eq!((legacy.variant, legacy.stages), (Variant { trunk_pairs: 2, ..SMALL }, None));
}

#[test]
fn save_is_lossless_and_deterministic() {
    let weights = Weights {
        values: Weights::initialise(create_weights_with_metadata().variant, Initialisation::Uniform, 1).values,
        ..create_weights_with_metadata()
    };
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("weights");
    weights.save(&path).unwrap();
    assert!(Weights::load(&path).unwrap() == weights);
    let (single, half) = (std::fs::read(&path).unwrap(), weights.to_bytes(Precision::Half).unwrap());
    assert!(single == weights.to_bytes(Precision::Single).unwrap());
    assert!(half.len() * 100 < single.len() * 52);
    let rounded = Weights::from_bytes(&half).unwrap().values;
    assert!(
        rounded
            .iter()
            .zip(&weights.values)
            .all(|(rounded, exact)| (rounded - exact).abs() <= exact.abs() / 2048.0 + 3e-8)
    );

    for (value, precision) in
        [(f32::NAN, Precision::Single), (f32::INFINITY, Precision::Single), (1e5, Precision::Half)]
    {
        let mut invalid = weights.clone();
        invalid.values[weights.build_architecture().unwrap().layout().find("conv_out.weight").unwrap().param.offset] =
            value;
        assert!(invalid.to_bytes(precision).unwrap_err().to_string().contains("conv_out.weight"));
        assert!(value.is_finite() || invalid.save(&path).is_err());
    }
    assert!(std::fs::read(&path).unwrap() == single);
}

#[test]
fn variant_is_inferred_from_shapes_with_any_prefix() {
    let prefixes = ["", "module.", "state_dict.model._orig_mod."].into_iter().cycle();
    for (known, prefix) in load_known_answers().into_iter().zip(prefixes) {
        let weights = seeded::generate_weights(known.variant);
        assert!(load_edited(&weights, |file| file.add_prefix(prefix)).unwrap() == weights, "{:?}", known.variant);
    }
}

#[test]
fn externally_edited_file_keeps_metadata() {
    let changed =
        load_edited(&create_weights_with_metadata(), |file| file.tensor_mut("conv_out.bias").1.fill(0.25)).unwrap();
    assert!(changed.working_size == Some(96) && changed.values != create_weights_with_metadata().values);
}

#[test]
fn invalid_file_error_names_the_cause() {
    type Change = fn(&mut EditableFile);
    let rows: [(&str, Change); 12] = [
        ("conv_in.weight is missing", |file| drop(file.tensors.remove("conv_in.weight"))),
        ("coefficient is missing", |file| drop(file.tensors.remove("coefficient"))),
        ("coefficient is missing", |file| {
            file.tensors.remove("coefficient");
            file.add_prefix("module.DehazeNet.");
        }),
        ("conv_out.bias has shape [1, 3], and should have [3]", |file| file.tensor_mut("conv_out.bias").0 = vec![1, 3]),
        ("stray is not part", |file| drop(file.tensors.insert("stray".into(), (vec![1], vec![0.0])))),
        ("conv_in.bias has a value that is not finite", |file| file.tensor_mut("conv_in.bias").1[3] = f32::NAN),
        ("negative variance", |file| file.tensor_mut("Da_module.1_0.conv_p1.1.running_var").1[0] = -1.0),
        ("install a newer", |file| file.set_metadata("tnet_engine_format", "2")),
        ("stages must be", |file| file.set_metadata("stages", "0")),
        ("levels must be", |file| file.set_metadata("variant", r#"{"levels": 60}"#)),
        ("working_size is corrupt", |file| file.set_metadata("working_size", "-1")),
        ("not a T-Net", |file| file.tensors.retain(|name, _| name.starts_with("conv"))),
    ];
    for (expected_message, change) in rows {
        let message = load_edited(&create_weights_with_metadata(), change).map(|_| ()).unwrap_err().to_string();
        assert!(message.contains(expected_message), "{message:?} should contain {expected_message:?}");
    }
    let intact = create_weights_with_metadata().to_bytes(Precision::Single).unwrap();
    let rows = [
        ("empty", &[][..]),
        ("truncated", &intact[..100]),
        ("truncated", &intact[..intact.len() - 1]),
        ("follow its end", &[&intact[..], b"\n"].concat()),
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\n"),
        ("neither", b"<!DOCTYPE html>"),
    ];
    for (expected_message, bytes) in rows {
        let message = load_via_file(bytes).map(|_| ()).unwrap_err().to_string();
        assert!(message.contains(expected_message), "{message:?} should contain {expected_message:?}");
    }
}

#[cfg(unix)]
#[test]
fn pipe_is_not_reported_as_truncated() {
    use std::os::fd::AsRawFd;

    let (reader, _) = std::io::pipe().unwrap();
    let message = Weights::load(format!("/dev/fd/{}", reader.as_raw_fd()).as_ref()).unwrap_err().to_string();
    assert!(message.contains("regular file"), "{message}");
}

#[test]
fn missing_tensor_is_reported_without_metadata() {
    let weights = create_weights_with_metadata();
    // Without `coefficient` and metadata, the tensors are a valid model with skip = rdb.
    for entry in
        weights.build_architecture().unwrap().layout().entries().iter().filter(|entry| entry.name != "coefficient")
    {
        let result = load_edited(&weights, |file| {
            file.metadata.clear();
            file.tensors.remove(&entry.name);
        });
        assert!(result.is_err_and(|error| error.to_string().contains(&entry.name)), "{}", entry.name);
    }
}

#[test]
fn corrupt_file_never_panics_or_passes_checksum() {
    // Only PyTorch's legacy format has no checksum.
    for (name, has_checksum) in
        [("weights-format-1.safetensors", true), ("zip-checkpoint", true), ("golden-small.pth", false)]
    {
        let intact = std::fs::read(get_fixture_path(name)).unwrap();
        let original = load_via_file(&intact).unwrap();
        for seed in 0..150 {
            let (mut random, mut bytes) = (Random::new(&[seed]), intact.clone());
            let edge_distance = random.sample_index(8000);
            let offset = [edge_distance, intact.len() - 1 - edge_distance, random.sample_index(intact.len())]
                [random.sample_index(3)];
            match seed % 3 {
                0 => bytes.truncate(offset),
                1 => bytes[offset] ^= 1 << random.sample_index(8),
                _ => bytes[offset..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
            }
            if let Ok(weights) = load_via_file(&bytes) {
                assert!(
                    bytes.len() == intact.len() && weights.values.iter().all(|value| value.is_finite()),
                    "{name} {seed}"
                );
                assert!(!has_checksum || weights.values == original.values, "{name}, seed {seed}");
            }
        }
    }
}
