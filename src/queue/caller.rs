//! Calling a list of handlers, for as long as each delivery ends with its first call.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::{Context, Waker};

use super::{ErasedHandler, Function, Item, Recipients};
use crate::event::View;
use crate::runtime::cold_path;
use crate::worker::{Activity, CallResult, Count, ThreadState, Tracker};

/// The place in a list of the handler that needs more than a call, and what came of its call.
pub(crate) type Stopped = (usize, CallResult);

/// The thread or worker that makes calls.
pub(crate) struct Caller<'a> {
    pub(crate) thread: &'a ThreadState,
    pub(crate) activity: &'a Activity,
    /// With one, an async handler's future is polled once on the spot.
    pub(crate) waker: Option<&'a Waker>,
}

impl<'a> Caller<'a> {
    #[inline(always)]
    pub(crate) fn inline(thread: &'a ThreadState) -> Self {
        let activity = &thread.activity;
        Self {
            thread,
            activity,
            waker: None,
        }
    }

    /// The hot loop: calls handlers while each is `Done`, and counts them if all are. If it stops,
    /// the caller must `go_on`.
    #[inline(always)]
    pub(crate) fn call_while_done<'h>(
        &self,
        handlers: &'h [Arc<ErasedHandler>],
        event: View<'_>,
        item: Option<&Item>,
    ) -> Option<(&'h Arc<ErasedHandler>, CallResult)> {
        for handler in handlers {
            let result = handler.call(event, item, self.activity);
            if !matches!(result, CallResult::Done) {
                cold_path();
                return Some((handler, result));
            }
            // It owns nothing, and dropping it would be a call.
            std::mem::forget(result);
        }
        self.thread.add(Count::Delivered, handlers.len() as u64);
        None
    }

    /// As `count_or_return`, with the usual result inlined.
    #[inline(always)]
    pub(crate) fn count(&self, handler: &ErasedHandler, result: CallResult) -> Option<CallResult> {
        if !matches!(result, CallResult::Done) {
            cold_path();
            return self.count_or_return(handler, result);
        }
        std::mem::forget(result);
        self.thread.add(Count::Delivered, 1);
        None
    }

    /// Makes the deliveries of an item that need only a call. It breaks at one that needs more: with
    /// the result of its handler's call or, if the item's context must surround that, before any call.
    #[inline(always)]
    pub(super) fn call_item(
        &self,
        handlers: &Recipients,
        item: &Item,
    ) -> ControlFlow<Option<Stopped>> {
        let event = item.event.view();
        let handler = match (handlers.only(), &item.context) {
            (Some(handler), None) => handler,
            (Some(handler), Some(context))
                if context.only_tracks() && !handler.hears_dead_events =>
            {
                handler
            }
            (_, Some(_)) => return ControlFlow::Break(None),
            (None, None) => {
                let stopped = self.call_each(handlers, event, Some(item));
                return stopped
                    .map_or(ControlFlow::Continue(()), |at| ControlFlow::Break(Some(at)));
            }
        };
        let tracker = item.tracker();
        let count = match self.poll_once(handler.call(event, Some(item), self.activity), tracker) {
            CallResult::Done => {
                self.thread.add(Count::Delivered, 1);
                Count::Delivered
            }
            CallResult::Skipped => {
                handler.subscriber.count(Count::Skipped, 1);
                Count::Skipped
            }
            result => return ControlFlow::Break(Some((0, result))),
        };
        if let Some(tracker) = tracker {
            tracker.ended_as(handler.id(), count);
        }
        ControlFlow::Continue(())
    }

    #[inline(always)]
    fn poll_once(&self, result: CallResult, tracker: Option<&Tracker>) -> CallResult {
        match self.waker {
            Some(waker) => result.poll_once(&mut Context::from_waker(waker), tracker),
            None => result,
        }
    }

    /// Goes on from where `call_while_done` has stopped, until a handler needs more than a call.
    #[inline(never)]
    pub(crate) fn go_on(
        &self,
        handlers: &[Arc<ErasedHandler>],
        (stopped, result): (&Arc<ErasedHandler>, CallResult),
        event: View<'_>,
        item: Option<&Item>,
    ) -> Option<Stopped> {
        let done = handlers
            .iter()
            .take_while(|handler| !std::ptr::eq(*handler, stopped))
            .count();
        self.thread.add(Count::Delivered, done as u64);
        self.call_rest(handlers[done..].iter(), done, Some(result), event, item)
    }

    /// Calls the handlers in order and counts their deliveries, until one needs more than a call.
    /// The event has no context.
    #[inline]
    pub(crate) fn call_each(
        &self,
        handlers: &Recipients,
        event: View<'_>,
        item: Option<&Item>,
    ) -> Option<Stopped> {
        let Ok(handlers) = handlers.as_slice() else {
            return self.call_rest(handlers.iter(), 0, None, event, item);
        };
        let stopped = self.call_while_done(handlers, event, item)?;
        self.go_on(handlers, stopped, event, item)
    }

    /// As `call_each`, for one handler whose function and id the caller has at hand. It does not look
    /// whether that has been aborted, so the caller must have found it subscribed a moment ago.
    #[inline(always)]
    pub(crate) fn call_function(
        &self,
        function: &dyn Function,
        subscriber: u64,
        alone: &Recipients,
        event: View<'_>,
    ) -> Option<Stopped> {
        self.activity.call(subscriber);
        let result = function.call_bare(event);
        if !matches!(result, CallResult::Done) {
            cold_path();
            return self
                .count_or_return(alone.only()?, result)
                .map(|result| (0, result));
        }
        std::mem::forget(result);
        self.thread.add(Count::Delivered, 1);
        None
    }

    /// `first` is the result of the first of these handlers, if that has been called.
    fn call_rest<'h>(
        &self,
        handlers: impl Iterator<Item = &'h Arc<ErasedHandler>>,
        place: usize,
        mut first: Option<CallResult>,
        event: View<'_>,
        item: Option<&Item>,
    ) -> Option<Stopped> {
        for (place, handler) in (place..).zip(handlers) {
            let result = first
                .take()
                .unwrap_or_else(|| handler.call(event, item, self.activity));
            if let Some(result) = self.count_or_return(handler, result) {
                return Some((place, result));
            }
        }
        None
    }

    /// Counts a result that ends its delivery with no more to do, and hands back any other.
    #[inline(never)]
    fn count_or_return(&self, handler: &ErasedHandler, result: CallResult) -> Option<CallResult> {
        match self.poll_once(result, None) {
            CallResult::Done => self.thread.add(Count::Delivered, 1),
            CallResult::Skipped => handler.subscriber.count(Count::Skipped, 1),
            CallResult::Aborted => handler.subscriber.count(Count::Dropped, 1),
            result => return Some(result),
        }
        None
    }
}
