use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{RecvError, RecvTimeoutError, TryRecvError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_core::Stream;

use super::registry::Listing;
use crate::event::Event;
use crate::queue::{Drive, Pulled};
use crate::runtime::wait::{self, Listener, Signal};
use crate::worker::{self, Attempt, Count, Member, Subscription, SubscriptionStats};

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
/// `flush` and `shutdown` do not wait for it to be read: it ends once the bus has shut down and it has been read
/// to the end. Losses under a drop policy show in [`stats`](Self::stats), and never end it. Dropping it
/// cancels the subscription, and counts what was unread as dropped.
#[must_use = "dropping a Receiver cancels it"]
pub struct Receiver<E: ?Sized> {
    /// `None` if the bus was closed already.
    place: Option<(Member, Arc<Listing>)>,
    subscription: Subscription,
    /// Any number of threads may wait, and the lane has one waker, which notifies this.
    arrival: Arc<Signal>,
    on_arrival: Waker,
    polled: Option<Listener<Arc<Signal>>>,
    event: PhantomData<fn() -> Arc<E>>,
}

impl<E: Event + ?Sized> Receiver<E> {
    pub(super) fn new(place: Option<(Member, Arc<Listing>)>, subscription: Subscription) -> Self {
        let arrival = Arc::<Signal>::default();
        let on_arrival = arrival.clone().into();
        Self {
            place,
            subscription,
            arrival,
            on_arrival,
            polled: None,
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
        if let Some((_, listing)) = &self.place
            && let Drive::Receiver(puller) = &listing.group.lanes[0].drive
        {
            puller.claim();
        }
        self.pull()
    }

    /// Waits for the next event, for up to `timeout`.
    ///
    /// # Errors
    /// If the time runs out, or the receiver has ended.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Arc<E>, RecvTimeoutError> {
        let mut deadline = None;
        loop {
            let arrival = Listener::new(&*self.arrival);
            match self.try_recv() {
                Ok(event) => return Ok(event),
                Err(TryRecvError::Disconnected) => return Err(RecvTimeoutError::Disconnected),
                Err(TryRecvError::Empty) => {}
            }
            let deadline = *deadline.get_or_insert_with(|| wait::deadline(timeout));
            wait::block_on(wait::until(deadline, arrival)).ok_or(RecvTimeoutError::Timeout)?;
        }
    }

    /// Waits for the next event without blocking the thread, on any runtime.
    ///
    /// # Errors
    /// If the receiver has ended.
    ///
    /// # Cancel safety
    /// Dropping the future loses no event.
    pub async fn recv_async(&self) -> Result<Arc<E>, RecvError> {
        let mut polled = None;
        std::future::poll_fn(|cx| self.poll_with(&mut polled, cx))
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
        let queued = self
            .place
            .as_ref()
            .map_or(0, |(_, listing)| listing.queued());
        self.subscription.subscriber().stats(queued)
    }

    fn poll_with(
        &self,
        polled: &mut Option<Listener<Arc<Signal>>>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Arc<E>>> {
        loop {
            let arrival = polled.insert(Listener::new(self.arrival.clone()));
            match self.pull() {
                Err(TryRecvError::Empty) => ready!(Pin::new(arrival).poll(cx)),
                pulled => return Poll::Ready(pulled.ok()),
            }
        }
    }

    fn pull(&self) -> Result<Arc<E>, TryRecvError> {
        let (member, listing) = self.place.as_ref().ok_or(TryRecvError::Disconnected)?;
        let (lane, cursor) = listing.cursors().next().ok_or(TryRecvError::Disconnected)?;
        let shared = &listing.subscriber.shared;
        loop {
            let parcel = match lane.pull(cursor, &self.on_arrival) {
                Pulled::Event(parcel) => parcel,
                Pulled::Nothing => return Err(TryRecvError::Empty),
                Pulled::Ended => return Err(TryRecvError::Disconnected),
            };
            let turned_down = match member.first_attempt(&parcel) {
                Attempt::Done => match worker::share(&parcel.view()) {
                    Ok(event) => {
                        shared.thread().add(Count::Delivered, 1);
                        return Ok(event);
                    }
                    Err(error) => Attempt::Refused(error),
                },
                filtered => filtered,
            };
            wait::block_on(member.deliver(&parcel, Some(turned_down)));
            shared.discard([parcel]);
        }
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
        let mut polled = this.polled.take();
        let poll = this.poll_with(&mut polled, cx);
        this.polled = polled;
        poll
    }
}

impl<E: ?Sized> Drop for Receiver<E> {
    fn drop(&mut self) {
        self.subscription.cancel();
        for (lane, cursor) in self.place.iter().flat_map(|(_, listing)| listing.cursors()) {
            lane.remove(cursor);
        }
    }
}

impl<E: ?Sized> fmt::Debug for Receiver<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.subscription).finish()
    }
}
