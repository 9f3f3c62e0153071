//! Topics in memory. Each lap subscribes to a topic that is already as full as its default retention
//! lets it be, so that it measures the steady state, with old records being dropped.

use std::time::Duration;

use tokio::runtime::Runtime;
use typebus::dispatch::{Dispatcher, PerHandler, Pool};
use typebus::{Broker, Message, Position, Start, Topic};

use crate::queued::{EVENTS, tokio_broadcast};
use crate::race::{Lap, Row, Section};
use crate::work::{LONG, Sums, Tick};

const KEPT: u64 = 1_000_000;
const SHORT_LOG: u64 = KEPT / 10;
const KEYS: u64 = 1000;
const CALL: Duration = Duration::from_millis(10);

pub fn section() -> Section {
    let fan_out = |consumers| {
        let ours = on_log(KEPT, move |lap, log| fan_out(lap, log, consumers));
        Row::new(format!("topic, 1 to {consumers}"), Some(1.0), ours)
            .rival("tokio broadcast", move |lap| {
                tokio_broadcast(lap, consumers)
            })
    };
    let rows = vec![
        fan_out(1),
        fan_out(4),
        publishers_cpu_row("a thread each", PerHandler),
        publishers_cpu_row("a pool", Pool::new(2)),
        Row::new("topic, seek in 1,000,000 records", None, on_log(KEPT, seek))
            .rival("typebus with 100,000", on_log(SHORT_LOG, seek)),
        concurrency_row("in memory", false),
        concurrency_row("on disk", true),
    ];
    Section {
        name: "topics",
        rows,
    }
}

struct Log {
    broker: Broker,
    ticks: Topic<Tick>,
}

/// A contender whose laps share a topic, which the first fills with `length` records.
fn on_log(length: u64, run: impl Fn(&mut Lap, &Log)) -> impl FnMut(&mut Lap) {
    let mut log = None;
    move |lap| {
        let log = log.get_or_insert_with(|| {
            let broker = Broker::in_memory();
            let ticks = broker.topic("ticks").create().unwrap();
            for n in 0..lap.events(length) {
                ticks.publish(Tick::new(n)).unwrap();
            }
            Log { broker, ticks }
        });
        run(lap, log);
    }
}

impl Log {
    /// Runs `lap` with a subscriber for each checksum.
    fn subscribed(&self, sums: &Sums, dispatcher: &(impl Dispatcher + Clone), lap: impl FnOnce()) {
        let subscribe = |sum: crate::work::Sum| {
            let consumer = self.ticks.consumer().dispatcher(dispatcher.clone());
            consumer.subscribe(move |tick| sum.add(tick.value)).unwrap()
        };
        let subscriptions: Vec<_> = sums.iter().map(subscribe).collect();
        lap();
        subscriptions.iter().for_each(|sub| sub.join(LONG).unwrap());
    }

    fn publish(&self, sums: &Sums) {
        for n in 1..=sums.events {
            self.ticks.publish(Tick::new(n)).unwrap();
        }
    }
}

fn fan_out(lap: &mut Lap, log: &Log, consumers: usize) {
    let sums = Sums::new(consumers, lap.events(EVENTS));
    log.subscribed(&sums, &PerHandler, || {
        lap.time(sums.events, || {
            log.publish(&sums);
            log.broker.flush(LONG).unwrap();
        });
        lap.idle();
    });
}

fn publishers_cpu_row(place: &str, dispatcher: impl Dispatcher + Clone) -> Row {
    let with = |consumers| {
        let dispatcher = dispatcher.clone();
        on_log(KEPT, move |lap, log| {
            let sums = Sums::new(consumers, lap.events(EVENTS / 4));
            log.subscribed(&sums, &dispatcher, || {
                lap.cpu_time(sums.events, || log.publish(&sums));
                log.broker.flush(LONG).unwrap();
                lap.idle();
            });
        })
    };
    let name = format!("topic, publisher's CPU, 100 subscribers on {place}");
    Row::new(name, Some(1.5), with(100)).rival("typebus with one", with(1))
}

/// The target is 50 times the rate. Each side gets records for about half a second.
fn concurrency_row(place: &str, on_disk: bool) -> Row {
    let name =
        format!("topic {place}, `concurrency(64)` on one partition, 1,000 keys, 10 ms a call");
    let ours = move |lap: &mut Lap| slow_calls(lap, on_disk, Some(64), 64 * 32);
    Row::new(name, Some(1.0 / 50.0), ours).rival("typebus without it", move |lap| {
        slow_calls(lap, on_disk, None, 32)
    })
}

fn slow_calls(lap: &mut Lap, on_disk: bool, concurrency: Option<usize>, records: u64) {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), Runtime::new().unwrap());
    let broker = match on_disk {
        true => Broker::open(&dir).unwrap(),
        false => Broker::in_memory(),
    };
    let topic = broker.topic::<String>("calls").raw().create().unwrap();
    let records = lap.events(records).max(1);
    let message = |n: u64| Message::new(n.to_string()).key(n % KEYS);
    let mut messages = (0..records).map(message).collect();
    let mut member = topic.consumer().group("race").start(Start::Earliest);
    if let Some(calls) = concurrency {
        member = member.concurrency(calls);
    }
    let subscribe = async { member.subscribe_async(|_| tokio::time::sleep(CALL)) };
    let _member = runtime.block_on(subscribe).unwrap();
    lap.time(records, || {
        topic.publish_messages(&mut messages).unwrap();
        broker.flush(LONG).unwrap();
    });
    assert_eq!(broker.stats().delivered, records);
}

/// A seek and a read, at 1,000 places spread over the whole log.
fn seek(lap: &mut Lap, log: &Log) {
    let (seeks, end) = (lap.events(50_000), log.ticks.offsets().unwrap()[0].end);
    let mut reader = log.ticks.consumer().reader().unwrap();
    lap.time(seeks, || {
        for turn in 0..seeks {
            let offset = turn * 617 % 1000 * end / 1000;
            reader
                .seek(Position {
                    partition: 0,
                    offset,
                })
                .unwrap();
            assert_eq!(reader.poll(1, LONG).unwrap()[0].value, offset);
        }
    });
}
