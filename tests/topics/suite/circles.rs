//! A bus's handlers that publish into a full topic which feeds that bus.

use typebus::dispatch::{PerHandler, Pool};
use typebus::{EventBus, Overflow, WhenFull};

use crate::suite::*;
use crate::support::{LONG, Seen, eventually};

#[test]
fn a_handler_that_its_topics_feed_waits_for_passes_the_cap() {
    let buses = [
        EventBus::builder().dispatcher(PerHandler),
        EventBus::builder().dispatcher(PerHandler).capacity(1),
        EventBus::builder().dispatcher(Pool::new(1)),
    ];
    for bus in buses.map(|builder| builder.build().unwrap()) {
        run(move |fx| {
            let orders = fx.builder("orders").retain_until_read(4, WhenFull::Block);
            let (orders, seen) = (orders.create().unwrap(), Seen::new());
            let (topic, noted) = (orders.clone(), seen.clone());
            let handler = bus.subscribe::<Order>(move |first| {
                noted.push(first.id);
                if first.id < 100 {
                    topic.publish(order(first.id + 4))?;
                }
                Ok(())
            });
            publish(&orders, 0..4);
            let _feed = fx.member(&orders, "g").forward_to(&bus).unwrap();
            assert_eq!(seen.wait_for(104), list(0..104));
            handler.join(LONG).unwrap();
        });
    }
}

#[test]
fn a_handler_whose_queue_rejects_and_is_full_of_the_buss_own_events_passes_the_cap() {
    run(|fx| {
        let orders = fx.builder("orders").retain_until_read(4, WhenFull::Block);
        let (orders, seen) = (orders.create().unwrap(), Seen::new());
        let bus = EventBus::builder().dispatcher(PerHandler).build().unwrap();
        let (topic, noted) = (orders.clone(), seen.clone());
        let narrow = bus.on::<Order>().capacity(1).overflow(Overflow::Reject);
        let handler = narrow.subscribe(move |heard| {
            noted.push(heard.id);
            if heard.id == 100 {
                topic.publish(order(4))?;
            }
            Ok(())
        });
        publish(&orders, 0..4);
        // One is in the handler and one fills the queue.
        bus.publish(order(100)).unwrap();
        seen.wait_for(1);
        bus.publish(order(101)).unwrap();
        let _feed = fx.member(&orders, "g").forward_to(&bus).unwrap();
        assert_eq!(seen.wait_for(7), [100, 101, 0, 1, 2, 3, 4]);
        handler.unwrap().join(LONG).unwrap();
    });
}

#[test]
fn a_handler_that_the_feed_does_not_wait_for_keeps_to_the_cap() {
    run(|fx| {
        let orders = fx.builder("orders").retain_until_read(4, WhenFull::Block);
        let orders = orders.create().unwrap();
        let bus = EventBus::builder().dispatcher(PerHandler).build().unwrap();
        let (receiver, topic) = (bus.receiver::<Order>(), orders.clone());
        let handler = bus.subscribe::<String>(move |_| Ok(topic.publish(order(4)).map(drop)?));
        publish(&orders, 0..4);
        let _feed = fx.member(&orders, "g").forward_to(&bus).unwrap();
        eventually("all are published", || bus.stats().published == 4);
        bus.publish(String::new()).unwrap();
        assert!(bus.flush(BRIEF).is_err());
        assert_eq!(orders.offsets().unwrap()[0].end, 4);
        assert_eq!(receiver.take(5).count(), 5);
        handler.join(LONG).unwrap();
    });
}

#[test]
fn a_handlers_publish_timeout_keeps_to_the_cap() {
    run(|fx| {
        let orders = fx.builder("orders").retain_until_read(4, WhenFull::Block);
        let (orders, timed_out) = (orders.create().unwrap(), Seen::new());
        let bus = EventBus::builder().dispatcher(PerHandler).build().unwrap();
        let (topic, noted, brief) = (orders.clone(), timed_out.clone(), fx.brief);
        let _handler = bus.subscribe::<Order>(move |first| {
            if first.id == 0 {
                let refusal = topic.publish_timeout(order(4), brief).err();
                noted.push(refusal.is_some_and(|e| {
                    matches!(e.error(), typebus::TopicError::PublishTimeout { .. })
                }));
            }
        });
        publish(&orders, 0..4);
        let _feed = fx.member(&orders, "g").forward_to(&bus).unwrap();
        assert_eq!(timed_out.wait_for(1), [true]);
    });
}
