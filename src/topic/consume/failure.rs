//! What becomes of a record that a subscription cannot handle.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::anyhow;

use super::control::ConsumerControl;
use super::dead_letters::DeadLetterTopic;
use super::policy::{Gap, OnFailure, Policy};
use crate::event::{Cause, Event};
use crate::runtime::sync::Mutex;
use crate::runtime::{unwind, wait};
use crate::store::{Record, Result, TopicError, Undecodable};
use crate::worker::{Count, DeadLetter, RedeliverError, Undelivered};

/// The most dead letters that may wait to be redelivered to one subscription.
const MAX_REDELIVERIES: usize = 65_536;

/// A failure of the store is reported as a dead letter with this as its event.
impl Event for TopicError {}

/// Dead letters on their way back, each with what led to that. `None` once the runner has ended.
type Redeliveries<E> = Mutex<Option<VecDeque<(Record<E>, Cause)>>>;

/// A handler's error that is no fault of the record: the subscription ends there, quietly.
#[derive(Debug, thiserror::Error)]
#[error("the subscription has nowhere to deliver")]
pub(crate) struct Halt;

pub(crate) struct Failures<E> {
    control: Arc<ConsumerControl>,
    redeliveries: Arc<Redeliveries<E>>,
    policy: Policy,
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
    pub(crate) fn new(control: Arc<ConsumerControl>, policy: Policy) -> Self {
        let redeliveries = Arc::new(Mutex::new(Some(VecDeque::new())));
        Self {
            control,
            redeliveries,
            policy,
        }
    }

    pub(crate) async fn failed(
        &self,
        record: &Record<E>,
        letters: Option<&DeadLetterTopic<E>>,
        error: anyhow::Error,
        attempts: u32,
    ) -> Flow {
        if error.is::<Halt>() {
            return Flow::End;
        }
        let why = unwind::catch(|| format!("{error:#}")).unwrap_or_default();
        let flow = self
            .store(letters, |l| l.append(record, attempts, &why))
            .await;
        let kept = FailedRecord {
            record: record.clone(),
            redeliveries: Arc::downgrade(&self.redeliveries),
            control: Arc::downgrade(&self.control),
        };
        self.report(kept, error, attempts);
        flow
    }

    pub(crate) async fn undecodable(
        &self,
        bad: &Undecodable,
        topic: &str,
        letters: Option<&DeadLetterTopic<E>>,
    ) -> Flow {
        let flow = self.store(letters, |l| l.append_undecodable(bad)).await;
        let (position, reason) = (bad.position, bad.reason.clone());
        let error = TopicError::Decode { position, reason };
        let text = format!("in topic {topic:?}, {error}");
        let value = NotRedeliverable(bad.value.clone().unwrap_or_default());
        self.report(value, anyhow!(error).context(text), 0);
        flow
    }

    pub(crate) fn store_failed(&self, error: TopicError) {
        self.report(NotRedeliverable(error.clone()), error.into(), 0);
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

    /// Refuses further redeliveries, and counts those that were waiting as dropped.
    pub(crate) fn close(&self) {
        let (waiting, subscriber) = (self.redeliveries.lock().take(), &self.control.subscriber);
        subscriber.count(Count::Dropped, waiting.iter().flatten().count() as u64);
        subscriber.shared.discard(waiting);
    }

    /// Appends to the dead-letter topic, for as long as it takes unless the subscription ends.
    async fn store(
        &self,
        letters: Option<&DeadLetterTopic<E>>,
        append: impl Fn(&DeadLetterTopic<E>) -> Result<()>,
    ) -> Flow {
        if self.policy.on_failure == OnFailure::Stop {
            return Flow::End;
        }
        let mut backoff = StoreBackoff::default();
        while let Some(Err(error)) = letters.map(&append) {
            if self.control.is_cancelled() {
                return Flow::End;
            }
            backoff
                .wait(&self.control, "write a dead letter", &error)
                .await;
        }
        Flow::Continue
    }

    fn report(&self, event: impl Undelivered, error: anyhow::Error, attempts: u32) {
        let hook = self.policy.on_error.as_ref();
        self.control
            .subscriber
            .fail_with(hook, event, error, attempts);
    }
}

/// Waits out a store that keeps failing, a little longer each time.
#[derive(Default)]
pub(crate) struct StoreBackoff(u32);

impl StoreBackoff {
    pub(crate) async fn wait(&mut self, control: &ConsumerControl, what: &str, error: &TopicError) {
        let changed = wait::Listener::new(&control.changed);
        self.0 = self.0.saturating_add(1);
        if self.0.is_power_of_two() {
            let (subscriber, error) = (&control.subscriber.name, error.to_string());
            tracing::warn!(target: "typebus", ?subscriber, ?error, "could not {what}; trying again");
        }
        let pause = Duration::from_millis(5 << self.0.min(8));
        wait::until(wait::deadline(pause), changed).await;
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
