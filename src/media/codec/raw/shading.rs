//! A DNG's lens shading correction: the GainMap and FixVignetteRadial opcodes, which LibRaw ignores.

use rayon::prelude::*;

use crate::interpolation::lerp;
use crate::media::colour::transform_colour;
use crate::media::metadata::OrientationTransform;
use crate::media::metadata::ifd::Ifd;
use crate::media::metadata::tags::{HEIGHT, WIDTH};
use crate::media::sample::IntegerSample;

/// The opcodes that apply to the stored samples, to the linearised samples, and to the demosaiced image.
const OPCODE_LISTS: [u16; 3] = [51008, 51009, 51022];
const CFA_PATTERN: u16 = 33422;
const FIX_VIGNETTE_RADIAL: u32 = 3;
const GAIN_MAP: u32 = 9;
/// A camera writes at most one gain map for each cell of the Bayer pattern.
const MAX_GAIN_COUNT: usize = 8;
/// A gain map must span this fraction of each axis. The remainder allows for the sensor's masked border.
const MIN_COVERAGE: f32 = 0.9;
/// The gain is evaluated at the ends of this many intervals of each row, and interpolated between them.
const INTERVAL_COUNT: usize = 128;

/// Reads big-endian fields.
struct FieldReader<'a>(&'a [u8]);

impl<'a> FieldReader<'a> {
    fn read_array<T, const SIZE: usize, const COUNT: usize>(
        &mut self,
        convert: impl Fn([u8; SIZE]) -> T,
    ) -> Option<[T; COUNT]> {
        let fields = self.0.split_off(..SIZE * COUNT)?.as_chunks::<SIZE>().0;
        Some(std::array::from_fn(|index| convert(fields[index])))
    }

    fn read_integers<const COUNT: usize>(&mut self) -> Option<[u32; COUNT]> {
        self.read_array(u32::from_be_bytes)
    }

    fn read_doubles<const COUNT: usize>(&mut self) -> Option<[f32; COUNT]> {
        let values: [f32; COUNT] = self.read_array(|field| f64::from_be_bytes(field) as f32)?;
        values.iter().all(|value| value.is_finite()).then_some(values)
    }

    /// Returns an opcode's ID and its parameters.
    fn read_opcode(&mut self) -> Option<(u32, Self)> {
        let [id, _version, _flags, length] = self.read_integers()?;
        Some((id, Self(self.0.split_off(..length as usize)?)))
    }
}

/// Positions are `[x, y]`, as fractions of the stored image's size.
enum Gain {
    Map {
        point_counts: [usize; 2],
        origin: [f32; 2],
        spacing: [f32; 2],
        /// The gains of red, green and blue at each point, in row-major order.
        points: Vec<[f32; 3]>,
    },
    Radial {
        /// The coefficients of r², r⁴ and so on, where r is 1 in the farthest corner.
        coefficients: [f32; 5],
        centre: [f32; 2],
        image_size: [f32; 2],
    },
}

impl Gain {
    /// `bayer_pattern` has the channel of each cell of a 2x2 block, or is empty if each pixel has every channel.
    fn parse_map(mut fields: FieldReader, image_size: [f32; 2], bayer_pattern: &[u64]) -> Option<Self> {
        let [top, left, bottom, right, first_plane, plane_count, row_pitch, column_pitch] = fields.read_integers()?;
        let [row_count, column_count] = fields.read_integers::<2>()?.map(|count| count as usize);
        let [y_spacing, x_spacing, y_origin, x_origin] = fields.read_doubles()?;
        let [map_plane_count] = fields.read_integers::<1>()?.map(|count| count as usize);
        let values: Vec<_> = fields.0.as_chunks().0.iter().map(|&field| f32::from_be_bytes(field)).collect();
        let is_valid = Some(values.len()) == row_count.checked_mul(column_count)?.checked_mul(map_plane_count)
            && !values.is_empty()
            && values.iter().all(|value| value.is_finite() && *value > 0.0);
        let covers_image = top < 2
            && left < 2
            && right as f32 >= MIN_COVERAGE * image_size[0]
            && bottom as f32 >= MIN_COVERAGE * image_size[1];
        if !is_valid || !covers_image {
            return None;
        }
        // A map for one of two green cells has half the effect on the demosaiced green.
        let exponents: [f32; 3] = match ([row_pitch, column_pitch], bayer_pattern.len()) {
            ([1, 1], 0) => [0, 1, 2].map(|plane| f32::from(plane >= first_plane && plane - first_plane < plane_count)),
            ([1, 1], _) if map_plane_count == 1 => [1.0; 3],
            ([2, 2], 4) if map_plane_count == 1 => {
                let channel = bayer_pattern[(2 * top + left) as usize];
                let cell_count = bayer_pattern.iter().filter(|&&other| other == channel).count();
                [0, 1, 2].map(|other| f32::from(other == channel) / cell_count as f32)
            }
            _ => return None,
        };
        let expand_point = |planes: &[f32]| -> [f32; 3] {
            std::array::from_fn(|channel| planes[channel.min(map_plane_count - 1)].powf(exponents[channel]))
        };
        Some(Self::Map {
            point_counts: [column_count, row_count],
            origin: [x_origin, y_origin],
            spacing: [x_spacing, y_spacing].map(|spacing| spacing.max(f32::EPSILON)),
            points: values.chunks_exact(map_plane_count).map(expand_point).collect(),
        })
    }

    fn parse_radial(mut fields: FieldReader, image_size: [f32; 2]) -> Option<Self> {
        Some(Self::Radial { coefficients: fields.read_doubles()?, centre: fields.read_doubles()?, image_size })
    }

    fn evaluate(&self, position: [f32; 2]) -> [f32; 3] {
        match self {
            Self::Map { point_counts, origin, spacing, points } => {
                let [(left, right, x_weight), (top, bottom, y_weight)] = [0, 1].map(|axis| {
                    let last_index = point_counts[axis] - 1;
                    let index = ((position[axis] - origin[axis]) / spacing[axis]).max(0.0);
                    let lower_index = (index as usize).min(last_index);
                    (lower_index, (lower_index + 1).min(last_index), index.fract())
                });
                let [upper, lower] = [top, bottom].map(|y| {
                    let row = &points[y * point_counts[0]..];
                    interpolate_gains(row[left], row[right], x_weight)
                });
                interpolate_gains(upper, lower, y_weight)
            }
            Self::Radial { coefficients, centre, image_size } => {
                let square_length = |[x, y]: [f32; 2]| (x * image_size[0]).powi(2) + (y * image_size[1]).powi(2);
                let squared_radius = square_length([position[0] - centre[0], position[1] - centre[1]])
                    / square_length(centre.map(|offset| offset.max(1.0 - offset)));
                [1.0 + coefficients.iter().rfold(0.0, |sum, coefficient| (sum + coefficient) * squared_radius); 3]
            }
        }
    }
}

fn interpolate_gains(first: [f32; 3], second: [f32; 3], weight: f32) -> [f32; 3] {
    std::array::from_fn(|channel| lerp(first[channel], second[channel], weight))
}

/// The gains that a DNG's opcodes specify for the camera's channels.
#[derive(Default)]
pub struct LensShading {
    gains: Vec<Gain>,
    /// Whether there is any other opcode, or an invalid one.
    pub has_ignored_opcodes: bool,
}

impl LensShading {
    pub fn is_empty(&self) -> bool {
        self.gains.is_empty()
    }

    /// Adds the opcodes of the sensor data's IFD.
    pub fn add_opcodes(&mut self, image: &Ifd) {
        let image_size = [WIDTH, HEIGHT].map(|tag| image.get_integer(tag).unwrap_or(1) as f32);
        let pattern = Vec::from_iter(image.get_integers(CFA_PATTERN));
        for (list_index, tag) in OPCODE_LISTS.iter().enumerate() {
            let Some(list) = image.values.get(tag) else { continue };
            let mut fields = FieldReader(&list.bytes);
            let [opcode_count] = fields.read_integers().unwrap_or([0]);
            let mut applied_count = 0;
            for (id, parameters) in (0..opcode_count).map_while(|_| fields.read_opcode()) {
                let gain = match (id, list_index) {
                    _ if self.gains.len() == MAX_GAIN_COUNT => None,
                    (GAIN_MAP, 1) => Gain::parse_map(parameters, image_size, &pattern),
                    (GAIN_MAP, 2) => Gain::parse_map(parameters, image_size, &[]),
                    (FIX_VIGNETTE_RADIAL, 1 | 2) => Gain::parse_radial(parameters, image_size),
                    _ => None,
                };
                applied_count += u32::from(gain.is_some());
                self.gains.extend(gain);
            }
            self.has_ignored_opcodes |= applied_count < opcode_count;
        }
    }

    /// Applies the gains, and then `colour_matrix`, to the white-balanced camera RGB in `samples`. `transform` is the
    /// orientation that the image has received, and `size` is its size after that.
    pub fn correct_image(
        &self,
        samples: &mut [u16],
        size: [usize; 2],
        transform: OrientationTransform,
        colour_matrix: &[[f32; 3]; 3],
    ) {
        let compute_gains = |[x, y]: [f32; 2]| {
            let position = if transform.swaps_axes { [y, x] } else { [x, y] };
            let position =
                [0, 1].map(|axis| lerp(position[axis], 1.0 - position[axis], transform.mirrored[axis].into()));
            self.gains
                .iter()
                .map(|gain| gain.evaluate(position))
                .fold([1.0_f32; 3], |product, gains| std::array::from_fn(|channel| product[channel] * gains[channel]))
        };
        let intervals_per_pixel = INTERVAL_COUNT as f32 / size[0] as f32;
        samples.par_chunks_mut(3 * size[0]).enumerate().for_each(|(y, row)| {
            let y = (y as f32 + 0.5) / size[1] as f32;
            let nodes: [_; INTERVAL_COUNT + 1] =
                std::array::from_fn(|index| compute_gains([index as f32 / INTERVAL_COUNT as f32, y]));
            for (x, pixel) in row.as_chunks_mut::<3>().0.iter_mut().enumerate() {
                let position = (x as f32 + 0.5) * intervals_per_pixel;
                let index = (position as usize).min(INTERVAL_COUNT - 1);
                let gains = interpolate_gains(nodes[index], nodes[index + 1], position - index as f32);
                // As the specification requires, each channel is clipped, which keeps a saturated highlight neutral.
                let colour = [0, 1, 2].map(|channel| (pixel[channel].to_normalised() * gains[channel]).min(1.0));
                *pixel = transform_colour(colour_matrix, colour).map(u16::from_normalised);
            }
        });
    }
}
