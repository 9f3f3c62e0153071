//! Async handlers, and the calls that wait without a thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_lite::future;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{Barrier, Semaphore};
use typebus::dispatch::Tokio;
use typebus::{EventBus, PublishErrorKind, SubscribeError, WaitError};

use crate::rig::*;
use crate::routing::{Declared, Numbered};
use crate::support::{LONG, Seen, within_deadline};

fn on_both_runtimes<F: Future<Output = ()> + 'static>(test: fn() -> F) {
    for mut runtime in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        within_deadline(move || runtime.build().unwrap().block_on(test()));
    }
}

suite! {
    queued fn publish_async_waits_without_a_runtime_and_is_cancel_safe(on) {
        let (bus, stall) = (on.builder().capacity(1).build().unwrap(), Stall::new());
        let _subscription = bus.subscribe::<A>(stall.handler());
        stall.begin(&bus);
        future::block_on(async {
            bus.publish_async(A(1)).await.unwrap();
            assert!(future::poll_once(bus.publish_async(A(99))).await.is_none());
            assert_eq!(bus.flush_async(Duration::from_millis(5)).await, Err(WaitError::Timeout { left: 2 }));
            stall.go.open();
            bus.publisher().publish_async(A(2)).await.unwrap();
            bus.shutdown_async(LONG).await.unwrap();
            assert_eq!(bus.publish_async(A(3)).await.unwrap_err().kind(), PublishErrorKind::Closed);
        });
        assert_eq!(stall.seen.get(), [0, 1, 2]);
    }

    all fn async_handlers_keep_order_retries_dead_letters_and_flush(on) {
        let runtime = Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            let (bus, seen, followed) = (on.builder().capacity(4).attempts(2).build().unwrap(), Seen::new(), Seen::new());
            let weak = bus.downgrade();
            let subscription = bus.subscribe_async::<A>(cloned!(seen => move |a| cloned!(seen, weak => async move {
                tokio::task::yield_now().await;
                seen.push(a.0);
                anyhow::ensure!(a.0 != 1, "never");
                weak.publish_async(B(a.0)).await?;
                Ok(())
            })));
            let _next = bus.subscribe::<B>(cloned!(followed => move |b| followed.push(b.0)));
            for n in 0..20 {
                bus.publish_async(A(n)).await.unwrap();
            }
            bus.flush_async(LONG).await.unwrap();
            assert_eq!((&seen.get()[..5], followed.get().len()), (&[0, 1, 1, 2, 3][..], 19));
            assert_eq!(subscription.dead_letters()[0].attempts(), 2);
            bus.shutdown_async(LONG).await.unwrap();
        });
    }
}

#[test]
fn a_timeout_or_a_panic_fails_the_attempt() {
    on_both_runtimes(|| async {
        let bus = EventBus::new();
        let on = bus
            .on::<dyn Numbered>()
            .timeout(Duration::from_millis(5))
            .attempts(2);
        let _subscription = on.subscribe_async(|e| async move {
            match e.number() {
                0 => future::pending().await,
                1 => std::panic::resume_unwind(Box::new("one")),
                _ => {}
            }
        });
        (0..3).for_each(|n| bus.publish(Declared(n)).unwrap());
        bus.flush_async(LONG).await.unwrap();
        let errors = Vec::from_iter(
            bus.dead_letters()
                .drain()
                .iter()
                .map(|letter| letter.error().to_string()),
        );
        assert_eq!(
            (errors, bus.stats().delivered),
            (
                vec!["timed out after 5ms".into(), "panicked: one".into()],
                1
            )
        );
    });
}

#[test]
fn concurrency_runs_that_many_keys_at_once_each_in_order() {
    on_both_runtimes(|| async {
        let (bus, seen, all_running) = (EventBus::new(), Seen::new(), Arc::new(Barrier::new(4)));
        let (started, running) = (Arc::new(AtomicUsize::new(0)), Arc::new(Semaphore::new(4)));
        let handler = cloned!(seen => move |e: Arc<Keyed>| cloned!(seen, all_running, started, running => async move {
            let _one_of_four = running.try_acquire().unwrap();
            if started.fetch_add(1, SeqCst) < 4 {
                all_running.wait().await;
            }
            seen.push((e.0, e.1));
        }));
        let _subscription = bus
            .on::<Keyed>()
            .concurrency(4)
            .subscribe_async(handler)
            .unwrap();
        (0..10).for_each(|n| (0..32).for_each(|key| bus.publish(Keyed(key, n)).unwrap()));
        bus.flush_async(LONG).await.unwrap();
        assert!((0..32).all(|key| {
            seen.get()
                .iter()
                .filter(|e| e.0 == key)
                .map(|e| e.1)
                .eq(0..10)
        }));
    });
}

#[test]
fn an_async_handler_that_fills_its_own_queue_does_not_wait_for_itself() {
    on_both_runtimes(|| async {
        let bus = EventBus::builder().capacity(1).build().unwrap();
        let _subscription =
            bus.subscribe_async::<A>(cloned!(bus => move |a| cloned!(bus => async move {
                for n in (1..10).filter(|_| a.0 == 0) {
                    bus.publish_async(A(n)).await.unwrap();
                }
                assert_eq!(bus.flush_async(LONG).await, Err(WaitError::WouldDeadlock));
            })));
        bus.publish(A(0)).unwrap();
        bus.flush_async(LONG).await.unwrap();
        assert_eq!(bus.stats().delivered, 10);
    });
}

#[test]
fn a_task_never_blocks_its_runtime_but_a_blocking_thread_may_wait() {
    on_both_runtimes(|| async {
        let bus = EventBus::builder()
            .dispatcher(Tokio::new(Handle::current()))
            .capacity(1)
            .build()
            .unwrap();
        let (_subscription, seen) = record(&bus);
        let in_task = tokio::spawn(cloned!(bus => async move {
            publish_all(&bus, 0..100);
            bus.flush(LONG)
        }));
        assert_eq!(in_task.await.unwrap(), Err(WaitError::WouldDeadlock));
        assert_eq!(
            tokio::task::spawn_blocking(cloned!(bus => move || bus.flush(LONG)))
                .await
                .unwrap(),
            Ok(())
        );
        assert_eq!(seen.get(), Vec::from_iter(0..100));
    });
}

#[test]
fn the_deadline_of_a_shutdown_drops_a_pending_future() {
    on_both_runtimes(|| async {
        let bus = EventBus::new();
        let _subscription = bus.subscribe_async::<A>(|_| future::pending::<()>());
        publish_all(&bus, 0..3);
        assert_eq!(
            bus.shutdown_async(Duration::from_millis(10)).await,
            Err(WaitError::Timeout { left: 3 })
        );
        bus.shutdown_async(LONG).await.unwrap();
        assert_eq!(bus.stats().dropped, 3);
    });
}

#[test]
fn a_runtime_that_ends_first_ends_its_subscriptions_and_their_backlog_is_counted() {
    let (bus, runtime) = (
        EventBus::new(),
        Builder::new_current_thread().build().unwrap(),
    );
    let never = |_| future::pending::<()>();
    assert!(matches!(
        bus.on::<A>().subscribe_async(never),
        Err(SubscribeError::NoRuntime)
    ));
    let on = || {
        bus.on::<A>()
            .dispatcher(Tokio::new(runtime.handle().clone()))
    };
    let _all = [
        on().subscribe_async(never).unwrap(),
        on().concurrency(2).subscribe_async(never).unwrap(),
    ];
    publish_all(&bus, 0..3);
    runtime.block_on(tokio::task::yield_now());
    publish_all(&bus, [3]);
    drop(runtime);
    publish_all(&bus, [4]);
    assert_eq!((settle(&bus).dropped, bus.stats().dead_events), (8, 1));
}
