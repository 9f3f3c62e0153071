//! When a segment is full.

use std::time::Duration;

use crate::store::disk::format::record;
use crate::store::disk::recovery::Tip;
use crate::store::{RawEntry, Retention, Settings, Timestamp};

const SEGMENT_BYTES: u64 = 256 << 20;
/// Unless told otherwise, a segment holds this share of a limit, which is how far the limit can be
/// overshot.
const SHARE: u64 = 8;
/// Each new segment costs two fsyncs, so a small limit does not make segments smaller than this.
const LEAST_RECORDS: u64 = 16;
const LEAST_BYTES: u64 = 4 << 10;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) keep: Retention,
    segment_records: u64,
    segment_bytes: u64,
    /// In nanoseconds, from a segment's first record to its last.
    segment_age: u64,
}

impl Limits {
    pub(super) fn of(settings: &Settings) -> Self {
        let keep = settings.retention.unwrap_or_default();
        let caps = [keep.records, keep.until_read.map(|until| until.cap)];
        let records = caps.into_iter().flatten().min().unwrap_or(u64::MAX) / SHARE;
        let bytes = keep.bytes.unwrap_or(u64::MAX) / SHARE;
        let bytes = bytes.clamp(LEAST_BYTES, SEGMENT_BYTES);
        Self {
            keep,
            segment_records: (settings.segment_records).unwrap_or(records.max(LEAST_RECORDS)),
            segment_bytes: settings.segment_bytes.unwrap_or(bytes),
            segment_age: keep.age.map_or(u64::MAX, |age| nanos(age) / SHARE),
        }
    }

    /// How many of `entries` go into the segment that ends at `tip`. An empty segment takes at
    /// least one.
    #[inline]
    pub(super) fn fit(
        &self,
        base: u64,
        tip: &Tip,
        born: Option<Timestamp>,
        entries: &[RawEntry<'_>],
    ) -> usize {
        if born.is_some_and(|born| tip.time.0.saturating_sub(born.0) > self.segment_age) {
            return 0;
        }
        let held = tip.next - base;
        let (mut count, mut bytes) = (0, 0);
        for entry in entries {
            let records = held + count as u64;
            let full =
                records >= self.segment_records || tip.len + bytes as u64 >= self.segment_bytes;
            if full && records > 0 {
                break;
            }
            (count, bytes) = (count + 1, bytes + record::len(entry));
        }
        count
    }
}

pub(super) fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
