//! Guarantee 7: no deadlock of the bus's own making.

use std::sync::{Arc, Barrier};

use typebus::dispatch::{PerHandler, Pool};
use typebus::{EventBus, Overflow, PublishErrorKind, WaitError};

use crate::rig::*;
use crate::support::{LONG, Seen, eventually};

/// Each `A` makes five `B` and each `B` one `A`, for three hops: 1 + 5 + 25 + 125 of each but the first `B`.
fn ping_pong(a_bus: &EventBus, b_bus: &EventBus) {
    let (to_a, to_b, last) = (a_bus.publisher(), b_bus.publisher(), Seen::new());
    let _a = a_bus.subscribe::<A>(cloned!(last => move |a| {
        if a.0 == 0 {
            last.push(());
        }
        (0..5).filter(|_| a.0 > 0).for_each(|_| to_b.publish(B(a.0 - 1)).unwrap());
    }));
    let _b = b_bus.subscribe::<B>(move |b| to_a.publish(A(b.0)).unwrap());
    a_bus.publish(A(3)).unwrap();
    last.wait_for(125);
    assert_eq!(settle(b_bus).failed + settle(a_bus).failed, 0);
}

suite! {
    all fn handlers_that_fill_each_others_queues_all_finish(on) {
        let bus = on.builder().capacity(1).build().unwrap();
        ping_pong(&bus, &bus);
        assert_eq!(bus.stats().delivered, 156 + 155);
    }

    all fn a_circle_through_another_bus_finishes_too(on) {
        let [one, other] = [on, On::PerHandler].map(|on| on.builder().capacity(1).build().unwrap());
        ping_pong(&one, &other);
    }

    queued fn a_handler_overdraws_its_own_queue_in_order_up_to_the_headroom(on) {
        let bus = on.builder().capacity(2).headroom(3).build().unwrap();
        let (own, seen, refused) = (bus.publisher(), Seen::new(), Seen::new());
        let _subscription = bus.subscribe::<A>(cloned!(seen, refused => move |a| {
            seen.push(a.0);
            for n in (1..=6).filter(|_| a.0 == 0) {
                let tried = if n == 3 { own.try_publish(A(30)).err() } else { None };
                tried.into_iter().chain(own.publish(A(n)).err()).for_each(|error| refused.push((error.kind(), error.into_event().0)));
            }
        }));
        publish_all(&bus, [0]);
        settle(&bus);
        assert_eq!(seen.get(), [0, 1, 2, 3, 4, 5]);
        assert_eq!(refused.get(), [(PublishErrorKind::Full, 30), (PublishErrorKind::Full, 6)]);
    }

    all fn a_handler_waits_like_anyone_for_a_worker_that_can_go_on(on) {
        let (bus, stall) = (on.builder().headroom(0).build().unwrap(), Stall::new());
        let _slow = bus.on::<A>().dispatcher(PerHandler).capacity(1).subscribe(stall.handler()).unwrap();
        let to_slow = bus.publisher();
        let _forward = bus.subscribe::<B>(move |_| (1..50).for_each(|n| to_slow.publish(A(n)).unwrap()));
        stall.begin(&bus);
        let publisher = std::thread::spawn(cloned!(bus => move || bus.publish(B(0)).unwrap()));
        eventually("the queue is full", || bus.stats().published == 3);
        stall.go.open();
        publisher.join().unwrap();
        assert_eq!((settle(&bus).failed, stall.seen.get().len()), (0, 50));
    }

    all fn waiting_from_a_handler_or_a_destructor_is_refused_at_once(on) {
        let (bus, results) = (on.bus(), Seen::new());
        let other = Arc::new(bus.subscribe::<B>(|_| {}));
        let wait = cloned!(bus, results => move || [bus.flush(LONG), other.join(LONG)].into_iter().for_each(|result| results.push(result)));
        let _subscription = bus.subscribe::<OnDrop>(cloned!(wait => move |_| wait()));
        bus.publish(OnDrop::new(wait)).unwrap();
        assert_eq!(results.wait_for(4), [Err(WaitError::WouldDeadlock); 4]);
    }

    all fn a_mut_handler_that_fills_its_own_queues_finishes(on) {
        for overflow in [Overflow::Block, Overflow::CallerRuns] {
            let bus = on.builder().capacity(1).overflow(overflow).build().unwrap();
            let (own, mut key) = (bus.publisher(), 0);
            let _subscription = bus.subscribe_mut::<Keyed>(move |e| {
                for _ in (0..4).filter(|_| e.1 > 0) {
                    key += 1;
                    own.publish(Keyed(key, e.1 - 1)).unwrap();
                }
            });
            bus.publish(Keyed(0, 4)).unwrap();
            assert_eq!(settle(&bus).delivered, 1 + 4 + 16 + 64 + 256);
        }
    }

    all fn a_loop_that_reads_a_receiver_may_fill_the_queues_that_feed_it(on) {
        let bus = on.builder().capacity(1).build().unwrap();
        let (answers, answer) = (bus.receiver::<B>(), bus.publisher());
        let _echo = bus.subscribe::<A>(move |a| answer.publish(B(a.0)).unwrap());
        assert!(answers.try_recv().is_err());
        publish_all(&bus, 0..50);
        assert!(answers.take(50).map(|b| b.0).eq(0..50));
    }
}

#[test]
fn two_handlers_on_a_pool_of_two_do_not_starve_a_third() {
    crate::support::within_deadline(|| {
        let bus = EventBus::builder()
            .dispatcher(Pool::new(2))
            .capacity(1)
            .build()
            .unwrap();
        let both_running = Arc::new(Barrier::new(2));
        let _floods = [(); 2].map(|()| {
            let (to_third, both_running) = (bus.publisher(), both_running.clone());
            bus.subscribe::<B>(move |_| {
                both_running.wait();
                (0..100).for_each(|n| to_third.publish(A(n)).unwrap());
            })
        });
        let (_third, seen) = record(&bus);
        bus.publish(B(0)).unwrap();
        assert_eq!((settle(&bus).failed, seen.get().len()), (0, 200));
    });
}

#[test]
fn mut_handlers_that_call_each_other_across_buses_fail_rather_than_hang() {
    crate::support::within_deadline(|| {
        let (buses, both_running) = (
            [EventBus::new(), EventBus::new()],
            Arc::new(Barrier::new(2)),
        );
        let _all = [0, 1].map(|side| {
            let (other, both_running) = (buses[1 - side].publisher(), both_running.clone());
            buses[side].subscribe_mut::<A>(move |a| {
                if a.0 == 0 {
                    both_running.wait();
                    other.publish(A(1)).unwrap();
                }
            })
        });
        std::thread::scope(|s| {
            buses
                .iter()
                .for_each(|bus| drop(s.spawn(|| publish_all(bus, [0]))))
        });
        assert_eq!(buses.iter().map(|bus| bus.stats().failed).sum::<u64>(), 1);
    });
}

suite! {
    queued fn a_handler_may_flush_another_bus_that_fills_its_queue(on) {
        let (bus, other) = (on.builder().capacity(1).build().unwrap(), On::PerHandler.bus());
        let (back, flushed) = (bus.publisher(), Seen::new());
        let _flood = other.subscribe::<B>(move |_| (1..10).for_each(|n| back.publish(A(n)).unwrap()));
        let _flusher = bus.subscribe::<A>(cloned!(other, flushed => move |a| if a.0 == 0 {
            other.publish(B(0)).unwrap();
            flushed.push(other.flush(LONG / 2));
        }));
        publish_all(&bus, [0]);
        assert_eq!((flushed.wait_for(1), settle(&bus).delivered), (vec![Ok(())], 10));
    }

    queued fn a_full_receiver_holds_up_neither_its_readers_flush_nor_a_shutdown(on) {
        let bus = on.builder().capacity(2).build().unwrap();
        let (read, unread, weak) = (bus.receiver::<B>(), bus.receiver::<C>(), bus.downgrade());
        let _flood = bus.subscribe::<A>(move |a| (0..10).for_each(|n| match a.0 {
            0 => weak.publish(B(n)).unwrap(),
            _ => weak.publish(C(n)).unwrap(),
        }));
        assert!(read.try_recv().is_err());
        publish_all(&bus, [0]);
        bus.flush(LONG / 2).unwrap();
        publish_all(&bus, [1]);
        bus.shutdown(LONG / 2).unwrap();
        drop(bus);
        assert_eq!((read.stats().queued, read.count(), unread.count()), (10, 10, 10));
    }
}

#[test]
fn a_handler_on_a_pool_waits_for_one_that_is_running() {
    crate::support::within_deadline(|| {
        let (bus, stall) = (
            On::Pool.builder().capacity(1).headroom(0).build().unwrap(),
            Stall::new(),
        );
        let (_slow, to_slow) = (bus.subscribe::<A>(stall.handler()), bus.publisher());
        let refused = Seen::new();
        let _forward = bus.subscribe::<B>(cloned!(refused => move |_| {
            to_slow.publish(A(1)).unwrap();
            refused.push(to_slow.publish_timeout(A(2), LONG / 3000).unwrap_err().kind());
        }));
        stall.begin(&bus);
        bus.publish(B(0)).unwrap();
        assert_eq!(refused.wait_for(1), [PublishErrorKind::Timeout]);
        stall.go.open();
    });
}
