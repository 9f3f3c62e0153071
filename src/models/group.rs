//! A consumer group's partitions changing hands, in memory.

use super::{FOREVER, Notes, Number, check};
use crate::sync::thread;
use crate::{Broker, Record, Start, Subscription, Topic};

/// Notes each record twice, so that two members at work on one partition would show.
fn member(topic: &Topic<Number>, seen: &[Notes; 2]) -> Subscription {
    let seen = seen.clone();
    let handler = move |record: &Record<Number>| {
        let seen = &seen[record.partition() as usize];
        seen.push(record.event().0);
        thread::yield_now();
        seen.push(record.event().0);
    };
    let consumer = topic.consumer().group("group").start(Start::Earliest);
    consumer.subscribe(handler).unwrap()
}

fn check_hand_over(first_leaves: bool) {
    check(300, move || {
        let (broker, seen) = (Broker::in_memory(), <[Notes; 2]>::default());
        let topic = broker.topic("numbers").partitions(2).create().unwrap();
        let publish = |topic: &Topic<Number>, n| {
            (0..2).for_each(|partition| _ = topic.publish_to(partition, Number(n)).unwrap());
        };
        (0..2).for_each(|n| publish(&topic, n));
        let (first, outside) = (member(&topic, &seen), topic.clone());
        let publisher = thread::spawn(move || publish(&outside, 2));
        let _second = member(&topic, &seen);
        if first_leaves {
            first.cancel();
        }
        publisher.join().unwrap();
        broker.flush(FOREVER).unwrap();
        assert_eq!(seen.each_ref().map(Notes::read), [[0, 0, 1, 1, 2, 2]; 2]);
        broker.shutdown(FOREVER).unwrap();
    });
}

#[test]
fn a_member_that_joins_goes_on_where_the_owner_stopped() {
    check_hand_over(false);
}

#[test]
fn a_member_that_leaves_hands_over_every_record_once() {
    check_hand_over(true);
}
