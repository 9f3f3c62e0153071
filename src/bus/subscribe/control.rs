//! What is done to a subscription from outside: cancelling it, counting its backlog, and redelivery.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::bus::core::Core;
use crate::bus::routing::Entry;
use crate::queue::{EventRef, HandlerOwner, Item, NotAdmitted, Queues, shard_for};
use crate::runtime::wait::graph::Actors;
use crate::worker::{Control, Count, EventContext, Layers, OrderKey, RedeliverError};

/// A subscription's way back to its bus.
#[derive(Clone)]
pub(in crate::bus) struct SubscriptionControl {
    core: Weak<Core>,
    id: u64,
}

impl SubscriptionControl {
    pub(super) fn new(core: &Arc<Core>, id: u64) -> Self {
        let core = Arc::downgrade(core);
        Self { core, id }
    }

    pub(in crate::bus) fn id(&self) -> u64 {
        self.id
    }

    fn with<R: Default>(&self, action: impl FnOnce(&Core, &Entry) -> R) -> R {
        let core = self.core.upgrade();
        let found = core.and_then(|core| Some((core.registry.entry(self.id)?, core)));
        found
            .map(|(entry, core)| action(&core, &entry))
            .unwrap_or_default()
    }

    /// Ends the subscriptions of a worker that was dropped: this one, or all on its `shards`.
    pub(super) fn abandon(&self, shards: Option<&Queues>) {
        let Some(core) = self.core.upgrade() else {
            return;
        };
        let mut served = match shards {
            Some(shards) => core.registry.close_group(shards),
            None => Vec::from_iter(core.registry.entry(self.id)),
        };
        served.retain(|entry| core.registry.handler(entry).is_some());
        for entry in served {
            core.registry.cancel(&entry);
            let subscriber = &entry.subscriber.name;
            tracing::warn!(target: "typebus", ?subscriber, "the dispatcher dropped its worker, so the subscription has ended");
        }
    }
}

impl Entry {
    /// Its unfinished events, apart from those that shards count by their handler lists.
    pub(in crate::bus) fn own_backlog(&self) -> u64 {
        let queue = self.queues().first();
        let in_queue = queue.map_or(0, |queue| queue.ops().unfinished(self.reader.as_ref()));
        in_queue + self.subscriber.addressed.load(Relaxed)
    }
}

impl Control for SubscriptionControl {
    fn cancel(&self) {
        self.with(|core, entry| core.registry.cancel(entry));
    }

    fn stop_calls(&self) {
        self.with(|_, entry| entry.stop_calls());
    }

    fn discard(&self) {
        self.with(|core, entry| core.registry.discard(entry));
    }

    fn queued(&self) -> u64 {
        self.with(|_, entry| {
            let mut queued = entry.own_backlog();
            for queue in entry.queues() {
                for (list, events) in queue.ops().unfinished_by_list() {
                    queued += list.get(entry.rank()).map_or(0, |_| events);
                }
            }
            queued
        })
    }

    fn workers(&self) -> Actors {
        self.with(|_, entry| {
            let mut workers = Actors::new();
            for queue in entry.queues() {
                for status in queue.ops().statuses(entry.reader.as_ref()) {
                    workers.push(status.actor);
                }
            }
            workers
        })
    }

    fn needs_current_thread(&self) -> bool {
        self.with(|_, entry| {
            entry
                .queues()
                .first()
                .is_some_and(|queue| queue.needs_current_thread())
        })
    }
}

impl HandlerOwner for Core {
    fn redeliver(
        &self,
        subscriber: u64,
        event: EventRef,
        layers: Option<&Arc<Layers>>,
    ) -> Result<(), RedeliverError> {
        let thread = self.shared.thread();
        let entry = self
            .registry
            .entry(subscriber)
            .ok_or(RedeliverError::Closed)?;
        let found = self
            .registry
            .handler(&entry)
            .filter(|(_, phase)| phase.admits(|| thread));
        let (handler, _) = found.ok_or(RedeliverError::Closed)?;
        let keeps_latest = handler
            .only_queue()
            .is_some_and(|queue| queue.settings.keeps_latest);
        // A subscriber of dead events must mark what it publishes, which a context makes it do.
        let is_needed = handler.hears_dead_events || keeps_latest;
        let mut context = EventContext::lasting(layers, thread.cause());
        context = context.or_else(|| is_needed.then(Arc::default));
        if let Some(context) = context.as_mut().and_then(Arc::get_mut) {
            context.is_redelivered = keeps_latest;
        }
        let item = Item::new(event, context, handler.into());
        let Some(queues) = &entry.queues else {
            if self.cascade_is_full(thread) {
                return Err(RedeliverError::Full);
            }
            thread.add(Count::Accepted, 1);
            self.redeliver_inline(item);
            return Ok(());
        };
        let queue = shard_for(queues, item.event.view().shard_hash());
        let key = queue
            .settings
            .needs_key()
            .then(|| OrderKey::of(item.event.view()));
        let limit = queue.settings.capacity + queue.settings.headroom;
        match queue
            .ops()
            .push_extra(entry.reader.as_ref(), item, key.as_ref(), limit)
        {
            Ok(_wakeups) => Ok(()),
            Err((_, NotAdmitted::Stale)) => Err(RedeliverError::Closed),
            Err(_) => Err(RedeliverError::Full),
        }
    }

    fn release(&self, subscriber: u64) {
        self.registry.release(subscriber);
    }
}
