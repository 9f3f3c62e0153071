//! Where a topic meets other code: wakers, destructors and a bus.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use typebus::dispatch::{Inline, PerHandler};
use typebus::{Broker, Event, EventBus, Start, Subscription, Topic, TopicError, WhenFull};

use crate::suite::assert_fails;
use crate::support::{LONG, Seen, within_deadline};

#[derive(Clone)]
struct Step(u32);
impl Event for Step {}

/// It holds `Step(0)`, and has room for no more.
fn full_topic(broker: &Broker) -> Topic<Step> {
    let steps = broker.topic("steps").retain_until_read(1, WhenFull::Block);
    let steps = steps.create().unwrap();
    steps.publish(Step(0)).unwrap();
    steps
}

#[test]
fn a_publisher_that_a_new_group_wakes_may_ask_for_the_groups() {
    struct Curious(Topic<Step>, Seen<Vec<String>>);
    impl Wake for Curious {
        fn wake(self: Arc<Self>) {
            self.1.push(self.0.groups().unwrap());
        }
    }
    let ways: [fn(&Topic<Step>); 2] = [
        |steps| drop(steps.consumer().group("new").reader().unwrap()),
        |steps| steps.reset_group("new", Start::Latest).unwrap(),
    ];
    for add_group in ways {
        within_deadline(move || {
            let (steps, seen) = (full_topic(&Broker::in_memory()), Seen::new());
            let waker = Waker::from(Arc::new(Curious(steps.clone(), seen.clone())));
            let mut cx = Context::from_waker(&waker);
            let mut publish = pin!(steps.publish_async(Step(1)));
            assert!(publish.as_mut().poll(&mut cx).is_pending());
            add_group(&steps);
            assert_eq!(seen.get(), [["new"]]);
            assert!(publish.poll(&mut cx).is_ready());
        });
    }
}

/// The bus has had `earlier` events by the time that the feed starts.
fn follow_up_on_a_feeds_thread(earlier: u64) {
    let bus = EventBus::builder().dispatcher(PerHandler).capacity(1usize);
    let (bus, broker) = (bus.build().unwrap(), Broker::in_memory());
    let (steps, weak) = (full_topic(&broker), bus.downgrade());
    let _out = steps.forward_from(&bus).unwrap();
    let follow_up = move |step: &Step| {
        if step.0 == 0 {
            (1..5).for_each(|n| weak.publish(Step(n)).unwrap());
        }
    };
    let _inline = bus.on().dispatcher(Inline).subscribe(follow_up).unwrap();
    (0..earlier).for_each(|_| bus.publish(Step(9)).unwrap());
    let feed = steps.consumer().group("feed").start(Start::Earliest);
    let _in = feed.forward_to(&bus).unwrap();

    broker.flush(LONG).unwrap();
    assert_eq!(steps.offsets().unwrap()[0].end, 5 + earlier);
    assert_eq!(bus.stats().failed, 0);
}

#[test]
fn an_inline_handler_on_a_feeds_thread_does_not_deadlock_with_the_forwarder() {
    within_deadline(|| follow_up_on_a_feeds_thread(0));
    // The forwarder is waiting already.
    within_deadline(|| follow_up_on_a_feeds_thread(2));
}

#[test]
fn a_subscriber_may_publish_to_a_bus_whose_handler_waits_for_its_topic() {
    let ways: [fn(&Topic<Step>, &EventBus) -> Subscription; 2] = [
        |steps, bus| steps.forward_from(bus).unwrap(),
        |steps, bus| {
            let steps = steps.clone();
            bus.subscribe::<Step>(move |step| Ok(steps.publish(step.clone()).map(drop)?))
        },
    ];
    for forward in ways {
        within_deadline(move || {
            let bus = EventBus::builder().dispatcher(PerHandler).capacity(1usize);
            let (bus, broker) = (bus.build().unwrap(), Broker::in_memory());
            let (steps, weak, seen) = (full_topic(&broker), bus.downgrade(), Seen::new());
            let (_out, noted) = (forward(&steps, &bus), seen.clone());
            let consumer = steps.consumer().start(Start::Earliest);
            let _follow_up = consumer.subscribe(move |step| {
                if step.event().0 == 0 {
                    (1..5).for_each(|n| weak.publish(Step(n)).unwrap());
                }
                noted.push(step.event().0);
            });
            seen.wait_for(5);
            assert_eq!(seen.get(), [0, 1, 2, 3, 4]);
        });
    }
}

#[test]
fn an_async_subscriber_may_publish_to_a_bus_whose_async_handler_waits_for_its_topic() {
    within_deadline(|| {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _entered = runtime.enter();
        let bus = EventBus::builder().capacity(1usize).build().unwrap();
        let (steps, weak, seen) = (
            full_topic(&Broker::in_memory()),
            bus.downgrade(),
            Seen::new(),
        );
        let (target, noted) = (steps.clone(), seen.clone());
        let _out = bus.subscribe_async::<Step>(move |step| {
            let target = target.clone();
            async move { Ok(target.publish_async(Step(step.0)).await.map(drop)?) }
        });
        let consumer = steps.consumer().start(Start::Earliest);
        let _follow_up = consumer.subscribe_async(move |step| {
            let (weak, noted, n) = (weak.clone(), noted.clone(), step.event().0);
            async move {
                for next in (1..5).filter(|_| n == 0) {
                    weak.publish_async(Step(next)).await.unwrap();
                }
                noted.push(n);
            }
        });
        seen.wait_for(5);
        assert_eq!(seen.get(), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn a_subscriber_may_publish_to_a_receiver_whose_reader_waits_for_its_topic() {
    within_deadline(|| {
        let bus = EventBus::builder().capacity(1usize).build().unwrap();
        let (steps, weak) = (full_topic(&Broker::in_memory()), bus.downgrade());
        let receiver = bus.receiver::<Step>();
        let consumer = steps.consumer().start(Start::Earliest);
        let _follow_up = consumer.subscribe(move |step| {
            if step.event().0 == 0 {
                (1..5).for_each(|n| weak.publish(Step(n)).unwrap());
            }
        });
        for n in 1..5 {
            let step = receiver.recv().unwrap();
            assert_eq!(steps.publish(Step(step.0)).unwrap().offset, n);
        }
    });
}

#[test]
fn a_forwarder_on_a_thread_that_the_topic_needs_passes_the_cap_and_loses_nothing() {
    within_deadline(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        runtime.unwrap().block_on(async {
            let (bus, broker) = (EventBus::new(), Broker::in_memory());
            let steps = full_topic(&broker);
            let _out = steps.forward_from(&bus).unwrap();
            let consumer = steps.consumer().start(Start::Earliest);
            let _reader = consumer.subscribe_async(|_| async {}).unwrap();
            (1..5).for_each(|n| bus.publish(Step(n)).unwrap());
            broker.shutdown_async(LONG).await.unwrap();
            assert_eq!((bus.stats().failed, broker.stats().delivered), (0, 5));
        });
    });
}

#[test]
fn a_feed_refuses_a_timeout_since_it_waits_for_a_full_queue() {
    let feed = full_topic(&Broker::in_memory()).consumer().timeout(LONG);
    assert_fails!(feed.forward_to(&EventBus::new()), TopicError::Config(_));
}

#[cfg_attr(feature = "disk", derive(serde::Serialize, serde::Deserialize))]
struct Bomb {
    /// Serde leaves it out, so it is false in a decoded one.
    #[cfg_attr(feature = "disk", serde(skip))]
    is_dud: bool,
}
impl Event for Bomb {}

impl Drop for Bomb {
    fn drop(&mut self) {
        assert!(self.is_dud, "in a destructor");
    }
}

#[test]
fn a_segment_of_events_whose_destructors_panic_does_not_end_the_process() {
    let bombs = Broker::in_memory().topic("bombs").segment_records(2);
    let bombs = bombs.retain_records(2).create().unwrap();
    (0..4).for_each(|_| assert!(bombs.publish(Bomb { is_dud: false }).is_ok()));
    assert_eq!(bombs.offsets().unwrap()[0], 2..4);
}

#[cfg(feature = "disk")]
#[test]
fn a_batch_of_decoded_events_whose_destructors_panic_does_not_end_the_process() {
    let dir = tempfile::tempdir().unwrap();
    let broker = Broker::open(dir.path()).unwrap();
    let bombs = broker.topic::<Bomb>("bombs").json().create().unwrap();
    (0..2).for_each(|_| assert!(bombs.publish(Bomb { is_dud: true }).is_ok()));
    let consumer = bombs.consumer().start(Start::Earliest);
    let _all = consumer.subscribe(|_| {}).unwrap();
    broker.flush(LONG).unwrap();
    assert_eq!(broker.stats().delivered, 2);
}
