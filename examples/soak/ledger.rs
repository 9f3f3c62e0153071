//! The publishers' side: the traffic, and the soak's own record of what was accepted.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use typebus::BusStats;

use crate::alarm;
use crate::dice::Dice;
use crate::events::{Mood, STREAMS, Stamp, TICKS};
use crate::tally::REFUSALS;

const PUBLISHERS: usize = 2;
/// An unoptimised build plays shorter rounds, so that a few seconds still hold several.
const BURSTS: usize = if cfg!(debug_assertions) { 16 } else { 64 };
const MAX_BURST: usize = 256;

/// The most events that can be accepted and not yet in the ledger.
pub const IN_FLIGHT: u64 = (PUBLISHERS * MAX_BURST + STREAMS) as u64;

/// For each stream, the number of its next event.
pub type Marks = [u64; STREAMS];

/// A refused event's number is used again, so the numbers of a stream have no gaps.
#[derive(Default)]
pub struct Ledger([AtomicU64; STREAMS]);

impl Ledger {
    pub fn marks(&self) -> Marks {
        self.0.each_ref().map(|next| next.load(SeqCst))
    }

    pub fn total(&self, streams: Range<usize>) -> u64 {
        self.marks()[streams].iter().sum()
    }

    /// Offers a stream's next event to `publish`, which says whether it was accepted.
    pub fn offer<E: From<Stamp>>(&self, stream: usize, publish: impl FnOnce(E) -> bool) {
        let stamp = Stamp {
            stream,
            number: self.0[stream].load(SeqCst),
            mood: Mood::Cascade,
        };
        self.0[stream].fetch_add(publish(stamp.into()).into(), SeqCst);
    }

    /// Runs a round's publishing threads, and calls `meanwhile` until they are done.
    ///
    /// `publish` says how many of a burst were accepted. Unless it is `keyed`, each thread has one
    /// stream, so that all of its order is checked.
    pub fn traffic<E: From<Stamp>>(
        &self,
        dice: &mut Dice,
        keyed: bool,
        publish: impl Fn(&mut Dice, &mut Vec<E>) -> usize + Sync,
        mut meanwhile: impl FnMut(&mut Dice),
    ) {
        let keys = if keyed { TICKS.end / PUBLISHERS } else { 1 };
        let run = |publisher: usize, mut dice: Dice| {
            let mut burst = Vec::new();
            for _ in 0..BURSTS {
                let stream = publisher * keys + dice.below(keys);
                let numbers = (self.0[stream].load(SeqCst)..).take(1 + dice.below(MAX_BURST));
                burst.extend(numbers.map(|number| {
                    E::from(Stamp {
                        stream,
                        number,
                        mood: mood(&mut dice),
                    })
                }));
                let (offered, accepted) = (burst.len(), publish(&mut dice, &mut burst));
                self.0[stream].fetch_add(accepted as u64, SeqCst);
                if accepted < offered {
                    REFUSALS.add();
                }
                burst.clear();
                alarm::progress();
            }
        };
        thread::scope(|scope| {
            let threads: [_; PUBLISHERS] = std::array::from_fn(|publisher| {
                let (run, dice) = (&run, dice.fork());
                scope.spawn(move || run(publisher, dice))
            });
            while !threads.iter().all(|thread| thread.is_finished()) {
                meanwhile(dice);
                thread::sleep(Duration::from_micros(dice.below(2000) as u64));
            }
        });
    }
}

fn mood(dice: &mut Dice) -> Mood {
    match dice.below(8192) {
        0 => Mood::Poison,
        1 => Mood::Flaky,
        2 => Mood::Slow,
        3..128 => Mood::Cascade,
        _ => Mood::Plain,
    }
}

/// Publishes one by one, up to the first refusal.
pub fn singly<E>(burst: &mut Vec<E>, publish: impl FnMut(E) -> bool) -> usize {
    burst.drain(..).map(publish).take_while(|ok| *ok).count()
}

/// What the soak has counted by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub published: u64,
    pub dead_events: u64,
    pub delivered: u64,
    pub failed: u64,
    pub dropped: u64,
    pub skipped: u64,
    pub retried: u64,
}

impl Counts {
    /// Checks the figures of an idle bus or broker.
    pub fn assert_matches(self, stats: BusStats) {
        let ended = stats.delivered + stats.failed + stats.dropped + stats.skipped;
        assert_eq!(stats.accepted, ended + stats.queued, "{stats:?}");
        assert_eq!(stats.queued, 0, "it is not idle: {stats:?}");
        let reported = Self {
            published: stats.published,
            dead_events: stats.dead_events,
            delivered: stats.delivered,
            failed: stats.failed,
            dropped: stats.dropped,
            skipped: stats.skipped,
            retried: stats.retried,
        };
        assert_eq!(reported, self, "the statistics, and the soak's own counts");
    }
}
