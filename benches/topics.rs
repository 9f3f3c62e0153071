//! Topics in memory: publishing, fan-out against tokio's broadcast channel, seeking, and costs that
//! must not grow with the number of groups or partitions.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use crossbeam::utils::CachePadded;
use typebus::dispatch::Pool;
use typebus::{Broker, Event, Position, Reader, Start, Topic, WhenFull};

const PATIENCE: Duration = Duration::from_secs(60);
/// Events between flushes: fewer than a topic keeps by default, so that none is lost.
const ROUND: u64 = 500_000;
const CHANNEL_CAPACITY: u64 = 1024;

#[derive(Clone, Copy)]
struct Tick([u64; 4]);
impl Event for Tick {}

/// A sum that one thread writes.
#[derive(Default)]
struct Sum(CachePadded<AtomicU64>);

impl Sum {
    fn add(&self, amount: u64) {
        self.0
            .store(self.0.load(Relaxed).wrapping_add(amount), Release);
    }
}

fn sums(count: usize) -> Vec<Arc<Sum>> {
    (0..count).map(|_| Arc::default()).collect()
}

fn verify(sums: &[Arc<Sum>], published: u64) {
    let expected = (0..published).fold(0, u64::wrapping_add);
    assert!(sums.iter().all(|sum| sum.0.load(Acquire) == expected));
}

/// A topic with subscribers that sum what they get.
struct Fan {
    broker: Broker,
    ticks: Topic<Tick>,
    sums: Vec<Arc<Sum>>,
    published: u64,
}

impl Fan {
    fn new(subscribers: usize, pool: Option<Pool>) -> Self {
        let broker = Broker::in_memory();
        let ticks = broker.topic::<Tick>("ticks").create().unwrap();
        let sums = sums(subscribers);
        for sum in sums.clone() {
            let consumer = pool
                .iter()
                .fold(ticks.consumer(), |c, pool| c.dispatcher(pool.clone()));
            consumer
                .subscribe(move |tick| sum.add(tick.0[0]))
                .unwrap()
                .detach();
        }
        Self {
            broker,
            ticks,
            sums,
            published: 0,
        }
    }

    /// Publishes `count` events and waits until all are handled.
    fn run(&mut self, count: u64) {
        let end = self.published + count;
        while self.published < end {
            let round = self.published..end.min(self.published + ROUND);
            self.published = round.end;
            for n in round {
                self.ticks.publish(Tick([n; 4])).unwrap();
            }
            self.broker.flush(PATIENCE).unwrap();
        }
    }
}

impl Drop for Fan {
    fn drop(&mut self) {
        verify(&self.sums, self.published);
    }
}

/// The CPU time that this thread has used.
#[cfg(unix)]
fn thread_cpu() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

#[cfg(unix)]
fn publisher_cpu(c: &mut Criterion) {
    let mut group = c.benchmark_group("topic/publisher_cpu");
    for (name, pooled) in [("threads", false), ("pool", true)] {
        for subscribers in [1, 100] {
            let mut fan = Fan::new(subscribers, pooled.then(|| Pool::new(2)));
            group.bench_function(BenchmarkId::new(name, subscribers), |b| {
                b.iter_custom(|count| {
                    let start = thread_cpu();
                    fan.run(count);
                    thread_cpu() - start
                });
            });
        }
    }
}

#[cfg(not(unix))]
fn publisher_cpu(_: &mut Criterion) {}

/// The same work on a broadcast channel, whose sender waits rather than let a receiver lag.
fn broadcast(subscribers: usize, count: u64) -> Duration {
    let (sender, _) = tokio::sync::broadcast::channel::<Tick>(CHANNEL_CAPACITY as usize);
    let (sums, taken) = (sums(subscribers), sums(subscribers));
    let start = Instant::now();
    thread::scope(|scope| {
        for (sum, taken) in sums.iter().zip(&taken) {
            let mut receiver = sender.subscribe();
            scope.spawn(move || {
                for _ in 0..count {
                    sum.add(receiver.blocking_recv().unwrap().0[0]);
                    taken.add(1);
                }
            });
        }
        let mut allowed = 0;
        for n in 0..count {
            while n >= allowed {
                let slowest = taken.iter().map(|taken| taken.0.load(Acquire)).min();
                allowed = slowest.unwrap() + CHANNEL_CAPACITY;
                if n >= allowed {
                    thread::yield_now();
                }
            }
            assert!(sender.send(Tick([n; 4])).is_ok());
        }
    });
    let elapsed = start.elapsed();
    verify(&sums, count);
    elapsed
}

fn fan_out(c: &mut Criterion) {
    let mut group = c.benchmark_group("topic/fan_out");
    for subscribers in [1, 4] {
        let mut fan = Fan::new(subscribers, None);
        group.bench_function(BenchmarkId::new("typebus", subscribers), |b| {
            b.iter_custom(|count| {
                let start = Instant::now();
                fan.run(count);
                start.elapsed()
            });
        });
        group.bench_function(BenchmarkId::new("tokio_broadcast", subscribers), |b| {
            b.iter_custom(|count| broadcast(subscribers, count));
        });
    }
}

/// A seek and a read, among 1,000 places spread over the whole log.
fn seek(c: &mut Criterion) {
    let mut group = c.benchmark_group("topic/seek");
    for length in [100_000, 1_000_000] {
        let mut fan = Fan::new(0, None);
        fan.run(length);
        let (mut reader, mut turn) = (fan.ticks.consumer().reader().unwrap(), 0);
        group.bench_function(BenchmarkId::from_parameter(length), |b| {
            b.iter(|| {
                turn = (turn + 617) % 1000;
                let offset = turn * (length / 1000);
                reader
                    .seek(Position {
                        partition: 0,
                        offset,
                    })
                    .unwrap();
                let records = reader.poll(1, Duration::ZERO).unwrap();
                assert_eq!(black_box(records)[0].0[0], offset);
            });
        });
    }
}

fn read_and_commit(reader: &mut Reader<Tick>) {
    assert_eq!(reader.poll(1, Duration::ZERO).unwrap().len(), 1);
    reader.commit().unwrap();
}

/// Every group reads and commits one record that is kept until read.
fn many_groups(c: &mut Criterion) {
    let mut group = c.benchmark_group("topic/until_read_groups");
    for groups in [1_000, 10_000] {
        let ticks = Broker::in_memory().topic::<Tick>("ticks");
        let ticks = ticks
            .retain_until_read(100, WhenFull::Reject)
            .create()
            .unwrap();
        let join = |n| ticks.consumer().group(format!("g{n}")).reader().unwrap();
        let mut readers: Vec<_> = (0..groups).map(join).collect();
        group.throughput(Throughput::Elements(groups));
        group.bench_function(BenchmarkId::from_parameter(groups), |b| {
            b.iter(|| {
                ticks.publish(Tick([0; 4])).unwrap();
                readers.iter_mut().for_each(read_and_commit);
            });
        });
    }
}

/// A group reads and commits one record of a partition among idle ones.
fn many_partitions(c: &mut Criterion) {
    let mut group = c.benchmark_group("topic/idle_partitions");
    for partitions in [1_000, 10_000] {
        let ticks = Broker::in_memory()
            .topic::<Tick>("ticks")
            .retain_records(100);
        let ticks = ticks.partitions(partitions).create().unwrap();
        let member = ticks.consumer().group("g").start(Start::Earliest);
        let mut reader = member.reader().unwrap();
        group.bench_function(BenchmarkId::from_parameter(partitions), |b| {
            b.iter(|| {
                ticks.publish_to(0, Tick([0; 4])).unwrap();
                read_and_commit(&mut reader);
            });
        });
    }
}

/// Publishing 1 KiB to a topic that is full by size.
fn byte_limit(c: &mut Criterion) {
    let mut group = c.benchmark_group("topic/retain_bytes");
    for mib in [16, 160] {
        let blobs = Broker::in_memory().topic("blobs").retain_bytes(mib << 20);
        let blobs = blobs.create().unwrap();
        let publish = || blobs.publish(vec![1u8; 1024]).unwrap();
        (0..mib << 10).for_each(|_| _ = publish());
        group.bench_function(BenchmarkId::new("MiB", mib), |b| b.iter(publish));
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    targets = fan_out, publisher_cpu, seek, many_groups, many_partitions, byte_limit
}
criterion_main!(benches);
