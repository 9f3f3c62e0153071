//! `concurrency`: several keys at a time, each in order, and a commit that passes nothing unfinished.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Barrier, Semaphore};
use typebus::{Commit, Message, OnFailure, Subscription, TopicError};

use super::*;
use crate::support::Latch;
use crate::support::eventually;

fn publish_keyed(orders: &Topic<Order>, ids: std::ops::Range<u64>, keys: u64) {
    let mut batch = ids.map(|id| keyed(id, &(id % keys).to_string())).collect();
    orders.publish_batch(&mut batch).unwrap();
}

/// A member that notes each call, and whose call for the order `held` waits for the gate.
fn holding(member: Consumer<Order>, held: u64) -> (Subscription, Seen<u64>, Arc<Semaphore>) {
    let (seen, gate) = (Seen::new(), Arc::new(Semaphore::new(0)));
    let shared = (seen.clone(), gate.clone());
    let member = member.subscribe_async(move |record| {
        let (seen, gate) = shared.clone();
        async move {
            seen.push(record.id);
            if record.id == held {
                drop(gate.acquire().await);
            }
        }
    });
    (member.unwrap(), seen, gate)
}

#[test]
fn one_partition_has_that_many_calls_at_a_time_and_each_key_stays_in_order() {
    run(|fx| {
        let (orders, seen, (_runtime, tokio)) = (fx.orders(1), Seen::new(), runtime());
        publish_keyed(&orders, 0..3000, 50);
        let shared = Arc::new((Barrier::new(8), AtomicUsize::new(0), seen.clone()));
        let member = fx.member(&orders, "g").dispatcher(tokio).concurrency(8);
        let _member = member.subscribe_async(move |record| {
            let shared = shared.clone();
            async move {
                let (all, calls, seen) = &*shared;
                let at_once = calls.fetch_add(1, SeqCst) + 1;
                match record.id {
                    0..8 => _ = all.wait().await,
                    _ => tokio::task::yield_now().await,
                }
                seen.push((record.id, at_once));
                calls.fetch_sub(1, SeqCst);
            }
        });
        fx.flush();
        let (mut ids, at_once): (Vec<_>, Vec<_>) = seen.get().into_iter().unzip();
        ids.sort_by_key(|id| id % 50);
        assert_eq!(ids, list((0..50).flat_map(|key| (key..3000).step_by(50))));
        assert_eq!(
            (at_once.iter().max(), fx.commits(&orders, "g")),
            (Some(&8), vec![3000])
        );
    });
}

#[test]
fn keyless_records_keep_their_partitions_order_and_hold_up_no_other_partition() {
    run(|fx| {
        let (orders, (_runtime, tokio)) = (fx.orders(2), runtime());
        let message = |id| Message::new(order(id)).partition(id as u32 / 10);
        orders
            .publish_messages(&mut (0..20).map(message).collect())
            .unwrap();
        let (_member, seen, gate) =
            holding(fx.member(&orders, "g").dispatcher(tokio).concurrency(4), 0);
        assert_eq!(sorted(seen.wait_for(11)), list((0..1).chain(10..20)));
        gate.add_permits(1);
        fx.flush();
        assert_eq!(seen.get()[11..], list(1..10));
    });
}

#[test]
fn the_commit_stays_at_the_oldest_unfinished_record_and_reading_ahead_is_bounded() {
    run(|fx| {
        let (orders, (_runtime, tokio)) = (fx.orders(1), runtime());
        publish_keyed(&orders, 0..5000, 5000);
        let (_member, seen, gate) =
            holding(fx.member(&orders, "g").dispatcher(tokio).concurrency(4), 10);
        seen.wait_for(10 + 1024);
        eventually("the commit", || fx.commits(&orders, "g") == [10]);
        assert!(fx.broker.flush(fx.brief).is_err());
        assert!(seen.get().len() <= 10 + 2048);
        assert_eq!(fx.commits(&orders, "g"), [10]);
        gate.add_permits(1);
        fx.flush();
        assert_eq!(
            (sorted(seen.get()), fx.commits(&orders, "g")),
            (list(0..5000), vec![5000])
        );
    });
}

#[test]
fn a_partition_that_has_read_ahead_to_its_limit_holds_up_no_other() {
    run(|fx| {
        let (orders, (_runtime, tokio)) = (fx.orders(2), runtime());
        let publish_to = |partition, ids: std::ops::Range<u64>| {
            let message = |id| Message::new(order(id)).partition(partition);
            orders
                .publish_messages(&mut ids.map(message).collect())
                .unwrap();
        };
        publish_to(0, 0..9000);
        let member = fx.member(&orders, "g").dispatcher(tokio).concurrency(4);
        let (_member, seen, gate) = holding(member, 0);
        seen.wait_for(1);
        assert!(fx.broker.flush(fx.brief).is_err());
        publish_to(1, 9000..12_000);
        assert_eq!(seen.wait_for(3001), list((0..1).chain(9000..12_000)));
        gate.add_permits(1);
        fx.flush();
        assert_eq!(seen.get()[3001..], list(1..9000));
        assert_eq!(fx.commits(&orders, "g"), [9000, 3000]);
    });
}

#[test]
fn partitions_that_stall_together_leave_room_for_the_others() {
    run(|fx| {
        let (orders, (_runtime, tokio)) = (fx.orders(6), runtime());
        let message = |id| Message::new(order(id)).partition(id as u32 % 6);
        orders
            .publish_messages(&mut (0..15_000).map(message).collect())
            .unwrap();
        let (member, seen) = (fx.member(&orders, "g").dispatcher(tokio), Seen::new());
        let noted = seen.clone();
        let member = member
            .concurrency(4)
            .backoff(HOUR)
            .subscribe_async(move |record| {
                let is_healthy = record.partition() == 5;
                if is_healthy {
                    noted.push(record.id);
                }
                async move {
                    anyhow::ensure!(is_healthy);
                    Ok(())
                }
            });
        assert_eq!(seen.wait_for(2500), list((5..15_000).step_by(6)));
        member.unwrap().join(LONG).unwrap();
    });
}

#[test]
fn a_paused_partition_that_goes_to_another_member_and_comes_back_is_read_again() {
    run(|fx| {
        let (orders, (_runtime, tokio)) = (fx.orders(3), runtime());
        let message = |id| Message::new(order(id)).partition(id as u32 % 2);
        orders
            .publish_messages(&mut (0..6000).map(message).collect())
            .unwrap();
        let (seen, is_mended) = (Seen::new(), Latch::new());
        let (noted, mended) = (seen.clone(), is_mended.clone());
        let member = fx.member(&orders, "g").dispatcher(tokio).concurrency(4);
        let member = member.attempts(1_000_000).backoff(BRIEF).max_backoff(BRIEF);
        let _stays = member.subscribe_async(move |record| {
            let is_handled = mended.is_open() || record.partition() == 2;
            if is_handled {
                noted.push(record.id);
            }
            async move {
                anyhow::ensure!(is_handled);
                Ok(())
            }
        });
        // Nothing is read while the first two are full, so these are all handled only once they are paused.
        let message = |id| Message::new(order(id)).partition(2);
        orders
            .publish_messages(&mut (6000..9000).map(message).collect())
            .unwrap();
        eventually("the third partition's commit", || {
            fx.commits(&orders, "g")[2] == 3000
        });

        let calls = Seen::new();
        let visitors = [(); 2].map(|()| {
            let (visitor, calls) = (fx.member(&orders, "g").backoff(HOUR), calls.clone());
            visitor.subscribe(move |_| {
                calls.push(());
                anyhow::bail!("it only takes a partition away")
            })
        });
        calls.wait_for(1);
        for visitor in visitors {
            visitor.unwrap().join(LONG).unwrap();
        }
        is_mended.open();
        fx.flush();
        assert_eq!(sorted(seen.get()), list(0..9000));
    });
}

#[test]
fn a_key_in_its_backoff_takes_no_place_and_a_cancel_leaves_it_for_the_group() {
    run(|fx| {
        let (orders, seen, (_runtime, tokio)) = (fx.orders(1), Seen::new(), runtime());
        publish_keyed(&orders, 0..100, 10);
        let (member, noted) = (fx.member(&orders, "g").dispatcher(tokio), seen.clone());
        let member = member
            .concurrency(1)
            .backoff(HOUR)
            .subscribe_async(move |record| {
                noted.push(record.id);
                async move {
                    anyhow::ensure!(record.id != 3);
                    Ok(())
                }
            });
        assert_eq!(
            sorted(seen.wait_for(91)),
            list((0..100).filter(|id| *id == 3 || id % 10 != 3))
        );
        member.unwrap().join(LONG).unwrap();
        assert_eq!(
            (fx.commits(&orders, "g"), fx.letters(&orders)),
            (vec![3], vec![])
        );
    });
}

#[test]
fn a_failure_is_a_dead_letter_or_under_stop_is_where_the_commit_stays() {
    for (on_failure, commit, letters) in [(OnFailure::DeadLetter, 50, 1), (OnFailure::Stop, 7, 0)] {
        run(move |fx| {
            let (orders, (_runtime, tokio)) = (fx.orders(1), runtime());
            publish_keyed(&orders, 0..50, 50);
            let member = fx.member(&orders, "g").dispatcher(tokio).concurrency(4);
            let _member = member
                .on_failure(on_failure)
                .subscribe_async(|record| async move {
                    anyhow::ensure!(record.id != 7);
                    Ok(())
                });
            fx.flush();
            assert_eq!(
                (fx.commits(&orders, "g")[0], fx.letters(&orders).len()),
                (commit, letters)
            );
        });
    }
}

#[test]
fn a_partition_moves_only_once_its_calls_are_over_and_nothing_is_lost() {
    run(|fx| {
        let (orders, (_runtime, tokio)) = (fx.orders(2), runtime());
        let member = || {
            fx.member(&orders, "g")
                .dispatcher(tokio.clone())
                .concurrency(4)
        };
        let message = |id| Message::new(order(id)).partition(id as u32 % 2);
        orders
            .publish_messages(&mut (0..200).map(message).collect())
            .unwrap();
        // Both partitions have been read to their ends, and the last record of the second is held.
        let (_old, first, gate) = holding(member(), 199);
        first.wait_for(200);
        let (_new, second, _) = holding(member(), u64::MAX);
        assert!(fx.broker.flush(fx.brief).is_err() && second.get().is_empty());
        gate.add_permits(1);
        orders
            .publish_messages(&mut (200..400).map(message).collect())
            .unwrap();
        fx.flush();
        assert_eq!(sorted([first.get(), second.get()].concat()), list(0..400));
    });
}

#[test]
fn a_stop_waits_for_the_calls_under_way_and_begins_no_other() {
    run(|fx| {
        let (orders, (runtime, tokio)) = (fx.orders(1), runtime());
        publish(&orders, 0..10);
        let (_member, seen, gate) =
            holding(fx.member(&orders, "g").dispatcher(tokio).concurrency(4), 2);
        seen.wait_for(3);
        let opened = async { gate.add_permits(1) };
        let (stopped, ()) =
            runtime.block_on(async { tokio::join!(fx.broker.stop_async(LONG), opened) });
        stopped.unwrap();
        assert_eq!(
            (seen.get(), fx.commits(&orders, "g")),
            (list(0..3), vec![3])
        );
    });
}

#[test]
fn with_no_group_a_cancel_delivers_the_backlog_and_an_abort_counts_each_record_once() {
    run(|fx| {
        let (orders, (_runtime, tokio)) = (fx.orders(1), runtime());
        publish_keyed(&orders, 0..300, 10);
        let consumer = || earliest(&orders).dispatcher(tokio.clone()).concurrency(4);
        let (cancelled, seen, _) = holding(consumer(), u64::MAX);
        cancelled.join(LONG).unwrap();
        assert_eq!(sorted(seen.get()), list(0..300));

        let (aborted, _, _gate) = holding(consumer(), 0);
        eventually("the other keys", || fx.broker.stats().delivered == 570);
        aborted.abort();
        aborted.join(LONG).unwrap();
        assert_eq!(aborted.stats().dropped, 30);
    });
}

#[test]
fn what_cannot_be_concurrent_is_refused_by_name() {
    run(|fx| {
        let (orders, (_runtime, tokio)) = (fx.orders(1), runtime());
        let with = |calls| {
            orders
                .consumer()
                .dispatcher(tokio.clone())
                .concurrency(calls)
        };
        let refusals: [Result<(), TopicError>; 8] = [
            with(0).subscribe_async(|_| async {}).map(drop),
            with(4097).subscribe_async(|_| async {}).map(drop),
            with(2).subscribe(|_| ()).map(drop),
            with(2).subscribe_batch(1, HOUR, |_| ()).map(drop),
            with(2)
                .subscribe_batch_async(1, HOUR, |_| async {})
                .map(drop),
            with(2).forward_to(&typebus::EventBus::new()).map(drop),
            with(2)
                .commit(Commit::BeforeHandling)
                .subscribe_async(|_| async {})
                .map(drop),
            with(2).reader().map(drop),
        ];
        for refusal in refusals.map(|refused| refused.unwrap_err().to_string()) {
            assert!(refusal.contains("concurrency"), "{refusal}");
        }
    });
}
