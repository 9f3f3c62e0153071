//! The work of the store's one thread: timed fsyncs, and retention by age.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::topic::TopicDir;
use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::sync::{Condvar, Mutex};

/// Records are checked for age eight times in their life, but within these bounds.
const SWEEP_AT_LEAST: Duration = Duration::from_millis(10);
const SWEEP_AT_MOST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Chores {
    /// Whether `plan.sync` is set. It is cleared before the fsyncs begin, so a write that finds it
    /// set is covered by them.
    sync_planned: AtomicBool,
    plan: Mutex<Plan>,
    changed: Condvar,
}

#[derive(Default)]
struct Plan {
    topics: Vec<Arc<TopicDir>>,
    sync: Option<Instant>,
    sweep: Option<Instant>,
    stopped: bool,
}

fn next_sweep(topic: &TopicDir) -> Option<Instant> {
    let age = topic.settings.retention?.age?;
    Some(Instant::now() + (age / 8).clamp(SWEEP_AT_LEAST, SWEEP_AT_MOST))
}

fn earliest(times: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    times.into_iter().flatten().min()
}

impl Chores {
    pub(super) fn add(&self, topic: Arc<TopicDir>) {
        let mut plan = self.plan.lock();
        plan.sweep = earliest([plan.sweep, next_sweep(&topic)]);
        plan.topics.push(topic);
        self.changed.notify_one();
    }

    pub(super) fn remove(&self, name: &str) {
        self.plan.lock().topics.retain(|topic| topic.name != name);
    }

    pub(super) fn topics(&self) -> Vec<Arc<TopicDir>> {
        self.plan.lock().topics.clone()
    }

    /// Has everything written so far synced, at most `delay` from now. `delay` never varies.
    #[inline]
    pub(super) fn sync_within(&self, delay: Duration) {
        if !self.sync_planned.load(SeqCst) && !self.sync_planned.swap(true, SeqCst) {
            self.plan.lock().sync = Instant::now().checked_add(delay);
            self.changed.notify_one();
        }
    }

    pub(super) fn stop(&self) {
        self.plan.lock().stopped = true;
        self.changed.notify_one();
    }

    /// Does each chore when it is due, until `stop`.
    pub(super) fn run(&self) {
        let mut plan = self.plan.lock();
        while !plan.stopped {
            let now = Instant::now();
            let sync = plan.sync.take_if(|due| *due <= now).is_some();
            let sweep = plan.sweep.is_some_and(|due| due <= now);
            if !sync && !sweep {
                let due = earliest([plan.sync, plan.sweep]);
                plan = self.changed.wait(plan, due);
                continue;
            }
            let topics = plan.topics.clone();
            if sweep {
                plan.sweep = earliest(topics.iter().map(|topic| next_sweep(topic)));
            }
            drop(plan);
            if sync {
                self.sync_planned.store(false, SeqCst);
                for error in topics.iter().filter_map(|topic| topic.sync().err()) {
                    tracing::error!(target: "typebus", %error, "a timed fsync failed");
                }
            }
            if sweep {
                topics.iter().for_each(|topic| topic.apply_retention());
            }
            drop(topics);
            plan = self.plan.lock();
        }
    }
}
