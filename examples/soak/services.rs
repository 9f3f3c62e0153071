//! Keys, replays, `latest_per_key`, batches, listeners, an inbox, requests, receipts and middleware,
//! all on one bus under traffic.

use std::cell::Cell;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::runtime::Handle;
use typebus::{Event, EventBus, Key, Listener, Middleware, Request, RequestError};

use crate::alarm::PATIENCE;
use crate::dice::Dice;
use crate::dispatchers::Kind;
use crate::events::{self, Mood, STREAMS, Stamp, Stamped, Tick};
use crate::tally::{REPLAYS, REQUESTS};
use crate::witness::{Order, Witness, keep};

const PUBLISHERS: usize = 3;
/// From each publisher.
const EVENTS: u64 = 600;

struct Double(u64);

impl Event for Double {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.0.into())
    }
}

impl Request for Double {
    type Reply = u64;
}

thread_local!(static NUMBER: Cell<Option<u64>> = const { Cell::new(None) });

/// Shows each tick's number to its handlers, so that one that runs in another's context is found.
struct Numbering;

impl Middleware for Numbering {
    type Context = Option<u64>;

    fn before_publish(&self, event: &dyn Event) -> Result<Option<u64>> {
        Ok(event.downcast_ref::<Tick>().map(|tick| tick.stamp().number))
    }

    fn around<R>(&self, number: &Option<u64>, call: impl FnOnce() -> R) -> R {
        let outer = NUMBER.replace(*number);
        let returned = call();
        NUMBER.set(outer);
        returned
    }
}

fn see(witness: &Witness, tick: &Tick) {
    assert_eq!(NUMBER.get(), Some(tick.stamp().number), "the context");
    witness.see(tick.stamp());
}

struct Listening(Arc<Witness>);

impl Listener<Tick> for Listening {
    async fn handle(&mut self, tick: Arc<Tick>) -> Result<()> {
        see(&self.0, &tick);
        Ok(())
    }
}

/// Subscribes one of each kind, and returns their witnesses. Each must end at every stream's last event.
fn subscribe(bus: &EventBus, runtime: &Handle, dice: &mut Dice) -> Result<Vec<Arc<Witness>>> {
    let exact = [(); 4].map(|()| Witness::exact([0; STREAMS]));
    let ([keyed, batched, listening, concurrent], _current) = (exact.clone(), runtime.enter());
    for stream in 0..PUBLISHERS {
        let keyed = keyed.clone();
        keep(
            bus.on::<Tick>()
                .key(stream)
                .subscribe(move |tick| see(&keyed, tick))?,
        );
    }
    let (size, linger) = (
        dice.pick(&[1, 7, 500]),
        Duration::from_micros(dice.pick(&[0, 300])),
    );
    keep(
        bus.on::<Tick>()
            .subscribe_batch(size, linger, move |batch| {
                batch.iter().for_each(|tick| batched.see(tick.stamp()));
            })?,
    );
    keep(bus.on::<Tick>().subscribe_listener(Listening(listening))?);
    keep(
        bus.on::<Tick>()
            .concurrency(2)
            .subscribe_async(move |tick| {
                let concurrent = concurrent.clone();
                async move {
                    tokio::task::yield_now().await;
                    see(&concurrent, &tick);
                }
            })?,
    );
    let newest = Witness::late(Order::Ascending);
    let eyes = newest.clone();
    keep(
        bus.on::<Tick>()
            .latest_per_key()
            .subscribe(move |tick| see(&eyes, tick))?,
    );

    let retrying = bus
        .on::<Double>()
        .attempts(2)
        .backoff(Duration::from_micros(50))
        .jitter(0.5);
    keep(
        retrying
            .retry_if(|error| !error.is::<std::fmt::Error>())
            .respond(|&Double(n)| {
                ensure!(n % 3 != 0, std::fmt::Error);
                ensure!(n % 3 != 1, "worth a retry");
                Ok(2 * n)
            })?,
    );
    Ok(exact.into_iter().chain([newest]).collect())
}

fn publish(bus: &EventBus, stream: usize, mut dice: Dice) {
    for number in 0..EVENTS {
        let tick = Tick::from(Stamp {
            stream,
            number,
            mood: Mood::Plain,
        });
        match dice.below(50) {
            0 => {
                let receipt = bus.publish_tracked(tick).expect("a publish");
                let report = receipt.wait(PATIENCE).expect("a report");
                // Five steady subscribers and the inbox. Nothing replaces it while its publisher waits.
                assert!(
                    report.delivered >= 6 && report.skipped + report.dropped == 0,
                    "{report:?}"
                );
            }
            _ => bus.publish(tick).expect("a publish"),
        }
        if dice.one_in(40) {
            match (bus.request(Double(number), PATIENCE), number % 3) {
                (Ok(reply), 2) => assert_eq!(reply, 2 * number),
                (Err(RequestError::Failed(_)), 0 | 1) => {}
                other => panic!("the request for {number} gave {other:?}"),
            }
            REQUESTS.add();
        }
    }
}

pub fn round(kind: Kind, runtime: &Handle, dice: &mut Dice) -> Result<u64> {
    let (builder, _pump) = kind.builder(runtime);
    let bus = builder
        .capacity(dice.pick(&[4, 1024]))
        .middleware(Numbering)
        .build()?;
    let (mut witnesses, retained) = (
        subscribe(&bus, runtime, dice)?,
        bus.retain::<Tick>(PUBLISHERS),
    );
    let (inbox, mut pumped) = (bus.inbox::<Arc<Witness>>(), Witness::exact([0; STREAMS]));
    inbox
        .subscribe::<Tick>(|pumped, tick| see(pumped, tick))
        .detach();

    thread::scope(|scope| {
        for stream in 0..PUBLISHERS {
            let (bus, dice) = (&bus, dice.fork());
            scope.spawn(move || publish(bus, stream, dice));
        }
        let mut next_latecomer = 0;
        while pumped.seen() < EVENTS * PUBLISHERS as u64 {
            futures_lite::future::block_on(inbox.ready());
            inbox.pump(&mut pumped, 1 + dice.below(50));
            if pumped.seen() >= next_latecomer {
                next_latecomer += EVENTS;
                let late = Witness::late(Order::Gapless);
                witnesses.push(late.clone());
                keep(
                    retained
                        .on()
                        .subscribe(move |tick| late.see(tick.stamp()))
                        .expect("a replay"),
                );
                REPLAYS.add();
            }
        }
    });
    bus.shutdown(PATIENCE)?;

    for witness in witnesses {
        assert_eq!(
            witness.marks()[..PUBLISHERS],
            [EVENTS; PUBLISHERS],
            "the last of each stream"
        );
    }
    let stats = bus.stats();
    assert_eq!(
        stats.accepted,
        stats.delivered + stats.failed + stats.skipped,
        "{stats:?}"
    );
    assert!(bus.dead_letters().is_empty(), "each failure had a caller");
    drop((retained, inbox, bus));
    events::assert_none_alive(events::BUS_KINDS);
    Ok(stats.delivered)
}
