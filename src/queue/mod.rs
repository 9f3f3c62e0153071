//! The bus's queue, on which every dispatcher is built.
//!
#![doc = include_str!("README.md")]

mod admit;
mod after_unlock;
mod caller;
mod chunk;
mod epoch;
mod event_ref;
mod handler;
mod job;
mod list;
mod log;
mod operations;
mod pull;
mod recipients;
mod record;
mod room;
mod source;
#[cfg(all(test, not(shuttle)))]
mod tests;
mod writer;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use admit::{Destination, NotAdmitted, Reservation};
pub(crate) use after_unlock::AfterUnlock;
pub(crate) use caller::{Caller, Stopped};
#[cfg(all(test, shuttle))]
pub(crate) use chunk::IN_USE as CHUNKS_IN_USE;
pub(crate) use epoch::{Epoch, Epochs};
pub(crate) use event_ref::{EventRef, Storage};
pub(crate) use handler::{
    BatchFunction, ErasedHandler, Extras, Filter, Filtered, Function, HandlerOwner, Rank, cast,
    share, typed,
};
pub(crate) use job::{Item, Job};
use list::{List, ListReader};
use log::Log;
pub(crate) use log::Reader;
use operations::{Operations, discard_batch};
pub(crate) use pull::Pull;
pub(crate) use recipients::Recipients;
use room::{LastRead, Waiters};
pub(crate) use room::{NoRoom, RoomRequest, WaitMode};
pub(crate) use source::QueueSource;
pub(crate) use writer::{PairWriter, Writers};

use crate::dispatch::{Dispatcher, WaitStrategy};
use crate::runtime::sync::{BriefGuard, BriefLock, next_id};
use crate::runtime::wait::graph::Actor;
use crate::runtime::wait::graph::{Actors, CallLimit};
use crate::worker::{OrderKey, Shared, WorkerStatus};

/// What a publish does about a full queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// Waits for room. Nothing is lost.
    #[default]
    Block,
    /// Fails as `Full`, and hands the event back. No subscriber gets it.
    Reject,
    /// This queue does without the new event.
    DropNewest,
    /// This queue gives up its oldest event for the new one.
    DropOldest,
    /// The publisher calls the handler itself.
    ///
    /// This is the one policy that gives up order: the event overtakes the queue, and the handler may
    /// run on two threads at once. It applies to plain `Fn` handlers, and means `Block` for the others.
    CallerRuns,
}

impl Overflow {
    /// Whether every event either goes through the queue or is refused, so subscribers can share it.
    pub(crate) fn is_all_or_none(self) -> bool {
        matches!(self, Self::Block | Self::Reject)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Settings {
    pub(crate) capacity: usize,
    pub(crate) headroom: usize,
    pub(crate) overflow: Overflow,
    /// Whether the queue serves many subscriptions, so that each event names its recipients.
    pub(crate) is_shard: bool,
    /// Whether a new event replaces a waiting one of the same type and key.
    pub(crate) keeps_latest: bool,
    /// Whether a log keeps its large chunk while its reader sleeps. A type's responder sleeps after
    /// most requests, and would otherwise change chunks at every third.
    pub(crate) stays_large: bool,
    pub(crate) reading: Reading,
}

/// How a queue's events are taken out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reading {
    OneByOne,
    /// One by one, by workers that watch closely for the next.
    Ring(WaitStrategy),
    Batches,
    /// Several keys at a time.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    ByKey,
    Receiver,
}

impl Settings {
    pub(crate) fn needs_key(&self) -> bool {
        self.keeps_latest || self.reading == Reading::ByKey
    }

    /// Whether the queue is a `Log`, and not a `List`.
    pub(crate) fn is_log(&self) -> bool {
        let is_in_order = matches!(self.reading, Reading::OneByOne | Reading::Ring(_));
        is_in_order && !self.keeps_latest && self.overflow != Overflow::DropOldest
    }
}

/// The workers that empty a queue.
#[derive(Clone)]
pub(crate) struct Workers {
    pub(crate) dispatcher: Arc<dyn Dispatcher>,
    /// `None` if `flush` and `shutdown` do not wait for them, as for an inbox.
    pub(crate) epochs: Option<Arc<Epochs>>,
    /// Set if they are an inbox's.
    pub(crate) inbox_thread: Option<Actor>,
}

/// One queue, or shards of which an event's key chooses one. Their ids rise, and no other's lies between.
pub(crate) type Queues = Arc<[Arc<Queue>]>;

/// Which of `shards` has an event with this `View::shard_hash`.
#[inline(always)]
pub(crate) fn shard_for<T>(shards: &[T], hash: u32) -> &T {
    &shards[shard_index(shards.len(), hash)]
}

/// Less than `shards`, if that is not 0.
#[inline(always)]
fn shard_index(shards: usize, hash: u32) -> usize {
    (u64::from(hash).wrapping_mul(shards as u64) >> 32) as usize
}

pub(crate) struct Queue {
    /// Queues are locked in the order of their ids.
    pub(crate) id: u64,
    pub(crate) settings: Settings,
    /// `None` for a receiver.
    workers: Option<Box<Workers>>,
    shared: Arc<Shared>,
    state: BriefLock<State>,
    as_operations: fn(&Self) -> &dyn Operations,
}

struct State {
    store: Store,
    /// Publishers that wait for room, once there has been one.
    waiters: Option<Box<Waiters>>,
}

enum Store {
    Log(Box<Log>),
    List(List),
}

impl Queue {
    /// Call it under the registry's lock, so that no flush misses the queue.
    pub(crate) fn new(settings: Settings, workers: Option<Workers>, shared: &Arc<Shared>) -> Self {
        let epochs = workers.as_ref().and_then(|workers| workers.epochs.as_ref());
        let store = if settings.is_log() {
            // Enough for a full queue of small events, and for what a worker holds beside it.
            let ring_bytes = matches!(settings.reading, Reading::Ring(_))
                .then(|| (settings.capacity + source::MAX_BATCH) * 48);
            let epoch = epochs.map_or(0, |epochs| epochs.current_id());
            Store::Log(Box::new(Log::new(epoch, ring_bytes)))
        } else {
            let reader = match workers {
                Some(_) => ListReader::Worker(WorkerStatus::new()),
                None => ListReader::Receiver(LastRead::unread()),
            };
            Store::List(List::new(settings.needs_key(), reader))
        };
        Self {
            id: next_id(),
            settings,
            workers: workers.map(Box::new),
            shared: shared.clone(),
            state: BriefLock::new(State {
                store,
                waiters: None,
            }),
            as_operations: |queue| queue,
        }
    }

    #[inline(always)]
    pub(crate) fn ops(&self) -> &dyn Operations {
        (self.as_operations)(self)
    }

    /// Runs `action` under the lock, and what it leaves for afterwards.
    #[inline]
    fn locked<R>(&self, action: impl FnOnce(&mut State, &mut AfterUnlock) -> R) -> R {
        let mut after = AfterUnlock::default();
        let mut state: BriefGuard<'_, State> = self.state.lock();
        let result = action(&mut state, &mut after);
        drop(state);
        result
    }

    fn epochs(&self) -> Option<&Arc<Epochs>> {
        self.workers.as_ref()?.epochs.as_ref()
    }

    /// Whether `flush` and `shutdown` wait for its events.
    pub(crate) fn is_awaited(&self) -> bool {
        self.epochs().is_some()
    }

    /// Whether its workers may be unable to run while this thread blocks.
    pub(crate) fn needs_current_thread(&self) -> bool {
        let workers = self.workers.as_ref();
        !crate::runtime::sync::HAS_THREADS
            || workers.is_some_and(|workers| workers.dispatcher.needs_current_thread())
    }

    fn inbox_thread(&self) -> Option<Actor> {
        self.workers.as_ref()?.inbox_thread
    }

    /// Gives the queue a reader for `handler` or, on a shard, for the recipients that events name.
    /// A log returns that reader. A list has only one, which its other methods take as `None`.
    pub(crate) fn attach(&self, handler: Recipients) -> Option<Arc<Reader>> {
        match &mut self.state.lock().store {
            Store::Log(log) => Some(log.attach(handler, WorkerStatus::new())),
            Store::List(list) => {
                list.handler = handler;
                None
            }
        }
    }

    /// Its worker's limit on calls at a time, if it has `concurrency`.
    pub(crate) fn call_limit(&self) -> Option<CallLimit> {
        let is_concurrent = self.settings.reading == Reading::ByKey;
        let status = is_concurrent.then(|| self.statuses(None).pop())??;
        let (worker, calls) = (status.actor, status.max_calls.load(Relaxed));
        (calls > 0).then_some(CallLimit { worker, calls })
    }

    /// Who must act for an event with this key to be finished.
    pub(crate) fn actors(&self, key: Option<&OrderKey>) -> Actors {
        match &self.state.lock().store {
            Store::Log(log) => log.readers().map(|reader| reader.status.actor).collect(),
            Store::List(list) => match (&list.reader, key) {
                (ListReader::Worker(status), Some(key))
                    if self.settings.reading == Reading::ByKey =>
                {
                    Actors::from_elem(status.actor.for_key(key), 1)
                }
                (ListReader::Worker(status), _) => Actors::from_elem(status.actor, 1),
                (ListReader::Receiver(_), _) => Actors::new(),
            },
        }
    }
}
