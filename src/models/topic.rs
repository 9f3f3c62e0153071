//! A broker's flush and shutdown, in memory.

use super::{FOREVER, Notes, Number, check};
use crate::runtime::sync::thread;
use crate::{Broker, Record};

/// Guards `look_again` in `topic/consume/review.rs`.
#[test]
fn a_flush_waits_for_a_pattern_to_read_a_topic_that_another_thread_is_creating() {
    check(1_000, || {
        let (broker, seen) = (Broker::in_memory(), Notes::default());
        let note = seen.handler();
        let handler = move |record: &Record<Number>| note(record);
        let _all = broker.matching(">").subscribe(handler).unwrap();
        let other = broker.clone();
        let creator = thread::spawn(move || drop(other.topic::<Number>("numbers").create()));
        let topic = broker.topic("numbers").create().unwrap();
        topic.publish(Number(0)).unwrap();
        broker.flush(FOREVER).unwrap();
        assert_eq!(seen.read(), [0]);
        creator.join().unwrap();
        broker.shutdown(FOREVER).unwrap();
    });
}
