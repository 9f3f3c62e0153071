//! An offset for each partition of a topic that may gain partitions.

use std::ops::Index;
use std::sync::OnceLock;

use crate::runtime::sync::atomic::AtomicU64;

/// Indexed by partition, with no lock. A partition that it was not made with starts at 0.
pub(crate) struct PartitionOffsets {
    first: Box<[AtomicU64]>,
    /// Twice as many as `first`, for the partitions that follow.
    added: OnceLock<Box<Self>>,
}

impl FromIterator<u64> for PartitionOffsets {
    fn from_iter<I: IntoIterator<Item = u64>>(offsets: I) -> Self {
        Self {
            first: offsets.into_iter().map(AtomicU64::new).collect(),
            added: OnceLock::new(),
        }
    }
}

impl PartitionOffsets {
    #[cold]
    fn added(&self, index: usize) -> &AtomicU64 {
        let zeros = std::iter::repeat_n(0, 2 * self.first.len().max(1));
        &self.added.get_or_init(|| Box::new(zeros.collect()))[index]
    }
}

impl Index<usize> for PartitionOffsets {
    type Output = AtomicU64;

    #[inline]
    fn index(&self, partition: usize) -> &AtomicU64 {
        let known = self.first.get(partition);
        known.unwrap_or_else(|| self.added(partition - self.first.len()))
    }
}
