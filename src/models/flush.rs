//! A flush against the events that follow from those it waits for.

use shuttle::rand::{Rng, thread_rng};

use super::{
    FOREVER, FollowUp, Gate, Notes, Number, aside, chain, check_on, check_queued, dawdle, join_all,
    publish,
};
use crate::dispatch::{Inline, PerHandler};
use crate::{EventBus, Overflow};

/// Each of two threads publishes and flushes, and must then find its own event among the `seen`.
fn flush_twice_at_once(bus: &EventBus, seen: &Notes) {
    join_all([0, 1].map(|n| {
        let seen = seen.clone();
        aside(bus, move |bus| {
            publish(bus, n..n + 1);
            bus.flush(FOREVER).unwrap();
            assert!(seen.read().contains(&n));
        })
    }));
}

/// Guards `set_epoch` in `QueueSource::call_batch`, `mark` in `Log::push`, and the range of older
/// epochs in `Epochs::past`.
#[test]
fn flush_waits_for_follow_ups_while_another_flush_runs() {
    check_queued(4, |bus| flush_twice_at_once(bus, &chain(bus)));
}

/// Guards the hold of an older epoch in `List::hold`.
#[test]
fn flush_waits_for_follow_ups_in_a_list() {
    check_on(PerHandler, 4, |bus| {
        let (seen, weak) = (Notes::default(), bus.downgrade());
        let noted = seen.clone();
        let _first = bus.subscribe(move |n: &Number| weak.publish(FollowUp(n.0)).unwrap());
        let list = bus.on().overflow(Overflow::DropOldest);
        let _second = list.subscribe(move |next: &FollowUp| {
            dawdle(40);
            noted.push(next.0);
        });
        flush_twice_at_once(bus, &seen);
    });
}

/// Guards the epoch that a nested publish holds, in `inline.rs`.
#[test]
fn flush_waits_for_a_nested_publish_that_has_returned() {
    struct Outer;
    impl crate::Event for Outer {}

    check_on(Inline, 4, |bus| {
        let (seen, returned, weak) = (chain(bus), Gate::default(), bus.downgrade());
        let opener = returned.clone();
        let _outer = bus.subscribe(move |_: &Outer| {
            weak.publish(Number(0)).unwrap();
            opener.open();
        });
        // A type that has been looked up is published the fast way, and any other the general way.
        assert!(thread_rng().gen_bool(0.5) || bus.has_subscribers::<Number>());
        assert!(thread_rng().gen_bool(0.5) || bus.has_subscribers::<FollowUp>());
        let publisher = aside(bus, |bus| assert!(bus.publish(Outer).is_ok()));
        returned.wait();
        bus.flush(FOREVER).unwrap();
        assert_eq!(seen.read(), [0]);
        publisher.join().unwrap();
    });
}
