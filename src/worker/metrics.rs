//! Statistics through the `metrics` facade. They are sent on request, so publishing pays nothing.
//!
//! Each report adds what changed since the last, so subscribers that share a name add up.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Mutex, PoisonError};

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

/// Replaces one queue's share of the depth that its labels show, and returns that depth.
///
/// The sum is kept here, and not in the recorder, which may have been installed since the last report.
fn add_to_depth(labels: &[Label], now: u64, then: u64) -> u64 {
    static DEPTHS: Mutex<BTreeMap<Vec<Label>, u64>> = Mutex::new(BTreeMap::new());
    let mut depths = DEPTHS.lock().unwrap_or_else(PoisonError::into_inner);
    // Two reports of one queue may arrive out of order, so the sum may pass below zero for a moment.
    let depth = depths
        .remove(labels)
        .unwrap_or(0)
        .wrapping_add(now)
        .wrapping_sub(then);
    if depth != 0 {
        depths.insert(labels.to_vec(), depth);
    }
    depth.cast_signed().max(0).cast_unsigned()
}

macro_rules! report {
    ($prefix:literal, $labels:ident, $now:ident - $then:ident, $($field:ident)+) => {
        $(counter!(concat!($prefix, stringify!($field), "_total"), $labels.iter())
            .increment($now.$field.saturating_sub($then.$field));)+
        let depth = add_to_depth(&$labels, $now.queued, $then.queued);
        gauge!(concat!($prefix, "queued"), $labels.iter()).set(depth as f64);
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

impl Drop for Shared {
    fn drop(&mut self) {
        if let queued @ 1.. = self.recorded.lock().queued {
            add_to_depth(&[label("bus", &self.name)], 0, queued);
        }
    }
}

impl Subscriber {
    pub(crate) fn record_metrics(&self, queued: u64) {
        let mut recorded = self.recorded.lock();
        let now = self.stats(if self.released.is_open() { 0 } else { queued });
        let then = *recorded.replace(Box::new(now)).unwrap_or_default();
        drop(recorded);
        self.record_change(now, then);
    }

    /// Takes an ended subscriber's queue off the gauge, if it was ever on it.
    pub(super) fn record_last_metrics(&self) {
        if self.recorded.lock().is_some() {
            crate::runtime::unwind::contain("the metrics recorder", || self.record_metrics(0));
        }
    }

    fn record_change(&self, now: SubscriptionStats, then: SubscriptionStats) {
        let labels = [
            label("bus", &self.shared.name),
            label("subscriber", &self.name),
            label("event", &self.hears),
        ];
        report!("typebus_subscriber_", labels, now - then, failed dropped skipped retried);
    }
}
