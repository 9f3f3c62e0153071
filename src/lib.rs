//! A typed event bus.

#[allow(dead_code, unused_imports)]
mod config;
#[allow(dead_code, unused_imports)]
mod delivery;
#[allow(dead_code, unused_imports)]
pub mod dispatch;
#[allow(dead_code, unused_imports)]
mod event;
#[allow(dead_code, unused_imports)]
mod store;
#[allow(dead_code, unused_imports)]
mod sync;
#[allow(dead_code, unused_imports)]
mod topic;
#[allow(dead_code, unused_imports)]
mod unwind;
#[allow(dead_code, unused_imports)]
mod wait;

pub use config::ConfigError;
pub use delivery::{
    AsyncHandler, BusStats, DeadLetter, DeadLetterQueue, Handler, Outcome, RedeliverError,
    Subscription, SubscriptionStats, WaitError,
};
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
