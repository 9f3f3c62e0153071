//! The loop behind a subscription: read a batch, call the handler, mark, and answer requests.
//!
//! Between records it checks three cheap things: whether its link has changed, whether its group
//! wants a partition, and whether it has reached an offset that a flush or a cancel cares about.
//! Any of them sends it back to `review`.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::failure::{Failures, Trouble, Verdict};
use super::feed::Feed;
use super::finder::Finder;
use super::link::{Ends, Link, Probe};
use super::pace::Pace;
use super::policy::{Commit, Gap};
use crate::event::Event;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::wait::{self, Listener};
use crate::store::memory::MAX_CHUNK;
use crate::store::{Fetched, Polled, Position, Record, Result, TopicError, WhenFull};
use crate::topic::broker::traffic::Traffic;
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
    link: Arc<Link>,
    call: C,
    failures: Failures<E>,
    commits: Commits,
    pace: Pace,
    feeds: Vec<Feed<E>>,
    /// The feed in use, which an error is about.
    current: usize,
    finder: Option<Finder<E>>,
    /// The generation of the link's signal when its requests were last taken.
    seen: u64,
    probes: Vec<Probe>,
    stop: Option<Arc<Ends>>,
}

impl<E: Event, C: Call<E>> Runner<E, C> {
    pub(crate) fn new(
        link: Arc<Link>,
        call: C,
        failures: Failures<E>,
        commits: Commits,
        pace: Pace,
        feeds: Vec<Feed<E>>,
        finder: Option<Finder<E>>,
    ) -> Self {
        feeds
            .iter()
            .for_each(|feed| link.add_gauge(feed.gauge.clone()));
        Self {
            link,
            call,
            failures,
            commits,
            pace,
            feeds,
            current: 0,
            finder,
            seen: 0,
            probes: Vec::new(),
            stop: None,
        }
    }

    pub(crate) async fn run(&mut self, traffic: &Traffic) {
        let mut trouble = Trouble::default();
        loop {
            match self.step().await {
                Ok(Verdict::Pass) => trouble = Trouble::default(),
                Ok(Verdict::End) => break,
                Err(error @ (TopicError::Unavailable { .. } | TopicError::Fenced { .. })) => {
                    trouble.wait(&self.link, "read or commit", &error).await;
                }
                Err(TopicError::UnknownTopic { topic }) => {
                    let subscriber = &self.link.subscriber.name;
                    tracing::info!(target: "typebus", ?subscriber, topic, "a subscriber's topic was deleted");
                    self.link.remove_gauge(self.feeds[self.current].topic());
                    self.link
                        .subscriber
                        .shared
                        .discard([self.feeds.swap_remove(self.current)]);
                    self.current = 0;
                }
                Err(error) => {
                    self.failures.store_failed(error);
                    break;
                }
            }
        }
        for feed in &mut self.feeds {
            match feed.commit() {
                Ok(()) | Err(TopicError::UnknownTopic { .. } | TopicError::Fenced { .. }) => {}
                Err(error @ TopicError::Unavailable { .. }) => self.failures.store_failed(error),
                Err(error) => {
                    traffic.lost_commits.add(error.clone());
                    self.failures.store_failed(error);
                }
            }
        }
    }

    async fn step(&mut self) -> Result<Verdict> {
        if self.review().await? == Verdict::End {
            return Ok(Verdict::End);
        }
        let Some(feed) = self.feeds.get_mut(self.current) else {
            return self.fetch().await;
        };
        feed.mark()?;
        let Some(at) = feed.batch.front().map(Fetched::position) else {
            return self.fetch().await;
        };
        let flushes = self.probes.iter().filter_map(|probe| probe.ends.upgrade());
        let ends = flushes.chain(self.stop.clone());
        let ends = ends.map(|ends| ends.at(feed.topic(), at.partition));
        let mut barrier = ends
            .filter(|&end| end > at.offset)
            .min()
            .unwrap_or(u64::MAX);
        if self
            .stop
            .as_ref()
            .is_some_and(|stop| at.offset >= stop.at(feed.topic(), at.partition))
        {
            feed.batch.pop_front();
            return Ok(Verdict::Pass);
        }
        if self.commits.when == Commit::BeforeHandling {
            barrier = at.offset + 1;
            feed.session.commit(&[Position {
                offset: barrier,
                ..at
            }])?;
        }
        let verdict = self.handle(at, barrier).await;
        self.pace.share_thread().await;
        Ok(verdict)
    }

    /// Does what has been asked of it, and says whether to go on.
    async fn review(&mut self) -> Result<Verdict> {
        if self.link.subscriber.aborted.is_open() {
            return Ok(Verdict::End);
        }
        let generation = self.link.changed.generation();
        if self.seen != generation {
            self.seen = generation;
            self.stop = self.link.take_requests(&mut self.probes);
            self.finder.iter_mut().for_each(Finder::look_again);
            if self.redeliver().await == Verdict::End {
                return Ok(Verdict::End);
            }
        }
        if self.stop.is_some() && self.link.group.is_some() {
            return Ok(Verdict::End);
        }
        match &mut self.finder {
            Some(finder) => finder.refresh(&self.link, &self.failures, &mut self.feeds)?,
            None if self.feeds.is_empty() => return Ok(Verdict::End),
            None => {}
        }
        if self.link.group.is_some() {
            self.each_feed(Feed::release)?;
        }

        let mut index = 0;
        while let Some(probe) = self.probes.get(index) {
            if probe
                .ends
                .upgrade()
                .is_none_or(|ends| self.has_reached(&ends))
            {
                self.each_feed(Feed::commit)?;
                self.probes.swap_remove(index);
            } else {
                index += 1;
            }
        }
        let done = self
            .stop
            .clone()
            .is_some_and(|ends| self.has_reached(&ends));
        Ok(if done { Verdict::End } else { Verdict::Pass })
    }

    fn has_reached(&mut self, ends: &Ends) -> bool {
        self.feeds.iter_mut().all(|feed| feed.has_reached(ends))
    }

    fn each_feed(&mut self, action: impl Fn(&mut Feed<E>) -> Result<()>) -> Result<()> {
        for (index, feed) in self.feeds.iter_mut().enumerate() {
            action(feed).inspect_err(|_| self.current = index)?;
        }
        Ok(())
    }

    /// Reads a batch, or waits until something may have changed.
    async fn fetch(&mut self) -> Result<Verdict> {
        self.pace.gather();
        let (link, mut listener) = (self.link.clone(), None);
        let mut waited = false;
        poll_fn(|cx| {
            // Whatever woke it may call for a review.
            if std::mem::replace(&mut waited, true) {
                self.pace.resume();
                return Poll::Ready(Ok(Verdict::Pass));
            }
            if self.poll_feeds(cx)? {
                return Poll::Ready(Ok(Verdict::Pass));
            }
            let changed = listener.insert(Listener::new(&link.changed));
            let asked =
                Pin::new(changed).poll(cx).is_ready() || link.changed.generation() != self.seen;
            let grown = self
                .finder
                .as_mut()
                .is_some_and(|finder| finder.poll_changed(cx));
            if asked || grown || self.is_caught_up_for_someone() {
                return Poll::Ready(Ok(Verdict::Pass));
            }
            Poll::Pending
        })
        .await
    }

    /// A poll that hands out nothing can still move a session past offsets that hold no record.
    fn is_caught_up_for_someone(&mut self) -> bool {
        let flushes = self.probes.iter().filter_map(|probe| probe.ends.upgrade());
        let mut awaited = flushes.chain(self.stop.clone());
        awaited.any(|ends| self.feeds.iter_mut().all(|feed| feed.has_reached(&ends)))
    }

    /// Whether any feed has something to be done.
    fn poll_feeds(&mut self, cx: &Context<'_>) -> Result<bool> {
        for _ in 0..self.feeds.len() {
            self.current = (self.current + 1) % self.feeds.len();
            let feed = &mut self.feeds[self.current];
            if !feed.batch.is_empty() {
                return Ok(true);
            }
            feed.mark()?;
            match feed.session.poll(&mut feed.batch, MAX_CHUNK, cx.waker())? {
                Polled::Idle if !feed.session.revoked() => continue,
                Polled::Idle => {}
                Polled::Records => self.pace.fetched(feed.batch.iter().map(Fetched::len).sum()),
                Polled::Gap {
                    partition,
                    mut missed,
                } => {
                    feed.passed(partition, missed.end);
                    let topic = feed.topic();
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
    async fn handle(&mut self, at: Position, barrier: u64) -> Verdict {
        let (link, feed) = (&*self.link, &mut self.feeds[self.current]);
        let (mut next, mut delivered) = (at.offset, 0);
        let bus = self.commits.relay.as_ref().map(|relay| relay.bus);
        // Each wait for the bus lets its forwarder pass the cap, so that one's own records cause none.
        let mut must_settle = feed.topic().log.when_full() != WhenFull::Block;
        let verdict = match feed.batch.front_mut().expect("`at` is its position") {
            Fetched::Undecodable(bad) => {
                let (topic, letters) = (&feed.gauge.topic.name, feed.letters.as_ref());
                let verdict = self.failures.undecodable(bad, topic, letters).await;
                next += u64::from(verdict == Verdict::Pass);
                feed.batch.pop_front();
                self.pace.count_record();
                verdict
            }
            Fetched::Run(run) => loop {
                let (record, place) = (&run.first, &feed.gauge.places[at.partition as usize]);
                match (self.call)(record) {
                    Attempt::Done => delivered += 1,
                    first => {
                        let letters = feed.letters.as_ref();
                        must_settle |= !matches!(first, Attempt::Skipped);
                        let settled = link.subscriber.settle(first, || (self.call)(record));
                        let settled = link.waiting_for(bus, settled).await;
                        let verdict = match settled {
                            Settled::Done | Settled::Skipped => Verdict::Pass,
                            Settled::Failed { error, attempts } => {
                                self.failures.failed(record, letters, error, attempts).await
                            }
                            Settled::Aborted => Verdict::End,
                        };
                        if verdict == Verdict::End {
                            // It has been counted, though it stays uncommitted.
                            place.store(record.offset() + 1, Relaxed);
                            break verdict;
                        }
                    }
                }
                next = record.offset() + 1;
                place.store(next, Relaxed);
                if bus.is_none() {
                    feed.session.advance(Position { offset: next, ..at });
                }
                if !run.advance() {
                    link.subscriber.shared.discard(feed.batch.pop_front());
                    self.pace.count_record();
                    break Verdict::Pass;
                }
                if self.pace.count_record()
                    || run.first.offset() >= barrier
                    || link.changed.generation() != self.seen
                    || feed.session.revoked()
                {
                    break Verdict::Pass;
                }
            },
        };
        link.subscriber.count(Count::Delivered, delivered);
        if let Some(relay) = self.commits.relay.as_ref().filter(|_| must_settle) {
            let settled = link.waiting_for(bus, (relay.settle)());
            if wait::unless(link.subscriber.aborted.opened(), settled).await != Some(true) {
                return Verdict::End;
            }
        }
        if next > at.offset {
            feed.passed(at.partition, next);
        }
        verdict
    }

    async fn redeliver(&mut self) -> Verdict {
        while let Some((record, cause)) = self.failures.next_redelivery() {
            let subscriber = &self.link.subscriber;
            let outer = subscriber.shared.thread().cause();
            subscriber.shared.thread().set_cause(cause);
            let again = || (self.call)(&record);
            let verdict = match subscriber.settle(again(), again).await {
                Settled::Done | Settled::Skipped => Verdict::Pass,
                Settled::Aborted => Verdict::End,
                // Its record is in the dead-letter topic already.
                Settled::Failed { error, attempts } => {
                    self.failures.failed(&record, None, error, attempts).await
                }
            };
            subscriber.shared.thread().set_cause(outer);
            subscriber.shared.discard([record]);
            if verdict == Verdict::End || subscriber.aborted.is_open() {
                return Verdict::End;
            }
            self.pace.count_record();
            self.pace.share_thread().await;
        }
        Verdict::Pass
    }

    /// Lets go of everything, and only then tells those who wait for it.
    pub(crate) fn finish(self, traffic: &Traffic) {
        let Self {
            link,
            call,
            failures,
            commits,
            feeds,
            finder,
            probes,
            ..
        } = self;
        let subscriber = &link.subscriber;
        if link.group.is_none() {
            subscriber.count(Count::Dropped, link.queued());
        }
        failures.close();
        // Its partitions go to members that a flush may have seen catch up already.
        let leaving = link.group.as_ref().map(|_| traffic.follow_up(1));
        let unseen = link.end();
        subscriber.shared.discard(feeds);
        drop(leaving);
        subscriber.shared.discard(finder);
        subscriber.shared.discard([(failures, commits)]);
        subscriber.shared.discard([call]);
        subscriber.release();
        traffic.remove(&link);
        drop((probes, unseen));
    }
}
