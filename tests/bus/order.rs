//! The order that each dispatcher promises, priorities, and guarantee 8.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread;

use typebus::{Event, EventBus, Key, PublishErrorKind};

use crate::rig::*;
use crate::support::Seen;

suite! {
    all fn each_publishers_order_holds_while_some_events_fail_once(on) {
        let bus = on.builder().capacity(16).attempts(2).build().unwrap();
        let subscribers = [(); 2].map(|()| {
            let (seen, failed) = (Seen::new(), Mutex::new(HashSet::new()));
            let subscription = bus.subscribe::<Keyed>(cloned!(seen => move |&Keyed(key, n)| {
                anyhow::ensure!(n % 10 != 0 || !failed.lock().unwrap().insert((key, n)), "once");
                seen.push((key, n));
                Ok(())
            }));
            (subscription, seen)
        });
        thread::scope(|s| (0..4).for_each(|key| {
            s.spawn(cloned!(bus => move || (0..500).for_each(|n| bus.publish(Keyed(key, n)).unwrap())));
        }));
        assert_eq!(settle(&bus).retried, 400);
        let seen = subscribers.map(|(_, seen)| seen.get());
        for (key, seen) in (0..4).flat_map(|key| seen.iter().map(move |seen| (key, seen))) {
            assert!(seen.iter().filter(|e| e.0 == key).map(|e| e.1).eq(0..500));
        }
        if on != On::Sync && !on.is_sharded() {
            assert_eq!(seen[0], seen[1], "one total order");
        }
    }

    all fn handlers_that_share_a_thread_run_by_priority_then_by_age(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let _all = [("first of equals", 0), ("low", -1), ("second of equals", 0)].map(|(name, priority)| {
            bus.on::<A>().priority(priority).subscribe(cloned!(seen => move |_| seen.push(name))).unwrap()
        });
        let _tap = bus.on::<dyn Event>().priority(5).subscribe(cloned!(seen => move |_| seen.push("high"))).unwrap();
        publish_all(&bus, [1]);
        assert_eq!(settle(&bus).delivered, 4);
        if on == On::Sync || on.is_sharded() {
            assert_eq!(seen.get(), ["high", "first of equals", "second of equals", "low"]);
        }
    }

    all fn a_batch_is_published_in_order(on) {
        let bus = on.builder().capacity(8).build().unwrap();
        let (_subscription, seen) = record(&bus);
        let mut batch: Vec<_> = (0..100).map(A).collect();
        bus.publisher().publish_batch(&mut batch).unwrap();
        settle(&bus);
        assert_eq!((batch.len(), seen.get()), (0, Vec::from_iter(0..100)));
    }
}

#[test]
fn a_key_keeps_its_order_across_types_and_keys_spread_over_shards() {
    struct Other(u32, u64);
    impl Event for Other {
        fn key(&self) -> Option<Key<'_>> {
            Some(self.0.into())
        }
    }
    let (bus, seen) = (On::Sharded.bus(), Seen::new());
    let _keyed = bus.subscribe::<Keyed>(
        cloned!(seen => move |e| seen.push((e.0, e.1, thread::current().id()))),
    );
    let _other = bus.subscribe::<Other>(
        cloned!(seen => move |e| seen.push((e.0.into(), e.1, thread::current().id()))),
    );
    for (n, key) in (0..50).flat_map(|n| (0..64).map(move |key| (n, key))) {
        bus.publish(Keyed(key, 2 * n)).unwrap();
        bus.publish(Other(key as u32, 2 * n + 1)).unwrap();
    }
    settle(&bus);
    let seen = seen.get();
    assert!((0..64).all(|key| seen.iter().filter(|e| e.0 == key).map(|e| e.1).eq(0..100)));
    assert_eq!(seen.iter().map(|e| e.2).collect::<HashSet<_>>().len(), 4);
}

#[test]
fn a_nested_publish_fixes_its_recipients_at_once_and_runs_after_the_current_event() {
    let (bus, seen) = (EventBus::new(), Seen::new());
    let weak = bus.downgrade();
    let leaving = Arc::new(bus.subscribe::<B>(cloned!(seen => move |_| seen.push("leaving"))));
    let _first = bus.subscribe::<A>(cloned!(seen => move |_| {
        weak.publish(B(1)).unwrap();
        leaving.cancel();
        weak.subscribe::<B>(|_| panic!("too late")).detach();
        seen.push("first");
    }));
    let _second = bus.subscribe::<A>(cloned!(seen => move |_| seen.push("second")));
    bus.publish(A(1)).unwrap();
    assert_eq!(
        (seen.get(), bus.stats().failed),
        (vec!["first", "second", "leaving"], 0)
    );
}

#[test]
fn a_long_cascade_needs_no_stack_and_ends_at_the_limit() {
    let bus = EventBus::builder().max_cascade(100_000).build().unwrap();
    let (again, refused) = (bus.publisher(), Seen::new());
    let _endless = bus.subscribe::<A>(cloned!(refused => move |a| {
        if let Err(error) = again.publish(A(a.0 + 1)) {
            refused.push((error.kind(), error.into_event().0));
        }
    }));
    publish_all(&bus, [0, 0]);
    assert_eq!(
        refused.get(),
        [(PublishErrorKind::CascadeLimit, 100_001); 2]
    );
}
