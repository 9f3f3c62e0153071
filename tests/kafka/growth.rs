//! Topics to which an operator adds partitions.

use typebus::{Position, Start, Subscription, Topic};

use crate::harness::{Cluster, Order, add_partitions, ask_until, order, take};
use crate::support::{LONG, Seen};

/// Grows the topic to 4 partitions, and has another process write one record to each.
fn grow_and_publish(cluster: &Cluster, orders: &Topic<Order>) -> Vec<Position> {
    add_partitions(orders.name(), 4);
    let elsewhere = cluster.orders(&cluster.broker(), 4);
    let publish = |partition| elsewhere.publish_to(partition, order(0)).unwrap();
    (0..4).map(publish).collect()
}

fn listen(orders: &Topic<Order>, group: Option<&str>) -> (Seen<Position>, Subscription) {
    let (seen, mut consumer) = (Seen::new(), orders.consumer());
    if let Some(group) = group {
        consumer = consumer.group(group);
    }
    let sink = seen.clone();
    let subscription = consumer.subscribe(move |r| sink.push(r.position()));
    (seen, subscription.unwrap())
}

fn sorted(mut positions: Vec<Position>) -> Vec<Position> {
    positions.sort();
    positions
}

#[test]
fn a_publisher_comes_to_use_the_new_partitions_and_can_name_one_at_once() {
    let cluster = Cluster::shared();
    let [keyed, naming] = [(); 2].map(|()| cluster.orders(&cluster.broker(), 1));
    keyed.publish(order(0)).unwrap();
    naming.publish(order(0)).unwrap();
    add_partitions(keyed.name(), 4);

    assert_eq!(naming.publish_to(3, order(0)).unwrap().partition, 3);
    let mut numbers = 0..;
    ask_until("a key lands on a new partition", || {
        let at = keyed.publish(order(numbers.next().unwrap())).unwrap();
        at.partition > 0
    });
    assert_eq!(keyed.partitions(), 4);
}

#[test]
fn a_broker_that_has_the_topic_open_accepts_its_new_count_as_a_new_one_does() {
    let cluster = Cluster::shared();
    let broker = cluster.broker();
    add_partitions(cluster.orders(&broker, 1).name(), 2);
    assert_eq!(cluster.orders(&broker, 2).partitions(), 2);
    assert_eq!(cluster.orders(&cluster.broker(), 2).partitions(), 2);
}

#[test]
fn readers_and_handlers_get_the_first_records_of_new_partitions_unasked() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 1);
    let member = orders.consumer().group(cluster.name("audit"));
    let readers = [orders.consumer(), member].map(|consumer| consumer.reader().unwrap());
    let handlers = [None, Some(&*cluster.name("billing"))].map(|group| listen(&orders, group));

    let published = grow_and_publish(&cluster, &orders);
    for (seen, _) in &handlers {
        assert_eq!(sorted(seen.wait_for(4)), published);
    }
    for mut reader in readers {
        let read = take(&mut reader, 4).iter().map(|r| r.position()).collect();
        assert_eq!(sorted(read), published);
        assert_eq!(reader.assignment(), [0, 1, 2, 3]);
        reader.commit().unwrap();
    }
}

fn flush_and_lag_cover_new_partitions(properties: &str) {
    let cluster = Cluster::shared();
    let (broker, group) = (cluster.broker_with(properties), cluster.name("billing"));
    let orders = cluster.orders(&broker, 1);
    let handlers = [None, Some(&*group)].map(|group| listen(&orders, group));

    let published = grow_and_publish(&cluster, &orders);
    broker.flush(LONG).unwrap();
    for (seen, _) in &handlers {
        assert_eq!(sorted(seen.get()), published);
    }
    let lag = orders.lag(&group).unwrap();
    let lag: Vec<_> = lag.iter().map(|lag| (lag.committed, lag.records)).collect();
    assert_eq!(lag, [(1, 0); 4]);
}

#[test]
fn flush_waits_for_new_partitions_however_late_the_group_hears_of_them() {
    flush_and_lag_cover_new_partitions("[properties]\n'topic.metadata.refresh.interval.ms' = 9000");
}

#[test]
fn flush_waits_for_new_partitions_under_the_consumer_protocol() {
    flush_and_lag_cover_new_partitions("[properties]\n'group.protocol' = 'consumer'");
}

#[test]
fn a_group_that_was_away_reads_new_partitions_from_their_start() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 1);
    let groups = ["untouched", "moved"].map(|name| cluster.name(name));
    for group in &groups {
        orders.reset_group(group, Start::Latest).unwrap();
    }
    let published = grow_and_publish(&cluster, &orders);
    let lag = orders.lag(&groups[0]).unwrap();
    assert_eq!(lag.iter().map(|lag| lag.records).sum::<u64>(), 4);

    let restarted = cluster.broker();
    let orders = cluster.orders(&restarted, 4);
    let first = Start::At(published[0]);
    orders.reset_group(&groups[1], first).unwrap();
    let handlers = groups.each_ref().map(|group| listen(&orders, Some(group)));
    restarted.flush(LONG).unwrap();
    for (seen, _) in &handlers {
        assert_eq!(sorted(seen.get()), published);
    }
}
