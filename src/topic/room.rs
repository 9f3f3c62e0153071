//! A publisher's blocking wait for room in a full partition.

use std::time::Instant;

use super::Topic;
use crate::event::Event;
use crate::store::{Result, TopicError};
use crate::wait::graph::{self, Actors};
use crate::wait::{self, Listener};

#[derive(PartialEq, Eq)]
pub(super) enum Waited {
    /// It is worth offering the record again.
    Room,
    /// A feed of this topic waits for the publisher's bus, and so can make no room.
    FeedStalled,
}

impl<E: Event> Topic<E> {
    /// The wait is in the graph, so that a subscriber of this topic that is blocked on the
    /// publisher's queue takes that queue's headroom. `bus` is the publisher's, if it is a forwarder.
    pub(super) fn await_room(
        &self,
        partition: u32,
        deadline: Option<Instant>,
        bus: Option<u64>,
    ) -> Result<Waited> {
        let traffic = &self.log.traffic;
        let (mut awaited, mut _waiting) = (Actors::new(), None);
        loop {
            let changed = Listener::new(&*traffic.stalled);
            let mut links = traffic.links();
            links.retain(|link| link.reads(&self.log.entry));
            if bus.is_some_and(|bus| links.iter().any(|link| link.is_waiting_for(bus))) {
                return Ok(Waited::FeedStalled);
            }
            if traffic.needs_current_thread() {
                return Err(TopicError::Full { partition });
            }
            // Only on a change: a new edge wakes every blocked feed, which wakes this in turn.
            let workers: Actors = links.into_iter().map(|link| link.worker).collect();
            if workers != awaited {
                _waiting = graph::wait_for_work(false, || workers.clone());
                awaited = workers;
            }
            let room = wait::unless(changed, self.log.room(partition));
            match wait::block_on(wait::until(deadline, room)) {
                None => return Err(TopicError::Timeout { partition }),
                Some(Some(())) => return Ok(Waited::Room),
                Some(None) => {}
            }
        }
    }
}
