//! Applies an affine map to Y'CbCr planes. A gain for each of R', G' and B' is a 3x3 matrix in Y'CbCr.

use super::picture::FrameCorrection;
use crate::infer::upsample::{AffineMap, BilinearUpsampler, ToneCurve, add_clamped, compute_change};
use crate::media::video::{Frame, RowGroup};

/// One plane's gain, offset and low-resolution input, then the weights of the next two planes in cyclic order.
type PlaneCoefficients = [[f32; 1]; 5];

pub(super) fn correct_frame(frame: &mut Frame, correction: &FrameCorrection, strength: f32) {
    let FrameCorrection { map, content, wraps, brightness_curve, .. } = correction;
    let (planes, mut plane_cells) = (frame.compute_planes(*content), convert_to_planes(map, frame));
    brightness_curve.inspect(|&curve| scale_chroma(&mut plane_cells, curve, strength));
    // Returns a function that edits row `y` of a plane, given the unedited values of the next two planes at its samples.
    let create_plane_editor = |index: usize| {
        let (plane, content) = (planes[index], planes[index].content);
        let mut upsampler = BilinearUpsampler::new(&plane_cells[index], map.width, content.size(), *wraps);
        let (quantisation_step, valid_range) = (plane.quantisation_step(), plane.valid_range());
        let edit = move |sample, [gain, offset, hazy, weights @ ..]: [f32; 5], others: [f32; 2]| {
            let offset = offset + weights[0] * others[0] + weights[1] * others[1];
            add_clamped(sample, strength * compute_change(sample, gain, offset, hazy, quantisation_step), valid_range)
        };
        move |y: usize, row: &mut [f32], other_rows: [&[f32]; 2]| {
            if content.rows().contains(&y) {
                let other_rows = other_rows.map(|row| &row[content.columns()]);
                upsampler.edit_row(y - content.start[1], &mut row[content.columns()], other_rows, edit);
                if let (0, Some(curve)) = (index, brightness_curve) {
                    row[content.columns()].iter_mut().for_each(|luma| *luma = curve.apply(*luma));
                }
            }
        }
    };
    frame.edit_rows(|| {
        let [mut edit_luma, mut edit_cb, mut edit_cr] = [0, 1, 2].map(create_plane_editor);
        let (mut upsampled, mut mean_luma, mut original_cb) = (<[_; 2]>::default(), Vec::new(), Vec::new());
        move |group: &mut RowGroup| {
            group.upsample_chroma(&mut upsampled);
            group.downsample_to_chroma(&group.luma, &mut mean_luma);
            for (y, row) in (group.luma_y..).zip(group.luma.chunks_mut(group.luma_width)) {
                edit_luma(y, row, [&upsampled[0], &upsampled[1]]);
            }
            let [cb, cr] = &mut group.chroma;
            original_cb.clone_from(cb);
            edit_cb(group.chroma_y, cb, [cr, &mean_luma]);
            edit_cr(group.chroma_y, cr, [&mean_luma, &original_cb]);
        }
    });
}

/// Multiplies the chroma results by the slope of `curve` at each cell's luma. To first order, that and the curve on
/// luma equal the curve on R', G' and B'.
fn scale_chroma([luma, cb, cr]: &mut [Vec<PlaneCoefficients>; 3], curve: ToneCurve, strength: f32) {
    for ((&[[gain], [offset], [hazy], [cb_weight], [cr_weight]], cb), cr) in luma.iter().zip(cb).zip(cr) {
        let change = (gain - 1.0) * hazy + offset + cb_weight * cb[2][0] + cr_weight * cr[2][0];
        let slope = curve.compute_slope(hazy + strength * change);
        for [[gain], [offset], _, [first_weight], [second_weight]] in [cb, cr] {
            *gain = 1.0 + slope * (*gain - 1.0) + (slope - 1.0) / strength;
            [offset, first_weight, second_weight].into_iter().for_each(|coefficient| *coefficient *= slope);
        }
    }
}

/// Returns the cells of `map` for each plane of `frame`.
fn convert_to_planes(map: &AffineMap, frame: &Frame) -> [Vec<PlaneCoefficients>; 3] {
    let matrix = frame.matrix();
    let basis = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]].map(|ycbcr| matrix.to_rgb(ycbcr));
    let mut planes = [(); 3].map(|()| Vec::with_capacity(map.cells.len()));
    for cell in &map.cells {
        let columns = basis.map(|rgb| matrix.to_ycbcr(std::array::from_fn(|c| cell.gain[c] * rgb[c])));
        let (offset, hazy) = (matrix.to_ycbcr(cell.offset), matrix.to_ycbcr(cell.hazy));
        for (index, plane) in planes.iter_mut().enumerate() {
            let [gain, first_weight, second_weight] = [0, 1, 2].map(|step| columns[(index + step) % 3][index]);
            plane.push([[gain], [offset[index]], [hazy[index]], [first_weight], [second_weight]]);
        }
    }
    planes
}
