//! A typed event bus.

mod event;
#[allow(dead_code, unused_imports)]
mod sync;

pub use event::{Event, Key, Supertypes};
