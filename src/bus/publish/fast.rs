//! The fast path of a publish: one small function for each `Path`.
//!
//! Each leases the route's snapshot and publishes, or hands the event back for the general way. Only
//! the one that writes into a single queue is compiled for each event type, and the one for two
//! queues for each size of event.

use std::mem::needs_drop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::inline::{Frame, Handover};
use crate::bus::core::Core;
use crate::bus::routing::{Hint, KeyMap, Path, Route, RouteSnapshot, Target};
use crate::event::{Event, KindOf, Movable, OfSize, Unsent, UnsentOf, shard_hash};
use crate::queue::{Caller, ErasedHandler, EventRef, Item, Queue, Recipients};
use crate::runtime::cold_path;
use crate::runtime::lease::Current;
use crate::runtime::wait::graph;
use crate::worker::{Count, INLINE, RequestContext, ThreadState};

type Thread<'a> = Current<'a, ThreadState>;

impl Core {
    /// Returns the event if it needs the general way.
    ///
    /// Every path calls `Event::key`, so that its effects and its panics do not depend on the
    /// dispatcher. Where the key is not needed, the compiler removes the call for most types.
    #[inline(always)]
    pub(super) fn publish_fast<'a, 'e, E: Event>(
        &'a self,
        thread: Thread<'a>,
        kind: KindOf<E>,
        route: &'a Route,
        event: UnsentOf<'e, E>,
        handover: Handover<'_>,
    ) -> Option<UnsentOf<'e, E>> {
        // The thread's flags are tested in the same step as the hint. An inline handler may write into
        // queues too, but error hooks and dead-event handlers may not: their events need a context.
        let hint = route.hint().with(thread.flags());
        if hint.is_within(Hint::ONE_QUEUE.with(INLINE)) {
            return to_one_queue(thread, route, event, kind);
        }
        event.get().key();
        let unsent = if hint == Hint::ONE_INLINE {
            self.to_one_inline(thread, route, event.erase(kind), handover)
        } else if hint.is_within(Hint::TWO_QUEUES.with(INLINE)) {
            to_two_queues_by_size(thread, route, event, kind)
        } else if hint.is_within(Hint::OTHER) {
            self.by_path(thread, route, event.erase(kind), handover)
        } else {
            self.publish_nested(thread, route, event.erase(kind))
        };
        unsent.map(Unsent::downcast)
    }

    /// `publish_fast`, compiled once for all types.
    pub(super) fn publish_fast_erased<'a, 'e>(
        &'a self,
        thread: Thread<'a>,
        route: &'a Route,
        event: Unsent<'e>,
    ) -> Option<Unsent<'e>> {
        let hint = route.hint().with(thread.flags());
        if hint.is_within(Hint::ONE_QUEUE.with(INLINE)) {
            let hash = |event: &Unsent<'_>| event.view().shard_hash();
            return write_to_one(thread, route, event, hash, |event| {
                _ = event.view().event().key()
            });
        }
        event.view().event().key();
        if hint.is_within(Hint::TWO_QUEUES.with(INLINE)) {
            to_two_queues(thread, route, event)
        } else if thread.flags() == 0 {
            self.by_path(thread, route, event, None)
        } else {
            self.publish_nested(thread, route, event)
        }
    }

    #[inline(never)]
    fn to_one_inline<'a, 'e>(
        &'a self,
        thread: Thread<'a>,
        route: &'a Route,
        event: Unsent<'e>,
        handover: Handover<'_>,
    ) -> Option<Unsent<'e>> {
        let Some(snapshot) = thread.lease_for_inline(&route.snapshot) else {
            return Some(event);
        };
        let only @ [_] = &*snapshot.flat else {
            cold_path();
            return Some(event);
        };
        self.run_inline(thread.state(), event, only, &snapshot, handover);
        None
    }

    #[inline(never)]
    fn by_path<'a, 'e>(
        &'a self,
        thread: Thread<'a>,
        route: &'a Route,
        event: Unsent<'e>,
        handover: Handover<'_>,
    ) -> Option<Unsent<'e>> {
        let Some(snapshot) = thread.lease_for_inline(&route.snapshot) else {
            return Some(event);
        };
        let handlers @ [_, ..] = &*snapshot.flat else {
            cold_path();
            return match &snapshot.path {
                Path::ByKey(map) => self.to_keyed(thread, map, &snapshot, event, handover),
                _ => self.to_queue_or_tree(thread.state(), &snapshot, event, handover),
            };
        };
        self.run_inline(thread.state(), event, handlers, &snapshot, handover);
        None
    }

    /// The event stays on the publisher's stack, unless a delivery needs more than a call.
    #[inline(always)]
    fn run_inline(
        &self,
        thread: &ThreadState,
        event: Unsent<'_>,
        handlers: &[Arc<ErasedHandler>],
        snapshot: &RouteSnapshot,
        handover: Handover<'_>,
    ) {
        thread.count_publish(handlers.len());
        let _frame = Frame::enter(thread);
        thread.begin();
        if let Some(stopped) = Caller::inline(thread).call_while_done(handlers, event.view(), None)
        {
            return self.go_on_inline(thread, event, stopped, snapshot, handover);
        }
        drop(event);
        if thread.cascade.load(Relaxed) != 0 {
            cold_path();
            self.run_deferred(thread, handover, snapshot.open.as_ref());
        }
    }

    /// For a queue of items, a queue beside inline handlers, and inline handlers that are in a tree.
    #[inline(never)]
    fn to_queue_or_tree<'e>(
        &self,
        thread: &ThreadState,
        snapshot: &RouteSnapshot,
        event: Unsent<'e>,
        handover: Handover<'_>,
    ) -> Option<Unsent<'e>> {
        match &snapshot.path {
            Path::Items(queue, members) if snapshot.inline.is_empty() => {
                self.to_items(thread, queue, members, snapshot.needs_arc, event)
            }
            Path::Items(queue, members) => {
                let mut kept = None;
                let to_item = |event| {
                    let event = kept.insert(self.store(event, snapshot.needs_arc));
                    Item::new(event.clone(), None, Recipients::None)
                };
                let unsent = queue.try_push(event, to_item, members, thread);
                if let Some(event) = kept {
                    self.call_after_queueing(thread, event, snapshot, handover);
                }
                unsent
            }
            Path::OneQueueAndInline(writers) => {
                let writer = writers.choose(|| event.view().shard_hash(), || {});
                let kept = writer.write_and_keep(event, thread);
                kept.map(|event| self.call_after_queueing(thread, event, snapshot, handover))
                    .err()
            }
            Path::Inline => self.to_recipients(thread, &snapshot.inline, snapshot, event, handover),
            _ => Some(event),
        }
    }

    /// For subscribers of keys.
    #[inline(never)]
    fn to_keyed<'e>(
        &self,
        thread: Thread<'_>,
        map: &KeyMap,
        snapshot: &RouteSnapshot,
        event: Unsent<'e>,
        handover: Handover<'_>,
    ) -> Option<Unsent<'e>> {
        // By reference, since copying a key that has just been written stalls the processor.
        let only = match &event.view().event().key() {
            Some(key) => map.only(key, thread),
            None => None,
        };
        let Some(only) = &only else {
            return self.to_many_keyed(&thread, map, snapshot, event, handover);
        };
        let handlers = only.recipients();
        match only.target() {
            Target::Queue { queue, needs_arc } => {
                self.to_items(&thread, queue, handlers, needs_arc, event)
            }
            Target::Inline {
                function,
                subscriber,
            } => {
                thread.count_publish(1);
                let _frame = Frame::enter(&thread);
                thread.begin();
                let caller = Caller::inline(&thread);
                let stopped = caller.call_function(function, subscriber, handlers, event.view());
                let stopped = stopped.map(|at| (handlers, at));
                self.end_inline(
                    &thread,
                    || self.cascades.store(event),
                    stopped,
                    snapshot,
                    handover,
                );
                None
            }
        }
    }

    #[inline(never)]
    fn to_many_keyed<'e>(
        &self,
        thread: &ThreadState,
        map: &KeyMap,
        snapshot: &RouteSnapshot,
        event: Unsent<'e>,
        handover: Handover<'_>,
    ) -> Option<Unsent<'e>> {
        let handlers = event.view().event().key().and_then(|key| map.get(&key));
        match handlers.filter(Recipients::are_inline) {
            Some(handlers) => self.to_recipients(thread, &handlers, snapshot, event, handover),
            None => Some(event),
        }
    }

    /// As `run_inline`, for handlers that are not the snapshot's `flat` ones.
    fn to_recipients<'e>(
        &self,
        thread: &ThreadState,
        handlers: &Recipients,
        snapshot: &RouteSnapshot,
        event: Unsent<'e>,
        handover: Handover<'_>,
    ) -> Option<Unsent<'e>> {
        thread.count_publish(handlers.len());
        let _frame = Frame::enter(thread);
        thread.begin();
        let stopped = Caller::inline(thread).call_each(handlers, event.view(), None);
        let stopped = stopped.map(|at| (handlers, at));
        self.end_inline(
            thread,
            || self.cascades.store(event),
            stopped,
            snapshot,
            handover,
        );
        None
    }

    #[inline(never)]
    fn to_items<'e>(
        &self,
        thread: &ThreadState,
        queue: &Queue,
        recipients: &Recipients,
        needs_arc: bool,
        event: Unsent<'e>,
    ) -> Option<Unsent<'e>> {
        let to_item = |event| Item::new(self.store(event, needs_arc), None, Recipients::None);
        queue.try_push(event, to_item, recipients, thread)
    }

    /// Calls the inline handlers of an event that is in its queue, and has been counted as published.
    fn call_after_queueing(
        &self,
        thread: &ThreadState,
        event: EventRef,
        snapshot: &RouteSnapshot,
        handover: Handover<'_>,
    ) {
        let handlers = &snapshot.inline;
        thread.add(Count::Accepted, handlers.len() as u64);
        let _frame = Frame::enter(thread);
        thread.begin();
        let stopped = Caller::inline(thread).call_each(handlers, event.view(), None);
        let stopped = stopped.map(|at| (handlers, at));
        self.end_inline(thread, || event, stopped, snapshot, handover);
    }

    /// For an async request whose only subscriber is a responder with a queue.
    #[inline(always)]
    pub(super) fn to_responder<'a, 'e>(
        &'a self,
        thread: Thread<'a>,
        route: &'a Route,
        request: Unsent<'e>,
    ) -> Result<RequestContext, Unsent<'e>> {
        request.view().event().key();
        // A request from a handler could close a circle of waits, which only the general way checks.
        if thread.flags() == 0
            && graph::plays_none()
            && let Some(snapshot) = thread.lease_for_inline(&route.snapshot)
            && let (Path::Items(queue, alone), Some(responder)) =
                (&snapshot.path, snapshot.responder())
        {
            let context = RequestContext::new();
            context.tracker().expect_answer_from(responder.id());
            let to_item = |event| {
                let event = self.store(event, snapshot.needs_arc);
                Item::new(event, Some(context.share()), Recipients::None)
            };
            let unsent = queue.try_push(request, to_item, alone, &thread);
            return unsent.map_or(Ok(context), Err);
        }
        Err(request)
    }

    /// Gives the event a place to live that outlasts the publish.
    #[inline(always)]
    pub(super) fn store(&self, event: Unsent<'_>, needs_arc: bool) -> EventRef {
        match needs_arc {
            true => EventRef::in_arc(event),
            false => self.cascades.store(event),
        }
    }
}

#[inline(never)]
fn to_one_queue<'a, 'e, E: Event>(
    thread: Thread<'a>,
    route: &'a Route,
    event: UnsentOf<'e, E>,
    kind: KindOf<E>,
) -> Option<UnsentOf<'e, E>> {
    let hash = |(event, _): &(UnsentOf<'_, E>, _)| shard_hash(event.get());
    let unsent = write_to_one(thread, route, (event, kind), hash, |(event, _)| {
        _ = event.get().key()
    });
    unsent.map(|(event, _)| event)
}

#[inline(always)]
fn write_to_one<'a, M: Movable>(
    thread: Thread<'a>,
    route: &'a Route,
    event: M,
    hash: impl FnOnce(&M) -> u32,
    call_key: impl FnOnce(&M),
) -> Option<M> {
    let Some(snapshot) = thread.lease_for_queue(&route.snapshot) else {
        return Some(event);
    };
    let Path::OneQueue(writers) = &snapshot.path else {
        return Some(event);
    };
    let writer = writers.choose(|| hash(&event), || call_key(&event));
    writer.write(event, thread.state())
}

/// Small events of one size share their code, and all others share one slower copy of it.
#[inline(always)]
fn to_two_queues_by_size<'a, 'e, E: Event>(
    thread: Thread<'a>,
    route: &'a Route,
    event: UnsentOf<'e, E>,
    kind: KindOf<E>,
) -> Option<Unsent<'e>> {
    macro_rules! by_size {
        ($($size:literal)*) => {
            match const { size_of::<E>() } {
                $($size if const { needs_drop::<E>() } => by_size!(@ $size, true),
                $size => by_size!(@ $size, false),)*
                _ => to_two_queues(thread, route, event.erase(kind)),
            }
        };
        (@ $size:literal, $needs_drop:literal) => {
            to_two_queues(thread, route, OfSize::<$size, $needs_drop>::new(event, kind)).map(OfSize::erase)
        };
    }
    by_size!(8 16 24 32 40 48 56 64)
}

#[inline(never)]
fn to_two_queues<'a, M: Movable>(thread: Thread<'a>, route: &'a Route, event: M) -> Option<M> {
    let Some(snapshot) = thread.lease_for_queue(&route.snapshot) else {
        return Some(event);
    };
    let Path::TwoQueues(writer) = &snapshot.path else {
        return Some(event);
    };
    writer.write(event, thread.state())
}
