//! Setting a new subscription's workers going, and ending it from outside.

use std::sync::{Arc, Weak};

use super::SubscribeError;
use super::core::Core;
use super::registry::{Listing, Placement};
use crate::dispatch::{Shape, WaitStrategy, Worker};
use crate::queue::Courier;
use crate::runtime::wait::graph::Actors;
use crate::worker::{Control, Member};

impl Core {
    /// Lists a member, and then starts the workers that it needs.
    pub(super) fn enrol(
        &self,
        member: &Member,
        placement: &Placement,
        own: &Own,
    ) -> Result<Arc<Listing>, SubscribeError> {
        let added = self
            .registry
            .add(member, placement, &self.shared, &self.epochs);
        let (listing, is_new_group) = added.ok_or(SubscribeError::Closed)?;
        let Some(dispatcher) = placement
            .dispatcher
            .as_ref()
            .filter(|_| is_new_group || listing.cursor.is_some())
        else {
            return Ok(listing);
        };
        let wait = if let Shape::Ring(wait) = placement.layout.shape {
            wait
        } else {
            WaitStrategy::Park
        };
        // All are made before any starts, so that a failure drops the rest, which clears up after them.
        let workers: Vec<_> = (listing.cursors().enumerate())
            .map(|(shard, (lane, cursor))| {
                let (own, group, is_shard) =
                    (own.clone(), listing.group.id, listing.cursor.is_none());
                let on_abandon = move || own.abandon(is_shard.then_some(group));
                let job = Courier::new(lane.clone(), cursor.clone(), wait, on_abandon).run();
                let name = if is_shard {
                    format!("shard {shard}")
                } else {
                    listing.subscriber.name.to_string()
                };
                Worker::new(&name, cursor.status.clone(), &self.threads, job)
            })
            .collect();
        let started = workers
            .into_iter()
            .try_for_each(|worker| dispatcher.start(worker));
        started
            .inspect_err(|_| own.cancel())
            .map_err(SubscribeError::Spawn)?;
        Ok(listing)
    }
}

/// A subscription's way back to its bus.
#[derive(Clone)]
pub(super) struct Own {
    pub(super) core: Weak<Core>,
    pub(super) id: u64,
}

impl Own {
    fn with<R: Default>(&self, action: impl FnOnce(&Core, &Listing) -> R) -> R {
        let found = self
            .core
            .upgrade()
            .and_then(|core| Some((core.registry.listing(self.id)?, core)));
        found
            .map(|(listing, core)| action(&core, &listing))
            .unwrap_or_default()
    }

    /// Ends the subscriptions of a worker that was dropped: this one, or all in a group of `shards`.
    fn abandon(&self, shards: Option<u64>) {
        let Some(core) = self.core.upgrade() else {
            return;
        };
        let mut served = match shards {
            Some(group) => core.registry.close_group(group),
            None => Vec::from_iter(core.registry.listing(self.id)),
        };
        served.retain(|listing| core.registry.member(listing).is_some());
        for listing in served {
            core.registry.cancel(&listing);
            let subscriber = &listing.subscriber.name;
            tracing::warn!(target: "typebus", ?subscriber, "the dispatcher dropped its worker, so the subscription has ended");
        }
    }
}

impl Control for Own {
    fn cancel(&self) {
        self.with(|core, listing| core.registry.cancel(listing));
    }

    fn discard(&self) {
        self.with(|_, listing| listing.discard());
    }

    fn queued(&self) -> u64 {
        self.with(|_, listing| listing.queued())
    }

    fn workers(&self) -> Actors {
        self.with(|_, listing| {
            listing
                .cursors()
                .map(|(_, cursor)| cursor.status.actor)
                .collect()
        })
    }

    fn needs_current_thread(&self) -> bool {
        self.with(|_, listing| listing.group.needs_current_thread())
    }
}
