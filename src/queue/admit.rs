//! Getting an event into all its queues in one step, or into none.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{AfterUnlock, Item, Overflow, Queue, Recipients, RoomRequest, State, Store};
use crate::event::{Kind, Unsent};
use crate::runtime::sync::BriefGuard;
use crate::worker::{Count, OrderKey, ThreadState};

/// A queue that an event must enter, and whom it is for there.
pub(crate) struct Destination<'a> {
    pub(crate) queue: &'a Arc<Queue>,
    pub(crate) recipients: Cow<'a, Recipients>,
}

pub(crate) enum NotAdmitted<'a> {
    /// A queue has been closed since the subscribers were looked up.
    Stale,
    Full(&'a Arc<Queue>),
    /// For `push_extra`, which never waits.
    AtLimit,
}

/// What a queue will do with the event.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Admission {
    /// It has room, or an event to replace.
    Accept,
    /// It is full, and its policy says what to do.
    Overflow(Overflow),
}

/// An item that a queue has replaced, or dropped by its policy.
struct Displaced<'a> {
    item: Item,
    /// The queue's own recipients, for an item that names none.
    handlers: &'a Recipients,
    count: Count,
}

impl<'a> Displaced<'a> {
    /// Call it under the queue's lock, so that whoever finds the item gone also finds it counted.
    #[inline]
    fn counted(item: Item, handlers: &'a Recipients, count: Count) -> Self {
        item.recipients.count_addressed(false);
        let recipients = item.recipients.or(handlers);
        recipients.for_each(|handler| handler.subscriber.count(count, 1));
        Self {
            item,
            handlers,
            count,
        }
    }

    /// Tells whoever waits for the item, and drops it. That runs user code, so no lock may be held.
    #[inline]
    fn finish(self) {
        if let Some(tracker) = self.item.tracker() {
            let recipients = self.item.recipients.or(self.handlers);
            recipients.for_each(|handler| tracker.ended_as(handler.id(), self.count));
        }
    }
}

impl Queue {
    /// The fast path for an event that is an item of this queue and no other, which is not a shard.
    /// The event is handed back, unless it replaces another or there is room that nobody waits for.
    #[inline]
    pub(crate) fn try_push<'e>(
        &self,
        event: Unsent<'e>,
        to_item: impl FnOnce(Unsent<'e>) -> Item,
        recipients: &Recipients,
        thread: &ThreadState,
    ) -> Option<Unsent<'e>> {
        let needs_key = self.settings.needs_key();
        let key = needs_key.then(|| OrderKey::of(event.view()));
        let (mut state, epoch) = (self.state.lock(), thread.epoch());
        if state.store.is_closed() {
            return Some(event);
        }
        if let Some(waiting) = self.replaceable(&mut state.store, key.as_ref(), event.kind()) {
            thread.count_publish(recipients.len());
            let older = self.replace(waiting, to_item(event), epoch);
            let older = Displaced::counted(older, recipients, Count::Skipped);
            drop(state);
            thread.inside(|| older.finish());
            return None;
        }
        let places = self.unreserved(state.waiters.as_deref());
        if !state.store.has_room(places) {
            return Some(event);
        }
        thread.count_publish(self.deliveries(&state.store, recipients));
        let mut after = AfterUnlock::default();
        self.push(
            &mut state.store,
            to_item(event),
            key.as_ref(),
            epoch,
            &mut after,
        );
        drop(state);
        None
    }

    #[inline]
    fn deliveries(&self, store: &Store, recipients: &Recipients) -> usize {
        match store {
            Store::Log(log) if !self.settings.is_shard => log.tail.readers(),
            _ => recipients.len(),
        }
    }

    /// Adds an item from a thread that is in `epoch`, whatever the room.
    #[inline(always)]
    fn push(
        &self,
        store: &mut Store,
        mut item: Item,
        key: Option<&OrderKey>,
        epoch: u64,
        after: &mut AfterUnlock,
    ) {
        match store {
            Store::Log(log) => log.push(item, epoch, self.epochs(), after),
            Store::List(list) => {
                item.epoch = self.epochs().map(|epochs| list.hold(epoch, epochs));
                list.push(item, key, after);
            }
        }
    }

    /// The waiting item that a newer one of this key and type would replace.
    #[inline]
    fn replaceable<'s>(
        &self,
        store: &'s mut Store,
        key: Option<&OrderKey>,
        kind: &Kind,
    ) -> Option<&'s mut Item> {
        match store {
            Store::List(list) if self.settings.keeps_latest => list.last_of(key?, kind),
            _ => None,
        }
    }

    /// Puts `newer`, from a thread that is in `epoch`, in the place of `waiting`, which it returns.
    #[inline]
    fn replace(&self, waiting: &mut Item, mut newer: Item, epoch: u64) -> Item {
        // A flush that waited for the older event, or for this one's publisher, now waits for this one.
        newer.epoch.clone_from(&waiting.epoch);
        if let (Some(held), Some(epochs)) = (&mut newer.epoch, self.epochs())
            && epoch != 0
            && epoch < held.id
        {
            // The other hold leaves with the older item, since dropping it may wake a flush.
            let mut other = epochs.hold(epoch);
            if other.id < held.id {
                std::mem::swap(held, &mut other);
            }
            waiting.epoch = Some(other);
        }
        std::mem::replace(waiting, newer)
    }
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
    pub(super) fn reserve(
        &mut self,
        destinations: &'a [Destination<'a>],
        kind: &Kind,
        key: Option<&OrderKey>,
        request: &RoomRequest,
    ) -> Result<(), NotAdmitted<'a>> {
        let mut blocking = None;
        for destination in destinations {
            let queue = destination.queue;
            let mut state = queue.state.lock();
            if state.store.is_closed() {
                return Err(NotAdmitted::Stale);
            }
            let replaces = queue.replaceable(&mut state.store, key, kind).is_some();
            let admission = match queue.settings.overflow {
                _ if replaces || queue.admits(&mut state, request) => Admission::Accept,
                // There is no use in waiting for one queue while another refuses.
                Overflow::Reject => return Err(NotAdmitted::Full(queue)),
                Overflow::Block => {
                    blocking.get_or_insert(queue);
                    continue;
                }
                policy => Admission::Overflow(policy),
            };
            self.held.push((destination, state, admission));
        }
        blocking.map_or(Ok(()), |queue| Err(NotAdmitted::Full(queue)))
    }

    /// The handlers that the publisher must call itself, because their queues are full.
    #[inline]
    pub(crate) fn caller_runs(&self) -> impl Iterator<Item = &'a Recipients> {
        let is_due = |admission| admission == Admission::Overflow(Overflow::CallerRuns);
        let full = self.held.iter().filter(move |held| is_due(held.2));
        full.map(|held| &*held.0.recipients)
    }

    /// See `Operations::commit`.
    #[inline]
    pub(super) fn commit(&mut self, item: Item, key: Option<&OrderKey>, epoch: u64) -> usize {
        let (mut deliveries, after) = (0, &mut self.after);
        let (mut item, mut displaced) = (Some(item), Vec::new());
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
            deliveries += queue.deliveries(&state.store, recipients);
            if queue.settings.is_shard {
                copy.recipients = recipients.clone();
                recipients.count_addressed(true);
            }
            let (store, kind) = (&mut state.store, copy.event.view().kind());
            let mut displace =
                |item, count| displaced.push(Displaced::counted(item, recipients, count));
            if *admission == Admission::Overflow(Overflow::DropNewest) {
                displace(copy, Count::Dropped);
            } else if let Some(waiting) = queue.replaceable(store, key, kind) {
                displace(queue.replace(waiting, copy, epoch), Count::Skipped);
            } else {
                if let (Store::List(list), Admission::Overflow(_)) = (&mut *store, *admission)
                    && let Some(oldest) = list.pop_oldest()
                {
                    displace(oldest, Count::Dropped);
                }
                queue.push(store, copy, key, epoch, after);
            }
        }
        let shared = self.held.first().map(|held| &held.0.queue.shared);
        self.held.clear();
        self.after = AfterUnlock::default();
        if let Some(shared) = shared.filter(|_| item.is_some() || !displaced.is_empty()) {
            shared.inside(|| {
                drop(item);
                displaced.into_iter().for_each(Displaced::finish);
            });
        }
        deliveries
    }
}
