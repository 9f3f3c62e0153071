//! The unsafe modules: what is in use is alive, and what is not is dropped, once.
//!
//! A freed chunk is filled with nonsense, and `check` fails if one is never freed.

use std::sync::Arc;

use super::{
    FOREVER, FollowUp, Notes, Number, SCHEDULES, aside, check, check_on, check_queued, dawdle,
    join_all, publish, publish_aside,
};
use crate::dispatch::{Inline, PerHandler, Sharded};
use crate::runtime::confined::Home;
use crate::runtime::lease::{Leased, Threads};
use crate::runtime::sync::thread;
use crate::{Event, EventBus, Key};

/// Four fill a large chunk, and none fits in a small one.
#[derive(Debug)]
struct Wide([u32; 500]);
impl Event for Wide {}

/// Notes the event's number, or else that it has been overwritten.
fn note_wide(seen: &Notes) -> impl Fn(&Wide) + Send + Sync + use<> {
    let seen = seen.clone();
    move |wide| {
        let number = wide.0[0];
        dawdle(10);
        let is_whole = wide.0.iter().step_by(99).all(|&word| word == number);
        seen.push(if is_whole { number } else { u32::MAX });
    }
}

fn publish_wide(bus: &EventBus, count: u32) -> thread::JoinHandle<()> {
    aside(bus, move |bus| {
        (0..count).for_each(|n| bus.publish(Wide([n; _])).unwrap());
    })
}

/// Guards `clear` in `Tail::complete`, `lend` in `Tail::jump`, and `add_share` in `Tail::open`.
#[test]
fn readers_follow_a_writer_from_chunk_to_chunk() {
    check_queued(8, |bus| {
        let [first, late] = <[Notes; 2]>::default();
        let _first = bus.subscribe(note_wide(&first));
        let publisher = publish_wide(bus, 7);
        dawdle(100);
        let _late = bus.subscribe(note_wide(&late));
        publisher.join().unwrap();
        bus.flush(FOREVER).unwrap();
        assert_eq!(first.read(), [0, 1, 2, 3, 4, 5, 6]);
        assert!(first.read().ends_with(&late.read()));
    });
}

/// Guards `lend(more)` in `Tail::write_event`, and `return_borrowed` in `Batch::give_back`.
#[test]
fn a_pointer_keeps_the_chunk_of_another_queue() {
    check_on(PerHandler, 8, |bus| {
        let [typed, tapped] = <[Notes; 2]>::default();
        let _typed = bus.subscribe(note_wide(&typed));
        let note = note_wide(&tapped);
        let _tap = bus.subscribe::<dyn Event>(move |event: &dyn Event| {
            note(event.downcast_ref().unwrap());
        });
        publish_wide(bus, 7).join().unwrap();
        bus.flush(FOREVER).unwrap();
        assert_eq!([typed.read(), tapped.read()], [[0, 1, 2, 3, 4, 5, 6]; 2]);
    });
}

/// Guards `lend(1)` in `Tail::write_and_keep`.
#[test]
fn an_inline_handler_keeps_the_chunk_of_a_queue() {
    check_queued(8, |bus| {
        let [queued, inline] = <[Notes; 2]>::default();
        let _queued = bus.subscribe(note_wide(&queued));
        let _inline = bus
            .on()
            .dispatcher(Inline)
            .subscribe(note_wide(&inline))
            .unwrap();
        publish_wide(bus, 7).join().unwrap();
        bus.flush(FOREVER).unwrap();
        assert_eq!([queued.read(), inline.read()], [[0, 1, 2, 3, 4, 5, 6]; 2]);
    });
}

/// Notes its number when it is dropped.
struct Mortal(u32, Notes);
impl Event for Mortal {}

impl Drop for Mortal {
    fn drop(&mut self) {
        self.1.push(self.0);
    }
}

/// Lets others run while `mortal` is in use, and says whether it has outlived that.
fn survives(mortal: &Mortal, dropped: &Notes) -> bool {
    let number = mortal.0;
    dawdle(10);
    !dropped.read().contains(&number)
}

/// Guards the count of owners in `Tail::write_event` and in `Stored::to_ref`.
#[test]
fn the_last_of_two_readers_a_tap_and_a_dead_letter_drops_an_event() {
    check(2 * SCHEDULES, || {
        let bus = EventBus::builder().dispatcher(PerHandler).attempts(1u32);
        let bus = bus.on_error(|_| {}).build().unwrap();
        let [dropped, used_late] = <[Notes; 2]>::default();
        let user = {
            let (dropped, used_late) = (dropped.clone(), used_late.clone());
            move |mortal: &Mortal| {
                if !survives(mortal, &dropped) {
                    used_late.push(mortal.0);
                }
            }
        };
        let _reader = bus.subscribe(user.clone());
        let _failing = bus.subscribe(|mortal: &Mortal| {
            anyhow::ensure!(mortal.0 != 2);
            Ok(())
        });
        let _tap = bus.subscribe::<dyn Event>(move |event: &dyn Event| {
            user(event.downcast_ref().unwrap());
        });
        (0..3).for_each(|n| assert!(bus.publish(Mortal(n, dropped.clone())).is_ok()));
        bus.flush(FOREVER).unwrap();
        assert_eq!((dropped.sorted(), used_late.read()), (vec![0, 1], vec![]));
        drop(bus.dead_letters().drain());
        assert_eq!(dropped.sorted(), [0, 1, 2]);
        bus.shutdown(FOREVER).unwrap();
    });
}

/// Guards the check of `unfinished` in `Tail::retire`, and `sweep` in `Queue::review`.
#[test]
fn a_retired_header_keeps_its_handler_until_its_last_record_and_no_longer() {
    check_on(Sharded::new(1), 8, |bus| {
        let _stayer = bus.subscribe(|_: &Number| dawdle(20));
        let seen = Notes::default();
        let leaver = bus.subscribe(seen.handler());
        publish(bus, 0..3);
        let publisher = publish_aside(bus, 3..5);
        dawdle(40);
        leaver.join(FOREVER).unwrap();
        let seen = seen.read();
        assert!(
            seen.len() >= 3 && [0, 1, 2, 3, 4].starts_with(&seen),
            "{seen:?}"
        );
        publisher.join().unwrap();
    });
}

/// Guards the second load in `Current::lease_with`, and `collect` in the drop of a `Lease`.
#[test]
fn a_replaced_value_lives_until_its_last_lease_ends_and_no_longer() {
    check(10 * SCHEDULES, || {
        let (threads, dropped) = (Threads::<()>::new(), Notes::default());
        let cell = Arc::new(Leased::empty(&threads));
        let value = |number| Some(Arc::new(Mortal(number, dropped.clone())));
        cell.replace(value(0));
        let readers = [(); 2].map(|()| {
            let (threads, cell, dropped) = (threads.clone(), cell.clone(), dropped.clone());
            thread::spawn(move || {
                let thread = threads.current();
                thread.prepare(cell.threads());
                let (outer, inner) = (thread.lease_for_inline(&cell), thread.lease(&cell));
                for lease in [inner, outer].into_iter().flatten() {
                    assert!(lease.0 <= 2 && survives(&lease, &dropped));
                }
            })
        });
        for number in 1..=2 {
            dawdle(10);
            cell.replace(value(number));
            threads.collect();
        }
        join_all(readers);
        assert_eq!(dropped.sorted(), [0, 1]);
    });
}

/// Guards the check of `cascade` in `Core::run_inline`, and the count in `Storage::take_back`.
#[test]
fn a_nested_publish_keeps_its_handlers_through_a_cancel() {
    check_on(Inline, 1, |bus| {
        let (seen, weak) = (Notes::default(), bus.downgrade());
        // With the outer one, more than a thread has leases for.
        let _outer = bus.subscribe(move |outer: &FollowUp| {
            (0..8).for_each(|n| weak.publish(Number(8 * outer.0 + n)).unwrap());
        });
        let leaver = bus.subscribe(seen.handler());
        let publisher = aside(bus, |bus| {
            (0..2).for_each(|n| bus.publish(FollowUp(n)).unwrap());
        });
        dawdle(300);
        leaver.join(FOREVER).unwrap();
        let at_release = seen.read();
        publisher.join().unwrap();
        let heard = 16 - bus.stats().dead_events as u32;
        assert_eq!(at_release, Vec::from_iter(0..heard));
    });
}

struct Keyed;

impl Event for Keyed {
    fn key(&self) -> Option<Key<'_>> {
        Some(7u8.into())
    }
}

/// Guards `keep_while_protected` in `KeyMap::remove`, and `is_in_use` in `Interest::remove`.
#[test]
fn a_keyed_handler_outlives_its_last_call_and_goes_with_it() {
    const CALLED: u32 = 0;
    const DROPPED: u32 = 1;
    check_on(Inline, 1, |bus| {
        // It keeps the map, and so the snapshot, from going with the other.
        let _other = bus.on::<Keyed>().key(8u8).subscribe(|_| {}).unwrap();
        let seen = Notes::default();
        let state = Mortal(DROPPED, seen.clone());
        let subscription = bus.on::<Keyed>().key(7u8).subscribe(move |_| {
            let seen = state.1.clone();
            dawdle(30);
            seen.push(CALLED);
            std::hint::black_box(&state);
        });
        let publisher = aside(bus, |bus| (0..3).for_each(|_| bus.publish(Keyed).unwrap()));
        dawdle(100);
        subscription.unwrap().cancel();
        publisher.join().unwrap();
        let seen = seen.read();
        assert_eq!(
            seen.iter().position(|&note| note == DROPPED),
            seen.len().checked_sub(1)
        );
        assert!(!seen.is_empty());
    });
}

/// Guards `take` in `Slot::drop_value`, and the check of `owner_is_gone` in `Confined::with`.
#[test]
fn a_confined_value_is_dropped_on_its_own_thread_whoever_holds_its_handle_last() {
    struct Local(thread::ThreadId, Notes);
    impl Drop for Local {
        fn drop(&mut self) {
            self.1.push((thread::current().id() == self.0).into());
        }
    }
    check(SCHEDULES, || {
        let (home, dropped_at_home) = (Home::<()>::new(), Notes::default());
        let local = || Local(thread::current().id(), dropped_at_home.clone());
        let [(idle_owner, idle), (busy_owner, busy)] = [(); 2].map(|()| home.confine(local()));
        let handles = Arc::new([idle, busy]);
        let elsewhere = handles.clone();
        let other = thread::spawn(move || {
            dawdle(10);
            drop(elsewhere);
        });
        drop(idle_owner);
        home.lend(&mut (), || handles[1].with(|_, _| drop(busy_owner)));
        dawdle(10);
        drop(handles);
        other.join().unwrap();
        assert_eq!(dropped_at_home.read(), [1, 1]);
    });
}
