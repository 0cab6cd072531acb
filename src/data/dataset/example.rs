//! One item of a data set, on disk and decoded.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use image::RgbImage;

use super::side_by_side;
use super::white_level::{convert_to_rgb8, detect_white_level};
use crate::data::haze::{DepthMap, Haze};
use crate::data::pixels::{self, Window};
use crate::media::{Photo, Pixels};
use crate::random::Random;
use crate::{Error, media};

/// SOTS's indoor clear images have this many more pixels on every side than their hazy images.
const SOTS_BORDER: u32 = 10;

/// A decoder's peak per pixel: a progressive JPEG's coefficients and pixels, or 16-bit RGB and its 8-bit copy.
const DECODE_BYTES_PER_PIXEL: u64 = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Example {
    Pair {
        hazy: PathBuf,
        clear: PathBuf,
    },
    /// Hazy on the left, clear on the right.
    SideBySide(PathBuf),
    /// A photo that haze is added to.
    Clear {
        photo: PathBuf,
        depth: Option<MapFile>,
    },
}

/// The file that gives a clear photo its depth.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MapFile {
    Depth(PathBuf),
    Disparity(PathBuf),
}

/// Two images of one size.
#[derive(Clone)]
pub struct Pair {
    pub hazy: RgbImage,
    pub clear: RgbImage,
}

/// Why an example cannot be used.
#[derive(Debug)]
pub enum ExampleError {
    /// One unreadable file. Other examples are unaffected.
    Unreadable(Error),
    /// The sizes differ, so the set is probably paired wrongly.
    SizeMismatch(Error),
}

impl From<ExampleError> for Error {
    fn from(error: ExampleError) -> Self {
        let (ExampleError::Unreadable(error) | ExampleError::SizeMismatch(error)) = error;
        error
    }
}

pub(in crate::data) enum Decoded {
    Pair(Pair),
    Clear { photo: RgbImage, depth: Option<DepthMap> },
}

impl Example {
    /// The path that identifies the example.
    pub fn path(&self) -> &Path {
        let (Self::Pair { hazy: path, .. } | Self::SideBySide(path) | Self::Clear { photo: path, .. }) = self;
        path
    }

    /// The file that holds the clear image.
    pub fn clear_path(&self) -> &Path {
        let (Self::Pair { clear: path, .. } | Self::SideBySide(path) | Self::Clear { photo: path, .. }) = self;
        path
    }

    /// The pixel count in the header of the file at `path`, or 0 if it is unreadable.
    pub fn read_pixel_count(&self) -> u64 {
        read_pixel_count(self.path())
    }

    /// Every file that it is decoded from, including any map.
    pub(crate) fn list_files(&self) -> impl Iterator<Item = &Path> {
        let second = match self {
            Self::Pair { clear: path, .. }
            | Self::Clear { depth: Some(MapFile::Depth(path) | MapFile::Disparity(path)), .. } => Some(&**path),
            Self::SideBySide(_) | Self::Clear { depth: None, .. } => None,
        };
        std::iter::once(self.path()).chain(second)
    }

    /// The total length of its files.
    pub(in crate::data) fn read_file_bytes(&self) -> u64 {
        self.list_files().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.len()).sum()
    }

    /// The peak memory of decoding it, from its files' headers.
    pub(in crate::data) fn estimate_decode_bytes(&self) -> u64 {
        let pixel_bytes = self.list_files().map(|path| read_pixel_count(path).saturating_mul(DECODE_BYTES_PER_PIXEL));
        pixel_bytes.fold(self.read_file_bytes(), u64::saturating_add)
    }

    /// Decodes the two images of a stored pair.
    pub fn read_pair(&self) -> Result<Pair, ExampleError> {
        match self.decode()? {
            Decoded::Pair(pair) => Ok(pair),
            Decoded::Clear { .. } => Err(ExampleError::Unreadable(Error::file(self.path(), "it has no hazy image"))),
        }
    }

    /// Decodes the prediction at `path`, at the pair's white level unless its own is higher.
    pub(crate) fn read_prediction(&self, path: &Path) -> Result<RgbImage, Error> {
        let prediction = read_pixels(path)?;
        let mut white_level = detect_white_level([&prediction]);
        if white_level < 1.0 {
            let pair = self.list_files().map(read_pixels).collect::<Result<Vec<_>, _>>()?;
            white_level = white_level.max(detect_white_level(&pair));
        }
        Ok(convert_to_rgb8(prediction, white_level))
    }

    /// Loads the uncropped pair. A clear photo is downscaled to a shorter side of at most `max_size`,
    /// and haze is added to it.
    pub fn load_pair(&self, haze: &Haze, random: &mut Random, max_size: u32) -> Result<Pair, ExampleError> {
        Ok(self.decode()?.resize_for_synthesis(max_size).to_pair(haze, random).into_owned())
    }

    /// Whether a pair's headers give incompatible sizes. An EXIF orientation may yet make them equal.
    pub(crate) fn has_mismatched_headers(&self) -> bool {
        let Self::Pair { hazy, clear } = self else { return false };
        let sizes = media::read_header_dimensions(hazy).zip(media::read_header_dimensions(clear));
        sizes.is_some_and(|(hazy, clear)| find_border_width(hazy, clear).is_none())
    }

    /// Rejects a pair whose sizes differ. It decodes only if the headers disagree.
    pub fn check_sizes(&self) -> Result<(), Error> {
        if self.has_mismatched_headers()
            && let Err(ExampleError::SizeMismatch(error)) = self.decode()
        {
            return Err(error);
        }
        Ok(())
    }

    pub(in crate::data) fn decode(&self) -> Result<Decoded, ExampleError> {
        let read_map = |path: &Path| media::read_rgb8(path).map_err(ExampleError::Unreadable);
        let convert_single = |pixels: Pixels| {
            let white_level = detect_white_level([&pixels]);
            convert_to_rgb8(pixels, white_level)
        };
        let first = read_pixels(self.path())?;
        match self {
            Self::Pair { hazy: hazy_path, clear: clear_path } => {
                let images = [first, read_pixels(clear_path)?];
                let white_level = detect_white_level(&images);
                let [hazy, clear] = images.map(|pixels| convert_to_rgb8(pixels, white_level));
                let clear = match find_border_width(hazy.dimensions(), clear.dimensions()) {
                    Some(0) => clear,
                    Some(border) => pixels::crop(&clear, [border; 2], hazy.dimensions().into()),
                    None => {
                        let [hazy_size, clear_size] =
                            [&hazy, &clear].map(|image| format!("{}x{}", image.width(), image.height()));
                        let ground_truth = clear_path.display();
                        let cause = format!(
                            "its size is {hazy_size} and that of {ground_truth} is {clear_size}; fix or remove the pair"
                        );
                        return Err(ExampleError::SizeMismatch(Error::file(hazy_path, cause)));
                    }
                };
                Ok(Decoded::Pair(Pair { hazy, clear }))
            }
            Self::SideBySide(path) => {
                side_by_side::split_halves(&convert_single(first)).map(Decoded::Pair).ok_or_else(|| {
                    ExampleError::SizeMismatch(Error::file(path, "its width is odd, so its halves differ in size"))
                })
            }
            Self::Clear { depth, .. } => {
                let depth = match depth {
                    Some(MapFile::Depth(path)) => Some(DepthMap::decode_depth(&read_map(path)?)),
                    Some(MapFile::Disparity(path)) => Some(DepthMap::decode_disparity(&read_map(path)?)),
                    None => None,
                };
                Ok(Decoded::Clear { photo: convert_single(first), depth })
            }
        }
    }
}

fn read_pixels(path: &Path) -> Result<Pixels, ExampleError> {
    Photo::open(path).map(|photo| photo.pixels).map_err(ExampleError::Unreadable)
}

fn read_pixel_count(path: &Path) -> u64 {
    media::read_header_dimensions(path).map_or(0, |(width, height)| u64::from(width) * u64::from(height))
}

fn find_border_width(hazy: (u32, u32), clear: (u32, u32)) -> Option<u32> {
    let subtract_border = |border: u32| (clear.0.checked_sub(2 * border), clear.1.checked_sub(2 * border));
    [0, SOTS_BORDER].into_iter().find(|&border| subtract_border(border) == (Some(hazy.0), Some(hazy.1)))
}

impl Pair {
    /// Downscales both images if their shorter side is more than `max_size`.
    pub fn limit_shorter_side(self, max_size: u32) -> Self {
        Self {
            hazy: pixels::limit_shorter_side(self.hazy, max_size),
            clear: pixels::limit_shorter_side(self.clear, max_size),
        }
    }

    /// Adds haze to a crop or a whole photo. `depth` has the photo's size.
    pub(in crate::data) fn synthesise(
        photo: &RgbImage,
        depth: Option<&DepthMap>,
        haze: &Haze,
        random: &mut Random,
    ) -> Self {
        let [hazy, clear] = haze.synthesise_pair(photo, depth, random);
        Self { hazy, clear }
    }
}

impl Decoded {
    /// A clear photo is downscaled to a shorter side of at most `max_size`, and its depth map takes its size.
    pub fn resize_for_synthesis(self, max_size: u32) -> Self {
        let Self::Clear { photo, depth } = self else { return self };
        let photo = pixels::limit_shorter_side(photo, max_size);
        let depth = depth.map(|depth| depth.resample(Window::WHOLE, photo.dimensions().into()));
        Self::Clear { photo, depth }
    }

    /// `self` must come from [`Decoded::resize_for_synthesis`].
    pub fn to_pair(&self, haze: &Haze, random: &mut Random) -> Cow<'_, Pair> {
        match self {
            Self::Pair(pair) => Cow::Borrowed(pair),
            Self::Clear { photo, depth } => Cow::Owned(Pair::synthesise(photo, depth.as_ref(), haze, random)),
        }
    }

    pub fn limit_shorter_side(self, max_size: u32) -> Self {
        match self {
            Self::Pair(pair) => Self::Pair(pair.limit_shorter_side(max_size)),
            Self::Clear { photo, depth } => Self::Clear {
                photo: pixels::limit_shorter_side(photo, max_size),
                depth: depth.map(|depth| depth.limit_shorter_side(max_size)),
            },
        }
    }

    pub fn get_clear_image(&self) -> &RgbImage {
        let (Self::Pair(Pair { clear, .. }) | Self::Clear { photo: clear, .. }) = self;
        clear
    }

    pub fn count_bytes(&self) -> usize {
        match self {
            Self::Pair(pair) => 2 * pair.hazy.len(),
            Self::Clear { photo, depth } => photo.len() + depth.as_ref().map_or(0, DepthMap::count_bytes),
        }
    }
}
