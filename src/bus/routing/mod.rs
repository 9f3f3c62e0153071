//! Who has subscribed to what.
//!
//! Publishers read only a route's snapshot, and the maps of keys that it points to. Subscribing and
//! cancelling change the registry under its lock, and mark the snapshots that they touch as stale.
//! Snapshots and lists can own handlers, so every method drops them after it has unlocked.

mod group;
mod interest;
mod key_map;
mod retained;
mod select;
mod snapshot;

use std::any::TypeId;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use arc_swap::Guard;
use dashmap::DashMap;
use foldhash::HashMap;
use foldhash::fast::RandomState;

use group::Groups;
pub(super) use group::{Placement, Sharing};
use interest::Interest;
pub(super) use interest::Role;
pub(super) use key_map::{KeyMap, Target};
pub(super) use retained::{RetainedEvent, RetainedStore};
pub(super) use select::{Matches, Selection};
pub(super) use snapshot::{Hint, Path, Route, RouteSnapshot};

use super::SubscribeError;
use crate::dispatch::{Dispatcher, Inline};
use crate::event::{Event, Key, Kind, KindOf, TypeIndex};
use crate::queue::{ErasedHandler, Queue, Queues, Rank, Reader};
use crate::runtime::id_map::IdMap;
use crate::runtime::sync::{Mutex, MutexGuard};
use crate::runtime::wait::{Hold, Latch};
use crate::worker::{ErasedMiddleware, Phase, Shared, Subscriber, WorkerStatus};

pub(super) struct Registry {
    routes: DashMap<TypeId, Arc<Route>, RandomState>,
    /// The same routes, for publishers, who then take no lock.
    index: TypeIndex<Arc<Route>>,
    state: Mutex<State>,
    shared: Arc<Shared>,
    /// These open in this order during a shutdown.
    pub(super) draining: Latch,
    pub(super) outside_publishes_done: Arc<Latch>,
    pub(super) closed: Latch,
    pub(super) handlers_released: Arc<Latch>,
}

struct State {
    phase: Phase,
    /// Keeps `outside_publishes_done` shut until a shutdown begins. Each snapshot has a clone.
    open: Option<Hold>,
    /// Keeps `handlers_released` shut until the bus is closed. Each awaited handler has a clone.
    unreleased: Option<Hold>,
    /// `None` once the bus is closed, since a middleware may hold a handle of this bus.
    middleware: Option<Arc<[Arc<dyn ErasedMiddleware>]>>,
    /// By the type that was subscribed to, which may be a `dyn Trait`.
    interests: HashMap<(TypeId, Role), Interest>,
    groups: Groups,
    /// Each with the hold that a shutdown waits for, if it is awaited.
    entries: IdMap<(Arc<Entry>, Option<Hold>)>,
}

/// One subscription, from when it is made until its handler is released.
pub(super) struct Entry {
    pub(super) subscriber: Arc<Subscriber>,
    handler: Weak<ErasedHandler>,
    pub(super) hears: TypeId,
    role: Role,
    priority: i32,
    /// Empty if it takes every key.
    keys: Box<[Key<'static>]>,
    /// The name to show for its dispatcher.
    pub(super) dispatcher: &'static str,
    /// Whether `flush` and `shutdown` wait for it.
    pub(super) is_awaited: bool,
    /// These two are used only under the registry's lock.
    is_cancelled: AtomicBool,
    /// Whether it no longer wants its backlog.
    is_aborted: AtomicBool,
    /// `None` if it runs inline.
    pub(super) queues: Option<Queues>,
    /// Its own reader, if it has a log that is not a shard.
    pub(super) reader: Option<Arc<Reader>>,
}

/// A subscription that is about to be added.
pub(super) struct NewSubscription<'a> {
    pub(super) handler: ErasedHandler,
    pub(super) hears: TypeId,
    pub(super) role: Role,
    pub(super) keys: Vec<Key<'static>>,
    pub(super) placement: &'a Placement,
    /// For a `Retainer`, the store that it fills. For any other, the one whose events it begins with.
    pub(super) retained: Option<&'a Arc<RetainedStore>>,
}

pub(super) struct Added {
    pub(super) entry: Arc<Entry>,
    pub(super) handler: Arc<ErasedHandler>,
    /// The readers that need a worker.
    pub(super) readers: Vec<(Arc<Queue>, Option<Arc<Reader>>)>,
}

impl State {
    fn insert(&mut self, entry: Entry) -> Arc<Entry> {
        let hold = self.unreleased.clone().filter(|_| entry.is_awaited);
        let (id, entry) = (entry.subscriber.id, Arc::new(entry));
        self.entries.get_or_insert(id, (entry, hold)).0.clone()
    }
}

impl Entry {
    /// It describes an inline subscriber of every key, until its fields are changed.
    fn new(handler: &Arc<ErasedHandler>, hears: TypeId) -> Self {
        Self {
            subscriber: handler.subscriber.clone(),
            handler: Arc::downgrade(handler),
            hears,
            role: Role::Subscriber,
            priority: handler.priority,
            keys: Box::default(),
            dispatcher: Inline.name(),
            is_awaited: true,
            is_cancelled: false.into(),
            is_aborted: false.into(),
            queues: None,
            reader: None,
        }
    }

    pub(super) fn rank(&self) -> Rank {
        (std::cmp::Reverse(self.priority), self.subscriber.id)
    }

    /// Stops its handler from being called, and ends a backoff or an async call. The keyed fast path
    /// ignores `live_id`, so there only the cancel that follows stops calls.
    pub(super) fn stop_calls(&self) {
        if let Some(handler) = self.handler.upgrade() {
            handler.live_id.store(0, Relaxed);
        }
        self.subscriber.aborted.open();
    }

    pub(super) fn queues(&self) -> &[Arc<Queue>] {
        self.queues.as_deref().unwrap_or_default()
    }

    pub(super) fn is_on_shards(&self) -> bool {
        self.queues()
            .first()
            .is_some_and(|queue| queue.settings.is_shard)
    }
}

impl Registry {
    pub(super) fn new(shared: &Arc<Shared>, middleware: Arc<[Arc<dyn ErasedMiddleware>]>) -> Self {
        let (open, outside_publishes_done) = Hold::new();
        let (unreleased, handlers_released) = Hold::new();
        let state = State {
            phase: Phase::Open,
            open: Some(open),
            unreleased: Some(unreleased),
            middleware: Some(middleware).filter(|all| !all.is_empty()),
            interests: HashMap::default(),
            groups: Groups::default(),
            entries: IdMap::new(),
        };
        Self {
            // Publishers go through the index, so a few shards are enough.
            routes: DashMap::with_hasher_and_shard_amount(RandomState::default(), 4),
            index: TypeIndex::new(),
            state: Mutex::new(state),
            shared: shared.clone(),
            draining: Latch::default(),
            outside_publishes_done,
            closed: Latch::default(),
            handlers_released,
        }
    }

    #[inline(always)]
    pub(super) fn route<E: Event>(&self) -> (KindOf<E>, &Arc<Route>) {
        self.index.get(self, Self::add_route)
    }

    #[inline(always)]
    pub(super) fn peek_route<E: Event>(&self) -> Option<(KindOf<E>, &Arc<Route>)> {
        self.index.peek()
    }

    pub(super) fn route_of(&self, event: &dyn Event) -> &Arc<Route> {
        self.index.get_dyn(event, self, Self::add_route)
    }

    fn add_route(&self, kind: &'static Kind) -> Arc<Route> {
        let new = || Arc::new(Route::new(kind, &self.shared));
        self.routes.entry(kind.id()).or_insert_with(new).clone()
    }

    /// The route's snapshot, made afresh if it is stale. It is `None` if it went stale again at once.
    pub(super) fn snapshot(&self, route: &Route) -> Guard<Option<Arc<RouteSnapshot>>> {
        let mut snapshot = route.snapshot.load();
        if snapshot.is_none() {
            let mut state = self.state.lock();
            if route.snapshot.load().is_none() {
                route.set(state.snapshot(route.kind));
            }
            snapshot = route.snapshot.load();
        }
        snapshot
    }

    /// Call with the lock held, and then `unlock`.
    fn make_stale(&self, routes: impl IntoIterator<Item = TypeId>) {
        let routes = routes
            .into_iter()
            .filter_map(|id| self.routes.get(&id).map(|route| route.clone()));
        routes.for_each(|route| route.snapshot.replace(None));
    }

    /// Unlocks, and drops the stale snapshots that no publish is using.
    fn unlock(&self, state: MutexGuard<'_, State>) {
        drop(state);
        self.shared.threads.collect();
    }

    /// Adds a subscription. `replay` gets its retained events before any later one can be published.
    /// It runs under the lock, so it must run no user code.
    pub(super) fn add(
        &self,
        new: NewSubscription<'_>,
        replay: impl FnOnce(&Added, Vec<RetainedEvent>),
    ) -> Result<Added, SubscribeError> {
        // Declared before the lock, so that on an error the handler is dropped after it.
        let NewSubscription {
            mut handler,
            hears,
            role,
            keys,
            placement,
            retained,
        } = new;
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if state.phase != Phase::Open {
            return Err(SubscribeError::Closed);
        }
        let interest = state.interests.entry((hears, role)).or_default();
        if role == Role::Responder && interest.has_any_of(&keys) {
            return Err(SubscribeError::DuplicateResponder);
        }
        let replayed = retained.filter(|_| role != Role::Retainer).map(|store| {
            // A publisher checks its snapshot under the store's lock. So each event is either in
            // this copy, or is published with a snapshot that has the new subscriber.
            self.make_stale(interest.take_routes());
            store.events(&keys)
        });

        let (queues, mut readers) = state.groups.join(placement, &self.shared);
        handler.queues.clone_from(&queues);
        let handler = Arc::new(handler);
        let own_queue = queues.as_ref().map(|queues| &queues[0]);
        let own_queue = own_queue.filter(|queue| !queue.settings.is_shard);
        let reader = own_queue.and_then(|queue| queue.attach(handler.clone().into()));
        readers.extend(own_queue.map(|queue| (queue.clone(), reader.clone())));
        let mut is_changed = true;
        match retained.filter(|_| role == Role::Retainer) {
            Some(store) => interest.add_store(handler.id(), store.clone()),
            None if keys.is_empty() => interest.add(&handler),
            None => is_changed = interest.add_keyed(&handler, &keys),
        }
        if is_changed {
            self.make_stale(interest.take_routes());
        }

        let mut entry = Entry::new(&handler, hears);
        (entry.role, entry.keys) = (role, keys.into());
        (entry.dispatcher, entry.is_awaited) = (placement.name, placement.is_awaited);
        (entry.queues, entry.reader) = (queues, reader);
        let entry = state.insert(entry);
        let added = Added {
            entry,
            handler,
            readers,
        };
        if let Some(events) = replayed {
            replay(&added, events);
        }
        self.unlock(guard);
        Ok(added)
    }

    /// As `add`, for an inline subscriber of every key. On a closed bus it does nothing.
    pub(super) fn add_inline(&self, handler: &Arc<ErasedHandler>, hears: TypeId) {
        let mut state = self.state.lock();
        if state.phase == Phase::Open {
            let interest = state
                .interests
                .entry((hears, Role::Subscriber))
                .or_default();
            interest.add(handler);
            self.make_stale(interest.take_routes());
            state.insert(Entry::new(handler, hears));
        }
        self.unlock(state);
    }

    /// Ends a subscription. Its snapshots go stale first, so a publisher that finds a queue closed
    /// only has to look again.
    pub(super) fn cancel(&self, entry: &Entry) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let mut _dropped_unlocked = None;
        let is_first = state.entries.get(entry.subscriber.id).is_some()
            && !entry.is_cancelled.swap(true, Relaxed);
        if is_first {
            let interest = state
                .interests
                .entry((entry.hears, entry.role))
                .or_default();
            let (removed, is_changed) = interest.remove(entry);
            if is_changed {
                self.make_stale(interest.take_routes());
            }
            _dropped_unlocked = Some(removed);
        }
        let is_unused = state.groups.leave(entry, is_first);
        self.unlock(guard);
        // A second canceller closes too, so that it cannot return before the first has.
        if is_unused || !entry.is_on_shards() {
            for queue in entry.queues() {
                queue.ops().close(entry.reader.as_ref());
            }
        }
    }

    /// Drops the backlog of a subscription that has been aborted and cancelled. On shards that is
    /// possible only when nobody else wants theirs; until then, the workers drop it as they come to it.
    pub(super) fn discard(&self, entry: &Entry) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let is_first = state.entries.get(entry.subscriber.id).is_some()
            && !entry.is_aborted.swap(true, Relaxed);
        let is_unwanted = state.groups.abort(entry, is_first);
        drop(guard);
        if is_unwanted || !entry.is_on_shards() {
            for queue in entry.queues() {
                queue.ops().discard(entry.reader.as_ref());
            }
        }
    }

    /// Lets nobody else join these shards, and returns those who have.
    pub(super) fn close_group(&self, queues: &Queues) -> Vec<Arc<Entry>> {
        self.state.lock().groups.stop_joining(queues);
        let mut members = self.entries();
        members.retain(|entry| {
            entry
                .queues
                .as_ref()
                .is_some_and(|own| Arc::ptr_eq(own, queues))
        });
        members
    }

    /// Forgets a subscription whose handler has been dropped.
    pub(super) fn release(&self, id: u64) {
        let mut state = self.state.lock();
        let removed = state.entries.remove(id);
        if let Some((entry, _)) = &removed {
            state.groups.release(entry, entry.is_aborted.load(Relaxed));
        }
        drop(state);
    }

    /// Moves shutdown on to `phase`.
    pub(super) fn advance_to(&self, phase: Phase) {
        let mut state = self.state.lock();
        if state.phase < phase {
            state.phase = phase;
            self.make_stale(self.kinds().iter().map(|kind| kind.id()));
        }
        let _holds = (state.open.take(), state.unreleased.take());
        let middleware = state.middleware.take_if(|_| phase == Phase::Closed);
        self.unlock(state);
        self.shared.discard(middleware);
        self.draining.open();
        if phase == Phase::Closed {
            self.closed.open();
        }
    }

    pub(super) fn entry(&self, id: u64) -> Option<Arc<Entry>> {
        let state = self.state.lock();
        state.entries.get(id).map(|(entry, _)| entry.clone())
    }

    /// The subscription's handler, if it has not been cancelled, and the bus's phase.
    pub(super) fn handler(&self, entry: &Entry) -> Option<(Arc<ErasedHandler>, Phase)> {
        let state = self.state.lock();
        let interest = state.interests.get(&(entry.hears, entry.role))?;
        Some((interest.handler(entry)?, state.phase))
    }

    /// Every subscription that still has its handler, oldest first.
    pub(super) fn entries(&self) -> Vec<Arc<Entry>> {
        let state = self.state.lock();
        state
            .entries
            .values()
            .map(|(entry, _)| entry.clone())
            .collect()
    }

    /// The queues that have workers, a group at a time.
    pub(super) fn groups(&self) -> Vec<Queues> {
        self.state.lock().groups.all()
    }

    /// Every worker.
    pub(super) fn statuses(&self) -> Vec<Arc<WorkerStatus>> {
        let mut all = Vec::new();
        for queues in self.groups() {
            queues
                .iter()
                .for_each(|queue| all.append(&mut queue.ops().statuses(None)));
        }
        all
    }

    /// Every event type that this bus has seen.
    pub(super) fn kinds(&self) -> Vec<&'static Kind> {
        self.routes.iter().map(|route| route.kind).collect()
    }
}
