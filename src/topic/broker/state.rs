//! What is going on in a broker: whether it is open, and who publishes and consumes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::entry::Entry;
use super::unfinished::UnfinishedWork;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use crate::runtime::wait::Signal;
use crate::runtime::wait::graph::{self, Actor, Actors, Waiting};
use crate::store::{Result, TopicError};
use crate::topic::BrokerConfig;
use crate::topic::consume::control::ConsumerControl;
use crate::worker::WorkerThreads;
use crate::worker::{BackgroundShutdown, Control, Count, Phase, Shared};

pub(crate) struct BrokerState {
    pub(crate) shared: Arc<Shared>,
    pub(crate) threads: Arc<WorkerThreads>,
    pub(crate) background_shutdown: BackgroundShutdown,
    phase: AtomicU8,
    /// Shutdown is not to wait for backlogs.
    is_stopping: AtomicBool,
    /// Notified when `phase` changes, and after that when an append ends.
    pub(crate) changed: Signal,
    /// Notified when a `forward_to` begins to wait for its bus, and when a subscription begins to
    /// read a topic.
    pub(crate) consumers_changed: Arc<Signal>,
    pub(crate) unfinished: UnfinishedWork,
    consumers: Mutex<BTreeMap<usize, Arc<ConsumerControl>>>,
    /// Records that handlers publish, and members that join or leave.
    pub(crate) follow_ups: FollowUps,
    pub(crate) timeout: Duration,
    #[cfg(feature = "tokio")]
    pub(crate) clock: crate::worker::Clock,
}

impl BrokerState {
    pub(crate) fn new(config: &BrokerConfig) -> Self {
        Self {
            shared: Shared::new(
                config.name.clone(),
                config.dead_letter_limit,
                config.handler_spans,
                None,
            ),
            threads: Arc::default(),
            background_shutdown: BackgroundShutdown::default(),
            phase: AtomicU8::new(Phase::Open as u8),
            changed: Signal::default(),
            consumers_changed: Arc::default(),
            unfinished: UnfinishedWork::default(),
            is_stopping: AtomicBool::new(false),
            consumers: Mutex::default(),
            follow_ups: FollowUps::default(),
            timeout: config.timeout,
            #[cfg(feature = "tokio")]
            clock: config.clock,
        }
    }

    #[inline]
    fn phase(&self) -> Phase {
        Phase::ALL[usize::from(self.phase.load(SeqCst))]
    }

    /// Moves shutdown on to `phase`.
    pub(crate) fn enter(&self, phase: Phase) {
        self.shared.dead_letters.stop_pooling();
        self.phase.fetch_max(phase as u8, SeqCst);
        self.changed.notify();
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        match self.phase().admits(|| self.shared.thread()) {
            true => Ok(()),
            false => Err(TopicError::Closed),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.phase() == Phase::Closed
    }

    /// Lets an append to a store of bytes begin. It counts itself before it looks at the phase, and
    /// shutdown changes the phase before it looks at the count, so shutdown misses none that succeeds.
    pub(crate) fn admit<'a>(&'a self, topic: &'a Entry) -> Result<Admitted<'a>> {
        topic.publishing.under_way.fetch_add(1, SeqCst);
        let admitted = Admitted { topic, state: self };
        self.check_open()?;
        Ok(admitted)
    }

    /// Runs an append of up to `offered` records, and counts what it says that it has published.
    #[inline(always)]
    pub(crate) fn publishing<T>(
        &self,
        topic: &Entry,
        offered: usize,
        append: impl FnOnce() -> (usize, T),
    ) -> T {
        let local = self.shared.thread();
        let counters = [&self.follow_ups, &topic.publishing.follow_ups];
        let _follow_up = local
            .is_inside()
            .then(|| counters.map(|c| c.begin(offered as u64)));
        let (published, outcome) = append();
        local.add(Count::Published, published as u64);
        outcome
    }

    /// Has every subscription, now or later, end after the call that it is in.
    pub(crate) fn stop_consumers(&self) {
        self.enter(Phase::Draining);
        self.is_stopping.store(true, SeqCst);
        self.consumers().iter().for_each(|control| control.halt());
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    #[inline]
    pub(crate) fn in_handler(&self) -> bool {
        self.shared.thread().is_inside()
    }

    /// A handler that waits for room may be the very reader that it waits for.
    pub(crate) fn limit_in_handler(&self, limit: Duration) -> Duration {
        if self.in_handler() {
            limit.min(self.timeout)
        } else {
            limit
        }
    }

    /// The phase is checked under the lock, so shutdown sees every subscription that is added.
    pub(crate) fn add(&self, control: &Arc<ConsumerControl>) -> Result<()> {
        let mut consumers = self.consumers.lock();
        self.check_open()?;
        consumers.insert(Arc::as_ptr(control).addr(), control.clone());
        drop(consumers);
        if self.is_stopping() {
            control.halt();
        }
        if let Some(group) = control.group_id() {
            self.unfinished.resumed(&group);
        }
        self.consumers_changed.notify();
        Ok(())
    }

    pub(crate) fn remove(&self, control: &Arc<ConsumerControl>) {
        self.consumers.lock().remove(&Arc::as_ptr(control).addr());
    }

    /// Whether some subscription cannot run while this thread blocks.
    pub(crate) fn needs_current_thread(&self) -> bool {
        self.consumers()
            .iter()
            .any(|control| control.needs_current_thread())
    }

    /// Records that the caller waits for the feeds, until the result is dropped.
    ///
    /// A feed may be waiting for room in a receiver that the caller would read next. It then finds
    /// the circle, and uses the receiver's headroom.
    pub(crate) fn wait_for_feeds(&self, blocks: bool) -> Option<Waiting> {
        let consumers = self.consumers();
        let feeds: Actors = consumers.iter().flat_map(|c| c.workers()).collect();
        if feeds.is_empty() {
            return None;
        }
        // A main loop counts as the reader of every receiver that has yet to be read.
        let _role = Actor::MAIN_LOOP.play();
        graph::wait_for_work(blocks, || feeds)
    }

    pub(crate) fn consumers(&self) -> Vec<Arc<ConsumerControl>> {
        self.consumers.lock().values().cloned().collect()
    }
}

pub(crate) struct Admitted<'a> {
    topic: &'a Entry,
    state: &'a BrokerState,
}

impl Drop for Admitted<'_> {
    #[inline]
    fn drop(&mut self) {
        self.topic.publishing.under_way.fetch_sub(1, SeqCst);
        if self.state.phase() != Phase::Open {
            self.state.changed.notify();
        }
    }
}

/// Counts work that a flush under way may have missed.
#[derive(Default)]
pub(crate) struct FollowUps {
    pub(crate) begun: AtomicU64,
    pub(crate) done: AtomicU64,
}

impl FollowUps {
    pub(crate) fn begin(&self, count: u64) -> FollowUp<'_> {
        self.begun.fetch_add(count, SeqCst);
        FollowUp(self, count)
    }
}

pub(crate) struct FollowUp<'a>(&'a FollowUps, u64);

impl Drop for FollowUp<'_> {
    fn drop(&mut self) {
        self.0.done.fetch_add(self.1, SeqCst);
    }
}
