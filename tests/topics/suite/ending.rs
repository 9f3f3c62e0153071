//! Subscriptions that end early: what stays for the group, and who is told.

use std::future::pending;
use std::sync::Arc;

use metrics_exporter_prometheus::PrometheusBuilder;
use typebus::dispatch::Tokio;
use typebus::{DeadLetter, EventBus, OnFailure, TopicError};

use super::*;
use crate::support::{Latch, eventually};

fn note_error(seen: &Seen<String>) -> impl Fn(&DeadLetter) + use<> {
    let seen = seen.clone();
    move |letter| seen.push(format!("{:#}", letter.error()))
}

fn no_dead_letters(fx: &Fixture, orders: &Topic<Order>) {
    let letters = fx.broker.topic::<Order>(fx.dead_letter_topic(orders, "g"));
    let kept = letters.json().open().unwrap().offsets().unwrap();
    assert_eq!(kept[0].end, 0);
}

/// A member whose handler `forwards` each order, to something that is shut down after order 7.
fn a_shutdown_leaves_the_rest(
    fx: &Fixture,
    forward: impl Fn(Order) -> anyhow::Result<()> + Send + Sync + 'static,
    shut_down: impl FnOnce(),
) {
    let (orders, told) = (fx.orders(1), Seen::new());
    let member = fx.member(&orders, "g").on_error(note_error(&told));
    let member = member.subscribe(move |record| {
        forward(record.event().clone()).map_err(|error| error.context("forwarding"))
    });
    let member = member.unwrap();
    publish(&orders, 0..8);
    fx.flush();
    shut_down();
    publish(&orders, 8..100);

    let error = fx.broker.flush(LONG).unwrap_err().to_string();
    assert!(error.contains("stays for the group"), "{error}");
    assert!(told.wait_for(1)[0].contains("shut down"));
    member.join(LONG).unwrap();
    assert_eq!(
        (fx.commits(&orders, "g"), member.stats().failed),
        (vec![8], 0)
    );
    no_dead_letters(fx, &orders);
    fx.broker.shutdown(LONG).unwrap();
}

#[test]
fn a_bus_that_was_shut_down_first_leaves_the_records_for_the_group() {
    run(|fx| {
        let bus = EventBus::new();
        let target = bus.clone();
        let forward = move |order| Ok(target.publish(order).map(drop)?);
        a_shutdown_leaves_the_rest(fx, forward, || bus.shutdown(LONG).unwrap());
    });
}

#[test]
fn another_broker_that_was_shut_down_first_leaves_the_records_for_the_group() {
    run(|fx| {
        let other = Broker::in_memory();
        let target = other.topic::<Order>("copies").create().unwrap();
        let forward = move |order| Ok(target.publish(order).map(drop)?);
        a_shutdown_leaves_the_rest(fx, forward, || other.shutdown(LONG).unwrap());
    });
}

#[test]
fn a_dropped_runtime_commits_what_was_handled_and_is_reported() {
    run(|fx| {
        let (orders, stuck, told) = (fx.orders(1), Latch::new(), Seen::new());
        fx.broker.on_error(note_error(&told));
        publish(&orders, 0..600);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let member = fx.member(&orders, "g");
        let member = member.dispatcher(Tokio::new(runtime.handle().clone()));
        let reached = stuck.clone();
        let _member = member.subscribe_async(move |record: Arc<Record<Order>>| {
            let reached = reached.clone();
            async move {
                if record.id == 500 {
                    reached.open();
                    pending::<()>().await;
                }
            }
        });
        stuck.wait();
        drop(runtime);
        assert_eq!(fx.commits(&orders, "g"), [500]);
        assert_eq!(fx.broker.stats().delivered, 500);
        let told = told.wait_for(1);
        assert!(told[0].contains("dropped the subscription"), "{told:?}");
        assert_fails!(fx.broker.flush(LONG), TopicError::Other(_));
        fx.broker.shutdown(LONG).unwrap();
    });
}

#[test]
fn a_flush_is_content_once_another_member_has_taken_over() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        publish(&orders, 0..3);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let member = fx.member(&orders, "g");
        let member = member.dispatcher(Tokio::new(runtime.handle().clone()));
        let _never_run = member.subscribe_async(|_| async {}).unwrap();
        drop(runtime);
        let _next = fx.member(&orders, "g").subscribe(note(&seen)).unwrap();
        fx.flush();
        assert_eq!(seen.get(), [0, 1, 2]);
    });
}

#[test]
fn a_member_that_is_dropped_during_a_backoff_hands_over_at_once() {
    run(|fx| {
        let (orders, failed, seen) = (fx.orders(1), Latch::new(), Seen::new());
        publish(&orders, 0..3);
        let (tried, hour) = (failed.clone(), Duration::from_secs(3600));
        let first = fx.member(&orders, "g").backoff(hour).max_backoff(hour);
        let first = first.subscribe(move |record| {
            if record.id == 1 {
                tried.open();
                anyhow::bail!("not now");
            }
            Ok(())
        });
        failed.wait();
        first.unwrap().join(LONG).unwrap();
        let _second = fx.member(&orders, "g").subscribe(note(&seen)).unwrap();
        assert_eq!(seen.wait_for(2), [1, 2]);
        no_dead_letters(fx, &orders);
    });
}

#[test]
fn a_dropped_member_with_a_backoff_still_finishes_its_async_call() {
    run(|fx| {
        let (orders, entered) = (fx.orders(1), Latch::new());
        publish(&orders, 0..3);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _inside = runtime.enter();
        let gate = Arc::new(tokio::sync::Semaphore::new(0));
        let (enter, wait) = (entered.clone(), gate.clone());
        let member = fx.member(&orders, "g").backoff(LONG);
        let member = member.subscribe_async(move |_| {
            let (enter, wait) = (enter.clone(), wait.clone());
            async move {
                enter.open();
                drop(wait.acquire().await);
            }
        });
        let member = member.unwrap();
        entered.wait();
        assert!(member.join(BRIEF).is_err());
        gate.add_permits(1);
        member.join(LONG).unwrap();
        assert_eq!(fx.commits(&orders, "g"), [1]);
    });
}

#[test]
fn the_deletion_of_its_topic_reaches_on_error_and_is_no_failed_delivery() {
    run(|fx| {
        let (orders, told) = (fx.orders(1), Seen::new());
        let sub = orders.consumer().on_error(note_error(&told));
        let sub = sub.subscribe(|_| ()).unwrap();
        fx.broker.delete_topic(orders.name()).unwrap();
        assert!(told.wait_for(1)[0].contains("there is no topic"));
        assert_eq!((sub.stats().failed, sub.dead_letters().len()), (0, 0));
    });
}

#[test]
fn a_gauge_shows_the_lag_of_a_group_whose_only_member_has_stopped() {
    run(|fx| {
        let (orders, told) = (fx.orders(1), Seen::new());
        publish(&orders, 0..510);
        let member = fx.member(&orders, "g").on_failure(OnFailure::Stop);
        let member = member.on_error(note_error(&told)).subscribe(|record| {
            anyhow::ensure!(record.id < 10);
            Ok(())
        });
        told.wait_for(1);
        member.unwrap().join(LONG).unwrap();

        let recorder = PrometheusBuilder::new().build_recorder();
        let (topic, group) = (orders.name(), fx.name("g"));
        let gauge = || {
            metrics::with_local_recorder(&recorder, || fx.broker.record_metrics());
            let page = recorder.handle().render();
            let labels = format!(r#"topic="{topic}",group="{group}"}} "#);
            let mut lines = page.lines().filter(|l| l.starts_with("typebus_group_lag"));
            lines.find_map(|line| Some(line.split_once(&labels)?.1.to_owned()))
        };
        assert_eq!(gauge().as_deref(), Some("500"));
        eventually("the group is empty", || orders.delete_group(&group).is_ok());
        assert_eq!(gauge().as_deref(), Some("0"));
    });
}
