//! Generated images, and the training suite's extensions of [`TestDirectory`].

use image::{Rgb, RgbImage};
use tnet_engine::random::Random;
use tnet_engine::train::LogRow;

use crate::common::TestDirectory;

/// A small network, on small crops.
pub const TINY_MODEL_ARGS: &str = "--levels 1 --trunk-pairs 1 --crop 12 --batch 2 --device cpu";

/// The recipes in `recipes/built-in/`, in the order of their runs.
pub const BUILT_IN_MODEL_RECIPES: [&str; 4] = [
    include_str!("../../recipes/built-in/first.toml"),
    include_str!("../../recipes/built-in/second.toml"),
    include_str!("../../recipes/built-in/third.toml"),
    include_str!("../../recipes/built-in/final.toml"),
];

/// Blocks of colour with low-amplitude noise.
pub fn create_scene(seed: u64, width: u32, height: u32) -> RgbImage {
    let mut noise = Random::new(&[seed]);
    RgbImage::from_fn(width, height, |x, y| {
        let mut block = Random::new(&[seed, (x / 5).into(), (y / 5).into()]);
        Rgb([(); 3].map(|()| (block.sample_index(230) + noise.sample_index(12)) as u8))
    })
}

pub fn add_haze(clear: &RgbImage) -> RgbImage {
    RgbImage::from_fn(clear.width(), clear.height(), |x, y| Rgb(clear[(x, y)].0.map(|value| value / 2 + 110)))
}

impl TestDirectory {
    /// Creates a directory with six pairs in `pairs/`.
    pub fn with_pairs() -> Self {
        let directory = Self::new();
        (0..6).for_each(|seed| {
            directory.write_pair(&format!("pairs/hazy/{seed}_1.png"), &format!("pairs/clear/{seed}.png"), seed)
        });
        directory
    }

    pub fn write_image(&self, name: &str, image: &RgbImage) {
        image.save(self.create_parents(name)).unwrap();
    }

    pub fn write_pair(&self, hazy: &str, clear: &str, seed: u64) {
        self.write_image(clear, &create_scene(seed, 24, 18));
        self.write_image(hazy, &add_haze(&create_scene(seed, 24, 18)));
    }

    pub fn read_log(&self, run: &str) -> Vec<LogRow> {
        csv::Reader::from_path(self.path(run).join("log.csv")).unwrap().deserialize().map(Result::unwrap).collect()
    }

    /// Asserts that the two runs have the same weights, and the same log except for step times.
    #[track_caller]
    pub fn assert_same_run(&self, first: &str, second: &str) {
        let read_log_without_times =
            |run| Vec::from_iter(self.read_log(run).into_iter().map(|row| LogRow { step_ms: 0.0, ..row }));
        assert_eq!(read_log_without_times(first), read_log_without_times(second));
        assert!(self.read(format!("{first}/last.safetensors")) == self.read(format!("{second}/last.safetensors")));
    }
}
