//! What operators and other producers do to a cluster while we use it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use typebus::{Start, Topic, TopicError, WaitError};

use crate::harness::{
    Cluster, OFFSETS_TOPIC, Order, admin, ask_until, bare, commit_at_every_coordinator, from_start,
    order, placement, settings, take, warned,
};
use crate::support::{LONG, Latch, Seen};

/// Deletes the topic from another process, and makes it again with 20 records.
fn replace(cluster: &Cluster) -> Topic<Order> {
    let operator = cluster.broker();
    operator.delete_topic(&cluster.name("orders")).unwrap();
    let again = cluster.orders(&operator, 1);
    again
        .publish_batch(&mut (100..120).map(order).collect())
        .unwrap();
    again
}

#[test]
fn a_reader_of_a_topic_that_is_deleted_and_made_again_gets_an_error_and_skips_nothing() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 1);
    // Its client is slow to try again, so it never sees the topic missing.
    let slow = cluster.broker_with("[properties]\n'fetch.error.backoff.ms' = 3000");
    let mut readers = [from_start(&orders), from_start(&cluster.orders(&slow, 1))];
    orders
        .publish_batch(&mut (0..5).map(order).collect())
        .unwrap();
    readers.iter_mut().for_each(|reader| _ = take(reader, 5));
    replace(&cluster);

    for mut reader in readers {
        let error = reader.poll(100, LONG).unwrap_err();
        assert!(matches!(error, TopicError::UnknownTopic { .. }), "{error}");
    }
    // The handle itself goes on, with the new topic.
    assert_eq!(orders.publish(order(120)).unwrap().offset, 20);
    assert_eq!(take(&mut from_start(&orders), 1)[0].number, 100);
}

#[test]
fn a_place_in_a_deleted_topic_is_not_committed_in_its_successor() {
    let cluster = Cluster::shared();
    let (orders, group) = (
        cluster.orders(&cluster.broker(), 1),
        cluster.name("billing"),
    );
    let mut member = orders.consumer().group(&group).reader().unwrap();
    orders
        .publish_batch(&mut (0..5).map(order).collect())
        .unwrap();
    take(&mut member, 5);

    let again = replace(&cluster);
    let error = member.commit().unwrap_err();
    // The group takes the partition away if it sees the topic missing.
    let is_refused = matches!(
        error,
        TopicError::UnknownTopic { .. } | TopicError::Fenced { .. }
    );
    assert!(is_refused, "{error}");
    drop(member);
    let next = again.consumer().group(&group).start(Start::Earliest);
    assert_eq!(take(&mut next.reader().unwrap(), 1)[0].number, 100);
}

#[test]
fn a_pattern_reads_a_topic_that_was_made_again_from_its_start() {
    let cluster = Cluster::shared();
    let (broker, seen, replaced) = (cluster.broker(), Seen::new(), Latch::new());
    let (orders, sink, gate) = (cluster.orders(&broker, 1), seen.clone(), replaced.clone());
    let pattern = broker.matching::<Order>(orders.name()).json();
    let _all = pattern.subscribe(move |r| {
        sink.push(r.number);
        gate.wait();
    });
    orders.publish(order(0)).unwrap();
    seen.wait_for(1);
    replace(&cluster);
    replaced.open();
    assert!(
        seen.wait_for(21)
            .into_iter()
            .eq([0].into_iter().chain(100..120))
    );
}

#[test]
fn every_member_is_told_that_another_process_deleted_its_topic_though_it_has_no_partition() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 1);
    let member = || orders.consumer().group(cluster.name("billing")).reader();
    let members = [member().unwrap(), member().unwrap()];
    cluster.broker().delete_topic(orders.name()).unwrap();
    for mut member in members {
        let error = member.poll(1, LONG).unwrap_err();
        assert!(matches!(error, TopicError::UnknownTopic { .. }), "{error}");
    }
}

#[test]
fn create_makes_a_topic_again_that_another_process_deleted() {
    let cluster = Cluster::shared();
    let broker = cluster.broker();
    let old = cluster.orders(&broker, 3);
    old.publish_to(0, order(0)).unwrap();
    cluster.broker().delete_topic(old.name()).unwrap();
    let again = cluster.orders(&broker, 2);
    assert_eq!(again.publish_to(0, order(1)).unwrap().offset, 0);
    assert_eq!(again.offsets().unwrap(), [0..1, 0..0]);
}

#[test]
fn a_poll_keeps_its_own_timeout_while_the_cluster_is_asked_what_became_of_the_topic() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 1);
    let mut reader = from_start(&orders);
    cluster.broker().delete_topic(orders.name()).unwrap();
    ask_until("the topic is known to be gone", || {
        let start = Instant::now();
        let polled = reader.poll(1, Duration::ZERO);
        // The question takes 3 s, since one broker's word is not believed sooner.
        assert!(start.elapsed() < Duration::from_secs(3));
        polled.is_err()
    });
}

#[test]
fn flush_waits_for_our_record_behind_another_producers_open_transaction() {
    let cluster = Cluster::shared();
    let (broker, seen) = (cluster.broker(), Seen::new());
    let (orders, sink) = (cluster.orders(&broker, 1), seen.clone());
    let _all = orders.subscribe(move |r| sink.push(r.number)).unwrap();
    let mut config = bare();
    config.set("transactional.id", cluster.name("id"));
    let producer: BaseProducer = config.create().unwrap();
    producer.init_transactions(LONG).unwrap();
    producer.begin_transaction().unwrap();
    let record = BaseRecord::<(), _>::to(orders.name()).payload("undecided");
    producer.send(record).unwrap();
    producer.flush(LONG).unwrap();

    assert_eq!(orders.publish(order(1)).unwrap().offset, 1);
    let waited = broker.flush(Duration::from_secs(3)).unwrap_err();
    assert!(
        matches!(waited, TopicError::Wait(WaitError::Timeout { .. })),
        "{waited}"
    );
    producer.abort_transaction(LONG).unwrap();
    broker.flush(LONG).unwrap();
    assert_eq!(seen.get(), [1]);
}

#[test]
fn a_timeout_of_hours_creates_and_deletes_topics() {
    let cluster = Cluster::shared();
    let (broker, name) = (
        cluster.broker_with("timeout = '2h'"),
        cluster.name("orders"),
    );
    crate::support::within_deadline(move || {
        let orders = broker.topic(name).json().create().unwrap();
        assert_eq!(orders.publish(order(0)).unwrap().offset, 0);
        broker.delete_topic(orders.name()).unwrap();
    });
}

#[test]
fn static_members_of_one_group_do_not_fence_each_other_and_resume_after_a_restart() {
    let cluster = Cluster::shared();
    let group = cluster.name("billing");
    for round in 0..2 {
        let broker = cluster.broker_with("[properties]\n'group.instance.id' = 'host-1'");
        let topics = ["a", "b"].map(|name| {
            let topic = broker.topic::<Order>(cluster.name(name)).partitions(2);
            topic.json().create().unwrap()
        });
        let seen = Seen::new();
        let _members = [0, 0, 1].map(|index| {
            let (member, sink) = (topics[index].consumer().group(&group), seen.clone());
            member.subscribe(move |r| sink.push(r.number)).unwrap()
        });
        for (topic, partition) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            topics[topic].publish_to(partition, order(round)).unwrap();
        }
        // Under other names, they would wait 45 s for the first round's members to time out.
        broker.shutdown(LONG).unwrap();
        assert_eq!(seen.get(), [round; 4]);
    }
}

#[test]
fn a_policy_that_forbids_our_election_setting_is_obeyed_and_another_refusal_is_shown() {
    let cluster = Cluster::shared();
    let broker = cluster.broker();
    let topic = |name| broker.topic::<Order>(cluster.name(name)).json();
    let made = topic("policed").create().unwrap();
    assert_eq!(settings(made.name(), ["min.insync.replicas"]), ["2"]);
    assert!(warned(&[made.name(), "unclean.leader.election.enable"]));

    let refused = topic("policed-for-ever").retain_forever().create();
    let refused = refused.unwrap_err().to_string();
    assert!(
        refused.contains("olicy") && refused.contains("retention.ms=-1"),
        "{refused}"
    );
}

#[test]
fn while_a_broker_fails_over_groups_lists_all_of_them_or_fails() {
    let cluster = Cluster::exclusive();
    let orders = cluster.orders(&cluster.broker(), 1);
    let groups: Vec<_> = (0..6).map(|n| cluster.name(&format!("g{n}"))).collect();
    for group in &groups {
        orders.reset_group(group, Start::Earliest).unwrap();
    }
    let (coordinator, _) = placement(OFFSETS_TOPIC);
    cluster.kill(coordinator);
    let listed = orders.groups().or_else(|error| {
        assert!(matches!(error, TopicError::Unavailable { .. }), "{error:?}");
        eprintln!("not yet: {error}");
        commit_at_every_coordinator();
        orders.groups()
    });
    assert_eq!(listed.unwrap(), groups);
}

#[test]
fn a_header_name_that_would_not_read_back_is_refused() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 1);
    let refused = orders.with_header("a\0b", "1").publish(order(0));
    let refused = refused.unwrap_err().to_string();
    assert!(refused.contains("NUL"), "{refused}");
    assert_eq!(orders.offsets().unwrap()[0].end, 0);
}

#[test]
fn a_header_name_that_is_not_utf8_costs_only_that_header() {
    let cluster = Cluster::shared();
    let lines = cluster.broker().topic::<String>(cluster.name("lines"));
    let lines = lines.raw().create().unwrap();
    // No attributes, deltas of 0 and a null key; the value; two headers. Lengths are doubled.
    produce_by_hand(lines.name(), b"\0\0\0\x01\x04hi\x04\x02\xff\x021\x02b\x022");
    let record = take(&mut from_start(&lines), 1).remove(0);
    assert_eq!(record.as_str(), "hi");
    assert_eq!(Vec::from_iter(record.headers().iter()), [("b", &b"2"[..])]);
}

/// Sends one encoded record of under 64 bytes to partition 0. Clients take only text for a name.
fn produce_by_hand(topic: &str, record: &[u8]) {
    let sized = |bytes: Vec<u8>| [(bytes.len() as u32).to_be_bytes().to_vec(), bytes].concat();
    let (one, length) = (&1u32.to_be_bytes()[..], [2 * record.len() as u8]);
    // Attributes and the last offset's delta; no timestamps, producer or sequence; the records.
    let checked = [&[0; 6][..], &[0xff; 30], one, &length, record].concat();
    let crc = crc_fast::crc32_iscsi(&checked).to_be_bytes();
    let batch = [
        vec![0; 8],
        sized([&[0, 0, 0, 0, 2], &crc[..], &checked].concat()),
    ]
    .concat();
    // Produce v3, with no client or transaction id, `acks=all` and a timeout.
    let head = [
        0, 0, 0, 3, 0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0, 0, 0x70, 0,
    ];
    let name = [&(topic.len() as u16).to_be_bytes(), topic.as_bytes()].concat();
    let request = [&head, one, &name, one, &[0; 4], &sized(batch)].concat();

    let (leader, _) = placement(topic);
    let metadata = admin().inner().fetch_metadata(Some(topic), LONG).unwrap();
    let broker = metadata
        .brokers()
        .iter()
        .find(|b| b.id() == leader)
        .unwrap();
    let mut stream = TcpStream::connect(("127.0.0.1", broker.port() as u16)).unwrap();
    stream.set_read_timeout(Some(LONG)).unwrap();
    stream.write_all(&sized(request)).unwrap();
    let mut reply = vec![0; 22 + name.len()];
    stream.read_exact(&mut reply).unwrap();
    assert!(reply.ends_with(&[0, 0]), "the error code in {reply:?}");
}
