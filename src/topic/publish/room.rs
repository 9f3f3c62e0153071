//! A publisher's wait for room in a full partition.

use super::waitlist::Ticket;
use crate::event::Event;
use crate::runtime::sync::HAS_THREADS;
use crate::runtime::time::Instant;
use crate::runtime::wait::graph::{self, Actors};
use crate::runtime::wait::{self, Listener};
use crate::store::{Outgoing, Result, TopicError};
use crate::topic::log::TypedLog;

/// How far a bus's handler may pass the cap of a partition that it cannot wait for.
pub(super) const HEADROOM: u64 = 1_000_000;

/// Who waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Thread,
    Task,
    /// A thread that forwards the events of this bus.
    Forwarder(u64),
}

/// The waits between the tries of one append.
pub(crate) struct RoomWait<'a, E> {
    log: &'a TypedLog<E>,
    caller: Caller,
    deadline: Option<Instant>,
    ticket: Option<Ticket<'a>>,
    /// Whether the store has refused the append, which a newcomer's has yet to be.
    was_refused: bool,
}

impl<'a, E: Event> RoomWait<'a, E> {
    /// Begins behind the others, if they are waiting for all the room that one of `entries` needs.
    pub(crate) fn new(
        log: &'a TypedLog<E>,
        entries: &[Outgoing<E>],
        caller: Caller,
        deadline: Option<Instant>,
    ) -> Self {
        let lists = &log.entry.waitlists;
        let is_taken = |&partition: &u32| {
            let ahead = lists.ahead(partition) as u64;
            ahead > 0 && ahead >= log.entry.log.free_slots(partition)
        };
        let unsent = entries.iter().filter(|entry| entry.offset.is_none());
        let partitions = unsent.map(|entry| entry.partition);
        let taken = partitions.take_while(|_| !lists.is_empty()).find(is_taken);
        Self {
            log,
            caller,
            deadline,
            ticket: taken.map(|partition| lists.ticket(partition)),
            was_refused: false,
        }
    }

    /// The store has refused the append, because `partition` is full.
    pub(crate) fn refused(&mut self, partition: u32) {
        self.was_refused = true;
        self.ticket.take_if(|held| held.partition != partition);
        let lists = &self.log.entry.waitlists;
        self.ticket.get_or_insert_with(|| lists.ticket(partition));
    }

    /// Ready when it is worth trying the append, with how far that may pass the cap. It fails as
    /// `Full` if waiting could keep the room from being made.
    pub(crate) async fn turn(&self) -> Result<u64> {
        let Some(ticket) = &self.ticket else {
            return Ok(0);
        };
        let partition = ticket.partition;
        let free = || self.log.entry.log.free_slots(partition);
        let turn = ticket.turn(free, self.log.room(partition));
        let mut headroom = 0;
        let deadlock = async { headroom = self.would_deadlock().await };
        match wait::until(self.deadline, wait::unless(deadlock, turn)).await {
            None => Err(TopicError::PublishTimeout { partition }),
            Some(None) if self.was_refused && headroom == 0 => Err(TopicError::Full { partition }),
            // One who cannot wait at all goes before those who can.
            Some(_) => Ok(headroom),
        }
    }

    /// Ready once the wait must end, with the headroom that it may use instead.
    ///
    /// Until then the wait is in the graph, so that a subscriber of this topic that is blocked on
    /// the publisher's queue takes that queue's headroom.
    async fn would_deadlock(&self) -> u64 {
        let (state, blocks) = (&self.log.state, self.caller != Caller::Task);
        if !blocks && graph::playing().is_empty() {
            // Nobody can be waiting for a task that is not a handler.
            return std::future::pending().await;
        }
        let (mut awaited, mut _waiting) = (Actors::new(), None);
        loop {
            let changed = Listener::new(&*state.consumers_changed);
            let mut consumers = state.consumers();
            consumers.retain(|control| control.reads(&self.log.entry));
            let is_feed_stalled = matches!(self.caller, Caller::Forwarder(bus)
                if consumers.iter().any(|control| control.is_waiting_for(bus)));
            if is_feed_stalled || (blocks && (!HAS_THREADS || state.needs_current_thread())) {
                return 0;
            }
            // A wait with a deadline ends by itself, and its caller has asked to be told.
            let is_endless_handler = self.deadline.is_none() && !graph::playing().is_empty();
            if is_endless_handler && consumers.iter().any(|control| control.is_in_circle()) {
                return HEADROOM;
            }
            // Only on a change: a new edge wakes every blocked `forward_to`, which wakes this in turn.
            let workers: Actors = consumers.into_iter().map(|c| c.worker).collect();
            if workers != awaited {
                let is_endless = blocks && self.deadline.is_none();
                _waiting = graph::wait_for_work(is_endless, || workers.clone());
                awaited = workers;
            }
            changed.await;
        }
    }
}
