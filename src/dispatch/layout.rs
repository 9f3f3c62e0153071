use std::sync::Arc;

use crate::config::{self, ConfigError};
use crate::runtime::sync::{HAS_THREADS, NO_THREADS};

/// How a dispatcher wants events queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub(crate) shape: Shape,
    /// Subscriptions share queues only if this is set and equal.
    pub(crate) sharing: Option<Sharing>,
    /// Whether its dispatcher is known to start threads.
    needs_threads: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shape {
    Inline,
    PerHandler,
    Sharded(usize),
    Ring(WaitStrategy),
}

/// What makes two dispatcher values the same dispatcher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sharing {
    /// Every worker has a thread to itself, so any two values will do.
    OwnThreads,
    /// An `Arc` that the queues keep alive.
    Address(usize),
    #[cfg(feature = "tokio")]
    Runtime(tokio::runtime::Id),
}

impl Sharing {
    pub(crate) fn of<T: ?Sized>(shared: &Arc<T>) -> Self {
        Self::Address(Arc::as_ptr(shared).addr())
    }
}

impl Layout {
    pub(crate) const MAX_WORKERS: usize = 4096;

    /// No queue and no worker: the publisher calls the handlers.
    pub fn inline() -> Self {
        Self::of(Shape::Inline)
    }

    /// One worker for each subscription.
    pub fn per_handler() -> Self {
        Self::of(Shape::PerHandler)
    }

    /// `shards` workers (1 to 4,096) for all subscriptions. An event's key chooses one.
    pub fn sharded(shards: usize) -> Self {
        Self::of(Shape::Sharded(shards))
    }

    /// One worker for each subscription, on a queue whose memory is allocated beforehand.
    ///
    /// `wait` applies to workers that have a thread of their own.
    pub fn ring(wait: WaitStrategy) -> Self {
        Self::of(Shape::Ring(wait))
    }

    fn of(shape: Shape) -> Self {
        Self {
            shape,
            sharing: None,
            needs_threads: false,
        }
    }

    /// Notes that its workers, if it has any, run on threads that the dispatcher starts.
    pub(super) fn on_threads(self) -> Self {
        Self {
            needs_threads: self.shape != Shape::Inline,
            ..self
        }
    }

    /// Refuses a bus on which every subscription would fail for want of a thread.
    pub(crate) fn check_threads(self) -> Result<(), ConfigError> {
        match self.needs_threads && !HAS_THREADS {
            true => Err(ConfigError::new("dispatcher", NO_THREADS)),
            false => Ok(()),
        }
    }

    pub(crate) fn or_shared(self, sharing: Sharing) -> Self {
        Self {
            sharing: self.sharing.or(Some(sharing)),
            ..self
        }
    }

    /// The runtime, if this is the layout of a `Tokio` dispatcher.
    #[cfg(feature = "tokio")]
    pub(crate) fn runtime(self) -> Option<tokio::runtime::Id> {
        match self.sharing? {
            Sharing::Runtime(runtime) => Some(runtime),
            _ => None,
        }
    }

    pub(crate) fn check_workers(workers: usize) -> Result<(), ConfigError> {
        config::check("workers", workers, 1, Self::MAX_WORKERS)
    }
}

/// What a ring's subscriber does while there is nothing to read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitStrategy {
    /// Sleeps, after looking for a few microseconds. An idle bus uses no CPU.
    #[default]
    Park,
    /// Keeps looking, and lets other threads run in between. It uses all the CPU that is left.
    Yield,
    /// Keeps looking without a pause. Each subscriber needs a core to itself.
    Spin,
}
