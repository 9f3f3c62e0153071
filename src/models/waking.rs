//! Sleeping and waking. No model here flushes before its last event, which could make up for a
//! lost wake-up.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;

use super::{
    FOREVER, Gate, Notes, Number, SCHEDULES, check, check_on, check_queued, dawdle, join_all,
    publish, publish_aside,
};
use crate::dispatch::{Dispatcher, Layout, PerHandler, Ring, Worker};
use crate::runtime::sync::thread;
use crate::runtime::wait::block_on;
use crate::{EventBus, Overflow};

/// A handler, and a gate that it opens at the event `last`.
fn until(last: u32) -> (impl Fn(&Number) + Send + Sync, Gate) {
    let done = Gate::default();
    let opener = done.clone();
    let handler = move |number: &Number| {
        if number.0 == last {
            opener.open();
        }
    };
    (handler, done)
}

fn await_event(bus: &EventBus, last: u32) -> Gate {
    let (handler, done) = until(last);
    bus.subscribe(handler).detach();
    done
}

/// Guards `must_wake` in `Log::park`, and the waking of the sleepers in `Log::review`.
#[test]
fn a_publish_wakes_every_reader() {
    check_queued(2, |bus| {
        let readers = [(); 3].map(|()| await_event(bus, 2));
        publish(bus, 0..3);
        readers.iter().for_each(Gate::wait);
    });
}

/// Two handlers, neither of which returns before the other has been called.
fn meet(bus: &EventBus) {
    let called = <[Gate; 2]>::default();
    for own in 0..2 {
        let called = called.clone();
        let handler = move |_: &Number| {
            called[own].open();
            called[1 - own].wait();
        };
        bus.subscribe(handler).detach();
    }
    // Long enough, often, for both to fall asleep.
    dawdle(200);
    publish(bus, 0..1);
    called.iter().for_each(Gate::wait);
}

/// Guards `needs_review` in `Log::wake_one`.
#[test]
fn a_woken_reader_wakes_the_rest_before_it_calls_its_handler() {
    check_on(PerHandler, 2, meet);
    check_on(Ring::default(), 2, meet);
}

/// Shares `PerHandler`'s logs. It polls a worker once more before it lets that sleep, as an
/// executor may.
#[derive(Clone)]
struct Restless;

impl Dispatcher for Restless {
    fn layout(&self) -> Layout {
        PerHandler.layout()
    }

    fn start(&self, worker: Worker) -> io::Result<()> {
        thread::spawn(move || {
            let mut work = pin!(worker.into_future());
            block_on(poll_fn(|cx| {
                if work.as_mut().poll(cx).is_ready() {
                    return Poll::Ready(());
                }
                dawdle(200);
                work.as_mut().poll(cx)
            }));
        });
        Ok(())
    }
}

/// Guards the check in `Log::wake_one` that the reader has yet to take the record.
#[test]
fn a_reader_that_is_awake_already_is_not_left_to_wake_the_rest() {
    check(5 * SCHEDULES, || {
        meet(&EventBus::builder().dispatcher(Restless).build().unwrap());
    });
}

/// Guards the loop in `Log::next_sleeper`, which passes over a slot that has no waker.
#[test]
fn a_cancelled_reader_does_not_take_a_wake_up_with_it() {
    check_queued(2, |bus| {
        let done = await_event(bus, 0);
        let leaver = bus.subscribe(|_: &Number| {});
        dawdle(60);
        let publisher = publish_aside(bus, 0..1);
        leaver.cancel();
        done.wait();
        publisher.join().unwrap();
    });
}

/// Shares `PerHandler`'s logs. It runs a worker until that sleeps, and drops it when it is woken.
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

/// Guards `review` in `Log::close`. A reader that is only cancelled reviews in its last take.
#[test]
fn a_dropped_reader_does_not_take_a_wake_up_with_it() {
    check(SCHEDULES, || {
        let bus = EventBus::builder().dispatcher(PerHandler).build().unwrap();
        let done = await_event(&bus, 0);
        let doomed = bus.on().dispatcher(Fickle).subscribe(|_: &Number| {});
        publish(&bus, 0..1);
        done.wait();
        doomed.unwrap().join(FOREVER).unwrap();
        bus.shutdown(FOREVER).unwrap();
        assert_eq!((bus.stats().delivered, bus.stats().dropped), (1, 1));
    });
}

/// Guards the waking of both queues in `unlock_and_wake`.
#[test]
fn two_queues_get_every_event_in_one_order() {
    check_on(PerHandler, 2, |bus| {
        // A capacity of its own gives each a queue of its own.
        let queues = [2, 3].map(|capacity| {
            let (seen, done) = (Notes::default(), Gate::default());
            let (noted, last) = (seen.clone(), done.clone());
            let handler = move |number: &Number| {
                if noted.push(number.0) == 6 {
                    last.open();
                }
            };
            let subscription = bus.on().capacity(capacity).subscribe(handler);
            subscription.unwrap().detach();
            (seen, done)
        });
        let publishers = [0..3, 3..6].map(|numbers| publish_aside(bus, numbers));
        queues.iter().for_each(|(_, done)| done.wait());
        join_all(publishers);
        assert_eq!(queues[0].0.read(), queues[1].0.read());
    });
}

/// Guards `wake` in `List::push`.
#[test]
fn a_list_that_drops_its_oldest_still_delivers_its_newest() {
    check_queued(1, |bus| {
        let (handler, done) = until(3);
        let list = bus.on().overflow(Overflow::DropOldest);
        list.subscribe(handler).unwrap().detach();
        publish(bus, 0..4);
        done.wait();
    });
}

/// Guards `grant_room` in `Queue::pull`, and `wake` in `Queue::close`.
#[test]
fn the_threads_that_read_a_receiver_get_each_event_once_and_then_its_end() {
    check_on(PerHandler, 1, |bus| {
        let (receiver, seen) = (Arc::new(bus.receiver()), Notes::default());
        let readers = [(); 2].map(|()| {
            let (receiver, note) = (receiver.clone(), seen.handler());
            thread::spawn(move || {
                while let Ok(number) = receiver.recv() {
                    note(&number);
                }
            })
        });
        publish_aside(bus, 0..3).join().unwrap();
        dawdle(30);
        receiver.cancel();
        join_all(readers);
        assert_eq!(seen.sorted(), [0, 1, 2]);
    });
}
