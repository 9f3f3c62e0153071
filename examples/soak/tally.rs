//! How much of each kind of work the run has done.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub static SUBSCRIPTIONS: Tally = Tally::new("subscriptions");
pub static PANICS: Tally = Tally::new("panics");
pub static ERRORS: Tally = Tally::new("errors");
pub static SLOW_CALLS: Tally = Tally::new("slow calls");
pub static CASCADES: Tally = Tally::new("cascaded events");
pub static REFUSALS: Tally = Tally::new("refused publishes");
pub static FLUSHES: Tally = Tally::new("flushes");
pub static SHUTDOWNS: Tally = Tally::new("shutdowns");
pub static REDELIVERIES: Tally = Tally::new("redeliveries");
pub static REQUESTS: Tally = Tally::new("requests");
pub static REPLAYS: Tally = Tally::new("replays");

pub static ALL: [&Tally; 11] = [
    &SUBSCRIPTIONS,
    &PANICS,
    &ERRORS,
    &SLOW_CALLS,
    &CASCADES,
    &REFUSALS,
    &FLUSHES,
    &SHUTDOWNS,
    &REDELIVERIES,
    &REQUESTS,
    &REPLAYS,
];

pub struct Tally {
    pub name: &'static str,
    count: AtomicU64,
}

impl Tally {
    const fn new(name: &'static str) -> Self {
        let count = AtomicU64::new(0);
        Self { name, count }
    }

    pub fn add(&self) {
        self.count.fetch_add(1, Relaxed);
    }

    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }
}
