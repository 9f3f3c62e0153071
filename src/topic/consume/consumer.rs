//! Describing a subscription or a reader, and starting it.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::control::ConsumerControl;
use super::cursor::TopicCursor;
use super::cursors::Cursors;
use super::discovery::TopicDiscovery;
use super::failure::{Failures, is_shutdown};
use super::job::{Call, Callee};
use super::policy::{Commit, Gap, OnFailure, Policy};
use super::relay::{ReceiptSlot, Relay};
use super::runner::Runner;
use crate::bus::WeakBus;
use crate::config;
use crate::dispatch::{Dispatcher, PerHandler, Worker};
use crate::event::Event;
use crate::store::{Record, Result, TopicError};
use crate::topic::{Broker, Pattern, Reader, Start, Topic, names};
use crate::worker::WorkerStatus;
use crate::worker::{
    self, Batches, CallResult, DeadLetter, Draw, Handler, HandlerMut, Identity, Outcome, Retry,
    Subscriber, Subscription, only_async, retry_methods,
};

impl<E: Event> Topic<E> {
    /// Calls `handler`, on a thread of its own, with every record published from now on.
    ///
    /// # Errors
    /// As for [`Consumer::subscribe`].
    #[track_caller]
    pub fn subscribe(&self, handler: impl Handler<Record<E>>) -> Result<Subscription> {
        self.consumer().subscribe(handler)
    }

    /// Describes a subscription or a reader: its group, start, retries and dispatcher.
    pub fn consumer(&self) -> Consumer<E> {
        Consumer::new(self.clone(), |topic| Subject::Topic(topic))
    }
}

impl<E: Event> Pattern<E> {
    /// Calls `handler`, on a thread of its own, with every record published from now on.
    ///
    /// # Errors
    /// A malformed pattern, a missing codec, or as for [`Consumer::subscribe`].
    #[track_caller]
    pub fn subscribe(self, handler: impl Handler<Record<E>>) -> Result<Subscription> {
        self.consumer().subscribe(handler)
    }

    /// Describes a subscription. Its start applies to the topics that exist when it subscribes, and
    /// for a group [`Start::Latest`] applies only the first time.
    pub fn consumer(self) -> Consumer<E, Self> {
        Consumer::new(self, |pattern| Subject::Pattern(pattern))
    }
}

/// Describes a subscription to a [`Topic`] or a [`Pattern`], or a [`Reader`] of a topic.
///
/// By default a record gets 3 attempts with no wait between them, and a backoff grows to 30 s at most.
///
/// ```
/// use std::time::Duration;
/// use typebus::{Broker, Start};
///
/// let broker = Broker::in_memory();
/// let orders = broker.topic::<String>("orders").partitions(4).create()?;
/// orders.publish("two apples".to_owned())?;
///
/// let billing = orders.consumer().group("billing").start(Start::Earliest).attempts(5);
/// let _billing = billing.subscribe(|order| println!("{}: {}", order.position(), order.event()))?;
/// broker.shutdown(Duration::from_secs(10))?;
/// # anyhow::Ok(())
/// ```
#[must_use = "call `subscribe` or `reader`"]
pub struct Consumer<E, S = Topic<E>> {
    source: S,
    view: fn(&S) -> Subject<'_, E>,
    name: Option<String>,
    group: Option<String>,
    start: Start,
    retry: Retry,
    commit: Commit,
    concurrency: Option<usize>,
    policy: Policy,
    dispatcher: Option<Arc<dyn Dispatcher>>,
    /// An option that has been set, and that a reader would ignore.
    handler_option: Option<&'static str>,
}

enum Subject<'a, E> {
    Topic(&'a Topic<E>),
    Pattern(&'a Pattern<E>),
}

impl<E: Event> Consumer<E> {
    /// Starts reading. Only `group` and `start` apply to a reader.
    ///
    /// # Errors
    /// An option that only a handler can use, an invalid group name or start, a deleted topic, a
    /// broker that is shut down, or a failure of the store.
    #[track_caller]
    pub fn reader(self) -> Result<Reader<E>> {
        if let Some(key) = self.handler_option {
            let problem = "it applies only to a handler, and a reader has none";
            return Err(TopicError::invalid(key, problem));
        }
        self.check()?;
        Reader::new(self.source, self.group, self.start)
    }
}

impl<E: Event, S> Consumer<E, S> {
    fn new(source: S, view: fn(&S) -> Subject<'_, E>) -> Self {
        Self {
            source,
            view,
            name: None,
            group: None,
            start: Start::default(),
            retry: Retry::new(3),
            commit: Commit::default(),
            concurrency: None,
            policy: Policy::default(),
            dispatcher: None,
            handler_option: None,
        }
    }

    fn for_handler(mut self, option: &'static str) -> Self {
        self.handler_option = Some(option);
        self
    }

    /// Joins this group, whose members share the partitions and whose offsets the store keeps.
    pub fn group(mut self, group: impl Into<String>) -> Self {
        self.group = Some(group.into());
        self
    }

    /// Where to start, unless the group has a commit. The default is [`Start::Latest`].
    pub fn start(mut self, start: Start) -> Self {
        self.start = start;
        self
    }

    /// The name in logs, metrics and dead letters. The default is the group's, or else the place in
    /// the source that subscribed.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self.for_handler("name")
    }

    retry_methods!(retry, Self::for_handler);

    /// Lets an async handler work on up to `calls` records at a time (1 to 4,096), also within one
    /// partition. Records with one key stay in order, and so do a partition's records with none.
    ///
    /// A key in its backoff takes no place. The commit is the oldest unfinished record, and the
    /// subscription reads at most 64 times `calls` records ahead of its commits, or 2,048 if that is
    /// more. Those that it has handled repeat if a partition moves, or the subscription ends, first.
    #[cfg(feature = "tokio")]
    pub fn concurrency(mut self, calls: usize) -> Self {
        self.concurrency = Some(calls);
        self.for_handler("concurrency")
    }

    /// What to do after a record's last attempt.
    pub fn on_failure(mut self, on_failure: OnFailure) -> Self {
        self.policy.on_failure = on_failure;
        self.for_handler("on_failure")
    }

    /// Whether a group commits after handling, the default, or before.
    pub fn commit(mut self, commit: Commit) -> Self {
        self.commit = commit;
        self.for_handler("commit")
    }

    /// Calls `hook` with each of this subscription's dead letters, and with whatever ends or delays
    /// it, before the broker's own hook.
    pub fn on_error(mut self, hook: impl Fn(&DeadLetter) + Send + Sync + 'static) -> Self {
        self.policy.on_error = Some(Box::new(hook));
        self.for_handler("on_error")
    }

    /// Calls `hook` when retention has overtaken this subscription.
    pub fn on_gap(mut self, hook: impl Fn(&Gap<'_>) + Send + Sync + 'static) -> Self {
        self.policy.on_gap = Some(Box::new(hook));
        self.for_handler("on_gap")
    }

    /// Runs the handler on this dispatcher, such as a shared [`Pool`](crate::dispatch::Pool), rather
    /// than on a thread of its own. A subscription is one worker whatever the dispatcher's layout.
    pub fn dispatcher(mut self, dispatcher: impl Dispatcher) -> Self {
        self.dispatcher = Some(Arc::new(dispatcher));
        self.for_handler("dispatcher")
    }

    /// Calls `handler` with each record, one at a time, and in order within a partition.
    ///
    /// # Errors
    /// An invalid setting, a deleted topic, a broker that is shut down, a dead-letter topic whose
    /// name is too long or taken, no thread to be had, or a failure of the store.
    #[track_caller]
    pub fn subscribe(self, handler: impl Handler<Record<E>>) -> Result<Subscription> {
        self.refuse_async_options()?;
        let call = move |records: &[Record<E>]| CallResult::call(|| handler(&records[0]));
        self.launch(call, Draw::OneByOne, None)
    }

    /// As [`subscribe`](Self::subscribe), for a closure that changes its own state.
    ///
    /// # Errors
    /// As for `subscribe`.
    #[track_caller]
    pub fn subscribe_mut(self, mut handler: impl HandlerMut<Record<E>>) -> Result<Subscription> {
        self.refuse_async_options()?;
        let call = move |records: &[Record<E>]| CallResult::call(|| handler(&records[0]));
        self.launch(worker::exclusive(call), Draw::OneByOne, None)
    }

    /// Calls `handler` with batches of up to `size` records (1 to 1,048,576), in order within a partition.
    ///
    /// A batch takes all that is waiting. It goes when it is full, or `linger` (up to a year) after its
    /// first record, or at once on a flush, a cancel or a shutdown. It is retried whole, and after the
    /// last attempt each of its records is a dead letter.
    ///
    /// # Errors
    /// As for [`subscribe`](Self::subscribe).
    #[track_caller]
    pub fn subscribe_batch<O: Outcome>(
        self,
        size: usize,
        linger: Duration,
        mut handler: impl FnMut(&[Record<E>]) -> O + Send + 'static,
    ) -> Result<Subscription> {
        self.refuse_async_options()?;
        let call = move |records: &[Record<E>]| CallResult::call(|| handler(records));
        self.launch(worker::exclusive(call), batches(size, linger)?, None)
    }

    /// As [`subscribe`](Self::subscribe), awaiting each call. It runs on the
    /// [`Tokio`](crate::dispatch::Tokio) dispatcher that this consumer names, or else on the current
    /// runtime. Reads, commits and dead letters go to the runtime's blocking pool.
    ///
    /// # Errors
    /// [`TopicError::NoRuntime`] if there is neither, or as for `subscribe`.
    #[cfg(feature = "tokio")]
    #[track_caller]
    pub fn subscribe_async(
        self,
        handler: impl crate::worker::AsyncHandler<Record<E>>,
    ) -> Result<Subscription> {
        let draw = self.concurrent_draw(false)?.unwrap_or_default();
        let call = move |records: &[Record<E>]| {
            CallResult::start(|| handler(Arc::new(records[0].clone())))
        };
        self.on_a_runtime()?.launch(call, draw, None)
    }

    /// As [`subscribe_batch`](Self::subscribe_batch), for an async handler, which runs where
    /// [`subscribe_async`](Self::subscribe_async) says.
    ///
    /// # Errors
    /// As for `subscribe_async`. It refuses `concurrency`.
    #[cfg(feature = "tokio")]
    #[track_caller]
    pub fn subscribe_batch_async<F: Future<Output: Outcome> + Send + 'static>(
        self,
        size: usize,
        linger: Duration,
        handler: impl Fn(Vec<Record<E>>) -> F + Send + Sync + 'static,
    ) -> Result<Subscription> {
        self.concurrent_draw(true)?;
        let draw = batches(size, linger)?;
        let call = move |records: &[Record<E>]| CallResult::start(|| handler(records.to_vec()));
        self.on_a_runtime()?.launch(call, draw, None)
    }

    /// As [`subscribe_async`](Self::subscribe_async), for a handler with state of its own.
    ///
    /// # Errors
    /// As for `subscribe_async`. It refuses `concurrency`.
    #[cfg(feature = "tokio")]
    #[track_caller]
    pub fn subscribe_listener(
        self,
        listener: impl crate::worker::Listener<Record<E>>,
    ) -> Result<Subscription> {
        self.concurrent_draw(true)?;
        self.subscribe_async(worker::listen(listener))
    }

    /// For a `call` that only publishes a record on `bus`, and leaves the receipt in `slot`.
    #[track_caller]
    pub(crate) fn subscribe_relay(
        self,
        call: impl Call<E>,
        bus: WeakBus,
        slot: ReceiptSlot,
    ) -> Result<Subscription> {
        self.refuse_async_options()?;
        self.launch(call, Draw::OneByOne, Some((bus, slot)))
    }

    fn refuse_async_options(&self) -> Result<()> {
        only_async("timeout", self.retry.timeout)?;
        Ok(only_async("concurrency", self.concurrency)?)
    }

    /// `None` without `concurrency`. A handler that `is_serial` takes batches or has `&mut self`.
    #[cfg(feature = "tokio")]
    fn concurrent_draw(&self, is_serial: bool) -> Result<Option<Draw>> {
        let Some(calls) = self.concurrency else {
            return Ok(None);
        };
        worker::Concurrency::check(calls, is_serial)?;
        if self.commit == Commit::BeforeHandling {
            let problem =
                "`Commit::BeforeHandling` would commit past the records that wait for their key";
            return Err(TopicError::invalid("concurrency", problem));
        }
        Ok(Some(Draw::ByKey(worker::Concurrency {
            calls,
            jobs: super::runner::read_ahead(calls),
            subscriber: 0,
        })))
    }

    /// For an async handler: gives it the broker's clock, and the current runtime unless it names one.
    #[cfg(feature = "tokio")]
    fn on_a_runtime(mut self) -> Result<Self> {
        self.retry.clock = self.broker().catalog().state.clock;
        if self.dispatcher.as_deref().is_some_and(runs_on_a_runtime) {
            return Ok(self);
        }
        let runtime = tokio::runtime::Handle::try_current().or(Err(TopicError::NoRuntime))?;
        Ok(self.dispatcher(crate::dispatch::Tokio::new(runtime)))
    }

    pub(crate) fn broker(&self) -> &Broker {
        match (self.view)(&self.source) {
            Subject::Topic(topic) => &topic.broker,
            Subject::Pattern(pattern) => &pattern.broker,
        }
    }

    fn check(&self) -> Result<()> {
        self.group.as_deref().map_or(Ok(()), names::check)?;
        self.name.as_deref().map_or(Ok(()), config::check_name)?;
        self.retry.validate()?;
        self.broker().catalog().state.check_open()
    }

    #[track_caller]
    fn launch(
        mut self,
        call: impl Call<E>,
        mut draw: Draw,
        feed: Option<(WeakBus, ReceiptSlot)>,
    ) -> Result<Subscription> {
        self.check()?;
        let clock = self.retry.clock;
        if let Draw::Batches(batches) = &mut draw {
            batches.clock = clock;
        }
        let catalog = self.broker().catalog().clone();
        let (state, group) = (&catalog.state, self.group.as_deref());
        // It may take partitions from members that a flush under way is waiting for.
        let _joining = group.map(|_| state.follow_ups.begin(1));
        let (hears, discovery, cursors) = match (self.view)(&self.source) {
            Subject::Topic(topic) => {
                let cursor = TopicCursor::open(&catalog, &topic.log, group, self.start)?;
                (topic.name(), None, vec![cursor])
            }
            Subject::Pattern(pattern) => {
                let (discovery, cursors) = TopicDiscovery::open(pattern, group, self.start)?;
                (&*pattern.pattern, Some(discovery), cursors)
            }
        };

        let identity = Identity {
            name: self.name.or_else(|| self.group.clone()),
            hears: hears.to_owned().into(),
            site: Location::caller(),
        };
        // What has been shut down stays so.
        let retry_if = self.retry.take_retry_if();
        self.retry.set_retry_if(Arc::new(move |error| {
            !is_shutdown(error) && retry_if.as_ref().is_none_or(|allows| allows(error))
        }));
        let subscriber = Subscriber::new(&state.shared, identity, self.retry);
        let dispatcher = self.dispatcher.unwrap_or_else(|| Arc::new(PerHandler));
        let status = WorkerStatus::new();
        let control = ConsumerControl::new(
            subscriber.clone(),
            self.group,
            discovery.as_ref().map(TopicDiscovery::matches),
            status.actor,
            feed.as_ref().map(|(bus, _)| bus.core().shared.id),
            &catalog,
            dispatcher.clone(),
        );
        let offloads = catalog.store.is_some() && runs_on_a_runtime(&*dispatcher);
        let failures = Failures::new(
            control.clone(),
            state.clone(),
            self.policy,
            self.commit,
            offloads,
        );
        let commits_first = self.commit == Commit::BeforeHandling;
        let callee = Callee::new(control.clone(), call, failures, commits_first);
        let cursors = Cursors::new(control.clone(), cursors, discovery);
        let relay = feed.map(|(bus, slot)| Relay::new(bus, slot));
        let runner = Runner::new(callee, status.clone(), cursors, &draw, clock, relay);
        state
            .add(&control)
            .inspect_err(|_| subscriber.aborted.open())?;

        let work = worker::run(runner, draw, state.shared.clone(), status.clone());
        let worker = Worker::new(&subscriber.name, status, &state.threads, work);
        dispatcher.start(worker).map_err(TopicError::other)?;
        Ok(Subscription::new(subscriber, control))
    }
}

/// Whether other tasks share the dispatcher's threads, so that a call to the store must not block one.
fn runs_on_a_runtime(_dispatcher: &dyn Dispatcher) -> bool {
    #[cfg(feature = "tokio")]
    return _dispatcher.layout().runtime().is_some();
    #[cfg(not(feature = "tokio"))]
    false
}

fn batches(size: usize, linger: Duration) -> Result<Draw> {
    let batches = Batches::new(size, linger);
    batches.check()?;
    Ok(Draw::Batches(batches))
}

impl<E, S: fmt::Debug> fmt::Debug for Consumer<E, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("source", &self.source)
            .field("group", &self.group)
            .field("start", &self.start)
            .finish_non_exhaustive()
    }
}
