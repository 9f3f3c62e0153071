//! What others can see of a worker, and when its turn on a shared thread is over.

use std::sync::Arc;

use super::{Activity, Stamp, Tally};
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::runtime::wait::Signal;
use crate::runtime::wait::graph::Actor;

/// The most events in one turn, unless a pump allows fewer.
const EVENTS_PER_TURN: u64 = 4096;

#[derive(Debug)]
// The worker writes to it at every event, so it shares its cache lines with nothing.
#[repr(align(64))]
pub(crate) struct WorkerStatus {
    pub(crate) actor: Actor,
    pub(crate) activity: Activity,
    /// In a log, the number of the first event that it has not finished.
    pub(crate) finished: Tally,
    /// In a list, the `Stamp` of the last push that found it empty. It is used under the queue's lock.
    pub(crate) backlog_since: std::sync::atomic::AtomicU64,
    /// The most calls that it makes at a time under `concurrency`, or 0.
    pub(crate) max_calls: std::sync::atomic::AtomicUsize,
    /// Events that it has begun, if it shares its thread.
    begun: Tally,
    /// What `begun` may reach in this turn. It orders nothing, so a model checker need not see it.
    turn_limit: std::sync::atomic::AtomicU64,
    /// `begun` and the clock when this turn started.
    turn_began: (AtomicU64, AtomicU64),
    /// Whether a pump has set the limit of the coming turn.
    is_limited: AtomicBool,
    own_thread: AtomicBool,
    running: AtomicBool,
    watched: AtomicBool,
    /// Tells the handlers that wait for this worker that it has lost its thread.
    watcher: Mutex<Option<Arc<Signal>>>,
}

impl WorkerStatus {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            actor: Actor::new(),
            activity: Activity::default(),
            finished: Tally::default(),
            backlog_since: Default::default(),
            max_calls: Default::default(),
            begun: Tally::default(),
            turn_limit: Default::default(),
            turn_began: Default::default(),
            is_limited: AtomicBool::new(false),
            own_thread: AtomicBool::new(false),
            running: AtomicBool::new(false),
            watched: AtomicBool::new(false),
            watcher: Mutex::default(),
        })
    }

    pub(crate) fn give_own_thread(&self) {
        self.own_thread.store(true, Ordering::Relaxed);
    }

    /// Whether the worker shares its thread with nobody, and so need never yield it.
    #[inline]
    pub(crate) fn has_own_thread(&self) -> bool {
        self.own_thread.load(Ordering::Relaxed)
    }

    /// Whether the worker has a thread now. If it loses it, `watcher` is notified.
    pub(crate) fn watch_thread(&self, watcher: &Arc<Signal>) -> bool {
        self.has_own_thread() || {
            self.watcher.lock().get_or_insert_with(|| watcher.clone());
            // SeqCst, with `end_turn`: either we see it stopped, or it sees us watching.
            self.watched.store(true, Ordering::SeqCst);
            self.running.load(Ordering::SeqCst)
        }
    }

    /// Lets the coming turn begin at most `events`. Call it on the thread that will run the turn.
    pub(crate) fn limit_turn(&self, events: u64) {
        self.is_limited.store(true, Ordering::Relaxed);
        self.turn_limit
            .store(self.begun() + events, Ordering::Relaxed);
    }

    /// Ends a limited turn early, from any thread.
    pub(crate) fn interrupt_turn(&self) {
        self.turn_limit.store(0, Ordering::Relaxed);
    }

    pub(crate) fn begin_turn(&self) {
        if !self.is_limited.load(Ordering::Relaxed) {
            self.turn_limit
                .store(self.begun() + EVENTS_PER_TURN, Ordering::Relaxed);
        }
        self.turn_began.0.store(self.begun(), Ordering::Relaxed);
        self.turn_began.1.store(Stamp::now().0, Ordering::Relaxed);
        self.running.store(true, Ordering::Release);
    }

    pub(crate) fn end_turn(&self) {
        self.is_limited.store(false, Ordering::Relaxed);
        self.running.store(false, Ordering::SeqCst);
        if self.watched.load(Ordering::SeqCst) && self.watched.swap(false, Ordering::SeqCst) {
            let watcher = self.watcher.lock().clone();
            watcher.inspect(|watcher| watcher.notify());
        }
    }

    /// Whether a worker that shares its thread should yield before it begins another event: it has
    /// reached its limit, or the clock, which was read `now`, has ticked since the turn began.
    #[inline(always)]
    pub(crate) fn turn_is_over(&self, now: Option<Stamp>) -> bool {
        self.begun() >= self.turn_limit.load(Ordering::Relaxed)
            || now.is_some_and(|now| {
                now.0 != self.turn_began.1.load(Ordering::Relaxed)
                    && self.begun() > self.turn_began.0.load(Ordering::Relaxed)
            })
    }

    #[inline(always)]
    pub(crate) fn begun(&self) -> u64 {
        self.begun.get()
    }

    #[inline(always)]
    pub(crate) fn begin_events(&self, events: usize) {
        self.begun.add(events as u64);
    }
}
