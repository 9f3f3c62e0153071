//! A record that has been taken from its topic, and its delivery.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use tracing::Span;

use super::control::ConsumerControl;
use super::dead_letters::DeadLetterTopic;
use super::failure::{Failures, Flow};
use super::window::Slot;
use crate::event::{Event, Key};
use crate::store::{Position, Record, Undecodable};
use crate::topic::broker::entry::Entry;
use crate::worker::{ByKey, CallResult, Cause, Delivery, Ending, OrderKey, Permit};

/// One try at some records. Only a batch handler is given more than one.
pub(crate) trait Call<E>: Fn(&[Record<E>]) -> CallResult + Send + Sync + 'static {}
impl<E, F: Fn(&[Record<E>]) -> CallResult + Send + Sync + 'static> Call<E> for F {}

/// A subscription's user code. The subscription is released when its runner and its jobs let go.
pub(super) struct Callee<E: Event, C> {
    pub(super) control: Arc<ConsumerControl>,
    /// `None` only while it is dropped.
    code: Option<(C, Failures<E>)>,
    /// Whether records are committed before they are handled, so that none may be put back.
    pub(super) commits_first: bool,
}

impl<E: Event, C> Callee<E, C> {
    pub(super) fn new(
        control: Arc<ConsumerControl>,
        call: C,
        failures: Failures<E>,
        commits_first: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            control,
            code: Some((call, failures)),
            commits_first,
        })
    }

    pub(super) fn call(&self) -> &C {
        &self.code.as_ref().expect("only `drop` takes it").0
    }

    pub(super) fn failures(&self) -> &Failures<E> {
        &self.code.as_ref().expect("only `drop` takes it").1
    }
}

impl<E: Event, C> Drop for Callee<E, C> {
    fn drop(&mut self) {
        let (call, failures) = self.code.take().expect("it is dropped once");
        let (subscriber, broker) = (&self.control.subscriber, failures.broker.clone());
        subscriber.shared.discard([failures]);
        subscriber.shared.discard([call]);
        subscriber.release();
        broker.remove(&self.control);
    }
}

pub(super) enum Content<E> {
    Record(Record<E>),
    Undecodable(Arc<Undecodable>),
}

/// Where a job's record was read.
pub(super) struct Origin<E> {
    pub(super) topic: Arc<Entry>,
    pub(super) letters: Option<Arc<DeadLetterTopic<E>>>,
    pub(super) slot: Slot,
}

/// What has become of a job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    /// Nothing yet. It is also so after a backoff, or a feed's wait for room, that was cut short.
    Unhandled,
    /// It may be committed.
    Finished,
    /// It is on a bus, which has yet to finish with it.
    Relayed,
    /// It has been counted, and the subscription ends with it uncommitted.
    Last,
}

pub(super) struct Job<E: Event, C> {
    pub(super) content: Content<E>,
    /// `None` for a dead letter that is redelivered.
    pub(super) origin: Option<Origin<E>>,
    pub(super) cause: Cause,
    /// The first attempt, if that has been made.
    pub(super) first: Option<CallResult>,
    pub(super) fate: Fate,
    /// Its key, while that is busy.
    pub(super) key: Option<OrderKey>,
    /// The span that it was published in, once that has been looked up.
    span: Option<Span>,
    callee: Arc<Callee<E, C>>,
}

impl<E: Event, C: Call<E>> Job<E, C> {
    pub(super) fn new(
        callee: &Arc<Callee<E, C>>,
        content: Content<E>,
        origin: Option<Origin<E>>,
    ) -> Self {
        Self {
            content,
            origin,
            cause: Cause::NONE,
            first: None,
            fate: Fate::Unhandled,
            key: None,
            span: None,
            callee: callee.clone(),
        }
    }

    pub(super) fn slot(&self) -> Option<Slot> {
        self.origin.as_ref().map(|origin| origin.slot)
    }

    pub(super) fn position(&self) -> Position {
        match &self.content {
            Content::Record(record) => record.position(),
            Content::Undecodable(bad) => bad.position,
        }
    }

    pub(super) fn record(&self) -> Option<&Record<E>> {
        match &self.content {
            Content::Record(record) => Some(record),
            Content::Undecodable(_) => None,
        }
    }

    fn order_key(&self) -> OrderKey {
        let topic = self.origin.as_ref().map_or(0, |origin| origin.topic.id);
        match self.record().and_then(Record::key) {
            Some(key) => OrderKey::Key(Key::from(key).into_owned()),
            None => OrderKey::Partition(topic, self.position().partition),
        }
    }

    /// Sees the jobs through, with one call in each attempt for all the records that are adjacent.
    pub(super) async fn deliver(jobs: &mut [Self], permit: &mut Permit) {
        let mut rest = jobs;
        while !rest.is_empty() {
            let records = rest.iter().take_while(|job| job.record().is_some());
            let (jobs, later) = rest.split_at_mut(records.count().max(1));
            let callee = jobs[0].callee.clone();
            let delivery = pin!(callee.deliver(jobs, permit));
            if callee.control.subscriber.shared.run(delivery).await == Flow::End {
                return;
            }
            rest = later;
        }
    }
}

impl<E: Event, C: Call<E>> Callee<E, C> {
    async fn deliver(&self, jobs: &mut [Job<E, C>], permit: &mut Permit) -> Flow {
        let job = &mut jobs[0];
        if let (Content::Undecodable(bad), Some(origin)) = (&job.content, &job.origin) {
            let (topic, letters) = (&origin.topic.name, origin.letters.as_ref());
            let flow = self.failures().undecodable(bad.clone(), topic, letters);
            let flow = flow.await;
            job.fate = fate_of(flow);
            return flow;
        }
        for job in jobs.iter_mut().filter(|job| job.first.is_none()) {
            if let (Content::Record(record), Some(origin), None) =
                (&job.content, &job.origin, &job.span)
            {
                job.span = origin.topic.spans.take(record).await;
            }
        }
        let (subscriber, span) = (&self.control.subscriber, jobs[0].span.clone());
        let causes = jobs.iter().map(|job| job.cause);
        let cause = causes.fold(Cause::NONE, Cause::and);
        subscriber.shared.thread().set_cause(cause);
        let (event, delivery) = (std::any::type_name::<E>(), self.attempt(jobs, permit));
        subscriber
            .in_span(span.as_ref(), None, event, pin!(delivery))
            .await
    }

    async fn attempt(&self, jobs: &mut [Job<E, C>], permit: &mut Permit) -> Flow {
        let (control, subscriber) = (&self.control, &self.control.subscriber);
        let records = jobs.iter().filter_map(Job::record).cloned();
        let records: smallvec::SmallVec<[_; 1]> = records.collect();
        let can_be_put_back = !self.commits_first && jobs.iter().any(|job| job.origin.is_some());
        let recalled = pin!(control.recalled());
        let delivery = Delivery {
            tracker: None,
            layers: None,
            events: records.len() as u64,
            permit,
            interrupt: can_be_put_back.then_some(recalled as _),
        };
        let attempts = subscriber.attempt(delivery, jobs[0].first.take(), || self.call()(&records));
        let ending = match control.bus {
            None => attempts.await,
            Some(_) => {
                let published = control.publishing(can_be_put_back, attempts).await;
                published.unwrap_or(Ending::Aborted)
            }
        };
        for (job, record) in jobs.iter_mut().zip(&records) {
            job.fate = match &ending {
                Ending::Aborted if !subscriber.aborted.is_open() => return Flow::End,
                Ending::Delivered if control.bus.is_some() => Fate::Relayed,
                Ending::Failed { error, attempts } => {
                    // A redelivered record is in the dead-letter topic already.
                    let letters = job.origin.as_ref().and_then(|it| it.letters.as_ref());
                    let failures = self.failures();
                    fate_of(
                        failures
                            .failed(record, letters, error.clone(), *attempts)
                            .await,
                    )
                }
                ending => {
                    self.failures().end(record, ending.clone());
                    match ending {
                        Ending::Aborted => Fate::Last,
                        _ => Fate::Finished,
                    }
                }
            };
            if job.fate == Fate::Last {
                return Flow::End;
            }
        }
        Flow::Continue
    }
}

fn fate_of(flow: Flow) -> Fate {
    match flow {
        Flow::Continue => Fate::Finished,
        Flow::End => Fate::Last,
    }
}

/// The jobs that have been read, and are not with the worker.
pub(super) struct Waiting<E: Event, C> {
    /// Under `concurrency`, only those that were put back, until the next `retain`.
    in_order: VecDeque<Job<E, C>>,
    by_key: Option<ByKey<Job<E, C>>>,
}

impl<E: Event, C: Call<E>> Waiting<E, C> {
    pub(super) fn new(is_by_key: bool) -> Self {
        Self {
            in_order: VecDeque::new(),
            by_key: is_by_key.then(ByKey::default),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_order.is_empty() && self.by_key.as_ref().is_none_or(|keys| keys.len() == 0)
    }

    pub(super) fn push(&mut self, job: Job<E, C>) {
        match &mut self.by_key {
            Some(keys) => keys.push(&job.order_key(), job),
            None => self.in_order.push_back(job),
        }
    }

    /// Takes back unhandled jobs, oldest first. They go before any other of their key.
    pub(super) fn put_back(&mut self, job: Job<E, C>) {
        self.in_order.push_back(job);
    }

    /// The oldest job that may begin. Its key is busy until `end`.
    pub(super) fn begin(&mut self) -> Option<Job<E, C>> {
        let Some(keys) = &mut self.by_key else {
            return self.in_order.pop_front();
        };
        let (key, mut job) = keys.begin()?;
        job.key = Some(key);
        Some(job)
    }

    pub(super) fn end(&mut self, job: &mut Job<E, C>) {
        if let (Some(keys), Some(key)) = (&mut self.by_key, job.key.take()) {
            keys.end(key);
        }
    }

    /// Keeps the jobs that `is_kept` accepts, and returns the others.
    pub(super) fn retain(&mut self, is_kept: impl Fn(&Job<E, C>) -> bool) -> Vec<Job<E, C>> {
        let keyed = std::iter::from_fn(|| self.by_key.as_mut()?.pop_oldest());
        let all = self.in_order.drain(..).chain(keyed);
        let (kept, others): (Vec<_>, _) = all.partition(is_kept);
        kept.into_iter().for_each(|job| self.push(job));
        others
    }
}
