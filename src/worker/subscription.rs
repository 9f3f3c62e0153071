use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{DeadLetter, Subscriber, SubscriptionStats};
use crate::runtime::wait;
use crate::runtime::wait::graph::{self, Actors};

/// What a [`Subscription`] does to the bus or topic that it came from.
pub(crate) trait Control: Send + Sync + 'static {
    /// May be called many times, from anywhere, and never waits for a handler.
    fn cancel(&self);
    /// Stops new calls of the handler, as the first step of an abort.
    fn stop_calls(&self) {}
    /// Drops the backlog at once, where that is possible. The subscriber is aborted and cancelled.
    fn discard(&self) {}
    fn queued(&self) -> u64;
    /// Whether the handler cannot run while this thread blocks.
    fn needs_current_thread(&self) -> bool;
    /// The workers that call the handler, if they may wait for a queue of a bus.
    fn workers(&self) -> Actors {
        Actors::new()
    }
}

/// A handler's place on a bus or a topic. Dropping it cancels the subscription.
///
/// ```
/// use typebus::EventBus;
///
/// let bus = EventBus::new();
/// let for_now = bus.subscribe::<String>(|text| println!("{text}"));
/// bus.subscribe::<String>(|text| eprintln!("{text}")).detach(); // lasts as long as the bus
/// drop(for_now);
/// assert_eq!(bus.subscribers().len(), 1);
/// # anyhow::Ok(())
/// ```
#[must_use = "dropping a Subscription cancels it: keep it in a variable, or call `.detach()`"]
pub struct Subscription {
    subscriber: Arc<Subscriber>,
    control: Arc<dyn Control>,
    detached: bool,
}

impl Subscription {
    pub(crate) fn new(subscriber: Arc<Subscriber>, control: Arc<dyn Control>) -> Self {
        Self {
            subscriber,
            control,
            detached: false,
        }
    }

    pub(crate) fn subscriber(&self) -> &Arc<Subscriber> {
        &self.subscriber
    }

    /// Ends the subscription: it gets no later event, and still gets those published before.
    ///
    /// This never waits for a handler, and is allowed anywhere, the handler itself included.
    pub fn cancel(&self) {
        self.control.cancel();
    }

    /// Cancels, and discards the backlog, which is counted as dropped.
    ///
    /// A call under way finishes, but a backoff or an async handler's future is cut short.
    pub fn abort(&self) {
        self.control.stop_calls();
        self.subscriber.aborted.open();
        self.control.cancel();
        self.control.discard();
    }

    /// Cancels, then waits until the backlog is handled and the handler has been dropped.
    ///
    /// # Errors
    /// [`WaitError::Timeout`], or [`WaitError::WouldDeadlock`] from a handler or a thread that the
    /// dispatcher needs. The subscription is cancelled either way.
    pub fn join(&self, timeout: Duration) -> Result<(), WaitError> {
        wait::block_on(self.released(timeout, true))
    }

    /// As [`join`](Self::join), without blocking the thread, on any runtime.
    ///
    /// # Errors
    /// [`WaitError::Timeout`], or [`WaitError::WouldDeadlock`] from a handler.
    ///
    /// # Cancel safety
    /// Once polled, the subscription is cancelled. Dropping the future only stops the wait.
    pub async fn join_async(&self, timeout: Duration) -> Result<(), WaitError> {
        self.released(timeout, false).await
    }

    async fn released(&self, timeout: Duration, blocks: bool) -> Result<(), WaitError> {
        self.cancel();
        let is_inside = self.subscriber.shared.thread().is_inside();
        if is_inside || (blocks && self.control.needs_current_thread()) {
            return Err(WaitError::WouldDeadlock);
        }
        let _waiting = graph::wait_for_work(blocks, || self.control.workers());
        let released = wait::until(wait::deadline(timeout), self.subscriber.released.opened());
        released.await.ok_or_else(|| WaitError::Timeout {
            left: self.control.queued(),
        })
    }

    /// Gives up the handle. The subscription lives as long as its bus or broker.
    pub fn detach(mut self) {
        self.detached = true;
    }

    /// The subscriber's name: the one it was given, or else the place in the source that subscribed.
    pub fn name(&self) -> &str {
        &self.subscriber.name
    }

    /// A copy of this subscriber's dead letters, oldest first. They outlast `shutdown`, but on a
    /// bus they go with its last handle.
    pub fn dead_letters(&self) -> Vec<DeadLetter> {
        self.subscriber.shared.dead_letters.of(self.subscriber.id)
    }

    /// What has happened to this subscription's deliveries.
    pub fn stats(&self) -> SubscriptionStats {
        self.subscriber.stats(self.control.queued())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if !self.detached {
            self.cancel();
        }
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription")
            .field("name", &self.name())
            .field("hears", &self.subscriber.hears)
            .finish_non_exhaustive()
    }
}

/// Why `flush`, `join` or `shutdown` did not see the work finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitError {
    /// The time ran out.
    Timeout {
        /// Deliveries that were still waiting or under way.
        left: u64,
    },
    /// The work needs the calling thread: it is in a handler, or is a pump's or a runtime's.
    WouldDeadlock,
}

impl fmt::Display for WaitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timeout { left } => write!(f, "timed out with {left} deliveries unfinished"),
            Self::WouldDeadlock => f.write_str(
                "waiting here would deadlock, as the handlers need this thread; use the async call, \
                or wait from another thread",
            ),
        }
    }
}

impl std::error::Error for WaitError {}
