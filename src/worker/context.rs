//! What travels beside an event that is not the usual one, and the span that its handlers run in.

use std::cell::Cell;
use std::future::poll_fn;
use std::num::NonZeroU64;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use tracing::level_filters::LevelFilter;
use tracing::{Level, Span, dispatcher};

use super::{Layers, Subscriber, Tracker};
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

/// What one publish shares among its deliveries. It is dropped when the last of them has ended.
#[derive(Default)]
pub(crate) struct EventContext {
    /// The span that the publisher was in.
    pub(crate) span: Option<Span>,
    pub(crate) cause: Cause,
    /// Set on events that come from a topic. The bridge to that topic has the same tag and skips
    /// them, so they do not echo.
    pub(crate) origin_tag: Option<NonZeroU64>,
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
pub(crate) struct RequestContext(Arc<EventContext>);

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
        Self(Arc::new(context))
    }

    #[inline]
    pub(crate) fn tracker(&self) -> &Arc<Tracker> {
        self.0.tracker.as_ref().expect("it is made with one")
    }

    #[inline]
    pub(crate) fn share(&self) -> Arc<EventContext> {
        self.0.clone()
    }

    /// Keeps it for this thread's next request, unless the last one could still reach it.
    #[inline]
    pub(crate) fn recycle(self) {
        if Arc::strong_count(&self.0) == 1 {
            // Pairs with the drop of the request's share, which follows every use of the tracker.
            fence(Ordering::Acquire);
            let _ = SPARE.try_with(|spare| spare.set(Some(self)));
        }
    }
}

/// Which `tracing` span a handler runs in, when its event was published inside one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HandlerSpans {
    /// A new span named `handler`, at level `INFO`, which follows from the publisher's.
    #[default]
    FollowsFrom,
    /// The publisher's own span, so the handler's log lines show that span's fields.
    Inherit,
    /// None is made or carried.
    Off,
}

impl HandlerSpans {
    #[cfg(feature = "serde")]
    pub(crate) const WORDS: &[(&str, Self)] = &[
        ("follows_from", Self::FollowsFrom),
        ("inherit", Self::Inherit),
        ("off", Self::Off),
    ];

    /// Whether any collector is installed. If not, there is no span to carry.
    #[inline(always)]
    pub(crate) fn may_apply() -> bool {
        LevelFilter::current() != LevelFilter::OFF
    }

    /// The span that a publish from this thread must carry to its handlers.
    #[inline(never)]
    pub(crate) fn capture(self) -> Option<Span> {
        let span = self.wants_span().then(Span::current);
        span.filter(|span| !span.is_disabled())
    }

    /// Whether `capture` would find one. It spares the collector a clone and a close of that span.
    #[inline(never)]
    pub(crate) fn would_capture(self) -> bool {
        self.wants_span()
            && dispatcher::get_default(|collector| collector.current_span().id().is_some())
    }

    fn wants_span(self) -> bool {
        match self {
            Self::FollowsFrom => tracing::span_enabled!(target: "typebus", Level::INFO),
            Self::Inherit => Self::may_apply(),
            Self::Off => false,
        }
    }
}

impl Subscriber {
    /// Awaits `delivery` in the span that is due to an `event` which was published in `publisher`.
    pub(crate) async fn in_span<T>(
        &self,
        publisher: Option<&Span>,
        event: &str,
        mut delivery: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        let Some(publisher) = publisher else {
            return delivery.await;
        };
        if self.shared.spans == HandlerSpans::Inherit {
            // With the publisher's collector too, which may not be this thread's.
            let collector = publisher.with_subscriber(|(_, collector)| collector.clone());
            let collector = collector.unwrap_or_default();
            return poll_fn(|cx| {
                let poll = || publisher.in_scope(|| delivery.as_mut().poll(cx));
                dispatcher::with_default(&collector, poll)
            })
            .await;
        }
        let span = unwind::catch(|| self.span_following(publisher, event));
        let span = span.ok().flatten().unwrap_or_else(Span::none);
        let output = poll_fn(|cx| span.in_scope(|| delivery.as_mut().poll(cx))).await;
        unwind::discard(span);
        output
    }

    /// A span for one delivery, made by the collector of the publisher's span.
    fn span_following(&self, publisher: &Span, event: &str) -> Option<Span> {
        publisher.with_subscriber(|(cause, collector)| {
            dispatcher::with_default(collector, || {
                let subscriber = &self.name;
                let span = tracing::info_span!(target: "typebus", parent: None, "handler", ?subscriber, event);
                span.follows_from(cause);
                span
            })
        })
    }
}
