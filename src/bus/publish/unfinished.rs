//! The rest of a cascade that an async publisher sees through, because a delivery has to wait.

use super::cascade::{Cascade, Deferred, NestedPublish};
use super::inline::Frame;
use crate::bus::core::Core;
use crate::bus::routing::Route;
use crate::queue::{Epoch, Item, Job};
use crate::runtime::unwind;
use crate::runtime::wait::{self, Hold};
use crate::worker::ThreadState;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

pub(in crate::bus) type Boxed<'a> = Pin<Box<dyn Future<Output = ()> + Send + 'a>>;

/// The rest of a cascade, taken off its thread because a delivery has to wait and the publisher is async.
#[derive(Default)]
pub(super) struct Unfinished {
    pub(super) jobs: VecDeque<Job>,
    dropped_last: Vec<Box<dyn Send + Sync>>,
    /// How many publishes have been nested in it.
    nested: u64,
    /// A flush and a shutdown wait for these.
    epochs: Vec<Arc<Epoch>>,
    _open: Option<Hold>,
}

impl Unfinished {
    pub(super) fn empty(open: Option<&Hold>) -> Box<Self> {
        let mut this = Box::<Self>::default();
        this._open = open.cloned();
        this
    }

    pub(super) fn new(first: Job, open: Option<&Hold>) -> Box<Self> {
        let mut this = Self::empty(open);
        this.jobs.push_back(first);
        this
    }

    /// Moves the thread's cascade here, so that it can go on on another thread.
    pub(super) fn take_over(&mut self, core: &Core, thread: &ThreadState) {
        let cascade = core.cascades.current();
        let is_over = |cascade: &Cascade<'_>| cascade.is_empty() && cascade.epoch.is_none();
        while !is_over(&cascade.borrow()) {
            let next = cascade.borrow_mut().pop();
            match next {
                Some(Deferred::Leased(NestedPublish {
                    event,
                    snapshot,
                    epoch,
                })) => {
                    let item = Item::new(event, None, snapshot.inline.clone());
                    self.jobs.push_back(Job::new(item, epoch));
                }
                Some(Deferred::Job(job)) => self.jobs.push_back(job),
                Some(Deferred::Drop(value)) => self.dropped_last.push(value),
                None => {
                    let held = cascade.borrow_mut().epoch.take();
                    self.epochs
                        .extend(held.as_ref().map(|held| core.epochs.hold(held.id)));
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
            false => super::as_task(route, || all.poll(cx)),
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
        if thread.is_inline() {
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
