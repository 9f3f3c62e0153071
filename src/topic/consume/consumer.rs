//! Describing a subscription or a reader, and starting it.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::control::ConsumerControl;
use super::cursor::TopicCursor;
use super::discovery::TopicDiscovery;
use super::failure::Failures;
use super::pace::Pace;
use super::policy::{Commit, Gap, OnFailure, Policy};
use super::runner::{Call, Commits, Relay, Runner, Settle};
use super::source::Source;
use crate::config;
use crate::dispatch::{Dispatcher, PerHandler, Worker};
use crate::event::Event;
use crate::store::{Record, Result, TopicError};
use crate::topic::broker::state::BrokerState;
use crate::topic::{Broker, Pattern, Reader, Start, Topic, names};
use crate::worker::WorkerStatus;
use crate::worker::{
    self, CallResult, DeadLetter, Handler, HandlerMut, Identity, Retry, Subscriber, Subscription,
    only_async, retry_methods,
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
    commits: Commits,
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
            commits: Commits::default(),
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

    /// What to do after a record's last attempt.
    pub fn on_failure(mut self, on_failure: OnFailure) -> Self {
        self.policy.on_failure = on_failure;
        self.for_handler("on_failure")
    }

    /// Whether a group commits after handling, the default, or before.
    pub fn commit(mut self, commit: Commit) -> Self {
        self.commits.when = commit;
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
        only_async("timeout", self.retry.timeout)?;
        self.launch(move |record: &Record<E>| CallResult::call(|| handler(record)))
    }

    /// As [`subscribe`](Self::subscribe), for a closure that changes its own state.
    ///
    /// # Errors
    /// As for `subscribe`.
    #[track_caller]
    pub fn subscribe_mut(self, mut handler: impl HandlerMut<Record<E>>) -> Result<Subscription> {
        only_async("timeout", self.retry.timeout)?;
        let call = move |record: &Record<E>| CallResult::call(|| handler(record));
        self.launch(worker::exclusive(call))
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
        mut self,
        handler: impl crate::worker::AsyncHandler<Record<E>>,
    ) -> Result<Subscription> {
        let named = self.dispatcher.as_ref().and_then(|d| d.layout().runtime());
        if named.is_none() {
            let runtime = tokio::runtime::Handle::try_current().or(Err(TopicError::NoRuntime))?;
            self = self.dispatcher(crate::dispatch::Tokio::new(runtime));
        }
        self.launch(move |record: &Record<E>| {
            CallResult::start(|| handler(Arc::new(record.clone())))
        })
    }

    /// For a handler that only passes records on to `bus`: nothing is committed until `settle` says so.
    #[track_caller]
    pub(crate) fn subscribe_relay(
        mut self,
        call: impl Call<E>,
        bus: u64,
        settle: Settle,
    ) -> Result<Subscription> {
        only_async("timeout", self.retry.timeout)?;
        self.commits.relay = Some(Relay { bus, settle });
        self.launch(call)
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
    fn launch(self, call: impl Call<E>) -> Result<Subscription> {
        self.check()?;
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
        let subscriber = Subscriber::new(&state.shared, identity, self.retry);
        let dispatcher = self.dispatcher.unwrap_or_else(|| Arc::new(PerHandler));
        let status = WorkerStatus::new();
        let control = ConsumerControl::new(
            subscriber.clone(),
            self.group,
            discovery.as_ref().map(TopicDiscovery::matches),
            status.actor,
            state.consumers_changed.clone(),
            catalog.is_remote(),
            dispatcher.clone(),
        );
        let offloads = catalog.store.is_some() && runs_on_a_runtime(&*dispatcher);
        let failures = Failures::new(
            control.clone(),
            state.clone(),
            self.policy,
            self.commits.when,
            offloads,
        );
        let pace = Pace::new(status.clone());
        let source = Source::new(control.clone(), cursors, discovery);
        let runner = Runner::new(control.clone(), call, failures, self.commits, pace, source);
        let job = Job(Some(runner), state.clone());
        state
            .add(&control)
            .inspect_err(|_| subscriber.aborted.open())?;

        let worker = Worker::new(&subscriber.name, status, &state.threads, job.run());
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

/// Finishes its runner however it ends, since a dispatcher may drop a worker unrun.
struct Job<E: Event, C: Call<E>>(Option<Runner<E, C>>, Arc<BrokerState>);

impl<E: Event, C: Call<E>> Job<E, C> {
    async fn run(mut self) {
        if let Some(runner) = &mut self.0 {
            self.1.shared.run(std::pin::pin!(runner.run(&self.1))).await;
        }
    }
}

impl<E: Event, C: Call<E>> Drop for Job<E, C> {
    fn drop(&mut self) {
        if let Some(runner) = self.0.take() {
            runner.finish(&self.1);
        }
    }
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
