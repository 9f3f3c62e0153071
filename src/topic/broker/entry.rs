//! An open topic whatever its event type, and the places in it where reading can start.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use crossbeam::utils::CachePadded;

use super::state::FollowUps;
use crate::runtime::sync::atomic::AtomicU64;
use crate::runtime::sync::{Mutex, next_id};
use crate::runtime::time::SystemTime;
use crate::store::{Log, Position, Result, TopicError};
use crate::topic::publish::waitlist::Waitlists;
use crate::topic::spans::PublisherSpans;
use crate::topic::{Lag, names};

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
pub(crate) struct Entry {
    /// Tells it from an earlier topic of the same name.
    pub(crate) id: u64,
    pub(crate) name: Arc<str>,
    /// `None` if the count can change. Otherwise it saves each publish a call to the log.
    fixed_partitions: Option<u32>,
    pub(crate) log: Arc<dyn Log>,
    pub(crate) publishing: CachePadded<Publishing>,
    pub(crate) waitlists: Waitlists,
    pub(crate) spans: PublisherSpans,
    /// The groups that have had a member in this broker.
    pub(crate) joined_groups: Mutex<BTreeSet<String>>,
}

#[derive(Default)]
pub(crate) struct Publishing {
    /// Counts keyless records, for the round robin.
    pub(crate) turn: AtomicU64,
    /// Appends to a store of bytes, which shutdown must wait for.
    pub(crate) under_way: AtomicU64,
    /// Records that handlers publish to this topic.
    pub(crate) follow_ups: FollowUps,
}

impl Entry {
    pub(crate) fn new(name: Arc<str>, log: Arc<dyn Log>) -> Self {
        Self {
            id: next_id(),
            name,
            fixed_partitions: (!log.can_gain_partitions()).then(|| log.partitions()),
            log,
            publishing: CachePadded::default(),
            waitlists: Waitlists::default(),
            spans: PublisherSpans::default(),
            joined_groups: Mutex::default(),
        }
    }

    #[inline]
    pub(crate) fn partitions(&self) -> u32 {
        self.fixed_partitions
            .unwrap_or_else(|| self.log.partitions())
    }

    pub(crate) fn ends(&self) -> Result<Vec<u64>> {
        Ok(self.log.bounds()?.iter().map(|kept| kept.end).collect())
    }

    #[inline]
    pub(crate) fn check_partition(&self, partition: u32) -> Result<()> {
        if partition < self.partitions() {
            return Ok(());
        }
        self.log.refresh(None)?;
        let partitions = self.partitions();
        if partition >= partitions {
            return Err(TopicError::PartitionOutOfRange {
                partition,
                partitions,
            });
        }
        Ok(())
    }

    pub(crate) fn lag(&self, group: &str) -> Result<Vec<Lag>> {
        let commits = self.committed(group)?;
        let lag = |(partition, (kept, committed)): (u32, (Range<u64>, Option<u64>))| {
            let committed = committed.unwrap_or(kept.start);
            Lag {
                partition,
                committed,
                end: kept.end,
                records: kept.end.saturating_sub(committed.max(kept.start)),
            }
        };
        let commits = commits.into_iter().chain(std::iter::repeat(None));
        let partitions = self.log.bounds()?.into_iter().zip(commits);
        Ok((0..).zip(partitions).map(lag).collect())
    }

    /// Where a group that exists resumes.
    pub(crate) fn committed(&self, group: &str) -> Result<Vec<Option<u64>>> {
        names::check(group)?;
        let commits = self.log.committed(group)?;
        if commits.iter().all(Option::is_none) {
            let (topic, group) = (self.name.to_string(), group.to_owned());
            return Err(TopicError::UnknownGroup { topic, group });
        }
        Ok(commits)
    }

    /// The offset in each partition that `start` means now.
    pub(crate) fn resolve(&self, start: Start) -> Result<Vec<u64>> {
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
