//! Guarantees 2, 3 and 10: full queues.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use typebus::dispatch::Inline;
use typebus::{Event, EventBus, Overflow, PublishErrorKind, Receiver, Subscription};

use crate::rig::*;
use crate::support::LONG;
use crate::support::Seen;

/// A bus whose one subscriber is stuck in `A(0)`, with `A(1)` to `A(4)` filling its queue.
fn full(on: On, overflow: Overflow) -> (EventBus, Subscription, Stall) {
    let (bus, stall) = (
        on.builder().capacity(4).overflow(overflow).build().unwrap(),
        Stall::new(),
    );
    let subscription = bus.subscribe::<A>(stall.handler());
    stall.begin(&bus);
    publish_all(&bus, 1..=4);
    (bus, subscription, stall)
}

suite! {
    queued fn block_waits_for_room_and_loses_nothing(on) {
        let (bus, subscription, stall) = full(on, Overflow::Block);
        assert_eq!(bus.try_publish(A(9)).unwrap_err().kind(), PublishErrorKind::Full);
        assert_eq!((subscription.stats().queued, bus.stats().queued), (5, 5));
        let blocked = thread::spawn(cloned!(bus => move || publish_all(&bus, 5..100)));
        stall.go.open();
        blocked.join().unwrap();
        assert_eq!((settle(&bus).published, stall.seen.get()), (100, Vec::from_iter(0..100)));
        assert_eq!(subscription.stats().queued, 0);
    }

    queued fn a_refused_event_reaches_nobody_and_comes_back(on) {
        let (bus, _subscription, stall) = full(on, Overflow::Reject);
        let _inline = bus.on::<A>().dispatcher(Inline).subscribe(|_| panic!("refused")).unwrap();
        let roomy = bus.receiver::<A>();
        let before = bus.stats();
        let error = bus.publish(A(5)).unwrap_err();
        assert_eq!((error.kind(), error.into_event(), bus.stats()), (PublishErrorKind::Full, A(5), before));
        stall.go.open();
        assert_eq!((settle(&bus).failed, roomy.try_iter().count()), (0, 0));
    }

    queued fn a_batch_leaves_what_was_refused(on) {
        let (bus, stall) = (on.builder().capacity(2).overflow(Overflow::Reject).build().unwrap(), Stall::new());
        let _subscription = bus.subscribe::<A>(stall.handler());
        stall.begin(&bus);
        let mut batch = vec![A(1), A(2), A(3), A(4)];
        let error = bus.publisher().publish_batch(&mut batch).unwrap_err();
        assert_eq!((error.kind(), batch), (PublishErrorKind::Full, vec![A(3), A(4)]));
        stall.go.open();
    }

    queued fn the_drop_policies_count_what_they_drop(on) {
        for (policy, kept) in [(Overflow::DropNewest, [0, 1, 2, 3, 4]), (Overflow::DropOldest, [0, 7, 8, 9, 10])] {
            let (bus, subscription, stall) = full(on, policy);
            publish_all(&bus, 5..=10);
            assert_eq!((subscription.stats().dropped, subscription.stats().queued), (6, 5));
            stall.go.open();
            let stats = settle(&bus);
            assert_eq!((stall.seen.get(), stats.published, stats.dropped), (kept.to_vec(), 11, 6));
        }
    }

    queued fn caller_runs_means_block_for_a_mut_handler_a_batch_a_responder_and_the_latest(on) {
        struct Ask(u64);
        impl Event for Ask {
            fn key(&self) -> Option<typebus::Key<'_>> {
                Some(self.0.into())
            }
        }
        impl typebus::Request for Ask {
            type Reply = ();
        }
        for shape in 0..4 {
            let (bus, stall) = (on.bus(), Stall::new());
            let (narrow, call) = (bus.on::<Ask>().capacity(1).overflow(Overflow::CallerRuns), stall.handler());
            let _stalled = match shape {
                0 => narrow.subscribe_mut(move |ask| call(&A(ask.0))),
                1 => narrow.subscribe_batch(1, LONG, move |asks| call(&A(asks[0].0))),
                2 => narrow.respond(move |ask| anyhow::Ok(&A(ask.0)).map(&call)),
                _ => narrow.latest_per_key().subscribe(move |ask| call(&A(ask.0))),
            }.unwrap();
            assert!(bus.publish(Ask(0)).is_ok());
            stall.seen.wait_for(1);
            let refusal = (1..100).find_map(|n| bus.try_publish(Ask(n)).err());
            stall.go.open();
            assert_eq!(refusal.map(|refusal| refusal.kind()), Some(PublishErrorKind::Full), "shape {shape}");
        }
    }

    queued fn caller_runs_calls_the_handler_on_the_publishers_thread(on) {
        let (bus, _subscription, stall) = full(on, Overflow::CallerRuns);
        publish_all(&bus, [5]);
        assert_eq!(stall.seen.get(), [0, 5]);
        stall.go.open();
        assert_eq!((settle(&bus).delivered, stall.seen.get()), (6, vec![0, 5, 1, 2, 3, 4]));
    }

    queued fn a_lossy_subscriber_holds_up_nobody(on) {
        let (bus, stall) = (on.builder().capacity(4).build().unwrap(), Stall::new());
        let lossy = bus.on::<A>().overflow(Overflow::DropOldest).subscribe(stall.handler()).unwrap();
        let lossless = bus.on::<A>().capacity(100).receiver().unwrap();
        stall.begin(&bus);
        publish_all(&bus, 1..100);
        stall.go.open();
        assert_eq!((lossless.try_iter().count(), lossy.stats().dropped), (100, 95));
        settle(&bus);
    }

    all fn delivered_values_only_rise_under_every_ordered_policy(on) {
        for policy in [Overflow::Block, Overflow::Reject, Overflow::DropNewest, Overflow::DropOldest] {
            let bus = on.builder().capacity(2).overflow(policy).build().unwrap();
            let (_subscription, seen) = record(&bus);
            let accepted = (1..=2000).filter(|&n| bus.publish(A(n)).is_ok()).count() as u64;
            let (stats, seen) = (settle(&bus), seen.get());
            assert!(seen.is_sorted_by(|a, b| a < b), "{policy:?}");
            assert_eq!((stats.published, seen.len() as u64 + stats.dropped), (accepted, accepted));
        }
    }

    queued fn a_publisher_that_holds_the_handlers_mutex_times_out(on) {
        let (bus, needed, entered) = (on.builder().capacity(1).build().unwrap(), Arc::new(Mutex::new(())), Seen::new());
        let subscription = bus.subscribe::<A>(cloned!(needed, entered => move |_| {
            entered.push(());
            drop(needed.lock());
        }));
        let held = needed.lock().unwrap();
        publish_all(&bus, [0]);
        entered.wait_for(1);
        publish_all(&bus, [1]);
        let error = bus.publish_timeout(A(2), Duration::from_millis(20)).unwrap_err();
        assert_eq!((error.kind(), error.into_event(), subscription.stats().queued), (PublishErrorKind::Timeout, A(2), 2));
        drop(held);
        assert_eq!(settle(&bus).delivered, 2);
    }

    queued fn a_worker_holds_at_most_one_capacity_more(on) {
        let (bus, stall) = (on.builder().capacity(8).build().unwrap(), Stall::new());
        let _subscription = bus.subscribe::<A>(stall.handler());
        let mut accepted = (0..100).filter(|&n| bus.try_publish(A(n)).is_ok()).count();
        stall.seen.wait_for(1);
        accepted += (100..200).filter(|&n| bus.try_publish(A(n)).is_ok()).count();
        stall.go.open();
        assert!((9..=16).contains(&accepted), "{accepted}");
    }
}

suite! {
    /// A burst goes to the handler many events at a time.
    queued fn counts_stay_exact_when_a_burst_fails_stalls_and_is_aborted(on) {
        let (bus, stall, stuck) = (on.bus(), Stall::new(), crate::support::Latch::new());
        let (first, go) = (stall.handler(), crate::support::Latch::new());
        let subscription = bus.subscribe::<A>(cloned!(stuck, go => move |a| {
            match a.0 {
                0 => first(a),
                900 => {
                    stuck.open();
                    go.wait();
                }
                _ => {}
            }
            if a.0 % 250 == 249 { std::panic::resume_unwind(Box::new(())) }
        }));
        stall.begin(&bus);
        publish_all(&bus, 1..1000);
        stall.go.open();
        stuck.wait();
        assert_eq!((bus.stats().delivered, bus.stats().failed, subscription.stats().queued), (897, 3, 100));
        subscription.abort();
        go.open();
        assert_eq!((settle(&bus).delivered, bus.stats().dropped), (898, 99));
    }
}

#[test]
fn an_evicted_event_is_counted_before_any_other_code_can_miss_it() {
    /// Notes what a receiver has lost by the time that its destructor runs.
    struct Watched(std::sync::Weak<Receiver<Self>>, Seen<u64>);
    impl Event for Watched {}
    impl Drop for Watched {
        fn drop(&mut self) {
            if let Some(receiver) = self.0.upgrade() {
                self.1.push(receiver.stats().dropped);
            }
        }
    }
    let (bus, seen) = (EventBus::new(), Seen::new());
    let [_longer, shorter] = [2, 1].map(|capacity| {
        let newest = bus.on::<Watched>().overflow(Overflow::DropOldest);
        Arc::new(newest.capacity(capacity).receiver().unwrap())
    });
    for _ in 0..3 {
        assert!(
            bus.publish(Watched(Arc::downgrade(&shorter), seen.clone()))
                .is_ok()
        );
    }
    // The third publish has evicted the first event from one queue, and the second from the other.
    assert_eq!(seen.get(), [2]);
}
