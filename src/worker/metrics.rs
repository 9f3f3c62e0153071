//! Statistics through the `metrics` facade. They are sent on request, so publishing pays nothing.
//!
//! Each report adds what changed since the last, so subscribers that share a name add up.

use std::mem;

use metrics::{Label, counter, gauge};

use super::{Shared, Subscriber, SubscriptionStats};

/// A label's value as a reader will see it: no control character, and nothing taken for an escape.
fn label(key: &'static str, value: &str) -> Label {
    let plain = |c: char| {
        if c == '\\' {
            '/'
        } else if c.is_control() {
            ' '
        } else {
            c
        }
    };
    Label::new(key, value.chars().map(plain).collect::<String>())
}

macro_rules! report {
    ($prefix:literal, $labels:ident, $now:ident - $then:ident, $($field:ident)+) => {
        $(counter!(concat!($prefix, stringify!($field), "_total"), $labels.iter())
            .increment($now.$field.saturating_sub($then.$field));)+
        gauge!(concat!($prefix, "queued"), $labels.iter()).increment($now.queued as f64 - $then.queued as f64);
    };
}

impl Shared {
    pub(crate) fn record_metrics(&self, stats: impl FnOnce() -> super::BusStats) {
        let mut recorded = self.recorded.lock();
        let now = stats();
        let then = mem::replace(&mut *recorded, now);
        drop(recorded);
        let labels = [label("bus", &self.name)];
        report!("typebus_", labels, now - then, published dead_events accepted delivered failed dropped skipped retried);
    }
}

impl Subscriber {
    pub(crate) fn record_metrics(&self, queued: u64) {
        let mut recorded = self.recorded.lock();
        let now = self.stats(if self.released.is_open() { 0 } else { queued });
        let then = recorded.replace(now).unwrap_or_default();
        drop(recorded);
        self.report(now, then);
    }

    /// Takes an ended subscriber's queue off the gauge, if it was ever on it.
    pub(super) fn record_last_metrics(&self) {
        if self.recorded.lock().is_some() {
            crate::runtime::unwind::contain("the metrics recorder", || self.record_metrics(0));
        }
    }

    fn report(&self, now: SubscriptionStats, then: SubscriptionStats) {
        let labels = [
            label("bus", &self.shared.name),
            label("subscriber", &self.name),
            label("event", &self.hears),
        ];
        report!("typebus_subscriber_", labels, now - then, failed dropped skipped retried);
    }
}
