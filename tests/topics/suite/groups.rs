use typebus::{Commit, TopicError};

use super::*;
use crate::support::{Latch, eventually};

/// Polls the readers, which have nothing to read, until their shares are these, in any order.
pub fn settle(readers: &mut [Reader<Order>], shares: &[usize]) {
    eventually("the group settles", || {
        let share = |reader: &mut Reader<Order>| {
            assert!(reader.poll(1, Duration::ZERO).unwrap().is_empty());
            reader.assignment().len()
        };
        sorted(readers.iter_mut().map(share).collect()) == shares
    });
}

#[test]
fn partitions_are_spread_evenly_and_a_leave_moves_only_the_leavers() {
    run(|fx| {
        let orders = fx.orders(6);
        let mut readers: Vec<_> = (0..3)
            .map(|_| fx.member(&orders, "g").reader().unwrap())
            .collect();
        settle(&mut readers, &[2, 2, 2]);
        let before: Vec<_> = readers.iter().map(Reader::assignment).collect();
        assert_eq!(sorted(before.concat()), [0, 1, 2, 3, 4, 5]);

        readers.pop();
        settle(&mut readers, &[3, 3]);
        for (reader, before) in readers.iter().zip(before) {
            assert!(before.iter().all(|kept| reader.assignment().contains(kept)));
        }
    });
}

#[test]
fn members_beyond_the_partitions_stand_idle() {
    run(|fx| {
        let orders = fx.orders(4);
        let mut readers: Vec<_> = (0..6)
            .map(|_| fx.member(&orders, "g").reader().unwrap())
            .collect();
        settle(&mut readers, &[0, 0, 1, 1, 1, 1]);
        let idle = readers.iter_mut().find(|r| r.assignment().is_empty());
        assert_fails!(idle.unwrap().seek(at(0, 0)), TopicError::NotAssigned { .. });
    });
}

#[test]
fn each_group_gets_every_record_once_whatever_the_others_do() {
    run(|fx| {
        let (orders, billing, audit) = (fx.orders(4), Seen::new(), Seen::new());
        let _idle = fx.member(&orders, "idle").reader().unwrap();
        let join = |group, seen| fx.member(&orders, group).subscribe(note(seen)).unwrap();
        let _subs = [
            join("billing", &billing),
            join("billing", &billing),
            join("audit", &audit),
        ];
        publish(&orders, 0..400);
        fx.flush();
        assert_eq!(sorted(billing.get()), list(0..400));
        assert_eq!(sorted(audit.get()), list(0..400));
        assert_eq!(fx.commits(&orders, "billing"), [100; 4]);
        assert_eq!(fx.commits(&orders, "idle"), [0; 4]);
    });
}

#[test]
fn a_groups_first_start_is_its_commit_and_wins_over_a_later_start() {
    run(|fx| {
        let orders = fx.orders(1);
        publish(&orders, 0..3);
        drop(orders.consumer().group(fx.name("g")).reader().unwrap());
        publish(&orders, 3..5);
        let mut reader = fx.member(&orders, "g").reader().unwrap();
        assert_eq!(ids(&take(&mut reader, 2)), [3, 4]);
    });
}

#[test]
fn a_dropped_member_finishes_its_record_and_leaves_the_rest_to_the_group() {
    run(|fx| {
        let (orders, stalled) = (fx.orders(1), Latch::new());
        let (first, second) = (Seen::new(), Seen::new());
        let (wait, noted) = (stalled.clone(), note(&first));
        let leaver = fx.member(&orders, "g").subscribe(move |record| {
            noted(record);
            wait.wait();
        });
        publish(&orders, 0..5);
        first.wait_for(1);
        let _heir = fx.member(&orders, "g").subscribe(note(&second)).unwrap();
        drop(leaver);
        assert_eq!(fx.commits(&orders, "g"), [0]);
        stalled.open();
        fx.flush();
        assert_eq!((first.get(), second.get()), (vec![0], list(1..5)));
    });
}

#[test]
fn a_commit_for_a_partition_that_went_and_came_back_is_refused() {
    run(|fx| {
        let orders = fx.orders(2);
        publish(&orders, 0..20);
        let mut a = fx.member(&orders, "g").reader().unwrap();
        take(&mut a, 20);

        let mut b = fx.member(&orders, "g").reader().unwrap();
        eventually("B takes over a partition", || {
            assert!(a.poll(1, Duration::ZERO).unwrap().is_empty());
            b.assignment().len() == 1
        });
        let moved = b.assignment()[0];
        let mut more = vec![typebus::Message::new(order(0)).partition(moved); 40];
        orders.publish_messages(&mut more).unwrap();
        take(&mut b, 50);
        b.commit().unwrap();
        drop(b);

        settle(std::slice::from_mut(&mut a), &[2]);
        assert_fails!(a.commit(), TopicError::Fenced { partition, .. } if partition == moved);
        assert_eq!(sorted(fx.commits(&orders, "g")), [10, 50]);
        orders.publish_to(moved, order(1)).unwrap();
        assert_eq!(take(&mut a, 1)[0].position(), at(moved, 50));
        a.commit().unwrap();
    });
}

#[test]
fn the_commit_follows_the_handler_unless_asked_to_come_first() {
    run(|fx| {
        let orders = fx.orders(1);
        for (group, commit, expected) in [
            ("after", Commit::AfterHandling, 0),
            ("before", Commit::BeforeHandling, 1),
        ] {
            let (seen, stalled) = (Seen::new(), Latch::new());
            let (wait, noted) = (stalled.clone(), note(&seen));
            publish(&orders, 0..3);
            let _member = fx
                .member(&orders, group)
                .commit(commit)
                .subscribe(move |record| {
                    noted(record);
                    wait.wait();
                });
            seen.wait_for(1);
            assert_eq!(fx.commits(&orders, group), [expected]);
            stalled.open();
            fx.flush();
        }
    });
}

#[test]
fn lag_is_by_partition_and_a_reset_replays() {
    run(|fx| {
        let (orders, group) = (fx.orders(2), fx.name("g"));
        let lag = || -> Vec<_> {
            orders
                .lag(&group)
                .unwrap()
                .iter()
                .map(|l| l.records)
                .collect()
        };
        assert_fails!(orders.lag(&group), TopicError::UnknownGroup { .. });
        publish(&orders, 0..5);
        let mut reader = fx.member(&orders, "g").reader().unwrap();
        take(&mut reader, 5);
        assert_eq!(lag(), [3, 2]);
        reader.commit().unwrap();
        assert_eq!(
            (lag(), orders.groups().unwrap()),
            (vec![0, 0], vec![group.clone()])
        );

        let early = orders.reset_group(&group, Start::Earliest);
        assert_fails!(early, TopicError::GroupActive { .. });
        drop(reader);
        orders.reset_group(&group, Start::Earliest).unwrap();
        orders.reset_group(&group, Start::At(at(0, 2))).unwrap();
        assert_eq!(lag(), [1, 2]);
        let mut reader = fx.member(&orders, "g").reader().unwrap();
        assert_eq!(sorted(ids(&take(&mut reader, 3))), [1, 3, 4]);

        drop(reader);
        orders.delete_group(&group).unwrap();
        assert_fails!(orders.lag(&group), TopicError::UnknownGroup { .. });
    });
}
