//! Waiting for the deliveries of one event.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::anyhow;

use super::PublishError;
use super::core::Core;
use super::publish::{Publish, Purpose};
use super::routing::Selection;
use crate::event::Event;
use crate::queue::{Queue, WaitMode};
use crate::runtime::unwind;
use crate::runtime::wait::{self, graph};
use crate::worker::{OrderKey, Report, Shared, Tracker, WaitError};

/// Tells when one event's deliveries have ended, and how. Dropping it changes nothing.
///
/// ```
/// use std::time::Duration;
/// use typebus::{EventBus, dispatch::PerHandler};
///
/// let bus = EventBus::builder().dispatcher(PerHandler).build()?;
/// let _save = bus.subscribe::<String>(|text| println!("saving {text}"));
/// let report = bus.publish_tracked(String::from("a draft"))?.wait(Duration::from_secs(5))?;
/// assert_eq!((report.delivered, report.failures.len()), (1, 0));
/// # anyhow::Ok(())
/// ```
///
/// It covers that event alone, and not what its handlers publish. A delivery to a receiver ends when
/// it is read, one to an inbox when it is pumped, and one to a batch handler after the batch's linger.
/// A wait for a receiver that this thread reads runs out its timeout, as another thread may read it.
/// The report of an event that nobody heard is all zeros.
pub struct Receipt {
    pub(crate) tracker: Arc<Tracker>,
    sent_to: Box<SentTo>,
    shared: Arc<Shared>,
}

/// Where a tracked event went.
struct SentTo {
    queues: Vec<Weak<Queue>>,
    key: Option<OrderKey>,
    deliveries: u64,
    is_dead: bool,
    /// See `Purpose::note_sent`.
    is_deferred: bool,
}

struct ForReceipt {
    tracker: Arc<Tracker>,
    sent_to: Option<Box<SentTo>>,
}

impl Purpose for ForReceipt {
    fn tracker(&self) -> &Arc<Tracker> {
        &self.tracker
    }

    fn note_sent(
        &mut self,
        selection: &Selection<'_>,
        key: Option<OrderKey>,
        deliveries: u64,
        is_deferred: bool,
    ) {
        let queues = selection.destinations.iter();
        self.sent_to = Some(Box::new(SentTo {
            queues: queues.map(|to| Arc::downgrade(to.queue)).collect(),
            key,
            deliveries,
            is_dead: selection.is_dead,
            is_deferred,
        }));
    }
}

/// What an event's deliveries mean for the record that it came from.
pub(crate) enum Verdict {
    /// Each subscriber has handled it, or turned it down by a filter or a drop policy.
    Handled,
    Failed(anyhow::Error),
    /// A handler was lost with its worker, or a shutdown has missed its deadline.
    Abandoned,
}

impl Core {
    /// An event from a topic has an `origin`: the tag of the subscribers that skip it, and its via.
    pub(crate) async fn publish_tracked<E: Event>(
        &self,
        event: E,
        blocks: bool,
        origin: Option<(NonZeroU64, &str)>,
    ) -> Result<Receipt, PublishError<E>> {
        let tracker = Arc::new(Tracker::with_via(origin.map_or("", |(_, via)| via)));
        let mode = if blocks {
            WaitMode::Blocking
        } else {
            WaitMode::Async
        };
        let mut purpose = ForReceipt {
            tracker,
            sent_to: None,
        };
        let mut publish = Publish::new(mode, Some(&mut purpose));
        publish.origin_tag = origin.map(|(tag, _)| tag);
        publish.room.is_feed = origin.is_some();
        let published = self.publish_for(event, &mut publish).await;
        drop(publish);
        let inline = published.map_err(|(event, refusal)| PublishError::new(refusal, event))?;
        if let Some(deliveries) = inline {
            deliveries.await;
        }
        Ok(Receipt {
            tracker: purpose.tracker,
            sent_to: purpose.sent_to.expect("the publish has noted it"),
            shared: self.shared.clone(),
        })
    }
}

impl Receipt {
    /// Waits until each delivery has ended. It may be called again.
    ///
    /// # Errors
    /// [`WaitError::Timeout`], or [`WaitError::WouldDeadlock`] if a delivery needs this thread or
    /// waits for the handler that calls this.
    pub fn wait(&self, timeout: Duration) -> Result<Report, WaitError> {
        wait::block_on(self.ended(timeout, true))
    }

    /// As [`wait`](Self::wait), without blocking the thread, on any runtime.
    ///
    /// # Errors
    /// [`WaitError::Timeout`], or [`WaitError::WouldDeadlock`] if a delivery waits for the handler
    /// that calls this.
    ///
    /// # Cancel safety
    /// Dropping the future only stops the wait.
    pub async fn wait_async(&self, timeout: Duration) -> Result<Report, WaitError> {
        self.ended(timeout, false).await
    }

    /// `None` until each delivery has ended.
    pub(crate) fn verdict(&self, bus: &Core) -> Option<Verdict> {
        let is_done = self.tracker.done.is_open();
        let state = is_done.then(|| self.tracker.state.lock())?;
        if state.is_abandoned || bus.missed_deadline.get().is_some() {
            return Some(Verdict::Abandoned);
        }
        let is_unheard = self.sent_to.is_dead || self.sent_to.deliveries == state.echoes;
        let (failure, aborted) = (
            state.report.failures.first().cloned(),
            state.aborted.clone(),
        );
        drop(state);
        Some(Verdict::Failed(match (failure, aborted) {
            (Some(letter), _) => {
                let why = unwind::catch(|| format!("{:#}", letter.error())).unwrap_or_default();
                anyhow!(
                    "the bus's subscriber {:?} failed: {why}",
                    letter.subscriber()
                )
            }
            (_, Some(name)) => anyhow!(
                "the bus's subscriber {name:?} was dropped or aborted before it had the event"
            ),
            _ if is_unheard => anyhow!("nobody on the bus has subscribed to the event"),
            _ => return Some(Verdict::Handled),
        }))
    }

    /// The workers that have the event in their queues.
    pub(crate) fn workers(&self) -> graph::Actors {
        let SentTo { queues, key, .. } = &*self.sent_to;
        let queues = queues.iter().filter_map(Weak::upgrade);
        queues
            .flat_map(|queue| queue.actors(key.as_ref()))
            .collect()
    }

    async fn ended(&self, timeout: Duration, blocks: bool) -> Result<Report, WaitError> {
        let done = &self.tracker.done;
        if !done.is_open() {
            match self.begin_wait(blocks) {
                Ok(_waiting) => drop(wait::until(wait::deadline(timeout), done.opened()).await),
                Err(graph::Circle) if done.is_open() => {}
                Err(graph::Circle) => return Err(WaitError::WouldDeadlock),
            }
        }
        let is_done = done.is_open();
        let report = self.tracker.state.lock().report.clone();
        let ended =
            report.delivered + report.dropped + report.skipped + report.failures.len() as u64;
        let left = self.sent_to.deliveries.saturating_sub(ended);
        is_done.then_some(report).ok_or(WaitError::Timeout { left })
    }

    fn begin_wait(&self, blocks: bool) -> Result<Option<graph::Waiting>, graph::Circle> {
        let SentTo {
            queues,
            is_deferred,
            ..
        } = &*self.sent_to;
        let queues: Vec<_> = queues.iter().filter_map(Weak::upgrade).collect();
        if (*is_deferred && self.shared.thread().is_inline())
            || (blocks && queues.iter().any(|queue| queue.needs_current_thread()))
        {
            return Err(graph::Circle);
        }
        graph::try_wait_for_work(blocks, || self.workers())
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("deliveries", &self.sent_to.deliveries)
            .field("is_ready", &self.tracker.done.is_open())
            .finish()
    }
}
