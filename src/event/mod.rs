//! What an event is: the [`Event`] trait, its [`Key`] and its [`Supertypes`].

mod arena;
mod dead_event;
mod envelope;
mod key;
mod kind;
mod parcel;
mod supertypes;
mod view;

use std::any::{Any, type_name};
use std::fmt;

#[cfg(all(test, shuttle))]
pub(crate) use arena::free_spares;
pub(crate) use arena::prefetch_after;
pub use dead_event::DeadEvent;
pub(crate) use envelope::{Cause, Envelope};
pub use key::Key;
pub(crate) use kind::Kind;
pub(crate) use parcel::{Cells, Collector, Parcel};
pub use supertypes::Supertypes;
pub(crate) use view::View;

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
    note = "an `Arc`, a `Box` or a reference is never an event: publish the value itself, or pass a `Box<dyn Event>` to `publish_boxed`",
    note = "to subscribe to a `dyn Trait`, declare it as `trait Trait: typebus::Event`"
)]
pub trait Event: Any + Send + Sync + kind::Concrete {
    /// What orders this event: events with equal keys share a shard, or a topic's partition.
    fn key(&self) -> Option<Key<'_>> {
        None
    }

    /// The name that logs show for this event.
    fn event_name(&self) -> &'static str {
        type_name::<Self>()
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
