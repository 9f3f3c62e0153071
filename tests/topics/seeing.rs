//! Statistics, hooks, logs and metrics.

use metrics_exporter_prometheus::PrometheusBuilder;
use typebus::dispatch::Manual;
use typebus::{Broker, Subscription, Topic, TopicError, WaitError};

use crate::suite::assert_fails;
use crate::support::{LONG, Seen};

/// A subscriber that fails on "bad", has had that and "good", and has one more waiting.
fn one_of_each(broker: &Broker, pump: &Manual) -> (Topic<String>, Subscription) {
    let notes = broker.topic::<String>("notes").create().unwrap();
    let consumer = notes.consumer().name("clerk").dispatcher(pump.clone());
    let sub = consumer.subscribe(|note| {
        anyhow::ensure!(note.as_str() != "bad", "two\nlines");
        Ok(())
    });
    notes
        .publish_batch(&mut vec!["good".into(), "bad".into()])
        .unwrap();
    pump.pump(usize::MAX);
    notes.publish("waiting".into()).unwrap();
    (notes, sub.unwrap())
}

#[test]
fn the_brokers_statistics_hook_and_dead_letters_cover_every_subscription() {
    let (broker, pump, hooked) = (Broker::in_memory(), Manual::new(), Seen::new());
    let noted = hooked.clone();
    broker.on_error(move |letter| noted.push(letter.subscriber().to_owned()));
    let _kept = one_of_each(&broker, &pump);
    let s = broker.stats();
    assert_eq!((s.published, s.accepted, s.retried), (3, 3, 2));
    assert_eq!((s.delivered, s.failed, s.queued), (1, 1, 1));
    assert_eq!(
        (hooked.get(), broker.dead_letters().len()),
        (vec!["clerk".into()], 1)
    );
    assert_fails!(
        broker.flush(LONG),
        TopicError::Wait(WaitError::WouldDeadlock)
    );
}

#[test]
fn metrics_have_the_names_that_a_bus_uses() {
    let (broker, pump) = (Broker::in_memory(), Manual::new());
    let _kept = one_of_each(&broker, &pump);
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || broker.record_metrics());
    let page = recorder.handle().render();
    for line in [
        r#"typebus_published_total{bus="broker"} 3"#,
        r#"typebus_queued{bus="broker"} 1"#,
        r#"typebus_subscriber_failed_total{bus="broker",subscriber="clerk",event="notes"} 1"#,
        r#"typebus_subscriber_queued{bus="broker",subscriber="clerk",event="notes"} 1"#,
    ] {
        assert!(
            page.lines().any(|shown| shown == line),
            "{line} is not in\n{page}"
        );
    }
}

#[test]
fn a_failure_is_logged_on_one_line() {
    let lines = crate::suite::traces::log();
    let _kept = one_of_each(&Broker::in_memory(), &Manual::new());
    let logged = |line: &String| line.contains("\"clerk\"") && line.contains(r"two\nlines");
    assert!(lines.get().iter().any(logged));
}
