//! Dead letters are redelivered while their subscriber is busy with new events.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::thread;

use anyhow::{Result, ensure};
use tokio::runtime::Handle;
use typebus::RedeliverError;

use crate::alarm::PATIENCE;
use crate::dice::Dice;
use crate::dispatchers::Kind;
use crate::events::{self, Mood, STREAMS, Stamp, Stamped, Tick};
use crate::ledger::Counts;
use crate::tally::REDELIVERIES;
use crate::witness::{Witness, keep};

const EVENTS: u64 = 2000;

/// How many calls for this event fail before one succeeds.
fn failures(number: u64) -> u8 {
    u8::from(number.is_multiple_of(10)) + u8::from(number.is_multiple_of(70))
}

pub fn round(kind: Kind, runtime: &Handle, dice: &mut Dice) -> Result<u64> {
    let (builder, _pump) = kind.builder(runtime);
    let bus = builder.capacity(dice.pick(&[8, 1024])).build()?;
    let calls: Arc<[AtomicU8]> = (0..EVENTS).map(|_| AtomicU8::new(0)).collect();
    let counted = calls.clone();
    keep(bus.subscribe::<Tick>(move |tick| {
        let number = tick.stamp().number;
        let earlier = counted[number as usize].fetch_add(1, Relaxed);
        ensure!(earlier >= failures(number), "not yet");
        Ok(())
    }));
    // A redelivery is for the subscriber that failed, so this one must see no repeat.
    let bystander = Witness::exact([0; STREAMS]);
    keep(bus.subscribe::<Tick>(move |tick| bystander.see(tick.stamp())));

    let redeliver = || {
        let letters = bus.dead_letters().drain();
        for letter in &letters {
            while let Err(refusal) = letter.redeliver() {
                assert_eq!(refusal, RedeliverError::Full);
                thread::yield_now();
            }
            REDELIVERIES.add();
        }
        letters.len()
    };
    thread::scope(|scope| {
        let publisher = scope.spawn(|| {
            for number in 0..EVENTS {
                let (stream, mood) = (0, Mood::Plain);
                bus.publish(Tick::from(Stamp {
                    stream,
                    number,
                    mood,
                }))
                .expect("a publish");
            }
        });
        while !publisher.is_finished() {
            redeliver();
            thread::yield_now();
        }
    });
    bus.flush(PATIENCE)?;
    while redeliver() > 0 {
        bus.flush(PATIENCE)?;
    }
    bus.shutdown(PATIENCE)?;

    for (number, calls) in (0..).zip(&*calls) {
        assert_eq!(
            calls.load(Relaxed),
            failures(number) + 1,
            "the calls for {number}"
        );
    }
    let counts = Counts {
        published: EVENTS,
        delivered: 2 * EVENTS,
        failed: (0..EVENTS).map(|number| u64::from(failures(number))).sum(),
        ..Counts::default()
    };
    counts.assert_matches(bus.stats());
    events::assert_none_alive(events::BUS_KINDS);
    Ok(counts.delivered)
}
