//! What is particular to one dispatcher.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use std::{io, thread};

use typebus::dispatch::{Dispatcher, Layout, Manual, Pool, Ring, WaitStrategy, Worker};
use typebus::{EventBus, SubscribeError, WaitError};

use crate::rig::*;
use crate::support::{LONG, Latch, Seen, eventually, within_deadline};

fn on(dispatcher: impl Dispatcher) -> EventBus {
    EventBus::builder().dispatcher(dispatcher).build().unwrap()
}

#[test]
fn a_pool_keeps_ten_thousand_subscribers_in_order() {
    let bus = on(Pool::new(2));
    let in_order = || {
        let next = AtomicU64::new(0);
        bus.subscribe::<A>(move |a| assert_eq!(a.0, next.fetch_add(1, SeqCst)))
    };
    let _all: Vec<_> = (0..10_000).map(|_| in_order()).collect();
    publish_all(&bus, 0..50);
    assert_eq!(settle(&bus).delivered, 500_000);
}

#[test]
fn neither_a_backoff_nor_an_endless_backlog_keeps_a_pools_only_thread() {
    within_deadline(|| {
        let (bus, heard) = (on(Pool::new(1)), Latch::new());
        let waiting = bus
            .on::<B>()
            .attempts(2)
            .backoff(LONG)
            .subscribe(|_| anyhow::bail!("later"))
            .unwrap();
        let again = bus.publisher();
        let _busy = bus.subscribe::<C>(cloned!(heard => move |_| {
            if !heard.is_open() {
                again.publish(C(0)).unwrap();
            }
        }));
        let _last = bus.subscribe::<A>(cloned!(heard => move |_| heard.open()));
        assert!(
            bus.publish(B(0)).is_ok() && bus.publish(C(0)).is_ok() && bus.publish(A(0)).is_ok()
        );
        heard.wait();
        assert_eq!(waiting.stats().retried, 0);
        waiting.abort();
    });
}

#[test]
fn a_slow_call_ends_its_turn_on_a_pool_though_its_batch_goes_on() {
    within_deadline(|| {
        let (bus, stall) = (on(Pool::new(1)), Stall::new());
        let (held, queued, seen) = (Latch::new(), Latch::new(), stall.seen.clone());
        let _slow = bus.subscribe::<A>(stall.handler());
        let _next = bus.subscribe::<B>(move |b| seen.push(b.0));
        // It holds the thread, so that the slow subscriber takes its events as one batch.
        let _holder = bus.subscribe::<C>(cloned!(held, queued => move |_| {
            held.open();
            queued.wait();
        }));
        bus.publish(C(0)).unwrap();
        held.wait();
        publish_all(&bus, 0..4);
        bus.publish(B(9)).unwrap();
        queued.open();
        stall.seen.wait_for(1);
        eventually("the call is slow", || {
            bus.subscribers()[0].running_for >= Some(Duration::from_millis(20))
        });
        stall.go.open();
        settle(&bus);
        assert_eq!(stall.seen.get(), [0, 9, 1, 2, 3]);
    });
}

#[test]
fn a_ring_delivers_everything_in_one_order_however_it_waits() {
    for wait in [WaitStrategy::Park, WaitStrategy::Yield, WaitStrategy::Spin] {
        within_deadline(move || {
            let bus = EventBus::builder()
                .dispatcher(Ring::new(wait))
                .capacity(1000)
                .build()
                .unwrap();
            let [(_one, one), (_other, other)] = [record(&bus), record(&bus)];
            thread::scope(|s| {
                (0..2).for_each(|half| {
                    drop(s.spawn(
                        cloned!(bus => move || publish_all(&bus, (half..10_000).step_by(2))),
                    ))
                })
            });
            assert_eq!((settle(&bus).delivered, one.get()), (20_000, other.get()));
            assert!(
                one.get()
                    .into_iter()
                    .filter(|n| n % 2 == 0)
                    .eq((0..10_000).step_by(2))
            );
            bus.shutdown(LONG).unwrap();
        });
    }
}

#[test]
fn a_pump_keeps_to_its_budget_and_to_publish_order_and_asks_to_be_woken_once() {
    let wakes = Seen::new();
    let manual = Manual::with_wake(cloned!(wakes => move || wakes.push(())));
    let (bus, seen) = (EventBus::new(), Seen::new());
    let _a = bus
        .on::<A>()
        .dispatcher(manual.clone())
        .subscribe(cloned!(seen => move |a| seen.push(a.0)))
        .unwrap();
    let _b = bus
        .on::<B>()
        .dispatcher(manual.clone())
        .subscribe(cloned!(seen => move |b| seen.push(b.0)))
        .unwrap();
    assert_eq!(manual.pump(9), 0);
    let before = wakes.get().len();
    (0..3)
        .for_each(|n| assert!(bus.publish(A(2 * n)).is_ok() && bus.publish(B(2 * n + 1)).is_ok()));
    assert_eq!((seen.get().len(), wakes.get().len() - before), (0, 1));
    assert_eq!(
        (
            manual.pump(0),
            manual.pump(2),
            manual.pump_for(Duration::ZERO)
        ),
        (0, 2, 1)
    );
    assert_eq!(
        (manual.pump_for(Duration::MAX), manual.pump(usize::MAX)),
        (3, 0)
    );
    assert_eq!(
        (seen.get(), wakes.get().len() - before),
        (vec![0, 1, 2, 3, 4, 5], 4)
    );
}

#[test]
fn the_pumps_thread_never_waits() {
    within_deadline(|| {
        let manual = Manual::new();
        let bus = EventBus::builder()
            .dispatcher(manual.clone())
            .capacity(2)
            .attempts(2)
            .backoff(LONG)
            .build()
            .unwrap();
        let subscription = bus.subscribe::<A>(|a| {
            if a.0 == 99 {
                anyhow::bail!("later")
            } else {
                Ok(())
            }
        });
        publish_all(&bus, 0..100);
        assert_eq!(
            (bus.flush(LONG), manual.next_retry()),
            (Err(WaitError::WouldDeadlock), None)
        );
        assert_eq!(
            (manual.pump(usize::MAX), manual.next_retry().is_some()),
            (100, true)
        );
        subscription.abort();
        manual.pump(1);
        assert_eq!((bus.stats().delivered, bus.stats().dropped), (99, 1));
    });
}

#[test]
fn a_worker_that_cannot_start_fails_the_subscription_and_leaves_nothing_behind() {
    struct OutOfThreads(Layout, AtomicU64);
    impl Dispatcher for OutOfThreads {
        fn layout(&self) -> Layout {
            self.0
        }

        fn start(&self, worker: Worker) -> io::Result<()> {
            match self.1.fetch_sub(1, SeqCst) {
                0 => Err(io::Error::other("no threads")),
                _ => worker.spawn(thread::Builder::new()),
            }
        }
    }
    for (layout, threads) in [(Layout::per_handler(), 0), (Layout::sharded(4), 2)] {
        let (bus, held) = (on(OutOfThreads(layout, threads.into())), Arc::new(()));
        let refused = bus.on::<A>().subscribe(cloned!(held => move |_| _ = &held));
        assert!(matches!(refused, Err(SubscribeError::Spawn(_))));
        assert_eq!((Arc::strong_count(&held), bus.subscribers().len()), (1, 0));
        let (_second_try, seen) = record(&bus);
        publish_all(&bus, [1]);
        bus.shutdown(LONG).unwrap();
        assert_eq!(seen.get(), [1]);
    }
}

#[test]
fn a_pump_that_has_stopped_leaks_nothing_and_its_backlog_is_counted() {
    for pumped in [5, 2] {
        let (hook_freed, handler_freed) = (Latch::new(), Latch::new());
        let (in_hook, in_handler) = (
            OnDrop::opening(&hook_freed),
            OnDrop::opening(&handler_freed),
        );
        let manual = Manual::with_wake(move || _ = &in_hook);
        let bus = on(manual.clone());
        let weak = bus.downgrade();
        bus.subscribe::<A>(move |_| _ = (&in_handler, &weak))
            .detach();
        publish_all(&bus, 0..5);
        manual.pump(pumped);
        assert_eq!(
            bus.shutdown(Duration::from_millis(5)),
            Err(WaitError::WouldDeadlock)
        );
        handler_freed.wait();
        assert_eq!(bus.stats().dropped, 5 - pumped as u64);
        drop((bus, manual));
        hook_freed.wait();
    }
}

#[test]
fn a_subscription_made_while_its_shards_are_being_abandoned_gets_new_ones() {
    struct Hoarding(Arc<std::sync::Mutex<Vec<Worker>>>);
    impl Dispatcher for Hoarding {
        fn layout(&self) -> Layout {
            Layout::sharded(1)
        }

        fn start(&self, worker: Worker) -> io::Result<()> {
            self.0.lock().unwrap().push(worker);
            Ok(())
        }
    }
    within_deadline(|| {
        let workers = Arc::new(std::sync::Mutex::new(Vec::new()));
        let bus = on(Hoarding(workers.clone()));
        let weak = bus.downgrade();
        let resubscribing = OnDrop::new(move || weak.subscribe::<A>(|_| {}).detach());
        let _both = [
            bus.subscribe::<B>(move |_| _ = &resubscribing),
            bus.subscribe::<C>(|_| {}),
        ];
        let abandoned = workers.lock().unwrap().pop();
        drop(abandoned);
        workers
            .lock()
            .unwrap()
            .pop()
            .unwrap()
            .spawn(thread::Builder::new())
            .unwrap();
        publish_all(&bus, [1]);
        assert_eq!(settle(&bus).delivered, 1);
    });
}

#[test]
fn a_pool_of_no_threads_is_refused_when_the_bus_is_built() {
    assert_eq!(
        EventBus::builder()
            .dispatcher(Pool::new(0))
            .build()
            .unwrap_err()
            .key(),
        "workers"
    );
}
