//! The event, the checksum and the publishers that every contender shares.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crossbeam::utils::CachePadded;
use typebus::{Event, EventBus, Key};

pub const CAPACITY: usize = 1024;
pub const LONG: Duration = Duration::from_secs(120);

/// 32 bytes, with 64 keys. `T` makes distinct event types.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tick<const T: usize = 0> {
    pub key: u64,
    pub value: u64,
    pub _rest: [u64; 2],
}

impl<const T: usize> Tick<T> {
    #[inline]
    pub fn new(value: u64) -> Self {
        Self {
            key: value % 64,
            value,
            _rest: [value; 2],
        }
    }
}

impl<const T: usize> Event for Tick<T> {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.key.into())
    }
}

/// A consumer's checksum. Adding is a plain load and store, so that the race is not about atomics.
#[derive(Clone, Default)]
pub struct Sum(Arc<[CachePadded<AtomicU64>; SLOTS]>);

const SLOTS: usize = 16;

impl Sum {
    /// For a handler whose calls never overlap.
    #[inline]
    pub fn add(&self, value: u64) {
        self.add_at(0, value);
    }

    /// For a handler that a few threads, started together, call at once.
    #[inline]
    pub fn add_shared(&self, value: u64) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SLOT: Cell<usize> = const { Cell::new(SLOTS) });
        if SLOT.get() == SLOTS {
            SLOT.set(THREADS.fetch_add(1, Relaxed) % SLOTS);
        }
        self.add_at(SLOT.get(), value);
    }

    #[inline]
    fn add_at(&self, slot: usize, value: u64) {
        self.0[slot].store(self.0[slot].load(Relaxed) + value, Relaxed);
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|slot| slot.load(Relaxed)).sum()
    }
}

/// The checksums of one lap's consumers, each of which must see `1..=events`.
pub struct Sums {
    pub events: u64,
    each: Vec<Sum>,
}

impl Sums {
    pub fn new(consumers: usize, events: u64) -> Self {
        Self {
            events,
            each: (0..consumers).map(|_| Sum::default()).collect(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Sum> {
        self.each.iter().cloned()
    }

    pub fn get(&self, consumer: usize) -> Sum {
        self.each[consumer].clone()
    }

    fn are_complete(&self) -> bool {
        self.each
            .iter()
            .all(|sum| sum.total() == self.events * (self.events + 1) / 2)
    }

    /// Waits for consumers that have no flush of their own.
    pub fn wait(&self) {
        let start = std::time::Instant::now();
        while !self.are_complete() && start.elapsed() < LONG {
            std::thread::yield_now();
        }
    }

    /// Publishes `1..=events`, shared out between `publishers` threads that each get their own `send`.
    pub fn publish<S: FnMut(u64) + Send>(&self, publishers: u64, mut send: impl FnMut() -> S) {
        if publishers == 1 {
            return (1..self.events + 1).for_each(send());
        }
        std::thread::scope(|scope| {
            for first in 1..=publishers {
                let values = (first..self.events + 1).step_by(publishers as usize);
                let send = send();
                scope.spawn(move || values.for_each(send));
            }
        });
    }
}

impl Drop for Sums {
    fn drop(&mut self) {
        assert!(
            std::thread::panicking() || self.are_complete(),
            "a checksum is wrong"
        );
    }
}

/// Subscribes a handler of `Tick` for each checksum.
pub fn subscribe_each(bus: &EventBus, sums: &Sums, overlapping: bool) {
    for sum in sums.iter() {
        match overlapping {
            true => bus
                .subscribe::<Tick>(move |tick| sum.add_shared(tick.value))
                .detach(),
            false => bus
                .subscribe::<Tick>(move |tick| sum.add(tick.value))
                .detach(),
        }
    }
}

pub fn bus_on(dispatcher: impl typebus::dispatch::Dispatcher) -> EventBus {
    EventBus::builder()
        .dispatcher(dispatcher)
        .capacity(CAPACITY)
        .build()
        .unwrap()
}

/// Times `send` for every value, through to the end of the handlers.
pub fn time_bus(
    lap: &mut crate::race::Lap,
    bus: &EventBus,
    sums: &Sums,
    publishers: u64,
    send: impl Fn(u64) + Sync,
) {
    lap.time(sums.events, || {
        sums.publish(publishers, || &send);
        bus.flush(LONG).unwrap();
    });
    lap.idle();
}
