//! A typed event bus.

mod event;
#[allow(dead_code, unused_imports)]
mod store;
#[allow(dead_code, unused_imports)]
mod sync;

pub use event::{Event, Key, Supertypes};
#[cfg(all(fuzzing, feature = "disk"))]
#[doc(hidden)]
pub use store::disk::fuzz::segment as fuzz_segment;
#[cfg(feature = "disk")]
pub use store::disk::{
    Damage, DiskDir, Repair, Salvaged, StoredGroup, StoredPartition, StoredRecord, StoredTopic,
};
pub use store::{Fsync, Headers, Position, Record, TopicError, WhenFull};
