//! Decodes the primary image of a HEIC file with libheif, without its crop, rotation and mirror.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use rayon::prelude::*;

use super::SampleLayout;
use crate::media::codec::system_library::{Handle, LibraryName, declare_library};
use crate::media::codec::{CodecError, PixelAllocator, create_corrupt_error};
use crate::media::pixels::{Pixels, Samples};
use crate::media::sample::IntegerSample;

const COLOUR_SPACE_RGB: c_int = 1;
const CHROMA_444: c_int = 3;
const RED_CHANNEL: c_int = 3;
const ALPHA_CHANNEL: c_int = 6;
const UNSUPPORTED_FEATURE_ERROR: c_int = 4;
const PLUGIN_LOADING_ERROR: c_int = 11;

#[repr(C)]
struct Status {
    code: c_int,
    subcode: c_int,
    message: *const c_char,
}

/// The leading fields of `heif_decoding_options`.
#[repr(C)]
struct DecodingOptions {
    version: u8,
    ignore_transformations: u8,
}

declare_library! {
    Libheif = LibraryName {
        purpose: "reading HEIC",
        stem: "heif",
        versions: &["1"],
        debian_package: "libheif1",
        homebrew_package: "libheif",
    };
    fn heif_context_alloc() -> *mut c_void;
    fn heif_context_free(*mut c_void);
    fn heif_context_read_from_memory_without_copy(*mut c_void, *const u8, usize, *const c_void) -> Status;
    fn heif_context_get_primary_image_handle(*mut c_void, *mut *mut c_void) -> Status;
    fn heif_image_handle_release(*mut c_void);
    fn heif_image_handle_is_premultiplied_alpha(*mut c_void) -> c_int;
    fn heif_decoding_options_alloc() -> *mut DecodingOptions;
    fn heif_decoding_options_free(*mut DecodingOptions);
    fn heif_decode_image(*mut c_void, *mut *mut c_void, c_int, c_int, *const DecodingOptions) -> Status;
    fn heif_image_release(*mut c_void);
    fn heif_image_get_width(*mut c_void, c_int) -> c_int;
    fn heif_image_get_height(*mut c_void, c_int) -> c_int;
    fn heif_image_get_bits_per_pixel_range(*mut c_void, c_int) -> c_int;
    fn heif_image_get_plane_readonly(*mut c_void, c_int, *mut c_int) -> *const u8;
}

/// One channel of a decoded image. Samples of over 8 bits take 2 bytes, in native order.
struct Plane<'a> {
    bytes: &'a [u8],
    stride: usize,
    size: [u32; 2],
    bit_depth: u32,
}

/// # Safety
/// `status` must be the result of the latest call on an object that is still alive.
unsafe fn check_status(status: Status) -> Result<(), CodecError> {
    if status.code == 0 {
        return Ok(());
    }
    // SAFETY: a failure has a message, which the object owns.
    let message = unsafe { CStr::from_ptr(status.message) }.to_string_lossy();
    Err(match status.code {
        UNSUPPORTED_FEATURE_ERROR | PLUGIN_LOADING_ERROR => format!(
            "libheif cannot decode this file ({}); it may need an upgrade, or the package libheif-plugin-libde265",
            message.trim()
        )
        .into(),
        _ => create_corrupt_error(message),
    })
}

pub fn decode(bytes: &[u8], layout: SampleLayout, allocator: PixelAllocator) -> Result<Pixels, CodecError> {
    let library = Libheif::load()?;
    // SAFETY: each object is checked for null, and is dropped before its parent and `bytes`.
    let (image, is_premultiplied) = unsafe {
        let context = Handle::new((library.heif_context_alloc)(), library.heif_context_free)?;
        let read_file = library.heif_context_read_from_memory_without_copy;
        check_status(read_file(context.pointer, bytes.as_ptr(), bytes.len(), null()))?;
        let (mut item, mut image) = (null_mut(), null_mut());
        check_status((library.heif_context_get_primary_image_handle)(context.pointer, &mut item))?;
        let item = Handle::new(item, library.heif_image_handle_release)?;
        let options = Handle::new((library.heif_decoding_options_alloc)(), library.heif_decoding_options_free)?;
        (*options.pointer).ignore_transformations = 1;
        let decode_image = library.heif_decode_image;
        check_status(decode_image(item.pointer, &mut image, COLOUR_SPACE_RGB, CHROMA_444, options.pointer))?;
        let is_premultiplied = (library.heif_image_handle_is_premultiplied_alpha)(item.pointer) != 0;
        (Handle::new(image, library.heif_image_release)?, is_premultiplied)
    };
    let colour_count = if layout.channels < 3 { 1 } else { 3 };
    let colours = (RED_CHANNEL..).take(colour_count).map(|channel| get_plane(library, &image, channel));
    let mut planes = colours.collect::<Option<Vec<_>>>().ok_or_else(|| create_corrupt_error("a channel is missing"))?;
    if layout.channels > colour_count {
        planes.extend(get_plane(library, &image, ALPHA_CHANNEL));
    }
    if planes.iter().any(|plane| plane.size != planes[0].size) {
        return Err(create_corrupt_error("the channels have different sizes"));
    }
    let mut pixels = allocator.allocate(planes[0].size, planes.len(), layout.is_sixteen_bit, u64::MAX)?;
    match &mut pixels.samples {
        Samples::U8(samples) => interleave_planes(&planes, samples),
        Samples::U16(samples) => interleave_planes(&planes, samples),
    }
    if is_premultiplied && pixels.has_alpha() {
        pixels.unpremultiply_alpha();
    }
    Ok(pixels)
}

fn get_plane<'a>(library: &Libheif, image: &'a Handle, channel: c_int) -> Option<Plane<'a>> {
    let mut stride = 0;
    // SAFETY: `image` is a `heif_image`, whose planes have `stride` bytes for each row and live as long as it does.
    unsafe {
        let data = (library.heif_image_get_plane_readonly)(image.pointer, channel, &mut stride);
        let [width, height, bit_depth] =
            [library.heif_image_get_width, library.heif_image_get_height, library.heif_image_get_bits_per_pixel_range]
                .map(|get_value| get_value(image.pointer, channel).max(0) as u32);
        let stride = usize::try_from(stride).ok()?;
        (!data.is_null() && (1..=16).contains(&bit_depth)).then(|| {
            let bytes = std::slice::from_raw_parts(data, stride * height as usize);
            Plane { bytes, stride, size: [width, height], bit_depth }
        })
    }
}

/// Scales each plane's values to the range of `S`.
fn interleave_planes<S: IntegerSample>(planes: &[Plane], samples: &mut [S]) {
    samples.par_chunks_mut(planes[0].size[0] as usize * planes.len()).enumerate().for_each(|(y, row)| {
        for (channel, plane) in planes.iter().enumerate() {
            let stored = &plane.bytes[y * plane.stride..][..plane.stride];
            let outputs = row.chunks_exact_mut(planes.len()).map(|pixel| &mut pixel[channel]);
            let scale = 1.0 / ((1 << plane.bit_depth) - 1) as f32;
            let convert = |value: u16| S::from_normalised(f32::from(value) * scale);
            match (plane.bit_depth, size_of::<S>()) {
                (8, 1) => outputs.zip(stored).for_each(|(output, &value)| *output = S::from_low_bits(value.into())),
                (..=8, _) => outputs.zip(stored).for_each(|(output, &value)| *output = convert(value.into())),
                _ => outputs
                    .zip(stored.as_chunks().0)
                    .for_each(|(output, &value)| *output = convert(u16::from_ne_bytes(value))),
            }
        }
    });
}
