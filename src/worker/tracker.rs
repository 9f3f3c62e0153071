//! Following one event to the end of its deliveries: for a receipt, a request, or a topic's commit.

use std::any::Any;
use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::{Count, DeadLetter, Subscriber};
use crate::runtime::sync::atomic::{AtomicBool, Ordering};
use crate::runtime::sync::{BriefGuard, BriefLock};
use crate::runtime::time::Instant;
use crate::runtime::unwind;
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
    /// Deliveries that a filter turned down, a newer event replaced, or an inbox's handler consumed.
    pub skipped: u64,
    /// Deliveries that failed in every attempt.
    pub failures: Vec<DeadLetter>,
}

/// The longest that a caller waits for a `Reminder`.
pub(crate) const REMINDER_DELAY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Tracker {
    /// For a receipt: opens when every delivery has ended.
    pub(crate) done: Latch,
    /// For a request: whether its caller need wait no longer. It is written under `state`.
    is_settled: AtomicBool,
    /// The id of the subscriber that must answer. 0 for a receipt, and once the caller has gone. It is
    /// set before the request is published, and is cleared and read under `state`.
    responder: AtomicU64,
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
    /// An `Option` of the request's `Reply`. The box stays when the reply is taken, for the next one.
    reply: Option<Box<dyn Any + Send>>,
    /// The responder's final error.
    error: Option<anyhow::Error>,
    /// The caller's wait for the responder. It must leave the graph before the responder goes on,
    /// or a request in the other direction would look like a circle.
    pub(crate) waiting: Option<Waiting>,
    /// The id of the responder, if that runs on the caller's thread.
    pub(crate) inline_responder: Option<u64>,
    /// The caller's deadline, which an inline responder must look at between two attempts.
    pub(crate) deadline: Option<Instant>,
    has_timed_out: bool,
    /// Wakes the caller of a request.
    caller: Option<Waker>,
    /// Whether a `Reminder` has been scheduled and has not run yet.
    has_reminder: bool,
    /// When the last one ran.
    reminded_at: Option<Instant>,
}

/// An alarm that wakes whoever is then waiting at a tracker. Most replies come sooner, so the requests
/// that reuse a tracker share one alarm, and only a slow one reads the clock and sets a timer.
struct Reminder(Weak<Tracker>);

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        let caller = self.0.upgrade().and_then(|tracker| {
            let mut state = tracker.state.lock();
            // Read under the lock, so that it is later than the start of the waiting request.
            (state.has_reminder, state.reminded_at) = (false, Some(Instant::now()));
            state.caller.take()
        });
        caller.into_iter().for_each(wait::wake);
    }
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

    /// For a request that is about to be published, and that this subscriber must answer.
    #[inline]
    pub(crate) fn expect_answer_from(&self, responder: u64) {
        self.is_settled.store(false, Ordering::Relaxed);
        self.responder.store(responder, Ordering::Relaxed);
    }

    fn expects(&self, subscriber: u64) -> bool {
        self.responder.load(Ordering::Relaxed) == subscriber
    }

    /// Ready once the responder's delivery has ended, or the request has gone without one.
    /// With `reminds`, the task is also woken within `REMINDER_DELAY`.
    #[inline]
    pub(crate) fn poll_settled(self: &Arc<Self>, cx: &Context<'_>, reminds: bool) -> Poll<()> {
        if self.is_settled.load(Ordering::Acquire) {
            return Poll::Ready(());
        }
        let waker = cx.waker().clone();
        let mut state = self.state.lock();
        let _dropped_unlocked = state.caller.replace(waker);
        if self.is_settled.load(Ordering::Relaxed) {
            drop(state);
            return Poll::Ready(());
        }
        let needs_reminder = reminds && !mem::replace(&mut state.has_reminder, true);
        drop(state);
        if needs_reminder {
            self.schedule_reminder();
        }
        Poll::Pending
    }

    #[cold]
    fn schedule_reminder(self: &Arc<Self>) {
        let reminder = Arc::new(Reminder(Arc::downgrade(self)));
        wait::wake_at(Instant::now() + REMINDER_DELAY, &reminder.into());
    }

    /// When the timeout of a caller that has asked to be reminded starts to count: when its reminder
    /// ran or, if something else has woken it first, now.
    pub(crate) fn timeout_start(&self) -> Instant {
        let state = self.state.lock();
        let reminded_at = state.reminded_at.filter(|_| !state.has_reminder);
        reminded_at.unwrap_or_else(Instant::now)
    }

    /// Keeps `reply` for the caller, if that still waits for `subscriber`. If not, drops it.
    #[inline]
    pub(crate) fn reply<T: Any + Send>(&self, subscriber: u64, reply: T) {
        let (mut reply, mut state) = (Some(reply), self.state.lock());
        if self.expects(subscriber) {
            match state.reply.as_mut().and_then(|slot| slot.downcast_mut()) {
                Some(slot) => mem::swap(slot, &mut reply),
                // A box of another type is an earlier request's, and so is empty.
                None => state.reply = Some(Box::new(reply.take())),
            }
        }
        drop(state);
        unwind::discard(reply);
    }

    /// Whether `subscriber` is an inline responder whose caller has gone, or has run out of time.
    pub(super) fn has_given_up_on(&self, subscriber: u64) -> bool {
        let mut state = self.state.lock();
        if state.inline_responder != Some(subscriber) {
            return false;
        }
        // With no backoff the retries never yield, so the caller cannot look at its timer.
        if state.deadline.is_some_and(|at| Instant::now() >= at) {
            state.has_timed_out = true;
            self.responder.store(0, Ordering::Relaxed);
        }
        !self.expects(subscriber)
    }

    /// Whether `has_given_up_on` has found the deadline past.
    pub(crate) fn has_timed_out(&self) -> bool {
        self.state.lock().has_timed_out
    }

    /// Keeps `error` for the caller, if that still waits for `subscriber`. If not, hands it back.
    pub(super) fn fail(&self, subscriber: u64, error: anyhow::Error) -> Option<anyhow::Error> {
        let mut state = self.state.lock();
        match self.expects(subscriber) {
            true => state.error.replace(error),
            false => Some(error),
        }
    }

    /// For the caller of a request, which waits no longer. Returns the answer, if there is one.
    #[inline]
    pub(crate) fn leave<T: Any>(&self) -> Option<anyhow::Result<T>> {
        let mut state = self.state.lock();
        self.responder.store(0, Ordering::Relaxed);
        let _dropped_unlocked = (state.waiting.take(), state.caller.take());
        let slot = state.reply.as_mut().and_then(|slot| slot.downcast_mut());
        let (reply, error) = (slot.and_then(Option::take), state.error.take());
        drop(state);
        error.map(Err).or(reply.map(Ok))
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
        if self.expects(subscriber) {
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
