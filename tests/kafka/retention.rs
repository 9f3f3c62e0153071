//! Changing a topic's retention, and asking for settings that it does not have.

use std::time::Duration;

use typebus::TopicError;

use crate::harness::{Cluster, Order, ask_until, settings, warned};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn update_replaces_the_retention_and_keeps_every_other_setting() {
    let cluster = Cluster::shared();
    let (broker, name) = (cluster.broker(), cluster.name("orders"));
    let topic = || broker.topic::<Order>(&name).json();
    topic().min_in_sync(3).retain_for(HOUR).create().unwrap();
    let has = |expected: [&str; 4]| {
        let names = [
            "retention.ms",
            "retention.bytes",
            "segment.ms",
            "min.insync.replicas",
        ];
        ask_until("every broker knows", || settings(&name, names) == expected);
    };

    topic().retain_bytes(5 << 20).update().unwrap();
    has(["-1", "5242880", "604800000", "3"]);
    topic().retain_for(2 * HOUR).update().unwrap();
    has(["7200000", "-1", "7200000", "3"]);
    topic().retain_forever().update().unwrap();
    has(["-1", "-1", "604800000", "3"]);
    let refused = topic().retain_records(5).update();
    assert!(matches!(refused, Err(TopicError::Unsupported { .. })));
}

#[test]
fn create_warns_with_both_settings_only_if_they_differ() {
    let cluster = Cluster::shared();
    let name = cluster.name("orders");
    let topic = || cluster.broker().topic::<Order>(&name).json();
    for _ in 0..2 {
        // Kafka rounds the first two, and ignores the third.
        let rounded = topic()
            .retain_for(HOUR + Duration::from_nanos(1))
            .segment_bytes(1);
        rounded.segment_records(5).replication(2).create().unwrap();
    }
    assert!(!warned(&[&name, "retain_for"]));

    topic().retain_forever().replication(3).create().unwrap();
    let both = [
        "retain_forever()",
        "replication(3)",
        "retain_for(3600s)",
        "replication(2)",
    ];
    assert!(warned(&[&both[..], &[&name]].concat()));
}
