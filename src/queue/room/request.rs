//! One publisher's wait for room, and whether it may wait at all.

use super::{GRANT_KEPT_FOR, LastRead, NoRoom, WaitMode};
use crate::queue::list::ListReader;
use crate::queue::{Overflow, Queue, Store};
use crate::runtime::sync::{next_id, patience, thread, thread_local};
use crate::runtime::time::Instant;
use crate::runtime::wait::graph::{self, Actors};
use crate::runtime::wait::{self, Latch, Listener, Signal};
use smallvec::SmallVec;
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

/// How often a publisher gives up its place in one full queue to wait for another.
const MOST_CHANGES: u8 = 3;

thread_local! {
    /// Whether a future has ever waited for room on this thread.
    static HAS_WAITING_TASKS: Cell<bool> = const { Cell::new(false) };
}

/// One publish's standing with the queues that it has found full. It waits for one at a time.
pub(crate) struct RoomRequest {
    mode: WaitMode,
    /// Whether it is a topic's feed, which has nobody to hand a refused event to. It waits for a
    /// queue that rejects as for one that blocks, and so finds the same circles.
    pub(crate) is_feed: bool,
    /// 0 until it first waits. It keeps its ticket, and so its age, from queue to queue.
    pub(super) ticket: u64,
    deadline: Option<Instant>,
    waiting_in: Option<Arc<Queue>>,
    /// Queues whose headroom it may use, since waiting for them could deadlock.
    pub(super) with_headroom: SmallVec<[u64; 2]>,
    /// Whether it ignores other waiters. They may be tasks that cannot run while it blocks.
    pub(super) goes_first: bool,
    /// Whether it has yet to let those run who were granted a place. Without that, the first of
    /// several tasks that are woken together would take all the room, every time.
    pub(super) gives_way: bool,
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
        /// Whether futures that nobody polls could come to hold every place, which it must then take back.
        needs_timer: bool,
    },
}

impl RoomRequest {
    #[inline]
    pub(crate) fn new(mode: WaitMode) -> Self {
        Self {
            mode,
            is_feed: false,
            ticket: 0,
            deadline: None,
            waiting_in: None,
            with_headroom: SmallVec::new(),
            goes_first: false,
            gives_way: mode == WaitMode::Async,
            has_yielded: false,
            changes: 0,
        }
    }

    pub(crate) fn blocks(&self) -> bool {
        self.mode != WaitMode::Async
    }

    pub(crate) fn uses_headroom_of(&self, queue: &Queue) -> bool {
        self.with_headroom.contains(&queue.id)
    }

    /// Gives up its turn or its place, so that the next waiter gets it.
    #[inline]
    pub(crate) fn leave(&mut self) {
        if let Some(queue) = self.waiting_in.take() {
            queue.ops().leave_wait_list(self.ticket);
        }
    }

    /// Returns when it is worth offering the event to `queue` again. `draining` opens when shutdown begins.
    pub(crate) async fn wait(
        &mut self,
        queue: &Arc<Queue>,
        draining: &Latch,
    ) -> Result<(), NoRoom> {
        if queue.revoke_unused_grants() {
            return Ok(());
        }
        let may_wait = self.is_feed || queue.settings.overflow == Overflow::Block;
        if self.mode == WaitMode::Never || !may_wait {
            return Err(NoRoom::Full);
        }
        if self.blocks() && queue.needs_current_thread() {
            return self.use_headroom(queue);
        }
        // This task may be the one that pumps the inbox.
        let is_inbox = queue.inbox_thread().is_some();
        if is_inbox && !self.uses_headroom_of(queue) && queue.needs_current_thread() {
            return self.yield_or_use_headroom(queue).await;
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
        // An inline handler has no actor of its own, and without one its wait would not be checked.
        if is_inbox && is_handler && waiter.is_empty() {
            waiter.push(graph::this_thread());
        }
        let task = poll_fn(|cx| Poll::Ready(cx.waker().data().addr())).await;
        let could_close_circle = is_handler || !waiter.is_empty() || self.goes_first;
        let joined = self.join(queue, could_close_circle, is_handler, task);
        let Joined::Waits {
            interrupts,
            moved,
            awaited,
            is_brief,
            needs_timer,
        } = joined
        else {
            return match joined {
                Joined::OwnReceiver => self.yield_or_use_headroom(queue).await,
                Joined::WouldDeadlock => self.use_headroom(queue),
                _ => Ok(()),
            };
        };
        // Shutdown opens the latch and then interrupts every queue, so it is read after joining.
        if draining.is_open() && !queue.shared.thread().is_inside() {
            return Ok(());
        }
        // Shutdown does not wait for a receiver or an inbox, so its handlers put off waiting for one.
        if draining.is_open() && !queue.is_awaited() && !self.uses_headroom_of(queue) {
            return self.use_headroom(queue);
        }
        let _edge = match &moved {
            Some(moved) if !waiter.is_empty() => match graph::wait_for_room(waiter, awaited, moved)
            {
                None => return self.use_headroom(queue),
                edge => edge,
            },
            _ => None,
        };
        self.with_headroom.clear();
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
        while let Some(next_check) = wait::deadline(GRANT_KEPT_FOR)
            && needs_timer
            && self.deadline.is_none_or(|own| next_check < own)
        {
            if wait::until(Some(next_check), &mut room).await.is_some() {
                return Ok(());
            }
            queue.revoke_unused_grants();
        }
        let waited = wait::until(self.deadline, room).await;
        // The system often runs a woken thread in the place of its waker, which has only begun to make
        // room. With many readers, going on now would mean waking them all for a few events.
        if waited.is_some() && self.blocks() && !is_brief && patience(1) > 0 {
            thread::yield_now();
        }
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

    /// For a task that may have to empty the queue itself. Its other futures get one chance to.
    async fn yield_or_use_headroom(&mut self, queue: &Queue) -> Result<(), NoRoom> {
        if std::mem::replace(&mut self.has_yielded, true) {
            return self.use_headroom(queue);
        }
        wait::yield_now().await;
        Ok(())
    }

    /// Takes the queue's headroom or, if that was full too, fails.
    fn use_headroom(&mut self, queue: &Queue) -> Result<(), NoRoom> {
        self.leave();
        if self.uses_headroom_of(queue) {
            return Err(NoRoom::Full);
        }
        self.with_headroom.push(queue.id);
        Ok(())
    }

    /// Joins the queue's wait list. A waiter that `could_close_circle` also learns whom it waits for.
    fn join(
        &mut self,
        queue: &Arc<Queue>,
        could_close_circle: bool,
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
            if self.changes > MOST_CHANGES && !self.uses_headroom_of(queue) {
                self.with_headroom.push(queue.id);
                return Joined::Over;
            }
            self.leave();
            self.waiting_in = Some(queue.clone());
        }
        let (is_headroom_full, blocks) = (self.uses_headroom_of(queue), self.blocks());
        // A handler waits for an inbox's pump, unless that would block a thread which the loop may need.
        let may_wait_for_pump = |_: &_| !(self.is_feed || (blocks && graph::is_borrowed_thread()));
        let inbox_thread = queue.inbox_thread().filter(may_wait_for_pump);
        queue.locked(|state, after| {
            let waiters = state.waiters.get_or_insert_default();
            let has_overtaken = waiters.list.join(self.ticket);
            waiters.has_had_futures |= !blocks;
            let needs_timer =
                waiters.has_had_futures && waiters.list.len() > queue.settings.capacity;
            // Those whom it has pushed back may now need a timer too.
            if has_overtaken && needs_timer && std::mem::take(&mut waiters.has_waiter_without_timer)
            {
                waiters.interrupt(after);
            }
            waiters.has_waiter_without_timer |= !needs_timer;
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
            waiters.is_listened_to |= could_close_circle;
            let moved = could_close_circle.then(|| Listener::new(waiters.moved.clone()));
            let mut workers = SmallVec::<[_; 4]>::new();
            let (mut awaited, mut readers) = (Actors::new(), 1);
            match &state.store {
                Store::Log(log) => {
                    let laggards = log
                        .laggards(queue.lag(waiters))
                        .take_while(|_| could_close_circle);
                    workers.extend(laggards.map(|reader| &reader.status));
                    readers = log.tail.readers();
                }
                Store::List(list) => match list.reader {
                    ListReader::Worker(ref status) => workers.push(status),
                    ListReader::Receiver(LastRead::Task(_, reader))
                        if !blocks && !is_headroom_full && reader == task && task != 0 =>
                    {
                        return Joined::OwnReceiver;
                    }
                    ListReader::Receiver(last_read) => awaited = last_read.actors(is_headroom_full),
                },
            }
            match inbox_thread {
                _ if !is_handler => {}
                // With the headroom full, a circle would fail the publish. So it then waits out any
                // wait of that thread which ends by itself.
                Some(thread) if is_headroom_full => awaited.push(thread.blocked_for_ever()),
                Some(thread) => awaited.push(thread),
                // A worker with no thread may be waiting for the one that this handler would block.
                None if blocks && !workers.iter().all(|w| w.watch_thread(&waiters.moved)) => {
                    return Joined::WouldDeadlock;
                }
                None => {}
            }
            // A broker's flush stands for a main loop, so that it need not wait for an inbox.
            if self.is_feed && !is_headroom_full && !workers.is_empty() && !queue.is_awaited() {
                awaited.push(graph::Actor::MAIN_LOOP);
            }
            awaited.extend(workers.iter().map(|worker| worker.actor));
            Joined::Waits {
                interrupts: waiters.interrupts,
                moved,
                awaited,
                is_brief: blocks && readers <= 8,
                needs_timer,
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
