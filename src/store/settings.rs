//! How a topic is laid out and how long it keeps its records.

use std::fmt;
use std::time::Duration;

/// What a topic is created with. `None` leaves the choice to the store, and a store ignores what
/// has no meaning for it. No number is zero.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Settings {
    pub(crate) partitions: u32,
    pub(crate) retention: Option<Retention>,
    /// A segment ends at whichever of these it reaches first.
    pub(crate) segment_records: Option<u64>,
    pub(crate) segment_bytes: Option<u64>,
    pub(crate) replication: Option<u16>,
    pub(crate) min_in_sync: Option<u16>,
}

impl Settings {
    /// The most partitions in a topic.
    pub(crate) const MAX_PARTITIONS: u32 = 10_000;
    /// The highest that the limit on a record's key, headers and value together can be set.
    pub(crate) const MAX_RECORD_BYTES: usize = 64 << 20;
    /// How far a dead letter's own headers may take it past the limit on a record.
    pub(crate) const DEAD_LETTER_BYTES: usize = 8 << 10;

    /// Whether every setting that was chosen here has the same value in `stored`.
    pub(crate) fn is_met_by(&self, stored: &Self) -> bool {
        fn met<T: PartialEq>(asked: Option<T>, stored: Option<T>) -> bool {
            asked.is_none() || asked == stored
        }
        met(self.retention, stored.retention)
            && met(self.segment_records, stored.segment_records)
            && met(self.segment_bytes, stored.segment_bytes)
            && met(self.replication, stored.replication)
            && met(self.min_in_sync, stored.min_in_sync)
    }
}

/// As the builder calls that choose them.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partitions({})", self.partitions)?;
        let kept = self.retention.unwrap_or_default();
        if self.retention == Some(Retention::default()) {
            f.write_str(".retain_forever()")?;
        }
        if let Some(age) = kept.age {
            write!(f, ".retain_for({age:?})")?;
        }
        if let Some(UntilRead { cap, when_full }) = kept.until_read {
            write!(f, ".retain_until_read({cap}, {when_full:?})")?;
        }
        let amounts = [
            ("retain_records", kept.records),
            ("retain_bytes", kept.bytes),
            ("segment_records", self.segment_records),
            ("segment_bytes", self.segment_bytes),
            ("replication", self.replication.map(u64::from)),
            ("min_in_sync", self.min_in_sync.map(u64::from)),
        ];
        for (call, amount) in amounts {
            amount.map_or(Ok(()), |amount| write!(f, ".{call}({amount})"))?;
        }
        Ok(())
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            partitions: 1,
            retention: None,
            segment_records: None,
            segment_bytes: None,
            replication: None,
            min_in_sync: None,
        }
    }
}

/// Limits for each partition; with none, records are kept for ever. The oldest segment goes when
/// the rest still hold `records` or `bytes`, or when its newest record is older than `age`.
///
/// A store that cannot honour a limit refuses the topic as `Unsupported`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Retention {
    pub(crate) records: Option<u64>,
    pub(crate) bytes: Option<u64>,
    pub(crate) age: Option<Duration>,
    pub(crate) until_read: Option<UntilRead>,
}

/// Keep a record until every reader has read it, and at most `cap` unread in a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct UntilRead {
    pub(crate) cap: u64,
    pub(crate) when_full: WhenFull,
}

/// What a publish does when a partition holds as many unread records as it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WhenFull {
    /// Wait for the slowest reader. A wait that runs out is
    /// [`TopicError::PublishTimeout`](super::TopicError::PublishTimeout).
    Block,
    /// Fail with [`TopicError::Full`](super::TopicError::Full).
    Reject,
}

/// When the disk store forces what it has written onto the device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fsync {
    /// Before a publish or commit returns.
    #[default]
    Always,
    /// At most this long after a write.
    Every(Duration),
    /// Not for a publish or commit: the operating system decides.
    Never,
}
