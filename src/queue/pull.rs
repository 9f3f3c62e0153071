//! Taking events out of a queue, for a receiver.

use super::list::ListReader;
use super::room::LastRead;
use super::{Item, Queue, Store};
use crate::runtime::sync::next_id;
use std::mem;
use std::task::Waker;

pub(crate) enum Pulled {
    Item(Item),
    Nothing,
    Ended,
}

/// One caller's standing at a receiver's queue. It must be passed to `stop_pulling` in the end.
#[derive(Default)]
pub(crate) struct Pull {
    /// Not 0 while the queue may hold its waker.
    ticket: u64,
}

impl Queue {
    /// Takes one event off a receiver's queue. If there is none, `waker` is woken when there is.
    /// `is_task` says whether that is the waker of an async task, and not of a blocked thread.
    #[inline]
    pub(crate) fn pull(&self, pull: &mut Pull, waker: Option<&Waker>, is_task: bool) -> Pulled {
        let last_read = LastRead::now(waker.filter(|_| is_task));
        // A waker is cloned outside the lock, and only once the queue has been found empty.
        let mut stored = None;
        loop {
            let is_storing = stored.is_some();
            let pulled = self.locked(|state, after| {
                let Store::List(list) = &mut state.store else {
                    return Pulled::Ended;
                };
                list.reader = ListReader::Receiver(last_read);
                let pulled = match list.pop_oldest() {
                    Some(item) => Pulled::Item(item),
                    None if list.is_open => Pulled::Nothing,
                    None => Pulled::Ended,
                };
                if !matches!(pulled, Pulled::Nothing) {
                    // Whatever made the queue ready has taken every waker.
                    pull.ticket = 0;
                    self.grant_room(state, after);
                } else if is_storing {
                    if pull.ticket == 0 {
                        pull.ticket = next_id();
                    }
                    stored = list.set_waker(pull.ticket, stored.take());
                }
                pulled
            });
            match (&pulled, waker) {
                (Pulled::Nothing, Some(waker)) if !is_storing => stored = Some(waker.clone()),
                _ => return pulled,
            }
        }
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
