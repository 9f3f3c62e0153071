//! From a bus into a topic, and from a topic into a bus.
//!
//! Two rules keep both directions from echoing. A forwarded record carries its bus's mark, and a feed
//! into that bus passes over it. And a feed publishes to all but the subscription that forwards to
//! the topic that the record came from.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::pin::{Pin, pin};
use std::sync::{Arc, LazyLock};
use std::task::Poll;
use std::time::Duration;

use crate::bus::{EventBus, PublishErrorKind, SubscribeError, WeakBus};
use crate::delivery::{Attempt, Subscription};
use crate::event::Event;
use crate::store::{Record, TopicError};
use crate::sync::{Mutex, next_id};
use crate::topic::{Consumer, Halt, Topic};
use crate::wait;

/// The header that names the bus that a record was forwarded from.
const MARK: &str = "bridge.bus";

/// A bus and a broker, by their ids.
type Pair = (u64, u64);

/// The subscriptions that forward a bus's events, by their own serial numbers.
static FORWARDERS: Mutex<BTreeMap<Pair, Vec<Forwarder>>> = Mutex::new(BTreeMap::new());

struct Forwarder {
    serial: u64,
    topic: String,
    route: Route,
}

/// What a feed must do about the forwarder of its topic.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// It is subscribing, so it may hear events already, and cannot be named yet.
    Wait,
    /// Publish to every subscriber but this one.
    Except(Option<u64>),
}

/// Lives in a forwarder's handler, and strikes it off when that is dropped.
struct Listed {
    pair: Pair,
    serial: u64,
}

impl Drop for Listed {
    fn drop(&mut self) {
        let mut all = FORWARDERS.lock();
        let forwarders = all.entry(self.pair).or_default();
        forwarders.retain(|forwarder| forwarder.serial != self.serial);
        if forwarders.is_empty() {
            all.remove(&self.pair);
        }
    }
}

fn route(pair: Pair, topic: &str) -> Route {
    let all = FORWARDERS.lock();
    let mut forwarders = all.get(&pair).into_iter().flatten();
    let newest = forwarders.rfind(|known| known.topic == topic);
    newest.map_or(Route::Except(None), |newest| newest.route)
}

/// No other bus has this mark, in another process or after a restart.
fn mark(bus: &EventBus) -> String {
    static PROCESS: LazyLock<u64> =
        LazyLock::new(|| RandomState::new().hash_one(std::process::id()));
    format!("{:016x}-{:x}", *PROCESS, bus.core().hub.id)
}

impl<E: Event + Clone> Topic<E> {
    /// Publishes to this topic every `E` that is published on `bus`, except those that
    /// [`Consumer::forward_to`] brought there from this topic.
    ///
    /// It is a subscription of the bus, with the bus's dispatcher and retries, so an event that the
    /// topic refuses is a dead letter there. Each record gets a `bridge.bus` header.
    ///
    /// For both directions, call this before `forward_to`, and do not use a topic that has
    /// [`WhenFull::Wait`](crate::WhenFull::Wait): the two directions could wait for each other.
    ///
    /// # Errors
    /// If the bus refuses the subscription.
    #[track_caller]
    pub fn forward_from(&self, bus: &EventBus) -> Result<Subscription, SubscribeError> {
        let (pair, serial) = ((bus.core().hub.id, self.broker.id()), next_id());
        let listed = Arc::new(Listed { pair, serial });
        FORWARDERS.lock().entry(pair).or_default().push(Forwarder {
            serial,
            topic: self.name().to_owned(),
            route: Route::Wait,
        });
        let (topic, held) = (self.with_header(MARK, mark(bus)), listed.clone());
        let builder = bus.on::<E>().name(format!("bridge to {}", self.name()));
        let subscription = builder.subscribe(move |event| {
            let _held = &held;
            topic.publish(event.clone()).map_err(TopicError::from)?;
            Ok(())
        })?;
        let mut all = FORWARDERS.lock();
        let mut forwarders = all.get_mut(&pair).into_iter().flatten();
        if let Some(own) = forwarders.find(|known| known.serial == serial) {
            own.route = Route::Except(Some(subscription.subscriber().id));
        }
        drop(all);
        Ok(subscription)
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
    /// As for [`subscribe`](Self::subscribe).
    #[track_caller]
    pub fn forward_to(self, bus: &EventBus) -> Result<Subscription, TopicError> {
        let (pair, own) = ((bus.core().hub.id, self.broker().id()), mark(bus));
        let (target, watched) = (bus.downgrade(), bus.downgrade());
        let call = move |record: &Record<E>| {
            if record.headers().get_str(MARK) == Some(&own) {
                return Attempt::Skipped;
            }
            Attempt::start(|| relay(target.clone(), pair, record.clone()))
        };
        let settle = move || -> Pin<Box<dyn Future<Output = bool> + Send>> {
            let bus = watched.clone();
            Box::pin(async move { bus.core().settled().await })
        };
        self.subscribe_relay(call, Box::new(settle))
    }
}

async fn relay<E: Event + Clone>(
    bus: WeakBus,
    pair: Pair,
    record: Record<E>,
) -> anyhow::Result<()> {
    loop {
        let chosen = route(pair, record.topic());
        if let Route::Except(except) = chosen {
            let mut publish = pin!(bus.core().relay(record.event().clone(), except));
            // A forwarder may subscribe while the event waits for room.
            let published = poll_fn(|cx| match route(pair, record.topic()) == chosen {
                true => publish.as_mut().poll(cx).map(Some),
                false => Poll::Ready(None),
            });
            match published.await {
                Some(Ok(())) => return Ok(()),
                Some(Err(refused)) if refused.kind() == PublishErrorKind::Closed => {
                    return Err(Halt.into());
                }
                _ => {}
            }
        }
        // A queue that rejects has no way to say when it has room.
        wait::sleep_until(wait::deadline(Duration::from_millis(2))).await;
    }
}
