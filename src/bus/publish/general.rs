//! The general way to publish: `offer` tries once and never waits, and `offer_until_done` waits
//! between offers.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::unfinished::Unfinished;
use super::{FLOODED, Refused, as_task};
use crate::bus::PublishErrorKind;
use crate::bus::core::Core;
use crate::bus::routing::{Matches, RetainedEvent, Route, RouteSnapshot, Selection};
use crate::event::{DeadEvent, Unsent, View};
use crate::queue::{self, Item, NoRoom, Queue, Recipients, Reservation, RoomRequest, WaitMode};
use crate::runtime::unwind;
use crate::worker::{
    Cause, Count, EventContext, HandlerSpans, Layers, OrderKey, ThreadState, Tracker,
};

/// Why an event was not published.
pub(in crate::bus) enum Refusal {
    Because(PublishErrorKind),
    Vetoed(anyhow::Error),
    /// These two are only for a request.
    NoResponder,
    WouldDeadlock,
}

/// What a publish for a receipt or a request does besides publishing.
pub(in crate::bus) trait Purpose: Send {
    fn tracker(&self) -> &Arc<Tracker>;

    fn is_request(&self) -> bool {
        false
    }

    /// Runs at each offer, before any queue is locked.
    fn check(
        &self,
        _: &Selection<'_>,
        _: Option<&OrderKey>,
        _: &ThreadState,
    ) -> Result<(), Refusal> {
        Ok(())
    }

    /// Runs once the event is in. `is_deferred` says that its inline handlers wait for the end
    /// of another inline handler's call.
    fn note_sent(
        &mut self,
        _: &Selection<'_>,
        _: Option<OrderKey>,
        _deliveries: u64,
        _is_deferred: bool,
    ) {
    }
}

/// One publish on the general way.
pub(in crate::bus) struct Publish<'p> {
    pub(in crate::bus) room: RoomRequest,
    purpose: Option<&'p mut dyn Purpose>,
    /// See `EventContext::origin_tag`.
    pub(in crate::bus) origin_tag: Option<NonZeroU64>,
    /// Made at the first offer, so that middleware runs once.
    context: Option<Option<Arc<EventContext>>>,
}

pub(super) enum Declined {
    Finally(Refusal),
    /// The subscribers have changed since they were looked up.
    Stale,
    Full(Arc<Queue>),
}

type Offered<'e> = Result<Option<Box<Unfinished>>, (Unsent<'e>, Declined)>;

impl From<PublishErrorKind> for Declined {
    fn from(kind: PublishErrorKind) -> Self {
        Self::Finally(Refusal::Because(kind))
    }
}

impl<'p> Publish<'p> {
    #[inline]
    pub(in crate::bus) fn new(mode: WaitMode, purpose: Option<&'p mut dyn Purpose>) -> Self {
        Self {
            room: RoomRequest::new(mode),
            purpose,
            origin_tag: None,
            context: None,
        }
    }

    pub(super) fn blocks(&self) -> bool {
        self.room.blocks()
    }

    /// Runs one step of it, in a task if it is async.
    pub(super) fn enter<R>(&mut self, route: &Route, step: impl FnOnce(&mut Self) -> R) -> R {
        match self.blocks() {
            true => step(self),
            false => as_task(route, || step(self)),
        }
    }

    /// What comes of its wait for `queue`: a refusal, or `Ok` if it is to offer again.
    fn after_wait(&self, queue: &Arc<Queue>, waited: Result<(), NoRoom>) -> Result<(), Refusal> {
        waited.map_err(|no_room| match no_room {
            NoRoom::Full => Refusal::Because(PublishErrorKind::Full),
            NoRoom::Timeout => Refusal::Because(PublishErrorKind::Timeout),
        })?;
        if self.room.uses_headroom_of(queue) && queue.is_flooded() {
            let _ = FLOODED.try_with(|flooded| flooded.set(Some(Arc::downgrade(queue))));
        }
        Ok(())
    }

    /// Makes its context, unless it has one or needs none. That calls the middleware.
    #[inline]
    fn prepare(
        &mut self,
        core: &Core,
        snapshot: &RouteSnapshot,
        event: View<'_>,
        cause: Cause,
    ) -> Result<(), Declined> {
        if self.context.is_some() {
            return Ok(());
        }
        let span = HandlerSpans::may_apply()
            .then(|| core.shared.spans.capture())
            .flatten();
        let tracker = self.purpose.as_ref().map(|purpose| purpose.tracker());
        let is_needed = span.is_some()
            || tracker.is_some()
            || cause != Cause::NONE
            || self.origin_tag.is_some()
            || snapshot.middleware.is_some();
        if !is_needed {
            self.context = Some(None);
            return Ok(());
        }
        let layers = snapshot
            .middleware
            .as_ref()
            .map(|all| Layers::begin(all, event.event()));
        let layers = layers
            .transpose()
            .map_err(|cause| Declined::Finally(Refusal::Vetoed(cause)))?;
        self.context = Some(Some(Arc::new(EventContext {
            span,
            cause,
            origin_tag: self.origin_tag,
            is_redelivered: false,
            layers: layers.map(Arc::new),
            tracker: tracker.cloned(),
        })));
        Ok(())
    }
}

impl Core {
    #[inline(never)]
    pub(super) fn publish_blocking<'e>(
        &self,
        route: &Route,
        mut event: Unsent<'e>,
        mode: &WaitMode,
    ) -> Result<(), Refused<'e>> {
        let (mut publish, draining) = (Publish::new(*mode, None), &self.registry.draining);
        // A blocking `offer` runs inline handlers itself, so it leaves nothing unfinished.
        while let Err((unsent, declined)) = self.offer(route, event, &mut publish) {
            let may_go_on = match declined {
                Declined::Finally(refusal) => Err(refusal),
                Declined::Stale => Ok(()),
                Declined::Full(queue) => {
                    let waited = queue
                        .ops()
                        .block_for_room(&queue, &mut publish.room, draining);
                    publish.after_wait(&queue, waited)
                }
            };
            match may_go_on {
                Ok(()) => event = unsent,
                Err(refusal) => return Err((unsent, refusal)),
            }
        }
        Ok(())
    }

    /// As `publish_blocking` for any publish, from its first offer on. The wait is awaited.
    pub(super) async fn offer_until_done<'e>(
        &self,
        route: &Route,
        mut offered: Offered<'e>,
        publish: &mut Publish<'_>,
    ) -> Result<Option<Box<Unfinished>>, Refused<'e>> {
        loop {
            let event = match offered {
                Ok(unfinished) => return Ok(unfinished),
                Err((event, Declined::Finally(refusal))) => return Err((event, refusal)),
                Err((event, Declined::Stale)) => event,
                Err((event, Declined::Full(queue))) => {
                    let waited = publish.room.wait(&queue, &self.registry.draining).await;
                    match publish.after_wait(&queue, waited) {
                        Ok(()) => event,
                        Err(refusal) => return Err((event, refusal)),
                    }
                }
            };
            offered = publish.enter(route, |publish| self.offer(route, event, publish));
        }
    }

    /// Tries once. It holds no lock and no snapshot when it returns.
    pub(super) fn offer<'e>(
        &self,
        route: &Route,
        event: Unsent<'e>,
        publish: &mut Publish<'_>,
    ) -> Offered<'e> {
        let thread = self.shared.threads.current();
        thread.prepare(&self.shared.threads);
        let (lease, guard);
        lease = thread.lease(&route.snapshot);
        let snapshot = match &lease {
            Some(lease) => &**lease,
            None => {
                guard = self.registry.snapshot(route);
                let Some(snapshot) = guard.as_deref() else {
                    return Err((event, Declined::Stale));
                };
                snapshot
            }
        };
        if !snapshot.phase.admits(|| thread.state()) {
            return Err((event, PublishErrorKind::Closed.into()));
        }
        let mut matches = Matches::default();
        snapshot.look_up(event.view(), &mut matches);
        let purpose = publish.purpose.as_deref();
        let is_request = purpose.is_some_and(Purpose::is_request);
        let selection = snapshot.select(event.view(), &matches, is_request);
        let needs_key = !snapshot.stores.is_empty()
            || selection
                .destinations
                .iter()
                .any(|to| to.queue.settings.needs_key());
        let key = needs_key.then(|| OrderKey::of(event.view()));
        let checked = purpose.map_or(Ok(()), |it| it.check(&selection, key.as_ref(), &thread));
        let checked = checked.map_err(Declined::Finally);
        if let Err(declined) =
            checked.and_then(|()| publish.prepare(self, snapshot, event.view(), thread.cause()))
        {
            return Err((event, declined));
        }

        let is_kept = selection.is_dead && keeps_when_dead(event.view());
        let shard_hash = snapshot.stores.first().map(|_| event.view().shard_hash());

        // All user code has run by now, so the locks may be taken.
        let mut reservation = Reservation::default();
        // One queue's operations serve them all.
        let first_queue = selection.destinations.first().map(|to| to.queue.ops());
        let (all, kind, room) = (&*selection.destinations, event.kind(), &publish.room);
        match first_queue.map_or(Ok(()), |first| {
            first.reserve(&mut reservation, all, kind, key.as_ref(), room)
        }) {
            Ok(()) => {}
            Err(queue::NotAdmitted::Full(queue)) => {
                return Err((event, Declined::Full(queue.clone())));
            }
            Err(_) => return Err((event, Declined::Stale)),
        }
        let mut inline = SmallVec::<[&Recipients; 2]>::new();
        if !selection.inline.is_empty() {
            inline.push(&selection.inline);
        }
        reservation.caller_runs().for_each(|full| inline.push(full));
        if (!inline.is_empty() || selection.is_dead) && self.cascade_is_full(&thread) {
            return Err((event, PublishErrorKind::CascadeLimit.into()));
        }
        let mut stores = SmallVec::<[_; 1]>::new();
        snapshot
            .stores
            .iter()
            .for_each(|store| stores.push(store.lock()));
        if !stores.is_empty() && !route.snapshot.holds(snapshot) {
            return Err((event, Declined::Stale));
        }

        // Nothing can refuse the event any more.
        let event = self.store(event, selection.needs_arc);
        let mut context = publish.context.take().flatten();
        let (mut replaced, mut evicted) = (Vec::new(), None);
        if let (Some(key), Some(shard_hash)) = (&key, shard_hash) {
            let layers = context.as_ref().and_then(|context| context.layers.clone());
            let (key, event) = (key.clone(), event.clone());
            let kept = RetainedEvent {
                key,
                shard_hash,
                event,
                layers,
            };
            for (store, events) in snapshot.stores.iter().zip(&mut stores) {
                replaced.extend((store.insert)(events, kept.clone()));
            }
            stores.clear();
            let count = snapshot.stores.len() as u64;
            thread.add(Count::Delivered, count);
            let tracker = context
                .as_ref()
                .and_then(|context| context.tracker.as_ref());
            tracker.inspect(|tracker| tracker.state.lock().report.delivered += count);
        }
        let dead = event.arc().filter(|_| selection.is_dead).cloned();
        if let Some(dead) = &dead {
            // A subscriber of dead events must mark what it publishes, which a context makes it do.
            context.get_or_insert_default();
            thread.add(Count::DeadEvents, 1);
            // Before any worker can hear of it, so that such a subscriber finds it in the queue.
            evicted = is_kept
                .then(|| self.dead_events.push(dead.clone()))
                .flatten();
        }

        let item = Item::new(event, context, Recipients::None);
        let responder = selection.responder.filter(|(_, queue)| queue.is_none());
        let responder = responder.map(|(handler, _)| Recipients::from(handler.clone()));
        let has_inline = !inline.is_empty() || responder.is_some() || evicted.is_some();
        let (queued, kept) = match first_queue {
            None => (0, Some(item)),
            Some(first) => {
                let kept = has_inline.then(|| item.clone());
                let epoch = thread.epoch();
                (
                    first.commit(&mut reservation, item, key.as_ref(), epoch),
                    kept,
                )
            }
        };
        publish.room.leave();
        let called = inline
            .iter()
            .copied()
            .chain(&responder)
            .map(Recipients::len);
        let deliveries = (queued + called.sum::<usize>() + snapshot.stores.len()) as u64;
        thread.count_publish(deliveries as usize);
        if !replaced.is_empty() {
            self.shared.discard(replaced);
        }
        if let Some(dead) = dead {
            self.log_dead_event(route, dead);
        }
        if let Some(purpose) = &mut publish.purpose {
            let is_deferred = !inline.is_empty() && thread.is_inline();
            purpose.note_sent(&selection, key, deliveries, is_deferred);
        }
        // A request's timeout must be able to end a backoff, so it awaits its inline handlers too.
        let blocks = publish.blocks() && !is_request;
        let work = super::inline::InlineWork {
            responder,
            lists: &inline,
            evicted,
        };
        Ok(kept.and_then(|item| {
            self.run_or_defer(&thread, item, work, blocks, snapshot.open.as_ref())
        }))
    }

    #[cold]
    fn log_dead_event(&self, route: &Route, dead: DeadEvent) {
        if !route.is_logged_as_dead.load(Relaxed) && !route.is_logged_as_dead.swap(true, Relaxed) {
            unwind::contain("logging a dead event", || {
                let event = dead.event().event_name();
                tracing::warn!(target: "typebus", ?event, "nobody has subscribed to this type, or to its key; further ones are only counted");
                self.shared.tell_developer(format_args!(
                    "nobody heard the event {event:?}\n  \
                    Was its `Subscription` dropped, as by `let _ = bus.subscribe(..)`? Keep it in a named \
                    variable, or call `.detach()`. Or does its subscriber take a `dyn Trait` that the event's \
                    `supertypes` does not add, or another key? Later events of this type are not printed."
                ));
            });
        }
        self.shared.discard([dead]);
    }
}

/// An event whose `keep_when_dead` panics is kept.
fn keeps_when_dead(event: View<'_>) -> bool {
    let mut is_kept = true;
    unwind::contain("`keep_when_dead`", || {
        is_kept = event.event().keep_when_dead()
    });
    is_kept
}
