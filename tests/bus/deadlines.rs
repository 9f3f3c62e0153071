//! A deadline holds whatever a worker's thread still has to do, and a backoff is as long as it says.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use typebus::dispatch::Manual;
use typebus::{BusBuilder, BusConfig, EventBus, Subscription, SubscriptionBuilder};

use crate::rig::*;
use crate::support::{LONG, Latch, within_deadline};

const BRIEF: Duration = Duration::from_millis(50);

/// Checks that `end` returns while a thread-local of the handler's thread is still being dropped.
fn assert_on_time(end: fn(EventBus, &Subscription)) {
    thread_local!(static SLOW: RefCell<Option<OnDrop>> = const { RefCell::new(None) });
    within_deadline(move || {
        for on in [On::PerHandler, On::Sharded, On::Pool, On::Ring] {
            let (bus, go) = (on.builder().shutdown_timeout(BRIEF), Latch::new());
            let bus = bus.build().unwrap();
            let subscription = bus.subscribe_once::<A>(cloned!(go => move |_| {
                // A panic in this destructor would abort the process.
                let wait = move || _ = std::panic::catch_unwind(|| go.wait());
                SLOW.set(Some(OnDrop::new(wait)));
            }));
            publish_all(&bus, [0]);
            settle(&bus);
            let start = Instant::now();
            end(bus, &subscription);
            let took = start.elapsed();
            go.open();
            assert!(took < LONG / 2, "{on:?} took {took:?}");
        }
    });
}

#[test]
fn shutdown_does_not_outwait_its_deadline_for_a_thread_local() {
    assert_on_time(|bus, _| _ = bus.shutdown(BRIEF));
}

#[test]
fn shutdown_async_does_not_outwait_its_deadline_for_a_thread_local() {
    assert_on_time(|bus, _| _ = futures_lite::future::block_on(bus.shutdown_async(BRIEF)));
}

#[test]
fn join_and_drop_do_not_outwait_their_deadlines_for_a_thread_local() {
    assert_on_time(|bus, subscription| {
        _ = subscription.join(BRIEF);
        drop(bus);
    });
}

const FIVE_MINUTES: Duration = Duration::from_secs(300);

/// The wait before a failing handler's second attempt, to the nearest 10 seconds.
fn first_wait(
    bus: BusBuilder,
    options: fn(SubscriptionBuilder<A>) -> SubscriptionBuilder<A>,
) -> u64 {
    let manual = Manual::new();
    let bus = bus.attempts(2).dispatcher(manual.clone()).build().unwrap();
    let failing = options(bus.on()).subscribe(|_| anyhow::bail!("always"));
    let failing = failing.unwrap();
    publish_all(&bus, [0]);
    let start = Instant::now();
    manual.pump(1);
    let wait = manual.next_retry().unwrap() - start;
    failing.abort();
    manual.pump(1);
    (wait.as_secs() + 5) / 10 * 10
}

fn configured(text: &str) -> BusBuilder {
    EventBus::builder().config(toml::from_str::<BusConfig>(text).unwrap())
}

#[test]
fn a_long_backoff_is_not_cut_by_a_limit_that_nobody_gave() {
    let waits = [
        first_wait(configured("backoff = '5min'"), |on| on),
        first_wait(EventBus::builder().backoff(FIVE_MINUTES), |on| on),
        first_wait(EventBus::builder(), |on| on.backoff(FIVE_MINUTES)),
        first_wait(configured("backoff = '1s'"), |on| on.backoff(FIVE_MINUTES)),
    ];
    assert_eq!(waits, [300; 4]);
}

#[test]
fn a_limit_that_was_given_cuts_a_long_backoff() {
    const LIMIT: Duration = Duration::from_secs(30);
    let limited = || EventBus::builder().max_backoff(LIMIT);
    let waits = [
        first_wait(configured("backoff = '5min'\nmax_backoff = '30s'"), |on| on),
        first_wait(limited().backoff(FIVE_MINUTES), |on| on),
        first_wait(limited(), |on| on.backoff(FIVE_MINUTES)),
        first_wait(configured("backoff = '5min'"), |on| on.max_backoff(LIMIT)),
    ];
    assert_eq!(waits, [30; 4]);
}
