use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::{fmt, io};

use async_task::Runnable;

use crate::runtime::sync::{self, thread};
use crate::runtime::time::Instant;
use crate::runtime::wait::graph::Actor;
use crate::runtime::{unwind, wait};
use crate::worker::{WorkerStatus, WorkerThreads};

/// A loop that takes events from a queue and calls handlers, in need of a thread.
///
/// It ends by itself when its subscriptions have ended. If it is dropped before that, the events
/// that it would have handled are counted as dropped.
#[must_use = "a worker does nothing until `spawn` or `on_ready` is called"]
pub struct Worker {
    name: String,
    status: Arc<WorkerStatus>,
    pub(super) threads: Arc<WorkerThreads>,
    job: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl Worker {
    /// `job` must never block for want of work: it returns `Pending`, and is woken.
    pub(crate) fn new(
        name: &str,
        status: Arc<WorkerStatus>,
        threads: &Arc<WorkerThreads>,
        job: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let name = name.replace(char::is_control, " ");
        Self {
            name,
            status,
            threads: threads.clone(),
            job: Box::pin(job),
        }
    }

    pub(super) fn status(&self) -> &Arc<WorkerStatus> {
        &self.status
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
        self.status.give_own_thread();
        let threads = self.threads.clone();
        let active = threads.activate();
        let job = self.into_future();
        let run = move || {
            let _active = active;
            wait::block_on(job);
        };
        threads.adopt([sync::spawn(thread, Box::new(run))?]);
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

    pub(crate) fn into_future(self) -> impl Future<Output = ()> + Send {
        let Self {
            status, mut job, ..
        } = self;
        poll_fn(move |cx| {
            let _role = status.actor.play();
            status.begin_turn();
            let mut poll = Poll::Ready(());
            unwind::contain("a worker", || poll = job.as_mut().poll(cx));
            status.end_turn();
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
        let _role = Actor::MAIN_LOOP.play();
        self.0.run();
    }

    /// As `run`, on a thread that runs nothing but turns.
    pub(super) fn run_on_pool(self) {
        self.0.run();
    }

    pub(super) fn status(&self) -> &Arc<WorkerStatus> {
        self.0.metadata()
    }

    /// Returns how many events it began, and when a deadline needs the worker woken.
    pub(super) fn run_keeping_time(self) -> (usize, Option<(Instant, Waker)>) {
        let (status, waker) = (self.status().clone(), self.0.waker());
        let before = status.begun();
        let ((), due) = wait::keeping_time(&waker, || self.run());
        (
            (status.begun() - before) as usize,
            due.map(|due| (due, waker)),
        )
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").finish_non_exhaustive()
    }
}
