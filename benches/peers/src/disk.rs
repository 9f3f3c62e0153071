//! The disk store against plain files and the `commitlog` crate, with records of 256 bytes.
//!
//! The files are in the system's temporary directory, and reads come from the page cache.

use std::cell::LazyCell;
use std::fs::File;
use std::hint::black_box;
use std::io::{BufWriter, Read, Write};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use commitlog::message::{HEADER_SIZE, MessageBuf, MessageSet};
use commitlog::{CommitLog, LogOptions, ReadLimit};
use serde::{Deserialize, Serialize};
use tempfile::{TempDir, tempdir};
use typebus::{
    Broker, BrokerConfig, Codec, DiskDir, Event, Fsync, Position, Start, StoreKind, Topic,
    TopicBuilder,
};

use crate::race::{Lap, Row, Section};

const SIZE: usize = 256;
const BATCH: usize = 1_000;
const RECORDS: u64 = 200_000;
/// One batch, of which every byte is 1.
static BYTES: [u8; SIZE * BATCH] = [1; SIZE * BATCH];

pub fn section() -> Section {
    let append = |lap: &mut Lap| append(lap, borrowed, false);
    let replay = || on_store(RECORDS, replay);
    let rows = vec![
        Row::new("append in batches, no fsync", Some(2.0), append)
            .rival("plain `write`", |lap| plain_append(lap, false)),
        Row::new("append in batches, against a log", Some(1.0), append)
            .rival("commitlog", |lap| commitlog_append(lap, borrowed)),
        Row::new(
            "append a `Vec<u8>` made for each record",
            Some(1.0),
            |lap| self::append(lap, owned, false),
        )
        .rival("commitlog", |lap| commitlog_append(lap, owned))
        .also("`BufWriter`", buffered_append),
        Row::new("append in batches, then fsync", None, |lap| {
            self::append(lap, borrowed, true)
        })
        .rival("plain `write`", |lap| plain_append(lap, true)),
        Row::new("replay as `Vec<u8>` events", Some(2.0), replay())
            .rival("plain `read`", plain_replay())
            .also("`DiskDir::verify`", on_store(RECORDS, verify)),
        Row::new("replay, against a log", Some(1.0), replay())
            .rival("commitlog, borrowing", commitlog_replay(sum_borrowed)),
        Row::new("replay, each record an owned value", Some(1.2), replay())
            .rival("commitlog, into `Vec<u8>`", commitlog_replay(sum_owned)),
        checking("JSON", TopicBuilder::json),
        checking("postcard", TopicBuilder::postcard),
        Row::new("16 publishers, fsync always", Some(1.0 / 6.0), |lap| {
            publishers(lap, 16)
        })
        .rival("one publisher", |lap| publishers(lap, 1)),
        tenfold("open 1,000,000 records", open),
        tenfold("seek in 1,000,000 records and read one", seek),
        Row::new(
            "a group drains 10,000 partitions, each",
            Some(1.25),
            drain(10_000),
        )
        .rival("a tenth as many", drain(1_000)),
        Row::new("make a topic beside 5,000", Some(1.25), make_topics(5_000))
            .rival("a tenth as many", make_topics(500)),
    ];
    Section { name: "disk", rows }
}

fn tenfold(name: &str, run: fn(&mut Lap, &Path, u64)) -> Row {
    Row::new(name, Some(1.25), on_store(1_000_000, run))
        .rival("a tenth as many", on_store(100_000, run))
}

/// A record that is already bytes, as it is for the rivals.
struct Bytes<B>(B);

impl<B: Send + Sync + 'static> Event for Bytes<B> {}

fn borrowed(bytes: &'static [u8]) -> Bytes<&'static [u8]> {
    Bytes(bytes)
}

fn owned(bytes: &'static [u8]) -> Bytes<Vec<u8>> {
    Bytes(bytes.to_vec())
}

/// What `.raw()` does for a `Vec<u8>`.
struct AsTheyAre;

impl<B: AsRef<[u8]>> Codec<Bytes<B>> for AsTheyAre {
    fn encode(&self, event: &Bytes<B>, out: &mut Vec<u8>) -> anyhow::Result<()> {
        Ok(out.write_all(event.0.as_ref())?)
    }

    fn encoded<'a>(&self, event: &'a Bytes<B>) -> Option<&'a [u8]> {
        Some(event.0.as_ref())
    }

    fn decode(&self, _: &[u8]) -> anyhow::Result<Bytes<B>> {
        anyhow::bail!("they are read back as `Vec<u8>`")
    }
}

fn broker(dir: &Path, fsync: Fsync) -> Broker {
    let mut config = BrokerConfig::default();
    (config.store, config.path, config.fsync) = (StoreKind::Disk, Some(dir.into()), fsync);
    Broker::from_config(config).unwrap()
}

fn topic(dir: &Path, fsync: Fsync) -> Topic<Vec<u8>> {
    let topic = broker(dir, fsync).topic::<Vec<u8>>("race");
    topic.raw().create().unwrap()
}

/// Hands `write` each batch of `records`, as a program would have made it.
fn batches<E>(records: u64, event: fn(&'static [u8]) -> E, mut write: impl FnMut(&mut Vec<E>)) {
    let mut batch = Vec::new();
    for _ in 0..records / BATCH as u64 {
        batch.extend(BYTES.chunks(SIZE).map(event));
        write(&mut batch);
        batch.clear();
    }
}

fn append<B>(lap: &mut Lap, event: fn(&'static [u8]) -> Bytes<B>, sync: bool)
where
    B: AsRef<[u8]> + Send + Sync + 'static,
{
    let (dir, records) = (tempdir().unwrap(), lap.events(RECORDS));
    let broker = broker(dir.path(), Fsync::Never);
    let topic = broker.topic("race").codec(AsTheyAre).create().unwrap();
    lap.time(records, || {
        batches(records, event, |batch| {
            drop(topic.publish_batch(batch).unwrap())
        });
        if sync {
            broker.shutdown(crate::work::LONG).unwrap();
        }
    });
    assert_eq!(topic.offsets().unwrap()[0].end, records);
}

fn plain_append(lap: &mut Lap, sync: bool) {
    let (mut file, records) = (tempfile::tempfile().unwrap(), lap.events(RECORDS));
    lap.time(records, || {
        (0..records / BATCH as u64).for_each(|_| file.write_all(&BYTES).unwrap());
        if sync {
            file.sync_data().unwrap();
        }
    });
    assert_eq!(file.metadata().unwrap().len(), records * SIZE as u64);
}

fn buffered_append(lap: &mut Lap) {
    let (file, records) = (tempfile::tempfile().unwrap(), lap.events(RECORDS));
    let mut out = BufWriter::with_capacity(BYTES.len(), &file);
    lap.time(records, || {
        batches(records, owned, |batch| {
            batch.iter().for_each(|it| out.write_all(&it.0).unwrap());
            out.flush().unwrap();
        });
    });
    assert_eq!(file.metadata().unwrap().len(), records * SIZE as u64);
}

fn fill<B: AsRef<[u8]>>(log: &mut CommitLog, records: u64, event: fn(&'static [u8]) -> Bytes<B>) {
    let mut messages = MessageBuf::default();
    batches(records, event, |batch| {
        messages.clear();
        batch.iter().for_each(|it| messages.push(&it.0).unwrap());
        log.append(&mut messages).unwrap();
    });
}

fn commitlog_append<B: AsRef<[u8]>>(lap: &mut Lap, event: fn(&'static [u8]) -> Bytes<B>) {
    let (dir, records) = (tempdir().unwrap(), lap.events(RECORDS));
    let mut log = CommitLog::new(LogOptions::new(&dir)).unwrap();
    lap.time(records, || fill(&mut log, records, event));
    assert_eq!(log.next_offset(), records);
}

/// Runs each lap on one closed store, which is filled before the first.
fn on_store(records: u64, run: fn(&mut Lap, &Path, u64)) -> impl FnMut(&mut Lap) {
    let mut store: Option<TempDir> = None;
    move |lap| {
        let records = lap.events(records);
        let dir = store.get_or_insert_with(|| {
            let dir = tempdir().unwrap();
            let topic = topic(dir.path(), Fsync::Never);
            batches(records, <[u8]>::to_vec, |batch| {
                drop(topic.publish_batch(batch).unwrap())
            });
            dir
        });
        run(lap, dir.path(), records);
    }
}

fn replay(lap: &mut Lap, dir: &Path, records: u64) {
    let consumer = topic(dir, Fsync::Never).consumer().start(Start::Earliest);
    let (mut reader, mut sum) = (consumer.reader().unwrap(), 0);
    lap.time(records, || {
        for _ in 0..records / BATCH as u64 {
            let polled = reader.poll(BATCH, Duration::ZERO).unwrap();
            sum += polled.iter().map(|it| u64::from(it[0])).sum::<u64>();
        }
    });
    assert_eq!(sum, records);
}

/// Reading, checking and parsing every record, with no event made of it.
fn verify(lap: &mut Lap, dir: &Path, records: u64) {
    let dir = DiskDir::open(dir).unwrap();
    lap.time(records, || assert_eq!(dir.verify().unwrap(), []));
}

fn plain_replay() -> impl FnMut(&mut Lap) {
    let dir = LazyCell::new(|| {
        let dir = tempdir().unwrap();
        let mut file = File::create(dir.path().join("plain")).unwrap();
        (0..RECORDS / BATCH as u64).for_each(|_| file.write_all(&BYTES).unwrap());
        file.sync_data().unwrap();
        dir
    });
    move |lap| {
        let mut file = File::open(dir.path().join("plain")).unwrap();
        let (records, mut buf, mut sum) = (lap.events(RECORDS), BYTES.to_vec(), 0);
        lap.time(records, || {
            for _ in 0..records / BATCH as u64 {
                file.read_exact(&mut buf).unwrap();
                sum += buf.chunks(SIZE).map(|it| u64::from(it[0])).sum::<u64>();
            }
        });
        assert_eq!(sum, records);
    }
}

fn sum_borrowed(read: &MessageBuf) -> u64 {
    read.iter().map(|it| u64::from(it.payload()[0])).sum()
}

/// A batch of owned values, as `poll` returns.
fn sum_owned(read: &MessageBuf) -> u64 {
    let mut owned = Vec::with_capacity(read.len());
    owned.extend(read.iter().map(|it| it.payload().to_vec()));
    black_box(&owned).iter().map(|it| u64::from(it[0])).sum()
}

fn commitlog_replay(sum_of: fn(&MessageBuf) -> u64) -> impl FnMut(&mut Lap) {
    let filled = LazyCell::new(|| {
        let dir = tempdir().unwrap();
        let mut log = CommitLog::new(LogOptions::new(&dir)).unwrap();
        fill(&mut log, RECORDS, borrowed);
        log.flush().unwrap();
        (log, dir)
    });
    move |lap| {
        let (log, records, mut sum) = (&filled.0, lap.events(RECORDS), 0);
        lap.time(records, || {
            while sum < records {
                let limit = ReadLimit::max_bytes(BATCH * (SIZE + HEADER_SIZE));
                let read = log.read(sum, limit).unwrap();
                assert!(!read.is_empty());
                sum += sum_of(&read);
            }
        });
    }
}

fn publishers(lap: &mut Lap, threads: u64) {
    let (dir, each) = (tempdir().unwrap(), lap.events(400));
    let topic = topic(dir.path(), Fsync::Always);
    let publish = || {
        for _ in 0..each {
            topic.publish(BYTES[..SIZE].to_vec()).unwrap();
        }
    };
    lap.time(threads * each, || {
        thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(publish))));
    });
    assert_eq!(topic.offsets().unwrap()[0].end, threads * each);
}

fn open(lap: &mut Lap, dir: &Path, records: u64) {
    let (times, mut opening) = (lap.events(20), Duration::ZERO);
    for _ in 0..times {
        let start = Instant::now();
        let topic = topic(dir, Fsync::Always);
        opening += start.elapsed();
        assert_eq!(topic.offsets().unwrap()[0].end, records);
    }
    lap.record("", opening.as_nanos() as f64 / times as f64);
}

fn seek(lap: &mut Lap, dir: &Path, records: u64) {
    let mut reader = topic(dir, Fsync::Never).consumer().reader().unwrap();
    let (partition, seeks) = (0, lap.events(1_000));
    lap.time(seeks, || {
        for offset in (0..seeks).map(|n| n * 2_654_435_761 % records) {
            reader.seek(Position { partition, offset }).unwrap();
            assert_eq!(reader.poll(1, Duration::ZERO).unwrap()[0].offset(), offset);
        }
    });
}

#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
    customer: String,
    total: f64,
    items: Vec<(u32, u16)>,
}
impl Event for Order {}

type Orders = TopicBuilder<Order>;

/// What the check at publish costs where it shows most: in batches, with no fsync.
fn checking(format: &str, codec: fn(Orders) -> Orders) -> Row {
    let append = move |lap: &mut Lap, check| {
        let (dir, records) = (tempdir().unwrap(), lap.events(RECORDS / 4));
        let topic = codec(broker(dir.path(), Fsync::Never).topic("race"));
        let topic = topic.check_on_publish(check).create().unwrap();
        let order = |id| Order {
            id,
            customer: "customer-4711".into(),
            total: id as f64 * 1.19,
            items: vec![(1_001, 2), (20_002, 1), (300_003, 12)],
        };
        lap.time(records, || {
            for first in (0..records).step_by(BATCH) {
                let mut batch = (first..first + BATCH as u64).map(order).collect();
                topic.publish_batch(&mut batch).unwrap();
            }
        });
        assert_eq!(topic.offsets().unwrap()[0].end, records);
    };
    let name = format!("append {format} in batches, checked");
    Row::new(name, None, move |lap| append(lap, true))
        .rival("unchecked", move |lap| append(lap, false))
}

/// A new group handles the one record that each partition holds, marking its commit after each.
fn drain(partitions: u64) -> impl FnMut(&mut Lap) {
    let mut store = None;
    move |lap| {
        let partitions = lap.events(partitions);
        let (broker, topic, _dir) = store.get_or_insert_with(|| {
            let dir = tempdir().unwrap();
            let broker = broker(dir.path(), Fsync::Never);
            let topic = broker.topic::<Vec<u8>>("race").raw();
            let topic = topic.partitions(partitions as u32).create().unwrap();
            let mut one_each = vec![vec![1; SIZE]; partitions as usize];
            topic.publish_batch(&mut one_each).unwrap();
            (broker, topic, dir)
        });
        topic.reset_group("g", Start::Earliest).unwrap();
        let mut member = None;
        lap.time(partitions, || {
            member = topic.consumer().group("g").subscribe(|_| ()).ok();
            broker.flush(crate::work::LONG).unwrap();
        });
        let member = member.unwrap();
        assert!(topic.lag("g").unwrap().iter().all(|it| it.committed == 1));
        member.join(crate::work::LONG).unwrap();
    }
}

fn make_topics(existing: u64) -> impl FnMut(&mut Lap) {
    let mut store = None;
    move |lap| {
        let make = |broker: &Broker, name: String| {
            broker.topic::<String>(name).raw().create().unwrap();
        };
        let (broker, _dir) = store.get_or_insert_with(|| {
            let dir = tempdir().unwrap();
            let broker = broker(dir.path(), Fsync::Never);
            (0..lap.events(existing)).for_each(|n| make(&broker, format!("old-{n}")));
            (broker, dir)
        });
        let count = lap.events(300);
        let names = || (0..count).map(|n| format!("new-{n}"));
        lap.time(count, || names().for_each(|name| make(broker, name)));
        names().for_each(|name| broker.delete_topic(&name).unwrap());
    }
}
