//! A request's body in memory.

use std::collections::VecDeque;
use std::io::Read;

use tokio::sync::SemaphorePermit;

/// Reading frees the chunks, so a decoder's copy of the file does not double its memory.
pub(super) struct Upload {
    chunks: VecDeque<VecDeque<u8>>,
    length: u64,
    _permit: SemaphorePermit<'static>,
    pub overflow_permit: Option<SemaphorePermit<'static>>,
}

impl Upload {
    const CHUNK_BYTES: usize = 1 << 20;

    /// `permit` is held until the upload is dropped.
    pub fn new(permit: SemaphorePermit<'static>) -> Self {
        Self { chunks: VecDeque::new(), length: 0, _permit: permit, overflow_permit: None }
    }

    /// The number of bytes appended, including those already read.
    pub fn get_length(&self) -> u64 {
        self.length
    }

    /// Copies `data`, since a small frame would otherwise keep a whole read buffer of its connection allocated.
    pub fn append(&mut self, data: &[u8]) {
        self.length += data.len() as u64;
        match self.chunks.back_mut() {
            Some(chunk) if chunk.len() + data.len() <= Self::CHUNK_BYTES => chunk.extend(data),
            Some(_) => {
                let mut chunk = VecDeque::with_capacity(Self::CHUNK_BYTES);
                chunk.extend(data);
                self.chunks.push_back(chunk);
            }
            None => self.chunks.push_back(data.to_vec().into()),
        }
    }

    /// Returns up to `length` leading bytes, without consuming them.
    pub fn peek_prefix(&self, length: usize) -> Vec<u8> {
        self.chunks.iter().flatten().take(length).copied().collect()
    }
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        while self.chunks.pop_front_if(|chunk| chunk.is_empty()).is_some() {}
        self.chunks.front_mut().map_or(Ok(0), |chunk| chunk.read(buffer))
    }
}
