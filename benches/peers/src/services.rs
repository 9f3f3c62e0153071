//! Requests, keys that fail alone, and a main loop.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, mpsc, oneshot};
use typebus::{Event, EventBus, Request};

use crate::race::{Lap, Row, Section};
use crate::work::{CAPACITY, LONG, Sum, Sums, Tick};

const REQUESTS: u64 = 50_000;
const PUMPED: u64 = 400_000;
const KEYS: u64 = 1000;
const AT_A_TIME: usize = 64;
const CALL: Duration = Duration::from_millis(10);

pub fn section() -> Section {
    let rows = vec![
        Row::new("an async request and its reply", Some(1.5), ours_requests)
            .rival("tokio mpsc and oneshot", tokio_requests),
        Row::new(
            "`concurrency(64)`, 1,000 keys of which 1% fail",
            Some(1.2),
            ours_concurrent,
        )
        .rival("the healthy calls alone", ideal),
        Row::new("pumping an inbox", Some(1.5), ours_inbox)
            .rival("draining a std channel of an enum", channel_of_an_enum),
    ];
    Section {
        name: "services",
        rows,
    }
}

fn runtime() -> Runtime {
    Builder::new_multi_thread().enable_time().build().unwrap()
}

struct Echo(Tick);

impl Event for Echo {}

impl Request for Echo {
    type Reply = u64;
}

fn ours_requests(lap: &mut Lap) {
    let (sums, runtime, bus) = (
        Sums::new(1, lap.events(REQUESTS)),
        runtime(),
        EventBus::new(),
    );
    let respond = async {
        bus.on::<Echo>()
            .respond_async(|echo| async move { Ok(echo.0.value) })
    };
    let _responder = runtime.block_on(respond).unwrap();
    let (events, sum, bus) = (sums.events, sums.get(0), bus.clone());
    let ask = async move {
        for n in 1..=events {
            sum.add(bus.request_async(Echo(Tick::new(n)), LONG).await.unwrap());
        }
    };
    lap.time(events, || runtime.block_on(runtime.spawn(ask)).unwrap());
}

fn tokio_requests(lap: &mut Lap) {
    let (sums, runtime) = (Sums::new(1, lap.events(REQUESTS)), runtime());
    let (requests, mut inbox) = mpsc::channel::<(Tick, oneshot::Sender<u64>)>(CAPACITY);
    runtime.spawn(async move {
        while let Some((tick, reply)) = inbox.recv().await {
            reply.send(tick.value).unwrap();
        }
    });
    let (events, sum) = (sums.events, sums.get(0));
    let ask = async move {
        for n in 1..=events {
            let (reply, answer) = oneshot::channel();
            requests.send((Tick::new(n), reply)).await.unwrap();
            sum.add(answer.await.unwrap());
        }
    };
    lap.time(events, || runtime.block_on(runtime.spawn(ask)).unwrap());
}

fn fails(key: u64) -> bool {
    key % 100 == 1
}

/// Three events for each key, and how many of them are for healthy keys.
fn calls(lap: &Lap) -> (impl Iterator<Item = Tick> + use<>, u32) {
    let ticks = (0..lap.events(3 * KEYS)).map(|n| Tick {
        key: n % KEYS,
        ..Tick::new(n)
    });
    let healthy = ticks.clone().filter(|tick| !fails(tick.key)).count();
    (ticks, healthy as u32)
}

fn ours_concurrent(lap: &mut Lap) {
    let ((ticks, healthy), runtime, bus) = (calls(lap), runtime(), EventBus::new());
    let done = Arc::new(Semaphore::new(0));
    let counted = done.clone();
    let handle = move |tick: Arc<Tick>| {
        let done = counted.clone();
        async move {
            tokio::time::sleep(CALL).await;
            anyhow::ensure!(!fails(tick.key), "this key fails");
            done.add_permits(1);
            Ok(())
        }
    };
    let patient = bus.on::<Tick>().attempts(2).backoff(LONG).max_backoff(LONG);
    let handler =
        runtime.block_on(async { patient.concurrency(AT_A_TIME).subscribe_async(handle) });
    lap.time(healthy.into(), || {
        ticks.for_each(|tick| bus.publish(tick).unwrap());
        runtime
            .block_on(done.acquire_many(healthy))
            .unwrap()
            .forget();
    });
    handler.unwrap().abort();
}

/// The same sleeps, shared evenly between 64 tasks. So the timer's rounding counts on both sides.
fn ideal(lap: &mut Lap) {
    let ((_, healthy), runtime) = (calls(lap), runtime());
    let start = |first| {
        runtime.spawn(async move {
            for _ in (first..healthy as usize).step_by(AT_A_TIME) {
                tokio::time::sleep(CALL).await;
            }
        })
    };
    lap.time(healthy.into(), || {
        let tasks: Vec<_> = (0..AT_A_TIME).map(start).collect();
        tasks
            .into_iter()
            .for_each(|task| runtime.block_on(task).unwrap());
    });
}

/// Sends two types in turn, 500 events to a frame, and times only the frames' `drain`.
fn time_frames(lap: &mut Lap, send: impl Fn(u64, u64), mut drain: impl FnMut(&mut Sum)) {
    let sums = Sums::new(1, lap.events(PUMPED));
    let (mut state, mut spent) = (sums.get(0), Duration::ZERO);
    for first in (1..sums.events).step_by(500) {
        (first..(first + 500).min(sums.events))
            .step_by(2)
            .for_each(|n| send(n, n + 1));
        let start = std::time::Instant::now();
        drain(black_box(&mut state));
        spent += start.elapsed();
    }
    lap.record("", spent.as_nanos() as f64 / sums.events as f64);
}

fn ours_inbox(lap: &mut Lap) {
    let bus = EventBus::new();
    let inbox = bus.inbox::<Sum>();
    let _first = inbox.subscribe::<Tick<0>>(|sum, tick| sum.add(tick.value));
    let _second = inbox.subscribe::<Tick<1>>(|sum, tick| sum.add(tick.value));
    let send = |first, second| {
        bus.publish(Tick::<0>::new(first)).unwrap();
        bus.publish(Tick::<1>::new(second)).unwrap();
    };
    time_frames(lap, send, |sum| _ = inbox.pump(sum, usize::MAX));
}

fn channel_of_an_enum(lap: &mut Lap) {
    enum Message {
        First(Tick<0>),
        Second(Tick<1>),
    }
    let (sender, receiver) = std::sync::mpsc::channel();
    let send = |first, second| {
        sender.send(Message::First(Tick::new(first))).unwrap();
        sender.send(Message::Second(Tick::new(second))).unwrap();
    };
    time_frames(lap, send, |sum| {
        for message in receiver.try_iter() {
            match message {
                Message::First(tick) => sum.add(tick.value),
                Message::Second(tick) => sum.add(tick.value),
            }
        }
    });
}
