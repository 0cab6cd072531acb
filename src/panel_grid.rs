//! Draws labelled images in a grid, for `infer --compare` and `eval --sheet`.

use ab_glyph::{Font, FontRef, PxScaleFont, ScaleFont, point};
use image::{Rgb, RgbImage, imageops};

use crate::media::{IntegerSample, Pixels, create_image_buffer};

const GAP: u32 = 8;
const LINE_HEIGHT: u32 = 20;
const BACKGROUND: u8 = 32;

pub(crate) struct Panel {
    image: RgbImage,
    label_lines: Vec<String>,
}

impl Panel {
    /// Converts `pixels` to sRGB, and downsamples them until no side exceeds `max_size`.
    pub fn new(pixels: &Pixels, max_size: usize) -> Self {
        let scale = (max_size as f64 / pixels.width().max(pixels.height()) as f64).min(1.0);
        let [width, height] =
            [pixels.width(), pixels.height()].map(|length| ((length as f64 * scale).round() as usize).max(1));
        let samples = pixels.resize_area(width, height).iter().map(|&value| u8::from_normalised(value)).collect();
        Self { image: create_image_buffer(width, height, samples), label_lines: Vec::new() }
    }

    pub fn with_label_line(mut self, line: impl Into<String>) -> Self {
        self.label_lines.push(line.into());
        self
    }
}

/// Draws `panels` in rows of `column_count`. Every column is at least `min_width` wide, to fit its labels.
pub(crate) fn render_panel_grid(panels: &[Panel], column_count: usize, min_width: u32) -> RgbImage {
    let width = panels.iter().map(|panel| panel.image.width()).fold(min_width, u32::max);
    let line_count = panels.iter().map(|panel| panel.label_lines.len()).max().unwrap_or(0);
    let label_height = line_count as u32 * LINE_HEIGHT + GAP;
    let compute_row_height =
        |row: &[Panel]| label_height + row.iter().map(|panel| panel.image.height()).max().unwrap_or(0) + GAP;
    let height = panels.chunks(column_count).map(compute_row_height).sum();
    let mut canvas = RgbImage::from_pixel(column_count as u32 * (width + GAP) + GAP, height, Rgb([BACKGROUND; 3]));
    let font = FontRef::try_from_slice(epaint_default_fonts::UBUNTU_LIGHT).expect("the embedded font is valid");
    let (font, mut top) = (font.into_scaled(LINE_HEIGHT as f32), 0);
    for row in panels.chunks(column_count) {
        for (left, panel) in (GAP..).step_by((width + GAP) as usize).zip(row) {
            for (number, line) in (1..).zip(&panel.label_lines) {
                draw_text(&mut canvas, &font, &truncate_start(&font, line, width), [left, top + number * LINE_HEIGHT]);
            }
            imageops::replace(&mut canvas, &panel.image, left.into(), (top + label_height).into());
        }
        top += compute_row_height(row);
    }
    canvas
}

/// Keeps the end of a `text` that exceeds `max_width`, since that is where paths differ.
fn truncate_start(font: &PxScaleFont<FontRef>, text: &str, max_width: u32) -> String {
    let fits = |text: &String| {
        text.chars().map(|character| font.h_advance(font.glyph_id(character))).sum::<f32>() <= max_width as f32
    };
    let suffixes = text.char_indices().map(|(start, _)| format!("…{}", &text[start..]));
    std::iter::once(text.to_owned()).chain(suffixes).find(fits).unwrap_or_default()
}

fn draw_text(canvas: &mut RgbImage, font: &PxScaleFont<FontRef>, text: &str, [left, baseline]: [u32; 2]) {
    let mut cursor_x = left as f32;
    for mut glyph in text.chars().map(|character| font.scaled_glyph(character)) {
        glyph.position = point(cursor_x, baseline as f32);
        cursor_x += font.h_advance(glyph.id);
        let Some(outline) = font.outline_glyph(glyph) else { continue };
        let corner = outline.px_bounds().min;
        outline.draw(|x, y, coverage| {
            if let Some(pixel) = canvas.get_pixel_mut_checked(corner.x as u32 + x, corner.y as u32 + y) {
                pixel.0 = pixel.0.map(|level| level.max(u8::from_normalised(coverage)));
            }
        });
    }
}
