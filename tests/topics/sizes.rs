//! Retention in memory by size, and by age when events are slow to drop.

use std::thread;

use serde::{Deserialize, Serialize};
use typebus::{Broker, Event, Message, Topic, TopicError};

use crate::suite::{BRIEF, assert_fails};
use crate::support::{Latch, Seen, eventually, within_deadline};

const KIB: usize = 1 << 10;

#[derive(Serialize, Deserialize)]
struct Page(String);
impl Event for Page {}

struct Tick;
impl Event for Tick {}

#[track_caller]
fn assert_keeps_about_16<E: Event>(topic: &Topic<E>) {
    let kept = topic.offsets().unwrap().remove(0);
    assert!((16..=19).contains(&(kept.end - kept.start)), "{kept:?}");
}

#[test]
fn retain_bytes_counts_text_bytes_encodings_and_headers() {
    let (broker, limit) = (Broker::in_memory(), 16 * 16 * KIB as u64);
    let text = || "x".repeat(16 * KIB);
    let texts = broker.topic("texts").retain_bytes(limit).create().unwrap();
    let blobs = broker.topic("blobs").retain_bytes(limit).create().unwrap();
    let ticks = broker.topic("ticks").retain_bytes(limit).create().unwrap();
    let pages = broker.topic("pages").retain_bytes(limit).json();
    let pages = pages.create().unwrap();
    for _ in 0..100 {
        texts.publish(text()).unwrap();
        pages.publish(Page(text())).unwrap();
        let heavy = Message::new(Tick).header("note", text());
        ticks.publish_message(heavy).unwrap();
    }
    let mut batch = vec![text().into_bytes(); 100];
    blobs.publish_batch(&mut batch).unwrap();
    assert_keeps_about_16(&texts);
    assert_keeps_about_16(&blobs);
    assert_keeps_about_16(&pages);
    assert_keeps_about_16(&ticks);
}

#[test]
fn retain_bytes_is_refused_for_an_event_that_cannot_be_measured() {
    let broker = Broker::in_memory();
    let pages = || broker.topic::<Page>("pages");
    assert_fails!(pages().retain_bytes(1).create(), TopicError::Config(e) if e.key() == "retain_bytes");
    assert_eq!(broker.topics().unwrap(), [""; 0]);
    pages().create().unwrap();
    assert_fails!(pages().retain_bytes(1).update(), TopicError::Config(_));
}

struct SlowToDrop {
    dropped_on: Seen<String>,
    may_finish: Latch,
}
impl Event for SlowToDrop {}

impl Drop for SlowToDrop {
    fn drop(&mut self) {
        let name = thread::current().name().unwrap_or_default().to_owned();
        self.dropped_on.push(name);
        self.may_finish.wait();
    }
}

#[test]
fn an_expiring_event_that_is_slow_to_drop_holds_up_no_timer() {
    within_deadline(|| {
        let (dropped_on, may_finish) = (Seen::new(), Latch::new());
        let slow = Broker::in_memory().topic("slow").retain_for(10 * BRIEF);
        let slow = slow.create().unwrap();
        let event = SlowToDrop {
            dropped_on: dropped_on.clone(),
            may_finish: may_finish.clone(),
        };
        slow.publish(event).unwrap();
        assert_ne!(dropped_on.wait_for(1), ["typebus-timer"]);

        let ticks = Broker::in_memory().topic("ticks").retain_for(BRIEF);
        let ticks = ticks.create().unwrap();
        ticks.publish(Tick).unwrap();
        eventually("expiry", || ticks.offsets().unwrap()[0].is_empty());
        may_finish.open();
    });
}
