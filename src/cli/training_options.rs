//! The options that `train` and `ablate` share.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::Serialize;

use crate::backend::Device;
use crate::train::{RunContext, Sources, TrainingEvent};

#[derive(clap::Args)]
pub struct TrainingArgs {
    /// A directory of hazy/clear pairs; may be repeated
    #[arg(long, value_name = "DIR", num_args = 1..)]
    data: Vec<PathBuf>,
    /// A directory of clear photos to add haze to, with maps if it holds clear/ beside disparity/ or depth/; may be repeated
    #[arg(long, value_name = "DIR", num_args = 1..)]
    clear: Vec<PathBuf>,
    /// A directory of pairs to validate on [default: some scenes are held out]
    #[arg(long, value_name = "DIR")]
    val: Option<PathBuf>,
    /// VGG16's weights, for the perceptual loss [default: downloaded once]
    #[arg(long, value_name = "FILE")]
    vgg: Option<PathBuf>,
    /// The maximum interval between checkpoints
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    save_every: u64,
    #[command(flatten)]
    overrides: RecipeArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Changes to the recipe", allow_negative_numbers = true)]
struct RecipeArgs {
    /// The run's length in steps
    #[arg(long, value_name = "N")]
    steps: Option<i64>,
    /// The run's length in passes over the data
    #[arg(long, value_name = "N")]
    epochs: Option<f64>,
    /// The run's length in minutes; the schedule is scaled to it
    #[arg(long, value_name = "N")]
    minutes: Option<f64>,
    /// The number of crops per step
    #[arg(long, value_name = "N")]
    batch: Option<i64>,
    /// The width and height of a crop
    #[arg(long, value_name = "PIXELS")]
    crop: Option<i64>,
    /// The peak learning rate
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// The perceptual loss's weight; 0 needs no VGG
    #[arg(long, value_name = "WEIGHT")]
    perceptual: Option<f64>,
    /// The dropout probability in the attention module
    #[arg(long, value_name = "PROBABILITY")]
    dropout: Option<f64>,
    /// Seeds the initial weights, the crops, the haze and the dropout
    #[arg(long, value_name = "N")]
    seed: Option<i64>,
}

/// Sets a recipe's key, such as `loss.dropout`, if its flag was given.
pub fn set_override(overrides: &mut toml::Table, key: &str, flag: Option<impl Serialize>) {
    let Some(flag) = flag else { return };
    match key.split_once('.') {
        None => drop(overrides.insert(key.into(), toml::Value::try_from(flag).expect("a number or a name"))),
        Some((table, key)) => {
            let table = overrides.entry(table).or_insert_with(|| toml::Table::new().into());
            set_override(table.as_table_mut().expect("only tables have dotted keys"), key, Some(flag));
        }
    }
}

impl TrainingArgs {
    pub fn to_sources(&self) -> Sources {
        let Self { data, clear, val, vgg, .. } = self;
        Sources { data: data.clone(), clear: clear.clone(), val: val.clone(), test: None, vgg: vgg.clone() }
    }

    pub fn collect_overrides(&self) -> toml::Table {
        let (flags, mut overrides) = (&self.overrides, toml::Table::new());
        set_override(&mut overrides, "steps", flags.steps);
        set_override(&mut overrides, "batch", flags.batch);
        set_override(&mut overrides, "crop", flags.crop);
        set_override(&mut overrides, "seed", flags.seed);
        set_override(&mut overrides, "epochs", flags.epochs);
        set_override(&mut overrides, "minutes", flags.minutes);
        set_override(&mut overrides, "schedule.lr", flags.lr);
        set_override(&mut overrides, "loss.perceptual", flags.perceptual);
        set_override(&mut overrides, "loss.dropout", flags.dropout);
        overrides
    }

    pub fn create_context<'a>(
        &self,
        device: &'a Device,
        directory: &'a Path,
        stop: &'a AtomicBool,
        checkpoint_request: &'a AtomicBool,
        on_event: &'a dyn Fn(TrainingEvent),
    ) -> RunContext<'a> {
        let checkpoint_interval = Duration::from_secs(self.save_every);
        RunContext { device, directory, checkpoint_interval, stop, checkpoint_request, on_event }
    }
}
