//! Guarantee 1: who gets an event.

use std::sync::{Arc, Barrier};
use std::thread;

use typebus::dispatch::{Inline, PerHandler};
use typebus::{DeadEvent, Event, EventBus, Supertypes};

use crate::rig::*;
use crate::support::Seen;

pub trait Numbered: Event {
    fn number(&self) -> u64;
}

pub struct Declared(pub u64);

impl Numbered for Declared {
    fn number(&self) -> u64 {
        self.0
    }
}

impl Event for Declared {
    fn supertypes(s: &mut Supertypes<Self>) {
        s.add::<dyn Numbered>(|e| e).add::<dyn Numbered>(|e| e);
        s.add::<dyn Event>(|e| e);
    }
}

suite! {
    all fn an_event_goes_once_to_each_subscription_that_existed(on) {
        let bus = on.bus();
        let (_early, early) = record(&bus);
        let _other = bus.subscribe::<B>(|_| panic!("another type"));
        publish_all(&bus, [1, 2]);
        let (_late, late) = record(&bus);
        publish_all(&bus, [3]);
        let stats = settle(&bus);
        assert_eq!((early.get(), late.get()), (vec![1, 2, 3], vec![3]));
        assert_eq!((stats.published, stats.accepted, stats.delivered), (3, 4, 4));
    }

    all fn supertypes_and_taps_hear_an_event_once(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let _numbered = bus.subscribe::<dyn Numbered>(cloned!(seen => move |e| seen.push(e.number())));
        let _tap = bus.subscribe::<dyn Event>(cloned!(seen => move |e| seen.push(e.downcast_ref::<Declared>().unwrap().0 + 100)));
        bus.publish(Declared(1)).unwrap();
        bus.publish_boxed(Box::new(Declared(2))).unwrap();
        assert_eq!(settle(&bus).dead_events, 0);
        let mut seen = seen.get();
        seen.sort();
        assert_eq!(seen, [1, 2, 101, 102]);
    }

    all fn a_tap_hides_no_dead_event(on) {
        let (bus, tapped, dead) = (on.bus(), Seen::new(), Seen::new());
        let _tap = bus.subscribe::<dyn Event>(cloned!(tapped => move |e| tapped.push(e.event_name())));
        let _dead = bus.subscribe::<DeadEvent>(cloned!(dead => move |e| dead.push(e.downcast_ref::<A>().unwrap().0)));
        publish_all(&bus, [7]);
        let stats = settle(&bus);
        assert_eq!((tapped.get(), dead.get()), (vec!["bus::rig::A"], vec![7]));
        assert_eq!((stats.published, stats.dead_events, stats.delivered), (1, 1, 2));
        assert_eq!(bus.dead_events().drain()[0].downcast_ref(), Some(&A(7)));
    }

    all fn an_event_is_dead_again_once_its_last_subscriber_has_gone(on) {
        let bus = on.builder().dead_event_limit(2).build().unwrap();
        let (subscription, seen) = record(&bus);
        let publisher = bus.publisher();
        publisher.publish(A(0)).unwrap();
        drop(subscription);
        (1..=5).for_each(|n| publisher.publish(A(n)).unwrap());
        assert_eq!((settle(&bus).dead_events, seen.get()), (5, vec![0]));
        let kept: Vec<_> = bus.dead_events().drain().iter().map(|dead| dead.downcast_ref::<A>().unwrap().0).collect();
        assert_eq!((kept, bus.dead_events().evicted()), (vec![4, 5], 3));
    }

    all fn sixteen_first_subscriptions_at_once_all_get_the_next_event(on) {
        let (bus, start) = (on.bus(), Barrier::new(16));
        let subscribe = || {
            start.wait();
            record(&bus)
        };
        let all: Vec<_> = thread::scope(|s| [(); 16].map(|()| s.spawn(subscribe)).map(|t| t.join().unwrap()).into());
        publish_all(&bus, [1]);
        settle(&bus);
        assert!(all.iter().all(|(_, seen)| seen.get() == [1]));
    }

    all fn subscriptions_on_other_dispatchers_get_the_same_events(on) {
        let (bus, inline, queued) = (on.bus(), Seen::new(), Seen::new());
        let (_own, own) = record(&bus);
        let _inline = bus.on::<A>().dispatcher(Inline).subscribe(cloned!(inline => move |a| inline.push(a.0))).unwrap();
        let _queued = bus.on::<A>().dispatcher(PerHandler).capacity(3).subscribe(cloned!(queued => move |a| queued.push(a.0))).unwrap();
        publish_all(&bus, 0..500);
        settle(&bus);
        assert_eq!([own.get(), inline.get(), queued.get()], [(); 3].map(|()| Vec::from_iter(0..500)));
    }

    all fn events_of_any_size_and_alignment_arrive_whole(on) {
        struct Empty;
        struct Large([u8; 5000]);
        #[repr(align(256))]
        struct Aligned(u8);
        impl Event for Empty {}
        impl Event for Large {}
        impl Event for Aligned {}
        let bus = on.bus();
        let _all = [
            bus.subscribe::<Empty>(|_| {}),
            bus.subscribe::<Large>(|e| assert_eq!(e.0, [7; 5000])),
            bus.subscribe::<Aligned>(|e| assert_eq!((std::ptr::from_ref(e).addr() % 256, e.0), (0, 9))),
            bus.subscribe::<String>(|e| assert_eq!(e, "text")),
        ];
        for _ in 0..300 {
            bus.publish(Empty).unwrap();
            bus.publish(Large([7; 5000])).unwrap();
            bus.publish(Aligned(9)).unwrap();
            bus.publish(String::from("text")).unwrap();
        }
        assert_eq!(settle(&bus).delivered, 1200);
    }

    /// Guarantee 10.
    all fn an_event_is_dropped_without_further_traffic(on) {
        struct Holding(#[expect(dead_code)] Arc<()>);
        impl Event for Holding {}
        let (bus, held) = (on.builder().capacity(65_536).build().unwrap(), Arc::new(()));
        let _all = [bus.subscribe::<Holding>(|_| {}), bus.subscribe::<Holding>(|_| {}), bus.subscribe::<dyn Event>(|_| {})];
        for _ in 0..3 {
            bus.publish(Holding(held.clone())).unwrap();
            crate::support::eventually("the event is dropped", || Arc::strong_count(&held) == 1);
        }
    }
}

#[test]
fn the_global_bus_is_set_once() {
    let bus = EventBus::builder().dispatcher(PerHandler).build().unwrap();
    let (_subscription, seen) = record(&bus);
    EventBus::set_global(bus).unwrap();
    assert!(EventBus::set_global(EventBus::new()).is_err());
    EventBus::global().publish(A(1)).unwrap();
    assert_eq!(seen.wait_for(1), [1]);
}

#[test]
fn many_types_each_find_their_own_route() {
    struct Numeral<const N: usize, const M: usize>;
    impl<const N: usize, const M: usize> Event for Numeral<N, M> {}
    let (bus, seen) = (EventBus::new(), Seen::new());
    let _tap = bus.subscribe::<dyn Event>(cloned!(seen => move |e| seen.push(e.event_name())));
    let mut names = Vec::new();
    macro_rules! publish {
        ($($n:literal)+) => {$(
            let events: [Box<dyn Event>; 8] = [Box::new(Numeral::<$n, 0>), Box::new(Numeral::<$n, 1>), Box::new(Numeral::<$n, 2>),
                Box::new(Numeral::<$n, 3>), Box::new(Numeral::<$n, 4>), Box::new(Numeral::<$n, 5>), Box::new(Numeral::<$n, 6>), Box::new(Numeral::<$n, 7>)];
            for event in events {
                names.push(event.event_name());
                bus.publish_boxed(event).unwrap();
            }
        )+};
    }
    publish!(0 1 2 3 4 5 6 7 8 9 0 9);
    assert_eq!(seen.get(), names);
}
