//! The bus alone, for finding regressions. `benches/peers` races it against other libraries.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use crossbeam::utils::CachePadded;
use typebus::{BusConfig, DispatcherKind, Event, EventBus, Key};

const DISPATCHERS: [DispatcherKind; 5] = [
    DispatcherKind::Sync,
    DispatcherKind::PerHandler,
    DispatcherKind::Sharded,
    DispatcherKind::Pool,
    DispatcherKind::Ring,
];

/// 32 bytes, with 64 keys. `T` makes distinct types.
struct Tick<const T: usize>([u64; 4]);

impl<const T: usize> Event for Tick<T> {
    fn key(&self) -> Option<Key<'_>> {
        Some((self.0[0] % 64).into())
    }
}

type Sum = Arc<CachePadded<AtomicU64>>;

fn bus_on(dispatcher: DispatcherKind) -> EventBus {
    let mut config = BusConfig::default();
    config.dispatcher = dispatcher;
    EventBus::from_config(config).unwrap()
}

fn summing<const T: usize>(bus: &EventBus, sum: &Sum) {
    let sum = sum.clone();
    bus.subscribe::<Tick<T>>(move |tick| _ = sum.fetch_add(tick.0[0], Ordering::Relaxed))
        .detach();
}

/// Times `send` for `1..=events`, through to the last handler, and checks every sum.
fn timed(
    bus: &EventBus,
    sums: &[Sum],
    events: u64,
    publishers: u64,
    send: impl Fn(u64) + Sync,
) -> Duration {
    let (start, send) = (Instant::now(), &send);
    thread::scope(|scope| {
        for first in 1..=publishers {
            scope.spawn(move || (first..=events).step_by(publishers as usize).for_each(send));
        }
    });
    bus.flush(Duration::MAX).unwrap();
    let took = start.elapsed();
    sums.iter()
        .for_each(|sum| assert_eq!(sum.swap(0, Ordering::Relaxed), events * (events + 1) / 2));
    took
}

fn publish(c: &mut Criterion) {
    let mut group = c.benchmark_group("publish");
    group.throughput(Throughput::Elements(1));
    for dispatcher in DISPATCHERS {
        for (handlers, publishers) in [1, 10, 100].into_iter().flat_map(|n| [(n, 1), (n, 2)]) {
            group.bench_function(
                format!("{dispatcher:?}/{handlers} handlers/{publishers} publishers"),
                |b| {
                    let (bus, sums) = (
                        bus_on(dispatcher),
                        Vec::from_iter((0..handlers).map(|_| Sum::default())),
                    );
                    sums.iter().for_each(|sum| summing::<0>(&bus, sum));
                    b.iter_custom(|events| {
                        timed(&bus, &sums, events, publishers, |n| {
                            bus.publish(Tick::<0>([n; 4])).unwrap()
                        })
                    });
                },
            );
        }
    }
}

fn types_in_turn(c: &mut Criterion) {
    fn value(event: &dyn Event) -> Option<u64> {
        let first = event
            .downcast_ref::<Tick<0>>()
            .map(|tick| tick.0)
            .or(event.downcast_ref::<Tick<1>>().map(|tick| tick.0));
        Some(first.or(event.downcast_ref::<Tick<2>>().map(|tick| tick.0))?[0])
    }
    let mut group = c.benchmark_group("three types in turn");
    group.throughput(Throughput::Elements(1));
    for (dispatcher, tap) in DISPATCHERS
        .into_iter()
        .flat_map(|dispatcher| [(dispatcher, false), (dispatcher, true)])
    {
        group.bench_function(
            format!(
                "{dispatcher:?}/{}",
                if tap { "with a tap" } else { "no tap" }
            ),
            |b| {
                let (bus, mut sums) = (bus_on(dispatcher), vec![Sum::default()]);
                [summing::<0>, summing::<1>, summing::<2>]
                    .iter()
                    .for_each(|subscribe| subscribe(&bus, &sums[0]));
                if tap {
                    let sum = Sum::default();
                    sums.push(sum.clone());
                    bus.subscribe::<dyn Event>(move |event| {
                        _ = sum.fetch_add(value(event).unwrap(), Ordering::Relaxed)
                    })
                    .detach();
                }
                let send = |n| match n % 3 {
                    0 => bus.publish(Tick::<0>([n; 4])).unwrap(),
                    1 => bus.publish(Tick::<1>([n; 4])).unwrap(),
                    _ => bus.publish(Tick::<2>([n; 4])).unwrap(),
                };
                b.iter_custom(|events| timed(&bus, &sums, events, 1, send));
            },
        );
    }
}

fn subscribe_and_cancel(c: &mut Criterion) {
    for dispatcher in DISPATCHERS {
        c.bench_function(&format!("subscribe and cancel/{dispatcher:?}"), |b| {
            let bus = bus_on(dispatcher);
            summing::<0>(&bus, &Sum::default());
            b.iter(|| {
                bus.subscribe::<Tick<0>>(|_| {})
                    .join(Duration::MAX)
                    .unwrap()
            });
        });
    }
}

fn round_trip(c: &mut Criterion) {
    for dispatcher in DISPATCHERS {
        c.bench_function(&format!("round trip/{dispatcher:?}"), |b| {
            let (bus, sum, mut sent) = (bus_on(dispatcher), Sum::default(), 0);
            summing::<0>(&bus, &sum);
            b.iter(|| {
                bus.publish(Tick::<0>([1; 4])).unwrap();
                sent += 1;
                while sum.load(Ordering::Relaxed) != sent {
                    std::hint::spin_loop();
                }
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(20).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = publish, types_in_turn, subscribe_and_cancel, round_trip
}
criterion_main!(benches);
