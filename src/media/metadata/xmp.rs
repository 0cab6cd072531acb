//! Removes or updates stale properties in an XMP packet, and preserves all other bytes.

use std::collections::HashMap;
use std::ops::Range;

use xmlparser::{ElementEnd, StrSpan, Token, Tokenizer};

use super::OrientationTransform;

/// Namespace prefixes that describe or embed auxiliary data: gain maps, videos, depth maps and original images.
const AUXILIARY_NAMESPACES: [&str; 11] = [
    "http://ns.adobe.com/hdr-gain-map/",
    "http://ns.apple.com/HDRGainMap/",
    "http://ns.apple.com/pixeldatainfo/",
    "http://ns.google.com/photos/1.0/container/",
    "http://ns.google.com/photos/1.0/depthmap/",
    "http://ns.google.com/photos/1.0/image/",
    "http://ns.google.com/photos/1.0/audio/",
    "http://ns.google.com/photos/dd/",
    "http://ns.oplus.com/photos/1.0/camera/",
    "http://ns.xiaomi.com/photos/1.0/container/",
    "http://ns.xiaomi.com/photos/1.0/camera/",
];
/// Private camera properties, including the offset of a motion photo's video.
const GOOGLE_CAMERA_NAMESPACE: &str = "http://ns.google.com/photos/1.0/camera/";

pub struct ImageProperties {
    pub size: [u32; 2],
    pub transform: OrientationTransform,
    /// Whether the output keeps the extended XMP.
    pub has_extended_xmp: bool,
    pub keeps_profile: bool,
    pub is_developed_from_raw: bool,
}

pub struct RewrittenPacket {
    pub packet: Vec<u8>,
    /// Whether the input packet referenced auxiliary data.
    pub had_auxiliary_data: bool,
}

enum Edit {
    Keep,
    Remove,
    Set(u32),
    /// A coordinate or size of a region, such as a face. `name` is the property's name after orientation.
    Reorient {
        name: &'static str,
        mirrored: bool,
    },
}

type Splice = (Range<usize>, String);

impl Edit {
    fn for_region_field(
        names: [&'static str; 2],
        name: &str,
        OrientationTransform { mirrored, swaps_axes }: OrientationTransform,
    ) -> Self {
        let axis = usize::from(name == names[1]);
        Self::Reorient { name: names[axis ^ usize::from(swaps_axes)], mirrored: mirrored[axis] && names == ["x", "y"] }
    }

    fn splice_name(&self, span: StrSpan) -> Option<Splice> {
        if let Self::Reorient { name, .. } = *self { Some((span.range(), name.into())) } else { None }
    }

    fn splice_value(&self, span: StrSpan) -> Option<Splice> {
        match self {
            Self::Set(number) => Some((span.range(), number.to_string())),
            Self::Reorient { mirrored: true, .. } => {
                Some((span.range(), format!("{:.6}", 1.0 - span.trim().parse::<f64>().ok()?)))
            }
            _ => None,
        }
    }
}

fn is_auxiliary_namespace(namespace: &str) -> bool {
    AUXILIARY_NAMESPACES.iter().any(|prefix| namespace.starts_with(prefix))
}

fn select_edit(namespace: &str, name: &str, properties: &ImageProperties) -> Edit {
    match (namespace.strip_prefix("http://ns.adobe.com/").unwrap_or_default(), name) {
        _ if is_auxiliary_namespace(namespace) || namespace == GOOGLE_CAMERA_NAMESPACE => Edit::Remove,
        ("xap/1.0/", "Thumbnails") | ("xap/1.0/g/img/", _) => Edit::Remove,
        ("xmp/note/", "HasExtendedXMP") if !properties.has_extended_xmp => Edit::Remove,
        ("photoshop/1.0/", "ICCProfile" | "ColorMode") if !properties.keeps_profile => Edit::Remove,
        // An editor would apply the RAW file's settings to the output.
        ("camera-raw-settings/1.0/", _) if properties.is_developed_from_raw => Edit::Remove,
        ("tiff/1.0/", "Orientation") => Edit::Set(1),
        ("tiff/1.0/", "ImageWidth") | ("exif/1.0/", "PixelXDimension") => Edit::Set(properties.size[0]),
        ("tiff/1.0/", "ImageLength") | ("exif/1.0/", "PixelYDimension") => Edit::Set(properties.size[1]),
        ("xmp/sType/Area#", "x" | "y") => Edit::for_region_field(["x", "y"], name, properties.transform),
        ("xmp/sType/Area#" | "xap/1.0/sType/Dimensions#", "w" | "h") => {
            Edit::for_region_field(["w", "h"], name, properties.transform)
        }
        _ => Edit::Keep,
    }
}

/// Whether extended XMP embeds images or videos. It is identified by a digest, so it cannot be edited.
pub fn extension_has_auxiliary_data(segments: &[Vec<u8>]) -> bool {
    segments.iter().map(|segment| String::from_utf8_lossy(segment)).any(|text| {
        AUXILIARY_NAMESPACES
            .iter()
            .chain(&["http://ns.adobe.com/xap/1.0/g/img/"])
            .any(|namespace| text.contains(namespace))
    })
}

/// Returns `None` if `packet` is not well-formed XML.
pub fn rewrite_packet(packet: &[u8], properties: &ImageProperties) -> Option<RewrittenPacket> {
    let text = String::from_utf8_lossy(packet);
    let text = text.trim_end_matches(['\0', ' ', '\n']);
    let tokenise = || Tokenizer::from_fragment(text, 0..text.len());
    let mut namespaces = HashMap::new();
    for token in tokenise() {
        if let Token::Attribute { prefix, local, value, .. } = token.ok()?
            && prefix == "xmlns"
        {
            namespaces.insert(local.as_str(), value.as_str());
        }
    }
    let mut had_auxiliary_data = false;
    let mut visit_property = |prefix: &str, name: &str| {
        let namespace = namespaces.get(if prefix == "xmlns" { name } else { prefix }).copied().unwrap_or_default();
        had_auxiliary_data |= prefix != "xmlns"
            && (is_auxiliary_namespace(namespace)
                || (namespace == GOOGLE_CAMERA_NAMESPACE && matches!(name, "MotionPhoto" | "MicroVideo")));
        select_edit(namespace, if prefix == "xmlns" { "" } else { name }, properties)
    };

    let mut splices: Vec<Splice> = Vec::new();
    // For each open element: its start offset, its edit, and the number of splices before it.
    let mut open_elements: Vec<(usize, Edit, usize)> = Vec::new();
    for token in tokenise().flatten() {
        match token {
            Token::ElementStart { prefix, local, span } => {
                let (edit, splice_count) = (visit_property(&prefix, &local), splices.len());
                splices.extend(edit.splice_name(local));
                open_elements.push((span.start(), edit, splice_count));
            }
            Token::Attribute { prefix, local, value, span } => match visit_property(&prefix, &local) {
                Edit::Remove => splices.push((span.range(), String::new())),
                edit => splices.extend(edit.splice_name(local).into_iter().chain(edit.splice_value(value))),
            },
            Token::Text { text } => {
                splices.extend(open_elements.last().and_then(|(_, edit, _)| edit.splice_value(text)))
            }
            Token::ElementEnd { end: end @ (ElementEnd::Close(..) | ElementEnd::Empty), span } => {
                match (open_elements.pop()?, end) {
                    ((start, Edit::Remove, splice_count), _) => {
                        splices.truncate(splice_count);
                        splices.push((start..span.end(), String::new()));
                    }
                    ((_, edit, _), ElementEnd::Close(_, local)) => splices.extend(edit.splice_name(local)),
                    _ => {}
                }
            }
            _ => {}
        }
    }
    let (mut packet, mut copied) = (Vec::with_capacity(text.len()), 0);
    for (range, replacement) in splices {
        packet.extend([&text[copied..range.start], &replacement].concat().bytes());
        copied = range.end;
    }
    packet.extend(text[copied..].bytes());
    open_elements.is_empty().then_some(RewrittenPacket { packet, had_auxiliary_data })
}
