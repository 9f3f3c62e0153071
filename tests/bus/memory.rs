//! Memory grows in step with the job, and nothing is left behind.
//!
//! Only the calling thread's allocations are counted, so these use the dispatchers without threads.

use std::sync::{Arc, Mutex};

use allocation_counter::measure;
use typebus::dispatch::Manual;
use typebus::{Event, EventBus, Subscription};

use crate::rig::*;
use crate::support::{eventually, within_deadline};

const MIB: u64 = 1 << 20;

/// The most that 100 rounds of subscribe, publish and cancel hold, beside `crowd` subscribers to `E`.
fn peak_of_churn<E: Event + ?Sized>(crowd: usize, own_queue: bool) -> u64 {
    let manual = Manual::new();
    let bus = EventBus::builder().dispatcher(manual.clone());
    let bus = bus.build().unwrap();
    let subscribe = || match own_queue {
        true => bus.on::<E>().capacity(200).subscribe(|_| {}).unwrap(),
        false => bus.subscribe::<E>(|_| {}),
    };
    (0..crowd).for_each(|_| subscribe().detach());
    publish_all(&bus, [0]);
    manual.pump(usize::MAX);
    let counted = measure(|| {
        for n in 0..100 {
            let _visitor = subscribe();
            publish_all(&bus, [n]);
        }
    });
    manual.pump(usize::MAX);
    assert_eq!(bus.stats().delivered, 101 * crowd as u64 + 100);
    counted.bytes_max
}

#[test]
fn queued_events_do_not_each_keep_a_list_of_the_subscribers() {
    within_deadline(|| {
        let peak = peak_of_churn::<A>(100_000, false);
        assert!(peak < 8 * MIB, "{peak} bytes");
    });
}

#[test]
fn queued_events_do_not_each_keep_a_list_of_the_taps() {
    within_deadline(|| {
        let peak = peak_of_churn::<dyn Event>(20_000, false);
        assert!(peak < 2 * MIB, "{peak} bytes");
    });
}

#[test]
fn churn_among_queues_of_their_own_costs_in_step_with_their_number() {
    within_deadline(|| {
        let [few, many] = [100, 1000].map(|crowd| peak_of_churn::<A>(crowd, true));
        assert!(many < 15 * few, "{few} bytes, and then {many}");
    });
}

/// One `A` fires `count` handlers. Each changes the `count` subscribers to `B`, and publishes one.
fn peak_of_nested_churn(count: usize, change: fn(&mut Vec<Subscription>, Subscription)) -> u64 {
    let bus = EventBus::new();
    let crowd = (0..count).map(|_| bus.subscribe::<B>(|_| {}));
    let crowd = Arc::new(Mutex::new(crowd.collect()));
    for _ in 0..count {
        let (weak, crowd) = (bus.downgrade(), crowd.clone());
        let handler = bus.subscribe::<A>(move |_| {
            change(&mut crowd.lock().unwrap(), weak.subscribe::<B>(|_| {}));
            Ok(weak.publish(B(0))?)
        });
        handler.detach();
    }
    let counted = measure(|| publish_all(&bus, [0]));
    assert_eq!(settle(&bus).published, 1 + count as u64);
    counted.bytes_max
}

#[test]
fn nested_publishes_share_the_versions_of_a_list() {
    within_deadline(|| {
        let changes: [fn(&mut Vec<Subscription>, Subscription); 2] = [
            |crowd, new| drop(std::mem::replace(&mut crowd[0], new)),
            |crowd, new| {
                drop(crowd.remove(crowd.len() / 2));
                crowd.push(new);
            },
        ];
        for change in changes {
            let [few, many] = [300, 3000].map(|count| peak_of_nested_churn(count, change));
            assert!(many < 20 * few, "{few} bytes, and then {many}");
        }
    });
}

suite! {
    all fn weak_subscribers_end_with_their_owners_though_their_filters_refuse_everything(on) {
        let threaded = matches!(on, On::PerHandler | On::Ring);
        let (bus, owner, token) = (on.bus(), Arc::new(()), Arc::new(()));
        for _ in 0..if threaded { 20 } else { 500 } {
            let refusing = bus.on::<A>().filter(cloned!(token => move |_| Arc::strong_count(&token) == 0));
            refusing.subscribe_weak(&owner, |_, _| {}).unwrap().detach();
        }
        drop(owner);
        publish_all(&bus, 0..100);
        assert_eq!(settle(&bus).delivered, 0);
        eventually("none is subscribed", || bus.subscribers().is_empty());
        eventually("the filters are dropped", || Arc::strong_count(&token) == 1);
    }
}
