//! Each export is a test, which `run.cjs` calls.

mod one_thread;
mod timers;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use typebus::dispatch::Manual;
use typebus::{Broker, Event, EventBus, Key, Request, Start, anyhow};
use wasm_bindgen::prelude::wasm_bindgen;

/// Longer than a check may take, so a call that really waits this long fails it.
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq)]
struct Price(&'static str, u32);

impl Event for Price {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.0.into())
    }
}

struct Double(u32);

impl Event for Double {}

impl Request for Double {
    type Reply = u32;
}

#[derive(Clone, Default)]
struct Counter(Arc<AtomicU32>);

impl Counter {
    fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// A handler that counts its calls, and fails on the first `failures`.
    fn failing(&self, failures: u32) -> impl Fn(&Price) -> anyhow::Result<()> + use<> {
        let calls = self.0.clone();
        move |_| {
            anyhow::ensure!(calls.fetch_add(1, Relaxed) >= failures, "out of paper");
            Ok(())
        }
    }
}

fn manual_bus() -> (EventBus, Manual) {
    let pump = Manual::new();
    let builder = EventBus::builder().dispatcher(pump.clone());
    (builder.shutdown_timeout(HOUR).build().unwrap(), pump)
}

#[wasm_bindgen(start, private)]
fn show_panics() {
    console_error_panic_hook::set_once();
}

#[wasm_bindgen]
pub fn the_readme_example_runs() {
    let stats = include!(concat!(env!("OUT_DIR"), "/readme.rs"));
    assert_eq!(stats.delivered, 1);
}

#[wasm_bindgen]
pub fn sync_answers_reports_flushes_and_shuts_down() {
    let (bus, calls) = (EventBus::new(), Counter::default());
    let sub = bus.subscribe(calls.failing(0));
    let _responder = bus.on::<Double>().respond(|n| Ok(2 * n.0)).unwrap();
    assert_eq!(bus.request(Double(21), HOUR).unwrap(), 42);
    let receipt = bus.publish_tracked(Price("EUR", 1)).unwrap();
    assert_eq!(receipt.wait(HOUR).unwrap().delivered, 1);
    assert_eq!(bus.subscribers().len(), 2);
    bus.flush(HOUR).unwrap();
    sub.join(HOUR).unwrap();
    bus.shutdown(HOUR).unwrap();
    assert!(bus.publish(Price("EUR", 2)).is_err());
    assert_eq!(calls.get(), 1);
}

#[wasm_bindgen]
pub fn keys_and_retained_events_reach_an_inbox() {
    let bus = EventBus::new();
    let (prices, inbox) = (bus.retain::<Price>(10), bus.inbox::<Vec<u32>>());
    let dollars = bus.on::<Price>().key("USD").receiver().unwrap();
    bus.publish(Price("EUR", 1)).unwrap();
    let late = prices.on().latest_per_key();
    let _sub = late
        .subscribe_local(&inbox, |seen: &mut Vec<u32>, price: &Price| {
            seen.push(price.1)
        })
        .unwrap();
    bus.publish(Price("USD", 2)).unwrap();
    bus.publish(Price("USD", 3)).unwrap();

    let mut seen = Vec::new();
    assert_eq!(inbox.pump_for(&mut seen, HOUR), 2);
    assert_eq!(seen, [1, 3]);
    assert_eq!(dollars.try_iter().map(|p| p.1).collect::<Vec<_>>(), [2, 3]);
    assert_eq!(prices.get("USD").unwrap().1, 3);
}

#[wasm_bindgen]
pub fn a_topic_in_memory_is_fed_and_read() {
    let (bus, broker) = (EventBus::new(), Broker::in_memory());
    let topic = broker.topic::<Price>("prices").create().unwrap();
    let _feed = topic.forward_from(&bus).unwrap();
    bus.publish(Price("EUR", 1)).unwrap();
    let mut reader = topic.consumer().start(Start::Earliest).reader().unwrap();
    assert_eq!(reader.poll(10, HOUR).unwrap()[0].event(), &Price("EUR", 1));
    assert!(reader.poll(10, HOUR).unwrap().is_empty());
}

#[wasm_bindgen]
pub fn failures_reach_the_console() {
    let bus = EventBus::new();
    bus.publish(Double(1)).unwrap();
    let _sub = bus.subscribe(Counter::default().failing(1));
    bus.publish(Price("EUR", 1)).unwrap();
}
