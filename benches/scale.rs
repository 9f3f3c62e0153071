//! Topics at their usual size and at ten times that. Work that is ten times as large should take
//! about ten times as long, and the same work among ten times as many idle topics about as long.

use std::alloc::System;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use typebus::{Broker, Consumer, Event, Start, Topic, WhenFull};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const LONG: Duration = Duration::from_secs(60);

struct Job(u64);
impl Event for Job {}

/// Adds a row for `usual` and one for ten times that. `measure` times one run at a size.
fn rows(c: &mut Criterion, name: &str, usual: u64, measure: impl Fn(u64) -> Duration) {
    let mut group = c.benchmark_group(name);
    for size in [usual, 10 * usual] {
        group.bench_function(BenchmarkId::from_parameter(size), |b| {
            b.iter_custom(|runs| (0..runs).map(|_| measure(size)).sum());
        });
    }
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

fn topic(broker: &Broker, name: impl Into<String>) -> Topic<Job> {
    broker.topic(name).create().unwrap()
}

/// A topic with room for one record, which it holds.
fn full_topic() -> Topic<Job> {
    let jobs = Broker::in_memory().topic("jobs");
    let jobs = jobs.retain_until_read(1, WhenFull::Block).create().unwrap();
    jobs.publish(Job(0)).unwrap();
    jobs
}

/// The time from subscribing until `count` records have been handled and committed.
fn drain<S>(broker: &Broker, consumer: Consumer<Job, S>, count: u64) -> Duration {
    let handled = Arc::new(AtomicU64::new(0));
    let (member, counted) = (consumer.group("g").start(Start::Earliest), handled.clone());
    let time = timed(|| {
        let member = member.subscribe(move |_| _ = counted.fetch_add(1, Relaxed));
        member.unwrap().detach();
        broker.flush(LONG).unwrap();
    });
    assert_eq!(handled.load(Relaxed), count);
    time
}

/// Stands for a task: it holds memory for as long as anybody keeps its waker.
struct Task(#[expect(dead_code, reason = "only its size matters")] [u8; 256]);

impl Wake for Task {
    fn wake(self: Arc<Self>) {}
}

fn abandoned_publishes(c: &mut Criterion) {
    rows(c, "publishes that time out", 10_000, |calls| {
        let (jobs, memory) = (full_topic(), Region::new(ALLOCATOR));
        let time = timed(|| {
            for id in 0..calls {
                let waker = Waker::from(Arc::new(Task([0; 256])));
                let publish = pin!(jobs.publish_async(Job(id)));
                assert!(publish.poll(&mut Context::from_waker(&waker)).is_pending());
            }
        });
        let change = memory.change();
        let left = change
            .bytes_allocated
            .saturating_sub(change.bytes_deallocated);
        assert!(left < 64 << 10, "{calls} calls left {left} bytes");
        time
    });
}

fn waiting_publishers(c: &mut Criterion) {
    rows(c, "publishers that wait for one slot", 1_000, |count| {
        let (jobs, runtime) = (full_topic(), tokio::runtime::Runtime::new().unwrap());
        let mut reader = jobs.consumer().start(Start::Earliest).reader().unwrap();
        timed(|| {
            for id in 0..count {
                let jobs = jobs.clone();
                runtime.spawn(async move { jobs.publish_async(Job(id)).await.unwrap() });
            }
            for _ in 0..=count {
                assert_eq!(reader.poll(1, LONG).unwrap().len(), 1);
            }
        })
    });
}

fn flush_among_idle_topics(c: &mut Criterion) {
    const STEPS: u64 = 1_000;
    let mut group = c.benchmark_group("flush among idle topics");
    for idle in [1_000, 10_000] {
        let broker = Broker::in_memory();
        (0..idle).for_each(|index| drop(topic(&broker, format!("idle.{index}"))));
        let jobs = topic(&broker, "jobs");
        let again = jobs.clone();
        let _countdown = jobs.subscribe(move |job| match job.0 {
            0 => Ok(()),
            left => Ok(again.publish(Job(left - 1)).map(drop)?),
        });
        group.bench_function(BenchmarkId::from_parameter(idle), |b| {
            b.iter(|| {
                let first = jobs.publish(Job(STEPS)).unwrap().offset;
                broker.flush(LONG).unwrap();
                assert_eq!(jobs.offsets().unwrap()[0].end, first + STEPS + 1);
            });
        });
    }
}

fn many_partitions(c: &mut Criterion) {
    rows(c, "a group drains partitions", 1_000, |count| {
        let broker = Broker::in_memory();
        let jobs = broker.topic("jobs").partitions(count as u32);
        let jobs = jobs.create().unwrap();
        jobs.publish_batch(&mut (0..count).map(Job).collect())
            .unwrap();
        drain(&broker, jobs.consumer(), count)
    });
}

fn many_topics(c: &mut Criterion) {
    rows(c, "a pattern drains topics", 1_000, |count| {
        let broker = Broker::in_memory();
        for id in 0..count {
            topic(&broker, format!("jobs.{id}"))
                .publish(Job(id))
                .unwrap();
        }
        drain(&broker, broker.matching("jobs.*").consumer(), count)
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1));
    targets = abandoned_publishes, waiting_publishers, flush_among_idle_topics, many_partitions, many_topics
}
criterion_main!(benches);
