use std::any::{TypeId, type_name};
use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Weak};

use super::config::check_queue;
use super::core::Core;
use super::enrol::Own;
use super::registry::{Listing, Placement};
use super::{Receiver, SubscribeError};
use crate::config::{self, ConfigError};
use crate::dispatch::{Dispatcher, Layout, Shape};
use crate::event::{Event, View};
use crate::queue::{Overflow, Settings};
use crate::runtime::sync::Mutex;
#[cfg(feature = "tokio")]
use crate::worker::AsyncHandler;
use crate::worker::{
    self, Attempt, Callee, Control, Filter, Handler, HandlerMut, HandlerOnce, Identity, Member,
    Outcome, RedeliverError, Retry, Subscriber, Subscription, only_async, retry_methods,
};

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
    core: Arc<Core>,
    identity: Identity,
    retry: Retry,
    dispatcher: Option<Arc<dyn Dispatcher>>,
    queue: Settings,
    apart: bool,
    priority: i32,
    concurrency: Option<usize>,
    filter: Option<Filter<E>>,
    tag: Option<u64>,
}

/// How a subscriber takes its events.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Fn,
    FnMut,
    Async,
    Receiver,
}

impl<E: Event + ?Sized> SubscriptionBuilder<E> {
    #[track_caller]
    pub(super) fn new(core: &Arc<Core>) -> Self {
        Self {
            core: core.clone(),
            identity: Identity {
                name: None,
                hears: type_name::<E>().into(),
                site: Location::caller(),
            },
            retry: core.config.retry(),
            dispatcher: None,
            queue: core.config.queue(),
            apart: false,
            priority: 0,
            concurrency: None,
            filter: None,
            tag: None,
        }
    }

    /// Skips the events that are relayed to all but this tag.
    pub(crate) fn tag(mut self, tag: u64) -> Self {
        self.tag = Some(tag);
        self
    }

    /// Names the subscriber in logs, dead letters and metrics, in 1 to 4,096 bytes.
    ///
    /// The default is the file and line that subscribed.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.identity.name = Some(name.into());
        self
    }

    retry_methods!(|builder, _| builder);

    /// Runs this handler on another dispatcher than the bus's.
    ///
    /// Subscriptions that are given clones of one built-in dispatcher, or of one `Arc`, share its queues.
    pub fn dispatcher(mut self, dispatcher: impl Dispatcher) -> Self {
        self.dispatcher = Some(Arc::new(dispatcher));
        self
    }

    /// Gives it queues of its own, of this size. An inline handler has no queue.
    pub fn capacity(mut self, capacity: usize) -> Self {
        (self.queue.capacity, self.apart) = (capacity, true);
        self
    }

    /// Gives it queues of its own, with this policy. An inline handler has no queue.
    pub fn overflow(mut self, overflow: Overflow) -> Self {
        (self.queue.overflow, self.apart) = (overflow, true);
        self
    }

    /// Among handlers that share a thread, inline or on a shard, the highest runs first. Default: 0.
    pub fn priority(mut self, priority: i32) -> Self {
        self.priority = priority;
        self
    }

    /// Skips the events that `keep` turns down. With several filters, all must keep an event.
    ///
    /// A filter runs where the handler would, so a skipped event still passes through the queue.
    pub fn filter(mut self, keep: impl Fn(&E) -> bool + Send + Sync + 'static) -> Self {
        self.filter = Some(match self.filter.take() {
            Some(earlier) => Box::new(move |event| earlier(event) && keep(event)),
            None => Box::new(keep),
        });
        self
    }

    /// Lets an async handler work on up to `calls` events at a time (1 to 4,096), in order for each key.
    ///
    /// Keys are spread over that many queues of its own. Keyless events of one type share one.
    #[cfg(feature = "tokio")]
    pub fn concurrency(mut self, calls: usize) -> Self {
        (self.concurrency, self.apart) = (Some(calls), true);
        self
    }

    /// Subscribes a function or closure.
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn subscribe(self, handler: impl Handler<E>) -> Result<Subscription, SubscribeError> {
        self.finish(Form::Fn, |_| {
            move |event: &E, _: &View<'_>| Attempt::call(|| handler(event))
        })
    }

    /// Subscribes a closure that changes its own state. It is never called twice at once.
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn subscribe_mut(
        self,
        mut handler: impl HandlerMut<E>,
    ) -> Result<Subscription, SubscribeError> {
        let handler = worker::exclusive(move |event: &E| Attempt::call(|| handler(event)));
        self.finish(Form::FnMut, |_| {
            move |event: &E, _: &View<'_>| handler(event)
        })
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
        self.attempts(1).finish(Form::Fn, |own| {
            move |event: &E, _: &View<'_>| {
                let Some(handler) = handler.lock().take() else {
                    return Attempt::Skipped;
                };
                own.cancel();
                Attempt::call(|| handler(event))
            }
        })
    }

    /// Subscribes on behalf of `owner` without keeping it alive. The first event after it has gone
    /// is skipped, and cancels the subscription.
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn subscribe_weak<T: Send + Sync + ?Sized + 'static, O: Outcome>(
        self,
        owner: &Arc<T>,
        handler: impl Fn(&T, &E) -> O + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        let owner = Arc::downgrade(owner);
        self.finish(Form::Fn, |own| {
            move |event: &E, _: &View<'_>| {
                let Some(owner) = owner.upgrade() else {
                    own.cancel();
                    return Attempt::Skipped;
                };
                let attempt = Attempt::call(|| handler(&owner, event));
                crate::runtime::unwind::discard(owner);
                attempt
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
        mut self,
        handler: impl AsyncHandler<E>,
    ) -> Result<Subscription, SubscribeError> {
        use crate::dispatch::Tokio;

        let runtime_of = |dispatcher: &dyn Dispatcher| dispatcher.layout().runtime();
        if self.dispatcher.as_deref().and_then(runtime_of).is_none() {
            let of_bus = runtime_of(&*self.core.dispatcher);
            self.dispatcher = match tokio::runtime::Handle::try_current() {
                Ok(current) if of_bus != Some(current.id()) => Some(Arc::new(Tokio::new(current))),
                _ => of_bus.map(|_| None).ok_or(SubscribeError::NoRuntime)?,
            };
        }
        self.finish(Form::Async, |_| {
            move |_: &E, view: &View<'_>| match worker::share(view) {
                Ok(event) => Attempt::start(|| handler(event)),
                Err(error) => Attempt::Refused(error),
            }
        })
    }

    /// Makes a [`Receiver`], which has a queue of its own and uses no dispatcher.
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn receiver(self) -> Result<Receiver<E>, SubscribeError> {
        let (member, listing, subscription) =
            self.register(Form::Receiver, |_| |_: &E, _: &View<'_>| Attempt::Done)?;
        Ok(Receiver::new(Some((member, listing)), subscription))
    }

    fn finish<H>(
        self,
        form: Form,
        handler: impl FnOnce(Own) -> H,
    ) -> Result<Subscription, SubscribeError>
    where
        H: Fn(&E, &View<'_>) -> Attempt + Send + Sync + 'static,
    {
        self.register(form, handler)
            .map(|(_, _, subscription)| subscription)
    }

    fn register<H>(
        self,
        form: Form,
        handler: impl FnOnce(Own) -> H,
    ) -> Result<(Member, Arc<Listing>, Subscription), SubscribeError>
    where
        H: Fn(&E, &View<'_>) -> Attempt + Send + Sync + 'static,
    {
        let placement = self.placement(form)?;
        let Self {
            core,
            identity,
            retry,
            filter,
            tag,
            ..
        } = self;
        let subscriber = Subscriber::new(&core.shared, identity, retry);
        let own = Own {
            core: Arc::downgrade(&core),
            id: subscriber.id,
        };
        let (resender, releaser) = (own.clone(), own.clone());
        let member = Callee::member(
            subscriber.clone(),
            matches!(form, Form::Async | Form::Receiver),
            tag,
            filter,
            handler(own.clone()),
            move |parcel| {
                resender
                    .core
                    .upgrade()
                    .ok_or(RedeliverError::Closed)?
                    .redeliver(resender.id, parcel)
            },
            move || {
                releaser
                    .core
                    .upgrade()
                    .iter()
                    .for_each(|core| core.registry.release(releaser.id))
            },
        );
        let listing = core.enrol(&member, &placement, &own)?;
        Ok((
            member,
            listing,
            Subscription::new(subscriber, Arc::new(own)),
        ))
    }

    fn placement(&self, form: Form) -> Result<Placement, ConfigError> {
        self.retry.validate()?;
        self.identity
            .name
            .as_deref()
            .map_or(Ok(()), config::check_name)?;
        if form != Form::Async {
            only_async("timeout", self.retry.timeout)?;
            only_async("concurrency", self.concurrency)?;
        }
        let dispatcher = self.dispatcher.as_ref().unwrap_or(&self.core.dispatcher);
        let mut layout = match (form, &self.dispatcher) {
            (Form::Receiver, _) => Layout::per_handler(),
            // Asked through its `Arc`, the bus's dispatcher is known again by its address.
            (_, None) => dispatcher.layout(),
            (_, Some(own)) => (**own).layout(),
        };
        if let Some(calls) = self.concurrency {
            config::check("concurrency", calls, 1, Layout::MAX_WORKERS)?;
            layout.shape = Shape::Sharded(calls);
        }
        check_queue(self.queue.capacity, layout.shape)?;
        let mut queue = self.queue;
        if queue.overflow == Overflow::CallerRuns && form != Form::Fn {
            queue.overflow = Overflow::Block;
        }
        let dispatcher = (form != Form::Receiver).then(|| dispatcher.clone());
        Ok(Placement {
            hears: TypeId::of::<E>(),
            priority: self.priority,
            dispatcher,
            layout,
            queue,
            apart: self.apart,
        })
    }

    /// For the calls that cannot return an error: on a closed bus, what `already_ended` makes.
    #[track_caller]
    pub(super) fn or_ended<T>(
        self,
        subscribe: impl FnOnce(Self) -> Result<T, SubscribeError>,
        already_ended: impl FnOnce(Subscription) -> T,
    ) -> T {
        let (core, site) = (self.core.clone(), self.identity.site);
        match subscribe(self) {
            Ok(subscribed) => subscribed,
            Err(SubscribeError::Closed) => {
                let identity = Identity {
                    name: None,
                    hears: type_name::<E>().into(),
                    site,
                };
                let subscriber = Subscriber::new(&core.shared, identity, core.config.retry());
                subscriber.released.open();
                already_ended(Subscription::new(
                    subscriber,
                    Arc::new(Own {
                        core: Weak::new(),
                        id: 0,
                    }),
                ))
            }
            Err(error) => panic!("{error}"),
        }
    }
}

impl<E: ?Sized> fmt::Debug for SubscriptionBuilder<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubscriptionBuilder")
            .field("hears", &self.identity.hears)
            .finish_non_exhaustive()
    }
}
