//! When a segment is deleted.

use super::limits::nanos;
use super::{Partition, Reaper, State};
use crate::store::disk::segment::Span;
use crate::store::{Result, Timestamp};

impl Partition {
    /// Applies the limits on records and bytes. A failure costs only room, so it is only logged.
    pub(crate) fn remove_excess(&self) {
        // Whether the partition would still hold enough without its oldest segment.
        let excess = |state: &State, oldest: &Span| {
            let records = state.active.next - oldest.next;
            let bytes = state.sealed_bytes + state.active.len - oldest.len;
            let keep = &state.limits.keep;
            keep.records.is_some_and(|limit| records >= limit)
                || keep.bytes.is_some_and(|limit| bytes >= limit)
        };
        if let Err(error) = self.remove_while(excess) {
            tracing::warn!(target: "typebus", %error, "retention could not remove a segment");
        }
    }

    /// Removes the segments that lie wholly below `offset`, which every reader has read. The newest
    /// goes only if the disk is full, since ending it early costs two fsyncs.
    pub(crate) fn trim(&self, offset: u64) -> Result<()> {
        let mut state = self.state.lock();
        state.read_to = offset;
        let takes_newest = |state: &State| {
            state.out_of_room && state.written.last.is_some() && state.written.next <= offset
        };
        let takes_newest_now = takes_newest(&state);
        drop(state);
        if takes_newest_now {
            let mut writer = self.writer.lock();
            if takes_newest(&self.state.lock()) {
                self.roll(&mut writer)?;
            }
        }
        self.remove_while(|state, oldest| {
            state.limits.keep.until_read.is_some() && oldest.next <= offset
        })
    }

    pub(crate) fn can_trim(&self, offset: u64) -> bool {
        let state = self.state.lock();
        state.sealed.front().is_some_and(|old| old.next <= offset)
    }

    /// After an append has failed for want of room, frees what has been read.
    #[cold]
    pub(super) fn free_room(&self) {
        let mut state = self.state.lock();
        state.out_of_room = true;
        let read_to = state.read_to;
        drop(state);
        if let Err(error) = self.trim(read_to) {
            tracing::warn!(target: "typebus", %error, "records that were read could not be removed");
        }
    }

    /// Applies the limit on age, and tries again any removal that failed.
    pub(crate) fn expire(&self, now: Timestamp) -> Result<()> {
        let mut reaper = self.reaper.lock();
        if self.state.lock().failed.is_some() {
            return Ok(());
        }
        let age = self.state.lock().limits.keep.age.map_or(u64::MAX, nanos);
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
