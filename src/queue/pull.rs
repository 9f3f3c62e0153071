//! Taking events out of a queue, for a receiver.

use std::mem;
use std::task::{Poll, Waker};

use super::list::ListReader;
use super::room::LastRead;
use super::{AfterUnlock, Item, Queue, Store};
use crate::runtime::sync::next_id;
use crate::worker::Count;

/// One caller's wait at a receiver's queue. It must be passed to `stop_pulling` in the end.
#[derive(Default)]
pub(crate) struct Pull {
    /// Not 0 while the queue may hold its waker.
    ticket: u64,
}

impl Queue {
    /// Takes one event off a receiver's queue, or finds that it has ended. If there is no event yet,
    /// `waker` is woken when there is. `is_task` says whether that is the waker of an async task, and
    /// not of a blocked thread.
    #[inline(always)]
    pub(crate) fn pull(
        &self,
        pull: &mut Pull,
        waker: Option<&Waker>,
        is_task: bool,
    ) -> Poll<Option<Item>> {
        let last_read = LastRead::now(waker.filter(|_| is_task));
        // A waker is cloned outside the lock, and only once the queue has been found empty.
        let mut stored = None;
        loop {
            let mut state = self.state.lock();
            let Store::List(list) = &mut state.store else {
                unreachable!("a receiver has a list");
            };
            match &mut list.reader {
                ListReader::Receiver(last) => *last = last_read,
                ListReader::Worker(_) => unreachable!("a receiver has no worker"),
            }
            if list.len() > 0 || !list.is_open {
                let (item, mut after) = (list.pop_oldest(), AfterUnlock::default());
                // Whatever made the queue ready has taken every waker.
                pull.ticket = 0;
                self.grant_room(&mut state, &mut after);
                drop(state);
                return Poll::Ready(item);
            }
            if stored.is_some() {
                if pull.ticket == 0 {
                    pull.ticket = next_id();
                }
                let _dropped_unlocked = list.set_waker(pull.ticket, stored);
                drop(state);
                return Poll::Pending;
            }
            drop(state);
            match waker {
                Some(waker) => stored = Some(waker.clone()),
                None => return Poll::Pending,
            }
        }
    }

    /// Ends the delivery of an item with no context, which the receiver has handed out.
    #[inline]
    pub(crate) fn count_pulled(&self) {
        self.shared.thread().add(Count::Delivered, 1);
    }

    #[inline]
    pub(crate) fn stop_pulling(&self, pull: &mut Pull) {
        if let ticket @ 1.. = mem::take(&mut pull.ticket) {
            let _dropped_unlocked = match &mut self.state.lock().store {
                Store::List(list) => list.set_waker(ticket, None),
                Store::Log(_) => None,
            };
        }
    }
}
