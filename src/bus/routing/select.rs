//! Who gets one event: its type's subscribers, its key's, and one responder.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::RouteSnapshot;
use crate::event::View;
use crate::queue::{Destination, ErasedHandler, Queue, Queues, Recipients, shard_for};

/// The subscribers that an event's key has added to those of the snapshot.
#[derive(Default)]
pub(in crate::bus) struct Matches {
    subscribers: SmallVec<[Recipients; 1]>,
    responder: Option<Recipients>,
    is_heard: bool,
}

pub(in crate::bus) struct Selection<'a> {
    pub(in crate::bus) inline: Cow<'a, Recipients>,
    /// In lock order.
    pub(in crate::bus) destinations: SmallVec<[Destination<'a>; 2]>,
    /// For a request, its responder and that one's queue. An inline responder is not in `inline`.
    pub(in crate::bus) responder: Option<(&'a Arc<ErasedHandler>, Option<&'a Arc<Queue>>)>,
    pub(in crate::bus) is_dead: bool,
    pub(in crate::bus) needs_arc: bool,
    shard_hash: Option<u32>,
}

impl RouteSnapshot {
    /// Looks up the event's key among those that have been subscribed to.
    #[inline]
    pub(in crate::bus) fn look_up(&self, event: View<'_>, matches: &mut Matches) {
        let Some(key) = event.event().key() else {
            return;
        };
        for (map, hears) in &self.by_key {
            if let Some(subscribers) = map.get(&key) {
                matches.subscribers.push(subscribers);
                matches.is_heard |= hears;
            }
        }
        matches.responder = self.responders.1.as_ref().and_then(|map| map.get(&key));
    }

    #[inline]
    pub(in crate::bus) fn select<'a>(
        &'a self,
        event: View<'_>,
        matches: &'a Matches,
        is_request: bool,
    ) -> Selection<'a> {
        let is_dead = !(self.is_heard || matches.is_heard || matches.responder.is_some());
        let mut selection = Selection {
            inline: Cow::Borrowed(&self.inline),
            destinations: SmallVec::new(),
            responder: None,
            is_dead,
            needs_arc: self.needs_arc || is_dead,
            shard_hash: None,
        };
        for (queues, members) in &self.queued {
            let (queue, recipients) = (selection.shard(queues, event), Cow::Borrowed(members));
            selection
                .destinations
                .push(Destination { queue, recipients });
        }
        for subscribers in &matches.subscribers {
            selection.add_all(subscribers, event);
        }
        if is_dead {
            selection.add_all(&self.dead_event_subscribers, event);
        }
        let responder = matches.responder.as_ref().unwrap_or(&self.responders.0);
        if let Recipients::One(handler) = responder {
            let queue = handler
                .queues
                .as_ref()
                .map(|queues| selection.shard(queues, event));
            if queue.is_some() || !is_request {
                selection.add_all(responder, event);
            }
            selection.responder = is_request.then_some((handler, queue));
        }
        selection
    }
}

impl<'a> Selection<'a> {
    #[inline]
    fn shard(&mut self, queues: &'a Queues, event: View<'_>) -> &'a Arc<Queue> {
        match &**queues {
            [only] => only,
            shards => shard_for(
                shards,
                *self.shard_hash.get_or_insert_with(|| event.shard_hash()),
            ),
        }
    }

    /// Adds handlers that may each have other queues.
    fn add_all(&mut self, handlers: &'a Recipients, event: View<'_>) {
        match handlers {
            Recipients::One(only) => self.add(only, Cow::Borrowed(handlers), event),
            _ => {
                for handler in handlers.iter() {
                    self.add(handler, Cow::Owned(handler.clone().into()), event);
                }
            }
        }
    }

    /// `alone` is a list of just this handler.
    fn add(
        &mut self,
        handler: &'a Arc<ErasedHandler>,
        alone: Cow<'a, Recipients>,
        event: View<'_>,
    ) {
        self.needs_arc |= handler.needs_arc;
        let Some(queues) = &handler.queues else {
            return self.inline.to_mut().insert(handler.clone());
        };
        let queue = self.shard(queues, event);
        match self
            .destinations
            .binary_search_by_key(&queue.id, |known| known.queue.id)
        {
            Ok(at) => self.destinations[at]
                .recipients
                .to_mut()
                .insert(handler.clone()),
            Err(at) => {
                let recipients = alone;
                self.destinations
                    .insert(at, Destination { queue, recipients });
            }
        }
    }
}
