//! `retry_if` and `jitter`.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use typebus::dispatch::Manual;
use typebus::{BusConfig, EventBus, SubscriptionBuilder};

use crate::rig::*;
use crate::support::LONG;
use crate::tasks::{entered, workers};

/// `A(0)` is not worth a retry, and the others are.
fn fail(a: &A) -> anyhow::Result<()> {
    anyhow::ensure!(a.0 != 0, fmt::Error);
    anyhow::bail!("try again")
}

fn attempts(bus: &EventBus) -> Vec<u32> {
    settle(bus);
    bus.dead_letters()
        .drain()
        .iter()
        .map(|letter| letter.attempts())
        .collect()
}

suite! {
    all fn an_error_that_retry_if_turns_down_is_a_dead_letter_at_once(on) {
        let (runtime, bus) = (workers(1), on.bus());
        let picky = || bus.on::<A>().attempts(3).retry_if(|error| !error.is::<fmt::Error>());
        for shape in 0..3 {
            let _failing = entered(&runtime, || match shape {
                0 => picky().subscribe(fail),
                1 => picky().subscribe_async(|a: Arc<A>| async move { fail(&a) }),
                _ => picky().subscribe_batch(1, LONG, |batch: &[Arc<A>]| fail(&batch[0])),
            }).unwrap();
            publish_all(&bus, [0, 1]);
            assert_eq!(attempts(&bus), [1, 3], "shape {shape}");
        }
        assert_eq!(bus.stats().retried, 6);
    }

    all fn retry_if_knows_a_timeout_by_its_type(on) {
        let (runtime, bus) = (workers(1), on.bus());
        let is_timeout = |error: &anyhow::Error| error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::TimedOut);
        let stuck = bus.on::<A>().attempts(3).timeout(Duration::from_millis(1)).retry_if(is_timeout);
        let _stuck = entered(&runtime, || stuck.subscribe_async(|_| std::future::pending::<()>())).unwrap();
        publish_all(&bus, [1]);
        assert_eq!(attempts(&bus), [3]);
    }

    all fn a_panic_in_retry_if_ends_the_delivery_with_the_handlers_error(on) {
        let bus = on.bus();
        let _failing = bus.on::<A>().attempts(3).retry_if(|_| panic!("a hook")).subscribe(fail).unwrap();
        publish_all(&bus, [1, 2]);
        assert_eq!(settle(&bus).failed, 2);
        assert!(bus.dead_letters().drain().iter().all(|letter| format!("{:#}", letter.error()).contains("try again")));
    }

    all fn jittered_waits_end(on) {
        let bus = on.bus();
        let _failing = bus.on::<A>().attempts(4).backoff(Duration::from_millis(1)).jitter(1.0).subscribe(fail).unwrap();
        publish_all(&bus, 0..3);
        assert_eq!(attempts(&bus), [4; 3]);
    }
}

/// The shortest and the longest of 60 first waits, in seconds, for a backoff of 1,000.
fn spread(
    config: &str,
    options: fn(SubscriptionBuilder<A>) -> SubscriptionBuilder<A>,
) -> (u64, u64) {
    let config = format!("attempts = 2\nbackoff = '1000s'\nmax_backoff = '1h'\n{config}");
    let mut waits = [(); 60].map(|()| {
        let (manual, config) = (Manual::new(), toml::from_str(&config).unwrap());
        let bus = EventBus::builder()
            .config(config)
            .dispatcher(manual.clone());
        let bus = bus.build().unwrap();
        let (failing, start) = (options(bus.on()).subscribe(fail).unwrap(), Instant::now());
        publish_all(&bus, [1]);
        manual.pump(1);
        let wait = manual.next_retry().unwrap() - start;
        failing.abort();
        manual.pump(1);
        wait.as_secs()
    });
    waits.sort();
    (waits[0], waits[59])
}

#[test]
fn jitter_varies_each_wait_by_up_to_its_fraction() {
    let slack = LONG.as_secs();
    for (least, most) in [
        spread("jitter = 0.2", |on| on),
        spread("", |on| on.jitter(0.2)),
    ] {
        assert!(
            least >= 799 && most <= 1200 + slack && most - least > 100,
            "{least} to {most}"
        );
    }
    for (least, most) in [
        spread("", |on| on),
        spread("jitter = 1", |on| on.jitter(0.0)),
    ] {
        assert!(least >= 999 && most <= 1000 + slack, "{least} to {most}");
    }
}

#[test]
fn a_jitter_outside_zero_to_one_is_refused() {
    for (jitter, text) in [
        (-0.1, "-0.1"),
        (1.5, "1.5"),
        (f64::NAN, "nan"),
        (f64::INFINITY, "inf"),
    ] {
        let subscribed = EventBus::new().on::<A>().jitter(jitter).subscribe(fail);
        let parsed = toml::from_str::<BusConfig>(&format!("jitter = {text}"));
        for refusal in [
            subscribed.unwrap_err().to_string(),
            parsed.unwrap_err().message().into(),
        ] {
            assert!(refusal.contains("jitter"), "{refusal}");
            assert!(refusal.to_lowercase().contains(text), "{refusal}");
        }
    }
}
