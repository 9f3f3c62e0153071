use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use once_cell::sync::OnceCell;

use super::core::Core;
use super::subscribe::or_panic;
use super::{
    DeadEventQueue, Inbox, PublishError, Publisher, Receipt, Receiver, Request, RequestError,
    Retained, SubscriberInfo, SubscriptionBuilder,
};
use crate::event::Event;
use crate::queue::WaitMode;
use crate::runtime::wait;
#[cfg(feature = "tokio")]
use crate::worker::AsyncHandler;
use crate::worker::{
    BusStats, DeadLetterQueue, Handler, HandlerMut, HandlerOnce, Outcome, Subscription, WaitError,
};

/// Delivers each published event to the subscribers of its type.
///
/// ```
/// use typebus::{Event, EventBus};
///
/// struct OrderPlaced { cents: u64 }
/// impl Event for OrderPlaced {}
///
/// let bus = EventBus::new();
/// let _sub = bus.subscribe::<OrderPlaced>(|order| println!("{} cents", order.cents));
/// bus.publish(OrderPlaced { cents: 1250 })?;
/// # Ok::<(), anyhow::Error>(())
/// ```
///
/// Clones are cheap, and own one bus: dropping the last shuts it down, waiting for up to
/// [`shutdown_timeout`](crate::BusConfig::shutdown_timeout). A handler that holds a clone would
/// keep its own bus alive, so give it a [`WeakBus`] or a [`Publisher`].
#[derive(Clone)]
pub struct EventBus {
    core: Arc<Core>,
    _owner: Arc<Owner>,
}

/// A handle that publishes and subscribes, but does not keep the bus running.
///
/// Once the bus has shut down, a publish fails as `Closed`.
///
/// ```
/// use typebus::EventBus;
///
/// let bus = EventBus::new();
/// let weak = bus.downgrade();
/// let _to_bytes = bus.subscribe::<String>(move |text| Ok(weak.publish(text.clone().into_bytes())?));
/// let bytes = bus.receiver::<Vec<u8>>();
/// bus.publish("hi".to_owned())?;
/// assert_eq!(*bytes.try_recv()?, b"hi");
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct WeakBus {
    core: Arc<Core>,
}

struct Owner(Arc<Core>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.on_last_handle_dropped();
    }
}

static GLOBAL: OnceCell<EventBus> = OnceCell::new();

/// The calls that both handles have.
macro_rules! publish_and_subscribe {
    () => {
        pub(crate) fn core(&self) -> &Arc<Core> {
            &self.core
        }

        /// Calls `handler` with every `E` published from now until the subscription is dropped.
        ///
        /// `E` is an event type, a `dyn Trait` that events declare as a
        /// [supertype](crate::Supertypes), or `dyn Event` for everything. On a bus that is shut down the
        /// subscription is already cancelled.
        ///
        /// The handler must be `Send + Sync`. For a closure that holds an `Rc`, or that changes the state
        /// of a main loop, use an [`inbox`](Self::inbox).
        ///
        /// # Panics
        /// If no thread can start. [`on`](Self::on) returns an error instead.
        #[track_caller]
        pub fn subscribe<E: Event + ?Sized>(&self, handler: impl Handler<E>) -> Subscription {
            or_panic(SubscriptionBuilder::without_options(&self.core).subscribe(handler))
        }

        /// As [`subscribe`](Self::subscribe), for a closure that changes its own state. It is never
        /// called twice at once, on any dispatcher.
        ///
        /// # Panics
        /// As `subscribe`.
        #[track_caller]
        pub fn subscribe_mut<E: Event + ?Sized>(
            &self,
            handler: impl HandlerMut<E>,
        ) -> Subscription {
            or_panic(SubscriptionBuilder::without_options(&self.core).subscribe_mut(handler))
        }

        /// As [`subscribe`](Self::subscribe), for one event and one attempt.
        ///
        /// # Panics
        /// As `subscribe`.
        #[track_caller]
        pub fn subscribe_once<E: Event + ?Sized>(
            &self,
            handler: impl HandlerOnce<E>,
        ) -> Subscription {
            or_panic(SubscriptionBuilder::without_options(&self.core).subscribe_once(handler))
        }

        /// As [`subscribe`](Self::subscribe), on behalf of an `owner` that it does not keep alive. The
        /// first event after the owner has gone is skipped, and cancels the subscription.
        ///
        /// Name the event in the closure: `bus.subscribe_weak(&cache, |cache, e: &Changed| ..)`.
        ///
        /// # Panics
        /// As `subscribe`.
        #[track_caller]
        pub fn subscribe_weak<E: Event + ?Sized, T: Send + Sync + ?Sized + 'static, O: Outcome>(
            &self,
            owner: &Arc<T>,
            handler: impl Fn(&T, &E) -> O + Send + Sync + 'static,
        ) -> Subscription {
            or_panic(
                SubscriptionBuilder::without_options(&self.core).subscribe_weak(owner, handler),
            )
        }

        /// As [`subscribe`](Self::subscribe), for an async handler, which runs on the current runtime and
        /// finishes one event before it starts the next.
        ///
        /// # Panics
        /// Outside a tokio runtime, unless the bus's dispatcher is a `Tokio`.
        #[cfg(feature = "tokio")]
        #[track_caller]
        pub fn subscribe_async<E: Event + ?Sized>(
            &self,
            handler: impl AsyncHandler<E>,
        ) -> Subscription {
            or_panic(self.on().tolerate_closed().subscribe_async(handler))
        }

        /// Subscribes to `E` as a channel to read from. On a bus that is shut down it has already ended.
        #[track_caller]
        pub fn receiver<E: Event + ?Sized>(&self) -> Receiver<E> {
            or_panic(self.on().tolerate_closed().receiver())
        }

        /// Begins a subscription to `E` with settings of its own.
        #[track_caller]
        pub fn on<E: Event + ?Sized>(&self) -> SubscriptionBuilder<E> {
            SubscriptionBuilder::new(&self.core)
        }

        /// Queues `event` for all its subscribers, waiting for room if a queue's policy says so, and
        /// then runs the inline handlers.
        ///
        /// A handler's failure is not the publisher's: it becomes a dead letter. An event that nobody has
        /// subscribed to becomes a dead event.
        ///
        /// # Errors
        /// If a queue or a middleware refuses it, the bus is shut down or a cascade is too long. No
        /// subscriber then gets the event, and the error holds it.
        #[inline(always)]
        pub fn publish<E: Event>(&self, event: E) -> Result<(), PublishError<E>> {
            self.core.publish(event, &WaitMode::Blocking)
        }

        /// As [`publish`](Self::publish), but never waits for room.
        ///
        /// # Errors
        /// Also `Full`, where `publish` would wait.
        #[inline(always)]
        pub fn try_publish<E: Event>(&self, event: E) -> Result<(), PublishError<E>> {
            self.core.publish(event, &WaitMode::Never)
        }

        /// As [`publish`](Self::publish), but waits for room for at most `timeout`.
        ///
        /// # Errors
        /// Also `Timeout`.
        #[inline(always)]
        pub fn publish_timeout<E: Event>(
            &self,
            event: E,
            timeout: Duration,
        ) -> Result<(), PublishError<E>> {
            self.core.publish(event, &WaitMode::BlockingFor(timeout))
        }

        /// As [`publish`](Self::publish), but waits for room without blocking the thread, on any runtime.
        /// Inline handlers still run in the call, and their backoffs are awaited.
        ///
        /// # Errors
        /// As `publish`.
        ///
        /// # Cancel safety
        /// Dropping the future while it waits for room publishes nothing. Dropping it during an inline
        /// handler's backoff makes that failure final, and the other inline handlers still run.
        pub async fn publish_async<E: Event>(&self, event: E) -> Result<(), PublishError<E>> {
            self.core.publish_async(event).await
        }

        /// As [`publish`](Self::publish), to the subscribers of the type that is in the box.
        ///
        /// # Errors
        /// As `publish`.
        pub fn publish_boxed(
            &self,
            event: Box<dyn Event>,
        ) -> Result<(), PublishError<Box<dyn Event>>> {
            self.core.publish_boxed(event)
        }

        /// As [`publish`](Self::publish), with a [`Receipt`] that tells when this event has been handled.
        ///
        /// # Errors
        /// As `publish`.
        pub fn publish_tracked<E: Event>(&self, event: E) -> Result<Receipt, PublishError<E>> {
            wait::block_on(self.core.publish_tracked(event, true, None))
        }

        /// As [`publish_async`](Self::publish_async), with a [`Receipt`].
        ///
        /// # Errors
        /// As `publish`.
        ///
        /// # Cancel safety
        /// As `publish_async`.
        pub async fn publish_tracked_async<E: Event>(
            &self,
            event: E,
        ) -> Result<Receipt, PublishError<E>> {
            self.core.publish_tracked(event, false, None).await
        }

        /// Publishes a [`Request`], and waits for its responder's reply. `timeout` includes any wait for room.
        ///
        /// An inline responder runs at once, even inside an inline handler, to a depth of 64.
        ///
        /// # Errors
        /// See [`RequestError`]. Whatever rules out a reply ends the wait at once.
        pub fn request<R: Request>(
            &self,
            request: R,
            timeout: Duration,
        ) -> Result<R::Reply, RequestError> {
            wait::block_on(self.core.request(request, timeout, WaitMode::Blocking))
        }

        /// As [`request`](Self::request), without blocking the thread, on any runtime. A `timeout` of a
        /// second or more may run about 10 ms over.
        ///
        /// # Errors
        /// As `request`.
        ///
        /// # Cancel safety
        /// Dropping the future stops the wait. A request that has been published is still delivered.
        pub async fn request_async<R: Request>(
            &self,
            request: R,
            timeout: Duration,
        ) -> Result<R::Reply, RequestError> {
            wait::cooperate().await;
            match self.core.try_request(request) {
                Ok(context) => super::request::answer::<R>(context, timeout).await,
                // Boxed, so that the future of a request on the fast path stays small.
                Err(request) => {
                    Box::pin(self.core.request(request, timeout, WaitMode::Async)).await
                }
            }
        }

        /// Keeps the newest `E` of each key from now on, for up to this many `keys`.
        ///
        /// # Panics
        /// If `keys` is not from 1 to 2^30.
        #[track_caller]
        pub fn retain<E: Event>(&self, keys: usize) -> Retained<E> {
            Retained::new(&self.core, keys)
        }

        /// Makes an [`Inbox`] for this thread, whose handlers get `&mut App`.
        #[must_use]
        pub fn inbox<App: 'static>(&self) -> Inbox<App> {
            Inbox::new(&self.core)
        }

        /// Whether anybody has subscribed to `E` or to a supertype that it declares, by key or not.
        ///
        /// Responders and [`Retained`] count. Subscribers of `dyn Event` do not, as for dead events.
        pub fn has_subscribers<E: Event>(&self) -> bool {
            self.core.has_subscribers(self.core.route::<E>().1)
        }

        /// A handle that publishes `E` and does not own the bus.
        #[must_use]
        pub fn publisher<E: Event>(&self) -> Publisher<E> {
            Publisher::new(&self.core)
        }
    };
}

impl WeakBus {
    publish_and_subscribe!();
}

impl EventBus {
    pub(super) fn owning(core: Arc<Core>) -> Self {
        Self {
            _owner: Arc::new(Owner(core.clone())),
            core,
        }
    }

    /// The process's bus: the one given to [`set_global`](Self::set_global), or else a new one.
    ///
    /// It is never dropped, so call [`shutdown`](Self::shutdown) before the process exits.
    pub fn global() -> &'static Self {
        GLOBAL.get_or_init(Self::new)
    }

    /// Makes `bus` the [`global`](Self::global) one.
    ///
    /// # Errors
    /// Hands `bus` back if the global bus has been set or used already.
    pub fn set_global(bus: Self) -> Result<(), Self> {
        GLOBAL.set(bus)
    }

    /// A handle that does not own the bus.
    #[must_use]
    pub fn downgrade(&self) -> WeakBus {
        WeakBus {
            core: self.core.clone(),
        }
    }

    publish_and_subscribe!();

    /// Waits until handlers have finished with every publish that has returned, and with what they
    /// publish in turn. It waits neither for later traffic nor for receivers.
    ///
    /// # Errors
    /// [`WaitError::Timeout`], or [`WaitError::WouldDeadlock`] from this bus's handlers and from a
    /// thread that its dispatchers need.
    pub fn flush(&self, timeout: Duration) -> Result<(), WaitError> {
        wait::block_on(self.core.flush(timeout, true))
    }

    /// As [`flush`](Self::flush), without blocking the thread, on any runtime.
    ///
    /// # Errors
    /// [`WaitError::Timeout`], or [`WaitError::WouldDeadlock`] from this bus's handlers.
    ///
    /// # Cancel safety
    /// Dropping the future only stops the wait.
    pub async fn flush_async(&self, timeout: Duration) -> Result<(), WaitError> {
        self.core.flush(timeout, false).await
    }

    /// Refuses outside publishes, finishes the backlog and its follow-up events, drops every handler
    /// and joins the threads. It may be called again.
    ///
    /// # Errors
    /// [`WaitError::Timeout`]: the backlog has then been dropped and counted, and a stuck thread left
    /// behind. [`WaitError::WouldDeadlock`] as for `flush`: the shutdown then goes on in the background.
    pub fn shutdown(&self, timeout: Duration) -> Result<(), WaitError> {
        wait::block_on(self.core.shutdown(timeout, true))
    }

    /// As [`shutdown`](Self::shutdown), without blocking the thread, on any runtime.
    ///
    /// # Errors
    /// [`WaitError::Timeout`], or [`WaitError::WouldDeadlock`] from this bus's handlers.
    ///
    /// # Cancel safety
    /// Once polled, the bus stays closed to outside publishes. Another shutdown finishes the job.
    pub async fn shutdown_async(&self, timeout: Duration) -> Result<(), WaitError> {
        self.core.shutdown(timeout, false).await
    }

    /// The events that nobody had subscribed to.
    pub fn dead_events(&self) -> &DeadEventQueue {
        &self.core.dead_events
    }

    /// The deliveries that failed.
    pub fn dead_letters(&self) -> &DeadLetterQueue {
        &self.core.shared.dead_letters
    }

    /// What the bus has done so far.
    pub fn stats(&self) -> BusStats {
        self.core.shared.stats()
    }

    /// Every subscriber and what it is doing, oldest first. A cancelled one stays until its backlog is done.
    pub fn subscribers(&self) -> Vec<SubscriberInfo> {
        self.core.subscribers()
    }

    /// Who hears what, as a [Mermaid](https://mermaid.js.org) flowchart.
    pub fn diagram(&self) -> String {
        self.core.diagram()
    }

    /// Sends the counters and queue depths to the `metrics` recorder.
    ///
    /// Call it before each scrape, or set [`metrics_every`](crate::BusBuilder::metrics_every).
    /// Publishing pays nothing for it.
    #[cfg(feature = "metrics")]
    pub fn record_metrics(&self) {
        self.core.record_metrics();
    }
}

impl fmt::Debug for EventBus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventBus")
            .field("dispatcher", &self.core.dispatcher.name())
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for WeakBus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeakBus").finish_non_exhaustive()
    }
}
