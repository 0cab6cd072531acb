//! A safe wrapper for the decoder of libjxl 0.7 and later.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::mem::transmute;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use bytemuck::Zeroable;
use rayon::prelude::*;

use crate::media::codec::system_library::{Handle, LibraryName, declare_library};
use crate::media::codec::{CodecError, create_corrupt_error};

const SUCCESS: c_int = 0;
const NEED_IMAGE_BUFFER: c_int = 5;
const BOX_NEEDS_MORE_OUTPUT: c_int = 7;
const COLOUR_ENCODING_EVENT: c_int = 0x100;
const FULL_IMAGE_EVENT: c_int = 0x1000;
const BOX_EVENT: c_int = 0x4000;
const ORIGINAL_PROFILE: c_int = 0;
/// Earlier versions have an unused pixel format as the second parameter of the colour getters.
const VERSION_0_9: u32 = 9000;

const WHITE_POINT_D65: c_int = 1;
const PRIMARIES_SRGB: c_int = 1;
const PRIMARIES_P3: c_int = 11;
const TRANSFER_SRGB: c_int = 13;

/// `JxlBasicInfo`.
#[derive(Zeroable)]
#[repr(C)]
pub struct BasicInfo {
    has_container: c_int,
    pub size: [u32; 2],
    pub bits_per_sample: u32,
    exponent_bits_and_tone_mapping: [u32; 5],
    pub uses_original_profile: c_int,
    has_preview: c_int,
    pub has_animation: c_int,
    pub orientation: c_int,
    pub colour_channel_count: u32,
    pub extra_channel_count: u32,
    pub alpha_bits: u32,
    other_fields: [u32; 35],
}

/// `JxlColorEncoding`.
#[derive(Default)]
#[repr(C)]
pub struct ColourEncoding {
    /// 0 for RGB, and 1 for grey.
    colour_space: c_int,
    white_point: c_int,
    white_point_xy: [f64; 2],
    primaries: c_int,
    primaries_xy: [f64; 6],
    transfer: c_int,
    gamma: f64,
    rendering_intent: c_int,
}

impl ColourEncoding {
    pub fn is_srgb(&self) -> bool {
        let has_srgb_primaries = self.colour_space == 1 || self.primaries == PRIMARIES_SRGB;
        has_srgb_primaries && self.white_point == WHITE_POINT_D65 && self.transfer == TRANSFER_SRGB
    }

    /// Returns the H.273 code points of the primaries and the transfer function.
    pub fn get_code_points(&self) -> Option<(u8, u8)> {
        let primaries = if self.primaries == PRIMARIES_P3 { 12 } else { self.primaries };
        Some((primaries.try_into().ok()?, self.transfer.try_into().ok()?))
    }
}

/// `JxlPixelFormat`. Its zero values select unpadded rows of native `f32`.
#[derive(Default)]
#[repr(C)]
struct PixelFormat {
    channels: u32,
    data_type: c_int,
    endianness: c_int,
    alignment: usize,
}

type InitialiseTasks = unsafe extern "C" fn(*mut c_void, usize) -> c_int;
type RunTask = unsafe extern "C" fn(*mut c_void, u32, usize);
type ParallelRunner = unsafe extern "C" fn(*mut c_void, *mut c_void, InitialiseTasks, RunTask, u32, u32) -> c_int;
type SpanCallback = unsafe extern "C" fn(*const c_void, usize, usize, usize, *const f32);

declare_library! {
    Libjxl = LibraryName {
        purpose: "reading JPEG XL",
        stem: "jxl",
        versions: &["1", "0.14", "0.13", "0.12", "0.11", "0.10", "0.9", "0.8", "0.7"],
        debian_package: "libjxl-tools",
        homebrew_package: "jpeg-xl",
    };
    fn JxlDecoderVersion() -> u32;
    fn JxlDecoderCreate(*const c_void) -> *mut c_void;
    fn JxlDecoderDestroy(*mut c_void);
    fn JxlDecoderSubscribeEvents(*mut c_void, c_int) -> c_int;
    fn JxlDecoderSetParallelRunner(*mut c_void, ParallelRunner, *mut c_void) -> c_int;
    fn JxlDecoderSetKeepOrientation(*mut c_void, c_int) -> c_int;
    fn JxlDecoderSetUnpremultiplyAlpha(*mut c_void, c_int) -> c_int;
    fn JxlDecoderSetDecompressBoxes(*mut c_void, c_int) -> c_int;
    fn JxlDecoderSetInput(*mut c_void, *const u8, usize) -> c_int;
    fn JxlDecoderCloseInput(*mut c_void);
    fn JxlDecoderProcessInput(*mut c_void) -> c_int;
    fn JxlDecoderGetBasicInfo(*mut c_void, *mut BasicInfo) -> c_int;
    fn JxlDecoderGetColorAsEncodedProfile(*mut c_void, c_int, *mut ColourEncoding) -> c_int;
    fn JxlDecoderGetICCProfileSize(*mut c_void, c_int, *mut usize) -> c_int;
    fn JxlDecoderGetColorAsICCProfile(*mut c_void, c_int, *mut u8, usize) -> c_int;
    fn JxlDecoderSetPreferredColorProfile(*mut c_void, *const ColourEncoding) -> c_int;
    fn JxlDecoderSetImageOutCallback(*mut c_void, *const PixelFormat, SpanCallback, *const c_void) -> c_int;
    fn JxlDecoderGetBoxType(*mut c_void, *mut [u8; 4], c_int) -> c_int;
    fn JxlDecoderSetBoxBuffer(*mut c_void, *mut u8, usize) -> c_int;
    fn JxlDecoderReleaseBoxBuffer(*mut c_void) -> usize;
}

/// Calls a colour getter for the original profile, with the signature that the loaded version has.
macro_rules! call_colour_getter {
    ($decoder:expr, $function:ident($($argument:expr => $type:ty),*)) => {{
        let (library, decoder) = ($decoder.library, $decoder.handle.pointer);
        if (library.JxlDecoderVersion)() >= VERSION_0_9 {
            (library.$function)(decoder, ORIGINAL_PROFILE, $($argument),*)
        } else {
            type Current = unsafe extern "C" fn(*mut c_void, c_int, $($type),*) -> c_int;
            type Old = unsafe extern "C" fn(*mut c_void, *const c_void, c_int, $($type),*) -> c_int;
            transmute::<Current, Old>(library.$function)(decoder, null(), ORIGINAL_PROFILE, $($argument),*)
        }
    }};
}

/// Receives `[x, y]` and the interleaved samples of the pixels that start there.
type SpanReceiver<'a> = &'a (dyn Fn([usize; 2], &[f32]) + Sync);
/// The type and the content of a box.
type NamedBox = ([u8; 4], Vec<u8>);

pub struct Decoder<'a> {
    library: &'static Libjxl,
    handle: Handle,
    input: PhantomData<&'a [u8]>,
}

fn check_status(status: c_int, expected: c_int) -> Result<(), CodecError> {
    if status == expected { Ok(()) } else { Err(create_corrupt_error("the JPEG XL data is invalid or incomplete")) }
}

impl<'a> Decoder<'a> {
    /// Creates a decoder for the image. Call [`Decoder::read_header`] first, and [`Decoder::read_pixels`] last.
    pub fn new(bytes: &'a [u8]) -> Result<Self, CodecError> {
        Self::with_events(bytes, COLOUR_ENCODING_EVENT | FULL_IMAGE_EVENT)
    }

    fn with_events(bytes: &'a [u8], events: c_int) -> Result<Self, CodecError> {
        let library = Libjxl::load()?;
        // SAFETY: the decoder is checked for null, and `input` keeps `bytes` borrowed while it exists.
        unsafe {
            let handle = Handle::new((library.JxlDecoderCreate)(null()), library.JxlDecoderDestroy)?;
            let decoder = handle.pointer;
            (library.JxlDecoderSubscribeEvents)(decoder, events);
            (library.JxlDecoderSetParallelRunner)(decoder, run_tasks_on_rayon, null_mut());
            (library.JxlDecoderSetKeepOrientation)(decoder, 1);
            (library.JxlDecoderSetUnpremultiplyAlpha)(decoder, 1);
            (library.JxlDecoderSetDecompressBoxes)(decoder, 1);
            check_status((library.JxlDecoderSetInput)(decoder, bytes.as_ptr(), bytes.len()), SUCCESS)?;
            // The last box may extend to the end of the input. For an image, this would only log truncation to stderr.
            if events == BOX_EVENT {
                (library.JxlDecoderCloseInput)(decoder);
            }
            Ok(Self { library, handle, input: PhantomData })
        }
    }

    fn process_input(&mut self) -> c_int {
        // SAFETY: the input is still borrowed, and a method that sets an output buffer keeps it until its last call.
        unsafe { (self.library.JxlDecoderProcessInput)(self.handle.pointer) }
    }

    pub fn read_header(&mut self) -> Result<BasicInfo, CodecError> {
        check_status(self.process_input(), COLOUR_ENCODING_EVENT)?;
        let mut info = BasicInfo::zeroed();
        // SAFETY: `info` has the layout of `JxlBasicInfo`.
        check_status(unsafe { (self.library.JxlDecoderGetBasicInfo)(self.handle.pointer, &mut info) }, SUCCESS)?;
        Ok(info)
    }

    /// Returns `None` if the file has an ICC profile instead.
    pub fn get_colour_encoding(&self) -> Option<ColourEncoding> {
        let mut encoding = ColourEncoding::default();
        // SAFETY: `encoding` has the layout of `JxlColorEncoding`.
        let status = unsafe {
            call_colour_getter!(self, JxlDecoderGetColorAsEncodedProfile(&mut encoding => *mut ColourEncoding))
        };
        (status == SUCCESS).then_some(encoding)
    }

    pub fn get_original_profile(&self) -> Result<Vec<u8>, CodecError> {
        let mut length = 0;
        // SAFETY: `profile` has the `length` bytes that the second call may write.
        unsafe {
            check_status(call_colour_getter!(self, JxlDecoderGetICCProfileSize(&mut length => *mut usize)), SUCCESS)?;
            let mut profile = vec![0; length];
            let buffer = profile.as_mut_ptr();
            let status = call_colour_getter!(self, JxlDecoderGetColorAsICCProfile(buffer => *mut u8, length => usize));
            check_status(status, SUCCESS).map(|()| profile)
        }
    }

    /// Selects sRGB as the output of an XYB image.
    pub fn request_srgb(&mut self, is_grey: bool) -> Result<(), CodecError> {
        let encoding = ColourEncoding {
            colour_space: is_grey.into(),
            white_point: WHITE_POINT_D65,
            primaries: PRIMARIES_SRGB,
            transfer: TRANSFER_SRGB,
            ..ColourEncoding::default()
        };
        // SAFETY: `encoding` has the layout of `JxlColorEncoding`, and is copied.
        let status = unsafe { (self.library.JxlDecoderSetPreferredColorProfile)(self.handle.pointer, &encoding) };
        check_status(status, SUCCESS)
    }

    /// Calls `receive_span` from several threads, once for each part of a row.
    pub fn read_pixels(mut self, channels: usize, receive_span: SpanReceiver) -> Result<(), CodecError> {
        unsafe extern "C" fn forward_span(state: *const c_void, x: usize, y: usize, count: usize, values: *const f32) {
            // SAFETY: `state` points to the tuple below, and `values` to `count` pixels of `channels` floats.
            unsafe {
                let &(channels, receive_span) = &*state.cast::<(usize, SpanReceiver)>();
                receive_span([x, y], std::slice::from_raw_parts(values, count * channels));
            }
        }
        check_status(self.process_input(), NEED_IMAGE_BUFFER)?;
        let format = PixelFormat { channels: channels as u32, ..PixelFormat::default() };
        let state: (usize, SpanReceiver) = (channels, receive_span);
        let set_callback = self.library.JxlDecoderSetImageOutCallback;
        // SAFETY: `state` outlives the last call of `process_input`, since this method consumes the decoder.
        let status = unsafe { set_callback(self.handle.pointer, &format, forward_span, (&raw const state).cast()) };
        check_status(status, SUCCESS)?;
        check_status(self.process_input(), FULL_IMAGE_EVENT)
    }

    /// Lists the container's boxes. Those that `is_selected` accepts are decompressed, to `max_bytes` in total.
    pub fn read_boxes(
        bytes: &'a [u8],
        is_selected: impl Fn(&[u8; 4]) -> bool,
        max_bytes: usize,
    ) -> Result<Vec<NamedBox>, CodecError> {
        let (mut boxes, mut buffer) = (Vec::<NamedBox>::new(), vec![0; max_bytes]);
        let mut decoder = Self::with_events(bytes, BOX_EVENT)?;
        let (library, pointer) = (decoder.library, decoder.handle.pointer);
        loop {
            let status = decoder.process_input();
            if let Some((_, content)) = boxes.last_mut().filter(|(name, _)| is_selected(name)) {
                // SAFETY: `pointer` is the decoder, which does not use `buffer` after this call.
                let unused_length = unsafe { (library.JxlDecoderReleaseBoxBuffer)(pointer) };
                *content = buffer[..buffer.len() - unused_length].to_vec();
                buffer.truncate(unused_length);
            }
            match status {
                BOX_EVENT => {}
                BOX_NEEDS_MORE_OUTPUT => return Err(format!("the metadata exceeds {} MiB", max_bytes >> 20).into()),
                _ => return check_status(status, SUCCESS).map(|()| boxes),
            }
            let mut name = [0; 4];
            // SAFETY: `buffer` outlives the decoder, and is not accessed until it is released above.
            unsafe {
                check_status((library.JxlDecoderGetBoxType)(pointer, &mut name, 1), SUCCESS)?;
                if is_selected(&name) {
                    check_status(
                        (library.JxlDecoderSetBoxBuffer)(pointer, buffer.as_mut_ptr(), buffer.len()),
                        SUCCESS,
                    )?;
                }
            }
            boxes.push((name, Vec::new()));
        }
    }
}

unsafe extern "C" fn run_tasks_on_rayon(
    _: *mut c_void,
    state: *mut c_void,
    initialise_tasks: InitialiseTasks,
    run_task: RunTask,
    start: u32,
    end: u32,
) -> c_int {
    let worker_count = rayon::current_num_threads().min(end.saturating_sub(start) as usize).max(1);
    // SAFETY: `state` is the argument that libjxl passed for its callbacks.
    let status = unsafe { initialise_tasks(state, worker_count) };
    if status == SUCCESS {
        let (state, next_task) = (AtomicPtr::new(state), AtomicU32::new(start));
        (0..worker_count).into_par_iter().for_each(|worker_index| {
            while let task = next_task.fetch_add(1, Ordering::Relaxed)
                && task < end
            {
                // SAFETY: each task runs once, and no two threads have the same `worker_index`.
                unsafe { run_task(state.load(Ordering::Relaxed), task, worker_index) };
            }
        });
    }
    status
}
