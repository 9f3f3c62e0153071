//! The subscriptions to one type.

use std::any::TypeId;
use std::sync::Arc;

use foldhash::HashSet;

use super::key_map::KeyMap;
use super::{Entry, RetainedStore};
use crate::event::Key;
use crate::queue::{ErasedHandler, Recipients};
use crate::runtime::id_map::IdMap;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::bus) enum Role {
    Subscriber,
    /// Of these, only one gets an event: its key's, or else the type's.
    Responder,
    /// It fills a `RetainedStore`.
    Retainer,
}

#[derive(Default)]
pub(super) struct Interest {
    /// Those that take every key, by the id of their first queue. Inline ones are under 0.
    pub(super) groups: IdMap<Recipients>,
    /// How many of those take their events as `Arc`s.
    pub(super) needing_arc: usize,
    pub(super) by_key: Option<Arc<KeyMap>>,
    /// How many have keys.
    keyed: usize,
    /// Each with the id of its subscription. They are locked in this order.
    pub(super) stores: Vec<(u64, Arc<RetainedStore>)>,
    /// The routes whose snapshots were made from this.
    pub(super) routes: HashSet<TypeId>,
}

/// What a cancel has taken out of an interest. It is dropped after the registry's lock.
#[derive(Default)]
pub(super) struct Removed {
    handler: Option<Arc<ErasedHandler>>,
    _store: Option<Arc<RetainedStore>>,
}

fn group_of(queues: &[Arc<crate::queue::Queue>]) -> u64 {
    queues.first().map_or(0, |queue| queue.id)
}

impl Interest {
    pub(super) fn take_routes(&mut self) -> HashSet<TypeId> {
        std::mem::take(&mut self.routes)
    }

    /// Whether somebody has one of these keys or, if there are none, takes every key.
    pub(super) fn has_any_of(&self, keys: &[Key<'_>]) -> bool {
        let has = |key: &Key<'_>| {
            self.by_key
                .as_ref()
                .is_some_and(|map| map.get(key).is_some())
        };
        keys.iter().any(has) || (keys.is_empty() && !self.groups.is_empty())
    }

    /// Adds a subscriber of every key. Snapshots must then be made again.
    pub(super) fn add(&mut self, handler: &Arc<ErasedHandler>) {
        let group = group_of(handler.queues.as_deref().unwrap_or_default());
        let members = self.groups.get_or_insert(group, Recipients::None);
        members.insert(handler.clone());
        self.needing_arc += usize::from(handler.needs_arc);
    }

    /// Returns whether snapshots must be made again.
    pub(super) fn add_keyed(
        &mut self,
        handler: &Arc<ErasedHandler>,
        keys: &[Key<'static>],
    ) -> bool {
        let new = || Arc::new(KeyMap::new(&handler.subscriber.shared.threads));
        let map = self.by_key.get_or_insert_with(new);
        keys.iter().for_each(|key| map.insert(key, handler));
        self.keyed += 1;
        self.keyed == 1
    }

    pub(super) fn add_store(&mut self, id: u64, store: Arc<RetainedStore>) {
        self.stores.push((id, store));
    }

    /// Also returns whether snapshots must be made again.
    pub(super) fn remove(&mut self, entry: &Entry) -> (Removed, bool) {
        let at = self
            .stores
            .iter()
            .position(|(id, _)| *id == entry.subscriber.id);
        let mut removed = Removed {
            handler: None,
            _store: at.map(|at| self.stores.remove(at).1),
        };
        let Some(map) = self.by_key.as_ref().filter(|_| !entry.keys.is_empty()) else {
            let group = group_of(entry.queues());
            if let Some(members) = self.groups.get_mut(group) {
                removed.handler = members.remove(entry.rank());
                if members.is_empty() {
                    self.groups.remove(group);
                }
            }
            self.needing_arc -= removed.handler.iter().filter(|h| h.needs_arc).count();
            return (removed, true);
        };
        let (handler, is_in_use) = (map.remove)(map, &entry.keys, entry.rank()).unzip();
        removed.handler = handler;
        self.keyed -= 1;
        self.by_key.take_if(|_| self.keyed == 0);
        (removed, self.keyed == 0 || is_in_use == Some(true))
    }

    pub(super) fn handler(&self, entry: &Entry) -> Option<Arc<ErasedHandler>> {
        match entry.keys.first() {
            Some(key) => self.by_key.as_ref()?.get(key)?.get(entry.rank()).cloned(),
            None => self
                .groups
                .get(group_of(entry.queues()))?
                .get(entry.rank())
                .cloned(),
        }
    }
}
