//! A safe wrapper for LibRaw. It uses only accessor functions, because the structs change with each release.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::media::codec::system_library::{Handle, LibraryName, declare_library};
use crate::media::codec::{CodecError, create_corrupt_error};

const FILE_UNSUPPORTED: c_int = -2;
const NOT_IMPLEMENTED: c_int = -8;
const INSUFFICIENT_MEMORY: c_int = -100_007;
const TOO_BIG: c_int = -100_012;
const CAMERA_COLOUR_SPACE: c_int = 0;

/// `libraw_processed_image_t`.
#[repr(C)]
struct ProcessedImage {
    format: c_int,
    height: u16,
    width: u16,
    channels: u16,
    bit_depth: u16,
    byte_count: c_uint,
    samples: [u16; 0],
}

declare_library! {
    // `raw_r` is the thread-safe build.
    Libraw = LibraryName {
        purpose: "reading camera RAW",
        stem: "raw_r",
        versions: &["28", "27", "26", "25", "24", "23", "22", "21", "20"],
        debian_package: "libraw-bin",
        homebrew_package: "libraw",
    };
    fn libraw_version() -> *const c_char;
    fn libraw_strerror(c_int) -> *const c_char;
    fn libraw_init(c_uint) -> *mut c_void;
    fn libraw_close(*mut c_void);
    // The callback also receives a file name and an offset, whose type depends on the version.
    fn libraw_set_dataerror_handler(*mut c_void, extern "C" fn(&AtomicBool), *const AtomicBool);
    fn libraw_open_buffer(*mut c_void, *const u8, usize) -> c_int;
    fn libraw_get_iwidth(*mut c_void) -> c_int;
    fn libraw_get_iheight(*mut c_void) -> c_int;
    fn libraw_get_cam_mul(*mut c_void, c_int) -> f32;
    fn libraw_get_rgb_cam(*mut c_void, c_int, c_int) -> f32;
    fn libraw_set_user_mul(*mut c_void, c_int, f32);
    fn libraw_set_gamma(*mut c_void, c_int, f32);
    fn libraw_set_output_color(*mut c_void, c_int);
    fn libraw_set_output_bps(*mut c_void, c_int);
    fn libraw_set_no_auto_bright(*mut c_void, c_int);
    fn libraw_unpack(*mut c_void) -> c_int;
    fn libraw_dcraw_process(*mut c_void) -> c_int;
    fn libraw_dcraw_make_mem_image(*mut c_void, *mut c_int) -> *mut ProcessedImage;
    fn libraw_dcraw_clear_mem(*mut ProcessedImage);
}

pub struct Processor<'a> {
    library: &'static Libraw,
    handle: Handle,
    /// LibRaw reports corrupt data to a callback, and continues. Moving a `Box` would invalidate its pointer to this.
    has_data_error: Arc<AtomicBool>,
    input: PhantomData<&'a [u8]>,
}

/// Linear 16-bit samples in display orientation.
pub struct DevelopedImage {
    image: Handle<ProcessedImage>,
    /// Converts white-balanced camera RGB to linear sRGB.
    pub colour_matrix: [[f32; 3]; 3],
}

impl<'a> Processor<'a> {
    /// Parses the header of the file in `bytes`.
    pub fn open(bytes: &'a [u8]) -> Result<Self, CodecError> {
        extern "C" fn record_data_error(has_data_error: &AtomicBool) {
            has_data_error.store(true, Ordering::Relaxed);
        }
        let library = Libraw::load()?;
        // SAFETY: the handle is checked for null, and is dropped before `has_data_error` and `bytes`.
        unsafe {
            let handle = Handle::new((library.libraw_init)(0), library.libraw_close)?;
            let processor = Self { library, handle, has_data_error: Arc::default(), input: PhantomData };
            let pointer = processor.handle.pointer;
            (library.libraw_set_dataerror_handler)(pointer, record_data_error, &*processor.has_data_error);
            processor.check_status((library.libraw_open_buffer)(pointer, bytes.as_ptr(), bytes.len()))?;
            Ok(processor)
        }
    }

    fn check_status(&self, status: c_int) -> Result<(), CodecError> {
        // SAFETY: both functions return static strings.
        let [version, message] = unsafe {
            [(self.library.libraw_version)(), (self.library.libraw_strerror)(status)]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        match status {
            0 if self.has_data_error.load(Ordering::Relaxed) => Err(create_corrupt_error("the RAW data is invalid")),
            0 => Ok(()),
            FILE_UNSUPPORTED | NOT_IMPLEMENTED => Err(format!(
                "this camera RAW file is corrupt, or LibRaw {version} does not support its camera or compression; \
                 upgrade LibRaw, or convert the file to a 16-bit TIFF with darktable or RawTherapee"
            )
            .into()),
            INSUFFICIENT_MEMORY | TOO_BIG => Err(format!("LibRaw cannot develop this file: {message}").into()),
            _ => Err(create_corrupt_error(message)),
        }
    }

    /// The width and height, before orientation.
    pub fn get_size(&self) -> [u32; 2] {
        let getters = [self.library.libraw_get_iwidth, self.library.libraw_get_iheight];
        // SAFETY: the handle is an open processor.
        getters.map(|get_length| unsafe { get_length(self.handle.pointer) } as u32)
    }

    /// Demosaics the image, and applies the as-shot white balance and, if `applies_matrix`, the colour matrix.
    pub fn develop(self, applies_matrix: bool, warnings: &mut Vec<String>) -> Result<DevelopedImage, CodecError> {
        let (library, pointer) = (self.library, self.handle.pointer);
        // SAFETY: `pointer` is an open processor, the indices are in range, and the image is a separate allocation.
        unsafe {
            self.check_status((library.libraw_unpack)(pointer))?;
            let multipliers = [0, 1, 2, 3].map(|channel| (library.libraw_get_cam_mul)(pointer, channel));
            let has_white_balance = multipliers[..3].iter().all(|&multiplier| multiplier > 0.0);
            if has_white_balance {
                (0..)
                    .zip(multipliers)
                    .for_each(|(channel, value)| (library.libraw_set_user_mul)(pointer, channel, value));
            }
            let colour_matrix =
                [0, 1, 2].map(|row| [0, 1, 2].map(|column| (library.libraw_get_rgb_cam)(pointer, row, column)));
            let has_matrix = (0..3).any(|channel| colour_matrix[channel][channel] != 1.0);
            if !applies_matrix {
                (library.libraw_set_output_color)(pointer, CAMERA_COLOUR_SPACE);
            }
            (0..2).for_each(|index| (library.libraw_set_gamma)(pointer, index, 1.0));
            (library.libraw_set_output_bps)(pointer, 16);
            (library.libraw_set_no_auto_bright)(pointer, 1);
            self.check_status((library.libraw_dcraw_process)(pointer))?;
            let mut status = 0;
            let image = (library.libraw_dcraw_make_mem_image)(pointer, &mut status);
            let image = Handle::new(image, library.libraw_dcraw_clear_mem);
            self.check_status(status)?;
            let image = image?;
            let is_colour = (*image.pointer).channels > 1;
            if is_colour && !has_white_balance {
                warnings.push("the file has no white balance, so that of daylight was used".into());
            }
            if is_colour && !has_matrix {
                warnings.push("this version of LibRaw has no colour matrix for the camera; upgrade LibRaw".into());
            }
            Ok(DevelopedImage { image, colour_matrix })
        }
    }
}

impl DevelopedImage {
    /// Returns the size, the channel count and the interleaved samples.
    pub fn get_samples(&self) -> Result<([u32; 2], usize, &[u16]), CodecError> {
        // SAFETY: the header is followed by `byte_count` bytes, which live as long as the handle.
        let (header, samples) = unsafe {
            let (header, samples) = (&*self.image.pointer, &raw const (*self.image.pointer).samples);
            (header, std::slice::from_raw_parts(samples.cast::<u16>(), header.byte_count as usize / 2))
        };
        let [width, height, channels] = [header.width, header.height, header.channels].map(usize::from);
        if !matches!(channels, 1 | 3) || samples.len() != width * height * channels {
            return Err(format!("a camera RAW file with {channels} colour channels is not supported").into());
        }
        Ok(([width as u32, height as u32], channels, samples))
    }
}
