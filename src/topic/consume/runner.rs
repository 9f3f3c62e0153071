//! The loop behind a subscription: read a batch, call the handler, mark, and answer requests.
//!
//! Between records it checks three cheap things: whether its control has changed, whether its group
//! wants a partition, and whether it has reached an offset that a flush or a cancel cares about.
//! Any of them sends it back to `review`.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::control::{ConsumerControl, EndOffsets, FlushRequest};
use super::cursor::TopicCursor;
use super::discovery::TopicDiscovery;
use super::failure::{Failures, Flow, StoreBackoff};
use super::pace::Pace;
use super::policy::{Commit, Gap};
use crate::event::Event;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::wait::{self, Listener};
use crate::store::memory::MAX_CHUNK;
use crate::store::{Fetched, Polled, Position, Record, Result, TopicError, WhenFull};
use crate::topic::broker::state::BrokerState;
use crate::worker::{Attempt, Control, Count, Settled};

/// One try at a record.
pub(crate) trait Call<E>: Fn(&Record<E>) -> Attempt + Send + Sync + 'static {}
impl<E, F: Fn(&Record<E>) -> Attempt + Send + Sync + 'static> Call<E> for F {}

/// Waits until the work that a handler has only passed on is finished. `false` if it never will be.
pub(crate) type Settle = Box<dyn Fn() -> Pin<Box<dyn Future<Output = bool> + Send>> + Send + Sync>;

/// Where a handler passes its records on to.
pub(crate) struct Relay {
    pub(crate) bus: u64,
    pub(crate) settle: Settle,
}

/// When records may be committed.
#[derive(Default)]
pub(crate) struct Commits {
    pub(crate) when: Commit,
    pub(crate) relay: Option<Relay>,
}

pub(crate) struct Runner<E, C> {
    control: Arc<ConsumerControl>,
    call: C,
    failures: Failures<E>,
    commits: Commits,
    pace: Pace,
    cursors: Vec<TopicCursor<E>>,
    /// The cursor in use, which an error is about.
    current: usize,
    discovery: Option<TopicDiscovery<E>>,
    /// The generation of the control's signal when its requests were last taken.
    seen: u64,
    flushes: Vec<FlushRequest>,
    stop: Option<Arc<EndOffsets>>,
}

impl<E: Event, C: Call<E>> Runner<E, C> {
    pub(crate) fn new(
        control: Arc<ConsumerControl>,
        call: C,
        failures: Failures<E>,
        commits: Commits,
        pace: Pace,
        cursors: Vec<TopicCursor<E>>,
        discovery: Option<TopicDiscovery<E>>,
    ) -> Self {
        cursors
            .iter()
            .for_each(|cursor| control.add_topic(cursor.progress.clone()));
        Self {
            control,
            call,
            failures,
            commits,
            pace,
            cursors,
            current: 0,
            discovery,
            seen: 0,
            flushes: Vec::new(),
            stop: None,
        }
    }

    pub(crate) async fn run(&mut self, state: &BrokerState) {
        let mut backoff = StoreBackoff::default();
        loop {
            match self.step().await {
                Ok(Flow::Continue) => backoff = StoreBackoff::default(),
                Ok(Flow::End) => break,
                Err(error @ (TopicError::Unavailable { .. } | TopicError::Fenced { .. })) => {
                    backoff.wait(&self.control, "read or commit", &error).await;
                }
                Err(TopicError::UnknownTopic { topic }) => {
                    let subscriber = &self.control.subscriber.name;
                    tracing::info!(target: "typebus", ?subscriber, topic, "a subscriber's topic was deleted");
                    self.control
                        .remove_topic(self.cursors[self.current].topic());
                    self.control
                        .subscriber
                        .shared
                        .discard([self.cursors.swap_remove(self.current)]);
                    self.current = 0;
                }
                Err(error) => {
                    self.failures.store_failed(error);
                    break;
                }
            }
        }
        for cursor in &mut self.cursors {
            match cursor.commit() {
                Ok(()) | Err(TopicError::UnknownTopic { .. } | TopicError::Fenced { .. }) => {}
                Err(error @ TopicError::Unavailable { .. }) => self.failures.store_failed(error),
                Err(error) => {
                    state.lost_commits.add(error.clone());
                    self.failures.store_failed(error);
                }
            }
        }
    }

    async fn step(&mut self) -> Result<Flow> {
        if self.review().await? == Flow::End {
            return Ok(Flow::End);
        }
        let Some(cursor) = self.cursors.get_mut(self.current) else {
            return self.fetch().await;
        };
        cursor.mark()?;
        let Some(at) = cursor.batch.front().map(Fetched::position) else {
            return self.fetch().await;
        };
        let flushes = self.flushes.iter().filter_map(|flush| flush.ends.upgrade());
        let ends = flushes.chain(self.stop.clone());
        let ends = ends.map(|ends| ends.at(cursor.topic(), at.partition));
        let mut barrier = ends
            .filter(|&end| end > at.offset)
            .min()
            .unwrap_or(u64::MAX);
        if self
            .stop
            .as_ref()
            .is_some_and(|stop| at.offset >= stop.at(cursor.topic(), at.partition))
        {
            cursor.batch.pop_front();
            return Ok(Flow::Continue);
        }
        if self.commits.when == Commit::BeforeHandling {
            barrier = at.offset + 1;
            cursor.session.commit(&[Position {
                offset: barrier,
                ..at
            }])?;
        }
        let flow = self.handle(at, barrier).await;
        self.pace.share_thread().await;
        Ok(flow)
    }

    /// Does what has been asked of it, and says whether to go on.
    async fn review(&mut self) -> Result<Flow> {
        if self.control.subscriber.aborted.is_open() {
            return Ok(Flow::End);
        }
        let generation = self.control.changed.generation();
        if self.seen != generation {
            self.seen = generation;
            self.stop = self.control.take_requests(&mut self.flushes);
            self.discovery
                .iter_mut()
                .for_each(TopicDiscovery::look_again);
            if self.redeliver().await == Flow::End {
                return Ok(Flow::End);
            }
        }
        if self.stop.is_some() && self.control.group.is_some() {
            return Ok(Flow::End);
        }
        match &mut self.discovery {
            Some(discovery) => {
                discovery.refresh(&self.control, &self.failures, &mut self.cursors)?
            }
            None if self.cursors.is_empty() => return Ok(Flow::End),
            None => {}
        }
        if self.control.group.is_some() {
            self.each_cursor(TopicCursor::release)?;
        }

        let mut index = 0;
        while let Some(flush) = self.flushes.get(index) {
            if flush
                .ends
                .upgrade()
                .is_none_or(|ends| self.has_reached(&ends))
            {
                self.each_cursor(TopicCursor::commit)?;
                self.flushes.swap_remove(index);
            } else {
                index += 1;
            }
        }
        let done = self
            .stop
            .clone()
            .is_some_and(|ends| self.has_reached(&ends));
        Ok(if done { Flow::End } else { Flow::Continue })
    }

    fn has_reached(&mut self, ends: &EndOffsets) -> bool {
        self.cursors
            .iter_mut()
            .all(|cursor| cursor.has_reached(ends))
    }

    fn each_cursor(&mut self, action: impl Fn(&mut TopicCursor<E>) -> Result<()>) -> Result<()> {
        for (index, cursor) in self.cursors.iter_mut().enumerate() {
            action(cursor).inspect_err(|_| self.current = index)?;
        }
        Ok(())
    }

    /// Reads a batch, or waits until something may have changed.
    async fn fetch(&mut self) -> Result<Flow> {
        self.pace.gather();
        let (control, mut listener) = (self.control.clone(), None);
        let mut waited = false;
        poll_fn(|cx| {
            // Whatever woke it may call for a review.
            if std::mem::replace(&mut waited, true) {
                self.pace.resume();
                return Poll::Ready(Ok(Flow::Continue));
            }
            if self.poll_cursors(cx)? {
                return Poll::Ready(Ok(Flow::Continue));
            }
            let changed = listener.insert(Listener::new(&control.changed));
            let asked =
                Pin::new(changed).poll(cx).is_ready() || control.changed.generation() != self.seen;
            let grown = self
                .discovery
                .as_mut()
                .is_some_and(|discovery| discovery.poll_changed(cx));
            if asked || grown || self.is_caught_up_for_someone() {
                return Poll::Ready(Ok(Flow::Continue));
            }
            Poll::Pending
        })
        .await
    }

    /// A poll that hands out nothing can still move a session past offsets that hold no record.
    fn is_caught_up_for_someone(&mut self) -> bool {
        let flushes = self.flushes.iter().filter_map(|flush| flush.ends.upgrade());
        let mut awaited = flushes.chain(self.stop.clone());
        awaited.any(|ends| {
            self.cursors
                .iter_mut()
                .all(|cursor| cursor.has_reached(&ends))
        })
    }

    /// Whether any cursor has something to be done.
    fn poll_cursors(&mut self, cx: &Context<'_>) -> Result<bool> {
        for _ in 0..self.cursors.len() {
            self.current = (self.current + 1) % self.cursors.len();
            let cursor = &mut self.cursors[self.current];
            if !cursor.batch.is_empty() {
                return Ok(true);
            }
            cursor.mark()?;
            match cursor
                .session
                .poll(&mut cursor.batch, MAX_CHUNK, cx.waker())?
            {
                Polled::Idle if !cursor.session.revoked() => continue,
                Polled::Idle => {}
                Polled::Records => self
                    .pace
                    .fetched(cursor.batch.iter().map(Fetched::len).sum()),
                Polled::Gap {
                    partition,
                    mut missed,
                } => {
                    cursor.passed(partition, missed.end);
                    let topic = cursor.topic();
                    if let Some(stop) = &self.stop {
                        missed.end = missed.end.min(stop.at(topic, partition));
                    }
                    if !missed.is_empty() {
                        self.failures.gap(&Gap {
                            topic: &topic.name,
                            partition,
                            missed,
                        });
                    }
                }
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// Handles the front of the batch, which begins `at`, as far as `barrier` at most.
    async fn handle(&mut self, at: Position, barrier: u64) -> Flow {
        let (control, cursor) = (&*self.control, &mut self.cursors[self.current]);
        let (mut next, mut delivered) = (at.offset, 0);
        let bus = self.commits.relay.as_ref().map(|relay| relay.bus);
        // Each wait for the bus lets its forwarder pass the cap, so that one's own records cause none.
        let mut must_settle = cursor.topic().log.when_full() != WhenFull::Block;
        let flow = match cursor.batch.front_mut().expect("`at` is its position") {
            Fetched::Undecodable(bad) => {
                let (topic, letters) = (&cursor.progress.topic.name, cursor.letters.as_ref());
                let flow = self.failures.undecodable(bad, topic, letters).await;
                next += u64::from(flow == Flow::Continue);
                cursor.batch.pop_front();
                self.pace.count_record();
                flow
            }
            Fetched::Run(run) => loop {
                let (record, place) = (
                    &run.first,
                    &cursor.progress.next_offsets[at.partition as usize],
                );
                match (self.call)(record) {
                    Attempt::Done => delivered += 1,
                    first => {
                        let letters = cursor.letters.as_ref();
                        must_settle |= !matches!(first, Attempt::Skipped);
                        let settled = control.subscriber.settle(first, || (self.call)(record));
                        let settled = control.waiting_for(bus, settled).await;
                        let flow = match settled {
                            Settled::Done | Settled::Skipped => Flow::Continue,
                            Settled::Failed { error, attempts } => {
                                self.failures.failed(record, letters, error, attempts).await
                            }
                            Settled::Aborted => Flow::End,
                        };
                        if flow == Flow::End {
                            // It has been counted, though it stays uncommitted.
                            place.store(record.offset() + 1, Relaxed);
                            break flow;
                        }
                    }
                }
                next = record.offset() + 1;
                place.store(next, Relaxed);
                if bus.is_none() {
                    cursor.session.advance(Position { offset: next, ..at });
                }
                if !run.advance() {
                    control.subscriber.shared.discard(cursor.batch.pop_front());
                    self.pace.count_record();
                    break Flow::Continue;
                }
                if self.pace.count_record()
                    || run.first.offset() >= barrier
                    || control.changed.generation() != self.seen
                    || cursor.session.revoked()
                {
                    break Flow::Continue;
                }
            },
        };
        control.subscriber.count(Count::Delivered, delivered);
        if let Some(relay) = self.commits.relay.as_ref().filter(|_| must_settle) {
            let settled = control.waiting_for(bus, (relay.settle)());
            if wait::unless(control.subscriber.aborted.opened(), settled).await != Some(true) {
                return Flow::End;
            }
        }
        if next > at.offset {
            cursor.passed(at.partition, next);
        }
        flow
    }

    async fn redeliver(&mut self) -> Flow {
        while let Some((record, cause)) = self.failures.next_redelivery() {
            let subscriber = &self.control.subscriber;
            let outer = subscriber.shared.thread().cause();
            subscriber.shared.thread().set_cause(cause);
            let again = || (self.call)(&record);
            let flow = match subscriber.settle(again(), again).await {
                Settled::Done | Settled::Skipped => Flow::Continue,
                Settled::Aborted => Flow::End,
                // Its record is in the dead-letter topic already.
                Settled::Failed { error, attempts } => {
                    self.failures.failed(&record, None, error, attempts).await
                }
            };
            subscriber.shared.thread().set_cause(outer);
            subscriber.shared.discard([record]);
            if flow == Flow::End || subscriber.aborted.is_open() {
                return Flow::End;
            }
            self.pace.count_record();
            self.pace.share_thread().await;
        }
        Flow::Continue
    }

    /// Lets go of everything, and only then tells those who wait for it.
    pub(crate) fn finish(self, state: &BrokerState) {
        let Self {
            control,
            call,
            failures,
            commits,
            cursors,
            discovery,
            flushes,
            ..
        } = self;
        let subscriber = &control.subscriber;
        if control.group.is_none() {
            subscriber.count(Count::Dropped, control.queued());
        }
        failures.close();
        // Its partitions go to members that a flush may have seen catch up already.
        let leaving = control.group.as_ref().map(|_| state.follow_up(1));
        let unseen = control.end();
        subscriber.shared.discard(cursors);
        drop(leaving);
        subscriber.shared.discard(discovery);
        subscriber.shared.discard([(failures, commits)]);
        subscriber.shared.discard([call]);
        subscriber.release();
        state.remove(&control);
        drop((flushes, unseen));
    }
}
