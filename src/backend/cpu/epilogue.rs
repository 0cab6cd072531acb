//! The elementwise epilogue, applied to each output row while it is in cache: scaling, accumulation and ReLU mask.

use fearless_simd::Level;
use rayon::prelude::*;

use super::simd::{ChannelVector, ElementwiseOp};
use super::view::{View, ViewMut};

/// `row = if mask > 0 { gains * row + addend.1 * addend.0 } else { 0 }`, with one gain vector per channel block.
#[derive(Default)]
pub struct RowEpilogue<'a> {
    pub gains: Option<Vec<ChannelVector>>,
    pub addend: Option<(View<'a>, Option<Vec<ChannelVector>>)>,
    pub mask: Option<View<'a>>,
}

/// The coordinates of a row's first pixel.
#[derive(Clone, Copy)]
pub struct PixelCoordinates {
    pub image: usize,
    pub channel_block: usize,
    pub y: usize,
    pub x: usize,
}

impl<'a> RowEpilogue<'a> {
    fn bind_row(&self, PixelCoordinates { image, channel_block, y, x }: PixelCoordinates) -> ElementwiseOp<'a> {
        let gain = |gains: &Option<Vec<ChannelVector>>| {
            gains.as_ref().map_or(ChannelVector::ONE, |gains| gains[channel_block])
        };
        ElementwiseOp {
            source: None,
            gain: gain(&self.gains),
            addend: self.addend.as_ref().map(|(view, gains)| (&view.row(image, channel_block, y)[x..], gain(gains))),
            mask: self.mask.map(|view| &view.row(image, channel_block, y)[x..]),
        }
    }

    pub fn apply(&self, level: Level, coordinates: PixelCoordinates, row: &mut [ChannelVector]) {
        if !row.is_empty() && (self.gains.is_some() || self.addend.is_some() || self.mask.is_some()) {
            self.bind_row(coordinates).run(level, row);
        }
    }

    /// Applies the epilogue as a standalone kernel, from `input` to `output`.
    pub fn map(&self, level: Level, input: View, output: ViewMut) {
        for_each_row(output, |coordinates, row| {
            ElementwiseOp {
                source: Some(input.row(coordinates.image, coordinates.channel_block, coordinates.y)),
                ..self.bind_row(coordinates)
            }
            .run(level, row);
        });
    }
}

/// Pixels per task of a memory-bound kernel.
pub const PIXELS_PER_TASK: usize = 2048;

pub fn for_each_row(output: ViewMut, work: impl Fn(PixelCoordinates, &mut [ChannelVector]) + Sync) {
    for_each_row_dyn(output, &work);
}

/// It is not generic, so that Rayon's iterators are compiled once.
fn for_each_row_dyn(output: ViewMut, work: &(dyn Fn(PixelCoordinates, &mut [ChannelVector]) + Sync)) {
    let shape = output.shape();
    output.data.par_chunks_mut(shape.width).enumerate().with_min_len(PIXELS_PER_TASK.div_ceil(shape.width)).for_each(
        |(row_index, row)| {
            let (channel_block, y) = (row_index / shape.height, row_index % shape.height);
            work(
                PixelCoordinates {
                    image: channel_block / shape.channel_block_count(),
                    channel_block: channel_block % shape.channel_block_count(),
                    y,
                    x: 0,
                },
                row,
            );
        },
    );
}
