//! Changing a topic's retention, and what `retain_until_read` keeps for late readers.

use std::thread;

use typebus::{Start, TopicError, WhenFull};

use crate::suite::*;
use crate::support::{LONG, Seen, eventually};

#[test]
fn update_lifts_a_limit_for_every_handle() {
    run(|fx| {
        let short = fx.builder("orders").retain_records(10).segment_records(10);
        let orders = short.create().unwrap();
        fx.builder("orders").retain_forever().update().unwrap();
        publish(&orders, 0..100);
        assert_eq!(orders.offsets().unwrap()[0], 0..100);
    });
}

#[test]
fn update_applies_a_tighter_limit_to_the_records_that_are_there() {
    run(|fx| {
        let orders = fx.builder("orders").retain_forever().segment_records(10);
        let orders = orders.create().unwrap();
        publish(&orders, 0..100);
        fx.builder("orders").retain_records(30).update().unwrap();
        assert_eq!(orders.offsets().unwrap()[0], 70..100);
        fx.builder("orders").retain_bytes(1).update().unwrap();
        assert_eq!(orders.offsets().unwrap()[0], 90..100);
        fx.builder("orders").retain_for(BRIEF).update().unwrap();
        eventually("expiry", || orders.offsets().unwrap()[0] == (100..100));
    });
}

#[test]
fn update_refuses_what_open_and_create_refuse_and_needs_a_retention_to_change_one() {
    run(|fx| {
        let forever = || fx.builder("orders").retain_forever();
        assert_fails!(forever().update(), TopicError::UnknownTopic { .. });
        let short = fx.builder("orders").retain_records(10).segment_records(10);
        let orders = short.create().unwrap();
        let wider = forever().partitions(2).update();
        assert_fails!(wider, TopicError::PartitionCount { .. });
        assert_fails!(forever().retain_records(0).update(), TopicError::Config(_));
        fx.builder("orders").update().unwrap();
        publish(&orders, 0..30);
        assert_eq!(orders.offsets().unwrap()[0], 20..30);
    });
}

#[test]
fn update_to_until_read_counts_the_readers_and_records_that_are_there() {
    run(|fx| {
        let orders = fx.builder("orders").segment_records(10).create().unwrap();
        let mut reader = earliest(&orders).reader().unwrap();
        publish(&orders, 0..30);
        take(&mut reader, 10);
        let capped = fx.builder("orders").retain_until_read(21, WhenFull::Reject);
        capped.update().unwrap();
        publish(&orders, [30]);
        assert_fails!(orders.publish(order(31)), TopicError::Full { .. });
        assert_eq!(orders.offsets().unwrap()[0], 10..31);

        fx.builder("orders").retain_forever().update().unwrap();
        publish(&orders, 31..60);
        take(&mut reader, 50);
        assert_eq!(orders.offsets().unwrap()[0], 10..60);
    });
}

#[test]
fn update_lets_a_waiting_publisher_go_on() {
    run(|fx| {
        let capped = |cap| fx.builder("orders").retain_until_read(cap, WhenFull::Block);
        let orders = capped(1).create().unwrap();
        publish(&orders, [0]);
        for roomier in [capped(2), fx.builder("orders").retain_forever()] {
            thread::scope(|scope| {
                let waiting = scope.spawn(|| orders.publish_timeout(order(1), LONG));
                assert!(orders.publish_timeout(order(2), BRIEF).is_err());
                roomier.update().unwrap();
                waiting.join().unwrap().unwrap();
            });
        }
    });
}

#[test]
fn a_tap_from_the_latest_leaves_waiting_jobs_to_the_workers() {
    for tap_has_group in [false, true] {
        run(move |fx| {
            let orders = fx.builder("orders").retain_until_read(100, WhenFull::Block);
            let (orders, seen) = (orders.create().unwrap(), Seen::new());
            publish(&orders, 0..100);
            let tap = || match tap_has_group {
                true => orders.consumer().group("tap").subscribe(|_| ()).unwrap(),
                false => orders.subscribe(|_| ()).unwrap(),
            };
            let _tap = tap();
            tap().join(LONG).unwrap();
            drop(earliest(&orders).reader().unwrap());
            publish(&orders, 100..110);
            fx.flush();

            let _workers = fx.member(&orders, "workers").subscribe(note(&seen));
            fx.flush();
            assert_eq!(seen.get(), list(0..110));
            eventually("they go", || orders.offsets().unwrap()[0].start >= 96);
        });
    }
}

#[test]
fn records_that_every_reader_started_after_neither_block_nor_pile_up() {
    run(|fx| {
        let orders = fx.builder("orders").retain_until_read(20, WhenFull::Block);
        let orders = orders.segment_records(10).create().unwrap();
        publish(&orders, 0..20);
        let mut tap = orders.consumer().reader().unwrap();
        for (ids, kept) in [(20..40, 0..40), (40..45, 40..45)] {
            take(&mut tap, publish(&orders, ids).len());
            assert_eq!(orders.offsets().unwrap()[0], kept);
        }
    });
}

#[test]
fn resetting_a_group_past_its_records_removes_them_and_making_one_there_does_not() {
    run(|fx| {
        let orders = fx.builder("orders").retain_until_read(30, WhenFull::Reject);
        let orders = orders.segment_records(10).create().unwrap();
        publish(&orders, 0..25);
        orders.reset_group("tap", Start::Latest).unwrap();
        orders.reset_group("g", Start::Earliest).unwrap();
        assert_eq!(orders.offsets().unwrap()[0], 0..25);
        orders.reset_group("g", Start::Latest).unwrap();
        assert_eq!(orders.offsets().unwrap()[0], 20..25);
    });
}

#[test]
fn members_that_come_and_go_give_every_partition_its_turn() {
    run(|fx| {
        let orders = fx.orders(4);
        publish(&orders, 0..400);
        for _ in 0..8 {
            let mut reader = fx.member(&orders, "g").reader().unwrap();
            take(&mut reader, 10);
            reader.commit().unwrap();
        }
        let commits = fx.commits(&orders, "g");
        assert!(commits.iter().all(|&commit| commit >= 10), "{commits:?}");
    });
}

#[test]
fn a_reader_finds_each_record_among_many_idle_partitions_also_after_a_seek() {
    run(|fx| {
        let orders = fx.orders(130);
        let mut reader = fx.member(&orders, "g").reader().unwrap();
        for partition in [129, 0, 64, 63, 64, 128, 1] {
            assert!(reader.poll(1, BRIEF / 20).unwrap().is_empty());
            let published = orders.publish_to(partition, order(0)).unwrap();
            assert_eq!(take(&mut reader, 1)[0].position(), published);
        }
        assert!(reader.poll(1, BRIEF / 20).unwrap().is_empty());
        reader.seek(at(129, 0)).unwrap();
        assert_eq!(take(&mut reader, 1)[0].position(), at(129, 0));
    });
}
