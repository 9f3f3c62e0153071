//! The Kafka store against bare rdkafka with the same settings, taking turns on one cluster:
//!
//! ```sh
//! tests/kafka/cluster run cargo bench --features kafka --bench kafka
//! ```
//!
//! A ratio is the peer's time over ours within a round, so above 1 we are faster. A word after
//! `--` runs only the races whose names hold it. `--quick` runs one short round, to check the
//! races or to profile them.

use std::env;
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::DeliveryResult;
use rdkafka::producer::{BaseRecord, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Message};
use serde::{Deserialize, Serialize};
use typebus::{Broker, BrokerConfig, Codec, Event, Key, Start, Topic};

const PARTITIONS: u32 = 6;
const BATCH: u64 = 10_000;
const LONG: Duration = Duration::from_secs(60);

static QUICK: LazyLock<bool> = LazyLock::new(|| env::args().any(|word| word == "--quick"));
/// In one round of publishing.
static PUBLISHED: LazyLock<u64> = LazyLock::new(|| if *QUICK { BATCH } else { 100_000 });
/// In one round of consuming.
static CONSUMED: LazyLock<u64> = LazyLock::new(|| if *QUICK { 50_000 } else { 500_000 });

/// What the store sets, spelt out for the peer.
const PRODUCER: &[(&str, &str)] = &[
    ("enable.idempotence", "true"),
    ("acks", "all"),
    ("linger.ms", "1"),
    ("partitioner", "murmur2"),
];
const CONSUMER: &[(&str, &str)] = &[
    ("partition.assignment.strategy", "cooperative-sticky"),
    ("heartbeat.interval.ms", "500"),
    ("auto.commit.interval.ms", "500"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "earliest"),
    ("enable.partition.eof", "true"),
    ("check.crcs", "true"),
    ("fetch.queue.backoff.ms", "10"),
    ("fetch.wait.max.ms", "100"),
];

/// 256 bytes, of which the first 8 are the key.
struct Sample([u8; 256]);

impl Sample {
    fn new(number: u64) -> Self {
        let mut bytes = [7; 256];
        bytes[..8].copy_from_slice(&number.to_be_bytes());
        Self(bytes)
    }

    fn id(&self) -> [u8; 8] {
        self.0[..8].try_into().expect("8 bytes")
    }
}

impl Event for Sample {
    fn key(&self) -> Option<Key<'_>> {
        Some(u64::from_be_bytes(self.id()).into())
    }
}

struct Verbatim;

impl Codec<Sample> for Verbatim {
    fn encode(&self, sample: &Sample, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(&sample.0);
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Result<Sample> {
        Ok(Sample(bytes.try_into()?))
    }
}

fn batches(records: u64) -> impl Iterator<Item = Vec<Sample>> {
    (0..records / BATCH).map(|n| (n * BATCH..(n + 1) * BATCH).map(Sample::new).collect())
}

fn bare(servers: &str, settings: &[(&str, &str)]) -> ClientConfig {
    let all = settings
        .iter()
        .copied()
        .chain([("bootstrap.servers", servers)]);
    all.map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Says when a whole batch has been acknowledged.
struct Acknowledgements(AtomicU64, mpsc::Sender<()>);

impl ClientContext for Acknowledgements {}

impl ProducerContext for Acknowledgements {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        assert!(result.is_ok());
        if (self.0.fetch_add(1, Relaxed) + 1).is_multiple_of(BATCH) {
            self.1.send(()).expect("the publisher waits");
        }
    }
}

fn publish(topic: &Topic<Sample>, records: u64) -> Result<Duration> {
    let start = Instant::now();
    for mut batch in batches(records) {
        topic.publish_batch(&mut batch)?;
    }
    Ok(start.elapsed())
}

fn publish_bare(
    producer: &ThreadedProducer<Acknowledgements>,
    acknowledged: &mpsc::Receiver<()>,
    topic: &str,
) -> Result<Duration> {
    let start = Instant::now();
    for batch in batches(*PUBLISHED) {
        for sample in &batch {
            let key = sample.id();
            let record = BaseRecord::to(topic).key(&key).payload(&sample.0);
            producer.send(record).map_err(|(error, _)| error)?;
        }
        acknowledged.recv_timeout(LONG)?;
    }
    Ok(start.elapsed())
}

#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
    customer: String,
    total: f64,
    items: Vec<(u32, u16)>,
}

impl Event for Order {}

fn publish_orders(topic: &Topic<Order>) -> Result<Duration> {
    let order = |id| Order {
        id,
        customer: "customer-4711".into(),
        total: id as f64 * 1.19,
        items: vec![(1_001, 2), (20_002, 1), (300_003, 12)],
    };
    let start = Instant::now();
    for first in (0..*PUBLISHED).step_by(BATCH as usize) {
        topic.publish_batch(&mut (first..first + BATCH).map(order).collect())?;
    }
    Ok(start.elapsed())
}

/// From the first record to the last, which leaves out joining the group.
fn consume(topic: &Topic<Sample>, group: &str) -> Result<Duration> {
    let (times, timed) = mpsc::channel();
    let (count, total) = (AtomicU64::new(0), *CONSUMED);
    // One group for all rounds: a new one makes a dead-letter topic, which keeps the brokers busy.
    topic.reset_group(group, Start::Earliest)?;
    let member = topic.consumer().group(group);
    let subscription = member.subscribe(move |sample| {
        black_box(sample.event());
        // One thread counts, so this is as cheap as the peer's own counter.
        let seen = count.load(Relaxed) + 1;
        count.store(seen, Relaxed);
        if seen == 1 || seen == total {
            times.send(Instant::now()).expect("the benchmark waits");
        }
    })?;
    let (first, last) = (timed.recv_timeout(LONG)?, timed.recv_timeout(LONG)?);
    subscription.join(LONG)?;
    Ok(last - first)
}

/// With `whole` the peer takes all that a `Record` holds. Without, it takes only the value, and
/// saves the client's parsing of headers, which allocates even when there are none.
fn consume_bare(servers: &str, topic: &str, group: &str, whole: bool) -> Result<Duration> {
    let consumer: BaseConsumer = bare(servers, CONSUMER).set("group.id", group).create()?;
    consumer.subscribe(&[topic])?;
    let (mut first, mut count, total) = (None, 0, *CONSUMED);
    while count < total {
        let record = match consumer.poll(LONG) {
            None | Some(Err(KafkaError::PartitionEOF(_))) => continue,
            Some(record) => record?,
        };
        black_box(&Verbatim.decode(record.payload().unwrap_or_default())?);
        if whole {
            black_box((record.key(), record.timestamp(), record.headers()));
        }
        consumer.store_offset_from_message(&record)?;
        first.get_or_insert_with(Instant::now);
        count += 1;
    }
    Ok(first.context("no record")?.elapsed())
}

/// The time for each record of a handler that sleeps 10 ms, leaving out joining the group.
fn slow_calls(topic: &Topic<Sample>, concurrency: Option<usize>) -> Result<Duration> {
    let (runtime, (times, timed)) = (tokio::runtime::Runtime::new()?, mpsc::channel());
    let (group, records) = (
        format!("{}-group", topic.name()),
        32 * concurrency.unwrap_or(1),
    );
    topic.reset_group(&group, Start::Earliest)?;
    let mut member = topic.consumer().group(group);
    if let Some(calls) = concurrency {
        member = member.concurrency(calls);
    }
    let _inside = runtime.enter();
    let subscription = member.subscribe_async(move |_| {
        let (times, began) = (times.clone(), Instant::now());
        async move {
            tokio::time::sleep(Duration::from_millis(10)).await;
            Ok(times.send(began..Instant::now())?)
        }
    })?;
    let calls = (0..records).map(|_| timed.recv_timeout(LONG));
    let calls = calls.collect::<Result<Vec<_>, _>>()?;
    subscription.join(LONG)?;
    Ok((calls[records - 1].end - calls[0].start) / records as u32)
}

fn race(
    name: &str,
    records: u64,
    ours: impl Fn(usize) -> Result<Duration>,
    peer: impl Fn(usize) -> Result<Duration>,
) -> Result<()> {
    let filter = env::args().skip(1).find(|word| !word.starts_with('-'));
    if filter.is_some_and(|filter| !name.contains(&filter)) {
        return Ok(());
    }
    let mut rounds = Vec::new();
    // The first round only warms the brokers.
    let timed = if *QUICK { 1 } else { 15 };
    for round in 0..=timed {
        let (ours, peer) = match round % 2 {
            0 => (ours(round)?, peer(round)?),
            _ => peer(round).and_then(|peer| Ok((ours(round)?, peer)))?,
        };
        rounds.push((ours.as_secs_f64(), peer.as_secs_f64()));
    }
    let sorted = |of: &dyn Fn(&(f64, f64)) -> f64| {
        let mut values: Vec<_> = rounds[1..].iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let ours = sorted(&|(ours, _)| records as f64 / ours)[timed / 2];
    let peer = sorted(&|(_, peer)| records as f64 / peer)[timed / 2];
    let ratios = sorted(&|(ours, peer)| peer / ours);
    let (least, median, most) = (ratios[0], ratios[timed / 2], ratios[timed - 1]);
    println!("| {name} | {ours:.0} | {peer:.0} | {median:.2} | {least:.2} to {most:.2} |");
    Ok(())
}

fn main() -> Result<()> {
    let servers =
        env::var("KAFKA_BOOTSTRAP").context("run it through `tests/kafka/cluster run`")?;
    let config = format!("store = 'kafka'\nbootstrap_servers = '{servers}'");
    let broker = Broker::from_config(toml::from_str::<BrokerConfig>(&config)?)?;
    let create = |name: &str| {
        let topic = broker.topic(format!("bench-{}-{name}", std::process::id()));
        topic.partitions(PARTITIONS).codec(Verbatim).create()
    };
    let (written, read) = (create("written")?, create("read")?);
    publish(&read, *CONSUMED)?;

    println!(
        "| records a second | typebus | rdkafka | median ratio | range |\n|---|---|---|---|---|"
    );
    let (done, acknowledged) = mpsc::channel();
    let context = Acknowledgements(AtomicU64::new(0), done);
    let producer = bare(&servers, PRODUCER).create_with_context(context)?;
    race(
        "batched publish",
        *PUBLISHED,
        |_| publish(&written, *PUBLISHED),
        |_| publish_bare(&producer, &acknowledged, written.name()),
    )?;
    drop(producer);
    let orders = |check| {
        let topic = broker.topic(format!("bench-{}-orders", std::process::id()));
        let topic = topic.partitions(PARTITIONS).json();
        topic.check_on_publish(check).create()
    };
    let (checked, unchecked) = (orders(true)?, orders(false)?);
    race(
        "batched publish of JSON, checked; the peer is typebus unchecked",
        *PUBLISHED,
        |_| publish_orders(&checked),
        |_| publish_orders(&unchecked),
    )?;
    for (name, whole) in [
        ("group consumption, whole records", true),
        ("group consumption, peer takes values only", false),
    ] {
        let group = |who, round| format!("{}-{who}-{whole}-{round}", read.name());
        race(
            name,
            *CONSUMED,
            |_| consume(&read, &group("ours", 0)),
            |round| consume_bare(&servers, read.name(), &group("peer", round), whole),
        )?;
    }

    let slow = broker.topic(format!("bench-{}-slow", std::process::id()));
    let slow = slow.codec(Verbatim).create()?;
    slow.publish_batch(&mut (0..3000).map(|n| Sample::new(n % 1000)).collect())?;
    race(
        "`concurrency(64)` on one partition, 10 ms a call; the peer is typebus without it",
        1,
        |_| slow_calls(&slow, Some(64)),
        |_| slow_calls(&slow, None),
    )?;

    broker.delete_topic(slow.name())?;
    broker.delete_topic(checked.name())?;
    broker.delete_topic(written.name())?;
    Ok(broker.delete_topic(read.name())?)
}
