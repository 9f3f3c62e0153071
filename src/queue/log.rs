//! A queue that holds its events in records, which each of its readers passes in its own time.
//!
//! `Log` is under the queue's lock. Each `Reader` has a lock of its own, taken after the queue's.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use super::record::{Batch, Cursor, EPOCH_STRIDE, ITEM_STRIDE, Tail};
use super::{AfterUnlock, Epoch, Epochs, Item, Recipients};
use crate::runtime::sync::BriefLock;
use crate::runtime::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::worker::WorkerStatus;

// Publishers write to it at every event, so it shares its cache lines with nothing.
#[repr(align(64))]
pub(super) struct Log {
    pub(super) tail: Tail,
    /// How many more events may be written before a publisher must `prepare` again.
    credit: u64,
    /// How many events will have been written by then.
    limit: u64,
    /// The current flush epoch, and that of the last record.
    epoch: u64,
    written_epoch: u64,
    /// Whether a reader sleeps that nobody has undertaken to wake.
    must_wake: bool,
    /// Whether one reader has been woken to wake the rest.
    is_waking: bool,
    /// No open reader had taken fewer events than this, when it was last looked at.
    slowest: u64,
    /// Readers whose next take a waiting publisher needs.
    watched: usize,
    slots: Vec<Slot>,
    vacant: Vec<usize>,
    sleepers: Vec<usize>,
}

#[derive(Default)]
struct Slot {
    reader: Option<Arc<Reader>>,
    waker: Option<Waker>,
    /// Whether its index is in `sleepers`, which outlasts the reader so that leaving is O(1).
    is_listed: bool,
    is_watched: bool,
}

/// One worker's place in a log.
pub(crate) struct Reader {
    index: usize,
    pub(super) status: Arc<WorkerStatus>,
    /// The number of its next event, or `CLOSED`. It is written under `state`.
    taken: AtomicU64,
    /// Tells a worker that is watching for records to come and look at `state`.
    pub(super) is_called: AtomicBool,
    pub(super) state: BriefLock<ReaderState>,
}

/// What `taken` reads once a reader has been closed: it then holds up nobody.
const CLOSED: u64 = u64::MAX;

pub(super) struct ReaderState {
    /// `None` once its backlog has been taken away, to be discarded.
    pub(super) cursor: Option<Cursor>,
    /// How many events it has taken, and where it ends once it is closed.
    position: u64,
    end: Option<u64>,
    /// Whom it delivers to, unless the records say so.
    pub(super) handler: Recipients,
    /// The worker's own copy of `handler`, while the worker sleeps. A cancel can then release the
    /// handler without the worker, and a wake-up needs no `Arc` clone.
    pub(super) idle_handler: Recipients,
    /// Events for it alone, which go first: redeliveries, and the replay of retained events.
    pub(super) extra_items: VecDeque<Item>,
    /// Each epoch is held until the events below its number are finished.
    marks: VecDeque<(u64, Arc<Epoch>)>,
    /// Whether it must call `Log::review` after its next take.
    pub(super) needs_review: bool,
}

impl Log {
    pub(super) fn new(epoch: u64, preallocated: Option<usize>) -> Self {
        Self {
            tail: Tail::new(preallocated),
            credit: 0,
            limit: 0,
            epoch,
            written_epoch: epoch,
            must_wake: false,
            is_waking: false,
            slowest: 0,
            watched: 0,
            slots: Vec::new(),
            vacant: Vec::new(),
            sleepers: Vec::new(),
        }
    }

    /// Whether a record of `stride` bytes may be written with no more ado, by a thread in `epoch`.
    #[inline(always)]
    pub(super) fn is_ready(&self, stride: usize, epoch: u64) -> bool {
        self.credit > 0 && self.tail.fits(stride) && self.is_current(epoch)
    }

    /// Counts a record as written, if `is_ready`. The caller then writes it, and asks `must_wake`.
    #[inline(always)]
    pub(super) fn take_credit(&mut self, stride: usize, epoch: u64) -> bool {
        if !(self.tail.fits(stride) && self.is_current(epoch)) {
            return false;
        }
        // Subtracting first makes the test part of the same instruction.
        self.credit = self.credit.wrapping_sub(1);
        if self.credit.cast_signed() < 0 {
            self.restore_credit();
            return false;
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn restore_credit(&mut self) {
        self.credit = self.credit.wrapping_add(1);
    }

    #[inline(always)]
    pub(super) fn must_wake(&self) -> bool {
        self.must_wake
    }

    /// Outside a handler a thread's epoch is 0, which means the current one.
    #[inline(always)]
    fn is_current(&self, epoch: u64) -> bool {
        epoch == 0 || epoch >= self.epoch
    }

    /// Makes `is_ready` true, unless `places` are in use or a flush waits for this publish.
    pub(super) fn prepare(&mut self, places: usize, stride: usize, epoch: u64) -> bool {
        let is_possible =
            self.tail.readers() > 0 && self.is_current(epoch) && self.has_room(places);
        if is_possible {
            self.make_room(stride, self.epoch);
            let limit = self.slowest + places as u64;
            (self.credit, self.limit) = (limit - self.written(), limit);
        }
        is_possible
    }

    pub(super) fn revoke_credit(&mut self) {
        (self.credit, self.limit) = (0, self.written());
    }

    fn make_room(&mut self, stride: usize, epoch: u64) {
        if self.written_epoch == epoch {
            return self.tail.make_room(stride);
        }
        self.tail.make_room(EPOCH_STRIDE + stride);
        self.tail.write_epoch(epoch);
        self.written_epoch = epoch;
    }

    /// Whether fewer than `places` events wait for the slowest reader.
    #[inline]
    pub(super) fn has_room(&mut self, places: usize) -> bool {
        self.written() - self.slowest < places as u64 || self.waiting() < places
    }

    /// Events that some open reader has not taken.
    pub(super) fn waiting(&mut self) -> usize {
        let taken = self
            .readers()
            .map(|reader| reader.taken.load(Ordering::Relaxed));
        self.slowest = taken.fold(self.written(), u64::min);
        (self.written() - self.slowest) as usize
    }

    /// How many events have been written.
    #[inline]
    fn written(&self) -> u64 {
        self.limit - self.credit
    }

    /// Counts a record that has been written with credit. Returns true if `wake_one` is due.
    #[inline(always)]
    pub(super) fn count_written(&mut self) -> bool {
        self.credit -= 1;
        self.must_wake
    }

    /// Writes an item for a thread in `epoch`, whatever the room.
    #[inline]
    pub(super) fn push(
        &mut self,
        item: Item,
        epoch: u64,
        epochs: Option<&Arc<Epochs>>,
        after: &mut AfterUnlock,
    ) {
        let awaited = epochs.filter(|_| !self.is_current(epoch));
        let awaited = awaited.map(|epochs| epochs.hold(epoch));
        let epoch = awaited
            .as_ref()
            .map_or(self.epoch, |held| held.id.min(self.epoch));
        self.make_room(ITEM_STRIDE, epoch);
        self.tail.write_item(item);
        self.revoke_credit();
        self.limit += 1;
        if self.must_wake {
            after.extend(self.wake_one());
        }
        if let Some(awaited) = awaited {
            if epoch < self.epoch {
                self.mark(&awaited);
            }
            after.rest().epochs.push(awaited);
        }
    }

    /// Has every reader hold `epoch` until it has finished what has been written so far.
    pub(super) fn mark(&mut self, epoch: &Arc<Epoch>) {
        self.epoch = self.epoch.max(epoch.id + 1);
        self.revoke_credit();
        for reader in self.readers() {
            let mut state = reader.state.lock();
            let end = state.end.unwrap_or(self.written());
            match state.marks.back_mut() {
                _ if reader.status.finished.get() >= end => {}
                Some((until, last)) if last.id == epoch.id => *until = end,
                _ => state.marks.push_back((end, epoch.clone())),
            }
        }
    }

    pub(super) fn readers(&self) -> impl Iterator<Item = &Arc<Reader>> {
        self.slots.iter().filter_map(|slot| slot.reader.as_ref())
    }

    /// The open readers that are at least `events` behind.
    pub(super) fn laggards(&self, events: usize) -> impl Iterator<Item = &Arc<Reader>> {
        self.readers()
            .filter(move |reader| reader.lags(self.written(), events))
    }

    /// Asks those readers to report their next take. Returns false if none is that far behind.
    pub(super) fn watch_laggards(&mut self, events: usize) -> bool {
        let (mut found, written) = (false, self.written());
        for slot in &mut self.slots {
            let lags = |reader: &&Arc<Reader>| reader.lags(written, events);
            let Some(reader) = slot.reader.as_ref().filter(lags) else {
                // It may have been in the way of a waiter that has left.
                self.watched -= usize::from(mem::take(&mut slot.is_watched));
                continue;
            };
            // Under its lock it cannot take, so it either has moved or will see the request.
            let mut state = reader.state.lock();
            if lags(&reader) {
                (state.needs_review, found) = (true, true);
                self.watched += usize::from(!mem::replace(&mut slot.is_watched, true));
            }
        }
        found
    }

    /// Adds a reader, which gets what is written from now on.
    pub(super) fn attach(&mut self, handler: Recipients, status: Arc<WorkerStatus>) -> Arc<Reader> {
        let index = self.vacant.pop().unwrap_or_else(|| {
            // Most logs have one reader, and `push` alone would make room for four.
            self.slots.reserve_exact(usize::from(self.slots.is_empty()));
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        let reader = Arc::new(Reader {
            index,
            status,
            taken: AtomicU64::new(self.written()),
            is_called: AtomicBool::new(false),
            state: BriefLock::new(ReaderState {
                cursor: Some(self.tail.open(self.written_epoch)),
                position: self.written(),
                end: None,
                handler,
                idle_handler: Recipients::None,
                extra_items: VecDeque::new(),
                marks: VecDeque::new(),
                needs_review: false,
            }),
        });
        reader.status.finished.add(self.written());
        self.slots[index].reader.insert(reader).clone()
    }

    /// The reader gets no later event. With no backlog, its handler is let go here and now.
    pub(super) fn close(&mut self, reader: &Reader, after: &mut AfterUnlock) {
        let state = &mut *reader.state.lock();
        let Some(cursor) = state.cursor.as_mut().filter(|cursor| !cursor.is_closed()) else {
            return;
        };
        self.tail.close(cursor);
        state.end = Some(self.written());
        self.revoke_credit();
        reader.taken.store(CLOSED, Ordering::Relaxed);
        if state.position == self.written() && state.extra_items.is_empty() {
            after.rest().handlers.push(state.take_handler());
        }
        self.call(reader, after);
        // It may have been the one that was to wake the rest.
        self.review(reader, after);
    }

    /// Forgets a reader that has been closed.
    pub(super) fn remove(&mut self, reader: &Reader, after: &mut AfterUnlock) {
        let slot = &mut self.slots[reader.index];
        after.extend(slot.waker.take());
        slot.reader = None;
        self.vacant.push(reader.index);
        let marks = mem::take(&mut reader.state.lock().marks);
        after
            .rest()
            .epochs
            .extend(marks.into_iter().map(|(_, epoch)| epoch));
    }

    /// Makes an open reader look at its state, whether it is asleep or watching for records.
    pub(super) fn call(&mut self, reader: &Reader, after: &mut AfterUnlock) {
        reader.is_called.store(true, Ordering::Relaxed);
        after.extend(self.slots[reader.index].waker.take());
    }

    /// What a reader does under the queue's lock when it is asked to. Returns whether it was
    /// watched, and if so whether it was the last that a waiting publisher needed to move.
    pub(super) fn review(&mut self, reader: &Reader, after: &mut AfterUnlock) -> Option<bool> {
        if mem::take(&mut self.is_waking) {
            while let Some((_, waker)) = self.next_sleeper() {
                after.wake(waker);
            }
        }
        mem::take(&mut self.slots[reader.index].is_watched).then(|| {
            self.watched -= 1;
            self.watched == 0
        })
    }

    /// Notes that the reader, which has found nothing under this lock, goes to sleep.
    pub(super) fn park(&mut self, reader: &Reader, waker: Waker) -> Option<Waker> {
        let slot = &mut self.slots[reader.index];
        if !mem::replace(&mut slot.is_listed, true) {
            self.sleepers.push(reader.index);
        }
        self.must_wake = true;
        slot.waker.replace(waker)
    }

    /// One sleeping reader, whose review wakes the rest. That keeps a publish O(1).
    #[cold]
    pub(super) fn wake_one(&mut self) -> Option<Waker> {
        self.must_wake = false;
        loop {
            let (index, waker) = self.next_sleeper()?;
            let (written, slot) = (self.written(), &mut self.slots[index]);
            let Some(reader) = slot.reader.as_ref().filter(|_| !self.sleepers.is_empty()) else {
                return Some(waker);
            };
            let mut state = reader.state.lock();
            if state.position < written {
                (state.needs_review, self.is_waking) = (true, true);
                return Some(waker);
            }
            // Something else has woken it, and it has the record already. It might not review
            // until its handler returns, so another must wake the rest.
            drop(state);
            slot.waker = Some(waker);
        }
    }

    fn next_sleeper(&mut self) -> Option<(usize, Waker)> {
        loop {
            let index = self.sleepers.pop()?;
            let slot = &mut self.slots[index];
            slot.is_listed = false;
            if let Some(waker) = slot.waker.take() {
                return Some((index, waker));
            }
        }
    }

    /// The records that the reader has not finished, taken or not.
    pub(super) fn unfinished(&self, reader: &Reader) -> u64 {
        let end = reader.state.lock().end.unwrap_or(self.written());
        end.saturating_sub(reader.status.finished.get())
    }
}

impl Reader {
    fn lags(&self, written: u64, events: usize) -> bool {
        written.saturating_sub(self.taken.load(Ordering::Relaxed)) >= events as u64
    }

    /// Takes up to `max` records into the empty `batch`.
    #[inline]
    pub(super) fn take(&self, state: &mut ReaderState, batch: &mut Batch, max: usize) -> usize {
        let count = state
            .cursor
            .as_mut()
            .map_or(0, |cursor| cursor.take(batch, max));
        state.position += count as u64;
        if count > 0 && state.end.is_none() {
            self.taken.store(state.position, Ordering::Relaxed);
        }
        count
    }

    /// Hands out the holds of the flushes that it has caught up with.
    #[inline]
    pub(super) fn pass_marks(&self, state: &mut ReaderState, after: &mut AfterUnlock) {
        while let Some((until, _)) = state.marks.front()
            && self.status.finished.get() >= state.end.map_or(*until, |end| end.min(*until))
        {
            after
                .rest()
                .epochs
                .extend(state.marks.pop_front().map(|(_, epoch)| epoch));
        }
    }
}

/// What a closed reader had not taken. A flush that waited for it waits until this is dropped.
pub(super) struct Backlog {
    pub(super) cursor: Option<Cursor>,
    pub(super) extra_items: VecDeque<Item>,
    pub(super) handler: Recipients,
    _marks: VecDeque<(u64, Arc<Epoch>)>,
}

impl ReaderState {
    /// Whether a flush waits for this reader.
    pub(super) fn is_awaited(&self) -> bool {
        !self.marks.is_empty()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.end.is_some()
    }

    fn take_handler(&mut self) -> Recipients {
        // `handler` still holds it, so no destructor runs here.
        self.idle_handler = Recipients::None;
        mem::take(&mut self.handler)
    }

    /// Takes the backlog away from a reader that has been closed, even while its handler is stuck.
    pub(super) fn take_backlog(&mut self) -> Option<Backlog> {
        *self.end.as_mut()? = self.position;
        Some(Backlog {
            cursor: self.cursor.take(),
            extra_items: mem::take(&mut self.extra_items),
            handler: self.take_handler(),
            _marks: self.marks.clone(),
        })
    }
}
