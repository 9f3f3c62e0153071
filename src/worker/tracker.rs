//! Following one event to the end of its deliveries: for a receipt, a request, or a topic's commit.

use std::any::Any;
use std::sync::Arc;

use super::{DeadLetter, Subscriber};
use crate::runtime::sync::Mutex;
use crate::runtime::wait::Latch;
use crate::runtime::wait::graph::Waiting;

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

#[derive(Default)]
pub(crate) struct Tracker {
    /// Opens when every delivery has ended or, for a request, when the responder's has.
    pub(crate) done: Latch,
    pub(crate) state: Mutex<TrackerState>,
    /// For an event from a topic, the marks of the buses that it has been on before.
    pub(crate) route: Box<str>,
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
    pub(crate) answer: Option<anyhow::Result<Box<dyn Any + Send>>>,
    /// The caller's wait for the responder. It must leave the graph before the responder goes on,
    /// or a request in the other direction would look like a circle.
    pub(crate) waiting: Option<Waiting>,
}

impl Tracker {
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

    /// Notes why the delivery to `subscriber` is about to end as `Aborted`.
    #[cold]
    pub(super) fn lost(&self, subscriber: &Subscriber) {
        let mut state = self.state.lock();
        match subscriber.aborted.is_open() {
            true => state.aborted = Some(subscriber.name.clone()),
            false => state.is_abandoned = true,
        }
    }

    /// Notes the end of the delivery to `subscriber`.
    pub(super) fn ended(&self, subscriber: u64, note: impl FnOnce(&mut Report)) {
        let mut state = self.state.lock();
        note(&mut state.report);
        if state.responder == Some(subscriber) {
            drop(state);
            self.finish();
        }
    }

    pub(super) fn finish(&self) {
        if !self.done.is_open() {
            let waiting = self.state.lock().waiting.take();
            drop(waiting);
            self.done.open();
        }
    }
}
