//! A route's subscribers, in the form that a publish needs. It is never changed, only replaced.

use std::any::TypeId;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::interest::Interest;
use super::key_map::KeyMap;
use super::{RetainedStore, Role, State};
use crate::event::{DeadEvent, Event, Kind};
use crate::queue::{ErasedHandler, PairWriter, Queue, Queues, Recipients, Writers};
use crate::runtime::id_map::IdMap;
use crate::runtime::lease::Leased;
use crate::runtime::sync::Mutex;
use crate::runtime::wait::Hold;
use crate::worker::{ErasedMiddleware, Phase, Shared, ThreadState};

/// One concrete event type on one bus.
/// The snapshot comes first, so that a publish needs one register for both addresses.
#[repr(C)]
pub(in crate::bus) struct Route {
    /// `None` when stale. The next publish makes it again, so many changes in a row cost one.
    pub(in crate::bus) snapshot: Leased<RouteSnapshot, ThreadState>,
    pub(in crate::bus) kind: &'static Kind,
    hint: AtomicU8,
    pub(in crate::bus) is_logged_as_dead: AtomicBool,
    /// A receiver whose headroom this type's inline handlers are using up, and whether there is one.
    pub(in crate::bus) flooded: Mutex<Weak<Queue>>,
    pub(in crate::bus) is_flooding: AtomicBool,
}

/// Which `Path` a route's last snapshot had. A publish goes to that path's function before it takes
/// the lease, so that each function is small. The function checks for itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::bus) struct Hint(u8);

impl Hint {
    pub(in crate::bus) const ONE_QUEUE: Self = Self(0);
    pub(in crate::bus) const ONE_INLINE: Self = Self(1 << 4);
    pub(in crate::bus) const TWO_QUEUES: Self = Self(2 << 4);
    pub(in crate::bus) const OTHER: Self = Self(4 << 4);
    pub(in crate::bus) const GENERAL: Self = Self(7 << 4);

    /// Adds a thread's flags, which use other bits.
    #[inline(always)]
    pub(in crate::bus) fn with(self, flags: u8) -> Self {
        Self(self.0 | flags)
    }

    /// Whether it has no bit that `other` lacks.
    #[inline(always)]
    pub(in crate::bus) fn is_within(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }
}

impl Route {
    #[inline(always)]
    pub(in crate::bus) fn hint(&self) -> Hint {
        Hint(self.hint.load(Relaxed))
    }

    pub(super) fn new(kind: &'static Kind, shared: &Shared) -> Self {
        Self {
            kind,
            snapshot: Leased::empty(&shared.threads),
            hint: AtomicU8::new(Hint::GENERAL.0),
            is_logged_as_dead: false.into(),
            flooded: Mutex::default(),
            is_flooding: false.into(),
        }
    }

    pub(super) fn set(&self, snapshot: RouteSnapshot) {
        let hint = match &snapshot.path {
            Path::Inline if snapshot.flat.len() == 1 => Hint::ONE_INLINE,
            Path::OneQueue(_) => Hint::ONE_QUEUE,
            Path::TwoQueues(_) => Hint::TWO_QUEUES,
            Path::Inline | Path::ByKey(_) | Path::Items(..) | Path::OneQueueAndInline(_) => {
                Hint::OTHER
            }
            Path::General => Hint::GENERAL,
        };
        self.hint.store(hint.0, Relaxed);
        self.snapshot.replace(Some(Arc::new(snapshot)));
    }
}

pub(in crate::bus) struct RouteSnapshot {
    pub(in crate::bus) path: Path,
    /// With `Path::Inline`, the handlers, unless they are so many that they are a tree.
    pub(in crate::bus) flat: Box<[Arc<ErasedHandler>]>,
    /// The subscribers that take every key: those that run inline, and the others in lock order.
    pub(in crate::bus) inline: Recipients,
    pub(super) queued: Box<[(Queues, Recipients)]>,
    /// The subscribers of single keys, and whether they count as hearing the event. Taps do not.
    pub(super) by_key: Box<[(Arc<KeyMap>, bool)]>,
    /// The responder of the type, and those of single keys.
    pub(super) responders: (Recipients, Option<Arc<KeyMap>>),
    pub(in crate::bus) stores: Box<[Arc<RetainedStore>]>,
    /// Whether it is heard whatever its key. If not, it may be a dead event.
    pub(super) is_heard: bool,
    pub(super) dead_event_subscribers: Recipients,
    pub(in crate::bus) needs_arc: bool,
    pub(in crate::bus) middleware: Option<Arc<[Arc<dyn ErasedMiddleware>]>>,
    pub(in crate::bus) phase: Phase,
    /// Shutdown waits for this, and so for every publish that began before it.
    pub(in crate::bus) open: Option<Hold>,
}

/// The shortest way that serves a snapshot.
#[repr(u8)]
pub(in crate::bus) enum Path {
    /// Inline handlers, and nothing else.
    Inline,
    /// Subscribers of single keys, and nothing else.
    ByKey(Arc<KeyMap>),
    /// One queue that takes an `Item`, as a receiver's, an async handler's or a responder's,
    /// and any inline handlers.
    Items(Arc<Queue>, Recipients),
    /// One queue, or one of several shards.
    OneQueue(Writers),
    OneQueueAndInline(Writers),
    TwoQueues(PairWriter),
    General,
}

impl RouteSnapshot {
    /// Whether an event of some key would be heard.
    pub(in crate::bus) fn has_subscribers(&self) -> bool {
        self.is_heard || self.responders.1.is_some() || self.by_key.iter().any(|(_, hears)| *hears)
    }

    /// The responder of the type.
    #[inline]
    pub(in crate::bus) fn responder(&self) -> Option<&ErasedHandler> {
        self.responders.0.only()
    }
}

impl State {
    /// The interest, which from now on makes this route stale when it changes.
    fn watch(&mut self, kind: &Kind, hears: TypeId, role: Role) -> &Interest {
        let interest = self.interests.entry((hears, role)).or_default();
        interest.routes.insert(kind.id());
        interest
    }

    pub(super) fn snapshot(&mut self, kind: &'static Kind) -> RouteSnapshot {
        let (mut groups, mut by_key) = (Vec::new(), Vec::new());
        let (mut is_heard, mut needs_arc) = (false, false);
        for id in kind.heard_as() {
            let interest = self.watch(kind, id, Role::Subscriber);
            let hears = id != TypeId::of::<dyn Event>();
            groups = merged(groups, &interest.groups);
            by_key.extend(interest.by_key.clone().map(|map| (map, hears)));
            is_heard |= hears && !interest.groups.is_empty();
            needs_arc |= interest.needing_arc > 0;
        }
        let interest = self.watch(kind, kind.id(), Role::Responder);
        let responder = interest.groups.values().next().cloned().unwrap_or_default();
        needs_arc |= interest.needing_arc > 0;
        let responders = (responder, interest.by_key.clone());
        let stores = self.watch(kind, kind.id(), Role::Retainer).stores.iter();
        let stores: Box<[_]> = stores.map(|(_, store)| store.clone()).collect();
        is_heard |= !responders.0.is_empty() || !stores.is_empty();

        let mut dead_event_subscribers = Recipients::None;
        if !is_heard && kind.id() != TypeId::of::<DeadEvent>() {
            let interest = self.watch(kind, TypeId::of::<DeadEvent>(), Role::Subscriber);
            let all = interest.groups.values();
            all.for_each(|members| dead_event_subscribers.merge(members));
        }
        let (mut inline, mut queued) = (Recipients::None, Vec::with_capacity(groups.len()));
        for (_, members) in groups {
            match members.first().and_then(|any| any.queues.clone()) {
                Some(queues) => queued.push((queues, members)),
                None => inline = members,
            }
        }
        let mut snapshot = RouteSnapshot {
            path: Path::General,
            flat: Box::default(),
            inline,
            queued: queued.into(),
            by_key: by_key.into(),
            responders,
            needs_arc: needs_arc || !stores.is_empty(),
            stores,
            is_heard,
            dead_event_subscribers,
            middleware: self.middleware.clone(),
            phase: self.phase,
            open: self.open.clone(),
        };
        snapshot.path = snapshot.shortest_path(kind);
        if matches!(snapshot.path, Path::Inline) {
            snapshot.flat = snapshot.inline.flatten().unwrap_or_default();
        }
        snapshot
    }
}

/// Both lists of groups as one, in the order of their ids.
fn merged(known: Vec<(u64, Recipients)>, more: &IdMap<Recipients>) -> Vec<(u64, Recipients)> {
    let mut all = Vec::with_capacity(known.len() + more.len());
    let mut more = more.iter_from(0).peekable();
    for (id, mut members) in known {
        while let Some((other, others)) = more.next_if(|(other, _)| *other <= id) {
            match other == id {
                true => members.merge(others),
                false => all.push((other, others.clone())),
            }
        }
        all.push((id, members));
    }
    more.for_each(|(id, members)| all.push((id, members.clone())));
    all
}

impl RouteSnapshot {
    fn shortest_path(&self, kind: &'static Kind) -> Path {
        let is_plain = self.phase == Phase::Open
            && self.middleware.is_none()
            && self.stores.is_empty()
            && self.responders.1.is_none();
        let mut queued = self.queued.iter();
        let is_in_place =
            !self.needs_arc && queued.all(|(queues, _)| Writers::is_possible(queues, kind));
        match (self.inline.len(), &*self.queued, &*self.by_key) {
            _ if !is_plain => Path::General,
            (0, [], []) if self.responder().is_some() => {
                let to_queue =
                    |queue: &Arc<Queue>| Path::Items(queue.clone(), self.responders.0.clone());
                self.responder()
                    .and_then(ErasedHandler::only_queue)
                    .map_or(Path::General, to_queue)
            }
            _ if self.responder().is_some() => Path::General,
            (0, [], [(map, true)]) => Path::ByKey(map.clone()),
            _ if !self.is_heard => Path::General,
            (_, [(queues, members)], []) if !is_in_place && !queues[0].settings.is_shard => {
                Path::Items(queues[0].clone(), members.clone())
            }
            _ if !is_in_place => Path::General,
            (_, [], []) => Path::Inline,
            (0, [(queues, members)], []) => Path::OneQueue(Writers::new(queues, members, kind)),
            (_, [(queues, members)], []) => {
                Path::OneQueueAndInline(Writers::new(queues, members, kind))
            }
            (0, [(first, _), (second, _)], [])
                if !(first[0].settings.is_shard || second[0].settings.is_shard) =>
            {
                Path::TwoQueues(PairWriter::new([&first[0], &second[0]], kind))
            }
            _ => Path::General,
        }
    }
}
