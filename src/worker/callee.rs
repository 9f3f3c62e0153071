//! A bus handler of any type and shape, behind one call.

use std::any::{TypeId, type_name};
use std::sync::Arc;

use anyhow::anyhow;
use tracing::{Instrument, Span};

use super::{Attempt, RedeliverError, Run, Settled, Subscriber, Undelivered};
use crate::event::{Cause, DeadEvent, Event, Parcel, View};
use crate::runtime::sync::Mutex;
use crate::runtime::unwind;
use crate::runtime::wait::Latch;
use crate::runtime::wait::graph::{self, Actor};

pub(crate) type Filter<E> = Box<dyn Fn(&E) -> bool + Send + Sync>;
type Resend = Arc<dyn Fn(Parcel) -> Result<(), RedeliverError> + Send + Sync>;

/// A subscriber with its handler. The handler is released when the last clone is dropped.
pub(crate) type Member = Arc<Callee>;

pub(crate) struct Callee {
    /// A copy of the subscriber's, to spare the hot loops a load.
    pub(crate) id: u64,
    /// Whether it takes its events as `Arc`s.
    pub(crate) shares: bool,
    hears_dead_events: bool,
    /// It skips an event whose envelope excepts this.
    tag: Option<u64>,
    subscriber: Arc<Subscriber>,
    calls: Box<dyn Calls>,
    resend: Resend,
    on_release: Box<dyn Fn() + Send + Sync>,
}

trait Calls: Send + Sync {
    /// Whether the attempt is `Done`. Any other is left in `other`, so the usual case returns a flag.
    fn call(&self, event: &View<'_>, first: bool, other: &mut Attempt) -> bool;

    /// See `Callee::call_run`.
    fn call_run(&self, _: &[Parcel], _aborted: &Latch, _: &Run<'_>, _other: &mut Attempt) -> usize {
        0
    }
}

/// Stands in for a handler while it is dropped.
impl Calls for () {
    fn call(&self, _: &View<'_>, _: bool, other: &mut Attempt) -> bool {
        Attempt::Aborted.done_or_leave_in(other)
    }
}

struct Typed<E: ?Sized, F> {
    filter: Option<Filter<E>>,
    handler: F,
}

impl<E: Event + ?Sized, F: Fn(&E, &View<'_>) -> Attempt + Send + Sync> Calls for Typed<E, F> {
    fn call(&self, view: &View<'_>, first: bool, other: &mut Attempt) -> bool {
        match view.exactly::<E>() {
            Some(event) if self.filter.is_none() => {
                (self.handler)(event, view).done_or_leave_in(other)
            }
            _ => self.cast_filter_and_call(view, first, other),
        }
    }

    fn call_run(
        &self,
        parcels: &[Parcel],
        aborted: &Latch,
        run: &Run<'_>,
        other: &mut Attempt,
    ) -> usize {
        if self.filter.is_some() {
            return 0;
        }
        for (done, parcel) in parcels.iter().enumerate() {
            if parcel.envelope().is_some() || aborted.is_open() {
                return done;
            }
            let view = parcel.view();
            let Some(event) = view.exactly::<E>() else {
                return done;
            };
            run.begin();
            if !(self.handler)(event, &view).done_or_leave_in(other) {
                return done;
            }
            run.finish();
        }
        parcels.len()
    }
}

impl<E: Event + ?Sized, F: Fn(&E, &View<'_>) -> Attempt> Typed<E, F> {
    #[inline(never)]
    fn cast_filter_and_call(&self, view: &View<'_>, first: bool, other: &mut Attempt) -> bool {
        let keeps = |event| !first || self.filter.as_ref().is_none_or(|filter| filter(event));
        let attempt = match unwind::catch(|| view.get::<E>().filter(|event| keeps(event))) {
            Ok(Some(event)) => (self.handler)(event, view),
            Ok(None) => Attempt::Skipped,
            Err(error) => Attempt::Refused(error.context("a filter or a supertype's cast failed")),
        };
        attempt.done_or_leave_in(other)
    }
}

impl<E: ?Sized, F> Drop for Typed<E, F> {
    fn drop(&mut self) {
        // Apart from the handler, since two destructors that panic together abort the process.
        unwind::discard(self.filter.take());
    }
}

impl Drop for Callee {
    fn drop(&mut self) {
        self.subscriber
            .shared
            .discard([std::mem::replace(&mut self.calls, Box::new(()))]);
        self.subscriber.release();
        (self.on_release)();
    }
}

impl Callee {
    pub(crate) fn member<E: Event + ?Sized>(
        subscriber: Arc<Subscriber>,
        shares: bool,
        tag: Option<u64>,
        filter: Option<Filter<E>>,
        handler: impl Fn(&E, &View<'_>) -> Attempt + Send + Sync + 'static,
        resend: impl Fn(Parcel) -> Result<(), RedeliverError> + Send + Sync + 'static,
        on_release: impl Fn() + Send + Sync + 'static,
    ) -> Member {
        Arc::new(Self {
            id: subscriber.id,
            shares,
            tag,
            hears_dead_events: TypeId::of::<E>() == TypeId::of::<DeadEvent>(),
            subscriber,
            calls: Box::new(Typed { filter, handler }),
            resend: Arc::new(resend),
            on_release: Box::new(on_release),
        })
    }

    #[inline]
    pub(crate) fn subscriber(&self) -> &Arc<Subscriber> {
        &self.subscriber
    }

    /// Whether the parcel needs no more than `call` does.
    #[inline(always)]
    pub(crate) fn takes_plainly(&self, parcel: &Parcel) -> bool {
        parcel
            .envelope()
            .is_none_or(|envelope| envelope.is_bare() && !self.hears_dead_events)
    }

    /// The first attempt at an event that it takes plainly: true if that is `Done`, or else it is left
    /// in `other`. Count it, or `deliver` it.
    #[inline(always)]
    pub(crate) fn call(&self, event: &View<'_>, other: &mut Attempt) -> bool {
        if self.subscriber.aborted.is_open() {
            return Attempt::Aborted.done_or_leave_in(other);
        }
        self.calls.call(event, true, other)
    }

    /// Delivers and counts the leading events that need only a call, in a loop compiled for this
    /// handler. Returns how many. If the next was tried too, its attempt is left in `other`.
    pub(crate) fn call_run(&self, parcels: &[Parcel], run: &Run<'_>, other: &mut Attempt) -> usize {
        run.activity.call(self.id);
        let done = self
            .calls
            .call_run(parcels, &self.subscriber.aborted, run, other);
        run.end(done);
        done
    }

    pub(crate) fn first_attempt(&self, parcel: &Parcel) -> Attempt {
        let mut attempt = Attempt::Done;
        self.call(&parcel.view(), &mut attempt);
        attempt
    }

    async fn conclude(&self, parcel: &Parcel, first: Option<Attempt>) {
        let first = first.unwrap_or_else(|| self.first_attempt(parcel));
        let again = || {
            let mut attempt = Attempt::Done;
            self.calls.call(&parcel.view(), false, &mut attempt);
            attempt
        };
        if let Settled::Failed { error, attempts } = self.subscriber().settle(first, again).await {
            self.fail(parcel, error, attempts);
        }
    }

    fn fail(&self, parcel: &Parcel, error: anyhow::Error, attempts: u32) {
        let (parcel, resend) = (parcel.keepsake(), self.resend.clone());
        let kept = Kept {
            parcel,
            as_dead_event: self.hears_dead_events,
            resend,
        };
        self.subscriber().fail(kept, error, attempts);
    }

    /// Sees a delivery through, from its `first` attempt if that has been made, and counts it.
    pub(crate) async fn deliver(&self, parcel: &Parcel, first: Option<Attempt>) {
        let Some(envelope) = parcel.envelope() else {
            return self.conclude(parcel, first).await;
        };
        let echo = self.hears_dead_events && envelope.cause.has(Cause::DEAD_EVENT);
        if echo || (self.tag.is_some() && envelope.except == self.tag) {
            return self.subscriber().count(super::Count::Skipped, 1);
        }
        let shared = &self.subscriber().shared;
        let outer = shared.thread().cause();
        let own = if self.hears_dead_events {
            Cause::DEAD_EVENT
        } else {
            Cause::NONE
        };
        shared
            .thread()
            .set_cause(outer.and(envelope.cause).and(own));
        let span = unwind::catch(|| self.span_following(&envelope.span, parcel));
        self.conclude(parcel, first)
            .instrument(span.unwrap_or_else(|_| Span::none()))
            .await;
        shared.thread().set_cause(outer);
    }

    /// A span for this delivery, made by the collector of the publisher's span.
    fn span_following(&self, publisher: &Span, parcel: &Parcel) -> Span {
        let span = publisher.with_subscriber(|(cause, collector)| {
            tracing::dispatcher::with_default(collector, || {
                let (subscriber, event) = (&self.subscriber().name, parcel.kind().name());
                let span = tracing::info_span!(target: "typebus", parent: None, "handler", ?subscriber, event);
                span.follows_from(cause);
                span
            })
        });
        span.unwrap_or_else(Span::none)
    }
}

struct Kept {
    parcel: Parcel,
    as_dead_event: bool,
    resend: Resend,
}

impl Undelivered for Kept {
    fn event(&self) -> &dyn Event {
        let view = self.parcel.view();
        match view.get::<DeadEvent>() {
            Some(dead) if self.as_dead_event => dead,
            _ => view.event(),
        }
    }

    fn redeliver(&self) -> Result<(), RedeliverError> {
        (self.resend)(self.parcel.clone())
    }
}

/// The event as an `Arc<E>`, for an async handler or a receiver.
pub(crate) fn share<E: Event + ?Sized>(view: &View<'_>) -> anyhow::Result<Arc<E>> {
    unwind::catch(|| view.share())?.ok_or_else(|| {
        anyhow!(
            "an `Arc<{}>` needs a supertype cast that returns the event itself: `|e| e`",
            type_name::<E>()
        )
    })
}

/// Makes a handler that several threads may reach take its calls one at a time.
pub(crate) fn exclusive<E: ?Sized>(
    handler: impl FnMut(&E) -> Attempt + Send,
) -> impl Fn(&E) -> Attempt + Send + Sync {
    let (handler, lock) = (Mutex::new(handler), Actor::new());
    move |event| {
        let held = handler.try_lock().or_else(|| {
            let _waiting = graph::wait_for_lock(lock)?;
            Some(handler.lock())
        });
        let Some(mut handler) = held else {
            return Attempt::Failed(anyhow!(
                "this `FnMut` handler is in a call that waits for this one"
            ));
        };
        let _role = lock.play();
        handler(event)
    }
}
