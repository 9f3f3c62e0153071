//! Getting an event into all its queues in one step, or into none.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    AfterUnlock, EventRef, Item, Overflow, Queue, Recipients, RoomRequest, State, Store,
    end_unhandled,
};
use crate::event::{Kind, Unsent};
use crate::runtime::sync::BriefGuard;
use crate::worker::{Ending, OrderKey, ThreadState};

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

impl Queue {
    /// Whether `try_push` may be used for it.
    pub(crate) fn takes_bare_items(&self) -> bool {
        !(self.settings.is_shard || self.settings.needs_key())
    }

    /// The fast path for an event that is an item of this queue alone, and has no context. `store`
    /// gives it a place to live. It is handed back unless there is room that nobody waits for.
    #[inline]
    pub(crate) fn try_push<'e>(
        &self,
        event: Unsent<'e>,
        store: impl FnOnce(Unsent<'e>) -> EventRef,
        recipients: &Recipients,
        thread: &ThreadState,
    ) -> Option<Unsent<'e>> {
        self.locked(|state, after| {
            let (places, epoch) = (self.unreserved(state.waiters.as_deref()), thread.epoch());
            if state.store.is_closed() || !state.store.has_room(places) {
                return Some(event);
            }
            let mut item = Item::new(store(event), None, Recipients::None);
            match &mut state.store {
                Store::Log(log) => {
                    thread.count_publish(log.tail.readers());
                    log.push(item, epoch, self.epochs(), after);
                }
                Store::List(list) => {
                    thread.count_publish(recipients.len());
                    item.epoch = self.epochs().map(|epochs| list.hold(epoch, epochs));
                    list.push(item, None, after);
                }
            }
            None
        })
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
