//! A typed event bus.

mod event;
#[allow(dead_code, unused_imports)]
mod store;
#[allow(dead_code, unused_imports)]
mod sync;

pub use event::{Event, Key, Supertypes};
pub use store::{Fsync, Headers, Position, Record, TopicError, WhenFull};
