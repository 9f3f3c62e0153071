//! Subscriptions by key.

use std::sync::Arc;

use allocation_counter::measure;
use typebus::{Event, EventBus, Key, Overflow, PublishErrorKind, Supertypes};

use crate::rig::*;
use crate::support::{LONG, Seen, within_deadline};

/// Its key may be anything, or missing.
struct Said(Option<Key<'static>>, u64);

trait Speech: Event {
    fn number(&self) -> u64;
}

impl Speech for Said {
    fn number(&self) -> u64 {
        self.1
    }
}

impl Event for Said {
    fn key(&self) -> Option<Key<'_>> {
        self.0.as_ref().map(|key| key.as_bytes().into())
    }

    fn supertypes(s: &mut Supertypes<Self>) {
        s.add::<dyn Speech>(|e| e);
    }
}

fn say(bus: &EventBus, key: impl Into<Key<'static>>, number: u64) {
    bus.publish(Said(Some(key.into()), number)).unwrap();
}

fn sorted(seen: &Seen<u64>) -> Vec<u64> {
    let mut numbers = seen.get();
    numbers.sort();
    numbers
}

suite! {
    all fn a_subscriber_gets_each_of_its_keys_once_and_no_other(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let rooms = bus.on::<Said>().key("room-7").key("room-9").key("room-7");
        let _rooms = rooms.subscribe(cloned!(seen => move |said| seen.push(said.1))).unwrap();
        for (key, number) in ["room-7", "room-8", "room-9", "room-70", "room-", "room-7"].into_iter().zip(0..) {
            say(&bus, key, number);
        }
        let stats = settle(&bus);
        assert_eq!(sorted(&seen), [0, 2, 5]);
        assert_eq!((stats.accepted, stats.skipped, stats.dead_events), (3, 0, 3));
    }

    all fn keys_match_by_their_bytes_and_a_keyless_event_matches_none(on) {
        let (bus, long) = (on.bus(), "k".repeat(500));
        let receiver = bus.on::<Said>().key(7u8).key(b"abc").key("").key(&long).receiver().unwrap();
        say(&bus, 7u64, 0);
        say(&bus, 7u64.to_be_bytes(), 1);
        say(&bus, String::from("abc"), 2);
        say(&bus, "", 3);
        say(&bus, long.clone(), 4);
        say(&bus, "7", 5);
        say(&bus, long + "k", 6);
        bus.publish(Said(None, 7)).unwrap();
        assert!(receiver.try_iter().map(|said| said.1).eq(0..5));
        assert_eq!(settle(&bus).dead_events, 3);
    }

    all fn other_keys_take_no_room_and_never_wait(on) {
        for overflow in [Overflow::Block, Overflow::Reject, Overflow::DropOldest] {
            let (bus, seen) = (on.bus(), Seen::new());
            let quiet = bus.on::<Keyed>().key(1).capacity(1).overflow(overflow).receiver().unwrap();
            let _busy = bus.on::<Keyed>().key(2).subscribe(cloned!(seen => move |e| seen.push(e.1))).unwrap();
            bus.publish(Keyed(1, 77)).unwrap();
            (0..500).for_each(|n| bus.try_publish(Keyed(2, n)).unwrap());
            assert_eq!((quiet.stats().queued, quiet.stats().dropped, quiet.stats().skipped), (1, 0, 0));
            assert_eq!(quiet.try_recv().unwrap().1, 77);
            assert_eq!(settle(&bus).accepted, 501);
            assert!(seen.get().into_iter().eq(0..500));
        }
    }

    all fn a_full_keyed_queue_refuses_its_key_for_everyone(on) {
        let bus = on.bus();
        let (_full, all) = (bus.on::<Keyed>().key(1).capacity(1).receiver().unwrap(), bus.receiver::<Keyed>());
        bus.publish(Keyed(1, 0)).unwrap();
        assert_eq!(bus.try_publish(Keyed(1, 1)).unwrap_err().kind(), PublishErrorKind::Full);
        bus.try_publish(Keyed(2, 2)).unwrap();
        assert!(all.try_iter().map(|e| e.1).eq([0, 2]));
    }

    all fn an_event_whose_key_nobody_wants_is_dead(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let _tap = bus.subscribe::<dyn Event>(cloned!(seen => move |e| seen.push(e.downcast_ref::<Keyed>().unwrap().1)));
        let one = bus.on::<Keyed>().key(1).subscribe(|_| {}).unwrap();
        bus.publish(Keyed(1, 0)).unwrap();
        bus.publish(Keyed(2, 1)).unwrap();
        drop(one);
        bus.publish(Keyed(1, 2)).unwrap();
        settle(&bus);
        let dead = bus.dead_events().drain();
        assert!(dead.iter().map(|dead| dead.downcast_ref::<Keyed>().unwrap().1).eq([1, 2]));
        assert_eq!(sorted(&seen), [0, 1, 2]);
    }

    all fn a_supertype_and_a_tap_may_have_keys(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let _speech = bus.on::<dyn Speech>().key(1).subscribe(cloned!(seen => move |e| seen.push(e.number()))).unwrap();
        let tap = bus.on::<dyn Event>().key(2).receiver().unwrap();
        say(&bus, 1, 10);
        say(&bus, 2, 20);
        bus.publish(Keyed(1, 30)).unwrap();
        bus.publish(Keyed(2, 40)).unwrap();
        assert_eq!((tap.try_iter().count(), settle(&bus).dead_events, seen.get()), (2, 3, vec![10]));
    }

    all fn has_subscribers_counts_the_type_and_its_supertypes_keyed_or_not(on) {
        let bus = on.bus();
        let (weak, _tap) = (bus.downgrade(), bus.subscribe::<dyn Event>(|_| {}));
        let subscribers: [&dyn Fn() -> typebus::Subscription; 4] = [
            &|| bus.subscribe::<Said>(|_| {}),
            &|| bus.subscribe::<dyn Speech>(|_| {}),
            &|| bus.on::<Said>().key(1).subscribe(|_| {}).unwrap(),
            &|| bus.on::<dyn Speech>().key(1).subscribe(|_| {}).unwrap(),
        ];
        for subscribe in subscribers {
            let subscription = subscribe();
            assert!(bus.has_subscribers::<Said>() && weak.has_subscribers::<Said>() && !bus.has_subscribers::<A>());
            drop(subscription);
            assert!(!bus.has_subscribers::<Said>() && !weak.has_subscribers::<Said>());
        }
    }

    all fn keyed_and_unkeyed_handlers_on_one_thread_run_by_priority_then_by_age(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        for (name, (keyed, priority)) in [(true, 0), (false, 0), (true, 0), (false, 5), (true, 9)].into_iter().enumerate() {
            let options = bus.on::<A>().priority(priority);
            let options = if keyed { options.key(0) } else { options };
            options.subscribe(cloned!(seen => move |_| seen.push(name as u64))).unwrap().detach();
        }
        publish_all(&bus, [0]);
        settle(&bus);
        match on == On::Sync || on.is_sharded() {
            true => assert_eq!(seen.get(), [4, 3, 0, 1, 2]),
            false => assert_eq!(sorted(&seen), [0, 1, 2, 3, 4]),
        }
    }

    all fn a_key_combines_with_a_filter_a_one_off_and_a_batch(on) {
        let (bus, seen) = (on.bus(), [(); 3].map(|()| Seen::new()));
        let ([even, first, batched], one) = (seen.clone(), || bus.on::<Keyed>().key(1));
        let _even = one().filter(|e| e.1 % 2 == 0).subscribe(move |e| even.push(e.1)).unwrap();
        let _first = one().subscribe_once(move |e| first.push(e.1)).unwrap();
        let _batched = one().subscribe_batch(3, LONG, move |batch: &[Arc<Keyed>]| batch.iter().for_each(|e| batched.push(e.1))).unwrap();
        (0..12).for_each(|n| bus.publish(Keyed(n % 3, n)).unwrap());
        settle(&bus);
        assert_eq!(seen.map(|seen| seen.get()), [vec![4, 10], vec![1], vec![1, 4, 7, 10]]);
    }

    queued fn a_cancelled_keyed_subscriber_gets_its_backlog_and_nothing_later(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let keyed = bus.on::<A>().key(0).subscribe(stall.handler()).unwrap();
        stall.begin(&bus);
        publish_all(&bus, 1..3);
        drop(keyed);
        publish_all(&bus, 3..5);
        stall.go.open();
        assert_eq!((settle(&bus).dead_events, stall.seen.get()), (2, vec![0, 1, 2]));
    }
}

/// The bytes that 1,000 visits allocate, and those that they leave behind, among `keys` subscribers.
fn cost_of_visits(keys: u64) -> (u64, i64) {
    let bus = EventBus::new();
    let subscribe = |key: u64| bus.on::<Keyed>().key(key).subscribe(|_| {}).unwrap();
    (0..keys).for_each(|key| subscribe(key).detach());
    let visit = |key| {
        let _visitor = subscribe(key);
        bus.publish(Keyed(key, 0)).unwrap();
    };
    (keys..keys + 1000).for_each(visit);
    let counted = measure(|| (keys + 1000..keys + 2000).for_each(visit));
    assert_eq!(settle(&bus).delivered, 2000);
    (counted.bytes_total, counted.bytes_current)
}

#[test]
fn a_visit_costs_the_same_among_ten_keys_and_among_a_hundred_thousand() {
    within_deadline(|| {
        let (few, many) = (cost_of_visits(10), cost_of_visits(100_000));
        assert!(many.0 < 3 * few.0, "{few:?}, and then {many:?}");
        assert!(few.1 < 16_000, "keys that have gone hold {} bytes", few.1);
    });
}

#[test]
fn an_idle_keyed_receiver_holds_under_a_kilobyte() {
    within_deadline(|| {
        let (bus, mut receivers) = (EventBus::new(), Vec::with_capacity(10_000));
        let counted = measure(|| {
            for key in 0..10_000u64 {
                let receiver = bus.on::<Keyed>().key(key).receiver().unwrap();
                bus.publish(Keyed(key, 0)).unwrap();
                assert_eq!(receiver.try_iter().count(), 1);
                receivers.push(receiver);
            }
        });
        let each = counted.bytes_current / 10_000;
        assert!(each < 1024, "{each} bytes each");
    });
}

#[test]
fn too_many_keys_or_too_long_a_key_is_refused_by_name() {
    let bus = EventBus::new();
    let with_length = |bytes: usize| bus.on::<Keyed>().key(vec![0; bytes]).receiver();
    let many = (0..=1u64 << 20).fold(bus.on::<Keyed>(), |on, key| on.key(key));
    assert!(with_length(65_536).is_ok());
    for refusal in [
        with_length(65_537).unwrap_err(),
        many.receiver().unwrap_err(),
    ] {
        assert!(refusal.to_string().contains("\"key\""), "{refusal}");
    }
}
