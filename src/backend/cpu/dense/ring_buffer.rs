//! The storage of the bands that are live in a region.

/// A ring buffer of fixed-size slots, indexed modulo the slot count.
pub struct RingBuffer<'a, T> {
    data: &'a mut [T],
    slots: usize,
    slot_len: usize,
}

impl<'a, T> RingBuffer<'a, T> {
    pub fn new(data: &'a mut [T], slot_len: usize) -> Self {
        Self { slots: data.len() / slot_len, data, slot_len }
    }

    pub fn slot(&self, index: usize) -> &[T] {
        &self.data[index % self.slots * self.slot_len..][..self.slot_len]
    }

    /// `count` slots starting at `index`. The range must not wrap around.
    pub fn slots_mut(&mut self, index: usize, count: usize) -> &mut [T] {
        &mut self.data[index % self.slots * self.slot_len..][..count * self.slot_len]
    }
}
