//! Publishers that wait for a full topic, and a flush among many topics.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Wake, Waker};

use futures_lite::future::{block_on, poll_fn};
use typebus::{Reader, Topic, WhenFull};

use crate::suite::*;
use crate::support::{LONG, Seen, eventually};

/// A topic with room for one record, which it holds, and its reader.
fn full(fx: &Fixture) -> (Topic<Order>, Reader<Order>) {
    let orders = fx.builder("orders").retain_until_read(1, WhenFull::Block);
    let orders = orders.create().unwrap();
    let reader = earliest(&orders).reader().unwrap();
    publish(&orders, [u64::MAX]);
    (orders, reader)
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// Polls a publish to a full topic until it waits for room. The flag is its waker.
fn park(mut publish: Pin<&mut impl Future>) -> Arc<Flag> {
    let flag = Arc::<Flag>::default();
    let waker = Waker::from(flag.clone());
    let mut cx = Context::from_waker(&waker);
    // The first polls may yield, or append on the blocking pool, whose one thread works in order.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(1).build().unwrap();
    let _inside = runtime.enter();
    loop {
        assert!(publish.as_mut().poll(&mut cx).is_pending());
        block_on(runtime.spawn_blocking(|| ())).unwrap();
        if !flag.0.swap(false, SeqCst) {
            return flag;
        }
    }
}

#[test]
fn equal_publishers_share_a_full_topic_equally() {
    run(|fx| {
        let (orders, mut reader) = full(fx);
        // The reader shares their thread. One that outran them would leave nobody waiting in line.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.build().unwrap();
        for id in 0..3 {
            let orders = orders.clone();
            runtime.spawn(async move { while orders.publish_async(order(id)).await.is_ok() {} });
        }
        let mut next = || runtime.block_on(reader.poll_async(1, LONG)).unwrap()[0].id;
        // Until each of them has begun.
        let mut begun = std::collections::HashSet::new();
        while begun.len() < 4 {
            begun.insert(next());
        }
        let ids = Vec::from_iter((0..90).map(|_| next()));
        for id in 0..3 {
            let share = ids.iter().filter(|&&seen| seen == id).count();
            assert!((25..=35).contains(&share), "{id} got {share} of {ids:?}");
        }
    });
}

#[test]
fn waiting_publishers_are_served_in_order_and_each_is_polled_a_few_times() {
    run(|fx| {
        const PUBLISHERS: usize = 200;
        let (orders, mut reader) = full(fx);
        let mut first = Box::pin({
            let orders = orders.clone();
            async move { orders.publish_async(order(0)).await.unwrap() }
        });
        park(first.as_mut());
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        let (runtime, polls) = (runtime.unwrap(), Arc::new(AtomicUsize::new(0)));
        let mut tasks = vec![runtime.spawn(first)];
        for id in 1..PUBLISHERS as u64 {
            let (orders, polls) = (orders.clone(), polls.clone());
            let mut publish = Box::pin(async move { orders.publish_async(order(id)).await });
            // Twice, since a call may yield before it takes its place.
            for _ in 0..2 {
                let mut cx = Context::from_waker(Waker::noop());
                assert!(publish.as_mut().poll(&mut cx).is_pending());
            }
            tasks.push(runtime.spawn(poll_fn(move |cx| {
                polls.fetch_add(1, SeqCst);
                publish.as_mut().poll(cx).map(Result::unwrap)
            })));
        }
        let reading = std::thread::spawn(move || ids(&take(&mut reader, PUBLISHERS + 1)));
        for task in tasks {
            runtime.block_on(task).unwrap();
        }
        assert_eq!(reading.join().unwrap()[1..], list(0..PUBLISHERS as u64));
        assert!(polls.load(SeqCst) < 10 * PUBLISHERS, "{polls:?} polls");
    });
}

#[test]
fn a_publisher_that_is_never_polled_again_holds_up_no_other() {
    run(|fx| {
        let (orders, mut reader) = full(fx);
        let mut set_aside = pin!(orders.publish_async(order(1)));
        park(set_aside.as_mut());
        take(&mut reader, 1);
        orders.publish_timeout(order(2), LONG).unwrap();
        assert_eq!(ids(&take(&mut reader, 1)), [2]);
        block_on(set_aside).unwrap();
    });
}

#[test]
fn a_publish_that_gives_up_leaves_no_waker_behind() {
    run(|fx| {
        let (orders, _reader) = full(fx);
        let mut stays = pin!(orders.publish_async(order(0)));
        park(stays.as_mut());
        for id in 1..4 {
            let flag = park(pin!(orders.publish_async(order(id))));
            eventually("the waker is dropped", || Arc::strong_count(&flag) == 1);
        }
    });
}

#[test]
fn idle_topics_add_no_rounds_to_a_flush_under_load() {
    run(|fx| {
        const IDLE: usize = 60;
        for index in 0..IDLE {
            fx.builder(&format!("idle.{index}")).create().unwrap();
        }
        let (orders, copies) = (fx.orders(1), fx.builder("copies").create().unwrap());
        // Each call has another thread publish the next order, so the load never ends.
        let (seen, going) = (Seen::new(), Arc::new(AtomicBool::new(true)));
        let (noted, next, goes_on) = (note(&seen), orders.clone(), going.clone());
        let _sub = orders.subscribe(move |record| {
            noted(record);
            publish(&copies, [record.id]);
            // Slower than a round, so that each round of the flush costs one record.
            std::thread::sleep(BRIEF);
            if goes_on.load(SeqCst) {
                std::thread::scope(|scope| _ = scope.spawn(|| publish(&next, [record.id + 1])));
            }
        });
        publish(&orders, [0]);
        fx.flush();
        let handled = seen.get().len();
        going.store(false, SeqCst);
        assert!(handled < IDLE / 2, "it waited for {handled} records");
    });
}

#[test]
fn a_dropped_async_batch_keeps_what_was_not_published() {
    run(|fx| {
        let (orders, mut reader) = full(fx);
        take(&mut reader, 1);
        let mut batch = (0..4).map(order).collect();
        park(pin!(orders.publish_batch_async(&mut batch)));
        assert_eq!(batch, [order(1), order(2), order(3)]);
        assert_eq!(ids(&take(&mut reader, 1)), [0]);
    });
}
