//! Users with few rights. `cluster` lists them.

use std::time::Duration;

use typebus::{Broker, Start, Topic, TopicError};

use crate::harness::{
    Cluster, Order, ask_until, login, logs, order, take, trusting, variable, warned,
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
