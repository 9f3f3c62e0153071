//! With `clock = "tokio"`, async handlers' timeouts, backoffs and lingers follow tokio's paused clock.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use typebus::{BusConfig, EventBus};

use crate::rig::*;
use crate::support::{LONG, Seen, within_deadline};

const HOUR: Duration = Duration::from_secs(3600);

/// Publishes two events to what `subscribe` sets up, and returns the hours at which it took note.
fn hours(
    clock: &str,
    on: On,
    subscribe: impl FnOnce(&EventBus, Arc<dyn Fn() + Send + Sync>),
) -> Vec<u64> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let config: BusConfig = toml::from_str(&format!("clock = '{clock}'")).unwrap();
    let bus = EventBus::builder()
        .config(config)
        .dispatcher(on.dispatcher());
    let (bus, seen) = (bus.build().unwrap(), Seen::new());
    runtime.block_on(async {
        let start = Instant::now();
        subscribe(
            &bus,
            Arc::new(cloned!(seen => move || seen.push(start.elapsed().as_secs() / 3600))),
        );
        bus.publish_async(A(0)).await.unwrap();
        bus.publish_async(A(1)).await.unwrap();
        sleep(100 * HOUR).await;
    });
    let hours = seen.get();
    drop(runtime);
    bus.shutdown(LONG).unwrap();
    hours
}

fn failing(bus: &EventBus, note: Arc<dyn Fn() + Send + Sync>) {
    let retrying = bus
        .on::<A>()
        .attempts(3)
        .backoff(HOUR)
        .max_backoff(10 * HOUR);
    let handler = retrying.subscribe_async(move |_| {
        note();
        async { Err::<(), _>(anyhow::anyhow!("always")) }
    });
    handler.unwrap().detach();
}

/// The dispatchers that bring no runtime, and so leave async handlers on the paused one.
const ON: [On; 7] = [
    On::Sync,
    On::PerHandler,
    On::Sharded,
    On::Pool,
    On::Ring,
    On::Manual,
    On::Rayon,
];

#[test]
fn backoffs_follow_it() {
    within_deadline(|| {
        for on in ON {
            assert_eq!(hours("tokio", on, failing), [0, 1, 3, 3, 4, 6], "{on:?}");
        }
    });
}

#[test]
fn timeouts_follow_it() {
    within_deadline(|| {
        for on in ON {
            let hours = hours("tokio", on, |bus, note| {
                let handler = bus.on::<A>().timeout(2 * HOUR).subscribe_async(move |_| {
                    note();
                    sleep(50 * HOUR)
                });
                handler.unwrap().detach();
            });
            assert_eq!(hours, [0, 2], "{on:?}");
        }
    });
}

#[test]
fn lingers_follow_it() {
    within_deadline(|| {
        for on in ON {
            let hours = hours("tokio", on, |bus, note| {
                let handler =
                    bus.on::<A>()
                        .subscribe_batch_async(10, 5 * HOUR, move |_: Vec<Arc<A>>| {
                            note();
                            async {}
                        });
                handler.unwrap().detach();
            });
            assert_eq!(hours, [5], "{on:?}");
        }
    });
}

#[test]
fn the_real_clock_is_the_default_and_ignores_it() {
    within_deadline(|| assert_eq!(hours("real", On::Sync, failing), [0]));
    let parse = |word: &str| toml::from_str::<BusConfig>(&format!("clock = '{word}'"));
    assert_eq!(parse("real").unwrap(), BusConfig::default());
    let refusal = parse("paused").unwrap_err().to_string();
    assert!(refusal.contains("real, tokio"), "{refusal}");
}
