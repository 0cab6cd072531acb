//! Images that have metadata: files and Pillow images.

use std::path::PathBuf;

use pyo3::prelude::*;
use tnet_engine::Result;
use tnet_engine::image::DynamicImage;
use tnet_engine::media::{ExternalMetadata, Photo, read_header_dimensions};

use crate::arrays::{AnyArray, Sample, SharedArray, create_array};
use crate::error::IntoPyResult;
use crate::process::create_thread_pool;
use crate::task::{Cancellation, run_interruptible};

#[derive(FromPyObject)]
pub enum PhotoSource {
    /// `tnet_engine._images.DecodedPhoto`.
    Decoded {
        samples: AnyArray,
        icc_profile: Option<Vec<u8>>,
        exif: Option<Vec<u8>>,
        xmp: Option<Vec<u8>>,
        is_cmyk: bool,
    },
    Path(PathBuf),
}

impl PhotoSource {
    /// Returns `None` for a large or unreadable file, and for a pipe, which can be read only once.
    pub fn count_pixels(&self) -> Option<usize> {
        const MAX_PROBED_FILE_BYTES: u64 = 1 << 20;
        let samples = match self {
            Self::Decoded { samples, .. } => samples,
            Self::Path(path) => {
                path.metadata()
                    .ok()
                    .filter(|metadata| metadata.is_file() && metadata.len() <= MAX_PROBED_FILE_BYTES)?;
                return read_header_dimensions(path).map(|(width, height)| width as usize * height as usize);
            }
        };
        let [_, height, width, _] = match samples {
            AnyArray::U8(array) => array.get_shape(),
            AnyArray::U16(array) => array.get_shape(),
            AnyArray::F32(array) => array.get_shape(),
        };
        Some(height * width)
    }

    pub fn read_photo(self) -> Result<Photo> {
        fn read_pixels<S: Sample>(array: SharedArray<S>) -> Result<tnet_engine::media::Pixels> {
            array.check_size().and_then(|()| array.read_pixels(0))
        }
        match self {
            Self::Path(path) => Photo::open(&path),
            Self::Decoded { samples, icc_profile, exif, xmp, is_cmyk } => {
                let pixels = match samples {
                    AnyArray::U8(array) => read_pixels(array),
                    AnyArray::U16(array) => read_pixels(array),
                    AnyArray::F32(array) => read_pixels(array),
                }?;
                Photo::from_external(pixels, ExternalMetadata { icc_profile, exif, xmp, is_cmyk })
            }
        }
    }
}

/// Moves an 8-bit or 16-bit `image` into an HWC array.
pub fn convert_to_array(py: Python<'_>, image: DynamicImage) -> PyResult<Bound<'_, PyAny>> {
    let channel_count = image.color().channel_count();
    let shape = [image.height() as usize, image.width() as usize, channel_count.into()];
    if image.color().bytes_per_pixel() == channel_count {
        create_array(py, shape, image.into_bytes())
    } else {
        create_array(py, shape, u16::extract_samples(image).into_py_result()?)
    }
}

/// Converts `source` to 8-bit sRGB.
#[pyfunction]
pub fn read_rgb8(py: Python<'_>, source: PhotoSource) -> PyResult<Bound<'_, PyAny>> {
    let image = run_interruptible(py, Cancellation::Detach, |_| {
        create_thread_pool(None)?.install(|| Ok(source.read_photo()?.pixels.into_rgb8()))
    })?;
    convert_to_array(py, image.into())
}
