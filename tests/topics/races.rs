//! Waits and wake-ups that cross from a topic to user code, or to a bus.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use typebus::{Broker, Event, Start, Topic, WhenFull};

use crate::support::{Seen, within_deadline};

#[derive(Clone)]
struct Step(#[allow(dead_code)] u32);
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
