//! Global motion compensation at the working size, so that a keyframe still predicts a frame after the camera pans.

use std::borrow::Cow;

use image::Rgb32FImage;

use super::motion::{NOISE_FLOOR, compute_squared_distance};
use crate::infer::dehazer::get_image_size;
use crate::media::create_image_buffer;

/// The search takes a step only if it multiplies the error by less than this, so that noise causes none.
const MAX_STEP_ERROR_RATIO: f32 = 0.98;
/// The largest shift is the image's length divided by this.
const MAX_SHIFT_DIVISOR: usize = 4;
/// Every third row is compared.
const ROW_STEP: usize = 3;
/// A cell stays in place, as a logo does, if that reduces its squared colour distance by more than this.
const STATIC_MARGIN: f32 = 4.0 * NOISE_FLOOR;

/// Returns the mean absolute difference between `image` at `[x, y]` and `reference` at `[x, y] + shift`.
fn compute_shift_error(reference: &Rgb32FImage, image: &Rgb32FImage, shift: [isize; 2]) -> f32 {
    let [width, height] = get_image_size(image);
    let [image_start, reference_start] = [-1, 1].map(|sign| shift.map(|offset| (sign * offset).max(0) as usize));
    let (row_length, rows) =
        (3 * (width - shift[0].unsigned_abs()), (0..height - shift[1].unsigned_abs()).step_by(ROW_STEP));
    // Independent sums vectorise.
    let (mut sums, count) = ([0.0; 16], rows.len() * row_length);
    for y in rows {
        let [first, second] = [(image, image_start), (reference, reference_start)].map(|(image, [left, top])| {
            image.as_raw()[3 * ((top + y) * width + left)..][..row_length].as_chunks::<16>()
        });
        for (first, second) in first.0.iter().zip(second.0) {
            for lane in 0..16 {
                sums[lane] += (first[lane] - second[lane]).abs();
            }
        }
        sums[0] += first.1.iter().zip(second.1).map(|(first, second)| (first - second).abs()).sum::<f32>();
    }
    sums.iter().sum::<f32>() / count as f32
}

/// Finds the shift with the locally least error, by steepest descent from none.
fn estimate_shift(reference: &Rgb32FImage, image: &Rgb32FImage) -> [isize; 2] {
    let limits = get_image_size(image).map(|length| length / MAX_SHIFT_DIVISOR);
    let (mut shift, mut error) = ([0; 2], compute_shift_error(reference, image, [0; 2]));
    loop {
        let neighbours = [[1, 0], [-1, 0], [0, 1], [0, -1]].map(|[x, y]: [isize; 2]| [shift[0] + x, shift[1] + y]);
        let best = (neighbours.into_iter().filter(|next| (0..2).all(|axis| next[axis].unsigned_abs() <= limits[axis])))
            .map(|next| (next, compute_shift_error(reference, image, next)))
            .min_by(|first, second| first.1.total_cmp(&second.1));
        match best {
            Some(best) if best.1 < MAX_STEP_ERROR_RATIO * error => (shift, error) = best,
            _ => return shift,
        }
    }
}

/// For each cell of an image, the index of the cell that shows the same point in a reference image.
pub(super) struct Alignment {
    /// `None` if no cell has moved.
    indices: Option<Vec<u32>>,
}

impl Alignment {
    /// Both images have the same size.
    pub fn estimate(reference: &Rgb32FImage, image: &Rgb32FImage) -> Self {
        let (shift, [width, height]) = (estimate_shift(reference, image), get_image_size(image));
        if shift == [0; 2] {
            return Self { indices: None };
        }
        let (reference, mut indices) = (reference.as_chunks::<3>().0, Vec::with_capacity(width * height));
        for (y, row) in image.as_chunks::<3>().0.chunks(width).enumerate() {
            let shifted_row_start = y.saturating_add_signed(shift[1]).min(height - 1) * width;
            indices.extend(row.iter().enumerate().map(|(x, &colour)| {
                let (unshifted, shifted) =
                    (y * width + x, shifted_row_start + x.saturating_add_signed(shift[0]).min(width - 1));
                let is_static = compute_squared_distance(reference[unshifted], colour) + STATIC_MARGIN
                    < compute_squared_distance(reference[shifted], colour);
                (if is_static { unshifted } else { shifted }) as u32
            }));
        }
        Self { indices: Some(indices) }
    }

    /// Moves the reference's `cells` to their positions in the image.
    pub fn warp_cells<'a, T: Copy>(&self, cells: &'a [T]) -> Cow<'a, [T]> {
        match &self.indices {
            Some(indices) => indices.iter().map(|&index| cells[index as usize]).collect(),
            None => Cow::Borrowed(cells),
        }
    }

    pub fn warp_image(&self, reference: &Rgb32FImage) -> Rgb32FImage {
        let [width, height] = get_image_size(reference);
        create_image_buffer(width, height, self.warp_cells(reference.as_chunks::<3>().0).into_owned().into_flattened())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn pan_is_compensated_and_logo_stays_in_place() {
        let mut random = Random::new(&[8]);
        let render = |[left, top]: [f32; 2]| {
            Rgb32FImage::from_fn(61, 37, |x, y| {
                let level = 0.5 + 0.2 * ((x as f32 + left) / 7.0).sin() + 0.2 * ((y as f32 + top) / 6.0).sin();
                [if (30..33).contains(&x) && (18..20).contains(&y) { 2.0 } else { level }; 3].into()
            })
        };
        for _ in 0..30 {
            let shift = [(); 2].map(|()| random.sample_index(13) as isize - 6);
            let (reference, image) = (render([0.0; 2]), render(shift.map(|offset| offset as f32)));
            assert_eq!(estimate_shift(&reference, &image), shift);
            let warped = Alignment::estimate(&reference, &image).warp_image(&reference);
            for position in [(31, 19), (10, 10), (50, 27)] {
                assert_eq!(warped[position], image[position], "shift {shift:?}, position {position:?}");
            }
        }
    }
}
