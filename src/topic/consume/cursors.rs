//! The store's side of a subscription: its topics, whose turn it is, and what to commit.
//!
//! Any method that returns a `Result` may block on the store. None calls a handler or a hook.
//!
//! Topics take turns through a queue. One joins it when its session wakes it, and again after each
//! batch, so idle topics cost nothing and a busy one starves no other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use super::control::{ConsumerControl, EndOffsets};
use super::cursor::TopicCursor;
use super::discovery::TopicDiscovery;
use super::window::PartitionId;
use crate::event::Event;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::wait::{Listener, Signal};
use crate::store::{Fetched, Polled, Position, Result, TopicError};
use crate::topic::broker::entry::Entry;

/// How many of the topics that wait for their turn are asked, at each step, whether the group wants
/// a partition.
const REVOCATION_CHECKS: usize = 16;

/// The id of no topic. An error about a topic that could not be opened has it.
pub(crate) const NO_TOPIC: u64 = 0;

pub(crate) struct Cursors<E> {
    control: Arc<ConsumerControl>,
    /// By the topic's id.
    cursors: BTreeMap<u64, (TopicCursor<E>, Arc<TopicWaker>)>,
    /// The topic whose turn it is. No other has records in hand.
    current: u64,
    ready: Arc<ReadyTopics>,
    discovery: Option<TopicDiscovery<E>>,
    /// The last topic that `is_revoked` asked.
    last_checked: u64,
    /// The topic that the last error was about, unless it was about the whole subscription.
    failed: Option<u64>,
    /// The topics that have progress to mark.
    unmarked: Vec<u64>,
    /// What `release` has given up, until it is taken.
    lost: BTreeSet<PartitionId>,
}

/// What a [`Cursors::poll`] found.
pub(crate) enum Found {
    /// This many records are in the current topic's batch.
    Records(usize),
    Gap(Arc<Entry>, u32, Range<u64>),
    /// The group wants a partition of the current topic.
    Revoked,
    Nothing,
}

#[derive(Default)]
struct ReadyTopics {
    queue: Mutex<VecDeque<u64>>,
    woken: Arc<Signal>,
}

struct TopicWaker {
    topic: u64,
    is_queued: AtomicBool,
    ready: Arc<ReadyTopics>,
}

impl TopicWaker {
    fn enqueue(&self) {
        if !self.is_queued.swap(true, SeqCst) {
            self.ready.queue.lock().push_back(self.topic);
        }
    }
}

impl Wake for TopicWaker {
    fn wake(self: Arc<Self>) {
        self.enqueue();
        self.ready.woken.notify();
    }
}

impl<E: Event> Cursors<E> {
    pub(crate) fn new(
        control: Arc<ConsumerControl>,
        cursors: Vec<TopicCursor<E>>,
        discovery: Option<TopicDiscovery<E>>,
    ) -> Self {
        let mut all = Self {
            control,
            cursors: BTreeMap::new(),
            current: NO_TOPIC,
            ready: Arc::default(),
            discovery,
            last_checked: NO_TOPIC,
            failed: None,
            unmarked: Vec::new(),
            lost: BTreeSet::new(),
        };
        cursors.into_iter().for_each(|cursor| all.add(cursor));
        all
    }

    fn add(&mut self, cursor: TopicCursor<E>) {
        let waker = Arc::new(TopicWaker {
            topic: cursor.topic().id,
            is_queued: AtomicBool::new(false),
            ready: self.ready.clone(),
        });
        waker.enqueue();
        self.control.add_topic(cursor.progress.clone());
        self.cursors.insert(waker.topic, (cursor, waker));
    }

    #[inline]
    pub(crate) fn current(&mut self) -> Option<&mut TopicCursor<E>> {
        Some(&mut self.cursors.get_mut(&self.current)?.0)
    }

    /// The topic whose records are in hand.
    #[inline]
    pub(crate) fn in_hand(&mut self) -> &mut TopicCursor<E> {
        self.current().expect("records are in hand")
    }

    /// Ready when a topic has been woken from now on.
    pub(crate) fn woken(&self) -> Listener<Arc<Signal>> {
        Listener::new(self.ready.woken.clone())
    }

    /// Whether `poll` has anything to do.
    pub(crate) fn is_ready(&self) -> bool {
        !self.ready.queue.lock().is_empty()
    }

    /// Marks what has been handled, and reads a batch from the next topic that has one.
    pub(crate) fn poll(&mut self, most: usize) -> Result<Found> {
        self.mark()?;
        let turns = self.ready.queue.lock().len();
        for _ in 0..turns {
            let topic = self.ready.queue.lock().pop_front().unwrap_or(NO_TOPIC);
            let Some((cursor, waker)) = self.cursors.get_mut(&topic) else {
                continue;
            };
            // Before the poll, so that a wake-up during it queues the topic again.
            waker.is_queued.store(false, SeqCst);
            self.current = topic;
            let wakes_topic = Waker::from(waker.clone());
            let polled = cursor.session.poll(&mut cursor.batch, most, &wakes_topic);
            if matches!(polled, Ok(Polled::Idle)) && !cursor.session.revoked() {
                continue;
            }
            waker.enqueue();
            return Ok(match polled.inspect_err(|_| self.failed = Some(topic))? {
                Polled::Idle => Found::Revoked,
                Polled::Records => Found::Records(cursor.batch.iter().map(Fetched::len).sum()),
                Polled::Gap { partition, missed } => {
                    Found::Gap(cursor.topic().clone(), partition, missed)
                }
            });
        }
        Ok(Found::Nothing)
    }

    /// Everything in the partition below `next` has been dealt with.
    pub(crate) fn passed(&mut self, topic: u64, next: Position) {
        if let Some((cursor, _)) = self.cursors.get_mut(&topic) {
            if cursor.unmarked.is_empty() {
                self.unmarked.push(topic);
            }
            cursor.show_passed(next);
            cursor.session.advance(next);
            cursor.unmarked.set(next);
        }
    }

    /// Stops or resumes the reading of a partition. Returns its topic's name, if that is still open.
    pub(crate) fn set_paused(
        &mut self,
        topic: u64,
        partition: u32,
        is_paused: bool,
    ) -> Option<&str> {
        let (cursor, waker) = self.cursors.get_mut(&topic)?;
        cursor.session.set_paused(partition, is_paused);
        waker.enqueue();
        Some(&cursor.topic().name)
    }

    /// As `passed`, but the store is not told.
    pub(crate) fn show_passed(&mut self, topic: u64, next: Position) {
        let cursor = self.cursors.get(&topic);
        cursor.inspect(|(cursor, _)| cursor.show_passed(next));
    }

    pub(crate) fn has_unmarked(&self) -> bool {
        !self.unmarked.is_empty()
    }

    pub(crate) fn mark(&mut self) -> Result<()> {
        while let Some(&topic) = self.unmarked.last() {
            self.with_topic(topic, TopicCursor::mark)?;
            self.unmarked.pop();
        }
        Ok(())
    }

    pub(crate) fn commit_at(&mut self, topic: u64, next: Position) -> Result<()> {
        self.with_topic(topic, |cursor| cursor.session.commit(&[next]))
    }

    fn with_topic(
        &mut self,
        topic: u64,
        action: impl FnOnce(&mut TopicCursor<E>) -> Result<()>,
    ) -> Result<()> {
        let cursor = self.cursors.get_mut(&topic);
        let done = cursor.map_or(Ok(()), |(cursor, _)| action(cursor));
        done.inspect_err(|_| self.failed = Some(topic))
    }

    /// Whether it is time to `release`.
    pub(crate) fn is_revoked(&mut self) -> bool {
        let after = self.cursors.range(self.last_checked + 1..);
        let in_turn = after.chain(self.cursors.range(..=self.last_checked));
        let current = self.cursors.get_key_value(&self.current);
        let mut asked = current.into_iter().chain(in_turn.take(REVOCATION_CHECKS));
        asked.any(|(&topic, (cursor, _))| {
            self.last_checked = topic;
            cursor.session.revoked()
        })
    }

    /// Gives up the partitions that the group wants. Call it only between records.
    pub(crate) fn release(&mut self) -> Result<()> {
        for (&topic, (cursor, waker)) in &mut self.cursors {
            if cursor.session.revoked() {
                // It may have gained other partitions meanwhile.
                waker.enqueue();
                let lost = cursor
                    .release()
                    .inspect_err(|_| self.failed = Some(topic))?;
                self.lost.extend(lost.into_iter().map(|lost| (topic, lost)));
            }
        }
        Ok(())
    }

    pub(crate) fn take_lost(&mut self) -> BTreeSet<PartitionId> {
        std::mem::take(&mut self.lost)
    }

    pub(crate) fn commit(&mut self) -> Result<()> {
        for (&topic, (cursor, _)) in &mut self.cursors {
            cursor.commit().inspect_err(|_| self.failed = Some(topic))?;
        }
        Ok(())
    }

    /// How many records below `ends` have yet to be dealt with: at least 1 while it cannot tell.
    pub(crate) fn left(&mut self, ends: &EndOffsets) -> u64 {
        let unopened = self.discovery.as_ref().map_or(0, TopicDiscovery::unopened);
        let each = self.cursors.values_mut().map(|(c, _)| c.left(ends));
        each.sum::<u64>() + unopened
    }

    /// How many partitions, and runs in hand, `left` has to look at.
    pub(crate) fn cost_of_left(&self) -> u64 {
        let each = self
            .cursors
            .values()
            .map(|(c, _)| u64::from(c.topic().log.partitions()) + c.batch.len() as u64);
        each.sum()
    }

    /// Has the next `discover` look, since a topic can be published to before it is announced.
    pub(crate) fn look_again(&mut self) {
        self.discovery
            .iter_mut()
            .for_each(TopicDiscovery::look_again);
    }

    pub(crate) fn is_discovery_due(&self) -> bool {
        self.discovery.as_ref().is_some_and(TopicDiscovery::is_due)
    }

    /// Whether it is time to `discover`. If not, the task is woken when it is.
    pub(crate) fn poll_discovery(&mut self, cx: &mut Context<'_>) -> bool {
        self.discovery.as_mut().is_some_and(|d| d.poll_due(cx))
    }

    /// Adds the topics that have come to match a pattern.
    pub(crate) fn discover(&mut self) -> Result<()> {
        self.discovery.as_mut().map_or(Ok(()), |d| d.look())?;
        while let Some(opened) = self.discovery.as_mut().and_then(TopicDiscovery::open_next) {
            let cursor = opened.inspect_err(|_| self.failed = Some(NO_TOPIC))?;
            self.add(cursor);
        }
        Ok(())
    }

    /// The topic of a pattern that the last error was about. The others can go on without it.
    pub(crate) fn take_failed_topic(&mut self) -> Option<u64> {
        self.failed.take().filter(|_| self.discovery.is_some())
    }

    /// Commits what it can of one topic, and leaves it.
    pub(crate) fn remove(&mut self, topic: u64) -> Result<()> {
        let Some((mut cursor, _)) = self.cursors.remove(&topic) else {
            return Ok(());
        };
        let committed = cursor.commit();
        self.control.remove_topic(cursor.topic());
        self.control.subscriber.shared.discard([cursor]);
        committed
    }

    /// Lets a pattern read a new topic that takes the name of this deleted one.
    pub(crate) fn forget(&mut self, topic: u64) {
        self.discovery
            .iter_mut()
            .for_each(|discovery| discovery.forget(topic));
    }

    /// Commits, and leaves every topic. Returns the commits that failed.
    pub(crate) fn close(&mut self) -> Vec<TopicError> {
        let mut cursors = std::mem::take(&mut self.cursors);
        let commits = cursors.values_mut().map(|(cursor, _)| cursor.commit());
        let errors = commits.filter_map(Result::err).collect();
        let shared = &self.control.subscriber.shared;
        shared.discard(cursors);
        shared.discard(self.discovery.take());
        errors
    }
}
