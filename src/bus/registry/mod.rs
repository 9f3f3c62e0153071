//! Who has subscribed to what.
//!
//! Publishers read only a route's plan. Subscribing and cancelling change the roll, under its lock,
//! and mark the plans that they touch as stale. Plans and members can own handlers, so every method
//! drops them after it has unlocked.

mod group;
mod plan;

use std::any::TypeId;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arc_swap::Guard;
use dashmap::DashMap;

pub(super) use group::{Group, Listing, Placement};
use group::{GroupKey, Rank};
pub(super) use plan::{Path, Plan, Route};

use super::index::TypeIndex;
use crate::dispatch::WorkerStatus;
use crate::event::Kind;
use crate::queue::Epochs;
use crate::runtime::lease::{Leased, Threads};
use crate::runtime::sync::{Mutex, MutexGuard};
use crate::runtime::wait::{Hold, Latch};
use crate::worker::{Member, Phase, Shared, ThreadState};

pub(super) struct Registry {
    routes: DashMap<TypeId, Arc<Route>>,
    index: TypeIndex<Arc<Route>>,
    roll: Mutex<Roll>,
    threads: Arc<Threads<ThreadState>>,
    /// These open in this order during a shutdown.
    pub(super) draining: Latch,
    pub(super) outside_publishes_done: Arc<Latch>,
    pub(super) closed: Latch,
    pub(super) handlers_released: Arc<Latch>,
}

struct Roll {
    phase: Phase,
    open: Option<Hold>,
    unreleased: Option<Hold>,
    /// By the type that was subscribed to, which may be a `dyn Trait`.
    interests: HashMap<TypeId, Interest>,
    /// Groups that still take members.
    joinable: HashMap<GroupKey, Arc<Group>>,
    groups: HashMap<u64, Census>,
    /// A listing with a hold keeps shutdown waiting. A receiver's has none.
    listings: BTreeMap<u64, (Arc<Listing>, Option<Hold>)>,
}

#[derive(Default)]
struct Interest {
    places: BTreeMap<u64, Place>,
    /// The routes whose plans were made from this.
    routes: HashSet<TypeId>,
}

struct Place {
    group: Arc<Group>,
    members: BTreeMap<Rank, Member>,
}

struct Census {
    group: Arc<Group>,
    subscribed: usize,
    unreleased: usize,
}

impl Roll {
    fn stop_joining(&mut self, group: &Group) {
        // The key may have passed to a newer group.
        let is_its_own = |key: &&GroupKey| {
            self.joinable
                .get(key)
                .is_some_and(|known| known.id == group.id)
        };
        if let Some(key) = group.key.as_ref().filter(is_its_own) {
            self.joinable.remove(key);
        }
    }
}

impl Registry {
    pub(super) fn new(shared: &Shared) -> Self {
        let (open, outside_publishes_done) = Hold::new();
        let (unreleased, handlers_released) = Hold::new();
        let roll = Roll {
            phase: Phase::Open,
            open: Some(open),
            unreleased: Some(unreleased),
            interests: HashMap::new(),
            joinable: HashMap::new(),
            groups: HashMap::new(),
            listings: BTreeMap::new(),
        };
        Self {
            // Publishers go through the index, so a few shards are enough.
            routes: DashMap::with_shard_amount(4),
            index: TypeIndex::new(),
            roll: Mutex::new(roll),
            threads: shared.threads.clone(),
            draining: Latch::default(),
            outside_publishes_done,
            closed: Latch::default(),
            handlers_released,
        }
    }

    #[inline(always)]
    pub(super) fn route(&self, id: TypeId, kind: impl FnOnce() -> &'static Kind) -> &Arc<Route> {
        self.index.get_or_insert(id, || self.add_route(kind()))
    }

    fn add_route(&self, kind: &'static Kind) -> Arc<Route> {
        let new = || {
            Arc::new(Route {
                kind,
                plan: Leased::empty(&self.threads),
                logged_as_dead: false.into(),
            })
        };
        self.routes.entry(kind.id()).or_insert_with(new).clone()
    }

    /// The route's plan, made afresh if it is stale.
    pub(super) fn plan(&self, route: &Route) -> Guard<Option<Arc<Plan>>> {
        let mut plan = route.plan.load();
        if plan.is_none() {
            let mut roll = self.roll.lock();
            if route.plan.load().is_none() {
                route.plan.replace(Some(Arc::new(roll.plan(route.kind))));
            }
            plan = route.plan.load();
        }
        plan
    }

    /// Call with the roll locked, and then `unlock`.
    fn make_stale(&self, routes: impl IntoIterator<Item = TypeId>) {
        let routes = routes
            .into_iter()
            .filter_map(|id| self.routes.get(&id).map(|route| route.clone()));
        routes.for_each(|route| route.plan.replace(None));
    }

    /// Unlocks, and drops the stale plans that no publish is using.
    fn unlock(&self, roll: MutexGuard<'_, Roll>) {
        drop(roll);
        self.threads.collect();
    }

    /// Adds a subscription, unless shutdown has begun. Also says whether its group is new.
    pub(super) fn add(
        &self,
        member: &Member,
        placement: &Placement,
        shared: &Arc<Shared>,
        epochs: &Arc<Epochs>,
    ) -> Option<(Arc<Listing>, bool)> {
        let key = placement.key(member);
        let dispatcher = placement
            .dispatcher
            .as_ref()
            .map(|dispatcher| dispatcher.name());
        let mut roll = self.roll.lock();
        if roll.phase != Phase::Open {
            return None;
        }
        let known = key.as_ref().and_then(|key| roll.joinable.get(key)).cloned();
        let is_new = known.is_none();
        let group =
            known.unwrap_or_else(|| Arc::new(Group::new(key.clone(), placement, shared, epochs)));
        roll.joinable
            .extend(key.filter(|_| is_new).map(|key| (key, group.clone())));
        let census = || Census {
            group: group.clone(),
            subscribed: 0,
            unreleased: 0,
        };
        let census = roll.groups.entry(group.id).or_insert_with(census);
        census.subscribed += 1;
        census.unreleased += 1;

        let rank = (std::cmp::Reverse(placement.priority), member.id);
        let own_lane = group.lanes.first().filter(|_| !group.is_sharded());
        let cursor = own_lane.map(|lane| lane.attach(Some(member.clone())));
        let interest = roll.interests.entry(placement.hears).or_default();
        let place = || Place {
            group: group.clone(),
            members: BTreeMap::new(),
        };
        interest
            .places
            .entry(group.id)
            .or_insert_with(place)
            .members
            .insert(rank, member.clone());
        self.make_stale(std::mem::take(&mut interest.routes));

        let subscriber = member.subscriber().clone();
        let listing = Arc::new(Listing {
            subscriber,
            hears: placement.hears,
            rank,
            dispatcher,
            group,
            cursor,
        });
        let hold = roll.unreleased.clone().filter(|_| dispatcher.is_some());
        roll.listings.insert(member.id, (listing.clone(), hold));
        self.unlock(roll);
        Some((listing, is_new))
    }

    /// Ends a subscription. Its plans go stale first, so a lane with no cursor is only ever found
    /// through a stale one.
    pub(super) fn cancel(&self, listing: &Listing) {
        let (group, mut was_last) = (&listing.group, false);
        let mut roll = self.roll.lock();
        let interest = roll.interests.entry(listing.hears).or_default();
        let place = interest.places.get_mut(&group.id);
        let member = place.and_then(|place| place.members.remove(&listing.rank));
        if member.is_some() {
            if interest.places[&group.id].members.is_empty() {
                interest.places.remove(&group.id);
            }
            self.make_stale(std::mem::take(&mut interest.routes));
            if let Some(census) = roll.groups.get_mut(&group.id) {
                census.subscribed -= 1;
                was_last = census.subscribed == 0;
            }
            if was_last {
                roll.stop_joining(group);
            }
        }
        self.unlock(roll);
        // A second canceller leaves too, so that it cannot return before the first has.
        if was_last || listing.cursor.is_some() {
            listing
                .cursors()
                .for_each(|(lane, cursor)| lane.leave(cursor));
        }
    }

    /// Lets nobody else join a group, and returns those who have.
    pub(super) fn close_group(&self, id: u64) -> Vec<Arc<Listing>> {
        let mut roll = self.roll.lock();
        let listings = roll.listings.values().map(|(listing, _)| listing);
        let members: Vec<_> = listings
            .filter(|listing| listing.group.id == id)
            .cloned()
            .collect();
        if let Some(member) = members.first() {
            roll.stop_joining(&member.group);
        }
        members
    }

    /// Forgets a subscription whose handler has been dropped.
    pub(super) fn release(&self, id: u64) {
        let mut roll = self.roll.lock();
        let listed = roll.listings.remove(&id);
        if let Some((listing, _)) = &listed
            && let Some(census) = roll.groups.get_mut(&listing.group.id)
        {
            census.unreleased -= 1;
            if census.unreleased == 0 {
                roll.groups.remove(&listing.group.id);
            }
        }
        drop(roll);
    }

    /// Moves shutdown on to `phase`.
    pub(super) fn enter(&self, phase: Phase) {
        let mut roll = self.roll.lock();
        if roll.phase < phase {
            roll.phase = phase;
            self.make_stale(self.kinds().iter().map(|kind| kind.id()));
        }
        let _holds = (roll.open.take(), roll.unreleased.take());
        self.unlock(roll);
        self.draining.open();
        if phase == Phase::Closed {
            self.closed.open();
        }
    }

    pub(super) fn listing(&self, id: u64) -> Option<Arc<Listing>> {
        self.roll
            .lock()
            .listings
            .get(&id)
            .map(|(listing, _)| listing.clone())
    }

    /// The subscription's member, if it has not been cancelled, and the bus's phase.
    pub(super) fn member(&self, listing: &Listing) -> Option<(Member, Phase)> {
        let roll = self.roll.lock();
        let place = roll
            .interests
            .get(&listing.hears)?
            .places
            .get(&listing.group.id)?;
        Some((place.members.get(&listing.rank)?.clone(), roll.phase))
    }

    /// Every subscription that still has its handler, oldest first.
    pub(super) fn listings(&self) -> Vec<Arc<Listing>> {
        self.roll
            .lock()
            .listings
            .values()
            .map(|(listing, _)| listing.clone())
            .collect()
    }

    pub(super) fn groups(&self) -> Vec<Arc<Group>> {
        self.roll
            .lock()
            .groups
            .values()
            .map(|census| census.group.clone())
            .collect()
    }

    /// The status of every worker and receiver: each shard's, and each subscription's own.
    pub(super) fn seats(&self) -> Vec<Arc<WorkerStatus>> {
        let roll = self.roll.lock();
        let shards = roll.groups.values().flat_map(|census| &census.group.shards);
        let own = roll
            .listings
            .values()
            .flat_map(|(listing, _)| &listing.cursor);
        shards
            .chain(own)
            .map(|cursor| cursor.status.clone())
            .collect()
    }

    /// Every event type that this bus has seen.
    pub(super) fn kinds(&self) -> Vec<&'static Kind> {
        self.routes.iter().map(|route| route.kind).collect()
    }
}
