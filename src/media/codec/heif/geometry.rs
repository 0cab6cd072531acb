//! Reduces an image's sequence of crops, rotations and mirrors to one crop followed by one EXIF orientation.

use heic_rs::{Mirror, Transform};
use image::metadata::Orientation;

use super::{CodecError, create_corrupt_error};
use crate::media::Rectangle;
use crate::media::metadata::OrientationTransform;

pub struct Geometry {
    /// In the coordinates of the stored image.
    pub crop: Rectangle,
    transform: OrientationTransform,
}

impl Geometry {
    pub fn from_transforms(stored_size: [usize; 2], transforms: &[Transform]) -> Result<Self, CodecError> {
        let transform = OrientationTransform::from_orientation(Orientation::NoTransforms);
        let mut geometry = Self { crop: Rectangle::from_size(stored_size), transform };
        for transform in transforms {
            match *transform {
                Transform::Rotate(anticlockwise) => {
                    for _ in 0..anticlockwise.degrees() / 90 {
                        geometry.flip_axis(0);
                        geometry.transform.swaps_axes ^= true;
                    }
                }
                // heic-rs calls axis 0 `LeftRight`, but in ISO/IEC 23008-12:2022 it exchanges the top and the bottom.
                Transform::Mirror(mirror) => geometry.flip_axis(usize::from(mirror == Mirror::LeftRight)),
                Transform::Crop(aperture) => {
                    let [width, height] =
                        [0, 1].map(|axis| geometry.crop.size()[geometry.get_stored_axis(axis)] as u32);
                    let (left, top, width, height) =
                        heic_rs::transform::crop_rect(width, height, aperture).map_err(create_corrupt_error)?;
                    geometry.crop_axis(0, left as usize, width as usize);
                    geometry.crop_axis(1, top as usize, height as usize);
                }
            }
        }
        Ok(geometry)
    }

    pub fn get_orientation(&self) -> Orientation {
        let mut orientations = (1..=8).filter_map(Orientation::from_exif);
        let is_match = |orientation: &_| OrientationTransform::from_orientation(*orientation) == self.transform;
        orientations.find(is_match).expect("the 8 orientations cover every transform")
    }

    fn get_stored_axis(&self, displayed_axis: usize) -> usize {
        displayed_axis ^ usize::from(self.transform.swaps_axes)
    }

    fn flip_axis(&mut self, displayed_axis: usize) {
        self.transform.mirrored[self.get_stored_axis(displayed_axis)] ^= true;
    }

    fn crop_axis(&mut self, displayed_axis: usize, offset: usize, length: usize) {
        let axis = self.get_stored_axis(displayed_axis);
        let Rectangle { start, end } = &mut self.crop;
        start[axis] = if self.transform.mirrored[axis] { end[axis] - offset - length } else { start[axis] + offset };
        end[axis] = start[axis] + length;
    }
}

#[cfg(test)]
mod tests {
    use heic_rs::props::simple::Clap;
    use heic_rs::{Image, PixelLayout, Rotation};

    use super::*;
    use crate::media::Pixels;
    use crate::media::pixels::Samples;
    use crate::random::Random;

    #[test]
    fn reduced_geometry_matches_transforms_applied_in_sequence() {
        let mut random = Random::new(&[5]);
        let samples: Vec<u8> = (0..16 * 14).collect();
        for _ in 0..200 {
            let mut expected = Image { data: samples.clone(), width: 16, height: 14, layout: PixelLayout::Gray8 };
            let mut transforms = Vec::new();
            for _ in 0..random.sample_index(4) {
                let rotation = [Rotation::Ccw90, Rotation::Ccw180, Rotation::Ccw270][random.sample_index(3)];
                let (width, height) = ((expected.width - 4, 1), (expected.height - 2, 1));
                let crop = Transform::Crop(Clap { width, height, horiz_off: (-1, 1), vert_off: (1, 1) });
                let [first, second] = [Mirror::LeftRight, Mirror::TopBottom].map(Transform::Mirror);
                let rotate = Transform::Rotate(rotation);
                let (parsed, equivalent) =
                    [(rotate, rotate), (crop, crop), (first, second), (second, first)][random.sample_index(4)];
                transforms.push(parsed);
                expected = heic_rs::transform::apply_all(expected, &[equivalent]).unwrap();
            }
            let geometry = Geometry::from_transforms([16, 14], &transforms).unwrap();
            let mut pixels = Pixels::new(16, 14, 1, Samples::U8(samples.clone()));
            pixels.crop(geometry.crop);
            pixels.apply_orientation(geometry.get_orientation()).unwrap();
            assert_eq!((pixels.width, pixels.samples.bytes()), (expected.width as usize, &expected.data[..]));
        }
    }
}
