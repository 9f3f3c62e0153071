use std::fmt;
use std::sync::Arc;

use super::Event;

/// An event that nobody had subscribed to.
///
/// It is kept in [`EventBus::dead_events`](crate::EventBus::dead_events), and one can subscribe to it:
///
/// ```
/// use typebus::{DeadEvent, EventBus};
///
/// let bus = EventBus::new();
/// let unheard = bus.receiver::<DeadEvent>();
/// bus.publish(String::from("anybody?"))?;
/// assert_eq!(unheard.try_recv()?.downcast_ref::<String>().unwrap(), "anybody?");
/// # Ok::<(), anyhow::Error>(())
/// ```
///
/// Subscribers of `dyn Event` get the event itself, once, and not this wrapper.
#[derive(Clone)]
pub struct DeadEvent(pub(crate) Arc<dyn Event>);

impl DeadEvent {
    /// The event that nobody heard.
    pub fn event(&self) -> &dyn Event {
        &*self.0
    }

    /// The event as an `E`, if that is its type.
    pub fn downcast_ref<E: Event>(&self) -> Option<&E> {
        self.event().downcast_ref()
    }
}

impl Event for DeadEvent {}

impl fmt::Debug for DeadEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeadEvent").field(&self.event()).finish()
    }
}
