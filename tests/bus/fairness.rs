//! Waiting publishers are served in order and woken one by one, and async calls yield.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_lite::StreamExt;
use futures_lite::future::block_on;
use typebus::{Broker, Event, EventBus, Key, Receiver, Supertypes};

use crate::rig::*;
use crate::support::{eventually, within_deadline};
use crate::tasks::{one_thread, try_finish};

#[test]
fn equal_tasks_get_equal_shares_of_a_full_queue() {
    within_deadline(|| {
        for capacity in [1, 16, 1024] {
            let bus = EventBus::new();
            let receiver = bus.on::<A>().capacity(capacity).receiver().unwrap();
            let mut shares = [0; 3];
            one_thread().block_on(async {
                for task in 0..3 {
                    let publisher = bus.publisher();
                    tokio::spawn(
                        async move { while publisher.publish_async(A(task)).await.is_ok() {} },
                    );
                }
                for _ in 0..30_000 {
                    shares[receiver.recv_async().await.unwrap().0 as usize] += 1;
                }
            });
            let fair = shares.iter().all(|share| (8000..12_000).contains(share));
            assert!(fair, "{shares:?} at a capacity of {capacity}");
        }
    });
}

#[test]
fn room_goes_to_who_waited_longest_and_a_waiter_that_leaves_passes_it_on() {
    within_deadline(|| {
        let bus = EventBus::new();
        let receiver = bus.on::<A>().capacity(1).receiver().unwrap();
        publish_all(&bus, [0]);
        let wait = |n| {
            let mut publish = Box::pin(bus.publish_async(A(n)));
            assert!(try_finish(publish.as_mut()).is_none());
            (n, publish)
        };
        let mut waiting: Vec<_> = (1..=8).map(wait).collect();
        waiting.reverse();
        let mut order = Vec::new();
        while let Ok(a) = receiver.try_recv() {
            order.push(a.0);
            // Number 3 leaves just when its turn has come, and number 6 long before.
            waiting.retain(|(n, _)| !(a.0 == 2 && [3, 6].contains(n)));
            waiting.retain_mut(|(_, publish)| try_finish(publish.as_mut()).is_none());
        }
        assert_eq!(order, [0, 1, 2, 4, 5, 7, 8]);
    });
}

/// How often `publishers` tasks are polled in all, to get one event each through a capacity of 1.
fn polls(publishers: u64) -> u64 {
    let (bus, polls) = (EventBus::new(), Arc::new(AtomicU64::new(0)));
    let receiver = bus.on::<A>().capacity(1).receiver().unwrap();
    one_thread().block_on(async {
        for n in 0..publishers {
            let (publisher, polls) = (bus.publisher(), polls.clone());
            tokio::spawn(async move {
                let mut publish = pin!(publisher.publish_async(A(n)));
                let counted = poll_fn(|cx| {
                    polls.fetch_add(1, Relaxed);
                    publish.as_mut().poll(cx)
                });
                counted.await.unwrap();
            });
        }
        while polls.load(Relaxed) < publishers {
            tokio::task::yield_now().await;
        }
        // As a task, the reader runs after every publisher that its last read woke.
        let reader = tokio::spawn(async move {
            for _ in 0..publishers {
                receiver.recv_async().await.unwrap();
            }
        });
        reader.await.unwrap();
    });
    polls.load(Relaxed)
}

#[test]
fn ten_times_the_waiting_publishers_take_ten_times_the_polls() {
    within_deadline(|| {
        let (few, many) = (polls(100), polls(1000));
        assert!(many <= 15 * few, "{few} polls, and then {many}");
    });
}

suite! {
    queued fn the_publisher_that_came_last_does_not_go_first(on) {
        let (bus, stall) = (on.builder().capacity(1).build().unwrap(), Stall::new());
        let _stalled = bus.subscribe::<A>(stall.handler());
        stall.begin(&bus);
        publish_all(&bus, [1]);
        let wait = |n| {
            let mut publish = Box::pin(bus.publish_async(A(n)));
            assert!(try_finish(publish.as_mut()).is_none());
            publish
        };
        let mut waiting: Vec<_> = (2..30).map(wait).collect();
        waiting.reverse();
        stall.go.open();
        eventually("all are in", || {
            waiting.retain_mut(|publish| try_finish(publish.as_mut()).is_none());
            waiting.is_empty()
        });
        settle(&bus);
        // Two neighbours may have been given room together.
        let seen = stall.seen.get();
        assert!(seen.len() == 30 && seen.iter().zip(0..).all(|(n, place)| n.abs_diff(place) <= 2), "{seen:?}");
    }
}

const STEPS: u64 = 5000;

/// Checks that a loop of `step`, which never has to wait, yields on tokio and on a plain executor.
#[track_caller]
fn assert_yields(mut step: impl AsyncFnMut()) {
    let mut longest_run = async || {
        let (run, mut longest) = (Cell::new(0), 0);
        let mut steps = pin!(async {
            for _ in 0..STEPS {
                step().await;
                run.set(run.get() + 1);
            }
        });
        let measured = poll_fn(|cx| {
            let polled = steps.as_mut().poll(cx);
            longest = run.take().max(longest);
            polled
        });
        measured.await;
        longest
    };
    let runs = [
        futures_lite::future::block_on(longest_run()),
        one_thread().block_on(longest_run()),
    ];
    assert!(
        runs.iter().all(|&run| run <= 1024),
        "{runs:?} steps with no yield"
    );
}

fn roomy() -> EventBus {
    EventBus::builder().capacity(1 << 14).build().unwrap()
}

#[test]
fn a_loop_of_recv_async_yields() {
    within_deadline(|| {
        let bus = roomy();
        let receiver = bus.receiver::<A>();
        publish_all(&bus, 0..2 * STEPS);
        assert_yields(async || drop(receiver.recv_async().await.unwrap()));
    });
}

#[test]
fn a_loop_over_a_stream_yields() {
    within_deadline(|| {
        let bus = roomy();
        let mut stream = bus.receiver::<A>().into_stream();
        publish_all(&bus, 0..2 * STEPS);
        assert_yields(async || drop(stream.next().await.unwrap()));
    });
}

#[test]
fn a_loop_of_publish_async_yields() {
    within_deadline(|| {
        let bus = roomy();
        let (weak, publisher) = (bus.downgrade(), bus.publisher());
        let (_inline, _queued) = (bus.subscribe::<A>(|_| {}), bus.receiver::<B>());
        assert_yields(async || bus.publish_async(A(0)).await.unwrap());
        assert_yields(async || weak.publish_async(B(0)).await.unwrap());
        assert_yields(async || publisher.publish_async(C(0)).await.unwrap());
    });
}

#[test]
fn a_loop_of_a_topics_publish_async_yields() {
    within_deadline(|| {
        let broker = Broker::in_memory();
        let topic = broker.topic::<A>("numbers").create().unwrap();
        assert_yields(async || _ = topic.publish_async(A(0)).await.unwrap());
    });
}

#[test]
fn a_publish_that_is_no_longer_polled_does_not_hold_up_an_empty_queue() {
    within_deadline(|| {
        let bus = EventBus::new();
        let receiver = bus.on::<A>().capacity(1).receiver().unwrap();
        publish_all(&bus, [0]);
        let mut neglected = pin!(bus.publish_async(A(1)));
        assert!(try_finish(neglected.as_mut()).is_none());
        assert_eq!(receiver.try_recv().unwrap().0, 0);
        block_on(bus.publish_async(A(2))).unwrap();
        assert!(try_finish(neglected.as_mut()).is_none(), "it is full again");
        assert_eq!(receiver.try_recv().unwrap().0, 2);
        block_on(neglected).unwrap();
        assert_eq!(receiver.try_recv().unwrap().0, 1);
    });
}

#[test]
fn a_publish_to_two_queues_gets_through_while_others_flood_each() {
    within_deadline(|| {
        let bus = EventBus::builder().capacity(2).build().unwrap();
        let (left, right) = (bus.receiver::<dyn Left>(), bus.receiver::<dyn Right>());
        let flood = |to_left| {
            let bus = &bus;
            Box::pin(async move {
                loop {
                    match to_left {
                        true => bus.publish_async(ToLeft).await.unwrap(),
                        false => bus.publish_async(ToRight).await.unwrap(),
                    }
                }
            })
        };
        let mut floods = [true, false]
            .repeat(4)
            .into_iter()
            .map(flood)
            .collect::<Vec<_>>();
        let mut to_both = pin!(bus.publish_async(ToBoth));
        let gets_through = (0..100).any(|_| {
            floods
                .iter_mut()
                .for_each(|flood| _ = try_finish(flood.as_mut()));
            let published = try_finish(to_both.as_mut());
            let _room = (left.try_recv(), right.try_recv());
            published.is_some_and(|published| published.is_ok())
        });
        assert!(gets_through);
    });
}

trait Left: Event {}
trait Right: Event {}

macro_rules! event_of {
    ($name:ident: $($family:ident),+) => {
        struct $name;
        $(impl $family for $name {})+
        impl Event for $name {
            fn supertypes(types: &mut Supertypes<Self>) {
                $(types.add::<dyn $family>(|event| event);)+
            }
        }
    };
}

event_of!(ToLeft: Left);
event_of!(ToRight: Right);
event_of!(ToBoth: Left, Right);

/// A receiver with room for one event, which it holds, and a publish that waits for it.
fn full_with_a_waiting_future(bus: &EventBus) -> (Receiver<A>, Pin<Box<impl Future>>) {
    let receiver = bus.on::<A>().capacity(1).receiver().unwrap();
    publish_all(bus, [0]);
    let mut waiting = Box::pin(bus.publish_async(A(1)));
    assert!(try_finish(waiting.as_mut()).is_none());
    (receiver, waiting)
}

#[test]
fn a_publish_that_never_waits_takes_back_the_place_of_a_future_that_nobody_polls() {
    let bus = EventBus::new();
    let (receiver, _set_aside) = full_with_a_waiting_future(&bus);
    receiver.recv().unwrap();
    eventually("there is room", || bus.try_publish(A(2)).is_ok());
    assert_eq!(receiver.recv().unwrap().0, 2);
}

#[test]
fn a_place_is_kept_for_a_second_from_when_it_was_granted() {
    within_deadline(|| {
        let bus = EventBus::new();
        let (receiver, _set_aside) = full_with_a_waiting_future(&bus);
        let mut later = pin!(bus.publish_async(A(2)));
        assert!(try_finish(later.as_mut()).is_none());
        // This uses up some of the second that `later` waits for before it looks.
        bus.publish_timeout(A(3), Duration::from_millis(300))
            .unwrap_err();
        let granted = Instant::now();
        receiver.recv().unwrap();
        block_on(later).unwrap();
        assert!(granted.elapsed() >= Duration::from_secs(1));
    });
}

#[test]
fn a_future_that_goes_ahead_of_a_waiter_and_is_set_aside_does_not_hold_it_for_ever() {
    struct To(u8);
    impl Event for To {
        fn key(&self) -> Option<Key<'_>> {
            Some(self.0.into())
        }
    }
    within_deadline(|| {
        let bus = EventBus::new();
        let one = bus.on::<To>().key(1u8).capacity(1).receiver().unwrap();
        let all = bus.on::<To>().capacity(1).receiver().unwrap();
        bus.publish(To(1)).unwrap();
        let mut older = pin!(bus.publish_async(To(1)));
        assert!(try_finish(older.as_mut()).is_none());
        // A task, so that it is polled again only when it is woken.
        let (runtime, publisher) = (one_thread(), bus.publisher());
        let younger = runtime.spawn(async move { publisher.publish_async(To(2)).await.is_ok() });
        runtime.block_on(async {
            for _ in 0..3 {
                tokio::task::yield_now().await;
            }
        });
        // The older one moves on to the second queue, and is granted its place.
        one.recv().unwrap();
        assert!(try_finish(older.as_mut()).is_none());
        all.recv().unwrap();
        assert!(runtime.block_on(younger).unwrap());
    });
}
