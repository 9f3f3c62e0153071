//! The path of a publish: `offer` tries once and never waits, and `persist` waits between offers.

use std::any::TypeId;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use smallvec::SmallVec;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span};

use super::core::Core;
use super::index;
use super::inline::Frame;
use super::registry::{Path, Plan, Route};
use super::{PublishError, PublishErrorKind};
use crate::event::{Cause, DeadEvent, Envelope, Event, Kind, Parcel, View};
use crate::queue::{Manner, Refusal, Reservation, Stall, Target};
use crate::runtime::{unwind, wait};
use crate::worker::{Count, RedeliverError, ThreadState};

/// An event as the caller holds it: by value, or boxed.
pub(super) trait Cargo: Sized {
    type Event: Event + ?Sized;

    fn event(&self) -> &Self::Event;
    fn into_arc(self) -> Arc<dyn Event>;

    #[inline(never)]
    fn enveloped(self, kind: &'static Kind) -> Parcel {
        Parcel::enveloped(Envelope::new(self.into_arc()), kind)
    }

    fn pack(self, kind: &'static Kind) -> Parcel {
        self.enveloped(kind)
    }
}

impl<E: Event> Cargo for E {
    type Event = E;

    #[inline(always)]
    fn event(&self) -> &E {
        self
    }

    fn into_arc(self) -> Arc<dyn Event> {
        Arc::new(self)
    }

    #[inline(always)]
    fn pack(self, kind: &'static Kind) -> Parcel {
        Parcel::new(self, kind)
    }
}

impl Cargo for Box<dyn Event> {
    type Event = dyn Event;

    fn event(&self) -> &dyn Event {
        &**self
    }

    fn into_arc(self) -> Arc<dyn Event> {
        self.into()
    }
}

/// How long a publish waits for room.
#[derive(Clone, Copy)]
pub(super) enum Patience {
    None,
    For(Duration),
    Forever,
    /// For ever, without blocking the thread.
    Async,
}

/// What sets an offer apart from the usual one.
#[derive(Default)]
struct Terms {
    /// Lanes whose headroom it may use.
    overdrawn: SmallVec<[u64; 2]>,
    except: Option<u64>,
}

enum Declined {
    Finally(PublishErrorKind),
    ByQueue(Refusal),
}

/// Whether the publisher is in a span, and a collector wants handler spans.
#[inline(always)]
fn is_in_a_span() -> bool {
    #[inline(never)]
    fn ask_the_collector() -> bool {
        tracing::span_enabled!(target: "typebus", Level::INFO) && !Span::current().is_disabled()
    }
    Level::INFO <= LevelFilter::current() && ask_the_collector()
}

/// What chooses the event's shard, if `needed`. `key` is called regardless, so that its effects do
/// not depend on the dispatcher.
#[inline(always)]
fn shard_hash<E: Event + ?Sized>(event: &E, needed: bool) -> u32 {
    match event.key() {
        _ if !needed => 0,
        Some(key) => key.spread(),
        None => index::bits(event.__typebus_id()) as u32,
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn route<E: Event>(&self) -> &Arc<Route> {
        self.registry.route(TypeId::of::<E>(), Kind::of::<E>)
    }

    pub(super) fn route_of(&self, event: &dyn Event) -> &Arc<Route> {
        self.registry
            .route(event.__typebus_id(), || event.__typebus_kind())
    }

    #[inline(always)]
    pub(super) fn publish<C: Cargo>(
        &self,
        route: &Route,
        cargo: C,
        patience: Patience,
    ) -> Result<(), PublishError<C>> {
        self.offer_plainly(route, cargo, |cargo| {
            self.publish_slowly(route, cargo, patience)
        })
    }

    #[inline(never)]
    fn publish_slowly<C: Cargo>(
        &self,
        route: &Route,
        cargo: C,
        patience: Patience,
    ) -> Result<(), PublishError<C>> {
        let terms = Terms::default();
        match self.offer(route, cargo, &terms) {
            Ok(()) => Ok(()),
            Err(declined) => wait::block_on(self.persist(route, declined, patience, terms)),
        }
    }

    /// Publishes without blocking. Subscribers tagged `except` skip the event.
    pub(crate) async fn relay<E: Event>(
        &self,
        mut event: E,
        except: Option<u64>,
    ) -> Result<(), PublishError<E>> {
        let route = self.route::<E>();
        if except.is_none() {
            event = match self.offer_plainly(route, event, Err) {
                Ok(()) => return Ok(()),
                Err(event) => event,
            };
        }
        let terms = Terms {
            except,
            ..Terms::default()
        };
        match self.offer(route, event, &terms) {
            Ok(()) => Ok(()),
            Err(declined) => self.persist(route, declined, Patience::Async, terms).await,
        }
    }

    /// The usual cases: only inline handlers, or only one or two lanes that have room.
    ///
    /// Its callers are inlined and it is not, so that the event is built in place and copied once.
    #[inline(never)]
    fn offer_plainly<C: Cargo, E>(
        &self,
        route: &Route,
        cargo: C,
        otherwise: impl FnOnce(C) -> Result<(), E>,
    ) -> Result<(), E> {
        if let Some(plan) = route.plan.lease()
            && plan.path != Path::General
            && !is_in_a_span()
        {
            let local = plan.local();
            if plan.path == Path::OneTarget && local.cause() == Cause::NONE {
                let stop = plan.targets[0].stop(shard_hash(cargo.event(), plan.keyed));
                let epoch = self.epochs.resolve(local.epoch());
                if let Some(room) = stop.room(epoch) {
                    let parcel = if plan.shares {
                        cargo.enveloped(route.kind)
                    } else {
                        cargo.pack(route.kind)
                    };
                    local.add(Count::Accepted, room.fill(parcel, epoch));
                    local.add(Count::Published, 1);
                    return Ok(());
                }
            } else if plan.path == Path::TwoTargets && local.cause() == Cause::NONE {
                let hash = shard_hash(cargo.event(), plan.keyed);
                let epoch = self.epochs.resolve(local.epoch());
                if let Some(room) = plan.targets[0]
                    .stop(hash)
                    .room_with(plan.targets[1].stop(hash))
                {
                    local.add(Count::Accepted, room.fill(cargo.pack(route.kind), epoch));
                    local.add(Count::Published, 1);
                    return Ok(());
                }
            } else if plan.path == Path::OnlyInline && !local.inline.load(Relaxed) {
                shard_hash(cargo.event(), false);
                local.add(Count::Published, 1);
                local.add(Count::Accepted, plan.inline.len() as u64);
                let frame = Frame::enter(local);
                // The event stays on the stack unless a dead letter may need it.
                match frame.call_plainly(&View::new(cargo.event(), route.kind), &plan.inline) {
                    None => unwind::discard(cargo),
                    Some((index, first)) => {
                        frame.deliver(&cargo.pack(route.kind), &plan.inline[index..], Some(first))
                    }
                }
                frame.finish(self);
                return Ok(());
            }
        }
        otherwise(cargo)
    }

    /// Tries once, in any case. It holds nothing when it returns.
    fn offer<C: Cargo>(&self, route: &Route, cargo: C, terms: &Terms) -> Result<(), (C, Declined)> {
        let (lease, guard);
        lease = route.plan.lease();
        let (plan, local) = match &lease {
            Some(lease) => (Some(&**lease), lease.local()),
            None => {
                guard = self.registry.plan(route);
                (guard.as_deref(), self.shared.thread())
            }
        };
        let Some(plan) = plan else {
            return Err((cargo, Declined::ByQueue(Refusal::Stale)));
        };
        if !plan.phase.admits(|| local) {
            return Err((cargo, Declined::Finally(PublishErrorKind::Closed)));
        }
        if plan.may_run_inline && self.cascade_is_full(local) {
            return Err((cargo, Declined::Finally(PublishErrorKind::CascadeLimit)));
        }
        let (hash, span) = (
            shard_hash(cargo.event(), plan.keyed),
            is_in_a_span().then(Span::current),
        );
        let mut reservation = Reservation::default();
        if let Err(refusal) = reservation.lock(&plan.targets, hash, &terms.overdrawn) {
            return Err((cargo, Declined::ByQueue(refusal)));
        }
        let parcel = if plan.shares
            || span.is_some()
            || local.cause() != Cause::NONE
            || terms.except.is_some()
        {
            let mut envelope = Envelope::new(cargo.into_arc());
            envelope.span = span.unwrap_or_else(Span::none);
            (envelope.cause, envelope.except) = (local.cause(), terms.except);
            Parcel::enveloped(envelope, route.kind)
        } else {
            cargo.pack(route.kind)
        };
        self.hand_over(route, plan, local, &mut reservation, parcel);
        Ok(())
    }

    fn hand_over<'a>(
        &self,
        route: &Route,
        plan: &'a Plan,
        local: &ThreadState,
        reservation: &mut Reservation<'a>,
        parcel: Parcel,
    ) {
        let epoch = self.epochs.resolve(local.epoch());
        local.add(Count::Published, 1);
        if !plan.may_run_inline {
            return local.add(Count::Accepted, reservation.commit(parcel, epoch));
        }
        let mut lists: SmallVec<[_; 2]> = SmallVec::new();
        if !plan.heard || !plan.inline.is_empty() {
            lists.push(&plan.inline);
        }
        reservation
            .callees()
            .for_each(|callees| lists.push(callees));
        if lists.is_empty() {
            return local.add(Count::Accepted, reservation.commit(parcel, epoch));
        }
        let inline: usize = lists.iter().map(|members| members.len()).sum();
        local.add(Count::Accepted, inline as u64);
        let dead = parcel
            .envelope()
            .filter(|_| !plan.heard)
            .map(Envelope::as_dead_event);
        // Before any worker can hear of it, so that a subscriber of dead events finds it in the queue.
        let evicted = dead.and_then(|dead| {
            local.add(Count::DeadEvents, 1);
            self.dead_events.push(dead.clone())
        });
        local.add(Count::Accepted, reservation.commit(parcel.clone(), epoch));
        if dead.is_some()
            && !route.logged_as_dead.load(Relaxed)
            && !route.logged_as_dead.swap(true, Relaxed)
        {
            unwind::contain("logging a dead event", || {
                let event = parcel.view().event().event_name();
                tracing::warn!(target: "typebus", ?event, "nobody has subscribed to this type; further ones are only counted");
            });
        }
        let litter = evicted.map(|dead| Parcel::new(dead, Kind::of::<DeadEvent>()));
        self.run_inline(local, parcel, &lists, litter);
    }

    /// Offers again and again, waiting where it may, until the event is in or refused for good.
    async fn persist<C: Cargo>(
        &self,
        route: &Route,
        (mut cargo, mut declined): (C, Declined),
        patience: Patience,
        mut terms: Terms,
    ) -> Result<(), PublishError<C>> {
        let (manner, deadline) = match patience {
            Patience::None => (None, None),
            Patience::For(timeout) => {
                (Some(Manner::BlockingUntilDeadline), wait::deadline(timeout))
            }
            Patience::Forever => (Some(Manner::Blocking), None),
            Patience::Async => (Some(Manner::Async), None),
        };
        let kind = loop {
            match declined {
                Declined::Finally(kind) => break kind,
                Declined::ByQueue(Refusal::Stale) => {}
                Declined::ByQueue(Refusal::Full(lane)) => {
                    let Some(manner) = manner else {
                        break PublishErrorKind::Full;
                    };
                    let overdrawn = terms.overdrawn.contains(&lane.id);
                    match lane.stall(manner, overdrawn, &self.registry.draining) {
                        Stall::Over => {}
                        Stall::Refused => break PublishErrorKind::Full,
                        Stall::Overdraw => terms.overdrawn.push(lane.id),
                        Stall::Wait(room, _edge) => {
                            terms.overdrawn.clear();
                            let late = deadline
                                .is_some_and(|deadline| std::time::Instant::now() >= deadline);
                            if late || wait::until(deadline, room).await.is_none() {
                                break PublishErrorKind::Timeout;
                            }
                        }
                    }
                }
            }
            (cargo, declined) = match self.offer(route, cargo, &terms) {
                Ok(()) => return Ok(()),
                Err(again) => again,
            };
        };
        Err(PublishError::new(kind, cargo))
    }

    /// Gives a dead letter's event to its subscriber alone.
    pub(super) fn redeliver(&self, subscriber: u64, parcel: Parcel) -> Result<(), RedeliverError> {
        let local = self.shared.thread();
        let listing = self
            .registry
            .listing(subscriber)
            .ok_or(RedeliverError::Closed)?;
        let member = self
            .registry
            .member(&listing)
            .filter(|(_, phase)| phase.admits(|| local));
        let members = Arc::from([member.ok_or(RedeliverError::Closed)?.0]);
        let lanes = listing.group.lanes.len();
        let shard = Target::shard(shard_hash(parcel.view().event(), lanes > 1), lanes);
        if let Some((lane, cursor)) = listing.cursors().nth(shard) {
            return lane.resend(cursor, &parcel, listing.group.roster(&members).as_ref());
        }
        if self.cascade_is_full(local) {
            return Err(RedeliverError::Full);
        }
        local.add(Count::Accepted, 1);
        self.run_inline(local, parcel, &[&members], None);
        Ok(())
    }
}
