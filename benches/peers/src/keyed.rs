//! Routing by key, against the maps that people write by hand.

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::{Arc, Mutex};

use dashmap::DashMap;
use tokio::sync::mpsc;
use typebus::EventBus;

use crate::race::{Lap, Row, Section};
use crate::work::{CAPACITY, Sums, Tick};

const EVENTS: u64 = 400_000;
/// One receiver is replaced for this many events.
const CHURN: u64 = 100;

pub fn section() -> Section {
    let mut rows = Vec::new();
    for (name, keys) in [("10", 10), ("100,000", 100_000)] {
        let inline = format!("a publish to one of {name} keyed inline subscribers");
        let churning = format!("a publish to one of {name} keyed receivers that come and go");
        rows.extend([
            Row::new(inline, Some(1.5), move |lap| ours_inline(lap, keys))
                .rival("a `DashMap` of closures", move |lap| closures(lap, keys)),
            Row::new(churning, Some(1.5), move |lap| ours_receivers(lap, keys))
                .rival("a `DashMap` of tokio channels", move |lap| {
                    channels(lap, keys)
                }),
        ]);
    }
    rows.push(
        Row::new(
            "`latest_per_key`, four publishers and a stalled reader",
            Some(2.0),
            ours_latest,
        )
        .rival("a `Mutex<HashMap>`", locked_map),
    );
    Section {
        name: "keyed",
        rows,
    }
}

/// The checksum, and the number of keys: fewer than `keys` if only checksums matter.
fn prepare(lap: &Lap, keys: u64) -> (Sums, u64) {
    (
        Sums::new(1, lap.events(EVENTS)),
        keys.min(lap.events(EVENTS)),
    )
}

/// Times `send` for every value. A prime stride visits the keys in no order that a cache could follow.
fn time(lap: &mut Lap, sums: &Sums, keys: u64, mut send: impl FnMut(Tick)) {
    lap.time(sums.events, || {
        for n in 1..sums.events + 1 {
            send(black_box(Tick {
                key: n * 7919 % keys,
                ..Tick::new(n)
            }));
        }
    });
}

fn ours_inline(lap: &mut Lap, keys: u64) {
    let ((sums, keys), bus) = (prepare(lap, keys), EventBus::new());
    for key in 0..keys {
        let (one, sum) = (bus.on::<Tick>().key(key), sums.get(0));
        one.subscribe(move |tick| sum.add(tick.value))
            .unwrap()
            .detach();
    }
    time(lap, &sums, keys, |tick| bus.publish(tick).unwrap());
}

fn closures(lap: &mut Lap, keys: u64) {
    type Handler = Box<dyn Fn(&Tick) + Send + Sync>;
    let ((sums, keys), map) = (prepare(lap, keys), DashMap::<u64, Vec<Handler>>::new());
    for key in 0..keys {
        let sum = sums.get(0);
        map.entry(key)
            .or_default()
            .push(Box::new(move |tick| sum.add(tick.value)));
    }
    time(lap, &sums, keys, |tick| {
        map.get(&tick.key)
            .unwrap()
            .iter()
            .for_each(|handler| handler(&tick));
    });
}

/// Times each event's publish and read, and now and then the replacement of its receiver.
fn time_receivers<R>(
    lap: &mut Lap,
    keys: u64,
    subscribe: impl Fn(u64) -> R,
    cancel: impl Fn(u64, R),
    publish: impl Fn(Tick),
    read: impl Fn(&mut R) -> u64,
) {
    let (sums, keys) = prepare(lap, keys);
    let mut receivers: Vec<_> = (0..keys).map(|key| Some(subscribe(key))).collect();
    let sum = sums.get(0);
    time(lap, &sums, keys, |tick| {
        let receiver = &mut receivers[tick.key as usize];
        publish(tick);
        sum.add(read(receiver.as_mut().unwrap()));
        if tick.value.is_multiple_of(CHURN) {
            cancel(tick.key, receiver.take().unwrap());
            *receiver = Some(subscribe(tick.key));
        }
    });
}

fn ours_receivers(lap: &mut Lap, keys: u64) {
    let bus = EventBus::new();
    time_receivers(
        lap,
        keys,
        |key| bus.on::<Tick>().key(key).receiver().unwrap(),
        |_, receiver| drop(receiver),
        |tick| bus.publish(tick).unwrap(),
        |receiver| receiver.try_recv().unwrap().value,
    );
}

fn channels(lap: &mut Lap, keys: u64) {
    let map = DashMap::<u64, Vec<mpsc::Sender<Arc<Tick>>>>::new();
    let subscribe = |key| {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        map.entry(key).or_default().push(sender);
        receiver
    };
    // A key may have several listeners, so they share the event, as ours do.
    let publish = |tick: Tick| {
        let (senders, tick) = (map.get(&tick.key).unwrap(), Arc::new(tick));
        senders
            .iter()
            .for_each(|sender| sender.try_send(tick.clone()).unwrap());
    };
    let cancel = |key, _| drop(map.remove(&key));
    time_receivers(lap, keys, subscribe, cancel, publish, |receiver| {
        receiver.try_recv().unwrap().value
    });
}

/// Times four threads that each have 16 of the 64 keys, and checks that each key has its last value.
fn time_flood(lap: &mut Lap, send: impl Fn(Tick) + Sync, newest: impl FnOnce() -> Vec<u64>) {
    let events = lap.events(EVENTS);
    lap.time(events, || {
        std::thread::scope(|scope| {
            for first in 0..4 {
                let ticks = (first..events).step_by(4).map(Tick::new);
                scope.spawn(|| ticks.for_each(&send));
            }
        });
    });
    let mut newest = newest();
    newest.sort_unstable();
    assert!(
        newest.into_iter().eq(events - 64..events),
        "a checksum is wrong"
    );
}

fn ours_latest(lap: &mut Lap) {
    let bus = EventBus::new();
    let stalled = bus.on::<Tick>().latest_per_key().receiver().unwrap();
    let newest = || stalled.try_iter().map(|tick| tick.value).collect();
    time_flood(lap, |tick| bus.publish(tick).unwrap(), newest);
}

fn locked_map(lap: &mut Lap) {
    let map = Mutex::new(HashMap::<u64, Tick>::new());
    let newest = || {
        map.lock()
            .unwrap()
            .values()
            .map(|tick| tick.value)
            .collect()
    };
    time_flood(
        lap,
        |tick| _ = map.lock().unwrap().insert(tick.key, tick),
        newest,
    );
}
