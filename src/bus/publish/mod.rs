//! The path of a publish. Only the few lines of `publish` are compiled for each event type.
//!
//! `publish_fast` serves the usual cases: inline handlers only, or one or two queues that have room.
//! Everything else goes the general way, in `general.rs`.

mod cascade;
mod general;
mod inline;

use std::cell::Cell;
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Poll, ready};

pub(super) use cascade::Cascades;
pub(super) use general::{Publish, Purpose, Refusal, SentTo};
use inline::Unfinished;

use super::PublishError;
use super::core::Core;
use super::routing::{Path, Route};
use crate::event::{self, Event, KindOf, Unsent};
use crate::queue::{Queue, RoomRequest, WaitMode};
use crate::runtime::lease::Current;
use crate::runtime::sync::thread_local;
use crate::runtime::wait::{self, graph};
use crate::worker::{Cause, Count, HandlerSpans, ThreadState};

/// An event that was not published, and why.
pub(super) type Refused<'e> = (Unsent<'e>, Refusal);

/// What comes of a try at the fast path: the event, if it must go the general way. Otherwise it is
/// published, and for an async caller there may be inline handlers that have to wait.
type Fast<'e> = Result<Option<Box<Unfinished>>, Unsent<'e>>;

thread_local! {
    /// A receiver whose headroom a handler on this thread has half used up.
    static FLOODED: Cell<Option<Weak<Queue>>> = const { Cell::new(None) };
}

/// Calls `key` where the path of the publish will not, so that its effects and its panics do not
/// depend on the dispatcher. For most types the compiler removes this.
#[inline(always)]
fn call_key<E: Event + ?Sized>(route: &Route, event: &E) {
    if !route.reads_key.load(Relaxed) {
        event.key();
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn publish<E: Event>(
        &self,
        (kind, route): (KindOf<E>, &Route),
        event: E,
        mode: &WaitMode,
    ) -> Result<(), PublishError<E>> {
        call_key(route, &event);
        let mut place = MaybeUninit::uninit();
        let published = self.publish_erased(route, Unsent::new(&mut place, event, kind), mode);
        published.map_err(|(event, refusal)| PublishError::new(refusal, event.into_inner()))
    }

    pub(super) fn publish_boxed(
        &self,
        event: Box<dyn Event>,
    ) -> Result<(), PublishError<Box<dyn Event>>> {
        let route = self.registry.route_of(&*event);
        call_key(route, &*event);
        event::with_boxed(event, |event| {
            self.publish_erased(route, event, &WaitMode::Blocking)
        })
        .map_err(|(event, refusal)| PublishError::new(refusal, event))
    }

    #[inline(never)]
    fn publish_erased<'e>(
        &self,
        route: &Route,
        event: Unsent<'e>,
        mode: &WaitMode,
    ) -> Result<(), Refused<'e>> {
        match self.publish_fast::<true>(route, event) {
            Ok(_none) => {
                std::mem::forget(_none);
                Ok(())
            }
            Err(event) => self.publish_blocking(route, event, mode),
        }
    }

    /// Publishes without blocking the thread.
    pub(super) async fn publish_async<E: Event>(
        &self,
        (kind, route): (KindOf<E>, &Route),
        event: E,
    ) -> Result<(), PublishError<E>> {
        call_key(route, &event);
        let mut place = MaybeUninit::uninit();
        let published = self.publish_erased_async(route, Unsent::new(&mut place, event, kind));
        (published.await).map_err(|(event, refusal)| PublishError::new(refusal, event.into_inner()))
    }

    async fn publish_erased_async<'e>(
        &self,
        route: &Route,
        event: Unsent<'e>,
    ) -> Result<(), Refused<'e>> {
        self.give_way(route).await;
        let mut publish = Publish::new(WaitMode::Async, Purpose::Plain);
        let offered = in_task(route, || match self.publish_fast::<false>(route, event) {
            Ok(unfinished) => Ok(unfinished),
            Err(event) => self.offer(route, event, &mut publish),
        });
        let unfinished = match offered {
            Ok(unfinished) => unfinished,
            // Boxed, so that the future of a publish that need not wait stays small.
            declined => Box::pin(self.see_through(route, declined, &mut publish)).await?,
        };
        if let Some(unfinished) = unfinished {
            unfinished.run(self, route, false).await;
        }
        Ok(())
    }

    /// Publishes the general way, for a `purpose` that the fast path does not serve.
    pub(super) async fn publish_for<E: Event>(
        &self,
        event: E,
        publish: &mut Publish,
    ) -> Result<(), (E, Refusal)> {
        let (kind, route) = self.registry.route::<E>();
        call_key(route, &event);
        let mut place = MaybeUninit::uninit();
        let event = Unsent::new(&mut place, event, kind);
        let published = self.publish_erased_for(route, event, publish).await;
        published.map_err(|(event, refusal)| (event.into_inner(), refusal))
    }

    async fn publish_erased_for<'e>(
        &self,
        route: &Route,
        event: Unsent<'e>,
        publish: &mut Publish,
    ) -> Result<(), Refused<'e>> {
        if !publish.blocks() {
            self.give_way(route).await;
        }
        let offered = publish.enter(route, |publish| self.offer(route, event, publish));
        if let Some(unfinished) = self.see_through(route, offered, publish).await? {
            unfinished.run(self, route, publish.blocks()).await;
        }
        Ok(())
    }

    /// Lets other tasks run now and then. It also holds back a task whose inline handlers flood a
    /// receiver, since they cannot wait for it themselves.
    async fn give_way(&self, route: &Route) {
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

    /// If it `BLOCKS`, the publish is over when it returns `Ok`.
    #[inline(always)]
    fn publish_fast<'e, const BLOCKS: bool>(&self, route: &Route, event: Unsent<'e>) -> Fast<'e> {
        let thread = self.shared.threads.current();
        if thread.cause() != Cause::NONE || (HandlerSpans::may_apply() && self.is_in_span()) {
            return Err(event);
        }
        if thread.inline.load(Relaxed) {
            return self.publish_nested(route, event).map(|()| None);
        }
        let Some(snapshot) = thread.lease(&route.snapshot) else {
            return Err(event);
        };
        match &snapshot.path {
            Path::Inline(handlers) => {
                count(&thread, *handlers);
                Ok(self.run_inline::<BLOCKS>(&thread, event, &snapshot.inline, &snapshot))
            }
            Path::OneQueue(queue) => {
                count(&thread, queue.write(event, thread.epoch())? as u64);
                Ok(None)
            }
            _ => self.publish_less_fast::<BLOCKS>(thread.state(), &snapshot, event),
        }
    }

    /// The other short paths. They are apart so that the first two need few registers.
    #[inline(never)]
    fn publish_less_fast<'e, const BLOCKS: bool>(
        &self,
        thread: &ThreadState,
        snapshot: &super::routing::RouteSnapshot,
        event: Unsent<'e>,
    ) -> Fast<'e> {
        match &snapshot.path {
            Path::TwoQueues(first, second) => {
                count(
                    thread,
                    first.write_both(second, event, thread.epoch())? as u64,
                );
                Ok(None)
            }
            Path::InlineByKey(map) => {
                let key = event.view().event().key();
                let Some(handlers) = key.and_then(|key| map.get(&key)) else {
                    return Err(event);
                };
                // One with a queue may have come since the snapshot went stale.
                if !handlers.are_inline() {
                    return Err(event);
                }
                count(thread, handlers.len() as u64);
                Ok(self.run_inline::<BLOCKS>(thread, event, &handlers, snapshot))
            }
            _ => Err(event),
        }
    }

    /// The fast path from inside an inline handler, whose own inline handlers wait their turn.
    #[inline(never)]
    fn publish_nested<'e>(&self, route: &Route, event: Unsent<'e>) -> Result<(), Unsent<'e>> {
        let thread: Current<'_, ThreadState> = self.shared.threads.current();
        let Some(snapshot) = thread.lease_another(&route.snapshot) else {
            return Err(event);
        };
        match &snapshot.path {
            Path::Inline(handlers) if !self.cascade_is_full(&thread) => {
                count(&thread, *handlers);
                self.defer_leased(&thread, event, snapshot);
            }
            Path::OneQueue(queue) => count(&thread, queue.write(event, thread.epoch())? as u64),
            Path::TwoQueues(..) => drop(self.publish_less_fast::<true>(&thread, &snapshot, event)?),
            _ => return Err(event),
        }
        Ok(())
    }

    #[inline(never)]
    fn is_in_span(&self) -> bool {
        self.shared.spans.capture().is_some()
    }
}

#[inline(always)]
fn count(thread: &ThreadState, deliveries: u64) {
    thread.add(Count::Published, 1);
    thread.add(Count::Accepted, deliveries);
}

/// Runs a step of an async publish. Its inline handlers then know that they are on an executor's
/// thread, and if they flood a receiver, the next publish of this type waits for it.
#[inline(always)]
fn in_task<R>(route: &Route, step: impl FnOnce() -> R) -> R {
    let result = graph::in_task(step);
    if let Ok(Some(queue)) = FLOODED.try_with(Cell::take) {
        *route.flooded.lock() = queue;
        route.is_flooding.store(true, Relaxed);
    }
    result
}
