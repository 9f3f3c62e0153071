//! The work of the store's one thread: timed fsyncs, and retention by age.
//!
//! Each chore is planned for one topic, so a busy topic causes no work on the idle ones.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::topic::TopicDir;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::sync::{Condvar, Mutex, next_id};
use crate::store::TopicError;

/// Records are checked for age eight times in their life, but within these bounds.
const SWEEP_AT_LEAST: Duration = Duration::from_millis(10);
const SWEEP_AT_MOST: Duration = Duration::from_secs(60);
/// When an fsync that could not be started is tried again.
const RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Chores {
    plan: Mutex<Plan>,
    changed: Condvar,
}

#[derive(Default)]
struct Plan {
    /// By time, and then by a number that tells equal times apart.
    due: BTreeMap<(Instant, u64), (Chore, Weak<TopicDir>)>,
    stopped: bool,
}

#[derive(Clone, Copy)]
enum Chore {
    Sync,
    /// With its number among the topic's sweeps. A newer one replaces it.
    Sweep(u64),
}

impl Chores {
    /// Plans the topic's next look at the age of its records, in place of any other.
    pub(super) fn plan_sweep(&self, topic: &Arc<TopicDir>) {
        let number = topic.sweeps.fetch_add(1, SeqCst) + 1;
        if let Some(age) = topic.settings().retention.and_then(|kept| kept.age) {
            let delay = (age / 8).clamp(SWEEP_AT_LEAST, SWEEP_AT_MOST);
            self.add(Chore::Sweep(number), topic, delay);
        }
    }

    /// Has everything written to the topic so far synced, at most `delay` from now.
    #[inline]
    pub(super) fn sync_within(&self, topic: &Arc<TopicDir>, delay: Duration) {
        if !topic.sync_planned.load(SeqCst) && !topic.sync_planned.swap(true, SeqCst) {
            self.add(Chore::Sync, topic, delay);
        }
    }

    fn add(&self, chore: Chore, topic: &Arc<TopicDir>, delay: Duration) {
        let when = (Instant::now() + delay, next_id());
        let mut plan = self.plan.lock();
        plan.due.insert(when, (chore, Arc::downgrade(topic)));
        if plan.due.keys().next() == Some(&when) {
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
            match plan.due.first_entry() {
                Some(first) if first.key().0 <= Instant::now() => {
                    let (chore, topic) = first.remove();
                    drop(plan);
                    if let Some(topic) = topic.upgrade() {
                        self.perform(chore, &topic);
                    }
                    plan = self.plan.lock();
                }
                first => {
                    let due = first.map(|first| first.key().0);
                    plan = self.changed.wait(plan, due);
                }
            }
        }
    }

    fn perform(&self, chore: Chore, topic: &Arc<TopicDir>) {
        match chore {
            Chore::Sync => {
                topic.sync_planned.store(false, SeqCst);
                match topic.sync() {
                    Ok(()) | Err(TopicError::UnknownTopic { .. }) => {}
                    Err(error @ TopicError::Unavailable { .. }) => {
                        tracing::warn!(target: "typebus", %error, "a timed fsync is put off");
                        self.sync_within(topic, RETRY);
                    }
                    Err(error) => {
                        tracing::error!(target: "typebus", %error, "a timed fsync failed");
                    }
                }
            }
            Chore::Sweep(number) if number == topic.sweeps.load(SeqCst) => {
                self.plan_sweep(topic);
                topic.apply_retention();
            }
            Chore::Sweep(_) => {}
        }
    }
}
