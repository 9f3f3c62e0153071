//! Which call is running and since when, for less than it costs to read a clock at every event.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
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
    #[inline(always)]
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get() + amount, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The book-keeping for events that go to one handler in one call. It stays exact if one of them stalls.
pub(crate) struct Run<'a> {
    pub(crate) activity: &'a Activity,
    pub(crate) finished: &'a Tally,
    pub(crate) delivered: &'a Tally,
}

impl Run<'_> {
    #[inline(always)]
    pub(super) fn begin(&self) {
        self.activity.since.store(UNKNOWN, Relaxed);
    }

    #[inline(always)]
    pub(super) fn finish(&self) {
        self.finished.add(1);
        self.delivered.add(1);
    }

    pub(super) fn end(&self, events: usize) {
        let burst = &self.activity.burst;
        burst.store(burst.load(Relaxed).wrapping_add(events as u32), Relaxed);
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

    /// How many of the next events are due no reading of the clock, and so may go as a [`Run`].
    #[inline]
    pub(crate) fn unclocked(&self) -> usize {
        let burst = self.burst.load(Relaxed);
        if burst < BURST {
            0
        } else {
            (BURST - 1 - burst % BURST) as usize
        }
    }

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
