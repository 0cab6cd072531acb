//! Metadata that ffmpeg does not carry through a re-encode: it is read from the input's container, and inserted into
//! the finished output. Whatever the output then lacks is reported.

mod avi;
mod dv;
mod losses;
mod matroska;
mod quicktime;

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::atomic::AtomicBool;

pub(super) use self::losses::find_losses;
use super::container::Container;
use super::probe::VideoInfo;
use crate::Result;
use crate::media::chunks::{ChunkReader, find_bytes};

/// The video stream tags that remain valid after re-encoding.
const PRESERVED_TAGS: [&str; 4] = ["language", "title", "timecode", "spherical-video"];
/// The stereo modes that WebM supports. Matroska has more.
const WEBM_STEREO_MODES: [&str; 4] = ["left_right", "right_left", "top_bottom", "bottom_top"];
/// The number of bytes scanned at each end of a container that has no parser here.
const SCAN_BYTES: u64 = 1 << 20;
/// The end of the UUID, and the signature, of the H.264 SEI message in which AVCHD cameras record their settings.
const AVCHD_SIGNATURE: &[u8] = b"\x08\x00\x20\x0c\x9a\x66MDPM";

/// A projection of Spherical Video V2, which MP4 and Matroska store with the same fields.
struct Projection {
    /// Matroska's `ProjectionType`: 1 for equirectangular, 2 for a cube map, 3 for a mesh.
    kind: u8,
    /// The body of the `equi`, `cbmp` or `mshp` box.
    parameters: Vec<u8>,
    /// Yaw, pitch and roll, in degrees.
    pose: [f64; 3],
}

impl Projection {
    /// The parameters of an uncropped equirectangular projection: a version, and four bounds.
    const FULL_SPHERE: [u8; 20] = [0; 20];
}

#[derive(Default)]
pub(super) struct ContainerMetadata {
    xmp: Option<Vec<u8>>,
    projection: Option<Projection>,
    /// Matroska's name for the stereo layout.
    stereo_mode: Option<String>,
    /// Container tags that are derived from the video bitstream, as `name=value`.
    derived_tags: Vec<String>,
    quicktime: quicktime::Boxes,
    avi: avi::Chunks,
    /// Descriptions of the metadata that no output can store.
    unsupported: Vec<String>,
}

impl ContainerMetadata {
    pub fn read(path: &Path, source: &VideoInfo) -> io::Result<Self> {
        let (file, mut metadata) = (&mut ChunkReader::open(path)?, Self::default());
        match source.get_demuxer_name() {
            "mov" => quicktime::read_metadata(file, &mut metadata)?,
            "avi" => avi::read_metadata(file, &mut metadata)?,
            "matroska" => metadata.projection = matroska::read_projection(file)?,
            _ => metadata.scan_file(file)?,
        }
        metadata.unsupported.extend(source.list_bitstream_losses());
        metadata.stereo_mode = source.video.get_stereo_mode().map(str::to_owned);
        if metadata.projection.is_none() && source.video.is_equirectangular() {
            metadata.projection =
                Some(Projection { kind: 1, parameters: Projection::FULL_SPHERE.into(), pose: [0.0; 3] });
        }
        // Both describe the stored frame, so they do not apply to the rotated output.
        if source.video.is_rotated() {
            (metadata.projection, metadata.stereo_mode, metadata.quicktime.spherical_v1) = (None, None, None);
        }
        Ok(metadata)
    }

    /// Turns a DV recording date into the `date` and `creation_time` tags, where `source` lacks them.
    pub fn add_recording_date(&mut self, path: &Path, source: &mut VideoInfo, stop_flag: &AtomicBool) -> Result<()> {
        let Some(date) = dv::read_recording_date(path, source, stop_flag)? else { return Ok(()) };
        if source.get_tag("creation_time").is_none() {
            // The time zone is unknown. As UTC, the camcorder's time is stored unchanged.
            self.derived_tags.push(format!("creation_time={date}Z"));
        }
        if source.get_tag("date").is_none() {
            self.derived_tags.push(format!("date={date}"));
            // `find_losses` reports the tag if the output lacks it.
            source.tags.insert("date".into(), date);
        } else {
            self.unsupported.push(format!("the DV recording date ({date})"));
        }
        Ok(())
    }

    fn scan_file(&mut self, file: &mut ChunkReader) -> io::Result<()> {
        let head = file.read_bytes(0, SCAN_BYTES)?;
        let tail = file.read_bytes(file.length.saturating_sub(SCAN_BYTES), SCAN_BYTES)?;
        self.xmp = [&head, &tail].into_iter().find_map(|bytes| {
            let (packet, end_tag) = (&bytes[find_bytes(bytes, b"<x:xmpmeta")?..], b"</x:xmpmeta>");
            Some(packet[..find_bytes(packet, end_tag)? + end_tag.len()].to_vec())
        });
        if find_bytes(&head, AVCHD_SIGNATURE).is_some() {
            self.unsupported.push("AVCHD camera data (make, model and capture date)".into());
        }
        Ok(())
    }

    /// Whether the input is an MP4 or MOV with a metadata list that accepts any key.
    pub fn has_custom_tags(&self) -> bool {
        self.quicktime.has_key_list
    }

    fn get_matroska_elements<'a>(&'a self, source: &'a VideoInfo) -> matroska::TrackElements<'a> {
        let (title, projection) = (source.video.get_tag("title"), self.projection.as_ref());
        matroska::TrackElements::new(title, projection, source.hdr_metadata)
    }

    /// Returns the ffmpeg output options that set tags, and reserve space for [`Self::write`].
    pub fn build_options(&self, source: &VideoInfo, container: Container) -> Vec<String> {
        let mut tags: Vec<_> =
            PRESERVED_TAGS.iter().filter_map(|&name| Some((name, source.video.get_tag(name)?.to_owned()))).collect();
        let mut options: Vec<_> = self.derived_tags.iter().flat_map(|tag| ["-metadata".into(), tag.clone()]).collect();
        if container.is_matroska() {
            let is_supported = |mode: &String| container.muxer != "webm" || WEBM_STEREO_MODES.contains(&mode.as_str());
            tags.extend(self.stereo_mode.clone().filter(is_supported).map(|mode| ("stereo_mode", mode)));
            tags.extend(self.get_matroska_elements(source).pad_title().map(|title| ("title", title)));
        } else if container.muxer == "avi" {
            options.extend(["-metadata_header_padding".into(), avi::compute_padding(self).to_string()]);
        }
        options.extend(tags.iter().flat_map(|(name, value)| ["-metadata:s:v:0".into(), format!("{name}={value}")]));
        options
    }

    /// Inserts the metadata into the finished video at `path`. Returns descriptions of the parts that it cannot store.
    pub fn write(&self, path: &Path, source: &VideoInfo, container: Container) -> io::Result<Vec<String>> {
        let mut dropped = self.unsupported.clone();
        let (is_quicktime, is_avi) = (container.is_quicktime(), container.muxer == "avi");
        if is_quicktime {
            quicktime::write_metadata(path, self, source)?;
        } else if is_avi {
            avi::write_metadata(path, self)?;
        } else if container.is_matroska() {
            self.get_matroska_elements(source).write(path)?;
        }
        dropped.extend((self.xmp.is_some() && !is_quicktime && !is_avi).then(|| "XMP".to_owned()));
        if !is_quicktime {
            dropped.extend(self.quicktime.describe_contents());
        }
        if !is_avi {
            dropped.extend(self.avi.describe_contents());
        }
        Ok(dropped)
    }
}

fn write_at(mut file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)
}

fn open_for_update(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

fn create_layout_error(chunk_name: &str) -> io::Error {
    io::Error::other(format!("cannot insert metadata: the {chunk_name} that ffmpeg wrote has an unexpected layout"))
}
