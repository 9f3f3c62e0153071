//! Events of every shape on each path of a publish, which is how `erased.rs` and `cascade.rs` are used.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Mortal, Notes, Plain, up_to};
use crate::dispatch::{Inline, Manual, PerHandler, Sharded};
use crate::runtime::wait::block_on;
use crate::{BusBuilder, DeadEvent, Event, EventBus, Key, Overflow, PublishErrorKind, Supertypes};

const PATIENCE: Duration = Duration::from_secs(600);

fn builder() -> BusBuilder {
    EventBus::builder().attempts(1u32).on_error(|_| {})
}

/// A subscriber beside the typed one.
#[derive(Clone, Copy, PartialEq)]
enum Second {
    Tap,
    Receiver,
    Inline,
}

/// Publishes three events on each path, and returns how many that made. Each is checked by every
/// subscriber, and has been dropped by the time that this returns.
fn on_every_path<E: Event>(make: impl Fn() -> E, is_whole: fn(&E) -> bool) -> u32 {
    let paths = [
        // On the stack; a record; a record and a pointer; a shard; a list; an `Arc`; a record that
        // the publisher keeps for an inline handler.
        (builder().dispatcher(Inline), None),
        (builder().dispatcher(PerHandler), None),
        (builder().dispatcher(PerHandler), Some(Second::Tap)),
        (builder().dispatcher(Sharded::new(2)), None),
        (
            builder()
                .dispatcher(PerHandler)
                .overflow(Overflow::DropOldest),
            None,
        ),
        (builder().dispatcher(Inline), Some(Second::Receiver)),
        (builder().dispatcher(Sharded::new(2)), Some(Second::Inline)),
    ];
    let events = 3 * paths.len() as u32;
    for (builder, second) in paths {
        let bus = builder.build().unwrap();
        let check =
            move |event: &E| assert!(std::ptr::from_ref(event).is_aligned() && is_whole(event));
        let _typed = bus.subscribe(check);
        let tap = move |event: &dyn Event| check(event.downcast_ref().unwrap());
        let _tap = (second == Some(Second::Tap)).then(|| bus.subscribe::<dyn Event>(tap));
        let inline = || bus.on::<E>().dispatcher(Inline).subscribe(check).unwrap();
        let _inline = (second == Some(Second::Inline)).then(inline);
        let receiver = (second == Some(Second::Receiver)).then(|| bus.receiver::<E>());
        // A thread's first publish goes the general way.
        (0..2).for_each(|_| assert!(bus.publish(make()).is_ok()));
        bus.publish_boxed(Box::new(make())).unwrap();
        bus.shutdown(PATIENCE).unwrap();
        for event in receiver.into_iter().flatten() {
            check(&event);
            // The last `Arc` runs the destructor here, outside the bus.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(event)));
        }
        let subscribers = 1 + u64::from(second.is_some());
        assert_eq!(bus.stats().delivered, 3 * subscribers);
    }
    events
}

#[test]
fn a_zero_sized_event_is_dropped_once() {
    static DROPPED: AtomicU32 = AtomicU32::new(0);
    struct Nothing;
    impl Event for Nothing {}
    impl Drop for Nothing {
        fn drop(&mut self) {
            DROPPED.fetch_add(1, Relaxed);
        }
    }
    assert_eq!(on_every_path(|| Nothing, |_| true), DROPPED.load(Relaxed));
}

#[test]
fn an_event_too_large_for_a_record_is_dropped_once() {
    struct Large([u8; 3000], Mortal);
    impl Event for Large {}
    let dropped = Notes::default();
    let make = || Large([7; _], Mortal::new(7, &dropped));
    let events = on_every_path(make, |large| large.0[2999] == 7 && *large.1.number == 7);
    assert_eq!(dropped.read().len() as u32, events);
}

#[test]
fn an_event_keeps_its_alignment_in_a_record_and_above_what_a_record_has() {
    #[repr(align(16))]
    struct Aligned(u8);
    impl Event for Aligned {}
    #[repr(align(256))]
    struct OverAligned(u8);
    impl Event for OverAligned {}
    on_every_path(|| Aligned(7), |event| event.0 == 7);
    on_every_path(|| OverAligned(7), |event| event.0 == 7);
}

#[test]
fn a_destructor_that_panics_runs_once_and_leaks_nothing() {
    /// A handler may change it through its `&`, too.
    struct Bomb(AtomicU32, Mortal);
    impl Event for Bomb {}
    impl Drop for Bomb {
        fn drop(&mut self) {
            // Unlike `panic!`, it prints nothing, which is slow under Miri.
            std::panic::resume_unwind(Box::new("a bomb"));
        }
    }
    let dropped = Notes::default();
    let make = || Bomb(AtomicU32::new(0), Mortal::new(7, &dropped));
    let events = on_every_path(make, |b| b.0.fetch_add(1, Relaxed) < 2 && *b.1.number == 7);
    assert_eq!(dropped.read().len() as u32, events);
}

#[test]
fn a_refused_event_is_handed_back_in_its_own_box() {
    struct Nothing;
    impl Event for Nothing {}

    let (bus, dropped) = (builder().build().unwrap(), Notes::default());
    bus.shutdown(PATIENCE).unwrap();
    let boxed = Box::new(Mortal::new(0, &dropped));
    let address = std::ptr::from_ref(&*boxed);
    let boxed = bus.publish_boxed(boxed).unwrap_err().into_event();
    assert!(std::ptr::eq(boxed.downcast_ref().unwrap(), address));
    let nothing = bus.publish_boxed(Box::new(Nothing)).unwrap_err();
    assert!(nothing.into_event().downcast_ref::<Nothing>().is_some());

    let plain = bus.publish(Mortal::new(1, &dropped)).unwrap_err();
    let awaited = block_on(bus.publish_async(Mortal::new(2, &dropped))).unwrap_err();
    assert_eq!(dropped.read(), up_to(0));
    drop((boxed, plain, awaited));
    assert_eq!(dropped.read(), up_to(3));
}

#[test]
fn an_event_whose_key_panics_is_dropped_once_boxed_or_not() {
    struct Keyless(#[expect(dead_code)] Mortal);
    impl Event for Keyless {
        fn key(&self) -> Option<Key<'_>> {
            std::panic::resume_unwind(Box::new("no key"))
        }
    }
    let bus = builder().dispatcher(Sharded::new(2)).build().unwrap();
    let (_subscription, dropped) = (bus.subscribe(|_: &Keyless| {}), Notes::default());
    // The first publish goes the general way, and the third the fast way.
    for n in 0..4 {
        let event = Keyless(Mortal::new(n, &dropped));
        let publish = AssertUnwindSafe(|| match n % 2 {
            0 => drop(bus.publish(event)),
            _ => drop(bus.publish_boxed(Box::new(event))),
        });
        assert!(catch_unwind(publish).is_err());
    }
    assert_eq!(dropped.read(), up_to(4));
    bus.shutdown(PATIENCE).unwrap();
}

#[test]
fn an_arc_of_a_supertype_owns_the_whole_event_and_never_a_part() {
    trait Numbered: Event {
        fn number(&self) -> u32;
    }
    impl Numbered for Mortal {
        fn number(&self) -> u32 {
            *self.number
        }
    }
    /// Its field is at its own address, and is a `Mortal` but not the event.
    struct Wrapper(Mortal);
    impl Numbered for Wrapper {
        fn number(&self) -> u32 {
            self.0.number()
        }
    }
    impl Event for Wrapper {
        fn supertypes(supertypes: &mut Supertypes<Self>) {
            supertypes.add::<dyn Numbered>(|event| event);
            supertypes.add::<Mortal>(|event| &event.0);
        }
    }

    let (bus, dropped) = (builder().build().unwrap(), Notes::default());
    let (whole, part) = (bus.receiver::<dyn Numbered>(), bus.receiver::<Mortal>());
    assert!(bus.publish(Wrapper(Mortal::new(7, &dropped))).is_ok());
    let shared: Arc<dyn Numbered> = whole.try_recv().unwrap();
    assert!(part.try_recv().is_err());
    assert_eq!(part.stats().failed, 1);
    drop(bus);
    assert_eq!((shared.number(), dropped.read()), (7, vec![]));
    drop(shared);
    assert_eq!(dropped.read(), [7]);
}

#[test]
fn a_dead_event_and_a_dead_letter_outlive_their_bus() {
    let (pump, dropped) = (Manual::new(), Notes::default());
    let bus = builder().dispatcher(pump.clone()).build().unwrap();
    let unheard = bus.receiver::<DeadEvent>();
    bus.publish(Mortal::new(0, &dropped)).unwrap();
    let failing = bus.subscribe(|mortal: &Mortal| {
        anyhow::ensure!(*mortal.number != 2);
        Ok(())
    });
    (1..4).for_each(|n| bus.publish(Mortal::new(n, &dropped)).unwrap());
    assert_eq!(pump.pump(9), 3);
    let (dead, letters) = (unheard.try_recv().unwrap(), bus.dead_letters().drain());
    drop(failing);
    pump.pump(9);
    drop((unheard, pump, bus));
    assert_eq!(dropped.read(), [1, 3]);
    assert_eq!(*dead.event().downcast_ref::<Mortal>().unwrap().number, 0);
    assert_eq!(*letters[0].downcast_ref::<Mortal>().unwrap().number, 2);
    drop((dead, letters));
    assert_eq!(dropped.sorted(), up_to(4));
}

#[test]
fn nested_publishes_wait_in_order_with_a_lease_or_without() {
    let (bus, seen, dropped) = (
        builder().build().unwrap(),
        Notes::default(),
        Notes::default(),
    );
    let (weak, noted, mortals) = (bus.downgrade(), seen.clone(), dropped.clone());
    // A tree, which is soon wider than a thread has leases for.
    let _tree = bus.subscribe(move |node: &Plain| {
        noted.push(node.0);
        weak.publish(Mortal::new(node.0, &mortals)).unwrap();
        let children = (2 * node.0 + 1..2 * node.0 + 3).filter(|&child| child < 15);
        children.for_each(|child| weak.publish(Plain(child)).unwrap());
    });
    // The failure moves a delivery from the stack, or from a lease, into a job.
    let _failing = bus.subscribe(|_: &Mortal| anyhow::Result::<()>::Err(anyhow::anyhow!("no")));
    bus.publish(Plain(0)).unwrap();
    bus.publish(Plain(0)).unwrap();
    block_on(bus.publish_async(Plain(0))).unwrap();
    assert_eq!(seen.read(), up_to(15).repeat(3));
    drop(bus.dead_letters().drain());
    assert_eq!(dropped.read(), up_to(15).repeat(3));
}

#[test]
fn a_nested_publish_keeps_a_handler_that_is_cancelled_before_its_turn() {
    let (bus, seen, dropped) = (
        builder().build().unwrap(),
        Notes::default(),
        Notes::default(),
    );
    let (weak, noted, captured) = (bus.downgrade(), seen.clone(), Mortal::new(7, &dropped));
    let inner = bus.subscribe(move |plain: &Plain| noted.push(plain.0 + *{ &captured }.number));
    let _outer = bus.subscribe(move |_: &String| {
        weak.publish(Plain(1)).unwrap();
        inner.cancel();
    });
    bus.publish(Plain(0)).unwrap();
    bus.publish(String::new()).unwrap();
    assert_eq!((seen.read(), dropped.read()), (vec![7, 8], vec![7]));
}

#[test]
fn a_destructor_may_publish_until_the_cascade_is_full() {
    struct Echo(crate::WeakBus, Notes);
    impl Event for Echo {}
    impl Drop for Echo {
        fn drop(&mut self) {
            if self.1.read().is_empty()
                && let Err(refused) = self.0.publish(Echo(self.0.clone(), self.1.clone()))
            {
                let is_limit = refused.kind() == PublishErrorKind::CascadeLimit;
                self.1.push(is_limit.into());
            }
        }
    }
    let bus = builder().max_cascade(5usize).build().unwrap();
    let (_subscription, refusals) = (bus.subscribe(|_: &Echo| {}), Notes::default());
    assert!(bus.publish(Echo(bus.downgrade(), refusals.clone())).is_ok());
    assert_eq!((bus.stats().delivered, refusals.read()), (6, vec![1]));
}

#[test]
fn a_keyed_handler_that_cancels_itself_lasts_until_its_call_ends() {
    struct Keyed;
    impl Event for Keyed {
        fn key(&self) -> Option<Key<'_>> {
            Some(7u8.into())
        }
    }
    let (bus, notes) = (builder().build().unwrap(), Notes::default());
    // It keeps the map, and so the snapshot, from going with the other.
    let _other = bus.on::<Keyed>().key(8u8).subscribe(|_| {}).unwrap();
    // A thread's first publish goes the general way, and its later ones the fast way.
    for _ in 0..2 {
        let own = Arc::new(Mutex::new(None));
        let (handle, state) = (own.clone(), Mortal::new(1, &notes));
        let subscription = bus.on::<Keyed>().key(7u8).subscribe(move |_| {
            let subscription = handle.lock().unwrap().take();
            drop(subscription);
            state.dropped.push(*{ &state }.number - 1);
        });
        *own.lock().unwrap() = Some(subscription.unwrap());
        bus.publish(Keyed).unwrap();
        notes.push(2);
        // The cancel may have made the snapshot stale, which would send the next one the general way.
        bus.publish(Keyed).unwrap();
    }
    assert_eq!(notes.read(), [0, 1, 2, 0, 1, 2]);
}
