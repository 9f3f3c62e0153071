//! A publisher's wait for room in a full partition.

use std::time::Instant;

use crate::event::Event;
use crate::runtime::wait::graph::{self, Actors};
use crate::runtime::wait::{self, Listener};
use crate::store::{Result, TopicError};
use crate::topic::Topic;

/// Who waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Thread,
    #[cfg(feature = "tokio")]
    Task,
    /// A thread that forwards the events of this bus.
    Forwarder(u64),
}

impl<E: Event> Topic<E> {
    /// Ready when it is worth offering the record again. It fails as `Full` if waiting could keep
    /// the room from being made.
    ///
    /// The wait is in the graph, so that a subscriber of this topic that is blocked on the
    /// publisher's queue takes that queue's headroom.
    pub(crate) async fn room(
        &self,
        partition: u32,
        deadline: Option<Instant>,
        caller: Caller,
    ) -> Result<()> {
        let state = &self.log.state;
        let blocks = matches!(caller, Caller::Thread | Caller::Forwarder(_));
        let (mut awaited, mut _waiting) = (Actors::new(), None);
        loop {
            let changed = Listener::new(&*state.consumers_changed);
            let mut consumers = state.consumers();
            consumers.retain(|control| control.reads(&self.log.entry));
            let is_feed_stalled = matches!(caller, Caller::Forwarder(bus)
                if consumers.iter().any(|control| control.is_waiting_for(bus)));
            if is_feed_stalled || (blocks && state.needs_current_thread()) {
                return Err(TopicError::Full { partition });
            }
            // Only on a change: a new edge wakes every blocked `forward_to`, which wakes this in turn.
            let workers: Actors = consumers
                .into_iter()
                .map(|control| control.worker)
                .collect();
            if workers != awaited {
                _waiting = graph::wait_for_work(blocks && deadline.is_none(), || workers.clone());
                awaited = workers;
            }
            let room = wait::unless(changed, self.log.room(partition));
            match wait::until(deadline, room).await {
                None => return Err(TopicError::PublishTimeout { partition }),
                Some(Some(())) => return Ok(()),
                Some(None) => {}
            }
        }
    }
}
