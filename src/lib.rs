//! A typed event bus.

mod bridge;
mod bus;
mod config;
mod delivery;
pub mod dispatch;
mod event;
mod lease;
#[cfg(all(test, shuttle))]
mod models;
#[cfg_attr(not(feature = "disk"), allow(dead_code, unused_imports))]
mod store;
mod sync;
mod topic;
mod unwind;
mod wait;

pub use bus::{
    Alert, AlertKind, BusBuilder, BusConfig, DeadEventQueue, DispatcherKind, EventBus,
    PublishError, PublishErrorKind, Publisher, Receiver, SubscribeError, SubscriberInfo,
    SubscriptionBuilder, WeakBus,
};
pub use config::ConfigError;
pub use delivery::{
    AsyncHandler, BusStats, DeadLetter, DeadLetterQueue, Handler, HandlerMut, HandlerOnce, Outcome,
    RedeliverError, Subscription, SubscriptionStats, WaitError,
};
pub use dispatch::queue::Overflow;
pub use event::{DeadEvent, Event, Key, Supertypes};
#[cfg(all(fuzzing, feature = "disk"))]
#[doc(hidden)]
pub use store::disk::fuzz::segment as fuzz_segment;
#[cfg(feature = "disk")]
pub use store::disk::{
    Damage, DiskDir, Repair, Salvaged, StoredGroup, StoredPartition, StoredRecord, StoredTopic,
};
pub use store::{Fsync, Headers, Position, Record, TopicError, WhenFull};
pub use topic::{
    AppendError, Broker, BrokerConfig, Codec, Commit, Consumer, Gap, Lag, Message, OnFailure,
    Origin, Pattern, Reader, Start, StoreKind, Topic, TopicBuilder,
};
