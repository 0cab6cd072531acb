//! The file that an export writes: its format, and the checks that protect existing files.

use std::io::Write;
use std::path::Path;

use super::encode_onnx;
use crate::model::{Precision, Weights};
use crate::{Error, FileContext, Result, files};

pub struct ExportRequest<'a> {
    /// Its extension selects the format.
    pub output: &'a Path,
    /// The file that the weights come from, which is never overwritten. The output is no more accessible than it.
    pub input: Option<&'a Path>,
    pub precision: Precision,
    /// Whether an ONNX model includes the resize and the guided upsampling.
    pub include_pipeline: bool,
    pub overwrite: bool,
}

enum Format {
    Onnx,
    Safetensors,
}

impl ExportRequest<'_> {
    /// Returns an error if the format is unsupported, or if `output` exists and may not be replaced.
    pub fn check(&self) -> Result<()> {
        self.select_format()?;
        let Ok(existing) = self.output.canonicalize() else { return Ok(()) };
        if self.input.and_then(|input| input.canonicalize().ok()) == Some(existing) {
            return Err(Error::file(
                self.output,
                "this is the input, which is never overwritten; choose another output",
            ));
        }
        self.overwrite.ok_or_else(|| Error::AlreadyExists { path: self.output.to_owned() })
    }

    /// Writes `weights` atomically, and returns the file's size in bytes.
    pub fn write_weights(&self, weights: &Weights) -> Result<u64> {
        self.check()?;
        let bytes = match self.select_format()? {
            Format::Onnx => encode_onnx(weights, self.include_pipeline)?,
            Format::Safetensors => weights.to_bytes(self.precision)?,
        };
        let file = files::create_sibling_temp_file(self.output)?;
        // `input` may also be the name of the built-in model.
        files::restrict_permissions(file.as_file(), self.input.filter(|input| input.exists()).as_slice());
        file.as_file().write_all(&bytes).in_file(self.output)?;
        files::persist_temp_file(file, self.output, self.overwrite)?;
        Ok(bytes.len() as u64)
    }

    fn select_format(&self) -> Result<Format> {
        let extension = self.output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match (&*extension, self.precision) {
            ("safetensors", _) if self.include_pipeline => {
                Err(Error::Usage("the pipeline applies only to .onnx".into()))
            }
            ("safetensors", _) => Ok(Format::Safetensors),
            ("onnx", Precision::Single) => Ok(Format::Onnx),
            ("onnx", Precision::Half) => Err(Error::Usage("half precision applies only to .safetensors".into())),
            _ => Err(Error::Usage(format!("{}: the output must end in .safetensors or .onnx", self.output.display()))),
        }
    }
}
