//! `retain`: the newest event of each key, and subscribers that begin with it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use typebus::{EventBus, Overflow, Retained};

use crate::rig::*;
use crate::support::{Latch, Seen, eventually};

fn publish(bus: &EventBus, events: impl IntoIterator<Item = (u64, u64)>) {
    for (key, value) in events {
        bus.publish(Keyed(key, value)).unwrap();
    }
}

fn values(events: impl IntoIterator<Item = Arc<Keyed>>) -> Vec<u64> {
    events.into_iter().map(|e| e.1).collect()
}

fn record_from(retained: &Retained<Keyed>) -> (typebus::Subscription, Seen<(u64, u64)>) {
    let seen = Seen::new();
    let subscription = retained
        .on()
        .subscribe(cloned!(seen => move |e| seen.push((e.0, e.1))));
    (subscription.unwrap(), seen)
}

suite! {
    all fn it_has_an_event_by_the_time_that_publish_returns(on) {
        let bus = on.bus();
        let retained = bus.retain::<Keyed>(10);
        assert!(retained.latest().is_none() && retained.snapshot().is_empty());
        for (key, value) in [(1, 10), (2, 20), (3, 30), (1, 11)] {
            publish(&bus, [(key, value)]);
            assert_eq!((retained.get(key).unwrap().1, retained.latest().unwrap().1), (value, value));
        }
        assert_eq!(values(retained.snapshot()), [20, 30, 11]);
        assert_eq!((values(retained.remove(1)), values(retained.remove(1))), (vec![11], vec![]));
        assert_eq!((values(retained.get(1)), values(retained.latest())), (vec![], vec![30]));
    }

    all fn it_has_a_handlers_event_by_the_time_that_its_publish_returns(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let (weak, retained) = (bus.downgrade(), bus.downgrade().retain::<Keyed>(1));
        let _handler = bus.subscribe::<A>(cloned!(seen => move |a| {
            weak.publish(Keyed(1, a.0)).unwrap();
            seen.push(values(retained.get(1)));
        }));
        publish_all(&bus, [7]);
        assert_eq!(seen.wait_for(1), [[7]]);
    }

    all fn it_keeps_the_last_keyless_event_and_no_refused_one(on) {
        let bus = on.bus();
        let (retained, _full) = (bus.retain::<String>(10), bus.on::<String>().capacity(2).receiver().unwrap());
        let accepted = ["a", "b", "c"].map(|text| bus.try_publish(text.to_owned()).is_ok());
        assert_eq!((accepted, retained.snapshot()), ([true, true, false], vec![Arc::new("b".to_owned())]));
    }

    all fn past_its_limit_it_forgets_the_key_published_longest_ago(on) {
        let bus = on.bus();
        let retained = bus.retain::<Keyed>(3);
        publish(&bus, [(1, 10), (2, 20), (3, 30), (1, 11)]);
        retained.get(2).unwrap();
        publish(&bus, [(4, 40)]);
        assert_eq!(values(retained.snapshot()), [30, 11, 40]);
    }

    all fn it_counts_as_a_subscriber_and_ends_with_its_last_clone(on) {
        let (bus, dropped) = (on.bus(), Latch::new());
        let first = bus.retain::<OnDrop>(1);
        let second = first.clone();
        drop(first);
        bus.publish(OnDrop::opening(&dropped)).unwrap();
        assert!(settle(&bus).dead_events == 0 && bus.has_subscribers::<OnDrop>() && !dropped.is_open());
        drop(second);
        dropped.wait();
        bus.publish(OnDrop::new(|| {})).unwrap();
        assert!(settle(&bus).dead_events == 1 && !bus.has_subscribers::<OnDrop>());
    }

    all fn the_destructor_of_a_replaced_event_may_use_it(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let retained = bus.retain::<OnDrop>(1);
        bus.publish(OnDrop::new(cloned!(retained, seen => move || seen.push(retained.snapshot().len())))).unwrap();
        bus.publish(OnDrop::new(|| {})).unwrap();
        assert_eq!(seen.wait_for(1), [1]);
    }

    all fn a_latecomer_gets_the_snapshot_and_then_every_later_event(on) {
        let bus = on.bus();
        let (retained, earlier) = (bus.retain::<Keyed>(10), bus.receiver::<Keyed>());
        publish(&bus, [(1, 10), (2, 20), (1, 11)]);
        let (late, (_handler, seen)) = (retained.on().receiver().unwrap(), record_from(&retained));
        seen.wait_for(2);
        publish(&bus, [(2, 21), (2, 22)]);
        assert_eq!((values(late.try_iter()), values(earlier.try_iter())), (vec![20, 11, 21, 22], vec![10, 20, 11, 21, 22]));
        assert_eq!(settle(&bus).published, 5);
        assert_eq!(seen.get().into_iter().filter(|e| e.0 == 2).collect::<Vec<_>>(), [(2, 20), (2, 21), (2, 22)]);
        assert_eq!(seen.get().len(), 4);
    }

    all fn a_replay_obeys_keys_filters_and_latest_per_key(on) {
        let bus = on.bus();
        let retained = bus.retain::<Keyed>(10);
        publish(&bus, [(1, 10), (2, 21), (3, 30)]);
        let on = || retained.on();
        let late = [on().key(2).key(9).key(2), on().filter(|e| e.1 % 2 == 0), on().latest_per_key()].map(|on| on.receiver().unwrap());
        publish(&bus, [(1, 12), (2, 23)]);
        assert_eq!(late.map(|late| values(late.try_iter())), [vec![21, 23], vec![10, 30, 12], vec![12, 23, 30]]);
    }

    all fn a_snapshot_larger_than_the_queue_arrives_whole(on) {
        let bus = on.builder().capacity(2).headroom(0).build().unwrap();
        let retained = bus.retain::<Keyed>(100);
        publish(&bus, (0..100).map(|n| (n, n)));
        let (late, (_handler, seen)) = (retained.on().receiver().unwrap(), record_from(&retained));
        assert!(values(late.try_iter()).into_iter().eq(0..100));
        assert_eq!((settle(&bus).dropped, seen.get().len()), (0, 100));
    }

    all fn a_replay_under_a_drop_policy_loses_nothing_uncounted(on) {
        for (overflow, kept) in [(Overflow::DropOldest, 19), (Overflow::DropNewest, 0)] {
            let bus = on.bus();
            let retained = bus.retain::<Keyed>(100);
            publish(&bus, (0..10).map(|n| (n, n)));
            let late = retained.on().capacity(3).overflow(overflow).receiver().unwrap();
            publish(&bus, (10..20).map(|n| (n, n)));
            let got = values(late.try_iter());
            assert!(got.is_sorted() && got.contains(&kept) && got.len() < 20, "{overflow:?}: {got:?}");
            assert_eq!((got.len() as u64 + late.stats().dropped, settle(&bus).dropped), (20, late.stats().dropped));
        }
    }

    all fn a_replay_meets_running_publishers_with_no_gap_and_no_repeat(on) {
        let (bus, stop) = (on.builder().capacity(16).build().unwrap(), AtomicBool::new(false));
        let retained = bus.retain::<Keyed>(2);
        let visits = thread::scope(|scope| {
            for key in 0..2 {
                let (bus, stop) = (&bus, &stop);
                scope.spawn(move || publish(bus, (0..).map(|n| (key, n)).take_while(|_| !stop.load(SeqCst))));
            }
            eventually("both keys are retained", || retained.snapshot().len() == 2);
            let visits = [(); 10].map(|()| {
                let (before, (_visitor, seen)) = (retained.snapshot(), record_from(&retained));
                seen.wait_for(20);
                (before, seen)
            });
            stop.store(true, SeqCst);
            visits
        });
        settle(&bus);
        for (before, seen) in visits {
            for earlier in before {
                let values: Vec<_> = seen.get().iter().filter(|e| e.0 == earlier.0).map(|e| e.1).collect();
                assert!(values[0] >= earlier.1 && values.is_sorted_by(|a, b| a + 1 == *b), "{values:?}");
            }
        }
    }
}

#[test]
fn a_limit_of_no_keys_or_of_too_many_is_refused() {
    for keys in [0, usize::MAX] {
        let retain = AssertUnwindSafe(|| EventBus::new().retain::<Keyed>(keys));
        let refusal = catch_unwind(retain).map(drop).unwrap_err();
        let said = refusal.downcast_ref::<String>().unwrap();
        assert!(said.contains("1 to "), "{said}");
    }
}

#[test]
fn nested_publishes_that_are_only_retained_do_not_count_as_a_cascade() {
    let bus = EventBus::builder().max_cascade(5).build().unwrap();
    let (_retained, (_recording, seen)) = (bus.retain::<B>(1), record(&bus));
    let publisher = bus.downgrade();
    let _outer = bus.subscribe(move |_: &Keyed| {
        (0..9).for_each(|n| publisher.publish(B(n)).unwrap());
        publisher.publish(A(1)).unwrap();
    });
    bus.publish(Keyed(0, 0)).unwrap();
    assert_eq!(seen.get(), [1]);
}
