//! Memory that another framework owns, such as a PyTorch tensor.

use crate::{Error, Result};

/// A range of host memory for the CPU back end, or of device memory for the CUDA back end.
///
/// A copy from or to it waits for the work that is enqueued on `stream`, and has completed when its call returns.
#[derive(Clone, Copy, Debug)]
pub struct ExternalBuffer {
    pub(super) address: u64,
    pub(super) bytes: usize,
    /// A `CUstream` of the GPU's primary context, where 0 is the default stream. The CPU ignores it.
    pub(super) stream: u64,
}

impl ExternalBuffer {
    /// A buffer of `element_count` fp32 values.
    ///
    /// # Safety
    /// During each call that receives the buffer, `address` must point to that many aligned values on the receiver's
    /// device, and `stream` must be alive. Only work that is already enqueued on `stream` may write a source, or access a
    /// destination.
    pub unsafe fn new(address: u64, element_count: usize, stream: u64) -> Self {
        Self { address, bytes: element_count * size_of::<f32>(), stream }
    }

    pub fn get_element_count(self) -> usize {
        self.bytes / size_of::<f32>()
    }

    pub(super) fn check_byte_count(self, expected: usize) -> Result<()> {
        if self.bytes != expected {
            return Err(Error::Usage(format!("the external buffer has {} bytes, expected {expected}", self.bytes)));
        }
        Ok(())
    }

    /// Calls `read` with the values of a source that was passed to the CPU back end.
    pub(super) fn read_host_values<T>(self, read: impl FnOnce(&[f32]) -> T) -> T {
        if self.bytes == 0 {
            return read(&[]);
        }
        // SAFETY: guaranteed by the caller of `new`, since the receiver's device is the host.
        read(unsafe { std::slice::from_raw_parts(self.address as *const f32, self.get_element_count()) })
    }

    /// Copies `values` to a destination of the same length that was passed to the CPU back end.
    pub(super) fn write_host_values(self, values: &[f32]) {
        assert_eq!(values.len(), self.get_element_count());
        if self.bytes > 0 {
            // SAFETY: as above, and the lengths are equal.
            unsafe { (self.address as *mut f32).copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        }
    }
}
