//! Views of channel-blocked buffers, and helpers that partition work on them.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use super::simd::ChannelVector;
use crate::graph::Shape;

/// A buffer's shape and the range of its rows that is stored.
#[derive(Clone, Copy)]
pub struct Extent {
    pub shape: Shape,
    pub first_row: usize,
    pub rows: usize,
}

impl Extent {
    pub fn full(shape: Shape) -> Self {
        Self { shape, first_row: 0, rows: shape.height }
    }

    pub fn len(self) -> usize {
        self.shape.images * self.shape.channel_block_count() * self.rows * self.shape.width
    }

    fn row_start(self, image: usize, channel_block: usize, y: usize) -> usize {
        assert!(
            image < self.shape.images
                && channel_block < self.shape.channel_block_count()
                && y.wrapping_sub(self.first_row) < self.rows
        );
        ((image * self.shape.channel_block_count() + channel_block) * self.rows + y - self.first_row) * self.shape.width
    }
}

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub data: &'a [ChannelVector],
    pub extent: Extent,
}

impl<'a> View<'a> {
    pub fn shape(&self) -> Shape {
        self.extent.shape
    }

    /// Returns an empty slice if `y` is outside the image, including a negative `y` that has wrapped around.
    pub fn row(&self, image: usize, channel_block: usize, y: usize) -> &'a [ChannelVector] {
        if y >= self.shape().height {
            return &[];
        }
        &self.data[self.extent.row_start(image, channel_block, y)..][..self.shape().width]
    }

    pub fn channel_block(&self, image: usize, channel_block: usize) -> &'a [ChannelVector] {
        &self.data[self.extent.row_start(image, channel_block, 0)..][..self.shape().area()]
    }

    /// One image of the batch.
    pub fn image(&self, image: usize) -> Self {
        let extent = Extent { shape: Shape { images: 1, ..self.shape() }, ..self.extent };
        Self { data: &self.data[image * extent.len()..][..extent.len()], extent }
    }

    /// `COUNT` rows starting at `top`.
    pub fn rows<const COUNT: usize>(
        &self,
        image: usize,
        channel_block: usize,
        top: usize,
    ) -> [&'a [ChannelVector]; COUNT] {
        std::array::from_fn(|y| self.row(image, channel_block, top.wrapping_add(y)))
    }
}

pub struct ViewMut<'a> {
    pub data: &'a mut [ChannelVector],
    pub extent: Extent,
}

impl<'a> ViewMut<'a> {
    pub fn shape(&self) -> Shape {
        self.extent.shape
    }

    pub fn as_shared(&mut self) -> SharedView<'_> {
        assert!(self.data.len() >= self.extent.len());
        SharedView { data: self.data.as_mut_ptr(), extent: self.extent, borrow: PhantomData }
    }
}

/// An output buffer that concurrent tasks write at disjoint pixels.
#[derive(Clone, Copy)]
pub struct SharedView<'a> {
    data: *mut ChannelVector,
    extent: Extent,
    borrow: PhantomData<&'a mut [ChannelVector]>,
}

// SAFETY: the only accessor is `borrow_row`, whose callers guarantee exclusive access to the pixels.
unsafe impl Sync for SharedView<'_> {}

impl<'a> SharedView<'a> {
    pub fn shape(&self) -> Shape {
        self.extent.shape
    }

    /// `columns` of row `y`, clipped to the image.
    ///
    /// # Safety
    /// No other reference to these pixels may exist while the result is live.
    pub unsafe fn borrow_row(
        &self,
        image: usize,
        channel_block: usize,
        y: usize,
        columns: Range<usize>,
    ) -> &'a mut [ChannelVector] {
        let columns = columns.start..columns.end.min(self.shape().width);
        if y >= self.shape().height || columns.is_empty() {
            return &mut [];
        }
        let start = self.extent.row_start(image, channel_block, y) + columns.start;
        // SAFETY: `row_start` checked that the row is in the extent, which `as_shared` checked against the slice.
        unsafe { std::slice::from_raw_parts_mut(self.data.add(start), columns.len()) }
    }
}

/// A grid of cells (tiles or pixels), indexed in `[image][row][column]` order.
#[derive(Clone)]
pub struct Grid {
    pub images: usize,
    pub rows: Range<usize>,
    pub columns: usize,
}

/// Adjacent cells of one row. `offset` is relative to the first cell of the requested range.
pub struct RowSegment {
    pub image: usize,
    pub row: usize,
    pub columns: Range<usize>,
    pub offset: usize,
}

impl Grid {
    /// The grid of `size` x `size` cells that covers `rows` of `shape`.
    pub fn new(shape: Shape, rows: Range<usize>, size: usize) -> Self {
        Self {
            images: shape.images,
            rows: rows.start / size..rows.end.div_ceil(size),
            columns: shape.width.div_ceil(size),
        }
    }

    pub fn cell_count(&self) -> usize {
        self.images * self.rows.len() * self.columns
    }

    pub fn iter_row_segments(&self, cells: Range<usize>) -> impl Iterator<Item = RowSegment> {
        (cells.start / self.columns..cells.end.div_ceil(self.columns)).map(move |row_index| {
            let row_start = row_index * self.columns;
            let columns = cells.start.saturating_sub(row_start)..self.columns.min(cells.end - row_start);
            let offset = row_start + columns.start - cells.start;
            RowSegment {
                image: row_index / self.rows.len(),
                row: self.rows.start + row_index % self.rows.len(),
                columns,
                offset,
            }
        })
    }
}

/// Part `index` of `0..len`, partitioned into `parts` ranges whose lengths differ by at most one.
pub fn partition_range(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

/// Splits `range` evenly into subranges of at most `max_len` elements.
pub fn split_range(range: Range<usize>, max_len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let parts = range.len().div_ceil(max_len);
    (0..parts).map(move |index| {
        let part = partition_range(range.len(), parts, index);
        range.start + part.start..range.start + part.end
    })
}

/// Calls `work` with slices of the thread-local scratch buffer, which have the given `lengths` and unspecified
/// contents. `work` must not start parallel work, which could run another task on this thread.
pub fn with_scratch<const PARTS: usize, T>(
    lengths: [usize; PARTS],
    work: impl FnOnce([&mut [ChannelVector]; PARTS]) -> T,
) -> T {
    thread_local!(static SCRATCH: RefCell<Vec<ChannelVector>> = const { RefCell::new(Vec::new()) });
    SCRATCH.with_borrow_mut(|scratch| {
        let total_len = lengths.iter().sum();
        if scratch.len() < total_len {
            scratch.resize(total_len, ChannelVector::ZERO);
        }
        let mut rest = &mut scratch[..];
        work(lengths.map(|length| rest.split_off_mut(..length).expect("`scratch` holds the sum of `lengths`")))
    })
}
