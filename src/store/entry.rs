//! What goes into a store and what comes out of it.

use std::fmt;
use std::time::Duration;

use super::Headers;
use crate::runtime::time::SystemTime;

/// Where a record is in its topic.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Position {
    /// The partition, from 0.
    pub partition: u32,
    /// The record's number in that partition, from 0.
    pub offset: u64,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partition {}, offset {}", self.partition, self.offset)
    }
}

/// Nanoseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(pub(crate) u64);

impl Timestamp {
    /// `SystemTime`'s own clock. Asking it directly saves a tenth of a publish in memory.
    #[cfg(unix)]
    #[inline]
    pub(crate) fn now() -> Self {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
        let seconds = u64::try_from(now.tv_sec).unwrap_or(0);
        Self(
            seconds
                .saturating_mul(1_000_000_000)
                .saturating_add(now.tv_nsec as u64),
        )
    }

    #[cfg(not(unix))]
    pub(crate) fn now() -> Self {
        SystemTime::now().into()
    }
}

impl From<SystemTime> for Timestamp {
    #[inline]
    fn from(time: SystemTime) -> Self {
        let since = time.duration_since(SystemTime::UNIX_EPOCH);
        Self(since.map_or(0, |since| since.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(time.0)
    }
}

/// An encoded record on its way into a store.
#[derive(Debug)]
pub(crate) struct RawEntry<'a> {
    pub(crate) partition: u32,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) headers: &'a Headers,
    /// `None` is Kafka's null value, which we write only as the dead letter of one.
    pub(crate) value: Option<&'a [u8]>,
    /// Set by the store once the entry is acknowledged.
    pub(crate) offset: Option<u64>,
}

/// An encoded record on its way out of a store, borrowed from the store's buffer.
#[derive(Debug)]
pub(crate) struct RawRecord<'a> {
    pub(crate) position: Position,
    pub(crate) time: Timestamp,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) headers: Headers,
    pub(crate) value: Option<&'a [u8]>,
}

/// Takes the records that a session reads.
pub(crate) trait Sink {
    fn record(&mut self, record: RawRecord<'_>);
}
