//! Which subscriptions share queues. Those that do are a *group*.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;

use super::Entry;
use crate::dispatch::Layout;
use crate::queue::{Queue, Queues, Reader, Recipients, Settings, Workers};
use crate::worker::Shared;

/// Where a subscription's handler is to run.
pub(in crate::bus) struct Placement {
    /// How many queues it needs: none, one, or a number of shards.
    pub(in crate::bus) queues: usize,
    pub(in crate::bus) settings: Settings,
    /// `None` for a receiver.
    pub(in crate::bus) workers: Option<Workers>,
    /// `None` if it shares with nobody.
    pub(in crate::bus) sharing: Option<Sharing>,
    /// The name to show for its dispatcher.
    pub(in crate::bus) name: &'static str,
    /// Whether `flush` and `shutdown` wait for it.
    pub(in crate::bus) is_awaited: bool,
}

/// Subscriptions that have this and their settings in common join one group.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::bus) enum Sharing {
    Shards(Layout),
    /// A log's readers all take the same events in the same form: the type, and whether as `Arc`s.
    Log(Layout, TypeId, bool),
}

/// The groups that have workers, by the id of their first queue.
#[derive(Default)]
pub(super) struct Groups {
    all: HashMap<u64, Group>,
    /// Those that still take members.
    joinable: HashMap<(Sharing, Settings), u64>,
}

struct Group {
    queues: Queues,
    sharing: Option<Sharing>,
    /// Members that have not been cancelled; that want their backlog; whose handler has not been dropped.
    subscribed: usize,
    unaborted: usize,
    unreleased: usize,
}

type NewShards = Vec<(Arc<Queue>, Option<Arc<Reader>>)>;

impl Groups {
    /// The queues of a new subscription and, if those are new shards, their readers.
    pub(super) fn join(
        &mut self,
        placement: &Placement,
        shared: &Arc<Shared>,
    ) -> (Option<Queues>, NewShards) {
        let Placement {
            settings, sharing, ..
        } = *placement;
        let new_queues = || -> Queues {
            let new = |_| Arc::new(Queue::new(settings, placement.workers.clone(), shared));
            (0..placement.queues).map(new).collect()
        };
        if placement.queues == 0 || placement.workers.is_none() {
            return ((placement.queues > 0).then(new_queues), Vec::new());
        }
        let (key, mut shards) = (sharing.map(|sharing| (sharing, settings)), Vec::new());
        let known = key.and_then(|key| self.joinable.get(&key).copied());
        let id = known.unwrap_or_else(|| {
            let queues = new_queues();
            let id = queues[0].id;
            let attach = |queue: &Arc<Queue>| (queue.clone(), queue.attach(Recipients::None));
            shards.extend(queues.iter().filter(|_| settings.is_shard).map(attach));
            self.joinable.extend(key.map(|key| (key, id)));
            let group = Group {
                queues,
                sharing,
                subscribed: 0,
                unaborted: 0,
                unreleased: 0,
            };
            self.all.insert(id, group);
            id
        });
        let group = self.all.get_mut(&id).expect("a joinable group has members");
        group.subscribed += 1;
        group.unaborted += 1;
        group.unreleased += 1;
        (Some(group.queues.clone()), shards)
    }

    fn of(&mut self, entry: &Entry) -> Option<&mut Group> {
        self.all.get_mut(&entry.queues().first()?.id)
    }

    /// Counts a cancel, and says whether it was the group's last.
    pub(super) fn leave(&mut self, entry: &Entry) -> bool {
        let Some(group) = self.of(entry) else {
            return false;
        };
        group.subscribed -= 1;
        let is_last = group.subscribed == 0;
        if is_last {
            self.stop_joining(entry.queues());
        }
        is_last
    }

    /// Counts a subscription's first abort, and says whether nobody in the group wants a backlog now.
    pub(super) fn abort(&mut self, entry: &Entry, is_first: bool) -> bool {
        self.of(entry).is_some_and(|group| {
            group.unaborted -= usize::from(is_first);
            group.unaborted == 0
        })
    }

    /// The entry still has the queues, so none is dropped here.
    pub(super) fn release(&mut self, entry: &Entry, is_aborted: bool) {
        let Some(group) = self.of(entry) else { return };
        group.unaborted -= usize::from(!is_aborted);
        group.unreleased -= 1;
        if group.unreleased == 0 {
            self.all.remove(&entry.queues()[0].id);
        }
    }

    pub(super) fn stop_joining(&mut self, queues: &[Arc<Queue>]) {
        let Queue { id, settings, .. } = *queues[0];
        let sharing = self.all.get(&id).and_then(|group| group.sharing);
        // The key may have passed to a newer group.
        if let Some(key) = sharing.map(|sharing| (sharing, settings))
            && self.joinable.get(&key) == Some(&id)
        {
            self.joinable.remove(&key);
        }
    }

    pub(super) fn all(&self) -> Vec<Queues> {
        self.all
            .values()
            .map(|group| group.queues.clone())
            .collect()
    }
}
