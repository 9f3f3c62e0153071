//! Async calls, on JavaScript's event loop.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use futures_lite::future::zip;
use gloo_timers::future::sleep;
use typebus::{EventBus, RequestError, WaitError};
use wasm_bindgen::prelude::wasm_bindgen;
use web_time::Instant;

use crate::{Counter, Double, HOUR, Price, manual_bus};

const MOMENT: Duration = Duration::from_millis(50);

/// Awaits a future that must take at least a `MOMENT`, and must sleep through it.
async fn sleeping<T>(future: impl Future<Output = T>) -> T {
    let (mut future, mut polls, began) = (pin!(future), 0, Instant::now());
    let output = poll_fn(|cx| {
        polls += 1;
        future.as_mut().poll(cx)
    })
    .await;
    assert!(began.elapsed() >= MOMENT, "it took {:?}", began.elapsed());
    assert!(polls <= 10, "it was polled {polls} times");
    output
}

#[wasm_bindgen]
pub async fn timeouts_fire() {
    let (bus, pump) = manual_bus();
    let _responder = bus.on::<Double>().respond(|n| Ok(2 * n.0)).unwrap();
    let answer = sleeping(bus.request_async(Double(1), MOMENT)).await;
    assert!(matches!(answer, Err(RequestError::Timeout)));
    let flushed = sleeping(bus.flush_async(MOMENT)).await;
    assert_eq!(flushed, Err(WaitError::Timeout { left: 1 }));
    drop(bus);
    pump.pump(100);
}

#[wasm_bindgen]
pub async fn a_pump_ends_async_waits_and_their_timers() {
    let (bus, pump) = manual_bus();
    let _responder = bus.on::<Double>().respond(|n| Ok(2 * n.0)).unwrap();
    let frame = || async {
        sleep(Duration::from_millis(1)).await;
        pump.pump(100)
    };
    let (answer, _) = zip(bus.request_async(Double(21), HOUR), frame()).await;
    assert_eq!(answer.unwrap(), 42);
    let receipt = bus.publish_tracked(Double(1)).unwrap();
    let waits = zip(receipt.wait_async(HOUR), bus.flush_async(Duration::MAX));
    let ((report, flushed), _) = zip(waits, frame()).await;
    assert_eq!((report.unwrap().delivered, flushed), (1, Ok(())));
    assert_eq!(zip(bus.shutdown_async(HOUR), frame()).await.0, Ok(()));
}

#[wasm_bindgen]
pub async fn an_async_publish_waits_for_room_and_for_a_backoff() {
    let (bus, calls) = (EventBus::new(), Counter::default());
    let prices = bus.on::<Price>().capacity(1).receiver().unwrap();
    let patient = bus.on::<Price>().attempts(2).backoff(MOMENT);
    let _sub = patient.subscribe(calls.failing(1)).unwrap();
    sleeping(bus.publish_async(Price("EUR", 1))).await.unwrap();
    assert_eq!(calls.get(), 2);
    let (published, first) = zip(bus.publish_async(Price("EUR", 2)), prices.recv_async()).await;
    published.unwrap();
    assert_eq!(
        (first.unwrap().1, prices.recv_async().await.unwrap().1),
        (1, 2)
    );
}

#[wasm_bindgen]
pub async fn an_inbox_wakes_when_a_backoff_ends() {
    let (bus, calls) = (EventBus::new(), Counter::default());
    let (inbox, handler) = (bus.inbox::<()>(), calls.failing(1));
    let patient = bus.on::<Price>().attempts(2).backoff(MOMENT);
    let _sub = patient
        .subscribe_local(&inbox, move |_: &mut (), price: &Price| handler(price))
        .unwrap();
    bus.publish(Price("EUR", 1)).unwrap();
    sleeping(async {
        while bus.stats().delivered == 0 {
            inbox.ready().await;
            inbox.pump(&mut (), 100);
        }
    })
    .await;
    assert_eq!(calls.get(), 2);
}

#[wasm_bindgen]
pub async fn a_dropped_bus_keeps_its_backlog_until_its_timeout() {
    let ((bus, pump), calls) = (manual_bus(), Counter::default());
    let _sub = bus.subscribe(calls.failing(0));
    bus.publish(Price("EUR", 1)).unwrap();
    drop(bus);
    sleep(MOMENT).await;
    pump.pump(100);
    assert_eq!(calls.get(), 1);
    sleep(MOMENT).await;
    pump.pump(100);

    let builder = EventBus::builder().dispatcher(pump.clone());
    let bus = builder.shutdown_timeout(MOMENT).build().unwrap();
    let never_pumped = bus.subscribe(calls.failing(0));
    bus.publish(Price("EUR", 2)).unwrap();
    drop(bus);
    while never_pumped.stats().dropped == 0 {
        sleep(MOMENT).await;
    }
    assert_eq!(calls.get(), 1);
}
