//! What the bus costs the whole process: allocations, memory, threads and idle CPU.
//!
//! These are counted for the process, so they are one test, in a binary of its own.

mod support;
#[path = "support/ticks.rs"]
mod ticks;

use std::alloc::System;
use std::time::Duration;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use support::{LONG, Latch, eventually};
use ticks::{Tick, on, publish_a_thousand, subscribe_all};
use typebus::EventBus;
use typebus::dispatch::{Inline, Manual, PerHandler, Pool, Ring, Sharded};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn queueing() -> [EventBus; 4] {
    [
        on(PerHandler),
        on(Sharded::new(2)),
        on(Pool::new(2)),
        on(Ring::default()),
    ]
}

/// The allocations of 100,000 events, once as many have warmed up.
fn allocations(bus: &EventBus) -> usize {
    let _all = subscribe_all(bus);
    let run = || {
        let region = Region::new(ALLOCATOR);
        (0..100).for_each(|_| publish_a_thousand(bus));
        region.change().allocations + region.change().reallocations
    };
    run();
    run()
}

fn queued_publishing_hardly_allocates_in_the_steady_state() {
    // With threads, batches come in every size, so now and then a buffer still has to grow.
    for bus in queueing() {
        let counted = allocations(&bus);
        assert!(
            counted < 1000,
            "{counted} allocations for 100,000 events on {bus:?}"
        );
    }
}

/// Bytes held for each of `count` idle subscribers that have had traffic.
fn bytes_each(count: usize) -> usize {
    let (bus, region) = (on(Pool::new(2)), Region::new(ALLOCATOR));
    (0..count).for_each(|_| bus.subscribe::<Tick<0>>(|_| {}).detach());
    (0..20).for_each(|n| bus.publish(Tick::<0>(n)).unwrap());
    bus.flush(LONG).unwrap();
    (region.change().bytes_allocated - region.change().bytes_deallocated) / count
}

fn an_idle_pool_subscriber_holds_under_two_kilobytes() {
    let (few, many) = (bytes_each(1000), bytes_each(10_000));
    println!("bytes for each idle subscriber: {few} of 1,000, {many} of 10,000");
    assert!(many < 2000 && many < few + few / 10);
}

fn an_idle_keyed_receiver_holds_under_a_kilobyte() {
    const COUNT: usize = 10_000;
    struct To(u64);
    impl typebus::Event for To {
        fn key(&self) -> Option<typebus::Key<'_>> {
            Some(self.0.into())
        }
    }
    let (bus, region) = (typebus::EventBus::new(), Region::new(ALLOCATOR));
    let used_once = |key| {
        let receiver = bus.on::<To>().key(key).receiver().unwrap();
        bus.publish(To(key)).unwrap();
        receiver.try_recv().unwrap();
        receiver
    };
    let _receivers: Vec<_> = (0..COUNT as u64).map(used_once).collect();
    let each = (region.change().bytes_allocated - region.change().bytes_deallocated) / COUNT;
    println!("bytes for each idle keyed receiver: {each}");
    assert!(each < 1024);
}

/// For each thread, whether it sleeps and how often it has been scheduled.
#[cfg(target_os = "linux")]
fn threads() -> Vec<String> {
    let telling = |line: &&str| {
        ["Name", "State", "voluntary", "nonvoluntary"]
            .iter()
            .any(|key| line.starts_with(key))
    };
    let status = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("status")).ok();
    let all = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .flatten()
        .filter_map(status);
    all.filter(|status| status.starts_with("Name:\ttypebus"))
        .map(|status| status.lines().filter(telling).collect())
        .collect()
}

#[cfg(target_os = "linux")]
fn assert_nothing_wakes() {
    let mut before = Vec::new();
    eventually("every thread sleeps", || {
        before = threads();
        // Not a wait for anything: the window in which nothing may happen.
        std::thread::sleep(Duration::from_millis(20));
        before.iter().all(|thread| thread.contains("sleeping")) && before == threads()
    });
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(before, threads());
}

#[cfg(target_os = "linux")]
fn idle_subscribers_and_blocked_publishers_are_never_woken_and_threads_end() {
    eventually("earlier threads have ended", || threads().is_empty());
    let manual = Manual::new();
    let threadless = [on(Inline), on(manual.clone())].map(|bus| {
        let retrying = bus
            .on::<Tick<0>>()
            .attempts(2)
            .backoff(Duration::from_millis(1));
        retrying
            .subscribe(|_| anyhow::bail!("always"))
            .unwrap()
            .detach();
        bus.publish(Tick::<0>(0)).unwrap();
        bus
    });
    eventually("the retry is pumped", || {
        manual.pump(1) == 0 && threadless[1].stats().failed == 1
    });
    drop(threadless);
    assert_eq!(threads(), [""; 0]);

    let (buses, go) = (queueing(), Latch::new());
    for bus in &buses {
        let subscription = bus.subscribe::<Tick<0>>(|_| {});
        bus.publish(Tick::<0>(0)).unwrap();
        eventually("a thread has started", || !threads().is_empty());
        drop(subscription);
        eventually("it has ended with the subscription", || {
            threads().is_empty()
        });
    }
    for bus in &buses {
        (0..20).for_each(|_| bus.subscribe::<Tick<0>>(|_| {}).detach());
        bus.publish(Tick::<0>(0)).unwrap();
    }
    assert_nothing_wakes();
    let blocked = buses.clone().map(|bus| {
        let go = go.clone();
        bus.subscribe::<Tick<1>>(move |_| go.wait()).detach();
        let publish = move || (0..5000).for_each(|_| bus.publish(Tick::<1>(0)).unwrap());
        std::thread::Builder::new()
            .name("typebus user".into())
            .spawn(publish)
            .unwrap()
    });
    assert_nothing_wakes();
    go.open();
    blocked
        .into_iter()
        .for_each(|thread| thread.join().unwrap());
    buses.iter().for_each(|bus| bus.shutdown(LONG).unwrap());
    eventually("the threads have ended", || threads().is_empty());
}

#[cfg(target_os = "linux")]
fn an_inbox_starts_no_thread_whatever_the_dispatcher() {
    for bus in queueing() {
        let (inbox, mut sum) = (bus.inbox::<u64>(), 0);
        let _shared = inbox.subscribe::<Tick<0>>(|sum, tick| *sum += tick.0);
        let latest = bus.on::<Tick<1>>().latest_per_key();
        let _own = latest.subscribe_local(&inbox, |sum, tick| *sum += tick.0);
        publish_a_thousand(&bus);
        assert_eq!((inbox.pump(&mut sum, usize::MAX), sum), (1000, 499 * 500));
        assert_eq!(threads(), [""; 0]);
    }
}

#[test]
fn the_bus_is_light() {
    support::within_deadline(|| {
        queued_publishing_hardly_allocates_in_the_steady_state();
        an_idle_pool_subscriber_holds_under_two_kilobytes();
        an_idle_keyed_receiver_holds_under_a_kilobyte();
        #[cfg(target_os = "linux")]
        idle_subscribers_and_blocked_publishers_are_never_woken_and_threads_end();
        #[cfg(target_os = "linux")]
        an_inbox_starts_no_thread_whatever_the_dispatcher();
    });
}
