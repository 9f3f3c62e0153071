use typebus::dispatch::PerHandler;
use typebus::{EventBus, Overflow, Subscription};

use super::*;
use crate::support::{Latch, eventually};

fn queued_bus() -> EventBus {
    EventBus::builder().dispatcher(PerHandler).build().unwrap()
}

fn listen(bus: &EventBus) -> (Seen<u64>, Subscription) {
    let seen = Seen::new();
    let noted = seen.clone();
    (
        seen,
        bus.subscribe::<Order>(move |order| noted.push(order.id)),
    )
}

#[test]
fn a_buss_events_reach_the_topic_with_their_keys() {
    run(|fx| {
        let (bus, orders) = (queued_bus(), fx.orders(1));
        let _bridge = orders.forward_from(&bus).unwrap();
        (0..3).for_each(|id| bus.publish(keyed(id, "ada")).unwrap());
        let records = take(&mut earliest(&orders).reader().unwrap(), 3);
        assert_eq!(
            (ids(&records), records[0].key()),
            (list(0..3), Some(&b"ada"[..]))
        );
    });
}

#[test]
fn a_records_headers_name_the_bus_that_it_came_from_and_those_before() {
    run(|fx| {
        let [first, second] = ["first", "second"].map(|name| fx.builder(name).create().unwrap());
        let (origin, relay) = (EventBus::new(), EventBus::new());
        let _forwarders = [first.forward_from(&origin), second.forward_from(&relay)];
        let _feed = earliest(&first).forward_to(&relay).unwrap();
        origin.publish(order(1)).unwrap();
        let [one, two] =
            [first, second].map(|topic| take(&mut earliest(&topic).reader().unwrap(), 1).remove(0));
        let (one, two) = (one.headers(), two.headers());
        assert!(one.get("bridge.bus").is_some() && one.get("bridge.via").is_none());
        assert_eq!(two.get("bridge.via"), one.get("bridge.bus"));
        assert!(two.get("bridge.bus").is_some() && two.get("bridge.bus") != one.get("bridge.bus"));
    });
}

#[test]
fn an_event_that_the_topic_refuses_is_a_dead_letter_of_the_bus() {
    run(|fx| {
        let bus = EventBus::new();
        let bridge = fx.orders(1).forward_from(&bus).unwrap();
        fx.broker.shutdown(LONG).unwrap();
        bus.publish(order(1)).unwrap();
        assert_eq!(bridge.dead_letters()[0].downcast_ref(), Some(&order(1)));
    });
}

#[test]
fn a_record_is_committed_only_when_the_buss_handlers_have_finished_it() {
    run(|fx| {
        let (bus, orders, stalled) = (queued_bus(), fx.orders(1), Latch::new());
        let wait = stalled.clone();
        let _slow = bus.subscribe::<Order>(move |_| wait.wait());
        let (seen, _quick) = listen(&bus);
        let _bridge = fx.member(&orders, "g").forward_to(&bus).unwrap();
        publish(&orders, 0..5);
        seen.wait_for(1);
        assert!(fx.broker.flush(fx.brief).is_err());
        assert_eq!(fx.commits(&orders, "g"), [0]);
        stalled.open();
        fx.flush();
        assert_eq!(
            (seen.get(), fx.commits(&orders, "g")),
            (list(0..5), vec![5])
        );
    });
}

#[test]
fn a_full_queue_that_rejects_is_waited_for() {
    run(|fx| {
        let (bus, orders, seen) = (queued_bus(), fx.orders(1), Seen::new());
        let (narrow, noted) = (bus.on::<Order>().capacity(1), seen.clone());
        let _sub = narrow
            .overflow(Overflow::Reject)
            .subscribe(move |order| noted.push(order.id));
        let bridge = fx.member(&orders, "g").forward_to(&bus).unwrap();
        publish(&orders, 0..50);
        fx.flush();
        assert_eq!((seen.get(), bridge.stats().failed), (list(0..50), 0));
    });
}

#[test]
fn what_a_bus_discards_or_refuses_at_shutdown_stays_for_the_group() {
    run(|fx| {
        let (bus, orders, stalled) = (queued_bus(), fx.orders(1), Latch::new());
        let (entered, wait) = (Latch::new(), stalled.clone());
        let enter = entered.clone();
        let _stuck = bus.subscribe::<Order>(move |_| {
            enter.open();
            wait.wait();
        });
        let discarded = fx.member(&orders, "g").forward_to(&bus).unwrap();
        publish(&orders, 0..5);
        entered.wait();
        assert!(bus.shutdown(BRIEF).is_err());
        stalled.open();
        fx.flush();

        let closed = EventBus::new();
        closed.shutdown(LONG).unwrap();
        let refused = fx.member(&orders, "g").forward_to(&closed).unwrap();
        fx.flush();
        assert_eq!(fx.commits(&orders, "g"), [0]);
        assert_eq!(discarded.stats().failed + refused.stats().failed, 0);
    });
}

#[test]
fn both_directions_on_one_type_do_not_echo() {
    run(|fx| {
        let (orders, buses) = (fx.orders(1), [EventBus::new(), queued_bus()]);
        let heard = buses.each_ref().map(listen);
        let _bridges = [
            fx.member(&orders, "a").forward_to(&buses[0]).unwrap(),
            orders.forward_from(&buses[0]).unwrap(),
            orders.forward_from(&buses[1]).unwrap(),
            fx.member(&orders, "b").forward_to(&buses[1]).unwrap(),
        ];
        buses[0].publish(order(0)).unwrap();
        buses[1].publish(order(1)).unwrap();
        publish(&orders, [2]);
        eventually("all three are stored", || {
            orders.offsets().unwrap()[0].end >= 3
        });
        fx.flush();
        buses.iter().for_each(|bus| bus.flush(LONG).unwrap());
        assert_eq!(orders.offsets().unwrap()[0], 0..3);
        for (seen, _) in heard {
            assert_eq!(sorted(seen.get()), [0, 1, 2]);
        }
    });
}

#[test]
fn a_record_that_waits_for_room_on_the_bus_does_not_echo_through_a_new_forwarder() {
    run(|fx| {
        let (bus, orders, stalled) = (queued_bus(), fx.orders(1), Latch::new());
        let (narrow, wait) = (bus.on::<Order>().capacity(1), stalled.clone());
        let _slow = narrow.subscribe(move |_| wait.wait());
        // One is in the handler and one fills the queue.
        (0..2).for_each(|id| bus.publish(order(id)).unwrap());
        publish(&orders, 0..5);
        let _in = fx.member(&orders, "g").forward_to(&bus).unwrap();
        assert!(fx.broker.flush(fx.brief).is_err());
        let _out = orders.forward_from(&bus).unwrap();
        stalled.open();
        fx.flush();
        bus.flush(LONG).unwrap();
        assert_eq!(orders.offsets().unwrap()[0], 0..5);
    });
}

#[test]
fn a_record_echoes_through_none_of_its_topics_forwarders() {
    run(|fx| {
        let (bus, orders) = (EventBus::new(), fx.orders(1));
        let _in = fx.member(&orders, "g").forward_to(&bus).unwrap();
        let _out = [(); 2].map(|()| orders.forward_from(&bus).unwrap());
        let other = fx.builder("other").create().unwrap();
        let _onward = other.forward_from(&bus).unwrap();
        publish(&orders, 0..3);
        fx.flush();
        assert_eq!(orders.offsets().unwrap()[0], 0..3);
        assert_eq!(other.offsets().unwrap()[0], 0..3);
    });
}
