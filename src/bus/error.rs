use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use super::publish::Refusal;
use crate::config::ConfigError;

/// A publish that no subscriber got. It holds the event.
#[derive(Clone, PartialEq, Eq)]
pub struct PublishError<E> {
    kind: PublishErrorKind,
    event: E,
    veto: Option<Veto>,
}

/// The error with which a middleware refused an event. It takes no part in comparisons.
#[derive(Clone)]
struct Veto(Arc<AssertUnwindSafe<anyhow::Error>>);

impl PartialEq for Veto {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Veto {}

impl Refusal {
    #[cold]
    fn into_parts(self) -> (PublishErrorKind, Option<Veto>) {
        match self {
            Self::Because(kind) => (kind, None),
            Self::Vetoed(cause) => (
                PublishErrorKind::Vetoed,
                Some(Veto(Arc::new(AssertUnwindSafe(cause)))),
            ),
            Self::NoResponder | Self::WouldDeadlock => {
                unreachable!("only a request has a responder")
            }
        }
    }
}

/// Why a publish was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PublishErrorKind {
    /// A queue is full, and its policy, the call or the risk of a deadlock ruled out waiting.
    Full,
    /// A queue stayed full for the whole timeout.
    Timeout,
    /// The bus is shutting down, or has.
    Closed,
    /// Inline handlers have published `max_cascade` events under one outer publish.
    CascadeLimit,
    /// A [`Middleware`](crate::Middleware) refused it. Its error is the `source` of the [`PublishError`].
    Vetoed,
}

impl<E> PublishError<E> {
    #[inline(always)]
    pub(super) fn new(refusal: Refusal, event: E) -> Self {
        let (kind, veto) = refusal.into_parts();
        Self { kind, event, veto }
    }

    #[inline(always)]
    pub(super) fn map<T>(self, convert: impl FnOnce(E) -> T) -> PublishError<T> {
        let Self { kind, event, veto } = self;
        // `convert` does not panic, and this spares each event type the code for that case.
        let veto = std::mem::ManuallyDrop::new(veto);
        let event = convert(event);
        PublishError {
            kind,
            event,
            veto: std::mem::ManuallyDrop::into_inner(veto),
        }
    }

    /// The event, and the same error without it.
    pub(super) fn split(self) -> (E, PublishError<()>) {
        let Self { kind, event, veto } = self;
        (
            event,
            PublishError {
                kind,
                event: (),
                veto,
            },
        )
    }

    /// Why the publish was refused.
    pub fn kind(&self) -> PublishErrorKind {
        self.kind
    }

    /// The event that was not published.
    pub fn into_event(self) -> E {
        self.event
    }
}

impl<E> fmt::Debug for PublishError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        #[inline(never)]
        fn of_any_event(kind: &PublishErrorKind, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.debug_struct("PublishError")
                .field("kind", kind)
                .finish_non_exhaustive()
        }
        of_any_event(&self.kind, f)
    }
}

impl<E> fmt::Display for PublishError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            PublishErrorKind::Full => "not published: a subscriber's queue is full",
            PublishErrorKind::Timeout => "not published: a subscriber's queue stayed full until the timeout",
            PublishErrorKind::Closed => "not published: the bus is shut down",
            PublishErrorKind::Vetoed => "not published: a middleware refused it",
            PublishErrorKind::CascadeLimit => {
                "not published: handlers have published `max_cascade` events in a row; look for a cycle"
            }
        })
    }
}

/// The source of a `Closed` error is its [`PublishErrorKind`], which can be found in a chain of
/// errors without knowing `E`.
impl<E> std::error::Error for PublishError<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.veto {
            Some(Veto(cause)) => Some(&*cause.0),
            None => (self.kind == PublishErrorKind::Closed).then_some(&self.kind),
        }
    }
}

impl fmt::Display for PublishErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "full",
            Self::Timeout => "timed out",
            Self::Closed => "closed",
            Self::Vetoed => "vetoed",
            Self::CascadeLimit => "cascade limit reached",
        })
    }
}

impl std::error::Error for PublishErrorKind {}

/// Why a subscription could not be made.
#[derive(Debug)]
#[non_exhaustive]
pub enum SubscribeError {
    /// One of its settings cannot be used.
    Config(ConfigError),
    /// The bus is shutting down, or has.
    Closed,
    /// The dispatcher could not start a worker.
    Spawn(io::Error),
    /// An async handler has no runtime to run on.
    NoRuntime,
    /// The request's type, or one of the keys, has a responder already.
    DuplicateResponder,
}

impl fmt::Display for SubscribeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Config(error) => error.fmt(f),
            Self::Closed => f.write_str("cannot subscribe: the bus is shut down"),
            Self::Spawn(error) => write!(
                f,
                "cannot subscribe: the dispatcher could not start a worker: {error}"
            ),
            Self::NoRuntime => f.write_str(crate::worker::NO_RUNTIME),
            Self::DuplicateResponder => f.write_str(
                "cannot respond: this request type, or one of these keys, has a responder already",
            ),
        }
    }
}

impl std::error::Error for SubscribeError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Config(error) => error.source(),
            _ => None,
        }
    }
}

impl From<ConfigError> for SubscribeError {
    fn from(error: ConfigError) -> Self {
        Self::Config(error)
    }
}
