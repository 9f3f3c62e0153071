//! Dead letters that Kafka will not take as they are.

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use typebus::{Broker, Subscription, Topic};

use crate::harness::{Cluster, add_partitions, bare, from_start, take};
use crate::support::LONG;

/// A topic, its group's dead-letter topic, and a member that fails on every record.
fn failing(cluster: &Cluster, broker: &Broker) -> (Topic<String>, Topic<String>, Subscription) {
    let jobs = broker
        .topic::<String>(cluster.name("jobs"))
        .raw()
        .create()
        .unwrap();
    let group = cluster.name("workers");
    let member = jobs.consumer().group(&group).attempts(1);
    let member = member.subscribe(|_| anyhow::bail!("no")).unwrap();
    let letters = broker.topic::<String>(format!("{}.{group}.dlq", jobs.name()));
    (jobs, letters.raw().open().unwrap(), member)
}

#[test]
fn a_dead_letter_topic_that_an_operator_deleted_is_made_again() {
    let cluster = Cluster::shared();
    let broker = cluster.broker();
    let (jobs, letters, _member) = failing(&cluster, &broker);
    jobs.publish("before".into()).unwrap();
    broker.flush(LONG).unwrap();

    cluster.broker().delete_topic(letters.name()).unwrap();
    jobs.publish("after".into()).unwrap();
    broker.flush(LONG).unwrap();
    assert_eq!(take(&mut from_start(&letters), 1)[0].as_str(), "after");
}

#[test]
fn a_dead_letter_topic_may_have_gained_partitions() {
    let cluster = Cluster::shared();
    let (_, letters, _) = failing(&cluster, &cluster.broker());
    add_partitions(letters.name(), 3);

    let broker = cluster.broker();
    let (jobs, letters, _member) = failing(&cluster, &broker);
    jobs.publish("one".into()).unwrap();
    broker.flush(LONG).unwrap();
    assert_eq!(take(&mut from_start(&letters), 1)[0].as_str(), "one");
}

#[test]
fn a_record_too_large_to_copy_leaves_a_letter_that_says_where_it_is() {
    let cluster = Cluster::shared();
    let broker = cluster.broker();
    let (jobs, letters, _member) = failing(&cluster, &broker);
    let mut config = bare();
    config
        .set("compression.type", "zstd")
        .set("message.max.bytes", "9000000");
    let (producer, large): (BaseProducer, _) = (config.create().unwrap(), "x".repeat(2 << 20));
    for (header, value) in [("small", &*large), (&*large, "small")] {
        let headers = OwnedHeaders::new().insert(Header {
            key: "note",
            value: Some(header),
        });
        let record = BaseRecord::to(jobs.name()).key("k").headers(headers);
        producer.send(record.payload(value)).unwrap();
    }
    producer.flush(LONG).unwrap();
    jobs.publish("ordinary".into()).unwrap();
    broker.flush(LONG).unwrap();

    let read = take(&mut from_start(&letters), 3);
    for (offset, letter) in (0..).zip(&read) {
        let origin = letter.origin().unwrap();
        assert_eq!(
            (origin.topic, origin.position.offset),
            (jobs.name(), offset)
        );
        assert_eq!(origin.value_omitted, offset < 2);
    }
    let values: Vec<_> = read.iter().map(|letter| letter.as_str()).collect();
    assert_eq!(values, ["", "", "ordinary"]);
    assert_eq!(read[0].key(), Some(&b"k"[..]));
    assert_eq!(read[0].headers().get_str("note"), Some("small"));
    let refused = jobs.republish(&read[0]).unwrap_err().to_string();
    assert!(refused.contains("offset 0"), "{refused}");
}
