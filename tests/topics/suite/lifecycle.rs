use typebus::{TopicError, WaitError};

use super::*;
use crate::support::{Latch, eventually};

#[test]
fn a_topic_is_created_opened_listed_and_deleted() {
    run(|fx| {
        let listed = || fx.broker.topics().unwrap().contains(&fx.name("orders"));
        assert_fails!(fx.builder("orders").open(), TopicError::UnknownTopic { .. });
        assert!(!listed());

        let orders = fx.orders(3);
        publish(&orders, [1]);
        assert_eq!(fx.builder("orders").open().unwrap().partitions(), 3);
        assert_eq!(fx.orders(3).offsets().unwrap(), [0..1, 0..0, 0..0]);
        assert!(listed());

        fx.broker.delete_topic(orders.name()).unwrap();
        eventually("the topic is not listed", || !listed());
        assert_fails!(orders.publish(order(2)), TopicError::UnknownTopic { .. });
        let again = fx.broker.delete_topic(orders.name());
        assert_fails!(again, TopicError::UnknownTopic { .. });
    });
}

#[test]
fn another_partition_count_or_event_type_is_refused() {
    run(|fx| {
        let orders = fx.orders(3);
        let fewer = fx.builder("orders").partitions(2).create();
        assert_fails!(
            fewer,
            TopicError::PartitionCount {
                has: 3,
                asked: 2,
                ..
            }
        );
        let text = fx.broker.topic::<String>(orders.name()).json().open();
        assert_fails!(text, TopicError::WrongType { holds, .. } if holds.ends_with("Order"));
    });
}

#[test]
fn bad_names_are_refused_for_topics_and_groups() {
    run(|fx| {
        let orders = fx.orders(1);
        for name in ["a/b", "..", ".", "", "a b", "é", "a*", &"x".repeat(250)] {
            let topic = fx.broker.topic::<Order>(name).json().create();
            assert_fails!(topic, TopicError::InvalidName { .. });
            let reader = orders.consumer().group(name).reader();
            assert_fails!(reader, TopicError::InvalidName { .. });
        }
        assert_fails!(
            fx.builder("Orders").create(),
            TopicError::InvalidName { .. }
        );
        assert_fails!(fx.builder("Orders").open(), TopicError::UnknownTopic { .. });
    });
}

#[test]
fn the_longest_name_works_but_leaves_no_room_for_a_dead_letter_topic() {
    run(|fx| {
        let name = "x".repeat(249 - fx.name("").len());
        let topic = fx.builder(&name).create().unwrap();
        publish(&topic, [1]);
        let mut reader = fx.member(&topic, &name).reader().unwrap();
        assert_eq!(ids(&take(&mut reader, 1)), [1]);
        let member = fx.member(&topic, "g").subscribe(|_| ());
        assert_fails!(member, TopicError::InvalidName { .. });
    });
}

#[test]
fn settings_out_of_range_are_refused_by_name_and_create_nothing() {
    run(|fx| {
        let new = || fx.builder("orders");
        for (name, builder) in [
            ("partitions", new().partitions(0)),
            ("partitions", new().partitions(u32::MAX)),
            ("retain_records", new().retain_records(0)),
            ("retain_for", new().retain_for(Duration::ZERO)),
            ("weights", new().partitions(2).weights([1])),
            ("weights", new().partitions(2).weights([0, 0])),
        ] {
            assert_fails!(builder.create(), TopicError::Config(error) if error.key() == name);
        }
        assert_fails!(new().open(), TopicError::UnknownTopic { .. });
    });
}

#[test]
fn shutdown_lets_subscribers_catch_up_and_commit_and_then_refuses_everything() {
    run(|fx| {
        let (orders, seen) = (fx.orders(2), Seen::new());
        let _member = fx.member(&orders, "g").subscribe(note(&seen)).unwrap();
        publish(&orders, 0..500);
        fx.broker.shutdown(LONG).unwrap();
        assert_eq!(sorted(seen.get()), list(0..500));

        let refused = orders.publish(order(7)).unwrap_err();
        assert!(matches!(refused.error(), TopicError::Closed));
        assert_eq!(refused.into_event(), order(7));
        assert_fails!(orders.subscribe(|_| ()), TopicError::Closed);
        assert_fails!(fx.builder("other").create(), TopicError::Closed);
        fx.broker.shutdown(LONG).unwrap();
    });
}

#[test]
fn every_publish_that_beats_shutdown_is_delivered() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        let _sub = orders.subscribe(note(&seen)).unwrap();
        let accepted = std::thread::scope(|scope| {
            let publish = || (0..).take_while(|&id| orders.publish(order(id)).is_ok());
            let publisher = scope.spawn(move || publish().count());
            seen.wait_for(10);
            fx.broker.shutdown(LONG).unwrap();
            publisher.join().unwrap()
        });
        assert_eq!(seen.get().len(), accepted);
    });
}

#[test]
fn flush_and_shutdown_wait_for_what_handlers_publish_in_turn() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        let (again, noted) = (orders.clone(), note(&seen));
        let _countdown = orders.subscribe(move |record| {
            noted(record);
            if record.id > 0 {
                again.publish(order(record.id - 1))?;
            }
            Ok(())
        });
        publish(&orders, [5]);
        fx.flush();
        assert_eq!(seen.get(), [5, 4, 3, 2, 1, 0]);
        publish(&orders, [3]);
        fx.broker.shutdown(LONG).unwrap();
        assert_eq!(seen.get()[6..], [3, 2, 1, 0]);
    });
}

#[test]
fn a_stuck_handler_makes_flush_and_shutdown_time_out_with_what_is_left() {
    run(|fx| {
        let (orders, entered, stuck) = (fx.orders(1), Latch::new(), Latch::new());
        let (enter, wait) = (entered.clone(), stuck.clone());
        let sub = orders.subscribe(move |_| {
            enter.open();
            wait.wait();
        });
        publish(&orders, 0..3);
        entered.wait();
        let flushed = fx.broker.flush(fx.brief);
        assert_fails!(flushed, TopicError::Wait(WaitError::Timeout { left: 3 }));
        let closed = fx.broker.shutdown(fx.brief);
        assert_fails!(closed, TopicError::Wait(WaitError::Timeout { left: 3 }));
        stuck.open();
        let sub = sub.unwrap();
        sub.join(LONG).unwrap();
        assert_eq!(sub.stats().dropped, 2);
    });
}

#[test]
fn waiting_for_handlers_from_a_handler_is_refused() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        let (broker, results) = (fx.broker.clone(), seen.clone());
        let _sub = orders.subscribe(move |_| results.push(broker.flush(LONG)));
        publish(&orders, [1]);
        let flushed = seen.wait_for(1).remove(0);
        assert_fails!(flushed, TopicError::Wait(WaitError::WouldDeadlock));
    });
}
