//! Subscribers that come and go, in every shape and by every exit.

use std::ops::Range;
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use tokio::runtime::Handle;
use typebus::dispatch::{PerHandler, Tokio};
use typebus::{Event, EventBus, Overflow, Subscription, Topic};

use crate::alarm::PATIENCE;
use crate::dice::Dice;
use crate::events::{ECHOES, Entry, STREAMS, Stamped, TICKS, Tick};
use crate::ledger::{Counts, IN_FLIGHT, Ledger};
use crate::tally::SUBSCRIPTIONS;
use crate::witness::{Order, Witness};

pub struct Visitor {
    witness: Arc<Witness>,
    lossless: bool,
    hears: Range<usize>,
    /// The ledger's total of what it hears, just before and just after it came.
    came_at: Range<u64>,
    tie: Tie,
}

enum Tie {
    Handler(Subscription),
    /// Cancels it, waits for its thread, and returns how many events it dropped.
    Receiver(Box<dyn FnOnce() -> u64>),
}

/// Checks a visitor that has left, and adds its deliveries. The bus or broker is idle by then.
pub type Bill = Box<dyn FnOnce(&mut Counts)>;

/// A bus, and what its visitors may do to it.
pub struct Host<'a> {
    pub bus: &'a EventBus,
    pub ledger: &'a Ledger,
    pub runtime: &'a Handle,
    pub may_reject: bool,
}

impl Host<'_> {
    pub fn admit(&self, dice: &mut Dice) -> Result<Visitor> {
        match dice.below(4) {
            0 => self.admit_to::<dyn Event>(0..STREAMS, dice),
            1 => self.admit_to::<dyn Stamped>(0..ECHOES.end, dice),
            _ => self.admit_to::<Tick>(TICKS, dice),
        }
    }

    fn admit_to<E: Stamped + ?Sized>(
        &self,
        hears: Range<usize>,
        dice: &mut Dice,
    ) -> Result<Visitor> {
        let (overflow, order) = match dice.below(8) {
            0 => (Some(Overflow::DropNewest), Order::Ascending),
            1 => (Some(Overflow::DropOldest), Order::Ascending),
            2 => (Some(Overflow::CallerRuns), Order::Any),
            3 => (Some(Overflow::Block), Order::Gapless),
            4 | 5 if self.may_reject => (Some(Overflow::Reject), Order::Gapless),
            _ => (None, Order::Gapless),
        };
        let mut on = self.bus.on::<E>();
        if let Some(overflow) = overflow {
            on = on.overflow(overflow).capacity(dice.pick(&[64, 500]));
        }
        let (witness, before) = (Witness::late(order), self.ledger.total(hears.clone()));
        let eyes = witness.clone();
        let tie = match dice.below(6) {
            0 => {
                let receiver = Arc::new(on.receiver()?);
                let events = receiver.clone();
                let reading = thread::spawn(move || {
                    while let Ok(event) = events.recv() {
                        eyes.see(event.stamp());
                    }
                });
                Tie::Receiver(Box::new(move || {
                    receiver.cancel();
                    reading.join().unwrap();
                    receiver.stats().dropped
                }))
            }
            1 => {
                let on = on.dispatcher(Tokio::new(self.runtime.clone()));
                let on = on.concurrency(dice.pick(&[1, 3]));
                Tie::Handler(on.subscribe_async(move |event: Arc<E>| {
                    let eyes = eyes.clone();
                    async move {
                        if event.stamp().number.is_multiple_of(64) {
                            tokio::task::yield_now().await;
                        }
                        eyes.see(event.stamp());
                    }
                })?)
            }
            2 => Tie::Handler(on.subscribe_mut(move |event: &E| eyes.see(event.stamp()))?),
            shape => {
                if shape == 3 {
                    on = on.dispatcher(PerHandler);
                }
                Tie::Handler(on.subscribe(move |event: &E| eyes.see(event.stamp()))?)
            }
        };
        SUBSCRIPTIONS.add();
        Ok(Visitor {
            witness,
            lossless: order != Order::Ascending,
            came_at: before..self.ledger.total(hears.clone()),
            hears,
            tie,
        })
    }
}

impl Visitor {
    pub fn of_topic(topic: &Topic<Entry>, ledger: &Ledger) -> Result<Self> {
        let (witness, before) = (Witness::late(Order::Gapless), ledger.total(TICKS));
        let eyes = witness.clone();
        let tie = Tie::Handler(topic.subscribe(move |record| eyes.see(record.stamp()))?);
        SUBSCRIPTIONS.add();
        Ok(Self {
            witness,
            lossless: true,
            hears: TICKS,
            came_at: before..ledger.total(TICKS),
            tie,
        })
    }

    /// If it came and leaves while all is `quiet`, what it was owed is known exactly.
    pub fn leave(self, ledger: &Ledger, quiet: bool, dice: &mut Dice) -> Bill {
        let least = ledger.total(self.hears.clone()) - self.came_at.end;
        let (witness, mut lossless) = (self.witness, self.lossless);
        let (mut kept, mut dropped) = (None, 0);
        match (self.tie, dice.below(4)) {
            (Tie::Receiver(finish), _) => dropped = finish(),
            (Tie::Handler(subscription), 0) if lossless => drop(subscription),
            (Tie::Handler(subscription), exit) => {
                match exit {
                    1 => subscription.join(PATIENCE).expect("a join"),
                    2 => subscription.abort(),
                    _ => subscription.cancel(),
                }
                lossless &= exit != 2;
                kept = Some(subscription);
            }
        }
        let most = ledger.total(self.hears) - self.came_at.start;
        let doubt = if quiet { 0 } else { IN_FLIGHT };
        let owed = least.saturating_sub(doubt)..=most + doubt;
        Box::new(move |counts| {
            if let Some(subscription) = kept {
                subscription.join(PATIENCE).expect("a join");
                assert_eq!(Arc::strong_count(&witness), 1, "a joined handler lives");
                dropped = subscription.stats().dropped;
            }
            let seen = witness.seen();
            assert!(
                owed.contains(&(seen + dropped)) && !(lossless && dropped > 0),
                "a visitor was owed {owed:?}, saw {seen} and dropped {dropped}"
            );
            counts.delivered += seen;
            counts.dropped += dropped;
        })
    }
}
