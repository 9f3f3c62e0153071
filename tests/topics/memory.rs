//! What only the memory store does.

use std::sync::Arc;
use std::time::Duration;

use typebus::dispatch::{Pool, Tokio};
use typebus::{Broker, Event, Record, Start, TopicError};

use crate::suite::{assert_fails, earliest, take};
use crate::support::{LONG, Seen, eventually, within_deadline};

/// Neither `Clone`, `Debug` nor serde. The count of its `Arc` shows how many are alive.
struct Token(#[allow(dead_code)] Arc<()>);
impl Event for Token {}

struct Tick;
impl Event for Tick {}

#[test]
fn every_subscriber_and_the_dead_letter_topic_share_one_copy() {
    within_deadline(|| {
        let (broker, addresses) = (Broker::in_memory(), Seen::new());
        let tokens = broker.topic::<Token>("tokens").create().unwrap();
        for group in ["a", "b", "c"] {
            let addresses = addresses.clone();
            let member = tokens
                .consumer()
                .group(group)
                .attempts(1)
                .subscribe(move |record| {
                    addresses.push(std::ptr::from_ref(record.event()).addr());
                    anyhow::bail!("no")
                });
            member.unwrap().detach();
        }
        tokens.publish(Token(Arc::default())).unwrap();
        broker.flush(LONG).unwrap();
        let letters = broker.topic::<Token>("tokens.a.dlq").open().unwrap();
        let letter = take(&mut earliest(&letters).reader().unwrap(), 1).remove(0);
        assert_eq!(
            addresses.get(),
            [std::ptr::from_ref(letter.event()).addr(); 3]
        );
    });
}

#[test]
fn retention_drops_events_and_so_does_dropping_the_last_handle() {
    within_deadline(|| {
        let alive = Arc::new(());
        let tokens = Broker::in_memory().topic("tokens").retain_records(80);
        let tokens = tokens.create().unwrap();
        tokens.subscribe(|_| ()).unwrap().detach();
        for _ in 0..1000 {
            tokens.publish(Token(alive.clone())).unwrap();
        }
        eventually("only the newest are alive", || {
            Arc::strong_count(&alive) == 81
        });
        drop(tokens);
        assert_eq!(Arc::strong_count(&alive), 1);
    });
}

#[test]
fn by_default_the_newest_million_records_are_kept() {
    let ticks = Broker::in_memory().topic::<Tick>("ticks").create().unwrap();
    for _ in 0..101 {
        ticks
            .publish_batch(&mut (0..10_000).map(|_| Tick).collect())
            .unwrap();
    }
    let kept = ticks.offsets().unwrap().remove(0);
    assert!(
        (1_000_000..1_002_048).contains(&(kept.end - kept.start)),
        "{kept:?}"
    );
    let mut reader = ticks.consumer().start(Start::Earliest).reader().unwrap();
    assert_eq!(
        reader.poll(1, Duration::ZERO).unwrap()[0].offset(),
        kept.start
    );
}

#[test]
fn thousands_of_subscribers_run_on_a_small_pool() {
    within_deadline(|| {
        let (broker, pool) = (Broker::in_memory(), Pool::new(2));
        let ticks = broker.topic::<Tick>("ticks").create().unwrap();
        let subscribe = |_| ticks.consumer().dispatcher(pool.clone()).subscribe(|_| ());
        let _subs: Vec<_> = (0..5000).map(subscribe).map(Result::unwrap).collect();
        for round in 1..=3 {
            ticks.publish(Tick).unwrap();
            // No flush, which would wake them all by itself.
            eventually("all hear it", || broker.stats().delivered == 5000 * round);
        }
    });
}

#[test]
fn dropping_the_last_handle_lets_subscribers_finish() {
    within_deadline(|| {
        let (ticks, seen) = (
            Broker::in_memory().topic::<Tick>("ticks").create().unwrap(),
            Seen::new(),
        );
        let noted = seen.clone();
        let _sub = ticks.subscribe(move |r| noted.push(r.offset())).unwrap();
        (0..100).for_each(|_| drop(ticks.publish(Tick)));
        drop(ticks);
        assert_eq!(seen.get().len(), 100);
    });
}

#[test]
fn a_handler_may_drop_the_last_handle() {
    within_deadline(|| {
        let (ticks, seen) = (
            Broker::in_memory().topic::<Tick>("ticks").create().unwrap(),
            Seen::new(),
        );
        (0..3).for_each(|_| drop(ticks.publish(Tick)));
        let (consumer, noted) = (earliest(&ticks), seen.clone());
        let last = std::sync::Mutex::new(Some(ticks));
        let go = crate::support::Latch::new();
        let wait = go.clone();
        let sub = consumer.subscribe(move |record| {
            wait.wait();
            drop(last.lock().unwrap().take());
            noted.push(record.offset());
        });
        go.open();
        assert_eq!(seen.wait_for(3), [0, 1, 2]);
        sub.unwrap().join(LONG).unwrap();
    });
}

#[test]
fn shutdown_evicts_no_dead_letter() {
    within_deadline(|| {
        let broker = Broker::from_config(toml::from_str("dead_letter_limit = 2").unwrap()).unwrap();
        let ticks = broker.topic::<Tick>("ticks").create().unwrap();
        let fail = |_: &Record<Tick>| anyhow::bail!("no");
        let subscriptions = [(); 3].map(|()| ticks.subscribe(fail).unwrap());
        ticks.publish_batch(&mut vec![Tick, Tick]).unwrap();
        broker.shutdown(LONG).unwrap();
        assert_eq!(subscriptions.map(|each| each.dead_letters().len()), [2; 3]);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_handler_that_asks_for_shutdown_again_and_again_starts_one_thread() {
    within_deadline(|| {
        let (broker, threads) = (Broker::in_memory(), Seen::new());
        let ticks = broker.topic::<Tick>("ticks").create().unwrap();
        let (own, counted) = (broker.clone(), threads.clone());
        let _asking = ticks.subscribe(move |_| {
            (0..2000).for_each(|_| _ = own.shutdown(LONG));
            counted.push(std::fs::read_dir("/proc/self/task").unwrap().count());
        });
        ticks.publish(Tick).unwrap();
        // The other tests' threads are counted too.
        assert!(threads.wait_for(1)[0] < 2000);
        broker.shutdown(LONG).unwrap();
    });
}

#[test]
fn a_timeout_is_refused_for_a_handler_that_it_could_not_cut_short() {
    let ticks = Broker::in_memory().topic::<Tick>("ticks").create().unwrap();
    let refused = ticks.consumer().timeout(LONG).subscribe(|_| {});
    assert_fails!(refused, TopicError::Config(error) if error.key() == "timeout");
}

#[test]
fn an_async_handler_needs_a_runtime_as_on_the_bus() {
    let ticks = Broker::in_memory().topic::<Tick>("ticks").create().unwrap();
    let refused = ticks.consumer().subscribe_async(|_| async {});
    assert_fails!(refused, TopicError::NoRuntime);
    let pooled = ticks.consumer().dispatcher(Pool::new(1));
    assert_fails!(pooled.subscribe_async(|_| async {}), TopicError::NoRuntime);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let named = ticks
        .consumer()
        .dispatcher(Tokio::new(runtime.handle().clone()));
    let sub = named.subscribe_async(|_| async {}).unwrap();
    sub.cancel();
    sub.join(LONG).unwrap();
}

#[test]
fn a_reader_refuses_the_options_that_it_would_ignore() {
    let ticks = Broker::in_memory().topic::<Tick>("ticks").create().unwrap();
    let consumer = || ticks.consumer();
    for (key, consumer) in [
        ("name", consumer().name("mine")),
        ("attempts", consumer().attempts(3)),
        ("backoff", consumer().backoff(LONG)),
        ("max_backoff", consumer().max_backoff(Duration::ZERO)),
        ("timeout", consumer().timeout(LONG)),
        ("commit", consumer().commit(typebus::Commit::BeforeHandling)),
        (
            "on_failure",
            consumer().on_failure(typebus::OnFailure::Stop),
        ),
        ("on_error", consumer().on_error(|_| {})),
        ("on_gap", consumer().on_gap(|_| {})),
        ("dispatcher", consumer().dispatcher(Pool::new(1))),
    ] {
        let refusal = consumer.reader().unwrap_err();
        assert!(
            matches!(&refusal, TopicError::Config(e) if e.key() == key),
            "{refusal}"
        );
    }
}

#[test]
fn a_position_and_the_stats_have_field_names_for_serde() {
    let broker = Broker::in_memory();
    let position = broker
        .topic("ticks")
        .create()
        .unwrap()
        .publish(Tick)
        .unwrap();
    let text = serde_json::to_string(&position).unwrap();
    assert_eq!(text, r#"{"partition":0,"offset":0}"#);
    assert_eq!(serde_json::from_str(&text).ok(), Some(position));
    assert_eq!(
        serde_json::to_value(broker.stats()).unwrap()["published"],
        1
    );
}

#[test]
fn a_consumers_backoffs_timeouts_and_lingers_follow_tokios_paused_clock() {
    const HOUR: Duration = Duration::from_secs(3600);
    within_deadline(|| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let broker = Broker::from_config(toml::from_str("clock = 'tokio'").unwrap()).unwrap();
            let ticks = broker.topic::<Tick>("ticks").create().unwrap();
            let (start, seen) = (tokio::time::Instant::now(), Seen::new());
            let note = |what: &'static str| {
                let seen = seen.clone();
                move || seen.push((what, start.elapsed().as_secs() / 3600))
            };
            let (call, batch) = (note("call"), note("batch"));
            let retrying = ticks.consumer().attempts(2).timeout(HOUR).backoff(2 * HOUR);
            let _stuck = retrying.subscribe_async(move |_| {
                call();
                std::future::pending::<()>()
            });
            let _batched = ticks
                .consumer()
                .subscribe_batch_async(9, 5 * HOUR, move |_| {
                    batch();
                    async {}
                });
            ticks.publish_async(Tick).await.unwrap();
            tokio::time::sleep(100 * HOUR).await;
            assert_eq!(seen.get(), [("call", 0), ("call", 3), ("batch", 5)]);
            broker.shutdown_async(LONG).await.unwrap();
        });
    });
}

/// How long, on a paused clock, an instant partition's records take beside a partition that sleeps
/// for `pause` at every 64th record.
fn time_beside_a_slow_partition(pause: Duration) -> Duration {
    const RECORDS: u64 = 12_000;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let broker = Broker::from_config(toml::from_str("clock = 'tokio'").unwrap()).unwrap();
        let ticks = broker
            .topic::<Tick>("ticks")
            .partitions(2)
            .create()
            .unwrap();
        for n in 0..2 * RECORDS {
            ticks.publish_to(n as u32 % 2, Tick).unwrap();
        }
        let (start, (tell, mut told)) =
            (tokio::time::Instant::now(), tokio::sync::mpsc::channel(1));
        let consumer = ticks
            .consumer()
            .start(typebus::Start::Earliest)
            .concurrency(16);
        let subscription = consumer.subscribe_async(move |record| {
            let tell = tell.clone();
            async move {
                match (record.partition(), record.offset()) {
                    (0, offset) if offset % 64 == 0 => tokio::time::sleep(pause).await,
                    (1, offset) if offset + 1 == RECORDS => tell.try_send(start.elapsed()).unwrap(),
                    _ => {}
                }
            }
        });
        let took = told.recv().await.unwrap();
        subscription.unwrap().abort();
        took
    })
}

#[test]
fn under_concurrency_a_slow_partition_does_not_set_the_pace_whether_it_moves_or_not() {
    within_deadline(|| {
        for pause in [60, 200, 3_600_000].map(Duration::from_millis) {
            let took = time_beside_a_slow_partition(pause);
            assert!(took < Duration::from_secs(1), "{took:?} beside {pause:?}");
        }
    });
}
