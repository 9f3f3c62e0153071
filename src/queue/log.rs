//! A lane's batches and cursors, as plain data.
//!
//! It is used under the lane's lock, so it never drops an event or a handler, and never wakes anybody:
//! it hands them back.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::Epoch;
use super::batch::{Batch, Roster};
use super::spares::Spares;
use crate::dispatch::WorkerStatus;
use crate::event::Parcel;
use crate::worker::Member;

/// The most batches that a worker takes at once, which bounds its own memory.
const MAX_TAKEN: usize = 16;

pub(super) type Batches = VecDeque<Arc<Batch>>;
pub(super) type Wakers = SmallVec<[Waker; 8]>;

/// One worker's place in a lane.
#[derive(Clone)]
pub(crate) struct CursorId {
    index: usize,
    pub(crate) status: Arc<WorkerStatus>,
}

pub(super) struct Cursor {
    pub(super) status: Arc<WorkerStatus>,
    /// Whom it delivers to, unless the events bring rosters.
    pub(super) member: Option<Member>,
    /// The number of its next batch; `None` once it has left.
    next: Option<u64>,
    /// Batches for it alone: redeliveries and, once it has left, its backlog.
    pub(super) own: Batches,
    /// Events handed to the worker so far.
    taken: u64,
    pub(super) waker: Option<Waker>,
}

#[derive(Default)]
struct Slot {
    cursor: Option<Cursor>,
    /// Whether the index is in `idle`, which outlasts the cursor so that leaving is O(1).
    listed: bool,
}

struct Sealed {
    batch: Arc<Batch>,
    /// The position of its first event among all that were pushed.
    start: u64,
    untaken: u32,
}

#[derive(Default)]
pub(super) struct Log {
    open: Batch,
    /// The open batch's number. The sealed ones come just before it.
    number: u64,
    pushed: u64,
    /// Events that some cursor has not taken.
    pub(super) waiting: usize,
    /// Cursors that have not left.
    pub(super) live: u32,
    /// Whether an idle cursor has been woken to wake the rest.
    relaying: bool,
    idle: Vec<usize>,
    sealed: VecDeque<Sealed>,
    slots: Vec<Slot>,
    vacant: Vec<usize>,
    pub(super) spares: Spares,
}

impl Cursor {
    pub(super) fn has_left(&self) -> bool {
        self.next.is_none()
    }
}

impl Log {
    /// Adds an event, and says whether it began a batch. No batch grows beyond `limit`.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        parcel: Parcel,
        roster: Option<&Arc<Roster>>,
        limit: usize,
        epoch_id: u64,
        hold: impl FnOnce() -> Option<Arc<Epoch>>,
    ) -> bool {
        let begins =
            self.open.len() == 0 || self.open.len() >= limit || self.open.epoch_id != epoch_id;
        if begins {
            self.seal();
            self.open.join(hold(), epoch_id);
        }
        self.open.push(parcel, roster, self.number);
        self.pushed += 1;
        self.waiting += 1;
        begins
    }

    #[inline(never)]
    fn seal(&mut self) {
        if self.open.len() == 0 {
            return;
        }
        let start = self.pushed - self.open.len() as u64;
        let batch = self.spares.seal(&mut self.open);
        self.sealed.push_back(Sealed {
            batch,
            start,
            untaken: self.live,
        });
        self.number += 1;
    }

    /// Adds a cursor, which gets what is pushed from now on.
    pub(super) fn attach(&mut self, status: Arc<WorkerStatus>, member: Option<Member>) -> CursorId {
        self.seal();
        self.live += 1;
        let index = self.vacant.pop().unwrap_or_else(|| {
            // Most lanes have one cursor, and `push` alone would make room for four.
            self.slots.reserve_exact(usize::from(self.slots.is_empty()));
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        let (next, own) = (Some(self.number), Batches::new());
        self.slots[index].cursor = Some(Cursor {
            status: status.clone(),
            member,
            next,
            own,
            taken: 0,
            waker: None,
        });
        CursorId { index, status }
    }

    /// `None` once the cursor has been removed.
    pub(super) fn cursor(&mut self, id: &CursorId) -> Option<&mut Cursor> {
        self.slots[id.index]
            .cursor
            .as_mut()
            .filter(|cursor| Arc::ptr_eq(&cursor.status, &id.status))
    }

    /// The cursor of a lane that has only one.
    pub(super) fn only_cursor(&mut self) -> Option<&mut Cursor> {
        self.slots.first_mut()?.cursor.as_mut()
    }

    /// Gives the cursor its backlog as its own, so that it holds up nobody, and ends its share.
    pub(super) fn leave(&mut self, id: &CursorId) {
        let Some(cursor) = self.cursor(id).filter(|cursor| !cursor.has_left()) else {
            return;
        };
        let mut own = mem::take(&mut cursor.own);
        self.seal();
        self.take_shared(id.index, &mut own, usize::MAX, usize::MAX);
        self.live -= 1;
        if let Some(cursor) = self.cursor(id) {
            (cursor.next, cursor.own) = (None, own);
        }
    }

    /// Forgets a cursor that has left.
    pub(super) fn remove(&mut self, id: &CursorId) -> Option<Cursor> {
        self.cursor(id)?;
        self.vacant.push(id.index);
        self.slots[id.index].cursor.take()
    }

    /// Moves up to `limit` events into the empty `hand`. Returns whether more are waiting.
    pub(super) fn take(&mut self, id: &CursorId, hand: &mut Batches, limit: usize) -> bool {
        let number = self.number;
        let Some(cursor) = self.cursor(id) else {
            return false;
        };
        if let Some(batch) = cursor.own.pop_front() {
            cursor.taken += batch.len() as u64;
            hand.push_back(batch);
            return true;
        }
        if cursor.next == Some(number) {
            self.seal();
        }
        let taken = self.take_shared(id.index, hand, MAX_TAKEN, limit);
        let (number, open) = (self.number, self.open.len());
        let Some(cursor) = self.cursor(id) else {
            return false;
        };
        cursor.taken += taken as u64;
        cursor.next != Some(number) || open > 0
    }

    fn take_shared(
        &mut self,
        index: usize,
        hand: &mut Batches,
        batches: usize,
        limit: usize,
    ) -> usize {
        let Some(Cursor {
            next: Some(next), ..
        }) = &mut self.slots[index].cursor
        else {
            return 0;
        };
        let mut taken = 0;
        while *next < self.number && hand.len() < batches {
            let at = self.sealed.len() - (self.number - *next) as usize;
            let sealed = &mut self.sealed[at];
            if taken + sealed.batch.len() > limit {
                break;
            }
            taken += sealed.batch.len();
            sealed.untaken -= 1;
            *next += 1;
            if sealed.untaken > 0 {
                hand.push_back(sealed.batch.clone());
            } else {
                // Whoever must take a batch must take all later ones, so this one is the oldest.
                self.waiting -= sealed.batch.len();
                hand.extend(self.sealed.pop_front().map(|sealed| sealed.batch));
            }
        }
        taken
    }

    /// Takes the oldest event off a lane with one cursor, and its batch if that is then empty.
    pub(super) fn pop_oldest(
        &mut self,
        inspect: impl FnOnce(&Batch),
    ) -> Option<(Parcel, Option<Arc<Batch>>)> {
        if self.sealed.is_empty() {
            self.seal();
        }
        let oldest = self.sealed.front_mut()?;
        inspect(&oldest.batch);
        let parcel = Arc::get_mut(&mut oldest.batch)
            .expect("no cursor has taken it")
            .pop()?;
        oldest.start += 1;
        self.waiting -= 1;
        if oldest.batch.len() > 0 {
            return Some((parcel, None));
        }
        if let Some(Cursor {
            next: Some(next), ..
        }) = self.only_cursor()
        {
            *next += 1;
        }
        Some((parcel, self.sealed.pop_front().map(|sealed| sealed.batch)))
    }

    /// Shared events that `cursor` has not taken.
    fn lag(&self, cursor: &Cursor) -> u64 {
        match cursor.next.map(|next| (self.number - next) as usize) {
            None => 0,
            Some(0) => self.open.len() as u64,
            Some(behind) => self.pushed - self.sealed[self.sealed.len() - behind].start,
        }
    }

    /// Events that the cursor has not finished, taken or not.
    pub(super) fn queued(&self, id: &CursorId) -> u64 {
        let cursor = self.slots[id.index].cursor.as_ref();
        cursor
            .filter(|cursor| Arc::ptr_eq(&cursor.status, &id.status))
            .map_or(0, |cursor| {
                let own: usize = cursor.own.iter().map(|batch| batch.len()).sum();
                self.lag(cursor) + own as u64 + cursor.taken - cursor.status.finished.get()
            })
    }

    /// The workers that are at least `events` behind.
    pub(super) fn laggards(&self, events: usize) -> impl Iterator<Item = &Arc<WorkerStatus>> {
        let cursors = self.slots.iter().filter_map(|slot| slot.cursor.as_ref());
        cursors
            .filter(move |cursor| self.lag(cursor) >= events as u64)
            .map(|cursor| &cursor.status)
    }

    /// Notes that the cursor has nothing to do. Returns the waker that `waker` replaces.
    pub(super) fn park(&mut self, id: &CursorId, waker: &Waker) -> Option<Waker> {
        if !mem::replace(&mut self.slots[id.index].listed, true) {
            self.idle.push(id.index);
        }
        self.cursor(id)?.waker.replace(waker.clone())
    }

    /// One idle cursor, whose next `take` wakes the rest. That keeps a publish O(1).
    #[inline(always)]
    pub(super) fn begin_relay(&mut self) -> Option<Waker> {
        if self.idle.is_empty() || self.relaying {
            return None;
        }
        let first = self.next_idle();
        self.relaying = first.is_some();
        first
    }

    /// The cursors that a relay under way has yet to wake.
    pub(super) fn end_relay(&mut self, woken: &mut Wakers) {
        if mem::take(&mut self.relaying) {
            woken.extend(std::iter::from_fn(|| self.next_idle()));
        }
    }

    fn next_idle(&mut self) -> Option<Waker> {
        loop {
            let slot = &mut self.slots[self.idle.pop()?];
            slot.listed = false;
            if let Some(waker) = slot.cursor.as_mut().and_then(|cursor| cursor.waker.take()) {
                return Some(waker);
            }
        }
    }
}
