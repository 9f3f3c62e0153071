//! The subscribers' side: checks the order of each event as it comes, and counts it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{panic, thread};

use anyhow::{Result, bail};
use crossbeam::utils::CachePadded;
use typebus::Subscription;

use crate::alarm::Deliberate;
use crate::events::{Mood, STREAMS, Stamp};
use crate::ledger::{Counts, Marks};
use crate::tally::{ERRORS, SLOW_CALLS, SUBSCRIPTIONS};

/// What a subscriber is promised within a stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Gapless,
    /// Under a drop policy or a filter.
    Ascending,
    /// Under `caller_runs`.
    Any,
}

/// The place of a witness that came in the middle of a stream, until its first event.
const UNKNOWN: u64 = u64::MAX;

pub struct Witness {
    order: Order,
    places: [CachePadded<Place>; STREAMS],
}

/// Calls for one stream never overlap, so it is loaded and stored. If they did, a count would be off.
#[derive(Default)]
struct Place {
    next: AtomicU64,
    seen: AtomicU64,
}

impl Witness {
    /// It must get every event from `marks` on.
    pub fn exact(marks: Marks) -> Arc<Self> {
        Self::new(Order::Gapless, marks)
    }

    /// It may start anywhere.
    pub fn late(order: Order) -> Arc<Self> {
        Self::new(order, [UNKNOWN; STREAMS])
    }

    fn new(order: Order, marks: Marks) -> Arc<Self> {
        let places = marks.map(|next| {
            CachePadded::new(Place {
                next: next.into(),
                seen: 0.into(),
            })
        });
        Arc::new(Self { order, places })
    }

    pub fn see(&self, stamp: Stamp) {
        let (Place { next, seen }, order) = (&*self.places[stamp.stream], self.order);
        if order == Order::Any {
            seen.fetch_add(1, Relaxed);
            return;
        }
        let due = next.load(Relaxed);
        assert!(
            stamp.number == due
                || due == UNKNOWN
                || (order == Order::Ascending && stamp.number > due),
            "out of order: got {stamp:?} where {due} was due, and the order is {order:?}"
        );
        next.store(stamp.number + 1, Relaxed);
        seen.store(seen.load(Relaxed) + 1, Relaxed);
    }

    pub fn seen(&self) -> u64 {
        self.places.iter().map(|at| at.seen.load(Relaxed)).sum()
    }

    pub fn marks(&self) -> Marks {
        self.places.each_ref().map(|at| at.next.load(Relaxed))
    }

    pub fn assert_reached(&self, marks: &Marks, streams: Range<usize>) {
        let (reached, due) = (&self.marks()[streams.clone()], &marks[streams]);
        let caught_up = reached.iter().zip(due).all(|(reached, due)| reached >= due);
        assert!(caught_up, "a subscriber is at {reached:?}, not {due:?}");
    }
}

/// Lets a subscription live as long as its bus or broker.
pub fn keep(subscription: Subscription) {
    SUBSCRIPTIONS.add();
    subscription.detach();
}

/// A handler that is slow, errs or panics as each event's mood says. It needs two attempts.
pub struct Moody {
    pub witness: Arc<Witness>,
    stumbled: AtomicU64,
    retried: AtomicU64,
    failed: AtomicU64,
}

impl Moody {
    pub fn new(marks: Marks) -> Arc<Self> {
        Arc::new(Self {
            witness: Witness::exact(marks),
            stumbled: 0.into(),
            retried: 0.into(),
            failed: 0.into(),
        })
    }

    pub fn handle(&self, stamp: Stamp) -> Result<()> {
        let stumbles = matches!(stamp.mood, Mood::Flaky | Mood::Poison);
        let is_retry = stumbles && self.witness.marks()[stamp.stream] == stamp.number + 1;
        if is_retry {
            self.retried.fetch_add(1, Relaxed);
        } else {
            self.witness.see(stamp);
            if stumbles {
                self.stumbled.fetch_add(1, Relaxed);
            }
        }
        match stamp.mood {
            Mood::Slow => {
                SLOW_CALLS.add();
                thread::sleep(Duration::from_micros(300));
            }
            Mood::Flaky if !is_retry => {
                ERRORS.add();
                bail!("flaky");
            }
            Mood::Poison => {
                self.failed.fetch_add(is_retry.into(), Relaxed);
                panic::panic_any(Deliberate);
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds what it has done. Its bus or broker is idle.
    pub fn count(&self, counts: &mut Counts) {
        let (retried, failed) = (self.retried.load(Relaxed), self.failed.load(Relaxed));
        assert_eq!(retried, self.stumbled.load(Relaxed), "one retry for each");
        counts.delivered += self.witness.seen() - failed;
        counts.failed += failed;
        counts.retried += retried;
    }
}
