//! `latest_per_key`: a new event takes the place of a waiting one.

use std::sync::Arc;
use std::thread;

use typebus::{Event, Overflow, PublishErrorKind, Receiver};

use crate::rig::*;
use crate::support::{LONG, Latch, Seen};

fn waiting(receiver: &Receiver<Keyed>) -> Vec<(u64, u64)> {
    receiver.try_iter().map(|e| (e.0, e.1)).collect()
}

suite! {
    all fn a_new_event_takes_the_place_of_the_waiting_one_which_is_skipped(on) {
        let bus = on.bus();
        let (latest, every) = (bus.on::<Keyed>().latest_per_key().receiver().unwrap(), bus.receiver::<Keyed>());
        for (key, value) in [(1, 0), (2, 1), (1, 2), (3, 3), (1, 4)] {
            bus.publish(Keyed(key, value)).unwrap();
        }
        assert_eq!((latest.stats().queued, latest.stats().skipped), (3, 2));
        assert_eq!(waiting(&latest), [(1, 4), (2, 1), (3, 3)]);
        bus.publish(Keyed(1, 5)).unwrap();
        assert_eq!((waiting(&latest), waiting(&every).len()), (vec![(1, 5)], 6));
        let stats = settle(&bus);
        assert_eq!((stats.skipped, stats.dropped), (2, 0));
    }

    all fn types_do_not_replace_each_other_and_the_keyless_of_a_type_are_one_key(on) {
        let bus = on.bus();
        let latest = bus.on::<dyn Event>().latest_per_key().receiver().unwrap();
        for n in 0..3 {
            bus.publish(A(n)).unwrap();
            bus.publish(B(n)).unwrap();
            bus.publish(n.to_string()).unwrap();
            bus.publish(vec![n as u8]).unwrap();
        }
        let [a, b, text, bytes] = &latest.try_iter().collect::<Vec<_>>()[..] else { panic!("four are waiting") };
        assert_eq!((a.downcast_ref(), b.downcast_ref()), (Some(&A(2)), Some(&B(2))));
        assert_eq!((text.downcast_ref(), bytes.downcast_ref()), (Some(&"2".to_owned()), Some(&vec![2u8])));
    }

    all fn capacity_counts_keys(on) {
        for (overflow, refused, left) in [
            (Overflow::Block, true, [(0, 98), (1, 99)]),
            (Overflow::Reject, true, [(0, 98), (1, 99)]),
            (Overflow::DropNewest, false, [(0, 98), (1, 99)]),
            (Overflow::DropOldest, false, [(1, 99), (2, 100)]),
        ] {
            let bus = on.bus();
            let latest = bus.on::<Keyed>().latest_per_key().capacity(2).overflow(overflow).receiver().unwrap();
            (0..100).for_each(|n| bus.try_publish(Keyed(n % 2, n)).unwrap());
            let third = bus.try_publish(Keyed(2, 100)).map_err(|error| error.kind());
            assert_eq!((third.err(), waiting(&latest)), (refused.then_some(PublishErrorKind::Full), left.to_vec()), "{overflow:?}");
            let stats = settle(&bus);
            assert_eq!((stats.skipped, stats.dropped), (98, u64::from(!refused)), "{overflow:?}");
        }
    }

    all fn a_refused_event_replaces_nothing(on) {
        let bus = on.bus();
        let latest = bus.on::<Keyed>().latest_per_key().receiver().unwrap();
        let _full = bus.on::<Keyed>().capacity(1).receiver().unwrap();
        bus.publish(Keyed(1, 0)).unwrap();
        bus.try_publish(Keyed(1, 1)).unwrap_err();
        assert_eq!((waiting(&latest), latest.stats().skipped), (vec![(1, 0)], 0));
    }

    all fn a_replaced_event_is_dropped_at_once_and_its_destructor_may_publish(on) {
        let (bus, dropped) = (on.bus(), Latch::new());
        let (_latest, weak) = (bus.on::<OnDrop>().latest_per_key().receiver().unwrap(), bus.downgrade());
        bus.publish(OnDrop::new(cloned!(dropped => move || {
            weak.publish(OnDrop::new(|| {})).unwrap();
            dropped.open();
        }))).unwrap();
        bus.publish(OnDrop::new(|| panic!("a destructor"))).unwrap();
        dropped.wait();
        assert_eq!((bus.stats().skipped, bus.stats().queued), (2, 1));
    }

    all fn it_combines_with_keys(on) {
        let bus = on.bus();
        let latest = bus.on::<Keyed>().key(1).key(2).latest_per_key().receiver().unwrap();
        (0..40).for_each(|n| bus.publish(Keyed(n % 4, n)).unwrap());
        assert_eq!((waiting(&latest), latest.stats().skipped), (vec![(1, 37), (2, 38)], 18));
    }

    all fn it_combines_with_a_batch(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let handler = stall.handler();
        let latest = bus.on::<A>().latest_per_key();
        let _latest = latest.subscribe_batch(1, LONG, move |batch: &[Arc<A>]| batch.iter().for_each(|a| handler(a))).unwrap();
        stall.begin(&bus);
        publish_all(&bus, 1..50);
        stall.go.open();
        assert_eq!((settle(&bus).skipped, stall.seen.get()), (48, vec![0, 49]));
    }

    all fn a_lingering_batch_keeps_each_keys_newest_and_a_flush_waits_for_that(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let note = cloned!(seen => move |batch: &[Arc<Keyed>]| seen.push(Vec::from_iter(batch.iter().map(|e| (e.0, e.1)))));
        let _latest = bus.on::<Keyed>().latest_per_key().capacity(1).subscribe_batch(4, 10 * LONG, note).unwrap();
        for first in [0, 99] {
            // The queue holds one key, so each publish waits until the batch has taken the one before.
            (first..first + 99).for_each(|n| bus.publish(Keyed(n % 3, n)).unwrap());
            settle(&bus);
        }
        assert_eq!(seen.get(), [[(0, 96), (1, 97), (2, 98)], [(0, 195), (1, 196), (2, 197)]]);
        assert_eq!(bus.stats().skipped, 192);
    }

    all fn a_redelivery_replaces_nothing_in_a_lingering_batch(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let _latest = bus.on::<A>().latest_per_key().subscribe_batch(9, 10 * LONG, cloned!(seen => move |batch: &[Arc<A>]| {
            seen.push(Vec::from_iter(batch.iter().map(|a| a.0)));
            anyhow::ensure!(seen.get().len() > 1, "the first fails");
            Ok(())
        })).unwrap();
        publish_all(&bus, [1]);
        settle(&bus);
        publish_all(&bus, [2]);
        bus.dead_letters().drain()[0].redeliver().unwrap();
        assert_eq!((settle(&bus).skipped, seen.get()), (0, vec![vec![1], vec![2, 1]]));
    }

    /// It has a queue of its own, so under `sync` too the publisher does not run it.
    all fn a_flood_never_waits_for_a_stalled_handler(on) {
        let (bus, stall) = (on.builder().capacity(2).build().unwrap(), Stall::new());
        let _latest = bus.on::<A>().latest_per_key().subscribe(stall.handler()).unwrap();
        stall.begin(&bus);
        (1..5000).for_each(|n| bus.try_publish(A(n)).unwrap());
        stall.go.open();
        assert_eq!((settle(&bus).skipped, stall.seen.get()), (4998, vec![0, 4999]));
    }

    all fn under_threads_each_key_only_moves_forward_and_ends_at_its_last(on) {
        let (bus, seen) = (on.bus(), Seen::new());
        let _latest = bus.on::<Keyed>().latest_per_key().subscribe(cloned!(seen => move |e| seen.push((e.0, e.1)))).unwrap();
        thread::scope(|scope| for key in 0..4 {
            let bus = &bus;
            scope.spawn(move || (0..1000).for_each(|n| bus.publish(Keyed(key, n)).unwrap()));
        });
        assert_eq!(settle(&bus).accepted, 4000);
        for key in 0..4 {
            let values: Vec<_> = seen.get().iter().filter(|e| e.0 == key).map(|e| e.1).collect();
            assert!(values.is_sorted_by(|a, b| a < b) && values.last() == Some(&999), "{values:?}");
        }
    }
}
