use std::sync::Arc;

use typebus::dispatch::Pool;

use super::*;
use crate::support::Latch;

#[test]
fn every_subscriber_sees_a_partition_in_the_same_order() {
    run(|fx| {
        let orders = fx.orders(1);
        let seen = [Seen::new(), Seen::new(), Seen::new()];
        let _subs = seen
            .each_ref()
            .map(|seen| orders.subscribe(note(seen)).unwrap());
        std::thread::scope(|scope| {
            for first in [0, 100] {
                let publish = |id| drop(publish(&orders, [id]));
                scope.spawn(move || (first..first + 100).for_each(publish));
            }
        });
        fx.flush();
        assert_eq!(sorted(seen[0].get()), list(0..200));
        assert!(seen.iter().all(|other| other.get() == seen[0].get()));
    });
}

#[test]
fn a_stalled_subscriber_holds_up_neither_the_publisher_nor_a_sibling() {
    run(|fx| {
        let (orders, stalled, seen) = (fx.orders(1), Latch::new(), Seen::new());
        let wait = stalled.clone();
        let slow = orders.subscribe(move |_| wait.wait()).unwrap();
        let _quick = orders.subscribe(note(&seen)).unwrap();
        publish(&orders, 0..5000);
        seen.wait_for(5000);
        assert_eq!(slow.stats().queued, 5000);
        stalled.open();
        fx.flush();
        assert_eq!(
            (fx.broker.stats().delivered, slow.stats().queued),
            (10_000, 0)
        );
    });
}

#[test]
fn a_dropped_subscription_gets_what_was_published_before_and_no_more() {
    run(|fx| {
        let (orders, stalled, seen) = (fx.orders(2), Latch::new(), Seen::new());
        let (wait, noted) = (stalled.clone(), note(&seen));
        let sub = orders.subscribe(move |record| {
            wait.wait();
            noted(record);
        });
        publish(&orders, 0..5);
        drop(sub);
        publish(&orders, 5..10);
        stalled.open();
        fx.broker.shutdown(LONG).unwrap();
        assert_eq!(sorted(seen.get()), list(0..5));
    });
}

#[test]
fn abort_discards_the_backlog_and_join_sees_the_handler_dropped() {
    run(|fx| {
        let (orders, stalled, seen) = (fx.orders(1), Latch::new(), Seen::new());
        let captured = Arc::new(());
        let (wait, noted, held) = (stalled.clone(), note(&seen), captured.clone());
        let sub = orders.subscribe(move |record| {
            let _held = &held;
            noted(record);
            wait.wait();
        });
        let sub = sub.unwrap();
        publish(&orders, 0..5);
        seen.wait_for(1);
        sub.abort();
        stalled.open();
        sub.join(LONG).unwrap();
        assert_eq!((seen.get(), Arc::strong_count(&captured)), (vec![0], 1));
        assert_eq!((sub.stats().dropped, sub.stats().queued), (4, 0));
    });
}

#[test]
fn subscribers_share_a_pool_and_each_keeps_its_order() {
    run(|fx| {
        let (orders, pool) = (fx.orders(1), Pool::new(2));
        let seen: Vec<_> = (0..6).map(|_| Seen::new()).collect();
        for seen in &seen {
            let consumer = orders.consumer().dispatcher(pool.clone());
            consumer.subscribe(note(seen)).unwrap().detach();
        }
        publish(&orders, 0..2000);
        fx.flush();
        assert!(seen.iter().all(|seen| seen.get() == list(0..2000)));
    });
}

#[test]
fn an_async_handler_keeps_order_retries_and_is_fed_by_an_async_publish() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), Seen::new());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let sub = runtime.block_on(async {
            let noted = seen.clone();
            let sub = fx.member(&orders, "g").subscribe_async(move |record| {
                let noted = noted.clone();
                async move {
                    tokio::task::yield_now().await;
                    noted.push(record.id);
                    anyhow::ensure!(record.id != 1, "no stock");
                    Ok(())
                }
            });
            for id in 0..3 {
                assert_eq!(orders.publish_async(order(id)).await.unwrap(), at(0, id));
            }
            fx.broker.flush_async(LONG).await.unwrap();
            sub.unwrap()
        });
        assert_eq!(seen.get(), [0, 1, 1, 1, 2]);
        assert_eq!((sub.stats().failed, fx.commits(&orders, "g")), (1, vec![3]));
        runtime.block_on(fx.broker.shutdown_async(LONG)).unwrap();
    });
}

#[test]
fn a_handler_may_change_its_own_state() {
    run(|fx| {
        let (orders, totals) = (fx.orders(1), Seen::new());
        let (noted, mut total) = (totals.clone(), 0);
        let _sub = orders.consumer().subscribe_mut(move |order| {
            total += order.id;
            noted.push(total);
        });
        publish(&orders, 1..5);
        fx.flush();
        assert_eq!(totals.get(), [1, 3, 6, 10]);
    });
}
