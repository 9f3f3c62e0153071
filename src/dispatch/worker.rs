use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;
use std::{fmt, io};

use async_task::Runnable;

use crate::runtime::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use crate::runtime::sync::thread;
use crate::runtime::unwind;
use crate::runtime::wait::graph::Actor;
use crate::runtime::wait::{self, Signal};
use crate::worker::WorkerThreads;
use crate::worker::{Activity, Stamp, Tally};

/// A loop that takes events from a queue and calls handlers, in need of a thread.
///
/// It ends by itself when its subscriptions have ended. If it is dropped before that, the events
/// that it would have handled are counted as dropped.
#[must_use = "a worker does nothing until `spawn` or `on_ready` is called"]
pub struct Worker {
    name: String,
    status: Arc<WorkerStatus>,
    pub(super) crew: Arc<WorkerThreads>,
    job: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl Worker {
    /// `job` must never block for want of work: it returns `Pending`, and is woken.
    pub(crate) fn new(
        name: &str,
        status: Arc<WorkerStatus>,
        crew: &Arc<WorkerThreads>,
        job: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let name = name.replace(char::is_control, " ");
        Self {
            name,
            status,
            crew: crew.clone(),
            job: Box::pin(job),
        }
    }

    /// A name for its thread: the subscriber's, or the shard's number. It has no control characters.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs the worker on a new thread, which `shutdown` joins.
    ///
    /// # Errors
    /// If the thread cannot be started.
    pub fn spawn(self, thread: thread::Builder) -> io::Result<()> {
        self.status.own_thread.store(true, Ordering::Relaxed);
        let crew = self.crew.clone();
        let shift = crew.enlist();
        let job = self.into_future();
        let running = thread.spawn(move || {
            let _shift = shift;
            wait::block_on(job);
        })?;
        crew.adopt([running]);
        Ok(())
    }

    /// Runs the worker on somebody else's threads: `schedule` gets a [`Turn`] whenever there is work.
    ///
    /// `schedule` is called from any thread, often a publisher's, so it should only queue the turn.
    pub fn on_ready(self, schedule: impl Fn(Turn) + Send + Sync + 'static) {
        self.on_ready_holding((), schedule);
    }

    /// As `on_ready`, and drops `held` when the worker ends.
    pub(super) fn on_ready_holding(
        self,
        held: impl Send + 'static,
        schedule: impl Fn(Turn) + Send + Sync + 'static,
    ) {
        let status = self.status.clone();
        let job = self.into_future();
        let job = async move {
            let _held = held;
            job.await;
        };
        let schedule = move |turn| unwind::contain("a dispatcher", || schedule(Turn(turn)));
        let (first, task) = async_task::Builder::new()
            .metadata(status)
            .spawn(|_| job, schedule);
        task.detach();
        first.schedule();
    }

    pub(super) fn into_future(self) -> impl Future<Output = ()> + Send {
        let Self {
            status, mut job, ..
        } = self;
        poll_fn(move |cx| {
            let _role = status.actor.play();
            status.occupy();
            let mut poll = Poll::Ready(());
            unwind::contain("a worker", || poll = job.as_mut().poll(cx));
            status.vacate();
            poll
        })
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

/// A worker's claim to a thread for a short while. Dropping it unrun ends the worker.
#[must_use = "dropping a turn ends its worker: call `run`"]
pub struct Turn(Runnable<Arc<WorkerStatus>>);

impl Turn {
    /// Handles events until there are none, or for a few milliseconds. It never panics.
    ///
    /// A handler that takes longer is not interrupted. A retry's backoff ends the turn.
    pub fn run(self) {
        self.0.run();
    }

    /// Handles at most `events`. Returns how many it did, and when a deadline needs the worker woken.
    pub(super) fn run_keeping_time(self, events: u32) -> (u32, Option<(Instant, Waker)>) {
        let (status, waker) = (self.0.metadata().clone(), self.0.waker());
        status.allowance.store(events, Ordering::Relaxed);
        let before = status.begun();
        let ((), due) = wait::keeping_time(&waker, || self.run());
        (
            (status.begun() - before) as u32,
            due.map(|due| (due, waker)),
        )
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").finish_non_exhaustive()
    }
}

/// What others can see of a worker.
#[derive(Debug)]
// The worker writes to it at every event, so it shares its cache lines with nothing.
#[repr(align(64))]
pub(crate) struct WorkerStatus {
    pub(crate) actor: Actor,
    pub(crate) activity: Activity,
    /// Events that it has begun and finished with. On a shard, the rosters count the finished ones.
    begun: Tally,
    pub(crate) finished: Tally,
    own_thread: AtomicBool,
    running: AtomicBool,
    /// The most events that one turn may handle.
    allowance: AtomicU32,
    /// `begun` and the clock when this turn started.
    turn_began: (AtomicU64, AtomicU64),
    watched: AtomicBool,
    /// Tells a handler that waits for this worker that it has lost its thread.
    watcher: Option<Arc<Signal>>,
}

impl WorkerStatus {
    pub(crate) fn new(watcher: Option<Arc<Signal>>) -> Arc<Self> {
        Arc::new(Self {
            actor: Actor::new(),
            activity: Activity::default(),
            begun: Tally::default(),
            finished: Tally::default(),
            own_thread: AtomicBool::new(false),
            running: AtomicBool::new(false),
            allowance: AtomicU32::new(4096),
            turn_began: Default::default(),
            watched: AtomicBool::new(false),
            watcher,
        })
    }

    /// Whether the worker shares its thread with nobody, and so need never yield it.
    pub(crate) fn has_own_thread(&self) -> bool {
        self.own_thread.load(Ordering::Relaxed)
    }

    /// Whether the worker has a thread now. If it loses it, the watcher is notified.
    pub(crate) fn watch_thread(&self) -> bool {
        self.has_own_thread() || {
            // SeqCst, with `vacate`: either we see it stopped, or it sees us watching.
            self.watched.store(true, Ordering::SeqCst);
            self.running.load(Ordering::SeqCst)
        }
    }

    fn occupy(&self) {
        self.turn_began.0.store(self.begun(), Ordering::Relaxed);
        self.turn_began.1.store(Stamp::now().0, Ordering::Relaxed);
        self.running.store(true, Ordering::SeqCst);
    }

    /// Whether a worker that shares its thread should yield before it begins another event.
    #[inline]
    pub(crate) fn turn_is_over(&self, now: Option<Stamp>) -> bool {
        let events = self.begun_this_turn();
        events >= self.allowance.load(Ordering::Relaxed).into()
            || (events > 0
                && now.is_some_and(|now| now.0 != self.turn_began.1.load(Ordering::Relaxed)))
    }

    #[inline]
    fn begun_this_turn(&self) -> u64 {
        self.begun() - self.turn_began.0.load(Ordering::Relaxed)
    }

    fn vacate(&self) {
        self.running.store(false, Ordering::SeqCst);
        if self.watched.load(Ordering::SeqCst)
            && self.watched.swap(false, Ordering::SeqCst)
            && let Some(watcher) = &self.watcher
        {
            watcher.notify();
        }
    }

    #[inline(always)]
    fn begun(&self) -> u64 {
        self.begun.get()
    }

    #[inline(always)]
    pub(crate) fn begin_events(&self, events: usize) {
        self.begun.add(events as u64);
    }

    /// How many more events this turn may begin.
    #[inline]
    pub(crate) fn allowance_left(&self) -> usize {
        if self.has_own_thread() {
            return usize::MAX;
        }
        let allowance = u64::from(self.allowance.load(Ordering::Relaxed));
        allowance.saturating_sub(self.begun_this_turn()) as usize
    }
}
