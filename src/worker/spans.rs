//! The `tracing` span that a handler runs in.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Id, Level, Span, dispatcher};

use super::Subscriber;
use crate::runtime::unwind;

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

    /// The id of the span that `capture` would find. It spares the collector a clone and a close.
    #[inline(always)]
    pub(crate) fn peek(self) -> Option<Id> {
        Self::may_apply().then(|| self.current_id()).flatten()
    }

    #[inline(never)]
    fn current_id(self) -> Option<Id> {
        let current =
            || dispatcher::get_default(|collector| collector.current_span().id().cloned());
        self.wants_span().then(current).flatten()
    }

    fn wants_span(self) -> bool {
        match self {
            Self::FollowsFrom => tracing::span_enabled!(target: "typebus", Level::INFO),
            Self::Inherit => Self::may_apply(),
            Self::Off => false,
        }
    }
}

/// As `Span::in_scope`, but `run` still runs, and returns, if the collector panics.
#[inline(always)]
pub(crate) fn inside_span<R>(span: &Span, run: impl FnOnce() -> R) -> R {
    let mut entered = None;
    unwind::contain("entering a span", || entered = Some(span.enter()));
    let result = run();
    unwind::contain("leaving a span", || drop(entered));
    result
}

enum DeliverySpan<'a> {
    Own(Span),
    /// With the publisher's collector, which may not be this thread's.
    Publishers(&'a Span, Dispatch),
}

impl DeliverySpan<'_> {
    /// `poll` is a trait object, so that the delivery's code is not repeated in each branch.
    #[inline(never)]
    fn around(span: Option<&Self>, poll: &mut dyn FnMut()) {
        match span {
            None => poll(),
            Some(Self::Own(span)) => inside_span(span, poll),
            Some(Self::Publishers(span, collector)) => {
                dispatcher::with_default(collector, || inside_span(span, poll));
            }
        }
    }
}

impl Subscriber {
    /// Awaits `delivery` in the span that is due to an `event` which was published in `publisher`.
    /// `begun` is that span, if the first call has been made in it already.
    pub(crate) async fn in_span<T>(
        &self,
        publisher: Option<&Span>,
        begun: Option<Box<Span>>,
        event: &str,
        mut delivery: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        let span = publisher.map(|publisher| self.span_for(publisher, begun, event));
        let output = poll_fn(|cx| {
            let mut polled = Poll::Pending;
            DeliverySpan::around(span.as_ref(), &mut || polled = delivery.as_mut().poll(cx));
            polled
        });
        let output = output.await;
        unwind::discard(span);
        output
    }

    fn span_for<'a>(
        &self,
        publisher: &'a Span,
        begun: Option<Box<Span>>,
        event: &str,
    ) -> DeliverySpan<'a> {
        if self.shared.spans == HandlerSpans::Inherit {
            let collector = publisher.with_subscriber(|(_, collector)| collector.clone());
            return DeliverySpan::Publishers(publisher, collector.unwrap_or_default());
        }
        let in_publishers_collector = |(id, collector): (&Id, &Dispatch)| {
            dispatcher::with_default(collector, || self.span_following(id, event))
        };
        let span = begun.map(|span| *span);
        let span = span.or_else(|| publisher.with_subscriber(in_publishers_collector));
        DeliverySpan::Own(span.unwrap_or_else(Span::none))
    }

    /// A span for one delivery, made by this thread's collector.
    #[inline]
    pub(crate) fn span_following(&self, publisher: &Id, event: &str) -> Span {
        let span = unwind::catch(|| {
            let subscriber = &self.name;
            let span =
                tracing::info_span!(target: "typebus", parent: None, "handler", ?subscriber, event);
            span.follows_from(publisher);
            span
        });
        span.unwrap_or_else(|_| Span::none())
    }
}
