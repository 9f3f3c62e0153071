//! What `forward_to` commits, for each way in which a bus can end a delivery.

use typebus::dispatch::PerHandler;
use typebus::{EventBus, Middleware, Overflow, Subscription};

use super::*;
use crate::support::{Latch, eventually};

fn queued_bus() -> EventBus {
    EventBus::builder().dispatcher(PerHandler).build().unwrap()
}

/// A topic with the orders 0 to 4, and the feed of the group `g`.
fn feed(fx: &Fixture, bus: &EventBus) -> (Topic<Order>, Subscription) {
    let orders = fx.orders(1);
    publish(&orders, 0..5);
    let feed = fx.member(&orders, "g").forward_to(bus).unwrap();
    (orders, feed)
}

/// After a flush, the group is at `commit`, and these orders are dead letters that say `why`.
#[track_caller]
fn assert_outcome(fx: &Fixture, orders: &Topic<Order>, commit: u64, failed: &[u64], why: &str) {
    fx.flush();
    let (ids, errors): (Vec<_>, Vec<_>) = fx.letters(orders).into_iter().unzip();
    assert_eq!((fx.commits(orders, "g")[0], &*ids), (commit, failed));
    assert!(errors.iter().all(|error| error.contains(why)), "{errors:?}");
}

#[test]
fn a_handler_that_is_dropped_with_its_runtime_stops_the_feed_there() {
    run(|fx| {
        let (bus, (runtime, tokio), told) = (EventBus::new(), runtime(), Seen::new());
        let noted = told.clone();
        fx.broker
            .on_error(move |letter| noted.push(format!("{:#}", letter.error())));
        let _handler = bus
            .on::<Order>()
            .dispatcher(tokio)
            .subscribe_async(|order| async move {
                if order.id == 2 {
                    std::future::pending::<()>().await;
                }
            });
        let (orders, _feed) = feed(fx, &bus);
        eventually("all are published", || {
            (bus.stats().published, bus.stats().delivered) == (5, 2)
        });
        drop(runtime);
        publish(&orders, 5..10);
        assert_outcome(fx, &orders, 2, &[], "");
        assert!(told.wait_for(1)[0].contains("lost a handler"));
    });
}

#[test]
fn a_record_that_nobody_hears_is_a_dead_letter_even_beside_a_forwarder_back() {
    run(|fx| {
        let bus = EventBus::new();
        let (orders, _feed) = feed(fx, &bus);
        fx.flush();
        let _back = orders.forward_from(&bus).unwrap();
        publish(&orders, [5]);
        fx.flush();
        let _filtered = bus.on::<Order>().filter(|_| false).subscribe(|_| ());
        publish(&orders, [6]);
        assert_outcome(fx, &orders, 7, &list(0..6), "nobody");
    });
}

#[test]
fn a_record_that_a_handler_fails_on_is_a_dead_letter_and_is_published_once() {
    for bus in [EventBus::new(), queued_bus()] {
        run(move |fx| {
            let _handler = bus.subscribe::<Order>(|order| {
                anyhow::ensure!(order.id != 3, "out of stock");
                Ok(())
            });
            let (orders, _feed) = feed(fx, &bus);
            assert_outcome(fx, &orders, 5, &[3], "out of stock");
            assert_eq!(bus.stats().published, 5);
        });
    }
}

#[test]
fn what_a_receiver_has_not_read_is_uncommitted_and_if_it_is_dropped_is_dead_letters() {
    run(|fx| {
        let bus = EventBus::new();
        let receiver = bus.receiver::<Order>();
        let (orders, _feed) = feed(fx, &bus);
        assert_outcome(fx, &orders, 0, &[], "");
        assert_eq!(receiver.try_iter().take(2).count(), 2);
        eventually("the commit follows", || fx.commits(&orders, "g") == [2]);
        drop(receiver);
        let _next = bus.subscribe::<Order>(|_| ());
        publish(&orders, [5]);
        assert_outcome(fx, &orders, 6, &[2, 3, 4], "dropped or aborted");
    });
}

#[test]
fn a_full_receiver_that_is_unread_or_that_the_caller_reads_holds_up_no_flush() {
    run(|fx| {
        let bus = EventBus::new();
        let receiver = bus.on::<Order>().capacity(2).receiver().unwrap();
        let (orders, feed) = feed(fx, &bus);
        futures_lite::future::block_on(fx.broker.flush_async(LONG)).unwrap();
        assert_eq!(fx.commits(&orders, "g"), [0]);

        assert_eq!(receiver.try_iter().count(), 5);
        publish(&orders, 5..10);
        assert_outcome(fx, &orders, 5, &[], "");
        assert!(receiver.try_iter().map(|order| order.id).eq(5..10));
        assert_eq!(feed.stats().failed, 0);
    });
}

#[test]
fn a_consumer_that_fills_an_inbox_holds_up_no_wait_of_that_inboxs_thread() {
    run(|fx| {
        let bus = EventBus::builder().capacity(2).build().unwrap();
        let (orders, inbox, shown) = (fx.orders(1), bus.inbox::<()>(), bus.publisher());
        let _pumped = inbox.subscribe::<Order>(|_, _| ());
        let _member = fx
            .member(&orders, "g")
            .subscribe(move |record| shown.publish(order(record.id)).unwrap());
        publish(&orders, 0..10);
        fx.flush();
        publish(&orders, 10..20);
        futures_lite::future::block_on(fx.broker.flush_async(LONG)).unwrap();
        assert_eq!(inbox.pump(&mut (), 99), 20);
    });
}

#[test]
fn a_full_inbox_or_a_full_receiver_that_rejects_holds_up_no_flush() {
    run(|fx| {
        let bus = EventBus::new();
        let (inbox, narrow) = (bus.inbox::<()>(), || bus.on::<Order>().capacity(2));
        let _pumped = narrow().subscribe_local(&inbox, |_, _| ()).unwrap();
        let receiver = narrow().overflow(Overflow::Reject).receiver().unwrap();
        let (orders, _feed) = feed(fx, &bus);
        assert_outcome(fx, &orders, 0, &[], "");
        assert_eq!(
            (inbox.pump(&mut (), 9), receiver.try_iter().count()),
            (5, 5)
        );
    });
}

#[test]
fn a_full_receiver_that_another_thread_reads_keeps_its_capacity_during_a_flush() {
    run(|fx| {
        let bus = EventBus::new();
        let receiver = bus.on::<Order>().capacity(2).receiver().unwrap();
        let read = std::thread::spawn(move || (receiver.try_iter().count(), receiver));
        let (_, _receiver) = read.join().unwrap();
        let (_orders, _feed) = feed(fx, &bus);
        eventually("it is full", || bus.stats().published == 2);
        assert!(fx.broker.flush(BRIEF).is_err());
        assert_eq!(bus.stats().published, 2);
    });
}

#[test]
fn a_feed_that_waits_for_room_ends_at_a_cancel_or_a_stop_and_leaves_the_rest_for_its_group() {
    run(|fx| {
        // With no headroom, only giving up the publish can end the wait.
        let bus = |()| EventBus::builder().headroom(0).build().unwrap();
        let (orders, buses) = (fx.orders(1), [(); 2].map(bus));
        publish(&orders, 0..5);
        let narrow = buses.each_ref().map(|bus| bus.on::<Order>().capacity(2));
        let ([rejecting, pumped], inbox) = (narrow, buses[1].inbox::<()>());
        let _unread = rejecting.overflow(Overflow::Reject).receiver().unwrap();
        let _unpumped = pumped.subscribe_local(&inbox, |_, _| ()).unwrap();
        let cancelled = fx.member(&orders, "a").forward_to(&buses[0]).unwrap();
        let stopped = fx.member(&orders, "b").forward_to(&buses[1]).unwrap();
        eventually("both are full", || {
            buses.iter().all(|bus| bus.stats().published == 2)
        });
        cancelled.join(LONG).unwrap();
        fx.broker.stop(LONG).unwrap();
        assert_eq!(
            [fx.commits(&orders, "a"), fx.commits(&orders, "b")],
            [[0], [0]]
        );
        assert_eq!((stopped.stats().failed, fx.broker.stats().failed), (0, 0));
    });
}

#[test]
fn a_feed_with_no_group_is_joined_though_its_receiver_is_full() {
    run(|fx| {
        let (bus, orders) = (EventBus::new(), fx.orders(1));
        let receiver = bus.on::<Order>().capacity(2).receiver().unwrap();
        publish(&orders, 0..5);
        let feed = earliest(&orders).forward_to(&bus).unwrap();
        feed.join(LONG).unwrap();
        assert!(receiver.try_iter().map(|order| order.id).eq(0..5));
    });
}

#[test]
fn what_an_inbox_has_not_pumped_is_uncommitted_and_does_not_hold_up_a_cancel() {
    run(|fx| {
        let bus = EventBus::new();
        let inbox = bus.inbox::<()>();
        let _handler = inbox.subscribe::<Order>(|_, _| ());
        let (orders, feed) = feed(fx, &bus);
        assert_outcome(fx, &orders, 0, &[], "");
        assert_eq!(inbox.pump(&mut (), 3), 3);
        feed.join(LONG).unwrap();
        assert_outcome(fx, &orders, 3, &[], "");
    });
}

#[test]
fn an_aborted_handlers_backlog_is_dead_letters_and_the_feed_goes_on() {
    run(|fx| {
        let (bus, entered, stalled) = (queued_bus(), Latch::new(), Latch::new());
        let (enter, wait) = (entered.clone(), stalled.clone());
        let stuck = bus.subscribe::<Order>(move |_| {
            enter.open();
            wait.wait();
        });
        let _other = bus.subscribe::<Order>(|_| ());
        let (orders, _feed) = feed(fx, &bus);
        entered.wait();
        eventually("all are published", || bus.stats().published == 5);
        stuck.abort();
        stalled.open();
        publish(&orders, [5]);
        assert_outcome(fx, &orders, 6, &[1, 2, 3, 4], "dropped or aborted");
    });
}

#[test]
fn what_a_drop_policy_loses_is_committed() {
    run(|fx| {
        let bus = EventBus::new();
        let narrow = bus.on::<Order>().capacity(2).overflow(Overflow::DropOldest);
        let _unread = narrow.receiver().unwrap();
        let (orders, _feed) = feed(fx, &bus);
        assert_outcome(fx, &orders, 3, &[], "");
    });
}

struct NoThrees;

impl Middleware for NoThrees {
    type Context = ();

    fn before_publish(&self, event: &dyn Event) -> anyhow::Result<()> {
        anyhow::ensure!(event.downcast_ref() != Some(&order(3)), "no threes");
        Ok(())
    }
}

#[test]
fn a_record_that_a_middleware_refuses_is_a_dead_letter() {
    run(|fx| {
        let bus = EventBus::builder().middleware(NoThrees).build().unwrap();
        let _handler = bus.subscribe::<Order>(|_| ());
        let (orders, _feed) = feed(fx, &bus);
        assert_outcome(fx, &orders, 5, &[3], "no threes");
    });
}

#[test]
fn an_event_that_is_bridged_both_ways_through_two_topics_does_not_go_round() {
    run(|fx| {
        let (buses, seen) = ([queued_bus(), EventBus::new()], Seen::new());
        let topics = ["there", "back"].map(|name| fx.builder(name).create().unwrap());
        let _subscriptions = [0, 1].map(|side| {
            let (bus, noted) = (&buses[side], seen.clone());
            [
                bus.subscribe::<Order>(move |order| noted.push((side, order.id))),
                topics[side].forward_from(bus).unwrap(),
                fx.member(&topics[1 - side], "g").forward_to(bus).unwrap(),
            ]
        });
        buses[0].publish(order(0)).unwrap();
        buses[1].publish(order(1)).unwrap();
        let stored = || {
            topics
                .each_ref()
                .map(|topic| topic.offsets().unwrap()[0].end)
        };
        eventually("both have crossed", || stored().iter().all(|&end| end >= 2));
        fx.flush();
        buses[0].flush(LONG).unwrap();
        assert_eq!(
            (sorted(seen.get()), stored()),
            (vec![(0, 0), (0, 1), (1, 0), (1, 1)], [2, 2])
        );
    });
}
