//! From a topic into a bus.

use std::num::NonZeroU64;
use std::time::Duration;

use super::echo;
use crate::bus::{EventBus, PublishErrorKind, Receipt, WeakBus};
use crate::event::Event;
use crate::runtime::wait;
use crate::store::{Record, TopicError};
use crate::topic::{Consumer, Halt, ReceiptSlot};
use crate::worker::{CallResult, Subscription};

/// The pause after a queue has refused the feed its headroom too. Nothing says when that is free.
const FULL_PAUSE: Duration = Duration::from_millis(2);

impl<E: Event + Clone, S> Consumer<E, S> {
    /// Publishes each record's event on `bus`, except those that have been on that bus before, and
    /// which [`Topic::forward_from`](crate::Topic::forward_from) took from it. A full queue is waited for,
    /// except that a flush does not wait for an inbox, or for a receiver that is unread or that its own
    /// thread reads: those take the records in their headroom.
    ///
    /// A record is committed once each subscriber has handled it, read it, or turned it down by a
    /// filter or a drop policy. It fails, and so goes to the group's dead-letter topic, if nobody
    /// hears it, a handler fails on it, a middleware refuses it, or a subscriber is aborted first.
    ///
    /// If the bus shuts down, or a handler is lost with its runtime, the subscription ends, and what is
    /// left stays for the group.
    ///
    /// # Errors
    /// As for [`subscribe`](Self::subscribe), which also refuses `timeout` and `concurrency`.
    #[track_caller]
    pub fn forward_to(self, bus: &EventBus) -> Result<Subscription, TopicError> {
        let (broker, mark, slot) = (self.broker().id(), echo::mark(bus), ReceiptSlot::default());
        let (target, receipts) = (bus.downgrade(), slot.clone());
        let call = move |records: &[Record<E>]| {
            let Some(route) = echo::route_to(&mark, records[0].headers()) else {
                return CallResult::Skipped;
            };
            let (bus, record, slot) = (target.clone(), records[0].clone(), receipts.clone());
            CallResult::start(|| async move {
                let origin = (echo::tag(broker, record.topic()), &*route);
                let receipt = publish(&bus, record.event(), origin).await?;
                *slot.lock() = Some(receipt);
                anyhow::Ok(())
            })
        };
        self.subscribe_relay(call, bus.downgrade(), slot)
    }
}

async fn publish<E: Event + Clone>(
    bus: &WeakBus,
    event: &E,
    origin: (NonZeroU64, &str),
) -> anyhow::Result<Receipt> {
    loop {
        let published = bus
            .core()
            .publish_tracked(event.clone(), false, Some(origin));
        let refused = match published.await {
            Ok(receipt) => return Ok(receipt),
            Err(refused) => refused,
        };
        match refused.kind() {
            PublishErrorKind::Full => wait::sleep_until(wait::deadline(FULL_PAUSE)).await,
            PublishErrorKind::Closed => return Err(Halt.into()),
            _ => return Err(refused.into()),
        }
    }
}
