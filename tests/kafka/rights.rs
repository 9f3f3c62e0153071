//! Users with few rights. `cluster` lists them.

use std::time::Duration;

use typebus::{Broker, Start, Topic, TopicError};

use crate::acl::{Operation::*, Resource, grant};
use crate::harness::{
    Cluster, OFFSETS_TOPIC, Order, ask_until, from_start, login, logs, order, take, trusting,
    variable, warned,
};
use crate::support::{LONG, Seen};

fn as_user(user: &str, more: &str) -> Broker {
    let more = format!("{}\n{more}", trusting());
    Broker::from_config(login(user, &variable("KAFKA_PASSWORD"), &more)).unwrap()
}

fn placed(cluster: &Cluster, broker: &Broker) -> Topic<Order> {
    let name = format!("orders.placed.{}", cluster.name("eu"));
    broker.topic(name).json().create().unwrap()
}

fn billing(cluster: &Cluster) -> String {
    format!("billing-{}", cluster.name("eu"))
}

#[test]
fn rights_on_a_topic_and_its_group_are_enough_to_publish_consume_and_keep_dead_letters() {
    let cluster = Cluster::shared();
    let (broker, group) = (as_user("writer", ""), billing(&cluster));
    let orders = placed(&cluster, &broker);
    let member = orders.consumer().group(&group);
    let _failing = member.subscribe(|_| anyhow::bail!("no")).unwrap();
    orders.publish(order(1)).unwrap();
    broker.flush(LONG).unwrap();

    assert_eq!(orders.lag(&group).unwrap()[0].committed, 1);
    assert_eq!(orders.groups().unwrap(), [&*group]);
    let letters = broker.topic::<Order>(format!("{}.{group}.dlq", orders.name()));
    assert_eq!(letters.json().open().unwrap().offsets().unwrap()[0].end, 1);
}

#[test]
fn a_user_who_may_only_read_consumes_in_a_group_and_is_warned_about_dead_letters() {
    let cluster = Cluster::shared();
    placed(&cluster, &cluster.broker())
        .publish(order(1))
        .unwrap();
    let (broker, seen) = (as_user("reader", ""), Seen::new());
    let (orders, sink) = (placed(&cluster, &broker), seen.clone());
    let member = orders
        .consumer()
        .group(billing(&cluster))
        .start(Start::Earliest);
    let _billing = member.subscribe(move |r| sink.push(r.number)).unwrap();
    broker.shutdown(LONG).unwrap();
    assert_eq!(seen.get(), [1]);
    assert!(warned(&[
        orders.name(),
        "dead-letter topic",
        "uthorization"
    ]));
}

#[test]
fn a_user_who_may_only_read_has_no_producer_until_a_publish_which_is_refused() {
    let cluster = Cluster::shared();
    let source = placed(&cluster, &cluster.broker());
    source.publish(order(1)).unwrap();
    // With `debug`, each client logs its name as it starts.
    let id = cluster.name("reader");
    let broker = as_user("reader", &format!("debug = 'eos'\n'client.id' = '{id}'"));
    let started = |kind: &str| {
        let (name, logs) = (format!("{id}#{kind}"), logs());
        let lines = logs.lines().filter(|line| line.contains("initialized"));
        lines.filter(|line| line.contains(&name)).count()
    };
    let orders = broker.topic::<Order>(source.name()).json().open().unwrap();
    let mut reader = orders.consumer().start(Start::Earliest).reader().unwrap();
    take(&mut reader, 1);
    ask_until("the clients have logged", || started("consumer") == 2);
    assert_eq!(started("producer"), 0);

    let refused = orders.publish(order(2)).unwrap_err();
    assert!(refused.to_string().contains("uthorization"), "{refused}");
    assert!(matches!(refused.error(), TopicError::Other(_)), "{refused}");
    assert!(reader.poll(1, Duration::from_secs(2)).unwrap().is_empty());
    assert_eq!(started("producer"), 1);
}

#[test]
fn each_call_beyond_a_users_rights_is_refused_with_the_reason() {
    let cluster = Cluster::shared();
    let broker = as_user("writer", "");
    let orders = placed(&cluster, &broker);
    let foreign = broker.topic::<Order>(cluster.name("payments")).json();
    let stranger = orders.consumer().group(cluster.name("audit"));
    let kept = broker.topic::<Order>(orders.name()).retain_forever();
    for error in [
        foreign.create().unwrap_err(),
        stranger.reader().unwrap_err(),
        broker.delete_topic(orders.name()).unwrap_err(),
        kept.json().update().unwrap_err(),
    ] {
        assert!(matches!(error, TopicError::Other(_)), "{error}");
        assert!(error.to_string().contains("uthorization"), "{error}");
    }
}

/// Each block is a row of the table in `docs/kafka.md`, on a topic with only that row's rights.
#[test]
fn the_documented_rights_on_a_topic_are_enough() {
    let cluster = Cluster::shared();
    let (owner, guest) = (cluster.broker(), as_user("guest", ""));
    let topic = |name: &str| guest.topic::<Order>(name).json();
    let name_with = |name, rights: &[_]| {
        let name = cluster.name(name);
        grant("guest", Resource::Topic(&name), rights);
        name
    };
    let existing_with = |name, rights: &[_]| {
        let made = owner.topic(name_with(name, rights)).json().create();
        let made = made.unwrap();
        made.publish(order(0)).unwrap();
        made.name().to_owned()
    };

    let name = existing_with("described", &[Describe]);
    assert_eq!(topic(&name).open().unwrap().offsets().unwrap()[0], 0..1);
    topic(&name).create().unwrap();
    assert!(topic(&name).open().unwrap().publish(order(1)).is_err());

    topic(&name_with("new", &[Create, Describe]))
        .create()
        .unwrap();

    let name = existing_with("compared", &[Describe, DescribeConfigs]);
    topic(&name).retain_forever().create().unwrap();
    assert!(warned(&[&name, "keeps its stored settings"]));

    let name = existing_with("updated", &[Describe, AlterConfigs]);
    topic(&name).retain_forever().update().unwrap();

    let name = existing_with("deleted", &[Delete]);
    guest.delete_topic(&name).unwrap();

    let written = topic(&existing_with("written", &[Write])).open().unwrap();
    assert_eq!(written.publish(order(1)).unwrap().offset, 1);

    let read = topic(&existing_with("read", &[Read])).open().unwrap();
    take(&mut from_start(&read), 1);
}

/// The rows that name a group.
#[test]
fn the_documented_rights_on_a_group_are_enough() {
    let cluster = Cluster::shared();
    let (owner, guest) = (cluster.broker(), as_user("guest", ""));
    let opened_with = |name, right| {
        let name = cluster.name(name);
        grant("guest", Resource::Topic(&name), &[right]);
        let made = owner.topic(&name).json().create().unwrap();
        made.publish(order(0)).unwrap();
        (made, guest.topic::<Order>(name).json().open().unwrap())
    };
    let group_with = |name, right| {
        let group = cluster.name(name);
        grant("guest", Resource::Group(&group), &[right]);
        group
    };

    let ((_, read), group) = (opened_with("read", Read), group_with("reading", Read));
    let letters = format!("{}.{group}.dlq", read.name());
    grant("guest", Resource::Topic(&letters), &[Write]);
    let letters = owner.topic::<Order>(letters).json().create().unwrap();
    read.reset_group(&group, Start::Earliest).unwrap();
    let member = read.consumer().group(&group);
    let _failing = member.subscribe(|_| anyhow::bail!("no")).unwrap();
    guest.flush(LONG).unwrap();
    assert_eq!(letters.offsets().unwrap()[0].end, 1);

    let (own, described) = opened_with("described", Describe);
    let (watched, deleted) = (
        group_with("watched", Describe),
        group_with("deleted", Delete),
    );
    for group in [&watched, &deleted, &cluster.name("hidden")] {
        own.reset_group(group, Start::Earliest).unwrap();
    }
    assert_eq!(described.lag(&watched).unwrap()[0].records, 1);
    described.delete_group(&deleted).unwrap();
    grant("guest", Resource::Topic(OFFSETS_TOPIC), &[Describe]);
    assert_eq!(described.groups().unwrap(), [watched]);
}

#[test]
fn the_documented_rights_are_enough_to_remember_where_a_patterns_group_started() {
    let cluster = Cluster::shared();
    let (group, seen) = (cluster.name("audit"), Seen::new());
    grant("guest", Resource::Topics("__typebus-"), &[Create, Describe]);
    grant("guest", Resource::Topics(&cluster.name("")), &[Read]);
    grant("guest", Resource::Group(&group), &[Read]);
    let start = || {
        let (guest, sink) = (as_user("guest", ""), seen.clone());
        let pattern = guest.matching::<Order>(cluster.name("orders")).json();
        let member = pattern.consumer().group(&group);
        let _member = member.subscribe(move |r| sink.push(r.number)).unwrap();
        guest.shutdown(LONG).unwrap();
    };
    start();
    let orders = cluster.orders(&cluster.broker(), 1);
    orders.publish(order(1)).unwrap();
    start();
    assert_eq!(seen.get(), [1]);
}
