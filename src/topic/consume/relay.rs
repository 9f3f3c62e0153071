//! The records that a feed has published on its bus, and that the bus has yet to finish with.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;

use super::control::ConsumerControl;
use crate::bus::{Receipt, Verdict, WeakBus};
use crate::runtime::sync::Mutex;
use crate::runtime::wait::graph::{self, Actors};
use crate::runtime::wait::{Listener, Signal};

/// Where a feed's call leaves the receipt of its publish.
pub(crate) type ReceiptSlot = Arc<Mutex<Option<Receipt>>>;

type Wait = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Receipts are taken in the order of their records. So when the bus loses one record, no later one
/// becomes a dead letter for want of the handler that went with it.
pub(crate) struct Relay<J> {
    bus: WeakBus,
    slot: ReceiptSlot,
    unfinished: VecDeque<(J, Receipt)>,
    /// Ready when the first receipt is.
    first_is_ready: Option<Wait>,
    /// The wait for the first receipt as the wait graph has it, and the graph's call to look again.
    in_graph: Option<(Option<graph::Waiting>, Listener<Arc<Signal>>)>,
    /// Counts of records: all that were published, and those that a flush of the bus must cover, and has.
    published: u64,
    to_flush: u64,
    flushed: u64,
    flush: Option<(u64, Wait)>,
}

impl<J> Relay<J> {
    pub(super) fn new(bus: WeakBus, slot: ReceiptSlot) -> Self {
        Self {
            bus,
            slot,
            unfinished: VecDeque::new(),
            first_is_ready: None,
            in_graph: None,
            published: 0,
            to_flush: 0,
            flushed: 0,
            flush: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.unfinished.len()
    }

    pub(super) fn published(&self) -> u64 {
        self.published
    }

    /// Keeps the job whose call has just succeeded.
    pub(super) fn push(&mut self, job: J) {
        let receipt = self.slot.lock().take().expect("a call leaves a receipt");
        self.unfinished.push_back((job, receipt));
        self.published += 1;
    }

    /// The oldest job, if the bus has finished with it.
    pub(super) fn pop(&mut self, control: &ConsumerControl) -> Option<(J, Verdict)> {
        let verdict = self.unfinished.front()?.1.verdict(self.bus.core())?;
        self.stop_waiting(control);
        Some((self.unfinished.pop_front()?.0, verdict))
    }

    pub(super) fn retain(&mut self, control: &ConsumerControl, is_kept: impl Fn(&J) -> bool) {
        self.stop_waiting(control);
        self.unfinished.retain(|(job, _)| is_kept(job));
    }

    fn stop_waiting(&mut self, control: &ConsumerControl) {
        self.first_is_ready = None;
        if self.in_graph.take().is_some() {
            control.set_in_circle(false);
        }
    }

    /// Whether the bus's handlers are known to be done with the first `count` records, and with what
    /// follows from them. Only receivers and inboxes can still have those. If not, `poll_flush` sees to it.
    pub(super) fn has_flushed(&mut self, count: u64) -> bool {
        self.to_flush = self.to_flush.max(count);
        self.flushed >= count
    }

    /// Says whether `has_flushed` may have a new answer. If not, the task is woken when it may.
    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> bool {
        if self.to_flush <= self.flushed {
            return false;
        }
        let (covered, flush) = self.flush.get_or_insert_with(|| {
            let bus = self.bus.clone();
            let flush = async move { bus.core().flushed().await };
            (self.published, Box::pin(flush))
        });
        let is_over = flush.as_mut().poll(cx).is_ready();
        if is_over {
            (self.flushed, self.flush) = (*covered, None);
        }
        is_over
    }

    /// Says whether it is time to `pop`. If not, the task is woken when it is.
    pub(super) fn poll_first(&mut self, cx: &mut Context<'_>, control: &ConsumerControl) -> bool {
        let Some((_, receipt)) = self.unfinished.front() else {
            return false;
        };
        let ready = self.first_is_ready.get_or_insert_with(|| {
            let tracker = receipt.tracker.clone();
            Box::pin(async move { tracker.done.opened().await })
        });
        if ready.as_mut().poll(cx).is_ready() {
            self.first_is_ready = None;
            return true;
        }
        // The handler that has the record may be waiting for room in the topic, which only this
        // commit would make.
        while (self.in_graph.as_mut())
            .is_none_or(|(_, look_again)| Pin::new(look_again).poll(cx).is_ready())
        {
            self.in_graph = None;
            let (feed, look_again) = (
                Actors::from_elem(control.worker, 1),
                Listener::new(Arc::default()),
            );
            let waiting = graph::wait_for_room(feed, receipt.workers(), &look_again);
            if waiting.is_none() {
                control.set_in_circle(true);
            }
            self.in_graph = Some((waiting, look_again));
        }
        false
    }
}
