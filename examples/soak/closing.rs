//! A shutdown comes while publishers are running, or waiting for room. What they were told is
//! accepted must arrive, with its follow-up, and nothing else may.

use std::thread;

use anyhow::Result;
use futures_lite::future::block_on;
use tokio::runtime::Handle;
use typebus::{EventBus, PublishErrorKind};

use crate::alarm::PATIENCE;
use crate::dice::Dice;
use crate::dispatchers::Kind;
use crate::events::{self, Echo, Mood, STREAMS, Stamp, Stamped, Tick};
use crate::ledger::Counts;
use crate::tally::SHUTDOWNS;
use crate::witness::{Witness, keep};

const PUBLISHERS: usize = 4;

pub fn round(kind: Kind, runtime: &Handle, dice: &mut Dice) -> Result<u64> {
    let (builder, _pump) = kind.builder(runtime);
    let bus = builder.capacity(dice.pick(&[1, 16, 1024])).build()?;
    let witnesses = [(); 2].map(|()| Witness::exact([0; STREAMS]));
    let ([ticks, echoes], follow_ups) = (witnesses.clone(), bus.publisher());
    keep(bus.subscribe::<Tick>(move |tick| {
        ticks.see(tick.stamp());
        follow_ups
            .publish(Echo::from(tick.stamp()))
            .expect("a follow-up");
    }));
    keep(bus.subscribe::<Echo>(move |echo| echoes.see(echo.stamp())));

    let (close_at, in_a_task) = (dice.below(1000) as u64, dice.one_in(2));
    let accepted = thread::scope(|scope| {
        let publishers: [_; PUBLISHERS] = std::array::from_fn(|stream| {
            let bus = &bus;
            scope.spawn(move || publish_until_closed(bus, stream))
        });
        while witnesses[0].seen() < close_at {
            thread::yield_now();
        }
        let closed = match in_a_task {
            true => block_on(bus.shutdown_async(PATIENCE)),
            false => bus.shutdown(PATIENCE),
        };
        closed.expect("a shutdown under traffic");
        publishers.map(|publisher| publisher.join().unwrap())
    });
    SHUTDOWNS.add();

    for witness in witnesses {
        assert_eq!(witness.marks()[..PUBLISHERS], accepted, "what was accepted");
    }
    let total = 2 * accepted.iter().sum::<u64>();
    let counts = Counts {
        published: total,
        delivered: total,
        ..Counts::default()
    };
    counts.assert_matches(bus.stats());
    events::assert_none_alive(events::BUS_KINDS);
    Ok(total)
}

/// Returns how many were accepted. Each stream has its own way to publish.
fn publish_until_closed(bus: &EventBus, stream: usize) -> u64 {
    let (mut number, mood) = (0, Mood::Plain);
    loop {
        let tick = Tick::from(Stamp {
            stream,
            number,
            mood,
        });
        let published = match stream {
            0 => bus.publish(tick),
            1 => block_on(bus.publish_async(tick)),
            2 => bus.publish_timeout(tick, PATIENCE),
            _ => bus.try_publish(tick),
        };
        match published.map_err(|error| error.kind()) {
            Ok(()) => number += 1,
            Err(PublishErrorKind::Closed) => return number,
            Err(PublishErrorKind::Full) if stream == 3 => thread::yield_now(),
            Err(kind) => panic!("a publish failed as {kind:?}"),
        }
    }
}
