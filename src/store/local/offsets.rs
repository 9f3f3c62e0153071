use std::sync::Arc;

use crate::runtime::sync::atomic::AtomicU64;

/// An offset for each partition, which others may read without a lock.
pub(super) type Offsets = Arc<[AtomicU64]>;

pub(super) fn shared_offsets(offsets: &[u64]) -> Offsets {
    offsets.iter().copied().map(AtomicU64::new).collect()
}
