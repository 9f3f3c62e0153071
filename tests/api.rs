//! The traits that programs may rely on. A change of a private field could take one away unseen, so
//! these tests fail by not compiling.

use std::error::Error;
use std::fmt::Debug;
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

use typebus::dispatch::*;
use typebus::*;

/// Neither `Debug`, `Clone` nor `Unpin`.
struct Opaque(std::marker::PhantomPinned);
impl Event for Opaque {}

fn plain<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug + Clone>() {}
fn shared<T: Send + Sync + Unpin + Debug>() {}
fn sent<T: Send + Unpin + Debug>() {}
fn error<T: Error + Send + Sync + 'static>() {}
fn copied<T: Copy + Eq + Hash>() {}
fn cloned<T: Clone>() {}
fn send(_: impl Send) {}

macro_rules! pin {
    ($check:ident: $($type:ty),+) => { $($check::<$type>();)+ };
}

#[test]
fn every_public_type_has_its_auto_traits() {
    pin!(plain: Alert, AlertKind, BrokerConfig, BusConfig, BusStats, Commit, ConfigError, Damage,
        DiskDir, DispatcherKind, Fsync, Gap<'_>, Headers, Inline, Key<'_>, Lag, Layout, OnFailure,
        Origin<'_>, Overflow, PerHandler, Position, PublishErrorKind, RedeliverError, Repair, Ring,
        Salvaged, Sharded, Start, StoreKind, StoredGroup, StoredPartition, StoredRecord, StoredTopic,
        SubscriberInfo, SubscriptionStats, WaitStrategy, WaitError, WhenFull, Message<String>,
        PublishError<String>);
    pin!(shared: DeadEventQueue, DeadLetterQueue, Pool, Tokio, Turn, TopicPublishError<Opaque>, Broker,
        BusBuilder, Consumer<Opaque>, Consumer<Opaque, Pattern<Opaque>>, DeadEvent, DeadLetter,
        EventBus, Manual, Pattern<Opaque>, Publisher<Opaque>, Receiver<Opaque>, Receiver<dyn Event>,
        Record<String>, SubscribeError, Subscription, SubscriptionBuilder<dyn Event>,
        Supertypes<Opaque>, Topic<Opaque>, TopicBuilder<Opaque>, TopicError, WeakBus);
    pin!(cloned: Broker, DeadLetter, EventBus, Manual, Pool, Publisher<Opaque>, Record<Opaque>, Tokio,
        Topic<Opaque>, TopicError, WeakBus);
    pin!(copied: Commit, DispatcherKind, Fsync, Layout, OnFailure, Overflow, Position,
        PublishErrorKind, Start, StoreKind, WaitStrategy, WhenFull);
    pin!(sent: Reader<Opaque>, Worker);
    pin!(error: TopicPublishError<Opaque>, ConfigError, PublishError<Opaque>, RedeliverError,
        SubscribeError, TopicError, WaitError);
}

#[test]
fn futures_and_iterators_cross_threads() {
    let _never_run =
        |bus: EventBus, broker: Broker, topic: Topic<Opaque>, event: fn() -> Opaque| {
            let (timeout, receiver) = (Duration::ZERO, bus.receiver::<dyn Event>());
            send(bus.publish_async(event()));
            send(bus.downgrade().publish_async(event()));
            send(bus.publisher().publish_async(event()));
            send((bus.flush_async(timeout), bus.shutdown_async(timeout)));
            send((broker.flush_async(timeout), broker.shutdown_async(timeout)));
            send(topic.publish_async(event()));
            send(topic.publish_message_async(Message::new(event())));
            send((
                receiver.recv_async(),
                receiver.try_iter(),
                Headers::new().iter(),
            ));
        };
}

impl Request for Opaque {
    /// `Send`, and not `Sync`.
    type Reply = std::cell::Cell<u8>;
}

#[test]
fn the_types_for_services_and_main_loops_have_their_auto_traits() {
    fn local<T: Unpin + Debug>() {}
    pin!(shared: Receipt, Report, RequestError, Retained<Opaque>);
    pin!(local: Inbox<Opaque>, LocalSubscription);
    pin!(cloned: Inbox<Opaque>, Retained<Opaque>);
    pin!(error: RequestError, PublishErrorKind);
    pin!(plain: Clock, HandlerSpans);
    pin!(copied: Clock, HandlerSpans);
    pin!(shared: Attempt<'_>);
    pin!(cloned: Report);
}

#[test]
fn an_error_that_can_hold_a_veto_is_still_comparable() {
    fn comparable<T: Clone + Eq>() {}
    pin!(comparable: PublishError<String>);
}

#[test]
fn the_futures_of_readers_batches_and_stops_cross_threads() {
    let _never_run = |broker: Broker, topic: Topic<Opaque>, mut reader: Reader<Opaque>| {
        send(reader.poll_async(1, Duration::ZERO));
        send(reader.commit_async());
        send(topic.publish_batch_async(&mut Vec::new()));
        send(broker.stop_async(Duration::ZERO));
    };
}

#[test]
fn the_futures_of_requests_receipts_and_joins_cross_threads() {
    let _never_run =
        |bus: EventBus, receipt: Receipt, subscription: Subscription, event: fn() -> Opaque| {
            let (timeout, weak) = (Duration::ZERO, bus.downgrade());
            send((
                bus.request_async(event(), timeout),
                weak.request_async(event(), timeout),
            ));
            send((
                bus.publish_tracked_async(event()),
                weak.publish_tracked_async(event()),
            ));
            send((
                receipt.wait_async(timeout),
                subscription.join_async(timeout),
            ));
        };
}
