//! Getting an event into all its queues in one step, or into none.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::log::Log;
use super::record::Header;
use super::{
    AfterUnlock, Item, Overflow, Queue, Queues, Recipients, RoomRequest, State, Store,
    end_unhandled, shard_for,
};
use crate::event::{Kind, Unsent};
use crate::runtime::sync::BriefGuard;
use crate::runtime::wait::wake;
use crate::worker::{Ending, OrderKey};

/// The short way for one event type into a log, or into one of several shards: the event is written
/// straight into the queue's memory. It serves only a publish that finds room and has no context.
pub(crate) struct Direct {
    shards: Box<[(Arc<Queue>, Arc<Header>)]>,
    /// On shards, how many get each event. Elsewhere it is 0, and each reader does.
    recipients: usize,
}

impl Direct {
    pub(crate) fn is_possible(queues: &Queues, kind: &Kind) -> bool {
        queues[0].settings.is_log() && Header::fits(kind)
    }

    /// The `second` queue of an event gets a pointer to the record in the first.
    pub(crate) fn new(
        queues: &Queues,
        recipients: &Recipients,
        kind: &'static Kind,
        is_second: bool,
    ) -> Self {
        let named = queues[0].settings.is_shard.then_some(recipients);
        let named = named.cloned().unwrap_or_default();
        let shard = |queue: &Arc<Queue>| match &mut queue.state.lock().store {
            Store::Log(log) => (
                queue.clone(),
                log.tail.header(kind, is_second, named.clone()),
            ),
            Store::List(_) => unreachable!("the caller has asked `is_possible`"),
        };
        Self {
            shards: queues.iter().map(shard).collect(),
            recipients: named.len(),
        }
    }

    /// Returns the deliveries made, or the event if it needs the general way.
    #[inline(always)]
    pub(crate) fn write<'e>(&self, event: Unsent<'e>, epoch: u64) -> Result<usize, Unsent<'e>> {
        let (queue, header) = match &*self.shards {
            [only] => only,
            shards => shard_for(shards, event.view().shard_hash()),
        };
        let mut state = queue.state.lock();
        let Some(log) = queue.ready_log(&mut state, header, epoch) else {
            return Err(event);
        };
        let deliveries = self.deliveries(log);
        log.tail.write_event(header, event, None);
        if log.count_written() {
            unlock_and_wake(state);
        }
        Ok(deliveries)
    }

    /// As `write`, for an event with two queues, as beside a tap. `self` comes first in the lock order.
    #[inline(always)]
    pub(crate) fn write_both<'e>(
        &self,
        second: &Self,
        event: Unsent<'e>,
        epoch: u64,
    ) -> Result<usize, Unsent<'e>> {
        let ((queue, header), (other_queue, pointer)) = match (&*self.shards, &*second.shards) {
            ([one], [other]) => (one, other),
            (one, other) => {
                let hash = event.view().shard_hash();
                (shard_for(one, hash), shard_for(other, hash))
            }
        };
        let (mut state, mut other_state) = (queue.state.lock(), other_queue.state.lock());
        let Some(log) = queue.ready_log(&mut state, header, epoch) else {
            return Err(event);
        };
        let Some(other) = other_queue.ready_log(&mut other_state, pointer, epoch) else {
            return Err(event);
        };
        let deliveries = self.deliveries(log) + second.deliveries(other);
        log.tail
            .write_event(header, event, Some((&mut other.tail, pointer)));
        if log.count_written() | other.count_written() {
            unlock_both_and_wake([state, other_state]);
        }
        Ok(deliveries)
    }

    #[inline(always)]
    fn deliveries(&self, log: &Log) -> usize {
        // A shard has one reader, and at least one recipient.
        self.recipients.max(log.tail.readers())
    }
}

#[cold]
fn unlock_and_wake(mut state: BriefGuard<'_, State>) {
    let waker = state.store.wake_one();
    drop(state);
    waker.into_iter().for_each(wake);
}

#[cold]
fn unlock_both_and_wake(mut states: [BriefGuard<'_, State>; 2]) {
    let wakers = states.each_mut().map(|state| state.store.wake_one());
    drop(states);
    wakers.into_iter().flatten().for_each(wake);
}

impl Store {
    fn wake_one(&mut self) -> Option<std::task::Waker> {
        match self {
            Self::Log(log) => log.wake_one(),
            Self::List(_) => None,
        }
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        for (queue, header) in self.shards.iter().filter(|_| self.recipients > 0) {
            let Store::Log(log) = &mut queue.state.lock().store else {
                continue;
            };
            // Under the reader's lock it either has counted its last record or will see the request.
            let reader = log.readers().next().cloned();
            let mut reader_state = reader.as_ref().map(|reader| reader.state.lock());
            if let (true, Some(state)) = (log.tail.retire(header), &mut reader_state) {
                state.needs_review = true;
            }
        }
    }
}

impl Queue {
    #[inline(always)]
    fn ready_log<'a>(
        &self,
        state: &'a mut State,
        header: &Header,
        epoch: u64,
    ) -> Option<&'a mut Log> {
        let State {
            store: Store::Log(log),
            waiters,
        } = state
        else {
            return None;
        };
        let log = &mut **log;
        if !log.is_ready(header.stride(), epoch) {
            let places = self.unreserved(waiters.as_deref());
            if !log.prepare(places, header.stride(), epoch) {
                return None;
            }
        }
        Some(log)
    }
}

/// A queue that an event must enter, and whom it is for there.
pub(crate) struct Destination<'a> {
    pub(crate) queue: &'a Arc<Queue>,
    pub(crate) recipients: Cow<'a, Recipients>,
}

pub(crate) enum Refusal<'a> {
    /// A queue has been closed since the subscribers were looked up.
    Stale,
    Full(&'a Arc<Queue>),
    /// For `push_extra`, which never waits.
    AtLimit,
}

/// What a queue will do with the event.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Admission {
    Add,
    Replace,
    /// It is full, and its policy says what to do.
    Overflow(Overflow),
}

/// Every queue of one publish, locked, each with a place for the event or a policy for doing without.
#[derive(Default)]
pub(crate) struct Reservation<'a> {
    held: SmallVec<[(&'a Destination<'a>, BriefGuard<'a, State>, Admission); 2]>,
    /// Declared after the locks, so that it is dropped after them.
    after: AfterUnlock,
}

impl<'a> Reservation<'a> {
    /// `destinations` come in the order of their queues' ids, which is the lock order.
    #[inline]
    pub(crate) fn lock(
        &mut self,
        destinations: &'a [Destination<'a>],
        kind: &Kind,
        key: Option<&OrderKey>,
        request: &RoomRequest,
    ) -> Result<(), Refusal<'a>> {
        let mut blocking = None;
        for destination in destinations {
            let queue = destination.queue;
            let mut state = queue.state.lock();
            if state.store.is_closed() {
                return Err(Refusal::Stale);
            }
            let replaces = match &mut state.store {
                Store::List(list) if queue.settings.keeps_latest => {
                    list.replaceable(key, kind).is_some()
                }
                _ => false,
            };
            let admission = match queue.settings.overflow {
                _ if replaces => Admission::Replace,
                _ if queue.admits(&mut state, request) => Admission::Add,
                // There is no use in waiting for one queue while another refuses.
                Overflow::Reject => return Err(Refusal::Full(queue)),
                Overflow::Block => {
                    blocking.get_or_insert(queue);
                    continue;
                }
                policy => Admission::Overflow(policy),
            };
            self.held.push((destination, state, admission));
        }
        blocking.map_or(Ok(()), |queue| Err(Refusal::Full(queue)))
    }

    /// The handlers that the publisher must call itself, because their queues are full.
    #[inline]
    pub(crate) fn caller_runs(&self) -> impl Iterator<Item = &'a Recipients> {
        let is_due = |admission| admission == Admission::Overflow(Overflow::CallerRuns);
        let full = self.held.iter().filter(move |held| is_due(held.2));
        full.map(|held| &*held.0.recipients)
    }

    /// Queues the item everywhere, for a thread in `epoch`, and unlocks. Returns the deliveries
    /// made, dropped ones included.
    #[inline]
    pub(crate) fn commit(&mut self, item: Item, key: Option<&OrderKey>, epoch: u64) -> usize {
        let (mut deliveries, after) = (0, &mut self.after);
        let (mut item, mut lost) = (Some(item), Vec::new());
        let last = self.held.len().wrapping_sub(1);
        for (index, (destination, state, admission)) in self.held.iter_mut().enumerate() {
            let (queue, recipients) = (destination.queue, &*destination.recipients);
            if *admission == Admission::Overflow(Overflow::CallerRuns) {
                continue;
            }
            let copy = if index == last {
                item.take()
            } else {
                item.clone()
            };
            let mut copy = copy.expect("only the last queue takes it");
            deliveries += match &state.store {
                Store::Log(log) if !queue.settings.is_shard => log.tail.readers(),
                _ => recipients.len(),
            };
            if queue.settings.is_shard {
                copy.recipients = recipients.clone();
                recipients.count_addressed(true);
            }
            match (&mut state.store, *admission) {
                (_, Admission::Overflow(Overflow::DropNewest)) => {
                    lost.push((copy, recipients, Ending::Evicted));
                }
                (Store::Log(log), _) => log.push(copy, epoch, queue.epochs(), after),
                (Store::List(list), admission) => {
                    copy.epoch = queue.epochs().map(|epochs| list.hold(epoch, epochs));
                    let kind = copy.event.view().kind();
                    if admission == Admission::Replace
                        && let Some(waiting) = list.replaceable(key, kind)
                    {
                        // A flush that waited for the older event now waits for this one.
                        let id = |item: &Item| item.epoch.as_ref().map(|epoch| epoch.id);
                        if id(waiting) < id(&copy) {
                            std::mem::swap(&mut waiting.epoch, &mut copy.epoch);
                        }
                        lost.push((
                            std::mem::replace(waiting, copy),
                            recipients,
                            Ending::Skipped,
                        ));
                        continue;
                    }
                    if admission != Admission::Add {
                        let oldest = list.pop_oldest();
                        lost.extend(oldest.map(|item| (item, recipients, Ending::Evicted)));
                    }
                    list.push(copy, key, after);
                }
            }
        }
        let shared = self.held.first().map(|held| &held.0.queue.shared);
        self.held.clear();
        self.after = AfterUnlock::default();
        if let Some(shared) = shared.filter(|_| item.is_some() || !lost.is_empty()) {
            shared.inside(|| {
                drop(item);
                for (item, recipients, ending) in lost {
                    end_unhandled(item, recipients, &ending);
                }
            });
        }
        deliveries
    }
}
