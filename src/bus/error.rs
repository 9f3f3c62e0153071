use std::{fmt, io};

use crate::config::ConfigError;

/// A publish that no subscriber got. It holds the event.
#[derive(Clone, PartialEq, Eq)]
pub struct PublishError<E> {
    kind: PublishErrorKind,
    event: E,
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
}

impl<E> PublishError<E> {
    pub(super) fn new(kind: PublishErrorKind, event: E) -> Self {
        Self { kind, event }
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
        f.debug_struct("PublishError")
            .field("kind", &self.kind)
            .finish_non_exhaustive()
    }
}

impl<E> fmt::Display for PublishError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            PublishErrorKind::Full => "not published: a subscriber's queue is full",
            PublishErrorKind::Timeout => "not published: a subscriber's queue stayed full until the timeout",
            PublishErrorKind::Closed => "not published: the bus is shut down",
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
        (self.kind == PublishErrorKind::Closed).then_some(&self.kind)
    }
}

impl fmt::Display for PublishErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "full",
            Self::Timeout => "timed out",
            Self::Closed => "closed",
            Self::CascadeLimit => "cascade limit reached",
        })
    }
}

impl std::error::Error for PublishErrorKind {}

/// Why a subscription could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SubscribeError {
    /// One of its settings cannot be used.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The bus is shutting down, or has.
    #[error("cannot subscribe: the bus is shut down")]
    Closed,
    /// The dispatcher could not start a worker.
    #[error("cannot subscribe: the dispatcher could not start a worker: {0}")]
    Spawn(io::Error),
    /// An async handler has no runtime to run on.
    #[error("{}", crate::worker::NO_RUNTIME)]
    NoRuntime,
}
