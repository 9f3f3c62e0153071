//! The loop behind a subscription: read a batch, call the handler, mark, and answer requests.
//!
//! Between records it checks three cheap things: whether its control has changed, whether its group
//! wants a partition, and whether it has reached an offset that a flush or a cancel cares about.
//! Any of them sends it back to `review`.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use super::control::{ConsumerControl, EndOffsets, FlushRequest};
use super::failure::{Failures, Flow, StoreBackoff};
use super::pace::Pace;
use super::policy::{Commit, Gap};
use super::retry::settle;
use super::source::{Found, NO_TOPIC, Source};
use crate::event::Event;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::wait::{self, Listener};
use crate::store::{Fetched, Position, Record, Result, TopicError, WhenFull};
use crate::topic::broker::state::BrokerState;
use crate::topic::broker::unfinished::Fails;
use crate::topic::offload::Offloaded;
use crate::worker::{CallResult, Control, Count, Ending};

/// One try at a record.
pub(crate) trait Call<E>: Fn(&Record<E>) -> CallResult + Send + Sync + 'static {}
impl<E, F: Fn(&Record<E>) -> CallResult + Send + Sync + 'static> Call<E> for F {}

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
    source: Offloaded<Source<E>>,
    /// The generation of the control's signal when its requests were last taken.
    seen: u64,
    flushes: Vec<FlushRequest>,
    stop: Option<Arc<EndOffsets>>,
    /// Records to handle before a flush or the stop is worth another look.
    check_in: u64,
    /// Whether `run` has left its loop, as opposed to being dropped.
    has_ended: bool,
    closed: Option<Closed>,
}

/// What came of leaving the topics.
struct Closed {
    failed_commits: Vec<TopicError>,
    backlog: u64,
}

impl Closed {
    fn of<E: Event>(source: &mut Source<E>, control: &ConsumerControl, count: bool) -> Self {
        Self {
            failed_commits: source.close(),
            backlog: if count { control.queued() } else { 0 },
        }
    }
}

impl<E: Event, C: Call<E>> Runner<E, C> {
    pub(crate) fn new(
        control: Arc<ConsumerControl>,
        call: C,
        failures: Failures<E>,
        commits: Commits,
        pace: Pace,
        source: Source<E>,
    ) -> Self {
        Self {
            control,
            call,
            failures,
            commits,
            pace,
            source: Offloaded::new(source),
            seen: 0,
            flushes: Vec::new(),
            stop: None,
            check_in: 0,
            has_ended: false,
            closed: None,
        }
    }

    pub(crate) async fn run(&mut self, state: &BrokerState) {
        let mut backoff = StoreBackoff::default();
        loop {
            let flow = match self.step().await {
                Ok(flow) => flow,
                Err(error) => self.recover(error, &mut backoff, state).await,
            };
            if flow == Flow::End {
                break;
            }
        }
        self.has_ended = true;
        let control = self.control.clone();
        let _leaving = control.group.as_ref().map(|_| state.follow_ups.begin(1));
        let close = move |source: &mut _| Ok(Closed::of(source, &control, control.group.is_none()));
        self.closed = self.with_store(close).await.ok();
    }

    /// Every call that may wait for the store goes through here.
    async fn with_store<R: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut Source<E>) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        self.source.call(self.failures.blocking(), call).await
    }

    /// Waits out a failure of the store that may pass, and reports one that lasts.
    async fn recover(
        &mut self,
        error: TopicError,
        backoff: &mut StoreBackoff,
        state: &BrokerState,
    ) -> Flow {
        let topic = self.source.get().take_failed_topic();
        match error {
            TopicError::Unavailable { .. } | TopicError::Fenced { .. } => {
                if backoff.is_news() {
                    self.failures
                        .notify("could not read or commit; trying again", error);
                }
                // Discovery keeps its own time, and the other topics are read meanwhile.
                if topic != Some(NO_TOPIC) {
                    backoff.pause(&self.control).await;
                }
                return Flow::Continue;
            }
            TopicError::UnknownTopic { topic: name } if topic.is_some() => {
                self.source.get().forget(topic.unwrap_or(NO_TOPIC));
                let subscriber = &self.control.subscriber.name;
                tracing::info!(target: "typebus", ?subscriber, topic = name, "a topic of a pattern was deleted");
            }
            TopicError::UnknownTopic { .. } => self.failures.notify("a subscription ended", error),
            error => self.failures.store_failed(error, topic.is_none()),
        }
        let Some(topic) = topic else {
            return Flow::End;
        };
        self.check_in = 0;
        let _leaving = state.follow_ups.begin(1);
        // The failure has been reported, and the group keeps whatever this cannot commit.
        let _ = self.with_store(move |source| source.remove(topic)).await;
        Flow::Continue
    }

    async fn step(&mut self) -> Result<Flow> {
        if self.review().await? == Flow::End {
            return Ok(Flow::End);
        }
        let Some(cursor) = self.source.get().current() else {
            return self.fetch().await;
        };
        let Some(at) = cursor.batch.front().map(Fetched::position) else {
            return self.fetch().await;
        };
        let end_of = |ends: &EndOffsets| ends.at(&cursor.progress.topic, at.partition);
        if self
            .stop
            .as_deref()
            .is_some_and(|stop| at.offset >= end_of(stop))
        {
            cursor.batch.pop_front();
            self.check_in = self.check_in.saturating_sub(1);
            return Ok(Flow::Continue);
        }
        let flushes = self.flushes.iter().filter_map(|flush| flush.ends.upgrade());
        let ends = flushes.chain(self.stop.clone()).map(|ends| end_of(&ends));
        let mut barrier = ends
            .filter(|&end| end > at.offset)
            .min()
            .unwrap_or(u64::MAX);
        if !cursor.unmarked.is_empty() {
            self.with_store(Source::mark).await?;
        }
        if self.commits.when == Commit::BeforeHandling {
            barrier = at.offset + 1;
            let next = [Position {
                offset: barrier,
                ..at
            }];
            let commit = move |s: &mut Source<E>| s.with_current(|c| c.session.commit(&next));
            self.with_store(commit).await?;
        }
        let flow = self.handle(at, barrier).await;
        self.pace.share_thread().await;
        Ok(flow)
    }

    fn must_end_now(&self) -> bool {
        self.control.subscriber.aborted.is_open() || self.control.halted.is_open()
    }

    /// Does what has been asked of it, and says whether to go on.
    async fn review(&mut self) -> Result<Flow> {
        let generation = self.control.changed.generation();
        if self.must_end_now() {
            return Ok(Flow::End);
        }
        if self.seen != generation {
            (self.seen, self.check_in) = (generation, 0);
            self.stop = self.control.take_requests(&mut self.flushes);
            self.source.get().look_again();
            if self.redeliver().await == Flow::End {
                return Ok(Flow::End);
            }
        }
        if self.stop.is_some() && self.control.group.is_some() {
            return Ok(Flow::End);
        }
        if self.source.get().is_discovery_due() {
            self.with_store(Source::discover).await?;
        }
        if self.control.group.is_some() && self.source.get().is_revoked() {
            self.check_in = 0;
            self.with_store(Source::release).await?;
        }
        self.answer_requests().await
    }

    /// Answers each flush that it has caught up with, and says whether it has reached its stop.
    async fn answer_requests(&mut self) -> Result<Flow> {
        if self.check_in > 0 || (self.flushes.is_empty() && self.stop.is_none()) {
            return Ok(Flow::Continue);
        }
        // A look costs a step for each partition, so it is not repeated before it can succeed. The
        // bound is for offsets that hold no record, and for partitions that go to another member.
        let (mut soonest, mut index) = (self.source.get().partitions() / 16, 0);
        while let Some(flush) = self.flushes.get(index) {
            match flush
                .ends
                .upgrade()
                .map_or(0, |ends| self.source.get().left(&ends))
            {
                0 => {
                    self.with_store(Source::commit).await?;
                    self.flushes.swap_remove(index);
                }
                left => (soonest, index) = (soonest.min(left), index + 1),
            }
        }
        let left = self.stop.as_ref().map(|ends| self.source.get().left(ends));
        self.check_in = soonest.min(left.unwrap_or(u64::MAX));
        Ok(if left == Some(0) {
            Flow::End
        } else {
            Flow::Continue
        })
    }

    /// Reads a batch, or waits until something may have changed.
    async fn fetch(&mut self) -> Result<Flow> {
        self.pace.gather();
        let mut woken = self.source.get().woken();
        let found = match self.source.get().is_ready() {
            true => self.with_store(Source::poll).await?,
            false => Found::Nothing,
        };
        match found {
            Found::Records(count) => self.pace.fetched(count),
            Found::Revoked => {}
            Found::Gap(topic, partition, mut missed) => {
                self.check_in = 0;
                if let Some(stop) = &self.stop {
                    missed.end = missed.end.min(stop.at(&topic, partition));
                }
                if !missed.is_empty() {
                    let topic = &topic.name;
                    self.failures.gap(&Gap {
                        topic,
                        partition,
                        missed,
                    });
                }
            }
            Found::Nothing => {
                // A poll that hands out nothing can still move a session past offsets with no record.
                self.check_in = 0;
                if self.answer_requests().await? == Flow::End {
                    return Ok(Flow::End);
                }
                let (source, signal) = (self.source.get(), &self.control.changed);
                let mut changed = Listener::new(signal);
                poll_fn(|cx| {
                    let is_due = Pin::new(&mut woken).poll(cx).is_ready()
                        || Pin::new(&mut changed).poll(cx).is_ready()
                        || signal.generation() != self.seen
                        || source.is_ready()
                        || source.poll_discovery(cx);
                    if is_due {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                })
                .await;
                self.pace.resume();
            }
        }
        Ok(Flow::Continue)
    }

    /// Handles the front of the batch, which begins `at`, as far as `barrier` at most.
    async fn handle(&mut self, at: Position, barrier: u64) -> Flow {
        let (control, cursor) = (&*self.control, self.source.get().current());
        let cursor = cursor.expect("`at` is in its batch");
        let (mut next, mut delivered) = (at.offset, 0);
        let bus = self.commits.relay.as_ref().map(|relay| relay.bus);
        // Each wait for the bus lets its forwarder pass the cap, so that one's own records cause none.
        let mut must_settle = cursor.topic().log.when_full() != WhenFull::Block;
        let flow = match cursor.batch.front_mut().expect("`at` is its position") {
            Fetched::Undecodable(_) => {
                let Some(Fetched::Undecodable(bad)) = cursor.batch.pop_front() else {
                    unreachable!("it was at the front");
                };
                let (topic, letters) = (&cursor.progress.topic.name, cursor.letters.as_ref());
                let flow = self.failures.undecodable(bad.into(), topic, letters).await;
                next += u64::from(flow == Flow::Continue);
                self.pace.count_record();
                flow
            }
            Fetched::Run(run) => loop {
                let (record, place) = (
                    &run.first,
                    &cursor.progress.next_offsets[at.partition as usize],
                );
                match (self.call)(record) {
                    CallResult::Done => delivered += 1,
                    first => {
                        let letters = cursor.letters.as_ref();
                        must_settle |= !matches!(first, CallResult::Skipped);
                        if bus.is_none() && next > at.offset {
                            // The worker may be dropped while it waits, and then commits this much.
                            cursor.unmarked.set(Position { offset: next, ..at });
                            control
                                .subscriber
                                .count(Count::Delivered, std::mem::take(&mut delivered));
                        }
                        let again = || (self.call)(record);
                        let settled = settle(control, self.commits.when, first, again);
                        let Some(settled) = control.waiting_for(bus, settled).await else {
                            break Flow::End;
                        };
                        let flow = match settled {
                            Ending::Delivered | Ending::Consumed | Ending::Skipped => {
                                Flow::Continue
                            }
                            Ending::Failed { error, attempts } => {
                                self.failures.failed(record, letters, error, attempts).await
                            }
                            Ending::Aborted | Ending::Evicted => Flow::End,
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
        self.check_in = self.check_in.saturating_sub(next - at.offset);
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
            let flow = match settle(&self.control, Commit::BeforeHandling, again(), again)
                .await
                .unwrap_or(Ending::Aborted)
            {
                Ending::Delivered | Ending::Consumed | Ending::Skipped => Flow::Continue,
                Ending::Aborted | Ending::Evicted => Flow::End,
                // Its record is in the dead-letter topic already.
                Ending::Failed { error, attempts } => {
                    self.failures.failed(&record, None, error, attempts).await
                }
            };
            subscriber.shared.thread().set_cause(outer);
            subscriber.shared.discard([record]);
            if flow == Flow::End || self.must_end_now() {
                return Flow::End;
            }
            self.pace.count_record();
            self.pace.share_thread().await;
        }
        Flow::Continue
    }

    /// Lets go of everything, and only then tells those who wait for it.
    pub(crate) fn finish(mut self, state: &BrokerState) {
        let control = self.control.clone();
        let subscriber = &control.subscriber;
        // Its partitions go to members that a flush may have seen catch up already.
        let leaving = control.group.as_ref().map(|_| state.follow_ups.begin(1));
        let is_member_leaving = control.group.is_some() && control.is_cancelled();
        let was_dropped = !(self.has_ended || self.must_end_now() || is_member_leaving);
        // A worker that is dropped cannot await, and its process may be about to exit.
        let closed = self.closed.take().unwrap_or_else(|| {
            Closed::of(
                self.source.get(),
                &control,
                was_dropped || control.group.is_none(),
            )
        });
        control.take_requests(&mut self.flushes);
        let is_awaited = self.flushes.iter().any(|f| f.ends.strong_count() > 0);
        for error in closed.failed_commits {
            if !matches!(
                error,
                TopicError::UnknownTopic { .. } | TopicError::Fenced { .. }
            ) {
                self.failures.commit_failed(error, is_awaited);
            }
        }
        if control.group.is_none() {
            subscriber.count(Count::Dropped, closed.backlog);
        }
        if was_dropped {
            let reason = TopicError::other("its runtime or dispatcher dropped the subscription");
            match closed.backlog {
                0 => self.failures.notify("a subscription ended", reason),
                _ => self.failures.ended_early(reason),
            }
        } else if is_awaited && control.halted.is_open() {
            state.unfinished.add(None, Fails::Flush, TopicError::Closed);
        }
        self.failures.close();
        let unseen = control.end();
        drop(leaving);
        subscriber.shared.discard([(self.failures, self.commits)]);
        subscriber.shared.discard([self.call]);
        subscriber.release();
        state.remove(&control);
        drop((self.flushes, unseen));
    }
}
