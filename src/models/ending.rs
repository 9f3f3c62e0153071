//! Cancel, abort and shutdown, against publishers and against a worker.

use std::sync::Arc;
use std::time::Duration;

use super::{
    FOREVER, Notes, Number, SCHEDULES, aside, chain, check, check_on, check_queued, dawdle,
    publish, publish_aside, stick,
};
use crate::dispatch::{Inline, PerHandler};
use crate::runtime::sync::thread;
use crate::{Event, EventBus, Middleware, WaitError};

/// Guards `make_stale` in `Registry::cancel`.
#[test]
fn a_cancelled_subscriber_gets_earlier_events_and_no_later_one() {
    fn model(bus: &EventBus) {
        let seen = Notes::default();
        let subscription = bus.subscribe(seen.handler());
        publish(bus, 0..1);
        let publisher = publish_aside(bus, 1..3);
        dawdle(40);
        subscription.cancel();
        publish(bus, 9..10);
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

/// Holds a publish up between finding its subscribers and locking their queues.
struct Slow;

impl Middleware for Slow {
    type Context = ();

    fn before_publish(&self, _: &dyn Event) -> anyhow::Result<()> {
        dawdle(100);
        Ok(())
    }
}

/// Guards the check for a closed queue in `Reservation::lock`.
#[test]
fn a_publish_that_finds_its_queue_closed_looks_again() {
    check(SCHEDULES, || {
        let bus = EventBus::builder().dispatcher(PerHandler).middleware(Slow);
        let (bus, seen) = (bus.on_error(|_| {}).build().unwrap(), Notes::default());
        let subscription = bus.subscribe(seen.handler());
        let publisher = publish_aside(&bus, 0..1);
        dawdle(100);
        subscription.cancel();
        publisher.join().unwrap();
        bus.shutdown(FOREVER).unwrap();
        assert_eq!(seen.read().len() as u64 + bus.stats().dead_events, 1);
    });
}

/// Guards the check of `end` in `Cursor::take`.
#[test]
fn a_cancelled_reader_stops_while_its_log_goes_on() {
    check_on(PerHandler, 4, |bus| {
        let [stayed, left] = <[Notes; 2]>::default();
        let _stayer = bus.subscribe(stayed.handler());
        let leaver = bus.subscribe(left.handler());
        publish(bus, 0..2);
        leaver.cancel();
        publish(bus, 2..4);
        bus.flush(FOREVER).unwrap();
        assert_eq!((stayed.read(), left.read()), (vec![0, 1, 2, 3], vec![0, 1]));
    });
}

/// Guards `discard_batch` in `Queue::discard`.
#[test]
fn an_abort_takes_the_backlog_of_a_stuck_reader() {
    check_queued(4, |bus| {
        let (stuck, seen, gate) = stick(bus);
        publish(bus, 1..3);
        let publisher = publish_aside(bus, 3..5);
        dawdle(40);
        stuck.abort();
        publisher.join().unwrap();
        let stats = bus.stats();
        assert_eq!((stats.dropped + stats.dead_events, stats.queued), (4, 1));
        gate.open();
        stuck.join(FOREVER).unwrap();
        assert_eq!(seen.read(), [0]);
    });
}

/// Guards the check of `aborted` in `ErasedHandler::call`.
#[test]
fn a_backlog_ends_once_when_an_abort_races_its_reader() {
    check_queued(4, |bus| {
        let (stuck, seen, gate) = stick(bus);
        publish(bus, 1..4);
        let opener = thread::spawn(move || gate.open());
        dawdle(20);
        stuck.abort();
        let at_abort = seen.read().len();
        stuck.join(FOREVER).unwrap();
        opener.join().unwrap();
        let (seen, stats) = (seen.read(), bus.stats());
        assert!(seen.len() <= at_abort + 1, "a call began after the abort");
        let handled = seen.len() as u64;
        assert_eq!((stats.delivered, stats.dropped), (handled, 4 - handled));
    });
}

/// Guards `discard` in `Core::abort_at_deadline`.
#[test]
fn a_missed_deadline_takes_the_backlog_of_a_stuck_reader() {
    check_queued(4, |bus| {
        let (_stuck, seen, gate) = stick(bus);
        publish(bus, 1..3);
        let publisher = aside(bus, |bus| bus.publish(Number(3)).is_ok());
        dawdle(40);
        let missed = bus.shutdown(Duration::ZERO);
        assert!(matches!(missed, Err(WaitError::Timeout { .. })));
        let backlog = 2 + u64::from(publisher.join().unwrap());
        assert_eq!((bus.stats().dropped, bus.stats().queued), (backlog, 1));
        gate.open();
        bus.shutdown(FOREVER).unwrap();
        assert_eq!(seen.read(), [0]);
    });
}

/// Guards the wait for `outside_publishes_done` in `Core::drain`.
#[test]
fn shutdown_finishes_every_publish_that_it_did_not_refuse() {
    fn model(bus: &EventBus) {
        let seen = chain(bus);
        let publisher = aside(bus, |bus| {
            let admitted = (0..2).filter(|&n| bus.publish(Number(n)).is_ok());
            admitted.collect::<Vec<_>>()
        });
        publish(bus, 9..10);
        bus.shutdown(FOREVER).unwrap();
        let seen = seen.sorted();
        assert_eq!(seen, [publisher.join().unwrap(), vec![9]].concat());
    }
    check_on(Inline, 4, model);
    check_queued(4, model);
}

/// Guards the result of `Groups::leave` for a cancel that is not the first.
#[test]
fn an_abort_drops_a_shards_backlog_while_another_thread_is_cancelling() {
    check_on(crate::dispatch::Sharded::new(1), 4, |bus| {
        let (subscription, _, gate) = stick(bus);
        publish(bus, 1..3);
        let subscription = Arc::new(subscription);
        let same = subscription.clone();
        let canceller = thread::spawn(move || same.cancel());
        dawdle(20);
        subscription.abort();
        let dropped = bus.stats().dropped;
        gate.open();
        canceller.join().unwrap();
        assert_eq!(dropped, 2);
    });
}
