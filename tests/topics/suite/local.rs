//! What the stores in this process, memory and disk, do beyond the common suite.

#[path = "churn.rs"]
mod churn;
#[path = "circles.rs"]
mod circles;
#[path = "retention.rs"]
mod retention;
#[path = "waiting.rs"]
mod waiting;

use std::time::Duration;

use typebus::dispatch::PerHandler;
use typebus::{EventBus, Start, TopicError, WhenFull};

use crate::suite::*;
use crate::support::{LONG, Latch, Seen, eventually};

#[test]
fn a_reader_that_retention_overtakes_is_told_the_gap_and_goes_on() {
    run(|fx| {
        let orders = fx.builder("orders").retain_records(100).segment_records(50);
        let orders = orders.create().unwrap();
        (0..10).for_each(|id| drop(publish(&orders, [id])));
        let mut open = fx.member(&orders, "g").reader().unwrap();
        let held = take(&mut open, 5);
        open.commit().unwrap();
        orders.reset_group("absent", Start::At(at(0, 5))).unwrap();
        (10..200).for_each(|id| drop(publish(&orders, [id])));
        eventually("retention", || orders.offsets().unwrap()[0] == (100..200));
        assert_eq!(orders.lag("absent").unwrap()[0].records, 100);

        for mut reader in [open, orders.consumer().group("absent").reader().unwrap()] {
            assert_fails!(reader.poll(10, LONG), TopicError::Gap { partition: 0, missed, .. } if missed == (5..100));
            assert_eq!(ids(&take(&mut reader, 100)), list(100..200));
        }
        assert_eq!(ids(&held), list(0..5));
    });
}

#[test]
fn a_subscriber_that_retention_overtakes_is_told_and_counts_the_loss() {
    run(|fx| {
        let orders = fx.builder("orders").retain_records(10).segment_records(10);
        let orders = orders.create().unwrap();
        let (seen, gaps, stalled) = (Seen::new(), Seen::new(), Latch::new());
        let (noted, hook, wait) = (note(&seen), gaps.clone(), stalled.clone());
        let member = fx
            .member(&orders, "g")
            .on_gap(move |gap| hook.push(gap.missed.clone()));
        let sub = member.subscribe(move |record| {
            noted(record);
            wait.wait();
        });
        publish(&orders, [0]);
        seen.wait_for(1);
        (1..40).for_each(|id| drop(publish(&orders, [id])));
        eventually("retention", || orders.offsets().unwrap()[0].start == 30);
        stalled.open();
        fx.flush();
        assert_eq!((gaps.get().len(), &gaps.get()[0]), (1, &(1..30)));
        assert_eq!(seen.get()[1..], list(30..40));
        assert_eq!(sub.unwrap().stats().dropped, 29);
    });
}

#[test]
fn old_records_expire_with_no_further_traffic_and_offsets_go_on() {
    run(|fx| {
        let orders = fx.builder("orders").retain_for(BRIEF).create().unwrap();
        let kept = fx
            .builder("kept")
            .retain_for(Duration::MAX)
            .create()
            .unwrap();
        publish(&kept, 0..3);
        for round in 1..=2 {
            assert_eq!(publish(&orders, 0..3)[2], at(0, 3 * round - 1));
            eventually("expiry", || orders.offsets().unwrap()[0].is_empty());
        }
        assert_eq!(kept.offsets().unwrap()[0], 0..3);
    });
}

#[test]
fn until_read_refuses_at_the_cap_until_the_slowest_reader_moves() {
    run(|fx| {
        let orders = fx.builder("orders").retain_until_read(4, WhenFull::Reject);
        let orders = orders.segment_records(2).create().unwrap();
        let mut alone = orders.consumer().reader().unwrap();
        let mut member = fx.member(&orders, "g").reader().unwrap();
        let mut batch = (0..6).map(order).collect();
        assert_fails!(
            orders.publish_batch(&mut batch),
            TopicError::Full { partition: 0, .. }
        );
        assert_eq!(batch, [order(4), order(5)]);

        take(&mut alone, 4);
        take(&mut member, 2);
        assert_eq!(orders.publish(order(4)).unwrap_err().into_event(), order(4));
        member.commit().unwrap();
        assert_eq!(
            orders.publish_batch(&mut batch).unwrap(),
            [at(0, 4), at(0, 5)]
        );

        drop(member);
        assert_fails!(orders.publish(order(6)), TopicError::Full { .. });
        orders.delete_group(&fx.name("g")).unwrap();
        orders.publish(order(6)).unwrap();
        eventually("the read records go", || {
            orders.offsets().unwrap()[0] == (4..7)
        });
    });
}

#[test]
fn until_read_makes_the_publisher_wait_and_loses_nothing() {
    run(|fx| {
        let orders = fx.builder("orders").retain_until_read(16, WhenFull::Block);
        let (orders, seen) = (orders.create().unwrap(), [Seen::new(), Seen::new()]);
        let _alone = orders.subscribe(note(&seen[0])).unwrap();
        let _member = fx.member(&orders, "g").subscribe(note(&seen[1])).unwrap();
        publish(&orders, 0..600);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        for id in 600..700 {
            runtime.block_on(orders.publish_async(order(id))).unwrap();
        }
        fx.flush();
        assert!(seen.iter().all(|seen| seen.get() == list(0..700)));
    });
}

#[test]
fn a_publisher_that_waits_for_room_gives_up_at_its_timeout_or_at_shutdown() {
    run(|fx| {
        let orders = fx.builder("orders").retain_until_read(1, WhenFull::Block);
        let orders = orders.create().unwrap();
        publish(&orders, [0]);
        assert_fails!(orders.try_publish(order(1)), TopicError::Full { .. });
        assert_fails!(
            orders.publish_timeout(order(1), BRIEF),
            TopicError::PublishTimeout { .. }
        );
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| orders.publish(order(1)));
            assert_fails!(
                orders.publish_timeout(order(2), BRIEF),
                TopicError::PublishTimeout { .. }
            );
            fx.broker.shutdown(LONG).unwrap();
            assert_fails!(waiting.join().unwrap(), TopicError::Closed);
        });
    });
}

#[test]
fn a_publisher_that_waits_for_room_goes_on_when_unread_records_expire() {
    run(|fx| {
        let orders = fx.builder("orders").retain_until_read(1, WhenFull::Block);
        let orders = orders.retain_for(5 * BRIEF).create().unwrap();
        publish(&orders, [0]);
        assert_eq!(orders.publish_timeout(order(1), LONG).unwrap(), at(0, 1));
    });
}

#[test]
fn a_partition_moves_after_the_current_record_and_nothing_repeats() {
    run(|fx| {
        let (orders, stalled) = (fx.orders(2), Latch::new());
        let (first, second) = (Seen::new(), Seen::new());
        let mut batch = (0..6)
            .map(|id| typebus::Message::new(order(id)).partition(1))
            .collect();
        orders.publish_messages(&mut batch).unwrap();
        let (wait, noted) = (stalled.clone(), note(&first));
        let _old = fx.member(&orders, "g").subscribe(move |record| {
            noted(record);
            wait.wait();
        });
        first.wait_for(1);
        let _new = fx.member(&orders, "g").subscribe(note(&second)).unwrap();
        assert!(fx.broker.flush(BRIEF).is_err() && second.get().is_empty());
        stalled.open();
        fx.flush();
        assert_eq!((first.get(), second.get()), (vec![0], list(1..6)));
    });
}

#[test]
fn an_idle_reader_gives_up_partitions_at_once_and_a_busy_one_at_its_commit() {
    run(|fx| {
        let orders = fx.orders(2);
        let mut a = fx.member(&orders, "g").reader().unwrap();
        assert_eq!(fx.member(&orders, "g").reader().unwrap().assignment(), [1]);

        publish(&orders, 0..2);
        take(&mut a, 2);
        let mut b = fx.member(&orders, "g").reader().unwrap();
        assert!(b.assignment().is_empty());
        a.commit().unwrap();
        publish(&orders, 2..4);
        assert_eq!(
            (ids(&take(&mut a, 1)), ids(&take(&mut b, 1))),
            (vec![2], vec![3])
        );
    });
}

#[test]
fn a_partition_waits_while_its_dead_letter_cannot_be_written() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        let letters = fx
            .broker
            .topic::<Order>(fx.dead_letter_topic(&orders, "g"))
            .json();
        let letters = letters
            .retain_until_read(1, WhenFull::Reject)
            .create()
            .unwrap();
        let noted = note(&seen);
        let _member = fx
            .member(&orders, "g")
            .attempts(1)
            .subscribe(move |record| {
                noted(record);
                anyhow::ensure!(record.id == 2);
                Ok(())
            });
        publish(&orders, 0..3);
        seen.wait_for(2);
        assert!(fx.broker.flush(BRIEF).is_err());
        assert_eq!(
            (seen.get(), fx.commits(&orders, "g")),
            (vec![0, 1], vec![1])
        );

        assert_eq!(
            ids(&take(&mut earliest(&letters).reader().unwrap(), 2)),
            [0, 1]
        );
        fx.flush();
        assert_eq!(seen.get(), [0, 1, 2]);
    });
}

#[test]
fn deleting_a_topic_ends_its_consumers_and_a_new_one_starts_empty() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        let _old = fx.member(&orders, "g").subscribe(|_| ()).unwrap();
        let all = fx.broker.matching::<Order>(orders.name()).json();
        let _all = all.subscribe(note(&seen)).unwrap();
        let mut reader = orders.consumer().reader().unwrap();
        publish(&orders, [1]);
        fx.flush();
        fx.broker.delete_topic(orders.name()).unwrap();
        assert_fails!(reader.poll(1, LONG), TopicError::UnknownTopic { .. });

        let again = fx.orders(2);
        assert_eq!(publish(&again, [2]), [at(0, 0)]);
        fx.flush();
        assert_eq!((seen.get(), again.groups().unwrap()), (vec![1, 2], vec![]));
        assert_eq!(fx.broker.stats().delivered, 3);
    });
}

#[test]
fn a_deleted_dead_letter_topic_is_made_again_for_the_next_letter() {
    run(|fx| {
        let orders = fx.orders(1);
        let _member = fx.member(&orders, "g").subscribe(|_| anyhow::bail!("no"));
        let name = fx.dead_letter_topic(&orders, "g");
        fx.broker.delete_topic(&name).unwrap();
        publish(&orders, [1]);
        fx.flush();
        let letters = fx.broker.topic::<Order>(name).json().open().unwrap();
        assert_eq!(
            ids(&take(&mut earliest(&letters).reader().unwrap(), 1)),
            [1]
        );
    });
}

#[test]
fn both_directions_of_a_bridge_get_through_a_topic_that_waits_when_full() {
    // With the small queue the feed waits for room on the bus, and with the large for its handlers.
    for capacity in [2, 64] {
        run(move |fx| {
            let orders = fx.builder("orders").retain_until_read(8, WhenFull::Block);
            let orders = orders.create().unwrap();
            let bus = EventBus::builder()
                .dispatcher(PerHandler)
                .capacity(capacity);
            let (bus, seen) = (bus.build().unwrap(), Seen::new());
            let noted = seen.clone();
            let _listener = bus.subscribe::<Order>(move |order| noted.push(order.id));
            let out = orders.forward_from(&bus).unwrap();
            publish(&orders, 0..8);
            (8..10).for_each(|id| bus.publish(order(id)).unwrap());
            // With no feed to wait for it, the forwarder keeps to the cap.
            assert!(bus.flush(BRIEF).is_err());
            assert_eq!(orders.offsets().unwrap()[0].end, 8);

            let _in = fx.member(&orders, "g").forward_to(&bus).unwrap();
            fx.flush();
            (10..100).for_each(|id| bus.publish(order(id)).unwrap());
            bus.flush(LONG).unwrap();
            fx.flush();
            assert_eq!(sorted(seen.get()), list(0..100));
            assert_eq!(
                (fx.commits(&orders, "g"), out.stats().failed),
                (vec![100], 0)
            );
        });
    }
}
