//! Decodes the primary image of an AVIF file with libavif, without its crop, rotation and mirror.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::SampleLayout;
use crate::media::Pixels;
use crate::media::codec::system_library::{Handle, LibraryName, declare_library};
use crate::media::codec::{CodecError, PixelAllocator, create_corrupt_error};

const FORMAT_RGB: c_int = 0;
const FORMAT_RGBA: c_int = 1;

/// The leading fields of `avifDecoder`, which are the same from version 0.11 on.
#[repr(C)]
struct Decoder {
    codec_choice: c_int,
    max_threads: c_int,
    other_settings: [u32; 8],
    strict_flags: u32,
}

/// The leading fields of `avifImage`.
#[repr(C)]
struct Image {
    size: [u32; 2],
}

/// `avifRGBImage`. Zero is the default of each setting.
#[repr(C)]
struct RgbImage<Settings> {
    size: [u32; 2],
    bit_depth: u32,
    format: c_int,
    settings: Settings,
    samples: *mut u8,
    row_bytes: u32,
}

declare_library! {
    Libavif = LibraryName {
        purpose: "reading AVIF",
        stem: "avif",
        versions: &["16", "15"],
        debian_package: "libavif-bin",
        homebrew_package: "libavif",
    };
    fn avifVersion() -> *const c_char;
    fn avifResultToString(c_int) -> *const c_char;
    fn avifDecoderCreate() -> *mut Decoder;
    fn avifDecoderDestroy(*mut Decoder);
    fn avifDecoderReadMemory(*mut Decoder, *mut Image, *const u8, usize) -> c_int;
    fn avifImageCreateEmpty() -> *mut Image;
    fn avifImageDestroy(*mut Image);
    fn avifImageYUVToRGB(*const Image, *mut c_void) -> c_int;
}

impl Libavif {
    fn check_status(&self, status: c_int) -> Result<(), CodecError> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the function returns a static string for any status.
        Err(create_corrupt_error(unsafe { CStr::from_ptr((self.avifResultToString)(status)) }.to_string_lossy()))
    }

    /// # Safety
    /// `Settings` must have the layout that this version of the library expects, and `pixels` the size of `image`.
    unsafe fn convert_to_rgb<Settings>(&self, image: &Handle<Image>, pixels: &mut Pixels, settings: Settings) -> c_int {
        let mut rgb = RgbImage {
            size: [pixels.width as u32, pixels.height as u32],
            bit_depth: if pixels.is_sixteen_bit() { 16 } else { 8 },
            format: if pixels.has_alpha() { FORMAT_RGBA } else { FORMAT_RGB },
            settings,
            row_bytes: (pixels.samples.bytes().len() / pixels.height) as u32,
            samples: pixels.samples.bytes_mut().as_mut_ptr(),
        };
        // SAFETY: `rgb` describes the buffer of `pixels`.
        unsafe { (self.avifImageYUVToRGB)(image.pointer, (&raw mut rgb).cast()) }
    }
}

pub fn decode(bytes: &[u8], layout: SampleLayout, allocator: PixelAllocator) -> Result<Pixels, CodecError> {
    let library = Libavif::load()?;
    // SAFETY: the function returns a static string.
    let version = unsafe { CStr::from_ptr((library.avifVersion)()) }.to_string_lossy();
    let is_version_1 = version.starts_with("1.");
    if !is_version_1 && !version.starts_with("0.11.") {
        return Err(format!("reading AVIF needs libavif 0.11 or 1.x, not {version}").into());
    }
    let thread_count = rayon::current_num_threads() as c_int;
    // SAFETY: both objects are checked for null, and `image` receives its own copy of the planes.
    let (image, size) = unsafe {
        let decoder = Handle::new((library.avifDecoderCreate)(), library.avifDecoderDestroy)?;
        let image = Handle::new((library.avifImageCreateEmpty)(), library.avifImageDestroy)?;
        (*decoder.pointer).max_threads = thread_count;
        // Older encoders omit properties that strict mode requires.
        (*decoder.pointer).strict_flags = 0;
        let read_memory = library.avifDecoderReadMemory;
        library.check_status(read_memory(decoder.pointer, image.pointer, bytes.as_ptr(), bytes.len()))?;
        let size = (*image.pointer).size;
        (image, size)
    };
    let channels = if layout.channels.is_multiple_of(2) { 4 } else { 3 };
    let mut pixels = allocator.allocate(size, channels, layout.is_sixteen_bit, u64::MAX)?;
    // SAFETY: version 0.11 has 6 settings, and version 1 appends `maxThreads`. `pixels` has `size`.
    library.check_status(unsafe {
        if is_version_1 {
            library.convert_to_rgb(&image, &mut pixels, [0, 0, 0, 0, 0, 0, thread_count])
        } else {
            library.convert_to_rgb(&image, &mut pixels, [0 as c_int; 6])
        }
    })?;
    if layout.channels < 3 {
        pixels.discard_green_and_blue();
    }
    Ok(pixels)
}
