//! How the rest of the program talks to a running subscription.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::catalog::Catalog;
use super::log::Entry;
use super::names::Glob;
use crate::delivery::{Control, Subscriber};
use crate::dispatch::Dispatcher;
use crate::store::Result;
use crate::sync::Mutex;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::Relaxed;
use crate::wait::{Hold, Signal};

/// Where some topics ended at one moment. A topic that is not here had no records.
#[derive(Default)]
pub(super) struct Ends(HashMap<u64, Vec<u64>>);

impl Ends {
    pub(super) fn of(topics: &[Arc<Entry>]) -> Result<Self> {
        let mut ends = Self::default();
        for topic in topics {
            match topic.ends() {
                Err(crate::store::TopicError::UnknownTopic { .. }) => {}
                found => drop(ends.0.insert(topic.id, found?)),
            }
        }
        Ok(ends)
    }

    pub(super) fn get(&self, topic: &Entry) -> Option<&[u64]> {
        self.0.get(&topic.id).map(Vec::as_slice)
    }

    pub(super) fn at(&self, topic: &Entry, partition: u32) -> u64 {
        self.get(topic).map_or(0, |ends| ends[partition as usize])
    }

    pub(super) fn total(&self) -> u64 {
        self.0.values().flatten().sum()
    }
}

/// A flush that waits for one subscription. Dropping it says that the subscription has caught up.
pub(super) struct Probe {
    /// Gone if the flush has given up.
    pub(super) ends: Weak<Ends>,
    pub(super) _hold: Hold,
}

/// The next offset that a subscription will handle in each partition of one topic.
#[derive(Clone)]
pub(super) struct Gauge {
    pub(super) topic: Arc<Entry>,
    /// For a member, 0 until it has handled a record of that partition.
    pub(super) places: Arc<[AtomicU64]>,
}

pub(super) struct Link {
    pub(super) subscriber: Arc<Subscriber>,
    pub(super) group: Option<String>,
    pub(super) pattern: Option<Glob>,
    /// Notified when the runner has something to look at other than records.
    pub(super) changed: Signal,
    catalog: Weak<Catalog>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Once cancelled, the records that it is still owed.
    stop: Option<Arc<Ends>>,
    probes: Vec<Probe>,
    gauges: Vec<Gauge>,
    /// `None` once the runner has ended.
    dispatcher: Option<Arc<dyn Dispatcher>>,
}

impl Link {
    pub(super) fn new(
        subscriber: Arc<Subscriber>,
        group: Option<String>,
        pattern: Option<Glob>,
        catalog: &Arc<Catalog>,
        dispatcher: Arc<dyn Dispatcher>,
    ) -> Arc<Self> {
        Arc::new(Self {
            subscriber,
            group,
            pattern,
            changed: Signal::default(),
            catalog: Arc::downgrade(catalog),
            state: Mutex::new(State {
                dispatcher: Some(dispatcher),
                ..State::default()
            }),
        })
    }

    pub(super) fn probe(&self, probe: Probe) {
        let mut state = self.state.lock();
        if state.dispatcher.is_some() {
            state.probes.retain(|probe| probe.ends.strong_count() > 0);
            state.probes.push(probe);
            drop(state);
            self.changed.notify();
        }
    }

    /// Moves new probes to `probes`, and says where to stop.
    pub(super) fn take_requests(&self, probes: &mut Vec<Probe>) -> Option<Arc<Ends>> {
        let mut state = self.state.lock();
        probes.append(&mut state.probes);
        state.stop.clone()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        let state = self.state.lock();
        state.stop.is_some() || state.dispatcher.is_none()
    }

    pub(super) fn stop_at(&self, ends: Arc<Ends>) {
        self.state.lock().stop.get_or_insert(ends);
        self.changed.notify();
    }

    pub(super) fn add_gauge(&self, gauge: Gauge) {
        self.state.lock().gauges.push(gauge);
    }

    pub(super) fn remove_gauge(&self, topic: &Entry) {
        // The runner's own handle on the topic outlives this, so no event is dropped here.
        self.state.lock().gauges.retain(|g| g.topic.id != topic.id);
    }

    /// Lets go of the topics and the dispatcher, and returns the flushes that were still waiting.
    pub(super) fn end(&self) -> Vec<Probe> {
        let ended = std::mem::take(&mut *self.state.lock());
        self.subscriber.hub.discard(ended.dispatcher);
        ended.probes
    }

    /// The records waiting for it, or for its group, by topic. Given `known` ends, it asks the
    /// store nothing, and so can only estimate for a group.
    pub(super) fn backlog(&self, known: Option<&Ends>) -> Vec<(u64, u64)> {
        let state = self.state.lock();
        let (gauges, stop) = (state.gauges.clone(), state.stop.clone());
        drop(state);
        let behind = |Gauge { topic, places }: &Gauge| {
            let ends = match stop.as_deref().or(known) {
                Some(ends) => ends.get(topic)?.to_vec(),
                None => topic.ends().ok()?,
            };
            let group = self.group.as_ref().filter(|_| known.is_none());
            let commits = group.and_then(|group| topic.log.committed(group).ok());
            let behind = |(index, end): (usize, u64)| {
                let commit = commits.as_ref().and_then(|commits| commits[index]);
                end.saturating_sub(places[index].load(Relaxed).max(commit.unwrap_or(0)))
            };
            Some((topic.id, ends.into_iter().enumerate().map(behind).sum()))
        };
        gauges.iter().filter_map(behind).collect()
    }

    fn topics(&self) -> Vec<Arc<Entry>> {
        match self.pattern.as_ref().zip(self.catalog.upgrade()) {
            // Also those that the runner has yet to notice.
            Some((pattern, catalog)) => {
                let mut topics = catalog.entries();
                topics.retain(|topic| pattern.matches(&topic.name));
                topics
            }
            None => self
                .state
                .lock()
                .gauges
                .iter()
                .map(|g| g.topic.clone())
                .collect(),
        }
    }
}

impl Control for Link {
    fn cancel(&self) {
        if self.is_cancelled() {
            return;
        }
        let owed = match self.group {
            Some(_) => Ok(Ends::default()),
            None => Ends::of(&self.topics()),
        };
        self.stop_at(owed.map(Arc::new).unwrap_or_else(|error| {
            let subscriber = &self.subscriber.name;
            tracing::warn!(target: "typebus", ?subscriber, %error, "a subscription ends without its backlog");
            Arc::default()
        }));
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
}

/// The records waiting for these subscriptions, counting each group's once.
pub(super) fn total_backlog(links: &[Arc<Link>], known: Option<&Ends>) -> u64 {
    let (mut alone, mut groups) = (0, HashMap::new());
    for link in links {
        for (topic, records) in link.backlog(known) {
            match &link.group {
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
