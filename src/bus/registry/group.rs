//! Which subscriptions share queues, and each one's place among them.

use std::any::TypeId;
use std::cmp::Reverse;
use std::sync::{Arc, Weak};

use crate::dispatch::{Dispatcher, Layout, Shape};
use crate::queue::{CursorId, Drive, Epochs, Lane, Overflow, Roster, Settings, Stop, Target};
use crate::runtime::sync::{Mutex, next_id};
use crate::runtime::wait::graph::Puller;
use crate::worker::{Member, Shared, Subscriber};

/// Highest priority first, then the order of subscribing.
pub(super) type Rank = (Reverse<i32>, u64);

/// Where a subscription asks to be put.
pub(in crate::bus) struct Placement {
    pub(in crate::bus) hears: TypeId,
    pub(in crate::bus) priority: i32,
    /// `None` for a receiver.
    pub(in crate::bus) dispatcher: Option<Arc<dyn Dispatcher>>,
    pub(in crate::bus) layout: Layout,
    pub(in crate::bus) queue: Settings,
    /// Whether it asked for queues of its own.
    pub(in crate::bus) apart: bool,
}

/// Subscriptions with equal keys join one group.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum GroupKey {
    Inline,
    Shards(Layout, Settings),
    /// A lane's cursors all take the same events in the same form: the type, and whether as `Arc`s.
    Lane(Layout, Settings, TypeId, bool),
}

impl Placement {
    /// `None` if it shares with nobody.
    pub(super) fn key(&self, member: &Member) -> Option<GroupKey> {
        let (layout, queue) = (self.layout, self.queue);
        match layout.shape {
            Shape::Inline => Some(GroupKey::Inline),
            _ if layout.sharing.is_none() => None,
            Shape::Sharded(_) => (!self.apart).then_some(GroupKey::Shards(layout, queue)),
            // Sharing a lane that loses nothing cannot be told from having one's own.
            _ => queue.overflow.is_all_or_none().then_some(GroupKey::Lane(
                layout,
                queue,
                self.hears,
                member.shares,
            )),
        }
    }
}

/// No lane (inline), one lane with a cursor for each member, or shards.
pub(in crate::bus) struct Group {
    pub(in crate::bus) id: u64,
    pub(super) key: Option<GroupKey>,
    pub(in crate::bus) lanes: Box<[Arc<Lane>]>,
    /// Each shard's cursor. Empty in other groups.
    pub(in crate::bus) shards: Box<[CursorId]>,
    rosters: Mutex<Vec<Weak<Roster>>>,
}

impl Group {
    pub(super) fn new(
        key: Option<GroupKey>,
        placement: &Placement,
        shared: &Arc<Shared>,
        epochs: &Arc<Epochs>,
    ) -> Self {
        let Placement {
            dispatcher,
            layout,
            queue,
            ..
        } = placement;
        let (count, is_sharded) = match layout.shape {
            Shape::Inline => (0, false),
            Shape::Sharded(shards) => (shards, true),
            _ => (1, false),
        };
        let with_ring = matches!(layout.shape, Shape::Ring(_)) && queue.overflow.is_all_or_none();
        let drive = || match dispatcher {
            Some(dispatcher) => Drive::Workers(dispatcher.clone(), epochs.clone()),
            None => Drive::Receiver(Puller::default()),
        };
        let lanes: Box<[_]> = (0..count)
            .map(|_| Lane::new(*queue, drive(), shared, with_ring))
            .collect();
        let shards = lanes
            .iter()
            .filter(|_| is_sharded)
            .map(|lane| lane.attach(None))
            .collect();
        Self {
            id: next_id(),
            key,
            lanes,
            shards,
            rosters: Mutex::default(),
        }
    }

    pub(super) fn is_sharded(&self) -> bool {
        !self.shards.is_empty()
    }

    /// Whether a target must name its members, which a lane's cursors otherwise know themselves.
    pub(super) fn needs_members(&self) -> bool {
        self.is_sharded()
            || self
                .lanes
                .first()
                .is_none_or(|lane| lane.settings.overflow == Overflow::CallerRuns)
    }

    pub(super) fn target(&self, members: Arc<[Member]>) -> Target {
        let stop = |lane: &Arc<Lane>| Stop {
            lane: lane.clone(),
            roster: self.roster(&members),
        };
        let stops = self.lanes.iter().map(stop).collect();
        let caller_runs = self.lanes[0].settings.overflow == Overflow::CallerRuns;
        Target {
            stops,
            callees: caller_runs.then_some(members),
        }
    }

    /// A roster for one shard, if the group has shards.
    pub(in crate::bus) fn roster(&self, members: &Arc<[Member]>) -> Option<Arc<Roster>> {
        let roster = self.is_sharded().then(|| Roster::new(members.clone()))?;
        let mut rosters = self.rosters.lock();
        if rosters.len() == rosters.capacity() {
            rosters.retain(|roster| roster.strong_count() > 0);
            let kept = rosters.len();
            rosters.reserve(kept);
        }
        rosters.push(Arc::downgrade(&roster));
        Some(roster)
    }

    /// Tells `each` of every subscriber that has events waiting on a shard, perhaps more than once.
    pub(in crate::bus) fn backlogs(&self, mut each: impl FnMut(u64, u64)) {
        let rosters: Vec<_> = self
            .rosters
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        for roster in rosters {
            if let queued @ 1.. = roster.queued() {
                roster
                    .members
                    .iter()
                    .for_each(|member| each(member.id, queued));
            }
        }
    }

    pub(in crate::bus) fn needs_current_thread(&self) -> bool {
        let drive = self.lanes.first().map(|lane| &lane.drive);
        matches!(drive, Some(Drive::Workers(dispatcher, _)) if dispatcher.needs_current_thread())
    }
}

/// One subscription, from when it is made until its handler is released.
pub(in crate::bus) struct Listing {
    pub(in crate::bus) subscriber: Arc<Subscriber>,
    pub(in crate::bus) hears: TypeId,
    pub(super) rank: Rank,
    /// The dispatcher's name, or `None` for a receiver.
    pub(in crate::bus) dispatcher: Option<&'static str>,
    pub(in crate::bus) group: Arc<Group>,
    /// Its own cursor, unless it runs inline or on shards.
    pub(in crate::bus) cursor: Option<CursorId>,
}

impl Listing {
    /// The cursors that deliver to it.
    pub(in crate::bus) fn cursors(&self) -> impl Iterator<Item = (&Arc<Lane>, &CursorId)> {
        self.group
            .lanes
            .iter()
            .zip(self.cursor.iter().chain(&self.group.shards))
    }

    pub(in crate::bus) fn queued(&self) -> u64 {
        if let Some(cursor) = &self.cursor {
            return self.group.lanes[0].queued(cursor);
        }
        let mut total = 0;
        self.group
            .backlogs(|id, queued| total += if id == self.subscriber.id { queued } else { 0 });
        total
    }

    pub(in crate::bus) fn discard(&self) {
        self.cursors()
            .for_each(|(lane, cursor)| lane.discard(cursor));
    }
}
