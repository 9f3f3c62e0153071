//! The fast path into a queue: the event is written straight into a log's memory.
//!
//! It serves only a publish that finds room and has no context. The writer is the one user of
//! `Tail::write_event`, and settles beforehand what that needs, so that a publish checks it once.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use super::log::Log;
use super::record::{Header, POINTER_STRIDE, event_stride};
use super::room::Waiters;
use super::{EventRef, Queue, Queues, Recipients, State, Store, shard_index};
use crate::event::{Kind, Movable, Unsent};
use crate::runtime::cold_path;
use crate::runtime::sync::BriefGuard;
use crate::runtime::wait::wake;
use crate::worker::ThreadState;

/// Writes one event type into one log.
///
/// Invariant: `header` is from that log's tail, for `kind`, and is retired only when this is dropped.
/// It is a pointer's only in the second writer of a `PairWriter`.
pub(crate) struct Writer {
    queue: Arc<Queue>,
    header: Arc<Header>,
    kind: &'static Kind,
}

/// Writes one event type into two logs that are not shards, as beside a tap. The second, which is
/// also the second to be locked, gets a pointer to the record in the first.
pub(crate) struct PairWriter([Writer; 2]);

/// The writers for a queue, or for each of its shards. There is at least one.
pub(crate) struct Writers(Box<[Writer]>);

impl Writers {
    pub(crate) fn is_possible(queues: &Queues, kind: &Kind) -> bool {
        queues[0].settings.is_log() && Header::fits(kind)
    }

    pub(crate) fn new(queues: &Queues, recipients: &Recipients, kind: &'static Kind) -> Self {
        let named = queues[0].settings.is_shard.then_some(recipients);
        let writer = |queue| Writer::new(queue, named.cloned().unwrap_or_default(), kind, false);
        Self(queues.iter().map(writer).collect())
    }

    /// `hash` gives the event's `View::shard_hash`. If that is not needed, `unsharded` runs instead.
    #[inline(always)]
    pub(crate) fn choose(&self, hash: impl FnOnce() -> u32, unsharded: impl FnOnce()) -> &Writer {
        let index = if self.0.len() == 1 {
            unsharded();
            0
        } else {
            shard_index(self.0.len(), hash())
        };
        // SAFETY: there is a writer, and `shard_index` is then less than their number.
        unsafe { self.0.get_unchecked(index) }
    }
}

impl Writer {
    fn new(queue: &Arc<Queue>, named: Recipients, kind: &'static Kind, is_pointer: bool) -> Self {
        let (queue, header) = (queue.clone(), queue.ops().header(kind, is_pointer, named));
        Self {
            queue,
            header,
            kind,
        }
    }

    /// Writes the event and counts it, or hands it back if it needs the general way.
    #[inline(always)]
    pub(crate) fn write<M: Movable>(&self, event: M, thread: &ThreadState) -> Option<M> {
        let (mut state, stride) = (self.queue.state.lock(), event_stride(&event));
        let State { store, waiters, .. } = &mut *state;
        if ptr::eq(self.kind, event.kind())
            && let Store::Log(log) = store
            && let log = &mut **log
            && (log.take_credit(stride, thread.epoch())
                // Asking `fits` again lets the compiler drop the same check from the write.
                || self.prepare_and_take(log, waiters, stride, thread) && log.tail.fits(stride))
        {
            // SAFETY: by the invariant, and the event is of its kind.
            thread.count_publish(unsafe { log.tail.write_event(&self.header, event, None) });
            if log.must_wake() {
                unlock_and_wake(state, None);
            }
            return None;
        }
        cold_path();
        Some(event)
    }

    /// As `write`, for a publisher that still needs the event.
    #[inline]
    pub(crate) fn write_and_keep<'e>(
        &self,
        event: Unsent<'e>,
        thread: &ThreadState,
    ) -> Result<EventRef, Unsent<'e>> {
        let (mut state, stride) = (self.queue.state.lock(), event_stride(&event));
        let State { store, waiters, .. } = &mut *state;
        if ptr::eq(self.kind, event.kind())
            && let Store::Log(log) = store
            && (log.take_credit(stride, thread.epoch())
                || self.prepare_and_take(log, waiters, stride, thread))
        {
            // SAFETY: by the invariant, and the event is of its kind.
            let (kept, deliveries) = unsafe { log.tail.write_and_keep(&self.header, event) };
            thread.count_publish(deliveries);
            if log.must_wake() {
                unlock_and_wake(state, None);
            }
            return Ok(kept);
        }
        Err(event)
    }

    #[cold]
    #[inline(never)]
    fn prepare_and_take(
        &self,
        log: &mut Log,
        waiters: &Option<Box<Waiters>>,
        stride: usize,
        thread: &ThreadState,
    ) -> bool {
        self.prepare(log, waiters, stride, thread) && log.take_credit(stride, thread.epoch())
    }

    /// Makes the log ready, if it can be.
    #[cold]
    #[inline(never)]
    fn prepare(
        &self,
        log: &mut Log,
        waiters: &Option<Box<Waiters>>,
        stride: usize,
        thread: &ThreadState,
    ) -> bool {
        let places = self.queue.unreserved(waiters.as_deref());
        log.is_ready(stride, thread.epoch()) || log.prepare(places, stride, thread.epoch())
    }
}

impl PairWriter {
    pub(crate) fn new([first, second]: [&Arc<Queue>; 2], kind: &'static Kind) -> Self {
        assert!(first.id < second.id && !first.settings.is_shard && !second.settings.is_shard);
        let writer = |queue, is_pointer| Writer::new(queue, Recipients::None, kind, is_pointer);
        Self([writer(first, false), writer(second, true)])
    }

    /// As `Writer::write`.
    #[inline(always)]
    pub(crate) fn write<M: Movable>(&self, event: M, thread: &ThreadState) -> Option<M> {
        let ([first, second], stride) = (&self.0, event_stride(&event));
        let (mut state, mut other_state) = (first.queue.state.lock(), second.queue.state.lock());
        let are_ready = |log: &Log, other: &Log, epoch| {
            log.is_ready(stride, epoch) && other.is_ready(POINTER_STRIDE, epoch)
        };
        let (one, two) = (&mut *state, &mut *other_state);
        if ptr::eq(first.kind, event.kind())
            && let (Store::Log(log), Store::Log(other)) = (&mut one.store, &mut two.store)
            && let (log, other) = (&mut **log, &mut **other)
            // Asking again after `prepare` lets the compiler drop the same checks from the write.
            && (are_ready(log, other, thread.epoch())
                || first.prepare(log, &one.waiters, stride, thread)
                    && second.prepare(other, &two.waiters, POINTER_STRIDE, thread)
                    && are_ready(log, other, 0))
        {
            let pointer = Some((&mut other.tail, &*second.header));
            // SAFETY: by the writers' invariant and the checks in `new`, and the event is of its kind.
            thread.count_publish(unsafe { log.tail.write_event(&first.header, event, pointer) });
            if log.count_written() | other.count_written() {
                unlock_and_wake(state, Some(other_state));
            }
            return None;
        }
        cold_path();
        Some(event)
    }
}

#[cold]
#[inline(never)]
fn unlock_and_wake(first: BriefGuard<'_, State>, second: Option<BriefGuard<'_, State>>) {
    let mut states = [Some(first), second];
    let wakers = states
        .each_mut()
        .map(|state| match &mut state.as_mut()?.store {
            Store::Log(log) => log.wake_one(),
            Store::List(_) => None,
        });
    drop(states);
    wakers.into_iter().flatten().for_each(wake);
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.queue.settings.is_shard
            && let Store::Log(log) = &mut self.queue.state.lock().store
        {
            // Under the reader's lock it either has counted its last record or will see the request.
            let reader = log.readers().next().cloned();
            let mut reader_state = reader.as_ref().map(|reader| reader.state.lock());
            if let (true, Some(state)) = (log.tail.retire(&self.header), &mut reader_state) {
                state.needs_review = true;
            }
        }
    }
}
