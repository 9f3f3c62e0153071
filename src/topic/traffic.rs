//! What is going on in a broker: whether it is open, and who publishes and consumes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::BrokerConfig;
use super::entry::Entry;
use super::link::Link;
use super::lost_commits::LostCommits;
use crate::delivery::{Control, Count, Deputy, Hub, Phase};
use crate::dispatch::Crew;
use crate::store::{Result, TopicError};
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::atomic::{AtomicU8, AtomicU64};
use crate::wait::Signal;

pub(super) struct Traffic {
    pub(super) hub: Arc<Hub>,
    pub(super) crew: Arc<Crew>,
    pub(super) deputy: Deputy,
    phase: AtomicU8,
    /// Notified when `phase` changes, and after that when an append ends.
    pub(super) changed: Signal,
    /// Notified when a feed begins to wait for its bus, and when a subscription begins to read a topic.
    pub(super) stalled: Arc<Signal>,
    pub(super) lost_commits: LostCommits,
    links: Mutex<BTreeMap<usize, Arc<Link>>>,
    /// Records that handlers have begun to publish, and members that have begun to join or leave: work that
    /// a flush under way may have missed.
    pub(super) follow_ups_begun: AtomicU64,
    pub(super) follow_ups_done: AtomicU64,
    pub(super) timeout: Duration,
}

impl Traffic {
    pub(super) fn new(config: &BrokerConfig) -> Self {
        Self {
            hub: Hub::new(config.name.clone(), config.dead_letter_limit, None),
            crew: Arc::default(),
            deputy: Deputy::default(),
            phase: AtomicU8::new(Phase::Open as u8),
            changed: Signal::default(),
            stalled: Arc::default(),
            lost_commits: LostCommits::default(),
            links: Mutex::default(),
            follow_ups_begun: AtomicU64::new(0),
            follow_ups_done: AtomicU64::new(0),
            timeout: config.timeout,
        }
    }

    #[inline]
    fn phase(&self) -> Phase {
        Phase::ALL[usize::from(self.phase.load(SeqCst))]
    }

    /// Moves shutdown on to `phase`.
    pub(super) fn enter(&self, phase: Phase) {
        self.hub.dead_letters.keep_apart();
        self.phase.fetch_max(phase as u8, SeqCst);
        self.changed.notify();
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        match self.phase().admits(|| self.hub.local()) {
            true => Ok(()),
            false => Err(TopicError::Closed),
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.phase() == Phase::Closed
    }

    /// Lets an append to a store of bytes begin. It counts itself before it looks at the phase, and
    /// shutdown changes the phase before it looks at the count, so shutdown misses none that succeeds.
    pub(super) fn admit<'a>(&'a self, topic: &'a Entry) -> Result<Admitted<'a>> {
        topic.publishing.under_way.fetch_add(1, SeqCst);
        let admitted = Admitted {
            topic,
            traffic: self,
        };
        self.check_open()?;
        Ok(admitted)
    }

    /// Runs an append of up to `offered` records, and counts what it says that it has published.
    #[inline(always)]
    pub(super) fn publishing<T>(&self, offered: usize, append: impl FnOnce() -> (usize, T)) -> T {
        let local = self.hub.local();
        let _follow_up = local.is_inside().then(|| self.follow_up(offered as u64));
        let (published, outcome) = append();
        local.add(Count::Published, published as u64);
        outcome
    }

    pub(super) fn follow_up(&self, count: u64) -> FollowUp<'_> {
        self.follow_ups_begun.fetch_add(count, SeqCst);
        FollowUp(self, count)
    }

    #[inline]
    pub(super) fn in_handler(&self) -> bool {
        self.hub.local().is_inside()
    }

    /// A handler that waits for room may be the very reader that it waits for.
    pub(super) fn limit_in_handler(&self, patience: Duration) -> Duration {
        if self.in_handler() {
            patience.min(self.timeout)
        } else {
            patience
        }
    }

    /// The phase is checked under the lock, so shutdown sees every subscription that is added.
    pub(super) fn add(&self, link: &Arc<Link>) -> Result<()> {
        let mut links = self.links.lock();
        self.check_open()?;
        links.insert(Arc::as_ptr(link).addr(), link.clone());
        drop(links);
        self.stalled.notify();
        Ok(())
    }

    pub(super) fn remove(&self, link: &Arc<Link>) {
        self.links.lock().remove(&Arc::as_ptr(link).addr());
    }

    /// Whether some subscription cannot run while this thread blocks.
    pub(super) fn needs_current_thread(&self) -> bool {
        self.links().iter().any(|link| link.needs_current_thread())
    }

    pub(super) fn links(&self) -> Vec<Arc<Link>> {
        self.links.lock().values().cloned().collect()
    }
}

pub(super) struct Admitted<'a> {
    topic: &'a Entry,
    traffic: &'a Traffic,
}

impl Drop for Admitted<'_> {
    #[inline]
    fn drop(&mut self) {
        self.topic.publishing.under_way.fetch_sub(1, SeqCst);
        if self.traffic.phase() != Phase::Open {
            self.traffic.changed.notify();
        }
    }
}

pub(super) struct FollowUp<'a>(&'a Traffic, u64);

impl Drop for FollowUp<'_> {
    fn drop(&mut self) {
        self.0.follow_ups_done.fetch_add(self.1, SeqCst);
    }
}
