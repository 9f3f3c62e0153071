//! An open topic whatever its event type, and the places in it where reading can start.

use std::sync::Arc;
use std::time::SystemTime;

use crossbeam::utils::CachePadded;

use crate::store::{Log, Position, Result, TopicError};
use crate::sync::atomic::AtomicU64;
use crate::sync::next_id;

/// Where a consumer starts. A group that has a commit resumes there instead.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Start {
    /// After everything published so far.
    #[default]
    Latest,
    /// At the oldest record kept.
    Earliest,
    /// At this record, and in every other partition at the latest.
    At(Position),
    /// At the first record published at or after this time.
    Time(SystemTime),
}

/// What all handles on one topic share.
pub(super) struct Entry {
    /// Tells it from an earlier topic of the same name.
    pub(super) id: u64,
    pub(super) name: Arc<str>,
    pub(super) partitions: u32,
    pub(super) log: Arc<dyn Log>,
    pub(super) publishing: CachePadded<Publishing>,
}

#[derive(Default)]
pub(super) struct Publishing {
    /// Counts keyless records, for the round robin.
    pub(super) turn: AtomicU64,
    /// Appends to a store of bytes, which shutdown must wait for.
    pub(super) under_way: AtomicU64,
}

impl Entry {
    pub(super) fn new(name: Arc<str>, log: Arc<dyn Log>) -> Self {
        Self {
            id: next_id(),
            name,
            partitions: log.partitions(),
            log,
            publishing: CachePadded::default(),
        }
    }

    pub(super) fn ends(&self) -> Result<Vec<u64>> {
        Ok(self.log.bounds()?.iter().map(|kept| kept.end).collect())
    }

    #[inline]
    pub(super) fn check_partition(&self, partition: u32) -> Result<()> {
        let partitions = self.partitions;
        if partition >= partitions {
            return Err(TopicError::PartitionOutOfRange {
                partition,
                partitions,
            });
        }
        Ok(())
    }

    /// The offset in each partition that `start` means now.
    pub(super) fn resolve(&self, start: Start) -> Result<Vec<u64>> {
        match start {
            Start::Latest => self.ends(),
            Start::Earliest => Ok(self.log.bounds()?.iter().map(|kept| kept.start).collect()),
            Start::Time(time) => self.log.offsets_at(time.into()),
            Start::At(position) => {
                self.check_partition(position.partition)?;
                let mut offsets = self.ends()?;
                let end = offsets[position.partition as usize];
                if position.offset > end {
                    return Err(TopicError::OffsetOutOfRange { position, end });
                }
                offsets[position.partition as usize] = position.offset;
                Ok(offsets)
            }
        }
    }
}
