//! Guarantees 4 and 5: cancelling, and what user code may do.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use typebus::{EventBus, WaitError};

use crate::rig::*;
use crate::support::{LONG, Latch, Seen, eventually};

suite! {
    queued fn a_dropped_subscription_gets_its_backlog_and_nothing_later(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let subscription = bus.subscribe::<A>(stall.handler());
        let (_sibling, sibling) = record(&bus);
        stall.begin(&bus);
        publish_all(&bus, [1, 2]);
        drop(subscription);
        publish_all(&bus, [3]);
        stall.go.open();
        settle(&bus);
        assert_eq!((stall.seen.get(), sibling.get()), (vec![0, 1, 2], vec![0, 1, 2, 3]));
    }

    queued fn abort_discards_and_counts_the_backlog(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let subscription = bus.subscribe::<A>(stall.handler());
        let (_sibling, sibling) = record(&bus);
        stall.begin(&bus);
        publish_all(&bus, 1..=5);
        subscription.abort();
        stall.go.open();
        subscription.join(LONG).unwrap();
        assert_eq!((settle(&bus).dropped, subscription.stats().dropped), (5, 5));
        assert_eq!((stall.seen.get(), sibling.get().len()), (vec![0], 6));
    }

    queued fn join_times_out_with_what_is_left_and_then_succeeds(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let subscription = bus.subscribe::<A>(stall.handler());
        stall.begin(&bus);
        publish_all(&bus, [1, 2]);
        assert_eq!(subscription.join(Duration::from_millis(5)), Err(WaitError::Timeout { left: 3 }));
        stall.go.open();
        subscription.join(LONG).unwrap();
        assert_eq!(stall.seen.get(), [0, 1, 2]);
    }

    all fn captures_are_freed_though_the_publishing_thread_idles(on) {
        let (bus, freed, end) = (on.bus(), Latch::new(), Latch::new());
        let (_sibling, seen) = record(&bus);
        let captured = OnDrop::opening(&freed);
        let subscription = bus.subscribe::<A>(move |_| _ = &captured);
        let idler = thread::spawn(cloned!(bus, end => move || {
            publish_all(&bus, [1]);
            end.wait();
        }));
        seen.wait_for(1);
        drop(subscription);
        freed.wait();
        end.open();
        idler.join().unwrap();
    }

    queued fn a_stalled_sibling_keeps_no_cancelled_handler_alive(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let _stalled = bus.subscribe::<A>(stall.handler());
        let others = [bus.subscribe::<B>(|_| {})].into_iter().chain(on.isolates().then(|| record(&bus).0));
        let others: Vec<_> = others.collect();
        stall.begin(&bus);
        publish_all(&bus, [1]);
        others.iter().for_each(|other| other.join(LONG).unwrap());
        stall.go.open();
    }

    queued fn cancelling_a_stalled_subscriber_frees_blocked_publishers(on) {
        let (bus, stall) = (on.builder().capacity(1).build().unwrap(), Stall::new());
        let subscription = bus.subscribe::<A>(stall.handler());
        stall.begin(&bus);
        let blocked = thread::spawn(cloned!(bus => move || publish_all(&bus, 1..=3)));
        eventually("the queue is full", || bus.stats().published == 2);
        drop(subscription);
        blocked.join().unwrap();
        stall.go.open();
        assert_eq!((settle(&bus).dead_events, stall.seen.get()), (2, vec![0, 1]));
    }

    all fn a_filter_a_key_and_a_middleware_run_under_no_lock(on) {
        type Probe = std::sync::Arc<dyn Fn(&'static str) + Send + Sync>;
        struct Probing(Probe);
        impl typebus::Event for Probing {
            fn key(&self) -> Option<typebus::Key<'_>> {
                self.0("key");
                Some(0.into())
            }
        }
        struct Layer;
        impl typebus::Middleware for Layer {
            type Context = ();
            fn before_publish(&self, event: &dyn typebus::Event) -> anyhow::Result<()> {
                event.downcast_ref::<Probing>().inspect(|event| event.0("middleware"));
                Ok(())
            }
        }
        // Middleware turns the fast path off, so both are tried.
        for (builder, expected) in [(on.builder(), 2), (on.builder().middleware(Layer), 3)] {
            let (bus, seen) = (builder.build().unwrap(), Seen::new());
            let filtered = bus.on::<Probing>().filter(|event| { event.0("filter"); true }).subscribe(|_| {}).unwrap();
            let weak = bus.downgrade();
            let probe: Probe = std::sync::Arc::new(cloned!(seen => move |place| {
                // These take the registry's lock and each queue's.
                drop(weak.subscribe::<B>(|_| {}));
                filtered.stats();
                seen.push(place);
            }));
            (0..3).for_each(|_| assert!(bus.publish(Probing(probe.clone())).is_ok()));
            settle(&bus);
            assert_eq!(std::collections::HashSet::<_>::from_iter(seen.get()).len(), expected);
        }
    }

    all fn a_handler_may_publish_subscribe_and_drop_its_own_handle(on) {
        let (bus, seen, own) = (on.bus(), Seen::new(), Arc::new(Mutex::new(None)));
        let weak = bus.downgrade();
        *own.lock().unwrap() = Some(bus.subscribe::<A>(cloned!(seen, own => move |_| {
            weak.publish(C(0)).unwrap();
            weak.subscribe::<A>(cloned!(seen => move |a| seen.push(a.0))).detach();
            weak.subscribe::<B>(cloned!(seen => move |b| seen.push(b.0))).detach();
            drop(own.lock().unwrap().take());
            weak.publish(B(2)).unwrap();
        })));
        publish_all(&bus, [1]);
        settle(&bus);
        publish_all(&bus, [3]);
        assert_eq!((settle(&bus).failed, seen.get()), (0, vec![2, 3]));
    }

    all fn destructors_may_use_the_bus(on) {
        let bus = on.builder().dead_event_limit(1).dead_letter_limit(1).build().unwrap();
        let (_subscription, seen) = record(&bus);
        let publishing = |n| {
            let weak = bus.downgrade();
            OnDrop::new(move || {
                drop(weak.subscribe::<B>(|_| {}));
                let _closed = weak.publish(A(n));
            })
        };
        // The first is evicted as a dead event, the third as a dead letter.
        [1, 0].into_iter().for_each(|n| bus.publish(publishing(n)).unwrap());
        let captured = publishing(3);
        let failing = bus.subscribe::<OnDrop>(move |_| {
            _ = &captured;
            anyhow::bail!("always")
        });
        [2, 0].into_iter().for_each(|n| bus.publish(publishing(n)).unwrap());
        settle(&bus);
        failing.join(LONG).unwrap();
        settle(&bus);
        assert_eq!(seen.get(), [1, 2, 3]);
    }

    all fn subscribers_that_come_and_go_see_an_unbroken_run(on) {
        let (bus, stop) = (on.builder().capacity(8).dead_event_limit(0).build().unwrap(), Latch::new());
        let publisher = thread::spawn(cloned!(bus, stop => move || publish_all(&bus, (0..).take_while(|_| !stop.is_open()))));
        for _ in 0..20 {
            let pair = [record(&bus), record(&bus)];
            for (subscription, seen) in pair {
                seen.wait_for(3);
                subscription.join(LONG).unwrap();
                assert!(seen.get().is_sorted_by(|a, b| a + 1 == *b));
            }
        }
        stop.open();
        publisher.join().unwrap();
        settle(&bus);
    }
}

#[test]
fn a_hundred_thousand_subscriptions_come_and_go_within_the_deadline() {
    // Copying the list at each change would take hours.
    for on in [On::Sync, On::Sharded, On::Pool] {
        crate::support::within_deadline(move || {
            let bus: EventBus = on.bus();
            let all: Vec<_> = (0..100_000).map(|_| bus.subscribe::<A>(|_| {})).collect();
            publish_all(&bus, [1]);
            drop(all);
            assert_eq!(settle(&bus).delivered, 100_000);
        });
    }
}

#[test]
fn a_thread_local_may_hold_a_bus_and_use_it_as_the_thread_ends() {
    thread_local!(static HELD: std::cell::OnceCell<(OnDrop, typebus::Subscription, EventBus)> = const { std::cell::OnceCell::new() });
    let seen = Seen::new();
    let ending = cloned!(seen => move || HELD.with(|held| {
        let bus = EventBus::new();
        let subscription = bus.subscribe::<A>(move |a| seen.push(a.0));
        publish_all(&bus, [1]);
        held.get_or_init(|| (OnDrop::new(cloned!(bus => move || publish_all(&bus, [2]))), subscription, bus));
    }));
    thread::spawn(ending).join().unwrap();
    assert_eq!(seen.get(), [1, 2]);
}
