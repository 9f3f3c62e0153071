//! How long one event takes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{hint, thread};

use crossbeam::channel::bounded;
use crossbeam::utils::CachePadded;
use disruptor::Producer;
use typebus::dispatch::{Dispatcher, PerHandler, Pool, Ring, WaitStrategy};

use crate::race::{Lap, Row, Section};
use crate::work::{CAPACITY, Sums, Tick, bus_on};

pub fn round_trip_section() -> Section {
    let rows = vec![
        Row::new("`ring`, spin, round trip", Some(1.1), |lap| {
            round_trip(lap, ours(Ring::new(WaitStrategy::Spin)))
        })
        .rival("disruptor", |lap| round_trip(lap, disruptor))
        .also("crossbeam", |lap| round_trip(lap, crossbeam)),
        Row::new("`ring`, park, round trip", Some(1.0), |lap| {
            round_trip(lap, ours(Ring::new(WaitStrategy::Park)))
        })
        .rival("typebus `per_handler`", |lap| {
            round_trip(lap, ours(PerHandler))
        }),
    ];
    Section {
        name: "round-trip",
        rows,
    }
}

pub fn trickle_section() -> Section {
    let row = Row::new("`per_handler`, an event a millisecond", None, |lap| {
        trickle(lap, ours(PerHandler))
    })
    .rival("crossbeam", |lap| trickle(lap, crossbeam))
    .also("typebus `pool`", |lap| trickle(lap, ours(Pool::new(2))))
    .also("typebus `ring`, spin", |lap| {
        trickle(lap, ours(Ring::new(WaitStrategy::Spin)))
    });
    Section {
        name: "trickle",
        rows: vec![row],
    }
}

type Handler = Box<dyn Fn(&Tick) + Send + Sync>;
type Sender = Box<dyn FnMut(Tick)>;

fn ours(dispatcher: impl Dispatcher) -> impl FnOnce(Handler) -> Sender {
    |handler| {
        let bus = bus_on(dispatcher);
        bus.subscribe::<Tick>(handler).detach();
        Box::new(move |tick| bus.publish(tick).unwrap())
    }
}

fn crossbeam(handler: Handler) -> Sender {
    let (sender, receiver) = bounded(CAPACITY);
    thread::spawn(move || receiver.iter().for_each(|tick| handler(&tick)));
    Box::new(move |tick| sender.send(tick).unwrap())
}

fn disruptor(handler: Handler) -> Sender {
    let ring = disruptor::build_multi_producer(CAPACITY, Tick::default, disruptor::BusySpin);
    let mut ring = ring
        .handle_events_with(move |tick, _, _| handler(tick))
        .build();
    Box::new(move |tick| ring.publish(|slot| *slot = tick))
}

fn percentiles(lap: &mut Lap, mut nanos: Vec<u64>, wanted: &[(&'static str, f64)]) {
    nanos.sort_unstable();
    for &(name, share) in wanted {
        lap.record(
            name,
            nanos[((nanos.len() - 1) as f64 * share) as usize] as f64,
        );
    }
    lap.idle();
}

/// From a publish until the publisher sees the handler's answer, which is a store to one cache line.
fn round_trip(lap: &mut Lap, connect: impl FnOnce(Handler) -> Sender) {
    let (sums, answer) = (
        Sums::new(1, lap.events(20_000)),
        Arc::new(CachePadded::new(AtomicU64::new(0))),
    );
    let (sum, answered) = (sums.get(0), answer.clone());
    let mut send = connect(Box::new(move |tick| {
        sum.add(tick.value);
        answered.store(tick.value, Ordering::Release);
    }));
    let trip = |n| {
        let start = Instant::now();
        send(Tick::new(n));
        while answer.load(Ordering::Acquire) != n {
            hint::spin_loop();
        }
        start.elapsed().as_nanos() as u64
    };
    let nanos = (1..=sums.events).map(trip).collect();
    percentiles(lap, nanos, &[("p50", 0.5), ("p99", 0.99)]);
}

/// From a publish until its handler starts, when the consumer has had time to fall asleep.
fn trickle(lap: &mut Lap, connect: impl FnOnce(Handler) -> Sender) {
    let sums = Sums::new(1, lap.events(1000));
    let (sum, epoch, nanos) = (
        sums.get(0),
        Instant::now(),
        Arc::new(Mutex::new(Vec::new())),
    );
    let (now, measured) = (move || epoch.elapsed().as_nanos() as u64, nanos.clone());
    let mut send = connect(Box::new(move |tick| {
        let took = now() - tick.key;
        measured.lock().unwrap().push(took);
        sum.add(tick.value);
    }));
    for n in 1..=sums.events {
        thread::sleep(Duration::from_millis(1));
        send(Tick {
            key: now(),
            ..Tick::new(n)
        });
    }
    sums.wait();
    let nanos = nanos.lock().unwrap().clone();
    percentiles(lap, nanos, &[("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999)]);
}
