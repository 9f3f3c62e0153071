use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use super::PublishError;
use super::core::Core;
use crate::event::Event;
use crate::queue::WaitMode;

/// Publishes one event type. It does not own the bus.
///
/// It follows later subscriptions and cancellations, and is what a handler captures to publish.
///
/// ```
/// use typebus::EventBus;
///
/// let bus = EventBus::new();
/// let (lines, heard) = (bus.publisher::<String>(), bus.receiver::<String>());
/// std::thread::spawn(move || lines.publish("from a thread".to_owned()));
/// assert_eq!(*heard.recv()?, "from a thread");
/// # anyhow::Ok(())
/// ```
pub struct Publisher<E> {
    core: Arc<Core>,
    event: PhantomData<fn(E)>,
}

impl<E: Event> Publisher<E> {
    pub(super) fn new(core: &Arc<Core>) -> Self {
        // So that the diagram shows the type.
        core.route::<E>();
        Self {
            core: core.clone(),
            event: PhantomData,
        }
    }

    /// Publishes, waiting for room if a queue's policy says so.
    ///
    /// # Errors
    /// As [`EventBus::publish`](crate::EventBus::publish).
    #[inline(always)]
    pub fn publish(&self, event: E) -> Result<(), PublishError<E>> {
        self.core.publish(event, &WaitMode::Blocking)
    }

    /// Publishes, and never waits for room.
    ///
    /// # Errors
    /// As [`EventBus::try_publish`](crate::EventBus::try_publish).
    #[inline(always)]
    pub fn try_publish(&self, event: E) -> Result<(), PublishError<E>> {
        self.core.publish(event, &WaitMode::Never)
    }

    /// Publishes, waiting for room for up to `timeout`.
    ///
    /// # Errors
    /// As [`EventBus::publish_timeout`](crate::EventBus::publish_timeout).
    #[inline(always)]
    pub fn publish_timeout(&self, event: E, timeout: Duration) -> Result<(), PublishError<E>> {
        self.core.publish(event, &WaitMode::BlockingFor(timeout))
    }

    /// Publishes, waiting for room without blocking the thread.
    ///
    /// # Errors
    /// As [`EventBus::publish_async`](crate::EventBus::publish_async).
    ///
    /// # Cancel safety
    /// As [`EventBus::publish_async`](crate::EventBus::publish_async).
    pub async fn publish_async(&self, event: E) -> Result<(), PublishError<E>> {
        self.core.publish_async(event).await
    }

    /// Publishes `events` in order, as `publish` would, and takes each out of the `Vec`.
    ///
    /// # Errors
    /// At the first event that is refused. It and those after it are left in the `Vec`.
    pub fn publish_batch(&self, events: &mut Vec<E>) -> Result<(), PublishError<()>> {
        /// Puts the rest back, also if a `key` panics.
        struct Rest<'a, E>(&'a mut Vec<E>, VecDeque<E>);
        impl<E> Drop for Rest<'_, E> {
            fn drop(&mut self) {
                *self.0 = mem::take(&mut self.1).into();
            }
        }
        let queue = mem::take(events).into();
        let mut rest = Rest(events, queue);
        while let Some(event) = rest.1.pop_front() {
            if let Err(refused) = self.publish(event) {
                let (event, error) = refused.split();
                rest.1.push_front(event);
                return Err(error);
            }
        }
        Ok(())
    }
}

impl<E> Clone for Publisher<E> {
    fn clone(&self) -> Self {
        Self {
            core: self.core.clone(),
            event: PhantomData,
        }
    }
}

impl<E> fmt::Debug for Publisher<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publisher")
            .field(&std::any::type_name::<E>())
            .finish()
    }
}
