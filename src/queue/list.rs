//! A queue with one reader, whose events are taken one at a time under the queue's lock.
//!
//! A log cannot change an event once it is written, and its readers must go in order. This is for
//! the rest: dropping the oldest, keeping the newest, batches, keys in parallel, and receivers.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;

use smallvec::SmallVec;

use super::room::LastRead;
use super::{AfterUnlock, Epoch, Epochs, Item, Recipients};
use crate::event::Kind;
use crate::worker::{ByKey, OrderKey, Stamp, WorkerStatus};

/// Under the queue's lock.
pub(super) struct List {
    items: Items,
    /// Whom it delivers to, unless the items say so.
    pub(super) handler: Recipients,
    pub(super) reader: ListReader,
    pub(super) is_open: bool,
    /// Items that have been taken and are not finished.
    pub(super) in_flight: u32,
    /// Who waits for an item, each with a ticket. Any number of threads may read a receiver.
    wakers: SmallVec<[(u64, Waker); 1]>,
    /// A hold on the current epoch, for new items to clone. A flush takes it away.
    pub(super) epoch: Option<Arc<Epoch>>,
}

pub(super) enum ListReader {
    Worker(Arc<WorkerStatus>),
    Receiver(LastRead),
}

enum Items {
    InOrder(VecDeque<Item>),
    ByKey(Box<ByKey<Item>>),
}

/// Buffers that idle lists have given up, so that a burst neither stays allocated nor allocates anew.
static SPARE_BUFFERS: Mutex<Vec<VecDeque<Item>>> = Mutex::new(Vec::new());
const MAX_SPARE_BUFFERS: usize = 16;
const MAX_SPARE_CAPACITY: usize = 4096;

fn spare_buffers() -> std::sync::MutexGuard<'static, Vec<VecDeque<Item>>> {
    SPARE_BUFFERS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl List {
    pub(super) fn new(by_key: bool, reader: ListReader) -> Self {
        Self {
            items: match by_key {
                true => Items::ByKey(Box::default()),
                false => Items::InOrder(VecDeque::new()),
            },
            handler: Recipients::None,
            reader,
            is_open: true,
            in_flight: 0,
            wakers: SmallVec::new(),
            epoch: None,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        match &self.items {
            Items::InOrder(items) => items.len(),
            Items::ByKey(items) => items.len(),
        }
    }

    /// Whether `pop` would return an item.
    pub(super) fn has_next(&self) -> bool {
        match &self.items {
            Items::InOrder(items) => !items.is_empty(),
            Items::ByKey(items) => items.has_free(),
        }
    }

    /// A hold on the epoch of an item from a thread that is in `epoch`.
    #[inline]
    pub(super) fn hold(&mut self, epoch: u64, epochs: &Epochs) -> Arc<Epoch> {
        let current = self.epoch.get_or_insert_with(|| epochs.hold(0));
        match epoch == 0 || epoch >= current.id {
            true => current.clone(),
            false => epochs.hold(epoch),
        }
    }

    /// `key` must be given if the list is by key.
    #[inline(always)]
    pub(super) fn push(&mut self, item: Item, key: Option<&OrderKey>, after: &mut AfterUnlock) {
        if let ListReader::Worker(status) = &self.reader
            && self.len() == 0
        {
            status.backlog_since.store(Stamp::now().0, Relaxed);
        }
        match &mut self.items {
            Items::ByKey(items) => items.push(key.expect("its handler needs a key"), item),
            Items::InOrder(items) => {
                if items.len() == items.capacity() && items.len() <= 1 {
                    Self::grow(items);
                }
                items.push_back(item);
            }
        }
        self.wake(after);
    }

    #[cold]
    fn grow(items: &mut VecDeque<Item>) {
        if items.is_empty() {
            items.reserve_exact(1);
        } else if let Some(mut spare) = spare_buffers().pop() {
            spare.append(items);
            *items = spare;
        }
    }

    /// The last waiting item of this key and type, if the list is by key.
    #[inline]
    pub(super) fn last_of(&mut self, key: &OrderKey, kind: &Kind) -> Option<&mut Item> {
        let Items::ByKey(items) = &mut self.items else {
            return None;
        };
        let is_same_type = |item: &&mut Item| item.event.view().kind().id() == kind.id();
        items.waiting(key).rfind(is_same_type)
    }

    /// The next item. If it returns a key too, that key is passed over until `end_key`.
    #[inline]
    pub(super) fn pop(&mut self, keeps_key_busy: bool) -> Option<(Item, Option<OrderKey>)> {
        match &mut self.items {
            Items::ByKey(items) if keeps_key_busy => {
                items.begin().map(|(key, item)| (item, Some(key)))
            }
            _ => Some((self.pop_oldest()?, None)),
        }
    }

    #[inline(always)]
    pub(super) fn pop_oldest(&mut self) -> Option<Item> {
        match &mut self.items {
            Items::ByKey(items) => items.pop_oldest(),
            Items::InOrder(items) => {
                let oldest = items.pop_front();
                if items.is_empty() && items.capacity() > 1 {
                    Self::shrink(items);
                }
                oldest
            }
        }
    }

    #[cold]
    fn shrink(items: &mut VecDeque<Item>) {
        let (buffer, mut spares) = (mem::take(items), spare_buffers());
        if spares.len() < MAX_SPARE_BUFFERS && buffer.capacity() <= MAX_SPARE_CAPACITY {
            spares.push(buffer);
        }
    }

    pub(super) fn end_key(&mut self, key: OrderKey) {
        if let Items::ByKey(items) = &mut self.items {
            items.end(key);
        }
    }

    #[inline]
    pub(super) fn wake(&mut self, after: &mut AfterUnlock) {
        while let Some((_, waker)) = self.wakers.pop() {
            after.wake(waker);
        }
    }

    /// Sets or removes the waker of a ticket. Returns the one that it replaces.
    pub(super) fn set_waker(&mut self, ticket: u64, waker: Option<Waker>) -> Option<Waker> {
        let at = self.wakers.iter().rposition(|(own, _)| *own == ticket);
        let replaced = at.map(|at| self.wakers.swap_remove(at).1);
        self.wakers.extend(waker.map(|waker| (ticket, waker)));
        replaced
    }
}
