use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;

use crate::event::Event;
use crate::runtime::sync::{Mutex, next_id};

/// The event of a dead letter, and the way back to its subscriber.
pub(crate) trait Undelivered: std::any::Any + Send + Sync {
    fn event(&self) -> &dyn Event;
    fn redeliver(&self) -> Result<(), RedeliverError>;
}

/// An event that one subscriber failed to handle, in every attempt. Clones are cheap.
///
/// ```
/// use typebus::EventBus;
///
/// let bus = EventBus::new();
/// let _mail = bus.on::<String>().name("mail").subscribe(|_| anyhow::bail!("no server"))?;
/// bus.publish("hello".to_owned())?;
/// for letter in bus.dead_letters().drain() {
///     assert_eq!((letter.subscriber(), &*letter.error().to_string()), ("mail", "no server"));
/// }
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct DeadLetter(Arc<Letter<dyn Undelivered>>);

struct Letter<U: ?Sized> {
    serial: u64,
    subscriber_id: u64,
    subscriber: Arc<str>,
    attempts: u32,
    error: Arc<anyhow::Error>,
    undelivered: U,
}

impl DeadLetter {
    pub(super) fn new(
        subscriber_id: u64,
        subscriber: Arc<str>,
        undelivered: impl Undelivered,
        error: Arc<anyhow::Error>,
        attempts: u32,
    ) -> Self {
        Self(Arc::new(Letter {
            serial: next_id(),
            subscriber_id,
            subscriber,
            attempts,
            error,
            undelivered,
        }))
    }

    pub(crate) fn undelivered(&self) -> &dyn Undelivered {
        &self.0.undelivered
    }

    /// The event that could not be handled.
    pub fn event(&self) -> &dyn Event {
        self.0.undelivered.event()
    }

    /// The event as an `E`, if that is its type.
    pub fn downcast_ref<E: Event>(&self) -> Option<&E> {
        self.event().downcast_ref()
    }

    /// The name of the subscriber that failed.
    pub fn subscriber(&self) -> &str {
        &self.0.subscriber
    }

    /// How many times the handler was tried.
    pub fn attempts(&self) -> u32 {
        self.0.attempts
    }

    /// The last attempt's error. A panic's reads `panicked: ` and its message.
    pub fn error(&self) -> &anyhow::Error {
        &self.0.error
    }

    /// Gives the event to the same subscriber again, and to no other, with a fresh set of attempts.
    ///
    /// It never waits for room, and it does not take this letter out of any queue: `drain` first.
    ///
    /// # Errors
    /// If the subscription has ended or its queue is full. The letter can be tried again.
    pub fn redeliver(&self) -> Result<(), RedeliverError> {
        self.0.undelivered.redeliver()
    }
}

impl fmt::Debug for DeadLetter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetter")
            .field("event", &self.event())
            .field("subscriber", &self.subscriber())
            .field("attempts", &self.attempts())
            .field("error", &format!("{:#}", self.error()))
            .finish()
    }
}

/// Why a dead letter could not be redelivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RedeliverError {
    /// The subscription has ended, or shutdown has begun.
    Closed,
    /// The subscriber has as many events waiting as it may.
    Full,
    /// The letter holds a record that did not decode, or a failure of a topic's store.
    NotAnEvent,
}

impl fmt::Display for RedeliverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("the subscription has ended"),
            Self::Full => f.write_str("the subscriber's queue is full"),
            Self::NotAnEvent => {
                f.write_str("the dead letter holds no event that its handler could take")
            }
        }
    }
}

impl std::error::Error for RedeliverError {}

/// The newest dead letters of each subscriber. Those that end before shutdown share one allowance.
pub struct DeadLetterQueue {
    limit: usize,
    state: Mutex<Letters>,
}

#[derive(Default)]
struct Letters {
    by_subscriber: HashMap<u64, VecDeque<DeadLetter>>,
    evicted: u64,
    has_stopped_pooling: bool,
}

/// The key of ended subscriptions, which is no subscriber's id.
const ENDED: u64 = 0;

impl DeadLetterQueue {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            state: Mutex::default(),
        }
    }

    /// How many letters are kept.
    pub fn len(&self) -> usize {
        self.state
            .lock()
            .by_subscriber
            .values()
            .map(VecDeque::len)
            .sum()
    }

    /// Whether no letter is kept.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Takes every letter, oldest first.
    pub fn drain(&self) -> Vec<DeadLetter> {
        let taken = std::mem::take(&mut self.state.lock().by_subscriber);
        let mut letters: Vec<_> = taken.into_values().flatten().collect();
        letters.sort_unstable_by_key(|letter| letter.0.serial);
        letters
    }

    /// How many letters have been let go to stay within the limit.
    pub fn evicted(&self) -> u64 {
        self.state.lock().evicted
    }

    pub(super) fn of(&self, subscriber: u64) -> Vec<DeadLetter> {
        let state = self.state.lock();
        let kept = [ENDED, subscriber]
            .into_iter()
            .filter_map(|key| state.by_subscriber.get(&key));
        kept.flatten()
            .filter(|letter| letter.0.subscriber_id == subscriber)
            .cloned()
            .collect()
    }

    /// Returns what was evicted, to be dropped outside the lock.
    pub(super) fn push(&self, letter: DeadLetter) -> Vec<DeadLetter> {
        self.state
            .lock()
            .keep(letter.0.subscriber_id, [letter], self.limit)
    }

    /// From now on an ended subscriber keeps its own allowance. That is bounded once nobody can
    /// subscribe, and a shutdown must not evict what its caller is about to read.
    pub(crate) fn stop_pooling(&self) {
        self.state.lock().has_stopped_pooling = true;
    }

    /// Moves an ended subscriber's letters to the shared allowance. Returns what was evicted.
    pub(super) fn retire(&self, subscriber: u64) -> Vec<DeadLetter> {
        let mut state = self.state.lock();
        if state.has_stopped_pooling {
            return Vec::new();
        }
        let own = state.by_subscriber.remove(&subscriber);
        own.map_or_else(Vec::new, |own| state.keep(ENDED, own, self.limit))
    }
}

impl Letters {
    fn keep(
        &mut self,
        key: u64,
        new: impl IntoIterator<Item = DeadLetter>,
        limit: usize,
    ) -> Vec<DeadLetter> {
        let kept = self.by_subscriber.entry(key).or_default();
        let mut evicted = Vec::new();
        for letter in new {
            kept.push_back(letter);
            if kept.len() > limit {
                evicted.extend(kept.pop_front());
            }
        }
        self.evicted += evicted.len() as u64;
        evicted
    }
}

impl fmt::Debug for DeadLetterQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetterQueue")
            .field("len", &self.len())
            .field("evicted", &self.evicted())
            .finish()
    }
}
