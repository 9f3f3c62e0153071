//! The memory that kept records and abandoned publishes hold.
//!
//! It is counted for the process, so this is one test, in a binary of its own. With
//! `TYPEBUS_SCALE=10` and `--nocapture` it shows the figures for ten times the work.

mod support;

use std::alloc::System;
use std::time::Duration;

use futures_lite::future;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use support::{LONG, within_deadline};
use typebus::{Broker, BrokerConfig, Event, Fsync, Record, Start, StoreKind, Topic, WhenFull};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const KIB: usize = 1 << 10;

fn scale() -> usize {
    std::env::var("TYPEBUS_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

/// A line for each case that holds more than it may.
#[derive(Default)]
struct Excess(Vec<String>);

impl Excess {
    fn check<T>(&mut self, case: &str, most_kib: usize, work: impl FnOnce() -> T) {
        let region = Region::new(ALLOCATOR);
        let _kept = work();
        let change = region.change();
        let held = change
            .bytes_allocated
            .saturating_sub(change.bytes_deallocated)
            / KIB;
        println!("{case}: {held} KiB");
        self.0
            .extend((held > most_kib).then(|| format!("{case}: {held} KiB")));
    }
}

/// Publishes rounds of 100 to a group that fails on the first of each.
fn fail_one_in_100<E: Event>(
    broker: &Broker,
    topic: &Topic<E>,
    rounds: usize,
    event: impl Fn() -> E,
) -> typebus::Subscription {
    let member = topic.consumer().group("g").attempts(1).subscribe(|record| {
        anyhow::ensure!(record.offset() % 100 != 0);
        Ok(())
    });
    let member = member.unwrap();
    for _ in 0..rounds {
        let mut batch = (0..100).map(|_| event()).collect();
        topic.publish_batch(&mut batch).unwrap();
        broker.flush(LONG).unwrap();
    }
    assert_eq!(member.stats().failed, rounds as u64);
    member
}

fn keep_one_in_100(topic: &Topic<Vec<u8>>, rounds: usize) -> Vec<Record<Vec<u8>>> {
    let mut reader = topic.consumer().start(Start::Latest).reader().unwrap();
    let keep = |_| {
        topic
            .publish_batch(&mut vec![vec![1; 8 * KIB]; 100])
            .unwrap();
        reader.poll(100, Duration::ZERO).unwrap().remove(50)
    };
    (0..rounds).map(keep).collect()
}

struct Tick(#[allow(dead_code)] [u64; 16]);
impl Event for Tick {}

#[test]
fn what_is_kept_or_abandoned_holds_only_its_own_memory() {
    within_deadline(|| {
        let (mut excess, dir) = (Excess::default(), tempfile::tempdir().unwrap());
        let scale = scale();
        let mut on_disk = BrokerConfig::default();
        (on_disk.store, on_disk.fsync) = (StoreKind::Disk, Fsync::Never);
        on_disk.path = Some(dir.path().into());
        for config in [BrokerConfig::default(), on_disk] {
            let (store, broker) = (config.store, Broker::from_config(config).unwrap());
            let blobs = |name| broker.topic::<Vec<u8>>(name).raw().retain_records(100);
            let (failing, read) = (blobs("a").create().unwrap(), blobs("b").create().unwrap());
            excess.check(
                &format!("{store:?}, {} dead letters", 20 * scale),
                2 * KIB * scale,
                || fail_one_in_100(&broker, &failing, 20 * scale, || vec![1; 8 * KIB]),
            );
            excess.check(
                &format!("{store:?}, {} kept records", 50 * scale),
                2 * KIB * scale,
                || keep_one_in_100(&read, 50 * scale),
            );

            let full = blobs("c").retain_until_read(1, WhenFull::Block);
            let full = full.create().unwrap();
            full.publish(Vec::new()).unwrap();
            excess.check(
                &format!("{store:?}, {} abandoned publishes", 5_000 * scale),
                128,
                || {
                    // A task each, since it is their wakers that could be left behind.
                    let runtime = tokio::runtime::Builder::new_current_thread()
                        .enable_time()
                        .build();
                    runtime.unwrap().block_on(async {
                        let abandon = |_| {
                            let full = full.clone();
                            let patience = tokio::time::sleep(Duration::from_millis(20));
                            tokio::spawn(future::or(patience, async move {
                                full.publish_async(Vec::new()).await.unwrap();
                            }))
                        };
                        for _ in 0..20 * scale {
                            for task in (0..250).map(&abandon).collect::<Vec<_>>() {
                                task.await.unwrap();
                            }
                        }
                    });
                },
            );
        }
        let broker = Broker::in_memory();
        let ticks = broker
            .topic("ticks")
            .retain_records(1_000)
            .create()
            .unwrap();
        excess.check(
            &format!("{} dead letters of plain events", 500 * scale),
            2 * KIB * scale,
            || fail_one_in_100(&broker, &ticks, 500 * scale, || Tick([0; 16])),
        );
        let blobs = broker
            .topic("blobs")
            .retain_bytes(16 << 20)
            .create()
            .unwrap();
        excess.check(
            &format!("{} MiB, of which 16 are kept", 100 * scale),
            20 * KIB,
            || {
                (0..100 * scale).for_each(|_| _ = blobs.publish(vec![0u8; KIB * KIB]).unwrap());
            },
        );
        assert_eq!(excess.0, [""; 0]);
    });
}
