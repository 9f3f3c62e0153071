//! Running handlers on the publisher's thread. Nested publishes wait their turn, so the stack stays flat.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::cascade::{Cascade, Deferred, NestedPublish};
use super::unfinished::Unfinished;
use crate::bus::core::Core;
use crate::bus::routing::{Route, RouteSnapshot};
use crate::event::{DeadEvent, Unsent};
use crate::queue::{Caller, Epoch, ErasedHandler, EventRef, Item, Job, Recipients, Stopped};
use crate::runtime::lease::Current;
use crate::runtime::wait::{self, Hold};
use crate::runtime::{cold_path, unwind};
use crate::worker::{CallResult, INLINE, Permit, ThreadState};

/// Where an async publisher is left the deliveries that have to wait. Without one, the thread blocks.
pub(super) type Handover<'a> = Option<&'a mut Option<Box<Unfinished>>>;

/// Marks the thread as running inline handlers.
pub(super) struct Frame<'a>(&'a ThreadState);

impl<'a> Frame<'a> {
    #[inline(always)]
    pub(super) fn enter(thread: &'a ThreadState) -> Self {
        thread.set_inline(true);
        Self(thread)
    }
}

impl Drop for Frame<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.activity.rest();
        self.0.set_inline(false);
    }
}

/// What one publish on the general way leaves for the publisher's thread.
pub(super) struct InlineWork<'a> {
    /// The inline responder of a request. Its caller waits for it, so it is never deferred.
    pub(super) responder: Option<Recipients>,
    pub(super) lists: &'a [&'a Recipients],
    /// The dead event that has made way for this one. Its destructor may publish another.
    pub(super) evicted: Option<DeadEvent>,
}

impl Core {
    /// Whether one more nested publish would pass the limit.
    #[inline(always)]
    pub(in crate::bus) fn cascade_is_full(&self, thread: &ThreadState) -> bool {
        thread.is_inline() && thread.cascade.load(Relaxed) >= self.config.max_cascade as u64
    }

    /// Goes on where the fast path's calls have stopped.
    #[cold]
    pub(super) fn go_on_inline(
        &self,
        thread: &ThreadState,
        event: Unsent<'_>,
        stopped: (&Arc<ErasedHandler>, CallResult),
        snapshot: &RouteSnapshot,
        handover: Handover<'_>,
    ) {
        let stopped = Caller::inline(thread).go_on(&snapshot.flat, stopped, event.view(), None);
        self.end_inline(
            thread,
            || self.cascades.store(event),
            stopped.map(|at| (&snapshot.inline, at)),
            snapshot,
            handover,
        );
    }

    /// Sees the event's other deliveries through, if its calls have `stopped`, and then the cascade.
    /// `keep` owns the event, and gives it a place to live if it needs one.
    #[inline(always)]
    pub(super) fn end_inline(
        &self,
        thread: &ThreadState,
        keep: impl FnOnce() -> EventRef,
        stopped: Option<(&Recipients, Stopped)>,
        snapshot: &RouteSnapshot,
        handover: Handover<'_>,
    ) {
        if let Some((handlers, stopped)) = stopped {
            cold_path();
            let item = Item::new(keep(), None, handlers.clone());
            let job = Job::resume(item, thread.epoch(), stopped);
            self.cascades.current().borrow_mut().push_front(job);
        } else {
            drop(keep);
            if thread.cascade.load(Relaxed) == 0 {
                return;
            }
        }
        self.run_deferred(thread, handover, snapshot.open.as_ref());
    }

    /// The fast path from an inline handler to other inline handlers, which wait their turn in this
    /// thread's cascade. It hands any other event back.
    #[inline(never)]
    pub(super) fn publish_nested<'a, 'e>(
        &'a self,
        thread: Current<'a, ThreadState>,
        route: &'a Route,
        event: Unsent<'e>,
    ) -> Option<Unsent<'e>> {
        let nested = thread.cascade.load(Relaxed);
        if thread.flags() == INLINE
            && nested < self.config.max_cascade as u64
            && let Some(snapshot) = thread.lease(&route.snapshot)
            && let handlers @ [_, ..] = &*snapshot.flat
            && let cascade = self.cascades.current()
            && let Some(epoch) = self.hold_epoch(thread, cascade)
        {
            thread.count_publish(handlers.len());
            thread.cascade.store(nested + 1, Relaxed);
            let cascade = &mut *cascade.borrow_mut();
            let event = cascade.storage.store(event);
            cascade.push_leased(NestedPublish {
                event,
                snapshot,
                epoch,
            });
            return None;
        }
        cold_path();
        Some(event)
    }

    /// The epoch of a nested publish, which is then held until the cascade is empty. It is `None` if the
    /// handler's own event is of another epoch, or no note is free. The general way then holds it.
    #[inline(always)]
    fn hold_epoch<'a>(
        &'a self,
        thread: Current<'a, ThreadState>,
        cascade: &RefCell<Cascade<'a>>,
    ) -> Option<u64> {
        let serves = |held: &Epoch| thread.epoch() == 0 || thread.epoch() == held.id;
        let Some(lease) = thread.lease_for_epoch(&self.epochs.leased) else {
            let held = &cascade.borrow_mut().epoch;
            return held
                .as_deref()
                .filter(|held| serves(held))
                .map(|held| held.id);
        };
        serves(&lease).then(|| cascade.borrow_mut().hold(lease))
    }

    /// Does a publish's inline work: now or, inside an inline handler, after the current event.
    pub(super) fn run_or_defer(
        &self,
        thread: &ThreadState,
        item: Item,
        work: InlineWork<'_>,
        blocks: bool,
        open: Option<&Hold>,
    ) -> Option<Box<Unfinished>> {
        let job = |mut item: Item, recipients| {
            item.recipients = recipients;
            let epoch = item.epoch.as_ref().map_or(thread.epoch(), |epoch| epoch.id);
            Job::new(item, epoch)
        };
        let is_nested = thread.is_inline();
        let responder = work.responder.map(|responder| job(item.clone(), responder));
        if !work.lists.is_empty() || work.evicted.is_some() {
            let mut item = item;
            if is_nested {
                thread
                    .cascade
                    .store(thread.cascade.load(Relaxed) + 1, Relaxed);
                // The nested publish will have returned, so a flush must wait for its handlers.
                item.epoch = Some(self.epochs.hold(thread.epoch()));
            }
            let (last, lists) = work.lists.split_last().unwrap_or((&&Recipients::None, &[]));
            let cascade = &mut *self.cascades.current().borrow_mut();
            for &list in lists {
                cascade.push(Deferred::Job(job(item.clone(), list.clone())));
            }
            cascade.push(Deferred::Job(job(item, (*last).clone())));
            if let Some(evicted) = work.evicted {
                cascade.push(Deferred::Drop(Box::new(evicted)));
            }
        }
        if let Some(responder) = responder {
            let mut unfinished = Unfinished::new(responder, open);
            if !is_nested {
                unfinished.take_over(self, thread);
            }
            return Some(unfinished);
        }
        let mut unfinished = None;
        if !is_nested {
            let _frame = Frame::enter(thread);
            self.run_deferred(thread, (!blocks).then_some(&mut unfinished), open);
        }
        unfinished
    }

    /// Gives an event to one inline handler alone, in the way of a publish.
    pub(in crate::bus) fn redeliver_inline(&self, mut item: Item) {
        let (thread, handler) = (self.shared.thread(), std::mem::take(&mut item.recipients));
        let (responder, evicted) = (None, None);
        let work = InlineWork {
            responder,
            lists: &[&handler],
            evicted,
        };
        self.run_or_defer(thread, item, work, true, None);
    }

    /// Delivers `items` at once, even inside an inline handler. `then` runs before what they publish.
    pub(in crate::bus) fn replay_inline(&self, items: Vec<Item>, then: impl FnOnce()) {
        let thread = self.shared.thread();
        let frame = (!thread.is_inline()).then(|| Frame::enter(thread));
        for item in items {
            let mut job = Job::new(item, thread.epoch());
            thread.activity.begin();
            if !job.call_ready(Caller::inline(thread)) {
                wait::block_on(self.run_job(&mut job));
            }
        }
        then();
        if frame.is_some() {
            self.run_deferred(thread, None, None);
        }
    }

    /// Empties this thread's cascade.
    #[inline(never)]
    pub(super) fn run_deferred(
        &self,
        thread: &ThreadState,
        mut handover: Handover<'_>,
        open: Option<&Hold>,
    ) {
        let (cascade, outer_epoch) = (self.cascades.current(), thread.epoch());
        let first = cascade.borrow_mut().pop_first();
        match first {
            // The usual case, which compiles to no loop.
            Some(leased) if leased.snapshot.flat.len() == 1 => {
                self.run_leased(leased, cascade, thread)
            }
            Some(leased) => self.run_leased_apart(leased, cascade, thread),
            None => {}
        }
        loop {
            let mut held = cascade.borrow_mut();
            if !held.is_empty() {
                drop(held);
                self.run_rest(cascade, thread, handover.as_deref_mut(), open);
                continue;
            }
            let epoch = held.epoch.take();
            drop(held);
            thread.set_epoch(outer_epoch);
            // Letting go of a lease may run destructors, which may publish.
            let nested = thread.cascade.load(Relaxed);
            drop(epoch);
            if thread.cascade.load(Relaxed) == nested {
                break;
            }
        }
        thread.cascade.store(0, Relaxed);
    }

    /// If a delivery needs more than a call, the rest of the event goes back to the cascade's front.
    #[inline(always)]
    fn run_leased(
        &self,
        leased: NestedPublish<'_>,
        cascade: &RefCell<Cascade<'_>>,
        thread: &ThreadState,
    ) {
        let NestedPublish {
            event,
            snapshot,
            epoch,
        } = leased;
        let handlers = &*snapshot.flat;
        thread.set_epoch(epoch);
        thread.begin();
        match Caller::inline(thread).call_while_done(handlers, event.view(), None) {
            Some(stopped) => self.go_on_deferred(event, &snapshot, stopped, thread),
            None => {
                let unreturned = cascade.borrow_mut().storage.take_back(event);
                drop(unreturned);
            }
        }
    }

    #[inline(never)]
    fn run_leased_apart(
        &self,
        leased: NestedPublish<'_>,
        cascade: &RefCell<Cascade<'_>>,
        thread: &ThreadState,
    ) {
        self.run_leased(leased, cascade, thread);
    }

    #[cold]
    fn go_on_deferred(
        &self,
        event: EventRef,
        snapshot: &RouteSnapshot,
        stopped: (&Arc<ErasedHandler>, CallResult),
        thread: &ThreadState,
    ) {
        if let Some(stopped) =
            Caller::inline(thread).go_on(&snapshot.flat, stopped, event.view(), None)
        {
            let job = Job::resume(
                Item::new(event, None, snapshot.inline.clone()),
                thread.epoch(),
                stopped,
            );
            self.cascades.current().borrow_mut().push_front(job);
        }
    }

    #[cold]
    #[inline(never)]
    fn run_rest(
        &self,
        cascade: &RefCell<Cascade<'_>>,
        thread: &ThreadState,
        mut handover: Handover<'_>,
        open: Option<&Hold>,
    ) {
        let next = || cascade.borrow_mut().pop();
        while let Some(deferred) = next() {
            match deferred {
                Deferred::Leased(leased) => self.run_leased_apart(leased, cascade, thread),
                Deferred::Job(job) => self.finish_job(job, thread, handover.as_deref_mut(), open),
                Deferred::Drop(value) => unwind::discard(value),
            }
        }
    }

    fn finish_job(
        &self,
        mut job: Job,
        thread: &ThreadState,
        handover: Handover<'_>,
        open: Option<&Hold>,
    ) {
        thread.set_epoch(job.epoch);
        thread.activity.begin();
        if job.call_ready(Caller::inline(thread)) {
            return;
        }
        let Some(unfinished) = handover else {
            return wait::block_on(self.run_job(&mut job));
        };
        let unfinished = unfinished.get_or_insert_with(|| Unfinished::empty(open));
        unfinished.jobs.push_back(job);
        unfinished.take_over(self, thread);
    }

    pub(super) async fn run_job(&self, job: &mut Job) {
        let calling = |subscriber| self.shared.thread().activity.call(subscriber);
        job.run(calling, &mut Permit::default()).await;
    }
}
