//! Renders a region of an image for display.

use rayon::prelude::*;

use super::pixels::Samples;
use super::resize::SeparableFilter;
use super::{IntegerSample, Pixels, Rectangle};

impl Pixels {
    /// Fills `output` with `region` as 8-bit sRGB, composited over white, and resized to `size` by area averaging.
    pub(crate) fn render_preview(&self, region: Rectangle, size: [usize; 2], output: &mut [u8]) {
        let (filter, row_length) = (SeparableFilter::from_areas(region.size(), size), 3 * region.size()[0]);
        output.par_chunks_mut(3 * size[0]).enumerate().for_each_init(
            || (vec![0.0; row_length], Vec::new(), vec![0.0; 3 * size[0]]),
            |(row, sums, resized), (y, output)| {
                filter.compute_row::<3>(y, sums, resized, |source_y, weight, sums| {
                    self.read_opaque_span([region.start[0], region.start[1] + source_y], row);
                    sums.iter_mut().zip(&*row).for_each(|(sum, value)| *sum += weight * value.clamp(0.0, 1.0));
                });
                output.iter_mut().zip(&*resized).for_each(|(sample, &value)| *sample = u8::from_normalised(value));
            },
        );
    }

    /// Like [`Pixels::read_span`], composited over white.
    fn read_opaque_span(&self, [x, y]: [usize; 2], row: &mut [f32]) {
        self.read_span([x, y], row);
        if !self.has_alpha() {
            return;
        }
        for (index, pixel) in (y * self.width + x..).zip(row.as_chunks_mut::<3>().0) {
            let alpha_index = (index + 1) * self.channels - 1;
            let alpha = match &self.samples {
                Samples::U8(samples) => samples[alpha_index].to_normalised(),
                Samples::U16(samples) => samples[alpha_index].to_normalised(),
            };
            *pixel = pixel.map(|value| value * alpha + (1.0 - alpha));
        }
    }
}
