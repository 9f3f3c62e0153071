//! What a store in this process supplies to [`Local`](super::Local).

use std::ops::Range;

use crate::store::{Position, RawEntry, Result, Retention, Settings, Sink, Timestamp};

/// The partitions of one topic, with dense offsets, and a place for its groups' offsets.
///
/// It applies retention by count, size and age by itself.
pub(crate) trait Storage: Send + Sync + 'static {
    /// What records are read into.
    type Sink: ?Sized;
    /// What one session remembers between reads, such as a buffer and a place in a file. It serves
    /// all the session's partitions, and is only a hint: a read may ask for any offset.
    type Cursor: Default + Send;

    /// The offset after the last record that may be read. Asked very often.
    fn end(&self, partition: u32) -> u64;

    /// The oldest offset kept.
    fn start(&self, partition: u32) -> u64;

    /// The first record stamped at or after `time`, or else the end.
    fn offset_at(&self, partition: u32, time: Timestamp) -> Result<u64>;

    /// Hands `out` the first of `wanted`, which is not empty and lies below the end, and as many
    /// more as is convenient, under no lock. An error hands out nothing.
    fn read(
        &self,
        cursor: &mut Self::Cursor,
        partition: u32,
        wanted: Range<u64>,
        out: &mut Self::Sink,
    ) -> Result<Read>;

    /// Removes the whole segments below `offset`, which every reader has read.
    fn trim(&self, partition: u32, offset: u64) -> Result<()>;

    /// Whether `trim` would remove something. Asked only of a topic that was stored with groups.
    fn can_trim(&self, _partition: u32, _offset: u64) -> bool {
        false
    }

    /// The topic's settings, with its retention as it is now.
    fn settings(&self) -> Settings;

    /// Durably replaces the retention. It removes nothing, and calls never overlap.
    fn set_retention(&self, retention: Retention) -> Result<()>;

    /// Removes what the limits on count, size and age do not keep. It may run user code.
    fn apply_retention(&self);

    /// Durably stores all the offsets of a group that has no members, new or not.
    fn save_group(&self, group: &str, offsets: &[u64]) -> Result<()>;

    /// Stores some of a group's offsets, ascending by partition. Calls for one group never overlap.
    ///
    /// With `durable` it waits for these and all earlier ones, as a publish does. Without, it is
    /// called after every batch and should be cheap, and the offsets become durable soon, and by
    /// the time the store closes.
    fn save_commits(&self, group: &str, commits: &[Position], durable: bool) -> Result<()>;

    fn delete_group(&self, group: &str) -> Result<()>;
}

/// What a [`Storage::read`] did.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Read {
    /// It handed out the records up to, but not including, `next`.
    Records { next: u64 },
    /// It handed out nothing, because everything below `start` has been removed.
    Gone { start: u64 },
}

/// A [`Storage`] of encoded records. [`Local`](super::Local) makes a `ByteLog` of it.
pub(crate) trait ByteStorage: Storage<Sink = dyn Sink> {
    /// Appends `entries` with no other record among them, and sets their offsets once `end` covers
    /// them. After an error only a prefix, perhaps empty, has been written and has offsets.
    ///
    /// They are stamped `time`, or as the record before them if that is later. Calls may overlap.
    fn append(&self, partition: u32, entries: &mut [RawEntry<'_>], time: Timestamp) -> Result<()>;
}
