//! A queue's lock, and what workers and subscriptions do under it.

use std::mem;
use std::sync::Arc;
use std::task::Waker;

use crossbeam::utils::CachePadded;

use super::batch::{Batch, Roster};
use super::log::{Batches, Cursor, CursorId, Log, Wakers};
use super::ring::{Outlet, Ring};
use super::{Epoch, Epochs, Overflow};
use crate::dispatch::{Dispatcher, WorkerStatus};
use crate::event::Parcel;
use crate::runtime::sync::atomic::{AtomicU64, Ordering};
use crate::runtime::sync::{BriefGuard, BriefLock, next_id};
use crate::runtime::wait::graph::Puller;
use crate::runtime::wait::{Signal, wake};
use crate::worker::{Count, Member, RedeliverError, Shared};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Settings {
    pub(crate) capacity: usize,
    pub(crate) overflow: Overflow,
    pub(crate) headroom: usize,
}

/// Who empties a lane.
pub(crate) enum Drive {
    /// A dispatcher's workers, which `flush` waits for.
    Workers(Arc<dyn Dispatcher>, Arc<Epochs>),
    /// A receiver, in its own time.
    Receiver(Puller),
}

pub(crate) struct Lane {
    pub(crate) id: u64,
    pub(crate) settings: Settings,
    pub(crate) drive: Drive,
    /// Notified when a publisher that found the lane full should look again.
    pub(crate) room: Arc<Signal>,
    pub(super) shared: Arc<Shared>,
    pub(super) ring: Option<Box<Ring>>,
    /// Moves when there is something for a worker that had caught up, so it can look without the lock.
    news: CachePadded<AtomicU64>,
    pub(super) state: BriefLock<State>,
}

pub(super) struct State {
    pub(super) log: Log,
    pub(super) outlet: Option<Outlet>,
    pub(super) audience: Audience,
}

/// Who listens to `room`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Audience {
    Nobody,
    Publishers,
    /// A handler's wait depends on which workers are behind, so it is told of every take.
    Handlers,
}

/// What a worker holds between two takes.
#[derive(Default)]
pub(super) struct Hand {
    pub(super) batches: Batches,
    /// Emptied batches, to give back.
    pub(super) spent: Vec<Arc<Batch>>,
    /// Let go whenever the worker sleeps, so that a cancel can release the handler without it.
    pub(super) member: Option<Member>,
    pub(super) behind: bool,
    news: u64,
    ring_head: u64,
}

pub(super) enum Taken {
    Some,
    Nothing,
    Ended,
}

pub(crate) enum Pulled {
    Event(Parcel),
    Nothing,
    Ended,
}

impl Lane {
    pub(crate) fn new(
        settings: Settings,
        drive: Drive,
        shared: &Arc<Shared>,
        with_ring: bool,
    ) -> Arc<Self> {
        let (ring, outlet) = with_ring.then(|| Ring::new(settings.capacity)).unzip();
        Arc::new(Self {
            id: next_id(),
            settings,
            drive,
            room: Arc::default(),
            shared: shared.clone(),
            ring: ring.map(Box::new),
            news: CachePadded::default(),
            state: BriefLock::new(State {
                log: Log::default(),
                outlet,
                audience: Audience::Nobody,
            }),
        })
    }

    /// Locks the lane with its ring frozen, so that the log is the whole truth and stays so.
    #[inline(always)]
    pub(super) fn lock(&self) -> BriefGuard<'_, State> {
        let mut state = self.state.lock();
        if self.ring.is_some() {
            self.collect(&mut state, true);
        }
        state
    }

    /// Moves events from the ring, if there is one, to the log.
    #[inline(never)]
    fn collect(&self, state: &mut State, freeze: bool) {
        let (Some(ring), Some(outlet)) = (&self.ring, &mut state.outlet) else {
            return;
        };
        let sink = |parcel: Parcel, epoch: &Arc<Epoch>| {
            parcel.prefetch();
            if state
                .log
                .push(parcel, None, self.batch_limit(), epoch.id, || {
                    Some(epoch.clone())
                })
            {
                self.announce();
            }
        };
        if freeze {
            ring.freeze(outlet, sink)
        } else {
            ring.drain(outlet, sink)
        }
    }

    #[inline(always)]
    pub(super) fn batch_limit(&self) -> usize {
        self.settings.capacity.min(Batch::MAX_LEN)
    }

    pub(super) fn hold(&self, epoch_id: u64) -> Option<Arc<Epoch>> {
        match &self.drive {
            Drive::Workers(_, epochs) => Some(epochs.hold(epoch_id)),
            Drive::Receiver(_) => None,
        }
    }

    /// Call with the lock held. It is only a hint: what it announces is read under the lock.
    #[inline]
    pub(super) fn announce(&self) {
        self.news
            .store(self.news.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn has_news(&self, hand: &Hand) -> bool {
        self.news.load(Ordering::Relaxed) != hand.news
            || self
                .ring
                .as_ref()
                .is_some_and(|ring| ring.is_filled(hand.ring_head))
    }

    /// Adds a cursor for `member` or, on a shard, for the events' rosters.
    pub(crate) fn attach(&self, member: Option<Member>) -> CursorId {
        self.lock()
            .log
            .attach(WorkerStatus::new(Some(self.room.clone())), member)
    }

    /// The cursor gets no later event. With no backlog, its handler is let go here and now.
    pub(crate) fn leave(&self, id: &CursorId) {
        let mut state = self.lock();
        let _epoch = state.outlet.as_mut().and_then(|outlet| outlet.epoch.take());
        state.log.leave(id);
        let (mut woken, mut _member) = (Wakers::new(), None);
        if let Some(cursor) = state.log.cursor(id) {
            woken.extend(cursor.waker.take());
            _member = cursor.member.take_if(|_| cursor.own.is_empty());
        }
        // The cursor may have been the one that was to wake the rest.
        state.log.end_relay(&mut woken);
        self.announce();
        self.unlock(state, woken, true);
    }

    /// Drops the backlog of a cursor that has left, as far as nobody wants it any more.
    pub(crate) fn discard(&self, id: &CursorId) {
        let aborted = |member: &Member| member.subscriber().aborted.is_open();
        let mut state = self.state.lock();
        let Some(cursor) = state.log.cursor(id).filter(|cursor| cursor.has_left()) else {
            return;
        };
        let unwanted = |batch: &Arc<Batch>| {
            let rostered = batch
                .rosters()
                .iter()
                .flat_map(|roster| roster.members.iter());
            rostered.chain(&cursor.member).all(aborted)
        };
        if cursor.own.iter().all(unwanted) {
            let backlog = write_off(cursor);
            drop(state);
            self.shared.discard([backlog]);
        }
    }

    /// Forgets a cursor. Whatever it had left is counted as dropped.
    pub(crate) fn remove(&self, id: &CursorId) {
        self.leave(id);
        let mut state = self.state.lock();
        let backlog = state.log.cursor(id).map(write_off);
        let _cursor = state.log.remove(id);
        drop(state);
        self.shared.discard(backlog);
    }

    /// Lets go of the ring's epoch, which a flush is about to wait for.
    pub(crate) fn release_epoch(&self) {
        if self.ring.is_some() {
            let _dropped_unlocked = self
                .lock()
                .outlet
                .as_mut()
                .and_then(|outlet| outlet.epoch.take());
        }
    }

    /// Events that the cursor has not finished.
    pub(crate) fn queued(&self, id: &CursorId) -> u64 {
        let mut state = self.state.lock();
        self.collect(&mut state, false);
        state.log.queued(id)
    }

    /// Queues an event for one cursor only, ahead of its shared ones.
    pub(crate) fn resend(
        &self,
        id: &CursorId,
        parcel: &Parcel,
        roster: Option<&Arc<Roster>>,
    ) -> Result<(), RedeliverError> {
        let local = self.shared.thread();
        let mut state = self.state.lock();
        let cursor = state.log.cursor(id).filter(|cursor| !cursor.has_left());
        let cursor = cursor.ok_or(RedeliverError::Closed)?;
        if cursor.own.len() >= self.settings.capacity + self.settings.headroom {
            return Err(RedeliverError::Full);
        }
        let mut batch = Batch::default();
        batch.push(parcel.clone(), roster, 0);
        batch.join(self.hold(local.epoch()), 0);
        batch.cause = local.cause();
        cursor.own.push_back(Arc::new(batch));
        let woken = cursor.waker.take().into_iter().collect();
        local.add(Count::Accepted, 1);
        self.announce();
        self.unlock(state, woken, false);
        Ok(())
    }

    /// Fills the empty `hand`. If there is nothing, `waker` is woken when there is.
    pub(super) fn take(&self, id: &CursorId, hand: &mut Hand, waker: Option<&Waker>) -> Taken {
        let mut state = self.state.lock();
        hand.spent
            .drain(..)
            .for_each(|spent| state.log.spares.recycle(spent));
        if self.ring.is_some() {
            self.collect(&mut state, false);
        }
        let capacity = self.settings.capacity;
        let mut before = state.log.waiting;
        hand.behind = state.log.take(id, &mut hand.batches, capacity);
        if hand.batches.is_empty() && waker.is_some() && self.ring.is_some() {
            // An open ring wakes nobody.
            self.collect(&mut state, true);
            before = state.log.waiting;
            hand.behind = state.log.take(id, &mut hand.batches, capacity);
        }
        hand.news = self.news.load(Ordering::Relaxed);
        if let (Some(ring), Some(outlet)) = (&self.ring, &state.outlet) {
            ring.grant(
                outlet,
                capacity.saturating_sub(state.log.waiting),
                capacity / 8,
            );
            hand.ring_head = outlet.head();
        }
        let mut woken = Wakers::new();
        state.log.end_relay(&mut woken);
        let mut _replaced = None;
        let taken = match state.log.cursor(id) {
            Some(cursor) if !hand.batches.is_empty() => {
                if hand.member.is_none() {
                    hand.member.clone_from(&cursor.member);
                }
                Taken::Some
            }
            Some(cursor) if !cursor.has_left() => {
                if let Some(waker) = waker {
                    // The cursor still has a clone, so no destructor runs here.
                    hand.member = None;
                    _replaced = state.log.park(id, waker);
                }
                Taken::Nothing
            }
            _ => Taken::Ended,
        };
        let moved = state.log.waiting < before
            || (state.audience == Audience::Handlers && !hand.batches.is_empty());
        self.unlock(state, woken, moved);
        taken
    }

    /// Takes one event off a receiver's lane. If there is nothing, `waker` is woken when there is.
    pub(crate) fn pull(&self, id: &CursorId, waker: &Waker) -> Pulled {
        let mut state = self.state.lock();
        // The one waker of this lane has been woken, if a relay began.
        state.log.end_relay(&mut Wakers::new());
        let Some(cursor) = state.log.cursor(id) else {
            return Pulled::Ended;
        };
        let ended = cursor.has_left();
        let own = cursor
            .own
            .front_mut()
            .and_then(Arc::get_mut)
            .and_then(Batch::pop);
        if cursor.own.front().is_some_and(|batch| batch.len() == 0) {
            cursor.own.pop_front();
        }
        let parcel = own.or_else(|| {
            let (parcel, emptied) = state.log.pop_oldest(|_| ())?;
            emptied
                .into_iter()
                .for_each(|batch| state.log.spares.recycle(batch));
            Some(parcel)
        });
        match parcel {
            Some(parcel) => {
                self.unlock(state, Wakers::new(), true);
                Pulled::Event(parcel)
            }
            None if ended => Pulled::Ended,
            None => {
                state.log.park(id, waker);
                Pulled::Nothing
            }
        }
    }

    /// Unlocks, and only then wakes workers and, if the lane has `moved`, publishers.
    fn unlock(&self, mut state: BriefGuard<'_, State>, woken: Wakers, moved: bool) {
        let notify =
            moved && mem::replace(&mut state.audience, Audience::Nobody) != Audience::Nobody;
        drop(state);
        if notify {
            self.room.notify();
        }
        woken.into_iter().for_each(wake);
    }
}

/// Counts an event that will never reach its recipients as dropped, and returns how many they are.
pub(super) fn count_dropped(roster: Option<&Arc<Roster>>, member: &Option<Member>) -> u64 {
    let members = roster.map_or(member.as_slice(), |roster| &roster.members);
    members
        .iter()
        .for_each(|member| member.subscriber().count(Count::Dropped, 1));
    members.len() as u64
}

/// Counts a cursor's own batches as dropped, and hands them and its member over to be dropped.
fn write_off(cursor: &mut Cursor) -> (Batches, Option<Member>) {
    for batch in &cursor.own {
        for index in 0..batch.len() {
            count_dropped(
                batch.roster(index).inspect(|roster| roster.withdraw()),
                &cursor.member,
            );
        }
    }
    (mem::take(&mut cursor.own), cursor.member.take())
}
