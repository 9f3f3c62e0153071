//! Which call is running and since when, for less than it costs to read a clock at every event.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

/// After `BURST` events within one tick, the clock is read only at every `CLOCKED_EVERY`th.
const BURST: u32 = 16;
const CLOCKED_EVERY: u32 = 64;
const UNKNOWN: u64 = 0;

/// A reading of a cheap clock that ticks every few milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(pub(crate) u64);

impl Stamp {
    #[inline]
    pub(crate) fn now() -> Self {
        Self(coarsetime::Instant::now_without_cache_update().as_ticks())
    }

    pub(crate) fn elapsed(self) -> Duration {
        Self::now().since(self)
    }

    fn since(self, earlier: Self) -> Duration {
        coarsetime::Duration::from_ticks(self.0.saturating_sub(earlier.0)).into()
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
    /// Readings since they last differed.
    equal_readings: AtomicU32,
    /// How many more events are due no reading.
    unclocked: AtomicU32,
}

impl Activity {
    /// Notes that an event is being taken up. Returns the time, if the clock was read.
    #[inline(always)]
    pub(crate) fn begin(&self) -> Option<Stamp> {
        (!self.skip_clock()).then(|| self.read_clock())
    }

    /// Takes up an event with no reading of the clock, unless one is due.
    #[inline(always)]
    pub(super) fn skip_clock(&self) -> bool {
        self.begin_unclocked();
        let left = self.unclocked.load(Relaxed).wrapping_sub(1);
        self.unclocked.store(left, Relaxed);
        left.cast_signed() >= 0
    }

    /// Claims the next events that are due no reading of the clock, up to `most`, and says how many.
    /// Each then needs only `begin_unclocked`.
    #[inline]
    pub(crate) fn claim_unclocked(&self, most: usize) -> usize {
        let left = self.unclocked.load(Relaxed);
        let claimed = most.min(left as usize);
        self.unclocked.store(left - claimed as u32, Relaxed);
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

    #[cold]
    pub(super) fn read_clock(&self) -> Stamp {
        let now = Stamp::now();
        let equal = match self.last_reading.load(Relaxed) == now.0 {
            true => BURST.min(self.equal_readings.load(Relaxed) + 1),
            false => 0,
        };
        self.last_reading.store(now.0, Relaxed);
        self.equal_readings.store(equal, Relaxed);
        self.unclocked
            .store(if equal == BURST { CLOCKED_EVERY - 1 } else { 0 }, Relaxed);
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
        Some((subscriber, Stamp(now).since(Stamp(since))))
    }
}
