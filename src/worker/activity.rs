//! Which call is running and since when, for less than it costs to read a clock at every event.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

/// After this many events within one tick, the clock is read only at every this many.
const BURST: u32 = 64;
const UNKNOWN: u64 = 0;

/// A reading of a cheap clock that ticks every few milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(pub(crate) u64);

impl Stamp {
    #[inline]
    pub(crate) fn now() -> Self {
        Self(coarsetime::Instant::now_without_cache_update().as_ticks())
    }
}

/// A count with one writer at a time, so that adding is not an atomic step.
#[derive(Debug, Default)]
pub(crate) struct Tally(AtomicU64);

impl Tally {
    pub(crate) const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    #[inline(always)]
    pub(crate) fn add(&self, amount: u64) {
        // Release: whoever sees the count also sees the work that was counted.
        self.0.store(self.0.load(Relaxed) + amount, Release);
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Acquire)
    }
}

/// What one thread or worker is doing. Others only look.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    subscriber: AtomicU64,
    since: AtomicU64,
    last_reading: AtomicU64,
    /// Events since the readings last differed.
    burst: AtomicU32,
}

impl Activity {
    /// Notes that an event is being taken up. Returns the time, if the clock was read.
    #[inline(always)]
    pub(crate) fn begin(&self) -> Option<Stamp> {
        let burst = self.burst.load(Relaxed).wrapping_add(1);
        self.burst.store(burst, Relaxed);
        if burst > BURST && !burst.is_multiple_of(BURST) {
            self.since.store(UNKNOWN, Relaxed);
            return None;
        }
        Some(self.read_clock())
    }

    /// Claims the next events that are due no reading of the clock, up to `most`, and says how many.
    /// Each then needs only `begin_unclocked`.
    #[inline]
    pub(crate) fn claim_unclocked(&self, most: usize) -> usize {
        let burst = self.burst.load(Relaxed);
        let due = if burst < BURST {
            0
        } else {
            BURST - 1 - burst % BURST
        };
        let claimed = most.min(due as usize);
        self.burst
            .store(burst.wrapping_add(claimed as u32), Relaxed);
        claimed
    }

    #[inline(always)]
    pub(crate) fn begin_unclocked(&self) {
        self.since.store(UNKNOWN, Relaxed);
    }

    /// For a worker with several calls under way: shows the oldest, which began `since`, or none.
    #[cfg(feature = "tokio")]
    pub(super) fn show(&self, subscriber: u64, since: Option<Stamp>) {
        self.since.store(since.map_or(UNKNOWN, |at| at.0), Relaxed);
        self.call(since.map_or(0, |_| subscriber));
    }

    #[inline(never)]
    fn read_clock(&self) -> Stamp {
        let now = Stamp::now();
        if self.last_reading.load(Relaxed) != now.0 {
            self.last_reading.store(now.0, Relaxed);
            self.burst.store(0, Relaxed);
        }
        self.since.store(now.0, Relaxed);
        now
    }

    #[inline(always)]
    pub(crate) fn call(&self, subscriber: u64) {
        self.subscriber.store(subscriber, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn rest(&self) {
        self.call(0);
    }

    /// The subscriber being called, and for how long. A call that began unrecorded counts from the
    /// first look.
    pub(crate) fn current(&self) -> Option<(u64, Duration)> {
        let subscriber = Some(self.subscriber.load(Relaxed)).filter(|&id| id != 0)?;
        let now = Stamp::now().0;
        let since = self
            .since
            .compare_exchange(UNKNOWN, now, Relaxed, Relaxed)
            .err()
            .unwrap_or(now);
        Some((
            subscriber,
            coarsetime::Duration::from_ticks(now.saturating_sub(since)).into(),
        ))
    }
}
