//! Predicts the cells that match neither keyframe at their position, such as those of a small moving object.
//!
//! The background's gain and offset hold only near the background's colour. Extrapolated to the object's, they would
//! give it a false colour on every frame but the keyframes.

use super::motion::compute_squared_distance;
use super::predictor::OCCLUSION_THRESHOLD;
use super::smoother::lerp_coefficients;
use crate::infer::upsample::{AffineCoefficients, AffineMap};

/// A replacement starts to apply where it reduces the squared colour distance by this much.
const MIN_ERROR_REDUCTION: f32 = OCCLUSION_THRESHOLD / 4.0;
/// Bounds the search: each keyframe contributes this many of its changed cells, and this many of all its cells.
const MAX_SAMPLE_COUNT: usize = 32;

/// Gives each unmatched cell of `map` the coefficients of the closest colour in `keyframes`, which are aligned with it.
pub(super) fn replace_unmatched_cells(map: &mut AffineMap, keyframes: [&[AffineCoefficients]; 2]) {
    let unmatched_cells = find_unmatched_cells(map, keyframes);
    if unmatched_cells.is_empty() {
        return;
    }
    let mut candidates = Vec::new();
    for keyframe in keyframes {
        // A moving object was in the cells that have changed since the keyframe.
        let changed_cells: Vec<_> = (keyframe.iter().zip(&map.cells))
            .filter(|(old, new)| compute_squared_distance(old.hazy, new.hazy) > OCCLUSION_THRESHOLD)
            .map(|(old, _)| *old)
            .collect();
        for cells in [&changed_cells[..], keyframe] {
            candidates.extend(cells.iter().step_by(cells.len().div_ceil(MAX_SAMPLE_COUNT).max(1)).copied());
        }
    }
    for (index, local_error) in unmatched_cells {
        let cell = &mut map.cells[index];
        let (closest, error) = (candidates.iter())
            .map(|candidate| (candidate, compute_squared_distance(candidate.hazy, cell.hazy)))
            .min_by(|first, second| first.1.total_cmp(&second.1))
            .expect("a keyframe has at least one cell");
        let weight = (local_error - error - MIN_ERROR_REDUCTION) / OCCLUSION_THRESHOLD;
        *cell = lerp_coefficients(cell, closest, weight.clamp(0.0, 1.0));
    }
}

/// Returns the index of each unmatched cell, and its squared colour distance from the closest adjacent keyframe cell.
/// Adjacent cells count as a match, because a cell's coefficients are fitted to its neighbours too.
fn find_unmatched_cells(map: &AffineMap, keyframes: [&[AffineCoefficients]; 2]) -> Vec<(usize, f32)> {
    let list_neighbours = |position: usize, length: usize| position.saturating_sub(1)..length.min(position + 2);
    let check_cell = |(index, cell): (usize, &AffineCoefficients)| {
        let compute_error = |index: usize| {
            let [earlier, later] = keyframes.map(|cells| compute_squared_distance(cells[index].hazy, cell.hazy));
            earlier.min(later)
        };
        if compute_error(index) <= MIN_ERROR_REDUCTION {
            return None;
        }
        let error = list_neighbours(index / map.width, map.height)
            .flat_map(|y| list_neighbours(index % map.width, map.width).map(move |x| y * map.width + x))
            .map(compute_error)
            .fold(f32::INFINITY, f32::min);
        (error > MIN_ERROR_REDUCTION).then_some((index, error))
    };
    map.cells.iter().enumerate().filter_map(check_cell).collect()
}

#[cfg(test)]
mod tests {
    use image::Rgb32FImage;

    use super::super::predictor::{Keyframe, interpolate_predictor};
    use super::*;
    use crate::random::Random;

    const BACKGROUND: AffineCoefficients =
        AffineCoefficients { gain: [1.5, 3.0, 3.0], offset: [-0.5, -1.6, -1.6], hazy: [0.7; 3] };
    const OBJECT: AffineCoefficients = AffineCoefficients { gain: [1.0; 3], offset: [-0.05; 3], hazy: [0.3; 3] };

    /// A keyframe with an object of 2x2 cells, which is too small to make the network run.
    fn create_keyframe(left: usize, top: usize) -> Keyframe {
        let get_cell = |x: usize, y: usize| {
            if (left..left + 2).contains(&x) && (top..top + 2).contains(&y) { OBJECT } else { BACKGROUND }
        };
        let cells = (0..64 * 36).map(|index| get_cell(index % 64, index / 64)).collect();
        let low_res = Rgb32FImage::from_fn(64, 36, |x, y| get_cell(x as usize, y as usize).hazy.into());
        Keyframe { predictor: AffineMap { width: 64, height: 36, cells }, low_res }
    }

    #[test]
    fn small_moving_object_keeps_its_correction() {
        let mut random = Random::new(&[9]);
        for _ in 0..20 {
            let [earlier, frame, later] =
                [0, 22, 44].map(|left| create_keyframe(left + random.sample_index(18), random.sample_index(35)));
            let (actual, _) = interpolate_predictor([&earlier, &later], &frame.low_res, 0.5);
            for (index, (actual, expected)) in actual.cells.iter().zip(&frame.predictor.cells).enumerate() {
                let error = compute_squared_distance(actual.compute_result(), expected.compute_result()).sqrt();
                assert!(error < 1.0 / 255.0, "cell {index}: error {error}");
            }
        }
    }
}
