//! Lossy WebP encoding to a target size, with libwebp.

use std::ffi::c_int;

use super::find_chunk;
use crate::media::chunks::Syntax::Riff;
use crate::media::codec::system_library::{Handle, LibraryName, declare_library};
use crate::media::codec::{CodecError, Metadata, Pixels};

/// The quality is searched on a mosaic of up to this many tiles per side, which are spread over the image.
const MOSAIC_TILES: usize = 8;
const TILE_SIZE: usize = 64;
/// An image whose size misses the target by a larger factor is encoded once more.
const MAX_SIZE_RATIO: f64 = 1.15;

declare_library! {
    Libwebp = LibraryName {
        purpose: "writing lossy WebP",
        stem: "webp",
        versions: &["7"],
        debian_package: "webp",
        homebrew_package: "webp",
    };
    fn WebPEncodeRGB(*const u8, c_int, c_int, c_int, f32, *mut *mut u8) -> usize;
    fn WebPEncodeRGBA(*const u8, c_int, c_int, c_int, f32, *mut *mut u8) -> usize;
    fn WebPFree(*mut u8);
}

/// Encodes 8-bit RGB or RGBA `pixels` at the quality that gives a colour bitstream of about `target_bytes`.
pub fn encode(pixels: &Pixels, metadata: &Metadata, target_bytes: usize) -> Result<Vec<u8>, CodecError> {
    let library = Libwebp::load()?;
    let (mosaic, mosaic_size) = build_mosaic(pixels);
    let find_quality = |mosaic_bytes: f64| -> Result<f32, CodecError> {
        let [mut low, mut high] = [0.0, 100.0];
        for _ in 0..7 {
            let quality = f32::midpoint(low, high);
            let is_small = measure_bitstream(&library.encode(&mosaic, mosaic_size, quality)?) < mosaic_bytes;
            *if is_small { &mut low } else { &mut high } = quality;
        }
        Ok(high)
    };
    let (samples, size) = (pixels.samples.bytes(), [pixels.width, pixels.height]);
    let mosaic_bytes = target_bytes as f64 * mosaic.len() as f64 / samples.len() as f64;
    let mut file = library.encode(samples, size, find_quality(mosaic_bytes)?)?;
    let size_ratio = measure_bitstream(&file) / target_bytes as f64;
    if size_ratio.max(size_ratio.recip()) > MAX_SIZE_RATIO {
        file = library.encode(samples, size, find_quality(mosaic_bytes / size_ratio)?)?;
    }
    Ok(add_metadata(file, size, metadata))
}

impl Libwebp {
    fn encode(&self, samples: &[u8], [width, height]: [usize; 2], quality: f32) -> Result<Vec<u8>, CodecError> {
        let (row_bytes, mut output) = (samples.len() / height, std::ptr::null_mut());
        assert!(row_bytes >= 3 * width, "the samples must be RGB or RGBA");
        let encode = if row_bytes == 4 * width { self.WebPEncodeRGBA } else { self.WebPEncodeRGB };
        // SAFETY: `samples` has `height` rows of `row_bytes`, and `output` is null or has `length` bytes.
        unsafe {
            let length = encode(samples.as_ptr(), width as _, height as _, row_bytes as _, quality, &mut output);
            let output = Handle::new(output, self.WebPFree).map_err(|_| "libwebp cannot encode the image")?;
            Ok(std::slice::from_raw_parts(output.pointer, length).to_vec())
        }
    }
}

fn measure_bitstream(file: &[u8]) -> f64 {
    find_chunk(file, b"VP8 ").map_or_default(<[u8]>::len) as f64
}

fn build_mosaic(pixels: &Pixels) -> (Vec<u8>, [usize; 2]) {
    let [columns, rows] = [pixels.width, pixels.height].map(|length| -> Vec<usize> {
        if length <= MOSAIC_TILES * TILE_SIZE {
            return (0..length).collect();
        }
        // Tiles start on macroblock boundaries, where the input's block edges are.
        let starts = (0..MOSAIC_TILES).map(|tile| (2 * tile + 1) * (length - TILE_SIZE) / (2 * MOSAIC_TILES) / 16 * 16);
        starts.flat_map(|start| start..start + TILE_SIZE).collect()
    });
    let indices = rows.iter().flat_map(|y| columns.iter().map(move |x| (y * pixels.width + x) * pixels.channels));
    let samples = indices.flat_map(|index| &pixels.samples.bytes()[index..][..pixels.channels]);
    (samples.copied().collect(), [columns.len(), rows.len()])
}

/// Rewrites `file` in the extended format, if there is any metadata.
fn add_metadata(file: Vec<u8>, size: [usize; 2], metadata: &Metadata) -> Vec<u8> {
    let exif = metadata.exif.as_ref().map(|exif| exif.to_bytes());
    // Each chunk's name, its flag in the VP8X chunk, and its content.
    let chunks = [
        (b"ICCP", 0x20, metadata.profile.as_deref()),
        (b"ALPH", 0x10, find_chunk(&file, b"ALPH")),
        (b"VP8 ", 0, find_chunk(&file, b"VP8 ")),
        (b"EXIF", 0x08, exif.as_deref()),
        (b"XMP ", 0x04, metadata.xmp.as_deref()),
    ];
    let chunks = Vec::from_iter(chunks.into_iter().filter_map(|(name, flag, content)| Some((name, flag, content?))));
    if chunks.len() == 1 {
        return file;
    }
    let mut header = vec![chunks.iter().map(|(_, flag, _)| flag).sum(), 0, 0, 0];
    size.iter().for_each(|length| header.extend(&(length - 1).to_le_bytes()[..3]));
    let mut body = b"WEBP".to_vec();
    for (name, _, content) in [(b"VP8X", 0, &header[..])].into_iter().chain(chunks) {
        body.extend(Riff.encode_chunk(name, content));
    }
    Riff.encode_chunk(b"RIFF", &body)
}
