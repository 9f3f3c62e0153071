//! How a worker looks for events, watches for them, and goes to sleep.

use std::mem;
use std::task::Waker;
use std::time::Duration;

use super::QueueSource;
use crate::dispatch::WaitStrategy;
use crate::queue::{AfterUnlock, Item, Queue, Reader, Reading, State, Store};
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::sync::{patience, spin_loop, thread};
use crate::runtime::wait;
use crate::worker::{OrderKey, Stamp};

/// The most records that a worker takes at once.
pub(in crate::queue) const MAX_BATCH: usize = 256;
/// How long a worker lets a stream pile up, since each take disturbs the publisher.
const LINGER: Duration = Duration::from_micros(4);

/// What a worker finds when it looks for work.
pub(super) enum Found {
    Records,
    Item(Item, Option<OrderKey>),
    /// There is an item, but the worker's turn is over.
    TurnOver,
    Nothing,
    Ended,
}

impl QueueSource {
    fn may_begin(&self) -> bool {
        let status = &self.status;
        status.has_own_thread() || !status.turn_is_over(Some(Stamp::now()))
    }

    /// Fills the empty batch from the log, or finds out why not.
    pub(super) fn take_from_log(&mut self, waker: &Waker) -> Found {
        let (reader, queue) = (
            self.reader.as_deref().expect("only a log has readers"),
            &*self.queue,
        );
        let (has_own_thread, max) = (
            self.status.has_own_thread(),
            self.settings.capacity.min(MAX_BATCH),
        );
        if mem::take(&mut self.is_streaming)
            && has_own_thread
            && self.settings.reading != Reading::Ring(WaitStrategy::Spin)
        {
            self.linger(reader);
        }
        // A worker that shares its thread does not watch, so with no news its one look is the last.
        let mut is_last_look = !(has_own_thread || self.batch.has_news());
        loop {
            // Declared before the locks, so that they are dropped after them.
            let mut after = AfterUnlock::default();
            let mut waker = is_last_look.then(|| waker.clone());
            // Under the queue's lock nothing can be written between the last look and the sleep.
            let mut locked = is_last_look.then(|| queue.state.lock());
            if let Some(State {
                store: Store::Log(log),
                ..
            }) = locked.as_deref_mut()
                && !(self.settings.stays_large || self.batch.has_news())
            {
                log.tail.shrink();
            }

            let mut state = reader.state.lock();
            reader.is_called.store(false, Relaxed);
            reader.pass_marks(&mut state, &mut after);
            let found = if !state.extra_items.is_empty() {
                let item = self
                    .may_begin()
                    .then(|| state.extra_items.pop_front())
                    .flatten();
                item.map_or(Found::TurnOver, |item| Found::Item(item, None))
            } else if let count @ 1.. = reader.take(&mut state, &mut self.batch, max) {
                self.is_streaming = (2..max / 2).contains(&count);
                if self.handler.is_empty() {
                    mem::swap(&mut self.handler, &mut state.idle_handler);
                }
                if self.handler.is_empty() {
                    self.handler.clone_from(&state.handler);
                }
                Found::Records
            } else if state.is_closed() {
                Found::Ended
            } else {
                if is_last_look && state.idle_handler.is_empty() {
                    mem::swap(&mut self.handler, &mut state.idle_handler);
                }
                Found::Nothing
            };
            let needs_review = mem::take(&mut state.needs_review);
            drop(state);

            if is_last_look || needs_review {
                let mut locked = locked.take().unwrap_or_else(|| queue.state.lock());
                queue.review(reader, &mut locked, &mut after);
                if let (Found::Nothing, true, Store::Log(log)) =
                    (&found, is_last_look, &mut locked.store)
                {
                    let replaced = waker.take().and_then(|waker| log.park(reader, waker));
                    drop(locked);
                    drop(replaced);
                }
            }
            if is_last_look || !matches!(found, Found::Nothing) {
                return found;
            }
            drop(after);
            is_last_look = !(has_own_thread && self.watch(reader));
        }
    }

    /// Stays off the cache line that the publisher is writing, unless somebody waits for this reader.
    fn linger(&self, reader: &Reader) {
        let is_wanted = || {
            let state = reader.state.lock();
            state.needs_review || state.is_awaited()
        };
        if self.batch.has_caught_up() && !is_wanted() {
            wait::linger(LINGER);
        }
    }

    /// Watches for news with no lock. Returns false when it is time to sleep.
    fn watch(&self, reader: &Reader) -> bool {
        let wait = match self.settings.reading {
            Reading::Ring(wait) => Some(wait),
            _ => None,
        };
        // A ring is for latency, so it looks closely for a while before it lets others run.
        let closely = wait.map_or(0, |_| patience(32));
        let mut looks = 0u32;
        while !self.batch.has_news() && !reader.is_called.load(Relaxed) {
            looks = looks.saturating_add(1);
            match wait.unwrap_or(WaitStrategy::Park) {
                // Not even a pause instruction, which would add its length to the latency.
                WaitStrategy::Spin => self.batch.prefetch_next_line(),
                WaitStrategy::Park if looks <= closely => spin_loop(),
                WaitStrategy::Park if looks > closely + patience(32) => return false,
                _ => thread::yield_now(),
            }
        }
        true
    }

    pub(super) fn take_from_list(&mut self, waker: &Waker, is_filling: bool) -> Found {
        let (may_begin, queue) = (is_filling || self.may_begin(), &self.queue);
        let mut waker = Some(waker.clone());
        queue.locked(|state, after| {
            let Store::List(list) = &mut state.store else {
                unreachable!("a log has a reader");
            };
            if !may_begin && list.has_next() {
                return Found::TurnOver;
            }
            let Some((item, key)) = list.pop(queue.settings.reading == Reading::ByKey) else {
                if !list.is_open && list.len() == 0 {
                    return Found::Ended;
                }
                waker = list.set_waker(0, waker.take());
                return Found::Nothing;
            };
            list.in_flight += 1;
            // A full queue holds back publishers, who need the linger to fill a larger batch.
            let was_full = list.len() + 1 >= queue.settings.capacity;
            self.backlog_since =
                (!was_full).then(|| Stamp(self.status.backlog_since.load(Relaxed)));
            self.handler.clone_from(&list.handler);
            queue.grant_room(state, after);
            Found::Item(item, key)
        })
    }
}

impl Queue {
    /// What a log's reader does under the queue's lock, when it is asked to and before it sleeps.
    fn review(&self, reader: &Reader, state: &mut State, after: &mut AfterUnlock) {
        let Store::Log(log) = &mut state.store else {
            return;
        };
        if log.tail.has_retired() && log.tail.sweep(&mut after.rest().headers) {
            reader.state.lock().needs_review = true;
        }
        if let Some(was_last) = log.review(reader, after) {
            self.reader_moved(state, was_last, after);
        }
    }
}
