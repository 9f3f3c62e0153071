//! The private contract between topics and the stores that keep them.
//!
//! A store keeps partitioned logs and the offsets of groups. Names, partitioning, codecs, size
//! limits, retries and dead letters sit above it, so a store may trust its arguments. No call waits
//! for a record or for room, and a call that does I/O ends within the store's configured timeout.
//!
//! A failure that may pass, such as a network's or a lack of file descriptors, is
//! [`TopicError::Unavailable`], and the caller may try again. Any other failure of a store lasts.

mod cells;
#[cfg(feature = "disk")]
pub(crate) mod disk;
mod entry;
mod error;
mod headers;
#[cfg(feature = "kafka")]
pub(crate) mod kafka;
pub(crate) mod local;
pub(crate) mod memory;
mod record;
mod scratch;
mod settings;

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::runtime::time::Instant;

pub use entry::Position;
pub(crate) use entry::{RawEntry, RawRecord, Sink, Timestamp};
pub use error::TopicError;
pub use headers::Headers;
pub use record::Record;
pub(crate) use record::{
    Batch, Chunk, Fetched, FullChunk, Outgoing, Run, Slots, Source, Stored, Undecodable, Value,
};
pub(crate) use scratch::Scratch;
pub use settings::{Fsync, WhenFull};
pub(crate) use settings::{Retention, Settings, UntilRead};

pub(crate) type Result<T, E = TopicError> = std::result::Result<T, E>;

/// A publisher's wait for room in a partition.
pub(crate) type Room<'a> = Pin<Box<dyn Future<Output = ()> + Send + 'a>>;

/// A store of encoded records: a directory, or a cluster.
pub(crate) trait ByteStore: Send + Sync {
    /// Opens the topic. One that is missing is made from `create`, or else is `UnknownTopic`.
    ///
    /// A topic that exists keeps its stored settings. The broker holds on to the result, and does
    /// not ask for the same name again unless it has deleted it.
    fn open(&self, name: &str, create: Option<&Settings>) -> Result<Arc<dyn ByteLog>>;

    /// The name of every topic, in any order.
    fn topics(&self) -> Result<Vec<String>>;

    /// A topic whose name differs from `name` only by case, unless `name` itself exists.
    fn twin_of(&self, name: &str) -> Result<Option<String>> {
        let mut alike = self.topics()?;
        alike.retain(|other| other.eq_ignore_ascii_case(name));
        let exists = alike.iter().any(|other| other == name);
        Ok(alike.pop().filter(|_| !exists))
    }

    /// Removes the topic with its records and its groups' offsets.
    fn delete(&self, name: &str) -> Result<()>;

    /// Makes everything accepted so far durable. It may be repeated, and reads may follow it.
    fn close(&self, deadline: Instant) -> Result<()>;

    /// The user's last handle is gone. Gives up at once what a next broker would need, whoever still
    /// holds a log.
    fn release(&self) {}

    /// What opening had to mend.
    #[cfg(feature = "disk")]
    fn repairs(&self) -> &[disk::Repair] {
        &[]
    }

    /// How often to look for topics that other processes have made, if any can.
    fn rescan(&self) -> Option<Duration> {
        None
    }
}

/// What can be asked of one topic, whatever its records hold.
///
/// Every `Vec` of offsets has one element for each partition, in order. If the topic can gain
/// partitions, two such lists may differ in length, and a session may hand out a record of a
/// partition that is in neither.
pub(crate) trait Log: Send + Sync {
    /// The count that the store last reported. Never waits.
    fn partitions(&self) -> u32;

    /// Whether another process can add partitions while the topic is open.
    fn can_gain_partitions(&self) -> bool {
        false
    }

    /// Learns now what other processes have done to the topic. One that they have deleted is made
    /// again from `create`, or else is `UnknownTopic`.
    fn refresh(&self, _create: Option<&Settings>) -> Result<()> {
        Ok(())
    }

    /// From the oldest record kept to the offset that the next will get.
    fn bounds(&self) -> Result<Vec<Range<u64>>>;

    /// The first record stamped at or after `time`, or else the end.
    fn offsets_at(&self, time: Timestamp) -> Result<Vec<u64>>;

    /// The groups that have offsets in this topic, in any order.
    fn groups(&self) -> Result<Vec<String>>;

    /// Where the group resumes. All `None` for an unknown group.
    fn committed(&self, group: &str) -> Result<Vec<Option<u64>>>;

    /// Durably replaces the offsets of a group, new or not. `GroupActive` if it has members.
    fn reset(&self, group: &str, offsets: &[u64]) -> Result<()>;

    /// Forgets a group's offsets. `GroupActive` if it has members.
    fn delete_group(&self, group: &str) -> Result<()>;

    /// The topic's stored settings, to compare with those that were `asked` for.
    ///
    /// A setting is returned as it was asked if it has no meaning for this store, or if the store
    /// would have rounded it to the stored value.
    fn settings(&self, asked: &Settings) -> Result<Settings> {
        Ok(asked.clone())
    }

    /// Durably replaces the topic's retention, for every handle. A limit that `retention` lacks is
    /// lifted.
    fn set_retention(&self, _retention: Retention) -> Result<()> {
        let (store, what) = ("chosen", "changing a topic's retention".to_owned());
        Err(TopicError::Unsupported { store, what })
    }

    /// The topic has been deleted: every later use of it should be `UnknownTopic`.
    fn retire(&self) {}

    /// After an append was refused as `Full`: ready when it is worth trying again.
    /// Dropping the future leaves nothing behind.
    fn room(&self, _partition: u32) -> Room<'_> {
        Box::pin(std::future::ready(()))
    }

    /// How many more records the partition would take now. Never waits.
    fn free_slots(&self, _partition: u32) -> u64 {
        u64::MAX
    }

    /// Whether retention can make room with no reader moving, which `room` does not hear of.
    fn makes_room_itself(&self) -> bool {
        false
    }

    /// What an append that was refused as `Full` should do.
    fn when_full(&self) -> WhenFull {
        WhenFull::Reject
    }
}

/// One topic of a [`ByteStore`].
pub(crate) trait ByteLog: Log {
    /// Appends `entries`, waits until they are acknowledged, and sets the `offset` of each that is.
    ///
    /// The entries of one partition are adjacent and in order. `Ok` means that all have an offset.
    /// After an error those with none were not written, unless the error is `Indeterminate`.
    /// `headroom` raises the cap on unread records, in a store that has one.
    fn append(&self, entries: &mut [RawEntry<'_>], time: Timestamp, headroom: u64) -> Result<()>;

    /// Starts reading. When this returns, a new group's start is stored as its commit.
    fn join(self: Arc<Self>, join: Join<'_>) -> Result<Box<dyn Session<dyn Sink>>>;
}

/// Who starts to read, and where.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Join<'a> {
    /// With no group, the session reads every partition, and `mark` and `commit` store nothing.
    pub(crate) group: Option<&'a str>,
    /// An offset for each partition, at most its end. A group's commit wins over it.
    pub(crate) start: &'a [u64],
    /// The owner may not call again for a long time, so a partition from which it has nothing
    /// uncommitted may move without waiting for [`Session::release`].
    pub(crate) pull: bool,
}

/// What one [`Session::poll`] found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Polled {
    /// At least one record went to the sink.
    Records,
    /// Retention removed these before they were read. The next poll goes on after them.
    Gap { partition: u32, missed: Range<u64> },
    /// Nothing for now. The waker is woken when that may have changed, or `revoked` has.
    Idle,
}

/// One reader's place in a topic. Dropping it stores its marks and leaves its group.
///
/// A partition moves in three steps. The group asks for it, which makes `revoked` true and wakes
/// the last waker. The owner finishes its current record and marks it. Then it calls `release`,
/// and only then does the next member start, at the commit.
///
/// On Kafka three things wait for the network, each for up to the timeout, and so must stay off a
/// runtime's threads: [`ByteLog::join`], `commit`, and dropping a member of a group. No other
/// method of a session does. Every method of [`Log`] that returns a `Result` does.
pub(crate) trait Session<S: ?Sized>: Send {
    /// Hands up to `max` records to `out`, in order within a partition, fairly among partitions,
    /// and under no lock, since a sink runs a codec. Never waits. `Idle` while `revoked`.
    ///
    /// An error hands out nothing and skips nothing, and the call may be tried again.
    fn poll(&mut self, out: &mut S, max: usize, waker: &Waker) -> Result<Polled>;

    /// Whether the group wants, or has taken, a partition. Asked before every record.
    fn revoked(&self) -> bool;

    /// Stores the marks, gives up what the group wants, and lists every partition lost since the
    /// last call. The caller forgets what it had polled from those.
    fn release(&mut self) -> Result<Vec<u32>>;

    /// Notes where the group resumes, cheaply. The store makes it durable soon, with no further
    /// call. Partitions that this session has lost are ignored.
    fn mark(&mut self, next: &[Position]) -> Result<()>;

    /// Told after each record, ahead of the `mark` that follows, for a store that can show a
    /// group's progress for next to nothing.
    fn advance(&mut self, _next: Position) {}

    /// Marks `next`, and waits until all marks are durable. If one of these partitions has been
    /// lost, the rest are committed and the error is `Fenced`.
    fn commit(&mut self, next: &[Position]) -> Result<()>;

    /// Moves one partition, to at most its end. `NotAssigned` if another member has it.
    fn seek(&mut self, to: Position) -> Result<()>;

    /// Has `poll` pass over a partition, or read it again. It keeps its place, and still counts as unread.
    fn set_paused(&mut self, partition: u32, is_paused: bool);

    /// The partitions that this session reads now, ascending.
    fn assignment(&self) -> Vec<u32>;

    /// How many records below `ends` have yet to be polled, in the partitions that this session
    /// has or is about to get. At least 1 while it cannot tell. Never waits; the last waker is
    /// woken if this falls to 0 with no record to show for it.
    fn unread(&mut self, ends: &[u64]) -> u64;
}
