//! What becomes of a record that a subscription cannot handle, and how the operator is told.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::anyhow;

use super::control::ConsumerControl;
use super::dead_letters::DeadLetterTopic;
use super::policy::{Commit, Gap, OnFailure, Policy};
use crate::bus::PublishErrorKind;
use crate::event::Event;
use crate::runtime::sync::Mutex;
use crate::runtime::time::Instant;
use crate::runtime::{unwind, wait};
use crate::store::{Record, Result, TopicError, Undecodable};
use crate::topic::broker::state::BrokerState;
use crate::topic::broker::unfinished::Fails;
use crate::topic::offload::Offloaded;
use crate::worker::Cause;
use crate::worker::{
    Count, DeadLetter, Ending, ErrorHook, RedeliverError, Subscriber, Undelivered,
};

/// The most dead letters that may wait to be redelivered to one subscription.
const MAX_REDELIVERIES: usize = 65_536;

/// A failure of the store is reported as a dead letter with this as its event.
impl Event for TopicError {}

/// Dead letters on their way back, each with what led to that. `None` once the runner has ended.
type Redeliveries<E> = Mutex<Option<VecDeque<(Record<E>, Cause)>>>;

/// A handler's error that is no fault of the record: the subscription ends there, and fails no flush.
#[derive(Debug)]
pub(crate) struct Halt;

impl std::fmt::Display for Halt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("its bus has been shut down")
    }
}

impl std::error::Error for Halt {}

pub(crate) struct Failures<E> {
    control: Arc<ConsumerControl>,
    redeliveries: Arc<Redeliveries<E>>,
    policy: Policy,
    pub(super) broker: Arc<BrokerState>,
    /// Whether the group gets a record again if the subscription ends at it.
    can_leave_record: bool,
    /// Whether calls to the store must be kept off the subscription's thread.
    offloads: bool,
}

/// What the runner does after a record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// It may be committed.
    Continue,
    /// The subscription ends, and the record stays uncommitted.
    End,
}

impl<E: Event> Failures<E> {
    pub(crate) fn new(
        control: Arc<ConsumerControl>,
        broker: Arc<BrokerState>,
        policy: Policy,
        commit: Commit,
        offloads: bool,
    ) -> Self {
        Self {
            can_leave_record: control.group.is_some() && commit == Commit::AfterHandling,
            control,
            redeliveries: Arc::new(Mutex::new(Some(VecDeque::new()))),
            policy,
            broker,
            offloads,
        }
    }

    /// What [`Offloaded::call`] takes.
    pub(crate) fn blocking(&self) -> Option<&BrokerState> {
        self.offloads.then_some(&self.broker)
    }

    pub(crate) async fn failed(
        &self,
        record: &Record<E>,
        letters: Option<&Arc<DeadLetterTopic<E>>>,
        error: Arc<anyhow::Error>,
        attempts: u32,
    ) -> Flow {
        if error.is::<Halt>() {
            self.notify("a subscription ended", TopicError::other(Halt));
            return Flow::End;
        }
        let why = unwind::catch(|| format!("{error:#}")).unwrap_or_default();
        if self.can_leave_record && unwind::catch(|| is_shutdown(&error)).unwrap_or(false) {
            let (topic, at) = (record.topic(), record.position());
            let reason = format!("the record at {at} of {topic:?} stays for the group: {why}");
            self.ended_early(TopicError::other(reason));
            return Flow::End;
        }
        let letter = record.clone();
        let append = move |topic: &DeadLetterTopic<E>| topic.append(&letter, attempts, &why);
        let flow = self.store(letters, append).await;
        self.report(self.keep(record), error, attempts);
        flow
    }

    /// Ends a delivery that has not failed.
    pub(super) fn end(&self, record: &Record<E>, ending: Ending) {
        let subscriber = &self.control.subscriber;
        subscriber.end(ending, None, || self.keep(record));
    }

    fn keep(&self, record: &Record<E>) -> FailedRecord<E> {
        FailedRecord {
            record: record.clone(),
            redeliveries: Arc::downgrade(&self.redeliveries),
            control: Arc::downgrade(&self.control),
        }
    }

    pub(crate) async fn undecodable(
        &self,
        bad: Arc<Undecodable>,
        topic: &str,
        letters: Option<&Arc<DeadLetterTopic<E>>>,
    ) -> Flow {
        let letter = bad.clone();
        let append = move |topic: &DeadLetterTopic<E>| topic.append_undecodable(&letter);
        let flow = self.store(letters, append).await;
        let hook = self.policy.on_error.as_ref();
        report_undecodable(&self.control.subscriber, hook, topic, &bad);
        flow
    }

    /// A failure of the store that lasts. The subscription reads no more of the topic.
    pub(crate) fn store_failed(&self, error: TopicError, is_whole_subscription: bool) {
        let (subscriber, text) = (&self.control.subscriber.name, error.to_string());
        tracing::warn!(target: "typebus", ?subscriber, error = ?text, "a subscription stopped reading a topic");
        let group = self.control.group_id().filter(|_| is_whole_subscription);
        let unfinished = &self.broker.unfinished;
        unfinished.add(group, Fails::FlushAndShutdown, error.clone());
        self.report(NotRedeliverable(error.clone()), anyhow!(error), 0);
    }

    /// The subscription's last commit failed, so the group will get those records again.
    pub(crate) fn commit_failed(&self, error: TopicError, is_awaited: bool) {
        // A store that is only unavailable goes on trying by itself.
        if is_awaited || !matches!(error, TopicError::Unavailable { .. }) {
            let unfinished = &self.broker.unfinished;
            unfinished.add(None, Fails::FlushAndShutdown, error.clone());
        }
        self.report(NotRedeliverable(error.clone()), anyhow!(error), 0);
    }

    /// The subscription ends with a backlog, through no fault of a record or of the store.
    pub(crate) fn ended_early(&self, reason: TopicError) {
        let group = self.control.group_id();
        self.broker
            .unfinished
            .add(group, Fails::Flush, reason.clone());
        self.notify("a subscription ended", reason);
    }

    /// A warning and a call of the error hooks, for something that is no failed delivery.
    pub(crate) fn notify(&self, what: &'static str, error: TopicError) {
        let own = &self.control.subscriber;
        let (subscriber, text) = (&own.name, error.to_string());
        tracing::warn!(target: "typebus", ?subscriber, error = ?text, "{what}");
        let event = NotRedeliverable(error.clone());
        own.notify(
            self.policy.on_error.as_ref(),
            event,
            anyhow!(error).context(what),
        );
    }

    pub(crate) fn gap(&self, gap: &Gap<'_>) {
        let (
            Gap {
                topic,
                partition,
                missed,
            },
            subscriber,
        ) = (gap, &self.control.subscriber);
        subscriber.count(Count::Dropped, missed.end - missed.start);
        let subscriber = &subscriber.name;
        tracing::warn!(target: "typebus", ?subscriber, topic, partition, ?missed, "retention overtook a subscriber");
        if let Some(hook) = &self.policy.on_gap {
            unwind::contain("the gap hook", || hook(gap));
        }
    }

    pub(crate) fn next_redelivery(&self) -> Option<(Record<E>, Cause)> {
        self.redeliveries.lock().as_mut()?.pop_front()
    }

    pub(super) fn has_redeliveries(&self) -> bool {
        let waiting = self.redeliveries.lock();
        waiting.as_ref().is_some_and(|waiting| !waiting.is_empty())
    }

    /// Refuses further redeliveries, and counts those that were waiting as dropped.
    pub(crate) fn close(&self) {
        let (waiting, subscriber) = (self.redeliveries.lock().take(), &self.control.subscriber);
        subscriber.count(Count::Dropped, waiting.iter().flatten().count() as u64);
        subscriber.shared.discard(waiting);
    }

    /// Appends to the dead-letter topic, for as long as it takes unless the subscription ends.
    async fn store(
        &self,
        letters: Option<&Arc<DeadLetterTopic<E>>>,
        append: impl Fn(&DeadLetterTopic<E>) -> Result<()> + Clone + Send + 'static,
    ) -> Flow {
        if self.policy.on_failure == OnFailure::Stop {
            let subscriber = &self.control.subscriber.name;
            tracing::warn!(target: "typebus", ?subscriber, "a subscription ended at a record that failed");
            return Flow::End;
        }
        let mut backoff = StoreBackoff::default();
        while let Some(topic) = letters {
            let (mut topic, append) = (Offloaded::new(topic.clone()), append.clone());
            let Err(error) = topic
                .call(self.blocking(), move |topic| append(topic))
                .await
            else {
                break;
            };
            if self.control.is_cancelled() {
                self.notify(
                    "a subscription ended at a dead letter that it could not write",
                    error,
                );
                return Flow::End;
            }
            if backoff.is_news() {
                self.notify("could not write a dead letter; trying again", error);
            }
            backoff.pause(&self.control).await;
        }
        Flow::Continue
    }

    fn report(&self, event: impl Undelivered, error: impl Into<Arc<anyhow::Error>>, attempts: u32) {
        let hook = self.policy.on_error.as_ref();
        self.control
            .subscriber
            .fail_with(hook, event, error, attempts);
    }
}

/// Counts a record that does not decode as a failure of `subscriber`.
pub(crate) fn report_undecodable(
    subscriber: &Subscriber,
    hook: Option<&ErrorHook>,
    topic: &str,
    bad: &Undecodable,
) {
    let (position, reason) = (bad.position, bad.reason.clone());
    let error = TopicError::Decode { position, reason };
    let text = format!("in topic {topic:?}, {error}");
    let value = NotRedeliverable(bad.value.clone().unwrap_or_default());
    subscriber.fail_with(hook, value, anyhow!(error).context(text), 0);
}

/// Whether a handler failed because a bus or a broker that it publishes to has been shut down.
pub(super) fn is_shutdown(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        cause.is::<Halt>()
            || matches!(cause.downcast_ref(), Some(PublishErrorKind::Closed))
            || matches!(cause.downcast_ref(), Some(TopicError::Closed))
    })
}

/// Waits out a store that keeps failing, a little longer each time.
#[derive(Default)]
pub(crate) struct StoreBackoff {
    failures: u32,
    last: Option<Instant>,
}

impl StoreBackoff {
    /// After this long with no failure, the next begins a new series.
    const QUIET: Duration = Duration::from_secs(5);
    /// About 40 s at the longest pause.
    const FAILURES_PER_REPORT: u32 = 32;

    /// Counts a failure, and says whether to report it: the first, and then at intervals.
    pub(crate) fn is_news(&mut self) -> bool {
        let before = self.last.replace(Instant::now());
        if before.is_some_and(|before| before.elapsed() > Self::QUIET) {
            self.failures = 0;
        }
        self.failures = self.failures.wrapping_add(1);
        self.failures % Self::FAILURES_PER_REPORT == 1
    }

    pub(crate) fn pause(
        &self,
        control: &ConsumerControl,
    ) -> impl Future<Output: Send> + Send + use<> {
        let pause = Duration::from_millis(5 << self.failures.min(8));
        wait::until(
            wait::deadline(pause),
            wait::Listener::new(control.changed.clone()),
        )
    }
}

struct FailedRecord<E> {
    record: Record<E>,
    redeliveries: Weak<Redeliveries<E>>,
    control: Weak<ConsumerControl>,
}

impl<E: Event> Undelivered for FailedRecord<E> {
    fn event(&self) -> &dyn Event {
        self.record.event()
    }

    fn redeliver(&self) -> Result<(), RedeliverError> {
        let control = self
            .control
            .upgrade()
            .filter(|control| !control.is_cancelled());
        let (control, redeliveries) = control
            .zip(self.redeliveries.upgrade())
            .ok_or(RedeliverError::Closed)?;
        let cause = control.subscriber.shared.thread().cause();
        match &mut *redeliveries.lock() {
            None => return Err(RedeliverError::Closed),
            Some(waiting) if waiting.len() >= MAX_REDELIVERIES => return Err(RedeliverError::Full),
            Some(waiting) => waiting.push_back((self.record.clone(), cause)),
        }
        control.changed.notify();
        Ok(())
    }
}

/// Something that no handler could be given.
struct NotRedeliverable<T>(T);

impl<T: Event> Undelivered for NotRedeliverable<T> {
    fn event(&self) -> &dyn Event {
        &self.0
    }

    fn redeliver(&self) -> Result<(), RedeliverError> {
        Err(RedeliverError::NotAnEvent)
    }
}

impl DeadLetter {
    /// The record that failed, with its topic, position and headers, if it is a topic's of type `E`.
    pub fn record<E: Event>(&self) -> Option<&Record<E>> {
        let kept: &dyn Any = self.undelivered();
        kept.downcast_ref()
            .map(|kept: &FailedRecord<E>| &kept.record)
    }
}
