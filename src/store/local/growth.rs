//! Finding a partition that has grown without looking at every idle one.
//!
//! Partitions are counted in blocks, and each append raises its block's version. A session that has
//! found nothing in a block skips it until that version changes.

use crate::runtime::sync::atomic::AtomicU64;
use crate::runtime::sync::atomic::Ordering::{Acquire, Release};

/// Near the square root of the most partitions, which makes the search shortest.
const BLOCK: u32 = 64;

pub(super) struct Growth {
    partitions: u32,
    /// Empty for a topic of one block, whose publishers then count nothing.
    versions: Box<[AtomicU64]>,
}

/// For each block, the version at which one session found nothing to read in it.
pub(super) struct IdleBlocks(Box<[Option<u64>]>);

impl IdleBlocks {
    /// The session's place in this partition has changed, other than by reading.
    pub(super) fn forget(&mut self, partition: u32) {
        if let Some(idle) = self.0.get_mut((partition / BLOCK) as usize) {
            *idle = None;
        }
    }

    pub(super) fn forget_all(&mut self) {
        self.0.fill(None);
    }
}

impl Growth {
    pub(super) fn new(partitions: u32) -> Self {
        let blocks = Some(partitions.div_ceil(BLOCK)).filter(|&blocks| blocks > 1);
        let versions = (0..blocks.unwrap_or(0)).map(|_| AtomicU64::new(0));
        Self {
            partitions,
            versions: versions.collect(),
        }
    }

    pub(super) fn idle_blocks(&self) -> IdleBlocks {
        IdleBlocks(vec![None; self.versions.len()].into())
    }

    /// Call it after the partition's end has moved, and before waking its readers.
    #[inline]
    pub(super) fn note(&self, partition: u32) {
        if let Some(version) = self.versions.get((partition / BLOCK) as usize) {
            // Release: a session that sees this version also sees the new end.
            version.fetch_add(1, Release);
        }
    }

    /// What `unread` finds in the first partition that has something, going round from `first`.
    pub(super) fn find<T>(
        &self,
        idle: &mut IdleBlocks,
        first: u32,
        unread: impl Fn(u32) -> Option<T>,
    ) -> Option<T> {
        if self.versions.is_empty() {
            return (first..self.partitions).chain(0..first).find_map(unread);
        }
        let end_of = |block: u32| self.partitions.min((block + 1) * BLOCK);
        let (own, blocks) = (first / BLOCK, self.versions.len() as u32);
        (first..end_of(own)).find_map(&unread).or_else(|| {
            (own + 1..blocks).chain(0..=own).find_map(|block| {
                let version = Some(self.versions[block as usize].load(Acquire));
                let idle = &mut idle.0[block as usize];
                if *idle == version {
                    return None;
                }
                let found = (block * BLOCK..end_of(block)).find_map(&unread);
                *idle = version.filter(|_| found.is_none());
                found
            })
        })
    }
}
