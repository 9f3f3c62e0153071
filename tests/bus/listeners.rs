//! A `Listener` is an async handler with `&mut self`; and `join_async`.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;
use typebus::{EventBus, Listener, SubscribeError, WaitError};

use crate::rig::*;
use crate::support::{LONG, Seen, within_deadline};
use crate::tasks::{entered, on_each_runtime, workers};

/// Numbers its calls, and reports them when it is dropped. It is `Send`, and not `Sync`.
struct Counter {
    calls: Cell<u64>,
    handled: Vec<(u64, u64)>,
    report: Seen<Vec<(u64, u64)>>,
}

const ERRS: u64 = 1000;
const PANICS: u64 = 1001;
const HANGS: u64 = 1002;

impl Counter {
    fn reporting(report: &Seen<Vec<(u64, u64)>>) -> Self {
        Self {
            calls: Cell::new(0),
            handled: Vec::new(),
            report: report.clone(),
        }
    }
}

impl Listener<Keyed> for Counter {
    async fn handle(&mut self, event: Arc<Keyed>) -> anyhow::Result<()> {
        let call = self.calls.get();
        tokio::task::yield_now().await;
        self.calls.set(call + 1);
        match event.1 {
            ERRS => anyhow::bail!("an error"),
            PANICS => panic!("a panic"),
            HANGS => std::future::pending().await,
            value => self.handled.push((call, value)),
        }
        Ok(())
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.report.push(std::mem::take(&mut self.handled));
    }
}

suite! {
    all fn a_listener_takes_one_call_at_a_time_and_is_dropped_at_its_end(on) {
        let (runtime, bus, report) = (workers(2), on.bus(), Seen::new());
        let listener = entered(&runtime, || bus.on::<Keyed>().subscribe_listener(Counter::reporting(&report))).unwrap();
        (0..200).for_each(|n| bus.publish(Keyed(n, n)).unwrap());
        block_on(listener.join_async(LONG)).unwrap();
        let (calls, mut values): (Vec<_>, Vec<_>) = report.get().concat().into_iter().unzip();
        if on.is_sharded() {
            values.sort();
        }
        assert!(calls.into_iter().eq(0..200) && values.into_iter().eq(0..200));
    }

    all fn a_listener_keeps_its_state_through_an_error_a_panic_and_a_timeout(on) {
        let (runtime, bus, report) = (workers(1), on.bus(), Seen::new());
        let options = bus.on::<Keyed>().key(0).attempts(2).timeout(Duration::from_millis(300));
        let _listener = entered(&runtime, || options.subscribe_listener(Counter::reporting(&report))).unwrap();
        [1, ERRS, PANICS, HANGS, 2].into_iter().for_each(|value| bus.publish(Keyed(0, value)).unwrap());
        bus.shutdown(LONG).unwrap();
        assert_eq!((bus.stats().failed, report.get()), (3, vec![vec![(0, 1), (7, 2)]]));
    }

    queued fn join_async_times_out_on_a_stuck_handler_and_then_sees_it_finish(on) {
        let (bus, stall) = (on.bus(), Stall::new());
        let stalled = bus.subscribe::<A>(stall.handler());
        stall.begin(&bus);
        publish_all(&bus, [1]);
        assert!(matches!(block_on(stalled.join_async(Duration::from_millis(2))), Err(WaitError::Timeout { .. })));
        publish_all(&bus, [2]);
        stall.go.open();
        block_on(stalled.join_async(LONG)).unwrap();
        assert_eq!(stall.seen.get(), [0, 1]);
    }
}

#[test]
fn join_async_lets_the_handler_run_on_the_same_runtime() {
    within_deadline(|| {
        on_each_runtime(|| async {
            let (bus, report) = (EventBus::new(), Seen::new());
            let listener = bus
                .on::<Keyed>()
                .subscribe_listener(Counter::reporting(&report));
            bus.publish_async(Keyed(0, 5)).await.unwrap();
            listener.unwrap().join_async(LONG).await.unwrap();
            assert_eq!(report.get(), [[(0, 5)]]);
        });
    });
}

#[test]
fn a_listener_needs_a_runtime_and_refuses_concurrency_by_name() {
    let (runtime, bus) = (workers(1), EventBus::new());
    let listener = || Counter::reporting(&Seen::new());
    let outside = bus.on::<Keyed>().subscribe_listener(listener());
    assert!(matches!(outside, Err(SubscribeError::NoRuntime)));
    let concurrent = entered(&runtime, || {
        bus.on::<Keyed>()
            .concurrency(2)
            .subscribe_listener(listener())
    });
    let refusal = concurrent.unwrap_err().to_string();
    assert!(refusal.contains("concurrency"), "{refusal}");
}
