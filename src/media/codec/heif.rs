//! HEIC and AVIF decoding. This module reads the HEIF container that they share; libheif and libavif decode the pixels.

mod geometry;
mod libavif;
mod libheif;

use std::collections::HashSet;

use heic_rs::boxes::BoxIter;
use heic_rs::meta::Meta;
use heic_rs::meta::iref::{RefKind, targets};
use heic_rs::props::simple::AuxKind;
use heic_rs::props::{ItemProps, gather};

use super::{C2PA_NAME, CodecError, Decoded, Metadata, PixelAllocator, create_corrupt_error, profile};
use crate::media::hdr;
use geometry::Geometry;

const SEQUENCE_BRANDS: [&[u8]; 4] = [b"avis", b"msf1", b"hevc", b"hevx"];
const IMAGE_ITEM_TYPES: [&[u8; 4]; 7] = [b"hvc1", b"av01", b"avc1", b"jpeg", b"grid", b"iden", b"iovl"];
const C2PA_UUID_PREFIX: [u8; 4] = [0xd8, 0xfe, 0xc3, 0xd6];

/// The pixel format that the container declares.
#[derive(Clone, Copy)]
struct SampleLayout {
    channels: usize,
    is_sixteen_bit: bool,
}

pub fn decode(bytes: &[u8], mut allocator: PixelAllocator) -> Result<Decoded, CodecError> {
    if SEQUENCE_BRANDS.iter().any(|brand| bytes.get(8..12) == Some(brand)) {
        return Err("this is an animated HEIF or AVIF; convert it to a video with `ffmpeg -i IN OUT.mp4`".into());
    }
    let container = heic_rs::meta::parse(bytes).map_err(create_corrupt_error)?;
    // The decoders fill in a missing tile.
    for location in container.locations.iter().filter(|location| !location.extents.is_empty()) {
        container.item_data(bytes, location.id).map_err(create_corrupt_error)?;
    }
    // In a grid, some properties are only on the tiles.
    let coded_id = *targets(&container.refs, container.primary, RefKind::Dimg).first().unwrap_or(&container.primary);
    let primary = gather(&container.props, container.primary).map_err(create_corrupt_error)?;
    let coded = gather(&container.props, coded_id).map_err(create_corrupt_error)?;
    let size = primary.ispe.ok_or_else(|| create_corrupt_error("the image has no size property"))?;
    allocator.check_size(size.width.into(), size.height.into())?;
    let layout = read_sample_layout(&container, coded_id, &coded);
    allocator.reserve(
        read_grid_size(bytes, &container).unwrap_or([size.width, size.height]),
        layout.channels,
        layout.is_sixteen_bit,
    )?;

    let is_av1 = container.item(coded_id).is_some_and(|item| &item.item_type == b"av01");
    let mut pixels =
        if is_av1 { libavif::decode(bytes, layout, allocator) } else { libheif::decode(bytes, layout, allocator) }?;
    let geometry = Geometry::from_transforms([pixels.width, pixels.height], &primary.transforms)?;
    pixels.crop(geometry.crop);

    let mut metadata = read_metadata(bytes, &container);
    // The container's transforms override the EXIF orientation, which normally repeats them.
    metadata.container_orientation = Some(geometry.get_orientation());
    metadata.profile = primary.icc.or(coded.icc).filter(|profile| !profile.is_empty()).map(<[u8]>::to_vec);
    if let Some(nclx) = primary.nclx.or(coded.nclx)
        && let (Ok(primaries), Ok(transfer)) = (nclx.primaries.try_into(), nclx.transfer.try_into())
    {
        if hdr::is_hdr_transfer(transfer) {
            hdr::convert_to_sdr(&mut pixels, &mut metadata, primaries, transfer)?;
        } else if metadata.profile.is_none() {
            metadata.profile = profile::build_nclx_profile(primaries, transfer, pixels.is_grey())?;
        }
    }
    Ok(Decoded { pixels, metadata })
}

/// A decoder allocates a grid's canvas from this size, which may differ from the size property.
fn read_grid_size(bytes: &[u8], container: &Meta) -> Option<[u32; 2]> {
    let item = container.item(container.primary).filter(|item| item.is_grid())?;
    let grid = heic_rs::grid::parse(&container.item_data(bytes, item.id).ok()?).ok()?;
    Some([grid.output_width, grid.output_height])
}

/// Yields the items that have a reference of `kind` to the primary image.
fn list_attached_items<'a>(container: &'a Meta, kind: RefKind) -> impl Iterator<Item = u32> + 'a {
    let references = container.refs.iter().filter(move |reference| reference.kind == kind);
    references.filter(|reference| reference.to.contains(&container.primary)).map(|reference| reference.from)
}

fn is_alpha_item(container: &Meta, id: u32) -> bool {
    gather(&container.props, id).is_ok_and(|properties| properties.auxc.is_some_and(|aux| aux.kind == AuxKind::Alpha))
}

fn read_sample_layout(container: &Meta, coded_id: u32, coded: &ItemProps) -> SampleLayout {
    const AV1_HIGH_BIT_DEPTH: u8 = 0x40;
    const AV1_MONOCHROME: u8 = 0x10;
    let mut properties = container.props.associations(coded_id).iter().filter_map(|&key| container.props.resolve(key));
    let av1_flags = properties.find(|property| property.is(b"av1C")).and_then(|property| property.payload.get(2));
    let (is_grey, is_sixteen_bit) = match (&coded.hvcc, av1_flags) {
        (Some(hevc), _) => (hevc.chroma_format == 0, hevc.bit_depth_luma > 8),
        (None, Some(flags)) => (flags & AV1_MONOCHROME != 0, flags & AV1_HIGH_BIT_DEPTH != 0),
        (None, None) => (false, coded.bit_depth() > Some(8)),
    };
    let has_alpha = list_attached_items(container, RefKind::Auxl).any(|id| is_alpha_item(container, id));
    SampleLayout { channels: if is_grey { 1 } else { 3 } + usize::from(has_alpha), is_sixteen_bit }
}

fn read_metadata(bytes: &[u8], container: &Meta) -> Metadata {
    let mut metadata = Metadata::default();
    let mut dropped_names = Vec::new();
    // Some writers do not link the EXIF item to any image.
    let is_unlinked = |id: &u32| targets(&container.refs, *id, RefKind::Cdsc).is_empty();
    let exif_ids = container.items.iter().filter(|item| &item.item_type == b"Exif").map(|item| item.id);
    for id in list_attached_items(container, RefKind::Cdsc).chain(exif_ids.filter(is_unlinked).take(1)) {
        let (Some(item), Ok(data)) = (container.item(id), container.item_data(bytes, id)) else { continue };
        match &item.item_type {
            b"Exif" => metadata.set_boxed_exif(&data),
            b"mime" if heic_rs::metadata::is_xmp(item.content_type) && metadata.xmp.is_none() => {
                metadata.xmp = Some(data.into_owned())
            }
            b"iptc" => metadata.add_iptc_or_photoshop_resources(data.into_owned()),
            other => dropped_names.push(format!("the {} item", other.trim_ascii().escape_ascii())),
        }
    }
    for top_level in BoxIter::new(bytes).flatten() {
        match &top_level.boxtype {
            b"mpvd" | b"moov" => metadata.warn_auxiliary_images_dropped(),
            b"sefd" => dropped_names.push("vendor data in the sefd box".into()),
            _ if top_level.uuid.is_some_and(|uuid| uuid.starts_with(&C2PA_UUID_PREFIX)) => {
                dropped_names.push(C2PA_NAME.into())
            }
            _ => {}
        }
    }
    metadata.warn_blocks_dropped(dropped_names);
    report_other_images(container, &mut metadata);
    metadata
}

/// Reports gain maps, depth maps, mattes, and the other images of a burst or stereo pair. Thumbnails are not reported.
fn report_other_images(container: &Meta, metadata: &mut Metadata) {
    let mut accounted_ids = HashSet::from([container.primary]);
    for reference in &container.refs {
        match reference.kind {
            RefKind::Dimg => accounted_ids.extend(&reference.to),
            RefKind::Thmb => _ = accounted_ids.insert(reference.from),
            RefKind::Auxl => {
                accounted_ids.insert(reference.from);
                if !is_alpha_item(container, reference.from) {
                    metadata.warn_auxiliary_images_dropped();
                }
            }
            _ => {}
        }
    }
    let other_items = || container.items.iter().filter(|item| !accounted_ids.contains(&item.id));
    if other_items().any(|item| &item.item_type == b"tmap") {
        metadata.warn_auxiliary_images_dropped();
    }
    if other_items().any(|item| !item.hidden && IMAGE_ITEM_TYPES.contains(&&item.item_type)) {
        metadata.warnings.push("the file has several images, and only the primary one was kept".into());
    }
}
