//! `publish_tracked`: a receipt for the deliveries of one event.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;
use typebus::dispatch::Inline;
use typebus::{Overflow, PublishErrorKind, Receipt, WaitError};

use crate::rig::*;
use crate::support::{LONG, Seen};

/// Delivered, dropped, skipped and failed.
#[track_caller]
fn counts(receipt: &Receipt) -> [u64; 4] {
    let report = receipt.wait(LONG).unwrap();
    [
        report.delivered,
        report.dropped,
        report.skipped,
        report.failures.len() as u64,
    ]
}

#[track_caller]
fn assert_not_ready(receipt: &Receipt) {
    let waited = receipt.wait(Duration::from_millis(2));
    assert!(
        matches!(waited, Err(WaitError::Timeout { .. })),
        "{waited:?}"
    );
}

suite! {
    all fn a_report_tells_how_each_delivery_ended(on) {
        let bus = on.bus();
        let _full = bus.on::<A>().capacity(1).overflow(Overflow::DropNewest).receiver().unwrap();
        publish_all(&bus, [0]);
        let ((_first, seen), (_second, _)) = (record(&bus), record(&bus));
        let _picky = bus.on::<A>().filter(|_| false).subscribe(|_| {}).unwrap();
        let _failing = bus.on::<A>().name("fax").attempts(3).subscribe(|_| anyhow::bail!("no paper")).unwrap();
        let receipt = bus.publish_tracked(A(1)).unwrap();
        assert_eq!((counts(&receipt), seen.get()), ([2, 1, 1, 1], vec![1]));
        let again = block_on(receipt.wait_async(LONG)).unwrap();
        let letter = &again.failures[0];
        assert_eq!((letter.subscriber(), letter.attempts(), letter.downcast_ref()), ("fax", 3, Some(&A(1))));
        assert_eq!(bus.dead_letters().len(), 1);
    }

    all fn every_handle_tracks_and_a_refusal_hands_the_event_back(on) {
        let bus = on.bus();
        let (weak, _subscription) = (bus.downgrade(), record(&bus));
        let receipts = [weak.publish_tracked(A(0)), block_on(weak.publish_tracked_async(A(1))), block_on(bus.publish_tracked_async(A(2)))];
        assert_eq!(receipts.map(|receipt| counts(&receipt.unwrap())), [[1, 0, 0, 0]; 3]);
        bus.shutdown(LONG).unwrap();
        let refusal = bus.publish_tracked(A(3)).unwrap_err();
        assert_eq!((refusal.kind(), refusal.into_event()), (PublishErrorKind::Closed, A(3)));
    }

    all fn a_dead_events_receipt_is_ready_and_empty(on) {
        let bus = on.bus();
        assert_eq!(counts(&bus.publish_tracked(A(0)).unwrap()), [0; 4]);
        assert_eq!(bus.dead_events().len(), 1);
    }

    all fn a_receivers_delivery_ends_by_being_read_replaced_or_dropped(on) {
        let bus = on.bus();
        let receiver = bus.on::<A>().latest_per_key().receiver().unwrap();
        let [replaced, read] = [0, 1].map(|n| bus.publish_tracked(A(n)).unwrap());
        assert_eq!(counts(&replaced), [0, 0, 1, 0]);
        assert_not_ready(&read);
        let _still_held = receiver.recv().unwrap();
        assert_eq!(counts(&read), [1, 0, 0, 0]);
        let unread = bus.publish_tracked(A(2)).unwrap();
        drop(receiver);
        assert_eq!(counts(&unread), [0, 1, 0, 0]);
    }

    all fn it_does_not_wait_for_a_follow_up(on) {
        let bus = on.bus();
        let (unread, follow_ups) = (bus.receiver::<B>(), bus.publisher());
        let _handler = bus.subscribe::<A>(move |a| Ok(follow_ups.publish(B(a.0))?));
        assert_eq!((counts(&bus.publish_tracked(A(0)).unwrap()), unread.stats().queued), ([1, 0, 0, 0], 1));
    }

    queued fn it_waits_for_its_own_event_and_not_for_the_next(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let _stalled = bus.subscribe::<A>(stall.handler());
        let [before, stuck, behind] = [1, 0, 2].map(|n| bus.publish_tracked(A(n)).unwrap());
        assert_eq!(counts(&before), [1, 0, 0, 0]);
        assert_not_ready(&stuck);
        assert_not_ready(&behind);
        stall.go.open();
        assert_eq!([&stuck, &behind].map(counts), [[1, 0, 0, 0]; 2]);
    }

    queued fn an_abort_or_a_missed_deadline_ends_it_as_dropped(on) {
        for abort in [true, false] {
            let (bus, stall) = (on.bus(), Stall::new());
            let stalled = bus.subscribe::<A>(stall.handler());
            stall.begin(&bus);
            let receipt = bus.publish_tracked(A(1)).unwrap();
            if abort { stalled.abort() } else { assert!(bus.shutdown(Duration::from_millis(2)).is_err()) }
            stall.go.open();
            assert_eq!(counts(&receipt), [0, 1, 0, 0]);
        }
    }

    all fn a_handler_that_waits_for_its_own_delivery_would_deadlock(on) {
        let (bus, waits) = (on.bus(), Seen::new());
        let weak = bus.downgrade();
        let _handler = bus.subscribe::<A>(cloned!(waits => move |a| if a.0 == 0 {
            let waited = weak.publish_tracked(A(1)).unwrap().wait(LONG);
            waits.push(matches!(waited, Err(WaitError::WouldDeadlock)));
        }));
        publish_all(&bus, [0]);
        assert_eq!((settle(&bus).delivered, waits.get()), (2, vec![true]));
    }

    all fn it_covers_keyed_inline_and_batched_deliveries(on) {
        let bus = on.bus();
        let _other_key = bus.on::<A>().key(1).subscribe(|_| {}).unwrap();
        let _inline = bus.on::<A>().key(0).dispatcher(Inline).subscribe(|_| {}).unwrap();
        let _batched = bus.on::<A>().subscribe_batch(2, 10 * LONG, |_: &[Arc<A>]| anyhow::bail!("always")).unwrap();
        let first = bus.publish_tracked(A(0)).unwrap();
        assert_not_ready(&first);
        let second = bus.publish_tracked(A(1)).unwrap();
        assert_eq!([&first, &second].map(counts), [[1, 0, 0, 1]; 2]);
        assert_eq!(second.wait(LONG).unwrap().failures[0].downcast_ref(), Some(&A(1)));
    }
}
