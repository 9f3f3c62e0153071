//! Running handlers on the publisher's thread. Nested publishes wait their turn, so the stack stays flat.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use super::cascade::{Cascade, Deferred, HeldEpoch};
use crate::bus::core::Core;
use crate::bus::routing::{Route, RouteSnapshot};
use crate::event::Unsent;
use crate::queue::{Call, Epoch, Item, Job, Recipients};
use crate::runtime::lease::{Current, Lease};
use crate::runtime::unwind;
use crate::runtime::wait::{self, Hold};
use crate::worker::{Permit, ThreadState};

/// The most nested publishes that a thread keeps space for between cascades.
const KEPT_SPACE: usize = 1024;

type Boxed<'a> = Pin<Box<dyn Future<Output = ()> + Send + 'a>>;

/// Marks the thread as running inline handlers.
struct Frame<'a>(&'a ThreadState);

impl<'a> Frame<'a> {
    #[inline(always)]
    fn enter(thread: &'a ThreadState) -> Self {
        thread.inline.store(true, Relaxed);
        Self(thread)
    }
}

impl Drop for Frame<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.activity.rest();
        self.0.inline.store(false, Relaxed);
    }
}

/// What one publish on the general way leaves for the publisher's thread.
pub(super) struct InlineWork<'a> {
    /// The inline responder of a request. Its caller waits for it, so it is never deferred.
    pub(super) responder: Option<Recipients>,
    pub(super) lists: &'a [&'a Recipients],
    pub(super) evicted: Vec<Box<dyn Send + Sync>>,
}

/// The rest of a cascade, taken off its thread because a delivery has to wait and the publisher is async.
#[derive(Default)]
pub(super) struct Unfinished {
    jobs: VecDeque<Job>,
    dropped_last: Vec<Box<dyn Send + Sync>>,
    /// How many publishes have been nested in it.
    nested: u64,
    /// A flush and a shutdown wait for these.
    epochs: Vec<Arc<Epoch>>,
    _open: Option<Hold>,
}

impl Core {
    /// Whether one more nested publish would pass the limit.
    #[inline(always)]
    pub(in crate::bus) fn cascade_is_full(&self, thread: &ThreadState) -> bool {
        thread.inline.load(Relaxed)
            && thread.cascade.load(Relaxed) >= self.config.max_cascade as u64
    }

    /// The fast path's inline handlers. The event stays on the stack unless a delivery needs more than a call.
    #[inline(always)]
    pub(super) fn run_inline<const BLOCKS: bool>(
        &self,
        thread: &ThreadState,
        event: Unsent<'_>,
        handlers: &Recipients,
        snapshot: &RouteSnapshot,
    ) -> Option<Box<Unfinished>> {
        let _frame = Frame::enter(thread);
        thread.activity.begin();
        let mut call = Call::new(None, None);
        if let Some(stopped) = handlers.call_each(event.view(), &mut call, &thread.activity, thread)
        {
            self.defer_first(event, handlers, stopped, &mut call);
        } else {
            drop(event);
            if thread.cascade.load(Relaxed) == 0 {
                return None;
            }
        }
        self.run_deferred(thread, BLOCKS, snapshot.open.as_ref())
    }

    #[cold]
    fn defer_first(
        &self,
        event: Unsent<'_>,
        handlers: &Recipients,
        stopped: usize,
        call: &mut Call<'_>,
    ) {
        let item = Item::new(self.cascades.store(event), None, handlers.clone());
        let job = Job::resume(
            item,
            self.shared.thread().epoch(),
            stopped,
            call.take_result(),
        );
        self.cascades
            .current()
            .borrow_mut()
            .deferred
            .push_front(Deferred::Job(job));
    }

    /// Puts a nested publish of the fast path in this thread's cascade.
    #[inline(always)]
    pub(super) fn defer_leased<'a>(
        &'a self,
        thread: &Current<'a, ThreadState>,
        event: Unsent<'_>,
        snapshot: Lease<'a, RouteSnapshot, ThreadState>,
    ) {
        let epoch = self.count_nested(thread);
        let cascade = &mut *self.cascades.current().borrow_mut();
        let event = cascade.storage.store(event);
        cascade
            .deferred
            .push_back(Deferred::Leased(event, snapshot, epoch));
    }

    /// Counts a nested publish, sees to it that a flush waits for it, and returns its epoch.
    #[inline(always)]
    fn count_nested<'a>(&'a self, thread: &Current<'a, ThreadState>) -> u64 {
        thread
            .cascade
            .store(thread.cascade.load(Relaxed) + 1, Relaxed);
        if thread.epoch() != 0 {
            return thread.epoch();
        }
        let cascade = self.cascades.current();
        if let Some(held) = &cascade.borrow().epoch {
            return held.id();
        }
        let leased = thread
            .lease_another(&self.epochs.leased)
            .map(HeldEpoch::Leased);
        let held = leased.unwrap_or_else(|| HeldEpoch::Owned(self.epochs.hold(0)));
        // A lease that failed may have run destructors, whose own publishes have set it meanwhile.
        cascade.borrow_mut().epoch.get_or_insert(held).id()
    }

    /// Does a publish's inline work: now or, inside an inline handler, after the current event.
    pub(super) fn run_or_defer<'a>(
        &'a self,
        thread: &Current<'a, ThreadState>,
        item: Item,
        work: InlineWork<'_>,
        blocks: bool,
        open: Option<&Hold>,
    ) -> Option<Box<Unfinished>> {
        let is_nested = thread.inline.load(Relaxed);
        let is_deferred = is_nested && (!work.lists.is_empty() || work.responder.is_none());
        let epoch = if is_deferred {
            self.count_nested(thread)
        } else {
            thread.epoch()
        };
        let job = |mut item: Item, recipients| {
            item.recipients = recipients;
            Job::new(item, epoch)
        };
        let responder = work.responder.map(|responder| job(item.clone(), responder));
        let mut cascade = self.cascades.current().borrow_mut();
        if let [lists @ .., last] = work.lists {
            let jobs = lists.iter().map(|&list| job(item.clone(), list.clone()));
            cascade.deferred.extend(jobs.map(Deferred::Job));
            cascade
                .deferred
                .push_back(Deferred::Job(job(item, (*last).clone())));
        } else if responder.is_none() {
            cascade
                .deferred
                .push_back(Deferred::Job(job(item, Recipients::None)));
        }
        if is_deferred || !is_nested {
            cascade
                .deferred
                .extend(work.evicted.into_iter().map(Deferred::Drop));
        }
        drop(cascade);
        if let Some(responder) = responder {
            let mut unfinished = Unfinished::new(responder, open);
            if !is_nested {
                unfinished.take_over(self, thread);
            }
            return Some(unfinished);
        }
        if is_nested {
            return None;
        }
        let _frame = Frame::enter(thread);
        self.run_deferred(thread, blocks, open)
    }

    /// Gives an event to one inline handler alone, in the way of a publish.
    pub(in crate::bus) fn redeliver_inline(&self, mut item: Item) {
        let (thread, handler) = (
            self.shared.threads.current(),
            std::mem::take(&mut item.recipients),
        );
        let (responder, evicted) = (None, Vec::new());
        let work = InlineWork {
            responder,
            lists: &[&handler],
            evicted,
        };
        self.run_or_defer(&thread, item, work, true, None);
    }

    /// Delivers `items` at once, even inside an inline handler. `then` runs before what they publish.
    pub(in crate::bus) fn replay_inline(&self, items: Vec<Item>, then: impl FnOnce()) {
        let thread = self.shared.thread();
        let frame = (!thread.inline.load(Relaxed)).then(|| Frame::enter(thread));
        for item in items {
            let mut job = Job::new(item, thread.epoch());
            thread.activity.begin();
            if !job.call_ready(&thread.activity, thread, None) {
                wait::block_on(self.run_job(&mut job));
            }
        }
        then();
        if frame.is_some() {
            self.run_deferred(thread, true, None);
        }
    }

    /// Empties this thread's cascade. If it must not block, it hands over what has to wait.
    #[inline(never)]
    fn run_deferred(
        &self,
        thread: &ThreadState,
        blocks: bool,
        open: Option<&Hold>,
    ) -> Option<Box<Unfinished>> {
        let (cascade, outer_epoch) = (self.cascades.current(), thread.epoch());
        let next = || cascade.borrow_mut().deferred.pop_front();
        let mut unfinished = None;
        loop {
            let mut job = match next() {
                Some(Deferred::Leased(event, snapshot, epoch)) => {
                    thread.set_epoch(epoch);
                    thread.activity.begin();
                    let (handlers, mut call) = (&snapshot.inline, Call::new(None, None));
                    let Some(stopped) =
                        handlers.call_each(event.view(), &mut call, &thread.activity, thread)
                    else {
                        let unreturned = cascade.borrow_mut().storage.take_back(event);
                        drop(unreturned);
                        continue;
                    };
                    Job::resume(
                        Item::new(event, None, handlers.clone()),
                        epoch,
                        stopped,
                        call.take_result(),
                    )
                }
                Some(Deferred::Job(job)) => job,
                Some(Deferred::Drop(value)) => {
                    unwind::discard(value);
                    continue;
                }
                None => {
                    // Letting go of a lease may run destructors, which may publish.
                    let epoch = cascade.borrow_mut().epoch.take();
                    thread.set_epoch(outer_epoch);
                    match epoch {
                        Some(_) => continue,
                        None => break,
                    }
                }
            };
            if let Some(rest) = self.finish_job(&mut job, thread, blocks) {
                let waits = unfinished.get_or_insert_with(|| Unfinished::empty(open));
                waits.jobs.push_back(job);
                waits.take_over(self, rest);
            }
        }
        if thread.cascade.load(Relaxed) > KEPT_SPACE as u64 {
            cascade.borrow_mut().deferred.shrink_to(KEPT_SPACE);
        }
        thread.cascade.store(0, Relaxed);
        unfinished
    }

    /// Returns the thread if the job is not finished, because it would have had to block.
    #[inline(never)]
    fn finish_job<'a>(
        &self,
        job: &mut Job,
        thread: &'a ThreadState,
        blocks: bool,
    ) -> Option<&'a ThreadState> {
        thread.set_epoch(job.epoch);
        thread.activity.begin();
        if !job.call_ready(&thread.activity, thread, None) {
            if !blocks {
                return Some(thread);
            }
            wait::block_on(self.run_job(job));
        }
        None
    }

    async fn run_job(&self, job: &mut Job) {
        let calling = |subscriber| self.shared.thread().activity.call(subscriber);
        job.run(calling, &mut Permit::default()).await;
    }
}

impl Unfinished {
    fn empty(open: Option<&Hold>) -> Box<Self> {
        let mut this = Box::<Self>::default();
        this._open = open.cloned();
        this
    }

    fn new(first: Job, open: Option<&Hold>) -> Box<Self> {
        let mut this = Self::empty(open);
        this.jobs.push_back(first);
        this
    }

    /// Moves the thread's cascade here, so that it can go on on another thread.
    fn take_over(&mut self, core: &Core, thread: &ThreadState) {
        let cascade = core.cascades.current();
        let take =
            |cascade: &mut Cascade<'_>| cascade.deferred.is_empty() && cascade.epoch.is_none();
        while !take(&mut cascade.borrow_mut()) {
            let next = cascade.borrow_mut().deferred.pop_front();
            match next {
                Some(Deferred::Leased(event, snapshot, epoch)) => {
                    let item = Item::new(event, None, snapshot.inline.clone());
                    self.jobs.push_back(Job::new(item, epoch));
                }
                Some(Deferred::Job(job)) => self.jobs.push_back(job),
                Some(Deferred::Drop(value)) => self.dropped_last.push(value),
                None => {
                    let held = cascade.borrow_mut().epoch.take();
                    self.epochs
                        .extend(held.as_ref().map(|held| core.epochs.hold(held.id())));
                }
            }
        }
        self.nested = self.nested.max(thread.cascade.load(Relaxed));
    }

    /// Sees every delivery through. If the future is dropped first, they are all still made, but a
    /// failure that would have been tried again after a backoff is final.
    ///
    /// It is boxed, as is each job's future, because nested requests have them all on one stack.
    #[inline(never)]
    pub(super) fn run<'a>(
        self: Box<Self>,
        core: &'a Core,
        route: &'a Route,
        blocks: bool,
    ) -> Boxed<'a> {
        Box::pin(self.run_jobs(core, route, blocks))
    }

    async fn run_jobs(mut self: Box<Self>, core: &Core, route: &Route, blocks: bool) {
        let all = pin!(async {
            while let Some(mut step) = self.next_step(core) {
                poll_fn(|cx| self.in_frame(core, || step.as_mut().poll(cx))).await;
            }
        });
        let mut all = FinishOnDrop(Some(all), core);
        poll_fn(|cx| match blocks {
            true => all.poll(cx),
            false => super::in_task(route, || all.poll(cx)),
        })
        .await;
    }

    #[inline(never)]
    fn next_step<'a>(&mut self, core: &'a Core) -> Option<Boxed<'a>> {
        if let Some(mut job) = self.jobs.pop_front() {
            return Some(Box::pin(async move { core.run_job(&mut job).await }));
        }
        let value = self.dropped_last.pop()?;
        Some(Box::pin(async { unwind::discard(value) }))
    }

    /// Runs one poll as part of an inline publish, and keeps what its handlers publish.
    fn in_frame(&mut self, core: &Core, poll: impl FnOnce() -> Poll<()>) -> Poll<()> {
        let thread = core.shared.thread();
        if thread.inline.load(Relaxed) {
            // A request from an inline handler. What the responder publishes joins that one's cascade.
            let depth = thread.request_depth.load(Relaxed);
            thread.request_depth.store(depth.saturating_add(1), Relaxed);
            let polled = poll();
            thread.request_depth.store(depth, Relaxed);
            return polled;
        }
        let _frame = Frame::enter(thread);
        thread.activity.begin();
        thread.cascade.store(self.nested, Relaxed);
        let polled = poll();
        self.take_over(core, thread);
        thread.cascade.store(0, Relaxed);
        polled
    }
}

struct FinishOnDrop<'a, F: Future<Output = ()>>(Option<Pin<&'a mut F>>, &'a Core);

impl<F: Future<Output = ()>> FinishOnDrop<'_, F> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // Taken out meanwhile, so that it is not polled again after a panic or its end.
        let Some(mut future) = self.0.take() else {
            return Poll::Ready(());
        };
        let polled = future.as_mut().poll(cx);
        self.0 = polled.is_pending().then_some(future);
        polled
    }
}

impl<F: Future<Output = ()>> Drop for FinishOnDrop<'_, F> {
    fn drop(&mut self) {
        if let Some(future) = self.0.take() {
            let hurried = &self.1.shared.thread().hurried;
            let before = hurried.swap(true, Relaxed);
            wait::block_on(future);
            hurried.store(before, Relaxed);
        }
    }
}
