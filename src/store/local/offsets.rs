//! How far a reader has got.

use crate::runtime::sync::atomic::AtomicU64;

/// A group's commits, or the place of a reader that has no group: an offset for each partition.
pub(super) struct Offsets {
    /// Others may read these without a lock.
    pub(super) next: Box<[AtomicU64]>,
    /// What the backlog last saw of `next`. It writes each under that partition's lock.
    pub(super) counted: Box<[AtomicU64]>,
}

impl Offsets {
    pub(super) fn new(offsets: &[u64]) -> Self {
        let copy = || offsets.iter().copied().map(AtomicU64::new).collect();
        Self {
            next: copy(),
            counted: copy(),
        }
    }
}
