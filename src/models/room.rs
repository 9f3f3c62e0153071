//! Full queues: who gets the next place, and who must not wait for one.

use std::pin::Pin;
use std::task::{Context, Waker};

use super::{
    FOREVER, FollowUp, Gate, Notes, Number, aside, check_queued, dawdle, join_all, publish, stick,
};
use crate::runtime::sync::thread;
use crate::runtime::wait::block_on;
use crate::{Event, EventBus, Key, PublishErrorKind};

/// A publish that has found the queue full, and has joined its wait list.
fn wait_in_line(bus: &EventBus, number: u32) -> Pin<Box<impl Future<Output = ()> + Send + use<>>> {
    let bus = bus.clone();
    let mut publish = Box::pin(async move { bus.publish_async(Number(number)).await.unwrap() });
    let mut cx = Context::from_waker(Waker::noop());
    assert!(publish.as_mut().poll(&mut cx).is_pending());
    publish
}

/// Guards `needs_review` in `Log::watch_laggards`.
#[test]
fn a_take_wakes_the_publisher_before_the_handler_is_called() {
    check_queued(1, |bus| {
        let published = Gate::default();
        let awaited = published.clone();
        let _slow = bus.subscribe(move |number: &Number| {
            if number.0 == 1 {
                awaited.wait();
            }
        });
        let _quick = bus.subscribe(|_: &Number| {});
        publish(bus, 0..3);
        published.open();
    });
}

/// Guards `grant_room` in `Queue::leave_wait_list`, and the check for waiters in `Queue::unreserved`
/// and in `Queue::admits`.
#[test]
fn places_go_to_the_oldest_waiters_and_pass_on_from_one_that_leaves() {
    check_queued(1, |bus| {
        let (_stuck, seen, gate) = stick(bus);
        publish(bus, 1..2);
        let [leaver, second, third] = [2, 3, 4].map(|number| wait_in_line(bus, number));
        let waiters = [third, second].map(|publish| thread::spawn(|| block_on(publish)));
        gate.open();
        dawdle(60);
        let newcomer = bus.try_publish(Number(9));
        drop(leaver);
        join_all(waiters);
        bus.flush(FOREVER).unwrap();
        assert_eq!(newcomer.unwrap_err().kind(), PublishErrorKind::Full);
        assert_eq!(seen.read(), [0, 1, 3, 4]);
    });
}

/// Guards the subtraction of the granted places in `Queue::unreserved`.
#[test]
fn the_fast_path_leaves_a_granted_place_alone() {
    /// Once the first gate is open, its publisher waits for the second before each offer.
    struct Held(usize, Option<[Gate; 2]>);
    impl Event for Held {
        fn key(&self) -> Option<Key<'_>> {
            let gates = self.1.as_ref().filter(|[holds, _]| holds.0.is_open());
            gates.inspect(|[_, released]| released.wait());
            None
        }
    }
    check_queued(2, |bus| {
        let (gates, released) = (<[[Gate; 2]; 2]>::default(), Gate::default());
        let of_handler = gates.clone();
        let _stuck_twice = bus.subscribe(move |held: &Held| {
            if let Some([entered, shut]) = of_handler.get(held.0) {
                entered.open();
                shut.wait();
            }
        });
        let [[in_first, first], [in_second, second]] = gates;
        let admits = |n| bus.try_publish(Held(n, None)).is_ok();
        assert!(admits(0));
        in_first.wait();
        assert!(admits(1) && admits(2));
        let held = Held(3, Some([first.clone(), released.clone()]));
        let waiter = aside(bus, |bus| bus.publish(held).unwrap());
        dawdle(200);
        first.open();
        // The handler has taken 1 and 2, so there are two places.
        in_second.wait();
        let _ = [4, 5].map(admits);
        released.open();
        dawdle(200);
        let published = bus.stats().published;
        second.open();
        waiter.join().unwrap();
        assert!(published <= 5);
    });
}

/// Guards the `limit` in `Log::prepare`.
#[test]
fn a_queue_admits_exactly_its_capacity() {
    check_queued(4, |bus| {
        let (_stuck, seen, gate) = stick(bus);
        let publishers = [1..4, 4..7].map(|numbers| {
            aside(bus, |bus| {
                let admitted = numbers.filter(|&n| bus.try_publish(Number(n)).is_ok());
                admitted.count()
            })
        });
        let admitted: usize = publishers.into_iter().map(|t| t.join().unwrap()).sum();
        gate.open();
        bus.flush(FOREVER).unwrap();
        assert_eq!((admitted, seen.read().len()), (4, 5));
    });
}

/// Guards `interrupt_waiters` in `Core::begin_shutdown`, and the look at `draining` in
/// `RoomRequest::wait`.
#[test]
fn shutdown_wakes_a_publisher_that_a_stuck_handler_blocks() {
    check_queued(1, |bus| {
        let (_stuck, seen, gate) = stick(bus);
        publish(bus, 1..2);
        let publisher = aside(bus, move |bus| {
            let refused = bus.publish(Number(2)).unwrap_err();
            assert_eq!(refused.kind(), PublishErrorKind::Closed);
            gate.open();
        });
        dawdle(60);
        bus.shutdown(FOREVER).unwrap();
        assert_eq!(seen.read(), [0, 1]);
        publisher.join().unwrap();
    });
}

/// Guards the search for a circle in `graph::follow`.
#[test]
fn handlers_that_fill_each_others_queues_do_not_deadlock() {
    check_queued(1, |bus| {
        let (seen, weak) = (Notes::default(), bus.downgrade());
        let (noted, other) = (seen.clone(), weak.clone());
        let _one = bus.subscribe(move |number: &Number| match number.0 {
            0 => (1..3).for_each(|n| weak.publish(FollowUp(n)).unwrap()),
            n => _ = noted.push(n),
        });
        let noted = seen.clone();
        let _other = bus.subscribe(move |next: &FollowUp| match next.0 {
            0 => (3..5).for_each(|n| other.publish(Number(n)).unwrap()),
            n => _ = noted.push(n),
        });
        bus.publish(Number(0)).unwrap();
        bus.publish(FollowUp(0)).unwrap();
        bus.flush(FOREVER).unwrap();
        assert_eq!(seen.sorted(), [1, 2, 3, 4]);
    });
}

/// Guards `look_again` in `pumping_is_held_up`, and that function's call in `block_until`.
#[test]
fn a_handler_stops_waiting_for_an_inbox_whose_thread_waits_for_it() {
    check_queued(1, |bus| {
        let (inbox, weak, done) = (bus.inbox::<Vec<u32>>(), bus.downgrade(), Gate::default());
        let _local = inbox.subscribe::<FollowUp>(|seen, next| seen.push(next.0));
        let (opened, mut seen) = (done.clone(), Vec::new());
        let _flood = bus.subscribe(move |_: &Number| {
            (0..3).for_each(|n| weak.publish(FollowUp(n)).unwrap());
            opened.open();
        });
        publish(bus, 0..1);
        dawdle(300);
        done.wait();
        inbox.pump(&mut seen, 9);
        assert_eq!(seen, [0, 1, 2]);
    });
}
