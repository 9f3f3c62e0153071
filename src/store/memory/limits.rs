//! A topic's settings, as the limits that its partitions apply.

use std::time::Duration;

use super::MAX_CHUNK;
use crate::store::cells::Cells;
use crate::store::{Retention, Settings, Stored};

/// What a topic keeps unless it is told otherwise.
pub(super) const DEFAULT_RETENTION: Retention = Retention {
    records: Some(1_000_000),
    bytes: None,
    age: None,
    until_read: None,
};
/// A partition's segments grow from this size, so that a quiet topic is small.
const FIRST_SEGMENT: u64 = 16;
/// Unless told otherwise, a segment holds this share of a limit, which is how far the limit can be
/// overshot.
const SHARE: u64 = 8;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) records: u64,
    pub(super) bytes: Option<u64>,
    pub(super) age: Option<Duration>,
    /// The records in the first segment, and in the largest.
    pub(super) segment: (u64, u64),
    /// Applies only with a limit on `bytes`, since records are not measured otherwise.
    pub(super) segment_bytes: u64,
}

/// What a record takes, beside what it points to.
pub(super) const fn slot_bytes<E>() -> u64 {
    Cells::<Stored<E>>::BYTES_EACH as u64
}

impl Limits {
    pub(super) fn new<E>(settings: &Settings) -> Self {
        let slot = slot_bytes::<E>();
        let in_slots = |bytes: Option<u64>| bytes.map(|bytes| bytes.div_ceil(slot));
        let least = |a: Option<u64>, b| a.into_iter().chain(b).min();
        let kept = settings.retention.unwrap_or(DEFAULT_RETENTION);
        let records = least(kept.records, in_slots(kept.bytes)).unwrap_or(u64::MAX);
        let segment = match least(settings.segment_records, in_slots(settings.segment_bytes)) {
            Some(asked) => (asked.min(MAX_CHUNK as u64), asked.min(MAX_CHUNK as u64)),
            None => {
                let limit = kept.until_read.map_or(records, |k| k.cap.min(records));
                let largest = (limit / SHARE).min((1 << 20) / slot);
                let largest = largest.clamp(1, MAX_CHUNK as u64);
                (FIRST_SEGMENT.min(largest), largest)
            }
        };
        let share = kept.bytes.map(|bytes| bytes / SHARE);
        Self {
            records,
            bytes: kept.bytes,
            age: kept.age,
            segment,
            segment_bytes: settings.segment_bytes.or(share).unwrap_or(u64::MAX),
        }
    }
}
