//! A bus with its steady subscribers, and a round of work on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use futures_lite::future::block_on;
use tokio::runtime::Handle;
use typebus::{EventBus, PublishError, PublishErrorKind, Publisher};

use crate::alarm::PATIENCE;
use crate::dice::Dice;
use crate::dispatchers::{Kind, Pump};
use crate::events::{
    self, ECHOES, Echo, Mood, STRAYS, STREAMS, Stamp, Stamped, Stray, TICKS, Tick,
};
use crate::ledger::{Counts, Ledger, singly};
use crate::tally::{CASCADES, FLUSHES, SHUTDOWNS};
use crate::visitor::{Host, Visitor};
use crate::witness::{Moody, Order, Witness, keep};

pub struct BusRig {
    bus: EventBus,
    /// It is dropped after the bus, whose shutdown needs it.
    _pump: Option<Pump>,
    kind: Kind,
    runtime: Handle,
    shared: Arc<Shared>,
    /// The subscribers that must get every tick.
    steady: Vec<Arc<Witness>>,
    echoes: Arc<Witness>,
    moody: Arc<Moody>,
    /// What a filter is shown, and what it lets through.
    filtered: [Arc<Witness>; 2],
    /// The deliveries to visitors that have left.
    visitors: Counts,
    letters_drained: u64,
    delivered: u64,
}

/// What handlers and hooks reach.
#[derive(Default)]
struct Shared {
    ledger: Ledger,
    /// Whether this round may have a `reject` queue.
    may_reject: AtomicBool,
    errors: AtomicU64,
    /// Two subscribers' hashes of the order in which the streams were interleaved.
    digests: [AtomicU64; 2],
}

impl BusRig {
    pub fn new(kind: Kind, capacity: usize, runtime: &Handle) -> Result<Self> {
        let (shared, (builder, pump)) = (Arc::<Shared>::default(), kind.builder(runtime));
        let hook = shared.clone();
        let builder = builder.on_error(move |_| _ = hook.errors.fetch_add(1, Relaxed));
        let builder = builder.dead_letter_limit(2).dead_event_limit(2);
        let builder = builder.shutdown_timeout(PATIENCE);
        let witness = || Witness::exact([0; STREAMS]);
        let rig = Self {
            bus: builder.capacity(capacity).build()?,
            _pump: pump,
            kind,
            runtime: runtime.clone(),
            shared,
            steady: (0..kind.fan_out()).map(|_| witness()).collect(),
            echoes: witness(),
            moody: Moody::new([0; STREAMS]),
            filtered: [witness(), Witness::late(Order::Ascending)],
            visitors: Counts::default(),
            letters_drained: 0,
            delivered: 0,
        };
        rig.subscribe()?;
        Ok(rig)
    }

    fn subscribe(&self) -> Result<()> {
        let bus = &self.bus;
        for (index, witness) in self.steady.iter().cloned().enumerate() {
            let (shared, echoes) = (self.shared.clone(), bus.publisher());
            let handler = move |tick: &Tick| {
                witness.see(tick.stamp());
                if let Some(digest) = shared.digests.get(index) {
                    let mixed = digest.load(Relaxed).wrapping_mul(31);
                    digest.store(mixed.wrapping_add(tick.stamp().stream as u64), Relaxed);
                } else if index == shared.digests.len() {
                    shared.echo(tick.stamp(), &echoes);
                }
            };
            keep(bus.subscribe(handler));
        }
        let (witness, shared, echoes) = (self.echoes.clone(), self.shared.clone(), bus.publisher());
        let handler = move |echo: &Echo| {
            witness.see(echo.stamp());
            shared.echo(echo.stamp(), &echoes);
        };
        keep(bus.subscribe(handler));

        let (moody, backoff) = (self.moody.clone(), Duration::from_micros(100));
        let on = bus.on::<Tick>().attempts(2).backoff(backoff);
        keep(on.subscribe(move |tick| moody.handle(tick.stamp()))?);

        let [shown, kept] = self.filtered.clone();
        let on = bus.on::<Tick>().filter(move |tick| {
            shown.see(tick.stamp());
            tick.stamp().number % 2 == 1
        });
        keep(on.subscribe(move |tick| kept.see(tick.stamp()))?);
        Ok(())
    }

    /// Some rounds have no visitors, which leaves a ring on its lock-free path.
    pub fn round(&mut self, dice: &mut Dice, shut_down: bool) -> Result<u64> {
        let (bus, shared, ledger) = (&self.bus, &*self.shared, &self.shared.ledger);
        let host = Host {
            bus,
            ledger,
            runtime: &self.runtime,
            may_reject: dice.one_in(6),
        };
        shared.may_reject.store(host.may_reject, Relaxed);
        let guests = (0..dice.below(3)).map(|_| host.admit(dice));
        let guests: Vec<Visitor> = guests.collect::<Result<_>>()?;
        for _ in 0..dice.below(5) {
            ledger.offer(STRAYS, |stray: Stray| shared.accepted(bus.publish(stray)));
        }

        let (publisher, churn) = (bus.publisher(), !dice.one_in(3));
        let (mut passing, mut bills) = (None::<Visitor>, Vec::new());
        let publish = |dice: &mut Dice, burst: &mut Vec<Tick>| {
            let (offered, brief) = (burst.len(), Duration::from_micros(200));
            match dice.below(6) {
                0 => singly(burst, |tick| shared.accepted(bus.publish(tick))),
                1 => singly(burst, |tick| shared.accepted(publisher.publish(tick))),
                2 => singly(burst, |tick| {
                    shared.accepted(block_on(bus.publish_async(tick)))
                }),
                3 => singly(burst, |tick| had_room(bus.try_publish(tick))),
                4 => singly(burst, |tick| had_room(bus.publish_timeout(tick, brief))),
                _ => {
                    let all = shared.accepted(publisher.publish_batch(burst));
                    assert_eq!(all, burst.is_empty(), "a batch leaves what is refused");
                    offered - burst.len()
                }
            }
        };
        ledger.traffic(dice, self.kind.is_keyed(), publish, |dice| {
            if dice.one_in(8) {
                let marks = ledger.marks();
                bus.flush(PATIENCE).expect("a flush under traffic");
                FLUSHES.add();
                (self.steady.iter()).for_each(|witness| witness.assert_reached(&marks, TICKS));
            } else if let Some(visitor) = passing.take() {
                bills.push(visitor.leave(ledger, false, dice));
            } else if churn {
                passing = Some(host.admit(dice).expect("a subscription"));
            }
        });
        bills.extend(passing.map(|visitor| visitor.leave(ledger, false, dice)));

        if shut_down {
            bus.shutdown(PATIENCE)?;
            SHUTDOWNS.add();
        } else {
            bus.flush(PATIENCE)?;
            FLUSHES.add();
        }
        bills.extend(
            guests
                .into_iter()
                .map(|guest| guest.leave(ledger, true, dice)),
        );
        bills.into_iter().for_each(|bill| bill(&mut self.visitors));
        Ok(self.audit())
    }

    /// Returns the deliveries since the last audit.
    fn audit(&mut self) -> u64 {
        let (ledger, [shown, kept]) = (&self.shared.ledger, &self.filtered);
        let marks = ledger.marks();
        for witness in self.steady.iter().chain([&self.moody.witness, shown]) {
            assert_eq!(witness.marks()[TICKS], marks[TICKS], "every tick, once");
        }
        assert_eq!(self.echoes.marks()[ECHOES], marks[ECHOES], "every echo");
        let odd: u64 = marks[TICKS].iter().map(|ticks| ticks / 2).sum();
        assert_eq!(kept.seen(), odd, "what the filter kept");
        if self.kind.is_total() {
            let [one, other] = self.shared.digests.each_ref().map(|d| d.load(Relaxed));
            assert_eq!(one, other, "two subscribers got different orders");
        }

        let mut counts = Counts {
            published: ledger.total(0..STREAMS),
            dead_events: marks[STRAYS],
            skipped: shown.seen() - kept.seen(),
            ..self.visitors
        };
        let handlers = self.steady.iter().chain([&self.echoes, kept]);
        counts.delivered += handlers.map(|witness| witness.seen()).sum::<u64>();
        self.moody.count(&mut counts);
        counts.assert_matches(self.bus.stats());

        self.letters_drained += self.bus.dead_letters().drain().len() as u64;
        let letters = self.letters_drained + self.bus.dead_letters().evicted();
        assert_eq!(letters, counts.failed, "dead letters");
        assert_eq!(self.shared.errors.load(Relaxed), letters, "on_error");
        self.bus.dead_events().drain();
        events::assert_none_alive(events::BUS_KINDS);
        counts.delivered - std::mem::replace(&mut self.delivered, counts.delivered)
    }
}

impl Shared {
    fn echo(&self, cause: Stamp, echoes: &Publisher<Echo>) {
        let stream = cause.stream + TICKS.end;
        if cause.mood == Mood::Cascade && ECHOES.contains(&stream) {
            (self.ledger).offer(stream, |echo| self.accepted(echoes.publish(echo)));
            CASCADES.add();
        }
    }

    /// For a publish that waits for room, which only a `reject` queue may refuse.
    fn accepted<E>(&self, result: Result<(), PublishError<E>>) -> bool {
        assert!(
            result.is_ok() || self.may_reject.load(Relaxed),
            "{result:?}"
        );
        had_room(result)
    }
}

fn had_room<E>(result: Result<(), PublishError<E>>) -> bool {
    match result.map_err(|error| error.kind()) {
        Ok(()) => true,
        Err(PublishErrorKind::Full | PublishErrorKind::Timeout) => false,
        Err(kind) => panic!("a publish failed as {kind:?}"),
    }
}
