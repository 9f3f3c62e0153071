//! From a bus into a topic, and from a topic into a bus.
//!
//! Two rules keep both directions from echoing. A forwarded record carries its bus's mark, and a feed
//! into that bus passes over it. And a feed publishes to all but the subscriptions that carry
//! the tag of the topic that the record came from.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::LazyLock;
use std::time::Duration;

use crate::bus::{EventBus, PublishErrorKind, SubscribeError, WeakBus};
use crate::event::Event;
use crate::runtime::wait;
use crate::store::{Record, TopicError};
use crate::topic::{Consumer, Halt, Topic};
use crate::worker::{CallResult, Subscription};

/// The header that names the bus that a record was forwarded from.
const MARK: &str = "bridge.bus";

/// What the forwarders to a topic carry. A feed can work it out before any of them subscribes.
fn tag(broker: u64, topic: &str) -> u64 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.hash_one((broker, topic))
}

/// No other bus has this mark, in another process or after a restart.
fn mark(bus: &EventBus) -> String {
    static PROCESS: LazyLock<u64> = LazyLock::new(|| {
        RandomState::new().hash_one(crate::runtime::sync::HAS_THREADS.then(std::process::id))
    });
    format!("{:016x}-{:x}", *PROCESS, bus.core().shared.id)
}

impl<E: Event + Clone> Topic<E> {
    /// Publishes to this topic every `E` that is published on `bus`, except those that
    /// [`Consumer::forward_to`] brought there from this topic.
    ///
    /// It is a subscription of the bus, with the bus's dispatcher and retries, so an event that the
    /// topic refuses is a dead letter there. Each record gets a `bridge.bus` header.
    ///
    /// Under [`WhenFull::Block`](crate::WhenFull::Block) it waits for room, except while this topic's
    /// feed is waiting for `bus`, and on a thread that one of the broker's subscriptions needs. Then
    /// it may pass the cap by up to 1,000,000 records.
    ///
    /// # Errors
    /// If the bus refuses the subscription.
    #[track_caller]
    pub fn forward_from(&self, bus: &EventBus) -> Result<Subscription, SubscribeError> {
        let (topic, id) = (self.with_header(MARK, mark(bus)), bus.core().shared.id);
        let builder = bus.on::<E>().name(format!("bridge to {}", self.name()));
        let builder = builder.tag(tag(self.broker.id(), self.name()));
        builder.subscribe(move |event| {
            topic.publish_from_bus(event.clone(), id)?;
            Ok(())
        })
    }
}

impl<E: Event + Clone, S> Consumer<E, S> {
    /// Publishes each record's event on `bus`, except those that [`Topic::forward_from`] took from
    /// that bus, whose handlers have had them.
    ///
    /// A record is committed only once the bus's handlers have finished with it, by handling it or
    /// by making it a dead letter of the bus. A full queue is waited for. If the bus shuts down, the
    /// subscription ends, and what is left stays for the group.
    ///
    /// # Errors
    /// As for [`subscribe`](Self::subscribe), which also refuses a `timeout`.
    #[track_caller]
    pub fn forward_to(self, bus: &EventBus) -> Result<Subscription, TopicError> {
        let (broker, own) = (self.broker().id(), mark(bus));
        let (target, watched) = (bus.downgrade(), bus.downgrade());
        let call = move |record: &Record<E>| {
            if record.headers().get_str(MARK) == Some(&own) {
                return CallResult::Skipped;
            }
            let except = tag(broker, record.topic());
            CallResult::start(|| relay(target.clone(), except, record.clone()))
        };
        let settle = move || -> Pin<Box<dyn Future<Output = bool> + Send>> {
            let bus = watched.clone();
            Box::pin(async move { bus.core().settled().await })
        };
        self.subscribe_relay(call, bus.core().shared.id, Box::new(settle))
    }
}

async fn relay<E: Event + Clone>(
    bus: WeakBus,
    except: u64,
    record: Record<E>,
) -> anyhow::Result<()> {
    loop {
        match bus
            .core()
            .publish_tracked(record.event().clone(), false, Some(except))
            .await
        {
            Ok(_) => return Ok(()),
            Err(refused) if refused.kind() == PublishErrorKind::Closed => return Err(Halt.into()),
            Err(_) => {}
        }
        // A queue that rejects has no way to say when it has room.
        wait::sleep_until(wait::deadline(Duration::from_millis(2))).await;
    }
}
