//! Conversion between NumPy's strided NHWC arrays and the library's pixels.

use std::ops::RangeInclusive;

use bytemuck::Pod;
use numpy::ndarray::{ArrayView2, ArrayView4, Axis, Ix4, RawArrayView, s};
use numpy::{Element, PyArray4, PyArrayMethods};
use pyo3::prelude::*;
use rayon::prelude::*;
use tnet_engine::image::{DynamicImage, ImageBuffer, Pixel};
use tnet_engine::media::{MAX_DIMENSION, MAX_PIXELS, Pixels};
use tnet_engine::{Error, Result};

/// Admits the overshoot of bicubic resampling, and excludes images scaled to [0, 255] or [-1, 1].
pub const FLOAT_RANGE: RangeInclusive<f32> = -0.25..=1.25;
const SAMPLES_PER_TASK: usize = 1 << 19;

/// The element type of an array, and its conversion to the integer type that [`Pixels`] stores.
pub trait Sample: Element + Pod {
    type Stored: Pod + Send + Sync;
    const IS_FLOAT: bool = false;

    fn to_stored(self) -> Self::Stored;

    fn is_valid(self) -> bool {
        true
    }

    fn create_image(shape: [usize; 3], samples: Vec<Self::Stored>) -> DynamicImage;

    /// Returns the samples of `image`, whose sample type is [`Sample::Stored`].
    fn extract_samples(image: DynamicImage) -> Result<Vec<Self>>;
}

impl Sample for u8 {
    type Stored = u8;

    fn to_stored(self) -> u8 {
        self
    }

    fn create_image(shape: [usize; 3], samples: Vec<u8>) -> DynamicImage {
        match shape[2] {
            1 => DynamicImage::ImageLuma8(create_buffer(shape, samples)),
            2 => DynamicImage::ImageLumaA8(create_buffer(shape, samples)),
            3 => DynamicImage::ImageRgb8(create_buffer(shape, samples)),
            _ => DynamicImage::ImageRgba8(create_buffer(shape, samples)),
        }
    }

    fn extract_samples(image: DynamicImage) -> Result<Vec<u8>> {
        Ok(image.into_bytes())
    }
}

impl Sample for u16 {
    type Stored = u16;

    fn to_stored(self) -> u16 {
        self
    }

    fn create_image(shape: [usize; 3], samples: Vec<u16>) -> DynamicImage {
        match shape[2] {
            1 => DynamicImage::ImageLuma16(create_buffer(shape, samples)),
            2 => DynamicImage::ImageLumaA16(create_buffer(shape, samples)),
            3 => DynamicImage::ImageRgb16(create_buffer(shape, samples)),
            _ => DynamicImage::ImageRgba16(create_buffer(shape, samples)),
        }
    }

    fn extract_samples(image: DynamicImage) -> Result<Vec<u16>> {
        Ok(match image.color().channel_count() {
            1 => image.into_luma16().into_raw(),
            2 => image.into_luma_alpha16().into_raw(),
            3 => image.into_rgb16().into_raw(),
            _ => image.into_rgba16().into_raw(),
        })
    }
}

impl Sample for f32 {
    type Stored = u16;
    const IS_FLOAT: bool = true;

    fn to_stored(self) -> u16 {
        // Adding 2^23 leaves the nearest integer in the low bits; unlike a cast, it vectorises.
        (self.clamp(0.0, 1.0) * 65535.0 + 8_388_608.0).to_bits() as u16
    }

    fn is_valid(self) -> bool {
        FLOAT_RANGE.contains(&self)
    }

    fn create_image(shape: [usize; 3], samples: Vec<u16>) -> DynamicImage {
        u16::create_image(shape, samples)
    }

    fn extract_samples(image: DynamicImage) -> Result<Vec<f32>> {
        let stored = u16::extract_samples(image)?;
        let mut samples = allocate_samples(stored.len())?;
        samples.par_chunks_mut(SAMPLES_PER_TASK).zip(stored.par_chunks(SAMPLES_PER_TASK)).for_each(
            |(samples, stored)| {
                samples.iter_mut().zip(stored).for_each(|(sample, &stored)| *sample = f32::from(stored) / 65535.0)
            },
        );
        Ok(samples)
    }
}

fn create_buffer<P: Pixel>(
    [height, width, _]: [usize; 3],
    samples: Vec<P::Subpixel>,
) -> ImageBuffer<P, Vec<P::Subpixel>> {
    ImageBuffer::from_raw(width as u32, height as u32, samples).expect("the sample count matches the shape")
}

/// Returns `count` zeros, or an error instead of aborting the interpreter.
pub fn allocate_samples<S: Pod>(count: usize) -> Result<Vec<S>> {
    tnet_engine::media::allocate(count).map_err(|_| Error::OutOfMemory {
        needed: count.saturating_mul(size_of::<S>()) as u64,
        available: tnet_engine::backend::DeviceOptions::default().get_available_host_memory(),
        advice: String::new(),
    })
}

pub fn create_float_range_error(name: &str) -> Error {
    Error::Usage(format!("{name} has values that are NaN or far outside [0, 1], the range of floating-point images"))
}

/// An aligned NHWC array that threads can read without the GIL.
pub struct SharedArray<S> {
    view: RawArrayView<S, Ix4>,
    _owner: Py<PyArray4<S>>,
}

// SAFETY: `view` is only read, and `_owner` keeps its memory allocated.
unsafe impl<S: Sync> Send for SharedArray<S> {}
// SAFETY: as for `Send`.
unsafe impl<S: Sync> Sync for SharedArray<S> {}

impl<'py, S: Sample> FromPyObject<'_, 'py> for SharedArray<S> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let array = object.cast::<PyArray4<S>>()?.to_owned();
        Ok(Self { view: array.as_raw_array(), _owner: array.unbind() })
    }
}

impl<S: Sample> SharedArray<S> {
    fn get_view(&self) -> ArrayView4<'_, S> {
        // SAFETY: `_owner` keeps the memory allocated, and `convert_to_batch` in Python has checked its alignment. As
        // for NumPy's own functions that release the GIL, the caller must not write to the array during the call.
        unsafe { self.view.deref_into_view() }
    }

    /// `[image_count, height, width, channel_count]`.
    pub fn get_shape(&self) -> [usize; 4] {
        self.view.dim().into()
    }

    /// Applies the size limits of image files. A broadcast array can exceed them without using any memory.
    pub fn check_size(&self) -> Result<()> {
        let [_, height, width, _] = self.get_shape().map(|length| length as u64);
        (width.max(height) <= MAX_DIMENSION && width * height <= MAX_PIXELS).ok_or_else(|| {
            Error::Usage(format!(
                "the image is {width}x{height}, and the limits are {MAX_PIXELS} pixels and {MAX_DIMENSION} per side"
            ))
        })
    }

    /// Copies the image at `index`, on the current rayon pool.
    pub fn read_pixels(&self, index: usize) -> Result<Pixels> {
        let [_, height, width, channel_count] = self.get_shape();
        let (image, row_length) = (self.get_view().index_axis_move(Axis(0), index), width * channel_count);
        let mut samples = allocate_samples(height * row_length)?;
        let rows = samples.par_chunks_mut(row_length).enumerate().with_min_len(SAMPLES_PER_TASK.div_ceil(row_length));
        let is_valid = rows.all(|(y, row)| copy_row(image.index_axis(Axis(0), y), row));
        is_valid.ok_or_else(|| create_float_range_error("image"))?;
        Ok(Pixels::from(S::create_image([height, width, channel_count], samples)).with_full_range(S::IS_FLOAT))
    }
}

/// Interleaves the channels of `source` in `destination`, and returns whether every sample is valid.
fn copy_row<S: Sample>(source: ArrayView2<S>, destination: &mut [S::Stored]) -> bool {
    // There is no early exit, so that the loops vectorise.
    let mut is_valid = true;
    let mut copy_sample = |(destination, &sample): (&mut S::Stored, &S)| {
        is_valid &= sample.is_valid();
        *destination = sample.to_stored();
    };
    if let Some(source) = source.as_slice() {
        destination.iter_mut().zip(source).for_each(&mut copy_sample);
    } else {
        let mut destination = numpy::ndarray::ArrayViewMut2::from_shape(source.dim(), destination).expect("one row");
        for channel in 0..source.ncols() {
            let mut destination = destination.slice_mut(s![.., channel]);
            destination.zip_mut_with(&source.column(channel), |destination, sample| copy_sample((destination, sample)));
        }
    }
    is_valid
}

#[derive(FromPyObject)]
pub enum AnyArray {
    U8(SharedArray<u8>),
    U16(SharedArray<u16>),
    F32(SharedArray<f32>),
}

/// Moves `samples` into a new array, without copying.
pub fn create_array<'py, S: Element, const N: usize>(
    py: Python<'py>,
    shape: [usize; N],
    samples: Vec<S>,
) -> PyResult<Bound<'py, PyAny>> {
    Ok(numpy::PyArray1::from_vec(py, samples).reshape(&shape[..])?.into_any())
}
