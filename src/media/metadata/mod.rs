//! Image metadata, with previews of the input pixels and references to them removed.

mod exif;
pub(super) mod ifd;
pub(super) mod panorama;
mod photoshop;
pub mod tags;
mod xmp;

use image::metadata::Orientation;

use super::Pixels;
use super::codec::FloatSamples;
use ifd::Ifd;

/// A manifest signs the input's bytes, so it is invalid in the output.
pub(super) const C2PA_NAME: &str = "content credentials (C2PA)";

/// Metadata in a format-independent representation.
#[derive(Default)]
pub(super) struct Metadata {
    pub profile: Option<Vec<u8>>,
    pub exif: Option<Ifd>,
    pub xmp: Option<Vec<u8>>,
    /// Complete JPEG segments of extended XMP, which holds what exceeds one segment.
    pub extended_xmp: Vec<Vec<u8>>,
    pub iptc: Option<Vec<u8>>,
    /// Photoshop's resources other than IPTC.
    pub photoshop_resources: Vec<photoshop::Resource>,
    /// JPEG comments, whose text encoding is unspecified.
    pub comments: Vec<Vec<u8>>,
    /// PNG keyword and text pairs.
    pub text_chunks: Vec<(String, String)>,
    /// Horizontal and vertical resolution.
    pub dots_per_inch: Option<[f64; 2]>,
    /// Whether the input was an uncompressed TIFF, in which case TIFF output is uncompressed too.
    pub uncompressed: bool,
    /// Whether the input was a BMP. Most readers ignore a BMP's profile, so other inputs are converted to sRGB.
    pub is_from_bmp: bool,
    /// The orientation that a HEIF or JPEG XL file specifies outside EXIF.
    pub container_orientation: Option<Orientation>,
    /// Whether the input was a RAW file, whose decoder has applied the orientation.
    pub is_developed_from_raw: bool,
    /// The length of a lossy WebP input's colour bitstream, which WebP output matches.
    pub lossy_webp_bytes: Option<usize>,
    /// The values of a floating-point TIFF input, from which TIFF output is computed.
    pub float_samples: Option<FloatSamples>,
    /// One message for each item that was dropped or converted.
    pub warnings: Vec<String>,
    profile_dropped: bool,
}

/// The coordinate transform from stored pixels to oriented pixels.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct OrientationTransform {
    /// Whether the stored x and y axes are flipped.
    pub mirrored: [bool; 2],
    /// Whether x and y are swapped after flipping.
    pub swaps_axes: bool,
}

impl OrientationTransform {
    pub fn from_orientation(orientation: Orientation) -> Self {
        let code = orientation.to_exif();
        Self { mirrored: [matches!(code, 2 | 3 | 7 | 8), matches!(code, 3 | 4 | 6 | 7)], swaps_axes: code > 4 }
    }
}

impl Metadata {
    /// Parses an EXIF block, with or without the JPEG prefix. The first valid block takes precedence.
    pub fn set_exif(&mut self, block: &[u8]) {
        match (Ifd::parse(block.strip_prefix(b"Exif\0\0").unwrap_or(block)), &self.exif) {
            (None, _) => self.warnings.push("the EXIF data is corrupt, and was dropped".into()),
            (Some(exif), None) => {
                self.warnings.extend(exif.list_losses());
                self.exif = Some(exif);
            }
            (Some(exif), Some(first)) if exif != *first => self.warnings.push("a second EXIF block was dropped".into()),
            _ => {}
        }
    }

    /// Parses the EXIF of a HEIF or JPEG XL file, which starts with the offset of the TIFF header after this field.
    pub fn set_boxed_exif(&mut self, content: &[u8]) {
        self.set_exif(heic_rs::metadata::exif_tiff(content).unwrap_or(content));
    }

    /// Reports the `names` of segments or chunks that are not copied to the output, if there are any.
    pub fn warn_blocks_dropped(&mut self, names: impl IntoIterator<Item = String>) {
        let names = Vec::from_iter(std::collections::BTreeSet::from_iter(names));
        if !names.is_empty() {
            self.warnings.push(format!("this metadata was dropped: {}", names.join(", ")));
        }
    }

    pub fn orientation(&self) -> Orientation {
        let code = self.exif.as_ref().and_then(|exif| exif.get_integer(exif::ORIENTATION));
        // An orientation that appears only in XMP is ignored, as image viewers ignore it.
        self.container_orientation
            .or_else(|| Orientation::from_exif(code?.try_into().ok()?))
            .unwrap_or(Orientation::NoTransforms)
    }

    pub fn exif_indicates_adobe_rgb(&self) -> bool {
        self.exif.as_ref().is_some_and(exif::indicates_adobe_rgb)
    }

    /// Removes the ICC profile after the pixels have been converted to sRGB.
    pub fn drop_profile(&mut self) {
        self.profile = None;
        self.profile_dropped = true;
        self.exif.iter_mut().for_each(exif::mark_srgb);
    }

    /// Updates the metadata to match the oriented `pixels`, in a file without auxiliary images.
    pub fn update_for_pixels(&mut self, pixels: &Pixels) {
        let transform = OrientationTransform::from_orientation(self.orientation());
        if self.orientation() != Orientation::NoTransforms {
            self.drop_oriented_photoshop_resources();
        }
        if transform.swaps_axes {
            self.dots_per_inch.iter_mut().for_each(|density| density.reverse());
        }
        let size = [pixels.width() as u32, pixels.height() as u32];
        self.exif.iter_mut().for_each(|exif| exif::update_for_pixels(exif, size, transform));
        if xmp::extension_has_auxiliary_data(&self.extended_xmp) {
            self.extended_xmp.clear();
            self.warn_auxiliary_images_dropped();
        }
        let Some(packet) = self.xmp.take() else { return };
        let properties = xmp::ImageProperties {
            size,
            transform,
            has_extended_xmp: !self.extended_xmp.is_empty(),
            keeps_profile: !self.profile_dropped,
            is_developed_from_raw: self.is_developed_from_raw,
        };
        match xmp::rewrite_packet(&packet, &properties) {
            Some(rewritten) => {
                self.xmp = Some(rewritten.packet);
                if rewritten.had_auxiliary_data {
                    self.warn_auxiliary_images_dropped();
                }
            }
            None => self.warnings.push("the XMP packet is corrupt, and was dropped".into()),
        }
    }

    /// Adds the warning at most once.
    pub fn warn_auxiliary_images_dropped(&mut self) {
        const WARNING: &str = "the input's gain map, motion video or auxiliary images were dropped";
        if !self.warnings.iter().any(|warning| warning == WARNING) {
            self.warnings.push(WARNING.into());
        }
    }
}
