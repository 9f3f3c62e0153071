//! The traffic whose allocations are counted: keyed events of two types, with a tap.

use typebus::dispatch::Dispatcher;
use typebus::{Event, EventBus, Key, Subscription};

pub struct Tick<const T: usize>(pub u64);

impl<const T: usize> Event for Tick<T> {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.0.into())
    }
}

pub fn on(dispatcher: impl Dispatcher) -> EventBus {
    EventBus::builder().dispatcher(dispatcher).build().unwrap()
}

pub fn subscribe_all(bus: &EventBus) -> [Subscription; 4] {
    let tap = bus.on::<dyn Event>().filter(|_| false);
    [
        bus.subscribe::<Tick<0>>(|_| {}),
        bus.subscribe::<Tick<1>>(|_| {}),
        bus.subscribe::<Tick<1>>(|_| {}),
        tap.subscribe(|_| {}).unwrap(),
    ]
}

pub fn publish_a_thousand(bus: &EventBus) {
    for n in 0..500 {
        assert!(bus.publish(Tick::<0>(n)).is_ok() && bus.publish(Tick::<1>(n)).is_ok());
    }
}
