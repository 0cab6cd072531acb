//! Every TIFF sample layout decodes to the same pixels.

use crate::support::*;

const SIZE: [usize; 2] = [20, 19];
const TILE_SIZE: usize = 16;

fn generate_sample(x: usize, y: usize, channel: usize) -> u16 {
    (x * 2311 + y * 773 + channel * 15_013) as u16
}

#[derive(Clone, Copy, Debug, Default)]
struct Layout {
    is_sixteen_bit: bool,
    planar: bool,
    tiled: bool,
    has_predictor: bool,
}

/// Encodes an uncompressed big-endian TIFF. `tags` add to or override the default tags.
fn encode_tiff(
    Layout { is_sixteen_bit, planar, tiled, has_predictor }: Layout,
    samples_per_pixel: usize,
    tags: &[(u16, &[u16])],
) -> Vec<u8> {
    let [width, height] = if tiled { [TILE_SIZE; 2] } else { [SIZE[0], 8] };
    let (planes, mut file, mut offsets, mut lengths) =
        (if planar { samples_per_pixel } else { 1 }, vec![0; 8], vec![], vec![]);
    let get_stored_value = |x, y, channel| generate_sample(x, y, channel) >> if is_sixteen_bit { 0 } else { 8 };
    for plane in 0..planes {
        for top in (0..SIZE[1]).step_by(height) {
            for left in (0..SIZE[0]).step_by(width) {
                let start = file.len();
                for (y, x) in (top..top + height).flat_map(|y| (left..left + width).map(move |x| (y, x))) {
                    for channel in plane..plane + samples_per_pixel / planes {
                        let previous = if has_predictor && x > left { get_stored_value(x - 1, y, channel) } else { 0 };
                        file.extend(
                            &get_stored_value(x, y, channel).wrapping_sub(previous).to_be_bytes()
                                [usize::from(!is_sixteen_bit)..],
                        );
                    }
                }
                offsets.push(start as u16);
                lengths.push((file.len() - start) as u16);
            }
        }
    }
    let mut entries =
        vec![(256, vec![SIZE[0] as u16]), (257, vec![SIZE[1] as u16]), (277, vec![samples_per_pixel as u16])];
    entries.extend([(258, vec![8 << u8::from(is_sixteen_bit); samples_per_pixel]), (284, vec![1 + u16::from(planar)])]);
    entries.push((317, vec![1 + u16::from(has_predictor)]));
    entries.extend(if tiled {
        vec![(322, vec![TILE_SIZE as u16]), (323, vec![TILE_SIZE as u16]), (324, offsets), (325, lengths)]
    } else {
        vec![(278, vec![height as u16]), (273, offsets), (279, lengths)]
    });
    entries.retain(|(tag, _)| tags.iter().all(|(override_tag, _)| override_tag != tag));
    entries.extend(tags.iter().map(|(tag, values)| (*tag, values.to_vec())));
    entries.sort();
    let mut ifd = vec![0, entries.len() as u8];
    for (tag, values) in entries {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_be_bytes()).collect();
        let field =
            if bytes.len() <= 4 { [&bytes[..], &[0; 2]].concat() } else { (file.len() as u32).to_be_bytes().into() };
        ifd.extend([&tag.to_be_bytes()[..], &[0, 3], &(values.len() as u32).to_be_bytes(), &field[..4]].concat());
        file.extend(bytes);
    }
    [b"MM\0*", &(file.len() as u32).to_be_bytes(), &file[8..], &ifd, &[0; 4]].concat()
}

fn list_all_layouts() -> impl Iterator<Item = Layout> {
    (0..16).map(|bits| Layout {
        is_sixteen_bit: bits & 1 > 0,
        planar: bits & 2 > 0,
        tiled: bits & 4 > 0,
        has_predictor: bits & 8 > 0,
    })
}

#[test]
fn colour_and_alpha_channels_are_selected_in_every_layout() {
    // The photometric interpretation, the ExtraSamples values, and the sample indices that are kept.
    let cases: [(u16, &[u16], &[usize]); 8] = [
        (2, &[], &[0, 1, 2]),
        (2, &[0], &[0, 1, 2]),
        (2, &[2, 0], &[0, 1, 2, 3]),
        (2, &[0, 2], &[0, 1, 2, 4]),
        (1, &[0], &[0]),
        (1, &[0, 0], &[0, 1, 2]),
        (1, &[0, 0, 2], &[0, 1, 2, 3]),
        (0, &[2], &[0, 1]),
    ];
    for (layout, (photometric, extra_samples, kept_channels)) in
        list_all_layouts().flat_map(|layout| cases.map(|case| (layout, case)))
    {
        let samples_per_pixel = if photometric == 2 { 3 } else { 1 } + extra_samples.len();
        let tags = [(262, &[photometric][..]), (338, extra_samples)];
        let photo =
            read(&encode_tiff(layout, samples_per_pixel, &tags[..1 + usize::from(!extra_samples.is_empty())])).unwrap();
        let mut expected = Vec::new();
        for (index, &channel) in
            (0..SIZE[0] * SIZE[1]).flat_map(|index| kept_channels.iter().map(move |channel| (index, channel)))
        {
            let value = generate_sample(index % SIZE[0], index / SIZE[0], channel);
            let value = if (photometric, channel) == (0, 0) { !value } else { value };
            expected.extend(if layout.is_sixteen_bit {
                value.to_ne_bytes().to_vec()
            } else {
                vec![(value >> 8) as u8]
            });
        }
        assert!(photo.pixels.clone().into_image().as_bytes() == expected, "{layout:?} {photometric} {extra_samples:?}");
        assert_eq!(
            photo.encode(Default::default()).unwrap().warnings.len(),
            usize::from(kept_channels.len() < samples_per_pixel)
        );
    }
}

#[test]
fn palette_is_expanded_to_rgb() {
    let palette: Vec<u16> =
        (0..768).map(|index| [index, 255 - index % 256, 9][usize::from(index / 256)] * 257).collect();
    let pixels = read(&encode_tiff(Layout::default(), 1, &[(262, &[3]), (320, &palette)])).unwrap().pixels.into_rgb8();
    for (x, y, pixel) in pixels.enumerate_pixels() {
        let index = (generate_sample(x as usize, y as usize, 0) >> 8) as u8;
        assert_eq!(pixel.0, [index, 255 - index, 9]);
    }
}

#[test]
fn unsupported_colour_layouts_are_rejected() {
    let get_error = |tags: &[(u16, &[u16])]| read(&encode_tiff(Layout::default(), 3, tags)).err().unwrap().to_string();
    assert!(get_error(&[(262, &[8])]).contains("Lab"));
    assert!(get_error(&[(262, &[5])]).contains("too few channels"));
}

#[test]
fn missing_or_oversized_chunks_are_rejected() {
    let get_error = |tiled, tags: &[(u16, &[u16])]| {
        let file = encode_tiff(Layout { tiled, ..Layout::default() }, 3, &[&[(262, &[2u16][..])], tags].concat());
        read(&file).err().unwrap().to_string()
    };
    assert!(get_error(true, &[(324, &[8, 0, 8, 8])]).contains("sparse tiles"));
    assert!(get_error(false, &[(259, &[7]), (279, &[480, 480, 9000])]).contains("extends past the end of the file"));
    assert!(get_error(false, &[(259, &[7]), (256, &[20_000])]).contains("over 16384 pixels per side"));
}
