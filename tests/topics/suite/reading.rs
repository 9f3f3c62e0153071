use std::time::SystemTime;

use typebus::TopicError;

use super::*;
use crate::support::eventually;

#[test]
fn poll_returns_at_most_max_and_nothing_on_a_timeout() {
    run(|fx| {
        let orders = fx.orders(1);
        let mut reader = orders.consumer().reader().unwrap();
        assert!(reader.poll(10, BRIEF).unwrap().is_empty());
        publish(&orders, 0..10);
        assert!(reader.poll(0, LONG).unwrap().is_empty());
        let first = reader.poll(3, Duration::MAX).unwrap();
        assert!((1..=3).contains(&first.len()));
        let rest = take(&mut reader, 10 - first.len());
        assert_eq!([ids(&first), ids(&rest)].concat(), list(0..10));
        assert!(reader.poll(usize::MAX, Duration::ZERO).unwrap().is_empty());
    });
}

#[test]
fn a_waiting_poll_is_woken_by_a_publish_and_by_shutdown() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        let mut reader = orders.consumer().reader().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                seen.push(ids(&reader.poll(1, Duration::MAX).unwrap()));
                assert_fails!(reader.poll(1, Duration::MAX), TopicError::Closed);
            });
            publish(&orders, [7]);
            assert_eq!(seen.wait_for(1), [[7]]);
            fx.broker.shutdown(LONG).unwrap();
        });
    });
}

#[test]
fn a_consumer_starts_at_the_latest_the_earliest_a_position_or_a_time() {
    run(|fx| {
        let orders = fx.orders(1);
        publish(&orders, 0..3);
        // Kafka keeps whole milliseconds.
        let tick = |from| eventually("time passes", || SystemTime::now() > from);
        let between = SystemTime::now() + Duration::from_millis(2);
        tick(between + Duration::from_millis(2));
        publish(&orders, 3..5);

        let starts = [
            (Start::Latest, 5),
            (Start::Earliest, 0),
            (Start::At(at(0, 2)), 2),
            (Start::At(at(0, 5)), 5),
            (Start::Time(between), 3),
            (Start::Time(SystemTime::UNIX_EPOCH), 0),
            (Start::Time(between + 1000 * LONG), 5),
        ];
        let readers = starts.map(|(start, _)| orders.consumer().start(start).reader().unwrap());
        publish(&orders, [5]);
        for (mut reader, (start, first)) in readers.into_iter().zip(starts) {
            assert_eq!(ids(&take(&mut reader, 1)), [first], "{start:?}");
        }
    });
}

#[test]
fn seek_moves_one_partition_back_or_forward() {
    run(|fx| {
        let orders = fx.orders(2);
        publish(&orders, 0..10);
        let mut reader = earliest(&orders).reader().unwrap();
        take(&mut reader, 10);
        reader.seek(at(1, 0)).unwrap();
        assert_eq!(ids(&take(&mut reader, 1)), [1]);
        reader.seek(at(1, 3)).unwrap();
        assert_eq!(ids(&take(&mut reader, 2)), [7, 9]);
        assert!(reader.poll(10, BRIEF).unwrap().is_empty());
    });
}

#[test]
fn a_position_outside_the_topic_is_refused() {
    run(|fx| {
        let orders = fx.orders(1);
        publish(&orders, 0..2);
        let mut reader = earliest(&orders).reader().unwrap();
        assert_fails!(
            reader.seek(at(1, 0)),
            TopicError::PartitionOutOfRange { .. }
        );
        assert_fails!(
            reader.seek(at(0, 3)),
            TopicError::OffsetOutOfRange { end: 2, .. }
        );
        let beyond = orders.consumer().start(Start::At(at(0, 3))).reader();
        assert_fails!(beyond, TopicError::OffsetOutOfRange { .. });
    });
}

#[test]
fn a_reader_resumes_at_its_commit_and_dropping_it_commits_nothing() {
    run(|fx| {
        let orders = fx.orders(1);
        publish(&orders, 0..10);
        let mut reader = fx.member(&orders, "g").reader().unwrap();
        take(&mut reader, 4);
        reader.commit().unwrap();
        take(&mut reader, 3);
        drop(reader);
        assert_eq!(fx.commits(&orders, "g"), [4]);
        let mut reader = fx.member(&orders, "g").reader().unwrap();
        assert_eq!(ids(&take(&mut reader, 6)), list(4..10));
    });
}
