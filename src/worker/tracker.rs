//! Following one event to the end of its deliveries: for a receipt, a request, or a topic's commit.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::{Count, DeadLetter, Subscriber};
use crate::runtime::sync::atomic::{AtomicBool, Ordering};
use crate::runtime::sync::{BriefGuard, BriefLock, thread_local};
use crate::runtime::wait::graph::Waiting;
use crate::runtime::wait::{self, Latch};

/// How the deliveries of one event ended, from a [`Receipt`](crate::Receipt).
///
/// All counts are 0 if nobody heard the event.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Deliveries that a handler completed, or that a receiver took.
    pub delivered: u64,
    /// Deliveries lost to a drop policy, an abort or a missed shutdown deadline.
    pub dropped: u64,
    /// Deliveries that a filter turned down, or that a newer event replaced.
    pub skipped: u64,
    /// Deliveries that failed in every attempt.
    pub failures: Vec<DeadLetter>,
}

thread_local!(static SPARE: Cell<Option<Arc<Tracker>>> = const { Cell::new(None) });

#[derive(Default)]
pub(crate) struct Tracker {
    /// For a receipt: opens when every delivery has ended.
    pub(crate) done: Latch,
    /// For a request: whether its caller need wait no longer. It is written under `state`.
    is_settled: AtomicBool,
    pub(crate) state: BriefLock<TrackerState>,
    /// For an event from a topic, the marks of the buses that it has been on before.
    pub(crate) via: Box<str>,
}

#[derive(Default)]
pub(crate) struct TrackerState {
    pub(crate) report: Report,
    /// Of the deliveries that were skipped, those to a forwarder back to the event's topic.
    pub(crate) echoes: u64,
    /// A subscriber that was aborted or dropped before it had the event.
    pub(crate) aborted: Option<Arc<str>>,
    /// Whether a delivery was lost with its worker, though nobody had aborted its subscriber.
    pub(crate) is_abandoned: bool,
    /// The id of the subscriber that must answer. `None` for a receipt, and once the caller has gone.
    pub(crate) responder: Option<u64>,
    /// The responder's reply, or its final error.
    answer: Option<anyhow::Result<Box<dyn Any + Send>>>,
    /// The caller's wait for the responder. It must leave the graph before the responder goes on,
    /// or a request in the other direction would look like a circle.
    pub(crate) waiting: Option<Waiting>,
    /// Wakes the caller of a request.
    caller: Option<Waker>,
}

impl Tracker {
    /// For an event that has been on these buses before: see `via`.
    pub(crate) fn with_via(via: &str) -> Self {
        let via = via.into();
        Self {
            via,
            ..Self::default()
        }
    }

    /// For a request that this subscriber must answer.
    #[inline]
    pub(crate) fn with_responder(id: u64) -> Arc<Self> {
        let spare = SPARE.try_with(Cell::take).ok().flatten();
        let tracker = spare.unwrap_or_default();
        tracker.is_settled.store(false, Ordering::Relaxed);
        tracker.state.lock().responder = Some(id);
        tracker
    }

    /// Keeps the tracker of an answered request for this thread's next one, if nothing else has it.
    #[inline]
    pub(crate) fn recycle(mut self: Arc<Self>) {
        if Arc::get_mut(&mut self).is_some() {
            let _ = SPARE.try_with(|spare| spare.set(Some(self)));
        }
    }

    /// Ready once the responder's delivery has ended, or the request has gone without one.
    #[inline]
    pub(crate) fn poll_settled(&self, cx: &Context<'_>) -> Poll<()> {
        if self.is_settled.load(Ordering::Acquire) {
            return Poll::Ready(());
        }
        let waker = cx.waker().clone();
        let mut state = self.state.lock();
        let _dropped_unlocked = state.caller.replace(waker);
        let is_settled = self.is_settled.load(Ordering::Relaxed);
        drop(state);
        if is_settled {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Keeps `answer` for the caller, if that still waits for `subscriber`. If not, hands it back.
    pub(crate) fn answer(
        &self,
        subscriber: u64,
        answer: anyhow::Result<Box<dyn Any + Send>>,
    ) -> Option<anyhow::Result<Box<dyn Any + Send>>> {
        let mut state = self.state.lock();
        match state.responder == Some(subscriber) {
            true => state.answer.replace(answer),
            false => Some(answer),
        }
    }

    /// For the caller of a request, which waits no longer. Returns the answer, if there is one.
    #[inline]
    pub(crate) fn leave(&self) -> Option<anyhow::Result<Box<dyn Any + Send>>> {
        let mut state = self.state.lock();
        state.responder = None;
        let _dropped_unlocked = (state.waiting.take(), state.caller.take());
        let answer = state.answer.take();
        drop(state);
        answer
    }

    /// Notes why the delivery to `subscriber` is about to end as `Aborted`.
    #[cold]
    pub(super) fn lost(&self, subscriber: &Subscriber) {
        let mut state = self.state.lock();
        match subscriber.aborted.is_open() {
            true => state.aborted = Some(subscriber.name.clone()),
            false => state.is_abandoned = true,
        }
    }

    /// Notes the end of a delivery that has not failed.
    #[inline]
    pub(crate) fn ended_as(&self, subscriber: u64, count: Count) {
        self.ended(subscriber, |report| match count {
            Count::Delivered => report.delivered += 1,
            Count::Skipped => report.skipped += 1,
            _ => report.dropped += 1,
        });
    }

    /// Notes the end of the delivery to `subscriber`.
    pub(super) fn ended(&self, subscriber: u64, note: impl FnOnce(&mut Report)) {
        let mut state = self.state.lock();
        note(&mut state.report);
        if state.responder == Some(subscriber) {
            self.settle(state);
        }
    }

    /// Notes that no delivery is left. A receipt is settled only here, and a request needs no `done`.
    #[inline]
    pub(super) fn finish(&self) {
        if !self.is_settled.load(Ordering::Acquire) {
            self.settle(self.state.lock());
            self.done.open();
        }
    }

    fn settle(&self, mut state: BriefGuard<'_, TrackerState>) {
        let (waiting, caller) = (state.waiting.take(), state.caller.take());
        self.is_settled.store(true, Ordering::Release);
        drop(state);
        drop(waiting);
        caller.into_iter().for_each(wait::wake);
    }
}
