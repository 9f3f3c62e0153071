//! A topic's log with its event type, on either kind of store. It does not own the broker.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crossbeam::utils::CachePadded;

use super::activity::Activity;
use super::coded::Coded;
use crate::event::Event;
use crate::store::memory::MemoryLog;
use crate::store::{Batch, Join, Log, Outgoing, Position, Result, Session, Timestamp, TopicError};
use crate::sync::atomic::AtomicU64;
use crate::sync::next_id;
use crate::wait::{self, Listener};

/// How often a waiting publisher sees whether retention has made room.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// Where a consumer starts. A group that has a commit resumes there instead.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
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

pub(super) struct TypedLog<E> {
    pub(super) entry: Arc<Entry>,
    pub(super) activity: Arc<Activity>,
    pub(super) backend: Backend<E>,
}

pub(super) enum Backend<E> {
    Memory(Arc<MemoryLog<E>>),
    Bytes(Coded<E>),
}

impl<E> Clone for TypedLog<E> {
    fn clone(&self) -> Self {
        Self {
            entry: self.entry.clone(),
            activity: self.activity.clone(),
            backend: match &self.backend {
                Backend::Memory(log) => Backend::Memory(log.clone()),
                Backend::Bytes(coded) => Backend::Bytes(coded.clone()),
            },
        }
    }
}

impl<E: Event> TypedLog<E> {
    /// Appends the entries that have no offset yet, without waiting for room.
    pub(super) fn append(&self, entries: &mut [Outgoing<E>]) -> Result<()> {
        self.append_over(entries, 0)
    }

    /// As `append`, with the cap on unread records raised by `headroom`.
    pub(super) fn append_over(&self, entries: &mut [Outgoing<E>], headroom: u64) -> Result<()> {
        // A full partition refuses before its gate is asked.
        self.activity.check_open()?;
        let unsent =
            |entries: &[Outgoing<E>]| entries.iter().filter(|e| e.offset.is_none()).count();
        let offered = unsent(entries);
        self.activity.publishing(offered, || {
            let (time, stored) = (Timestamp::now(), entries.len() - offered);
            let appended = match &self.backend {
                Backend::Memory(log) => log.append(&mut entries[stored..], time, headroom, || {
                    self.activity.check_open()
                }),
                Backend::Bytes(coded) => {
                    let admitted = self.activity.admit(&self.entry);
                    admitted.and_then(|_under_way| coded.append(entries, time, headroom))
                }
            };
            (offered - unsent(entries), appended)
        })
    }

    /// Ready when an append that was refused as `Full` is worth trying again.
    pub(super) async fn room(&self, partition: u32) {
        let closing = Listener::new(&self.activity.changed);
        if self.activity.check_open().is_ok() {
            let room = poll_fn(|cx| self.entry.log.poll_room(partition, cx.waker()));
            let look_again = self.entry.log.makes_room_itself().then_some(LOOK_AGAIN);
            let room = wait::until(look_again.and_then(wait::deadline), room);
            wait::unless(closing, room).await;
        }
    }

    pub(super) fn join(&self, join: Join<'_>) -> Result<Box<dyn Session<Batch<E>>>> {
        match &self.backend {
            Backend::Memory(log) => log.clone().session(join),
            Backend::Bytes(coded) => coded.join(&self.entry.name, join),
        }
    }

    pub(super) fn codec(&self) -> Option<&Arc<dyn super::Codec<E>>> {
        match &self.backend {
            Backend::Memory(_) => None,
            Backend::Bytes(coded) => Some(&coded.codec),
        }
    }
}
