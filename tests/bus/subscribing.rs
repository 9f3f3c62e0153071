//! The other ways to subscribe: `FnMut`, once, weakly, and by pulling.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, TryRecvError};
use std::thread;
use std::time::Duration;

use futures_lite::{StreamExt, future};
use typebus::{Event, EventBus, Overflow, PublishErrorKind, SubscribeError, Supertypes};

use crate::rig::*;
use crate::routing::{Declared, Numbered};
use crate::support::{LONG, Seen};

suite! {
    all fn a_mut_handler_is_never_called_twice_at_once(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let mut calls = std::cell::Cell::new(0);
        let _counter = bus.subscribe_mut::<Keyed>(cloned!(seen => move |_| {
            *calls.get_mut() += 1;
            thread::yield_now();
            seen.push(calls.get());
        }));
        thread::scope(|s| (0..3).for_each(|_| drop(s.spawn(|| (0..100).for_each(|key| bus.publish(Keyed(key, 0)).unwrap())))));
        settle(&bus);
        assert_eq!(seen.get(), Vec::from_iter(1..=300));
    }

    all fn once_takes_the_first_event_that_passes_its_filter(on) {
        let (bus, seen, moved) = (on.bus(), Seen::new(), String::from("moved"));
        let _once = bus.on::<A>().filter(|a| a.0 > 1).subscribe_once(cloned!(seen => move |a| seen.push((a.0, moved)))).unwrap();
        publish_all(&bus, 0..5);
        settle(&bus);
        assert_eq!(seen.get(), [(2, "moved".into())]);
        crate::support::eventually("it has cancelled itself", || bus.subscribers().is_empty());
    }

    all fn a_weak_subscription_ends_with_its_owner(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let owner = Arc::new(seen.clone());
        let _weak = bus.subscribe_weak(&owner, |owner, a: &A| owner.push(a.0));
        publish_all(&bus, [1]);
        settle(&bus);
        drop(owner);
        for n in [2, 3] {
            publish_all(&bus, [n]);
            settle(&bus);
        }
        assert_eq!((seen.get(), bus.stats().skipped, bus.stats().dead_events), (vec![1], 1, 1));
    }

    all fn a_receiver_reads_several_types_in_publish_order_and_ends_at_shutdown(on) {
        let bus = on.bus();
        let (_handler, _) = record(&bus);
        let everything = bus.receiver::<dyn Event>();
        (0..100).for_each(|n| assert!(bus.publish(A(2 * n)).is_ok() && bus.publish(Declared(2 * n + 1)).is_ok()));
        bus.flush(LONG).unwrap();
        bus.shutdown(LONG).unwrap();
        assert_eq!(bus.stats().queued, 200);
        let number = |e: Arc<dyn Event>| e.downcast_ref::<A>().map_or_else(|| e.downcast_ref::<Declared>().unwrap().0, |a| a.0);
        assert!(Iterator::map(everything, number).eq(0..200));
        assert_eq!((settle(&bus).delivered, bus.receiver::<A>().try_recv().err()), (300, Some(TryRecvError::Disconnected)));
    }
}

#[test]
fn a_lossy_receiver_gets_the_newest_counts_the_rest_and_lives() {
    let bus = EventBus::new();
    let receiver = bus
        .on::<A>()
        .capacity(4)
        .overflow(Overflow::DropOldest)
        .receiver()
        .unwrap();
    publish_all(&bus, 0..8);
    assert_eq!(
        (
            Vec::from_iter(receiver.try_iter().map(|a| a.0)),
            receiver.stats().dropped
        ),
        (vec![4, 5, 6, 7], 4)
    );
    assert_eq!(
        receiver.recv_timeout(Duration::from_millis(1)),
        Err(RecvTimeoutError::Timeout)
    );
    publish_all(&bus, [8]);
    assert_eq!(receiver.recv().unwrap().0, 8);
}

#[test]
fn a_receiver_holds_back_its_publisher_and_several_threads_can_read_it() {
    crate::support::within_deadline(|| {
        let bus = EventBus::builder().capacity(2).build().unwrap();
        let receiver = bus.receiver::<A>();
        publish_all(&bus, [0, 1]);
        assert_eq!(
            bus.publish_timeout(A(2), Duration::ZERO)
                .unwrap_err()
                .kind(),
            PublishErrorKind::Timeout
        );
        let sum: u64 = thread::scope(|s| {
            let readers = [(); 3].map(|()| {
                s.spawn(|| {
                    std::iter::from_fn(|| receiver.recv().ok())
                        .map(|a| a.0)
                        .sum::<u64>()
                })
            });
            publish_all(&bus, 2..=1000);
            receiver.cancel();
            readers.map(|reader| reader.join().unwrap()).iter().sum()
        });
        assert_eq!(sum, 500_500);
    });
}

#[test]
fn a_receiver_of_a_supertype_is_a_stream_on_any_executor() {
    crate::support::within_deadline(|| {
        let bus = EventBus::builder().capacity(1).build().unwrap();
        let receiver = bus
            .on::<dyn Numbered>()
            .filter(|e| e.number() != 1)
            .receiver()
            .unwrap();
        let publish = async move {
            for n in 0..4 {
                bus.publish_async(Declared(n)).await.unwrap();
            }
        };
        let read = async {
            let first = receiver.recv_async().await.unwrap().number();
            (
                first,
                receiver
                    .into_stream()
                    .map(|e| e.number())
                    .collect::<Vec<_>>()
                    .await,
            )
        };
        assert_eq!(
            future::block_on(future::zip(read, publish)).0,
            (0, vec![2, 3])
        );
    });
}

#[test]
fn dropping_a_receiver_counts_what_was_unread() {
    let bus = EventBus::new();
    let receiver = bus.receiver::<A>();
    publish_all(&bus, 0..3);
    drop(receiver);
    assert_eq!((settle(&bus).dropped, bus.subscribers().len()), (3, 0));
}

#[test]
fn a_supertype_that_is_only_a_part_of_the_event_cannot_be_an_arc() {
    struct Wrapper(Declared);
    impl Event for Wrapper {
        fn supertypes(s: &mut Supertypes<Self>) {
            s.add::<dyn Numbered>(|e| &e.0);
        }
    }
    let (bus, seen) = (EventBus::new(), Seen::new());
    let _borrowing = bus.subscribe::<dyn Numbered>(cloned!(seen => move |e| seen.push(e.number())));
    let receiver = bus.receiver::<dyn Numbered>();
    bus.publish(Wrapper(Declared(1))).unwrap();
    assert_eq!((seen.get(), receiver.try_iter().count()), (vec![1], 0));
    assert!(
        bus.dead_letters().drain()[0]
            .error()
            .to_string()
            .contains("`|e| e`")
    );
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    let bus = On::PerHandler.bus();
    let on = || bus.on::<A>();
    let cases = [
        (on().capacity(0), "capacity"),
        (on().attempts(0), "attempts"),
        (on().backoff(Duration::MAX), "backoff"),
        (on().timeout(LONG), "timeout"),
        (on().concurrency(2), "concurrency"),
        (on().name("x".repeat(5000)), "name"),
        (
            on().dispatcher(typebus::dispatch::Sharded::new(0)),
            "workers",
        ),
        (
            on().dispatcher(typebus::dispatch::Ring::default())
                .capacity(1 << 30),
            "capacity",
        ),
    ];
    for (builder, key) in cases {
        let Err(SubscribeError::Config(error)) = builder.subscribe(|_| {}) else {
            panic!("{key} was accepted")
        };
        assert!(error.key().starts_with(key), "{error}");
    }
}
