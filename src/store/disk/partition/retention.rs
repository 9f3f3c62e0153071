//! When a segment is full, and when it is deleted.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::{Partition, State};
use crate::store::disk::format::record;
use crate::store::disk::recovery::Tip;
use crate::store::disk::segment::{Segment, Span};
use crate::store::{RawEntry, Result, Retention, Settings, Timestamp};

const SEGMENT_BYTES: u64 = 256 << 20;
/// Unless told otherwise, a segment holds this share of a limit, which is how far the limit can be
/// overshot.
const SHARE: u64 = 8;
/// Each new segment costs two fsyncs, so a small limit does not make segments smaller than this.
const LEAST_RECORDS: u64 = 16;
const LEAST_BYTES: u64 = 4 << 10;

pub(super) struct Limits {
    keep: Retention,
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

    /// How many of `entries` go into the segment that ends at `tip`. An
    /// empty segment takes at least one.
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

    /// Whether the partition would still hold enough without its `oldest` segment.
    fn is_excess(&self, state: &State, oldest: &Span) -> bool {
        let records = state.active.next - oldest.next;
        let bytes = state.sealed_bytes + state.active.len - oldest.len;
        self.keep.records.is_some_and(|limit| records >= limit)
            || self.keep.bytes.is_some_and(|limit| bytes >= limit)
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

#[derive(Default)]
pub(super) struct Reaper {
    /// Segments that readers no longer see, oldest first, whose files are yet to be removed.
    doomed: VecDeque<Arc<Segment>>,
    /// The oldest segment's base, and the time of its last record.
    oldest: Option<(u64, Timestamp)>,
}

impl Partition {
    /// Applies the limits on records and bytes. A failure costs only room, so it is only logged.
    pub(crate) fn remove_excess(&self) {
        let excess = |state: &State, oldest: &Span| self.limits.is_excess(state, oldest);
        if let Err(error) = self.remove_while(excess) {
            tracing::warn!(target: "typebus", %error, "retention could not remove a segment");
        }
    }

    /// Removes the sealed segments that lie wholly below `offset`.
    pub(crate) fn trim(&self, offset: u64) -> Result<()> {
        self.remove_while(|_, oldest| oldest.next <= offset)
    }

    /// Applies the limit on age, and tries again any removal that failed.
    pub(crate) fn expire(&self, now: Timestamp) -> Result<()> {
        let mut reaper = self.reaper.lock();
        if self.state.lock().failed.is_some() {
            return Ok(());
        }
        let age = self.limits.keep.age.map_or(u64::MAX, nanos);
        let cutoff = Timestamp(now.0.saturating_sub(age));
        loop {
            self.remove_doomed(&mut reaper)?;
            let oldest = self.state.lock().sealed.front().cloned();
            let Some(oldest) = oldest else {
                let mut writer = self.writer.lock();
                let state = self.state.lock();
                if state.written.last.is_none() || state.written.time >= cutoff {
                    return Ok(());
                }
                drop(state);
                self.roll(&mut writer)?;
                continue;
            };
            let time = match reaper.oldest {
                Some((base, time)) if base == oldest.segment.base => time,
                _ => oldest.time_of(oldest.next - 1)?,
            };
            reaper.oldest = Some((oldest.segment.base, time));
            if time >= cutoff {
                return Ok(());
            }
            self.doom(&mut reaper, |_, span| span.next == oldest.next);
        }
    }

    fn remove_while(&self, goes: impl Fn(&State, &Span) -> bool) -> Result<()> {
        let state = self.state.lock();
        if !state.sealed.front().is_some_and(|span| goes(&state, span)) {
            return Ok(());
        }
        drop(state);
        let mut reaper = self.reaper.lock();
        self.doom(&mut reaper, goes);
        self.remove_doomed(&mut reaper)
    }

    fn doom(&self, reaper: &mut Reaper, goes: impl Fn(&State, &Span) -> bool) {
        let mut state = self.state.lock();
        while state.failed.is_none()
            && state.sealed.front().is_some_and(|span| goes(&state, span))
            && let Some(span) = state.sealed.pop_front()
        {
            state.sealed_bytes -= span.len;
            reaper.doomed.push_back(span.segment);
        }
    }

    /// The directory is synced before each removal. Otherwise a power cut could keep a removal and
    /// lose the one before it, or the making of the newest segment, and leave a hole in the log.
    fn remove_doomed(&self, reaper: &mut Reaper) -> Result<()> {
        while let Some(segment) = reaper.doomed.front() {
            self.sync_dir()?;
            segment.remove(&*self.files.fs)?;
            reaper.doomed.pop_front();
        }
        Ok(())
    }
}
