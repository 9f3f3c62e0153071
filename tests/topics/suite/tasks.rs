//! The async calls, and `stop`.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use futures_lite::future::{block_on, or, yield_now};
use typebus::{TopicError, WaitError};

use super::*;
use crate::support::{Latch, eventually};

#[test]
fn a_batch_is_published_read_and_committed_with_no_runtime() {
    run(|fx| {
        let orders = fx.orders(1);
        let mut reader = fx.member(&orders, "g").reader().unwrap();
        block_on(async {
            assert!(reader.poll_async(5, BRIEF).await.unwrap().is_empty());
            let mut batch = (0..5).map(order).collect();
            let positions = orders.publish_batch_async(&mut batch).await.unwrap();
            assert_eq!((positions[4], batch.len()), (at(0, 4), 0));
            let mut read = Vec::new();
            while read.len() < 3 {
                read.extend(reader.poll_async(3 - read.len(), LONG).await.unwrap());
            }
            assert_eq!(ids(&read), [0, 1, 2]);
            reader.commit_async().await.unwrap();
        });
        assert_eq!(fx.commits(&orders, "g"), [3]);
    });
}

#[test]
fn a_refused_async_batch_is_handed_back() {
    run(|fx| {
        let (orders, mut batch) = (fx.orders(1), vec![order(1), order(2)]);
        fx.broker.shutdown(LONG).unwrap();
        let refused = block_on(orders.publish_batch_async(&mut batch));
        assert_fails!(refused, TopicError::Closed);
        assert_eq!(batch, [order(1), order(2)]);
    });
}

#[test]
fn dropped_polls_lose_no_record_and_commit_none() {
    run(|fx| {
        let (orders, mut read) = (fx.orders(1), Vec::new());
        let mut reader = fx.member(&orders, "g").reader().unwrap();
        publish(&orders, 0..30);
        while read.len() < 30 {
            let mut cx = Context::from_waker(Waker::noop());
            for _ in 0..3 {
                if let Poll::Ready(records) = pin!(reader.poll_async(2, LONG)).poll(&mut cx) {
                    read.extend(ids(&records.unwrap()));
                }
                std::thread::yield_now();
            }
            block_on(reader.commit_async()).unwrap();
            assert_eq!(fx.commits(&orders, "g"), [read.len() as u64]);
            if read.len() < 30 {
                read.extend(ids(&block_on(reader.poll_async(5, LONG)).unwrap()));
            }
        }
        assert_eq!(read, list(0..30));
    });
}

#[test]
fn a_loop_of_async_calls_lets_other_tasks_run() {
    /// The most steps that are taken between two turns of another future.
    fn longest_run(mut step: impl AsyncFnMut()) -> u32 {
        let (steps, longest, turns) = (Cell::new(0), Cell::new(0), Cell::new(0));
        let looping = async {
            while turns.get() < 3 && longest.get() < 1_000 {
                step().await;
                steps.set(steps.get() + 1);
                longest.set(longest.get().max(steps.get()));
            }
        };
        let other = async {
            loop {
                steps.set(0);
                turns.set(turns.get() + 1);
                yield_now().await;
            }
        };
        block_on(or(looping, other));
        longest.get()
    }
    run(|fx| {
        let orders = fx.orders(1);
        let mut reader = earliest(&orders).reader().unwrap();
        publish(&orders, 0..2_000);
        assert!(longest_run(async || _ = orders.publish_async(order(0)).await.unwrap()) < 500);
        assert!(longest_run(async || _ = reader.poll_async(1, LONG).await.unwrap()) < 500);
    });
}

/// A handler that waits in order 2.
fn stuck_at_2(entered: &Latch, gate: &Latch) -> impl Fn(&Record<Order>) + use<> {
    let (entered, gate) = (entered.clone(), gate.clone());
    move |record| {
        if record.id == 2 {
            entered.open();
            gate.wait();
        }
    }
}

#[test]
fn stop_commits_the_calls_under_way_and_leaves_the_backlog() {
    run(|fx| {
        let (orders, entered, gate) = (fx.orders(1), [Latch::new(), Latch::new()], Latch::new());
        publish(&orders, 0..100);
        let member = fx
            .member(&orders, "g")
            .subscribe(stuck_at_2(&entered[0], &gate));
        let alone = earliest(&orders).subscribe(stuck_at_2(&entered[1], &gate));
        entered.iter().for_each(Latch::wait);

        let mut stop = pin!(fx.broker.stop_async(LONG));
        let mut cx = Context::from_waker(Waker::noop());
        assert!(stop.as_mut().poll(&mut cx).is_pending());
        assert_fails!(orders.publish(order(0)), TopicError::Closed);
        gate.open();
        block_on(stop).unwrap();

        assert_eq!(fx.commits(&orders, "g"), [3]);
        let dropped = [member, alone].map(|sub| sub.unwrap().stats().dropped);
        assert_eq!((dropped, fx.broker.stats().delivered), ([0, 97], 6));
        fx.broker.stop(LONG).unwrap();
    });
}

#[test]
fn stop_does_not_wait_out_a_backoff() {
    run(|fx| {
        let (orders, hour) = (fx.orders(1), Duration::from_secs(3600));
        let (member, tried) = (fx.member(&orders, "g").backoff(hour), Latch::new());
        let fail = tried.clone();
        let _member = member.max_backoff(hour).subscribe(move |_| {
            fail.open();
            anyhow::bail!("not now")
        });
        publish(&orders, [0]);
        tried.wait();
        fx.broker.stop(LONG).unwrap();
        assert_eq!(fx.commits(&orders, "g"), [0]);
    });
}

#[test]
fn stop_keeps_its_deadline_when_a_handler_is_stuck() {
    run(|fx| {
        let (orders, entered, gate) = (fx.orders(1), Latch::new(), Latch::new());
        let _sub = orders.subscribe(stuck_at_2(&entered, &gate)).unwrap();
        publish(&orders, 0..5);
        entered.wait();
        let stopped = fx.broker.stop(fx.brief);
        assert_fails!(stopped, TopicError::Wait(WaitError::Timeout { left: 1 }));
        gate.open();
    });
}

#[test]
fn a_handler_can_stop_its_own_broker() {
    run(|fx| {
        let (orders, results) = (fx.orders(1), Seen::new());
        publish(&orders, 0..5);
        let (broker, noted) = (fx.broker.clone(), results.clone());
        let member = fx.member(&orders, "g");
        let _member = member.subscribe(move |_| noted.push(broker.stop(LONG)));
        let refused = results.wait_for(1).remove(0);
        assert_fails!(refused, TopicError::Wait(WaitError::WouldDeadlock));
        eventually("the commit", || fx.commits(&orders, "g") == [1]);
        fx.broker.stop(LONG).unwrap();
        assert_eq!(results.get().len(), 1);
    });
}
