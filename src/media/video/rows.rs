//! Row-wise access to a frame's planes as floats: luma in [0, 1], chroma in [-0.5, 0.5].

use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

use super::frame::Plane;
use crate::media::sample::{IntegerSample, PIXELS_PER_TASK};

/// One row of each chroma plane, and the luma rows that it covers.
pub(crate) struct RowGroup {
    /// The index of the chroma row.
    pub chroma_y: usize,
    /// The index of the first luma row.
    pub luma_y: usize,
    pub luma_width: usize,
    /// Whole rows. The last group of a frame of odd height has only one.
    pub luma: Vec<f32>,
    /// Cb and Cr.
    pub chroma: [Vec<f32>; 2],
    /// The number of luma columns that a chroma sample covers: 1, 2 or 4.
    column_factor: usize,
}

impl RowGroup {
    /// Sets `rows` to Cb and Cr at luma resolution, by repeating each sample.
    pub fn upsample_chroma(&self, rows: &mut [Vec<f32>; 2]) {
        #[inline(always)]
        fn repeat_samples<const FACTOR: usize>(chroma: &[f32], row: &mut [f32]) {
            for (samples, &value) in row.as_chunks_mut().0.iter_mut().zip(chroma) {
                *samples = [value; FACTOR];
            }
        }
        for (row, chroma) in rows.iter_mut().zip(&self.chroma) {
            row.resize(self.column_factor * chroma.len(), 0.0);
            dispatch!(Level::new(), _ => match self.column_factor {
                1 => repeat_samples::<1>(chroma, row),
                2 => repeat_samples::<2>(chroma, row),
                _ => repeat_samples::<4>(chroma, row),
            });
        }
    }

    /// Sets `means` to the mean of `values`, which has the layout of `self.luma`, over each chroma sample.
    pub fn downsample_to_chroma(&self, values: &[f32], means: &mut Vec<f32>) {
        #[inline(always)]
        fn average_blocks<const FACTOR: usize>(top: &[f32], bottom: &[f32], means: &mut [f32]) {
            let ((top, top_rest), (bottom, bottom_rest)) = (top.as_chunks::<FACTOR>(), bottom.as_chunks::<FACTOR>());
            for ((mean, top), bottom) in means.iter_mut().zip(top).zip(bottom) {
                *mean = (top.iter().sum::<f32>() + bottom.iter().sum::<f32>()) * (0.5 / FACTOR as f32);
            }
            // The last chroma sample of an odd width covers fewer columns.
            if let Some(mean) = means.get_mut(top.len()) {
                *mean = top_rest.iter().chain(bottom_rest).sum::<f32>() / (2 * top_rest.len()) as f32;
            }
        }
        let (top, bottom) = (&values[..self.luma_width], &values[values.len() - self.luma_width..]);
        means.resize(self.chroma[0].len(), 0.0);
        dispatch!(Level::new(), _ => match self.column_factor {
            1 => average_blocks::<1>(top, bottom, means),
            2 => average_blocks::<2>(top, bottom, means),
            _ => average_blocks::<4>(top, bottom, means),
        });
    }
}

#[inline(always)]
fn unpack_samples<S: IntegerSample>(plane: Plane, samples: &[S], values: &mut [f32]) {
    let quantisation_step = plane.quantisation_step();
    for (value, &sample) in values.iter_mut().zip(samples) {
        *value = (sample.into() - plane.zero_code) * quantisation_step;
    }
}

#[inline(always)]
fn pack_samples<S: IntegerSample>(plane: Plane, values: &[f32], samples: &mut [S]) {
    for (sample, value) in samples.iter_mut().zip(values) {
        *sample = S::from_code(value * plane.code_range + plane.zero_code, plane.max_code);
    }
}

/// Edits the row groups of a frame's `samples` in parallel, and stores the first `edited_plane_count` planes.
pub(super) fn edit_row_groups<S: IntegerSample, E: FnMut(&mut RowGroup)>(
    planes: [Plane; 3],
    edited_plane_count: usize,
    samples: &mut [S],
    create_editor: impl Fn() -> E + Sync,
) {
    let [luma, cb, cr] = samples.get_disjoint_mut(planes.map(|plane| plane.sample_range())).expect("disjoint planes");
    let ([column_factor, row_factor], luma_width, chroma_width) =
        (planes[1].subsampling, planes[0].width, planes[1].width);
    let groups = luma.par_chunks_mut(row_factor * luma_width);
    let groups = groups.zip(cb.par_chunks_mut(chroma_width)).zip(cr.par_chunks_mut(chroma_width)).enumerate();
    let create_group =
        || RowGroup { chroma_y: 0, luma_y: 0, luma_width, luma: Vec::new(), chroma: Default::default(), column_factor };
    // Each task fills its editor's caches anew, so tasks are larger than a photo's.
    groups.with_min_len((4 * PIXELS_PER_TASK).div_ceil(row_factor * luma_width)).for_each_init(
        || (create_editor(), create_group(), Level::new()),
        |(edit, group, level), (chroma_y, ((luma, cb), cr))| {
            let (stored, [group_cb, group_cr]) = ([luma, cb, cr], &mut group.chroma);
            for ((plane, samples), values) in planes.into_iter().zip(&stored).zip([&mut group.luma, group_cb, group_cr])
            {
                values.resize(samples.len(), 0.0);
                dispatch!(*level, _ => unpack_samples::<S>(plane, samples, values));
            }
            (group.chroma_y, group.luma_y) = (chroma_y, row_factor * chroma_y);
            edit(group);
            let edited = [&group.luma, &group.chroma[0], &group.chroma[1]];
            for ((plane, samples), values) in planes.into_iter().zip(stored).zip(edited).take(edited_plane_count) {
                dispatch!(*level, _ => pack_samples::<S>(plane, values, samples));
            }
        },
    );
}
