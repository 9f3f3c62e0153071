//! Which subscriptions share queues. Those that do are a *group*.

use std::any::TypeId;
use std::sync::Arc;

use foldhash::HashMap;

use super::Entry;
use crate::dispatch::Layout;
use crate::queue::{Queue, Queues, Reader, Recipients, Settings, Workers};
use crate::runtime::id_map::IdMap;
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
    all: IdMap<Group>,
    /// The newest group of each kind. It may have ended, or have stopped taking members.
    newest: HashMap<(Sharing, Settings), u64>,
}

struct Group {
    queues: Queues,
    is_joinable: bool,
    /// Members that have not been cancelled.
    subscribed: usize,
    /// Members that want their backlog.
    unaborted: usize,
    /// Members whose handler has not been dropped.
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
        let is_joinable = |id: &u64| self.all.get(*id).is_some_and(|group| group.is_joinable);
        if self.newest.len() > 2 * self.all.len() + 16 {
            self.newest.retain(|_, id| is_joinable(id));
            self.newest.shrink_to_fit();
        }
        let known = key.and_then(|key| self.newest.get(&key).copied());
        let id = known.filter(is_joinable).unwrap_or_else(|| {
            let queues = new_queues();
            let id = queues[0].id;
            let attach = |queue: &Arc<Queue>| (queue.clone(), queue.attach(Recipients::None));
            shards.extend(queues.iter().filter(|_| settings.is_shard).map(attach));
            self.newest.extend(key.map(|key| (key, id)));
            let group = Group {
                queues,
                is_joinable: true,
                subscribed: 0,
                unaborted: 0,
                unreleased: 0,
            };
            self.all.get_or_insert(id, group);
            id
        });
        let group = self.all.get_mut(id).expect("a joinable group has members");
        group.subscribed += 1;
        group.unaborted += 1;
        group.unreleased += 1;
        (Some(group.queues.clone()), shards)
    }

    fn of(&mut self, entry: &Entry) -> Option<&mut Group> {
        self.all.get_mut(entry.queues().first()?.id)
    }

    /// Counts a subscription's first cancel, and says whether all the group's members are cancelled now.
    pub(super) fn leave(&mut self, entry: &Entry, is_first: bool) -> bool {
        self.of(entry).is_some_and(|group| {
            group.subscribed -= usize::from(is_first);
            group.is_joinable &= group.subscribed > 0;
            group.subscribed == 0
        })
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
            self.all.remove(entry.queues()[0].id);
        }
    }

    pub(super) fn stop_joining(&mut self, queues: &[Arc<Queue>]) {
        if let Some(group) = self.all.get_mut(queues[0].id) {
            group.is_joinable = false;
        }
    }

    pub(super) fn all(&self) -> Vec<Queues> {
        self.all
            .values()
            .map(|group| group.queues.clone())
            .collect()
    }
}
