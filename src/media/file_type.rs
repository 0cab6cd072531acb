//! File type detection from magic bytes.

use std::fmt;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

/// An image format that can be decoded and encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants are format names")]
pub enum Format {
    Jpeg,
    Png,
    Tiff,
    WebP,
    Bmp,
}

impl Format {
    /// Returns the format for the extension of `path`, ignoring case.
    pub fn from_path(path: &Path) -> Option<Self> {
        get_lowercase_extension(path).parse().ok()
    }

    /// The conventional extension, without the dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Jpeg => "jpg",
            Self::Png => "png",
            Self::Tiff => "tif",
            Self::WebP => "webp",
            Self::Bmp => "bmp",
        }
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(extension: &str) -> Result<Self, String> {
        match extension.to_ascii_lowercase().as_str() {
            "jpg" | "jpeg" | "jpe" | "jfif" => Ok(Self::Jpeg),
            "png" => Ok(Self::Png),
            "tif" | "tiff" => Ok(Self::Tiff),
            "webp" => Ok(Self::WebP),
            "bmp" => Ok(Self::Bmp),
            _ => Err("expected jpg, png, tif, webp or bmp".into()),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Jpeg => "JPEG",
            Self::Png => "PNG",
            Self::Tiff => "TIFF",
            Self::WebP => "WebP",
            Self::Bmp => "BMP",
        })
    }
}

/// An image format that can be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InputFormat {
    Writable(Format),
    /// HEIC or AVIF.
    Heif,
    JpegXl,
    /// DNG or a camera's own format.
    Raw,
}

impl InputFormat {
    /// Returns the format for the extension of `path`, ignoring case.
    pub fn from_path(path: &Path) -> Option<Self> {
        match get_lowercase_extension(path).as_str() {
            "heic" | "heif" | "hif" | "avif" => Some(Self::Heif),
            "jxl" => Some(Self::JpegXl),
            extension if RAW_EXTENSIONS.split(' ').any(|known| known == extension) => Some(Self::Raw),
            extension => extension.parse().ok().map(Self::Writable),
        }
    }

    pub fn is_writable(self) -> bool {
        matches!(self, Self::Writable(_))
    }

    pub fn get_default_output(self) -> Format {
        match self {
            Self::Writable(format) => format,
            Self::Heif | Self::JpegXl => Format::Jpeg,
            Self::Raw => Format::Tiff,
        }
    }
}

/// Whether `path` has the extension of a supported image format, ignoring case.
pub(crate) fn has_photo_extension(path: &Path) -> bool {
    InputFormat::from_path(path).is_some()
}

/// Returns an empty string if `path` has no extension.
pub(super) fn get_lowercase_extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

const GIF_UNSUPPORTED: &str = "this is a GIF, which is not supported; convert it, to one file per frame, with \
                   `magick IN.gif -coalesce OUT.png`";

/// Many RAW formats are TIFF files whose first image is only a thumbnail.
const RAW_EXTENSIONS: &str = "3fr arw cr2 cr3 crw dcr dng erf fff iiq kdc mef mos mrw nef nrw orf pef raf rw2 rwl sr2 \
                              srf srw x3f";
/// Used for video formats that the magic bytes do not identify.
const VIDEO_EXTENSIONS: &str = "264 265 3gp asf avi dav dv flv h264 h265 hevc m2ts m4v mkv mov mp4 mpeg mpg mts mxf \
                                m1v m2p m2t m2v mpe mpv ogv ts vob webm wmv y4m";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileType {
    Photo(InputFormat),
    /// An unsupported image format, with an error message that names it and a conversion command.
    Unsupported(&'static str),
    Video,
    Other,
}

impl FileType {
    /// The number of leading bytes that [`FileType::detect`] reads.
    pub const SIGNATURE_LENGTH: u64 = 32;

    pub fn detect_file(path: &Path) -> std::io::Result<Self> {
        let mut signature = Vec::new();
        std::fs::File::open(path)?.take(Self::SIGNATURE_LENGTH).read_to_end(&mut signature)?;
        Ok(Self::detect(&signature, path))
    }

    /// The extension of `path` is used only where `signature` is ambiguous.
    pub fn detect(signature: &[u8], path: &Path) -> Self {
        let matches_at = |offset: usize, patterns: &[&[u8]]| {
            patterns.iter().any(|pattern| signature.get(offset..offset + pattern.len()) == Some(pattern))
        };
        let extension = get_lowercase_extension(path);
        let has_extension = |extensions: &str| extensions.split(' ').any(|known| known == extension);
        let has_brand = |brands: &[&[u8]]| matches_at(4, &[b"ftyp"]) && matches_at(8, brands);
        let is_riff = |form: &[u8]| matches_at(0, &[b"RIFF"]) && matches_at(8, &[form]);
        if matches_at(0, &[b"\xff\xd8\xff"]) {
            Self::Photo(InputFormat::Writable(Format::Jpeg))
        } else if matches_at(0, &[b"\x89PNG"]) {
            Self::Photo(InputFormat::Writable(Format::Png))
        } else if is_riff(b"WEBP") {
            Self::Photo(InputFormat::Writable(Format::WebP))
        } else if matches_at(0, &[b"BM"]) && matches_at(15, &[&[0; 3]]) {
            Self::Photo(InputFormat::Writable(Format::Bmp))
        } else if has_extension(RAW_EXTENSIONS)
            || matches_at(0, &[b"II*\0\x10\0\0\0CR", b"IIRO", b"IIRS", b"MMOR", b"IIU\0", b"FUJIFILMCCD-RAW", b"FOVb"])
            || has_brand(&[b"crx "])
        {
            Self::Photo(InputFormat::Raw)
        } else if matches_at(0, &[b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"]) {
            Self::Photo(InputFormat::Writable(Format::Tiff))
        } else if has_brand(&[b"avif", b"avis", b"hei", b"hev", b"mif", b"msf1"]) {
            Self::Photo(InputFormat::Heif)
        } else if matches_at(0, &[b"\xff\x0a", b"\0\0\0\x0cJXL "]) {
            Self::Photo(InputFormat::JpegXl)
        } else if matches_at(0, &[b"GIF87a", b"GIF89a"]) {
            Self::Unsupported(GIF_UNSUPPORTED)
        } else if (matches_at(4, &[b"ftyp"]) && !has_brand(&[b"M4A ", b"M4B "]))
            || is_riff(b"AVI ")
            || (matches_at(0, &[b"\x1a\x45\xdf\xa3"]) && !has_extension("mka mks weba"))
            || matches_at(0, &[b"YUV4MPEG2"])
            // An MPEG program stream's pack header, an MPEG video sequence header, and FLV.
            || matches_at(0, &[b"\0\0\x01\xba", b"\0\0\x01\xb3", b"FLV\x01"])
            // The sync byte distinguishes an MPEG transport stream from a TypeScript file.
            || (has_extension(VIDEO_EXTENSIONS) && (extension != "ts" || matches_at(0, &[b"G"])))
        {
            Self::Video
        } else {
            Self::Other
        }
    }
}
