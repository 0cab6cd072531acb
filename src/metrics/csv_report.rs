//! Writes an evaluation report as CSV.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::EvaluationReport;
use crate::{Error, FileContext, Result, files};

/// Writes one row per image and method to `path`, atomically. Each method is a name and its report.
pub fn write_csv(path: &Path, methods: &[(&str, &EvaluationReport)]) -> Result<()> {
    files::write_atomically(path, &format_csv(methods).in_file(path)?)
}

/// Returns an error if `path` is not writable, or if it holds anything other than an earlier report.
pub fn check_csv_path(path: &Path) -> Result<()> {
    const HEADER_PREFIX: &[u8] = b"name,psnr,ssim,input_psnr,";
    let is_report = || {
        let mut prefix = [0; HEADER_PREFIX.len()];
        File::open(path).and_then(|mut file| file.read_exact(&mut prefix)).is_ok() && prefix == HEADER_PREFIX
    };
    if path.metadata().is_ok_and(|file| !file.is_file() || (file.len() > 0 && !is_report())) {
        return Err(Error::file(path, "it exists and is not a table of scores, so it will not be replaced"));
    }
    files::create_sibling_temp_file(path).map(drop)
}

fn format_csv(methods: &[(&str, &EvaluationReport)]) -> csv::Result<Vec<u8>> {
    let stage_count = match methods {
        [(_, report)] => report.images.first().map(|image| image.stages.len()).filter(|&count| count > 1).unwrap_or(0),
        _ => 0,
    };
    let prefixes =
        [String::new(), "input_".into()].into_iter().chain((1..=stage_count).map(|stage| format!("stage{stage}_")));
    // The PSNR and SSIM columns come first, at the indices that programs rely on.
    let mut header = vec!["name".to_owned()];
    header.extend(prefixes.clone().flat_map(|prefix| [format!("{prefix}psnr"), format!("{prefix}ssim")]));
    header.extend(prefixes.map(|prefix| format!("{prefix}ciede2000")));
    header.extend((methods.len() > 1).then(|| "method".into()));
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header)?;
    for (name, report) in methods {
        for image in &report.images {
            let scores =
                [image.final_score(), image.input].into_iter().chain(image.stages[..stage_count].iter().copied());
            let numbers = scores.clone().flat_map(|score| [Some(score.psnr), score.ssim]);
            let numbers = numbers.chain(scores.map(|score| score.ciede2000));
            let mut row = vec![escape_path(&image.path.to_string_lossy())];
            row.extend(numbers.map(|number| number.map_or_default(|number| number.to_string())));
            row.extend((methods.len() > 1).then(|| escape_path(name)));
            writer.write_record(row)?;
        }
    }
    Ok(writer.into_inner().map_err(csv::IntoInnerError::into_error)?)
}

/// A spreadsheet would evaluate some names as formulas. With `./` such a name is the same path.
fn escape_path(name: &str) -> String {
    format!("{}{name}", if name.trim_start().starts_with(['=', '+', '-', '@']) { "./" } else { "" })
}
