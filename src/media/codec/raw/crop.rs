//! A DNG's default crop, which LibRaw ignores. The pixels outside it exist only to be interpolated from.

use crate::media::Rectangle;
use crate::media::metadata::OrientationTransform;
use crate::media::metadata::ifd::Ifd;
use crate::media::metadata::tags::{HEIGHT, WIDTH};

const DEFAULT_CROP_ORIGIN: u16 = 50719;
const DEFAULT_CROP_SIZE: u16 = 50720;
const ACTIVE_AREA: u16 = 50829;

/// Both rectangles are in the coordinates of the sensor data.
pub struct DefaultCrop {
    active_area: Rectangle,
    bounds: Rectangle,
}

/// Reads two integers, or two rationals.
fn read_pair(image: &Ifd, tag: u16) -> Option<[usize; 2]> {
    match Vec::from_iter(image.get_integers(tag).map(|value| value as u32 as usize))[..] {
        [x, y] => Some([x, y]),
        [x, x_denominator, y, y_denominator] => Some([x.checked_div(x_denominator)?, y.checked_div(y_denominator)?]),
        _ => None,
    }
}

impl DefaultCrop {
    /// `image` is the sensor data's IFD.
    pub fn parse(image: &Ifd) -> Option<Self> {
        let full_area = [0, 0, image.get_integer(HEIGHT)?, image.get_integer(WIDTH)?];
        let edges: [u64; 4] = Vec::from_iter(image.get_integers(ACTIVE_AREA)).try_into().unwrap_or(full_area);
        let [top, left, bottom, right] = edges.map(|edge| edge as u32 as usize);
        let (origin, size) =
            (read_pair(image, DEFAULT_CROP_ORIGIN).unwrap_or([0; 2]), read_pair(image, DEFAULT_CROP_SIZE)?);
        let start = [left + origin[0], top + origin[1]];
        Some(Self {
            active_area: Rectangle { start: [left, top], end: [right, bottom] },
            bounds: Rectangle { start, end: [start[0] + size[0], start[1] + size[1]] },
        })
    }

    /// Returns the crop in a developed image of `size`, which has received the orientation `transform`. Returns `None`
    /// if that image is not the active area, as with non-square pixels, or if the crop is not within it.
    pub fn compute_bounds(&self, size: [usize; 2], transform: OrientationTransform) -> Option<Rectangle> {
        let (Self { active_area, bounds }, mut oriented) = (self, Rectangle::default());
        for axis in 0..2 {
            let oriented_axis = axis ^ usize::from(transform.swaps_axes);
            let (length, active_start) = (size[oriented_axis], active_area.start[axis]);
            // LibRaw starts a Bayer image at an even row and column.
            let offset = active_area.end[axis].checked_sub(length)?;
            let [start, end] = [bounds.start[axis], bounds.end[axis]].map(|edge| edge.saturating_sub(offset));
            if ![active_start, active_start.next_multiple_of(2)].contains(&offset) || start >= end || end > length {
                return None;
            }
            [oriented.start[oriented_axis], oriented.end[oriented_axis]] =
                if transform.mirrored[axis] { [length - end, length - start] } else { [start, end] };
        }
        Some(oriented)
    }
}
