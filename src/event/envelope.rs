//! What travels beside an event that is not the usual one.

use std::sync::Arc;

use tracing::Span;

use super::{DeadEvent, Event};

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

/// An event in an `Arc`, with whatever must travel beside it. The usual event has none.
pub(crate) struct Envelope {
    /// Held in this form so that a subscriber of dead events can borrow one.
    event: DeadEvent,
    /// The span that the publisher was in.
    pub(crate) span: Span,
    pub(crate) cause: Cause,
    /// The tag of the subscribers that skip this event, because it came from there.
    pub(crate) except: Option<u64>,
}

impl Envelope {
    pub(crate) fn new(event: Arc<dyn Event>) -> Self {
        Self {
            event: DeadEvent(event),
            span: Span::none(),
            cause: Cause::NONE,
            except: None,
        }
    }

    /// Whether it holds nothing but the event.
    #[inline]
    pub(crate) fn is_bare(&self) -> bool {
        self.cause == Cause::NONE && self.except.is_none() && self.span.is_none()
    }

    #[inline]
    pub(crate) fn event(&self) -> &Arc<dyn Event> {
        &self.event.0
    }

    pub(crate) fn as_dead_event(&self) -> &DeadEvent {
        &self.event
    }
}
