//! What the dispatchers without threads allocate, exactly.
//!
//! Only the calling thread is counted, since the test harness allocates whenever it gets a core.
//! It is all one test, since a second would take the spare chunks that the process shares.

mod support;
#[path = "support/ticks.rs"]
mod ticks;

use allocation_counter::{AllocationInfo, measure};
use support::within_deadline;
use ticks::{Tick, on, publish_a_thousand, subscribe_all};
use typebus::dispatch::{Dispatcher, Inline, Manual};

/// Measures `work`, once as much has warmed up.
fn warm(work: impl Fn()) -> AllocationInfo {
    work();
    measure(work)
}

/// The allocations of 10 rounds of 1,000 events.
fn of_publishing(dispatcher: impl Dispatcher, after_each: impl Fn()) -> u64 {
    let bus = on(dispatcher);
    let _all = subscribe_all(&bus);
    let counted = warm(|| {
        for _ in 0..10 {
            publish_a_thousand(&bus);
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
    let bus = on(manual.clone());
    let counted = warm(|| {
        for _ in 0..1000 {
            drop(bus.subscribe::<Tick<0>>(|_| {}));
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
