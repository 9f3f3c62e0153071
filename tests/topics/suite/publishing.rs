use std::time::SystemTime;

use typebus::{Message, TopicError};

use super::*;

#[test]
fn a_record_has_its_topic_position_key_time_and_headers() {
    run(|fx| {
        let orders = fx.orders(1).with_header("publisher", "checkout");
        let before = SystemTime::now() - Duration::from_millis(1);
        assert_eq!(orders.publish(order(1)).unwrap(), at(0, 0));
        let message = Message::new(keyed(2, "ada")).header("trace", [0xff, 0]);
        assert_eq!(orders.publish_message(message).unwrap(), at(0, 1));

        let records = take(&mut earliest(&orders).reader().unwrap(), 2);
        let (first, second) = (&records[0], &records[1]);
        assert_eq!((first.key(), first.headers().len()), (None, 1));
        assert_eq!(
            (second.topic(), second.position()),
            (orders.name(), at(0, 1))
        );
        assert_eq!(
            (second.key(), second.event()),
            (Some(&b"ada"[..]), &keyed(2, "ada"))
        );
        assert_eq!(second.headers().get_str("publisher"), Some("checkout"));
        assert_eq!(second.headers().get("trace"), Some(&[0xff, 0][..]));
        assert!((before..=SystemTime::now()).contains(&second.timestamp()));
    });
}

#[test]
fn keys_land_where_the_java_client_puts_them() {
    run(|fx| {
        let orders = fx.orders(7);
        for (key, hash) in [("21", -973_932_308_i32), ("foobar", -790_332_482)] {
            let partition = (hash & 0x7fff_ffff) as u32 % 7;
            assert_eq!(orders.publish(keyed(1, key)).unwrap().partition, partition);
            let rekeyed = Message::new(keyed(2, "other")).key(key);
            assert_eq!(
                orders.publish_message(rekeyed).unwrap().partition,
                partition
            );
        }
    });
}

#[test]
fn an_empty_key_is_a_key() {
    run(|fx| {
        let orders = fx.orders(3);
        let [a, b] = [1, 2].map(|id| orders.publish(keyed(id, "")).unwrap());
        assert_eq!(a.partition, b.partition);
        let records = take(&mut earliest(&orders).reader().unwrap(), 1);
        assert_eq!(records[0].key(), Some(&[][..]));
    });
}

#[test]
fn keyless_records_go_round_robin_by_weight() {
    run(|fx| {
        let partitions = |topic| -> Vec<_> {
            let positions = publish(&topic, 0..8);
            positions.iter().map(|at| at.partition).collect()
        };
        assert_eq!(partitions(fx.orders(3)), [0, 1, 2, 0, 1, 2, 0, 1]);
        let weighted = fx.builder("weighted").partitions(3).weights([3, 0, 1]);
        assert_eq!(
            partitions(weighted.create().unwrap()),
            [0, 0, 0, 2, 0, 0, 0, 2]
        );
    });
}

#[test]
fn an_explicit_partition_wins_and_one_out_of_range_hands_the_event_back() {
    run(|fx| {
        let orders = fx.orders(2);
        for partition in [0, 1] {
            let position = orders.publish_to(partition, keyed(1, "ada"));
            assert_eq!(position.unwrap(), at(partition, 0));
        }
        let refused = orders.publish_to(2, order(9)).unwrap_err();
        assert!(refused.to_string().contains("no partition 2"), "{refused}");
        assert_eq!(refused.into_event(), order(9));
    });
}

#[test]
fn a_batch_returns_each_events_position() {
    run(|fx| {
        let orders = fx.orders(3);
        let mut batch: Vec<_> = (0..3000)
            .map(|id| keyed(id, &format!("c{}", id % 10)))
            .collect();
        let positions = orders.publish_batch(&mut batch).unwrap();
        assert_eq!((batch.len(), positions.len()), (0, 3000));

        let mut last = [None; 3];
        for record in take(&mut earliest(&orders).reader().unwrap(), 3000) {
            assert_eq!(record.position(), positions[record.id as usize]);
            assert!(last[record.partition() as usize].replace(record.id) < Some(record.id));
        }
        assert_eq!(orders.publish_batch(&mut batch).unwrap(), []);
    });
}

#[test]
fn a_batch_that_fails_keeps_what_was_not_published() {
    run(|fx| {
        let orders = fx.orders(2);
        let message = |(id, partition)| Message::new(order(id)).partition(partition);
        let mut batch = [(0, 1), (1, 0), (2, 5), (3, 0)].map(message).to_vec();
        let published = orders.publish_messages(&mut batch);
        assert_fails!(
            published,
            TopicError::PartitionOutOfRange { partition: 5, .. }
        );
        assert_eq!(batch.remove(0).into_event(), order(2));
        assert_eq!(orders.publish_messages(&mut batch).unwrap(), [at(0, 1)]);
    });
}

#[test]
fn concurrent_publishers_get_every_offset_once() {
    run(|fx| {
        let (orders, offsets) = (fx.orders(1), Seen::new());
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let publish = |id| offsets.push(orders.publish(order(id)).unwrap().offset);
                scope.spawn(move || (0..50).for_each(publish));
            }
        });
        assert_eq!(sorted(offsets.get()), list(0..200));
    });
}

#[test]
fn a_text_topic_is_a_topic_of_strings() {
    run(|fx| {
        let chat = fx
            .broker
            .topic::<String>(fx.name("chat"))
            .raw()
            .create()
            .unwrap();
        for text in ["héllo", ""] {
            chat.publish(text.to_owned()).unwrap();
        }
        let records = take(&mut earliest(&chat).reader().unwrap(), 2);
        assert_eq!([records[0].as_str(), records[1].as_str()], ["héllo", ""]);
    });
}
