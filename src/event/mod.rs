//! What an event is: the [`Event`] trait, its [`Key`] and its [`Supertypes`].

mod dead_event;
mod erased;
mod index;
mod key;
mod movable;
mod supertypes;

use std::any::{Any, type_name};
use std::fmt;

pub use dead_event::DeadEvent;
pub(crate) use erased::{Downcast, Kind, KindOf, Unsent, UnsentOf, View, shard_hash, with_boxed};
pub(crate) use index::TypeIndex;
pub use key::Key;
pub(crate) use movable::{Movable, OfSize};
pub use supertypes::Supertypes;

/// A value that can be published.
///
/// Every method is optional, and an event needs neither `Clone`, `Debug` nor serde.
///
/// ```
/// use typebus::{Event, Key};
///
/// struct Tick;
/// impl Event for Tick {}
///
/// struct OrderPlaced { order: u64 }
/// impl Event for OrderPlaced {
///     fn key(&self) -> Option<Key<'_>> { Some(self.order.into()) }
/// }
/// ```
///
/// `Box<E>`, `Arc<E>` and `&E` are not events: a wrapper is another type, which the subscribers of
/// `E` would never hear.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an event",
    label = "this type needs `impl typebus::Event`",
    note = "for a type of your own, add `impl typebus::Event for YourType {{}}`",
    note = "a type from another crate, such as `u64`, needs a newtype: `struct Count(u64); impl typebus::Event for Count {{}}`",
    note = "an `Arc`, a `Box` or a reference is never an event: publish the value itself, or pass a `Box<dyn Event>` to `publish_boxed`",
    note = "to subscribe to a `dyn Trait`, declare it as `trait Trait: typebus::Event`"
)]
pub trait Event: Any + Send + Sync + erased::Concrete {
    /// What orders this event: events with equal keys share a shard, or a topic's partition.
    fn key(&self) -> Option<Key<'_>> {
        None
    }

    /// The name that logs show for this event.
    fn event_name(&self) -> &'static str {
        type_name::<Self>()
    }

    /// Whether [`dead_events`](crate::EventBus::dead_events) keeps this event if nobody hears it.
    ///
    /// If not, it is still counted, logged and given to subscribers of [`DeadEvent`]. Return `false`
    /// for an event that is often unheard, such as a mouse move, or that holds much memory.
    fn keep_when_dead(&self) -> bool {
        true
    }

    /// Declares the `dyn Trait` types whose subscribers also hear this event.
    fn supertypes(_: &mut Supertypes<Self>)
    where
        Self: Sized,
    {
    }
}

impl Event for String {}
impl Event for Vec<u8> {}
#[cfg(feature = "serde")]
impl Event for serde_json::Value {}

impl dyn Event {
    /// The event as an `E`, if that is its type.
    pub fn downcast_ref<E: Event>(&self) -> Option<&E> {
        (self as &dyn Any).downcast_ref()
    }
}

impl fmt::Debug for dyn Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(self.event_name()).finish_non_exhaustive()
    }
}
