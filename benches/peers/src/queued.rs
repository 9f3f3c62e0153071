//! Moving events to other threads, losing none.

use std::sync::{Arc, mpsc};
use std::thread;

use crossbeam::channel::bounded;
use disruptor::Producer;
use tokio::sync::{Semaphore, broadcast};
use typebus::dispatch::{Dispatcher, Inline, PerHandler, Pool, Ring, Sharded, Tokio, WaitStrategy};
use typebus::{Event, EventBus};

use crate::java;
use crate::race::{Lap, Row, Section};
use crate::work::{CAPACITY, LONG, Sum, Sums, Tick, bus_on, subscribe_each, time_bus};

pub const EVENTS: u64 = 400_000;

pub fn section() -> Section {
    let fan_out = |consumers, target| {
        Row::new(
            format!("`per_handler`, 1 to {consumers}"),
            Some(target),
            move |lap| ours(lap, PerHandler, 1, consumers),
        )
        .rival("crossbeam", move |lap| {
            channels(lap, 1, consumers, crossbeam_channel)
        })
        .also("std `sync_channel`", move |lap| {
            channels(lap, 1, consumers, std_channel)
        })
        .also("bus", move |lap| bus_crate(lap, consumers))
        .also("tokio broadcast", move |lap| {
            tokio_broadcast(lap, consumers)
        })
    };
    let sharded = |name: String, target, publishers, types| {
        Row::new(name, Some(target), move |lap| {
            ours_sharded(lap, publishers, types)
        })
        .rival("crossbeam by hand", move |lap| {
            sharded_by_hand(lap, publishers, types)
        })
    };
    let rows = vec![
        fan_out(1, 0.8),
        Row::new("`per_handler`, 2 to 1", Some(0.8), |lap| {
            ours(lap, PerHandler, 2, 1)
        })
        .rival("crossbeam", |lap| channels(lap, 2, 1, crossbeam_channel)),
        fan_out(4, 0.3),
        sharded("`sharded`, 1 publisher".into(), 0.8, 1, 1),
        sharded("`sharded`, 2 publishers".into(), 0.8, 2, 1),
        sharded("`sharded`, 2 types in turn".into(), 0.85, 1, 2),
        sharded("`sharded`, 4 types in turn".into(), 0.85, 1, 4),
        Row::new(
            "`per_handler` with a `dyn Event` tap",
            Some(0.65),
            ours_with_tap,
        )
        .rival("two crossbeam channels", |lap| {
            channels(lap, 1, 2, crossbeam_channel)
        }),
        Row::new("async handlers, 1 to 4", Some(1.0), ours_async)
            .rival("tokio broadcast", |lap| tokio_broadcast(lap, 4)),
        Row::new("a `Receiver` read by a task", Some(1.0), ours_receiver)
            .rival("tokio broadcast", |lap| tokio_broadcast(lap, 1)),
        Row::new(
            "`pool`, publisher's CPU, 100 subscribers",
            Some(1.5),
            |lap| publishers_cpu(lap, 100),
        )
        .rival("typebus with one", |lap| publishers_cpu(lap, 1)),
    ];
    Section {
        name: "queued",
        rows,
    }
}

pub fn ring_section() -> Section {
    let row = |(publishers, consumers)| {
        Row::new(
            format!("`ring`, yield, {publishers} to {consumers}"),
            Some(1.2),
            move |lap| {
                ours(lap, Ring::new(WaitStrategy::Yield), publishers, consumers);
            },
        )
        .rival("disruptor", move |lap| {
            disruptor(lap, publishers, consumers)
        })
        .also("LMAX Disruptor", move |lap| {
            java::run(lap, "lmax", consumers, publishers)
        })
    };
    Section {
        name: "ring",
        rows: [(1, 1), (1, 4), (2, 1)].map(row).into(),
    }
}

pub fn ours(lap: &mut Lap, dispatcher: impl Dispatcher, publishers: u64, consumers: usize) {
    let (sums, bus) = (Sums::new(consumers, lap.events(EVENTS)), bus_on(dispatcher));
    subscribe_each(&bus, &sums, false);
    time_bus(lap, &bus, &sums, publishers, |n| {
        bus.publish(Tick::<0>::new(n)).unwrap()
    });
}

fn ours_with_tap(lap: &mut Lap) {
    let (sums, bus) = (Sums::new(2, lap.events(EVENTS)), bus_on(PerHandler));
    let (typed, tapped) = (sums.get(0), sums.get(1));
    bus.subscribe::<Tick>(move |tick| typed.add(tick.value))
        .detach();
    bus.subscribe::<dyn Event>(move |event| {
        tapped.add(event.downcast_ref::<Tick>().unwrap().value)
    })
    .detach();
    time_bus(lap, &bus, &sums, 1, |n| {
        bus.publish(Tick::<0>::new(n)).unwrap()
    });
}

pub fn ours_sharded(lap: &mut Lap, publishers: u64, types: u64) {
    fn subscribe<const T: usize>(bus: &EventBus, sum: Sum) {
        bus.subscribe::<Tick<T>>(move |tick| sum.add_shared(tick.value))
            .detach();
    }
    let (sums, bus) = (Sums::new(1, lap.events(EVENTS)), bus_on(Sharded::new(2)));
    [
        subscribe::<0>,
        subscribe::<1>,
        subscribe::<2>,
        subscribe::<3>,
    ]
    .iter()
    .for_each(|add| add(&bus, sums.get(0)));
    time_bus(lap, &bus, &sums, publishers, |n| match n & (types - 1) {
        0 => bus.publish(Tick::<0>::new(n)).unwrap(),
        1 => bus.publish(Tick::<1>::new(n)).unwrap(),
        2 => bus.publish(Tick::<2>::new(n)).unwrap(),
        _ => bus.publish(Tick::<3>::new(n)).unwrap(),
    });
}

fn sharded_by_hand(lap: &mut Lap, publishers: u64, types: u64) {
    enum AnyTick {
        A(Tick),
        B(Tick),
        C(Tick),
        D(Tick),
    }
    fn run<M: Send + 'static>(
        lap: &mut Lap,
        publishers: u64,
        wrap: impl Fn(Tick) -> M + Sync,
        value: fn(M) -> u64,
    ) {
        let sums = Sums::new(1, lap.events(EVENTS));
        let shards = [(); 2].map(|()| {
            let ((sender, receiver), sum) = (bounded(CAPACITY), sums.get(0));
            thread::spawn(move || {
                receiver
                    .iter()
                    .for_each(|message| sum.add_shared(value(message)))
            });
            sender
        });
        let send = |n| {
            shards[Tick::<0>::new(n).key as usize % 2]
                .send(wrap(Tick::new(n)))
                .unwrap()
        };
        lap.time(sums.events, || {
            sums.publish(publishers, || &send);
            sums.wait();
        });
        lap.idle();
    }
    if types == 1 {
        return run(lap, publishers, |tick| tick, |tick| tick.value);
    }
    let wrap = |tick: Tick| match tick.value & (types - 1) {
        0 => AnyTick::A(tick),
        1 => AnyTick::B(tick),
        2 => AnyTick::C(tick),
        _ => AnyTick::D(tick),
    };
    run(
        lap,
        publishers,
        wrap,
        |(AnyTick::A(tick) | AnyTick::B(tick) | AnyTick::C(tick) | AnyTick::D(tick))| tick.value,
    );
}

fn publishers_cpu(lap: &mut Lap, subscribers: usize) {
    let (sums, bus) = (
        Sums::new(subscribers, lap.events(EVENTS / 2)),
        bus_on(Pool::new(2)),
    );
    subscribe_each(&bus, &sums, false);
    lap.cpu_time(sums.events, || {
        sums.publish(1, || |n| bus.publish(Tick::<0>::new(n)).unwrap())
    });
    bus.flush(LONG).unwrap();
    lap.idle();
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().build().unwrap()
}

fn ours_async(lap: &mut Lap) {
    let (sums, runtime) = (Sums::new(4, lap.events(EVENTS / 4)), runtime());
    let bus = bus_on(Tokio::new(runtime.handle().clone()));
    for sum in sums.iter() {
        // Leaked, so that the handler's futures borrow it and do not count references to it.
        let sum: &Sum = Box::leak(Box::new(sum));
        bus.subscribe_async::<Tick>(move |tick| async move { sum.add(tick.value) })
            .detach();
    }
    time_from_a_task(lap, &runtime, &bus, &sums);
}

fn ours_receiver(lap: &mut Lap) {
    let (sums, runtime) = (Sums::new(1, lap.events(EVENTS / 4)), runtime());
    let bus = bus_on(Inline);
    let (receiver, sum) = (bus.receiver::<Tick>(), sums.get(0));
    runtime.spawn(async move {
        while let Ok(tick) = receiver.recv_async().await {
            sum.add(tick.value);
        }
    });
    time_from_a_task(lap, &runtime, &bus, &sums);
}

fn time_from_a_task(lap: &mut Lap, runtime: &tokio::runtime::Runtime, bus: &EventBus, sums: &Sums) {
    let (events, publisher) = (sums.events, bus.clone());
    let publish = async move {
        for n in 1..=events {
            publisher.publish_async(Tick::<0>::new(n)).await.unwrap();
        }
    };
    lap.time(events, || {
        runtime.block_on(runtime.spawn(publish)).unwrap();
        sums.wait();
    });
    lap.idle();
}

/// A task for each consumer. Each gives credit back in blocks, so that none is ever overrun.
pub fn tokio_broadcast(lap: &mut Lap, consumers: usize) {
    const BLOCK: usize = CAPACITY / 4;
    let (sums, runtime) = (Sums::new(consumers, lap.events(EVENTS / 4)), runtime());
    let (sender, _) = broadcast::channel::<Tick>(CAPACITY);
    let start = |sum: Sum| {
        let (mut receiver, credit) = (
            sender.subscribe(),
            Arc::new(Semaphore::new(CAPACITY / BLOCK)),
        );
        let given = credit.clone();
        runtime.spawn(async move {
            while let Ok(tick) = receiver.recv().await {
                sum.add(tick.value);
                if (tick.value as usize).is_multiple_of(BLOCK) {
                    given.add_permits(1);
                }
            }
        });
        credit
    };
    let (credits, events, publisher): (Vec<_>, _, _) = (
        sums.iter().map(start).collect(),
        sums.events,
        sender.clone(),
    );
    let publish = async move {
        for n in 1..=events {
            for credit in credits.iter().filter(|_| n as usize % BLOCK == 1) {
                credit.acquire().await.unwrap().forget();
            }
            publisher.send(Tick::new(n)).unwrap();
        }
    };
    lap.time(events, || {
        runtime.block_on(runtime.spawn(publish)).unwrap();
        sums.wait();
    });
    lap.idle();
}

fn crossbeam_channel() -> (impl Fn(Tick) + Sync, impl Iterator<Item = Tick> + Send) {
    let (sender, receiver) = bounded(CAPACITY);
    (move |tick| sender.send(tick).unwrap(), receiver.into_iter())
}

fn std_channel() -> (impl Fn(Tick) + Sync, impl Iterator<Item = Tick> + Send) {
    let (sender, receiver) = mpsc::sync_channel(CAPACITY);
    (move |tick| sender.send(tick).unwrap(), receiver.into_iter())
}

/// A channel and a thread for each consumer.
fn channels<S: Fn(Tick) + Sync, R: Iterator<Item = Tick> + Send + 'static>(
    lap: &mut Lap,
    publishers: u64,
    consumers: usize,
    channel: fn() -> (S, R),
) {
    let sums = Sums::new(consumers, lap.events(EVENTS / consumers as u64));
    let start = |sum: Sum| {
        let (send, ticks) = channel();
        thread::spawn(move || ticks.for_each(|tick| sum.add(tick.value)));
        send
    };
    let senders: Vec<_> = sums.iter().map(start).collect();
    lap.time(sums.events, || {
        sums.publish(publishers, || {
            |n| senders.iter().for_each(|send| send(Tick::new(n)))
        });
        sums.wait();
    });
    lap.idle();
}

fn bus_crate(lap: &mut Lap, consumers: usize) {
    let (sums, mut bus) = (
        Sums::new(consumers, lap.events(EVENTS / 4)),
        bus::Bus::<Tick>::new(CAPACITY),
    );
    let readers: Vec<_> = sums.iter().map(|sum| (bus.add_rx(), sum)).collect();
    let read = |(reader, sum): (bus::BusReader<Tick>, Sum)| {
        thread::spawn(move || reader.into_iter().for_each(|tick| sum.add(tick.value)))
    };
    let threads: Vec<_> = readers.into_iter().map(read).collect();
    lap.time(sums.events, || {
        (1..=sums.events).for_each(|n| bus.broadcast(Tick::new(n)));
        sums.wait();
    });
    lap.idle();
    drop(bus);
    threads
        .into_iter()
        .for_each(|thread| thread.join().unwrap());
}

#[derive(Clone, Copy)]
struct Yielding;

impl disruptor::wait_strategies::WaitStrategy for Yielding {
    fn wait_for(&self, _: i64) {
        thread::yield_now();
    }
}

fn disruptor(lap: &mut Lap, publishers: u64, consumers: usize) {
    fn run(lap: &mut Lap, sums: &Sums, publishers: u64, ring: impl Producer<Tick> + Clone + Send) {
        let sender = || {
            let mut ring = ring.clone();
            // Its own `publish` spins on a full ring, which starves the consumers of a small machine.
            move |n| {
                while ring.try_publish(|slot| *slot = Tick::new(n)).is_err() {
                    thread::yield_now();
                }
            }
        };
        lap.time(sums.events, || {
            sums.publish(publishers, sender);
            sums.wait();
        });
        lap.idle();
    }
    let sums = Sums::new(consumers, lap.events(EVENTS));
    let handler = |sum: Sum| move |tick: &Tick, _, _| sum.add(tick.value);
    let first = disruptor::build_multi_producer(CAPACITY, Tick::default, Yielding)
        .handle_events_with(handler(sums.get(0)));
    if consumers == 1 {
        return run(lap, &sums, publishers, first.build());
    }
    let all = sums.iter().skip(2).fold(
        first.handle_events_with(handler(sums.get(1))),
        |ring, sum| ring.handle_events_with(handler(sum)),
    );
    run(lap, &sums, publishers, all.build());
}
