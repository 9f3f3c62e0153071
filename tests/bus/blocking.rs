//! The bus never blocks the thread that would have made room.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_lite::StreamExt;
use typebus::dispatch::{Inline, Manual, Pool, Tokio};
use typebus::{Broker, Event, EventBus, Receiver, WhenFull};

use crate::rig::*;
use crate::support::{LONG, Latch, Seen, within_deadline};
use crate::tasks::{on_each_runtime, one_thread, workers};

/// About twice the default capacity.
const FLOOD: u64 = 2000;

fn flood() -> Vec<u64> {
    (0..FLOOD).collect()
}

/// Subscribes a handler that publishes a `B` for each `A`.
fn echo(bus: &EventBus) {
    let echoes = bus.publisher();
    bus.subscribe::<A>(move |a| Ok(echoes.publish(B(a.0))?))
        .detach();
}

async fn read(receiver: Receiver<B>, count: u64) -> Vec<u64> {
    let mut numbers = Vec::new();
    for _ in 0..count {
        numbers.push(receiver.recv_async().await.unwrap().0);
    }
    numbers
}

async fn publish_flood(bus: &EventBus) {
    for n in 0..FLOOD {
        bus.publish_async(A(n)).await.unwrap();
    }
}

#[test]
fn an_inline_handler_under_publish_async_floods_a_receiver_that_a_task_reads() {
    within_deadline(|| {
        on_each_runtime(|| async {
            let bus = EventBus::new();
            echo(&bus);
            let reader = tokio::spawn(read(bus.receiver(), FLOOD));
            publish_flood(&bus).await;
            assert_eq!(reader.await.unwrap(), flood());
        });
    });
}

#[test]
fn an_inline_handler_under_publish_async_floods_a_stream_in_the_same_task() {
    within_deadline(|| {
        let bus = EventBus::new();
        echo(&bus);
        let stream = bus.receiver::<B>().into_stream();
        let reader = stream.take(FLOOD as usize).map(|b| b.0).collect::<Vec<_>>();
        let both = futures_lite::future::zip(reader, publish_flood(&bus));
        assert_eq!(futures_lite::future::block_on(both).0, flood());
    });
}

#[test]
fn a_task_publishes_a_flood_into_the_receiver_that_it_reads() {
    within_deadline(|| {
        on_each_runtime(async || {
            let bus = EventBus::new();
            let receiver = bus.receiver::<A>();
            publish_all(&bus, [0]);
            receiver.recv_async().await.unwrap();
            publish_flood(&bus).await;
            assert!(receiver.try_iter().map(|a| a.0).eq(flood()));
        });
    });
}

#[test]
fn handlers_on_every_thread_of_a_runtime_flood_a_receiver_that_its_task_reads() {
    within_deadline(|| {
        for threads in [1, 2] {
            let runtime = workers(threads);
            let dispatcher = Tokio::new(runtime.handle().clone());
            let bus = EventBus::builder().dispatcher(dispatcher).build().unwrap();
            let receiver = bus.on::<B>().capacity(8).receiver().unwrap();
            let reader = runtime.spawn(read(receiver, 2 * FLOOD));
            echo(&bus);
            echo(&bus);
            publish_all(&bus, 0..FLOOD);
            let total: u64 = runtime.block_on(reader).unwrap().iter().sum();
            assert_eq!(total, FLOOD * (FLOOD - 1));
            assert_eq!(settle(&bus).failed, 0);
        }
    });
}

#[test]
fn a_pumped_handler_floods_a_receiver_that_has_never_been_read() {
    within_deadline(|| {
        for count in [1025, 5000] {
            let manual = Manual::new();
            let bus = EventBus::builder().dispatcher(manual.clone());
            let bus = bus.build().unwrap();
            let (receiver, effects) = (bus.receiver::<B>(), bus.publisher());
            let _burst = bus.subscribe::<A>(move |a| {
                (0..a.0).for_each(|n| effects.publish(B(n)).unwrap());
            });
            publish_all(&bus, [count]);
            manual.pump(usize::MAX);
            assert!(receiver.try_iter().map(|b| b.0).eq(0..count));
        }
    });
}

#[test]
fn a_pumps_thread_floods_a_receiver_between_two_frames() {
    within_deadline(|| {
        let manual = Manual::new();
        let bus = EventBus::builder().dispatcher(manual.clone());
        let bus = bus.build().unwrap();
        let (_pumped, receiver) = (bus.subscribe::<B>(|_| {}), bus.receiver::<A>());
        manual.pump(1);
        publish_all(&bus, 0..FLOOD);
        assert!(receiver.try_iter().map(|a| a.0).eq(0..FLOOD));
    });
}

async fn flood_an_async_handler_with_plain_publishes() {
    let (bus, seen) = (EventBus::new(), Seen::new());
    let _handler = bus.subscribe_async::<A>(cloned!(seen => move |a: Arc<A>| {
        seen.push(a.0);
        async {}
    }));
    publish_all(&bus, 0..FLOOD);
    bus.flush_async(LONG).await.unwrap();
    assert_eq!(seen.get(), flood());
}

#[test]
fn an_unconstrained_task_floods_an_async_handler() {
    within_deadline(|| {
        on_each_runtime(|| {
            tokio::task::unconstrained(flood_an_async_handler_with_plain_publishes())
        });
    });
}

#[test]
fn the_main_future_and_a_local_task_flood_an_async_handler() {
    within_deadline(|| {
        let flood = flood_an_async_handler_with_plain_publishes;
        one_thread().block_on(flood());
        one_thread().block_on(tokio::task::unconstrained(flood()));
        let local = async { tokio::task::spawn_local(flood()).await.unwrap() };
        tokio::task::LocalSet::new().block_on(&one_thread(), local);
    });
}

#[test]
fn spawn_blocking_still_waits_for_room_and_may_flush() {
    within_deadline(|| {
        on_each_runtime(|| async {
            let bus = EventBus::builder().capacity(4).headroom(0).build().unwrap();
            let _handler = bus.subscribe_async::<A>(|_| tokio::task::yield_now());
            let blocking = tokio::task::spawn_blocking(cloned!(bus => move || {
                publish_all(&bus, 0..FLOOD);
                settle(&bus).delivered
            }));
            assert_eq!(blocking.await.unwrap(), FLOOD);
        });
    });
}

#[test]
fn a_runtime_whose_task_owns_the_last_handle_is_dropped_at_once() {
    within_deadline(|| {
        // The runtime drops its tasks in an order that varies with their ids.
        for round in 0..16 {
            let (runtime, entered) = (workers(1 + round % 2), Latch::new());
            (0..round).for_each(|_| drop(runtime.spawn(async {})));
            runtime.spawn(cloned!(entered => async move {
                let bus = EventBus::builder().shutdown_timeout(LONG).build().unwrap();
                let handler = bus.subscribe_async::<A>(move |_| {
                    entered.open();
                    std::future::pending::<()>()
                });
                handler.detach();
                bus.publish_async(A(0)).await.unwrap();
                std::future::pending::<()>().await;
            }));
            entered.wait();
            let start = Instant::now();
            drop(runtime);
            assert!(start.elapsed() < LONG / 2, "it waited for its own task");
        }
    });
}

#[test]
fn forwarders_and_the_consumers_of_their_full_topics_share_a_pool() {
    #[derive(Clone)]
    struct Job(u64);
    impl Event for Job {}

    within_deadline(|| {
        for threads in [2, 1] {
            let (pool, broker) = (Pool::new(threads), Broker::in_memory());
            let bus = EventBus::builder().dispatcher(pool.clone());
            let bus = bus.build().unwrap();
            let seen = ["left", "right"].map(|name| {
                let topic = broker.topic::<Job>(name);
                let topic = topic.retain_until_read(4, WhenFull::Block);
                let (topic, seen) = (topic.create().unwrap(), Seen::new());
                let consumer = topic.consumer().group("g").dispatcher(pool.clone());
                let consumer = consumer.subscribe(cloned!(seen => move |job| seen.push(job.0)));
                consumer.unwrap().detach();
                topic.forward_from(&bus).unwrap().detach();
                seen
            });
            (0..FLOOD).for_each(|n| assert!(bus.publish(Job(n)).is_ok()));
            for seen in seen {
                assert_eq!(seen.wait_for(FLOOD as usize), flood());
            }
            assert_eq!(settle(&bus).failed, 0);
        }
    });
}

suite! {
    all fn publish_async_awaits_the_backoff_of_an_inline_handler(on) {
        for nested in [false, true] {
            let (bus, mended) = (on.bus(), Arc::new(AtomicBool::new(false)));
            let pause = Duration::from_millis(1);
            let retrying = bus.on::<B>().dispatcher(Inline).attempts(200).backoff(pause).max_backoff(pause);
            let _retrying = retrying.subscribe(cloned!(mended => move |_| {
                anyhow::ensure!(mended.load(SeqCst), "the other task has not run");
                Ok(())
            })).unwrap();
            let echoes = bus.publisher();
            let _echo = bus.on::<A>().dispatcher(Inline).subscribe(move |a| Ok(echoes.publish(B(a.0))?)).unwrap();
            one_thread().block_on(async {
                tokio::spawn(async move { mended.store(true, SeqCst) });
                match nested {
                    true => bus.publish_async(A(0)).await.unwrap(),
                    false => bus.publish_async(B(0)).await.unwrap(),
                }
            });
            let stats = settle(&bus);
            assert_eq!((stats.failed, stats.delivered), (0, 1 + u64::from(nested)));
        }
    }
}
