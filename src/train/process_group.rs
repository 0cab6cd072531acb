//! The collective operations that data-parallel training needs, and each rank's part of a batch.

use std::ops::Range;

use crate::Result;
use crate::backend::{Device, ExternalBuffer};

/// A process's position among the processes of a run.
#[derive(Clone, Copy, Debug)]
pub struct Topology {
    pub rank: usize,
    pub world_size: usize,
    /// The index among the processes on this machine.
    pub local_rank: usize,
    pub local_world_size: usize,
}

/// Implemented over `torch.distributed` by the Python package. Every rank makes the same calls in the same order.
pub trait ProcessGroup {
    fn get_topology(&self) -> Topology;
    /// Whether `all_reduce` can sum a buffer in GPU memory.
    fn supports_cuda(&self) -> bool;
    /// Returns the `message` of rank 0.
    fn broadcast(&self, message: &[u8]) -> Result<Vec<u8>>;
    /// Returns the `message` of each rank.
    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>>;
    /// Allocates the buffer that `all_reduce` sums, on `device`. It stays valid until the group is dropped or the next
    /// call of this method.
    fn allocate_buffer(&self, device: &Device, element_count: usize) -> Result<ExternalBuffer>;
    /// Replaces the buffer and `scalars` with their sums over all ranks. Every rank receives the same bits.
    fn all_reduce(&self, scalars: &mut [f32]) -> Result<()>;
}

/// The images of a global batch that one rank computes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shard {
    pub images: Range<usize>,
    /// The factor on the shard's mean loss in the batch's mean loss.
    pub weight: f32,
}

impl Topology {
    pub const SINGLE_PROCESS: Self = Self { rank: 0, world_size: 1, local_rank: 0, local_world_size: 1 };

    /// Lower ranks get the remainder of an uneven division. A rank with no image computes the first with weight 0, so
    /// that it runs the same update as the others.
    pub(super) fn get_shard(self, batch_size: usize) -> Shard {
        let get_start = |rank: usize| rank * (batch_size / self.world_size) + rank.min(batch_size % self.world_size);
        let images = get_start(self.rank)..get_start(self.rank + 1);
        Shard { weight: images.len() as f32 / batch_size as f32, images: if images.is_empty() { 0..1 } else { images } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weighted_shards_partition_the_batch_evenly() {
        for (world_size, batch_size) in (1..=17).flat_map(|world_size| (1..=40).map(move |size| (world_size, size))) {
            let get_shard = |rank| Topology { rank, world_size, ..Topology::SINGLE_PROCESS }.get_shard(batch_size);
            let shards = Vec::from_iter((0..world_size).map(get_shard));
            let weighted = shards.iter().filter(|shard| shard.weight > 0.0);
            assert!(weighted.flat_map(|shard| shard.images.clone()).eq(0..batch_size), "{shards:?}");
            assert!((shards.iter().map(|shard| shard.weight).sum::<f32>() - 1.0).abs() < 1e-6, "{shards:?}");
            let max_len = batch_size.div_ceil(world_size);
            assert!(shards[0].images.len() == max_len && shards[0].weight > 0.0, "{shards:?}");
            assert!(shards.iter().all(|shard| (max_len.max(2) - 1..=max_len).contains(&shard.images.len())));
        }
    }
}
