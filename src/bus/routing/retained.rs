//! The newest event of each key, kept for latecomers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::event::Key;
use crate::queue::EventRef;
use crate::runtime::sync::{Mutex, MutexGuard};
use crate::worker::{Layers, OrderKey};

pub(in crate::bus) struct RetainedStore {
    events: Mutex<RetainedEvents>,
    /// `RetainedEvents::insert`. Publishers call it through this pointer, so that a program which
    /// retains nothing does not link it.
    pub(in crate::bus) insert: fn(&mut RetainedEvents, RetainedEvent) -> Option<RetainedEvent>,
}

/// Its methods hand back what they remove, to be dropped after the lock.
pub(in crate::bus) struct RetainedEvents {
    limit: usize,
    /// The events by the order of their publishing, and each key's place in that.
    events: BTreeMap<u64, RetainedEvent>,
    places: HashMap<OrderKey, u64>,
    published: u64,
}

#[derive(Clone)]
pub(in crate::bus) struct RetainedEvent {
    pub(in crate::bus) key: OrderKey,
    /// Worked out at the publish, since it calls user code and a replay is under a lock.
    pub(in crate::bus) shard_hash: u32,
    pub(in crate::bus) event: EventRef,
    pub(in crate::bus) layers: Option<Arc<Layers>>,
}

impl RetainedStore {
    pub(in crate::bus) fn new(limit: usize) -> Self {
        let events = Mutex::new(RetainedEvents {
            limit,
            events: BTreeMap::new(),
            places: HashMap::new(),
            published: 0,
        });
        let insert = RetainedEvents::insert;
        Self { events, insert }
    }

    pub(in crate::bus) fn lock(&self) -> MutexGuard<'_, RetainedEvents> {
        self.events.lock()
    }

    /// The events of these keys or, if there are none, of all. Oldest first.
    pub(in crate::bus) fn events(&self, keys: &[Key<'static>]) -> Vec<RetainedEvent> {
        let kept = self.lock();
        if keys.is_empty() {
            return kept.events.values().cloned().collect();
        }
        let place = |key: &Key<'static>| kept.places.get(&OrderKey::Key(key.clone()));
        let mut places: Vec<_> = keys.iter().filter_map(place).collect();
        places.sort_unstable();
        places.dedup();
        let events = places.iter().filter_map(|place| kept.events.get(place));
        events.cloned().collect()
    }
}

impl RetainedEvents {
    /// Returns the event that makes way: its key's last, or that of the key published longest ago.
    fn insert(&mut self, event: RetainedEvent) -> Option<RetainedEvent> {
        self.published += 1;
        let replaced = self.places.insert(event.key.clone(), self.published);
        self.events.insert(self.published, event);
        if let Some(place) = replaced {
            return self.events.remove(&place);
        }
        let (_, oldest) = (self.events.len() > self.limit).then(|| self.events.pop_first())??;
        self.places.remove(&oldest.key);
        Some(oldest)
    }

    pub(in crate::bus) fn get(&self, key: &OrderKey) -> Option<&RetainedEvent> {
        self.events.get(self.places.get(key)?)
    }

    pub(in crate::bus) fn latest(&self) -> Option<&RetainedEvent> {
        self.events.values().next_back()
    }

    pub(in crate::bus) fn remove(&mut self, key: &OrderKey) -> Option<RetainedEvent> {
        self.events.remove(&self.places.remove(key)?)
    }

    pub(in crate::bus) fn len(&self) -> usize {
        self.events.len()
    }
}
