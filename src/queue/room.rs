//! Waiting for room: who gets the next free place, and whether a publisher may wait at all.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use smallvec::SmallVec;

use super::list::ListReader;
use super::{AfterUnlock, Overflow, Queue, State, Store};
use crate::runtime::sync::{next_id, patience, thread, thread_local};
use crate::runtime::time::Instant;
use crate::runtime::wait::graph::{self, Actor, Actors};
use crate::runtime::wait::{self, Latch, Listener, Signal, WaitList};

/// How long an empty queue keeps its places for futures that have been woken and are not polled.
const GRANT_KEPT_FOR: Duration = Duration::from_secs(1);
/// How often a publisher gives up its place in one full queue to wait for another.
const MOST_CHANGES: u8 = 3;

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
    /// so guesses are left out once the headroom is `used_up`, where they would fail a publish.
    fn actors(self, used_up: bool) -> Actors {
        let is_on_tokio = cfg!(feature = "tokio");
        match self {
            Self::Never(_) if used_up => Actors::new(),
            Self::Never(maker) => [maker, Actor::EXECUTOR, Actor::MAIN_LOOP]
                .into_iter()
                .collect(),
            Self::Task(thread, _) if !used_up || (is_on_tokio && thread == Actor::EXECUTOR) => {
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

thread_local! {
    /// Whether a future has ever waited for room on this thread.
    static HAS_WAITING_TASKS: Cell<bool> = const { Cell::new(false) };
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
    /// How many places the fast path may count on: none while anybody waits, or has yet to use a place.
    #[inline]
    pub(super) fn unreserved(&self, waiters: Option<&Waiters>) -> usize {
        match waiters {
            Some(waiters) if waiters.list.has_waiting() || waiters.list.granted() > 0 => 0,
            _ => self.settings.capacity,
        }
    }

    /// Whether this publisher may add an event now.
    #[inline]
    pub(super) fn admits(&self, state: &mut State, request: &RoomRequest) -> bool {
        let waiters = state.waiters.as_deref();
        let places = if request.overdrawn.contains(&self.id) {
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
            return waiters.list.grant(usize::MAX, &mut after.wakers);
        }
        loop {
            let places = self
                .settings
                .capacity
                .saturating_sub(waiters.list.granted());
            let used = store.used();
            waiters
                .list
                .grant(places.saturating_sub(used), &mut after.wakers);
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

    /// Takes back the grants of an empty queue. Their holders join again when they run, as old as before.
    fn revoke_unused_grants(&self) {
        self.locked(|state, after| {
            if let (0, Some(waiters)) = (state.store.used(), &mut state.waiters) {
                waiters.list.revoke_grants();
                self.grant_room(state, after);
            }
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
                waiters.interrupts += 1;
                waiters.list.wake_all(&mut after.wakers);
            }
        });
    }
}

impl Waiters {
    fn tell_of_move(&mut self, after: &mut AfterUnlock) {
        if std::mem::take(&mut self.is_listened_to) {
            after.wakers.push(self.moved.clone().into());
        }
    }
}

/// One publish's standing with the queues that it has found full. It waits for one at a time.
pub(crate) struct RoomRequest {
    mode: WaitMode,
    /// 0 until it first waits. It keeps its ticket, and so its age, from queue to queue.
    ticket: u64,
    deadline: Option<Instant>,
    waiting_in: Option<Arc<Queue>>,
    /// Queues whose headroom it may use, since waiting for them could deadlock.
    overdrawn: SmallVec<[u64; 2]>,
    /// Whether it ignores other waiters. They may be tasks that cannot run while it blocks.
    goes_first: bool,
    /// Whether it has yet to let those run who were granted a place. Without that, the first of
    /// several tasks that are woken together would take all the room, every time.
    gives_way: bool,
    /// Whether it has let its task's other futures run, in case one of them reads the queue.
    has_yielded: bool,
    /// How often it has left one queue to wait for another.
    changes: u8,
}

/// What a publisher finds when it joins the wait list.
enum Joined {
    /// It is worth trying again now.
    Over,
    WouldDeadlock,
    /// The receiver was last read by this very task.
    OwnReceiver,
    Waits {
        interrupts: u64,
        moved: Option<Listener<Arc<Signal>>>,
        awaited: Actors,
        is_brief: bool,
        /// Whether futures that nobody polls could come to hold every place.
        may_stall: bool,
    },
}

impl RoomRequest {
    #[inline]
    pub(crate) fn new(mode: WaitMode) -> Self {
        Self {
            mode,
            ticket: 0,
            deadline: None,
            waiting_in: None,
            overdrawn: SmallVec::new(),
            goes_first: false,
            gives_way: mode == WaitMode::Async,
            has_yielded: false,
            changes: 0,
        }
    }

    pub(crate) fn blocks(&self) -> bool {
        self.mode != WaitMode::Async
    }

    pub(crate) fn has_overdrawn(&self, queue: &Queue) -> bool {
        self.overdrawn.contains(&queue.id)
    }

    /// Gives up its turn or its place, so that the next waiter gets it.
    #[inline]
    pub(crate) fn leave(&mut self) {
        if let Some(queue) = self.waiting_in.take() {
            let _dropped_unlocked = queue.locked(|state, after| {
                let waker = state.waiters.as_mut()?.list.leave(self.ticket);
                queue.grant_room(state, after);
                waker
            });
        }
    }

    /// Returns when it is worth offering the event to `queue` again. `draining` opens when shutdown begins.
    pub(crate) async fn wait(
        &mut self,
        queue: &Arc<Queue>,
        draining: &Latch,
    ) -> Result<(), NoRoom> {
        if self.mode == WaitMode::Never || queue.settings.overflow != Overflow::Block {
            return Err(NoRoom::Full);
        }
        if self.blocks() && queue.needs_current_thread() {
            return self.overdraw(queue);
        }
        if std::mem::take(&mut self.gives_way) && queue.has_only_granted_waiters() {
            wait::yield_now().await;
            return Ok(());
        }
        if self.ticket == 0 {
            self.begin();
        }
        let mut waiter = graph::playing();
        let is_handler = !waiter.is_empty() || queue.shared.thread().is_inside();
        // A wait with a deadline ends by itself, and its caller has asked to be told.
        if self.mode == WaitMode::Blocking {
            waiter.extend(graph::blocked_with_thread());
        }
        let task = poll_fn(|cx| Poll::Ready(cx.waker().data().addr())).await;
        let is_involved = is_handler || !waiter.is_empty() || self.goes_first;
        let joined = self.join(queue, is_involved, is_handler, task);
        let Joined::Waits {
            interrupts,
            moved,
            awaited,
            is_brief,
            may_stall,
        } = joined
        else {
            return match joined {
                Joined::OwnReceiver if !std::mem::replace(&mut self.has_yielded, true) => {
                    wait::yield_now().await;
                    Ok(())
                }
                Joined::OwnReceiver | Joined::WouldDeadlock => self.overdraw(queue),
                _ => Ok(()),
            };
        };
        // Shutdown opens the latch and then interrupts every queue, so it is read after joining.
        if draining.is_open() && !queue.shared.thread().is_inside() {
            return Ok(());
        }
        // Shutdown does not wait for a receiver or an inbox, so its handlers put off waiting for one.
        if draining.is_open() && !queue.is_awaited() && !self.has_overdrawn(queue) {
            return self.overdraw(queue);
        }
        let _edge = match &moved {
            Some(moved) if !waiter.is_empty() => match graph::wait_for_room(waiter, awaited, moved)
            {
                None => return self.overdraw(queue),
                edge => edge,
            },
            _ => None,
        };
        self.overdrawn.clear();
        if self
            .deadline
            .is_some_and(|deadline| Instant::now() >= deadline)
        {
            return Err(NoRoom::Timeout);
        }
        let ticket = self.ticket;
        let is_over = |waker: Option<Waker>| {
            let mut state = queue.state.lock();
            let waiters = state.waiters.as_mut().expect("it has joined them");
            let is_over = !waiters.list.is_waiting(ticket) || waiters.interrupts != interrupts;
            let _dropped_unlocked = waker.and_then(|waker| waiters.list.set_waker(ticket, waker));
            drop(state);
            is_over
        };
        // A few workers usually make room sooner than this thread could sleep and be woken.
        for _ in 0..if is_brief { patience(32) } else { 0 } {
            thread::yield_now();
            if is_over(None) {
                return Ok(());
            }
        }
        let mut moved = moved;
        let room = poll_fn(|cx| {
            let has_moved = moved
                .as_mut()
                .is_some_and(|m| std::pin::Pin::new(m).poll(cx).is_ready());
            match has_moved || is_over(Some(cx.waker().clone())) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        });
        let mut room = pin!(room);
        while let Some(review) = wait::deadline(GRANT_KEPT_FOR)
            && may_stall
            && self.deadline.is_none_or(|own| review < own)
        {
            if wait::until(Some(review), &mut room).await.is_some() {
                return Ok(());
            }
            queue.revoke_unused_grants();
        }
        let waited = wait::until(self.deadline, room).await;
        waited.ok_or(NoRoom::Timeout)
    }

    fn begin(&mut self) {
        self.ticket = next_id();
        if let WaitMode::BlockingFor(timeout) = self.mode {
            self.deadline = wait::deadline(timeout);
        }
        match self.blocks() {
            true => self.goes_first = HAS_WAITING_TASKS.with(Cell::get) || graph::is_in_task(),
            false => HAS_WAITING_TASKS.with(|has| has.set(true)),
        }
    }

    /// Takes the queue's headroom or, if that was full too, fails.
    fn overdraw(&mut self, queue: &Queue) -> Result<(), NoRoom> {
        self.leave();
        if self.has_overdrawn(queue) {
            return Err(NoRoom::Full);
        }
        self.overdrawn.push(queue.id);
        Ok(())
    }

    /// Joins the queue's wait list. A waiter that `is_involved` also learns whom it waits for.
    fn join(
        &mut self,
        queue: &Arc<Queue>,
        is_involved: bool,
        is_handler: bool,
        task: usize,
    ) -> Joined {
        if self
            .waiting_in
            .as_ref()
            .is_none_or(|held| held.id != queue.id)
        {
            self.changes = self
                .changes
                .saturating_add(self.waiting_in.is_some().into());
            // Two busy queues may never have a place for it at the same moment.
            if self.changes > MOST_CHANGES && !self.has_overdrawn(queue) {
                self.overdrawn.push(queue.id);
                return Joined::Over;
            }
            self.leave();
            self.waiting_in = Some(queue.clone());
        }
        let (used_up, blocks) = (self.has_overdrawn(queue), self.blocks());
        queue.locked(|state, after| {
            let waiters = state.waiters.get_or_insert_default();
            waiters.list.join(self.ticket);
            waiters.has_had_futures |= !blocks;
            // Nobody has moved, and two handlers that told each other so would never sleep.
            let was_listened_to = std::mem::take(&mut waiters.is_listened_to);
            let granted = waiters.list.granted();
            queue.grant_room(state, after);
            let is_admitted = queue.admits(state, self);
            let waiters = state.waiters.as_mut().expect("it has just joined them");
            waiters.is_listened_to = was_listened_to;
            if waiters.list.granted() != granted {
                waiters.tell_of_move(after);
            }
            if is_admitted {
                return Joined::Over;
            }
            waiters.is_listened_to |= is_involved;
            let moved = is_involved.then(|| Listener::new(waiters.moved.clone()));
            let mut workers = SmallVec::<[_; 4]>::new();
            let (mut awaited, mut readers) = (Actors::new(), 1);
            match &state.store {
                Store::Log(log) => {
                    let laggards = log.laggards(queue.lag(waiters)).take_while(|_| is_involved);
                    workers.extend(laggards.map(|reader| &reader.status));
                    readers = log.tail.readers();
                }
                Store::List(list) => match list.reader {
                    ListReader::Worker(ref status) => workers.push(status),
                    ListReader::Receiver(LastRead::Task(_, reader))
                        if !blocks && !used_up && reader == task && task != 0 =>
                    {
                        return Joined::OwnReceiver;
                    }
                    ListReader::Receiver(last_read) => awaited = last_read.actors(used_up),
                },
            }
            // A worker with no thread may be waiting for the one that this handler would block.
            if is_handler && blocks && !workers.iter().all(|w| w.watch_thread(&waiters.moved)) {
                return Joined::WouldDeadlock;
            }
            awaited.extend(workers.iter().map(|worker| worker.actor));
            Joined::Waits {
                interrupts: waiters.interrupts,
                moved,
                awaited,
                is_brief: blocks && readers <= 8,
                may_stall: waiters.has_had_futures && waiters.list.len() > queue.settings.capacity,
            }
        })
    }
}

impl Drop for RoomRequest {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}
