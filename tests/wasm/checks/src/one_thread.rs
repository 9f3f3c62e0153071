//! What would sleep, or start a thread, elsewhere.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use typebus::dispatch::{PerHandler, Pool, Ring, Sharded};
use typebus::{BusConfig, DispatcherKind, EventBus, PublishErrorKind, RequestError, WaitError};
use wasm_bindgen::prelude::wasm_bindgen;

use crate::{Counter, Double, HOUR, Price, manual_bus};

#[track_caller]
fn assert_lacks_threads<T>(result: Result<T, impl ToString>) {
    let text = result.err().expect("it is refused").to_string();
    assert!(
        text.contains("needs a thread, and this target has none"),
        "{text}"
    );
}

#[wasm_bindgen]
pub fn what_needs_a_thread_is_refused() {
    use DispatcherKind as Kind;
    for kind in [Kind::PerHandler, Kind::Sharded, Kind::Pool, Kind::Ring] {
        let mut config = BusConfig::default();
        config.dispatcher = kind;
        assert_lacks_threads(EventBus::from_config(config));
    }
    assert_lacks_threads(EventBus::builder().dispatcher(Pool::new(2)).build());
    assert_lacks_threads(EventBus::builder().alert_after(HOUR).build());

    let bus = EventBus::new();
    let on = || bus.on::<Price>();
    assert_lacks_threads(on().dispatcher(PerHandler).subscribe(|_: &Price| {}));
    assert_lacks_threads(on().dispatcher(Sharded::new(2)).subscribe(|_: &Price| {}));
    assert_lacks_threads(on().dispatcher(Pool::new(2)).subscribe(|_: &Price| {}));
    assert_lacks_threads(on().dispatcher(Ring::default()).subscribe(|_: &Price| {}));
    assert_lacks_threads(on().latest_per_key().subscribe(|_: &Price| {}));
    assert_lacks_threads(on().subscribe_batch(10, HOUR, |_| {}));
    assert!(!bus.has_subscribers::<Price>());
    bus.shutdown(HOUR).unwrap();
}

#[wasm_bindgen]
pub fn an_empty_receiver_does_not_wait() {
    let bus = EventBus::new();
    let prices = bus.on::<Price>().receiver().unwrap();
    assert_eq!(prices.recv_timeout(HOUR), Err(RecvTimeoutError::Timeout));
    assert!(prices.recv().is_err());
    let receipt = bus.publish_tracked(Price("EUR", 1)).unwrap();
    assert_eq!(receipt.wait(HOUR).unwrap_err(), WaitError::WouldDeadlock);
    assert_eq!(prices.recv().unwrap().1, 1);
    assert_eq!(receipt.wait(HOUR).unwrap().delivered, 1);
}

#[wasm_bindgen]
pub fn a_full_queue_takes_its_headroom_and_then_refuses() {
    let bus = EventBus::builder().capacity(2).headroom(3).build().unwrap();
    let prices = bus.on::<Price>().receiver().unwrap();
    for cents in 0..5 {
        bus.publish(Price("EUR", cents)).unwrap();
    }
    let refused = bus.publish(Price("EUR", 5)).unwrap_err();
    assert_eq!(refused.kind(), PublishErrorKind::Full);
    assert_eq!(prices.try_iter().count(), 5);
}

#[wasm_bindgen]
pub fn a_blocking_publish_retries_without_its_backoff() {
    let (bus, calls) = (EventBus::new(), Counter::default());
    let patient = bus.on::<Price>().attempts(3).backoff(HOUR);
    let sub = patient.subscribe(calls.failing(2)).unwrap();
    bus.publish(Price("EUR", 1)).unwrap();
    assert_eq!((calls.get(), sub.stats().failed), (3, 0));
}

#[wasm_bindgen]
pub fn waiting_for_a_pump_is_refused_and_loses_nothing() {
    let ((bus, pump), calls) = (manual_bus(), Counter::default());
    let _sub = bus.subscribe(calls.failing(0));
    let _responder = bus.on::<Double>().respond(|n| Ok(2 * n.0)).unwrap();
    bus.publish(Price("EUR", 1)).unwrap();
    assert_eq!(bus.flush(Duration::MAX), Err(WaitError::WouldDeadlock));
    let answer = bus.request(Double(1), HOUR);
    assert!(matches!(answer, Err(RequestError::WouldDeadlock)));
    assert_eq!(bus.shutdown(HOUR), Err(WaitError::WouldDeadlock));
    pump.pump(100);
    assert_eq!(calls.get(), 1);
}
