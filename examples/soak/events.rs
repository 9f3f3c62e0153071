//! What is published. Each event has a number in a stream, which has one key and one publisher.

use std::any::TypeId;
use std::ops::Range;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use typebus::{Event, Key, Supertypes};

/// The streams of the publishing threads.
pub const TICKS: Range<usize> = 0..8;
/// The streams of handlers. An event's echo is `TICKS.end` streams further on.
pub const ECHOES: Range<usize> = TICKS.end..3 * TICKS.end;
pub const STRAYS: usize = ECHOES.end;
pub const STREAMS: usize = STRAYS + 1;

pub type Tick = Note<0>;
pub type Echo = Note<1>;
/// It has no subscriber, so it is a dead event.
pub type Stray = Note<2>;
/// The event of topics.
pub type Entry = Note<3>;

pub const BUS_KINDS: Range<usize> = 0..3;
pub const ALL_KINDS: Range<usize> = 0..4;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stamp {
    pub stream: usize,
    pub number: u64,
    pub mood: Mood,
}

/// What an event does to the handlers that heed it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mood {
    Plain,
    /// A handler publishes a follow-up.
    Cascade,
    Slow,
    /// The first attempt returns an error.
    Flaky,
    /// Every attempt panics.
    Poison,
}

#[derive(Serialize, Deserialize)]
pub struct Note<const KIND: usize>(Stamp, #[serde(skip)] Alive<KIND>);

impl<const KIND: usize> From<Stamp> for Note<KIND> {
    fn from(stamp: Stamp) -> Self {
        Self(stamp, Alive::default())
    }
}

impl<const KIND: usize> Event for Note<KIND> {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.0.stream.into())
    }

    fn supertypes(supertypes: &mut Supertypes<Self>) {
        if TypeId::of::<Self>() != TypeId::of::<Stray>() {
            supertypes.add::<dyn Stamped>(|note| note);
        }
    }
}

/// The supertype of ticks and echoes.
pub trait Stamped: Event {
    fn stamp(&self) -> Stamp;
}

impl<const KIND: usize> Stamped for Note<KIND> {
    fn stamp(&self) -> Stamp {
        self.0
    }
}

impl Stamped for dyn Event {
    fn stamp(&self) -> Stamp {
        (self.downcast_ref().map(Tick::stamp))
            .or_else(|| self.downcast_ref().map(Echo::stamp))
            .or_else(|| self.downcast_ref().map(Stray::stamp))
            .expect("a tap gets only what was published")
    }
}

static ALIVE: [AtomicI64; ALL_KINDS.end] = [const { AtomicI64::new(0) }; _];

/// Counts its event in `ALIVE`, so that one that is leaked or dropped twice shows.
struct Alive<const KIND: usize>(());

impl<const KIND: usize> Default for Alive<KIND> {
    fn default() -> Self {
        ALIVE[KIND].fetch_add(1, Relaxed);
        Self(())
    }
}

impl<const KIND: usize> Drop for Alive<KIND> {
    fn drop(&mut self) {
        ALIVE[KIND].fetch_sub(1, Relaxed);
    }
}

pub fn assert_none_alive(kinds: Range<usize>) {
    for kind in kinds {
        let alive = ALIVE[kind].load(Relaxed);
        assert_eq!(alive, 0, "events of kind {kind} are still alive");
    }
}
