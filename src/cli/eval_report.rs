//! The tables and the JSON that `eval` prints.

use std::path::Path;

use serde_json::{Value, json};

use super::eval::ScoringArgs;
use super::output::format_single_line_path;
use crate::metrics::{EvaluationReport, EvaluationSet, ImageMetrics, Score};

const SCORE_HEADER: &str = "   PSNR    SSIM  CIEDE2000";

/// One method's scores.
pub struct MethodSummary<'a> {
    name: &'a str,
    images: &'a [ImageMetrics],
    directory_means: Vec<(ImageMetrics, usize)>,
    mean: ImageMetrics,
}

impl<'a> MethodSummary<'a> {
    /// Returns `None` if `report` has no image.
    pub fn new(name: &'a str, report: &'a EvaluationReport) -> Option<Self> {
        Some(Self {
            name,
            images: &report.images,
            directory_means: report.compute_directory_means(),
            mean: report.mean()?,
        })
    }

    fn to_json(&self, mut object: Value) -> Value {
        let images = self.images.iter().map(|image| add_scores(image, json!({ "name": image.path.to_string_lossy() })));
        let directory_means = (self.directory_means.iter())
            .map(|(image, count)| add_scores(image, json!({ "name": image.path.to_string_lossy(), "count": count })));
        (object["images"], object["folders"]) = (images.collect(), directory_means.collect());
        add_scores(&self.mean, object)
    }
}

fn add_scores(image: &ImageMetrics, mut object: Value) -> Value {
    let Score { psnr, ssim, ciede2000 } = image.final_score();
    (object["psnr"], object["ssim"], object["ciede2000"]) = (json!(psnr), json!(ssim), json!(ciede2000));
    (object["input"], object["stages"]) = (json!(image.input), json!(image.stages));
    object
}

/// `methods` is not empty, and all of them have the same images.
pub fn format_json_report(
    methods: &[MethodSummary],
    set: &EvaluationSet,
    unscored_count: usize,
    scoring: ScoringArgs,
) -> Value {
    let exclusions =
        set.list_exclusions().map(|(path, reason)| json!({ "name": path.to_string_lossy(), "reason": reason }));
    let mut object = json!({
        "count": methods[0].images.len(), "unscored": unscored_count, "excluded": Vec::from_iter(exclusions),
        "ssim_convention": scoring.ssim, "unclamped": scoring.unclamped, "input": methods[0].mean.input,
    });
    if let [method] = methods {
        return method.to_json(object);
    }
    object["methods"] = methods.iter().map(|method| method.to_json(json!({ "name": method.name }))).collect();
    object
}

/// `methods` is not empty, and all of them have the same images.
pub fn format_text_report(methods: &[MethodSummary], scoring: ScoringArgs) -> String {
    let mean_label = format!("mean of {} ({scoring})", methods[0].images.len());
    match methods {
        [method] => format_image_table(method, mean_label),
        _ => format_method_table(methods, mean_label),
    }
}

fn format_image_table(
    MethodSummary { images, directory_means, mean, .. }: &MethodSummary,
    mean_label: String,
) -> String {
    let format_row = |result, image: &ImageMetrics, name: String| {
        format!("{}   {}   {name}", format_score(result), format_score(image.input))
    };
    let mut rows = vec![format!("{:^26}   {:^26}", "result", "hazy input"), format!("{SCORE_HEADER}   {SCORE_HEADER}")];
    rows.extend(
        images.iter().map(|image| format_row(image.final_score(), image, format_single_line_path(&image.path))),
    );
    rows.push(String::new());
    rows.extend(
        directory_means.iter().map(|mean| format_row(mean.0.final_score(), &mean.0, format_directory_label(mean))),
    );
    let stages = mean.stages.iter().zip(1..).filter(|_| mean.stages.len() > 1);
    rows.extend(stages.map(|(&score, stage)| format_row(score, mean, format!("mean after stage {stage}"))));
    rows.push(format_row(mean.final_score(), mean, mean_label));
    rows.join("\n")
}

/// Has a section for each directory, and then one for the whole set.
fn format_method_table(methods: &[MethodSummary], mean_label: String) -> String {
    let labels = methods[0].directory_means.iter().map(format_directory_label).chain([mean_label]);
    let format_section = |(index, label): (usize, String)| {
        let means = Vec::from_iter(
            methods.iter().map(|method| method.directory_means.get(index).map_or(&method.mean, |mean| &mean.0)),
        );
        let mut rows =
            vec![format!("{SCORE_HEADER}   {label}"), format!("{}   hazy input", format_score(means[0].input))];
        rows.extend(methods.iter().zip(means).map(|(method, mean)| {
            format!("{}   {}", format_score(mean.final_score()), format_single_line_path(Path::new(method.name)))
        }));
        rows.join("\n")
    };
    Vec::from_iter(labels.enumerate().map(format_section)).join("\n\n")
}

fn format_directory_label((mean, count): &(ImageMetrics, usize)) -> String {
    format!("mean of {count} in {}", format_single_line_path(&mean.path))
}

fn format_score(Score { psnr, ssim, ciede2000 }: Score) -> String {
    let format_number = |number: Option<f64>, digits| number.map_or("-".into(), |number| format!("{number:.digits$}"));
    format!("{psnr:>7.3} {:>7} {:>10}", format_number(ssim, 4), format_number(ciede2000, 3))
}
