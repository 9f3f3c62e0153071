//! What travels beside an event that is not the usual one.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use tracing::Span;

use super::{Layers, Tracker};
use crate::runtime::sync::thread_local;
use crate::runtime::unwind;

/// The reactions to trouble that led to a publish. Each may happen once in a chain, so none loops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cause(pub(crate) u8);

impl Cause {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const ERROR_HOOK: Self = Self(1);
    pub(crate) const DEAD_EVENT: Self = Self(2);

    pub(crate) fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What one publish shares among its deliveries. Each of them keeps it until it has ended.
#[derive(Default)]
pub(crate) struct EventContext {
    /// The span that the publisher was in.
    pub(crate) span: Option<Span>,
    pub(crate) cause: Cause,
    /// Set on events that come from a topic. The bridge to that topic has the same tag and skips
    /// them, so they do not echo.
    pub(crate) origin_tag: Option<NonZeroU64>,
    /// Set under `latest_per_key`, so that a filling batch does not let it replace a newer event.
    pub(crate) is_redelivered: bool,
    pub(crate) layers: Option<Arc<Layers>>,
    pub(crate) tracker: Option<Arc<Tracker>>,
}

impl EventContext {
    /// Whether a subscriber with `tag` is to skip the event. If so, the tracker counts that.
    #[cold]
    pub(crate) fn turns_back(&self, tag: Option<NonZeroU64>) -> bool {
        let is_echo = self.origin_tag == tag;
        if let (Some(tracker), true) = (&self.tracker, is_echo) {
            tracker.state.lock().echoes += 1;
        }
        is_echo
    }

    /// Whether it changes nothing about a handler's call, and only wants to know how that ended.
    #[inline]
    pub(crate) fn only_tracks(&self) -> bool {
        self.span.is_none()
            && self.cause == Cause::NONE
            && self.origin_tag.is_none()
            && self.layers.is_none()
    }

    /// The part that outlasts the publish, for a later redelivery or replay.
    pub(crate) fn lasting(layers: Option<&Arc<Layers>>, cause: Cause) -> Option<Arc<Self>> {
        (layers.is_some() || cause != Cause::NONE).then(|| {
            let mut context = Self::default();
            (context.layers, context.cause) = (layers.cloned(), cause);
            Arc::new(context)
        })
    }
}

impl Drop for EventContext {
    fn drop(&mut self) {
        // Closing a span calls the collector, which is user code.
        unwind::discard(self.span.take());
        self.layers = None;
        if let Some(tracker) = &self.tracker {
            tracker.finish();
        }
    }
}

/// The context of an async request on the fast path. It has nothing but a tracker, so the thread's next
/// request can use it again.
///
/// The caller keeps a share, so dropping the request's item does not end the wait. Every way out of a
/// queue must therefore call `Tracker::ended`.
pub(crate) struct RequestContext {
    context: Arc<EventContext>,
    /// Whether an earlier request has had it.
    pub(crate) is_reused: bool,
}

thread_local!(static SPARE: Cell<Option<RequestContext>> = const { Cell::new(None) });

impl RequestContext {
    #[inline]
    pub(crate) fn new() -> Self {
        let spare = SPARE.try_with(Cell::take).ok().flatten();
        spare.unwrap_or_else(Self::allocate)
    }

    #[cold]
    fn allocate() -> Self {
        let mut context = EventContext::default();
        context.tracker = Some(Arc::default());
        Self {
            context: Arc::new(context),
            is_reused: false,
        }
    }

    #[inline]
    pub(crate) fn tracker(&self) -> &Arc<Tracker> {
        self.context.tracker.as_ref().expect("it is made with one")
    }

    #[inline]
    pub(crate) fn share(&self) -> Arc<EventContext> {
        self.context.clone()
    }

    /// Keeps it for this thread's next request, unless the request's item still has its share.
    #[inline]
    pub(crate) fn recycle(mut self) {
        if Arc::strong_count(&self.context) == 1 {
            self.is_reused = true;
            // Pairs with the drop of the request's share, which follows every use of the tracker.
            fence(Ordering::Acquire);
            let _ = SPARE.try_with(|spare| spare.set(Some(self)));
        }
    }
}
