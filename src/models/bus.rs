//! The bus's guarantees, through its public API.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{FOREVER, Notes, Number, check};
use crate::dispatch::{Dispatcher, Inline, Layout, PerHandler, Ring, Sharded, Worker};
use crate::runtime::sync::thread;
use crate::runtime::wait::{Latch, block_on};
use crate::{Event, EventBus, PublishErrorKind};

/// How many schedules a model gets on each dispatcher.
const SCHEDULES: usize = 200;

#[derive(Debug)]
struct FollowUp(u32);
impl Event for FollowUp {}

/// Runs `model` on a new bus each time. Afterwards every delivery must have been made.
fn check_on(dispatcher: impl Dispatcher + Clone, capacity: usize, model: fn(&EventBus)) {
    check(SCHEDULES, move || {
        let bus = EventBus::builder().dispatcher(dispatcher.clone());
        let bus = bus.capacity(capacity).attempts(1u32).build().unwrap();
        model(&bus);
        bus.shutdown(FOREVER).unwrap();
        let stats = bus.stats();
        assert_eq!((stats.delivered, stats.queued), (stats.accepted, 0));
    });
}

fn check_queued(capacity: usize, model: fn(&EventBus)) {
    check_on(PerHandler, capacity, model);
    check_on(Ring::default(), capacity, model);
    check_on(Sharded::new(1), capacity, model);
}

fn publish_aside(bus: &EventBus, numbers: Range<u32>) -> thread::JoinHandle<()> {
    let bus = bus.clone();
    thread::spawn(move || numbers.for_each(|n| bus.publish(Number(n)).unwrap()))
}

/// A subscriber, and a latch that it opens at its `count`th event.
fn await_events(bus: &EventBus, count: usize) -> Arc<Latch> {
    let (seen, latch) = (Notes::default(), Arc::<Latch>::default());
    let done = latch.clone();
    let handler = move |number: &Number| {
        if seen.push(number.0) == count {
            done.open();
        }
    };
    bus.subscribe(handler).detach();
    latch
}

/// Guards `end_relay` and the freeze of the ring in `Lane::take`, and `room.notify` in `Lane::unlock`.
#[test]
fn a_publish_wakes_every_worker_and_a_take_wakes_the_publisher() {
    check_queued(1, |bus| {
        let latches = [(); 2].map(|()| await_events(bus, 3));
        (0..3).for_each(|n| bus.publish(Number(n)).unwrap());
        // No flush, which could make up for a lost wake-up.
        latches.iter().for_each(|done| block_on(done.opened()));
    });
}

/// Guards the loop in `Log::next_idle`, which passes over a cursor that has no waker.
#[test]
fn a_cancelled_worker_does_not_take_a_wake_up_with_it() {
    check_queued(2, |bus| {
        let done = await_events(bus, 1);
        let leaver = bus.subscribe(|_: &Number| {});
        let publisher = publish_aside(bus, 0..1);
        leaver.cancel();
        block_on(done.opened());
        publisher.join().unwrap();
    });
}

/// Shares `PerHandler`'s lanes. It runs a worker until that sleeps, and drops it when it is woken.
struct Fickle;

impl Dispatcher for Fickle {
    fn layout(&self) -> Layout {
        PerHandler.layout()
    }

    fn start(&self, worker: Worker) -> io::Result<()> {
        let has_run = AtomicBool::new(false);
        worker.on_ready(move |turn| {
            if !has_run.swap(true, Relaxed) {
                turn.run();
            }
        });
        Ok(())
    }
}

/// Guards `end_relay` in `Lane::leave`. A worker that is only cancelled ends the relay in its last take.
#[test]
fn a_dropped_worker_does_not_take_a_wake_up_with_it() {
    check(SCHEDULES, || {
        let bus = EventBus::builder().dispatcher(PerHandler).build().unwrap();
        let done = await_events(&bus, 1);
        let doomed = bus.on().dispatcher(Fickle).subscribe(|_: &Number| {});
        bus.publish(Number(0)).unwrap();
        block_on(done.opened());
        doomed.unwrap().join(FOREVER).unwrap();
        bus.shutdown(FOREVER).unwrap();
        assert_eq!((bus.stats().delivered, bus.stats().dropped), (1, 1));
    });
}

/// Guards the waking of both lanes in `RoomInTwo::fill`, and that it holds both locks.
#[test]
fn two_lanes_get_every_event_in_one_order() {
    check_on(PerHandler, 2, |bus| {
        // A capacity of its own gives each a lane of its own.
        let lanes = [1, 2].map(|capacity| {
            let (seen, done) = (Notes::default(), Arc::<Latch>::default());
            let (noted, last) = (seen.clone(), done.clone());
            let handler = move |number: &Number| {
                if noted.push(number.0) == 4 {
                    last.open();
                }
            };
            let subscription = bus.on().capacity(capacity).subscribe(handler);
            subscription.unwrap().detach();
            (seen, done)
        });
        let publishers = [0..2, 2..4].map(|numbers| publish_aside(bus, numbers));
        lanes.iter().for_each(|(_, done)| block_on(done.opened()));
        publishers.into_iter().for_each(|t| t.join().unwrap());
        assert_eq!(lanes[0].0.read(), lanes[1].0.read());
    });
}

/// Guards `make_stale` in `Registry::cancel`, and `seal` in `Log::leave`.
#[test]
fn a_cancelled_subscriber_gets_earlier_events_and_no_later_one() {
    fn model(bus: &EventBus) {
        let seen = Notes::default();
        let subscription = bus.subscribe(seen.handler());
        bus.publish(Number(0)).unwrap();
        let publisher = publish_aside(bus, 1..3);
        subscription.cancel();
        bus.publish(Number(9)).unwrap();
        subscription.join(FOREVER).unwrap();
        assert_eq!(Arc::strong_count(&seen.0), 1, "the handler was kept");
        publisher.join().unwrap();

        let seen = seen.read();
        assert!(!seen.is_empty() && [0, 1, 2].starts_with(&seen), "{seen:?}");
        assert_eq!(bus.stats().dead_events, 4 - seen.len() as u64);
    }
    check_on(Inline, 2, model);
    check_queued(2, model);
}

/// Subscribes a handler and has it stuck in event 0, until the latch is opened.
fn stick(bus: &EventBus) -> (Notes, Arc<Latch>) {
    let (seen, [entered, gate]) = (Notes::default(), <[Arc<Latch>; 2]>::default());
    let (note, inside, shut) = (seen.handler(), entered.clone(), gate.clone());
    let handler = move |number: &Number| {
        inside.open();
        block_on(shut.opened());
        note(number);
    };
    bus.subscribe(handler).detach();
    bus.publish(Number(0)).unwrap();
    block_on(entered.opened());
    (seen, gate)
}

/// Guards `room.notify` in `Core::begin_shutdown`, and the last look at `draining` in `Lane::stall`.
#[test]
fn shutdown_wakes_a_publisher_that_a_stuck_handler_blocks() {
    check_queued(1, |bus| {
        let (seen, gate) = stick(bus);
        bus.publish(Number(1)).unwrap();
        let outside = bus.clone();
        let publisher = thread::spawn(move || {
            let refused = outside.publish(Number(2)).unwrap_err();
            assert_eq!(refused.kind(), PublishErrorKind::Closed);
            gate.open();
        });
        bus.shutdown(FOREVER).unwrap();
        assert_eq!(seen.read(), [0, 1]);
        publisher.join().unwrap();
    });
}

/// Each `Number` leads to a `FollowUp`, which is noted.
fn chain(bus: &EventBus) -> Notes {
    let (seen, weak) = (Notes::default(), bus.downgrade());
    let noted = seen.clone();
    bus.subscribe(move |number: &Number| weak.publish(FollowUp(number.0)).unwrap())
        .detach();
    bus.subscribe(move |next: &FollowUp| _ = noted.push(next.0))
        .detach();
    seen
}

/// Guards the wait for `outside_publishes_done` in `Core::drain`.
#[test]
fn shutdown_finishes_every_publish_that_it_did_not_refuse() {
    fn model(bus: &EventBus) {
        let (seen, outside) = (chain(bus), bus.clone());
        let publisher = thread::spawn(move || {
            let admitted = (0..2).filter(|&n| outside.publish(Number(n)).is_ok());
            admitted.collect::<Vec<_>>()
        });
        bus.publish(Number(9)).unwrap();
        bus.shutdown(FOREVER).unwrap();
        let seen = seen.sorted();
        assert_eq!(seen, [publisher.join().unwrap(), vec![9]].concat());
    }
    check_on(Inline, 4, model);
    check_queued(4, model);
}

/// Guards `set_epoch` in `Courier::work`, and the range of older epochs in `Epochs::past`.
#[test]
fn flush_waits_for_follow_ups_while_another_flush_runs() {
    check_queued(4, |bus| {
        let seen = chain(bus);
        let flushers = [0, 1].map(|n| {
            let (bus, seen) = (bus.clone(), seen.clone());
            thread::spawn(move || {
                bus.publish(Number(n)).unwrap();
                bus.flush(FOREVER).unwrap();
                assert!(seen.read().contains(&n));
            })
        });
        flushers.into_iter().for_each(|t| t.join().unwrap());
    });
}

/// Guards the search for a circle in `graph::add`.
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

/// Guards the wait for claimed cells in `Ring::freeze`.
#[test]
fn a_ring_keeps_one_order_while_it_freezes_and_opens() {
    fn model(bus: &EventBus) {
        let (first, late) = (Notes::default(), Notes::default());
        let _first = bus.subscribe(first.handler());
        let publishers = [0..3, 3..6].map(|numbers| publish_aside(bus, numbers));
        // Each of these freezes the ring.
        let _late = bus.subscribe(late.handler());
        bus.flush(FOREVER).unwrap();
        publishers.into_iter().for_each(|t| t.join().unwrap());
        bus.flush(FOREVER).unwrap();

        let (low, high): (Vec<_>, Vec<_>) = first.read().into_iter().partition(|&n| n < 3);
        assert_eq!([low, high], [[0, 1, 2], [3, 4, 5]]);
        assert!(first.read().ends_with(&late.read()));
    }
    // The cells wrap round, or there is room for all.
    for capacity in [2, 4, 8] {
        check_on(Ring::default(), capacity, model);
    }
}

/// Guards the subtraction of `waiting` in `Stop::open_ring`.
#[test]
fn a_ring_admits_exactly_its_capacity() {
    check_on(Ring::default(), 4, |bus| {
        let (seen, gate) = stick(bus);
        let publishers = [1..4, 4..7].map(|numbers| {
            let bus = bus.clone();
            thread::spawn(move || {
                numbers
                    .filter(|&n| bus.try_publish(Number(n)).is_ok())
                    .count()
            })
        });
        let admitted: usize = publishers.into_iter().map(|t| t.join().unwrap()).sum();
        gate.open();
        bus.flush(FOREVER).unwrap();
        assert_eq!((admitted, seen.read().len()), (4, 5));
    });
}

/// Guards `skip` in `Ring::open`.
#[test]
fn a_claim_that_a_new_subscriber_overtakes_counts_that_subscriber() {
    check(5 * SCHEDULES, || {
        let bus = EventBus::builder().dispatcher(Ring::default());
        let bus = bus.capacity(8usize).build().unwrap();
        let (_, gate) = stick(&bus);
        bus.publish(Number(1)).unwrap();
        let publisher = publish_aside(&bus, 2..3);
        let _late = bus.subscribe(|_: &Number| {});
        // The first makes a new plan, and the second opens the ring again.
        (3..5).for_each(|n| bus.publish(Number(n)).unwrap());
        publisher.join().unwrap();
        gate.open();
        bus.shutdown(FOREVER).unwrap();
        assert_eq!(bus.stats().delivered, bus.stats().accepted);
    });
}
