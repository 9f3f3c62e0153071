//! A subscription as the source of a worker: it reads records, and hands them out as jobs.
//!
//! A handler that takes one record at a time is called right here, for as long as each delivery ends
//! with that call. Any other record becomes a [`Job`], and stays in the [`Window`] until it is
//! finished. All that is not about one record is in [`review`](super::review).

use std::pin::Pin;
use std::slice;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::control::{ConsumerControl, EndOffsets, FlushRequest};
use super::cursors::Cursors;
use super::failure::StoreBackoff;
use super::job::{Call, Callee, Content, Fate, Job, Origin, Waiting};
use super::relay::Relay;
use super::review::{Closed, Reply};
use super::window::Window;
use crate::event::Event;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::wait::graph::Actor;
use crate::runtime::wait::{self, Listener, Signal};
use crate::store::memory::MAX_CHUNK;
use crate::store::{Fetched, Position, Result};
use crate::topic::offload::Offloaded;
use crate::worker::{CallResult, Clock, Count, Draw, Permit, Source, Stamp, WorkerStatus};

/// A read of fewer records says that the subscriber is right behind the publisher.
pub(super) const SMALL_READ: usize = 256;
/// About what it costs to put a thread to sleep and wake it.
const GATHER: Duration = Duration::from_micros(8);
/// The size of a read under `concurrency`. It is small, so that many partitions fit in the window.
#[cfg(feature = "tokio")]
const CONCURRENT_READ: usize = 64;
/// How long a full partition holds up the reading before it is paused. On Kafka a pause throws away
/// what the client has fetched ahead, so one that is draining quickly is waited for instead.
const PAUSE_AFTER: Duration = Duration::from_millis(100);
/// How far a feed may be ahead of its commits.
const FEED_WINDOW: usize = 65_536;

/// The window under `concurrency` holds this many times one partition's largest share.
#[cfg(feature = "tokio")]
const SHARES_IN_WINDOW: usize = 4;

/// How many records a subscription with `concurrency` may be ahead of its commits, in all partitions.
#[cfg(feature = "tokio")]
pub(super) fn read_ahead(calls: usize) -> usize {
    SHARES_IN_WINDOW * (calls * CONCURRENT_READ).max(2048)
}

/// A call to the store that is on another thread, or the pause after one that failed.
pub(super) type StoreCall = Pin<Box<dyn Future<Output = Result<Reply>> + Send>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Reading,
    /// The group wants a partition, so the jobs are being called back.
    Releasing,
    /// The jobs are being called back for good.
    Ending,
    Closed,
}

pub(super) struct Runner<E: Event, C: Call<E>> {
    pub(super) control: Arc<ConsumerControl>,
    status: Arc<WorkerStatus>,
    pub(super) cursors: Offloaded<Cursors<E>>,
    pub(super) store_call: Option<StoreCall>,
    pub(super) backoff: StoreBackoff,
    pub(super) stage: Stage,
    pub(super) closed: Option<Closed>,

    /// Whether handlers are called here, with no job.
    is_direct: bool,
    read_size: usize,
    pub(super) was_small_read: bool,
    /// When progress was last marked.
    pub(super) marked_at: Stamp,

    pub(super) window: Window,
    window_limit: usize,
    /// It runs from the start of a wait for a full partition, on `clock`.
    pause_timer: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    clock: Clock,
    /// Whether the operator has been told that a partition was paused, and that the window was full.
    pub(super) has_logged_pause: bool,
    has_logged_full: bool,
    pub(super) waiting: Waiting<E, C>,
    /// The job whose record is being committed before it is handled, or has been.
    pub(super) committing: Option<Job<E, C>>,
    pub(super) relay: Option<Relay<Job<E, C>>>,
    /// Jobs that the worker has, with the one that is `committing`.
    pub(super) lent: usize,
    /// Unfinished jobs that are redeliveries.
    pub(super) redeliveries: usize,
    /// Records that have been counted, and that the commits will not pass.
    pub(super) counted: u64,

    /// The generation of the control's signal when its requests were last taken.
    pub(super) seen: u64,
    /// They listen to the control, and to the topics.
    pub(super) news: [Listener<Arc<Signal>>; 2],
    pub(super) stop: Option<Arc<EndOffsets>>,
    /// Records to handle before a flush or the stop is worth another look.
    pub(super) check_in: u64,
    /// It is dropped before the flushes, so that they find the subscription released.
    pub(super) callee: Arc<Callee<E, C>>,
    pub(super) flushes: Vec<FlushRequest>,
    /// Flushes that wait only for the commit.
    pub(super) caught_up: Vec<FlushRequest>,
}

enum Step<J> {
    Job(J),
    Again,
    Wait,
}

impl<E: Event, C: Call<E>> Runner<E, C> {
    pub(super) fn new(
        callee: Arc<Callee<E, C>>,
        status: Arc<WorkerStatus>,
        cursors: Cursors<E>,
        draw: &Draw,
        clock: Clock,
        relay: Option<Relay<Job<E, C>>>,
    ) -> Self {
        let (read_size, window_limit, shares) = match draw {
            Draw::OneByOne => (MAX_CHUNK, FEED_WINDOW, None),
            Draw::Batches(_) => (MAX_CHUNK, usize::MAX, None),
            #[cfg(feature = "tokio")]
            Draw::ByKey(limits) => {
                let shares = super::window::Shares {
                    total: limits.jobs,
                    largest: limits.jobs / SHARES_IN_WINDOW,
                    read_size: CONCURRENT_READ,
                };
                (CONCURRENT_READ, limits.jobs, Some(shares))
            }
        };
        let control = callee.control.clone();
        Self {
            news: [Listener::new(control.changed.clone()), cursors.woken()],
            control,
            status,
            cursors: Offloaded::new(cursors),
            store_call: None,
            backoff: StoreBackoff::default(),
            stage: Stage::Reading,
            closed: None,
            is_direct: matches!(draw, Draw::OneByOne) && relay.is_none() && !callee.commits_first,
            read_size,
            was_small_read: false,
            marked_at: Stamp::now(),
            window: Window::new(shares),
            window_limit,
            pause_timer: None,
            clock,
            has_logged_pause: false,
            has_logged_full: false,
            waiting: Waiting::new(shares.is_some()),
            committing: None,
            relay,
            lent: 0,
            redeliveries: 0,
            counted: 0,
            seen: 0,
            stop: None,
            check_in: 0,
            callee,
            flushes: Vec::new(),
            caught_up: Vec::new(),
        }
    }

    /// Takes one step towards the next job.
    fn step(&mut self, cx: &mut Context<'_>) -> Step<Job<E, C>> {
        if self.stage != Stage::Reading {
            let is_due = self.lent == 0 && self.owes_redeliveries();
            let job = is_due.then(|| self.take_redelivery()).flatten();
            return job.map_or(Step::Wait, Step::Job);
        }
        if let Some(job) = self.waiting.begin() {
            return Step::Job(job);
        }
        let job = match self.take_redelivery() {
            Some(job) => job,
            None => match self.read(cx) {
                Step::Job(job) => job,
                other => return other,
            },
        };
        self.waiting.push(job);
        self.waiting.begin().map_or(Step::Again, Step::Job)
    }

    fn take_redelivery(&mut self) -> Option<Job<E, C>> {
        let (record, cause) = self.callee.failures().next_redelivery()?;
        let mut job = Job::new(&self.callee, Content::Record(record), None);
        job.cause = cause;
        self.redeliveries += 1;
        Some(job)
    }

    /// Deals with the next records in hand, or reads more.
    fn read(&mut self, cx: &mut Context<'_>) -> Step<Job<E, C>> {
        if self.window.len() >= self.window_limit {
            if self.window.has_shares() && !std::mem::replace(&mut self.has_logged_full, true) {
                let subscriber = &self.control.subscriber.name;
                tracing::warn!(target: "typebus", ?subscriber, "all partitions wait, since together they have been read as far ahead of their commits as they may; later cases are not logged");
            }
            return Step::Wait;
        }
        let front = self.cursors.get().current().and_then(|cursor| {
            let front = cursor.batch.front()?;
            // A record with a span needs a job, which looks the span up.
            let is_plain = matches!(front, Fetched::Run(_)) && cursor.topic().spans.is_empty();
            Some((cursor.topic().id, front.position(), is_plain))
        });
        let Some((topic, at, is_plain)) = front else {
            return self.fetch(cx);
        };
        let end_of = |ends: &EndOffsets| ends.at(topic, at.partition);
        if (self.stop.as_deref()).is_some_and(|stop| at.offset >= end_of(stop)) {
            let unwanted = self.cursors.get().in_hand().batch.pop_front();
            self.control.subscriber.shared.discard(unwanted);
            self.check_in = self.check_in.saturating_sub(1);
            return Step::Again;
        }
        if !(self.is_direct && is_plain) {
            return Step::Job(self.take_front());
        }
        let flushes = self.flushes.iter().filter_map(|flush| flush.ends.upgrade());
        let ends = flushes.chain(self.stop.clone()).map(|ends| end_of(&ends));
        let barrier = ends.filter(|&end| end > at.offset).min();
        let Some(first) = self.call_run(at, barrier.unwrap_or(u64::MAX), cx) else {
            return Step::Again;
        };
        let mut job = self.take_front();
        job.first = Some(first);
        Step::Job(job)
    }

    fn fetch(&mut self, cx: &mut Context<'_>) -> Step<Job<E, C>> {
        if self.window.has_full_partition() {
            let is_new = self.window.take_is_new_wait();
            let earlier = self.pause_timer.take().filter(|_| !is_new);
            let mut timer =
                earlier.unwrap_or_else(|| Box::pin(self.clock.sleep(Some(PAUSE_AFTER))));
            if timer.as_mut().poll(cx).is_pending() {
                self.pause_timer = Some(timer);
                return Step::Wait;
            }
            self.window.pause_full_partitions();
            return Step::Again;
        }
        // Reading each record as it is written, and being woken for it, would slow the publisher.
        if std::mem::take(&mut self.was_small_read) {
            wait::linger(GATHER);
        }
        if !self.cursors.get().is_ready() {
            return Step::Wait;
        }
        let most = self.read_size;
        self.call_store(move |cursors| cursors.poll(most).map(Reply::Found));
        Step::Again
    }

    /// The hot loop: calls the handler with the run in hand, which begins `at`, until something else
    /// needs a look or it reaches `barrier`. Returns the first attempt of a delivery that needs more.
    #[inline(never)]
    fn call_run(&mut self, at: Position, barrier: u64, cx: &mut Context<'_>) -> Option<CallResult> {
        let (control, status, call) = (&*self.control, &*self.status, self.callee.call());
        let (cursors, shares_thread) = (self.cursors.get(), !status.has_own_thread());
        let cursor = cursors.in_hand();
        let Some(Fetched::Run(run)) = cursor.batch.front_mut() else {
            unreachable!("`at` is in a run");
        };
        let place = &cursor.progress.next_offsets[at.partition as usize];
        let (mut next, mut delivered) = (at, 0);
        let unfinished = loop {
            match call(slice::from_ref(&run.first)).poll_once(cx, None) {
                CallResult::Done => delivered += 1,
                first => break Some(first),
            }
            next.offset = run.first.offset() + 1;
            place.store(next.offset, Relaxed);
            cursor.session.advance(next);
            status.begin_events(1);
            if !run.advance() {
                control.subscriber.shared.discard(cursor.batch.pop_front());
                break None;
            }
            let now = Stamp::now();
            if now != self.marked_at
                || (shares_thread && status.turn_is_over(Some(now)))
                || run.first.offset() >= barrier
                || control.changed.generation() != self.seen
                || cursor.session.revoked()
            {
                break None;
            }
        };
        control.subscriber.count(Count::Delivered, delivered);
        self.check_in = self.check_in.saturating_sub(delivered);
        if delivered > 0 {
            let topic = cursor.topic().id;
            cursors.passed(topic, next);
        }
        unfinished
    }

    /// Makes a job of the first record in hand.
    fn take_front(&mut self) -> Job<E, C> {
        let cursor = self.cursors.get().in_hand();
        let front = cursor.batch.pop_front().expect("a record is in hand");
        let (at, topic) = (front.position(), cursor.topic().clone());
        let content = match front {
            Fetched::Undecodable(bad) => Content::Undecodable(bad.into()),
            Fetched::Run(mut run) => {
                let record = run.first.clone();
                match run.advance() {
                    true => cursor.batch.push_front(Fetched::Run(run)),
                    false => self.control.subscriber.shared.discard([run]),
                }
                Content::Record(record)
            }
        };
        let origin = Origin {
            slot: self.window.add((topic.id, at.partition), at.offset + 1),
            letters: cursor.letters.clone(),
            topic,
        };
        Job::new(&self.callee, content, Some(origin))
    }

    /// Lets the commit pass the job's record.
    pub(super) fn conclude(&mut self, job: Job<E, C>) {
        match job.slot() {
            Some(slot) => self.window.finish(slot),
            None => self.redeliveries -= 1,
        }
        self.check_in = self.check_in.saturating_sub(1);
        self.control.subscriber.shared.discard([job]);
    }

    /// Starts the commit that must come before the job's call, or else returns the job.
    fn commit_first(&mut self, job: Job<E, C>) -> Option<Job<E, C>> {
        let is_due = self.callee.commits_first && job.first.is_none();
        let Some(slot) = job.slot().filter(|_| is_due) else {
            return Some(job);
        };
        let (topic, mut next) = (slot.partition.0, job.position());
        next.offset += 1;
        self.committing = Some(job);
        self.call_store(move |cursors| cursors.commit_at(topic, next).map(|()| Reply::Done));
        None
    }

    /// Starts to mark progress, once in each tick of the clock, and says whether it did.
    fn mark_at_tick(&mut self, now: Stamp) -> bool {
        std::mem::replace(&mut self.marked_at, now) != now && self.mark()
    }
}

impl<E: Event, C: Call<E>> Source for Runner<E, C> {
    type Job = Job<E, C>;

    fn poll_next(&mut self, cx: &mut Context<'_>, is_filling: bool) -> Poll<Option<Job<E, C>>> {
        loop {
            ready!(self.poll_review(cx));
            if self.stage == Stage::Closed {
                return Poll::Ready(None);
            } else if let Some(job) = self.committing.take() {
                return Poll::Ready(Some(job));
            }
            let now = Stamp::now();
            if self.mark_at_tick(now) {
                continue;
            }
            if !is_filling && !self.status.has_own_thread() && self.status.turn_is_over(Some(now)) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            match self.step(cx) {
                Step::Job(job) => {
                    self.lent += 1;
                    self.status.begin_events(1);
                    if let Some(job) = self.commit_first(job) {
                        return Poll::Ready(Some(job));
                    }
                }
                Step::Again => {}
                Step::Wait if self.mark() || self.poll_news(cx) => {}
                Step::Wait => return Poll::Pending,
            }
        }
    }

    fn tend(&mut self, cx: &mut Context<'_>) {
        while self.poll_review(cx).is_ready() && self.stage != Stage::Closed {
            // A mark for every record would slow an async handler that takes them one by one.
            let is_marking = match self.is_direct {
                true => self.mark_at_tick(Stamp::now()),
                false => self.mark(),
            };
            if !is_marking && !self.poll_news(cx) {
                return;
            }
        }
    }

    async fn deliver(job: &mut Job<E, C>, permit: &mut Permit) {
        Job::deliver(slice::from_mut(job), permit).await;
    }

    async fn deliver_batch(jobs: &mut [Job<E, C>]) {
        Job::deliver(jobs, &mut Permit::default()).await;
    }

    fn age(&self, job: &Job<E, C>) -> Duration {
        let age = job
            .record()
            .and_then(|record| record.timestamp().elapsed().ok());
        age.unwrap_or_default()
    }

    fn finish(&mut self, mut job: Job<E, C>) {
        self.lent -= 1;
        self.waiting.end(&mut job);
        match (job.fate, &mut self.relay) {
            (Fate::Relayed, Some(relay)) => relay.push(job),
            (Fate::Finished | Fate::Relayed, _) => self.conclude(job),
            (Fate::Unhandled, _) => self.waiting.put_back(job),
            (Fate::Last, _) => {
                self.counted += u64::from(job.origin.is_some());
                self.enter(Stage::Ending);
                self.control.subscriber.shared.discard([job]);
            }
        }
    }

    fn is_awaited(&mut self, _: &Job<E, C>) -> bool {
        let is_flushed = self.flushes.iter().any(FlushRequest::is_live);
        let is_awaited = is_flushed || self.stop.is_some() || self.stage != Stage::Reading;
        // A read that is under way may bring more for the batch.
        is_awaited && self.store_call.is_none()
    }

    fn actor(&self, job: &Job<E, C>) -> Actor {
        let worker = self.status.actor;
        job.key.as_ref().map_or(worker, |key| worker.for_key(key))
    }
}
