//! The query parameters of `/dehaze` and `/preview`.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::infer::Options;
use crate::media::{Encoding, Format, Rectangle};
use crate::model::Weights;
use crate::{Error, Result};

/// The limit of common file systems, in characters.
const MAX_NAME_LENGTH: usize = 255;

/// The content of a successful reply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Output {
    #[default]
    Photo,
    HazeMap,
    Comparison,
    Preview,
}

#[derive(Debug, Default)]
pub(super) struct Parameters {
    pub options: Options,
    pub working_size: Option<usize>,
    pub encoding: Encoding,
    pub output: Output,
    /// The photo's file name, without any directory. It is never opened.
    pub name: Option<String>,
    /// The part of the photo that a preview shows.
    pub region: Option<Rectangle>,
    /// The width and height within which a preview fits.
    pub max_size: Option<[usize; 2]>,
}

impl Parameters {
    /// Hyphens and underscores in a parameter's name are equivalent.
    pub fn parse(query: &str, is_preview: bool) -> Result<Self> {
        let mut parameters =
            Self { output: if is_preview { Output::Preview } else { Output::Photo }, ..Self::default() };
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            let result = parameters.set_value(&key.replace('-', "_"), &value, is_preview);
            result.map_err(|cause| Error::Usage(format!("invalid parameter {key}={value}: {cause}")))?;
        }
        if parameters.options.full_resolution && parameters.working_size.is_some() {
            return Err(Error::Usage("full_resolution and working_size cannot be combined".into()));
        }
        if parameters.output == Output::HazeMap
            && !matches!(parameters.encoding.format, None | Some(Format::Png | Format::Tiff))
        {
            return Err(Error::Usage("a haze map has 16 bits, so format must be png or tif".into()));
        }
        parameters.options.check().map(|()| parameters)
    }

    fn set_value(&mut self, key: &str, value: &str, is_preview: bool) -> Result<(), String> {
        match (key, is_preview) {
            ("strength", _) => self.options.strength = value.parse().map_err(|_| "expected a number")?,
            ("keep_brightness", _) => self.options.keep_brightness = parse_flag(value)?,
            ("full_resolution", _) => self.options.full_resolution = parse_flag(value)?,
            ("working_size", _) => self.working_size = Some(parse_integer(value, 1..=Weights::MAX_WORKING_SIZE)?),
            ("name", _) => self.name = parse_file_name(value)?,
            ("format", false) => self.encoding.format = Some(value.parse()?),
            ("quality", false) => self.encoding.quality = parse_integer(value, 1..=100)?,
            ("haze_map", false) => self.select_output(Output::HazeMap, value)?,
            ("compare", false) => self.select_output(Output::Comparison, value)?,
            ("size", true) => self.max_size = Some(parse_pixel_counts(value, 1)?),
            ("region", true) => {
                let [x, y, width, height] = parse_pixel_counts(value, 0)?;
                self.region = Some(Rectangle { start: [x, y], end: [x + width, y + height] });
            }
            ("weights" | "stages" | "device" | "threads" | "memory", _) => {
                return Err(format!("this is fixed when the server starts, by --{key}"));
            }
            _ => return Err("there is no such parameter".into()),
        }
        Ok(())
    }

    fn select_output(&mut self, output: Output, flag: &str) -> Result<(), String> {
        match parse_flag(flag)? {
            true if ![Output::Photo, output].contains(&self.output) => return Err("a reply holds one image".into()),
            true => self.output = output,
            false => {}
        }
        Ok(())
    }
}

/// A flag without a value is true.
fn parse_flag(value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "" | "1" | "true" => Ok(true),
        "0" | "false" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

fn parse_integer<T: FromStr + PartialOrd + Display>(value: &str, range: RangeInclusive<T>) -> Result<T, String> {
    let number = value.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected an integer from {} to {}", range.start(), range.end()))
}

/// Parses `N` comma-separated integers that are each at least `min`.
fn parse_pixel_counts<const N: usize>(value: &str, min: usize) -> Result<[usize; N], String> {
    let counts = value.split(',').map(|count| parse_integer(count, min..=i32::MAX as usize));
    counts.collect::<Result<Vec<_>, _>>()?.try_into().map_err(|_| format!("expected {N} comma-separated integers"))
}

/// Returns the last component of `path`, without control characters, or `None` if that is empty.
fn parse_file_name(path: &str) -> Result<Option<String>, String> {
    let name = path.rsplit(['/', '\\']).next().unwrap_or_default().replace(char::is_control, "");
    if name.chars().count() > MAX_NAME_LENGTH {
        return Err(format!("expected at most {MAX_NAME_LENGTH} characters"));
    }
    Ok(Some(name).filter(|name| !name.is_empty()))
}
