//! A consumer group's partitions changing hands, in memory.

use std::sync::Arc;
use std::time::Duration;

use super::{FOREVER, Notes, Number, check, dawdle};
use crate::runtime::sync::thread;
use crate::runtime::wait::{Latch, block_on};
use crate::{Broker, Record, Start, Subscription, Topic};

const RECORDS: u32 = 2;

/// What the members have done with one partition.
#[derive(Default)]
struct Progress {
    /// A record is noted as it is begun and as it is finished, so two members at once would show.
    seen: Notes,
    done: Latch,
}

fn member(topic: &Topic<Number>, partitions: &Arc<[Progress; 2]>) -> Subscription {
    let partitions = partitions.clone();
    let handler = move |record: &Record<Number>| {
        let Progress { seen, done } = &partitions[record.partition() as usize];
        seen.push(record.event().0);
        dawdle(60);
        seen.push(record.event().0);
        if record.event().0 == RECORDS - 1 {
            done.open();
        }
    };
    let consumer = topic.consumer().group("group").start(Start::Earliest);
    consumer.subscribe(handler).unwrap()
}

fn check_hand_over(first_leaves: bool) {
    check(1_000, move || {
        let (broker, partitions) = (Broker::in_memory(), Arc::default());
        let topic = broker.topic("numbers").partitions(2).create().unwrap();
        let (first, outside) = (member(&topic, &partitions), topic.clone());
        let publisher = thread::spawn(move || {
            for n in 0..RECORDS {
                for partition in [1, 0] {
                    dawdle(30);
                    outside.publish_to(partition, Number(n)).unwrap();
                }
            }
        });
        dawdle(100);
        let _second = member(&topic, &partitions);
        if first_leaves {
            dawdle(100);
            first.cancel();
        }
        // No flush, which could make up for a lost wake-up.
        partitions.iter().for_each(|p| block_on(p.done.opened()));
        publisher.join().unwrap();
        broker.shutdown(FOREVER).unwrap();
        for partition in &*partitions {
            assert_eq!(partition.seen.read(), [0, 0, 1, 1]);
        }
    });
}

/// Guards the return for a `busy` partition in `State::hand_over`.
#[test]
fn a_member_that_joins_goes_on_where_the_owner_stopped() {
    check_hand_over(false);
}

/// Guards `moved.wake` in `Group::leave`.
#[test]
fn a_member_that_leaves_hands_over_every_record_once() {
    check_hand_over(true);
}

/// Guards the check of `revoked` in `Group::pick_up`.
#[test]
fn a_reader_does_not_pin_a_partition_that_it_has_lost() {
    check(1_000, || {
        let broker = Broker::in_memory();
        let topic = broker.topic("numbers").partitions(4).create().unwrap();
        let join = || {
            let consumer = topic.consumer().group("group").start(Start::Earliest);
            consumer.reader().unwrap()
        };
        // The last partition is the first to move, each time.
        topic.publish_to(3, Number(0)).unwrap();
        let mut first = join();
        let polling = thread::spawn(move || {
            first.poll(1, Duration::ZERO).unwrap();
            first.commit().unwrap();
            first
        });
        dawdle(10);
        let second = join();
        // Nobody has a record in hand now, so partitions move without another poll.
        let readers = [polling.join().unwrap(), second, join(), join()];
        assert_eq!(readers.each_ref().map(|r| r.assignment().len()), [1; 4]);
        broker.shutdown(FOREVER).unwrap();
    });
}
