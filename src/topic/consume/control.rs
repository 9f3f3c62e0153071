//! How the rest of the program talks to a running subscription.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::offsets::PartitionOffsets;
use crate::dispatch::Dispatcher;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::runtime::wait::graph::{Actor, Actors};
use crate::runtime::wait::{self, Hold, Latch, Signal};
use crate::store::{Result, TopicError};
use crate::topic::broker::catalog::Catalog;
use crate::topic::broker::entry::Entry;
use crate::topic::broker::unfinished::GroupId;
use crate::topic::offload;
use crate::worker::{Control, Subscriber};

/// How long a cancel waits for a remote store to say where the subscription ends.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);

/// Where some topics ended at one moment. A topic that is not here had no records.
#[derive(Default)]
pub(crate) struct EndOffsets(HashMap<u64, Vec<u64>>);

impl EndOffsets {
    pub(crate) fn of(topics: &[Arc<Entry>]) -> Result<Self> {
        let mut ends = Self::default();
        for topic in topics {
            match topic.ends() {
                Err(TopicError::UnknownTopic { .. }) => {}
                found => drop(ends.0.insert(topic.id, found?)),
            }
        }
        Ok(ends)
    }

    pub(crate) fn get(&self, topic: &Entry) -> Option<&[u64]> {
        self.0.get(&topic.id).map(Vec::as_slice)
    }

    pub(crate) fn at(&self, topic: u64, partition: u32) -> u64 {
        // A partition that was added since had no records then.
        let end = self
            .0
            .get(&topic)
            .and_then(|ends| ends.get(partition as usize));
        end.copied().unwrap_or(0)
    }
}

/// A flush that waits for one subscription. Dropping it says that the subscription has caught up.
pub(crate) struct FlushRequest {
    /// Gone if the flush has given up.
    pub(crate) ends: Weak<EndOffsets>,
    /// For a feed that has got to `ends`, how many records it had published by then.
    pub(super) published: Option<u64>,
    _hold: Hold,
}

impl FlushRequest {
    pub(crate) fn new(ends: &Arc<EndOffsets>, hold: &Hold) -> Self {
        Self {
            ends: Arc::downgrade(ends),
            published: None,
            _hold: hold.clone(),
        }
    }

    pub(super) fn is_live(&self) -> bool {
        self.ends.strong_count() > 0
    }
}

/// The next offset that a subscription will handle in each partition of one topic.
#[derive(Clone)]
pub(crate) struct Progress {
    pub(crate) topic: Arc<Entry>,
    /// For a member, 0 until it has handled a record of that partition.
    pub(crate) next_offsets: Arc<PartitionOffsets>,
}

/// Lists the open topics that match a pattern, while their broker lives.
pub(crate) type Matches = Box<dyn Fn() -> Option<Vec<Arc<Entry>>> + Send + Sync>;

pub(crate) struct ConsumerControl {
    pub(crate) subscriber: Arc<Subscriber>,
    pub(crate) group: Option<String>,
    pattern: Option<Matches>,
    /// Notified when the runner has something to look at other than records.
    pub(crate) changed: Arc<Signal>,
    /// Opens when it is to end after the call that it is in, whatever its backlog.
    pub(crate) halted: Latch,
    /// Whether the runner wants its jobs back. `recall` is notified when it begins to.
    is_recalling: AtomicBool,
    recall: Signal,
    pub(crate) worker: Actor,
    /// The id of the bus that it publishes on, if it is a feed.
    pub(super) bus: Option<u64>,
    /// Whether it is a feed, and a handler that it waits for is waiting for it in turn.
    is_in_circle: AtomicBool,
    /// Whether it is a feed whose publish is waiting.
    is_publishing: AtomicBool,
    consumers_changed: Arc<Signal>,
    this: Weak<Self>,
    remote: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Once cancelled, the records that it is still owed.
    stop: Option<Arc<EndOffsets>>,
    /// Cancelled, though a remote store may have yet to say where to `stop`.
    stopping: bool,
    flushes: Vec<FlushRequest>,
    /// By the topic's id.
    topics: BTreeMap<u64, Progress>,
    /// `None` once the runner has ended.
    dispatcher: Option<Arc<dyn Dispatcher>>,
}

impl ConsumerControl {
    pub(crate) fn new(
        subscriber: Arc<Subscriber>,
        group: Option<String>,
        pattern: Option<Matches>,
        worker: Actor,
        bus: Option<u64>,
        catalog: &Catalog,
        dispatcher: Arc<dyn Dispatcher>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            subscriber,
            group,
            pattern,
            changed: Arc::default(),
            is_recalling: AtomicBool::new(false),
            recall: Signal::default(),
            is_in_circle: AtomicBool::new(false),
            halted: Latch::default(),
            worker,
            bus,
            is_publishing: AtomicBool::new(false),
            consumers_changed: catalog.state.consumers_changed.clone(),
            this: this.clone(),
            remote: catalog.is_remote(),
            state: Mutex::new(State {
                dispatcher: Some(dispatcher),
                ..State::default()
            }),
        })
    }

    /// Awaits a feed's `publish`, and tells the bus's forwarders if that has to wait.
    ///
    /// The room that it waits for may never come, as in a receiver that nobody reads. So if it
    /// `may_give_up`, it returns `None` once the runner wants its jobs back.
    pub(super) async fn publishing<T>(
        &self,
        may_give_up: bool,
        publish: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut publish, mut recalled) = (pin!(publish), pin!(self.recalled()));
        poll_fn(|cx| {
            let mut polled = publish.as_mut().poll(cx).map(Some);
            if polled.is_pending() && may_give_up {
                polled = recalled.as_mut().poll(cx).map(|()| None);
            }
            self.is_publishing.store(polled.is_pending(), SeqCst);
            if polled.is_pending() {
                self.consumers_changed.notify();
            }
            polled
        })
        .await
    }

    /// Whether it can go no further until `bus` does.
    pub(crate) fn is_waiting_for(&self, bus: u64) -> bool {
        self.bus == Some(bus) && self.is_publishing.load(SeqCst)
    }

    pub(super) fn set_in_circle(&self, is_in_circle: bool) {
        self.is_in_circle.store(is_in_circle, SeqCst);
        if is_in_circle {
            self.consumers_changed.notify();
        }
    }

    pub(crate) fn is_in_circle(&self) -> bool {
        self.is_in_circle.load(SeqCst)
    }

    pub(crate) fn reads(&self, topic: &Entry) -> bool {
        self.state.lock().topics.contains_key(&topic.id)
    }

    pub(crate) fn group_id(&self) -> Option<GroupId> {
        Some((self.group.clone()?, self.subscriber.hears.to_string()))
    }

    pub(crate) fn halt(&self) {
        self.halted.open();
        self.changed.notify();
    }

    pub(super) fn set_recalling(&self, is_recalling: bool) {
        if !self.is_recalling.swap(is_recalling, SeqCst) {
            self.recall.notify();
        }
    }

    /// Ready once the runner wants its jobs back, to end or to give up a partition.
    pub(super) async fn recalled(&self) {
        loop {
            let recall = wait::Listener::new(&self.recall);
            if self.is_recalling.load(SeqCst) {
                return;
            }
            recall.await;
        }
    }

    pub(crate) fn request_flush(&self, flush: FlushRequest) {
        let mut state = self.state.lock();
        if state.dispatcher.is_some() {
            state.flushes.retain(FlushRequest::is_live);
            state.flushes.push(flush);
            drop(state);
            self.changed.notify();
        }
    }

    /// Moves new requests to `flushes`, and says where to stop.
    pub(crate) fn take_requests(&self, flushes: &mut Vec<FlushRequest>) -> Option<Arc<EndOffsets>> {
        let mut state = self.state.lock();
        flushes.append(&mut state.flushes);
        state.stop.clone()
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        let state = self.state.lock();
        let has_ended = state.dispatcher.is_none();
        state.stopping || state.stop.is_some() || has_ended || self.halted.is_open()
    }

    pub(crate) fn stop_at(&self, ends: Arc<EndOffsets>) {
        self.state.lock().stop.get_or_insert(ends);
        self.changed.notify();
    }

    pub(crate) fn add_topic(&self, progress: Progress) {
        progress.topic.spans.add_reader(self.group.clone());
        self.state.lock().topics.insert(progress.topic.id, progress);
        self.consumers_changed.notify();
    }

    pub(crate) fn remove_topic(&self, topic: &Entry) {
        // The runner's own handle on the topic outlives this, so no event is dropped here.
        self.state.lock().topics.remove(&topic.id);
        topic.spans.remove_reader(self.group.clone());
    }

    /// Lets go of the topics and the dispatcher, and returns the flushes that were still waiting.
    pub(crate) fn end(&self) -> Vec<FlushRequest> {
        let ended = std::mem::take(&mut *self.state.lock());
        for Progress { topic, .. } in ended.topics.values() {
            topic.spans.remove_reader(self.group.clone());
        }
        self.subscriber.shared.discard(ended.dispatcher);
        ended.flushes
    }

    /// The records waiting for it, or for its group, by topic. Given `known` ends, it asks the
    /// store nothing, and so can only estimate for a group.
    pub(crate) fn backlog(&self, known: Option<&EndOffsets>) -> Vec<(u64, u64)> {
        let state = self.state.lock();
        if state.stopping && state.stop.is_none() && known.is_none() {
            // The store has not answered the cancel, and would not answer this.
            return Vec::new();
        }
        let (topics, stop) = (state.topics.clone(), state.stop.clone());
        drop(state);
        let behind = |Progress {
                          topic,
                          next_offsets,
                      }: &Progress| {
            let ends = match stop.as_deref().or(known) {
                Some(ends) => ends.get(topic)?.to_vec(),
                None => topic.ends().ok()?,
            };
            let group = self.group.as_ref().filter(|_| known.is_none());
            let commits = group.and_then(|group| topic.log.committed(group).ok());
            let behind = |(index, end): (usize, u64)| {
                let commit = commits.as_ref().and_then(|commits| *commits.get(index)?);
                end.saturating_sub(next_offsets[index].load(Relaxed).max(commit.unwrap_or(0)))
            };
            Some((topic.id, ends.into_iter().enumerate().map(behind).sum()))
        };
        topics.values().filter_map(behind).collect()
    }

    fn stop_after(&self, owed: Result<EndOffsets>) {
        self.stop_at(owed.map(Arc::new).unwrap_or_else(|error| {
            let subscriber = &self.subscriber.name;
            tracing::warn!(target: "typebus", ?subscriber, %error, "a subscription ends without its backlog");
            Arc::default()
        }));
    }

    /// Asks for the ends on a thread that goes on alone if the store is slow to answer.
    fn stop_at_remote_ends(&self) {
        if std::mem::replace(&mut self.state.lock().stopping, true) {
            return;
        }
        let (control, topics) = (self.this.clone(), self.topics());
        let ask = move || {
            let owed = EndOffsets::of(&topics);
            drop(topics);
            if let Some(control) = control.upgrade() {
                control.stop_after(owed);
            }
            Ok(())
        };
        match offload::on_new_thread(ask) {
            Ok(answer) => drop(wait::block_on(wait::until(
                wait::deadline(CANCEL_TIMEOUT),
                answer,
            ))),
            Err(error) => self.stop_after(Err(error)),
        }
    }

    /// What it reads. A pattern's include those that the runner has yet to notice.
    pub(crate) fn topics(&self) -> Vec<Arc<Entry>> {
        let matched = self.pattern.as_ref().and_then(|matches| matches());
        matched.unwrap_or_else(|| {
            let topics = &self.state.lock().topics;
            topics.values().map(|read| read.topic.clone()).collect()
        })
    }
}

impl Control for ConsumerControl {
    fn cancel(&self) {
        if self.is_cancelled() {
            return;
        }
        match self.group {
            Some(_) => self.stop_at(Arc::default()),
            None if self.remote => self.stop_at_remote_ends(),
            None => self.stop_after(EndOffsets::of(&self.topics())),
        }
    }

    fn discard(&self) {
        self.changed.notify();
    }

    fn queued(&self) -> u64 {
        self.backlog(None).iter().map(|(_, records)| records).sum()
    }

    fn needs_current_thread(&self) -> bool {
        let dispatcher = self.state.lock().dispatcher.clone();
        dispatcher.is_some_and(|dispatcher| dispatcher.needs_current_thread())
    }

    /// Only a feed's. It tries again once a queue's headroom is used up, where a handler would fail.
    fn workers(&self) -> Actors {
        self.bus.iter().map(|_| self.worker).collect()
    }
}

/// The records waiting for these subscriptions, counting each group's once.
pub(crate) fn total_backlog(consumers: &[Arc<ConsumerControl>], known: Option<&EndOffsets>) -> u64 {
    let (mut alone, mut groups) = (0, HashMap::new());
    for control in consumers {
        for (topic, records) in control.backlog(known) {
            match &control.group {
                None => alone += records,
                Some(group) => {
                    let most = groups.entry((topic, group)).or_insert(0);
                    *most = records.max(*most);
                }
            }
        }
    }
    alone + groups.values().sum::<u64>()
}
