//! What a topic is created with, and what happens to it behind our back.

use std::time::Duration;

use typebus::{Broker, Record, Start, Topic, TopicBuilder, TopicError, WhenFull};

use crate::disk_to_kafka;
use crate::harness::{Cluster, Order, from_start, order, placement, remove_below, settings, take};
use crate::support::{LONG, Seen};

fn text(cluster: &Cluster, broker: &Broker, name: &str) -> TopicBuilder<String> {
    broker.topic::<String>(cluster.name(name)).raw()
}

#[test]
fn a_topic_is_created_with_its_partitions_retention_and_replication() {
    let cluster = Cluster::shared();
    let broker = cluster.broker();
    let names = ["min.insync.replicas", "retention.ms", "retention.bytes"];

    let plain = text(&cluster, &broker, "plain")
        .partitions(5)
        .create()
        .unwrap();
    assert_eq!(placement(plain.name()).1, 3);
    assert_eq!(settings(plain.name(), names), ["2", "604800000", "-1"]);
    assert_eq!(
        text(&cluster, &cluster.broker(), "plain")
            .open()
            .unwrap()
            .partitions(),
        5
    );

    let brief = text(&cluster, &broker, "brief")
        .replication(1)
        .retain_bytes(5 << 20);
    let brief = brief
        .retain_for(Duration::from_secs(3600))
        .create()
        .unwrap();
    assert_eq!(placement(brief.name()).1, 1);
    assert_eq!(settings(brief.name(), names), ["1", "3600000", "5242880"]);

    let kept = text(&cluster, &broker, "kept")
        .min_in_sync(3)
        .retain_forever();
    assert_eq!(
        settings(kept.create().unwrap().name(), names),
        ["3", "-1", "-1"]
    );
}

#[test]
fn what_the_cluster_cannot_do_is_refused_and_makes_no_topic() {
    let cluster = Cluster::shared();
    let broker = cluster.broker();
    let topic = || text(&cluster, &broker, "refused");
    for refused in [
        topic().retain_records(10),
        topic().retain_until_read(10, WhenFull::Block),
    ] {
        assert!(matches!(
            refused.create(),
            Err(TopicError::Unsupported { .. })
        ));
    }
    let error = topic().replication(4).create().unwrap_err().to_string();
    assert!(
        error.contains("replication") && error.contains("fewer than 4"),
        "{error}"
    );
    assert!(matches!(
        topic().open(),
        Err(TopicError::UnknownTopic { .. })
    ));
}

#[test]
fn a_record_over_kafkas_default_limit_passes_if_ours_allows_it() {
    let cluster = Cluster::shared();
    let broker = cluster.broker_with("max_record_bytes = 3000000");
    let large = text(&cluster, &broker, "large").create().unwrap();
    large.publish("x".repeat(3_000_000)).unwrap();
    assert_eq!(take(&mut from_start(&large), 1)[0].len(), 3_000_000);

    // This topic was made for smaller records, so it is the broker that refuses.
    text(&cluster, &cluster.broker(), "small").create().unwrap();
    let small = text(&cluster, &broker, "small").open().unwrap();
    let refused = small.publish("x".repeat(2_000_000)).unwrap_err();
    assert!(refused.to_string().contains("too large"), "{refused}");
    assert!(!matches!(refused.error(), TopicError::Indeterminate { .. }));
    assert_eq!(small.publish("next".into()).unwrap().offset, 0);
}

#[test]
fn a_batch_larger_than_the_clients_queue_waits_for_room() {
    let cluster = Cluster::shared();
    let broker = cluster.broker_with("[properties]\n'queue.buffering.max.messages' = 50");
    let orders = cluster.orders(&broker, 1);
    let positions = orders
        .publish_batch(&mut (0..1000).map(order).collect())
        .unwrap();
    assert!(positions.iter().map(|at| at.offset).eq(0..1000));
}

#[test]
fn a_group_that_retention_overtook_is_told_the_gap_and_goes_on_at_the_oldest_record() {
    let cluster = Cluster::shared();
    let broker = cluster.broker();
    let orders = cluster.orders(&broker, 1);
    orders
        .publish_batch(&mut (0..200).map(order).collect())
        .unwrap();
    let member = |group| {
        orders
            .consumer()
            .group(cluster.name(group))
            .start(Start::Earliest)
    };
    for group in ["pull", "push"] {
        let mut reader = member(group).reader().unwrap();
        take(&mut reader, 5);
        reader.commit().unwrap();
    }
    remove_below(orders.name(), 0, 100);

    let mut reader = member("pull").reader().unwrap();
    let gap = reader.poll(10, LONG).unwrap_err();
    assert!(
        matches!(&gap, TopicError::Gap { partition: 0, missed, .. } if *missed == (5..100)),
        "{gap}"
    );
    assert_eq!(take(&mut reader, 1)[0].offset(), 100);

    let seen = Seen::new();
    let sink = seen.clone();
    let pushed = member("push")
        .subscribe(move |r| sink.push(r.offset()))
        .unwrap();
    broker.flush(LONG).unwrap();
    assert!(seen.get().into_iter().eq(100..200));
    assert_eq!(pushed.stats().dropped, 95);
}

#[test]
fn a_topic_that_another_process_deleted_is_unknown_to_publishers_and_readers() {
    let cluster = Cluster::shared();
    let broker = cluster.broker();
    let orders = cluster.orders(&broker, 1);
    orders.publish(order(0)).unwrap();
    let mut reader = from_start(&orders);
    take(&mut reader, 1);

    cluster.broker().delete_topic(orders.name()).unwrap();
    assert!(matches!(
        reader.poll(1, LONG),
        Err(TopicError::UnknownTopic { .. })
    ));
    let refused = orders.publish(order(1)).unwrap_err();
    assert!(
        matches!(refused.error(), TopicError::UnknownTopic { .. }),
        "{refused}"
    );
}

#[test]
fn a_pattern_finds_a_topic_that_another_process_makes_later() {
    let cluster = Cluster::shared();
    let (broker, seen) = (cluster.broker(), Seen::new());
    let sink = seen.clone();
    let pattern = broker.matching::<String>(cluster.name("shop.*")).raw();
    let _all = pattern
        .consumer()
        .subscribe(move |r| sink.push(r.event().clone()))
        .unwrap();

    let late = text(&cluster, &cluster.broker(), "shop.late")
        .create()
        .unwrap();
    late.publish("first".into()).unwrap();
    assert_eq!(seen.wait_for(1), ["first"]);
}

#[test]
fn deleting_a_topic_ends_its_consumers_and_a_new_one_starts_empty() {
    let cluster = Cluster::shared();
    let (broker, group) = (cluster.broker(), cluster.name("billing"));
    let orders = cluster.orders(&broker, 1);
    let _member = orders.consumer().group(&group).subscribe(|_| ()).unwrap();
    let mut reader = orders.consumer().reader().unwrap();
    orders.publish(order(1)).unwrap();
    broker.flush(LONG).unwrap();
    broker.delete_topic(orders.name()).unwrap();
    assert!(matches!(
        reader.poll(1, LONG),
        Err(TopicError::UnknownTopic { .. })
    ));

    let again = cluster.orders(&broker, 2);
    assert_eq!(again.publish_to(0, order(2)).unwrap().offset, 0);
    let member = again.consumer().group(&group).start(Start::Earliest);
    assert_eq!(take(&mut member.reader().unwrap(), 1)[0].number, 2);
}

#[test]
fn a_group_that_moves_from_disk_to_kafka_goes_on_where_it_was() {
    let (cluster, directory) = (Cluster::shared(), tempfile::tempdir().unwrap());
    let (disk, kafka) = (Broker::open(directory.path()).unwrap(), cluster.broker());
    let old = disk.topic(cluster.name("orders")).partitions(2).json();
    let old = old.retain_records(20).segment_records(10).create().unwrap();
    for number in 0..200 {
        old.with_header("from", "disk")
            .publish(order(number))
            .unwrap();
    }
    let kept = old.offsets().unwrap();
    assert!(kept.iter().all(|kept| kept.start > 0), "{kept:?}");
    let member = |topic: &Topic<Order>| {
        let consumer = topic.consumer().group(cluster.name("billing"));
        consumer.start(Start::Earliest).reader().unwrap()
    };
    let mut before = member(&old);
    take(&mut before, 35);
    before.commit().unwrap();
    let total: u64 = kept.iter().map(|kept| kept.end - kept.start).sum();
    let rest = |mut reader| {
        let mut records = take(&mut reader, total as usize - 35);
        records.sort_by_key(Record::position);
        let whole = |r: &Record<Order>| {
            (
                r.partition(),
                r.key().unwrap().to_vec(),
                r.headers().clone(),
                r.number,
            )
        };
        records.iter().map(whole).collect::<Vec<_>>()
    };
    let (expected, name) = (rest(before), cluster.name("orders"));
    drop((old, disk));

    let disk = Broker::open(directory.path()).unwrap();
    assert_eq!(disk_to_kafka::copy(&name, &disk, &kafka).unwrap(), total);
    assert_eq!(
        rest(member(&cluster.orders(&cluster.broker(), 2))),
        expected
    );
    let again = disk_to_kafka::copy(&name, &disk, &kafka).unwrap_err();
    assert!(again.to_string().contains("already has records"), "{again}");
}
