//! What the dispatchers without threads allocate, exactly.
//!
//! Only the calling thread is counted, since the test harness allocates whenever it gets a core.
//! It is all one test, since a second would take the spare chunks that the process shares.

mod support;

use allocation_counter::{AllocationInfo, measure};
use support::within_deadline;
use typebus::dispatch::{Dispatcher, Inline, Manual};
use typebus::{Event, EventBus, Key};

struct Placed(u64);

impl Event for Placed {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.0.into())
    }
}

struct Shipped;

impl Event for Shipped {}

/// Measures `work`, once as much has warmed up.
fn warm(work: impl Fn()) -> AllocationInfo {
    work();
    measure(work)
}

/// The allocations of 10 rounds of 1,000 events, in two types with a tap.
fn of_publishing(dispatcher: impl Dispatcher, after_each: impl Fn()) -> u64 {
    let bus = EventBus::builder().dispatcher(dispatcher).build().unwrap();
    let tap = bus.on::<dyn Event>().filter(|_| false);
    let _all = [
        bus.subscribe::<Placed>(|_| {}),
        bus.subscribe::<Shipped>(|_| {}),
        bus.subscribe::<Shipped>(|_| {}),
        tap.subscribe(|_| {}).unwrap(),
    ];
    let counted = warm(|| {
        for _ in 0..10 {
            for n in 0..500 {
                bus.publish(Placed(n)).unwrap();
                bus.publish(Shipped).unwrap();
            }
            after_each();
        }
    });
    counted.count_total
}

fn publishing_allocates_nothing() {
    assert_eq!(of_publishing(Inline, || {}), 0);
    let manual = Manual::new();
    let pump = || assert_eq!(manual.pump(usize::MAX), 1000);
    assert_eq!(of_publishing(manual.clone(), pump), 0);
}

fn subscribers_that_come_and_go_on_a_pump_leave_nothing_behind() {
    let manual = Manual::new();
    let bus = EventBus::builder().dispatcher(manual.clone());
    let bus = bus.build().unwrap();
    let counted = warm(|| {
        for _ in 0..1000 {
            drop(bus.subscribe::<Shipped>(|_| {}));
            manual.pump(1);
        }
    });
    assert!(counted.bytes_current < 1000, "{counted:?}");
}

#[test]
fn a_warm_bus_without_threads_takes_no_more_memory() {
    within_deadline(|| {
        publishing_allocates_nothing();
        subscribers_that_come_and_go_on_a_pump_leave_nothing_behind();
    });
}
