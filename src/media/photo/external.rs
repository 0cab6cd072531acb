//! Photos that another library has decoded.

use super::Photo;
use crate::media::codec::Decoded;
use crate::media::metadata::Metadata;
use crate::media::{CodecError, Format, Pixels, profile};
use crate::{Error, Result};

/// The metadata that affects how pixels are dehazed.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct ExternalMetadata {
    pub icc_profile: Option<Vec<u8>>,
    pub exif: Option<Vec<u8>>,
    pub xmp: Option<Vec<u8>>,
    /// Whether four channels are CMYK instead of RGBA.
    pub is_cmyk: bool,
}

impl Photo {
    /// Applies the orientation and the colour space in `external` to `pixels`, as [`Photo::open`] does for a file.
    pub fn from_external(mut pixels: Pixels, external: ExternalMetadata) -> Result<Self> {
        let mut metadata = Metadata::default();
        (metadata.profile, metadata.xmp) = (external.icc_profile, external.xmp);
        external.exif.inspect(|block| metadata.set_exif(block));
        let create_error = |cause: CodecError| Error::Usage(cause.to_string());
        if external.is_cmyk && pixels.channels == 4 {
            profile::convert_cmyk(&mut pixels, &mut metadata).map_err(create_error)?;
        }
        Self::normalise_decoded(Decoded { pixels, metadata }, Format::Png).map_err(create_error)
    }

    /// The ICC profile that describes the pixels.
    pub fn get_icc_profile(&self) -> Option<&[u8]> {
        self.metadata.profile.as_deref()
    }
}
