//! The values of `--skip`, `--bottleneck`, `--form` and `--ssim`.

use crate::metrics::SsimVariant;
use crate::model::{Bottleneck, Form, Skip};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

/// Each value with its name and help text.
type ValueTable<T> = &'static [(T, &'static str, &'static str)];

pub const SKIPS: ValueTable<Skip> = &[
    (Skip::None, "none", "No skip connection"),
    (Skip::Conv, "conv", "A 1x1 convolution, then a sum"),
    (Skip::Rdb, "rdb", "A residual dense block, then a sum"),
    (Skip::Weighted, "weighted", "A residual dense block, then a sum with learnt weights"),
];

pub const BOTTLENECKS: ValueTable<Bottleneck> = &[
    (Bottleneck::Rdb, "rdb", "A residual dense block"),
    (Bottleneck::Attention, "attention", "Position and channel attention"),
];

pub const FORMS: ValueTable<Form> = &[
    (Form::Released, "released", "As in the authors' code and checkpoint"),
    (Form::Paper, "paper", "As in the paper's text"),
];

pub const SSIM_VARIANTS: ValueTable<SsimVariant> = &[
    (
        SsimVariant::Uniform,
        "uniform",
        "A 7x7 box with sample covariance: scikit-image's default, and the T-Net paper's",
    ),
    (SsimVariant::Gaussian, "gaussian", "An 11x11 Gaussian of sigma 1.5"),
    (
        SsimVariant::Downsampled,
        "shrunk",
        "Gaussian, after downsampling by round(shorter side / 256), as in DehazeFormer and gUNet",
    ),
];

pub fn get_name<T: PartialEq>(table: ValueTable<T>, value: T) -> &'static str {
    table.iter().find(|row| row.0 == value).expect("the table lists every value").1
}

pub fn create_parser<T: Copy + Send + Sync>(table: ValueTable<T>) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(table.iter().map(|&(_, name, help)| PossibleValue::new(name).help(help)))
        .map(move |value| table.iter().find(|(_, name, _)| *name == value).expect("clap validated the value").0)
}
