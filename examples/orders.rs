//! A small shop on the bus. Its totals are the same under every dispatcher.
//!
//! `cargo run --release --example orders [-- CONFIG.toml]`

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use typebus::{BusConfig, Event, EventBus, Key};

struct OrderPlaced {
    order: u64,
    cents: u64,
}
struct PaymentTaken {
    order: u64,
    cents: u64,
}
struct Shipped {
    order: u64,
}
/// Nobody subscribes to this one.
struct CouponPrinted;

// One key for all of an order's events keeps them in order on `sharded`.
impl Event for OrderPlaced {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.order.into())
    }
}
impl Event for PaymentTaken {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.order.into())
    }
}
impl Event for Shipped {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.order.into())
    }
}
impl Event for CouponPrinted {}

#[derive(Default)]
struct Books {
    cents: AtomicU64,
    shipped: AtomicU64,
}

fn main() -> anyhow::Result<()> {
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/orders.toml");
    let path = std::env::args_os().nth(1).unwrap_or(default.into());
    let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
    let config: BusConfig =
        toml::from_str(&text).with_context(|| format!("cannot use {path:?}"))?;
    println!("dispatcher: {:?}", config.dispatcher);
    let (bus, books) = (EventBus::from_config(config)?, Arc::new(Books::default()));

    // The card network drops the first try for order 3. This handler needs its retry whatever the config.
    let (payments, tried) = (bus.publisher(), Mutex::new(HashSet::new()));
    let _payments = bus
        .on::<OrderPlaced>()
        .name("payments")
        .attempts(3)
        .subscribe(move |&OrderPlaced { order, cents }| {
            let is_first_try = tried.lock().unwrap().insert(order);
            ensure!(order != 3 || !is_first_try, "the card network timed out");
            Ok(payments.publish(PaymentTaken { order, cents })?)
        })?;

    let ledger = books.clone();
    let _ledger = bus
        .on::<PaymentTaken>()
        .name("ledger")
        .subscribe(move |payment| {
            ledger.cents.fetch_add(payment.cents, Relaxed);
        })?;

    let shipments = bus.publisher();
    let _warehouse = bus
        .on::<PaymentTaken>()
        .name("warehouse")
        .subscribe(move |payment| {
            std::thread::sleep(Duration::from_millis(10)); // Packing is slow.
            Ok(shipments.publish(Shipped {
                order: payment.order,
            })?)
        })?;

    let tracking = books.clone();
    let _tracking = bus.on::<Shipped>().name("tracking").subscribe(move |_| {
        tracking.shipped.fetch_add(1, Relaxed);
    })?;

    let _fax = bus
        .on::<Shipped>()
        .name("fax")
        .subscribe(|_| bail!("out of paper"))?;

    for order in 1..=5 {
        bus.publish(OrderPlaced {
            order,
            cents: 1250 * order,
        })?;
    }
    bus.publish(CouponPrinted)?;
    // Before the subscriptions drop, so that follow-up events still find them.
    bus.shutdown(Duration::from_secs(10))?;

    let (stats, cents) = (bus.stats(), books.cents.load(Relaxed));
    println!(
        "totals: {}.{:02} taken, {} shipped",
        cents / 100,
        cents % 100,
        books.shipped.load(Relaxed)
    );
    println!(
        "delivered: {}, retried: {}, dead letters: {}, dropped: {}",
        stats.delivered, stats.retried, stats.failed, stats.dropped
    );
    for letter in bus.dead_letters().drain() {
        let (who, event, attempts) = (
            letter.subscriber(),
            letter.event().event_name(),
            letter.attempts(),
        );
        println!(
            "dead letter: {who} gave up on {event} at attempt {attempts}: {:#}",
            letter.error()
        );
    }
    for dead in bus.dead_events().drain() {
        println!("unheard: {}", dead.event().event_name());
    }
    Ok(())
}
