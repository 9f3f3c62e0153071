//! Subscribing: the builder, and what it starts.

mod batch;
mod control;
mod replay;
mod start;

use std::any::{TypeId, type_name};
use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::sync::Arc;

use control::SubscriptionControl;
pub(super) use start::{Form, Options, Started, Starter, or_panic};

use super::core::Core;
use super::{Receiver, SubscribeError};
use crate::dispatch::Dispatcher;
use crate::event::{Event, Key, View};
use crate::queue::{self, Filter, Item, Overflow};
use crate::runtime::sync::Mutex;
use crate::runtime::unwind;
use crate::worker::{
    self, CallResult, Control, Handler, HandlerMut, HandlerOnce, Outcome, Subscription,
    retry_methods,
};
#[cfg(feature = "tokio")]
use crate::worker::{AsyncHandler, Listener};

/// A subscription to `E` with settings of its own, from [`EventBus::on`](crate::EventBus::on).
///
/// ```
/// use std::time::Duration;
/// use typebus::{EventBus, Overflow, dispatch::PerHandler};
///
/// let bus = EventBus::new();
/// let _mail = bus
///     .on::<String>()
///     .name("mail")
///     .dispatcher(PerHandler)
///     .overflow(Overflow::DropOldest)
///     .attempts(3)
///     .backoff(Duration::from_millis(50))
///     .filter(|text| !text.is_empty())
///     .subscribe(|text| println!("{text}"))?;
/// # Ok::<(), anyhow::Error>(())
/// ```
///
/// What is not set is as in the bus's [`BusConfig`](crate::BusConfig), which also gives the limits.
/// Each call that subscribes fails with a [`SubscribeError`] if a setting cannot be used, if the bus
/// is shut down, or if a worker cannot start.
#[must_use = "call `.subscribe(handler)`"]
pub struct SubscriptionBuilder<E: ?Sized> {
    pub(super) options: Box<Options>,
    event: PhantomData<fn(&E)>,
}

impl<E: Event + ?Sized> SubscriptionBuilder<E> {
    #[track_caller]
    pub(super) fn new(core: &Arc<Core>) -> Self {
        Self {
            options: Options::new(core, TypeId::of::<E>(), type_name::<E>()),
            event: PhantomData,
        }
    }

    /// For `subscribe` and the like, which set no option.
    #[track_caller]
    pub(super) fn without_options(core: &Arc<Core>) -> Self {
        Self {
            options: Options::without_options(core, TypeId::of::<E>(), type_name::<E>()),
            event: PhantomData,
        }
    }

    /// For the calls that cannot return an error: a closed bus gives a subscription that has ended.
    pub(super) fn tolerate_closed(mut self) -> Self {
        self.options.tolerates_closed = true;
        self
    }

    /// Subscribes a forwarder. It skips the events that come from the topic with this `tag`, and is
    /// given each other event's [`via`](worker::Tracker::via).
    pub(crate) fn subscribe_forwarder(
        mut self,
        tag: NonZeroU64,
        forward: impl Fn(&E, &str) -> anyhow::Result<()> + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        self.options.tag = Some(tag);
        let function = queue::typed(move |event: &E, item| {
            let tracker = item.and_then(|item| item.tracker());
            CallResult::call(|| forward(event, tracker.map_or("", |tracker| &tracker.via)))
        });
        self.options.subscribe(Form::Fn, function)
    }

    /// Names the subscriber in logs, dead letters and metrics, in 1 to 4,096 bytes.
    ///
    /// The default is the file and line that subscribed.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.options.identity.name = Some(name.into());
        self
    }

    retry_methods!(options.retry, Self::note_option);

    /// Notes the options that a receiver refuses. It has always accepted the other retry options.
    fn note_option(mut self, key: &'static str) -> Self {
        if matches!(key, "retry_if" | "jitter") {
            self.options.handler_option = Some(key);
        }
        self
    }

    /// Runs this handler on another dispatcher than the bus's.
    ///
    /// Subscriptions that are given clones of one built-in dispatcher, or of one `Arc`, share its queues.
    pub fn dispatcher(mut self, dispatcher: impl Dispatcher) -> Self {
        self.options.dispatcher = Some(Arc::new(dispatcher));
        self
    }

    /// Gives it queues of its own, of this size. An inline handler has no queue.
    pub fn capacity(mut self, capacity: usize) -> Self {
        (self.options.queue.capacity, self.options.own_queue) = (capacity, true);
        self
    }

    /// Gives it queues of its own, with this policy. An inline handler has no queue.
    pub fn overflow(mut self, overflow: Overflow) -> Self {
        (self.options.queue.overflow, self.options.own_queue) = (overflow, true);
        self
    }

    /// Among handlers that share a thread, inline, on a shard or in an inbox, the highest runs
    /// first. Default: 0.
    pub fn priority(mut self, priority: i32) -> Self {
        self.options.priority = priority;
        self
    }

    /// Takes only the events with this key. Call it again for more: up to 1,048,576 keys, of up to
    /// 65,536 bytes each.
    ///
    /// Events are routed by key before any queue, so those of other keys cost this subscriber no time
    /// and no room. A keyless event matches no key, and an event that nobody matches is a dead event.
    pub fn key<'k>(mut self, key: impl Into<Key<'k>>) -> Self {
        self.options.keys.push(key.into().into_owned());
        self
    }

    /// Gives it a queue of its own, in which a new event takes the place of a waiting one of the same
    /// type and key. The old one counts as `skipped`.
    ///
    /// Keyless events of a type are one key, and `capacity` counts keys. The queue has one worker,
    /// which on a `sync` bus is a thread.
    pub fn latest_per_key(mut self) -> Self {
        (self.options.queue.keeps_latest, self.options.own_queue) = (true, true);
        self
    }

    /// Skips the events that `keep` turns down. With several filters, all must keep an event.
    ///
    /// A filter runs where the handler would, so a skipped event still passes through the queue. To
    /// choose by key, use [`key`](Self::key).
    pub fn filter(mut self, keep: impl Fn(&E) -> bool + Send + Sync + 'static) -> Self {
        let earlier = self.options.filter.take();
        self.options.filter = Some(Box::new(move |event: View<'_>, item: Option<&Item>| {
            earlier.as_ref().is_none_or(|earlier| earlier(event, item))
                && queue::cast(event, item).is_some_and(&keep)
        }));
        self
    }

    /// Lets an async handler work on up to `calls` keys at a time (1 to 4,096), each in order.
    ///
    /// A slow key holds up no other, and a key in its backoff uses none of the calls, for as long as
    /// there is room in the queue, which holds `calls` times `capacity` events. Keyless events of one
    /// type are one key.
    #[cfg(feature = "tokio")]
    pub fn concurrency(mut self, calls: usize) -> Self {
        (self.options.concurrency, self.options.own_queue) = (Some(calls), true);
        self
    }

    /// Subscribes a function or closure. For one that is not `Send`, see [`Inbox`](crate::Inbox).
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn subscribe(self, handler: impl Handler<E>) -> Result<Subscription, SubscribeError> {
        let function = queue::typed(move |event: &E, _| CallResult::call(|| handler(event)));
        self.options.subscribe(Form::Fn, function)
    }

    /// Subscribes a closure that changes its own state. It is never called twice at once.
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn subscribe_mut(
        self,
        mut handler: impl HandlerMut<E>,
    ) -> Result<Subscription, SubscribeError> {
        let handler = worker::exclusive(move |event: &E| CallResult::call(|| handler(event)));
        let function = queue::typed(move |event: &E, _| handler(event));
        self.options.subscribe(Form::FnMut, function)
    }

    /// Subscribes a closure to one event, with one attempt, and then cancels.
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn subscribe_once(
        self,
        handler: impl HandlerOnce<E>,
    ) -> Result<Subscription, SubscribeError> {
        let handler = Mutex::new(Some(handler));
        self.attempts(1).start(Form::Fn, |control| {
            move |event: &E, _: Option<&Item>| {
                let Some(handler) = handler.lock().take() else {
                    return CallResult::Skipped;
                };
                control.cancel();
                CallResult::call(|| handler(event))
            }
        })
    }

    /// Subscribes on behalf of `owner` without keeping it alive. The first event after it has gone
    /// is skipped, whatever the filters say, and cancels the subscription.
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn subscribe_weak<T: Send + Sync + ?Sized + 'static, O: Outcome>(
        mut self,
        owner: &Arc<T>,
        handler: impl Fn(&T, &E) -> O + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        let (owner, watched) = (Arc::downgrade(owner), Arc::downgrade(owner));
        self.options.filter = self.options.filter.take().map(|keep| -> Filter {
            Box::new(move |event, item| watched.strong_count() == 0 || keep(event, item))
        });
        self.start(Form::Fn, |control| {
            move |event: &E, _: Option<&Item>| {
                let Some(owner) = owner.upgrade() else {
                    control.cancel();
                    return CallResult::Skipped;
                };
                let result = CallResult::call(|| handler(&owner, event));
                unwind::discard(owner);
                result
            }
        })
    }

    /// Subscribes an async function or closure, which finishes one event before it starts the next.
    ///
    /// It runs on the [`Tokio`](crate::dispatch::Tokio) dispatcher that this builder names, or else on
    /// the current runtime, or else on the bus's dispatcher if that is a `Tokio`.
    ///
    /// # Errors
    /// [`SubscribeError::NoRuntime`] if there is none of those, and see [`SubscriptionBuilder`].
    #[cfg(feature = "tokio")]
    pub fn subscribe_async(
        self,
        handler: impl AsyncHandler<E>,
    ) -> Result<Subscription, SubscribeError> {
        self.start_async(Form::Async, handler)
    }

    /// As [`subscribe_async`](Self::subscribe_async), for a [`Listener`]: an async handler with
    /// `&mut self`. It has a worker of its own, which makes one call at a time.
    ///
    /// # Errors
    /// As `subscribe_async`. It refuses `concurrency`.
    #[cfg(feature = "tokio")]
    pub fn subscribe_listener(
        self,
        listener: impl Listener<E>,
    ) -> Result<Subscription, SubscribeError> {
        self.start_async(Form::Listener, worker::listen(listener))
    }

    /// Makes a [`Receiver`], which has a queue of its own and uses no dispatcher.
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn receiver(self) -> Result<Receiver<E>, SubscribeError> {
        let started = self
            .options
            .start(Form::Receiver, Box::new(|_| Box::new(())))?;
        Ok(Receiver::new(started))
    }

    #[cfg(feature = "tokio")]
    fn start_async(
        self,
        form: Form,
        handler: impl AsyncHandler<E>,
    ) -> Result<Subscription, SubscribeError> {
        let function = queue::typed(move |_: &E, item| match queue::share(item) {
            Ok(event) => CallResult::start(|| handler(event)),
            Err(error) => CallResult::Refused(error),
        });
        self.options.subscribe(form, function)
    }

    /// For a handler that needs its own subscription's control.
    pub(super) fn start<H>(
        self,
        form: Form,
        handler: impl FnOnce(SubscriptionControl) -> H,
    ) -> Result<Subscription, SubscribeError>
    where
        H: Fn(&E, Option<&Item>) -> CallResult + Send + Sync + 'static,
    {
        let function = Box::new(|control| queue::typed(handler(control)));
        Ok(self.options.start(form, function)?.0)
    }
}

impl<E: ?Sized> fmt::Debug for SubscriptionBuilder<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubscriptionBuilder")
            .field("hears", &self.options.identity.hears)
            .finish_non_exhaustive()
    }
}
