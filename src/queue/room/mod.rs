//! Waiting for room: who gets the next free place.

mod request;

pub(crate) use request::RoomRequest;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::list::ListReader;
use super::{AfterUnlock, Queue, State, Store};
use crate::runtime::time::Instant;
use crate::runtime::wait::graph::{self, Actor, Actors};
use crate::runtime::wait::{Signal, WaitList};

/// How long an empty queue keeps its places for futures that have been woken and are not polled.
const GRANT_KEPT_FOR: Duration = Duration::from_secs(1);

/// How a publisher waits for room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitMode {
    Never,
    Blocking,
    BlockingFor(Duration),
    Async,
}

pub(crate) enum NoRoom {
    Full,
    Timeout,
}

#[derive(Default)]
pub(super) struct Waiters {
    list: WaitList,
    /// Counts the times that all of them were told to look again.
    interrupts: u64,
    /// For those whose wait could close a circle. Which workers they wait for changes whenever a
    /// reader moves, so they are told of that.
    moved: Arc<Signal>,
    is_listened_to: bool,
    /// Whether a future has ever waited here.
    has_had_futures: bool,
    /// When a place was last granted, if one may have gone to a future.
    granted_at: Option<Instant>,
    /// Whether somebody may be waiting who does not look for unused grants.
    has_waiter_without_timer: bool,
}

/// Who reads a receiver, as far as the bus knows.
#[derive(Clone, Copy)]
pub(super) enum LastRead {
    /// Nobody yet. This thread made it.
    Never(Actor),
    Thread(Actor),
    /// A task on this thread, with the address of its waker.
    Task(Actor, usize),
}

impl LastRead {
    pub(super) fn unread() -> Self {
        Self::Never(graph::this_thread())
    }

    /// Who may have to run for the receiver to be read. A guess that is wrong only uses headroom,
    /// so guesses are left out once the headroom is full, where they would fail a publish.
    fn actors(self, is_headroom_full: bool) -> Actors {
        let is_on_tokio = cfg!(feature = "tokio");
        match self {
            Self::Never(_) if is_headroom_full => Actors::new(),
            Self::Never(maker) => [maker, Actor::EXECUTOR, Actor::MAIN_LOOP]
                .into_iter()
                .collect(),
            Self::Task(thread, _)
                if !is_headroom_full || (is_on_tokio && thread == Actor::EXECUTOR) =>
            {
                [thread, Actor::EXECUTOR].into_iter().collect()
            }
            Self::Thread(thread) | Self::Task(thread, _) => Actors::from_elem(thread, 1),
        }
    }

    #[inline]
    pub(super) fn now(task: Option<&Waker>) -> Self {
        match task {
            None => Self::Thread(graph::this_thread()),
            Some(waker) if graph::is_in_task() => Self::Task(Actor::EXECUTOR, waker.data().addr()),
            Some(waker) => Self::Task(graph::this_thread(), waker.data().addr()),
        }
    }
}

impl Store {
    #[inline]
    pub(super) fn has_room(&mut self, places: usize) -> bool {
        match self {
            Self::Log(log) => log.has_room(places),
            Self::List(list) => list.len() < places,
        }
    }

    fn used(&mut self) -> usize {
        match self {
            Self::Log(log) => log.waiting(),
            Self::List(list) => list.len(),
        }
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        match self {
            Self::Log(log) => log.tail.readers() == 0,
            Self::List(list) => !list.is_open,
        }
    }
}

impl Queue {
    /// How many places the fast path may count on: those that are not granted, or none while anybody
    /// waits. If a grant may be a future's it is none too, since an async newcomer must give way to that.
    #[inline]
    pub(super) fn unreserved(&self, waiters: Option<&Waiters>) -> usize {
        let Some(waiters) = waiters else {
            return self.settings.capacity;
        };
        let granted = waiters.list.granted();
        match waiters.list.has_waiting() || (granted > 0 && waiters.has_had_futures) {
            true => 0,
            false => self.settings.capacity.saturating_sub(granted),
        }
    }

    /// Whether this publisher may add an event now.
    #[inline]
    pub(super) fn admits(&self, state: &mut State, request: &RoomRequest) -> bool {
        let waiters = state.waiters.as_deref();
        let places = if request.with_headroom.contains(&self.id) {
            self.settings.capacity + self.settings.headroom
        } else if waiters.is_some_and(|waiters| waiters.list.is_granted(request.ticket)) {
            return true;
        } else if request.goes_first {
            self.settings.capacity
        } else if let Some(Waiters { list, .. }) = waiters {
            if list.has_waiting() || (list.granted() > 0 && request.gives_way) {
                return false;
            }
            self.settings.capacity.saturating_sub(list.granted())
        } else {
            self.settings.capacity
        };
        state.store.has_room(places)
    }

    /// Gives the free places to those who have waited longest, and sees to it that a reader calls
    /// this again for the others.
    #[inline]
    pub(super) fn grant_room(&self, state: &mut State, after: &mut AfterUnlock) {
        if let Some(waiters) = state.waiters.as_deref_mut()
            && waiters.list.has_waiting()
        {
            self.grant_to(waiters, &mut state.store, after);
        }
    }

    fn grant_to(&self, waiters: &mut Waiters, store: &mut Store, after: &mut AfterUnlock) {
        waiters.tell_of_move(after);
        if store.is_closed() {
            return waiters.list.grant(usize::MAX, after);
        }
        loop {
            let places = self
                .settings
                .capacity
                .saturating_sub(waiters.list.granted());
            let used = store.used();
            if places > used && waiters.has_had_futures {
                waiters.granted_at = Some(Instant::now());
            }
            waiters.list.grant(places.saturating_sub(used), after);
            let Store::Log(log) = store else { return };
            log.revoke_credit();
            // If the laggards have all moved since they were counted, there is room after all.
            if !waiters.list.has_waiting() || used == 0 || log.watch_laggards(self.lag(waiters)) {
                return;
            }
        }
    }

    /// How far behind a reader must be to keep the next waiter from its place.
    fn lag(&self, waiters: &Waiters) -> usize {
        let places = self
            .settings
            .capacity
            .saturating_sub(waiters.list.granted());
        places.max(1)
    }

    /// A log's reader has moved. Its move frees room only if it `was_last` of the laggards.
    pub(super) fn reader_moved(&self, state: &mut State, was_last: bool, after: &mut AfterUnlock) {
        match &mut state.waiters {
            Some(waiters) if !was_last => waiters.tell_of_move(after),
            _ => self.grant_room(state, after),
        }
    }

    /// Takes back the old grants of an empty queue, and says whether there were any. Their holders
    /// join again when they run, with the tickets that they had.
    fn revoke_unused_grants(&self) -> bool {
        self.locked(|state, after| {
            let Some(waiters) = &mut state.waiters else {
                return false;
            };
            let is_old = |at: Instant| at.elapsed() >= GRANT_KEPT_FOR;
            let is_due = waiters.list.granted() > 0
                && state.store.used() == 0
                && waiters.granted_at.is_some_and(is_old);
            if is_due {
                waiters.list.revoke_grants();
                self.grant_room(state, after);
            }
            is_due
        })
    }

    pub(super) fn leave_wait_list(&self, ticket: u64) {
        let _dropped_unlocked = self.locked(|state, after| {
            let waker = state.waiters.as_mut()?.list.leave(ticket);
            self.grant_room(state, after);
            waker
        });
    }

    fn has_only_granted_waiters(&self) -> bool {
        let state = self.state.lock();
        let list = state.waiters.as_ref().map(|waiters| &waiters.list);
        list.is_some_and(|list| list.granted() > 0 && !list.has_waiting())
    }

    /// Whether it is a receiver that a task reads, and half its headroom is in use.
    pub(crate) fn is_flooded(&self) -> bool {
        let limit = self.settings.capacity + self.settings.headroom / 2;
        matches!(&self.state.lock().store, Store::List(list)
            if matches!(list.reader, ListReader::Receiver(LastRead::Task(..))) && list.len() >= limit)
    }

    /// Makes every waiting publisher look again, as when shutdown begins.
    pub(crate) fn interrupt_waiters(&self) {
        self.locked(|state, after| {
            if let Some(waiters) = &mut state.waiters {
                waiters.interrupt(after);
            }
        });
    }
}

impl Waiters {
    fn interrupt(&mut self, after: &mut AfterUnlock) {
        self.interrupts += 1;
        self.list.wake_all(after);
    }

    fn tell_of_move(&mut self, after: &mut AfterUnlock) {
        if std::mem::take(&mut self.is_listened_to) {
            after.wake(self.moved.clone().into());
        }
    }
}
