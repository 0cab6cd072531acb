//! Training: recipes, the training loop, checkpoints and ablations.

mod ablation;
mod autograd;
mod batch_uploader;
mod checkpoint;
mod checkpoint_writer;
mod dataset;
mod directory;
mod event;
mod log;
mod plots;
mod process_group;
mod recipe;
mod request;
mod run;
mod schedule;
mod stored_sources;
mod tensorboard;
mod trainer;
mod validation;

pub use ablation::{ABLATION_TABLES, Ablation, AblationResult, AblationRow, AblationTable};
pub use autograd::{CallConfig, DifferentiableNetwork, ExternalParameters, GradientScope, SavedActivations};
pub use dataset::Sources;
use directory::RunDirectory;
pub use event::TrainingEvent;
pub use log::LogRow;
pub use process_group::{ProcessGroup, Topology};
pub use recipe::{Loss, Phase, Recipe, Validation};
pub use request::{RunPlan, RunRequest};
pub use run::{RunContext, RunSummary, run_secondary_rank};
pub use schedule::{Milestone, Schedule};
pub use trainer::{StepMemory, StepReport, Trainer};
