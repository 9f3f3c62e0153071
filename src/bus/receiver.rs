use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{RecvError, RecvTimeoutError, TryRecvError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_core::Stream;

use super::subscribe::Started;
use crate::event::Event;
use crate::queue::{self, ErasedHandler, Item, Pull, Queue};
use crate::runtime::wait;
use crate::worker::{Ending, Subscription, SubscriptionStats};

/// A subscription that is read like a channel: by `recv`, as an `Iterator` or as a `Stream`.
///
/// ```
/// use typebus::{Event, EventBus};
///
/// let bus = EventBus::new();
/// let everything = bus.receiver::<dyn Event>();
/// bus.publish(String::from("text"))?;
/// bus.publish(vec![1u8, 2, 3])?;
/// drop(bus);
/// assert_eq!(everything.count(), 2);
/// # Ok::<(), anyhow::Error>(())
/// ```
///
/// It has a bounded queue of its own, so under `block` one that nobody reads holds up publishers.
/// `flush` and `shutdown` do not wait for it to be read: it ends once the bus has shut down and it
/// has been read to the end. Losses under a drop policy show in [`stats`](Self::stats), and never
/// end it. Dropping it cancels the subscription, and counts what was unread as dropped.
#[must_use = "dropping a Receiver cancels it"]
pub struct Receiver<E: ?Sized> {
    subscription: Subscription,
    /// `None` if the bus was closed already.
    handler: Option<Arc<ErasedHandler>>,
    /// For the `Stream`, which has no future of its own to keep it in.
    pull: Pull,
    event: PhantomData<fn() -> Arc<E>>,
}

/// A call that waits for an event. It takes its waker out of the queue when it ends.
struct Waiting<'a>(Option<&'a Queue>, Pull);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.inspect(|queue| queue.stop_pulling(&mut self.1));
    }
}

impl<E: ?Sized> Receiver<E> {
    fn queue(&self) -> Option<&Queue> {
        Some(&self.handler.as_ref()?.queues.as_ref()?[0])
    }
}

impl<E: Event + ?Sized> Receiver<E> {
    pub(super) fn new((subscription, handler): Started) -> Self {
        Self {
            subscription,
            handler,
            pull: Pull::default(),
            event: PhantomData,
        }
    }

    /// Waits for the next event.
    ///
    /// # Errors
    /// If the receiver has ended.
    pub fn recv(&self) -> Result<Arc<E>, RecvError> {
        self.recv_timeout(Duration::MAX).map_err(|_| RecvError)
    }

    /// The next event, if one is waiting.
    ///
    /// # Errors
    /// If none is, or the receiver has ended.
    pub fn try_recv(&self) -> Result<Arc<E>, TryRecvError> {
        match self.pull(&mut Pull::default(), None, false) {
            Poll::Ready(event) => event.ok_or(TryRecvError::Disconnected),
            Poll::Pending => Err(TryRecvError::Empty),
        }
    }

    /// Waits for the next event, for up to `timeout`.
    ///
    /// # Errors
    /// If the time runs out, or the receiver has ended.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Arc<E>, RecvTimeoutError> {
        let pulled = match self.try_recv() {
            Err(TryRecvError::Empty) => {
                let mut waiting = Waiting(self.queue(), Pull::default());
                let next = poll_fn(|cx| self.pull(&mut waiting.1, Some(cx.waker()), false));
                wait::block_on(wait::until(wait::deadline(timeout), next))
            }
            pulled => Some(pulled.ok()),
        };
        pulled
            .ok_or(RecvTimeoutError::Timeout)?
            .ok_or(RecvTimeoutError::Disconnected)
    }

    /// Waits for the next event without blocking the thread, on any runtime.
    ///
    /// # Errors
    /// If the receiver has ended.
    ///
    /// # Cancel safety
    /// Dropping the future loses no event.
    pub async fn recv_async(&self) -> Result<Arc<E>, RecvError> {
        let mut waiting = Waiting(self.queue(), Pull::default());
        poll_fn(|cx| self.poll_with(&mut waiting.1, cx))
            .await
            .ok_or(RecvError)
    }

    /// The events that are waiting, without waiting for more.
    pub fn try_iter(&self) -> impl Iterator<Item = Arc<E>> {
        std::iter::from_fn(|| self.try_recv().ok())
    }

    /// Only the `Stream`. A receiver is an `Iterator` too, which makes `next`, `map` and the like
    /// ambiguous wherever a `StreamExt` is in scope.
    pub fn into_stream(self) -> impl Stream<Item = Arc<E>> + Send + Sync + Unpin {
        self
    }

    /// Gets no later event. The receiver ends once what was published before has been read.
    pub fn cancel(&self) {
        self.subscription.cancel();
    }

    /// How many events are waiting, and how many were lost.
    pub fn stats(&self) -> SubscriptionStats {
        // Not through the subscription, which needs the bus: the events outlast it.
        let queued = self.queue().map_or(0, |queue| queue.ops().unfinished(None));
        self.subscription.subscriber().stats(queued)
    }

    fn poll_with(&self, pull: &mut Pull, cx: &Context<'_>) -> Poll<Option<Arc<E>>> {
        ready!(wait::poll_cooperate(cx));
        self.pull(pull, Some(cx.waker()), true)
    }

    /// The next event, or `None` at the end. If there is none yet, `waker` is woken when there is.
    fn pull(&self, pull: &mut Pull, waker: Option<&Waker>, is_task: bool) -> Poll<Option<Arc<E>>> {
        let (Some(handler), Some(queue)) = (&self.handler, self.queue()) else {
            return Poll::Ready(None);
        };
        loop {
            let Some(mut item) = ready!(queue.pull(pull, waker, is_task)) else {
                return Poll::Ready(None);
            };
            if item.context.is_none() && handler.takes_all() {
                match item.event.into_arc() {
                    Ok(event) => {
                        queue.count_pulled();
                        return Poll::Ready(Some(event));
                    }
                    Err(event) => item.event = event,
                }
            }
            if let Some(event) = Self::deliver(handler, item) {
                return Poll::Ready(Some(event));
            }
        }
    }

    /// Ends the delivery of an item, and returns its event unless the receiver is not to get that.
    #[inline(never)]
    fn deliver(handler: &ErasedHandler, item: Item) -> Option<Arc<E>> {
        let ending = match handler
            .screen(&item)
            .ok_or_else(|| queue::share(Some(&item)))
        {
            Ok(ending) => ending,
            Err(Err(error)) => Ending::refused(error),
            Err(Ok(event)) => {
                handler.end(&item, Ending::Delivered);
                return Some(event);
            }
        };
        handler.end(&item, ending);
        handler.subscriber.shared.discard([item]);
        None
    }
}

impl<E: Event + ?Sized> Iterator for Receiver<E> {
    type Item = Arc<E>;

    fn next(&mut self) -> Option<Arc<E>> {
        self.recv().ok()
    }
}

impl<E: Event + ?Sized> Stream for Receiver<E> {
    type Item = Arc<E>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Arc<E>>> {
        let this = self.get_mut();
        let mut pull = std::mem::take(&mut this.pull);
        let poll = this.poll_with(&mut pull, cx);
        this.pull = pull;
        poll
    }
}

impl<E: ?Sized> Drop for Receiver<E> {
    fn drop(&mut self) {
        self.subscription.abort();
        if let Some(queue) = self.queue() {
            // Without the bus, which may be gone, the cancel does nothing.
            queue.ops().close(None);
            queue.ops().discard(None);
        }
    }
}

impl<E: ?Sized> fmt::Debug for Receiver<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.subscription).finish()
    }
}
