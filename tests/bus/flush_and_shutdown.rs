//! Guarantee 9.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use typebus::{PublishErrorKind, SubscribeError, WaitError};

use crate::rig::*;
use crate::support::{LONG, Latch, Seen, eventually};

const SHORT: Duration = Duration::from_millis(10);

suite! {
    all fn flush_waits_for_follow_up_events(on) {
        let bus = on.bus();
        let (to_a, to_b, last) = (bus.publisher(), bus.publisher(), Seen::new());
        let _a = bus.subscribe::<A>(move |a| to_b.publish(B(a.0)).unwrap());
        let _b = bus.subscribe::<B>(cloned!(last => move |b| if b.0 == 0 { last.push(()) } else { to_a.publish(A(b.0 - 1)).unwrap() }));
        for round in 1..=50 {
            publish_all(&bus, [10]);
            settle(&bus);
            assert_eq!(last.get().len(), round);
        }
    }

    queued fn flush_does_not_wait_for_later_traffic(on) {
        let (bus, stall, later) = (on.bus(), Stall::new(), Latch::new());
        let handler = stall.handler();
        let _subscription = bus.subscribe::<A>(cloned!(later => move |a| if a.0 == 2 { later.wait() } else { handler(a) }));
        stall.begin(&bus);
        publish_all(&bus, [1]);
        let mut flush = Box::pin(bus.flush_async(LONG));
        assert_eq!(futures_lite::future::block_on(futures_lite::future::poll_once(&mut flush)), None);
        publish_all(&bus, [2]);
        stall.go.open();
        futures_lite::future::block_on(flush).unwrap();
        assert_eq!(stall.seen.get(), [0, 1]);
        later.open();
    }

    queued fn a_flush_after_one_that_timed_out_still_waits(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let _subscription = bus.subscribe::<A>(stall.handler());
        stall.begin(&bus);
        publish_all(&bus, [1]);
        assert_eq!([SHORT, Duration::ZERO].map(|timeout| bus.flush(timeout)), [Err(WaitError::Timeout { left: 2 }); 2]);
        stall.go.open();
        bus.flush(Duration::MAX).unwrap();
        assert_eq!(stall.seen.get(), [0, 1]);
    }

    queued fn a_timeout_leaves_out_what_waits_in_receivers_and_inboxes(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let (_subscription, _receiver, inbox) = (bus.subscribe::<A>(stall.handler()), bus.receiver::<A>(), bus.inbox::<()>());
        let _on_the_shared_queue = [(); 3].map(|()| inbox.subscribe::<A>(|_, _| {}));
        let _on_its_own = bus.on::<A>().capacity(9).subscribe_local(&inbox, |_, _| {}).unwrap();
        stall.begin(&bus);
        publish_all(&bus, [1, 2, 3]);
        // An event with no other queue is written into the inbox's, which counts it in another way.
        let _alone = [(); 2].map(|()| inbox.subscribe::<B>(|_, _| {}));
        (0..3).for_each(|n| bus.publish(B(n)).unwrap());
        assert_eq!((bus.flush(SHORT), bus.stats().queued), (Err(WaitError::Timeout { left: 4 }), 30));
        stall.go.open();
    }

    all fn an_event_published_just_before_shutdown_is_always_handled(on) {
        let dispatcher = Arc::new(on.dispatcher());
        for _ in 0..10_000 {
            let bus = typebus::EventBus::builder().dispatcher(dispatcher.clone()).build().unwrap();
            let _subscription = bus.subscribe::<A>(|_| {});
            publish_all(&bus, [1]);
            bus.shutdown(LONG).unwrap();
            assert_eq!(bus.stats().delivered, 1);
        }
    }

    all fn shutdown_refuses_outsiders_lets_follow_ups_through_and_releases_handlers(on) {
        let (bus, go, entered, freed) = (on.bus(), Latch::new(), Latch::new(), Latch::new());
        let (weak, captured) = (bus.downgrade(), OnDrop::opening(&freed));
        let (_last, seen) = record(&bus);
        bus.subscribe::<B>(cloned!(go, entered => move |b| {
            _ = &captured;
            entered.open();
            go.wait();
            weak.publish(A(b.0)).unwrap();
        })).detach();
        let publisher = thread::spawn(cloned!(bus => move || bus.publish(B(1)).unwrap()));
        entered.wait();
        let closer = thread::spawn(cloned!(bus => move || bus.shutdown(LONG)));
        eventually("it is closed", || bus.publish(C(0)).is_err_and(|error| error.kind() == PublishErrorKind::Closed));
        go.open();
        assert_eq!((closer.join().unwrap(), seen.get(), freed.is_open()), (Ok(()), vec![1], true));
        publisher.join().unwrap();
        assert_eq!(bus.shutdown(Duration::ZERO), Ok(()));
        assert!(matches!(bus.on::<A>().subscribe(|_| {}), Err(SubscribeError::Closed)));
        assert_eq!(bus.subscribe::<A>(|_| {}).join(Duration::ZERO), Ok(()));
    }

    queued fn shutdown_wakes_blocked_publishers_and_keeps_its_deadline(on) {
        let (bus, stall) = (on.builder().capacity(2).build().unwrap(), Stall::new());
        let subscription = bus.subscribe::<A>(stall.handler());
        stall.begin(&bus);
        publish_all(&bus, [1, 2]);
        let blocked = [3, 4, 5].map(|n| thread::spawn(cloned!(bus => move || bus.publish(A(n)).unwrap_err())));
        assert_eq!(bus.shutdown(Duration::from_millis(100)), Err(WaitError::Timeout { left: 3 }));
        let refused = blocked.map(|thread| thread.join().unwrap()).map(|error| (error.kind(), error.into_event().0));
        assert_eq!(refused, [3, 4, 5].map(|n| (PublishErrorKind::Closed, n)));
        assert_eq!((bus.stats().dropped, bus.stats().queued, subscription.stats().dropped), (2, 1, 2));
        stall.go.open();
        bus.shutdown(LONG).unwrap();
        assert_eq!((settle(&bus).delivered, stall.seen.get()), (1, vec![0]));
    }

    all fn a_handler_may_begin_the_shutdown(on) {
        let (bus, results, freed) = (on.bus(), Seen::new(), Latch::new());
        let captured = OnDrop::opening(&freed);
        bus.subscribe::<A>(cloned!(bus, results => move |_| {
            _ = &captured;
            results.push(bus.shutdown(LONG));
        })).detach();
        publish_all(&bus, [1]);
        freed.wait();
        assert_eq!(results.get(), [Err(WaitError::WouldDeadlock)]);
        assert_eq!(bus.publish(A(2)).unwrap_err().kind(), PublishErrorKind::Closed);
    }

    queued fn a_shutdown_begun_by_a_handler_keeps_its_deadline(on) {
        let (bus, stall, backlog) = (on.bus(), Stall::new(), Latch::new());
        let seen = stall.seen.clone();
        let _subscription = bus.subscribe::<A>(cloned!(bus, stall, backlog => move |a| {
            stall.seen.push(a.0);
            backlog.wait();
            assert_eq!(bus.shutdown(SHORT), Err(WaitError::WouldDeadlock));
            stall.go.wait();
        }));
        stall.begin(&bus);
        publish_all(&bus, [1, 2]);
        backlog.open();
        eventually("the backlog is dropped", || bus.stats().dropped == 2);
        stall.go.open();
        assert_eq!((settle(&bus).delivered, seen.get()), (1, vec![0]));
    }

    queued fn the_soonest_deadline_holds_when_a_handler_asks_for_several_shutdowns(on) {
        let (bus, stall, backlog) = (on.bus(), Stall::new(), Latch::new());
        let _subscription = bus.subscribe::<A>(cloned!(bus, stall, backlog => move |a| {
            stall.seen.push(a.0);
            backlog.wait();
            assert_eq!([Duration::MAX, 10 * LONG, SHORT].map(|timeout| bus.shutdown(timeout)), [Err(WaitError::WouldDeadlock); 3]);
            stall.go.wait();
        }));
        stall.begin(&bus);
        publish_all(&bus, [1, 2]);
        backlog.open();
        eventually("the backlog is dropped", || bus.stats().dropped == 2);
        stall.go.open();
        assert_eq!((settle(&bus).delivered, stall.seen.get()), (1, vec![0]));
    }

    all fn a_handler_may_drop_the_last_handle(on) {
        let (bus, freed) = (on.bus(), Latch::new());
        let (publisher, captured) = (bus.publisher(), OnDrop::opening(&freed));
        let last = Arc::new(Mutex::new(None));
        bus.subscribe::<A>(cloned!(last => move |_| {
            _ = &captured;
            drop(last.lock().unwrap().take());
        })).detach();
        *last.lock().unwrap() = Some(bus);
        publisher.publish(A(1)).unwrap();
        freed.wait();
        assert_eq!(publisher.publish(A(2)).unwrap_err().kind(), PublishErrorKind::Closed);
    }

    all fn dropping_the_last_handle_drains_whatever_weak_handles_remain(on) {
        let bus = on.bus();
        let (weak, (_subscription, seen)) = (bus.downgrade(), record(&bus));
        publish_all(&bus, 0..500);
        drop(bus);
        assert_eq!((seen.get().len(), weak.publish(A(0)).unwrap_err().kind()), (500, PublishErrorKind::Closed));
    }

    /// Either may hold a weak handle, and would then keep itself alive.
    all fn dropping_the_last_handle_frees_the_error_hook_and_the_dead_letters(on) {
        let (hook_freed, event_freed) = (Latch::new(), Latch::new());
        let in_hook = OnDrop::opening(&hook_freed);
        let bus = on.builder().on_error(move |_| _ = &in_hook).build().unwrap();
        let (_weak, _failing) = (bus.downgrade(), bus.subscribe::<OnDrop>(|_| anyhow::bail!("always")));
        bus.publish(OnDrop::opening(&event_freed)).unwrap();
        bus.shutdown(LONG).unwrap();
        assert_eq!((hook_freed.is_open(), event_freed.is_open()), (false, false));
        drop(bus);
        assert_eq!((hook_freed.is_open(), event_freed.is_open()), (true, true));
    }

    all fn every_publish_that_races_with_shutdown_is_handled_or_refused(on) {
        for _ in 0..20 {
            let bus = on.builder().capacity(16).build().unwrap();
            let (_subscription, seen) = record(&bus);
            let publishers = [(); 2].map(|()| thread::spawn(cloned!(bus => move || (0..).take_while(|&n| bus.publish(A(n)).is_ok()).count())));
            seen.wait_for(10);
            bus.shutdown(LONG).unwrap();
            let handled = seen.get().len();
            assert_eq!(publishers.map(|thread| thread.join().unwrap()).iter().sum::<usize>(), handled);
        }
    }
}

suite! {
    all fn shutdown_evicts_no_dead_letter(on) {
        let bus = on.builder().dead_letter_limit(2).build().unwrap();
        let both = [(); 2].map(|()| bus.subscribe::<A>(|_| anyhow::bail!("always")));
        publish_all(&bus, 0..2);
        bus.shutdown(LONG).unwrap();
        assert_eq!(both.map(|subscription| subscription.dead_letters().len()), [2, 2]);
    }

    queued fn a_flush_whose_work_is_dropped_by_a_shutdown_does_not_succeed(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let _subscription = bus.subscribe::<A>(stall.handler());
        stall.begin(&bus);
        publish_all(&bus, [1]);
        let mut flush = Box::pin(bus.flush_async(LONG));
        assert_eq!(futures_lite::future::block_on(futures_lite::future::poll_once(&mut flush)), None);
        let missed = bus.shutdown(SHORT);
        stall.go.open();
        assert_eq!([missed, futures_lite::future::block_on(flush)], [Err(WaitError::Timeout { left: 2 }); 2]);
    }
}

#[test]
fn a_missed_deadline_drops_the_backlog_of_a_shard_whose_other_subscriber_has_left() {
    crate::support::within_deadline(|| {
        let sharded = typebus::dispatch::Sharded::new(1);
        let (bus, stall) = (
            typebus::EventBus::builder()
                .dispatcher(sharded)
                .build()
                .unwrap(),
            Stall::new(),
        );
        let (stuck, other) = (bus.subscribe(stall.handler()), bus.subscribe(|_: &B| {}));
        stall.begin(&bus);
        publish_all(&bus, [1]);
        stuck.abort();
        other.join(LONG).unwrap();
        bus.shutdown(Duration::ZERO).unwrap_err();
        assert_eq!(bus.stats().dropped, 1);
        stall.go.open();
    });
}
