//! One partition: its segments, and what has been written, synced and shown to readers.
//!
//! Locks are taken in the order `reaper`, `writer`, `state`. Readers take only `state`, which is
//! never held across I/O.

mod append;
mod limits;
mod retention;
mod sync;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use self::limits::Limits;
use super::cursor::Cursor;
use super::error::is_full;
use super::handles::Files;
use super::recovery::{Found, Tip};
use super::report::Repair;
use super::segment::{Segment, Span};
use crate::runtime::sync::atomic::AtomicU64;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::sync::{Condvar, Mutex};
use crate::store::local::Read;
use crate::store::{Fsync, Result, Settings, Sink, Timestamp, TopicError};

pub(super) struct Partition {
    number: u32,
    dir: PathBuf,
    files: Arc<Files>,
    /// Whether a record is acknowledged, and shown to readers, only once it is synced.
    waits_for_sync: bool,
    /// A copy of `state.active.next`.
    end: AtomicU64,
    reaper: Mutex<Reaper>,
    writer: Mutex<Writer>,
    state: Mutex<State>,
    sync_ended: Condvar,
}

struct State {
    limits: Limits,
    sealed: VecDeque<Span>,
    sealed_bytes: u64,
    /// As much of the newest segment as readers may see.
    active: Span,
    written: Tip,
    /// How many bytes of the active segment are on the device.
    synced: u64,
    /// What its checkpoint says of that.
    checkpointed: u64,
    /// Counts appends and whatever else needs an fsync. A waiter keeps its count as a ticket.
    changes: u64,
    synced_changes: u64,
    /// Whether a file was made or removed since the directory was last synced.
    dir_changed: bool,
    syncing: bool,
    crowd: Option<Crowd>,
    /// Every reader has read the records below this, if that is what retention waits for.
    read_to: u64,
    /// Whether the last append failed for want of room.
    out_of_room: bool,
    /// Why it takes no more writes.
    failed: Option<TopicError>,
}

/// What only the thread that is appending uses.
struct Writer {
    /// When the active segment's first record was published.
    born: Option<Timestamp>,
    /// The next segment's file may exist, so the active one must not grow again.
    rolling: bool,
}

impl Writer {
    fn new(born: Option<Timestamp>) -> Self {
        let rolling = false;
        Self { born, rolling }
    }
}

#[derive(Default)]
struct Reaper {
    /// Segments that readers no longer see, oldest first, whose files are yet to be removed.
    doomed: VecDeque<Arc<Segment>>,
    /// The oldest segment's base, and the time of its last record.
    oldest: Option<(u64, Timestamp)>,
}

/// Who is likely to want the next fsync.
///
/// Publishers that an fsync lets go are usually back at once. If those that waited behind it began
/// the next immediately, the two halves would take turns for ever. So it is put off until all are
/// here, for at most the time that the last one took. A lone publisher never waits.
struct Crowd {
    /// The count of changes once they have all written.
    changes: u64,
    until: Instant,
    /// Whether one of them will wake at `until`. Timers are dear, so the rest set none.
    watched: bool,
}

impl State {
    fn start(&self) -> u64 {
        self.sealed.front().unwrap_or(&self.active).segment.base
    }

    fn check(&self) -> Result<()> {
        self.failed.clone().map_or(Ok(()), Err)
    }

    fn change(&mut self) -> u64 {
        self.changes += 1;
        self.changes
    }
}

impl Partition {
    /// Repairs what was `found`, and takes it over.
    pub(super) fn open(
        files: &Arc<Files>,
        number: u32,
        found: Found,
        (settings, fsync): (&Settings, Fsync),
        repairs: &mut Vec<Repair>,
    ) -> Result<Self> {
        let (synced, failed) = match found.repair(&*files.fs, repairs) {
            // A full disk must not keep the store from being read and emptied.
            Err(error) if is_full(&error) => {
                tracing::error!(target: "typebus", %error, "a partition could not be repaired, and takes no writes");
                let (path, reason) = (found.dir.clone(), error.to_string());
                (0, Some(TopicError::NeedsReopen { path, reason }))
            }
            repaired => (repaired?, None),
        };
        let (active, mut written) = (found.newest, found.tail.write_from());
        // These times only order later records, so damage can wait for a reader to report it.
        let born = (!active.is_empty()).then(|| active.time_of(active.segment.base));
        if let (None, Some(previous)) = (&born, found.sealed.last()) {
            written.time = previous.time_of(previous.next - 1).unwrap_or_default();
        }
        Ok(Self {
            number,
            dir: found.dir,
            files: files.clone(),
            waits_for_sync: fsync == Fsync::Always,
            end: AtomicU64::new(active.next),
            reaper: Mutex::default(),
            writer: Mutex::new(Writer::new(born.map(|born| born.unwrap_or(written.time)))),
            state: Mutex::new(State {
                limits: Limits::of(settings),
                sealed_bytes: found.sealed.iter().map(|span| span.len).sum(),
                sealed: found.sealed.into(),
                active,
                written,
                synced,
                checkpointed: synced,
                changes: 0,
                synced_changes: 0,
                dir_changed: synced == 0,
                syncing: false,
                crowd: None,
                read_to: 0,
                out_of_room: false,
                failed,
            }),
            sync_ended: Condvar::default(),
        })
    }

    pub(super) fn set_limits(&self, settings: &Settings) {
        // Waits for a sweep that goes by the old limits.
        let _reaper = self.reaper.lock();
        let mut state = self.state.lock();
        (state.limits, state.read_to) = (Limits::of(settings), 0);
    }

    pub(super) fn start(&self) -> u64 {
        self.state.lock().start()
    }

    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.end.load(SeqCst)
    }

    pub(super) fn read(
        &self,
        cursor: &mut Cursor,
        wanted: Range<u64>,
        out: &mut dyn Sink,
    ) -> Result<Read> {
        let from = wanted.start;
        let span = self.span_of(from);
        let read =
            (from >= span.segment.base).then(|| cursor.read(&span, self.number, wanted, out));
        match read {
            // Retention may have removed the file under us.
            Some(read) if read.is_ok() || from >= self.start() => read,
            _ => Ok(Read::Gone {
                start: self.start(),
            }),
        }
    }

    /// The first record stamped at or after `time`, or else the end.
    pub(super) fn offset_at(&self, time: Timestamp) -> Result<u64> {
        loop {
            let (start, end) = (self.start(), self.end());
            let found = self.search(start..end, time);
            if found.is_ok() || self.start() == start {
                return found;
            }
        }
    }

    /// Halves `offsets` a segment at a time. Times never fall within a partition.
    fn search(&self, mut offsets: Range<u64>, time: Timestamp) -> Result<u64> {
        while !offsets.is_empty() {
            let span = self.span_of(offsets.start.midpoint(offsets.end));
            match span.offset_at(time)? {
                found if found == span.segment.base => offsets.end = found,
                found if found == span.next => offsets.start = found,
                found => return Ok(found),
            }
            if offsets.start < self.start() {
                offsets.start = self.start();
            }
        }
        Ok(offsets.start)
    }

    /// The span that holds `offset`, or else the nearest.
    fn span_of(&self, offset: u64) -> Span {
        let state = self.state.lock();
        let before = state.sealed.partition_point(|span| span.next <= offset);
        state.sealed.get(before).unwrap_or(&state.active).clone()
    }

    /// Lets readers see the active segment up to `tip`.
    fn show(&self, state: &mut State, tip: Tip) {
        (state.active.len, state.active.next) = (tip.len, tip.next);
        self.end.store(tip.next, SeqCst);
    }

    /// Waits for the writes under way, closes the files, and refuses later writes with `why`.
    pub(super) fn retire(&self, why: TopicError) {
        let (mut reaper, _writer) = (self.reaper.lock(), self.writer.lock());
        *reaper = Reaper::default();
        let mut state = self.state.lock();
        state.failed = Some(why);
        while state.syncing {
            state = self.sync_ended.wait(state, None);
        }
        let spans: Vec<_> = state
            .sealed
            .iter()
            .chain([&state.active])
            .cloned()
            .collect();
        drop(state);
        spans.iter().for_each(|span| span.segment.retire());
    }
}
