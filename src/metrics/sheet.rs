//! The comparison sheet: a row for each pair, with the hazy input, each method's result and the ground truth.

use std::io::Write;
use std::path::Path;

use image::RgbImage;

use super::{EvaluationReport, PredictionSource, Score};
use crate::data::{Example, Pair};
use crate::media::{Encoding, Format, Photo, Pixels};
use crate::panel_grid::{Panel, render_panel_grid};
use crate::{Error, FileContext, Result, files};

const MAX_PANEL_SIZE: usize = 480;
/// Wide enough for a line of scores.
const MIN_PANEL_WIDTH: u32 = 240;

pub struct SheetRequest<'a> {
    /// Its extension selects the format.
    pub path: &'a Path,
    pub overwrite: bool,
    /// If there are more pairs, evenly spaced ones are drawn.
    pub max_row_count: usize,
    pub examples: &'a [Example],
    /// The label and the predictions of each method.
    pub methods: &'a [(String, PredictionSource<'a>)],
}

impl SheetRequest<'_> {
    /// Returns an error if the format is unsupported, or if `path` cannot or may not be written.
    pub fn check(&self) -> Result<()> {
        self.select_format()?;
        if let Ok(existing) = self.path.canonicalize() {
            let mut inputs = self.examples.iter().flat_map(|example| self.list_input_files(example));
            if inputs.any(|input| input.canonicalize().is_ok_and(|input| input == existing)) {
                return Err(Error::file(self.path, "this is an input, and an input is never overwritten"));
            }
            self.overwrite.ok_or_else(|| Error::AlreadyExists { path: self.path.to_owned() })?;
        }
        files::create_sibling_temp_file(self.path).map(drop)
    }

    /// Writes the sheet atomically. `reports` has one entry for each method.
    pub fn write_sheet(&self, reports: &[EvaluationReport]) -> Result<()> {
        let (mut panels, mut inputs, image_count) = (Vec::new(), Vec::new(), reports[0].images.len());
        let row_count = image_count.min(self.max_row_count);
        for index in (0..row_count).map(|row| row * image_count / row_count) {
            let image = &reports[0].images[index];
            let example = &self.examples[reports[0].example_indices[index]];
            let Pair { hazy, clear } = example.read_pair()?;
            let create_panel =
                |image: RgbImage, name: &str| Panel::new(&image.into(), MAX_PANEL_SIZE).with_label_line(name);
            panels.push(
                create_panel(hazy.clone(), &image.path.to_string_lossy()).with_label_line(format_score(image.input)),
            );
            for ((name, source), report) in self.methods.iter().zip(reports) {
                let prediction = match source {
                    PredictionSource::Model(model) | PredictionSource::UnclampedModel(model) => {
                        model.dehaze_rgb8(&hazy)?
                    }
                    PredictionSource::Files(predictions) => {
                        example.read_prediction(predictions.find_prediction(example.path())?)?
                    }
                };
                panels.push(
                    create_panel(prediction, name).with_label_line(format_score(report.images[index].final_score())),
                );
            }
            panels.push(create_panel(clear, "ground truth"));
            inputs.extend(self.list_input_files(example));
        }
        let sheet = Pixels::from(render_panel_grid(&panels, self.methods.len() + 2, MIN_PANEL_WIDTH));
        let encoding = Encoding { format: Some(self.select_format()?), ..Encoding::default() };
        let encoded = Photo::from(sheet).encode(encoding).in_file(self.path)?;
        let file = files::create_sibling_temp_file(self.path)?;
        files::restrict_permissions(file.as_file(), &inputs);
        file.as_file().write_all(&encoded.bytes).in_file(self.path)?;
        files::persist_temp_file(file, self.path, self.overwrite).map(drop)
    }

    fn select_format(&self) -> Result<Format> {
        let advice = "a sheet's name must end in .jpg, .png, .tif, .webp or .bmp";
        Format::from_path(self.path).ok_or_else(|| Error::Usage(format!("{}: {advice}", self.path.display())))
    }

    fn list_input_files<'a>(&'a self, example: &'a Example) -> impl Iterator<Item = &'a Path> {
        example.list_files().chain(self.methods.iter().filter_map(|(_, source)| match source {
            PredictionSource::Files(predictions) => predictions.find_prediction(example.path()).ok(),
            _ => None,
        }))
    }
}

fn format_score(Score { psnr, ssim, ciede2000 }: Score) -> String {
    let ssim = ssim.map_or_default(|ssim| format!(", {ssim:.4}"));
    format!("{psnr:.2} dB{ssim}{}", ciede2000.map_or_default(|difference| format!(", ΔE {difference:.2}")))
}
