//! The calls that publish.
//!
//! Each tries the fast path, in `fast.rs`, which serves the usual cases: inline handlers, one or
//! two queues that have room, or subscribers of keys. Inside a span it serves only inline handlers,
//! in `in_span.rs`. Everything else goes the general way, in `general.rs`.
//!
//! `publish` is inlined into its caller. What it cannot do there goes to `publish_slowly`, the last
//! step that knows the event's type, and on through `publish_erased` to `publish_fast_or_general`.

mod cascade;
mod fast;
mod general;
mod in_span;
mod inline;
mod unfinished;

use std::cell::Cell;
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Poll, ready};

pub(super) use cascade::Cascades;
pub(super) use general::{Publish, Purpose, Refusal};
use inline::Handover;
use unfinished::{Boxed, Unfinished};

use super::PublishError;
use super::core::Core;
use super::routing::{Hint, Route};
use crate::event::{self, Event, KindOf, Unsent, UnsentOf};
use crate::queue::{Queue, RoomRequest, WaitMode};
use crate::runtime::sync::thread_local;
use crate::runtime::wait::{self, graph};
use crate::worker::{HandlerSpans, RequestContext};

/// An event that was not published, and why.
pub(super) type Refused<'e> = (Unsent<'e>, Refusal);

thread_local! {
    /// A receiver whose headroom a handler on this thread has half used up.
    static FLOODED: Cell<Option<Weak<Queue>>> = const { Cell::new(None) };
}

impl Core {
    /// It is inlined into the program's own code, so that the event is built in place and copied once.
    #[inline(always)]
    pub(super) fn publish<E: Event>(
        &self,
        event: E,
        mode: &WaitMode,
    ) -> Result<(), PublishError<E>> {
        let mut place = MaybeUninit::uninit();
        let event = UnsentOf::new(&mut place, event);
        if !HandlerSpans::may_apply()
            && let Some((kind, route)) = self.registry.peek_route()
            && let Some(thread) = route.snapshot.threads().peek()
        {
            return match self.publish_fast(thread, kind, route, event, None) {
                None => Ok(()),
                Some(event) => self.publish_handed_back(event, mode),
            };
        }
        self.publish_slowly(event, mode)
    }

    /// A call of its own, which spares the fast path some moves between registers.
    #[inline(never)]
    fn publish_handed_back<E: Event>(
        &self,
        event: UnsentOf<'_, E>,
        mode: &WaitMode,
    ) -> Result<(), PublishError<E>> {
        self.publish_slowly(event, mode)
    }

    #[inline(never)]
    fn publish_slowly<E: Event>(
        &self,
        event: UnsentOf<'_, E>,
        mode: &WaitMode,
    ) -> Result<(), PublishError<E>> {
        let (kind, route) = self.route();
        let published = self.publish_erased(route, event.erase(kind), mode);
        published.map_err(|error| error.map(|event| event.downcast().into_inner()))
    }

    #[inline(never)]
    fn publish_erased<'e>(
        &self,
        route: &Route,
        event: Unsent<'e>,
        mode: &WaitMode,
    ) -> Result<(), PublishError<Unsent<'e>>> {
        let published = self.publish_fast_or_general(route, event, mode);
        published.map_err(|(event, refusal)| PublishError::new(refusal, event))
    }

    fn publish_fast_or_general<'e>(
        &self,
        route: &Route,
        mut event: Unsent<'e>,
        mode: &WaitMode,
    ) -> Result<(), Refused<'e>> {
        if route.hint() != Hint::GENERAL {
            let unsent = match self.shared.spans.peek() {
                None => self.publish_fast_erased(self.shared.threads.current(), route, event),
                Some(span) => self.publish_in_span(route, event, span, None),
            };
            match unsent {
                None => return Ok(()),
                Some(unsent) => event = unsent,
            }
        }
        self.publish_blocking(route, event, mode)
    }

    /// `publish_fast`, for any thread and whether or not a collector is installed.
    #[inline(always)]
    fn try_fast<'e, E: Event>(
        &self,
        kind: KindOf<E>,
        route: &Route,
        event: UnsentOf<'e, E>,
        handover: Handover<'_>,
    ) -> Option<UnsentOf<'e, E>> {
        if route.hint() == Hint::GENERAL {
            return Some(event);
        }
        if let Some(span) = self.shared.spans.peek() {
            let unsent = self.publish_in_span(route, event.erase(kind), span, handover);
            return unsent.map(Unsent::downcast);
        }
        self.publish_fast(self.shared.threads.current(), kind, route, event, handover)
    }

    pub(super) fn publish_boxed(
        &self,
        event: Box<dyn Event>,
    ) -> Result<(), PublishError<Box<dyn Event>>> {
        let route = self.registry.route_of(&*event);
        event::with_boxed(event, |event| {
            self.publish_fast_or_general(route, event, &WaitMode::Blocking)
        })
        .map_err(|(event, refusal)| PublishError::new(refusal, event))
    }

    /// Publishes without blocking the thread.
    pub(super) async fn publish_async<E: Event>(&self, event: E) -> Result<(), PublishError<E>> {
        let (kind, route) = self.route_quickly();
        self.pace(route).await;
        let (mut place, mut unfinished) = (MaybeUninit::uninit(), None);
        let event = UnsentOf::new(&mut place, event);
        if let Some(event) = as_task(route, || {
            self.try_fast(kind, route, event, Some(&mut unfinished))
        }) {
            let published = self.publish_erased_async(route, event.erase(kind)).await;
            let refused = |(event, refusal): Refused<'_>| {
                PublishError::new(refusal, event.downcast().into_inner())
            };
            unfinished = published.map_err(refused)?;
        }
        if let Some(unfinished) = unfinished {
            unfinished.run(self, route, false).await;
        }
        Ok(())
    }

    async fn publish_erased_async<'e>(
        &self,
        route: &Route,
        event: Unsent<'e>,
    ) -> Result<Option<Box<Unfinished>>, Refused<'e>> {
        let mut publish = Publish::new(WaitMode::Async, None);
        match as_task(route, || self.offer(route, event, &mut publish)) {
            Ok(unfinished) => Ok(unfinished),
            // Boxed, so that the future of a publish that need not wait stays small.
            declined => Box::pin(self.offer_until_done(route, declined, &mut publish)).await,
        }
    }

    /// The fast path of an async request. It hands back one that needs the general way.
    #[inline(always)]
    pub(super) fn try_request<R: Event>(&self, request: R) -> Result<RequestContext, R> {
        let mut place = MaybeUninit::uninit();
        let (request, (kind, route)) = (UnsentOf::new(&mut place, request), self.route_quickly());
        let published = self.try_request_erased(route, request.erase(kind));
        published.map_err(|request| request.downcast().into_inner())
    }

    #[inline(never)]
    fn try_request_erased<'e>(
        &self,
        route: &Route,
        request: Unsent<'e>,
    ) -> Result<RequestContext, Unsent<'e>> {
        if route.hint() == Hint::GENERAL || self.shared.spans.peek().is_some() {
            return Err(request);
        }
        let thread = self.shared.threads.current();
        as_task(route, || self.to_responder(thread, route, request))
    }

    /// Publishes the general way, for a `purpose` that the fast path does not serve. It returns the
    /// inline deliveries that are left, which the caller must poll at once: unpolled, they are dropped.
    pub(super) async fn publish_for<E: Event>(
        &self,
        event: E,
        publish: &mut Publish<'_>,
    ) -> Result<Option<Boxed<'_>>, (E, Refusal)> {
        let (kind, route) = self.registry.route::<E>();
        let mut place = MaybeUninit::uninit();
        let event = UnsentOf::new(&mut place, event).erase(kind);
        let published = self.publish_erased_for(route, event, publish).await;
        published.map_err(|(event, refusal)| (event.downcast().into_inner(), refusal))
    }

    async fn publish_erased_for<'a, 'e>(
        &'a self,
        route: &'a Route,
        event: Unsent<'e>,
        publish: &mut Publish<'_>,
    ) -> Result<Option<Boxed<'a>>, Refused<'e>> {
        if !publish.blocks() {
            self.pace(route).await;
        }
        let offered = publish.enter(route, |publish| self.offer(route, event, publish));
        let unfinished = self.offer_until_done(route, offered, publish).await?;
        Ok(unfinished.map(|unfinished| unfinished.run(self, route, publish.blocks())))
    }

    /// Lets other tasks run now and then. It also holds back a task whose inline handlers flood a
    /// receiver, since they cannot wait for it themselves.
    async fn pace(&self, route: &Route) {
        let is_flooding = poll_fn(|cx| {
            ready!(wait::poll_cooperate(cx));
            Poll::Ready(route.is_flooding.load(Relaxed))
        });
        if is_flooding.await {
            Box::pin(self.wait_for_flooded(route)).await;
        }
    }

    async fn wait_for_flooded(&self, route: &Route) {
        let flooded: Option<Arc<Queue>> = route.flooded.lock().upgrade();
        if let Some(queue) = flooded {
            let mut request = RoomRequest::new(WaitMode::Async);
            let _nothing_to_refuse = request.wait(&queue, &self.registry.draining).await;
        }
        route.is_flooding.store(false, Relaxed);
    }
}

/// Runs a step of an async publish. Its inline handlers then know that they are on an executor's
/// thread, and if they flood a receiver, the next publish of this type waits for it.
#[inline(always)]
fn as_task<R>(route: &Route, step: impl FnOnce() -> R) -> R {
    let result = graph::in_task(step);
    if let Ok(Some(queue)) = FLOODED.try_with(Cell::take) {
        *route.flooded.lock() = queue;
        route.is_flooding.store(true, Relaxed);
    }
    result
}
