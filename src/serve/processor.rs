//! Decodes, dehazes and encodes one upload, on a worker thread.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use hyper::{StatusCode, header};
use image::DynamicImage;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use super::parameters::{Output, Parameters};
use super::reply::{HttpError, Reply};
use super::upload::Upload;
use crate::files::OUTPUT_STEM_SUFFIX;
use crate::infer::{Dehazer, MemoryBudget};
use crate::media::{Encoding, FileType, Format, Photo, Pixels, Rectangle};
use crate::memory_semaphore::Permit;
use crate::sync::lock;
use crate::{Error, Result};

const DEFAULT_STEM: &str = "photo";
const ESCAPED_NAME_BYTES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
/// Two images of 8-bit RGB.
const BYTES_PER_PREVIEW_PIXEL: usize = 6;

pub(super) struct Processor {
    dehazer: &'static Dehazer,
    memory: MemoryBudget<'static>,
    /// Held while waiting for memory, so that a stream of small photos cannot starve a large one.
    reservation_lock: Mutex<()>,
    max_pixels: u64,
}

impl Processor {
    pub fn new(dehazer: &'static Dehazer, memory: MemoryBudget<'static>, max_pixels: u64) -> Self {
        Self { dehazer, memory, reservation_lock: Mutex::new(()), max_pixels }
    }

    pub fn process_upload(
        &'static self,
        upload: Upload,
        parameters: &Parameters,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Reply, HttpError> {
        let check_cancelled = || if is_cancelled() { Err(Error::Interrupted) } else { Ok(()) };
        check_cancelled()?;
        let dehazer = self.dehazer.with_options(parameters.options, parameters.working_size)?;
        let (mut photo, mut permit) = self.decode_upload(upload, &dehazer, parameters)?;
        check_cancelled()?;
        let mut reply = match parameters.output {
            Output::Preview => render_previews(&dehazer, photo.pixels, parameters)?,
            Output::Comparison => {
                let comparison = Pixels::from(dehazer.render_comparison(&photo.pixels)?);
                encode_photo(comparison.into(), parameters, ".comparison")?
            }
            Output::HazeMap => {
                let (_, map) = dehazer.dehaze_with_haze_map(&mut photo.pixels)?;
                encode_photo(Pixels::from(DynamicImage::from(map)).into(), parameters, ".haze")?
            }
            Output::Photo => {
                dehazer.dehaze(&mut photo.pixels)?;
                check_cancelled()?;
                encode_photo(photo, parameters, OUTPUT_STEM_SUFFIX)?
            }
        };
        permit.iter_mut().for_each(|permit| permit.shrink_to(reply.body.len() as u64));
        reply.memory_permit = permit;
        Ok(reply)
    }

    fn decode_upload(
        &'static self,
        mut upload: Upload,
        dehazer: &Dehazer,
        parameters: &Parameters,
    ) -> Result<(Photo, Option<Permit<'static>>), HttpError> {
        // Some RAW formats differ from TIFF only in their extension.
        let extension = Path::new(parameters.name.as_deref().unwrap_or_default()).extension().unwrap_or_default();
        let name = PathBuf::from("upload").with_extension(extension);
        let file_type = FileType::detect(&upload.peek_prefix(FileType::SIGNATURE_LENGTH as usize), &name);
        let (file_bytes, header_size, mut permit) = (upload.get_length(), Cell::new([0; 2]), None);
        let is_too_large = |[width, height]: [u64; 2]| width.saturating_mul(height) > self.max_pixels;
        let check_size = |size| {
            header_size.set(size);
            if is_too_large(size) { Err(Error::Interrupted) } else { Ok(()) }
        };
        let reserve_memory = |size, pixel_bytes| {
            let preview_bytes = match parameters.output {
                Output::Preview => BYTES_PER_PREVIEW_PIXEL * count_max_preview_pixels(size, parameters),
                _ => 0,
            };
            let _guard = lock(&self.reservation_lock);
            let (other_bytes, has_haze_map) = (file_bytes + preview_bytes as u64, parameters.output == Output::HazeMap);
            let bytes = self.memory.estimate_photo_memory(dehazer, size, other_bytes, pixel_bytes, has_haze_map);
            permit = Some(self.memory.reserve_within_limit(bytes)?);
            Ok(())
        };
        let format = parameters.encoding.format.filter(|_| parameters.output == Output::Photo);
        match Photo::read_for_output(&mut upload, &name, format, check_size, reserve_memory).map_err(HttpError::from) {
            Ok(photo) => Ok((photo, permit)),
            Err(_) if is_too_large(header_size.get()) => {
                let ([width, height], limit) = (header_size.get(), self.max_pixels as f64 / 1e6);
                let message = format!("{width}x{height} pixels exceeds the server's limit of {limit} megapixels");
                Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
            }
            Err(error) if file_bytes == 0 => Err(HttpError { status: StatusCode::BAD_REQUEST, ..error }),
            Err(error) if matches!(file_type, FileType::Unsupported(_) | FileType::Video | FileType::Other) => {
                Err(HttpError { status: StatusCode::UNSUPPORTED_MEDIA_TYPE, ..error })
            }
            Err(error) => Err(error),
        }
    }
}

fn encode_photo(photo: Photo, parameters: &Parameters, stem_suffix: &str) -> Result<Reply, HttpError> {
    let format = parameters.encoding.format.unwrap_or(photo.format());
    let encoded = photo.encode(Encoding { format: Some(format), ..parameters.encoding });
    let encoded = encoded.map_err(|error| HttpError::new(StatusCode::UNPROCESSABLE_ENTITY, error))?;
    let content_type = match format {
        Format::Jpeg => "image/jpeg",
        Format::Png => "image/png",
        Format::Tiff => "image/tiff",
        Format::WebP => "image/webp",
        Format::Bmp => "image/bmp",
    };
    let name = create_output_name(Path::new(parameters.name.as_deref().unwrap_or(DEFAULT_STEM)), stem_suffix, format);
    let escaped_name = utf8_percent_encode(&name, ESCAPED_NAME_BYTES).to_string();
    let disposition = match escaped_name == name {
        true => format!("attachment; filename=\"{name}\""),
        // curl reads only `filename`.
        false => format!("attachment; filename=\"{escaped_name}\"; filename*=UTF-8''{escaped_name}"),
    };
    Ok(Reply::new(content_type, encoded.bytes)
        .with_header(header::CONTENT_DISPOSITION, &disposition)
        .with_json_header("tnet-warnings", &json!(encoded.warnings)))
}

/// Keeps the extension of `input` if it denotes `format`.
fn create_output_name(input: &Path, stem_suffix: &str, format: Format) -> String {
    let extension = input.extension().filter(|_| Format::from_path(input) == Some(format));
    let stem = input.file_stem().unwrap_or(DEFAULT_STEM.as_ref());
    format!("{}{stem_suffix}.{}", stem.display(), extension.unwrap_or(format.extension().as_ref()).display())
}

/// An upper bound that holds for either orientation of a photo of `size`.
fn count_max_preview_pixels(size: [usize; 2], parameters: &Parameters) -> usize {
    let sizes = [Some(size), parameters.region.map(Rectangle::size), parameters.max_size];
    sizes.into_iter().flatten().map(|[width, height]| width.saturating_mul(height)).min().unwrap_or(0)
}

/// Returns the raw pixels of the input and of the result. Compression noise would be amplified by the page's blend.
fn render_previews(dehazer: &Dehazer, mut pixels: Pixels, parameters: &Parameters) -> Result<Reply> {
    let photo_size @ [width, height] = [pixels.width(), pixels.height()];
    let region = parameters.region.unwrap_or(Rectangle::from_size(photo_size));
    if region.size().contains(&0) || region.end[0] > width || region.end[1] > height {
        return Err(Error::Usage(format!("region must be a non-empty part of the photo's {width}x{height} pixels")));
    }
    let (region_size, max_size) = (region.size(), parameters.max_size.unwrap_or(photo_size));
    let scale = (0..2).map(|axis| max_size[axis] as f64 / region_size[axis] as f64).fold(1.0, f64::min);
    let size = region_size.map(|length| ((length as f64 * scale).round() as usize).max(1));
    let mut body = vec![0; BYTES_PER_PREVIEW_PIXEL * size[0] * size[1]];
    let (before, after) = body.split_at_mut(3 * size[0] * size[1]);
    pixels.render_preview(region, size, before);
    dehazer.dehaze(&mut pixels)?;
    pixels.render_preview(region, size, after);
    let layout = json!({ "photo_size": photo_size, "size": size });
    Ok(Reply::new("application/octet-stream", body).with_json_header("tnet-preview", &layout))
}
