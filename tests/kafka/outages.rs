//! Brokers that are killed.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use typebus::{Broker, Start, TopicError};

use crate::harness::{
    Cluster, Order, ask_until, bootstrap, config, from_start, order, placement, take,
};
use crate::support::{LONG, Latch, Seen};

#[test]
fn with_the_leader_killed_amid_100_000_publishes_each_is_read_once_and_every_key_in_order() {
    const PUBLISHERS: u64 = 4;
    const EACH: u64 = 25_000;
    let cluster = Cluster::exclusive();
    let broker = cluster.broker_with("timeout = '60s'");
    let orders = cluster.orders(&broker, 6);
    let (leader, _) = placement(orders.name());
    let seen = Seen::new();
    let sink = seen.clone();
    let member = orders.consumer().group(cluster.name("billing"));
    let _live = member
        .subscribe(move |r| sink.push((r.position(), r.event().clone())))
        .unwrap();

    let (sent, killed) = (AtomicU64::new(0), Latch::new());
    let publish = |publisher| {
        let mut acknowledged = Vec::new();
        for from in (0..EACH).step_by(250) {
            // However slow the kill, some publishes come after it.
            if from == EACH * 9 / 10 {
                killed.wait();
            }
            let customer = |number| format!("customer-{publisher}-{}", number % 50);
            let keyed = |number| Order {
                customer: customer(number),
                number,
            };
            let batch: Vec<_> = (from..from + 250).map(keyed).collect();
            let positions = orders.publish_batch(&mut batch.clone()).unwrap();
            acknowledged.extend(positions.into_iter().zip(batch));
            sent.fetch_add(250, Relaxed);
        }
        acknowledged
    };
    let acknowledged: BTreeMap<_, _> = thread::scope(|scope| {
        let publishers: Vec<_> = (0..PUBLISHERS)
            .map(|id| scope.spawn(move || publish(id)))
            .collect();
        ask_until("a third is published", || {
            sent.load(Relaxed) >= PUBLISHERS * EACH / 3
        });
        cluster.kill(leader);
        killed.open();
        publishers
            .into_iter()
            .flat_map(|publisher| publisher.join().unwrap())
            .collect()
    });
    assert_eq!(acknowledged.len(), 100_000);
    ask_until("another broker leads", || {
        ![leader, -1].contains(&placement(orders.name()).0)
    });
    let ends = orders.offsets().unwrap().into_iter().map(|kept| kept.end);
    assert_eq!(ends.sum::<u64>(), 100_000, "nothing was written twice");

    broker.flush(LONG).unwrap();
    let replayed = take(&mut from_start(&orders), 100_000);
    let replayed = replayed
        .iter()
        .map(|r| (r.position(), r.event().clone()))
        .collect();
    for read in [seen.get(), replayed] {
        assert_eq!(read.len(), 100_000);
        let mut last = HashMap::new();
        for (at, order) in &read {
            assert_eq!(order, &acknowledged[at]);
            let before = last.insert(&order.customer, order.number);
            assert_eq!(
                before,
                order.number.checked_sub(50),
                "{order:?} is out of order"
            );
        }
    }

    // A broker that is down still counts for the size of the cluster.
    let later = broker
        .topic::<Order>(cluster.name("later"))
        .json()
        .create()
        .unwrap();
    assert_eq!(placement(later.name()).1, 3);
}

#[test]
fn with_every_broker_down_each_call_fails_in_time_and_afterwards_all_goes_on() {
    let cluster = Cluster::exclusive();
    // Made patiently, since an earlier test may have only just started a broker.
    let patient = cluster.broker();
    let (group, seen) = (cluster.name("billing"), Seen::new());
    let sink = seen.clone();
    let member = cluster.orders(&patient, 1).consumer().group(&group);
    let _survivor = member.subscribe(move |r| sink.push(r.number)).unwrap();

    let broker = cluster.broker_with("timeout = '3s'");
    let orders = cluster.orders(&broker, 1);
    orders.publish(order(0)).unwrap();
    // The group's coordinator may be that broker, and take longer than 3 s to load its groups.
    let audit = cluster.name("audit");
    ask_until("the coordinator answers that the group is new", || {
        matches!(orders.lag(&audit), Err(TopicError::UnknownGroup { .. }))
    });
    let reader = orders.consumer().group(audit).start(Start::Earliest);
    let mut reader = reader.reader().unwrap();
    take(&mut reader, 1);
    let (stopping, slow_to_stop) = (cluster.broker_with("timeout = '3s'"), cluster.broker());
    let _members = [(&stopping, "a"), (&slow_to_stop, "b")].map(|(broker, group)| {
        cluster
            .orders(broker, 1)
            .consumer()
            .group(cluster.name(group))
            .subscribe(|_| {})
            .unwrap()
    });
    patient.flush(LONG).unwrap();
    (1..=3).for_each(|node| cluster.kill(node));

    let unavailable = |error: TopicError| {
        assert!(matches!(error, TopicError::Unavailable { .. }), "{error:?}");
    };
    thread::scope(|scope| {
        macro_rules! in_time {
            ($call:expr) => {
                scope.spawn(|| {
                    let start = Instant::now();
                    $call;
                    let took = start.elapsed();
                    assert!(
                        took < Duration::from_secs(10),
                        "{took:?}: {}",
                        stringify!($call)
                    );
                })
            };
        }
        in_time!(unavailable(
            Broker::from_config(config(&bootstrap(), "timeout = '3s'")).unwrap_err()
        ));
        in_time!(unavailable(
            broker
                .topic::<Order>(cluster.name("new"))
                .json()
                .create()
                .unwrap_err()
        ));
        in_time!(unavailable(orders.consumer().reader().unwrap_err()));
        in_time!(unavailable(orders.lag(&group).unwrap_err()));
        in_time!(unavailable(reader.commit().unwrap_err()));
        in_time!(stopping.shutdown(LONG).unwrap_err());
        in_time!(slow_to_stop.shutdown(Duration::from_secs(1)).unwrap_err());
        in_time!({
            let failed = orders.publish(order(1)).unwrap_err();
            assert!(
                matches!(failed.error(), TopicError::Indeterminate { .. }),
                "{failed:?}"
            );
            assert!(failed.to_string().contains(&bootstrap()), "{failed}");
            assert_eq!(failed.into_event(), order(1));
        });
    });

    cluster.restart();
    ask_until("the same handle publishes again", || {
        orders.publish(order(2)).is_ok()
    });
    ask_until("the subscription goes on", || seen.get().contains(&2));
    assert_eq!(seen.get()[0], 0);
}
