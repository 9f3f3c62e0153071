//! From a bus into a topic.

use super::echo;
use crate::bus::{EventBus, SubscribeError};
use crate::event::Event;
use crate::topic::{Message, Topic};
use crate::worker::Subscription;

impl<E: Event + Clone> Topic<E> {
    /// Publishes to this topic every `E` that is published on `bus`, except those that
    /// [`Consumer::forward_to`](crate::Consumer::forward_to) brought there from this topic.
    ///
    /// It is a subscription of the bus, with the bus's dispatcher and retries, so an event that the
    /// topic refuses is a dead letter there. Each record gets a `bridge.bus` header, and a
    /// `bridge.via` header if its event has been on other buses.
    ///
    /// Under [`WhenFull::Block`](crate::WhenFull::Block) it waits for room, except while this topic's
    /// feed is waiting for it, and on a thread that one of the broker's subscriptions needs. Then
    /// it may pass the cap by up to 1,000,000 records.
    ///
    /// # Errors
    /// If the bus refuses the subscription.
    #[track_caller]
    pub fn forward_from(&self, bus: &EventBus) -> Result<Subscription, SubscribeError> {
        let topic = self.with_header(echo::LAST_BUS, echo::mark(bus));
        let (id, tag) = (
            bus.core().shared.id,
            echo::tag(self.broker.id(), self.name()),
        );
        let builder = bus.on::<E>().name(format!("bridge to {}", self.name()));
        builder.subscribe_forwarder(tag, move |event, route| {
            let message = Message::new(event.clone()).headers(echo::headers(route)?);
            Ok(topic.publish_from_bus(message, id)?)
        })
    }
}
